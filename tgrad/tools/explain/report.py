"""What `tgrad.explain` returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tgrad import compile
from tgrad.ir.printer import UniqueNames, format_graph
from tgrad.tools.display import Displayed, code, counted, show, size_text, table, text
from tgrad.tools.explain.page import Page, Section
from tgrad.tools.explain.picture import picture
from tgrad.tools.explain.planning import Stage
from tgrad.tools.explain.saved import recomputed_lines, saved_values, trade_text
from tgrad.tools.explain.steps import KernelStep, ReportStep, steps_of
from tgrad.tools.explain.symbols import Sizes

if TYPE_CHECKING:
    from rich.console import RenderableType

_SHOWN_EFFECTS = 8


def _title(stage: Stage) -> str:
    return f"{stage.job.phase}, order {stage.order}" if stage.order > 1 else stage.job.phase


class Report(Displayed):
    """The plan of a function for one target. Print it for a summary, or `save` all of it as a page."""

    def __init__(
        self, name: str, target: str, stages: Sequence[Stage], sizes: Sizes, effects: Sequence[str] = ()
    ) -> None:
        self.name, self.target, self.stages, self._sizes = name, target, stages, sizes
        self.effects = list(dict.fromkeys(effects))  # what each call changes in Python's state
        self.symbols = sizes.symbols
        self.conditions = sizes.conditions({_title(stage): stage.conditions for stage in stages})
        self.passes: dict[str, list[ReportStep]] = {_title(x): list(steps_of(x, target, sizes)) for x in stages}
        self.steps = [step for steps in self.passes.values() for step in steps]
        self.kernels = [step for step in self.steps if isinstance(step, KernelStep)]
        self.library_calls = [step for step in self.steps if not isinstance(step, KernelStep)]
        forward = stages[0].forward
        self.saved = saved_values(forward) if forward else []
        self.saved_bytes = sum(value.bytes for value in self.saved)
        self.trades = stages[0].job.trades  # what checkpoints or a budget make of each backward pass
        self.unrolled = [refusal.text for refusal in stages[0].job.of.refusals]  # why each such loop is written out

    @cached_property
    def recomputed(self) -> list[str]:
        """The user's lines, with their ops, that the backward pass runs again rather than read from memory."""
        forward = self.stages[0].forward
        with self._sizes.present():
            return recomputed_lines(forward) if forward else []

    @cached_property
    def graphs(self) -> list[str]:
        """The graph of each order, as Python."""
        names, graphs = UniqueNames(), []
        for job, policy in ((stage.job, stage.policy) for stage in self.stages):
            with self._sizes.present():
                graphs.append(format_graph(compile.rewrite(job, policy), names.new(f"{self.name}_{job.phase}")))
        return graphs

    @property
    def headline(self) -> str:
        counts = f"{counted(len(self.kernels), 'kernel')}, {counted(len(self.library_calls), 'library call')}"
        return f"{self.name} for {self.target}: {counts}, {size_text(sum(step.bytes for step in self.steps))} moved"

    def parts(
        self, *, graphs: bool = False, sources: bool = False, resources: bool = False
    ) -> Iterator[RenderableType]:
        yield text(self.headline, "bold")
        if self.symbols:
            rows: Iterable[list[str]] = ([x.name, x.source, str(x.traced), str(x.value)] for x in self.symbols)
            yield from (text(""), table(["symbol", "stands for", ">traced at", ">here"], rows))
            rows = ([owner, "\n".join(own) or "nothing more"] for owner, own in self.conditions.items())
            yield from (text(""), table(["conditions of", ""], rows))
        for order, (title, steps) in enumerate(self.passes.items()):
            yield text("")
            rows = ([x.name, x.kind, size_text(x.bytes), "\n".join([*x.lines, *x.notes(resources)])] for x in steps)
            yield table([title, "", ">moves", "covers"], rows)
            if graphs:
                yield from (text(""), code(self.graphs[order]))
            if sources:
                yield from (code(f"\n{x.source}", x.language) for x in steps if isinstance(x, KernelStep))
        if self.effects:
            more = f" and {len(self.effects) - _SHOWN_EFFECTS} more" if len(self.effects) > _SHOWN_EFFECTS else ""
            yield from (text(""), text(f" changes in Python: {', '.join(self.effects[:_SHOWN_EFFECTS])}{more}"))
        if len(self.stages) > 1:
            yield text("")
            rows = ([x.name, x.type, size_text(x.bytes), "an input" if x.is_input else ""] for x in self.saved)
            yield table(["saved for backward", "", f">{size_text(self.saved_bytes)}", ""], rows)
            yield from (text(f" recomputed: {line}") for line in self.recomputed)
        if notes := self._notes:
            yield from (text(""), *(text(f" {note}") for note in notes))

    @property
    def _notes(self) -> list[str]:
        return [*map(trade_text, self.trades), *(f"{line}." for line in self.unrolled)]

    def show(self, *, graphs: bool = False, sources: bool = False, resources: bool = False) -> None:
        """Prints the summary, and more on request. `resources` compiles each kernel for a GPU target."""
        show(*self.parts(graphs=graphs, sources=sources, resources=resources))

    def save(self, path: str | os.PathLike[str], *, resources: bool = True) -> None:
        """Writes everything, with a picture of each pass, as one self-contained HTML page."""
        Path(path).write_text(self._page().html(whole=True, resources=resources), encoding="utf-8")

    def _page(self) -> Page:
        sections = [
            Section(title, steps, picture(stage, steps), graph)
            for stage, (title, steps), graph in zip(self.stages, self.passes.items(), self.graphs, strict=True)
        ]
        return Page(
            self.name,
            self.headline,
            sections,
            self.saved,
            self.saved_bytes,
            self.recomputed,
            self._notes,
            self.symbols,
            self.conditions,
        )

    def _repr_html_(self) -> str:
        return self._page().html(whole=False, resources=False)
