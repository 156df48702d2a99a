"""Computes a row region a few rows at a time, so that its large values are never held whole.

The chunks are the rounds of a loop on the host, which carries the sums over all rows. A last chunk of another size
follows the loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.conditions import decide
from tgrad.ir.loop import ChunkLoop
from tgrad.ir.markers import copy
from tgrad.ir.movement import BROADCAST, RESHAPE
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.reductions import COMBINERS, identity
from tgrad.ir.size import hint, is_symbolic, same
from tgrad.ir.sources import CONST
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import dimensions
from tgrad.rewrites.row_regions import RowRegion, find_regions, operand_rows, rows_per_chunk


def in_chunks(graph: Graph, repeated: Collection[Shape], policy: Policy) -> Graph:
    """For a simplified graph.

    `repeated` has the dimensions of products that several passes compute. Those go in chunks even where they are needed
    whole: a library may round a chunk differently, and a saved maximum would then equal no recomputed value.
    """
    while regions := find_regions(graph, policy):
        graph = graph.rebuilt(_chunked(regions[0]))
        if len(find_regions(graph, policy)) >= len(regions):
            break  # so many rows that even a chunk is huge
    while whole := [x for x in graph.nodes if x.op is MATMUL and dimensions(x) in repeated and _has_chunks(x, policy)]:
        graph = graph.rebuilt(_chunked(RowRegion(whole[:1], policy, {whole[0]: range(1)}, escaping={whole[0]: None})))
    return graph


def _with_rows(shape: Sequence[int], axes: range, count: int) -> tuple[int, ...]:
    """Of the same rank, so that the axes that ops name keep their meaning."""
    return (*shape[: axes.start], *[1] * (len(axes) - 1), count, *shape[axes.stop :])


def _rows_of(x: Node, axes: range, start: int, count: int) -> Node:
    total = math.prod(x.shape[axis] for axis in axes)
    return ir.narrow(ir.reshape(x, _with_rows(x.shape, axes, total)), axes[-1], start, count)


def _equal_chunks(rows: int, step: int) -> tuple[int, int]:
    """How many there are, and their rows. Symbolic rows go in a fixed number of chunks, which grow with them.

    Too few rows to fill those stay whole.
    """
    if not is_symbolic(rows):
        return rows // step, step
    count = math.ceil(hint(rows) / step)
    return (count - 1, rows // count) if decide(rows, ">=", 2 * count) else (0, 0)


def _has_chunks(product: Node, policy: Policy) -> bool:
    return _equal_chunks(product.shape[0], rows_per_chunk(product, policy))[0] > 0


def _chunked(region: RowRegion) -> dict[Node, Node]:
    """Replacements for the region's folds and for the values that escape from it."""
    rounds, size = _equal_chunks(region.row_count, rows_per_chunk(region.products[0], region.policy))
    totals, pieces = [_first_total(x) for x in region.folds], list[Sequence[Node]]()
    if rounds:
        totals, joined = _in_a_loop(region, totals, rounds, size)
        pieces.append(joined)
    if not same(rest := region.row_count - rounds * size, 0):
        last = _Chunk(region, rest, lambda x, axes: _rows_of(x, axes, rounds * size, rest), lambda x: x)
        totals = last.totals(totals)
        pieces.append([x if x.op is MATMUL else copy(x, "chunk") for x in last.escaping])
    whole = {node: ir.cast(total, node.dtype) for node, total in zip(region.folds, totals, strict=True)}
    for node, found in zip(region.escaping, zip(*pieces, strict=True), strict=True):
        with ir.coming_from(node.origin):
            whole[node] = ir.reshape(ir.concat(found, region.rows[node][-1]), node.shape)
    return whole


def _first_total(fold: Node) -> Node:
    """In float32 at least. In a half dtype it would be rounded once for each chunk."""
    if fold.op is not MATMUL:
        return ir.full_like(fold, identity(fold.op.name, fold.dtype))
    return ir.broadcast(ir.widen(fold.inputs[2] if fold.inputs[2:] else ir.full_like(fold, 0)), fold.shape)


