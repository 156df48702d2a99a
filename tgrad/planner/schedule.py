"""A program as data: what to allocate, launch, call and free, in order. The executor and the tools all read it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tgrad.ir.calls import LIBRARY, MATMUL
from tgrad.ir.loop import loop_of
from tgrad.ir.printer import UniqueNames
from tgrad.ir.size import same
from tgrad.ir.updates import InPlace
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.renderer import Launch, Renderer
from tgrad.planner.batching import batched
from tgrad.planner.layout import may_be_unbound
from tgrad.planner.plan import LibraryCall, Plan, View
from tgrad.policy import Policy

Stops = Mapping[Kernel, Sequence[str]]
"""Why each kernel did not join those that feed it. One that finishes a split reduction is not listed."""


class Allocate(NamedTuple):
    """Makes a buffer, in the shape in which it is returned or handed to torch. A kernel sees only its address."""

    view: View
    reused: Buffer | None = None  # a dead buffer of that very layout, which takes the place of a new one


class Free(NamedTuple):
    buffers: Sequence[Buffer]


Instruction = Allocate | Launch | LibraryCall | Free


@dataclass(frozen=True)
class Schedule:
    inputs: Sequence[Buffer]
    steps: Sequence[Instruction]
    outputs: Sequence[View]
    stops: Stops
    updates: Sequence[Launch] = ()  # the last phase, after all steps. It stores into inputs, and cannot fail

    @property
    def work(self) -> list[Launch | LibraryCall]:
        return [step for step in self.steps if not isinstance(step, Allocate | Free)] + [*self.updates]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.work if not isinstance(step, LibraryCall)]

    @property
    def with_bodies(self) -> list[Schedule]:
        """Itself, and the bodies of all its loops on the host."""
        return [self, *(inner for call in self.calls for body in call.bodies for inner in body.with_bodies)]

    @property
    def calls(self) -> list[LibraryCall]:
        return [step for step in self.steps if isinstance(step, LibraryCall)]


PlanLoop = Callable[[LibraryCall, str], Launch | LibraryCall]
"""From a call of a loop, and a name for it."""


def render(
    plan: Plan, renderer: Renderer[Any], name: str, plan_loop: PlanLoop = lambda call, name: call
) -> tuple[list[Launch | LibraryCall], Stops]:
    """The plan's steps, with each kernel tiled into one launch or more."""
    names, work, stops = UniqueNames(), list[Launch | LibraryCall](), dict[Kernel, Sequence[str]]()
    for step in plan.steps:
        if isinstance(step, LibraryCall):
            work.append(plan_loop(step, names.new(f"{name}_loop")) if loop_of(step.node) else step)
        else:
            launches = renderer.render(step, names.new(name))
            stops[launches[0].kernel] = plan.stops[step]
            work += launches
    return work, stops


def render_in_batches(
    plan: Plan, renderer: Renderer[Any], name: str, plan_loop: PlanLoop, policy: Policy
) -> tuple[list[Launch | LibraryCall], Stops]:
    work, stops = render(plan, renderer, name, plan_loop)
    names, batches, given = UniqueNames(), {}, set(plan.inputs)

    def batch(launches: Sequence[Launch]) -> Sequence[Launch]:
        singles = {launch.kernel for launch in launches}
        found = renderer.batch(launches, lambda: names.new(f"{name}_batch"))
        batches.update({x.kernel: ["it runs small kernels side by side"] for x in found if x.kernel not in singles})
        return found

    return batched(work, batch, given, policy), {**stops, **batches}


