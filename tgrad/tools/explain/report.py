"""What `tgrad.explain` returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tgrad import compile, ir, policy
from tgrad.autodiff.reverse import vjp
from tgrad.ir import Kind, Node
from tgrad.ir.printer import DTYPE_NAMES, UniqueNames, format_graph, short_line
from tgrad.tools.display import Displayed, code, counted, show, size_text, table, text
from tgrad.tools.explain.page import page
from tgrad.tools.explain.planning import Stage
from tgrad.tools.explain.steps import KernelStep, ReportStep, steps_of

if TYPE_CHECKING:
    from rich.console import RenderableType

_WORK = (Kind.ELEMENTWISE, Kind.REDUCE, Kind.SCAN, Kind.SCATTER, Kind.OPAQUE)


class SavedValue(NamedTuple):
    name: str
    type: str
    bytes: int
    is_input: bool


def _saved_value(node: Node, is_input: bool) -> SavedValue:
    made_by = f"{node.origin.op} at {short_line(node.origin.line)}" if node.origin else node.op.name
    kind = f"{DTYPE_NAMES.get(node.dtype, node.dtype)}{list(node.shape)}"
    return SavedValue(node.attrs.name if is_input else made_by, kind, node.nbytes, is_input)


class Report(Displayed):
    """The plan of a function for one target. Print it for a summary, or `save` all of it as a page."""

    def __init__(self, name: str, target: str, stages: Sequence[Stage]) -> None:
        self.name, self.target, self.stages = name, target, stages
        self.passes: dict[str, list[ReportStep]] = {
            stage.job.phase + f", order {stage.order}" * (stage.order > 1): list(steps_of(stage, target))
            for stage in stages
        }
        self.steps = [step for steps in self.passes.values() for step in steps]
        self.kernels = [step for step in self.steps if isinstance(step, KernelStep)]
        self.library_calls = [step for step in self.steps if not isinstance(step, KernelStep)]
        forward = stages[0].forward
        self.saved = [_saved_value(x, x in forward.graph.inputs) for x in forward.saved] if forward else []
        self.saved_bytes = sum(value.bytes for value in self.saved)

    @cached_property
    def recomputed(self) -> list[str]:
        """The user's lines, with their ops, that the backward pass runs again rather than read from memory."""
        if (forward := self.stages[0].forward) is None:
            return []
        outputs = [result.node for result in forward.source.results if result.requires_grad]
        gradients = vjp(outputs, [ir.placeholder_like("g", y, tracked=True) for y in outputs], forward.graph.inputs)
        again = set(ir.ancestors((g for g in gradients if g is not None), set(forward.saved))) - set(forward.saved)
        ops: dict[str, dict[str, None]] = {}
        for node in forward.source.graph.nodes:
            if node in again and node.origin and node.op.kind in _WORK:
                ops.setdefault(short_line(node.origin.line), {})[node.origin.op] = None
        return [f"{line}: {', '.join(names)}" for line, names in ops.items()]

    @cached_property
    def graphs(self) -> list[str]:
        """The graph of each order, as Python."""
        names = UniqueNames()
        jobs = [stage.job for stage in self.stages]
        return [
            format_graph(compile.rewrite(job, policy.DEFAULT), names.new(f"{self.name}_{job.phase}")) for job in jobs
        ]

    @property
    def headline(self) -> str:
        counts = f"{counted(len(self.kernels), 'kernel')}, {counted(len(self.library_calls), 'library call')}"
        return f"{self.name} for {self.target}: {counts}, {size_text(sum(step.bytes for step in self.steps))} moved"

    def parts(
        self, *, graphs: bool = False, sources: bool = False, resources: bool = False
    ) -> Iterator[RenderableType]:
        yield text(self.headline, "bold")
        for order, (title, steps) in enumerate(self.passes.items()):
            yield text("")
            rows = ([x.name, x.kind, size_text(x.bytes), "\n".join([*x.lines, *x.notes(resources)])] for x in steps)
            yield table([title, "", ">moves", "covers"], rows)
            if graphs:
                yield from (text(""), code(self.graphs[order]))
            if sources:
                yield from (code(f"\n{x.source}", x.language) for x in steps if isinstance(x, KernelStep))
        if len(self.stages) > 1:
            yield text("")
            rows = ([x.name, x.type, size_text(x.bytes), "an input" * x.is_input] for x in self.saved)
            yield table(["saved for backward", "", f">{size_text(self.saved_bytes)}", ""], rows)
            yield from (text(f" recomputed: {line}") for line in self.recomputed)

    def show(self, *, graphs: bool = False, sources: bool = False, resources: bool = False) -> None:
        """Prints the summary, and more on request. `resources` compiles each kernel for a GPU target."""
        show(*self.parts(graphs=graphs, sources=sources, resources=resources))

    def save(self, path: str | os.PathLike[str], *, resources: bool = True) -> None:
        """Writes everything, with a picture of each pass, as one self-contained HTML page."""
        Path(path).write_text(page(self, whole=True, resources=resources), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page(self, whole=False, resources=False)