def _in_a_loop(region: RowRegion, firsts: Sequence[Node], rounds: int, size: int) -> tuple[list[Node], list[Node]]:
    """The totals after these chunks, and their rows of each value that escapes."""
    slices: dict[Node, Node] = {}
    invariants: dict[Node, Node] = {}

    def sliced(x: Node, axes: range) -> Node:
        rows, axis = _rows_of(x, axes, 0, rounds * size), axes[-1]
        apart = ir.reshape(rows, (*rows.shape[:axis], rounds, size, *rows.shape[axis + 1 :]))
        sequence = ir.permute(apart, [axis, *range(axis), *range(axis + 1, apart.ndim)])
        return slices.setdefault(sequence, ir.placeholder("rows", sequence.shape[1:], x.dtype, x.device, tracked=False))

    def fixed(x: Node) -> Node:
        return x if x.op is CONST else invariants.setdefault(x, ir.placeholder_like("weight", x, tracked=False))

    chunk, carries = (
        _Chunk(region, size, sliced, fixed),
        [ir.placeholder_like("total", x, tracked=False) for x in firsts],
    )
    outputs = [*chunk.totals(carries), *chunk.escaping]
    body = Graph([*carries, *slices.values(), *invariants.values()], outputs)
    with ir.coming_from(region.products[0].origin):
        results = ir.library(ChunkLoop(body, rounds, len(carries), len(slices)), [*firsts, *slices, *invariants])
        joined = []
        for node, stacked in zip(region.escaping, results[len(carries) :], strict=True):
            axes = region.rows[node]
            moved = ir.permute(stacked, [*range(1, axes.stop), 0, *range(axes.stop, stacked.ndim)])
            joined.append(ir.reshape(moved, _with_rows(node.shape, axes, rounds * size)))
    return results[: len(carries)], joined


class _Chunk:
    """`sliced` gives its rows of a value from outside the region, and `fixed` a value that all chunks read whole."""

    def __init__(
        self, region: RowRegion, count: int, sliced: Callable[[Node, range], Node], fixed: Callable[[Node], Node]
    ) -> None:
        self._region, self._count, self._sliced, self._fixed = region, count, sliced, fixed
        self._values: dict[tuple[Node, range], Node] = {}
        for node, axes in region.rows.items():
            self._operand(node, axes)
        self.escaping = [self._values[x, region.rows[x]] for x in region.escaping]

    def totals(self, before: Sequence[Node]) -> list[Node]:
        return list(map(self._folded_into, self._region.folds, before))

    def _operand(self, x: Node, axes: range) -> Node:
        if (x, axes) not in self._values:
            with ir.coming_from(x.origin):
                self._values[x, axes] = self._rows(x, axes)
        return self._values[x, axes]

    def _rows(self, node: Node, axes: range) -> Node:
        """A large value from outside, such as the one-hot rows of a target, is made in chunks too."""
        region, shape = self._region, _with_rows(node.shape, axes, self._count)
        if node.op is CONST:
            return ir.full_like(node, node.attrs.value, shape)
        if node.op is BROADCAST and node not in region.rows:  # slice before repeating
            core = node.inputs[0]
            if all(same(core.shape[axis], 1) for axis in axes):
                return ir.broadcast(self._fixed(core), shape)
            wide = (*core.shape[: axes.start], *node.shape[axes.start : axes.stop], *core.shape[axes.stop :])
            return ir.broadcast(
                self._operand(core, axes) if same(wide, core.shape) else self._sliced(ir.broadcast(core, wide), axes),
                shape,
            )
        if node.op is MATMUL and node in region.rows:
            a, b, *bias = node.inputs
            added = (self._fixed(x) if same(x.shape[0], 1) else self._operand(x, axes) for x in bias)
            return ir.matmul(self._operand(a, axes), self._fixed(b), *added)
        if node in region.rows:
            own: range | None = next(region.rows[x] for x in node.inputs if x in region.rows)
        else:
            own = operand_rows(node, axes) if region.is_large(node) else None
        if own is None:
            return self._sliced(node, axes)
        operands = [self._operand(x, own) for x in node.inputs]
        return node.op.build(*operands, *([shape] if node.op in (RESHAPE, BROADCAST) else node.attrs))

    def _folded_into(self, node: Node, total: Node) -> Node:
        with ir.coming_from(node.origin):
            if node.op.kind is Kind.REDUCE:
                part = node.op.build(self._operand(node.inputs[0], self._region.rows[node.inputs[0]]), *node.attrs)
                return PRIMITIVES[COMBINERS[node.op.name]].build(total, ir.reshape(part, node.shape))
            a, b = self._operand(node.inputs[0], range(1, 2)), self._operand(node.inputs[1], range(1))
            return total + ir.widen(ir.matmul(a, b)) if node.dtype in ir.HALVES else ir.matmul(a, b, total)
