"""Cuts a loop into blocks of rows that never meet, so that one kernel can take each block through all its rounds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import MATMUL, RESULT
from tgrad.ir.indexing import GATHER
from tgrad.ir.loop import BlockLimits, ChunkLoop, Loop, RowLoop, loop_of, with_loops_replaced
from tgrad.ir.movement import BROADCAST, PERMUTE, RESHAPE
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.size import exact_quotient, hint
from tgrad.ir.sources import CONST
from tgrad.ir.strides import reshape_groups
from tgrad.policy import Policy
from tgrad.rewrites.simplify import simplify
from tgrad.rewrites.thin_products import as_sum

Place = tuple[Node, int]  # an axis of a node


class _Rows(NamedTuple):
    """Axes that can be cut alike. The blocks of a reduction over them are folded after the loop."""

    axes: Mapping[Node, int]
    folded: Mapping[Node, str]  # by the body's outputs
    blocks: int = 1


def in_row_loops(graph: Graph, limits: BlockLimits, policy: Policy) -> Graph:
    """For a simplified graph whose loops are pruned."""
    read = {
        (x.inputs[0].attrs.routine, x.attrs.position) for x in graph.nodes if x.op is RESULT and loop_of(x.inputs[0])
    }

    def replacement(call: Node, loop: Loop) -> list[Node | None] | None:
        if isinstance(loop, ChunkLoop) or not _fits_a_kernel(loop.body, graph.device, limits, policy):
            return None
        largest = max(
            (x for x in loop.body.nodes if x not in loop.body.inputs[loop.sliced.stop :]), key=lambda x: hint(x.numel)
        )
        body = simplify(loop.body.rebuilt(rewrite=lambda x: as_sum(x) if x.op is MATMUL else x), policy)
        cuts, elements = _choose_blocks(_independent_rows(body, loop.states), hint(largest.numel), limits, policy)
        kept = [at for at in range(loop.carries) if (loop, at) in read]
        return _as_row_loop(call, loop, body, cuts, kept) if elements <= limits.most else None

    return with_loops_replaced(graph, replacement)


def _fits_a_kernel(body: Graph, device: torch.device, limits: BlockLimits, policy: Policy) -> bool:
    for node in body.nodes:
        if node.op is MATMUL:
            *_, depth, columns = hint(node.inputs[1].shape)
            is_small = depth * columns <= policy.loop_weight_elements
            if not is_small or hint(node.numel) * depth > limits.multiplications:
                return False
        elif (
            node.op.kind in (Kind.OPAQUE, Kind.SCATTER)
            or node.device != device
            or node.dtype not in ir.DTYPES
            or 0 in node.shape
        ):
            return False
    return bool(body.nodes)


def _links(node: Node) -> tuple[list[list[Place]], list[Place]]:
    """The sets of axes that have to be cut alike, and the axes that cannot be cut."""
    everyone, source = [node, *node.inputs], node.inputs[0]
    if node.op is PERMUTE:
        return [[(node, new), (source, old)] for new, old in enumerate(node.attrs.order)], []
    if node.op is RESHAPE:
        groups = list(reshape_groups(source.shape, node.shape))
        inner = [
            (x, axis) for group in groups for x, axes in zip((source, node), group, strict=True) for axis in axes[1:]
        ]
        return [[(source, old[0]), (node, new[0])] for old, new in groups], inner
    if node.op is BROADCAST or node.op.kind in (Kind.REDUCE, Kind.ELEMENTWISE):
        return [[(x, axis) for x in everyone if x.shape[axis] != 1] for axis in range(node.ndim)], []
    along = node.attrs.axis
    alike = [[(x, axis) for x in everyone] for axis in range(node.ndim) if axis != along]
    if node.op is GATHER:
        return [*alike, [(node, along), (node.inputs[1], along)]], [(source, along)]
    return alike, [(x, along) for x in everyone]


def _independent_rows(body: Graph, states: int) -> list[_Rows]:
    groups: dict[Place, list[Place]] = {}

    def join(places: Sequence[Place]) -> None:
        found = sorted({id(x): x for x in (groups.setdefault(place, [place]) for place in places)}.values(), key=len)
        for other in found[:-1]:
            found[-1] += other
            groups.update(dict.fromkeys(other, found[-1]))

    whole: set[Place] = set()
    for node in (x for x in body.nodes if x.inputs):
        alike, uncut = _links(node)
        whole.update(uncut)
        for places in alike:
            join(places)
    for carry, update in zip(body.inputs[:states], body.outputs, strict=False):
        for axis in range(carry.ndim):
            join([(carry, axis), (update, axis)])
    readers = Counter([*(x for node in body.nodes for x in node.inputs), *body.outputs[:states]])
    found = []
    for group in {id(x): x for x in groups.values()}.values():
        axes = dict(group)
        reductions = [x for x in body.nodes if x.op.kind is Kind.REDUCE and axes.get(x.inputs[0]) in x.attrs.axes]
        is_own = len(axes) == len(group) and whole.isdisjoint(group) and not any(readers[x] for x in reductions)
        if (
            is_own
            and any(x in axes for x in body.inputs[:states] or body.inputs)
            and all(x.shape[at] != 1 for x, at in group)
        ):
            found.append(_Rows(axes, {x: x.op.name for x in reductions}))
    return sorted(found, key=lambda rows: min(rows.axes[x] for x in body.inputs if x in rows.axes))


def _choose_blocks(
    found: Sequence[_Rows], elements: int, limits: BlockLimits, policy: Policy
) -> tuple[list[_Rows], int]:
    """Also gives the elements that are left to a block."""
    wanted, cuts = min(max(elements // limits.enough, limits.least), limits.wanted), []
    for rows in found:
        sizes = {x.shape[axis] for x, axis in rows.axes.items()}
        shortest = min(sizes, key=hint)
        if all(type(size) is int for size in sizes):
            common = math.gcd(*sizes)
            counts = [n for d in range(1, math.isqrt(common) + 1) if common % d == 0 for n in (d, common // d)]
        else:
            counts = [1, *[shortest] * all(exact_quotient(size, shortest) is not None for size in sizes)]
        fewest_rows = min(policy.folded_rows, hint(shortest)) if rows.folded else 1
        counts = [
            n
            for n in counts
            if hint(shortest) >= fewest_rows * hint(n) and (4 * elements >= limits.least * hint(n) or n == 1)
        ]
        count = min(counts, key=lambda n: (max(elements / hint(n), wanted), hint(n)))
        if type(count) is not int or count > 1:
            cuts.append(rows._replace(blocks=count))
            elements //= max(hint(count), 1)
    return cuts, elements


def _block_shape(node: Node, cuts: Sequence[_Rows]) -> ir.Shape:
    counts = {rows.axes[node]: rows.blocks for rows in cuts if node in rows.axes}
    return tuple(
        exact_quotient(size, counts[axis]) or 1 if axis in counts else size for axis, size in enumerate(node.shape)
    )


def _split(like: Node, cuts: Sequence[_Rows], leading: ir.Shape) -> tuple[ir.Shape, list[int]]:
    """The shape in which each cut axis is two, with every axis of the grid, and the order that puts those first."""
    shape = [*(1 for rows in cuts if like not in rows.axes), *leading]
    places = dict(zip((at for at, rows in enumerate(cuts) if like not in rows.axes), range(len(shape)), strict=False))
    for axis, size in enumerate(_block_shape(like, cuts)):
        for at, rows in enumerate(cuts):
            if rows.axes.get(like) == axis:
                places[at] = len(shape)
                shape.append(rows.blocks)
        shape.append(size)
    grid = [places[at] for at in range(len(cuts))]
    return tuple(shape), [*grid, *(axis for axis in range(len(shape)) if axis not in grid)]


def _in_blocks(x: Node, like: Node, cuts: Sequence[_Rows]) -> Node:
    shape, order = _split(like, cuts, x.shape[: x.ndim - like.ndim])
    moved = ir.permute(ir.reshape(x, shape), order)
    return ir.broadcast(moved, (*(rows.blocks for rows in cuts), *moved.shape[len(cuts) :]))


def _from_blocks(x: Node, like: Node, cuts: Sequence[_Rows]) -> Node:
    for axis, rows in enumerate(cuts):
        if like in rows.folded:
            x = PRIMITIVES[rows.folded[like]].build(x, [axis])
        elif like not in rows.axes:  # each block has computed the same
            x = ir.narrow(x, axis, 0, 1)
    leading = x.shape[len(cuts) : x.ndim - like.ndim]
    _, order = _split(like, cuts, leading)
    return ir.reshape(ir.permute(x, sorted(range(x.ndim), key=order.__getitem__)), (*leading, *like.shape))


def _as_row_loop(call: Node, loop: Loop, body: Graph, cuts: Sequence[_Rows], kept: Sequence[int]) -> list[Node | None]:
    """`kept` are the carries whose last values are read."""

    def placeholder(x: Node) -> Node:
        return ir.placeholder(x.attrs.name, _block_shape(x, cuts), x.dtype, x.device, tracked=False)

    inputs = [*map(placeholder, body.inputs)]
    new = dict(zip(body.inputs, inputs, strict=True))
    operands = [
        _in_blocks(x, like, cuts)
        for x, like in zip(call.inputs[loop.states :], body.inputs[loop.states :], strict=True)
    ]
    counters = [ir.placeholder(name, (), torch.int32, body.device, tracked=False) for name in ("done", "remaining")]
    for at, (carry, first) in enumerate(zip(body.inputs[: loop.states], call.inputs, strict=False)):
        start = ir.full_like(new[carry], first.attrs.value) if first.op is CONST else placeholder(carry)
        if first.op is not CONST:
            inputs.append(start)
            operands.append(_in_blocks(first, carry, cuts))
        new[carry] = ir.where(ir.eq(counters[at >= loop.carries], 0), start, new[carry])
    for node in (x for x in body.nodes if x not in new):
        with ir.coming_from(node.origin):
            if node.op is CONST:
                new[node] = ir.full_like(node, node.attrs.value, _block_shape(node, cuts))
            elif node.op in (RESHAPE, BROADCAST):
                new[node] = node.op.build(new[node.inputs[0]], _block_shape(node, cuts))
            else:
                new[node] = node.op.build(*(new[x] for x in node.inputs), *node.attrs)
    finals, stacked = [body.outputs[at] for at in kept], body.outputs[loop.states :]
    blocked = Graph([*inputs, *counters], [new[x] for x in (*body.outputs, *finals)])
    grid = tuple(rows.blocks for rows in cuts)
    routine = RowLoop(
        blocked,
        loop.length,
        loop.carries,
        loop.slices,
        loop.reverse,
        loop.replayed,
        None,
        grid,
        len(finals),
        range(len(body.inputs), len(inputs)),
    )
    results = [
        _from_blocks(x, like, cuts) for x, like in zip(ir.library(routine, operands), (*stacked, *finals), strict=True)
    ]
    last = dict(zip(kept, results[len(stacked) :], strict=True))
    return [*map(last.get, range(loop.carries)), *results[: len(stacked)]]
