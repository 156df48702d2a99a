"""The kernels and library calls of a plan, as a report describes them."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from tgrad.ir.barriers import Barrier
from tgrad.ir.calls import LIBRARY, MATMUL, matmul_function
from tgrad.ir.loop import loop_of
from tgrad.ir.printer import short_line
from tgrad.ir.size import concrete
from tgrad.ir.updates import InPlace
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.loop import LoopSummary
from tgrad.kernels.renderer import Launch, description
from tgrad.kernels.triton.backend import TritonLaunch
from tgrad.planner.plan import LibraryCall, View
from tgrad.planner.schedule import Schedule
from tgrad.tools.display import size_text
from tgrad.tools.explain.planning import Stage
from tgrad.tools.explain.symbols import Sizes

if TYPE_CHECKING:
    from tgrad.kernels.triton.without_gpu.offline import Resources


@dataclass
class ReportStep:
    """One call into torch, unless it is a KernelStep. `bytes` are read plus written, each element once."""

    kind: ClassVar[str] = "library"
    name: str
    bytes: int
    lines: Sequence[str]  # the user's lines that it covers, with their ops
    reads: Sequence[Buffer] = field(repr=False)
    writes: Sequence[Buffer] = field(repr=False)
    phase: str
    order: int
    anchor: str = field(repr=False)
    repeats: int = field(default=1, kw_only=True)  # by a loop on the host. `bytes` are those of all its rounds

    def notes(self, resources: bool) -> list[str]:
        return [f"runs {self.repeats:,} times, in a loop on the host"] * (self.repeats > 1)


@dataclass
class KernelStep(ReportStep):
    """One launch."""

    kind: ClassVar[str] = "kernel"
    stops: Sequence[str]  # why it was not joined with the steps that feed it
    target: str
    launch: Launch = field(repr=False)
    sizes: Sizes = field(repr=False)

    @property
    def source(self) -> str:
        with self.sizes.present():
            return self.launch.source

    @property
    def language(self) -> str:
        return "c" if self.target == "cpu" else "python"

    @property
    def issued_bytes(self) -> int | None:
        """Like `bytes`, but counting every load and store, so that re-reads show. None for the CPU."""
        with self.sizes.present():
            return self.repeats * self.launch.issued_bytes if isinstance(self.launch, TritonLaunch) else None

    @cached_property
    def resources(self) -> Resources | None:
        """Registers, spills and shared memory, from compiling for the GPU now. None for the CPU, or without Triton."""
        if not isinstance(self.launch, TritonLaunch) or importlib.util.find_spec("triton") is None:
            return None
        from tgrad.kernels.triton.without_gpu.offline import compiling

        with self.sizes.present(), compiling(self.target) as compiled:
            tensors = [torch.empty(concrete(b.span), dtype=b.dtype, device="meta") for b in self.launch.kernel.buffers]
            self.launch.bound(tensors)()
        return compiled[0]

    def notes(self, resources: bool) -> list[str]:
        notes = [*super().notes(resources), *(f"fusion stops: {why}" for why in self.stops)]
        if isinstance(kernel := self.launch.kernel, LoopSummary):
            with self.sizes.present():
                notes.append(kernel.describe())
        if resources and (used := self.resources):
            memory = f"{size_text(used.spill_bytes)} spilled, {size_text(used.shared_bytes)} shared"
            notes.append(f"{used.grid[0]} programs of {used.num_warps} warps, {used.registers} registers, {memory}")
        if resources and self.issued_bytes is not None:
            notes.append(f"{size_text(self.issued_bytes)} issued")
        return notes


def _view_bytes(view: View) -> int:
    stored = math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)
    return stored * view.buffer.dtype.itemsize


def _call_step(call: LibraryCall, place: Mapping[str, Any]) -> ReportStep:
    node, writes = call.node, list(call.results.values())
    name = matmul_function(node).__name__ if node.op is MATMUL else node.op.name
    moved = sum(map(_view_bytes, call.operands)) + sum(b.span * b.dtype.itemsize for b in writes)
    if node.op is LIBRARY and isinstance(routine := node.attrs.routine, InPlace):
        operands = call.operands[1 : len(routine.operands)]
        copied = 0 if routine.into_input or call.donated is not None else 2 * _view_bytes(call.operands[0])
        moved = sum(map(_view_bytes, operands)) + routine.write.elements * writes[0].dtype.itemsize + copied
    if node.op is LIBRARY and isinstance(routine, Barrier):
        moved = 2 * _view_bytes(call.operands[0]) if routine.copies else 0
    if (loop := loop_of(node)) is not None:  # its body's steps count the rest
        moved = sum(2 * x.span * x.dtype.itemsize for at, x in call.results.items() if at >= loop.carries)
    lines = [short_line(node.origin.line)] if node.origin else []
    reads = [view.buffer for view in call.operands]
    name = node.attrs.routine.name if node.op is LIBRARY else name
    return ReportStep(name, concrete(moved), lines, reads, writes, **place)


def _stops(kernel: Kernel, schedule: Schedule, feeders: Sequence[ReportStep]) -> list[str]:
    if isinstance(kernel, LoopSummary):
        return []
    if kernel not in schedule.stops:  # made by the renderer, when it split a reduction
        return [f"it needs the partial results of every program of {step.name}" for step in feeders[-1:]]
    calls = dict.fromkeys(step.name for step in feeders if step.kind == "library")
    return [*schedule.stops[kernel], *(f"it reads the result of {name}, a library call" for name in calls)]


def _with_bodies(schedule: Schedule, repeats: int) -> Iterator[tuple[Schedule, Launch | LibraryCall, int]]:
    """A loop on the host comes after the steps of its body."""
    for work in schedule.work:
        if isinstance(work, LibraryCall):
            for body in work.bodies:
                yield from _with_bodies(body, repeats * concrete(work.node.attrs.routine.length))
        yield schedule, work, repeats


def steps_of(stage: Stage, target: str, sizes: Sizes) -> Iterator[ReportStep]:
    makers: dict[Buffer, ReportStep] = {}
    for position, (schedule, work, repeats) in enumerate(_with_bodies(stage.schedule, 1)):
        place: dict[str, Any] = {"phase": stage.job.phase, "order": stage.order, "anchor": f"s{stage.order}-{position}"}
        if isinstance(work, LibraryCall):
            step = _call_step(work, place)
        else:
            kernel = work.kernel
            reads = list(dict.fromkeys(load.buffer for load in kernel.loads))
            writes = [store.target.buffer for store in kernel.stores]
            place |= {"target": target, "launch": work, "sizes": sizes}
            stops = _stops(kernel, schedule, [makers[buffer] for buffer in reads if buffer in makers])
            moved = concrete(kernel.nbytes)
            step = KernelStep(work.name, moved, description(kernel), reads, writes, stops=stops, **place)
        step.repeats, step.bytes = repeats, step.bytes * repeats
        makers |= dict.fromkeys(step.writes, step)
        yield step
