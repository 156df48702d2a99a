"""Spells the length of each loop as a symbol, wherever it is a size, so that other lengths get the very same kernels.

The symbol keeps its one value. So an axis that is wrongly taken for a length, or is missed, costs no more than a build.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import LIBRARY, MATMUL, RESULT
from tgrad.ir.contractions import CONTRACT
from tgrad.ir.loop import ChunkLoop, Loop, RowLoop, loop_of
from tgrad.ir.movement import BROADCAST, NARROW, PERMUTE, RESHAPE
from tgrad.ir.reductions import extent
from tgrad.ir.size import Symbol, is_symbolic, same
from tgrad.ir.sources import CONST, IOTA
from tgrad.ir.strides import dense_strides, reshape_groups

Place = tuple[Node, int]  # an axis of a node
_NEAR = (0, 1, -1, 2, -2, 3, -3)  # rounds that are outside the loop
_LEAST = 8  # what a plan may assume of a length


class Lengths:
    """`sizes` has the new spelling of each axis that follows from a loop's length."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._neighbours = graph, defaultdict[Place, list[Place]](list)
        self.sizes: dict[Place, int] = {}
        self.symbols: dict[int, Symbol] = {}  # by their values
        if not any(map(loop_of, graph.nodes)):
            return
        for node in graph.nodes:
            for places in _related(node):
                for place in places:
                    self._neighbours[place] += places
        for node in graph.nodes:
            loop = loop_of(node.inputs[0] if node.op is RESULT else node)
            if loop is not None and _has_own_length(loop):
                name = f"rounds{len(self.symbols)}"
                symbol = self.symbols.setdefault(
                    loop.length,
                    Symbol(name, loop.length, "a loop's length", min(loop.length, _LEAST), is_constant=True),
                )
                self._spread(_along_the_loop(node), symbol)

    def _spread(self, pending: list[Place], symbol: Symbol) -> None:
        length = int(symbol.traced)
        while pending:
            node, axis = place = pending.pop()
            size = node.shape[axis]
            if place not in self.sizes and type(size) is int and size:
                near = next((n for n in _NEAR if (not n or length + n > 4) and size % (length + n) == 0), None)
                if near is not None:
                    self.sizes[place] = size // (length + near) * (symbol.number + near)
                    pending += self._neighbours[place]

    def shape(self, node: Node) -> Shape:
        return tuple(self.sizes.get((node, axis), size) for axis, size in enumerate(node.shape))

    def strides(self, node: Node, strides: Shape) -> Shape:
        """Those of a dense tensor, in the new spelling."""
        spelled = dense_strides(self.shape(node), strides)
        return (
            spelled
            if same(dense_strides(node.shape, strides), strides) and not same(self.shape(node), node.shape)
            else strides
        )

    def graph(self) -> Graph:
        graph = self._graph
        new = {x: ir.placeholder(x.attrs.name, self.shape(x), x.dtype, x.device, tracked=False) for x in graph.inputs}
        counts: dict[int, int] = {}  # of the terms of sums along a loop, which a mean divides by
        for node in (x for x in graph.nodes if x not in new):
            with ir.coming_from(node.origin):
                new[node] = self._respelled(node, [new[x] for x in node.inputs], counts)
            if new[node].op.name == "sum" and is_symbolic(count := extent(new[node])) and type(extent(node)) is int:
                counts[extent(node)] = count
        return Graph(*([new[x] for x in each] for each in (graph.inputs, graph.outputs, graph.effects)))

    def _respelled(self, node: Node, inputs: Sequence[Node], counts: dict[int, int]) -> Node:
        shape, loop = self.shape(node), loop_of(node)
        if loop is not None:
            length = self.symbols[loop.length].number if _has_own_length(loop) else loop.length
            return LIBRARY.build(*inputs, replace(loop, length=length))
        if node.op is CONST:
            return ir.full_like(node, node.attrs.value, shape)
        if node.op is IOTA:
            return ir.iota(shape[0], node.dtype, node.device)
        if node.op in (RESHAPE, BROADCAST):
            return node.op.build(inputs[0], shape)
        if node.op is NARROW:
            return ir.narrow(inputs[0], node.attrs.axis, self._start(node, inputs[0]), shape[node.attrs.axis])
        if node.op.name == "div" and (divisor := ir.constant_of(inputs[1])) in counts:
            return inputs[0] / ir.full_like(inputs[1], counts[int(divisor)])
        built = node.with_inputs(inputs)
        return built if node.op is LIBRARY else ir.with_sizes(built, shape)

    def _start(self, part: Node, whole: Node) -> int:
        """One that is near the end stays as near."""
        axis: int = part.attrs.axis
        start: int = part.attrs.start
        after = part.inputs[0].shape[axis] - start
        return whole.shape[axis] - after if type(after) is type(start) is int and after < start else start


def _has_own_length(loop: Loop) -> bool:
    return type(loop.length) is int and not isinstance(loop, ChunkLoop)


def _along_the_loop(node: Node) -> list[Place]:
    loop = loop_of(node.inputs[0] if node.op is RESULT else node)
    assert loop is not None
    rank, skipped = (len(loop.grid), loop.states) if isinstance(loop, RowLoop) else (0, 0)
    if node.op is not RESULT:
        return [(node.inputs[at - skipped], rank) for at in loop.sliced]
    position = node.attrs.position - (0 if isinstance(loop, RowLoop) else loop.carries)
    return [(node, rank)] if 0 <= position < len(loop.stacked) else []


def _related(node: Node) -> Iterator[list[Place]]:
    """Sets of axes whose sizes follow from each other."""
    if node.op is RESHAPE and node.numel:
        source = node.inputs[0]
        for old, new in reshape_groups(source.shape, node.shape):
            yield [*((source, axis) for axis in old), *((node, axis) for axis in new)]
    elif node.op is PERMUTE:
        yield from ([(node, new), (node.inputs[0], old)] for new, old in enumerate(node.attrs.order))
    elif node.op in (MATMUL, CONTRACT):
        (a, b, *bias), last = node.inputs, node.ndim - 1
        yield from ([(x, axis) for x in (node, *node.inputs)] for axis in range(last - 1))
        yield from (
            [(x, last - 1) for x in (node, a, *bias)],
            [(x, last) for x in (node, b, *bias)],
            [(a, last), (b, last - 1)],
        )
    elif node.inputs and node.op.kind is not Kind.OPAQUE:
        yield from ([(x, axis) for x in (node, *node.inputs)] for axis in range(node.ndim))
