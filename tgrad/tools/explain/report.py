"""What `tgrad.explain` returns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from tgrad.ir import Node
from tgrad.ir.calls import LIBRARY, MATMUL, matmul_function
from tgrad.ir.printer import DTYPE_NAMES, format_graph, short_line
from tgrad.kernels.renderer import Launch, description
from tgrad.kernels.triton.backend import TritonLaunch, module_source
from tgrad.passes.plan import Call, View
from tgrad.tools.explain.planning import Stage

if TYPE_CHECKING:
    from tgrad.kernels.triton.offline import Resources


@dataclass
class KernelInfo:
    """One launch. `bytes` are read plus written, each element once."""

    name: str
    phase: str
    order: int
    bytes: int
    lines: Sequence[str]  # the user's lines that it covers, with their ops
    stops: Sequence[str]  # why it was not joined with the kernels that feed it
    target: str
    launch: Launch = field(repr=False)

    @property
    def source(self) -> str:
        return self.launch.source

    @cached_property
    def resources(self) -> Resources | None:
        """Registers, spills and shared memory, from compiling for the GPU target now. None for the CPU."""
        if not isinstance(self.launch, TritonLaunch):
            return None
        from tgrad.kernels.triton.loading import load
        from tgrad.kernels.triton.offline import compiling

        function = load(module_source([self.launch.function()]))[self.name]
        tensors = [torch.empty(b.span, dtype=b.dtype, device="meta") for b in self.launch.kernel.buffers]
        with compiling(self.target) as compiled:
            function[(self.launch.tiling.grid,)](*tensors, **self.launch.options)
        return compiled[0]


@dataclass
class CallInfo:
    """One call into torch."""

    name: str
    phase: str
    order: int
    bytes: int
    lines: Sequence[str]


class SavedValue(NamedTuple):
    name: str
    type: str
    bytes: int
    is_input: bool


def _view_bytes(view: View) -> int:
    stored = math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)
    return stored * view.buffer.dtype.itemsize


def _call_info(call: Call, stage: Stage) -> CallInfo:
    node = call.node
    name = (
        node.attrs[0].name
        if node.op is LIBRARY
        else matmul_function(node).__name__
        if node.op is MATMUL
        else node.op.name
    )
    moved = sum(map(_view_bytes, call.operands)) + sum(b.span * b.dtype.itemsize for b in call.results.values())
    return CallInfo(name, stage.job.phase, stage.order, moved, [short_line(node.origin.line)] if node.origin else [])


def _saved_value(node: Node, is_input: bool) -> SavedValue:
    name = (
        node.attrs[0]
        if is_input
        else f"{node.origin.op} at {short_line(node.origin.line)}"
        if node.origin
        else node.op.name
    )
    return SavedValue(name, f"{DTYPE_NAMES[node.dtype]}{list(node.shape)}", node.nbytes, is_input)


def size_text(nbytes: int) -> str:
    unit = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**unit:.{1 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


class Report:
    """The plan of a function for one target. Print it for a summary."""

    def __init__(self, name: str, target: str, stages: Sequence[Stage]) -> None:
        self.name, self.target, self.stages = name, target, stages
        self.steps = [step for stage in stages for step in self._steps(stage)]
        self.kernels = [step for step in self.steps if isinstance(step, KernelInfo)]
        self.library_calls = [step for step in self.steps if isinstance(step, CallInfo)]
        forward = stages[0].differentiable
        self.saved = [_saved_value(x, x in forward.graph.inputs) for x in forward.saved] if len(stages) > 1 else []
        self.saved_bytes = sum(value.bytes for value in self.saved)

    def _steps(self, stage: Stage) -> Iterator[KernelInfo | CallInfo]:
        launches = iter(stage.launches)
        for step in stage.plan.steps:
            if isinstance(step, Call):
                yield _call_info(step, stage)
            else:
                launch, stops = next(launches), stage.plan.stops.get(step, ())
                yield KernelInfo(
                    launch.name,
                    stage.job.phase,
                    stage.order,
                    step.nbytes,
                    description(step),
                    stops,
                    self.target,
                    launch,
                )

    @property
    def graphs(self) -> list[str]:
        """The graph of each order, as Python."""
        return [format_graph(stage.job.simplified(), f"{self.name}_{stage.job.phase}") for stage in self.stages]

    def __str__(self) -> str:
        lines = [f"{self.name} for {self.target}: {len(self.kernels)} kernels, {len(self.library_calls)} library calls"]
        for stage in self.stages:
            lines.append(stage.job.phase + (f", order {stage.order}" if stage.order > 1 else ""))
            for step in (step for step in self.steps if step.order == stage.order):
                kind = "kernel " if isinstance(step, KernelInfo) else "library"
                lines.append(f"  {kind} {step.name:36} {size_text(step.bytes):>10}")
                lines += [f"          {line}" for line in step.lines]
        lines.append(f"saved for backward: {size_text(self.saved_bytes)}")
        lines += [f"  {value.name}: {value.type}" for value in self.saved]
        return "\n".join(lines)

    __repr__ = __str__
