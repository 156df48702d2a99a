"""Says where each buffer of a loop's body lies in the tensors of the program around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tgrad.ir import Graph, Node, Shape
from tgrad.ir.loop import Loop, RowLoop
from tgrad.ir.strides import dense_strides
from tgrad.kernels.index import Axis, Index, weighted
from tgrad.kernels.kernel import Access, Buffer, Store, constant
from tgrad.kernels.loop import Binding, LoopKernel, LoopSummary, Role, slot_count
from tgrad.kernels.renderer import Launch
from tgrad.planner.plan import LibraryCall, Plan, View
from tgrad.rewrites.ownership import Request, Sharing

_ALIGNMENT = 32  # elements; blocks of temporaries keep to cache lines of their own


class Body(NamedTuple):
    """One of the graphs that a loop runs in each round, with the layouts of its inputs and outputs."""

    graph: Graph
    input_strides: Sequence[Shape]
    requests: Sequence[Request]


def bodies_of(call: LibraryCall) -> list[Body]:
    """The main one, and then any that computes the replayed carries."""
    loop: Loop = call.node.attrs.routine
    dense = [dense_strides(x.shape) for x in loop.body.inputs[: loop.states]]
    operands = call.operands if isinstance(loop, RowLoop) else call.operands[loop.states :]
    given = zip(loop.body.inputs[loop.states :], operands, strict=False)
    strides = [*dense, *(_last(view.strides, x.ndim) for x, view in given)]
    requests = [Request(each, Sharing.NONE, "next_state") for each in dense]
    if isinstance(loop, RowLoop):
        strides += [(), ()]
        results = ((call.results[at], x) for at, x in enumerate(loop.body.outputs[loop.states :]))
        others = [Request(_last(buffer.strides, x.ndim), Sharing.NONE, buffer.name) for buffer, x in results]
    else:
        others = [Request(None, Sharing.ANY)] * len(loop.stacked)
    main = Body(loop.main, strides, [*requests[: loop.carries], *others])
    return [main, Body(loop.replay, strides[loop.carries :], requests[loop.carries :])] if loop.replayed else [main]


def _last(strides: Shape, count: int) -> Shape:
    return strides[len(strides) - count :]


def loop_kernel(call: LibraryCall, plans: Sequence[Plan], launches: Sequence[Sequence[Launch]]) -> LoopKernel:
    """`plans` are those of `bodies_of`, and `launches` their steps."""
    loop: RowLoop = call.node.attrs.routine
    rank, inputs = len(loop.grid), loop.body.inputs

    def within(view: View, role: Role) -> Binding:
        step = view.strides[rank] if role is Role.ROUND else 0
        return Binding(role, view.buffer, view.offset, view.strides[:rank], step)

    def temporary(like: Node | Buffer, elements: int, count: int, role: Role) -> Binding:
        shape = (*loop.grid, count, (elements + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)
        name = like.name if isinstance(like, Buffer) else "states"
        buffer = Buffer(name, shape, dense_strides(shape), like.dtype, like.device)
        return Binding(role, buffer, 0, buffer.strides[:rank], shape[-1])

    carries = [temporary(x, x.numel, 2, Role.CARRY) for x in inputs[: loop.carries]]
    slots = [temporary(x, x.numel, slot_count(loop.length), Role.SLOT) for x in inputs[loop.carries : loop.states]]
    roles = [
        Role.ROUND if at in loop.sliced else Role.FIRST if at in loop.starts else Role.FIXED
        for at in range(len(inputs))
    ]
    read = [
        *carries,
        *slots,
        *map(within, call.operands, roles[loop.states :]),
        Binding(Role.DONE),
        Binding(Role.REMAINING),
    ]
    results = [View.of(call.results[at]) for at in range(len(loop.results))]
    written = [x._replace(role=Role.NEXT_CARRY) for x in carries]
    written += [within(view, Role.ROUND if at < len(loop.stacked) else Role.LAST) for at, view in enumerate(results)]
    ends = [(read, written), (read[loop.carries :], [x._replace(role=Role.NEXT_SLOT) for x in slots])]
    bindings: dict[Buffer, Binding] = {}
    for plan, (own_inputs, own_outputs) in zip(plans, ends, strict=False):
        bindings |= zip(
            [*plan.inputs, *(view.buffer for view in plan.outputs)], [*own_inputs, *own_outputs], strict=True
        )
    kernels = [launch.kernel for each in launches for launch in each]
    used = dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers)
    bindings = {x: bindings.get(x) or temporary(x, x.span, 1, Role.FIXED) for x in used}
    given = {view.buffer for view in call.operands}
    stored = dict.fromkeys(x.buffer for x in bindings.values() if x.buffer is not None and x.buffer not in given)
    stores = tuple(Store(_whole(View.of(x)), constant(0, x.dtype), frozenset()) for x in stored)
    origins = tuple(dict.fromkeys(origin for kernel in kernels for origin in kernel.origins))
    reads, blocks = [*map(_whole, call.operands)], math.prod(loop.grid)
    summary = LoopSummary(
        (), stores, origins=origins, reads=reads, rounds=loop.length, blocks=blocks, replays=bool(loop.replayed)
    )
    main, *replay = launches
    return LoopKernel(loop.grid, loop.length, loop.reverse, main, replay[0] if replay else (), bindings, summary)


def _whole(view: View) -> Access:
    axes = [
        Index.of(Axis(size)) if type(stride) is not int or stride else Index()
        for size, stride in zip(*view[1:3], strict=True)
    ]
    return Access(view.buffer, weighted(axes, view.strides) + view.offset)