def make_schedule(
    inputs: Sequence[Buffer],
    work: Sequence[Launch | LibraryCall],
    outputs: Sequence[View],
    stops: Stops,
    *,
    reuse: bool,
    updates: Sequence[Launch] = (),
    carries: int = 0,
) -> Schedule:
    """Each buffer is allocated just before its first use, and freed or used again just after its last."""
    last_use = {buffer: position for position, step in enumerate(work) for buffer in _buffers(step)}
    lasting = [*(view.buffer for view in outputs), *(buffer for launch in updates for buffer in _buffers(launch))]
    last_use |= dict.fromkeys(lasting, len(work))
    calls = [step for step in work if isinstance(step, LibraryCall)]
    wanted = [*outputs, *(view for call in calls for view in call.operands)]
    whole = [view for view in wanted if is_whole(view) and not may_be_unbound(view, view.buffer.shape)]
    layouts = {view.buffer: view for view in reversed(whole)}
    seen_by_library = {buffer for call in calls if call.node.op is LIBRARY for buffer in _buffers(call)}

    steps: list[Instruction] = []
    existing = set(inputs)
    # Unlike most inputs, or a library's result, which may be memory that the library keeps.
    owned = _running_products(inputs[:carries], calls, outputs)
    allocated: dict[Buffer, View] = {}
    dead: list[Buffer] = []

    def allocations(buffers: Sequence[Buffer]) -> list[Allocate]:
        found = []
        for buffer in [buffer for buffer in dict.fromkeys(buffers) if buffer not in existing]:
            view = allocated[buffer] = layouts.get(buffer, View.of(buffer))
            spare = (x for x in dead if reuse and x in allocated and x not in seen_by_library)
            reused = next((x for x in spare if _is_same_layout(allocated[x], view)), None)
            if reused is not None:
                dead.remove(reused)
            found.append(Allocate(view, reused))
            existing.add(buffer)
            owned.add(buffer)
        return found

    for position, step in enumerate(work):
        if isinstance(step, LibraryCall):
            existing.update(step.results.values())
        new = allocations(_buffers(step))
        if dead:
            steps.append(Free(dead))
        steps += new
        dead = [buffer for buffer in dict.fromkeys(_buffers(step)) if last_use[buffer] == position]
        if isinstance(step, LibraryCall):
            step = step._replace(donated=_donated(step, dead, owned))
            if step.donated is not None:  # its memory lives on in the result
                allocated.pop(step.operands[step.donated].buffer, None)
            if step.node.op is MATMUL or (_in_place(step) and not step.node.attrs.routine.into_input):
                owned.update(step.results.values())
            elif _in_place(step):
                owned.difference_update(_buffers(step))  # the journal keeps its indices
        steps.append(step)
    dead = []
    steps += allocations([view.buffer for view in outputs])  # those without elements, which nothing writes
    return Schedule(inputs, steps, outputs, stops, updates)


def _running_products(carries: Sequence[Buffer], calls: Sequence[LibraryCall], outputs: Sequence[View]) -> set[Buffer]:
    """The carries that a product of the round before has made for them alone."""
    products, results = {call.results[0] for call in calls if call.node.op is MATMUL}, [view.buffer for view in outputs]
    return {carry for carry, new in zip(carries, results, strict=False) if new in products and results.count(new) == 1}


def _buffers(step: Launch | LibraryCall) -> list[Buffer]:
    if isinstance(step, LibraryCall):
        return [*(operand.buffer for operand in step.operands), *step.results.values()]
    return step.kernel.buffers


def is_whole(view: View) -> bool:
    return same((view.offset, math.prod(view.shape)), (0, view.buffer.span)) and 0 not in view.strides


def _is_same_layout(first: View, second: View) -> bool:
    same_kind = (first.buffer.dtype, first.buffer.device) == (second.buffer.dtype, second.buffer.device)
    return same_kind and same((first.shape, first.strides), (second.shape, second.strides))


def _in_place(call: LibraryCall) -> bool:
    return call.node.op is LIBRARY and isinstance(call.node.attrs.routine, InPlace)


def _donated(call: LibraryCall, dead: Collection[Buffer], owned: Collection[Buffer]) -> int | None:
    """The operand that the call may write its result into, which saves a copy and a buffer."""
    if _in_place(call):
        position = 0
    elif call.node.op is MATMUL and len(call.operands) == 3:
        position, result = 2, call.results[0]
        if not same(call.operands[2][1:], View.of(result)[1:]) or not is_whole(call.operands[2]):
            return None
    else:
        return None
    buffer = call.operands[position].buffer
    is_free = buffer in dead and sum(operand.buffer is buffer for operand in call.operands) == 1
    if _in_place(call) and call.node.attrs.routine.into_input:
        assert is_free, "an input is read after it is written in place"
        return None  # its routine writes into the input itself, so that the write can be undone
    return position if is_free and buffer in owned else None
