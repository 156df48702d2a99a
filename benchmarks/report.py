"""The results of a race as Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.measure import CONTENDERS, Result, Row

BASELINES = ("eager", "compile")


def progress(row: Row) -> str:
    cells = [
        f"{who} {_time(result, 'step')}" + (f" (device {_time(result, 'device')})" if result.device else "")
        for who, result in row.results.items()
    ]
    return f"{row.workload:28}{row.dtype:9}" + " | ".join(cells)


def speedup(row: Row, who: str, figure: str) -> float | None:
    """How many times as fast as the faster of eager and torch.compile, by `step` or `device` time."""
    times = {name: getattr(result, figure) for name, result in row.results.items() if getattr(result, figure)}
    baselines = [times[name] for name in BASELINES if name in times]
    return min(baselines) / times[who] if baselines and who in times else None


def markdown(rows: Sequence[Row], machine: dict[str, Any]) -> str:
    on_gpu = any(result.device for row in rows for result in row.results.values())
    contenders = [who for who in CONTENDERS if any(who in row.results for row in rows)]
    bandwidth = machine["copy_bandwidth"]
    figures = {"step": "Whole step, forward and backward, in ms"}
    if on_gpu:
        figures["device"] = "Device time alone, in ms († summed by the profiler, the rest replayed as a CUDA graph)"
    shared = "device" if on_gpu else "step"
    figures[shared] += ". In brackets, the share of copy bandwidth, counting only the least bytes a step must move"

    parts = []
    for figure, title in figures.items():
        parts += [f"{title}:", _times(rows, contenders, figure, bandwidth if figure == shared else None)]
    firsts = [[row.workload, row.dtype, *(_first(row.results.get(who)) for who in contenders)] for row in rows]
    parts += ["First step, compilation included, in s:", table(["workload", "dtype", *contenders], firsts)]
    parts += [
        "Geometric mean of the speed-up over the faster of eager and torch.compile (workloads counted, of all):",
        _means(rows, contenders, list(figures)),
    ]
    failures = [
        f"- {who} failed on {row.workload} in {row.dtype}: {result.failed}"
        for row in rows
        for who, result in row.results.items()
        if result.failed
    ]
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    parts += ["\n".join(failures), f"{machine['hardware']}. Copy bandwidth {bandwidth / 1e9:.0f} GB/s. {versions}."]
    return "\n\n".join(filter(None, parts))


def _times(rows: Sequence[Row], contenders: list[str], figure: str, bandwidth: float | None) -> str:
    challengers = [who for who in contenders if who not in BASELINES]
    lines = []
    for row in rows:
        floor = row.least_bytes / bandwidth if row.least_bytes and bandwidth else None
        times = [_time(row.results.get(who), figure, floor) for who in contenders]
        ratios = [f"{ratio:.2f}x" if (ratio := speedup(row, who, figure)) else "" for who in challengers]
        lines.append([row.workload, row.dtype, *times, *ratios])
    return table(["workload", "dtype", *contenders, *(f"{who} speed-up" for who in challengers)], lines)


def _means(rows: Sequence[Row], contenders: list[str], figures: list[str]) -> str:
    lines = []
    for group, dtype in dict.fromkeys((row.group, row.dtype) for row in rows):
        members = [row for row in rows if (row.group, row.dtype) == (group, dtype)]
        for figure in figures:
            cells = []
            for who in contenders:
                ratios = [ratio for row in members if (ratio := speedup(row, who, figure))]
                cells.append(
                    f"{statistics.geometric_mean(ratios):.2f}x ({len(ratios)}/{len(members)})" if ratios else ""
                )
            lines.append([group, dtype, figure, *cells])
    return table(["group", "dtype", "time", *contenders], lines)


def _time(result: Result | None, figure: str, floor: float | None = None) -> str:
    if result and result.failed:
        return "failed"
    if result is None or not (seconds := getattr(result, figure)):
        return ""
    mark = "†" if figure == "device" and result.device_by == "profiler" else ""
    return f"{seconds * 1e3:.3f}{mark}" + (f" ({floor / seconds:.0%})" if floor else "")


def _first(result: Result | None) -> str:
    return f"{result.first:.2f}" if result and result.first else ""


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
