"""Computes a row region a few rows at a time, so that its large values are never held whole.

The loop is written out in the graph. Its rounds differ only in offsets, so they share their kernels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.markers import copy
from tgrad.ir.movement import BROADCAST, RESHAPE
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.reductions import COMBINERS
from tgrad.ir.size import hint, is_symbolic
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import dimensions
from tgrad.rewrites.row_regions import RowRegion, find_regions, rows_per_chunk


def in_chunks(graph: Graph, repeated: Collection[Shape], policy: Policy) -> Graph:
    """For a simplified graph.

    `repeated` has the dimensions of products that several passes compute. Those go in chunks even where they are needed
    whole: a library may round a chunk differently, and a saved maximum would then equal no recomputed value.
    """
    while regions := find_regions(graph, policy):
        graph = graph.rebuilt(_chunked(regions[0]))
        if len(find_regions(graph, policy)) >= len(regions):
            break  # so many rows that even a chunk is huge
    while whole := [x for x in graph.nodes if x.op is MATMUL and dimensions(x) in repeated]:
        graph = graph.rebuilt(_chunked(RowRegion(whole[:1], policy, {whole[0]: range(1)}, escaping={whole[0]: None})))
    return graph


def _with_rows(shape: Sequence[int], axes: range, count: int) -> tuple[int, ...]:
    """Of the same rank, so that the axes that ops name keep their meaning."""
    return (*shape[: axes.start], *[1] * (len(axes) - 1), count, *shape[axes.stop :])


def _rows_of(x: Node, axes: range, start: int, count: int) -> Node:
    if x.op is BROADCAST:  # slice before repeating, so that a gradient or a copy stays small
        core = x.inputs[0]
        if math.prod(core.shape[axis] for axis in axes) > 1:
            shape = (*core.shape[: axes.start], *(x.shape[axis] for axis in axes), *core.shape[axes.stop :])
            core = _sliced(ir.broadcast(core, shape), axes, start, count)
        return ir.broadcast(core, _with_rows(x.shape, axes, count))
    return _sliced(x, axes, start, count)


def _sliced(x: Node, axes: range, start: int, count: int) -> Node:
    total = math.prod(x.shape[axis] for axis in axes)
    return ir.narrow(ir.reshape(x, _with_rows(x.shape, axes, total)), axes[-1], start, count)


def _cuts(rows: int, step: int) -> list[int]:
    """Where each chunk starts, and the end. Symbolic rows go in a fixed number of chunks, which grow with them."""
    if not is_symbolic(rows):
        return [*range(0, rows, step), rows]
    count = math.ceil(hint(rows) / step)
    return [*(at * (rows // count) for at in range(count)), rows]


def _chunked(region: RowRegion) -> dict[Node, Node]:
    """Replacements for the region's folds and for the values that escape from it."""
    pieces: dict[Node, list[Node]] = {node: [] for node in region.escaping}
    totals: dict[Node, Node] = {}
    for start, end in itertools.pairwise(_cuts(region.row_count, rows_per_chunk(region.products[0], region.policy))):
        chunk = _Chunk(region, start, end - start)
        for node in region.rows:
            with ir.coming_from(node.origin):
                chunk.values[node] = chunk.row_wise(node)
        for node in region.folds:
            with ir.coming_from(node.origin):
                totals[node] = chunk.folded_into(node, totals.get(node))
        for node, found in pieces.items():
            found.append(chunk.values[node])
    whole = {node: ir.cast(total, node.dtype) for node, total in totals.items()}
    for node, found in pieces.items():
        with ir.coming_from(node.origin):
            joined = ir.concat([copy(x, "chunk") if x.op is not MATMUL else x for x in found], region.rows[node][-1])
            whole[node] = ir.reshape(copy(joined, "joined"), node.shape)
    return whole


class _Chunk:
    def __init__(self, region: RowRegion, start: int, count: int) -> None:
        self._region, self._start, self._count = region, start, count
        self.values: dict[Node, Node] = {}

    def _operand(self, x: Node, axes: range) -> Node:
        return self.values[x] if x in self.values else _rows_of(x, axes, self._start, self._count)

    def row_wise(self, node: Node) -> Node:
        axes = self._region.rows[node]
        if node.op in (RESHAPE, BROADCAST):
            return node.op.build(self.values[node.inputs[0]], _with_rows(node.shape, axes, self._count))
        if node.op is MATMUL:
            a, b, *bias = node.inputs
            return ir.matmul(
                self._operand(a, axes), b, *(x if x.shape[0] == 1 else self._operand(x, axes) for x in bias)
            )
        return node.op.build(*(self._operand(x, axes) for x in node.inputs), *node.attrs)

    def folded_into(self, node: Node, total: Node | None) -> Node:
        if node.op.kind is Kind.REDUCE:
            part = ir.reshape(node.op.build(self.values[node.inputs[0]], *node.attrs), node.shape)
            return part if total is None else PRIMITIVES[COMBINERS[node.op.name]].build(total, part)
        a, b = self._operand(node.inputs[0], range(1, 2)), self._operand(node.inputs[1], range(1))
        if total is None:
            return ir.widen(ir.matmul(a, b, *node.inputs[2:]))
        # A running sum in a half dtype would be rounded once for each chunk.
        return copy(total + ir.widen(ir.matmul(a, b)), "total") if node.dtype in ir.HALVES else ir.matmul(a, b, total)
