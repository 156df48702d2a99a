"""What `tgrad.benchmark` returns."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tgrad.tools.display import Displayed, size_text, table, text
from tgrad.version import __version__

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median and the quartiles over the rounds."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return Timing(median, low, high)

    def __str__(self) -> str:
        return f"{_time_text(self.median)} ±{(self.high - self.low) / 2 / self.median:3.0%}"


@dataclass
class Measurement:
    """One contender at one size. A step is the forward and then the backward pass, if there is one."""

    contender: str
    size: int | None
    first_step: float | None = None
    forward: Timing | None = None
    backward: float | None = None  # the step's median less the forward's
    step: Timing | None = None
    peak_bytes: int | None = None  # beyond the inputs
    speedup: float | None = None  # of the step, over eager
    failure: str | None = None


def _time_text(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


class Benchmark(Displayed):
    """Print it for the table. `result["tgrad"]` is one row, and in a sweep `result["tgrad", size]`."""

    def __init__(self, name: str, device: str, rows: Sequence[Measurement]) -> None:
        self.name, self.device, self.rows = name, device, rows
        self._is_sweep = rows[0].size is not None

    def __getitem__(self, key: str | tuple[str, int]) -> Measurement:
        return {(row.contender, row.size) if self._is_sweep else row.contender: row for row in self.rows}[key]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, with times in seconds."""
        setting = {"function": self.name, "device": self.device, "torch": torch.__version__, "tgrad": __version__}
        Path(path).write_text(json.dumps(setting | {"rows": list(map(asdict, self.rows))}, indent=2) + "\n")

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """The step's time and peak memory, as a matplotlib figure. Also saves it, given a path."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("plots need matplotlib: pip install 'tgrad[plot]'") from error

        figure = Figure(figsize=(9, 3.6), layout="constrained")
        times, memory = figure.subplots(1, 2)
        for contender in dict.fromkeys(row.contender for row in self.rows if row.step):
            rows = [(row, row.step) for row in self.rows if row.contender == contender and row.step]
            places = [row.size if self._is_sweep else contender for row, _ in rows]
            medians, peaks = [1e3 * step.median for _, step in rows], [(row.peak_bytes or 0) / 2**20 for row, _ in rows]
            spread = [[1e3 * (t.median - t.low) for _, t in rows], [1e3 * (t.high - t.median) for _, t in rows]]
            if self._is_sweep:
                times.errorbar(places, medians, spread, marker="o", label=contender)
                memory.plot(places, peaks, marker="o")
            else:
                times.bar(places, medians, yerr=spread)
                memory.bar(places, peaks)
        for axes, label in ((times, "step, ms"), (memory, "peak memory, MiB")):
            axes.set_ylabel(label)
            if self._is_sweep:
                sizes = sorted({row.size or 0 for row in self.rows})
                axes.set(xlabel="size", xscale="log", yscale="log")
                axes.set_xticks(sizes, list(map(str, sizes)))
                axes.set_xticks([], minor=True)
        if self._is_sweep:
            times.legend()
        figure.suptitle(f"{self.name} on {self.device}")
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def parts(self) -> Iterator[RenderableType]:
        def cells(row: Measurement) -> list[str]:
            start = [str(row.size), row.contender] if self._is_sweep else [row.contender]
            if row.failure:
                return [*start, "failed"]
            backward = "-" if row.backward is None else _time_text(row.backward)
            times = [str(row.forward), backward, str(row.step), f"{row.speedup:.2f}x" if row.speedup else "-"]
            return [*start, *times, _time_text(row.first_step or 0), size_text(row.peak_bytes or 0)]

        yield text(f"`{self.name}` on {self.device}", "bold")
        figures = [">forward", ">backward", ">step", ">vs eager", ">first step", ">peak memory"]
        labels = [">size", ""] if self._is_sweep else [""]
        yield table([*labels, *figures], map(cells, self.rows))
        for failure in dict.fromkeys(f"{row.contender} failed: {row.failure}" for row in self.rows if row.failure):
            yield text(failure, "red")
