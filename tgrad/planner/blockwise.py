"""The pieces that compute an implicit matrix a block at a time: its reductions, its consumers and its stores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from tgrad import ir
from tgrad.ir import Kind, Node, Shape
from tgrad.ir.contractions import CONTRACT, is_implicit_product
from tgrad.ir.size import exact_quotient, fixed, hint
from tgrad.kernels.index import Axis, Index, weighted
from tgrad.kernels.kernel import Access, Buffer, Expr, Factors, Reduction, Store, expr
from tgrad.planner.layout import Layout
from tgrad.planner.pieces import Piece, axes_of, origins_of, without_divisions
from tgrad.planner.scalarise import Coordinates, Scalariser, Work, converted, masked_load
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import Frame, Side, frames_of, is_thin_slice


class ImplicitMatrices:
    """Of one graph. `stored` are the matrices that ordinary work reads, and thin slices. `inlined` are all the rest."""

    def __init__(self, nodes: Sequence[Node], layout: Layout, policy: Policy) -> None:
        self._nodes, self._layout, self._policy = nodes, layout, policy
        self._frames = frames = frames_of(nodes, lambda x: is_implicit_product(x) and not layout.is_call(x), policy)
        self._axis_of_width = functools.cache(Axis)  # so that equal products are one expression
        self._domains: dict[Node, tuple[Node, Frame]] = {x: (x, frame) for x, frame in frames.items()}
        self.stored: set[Node] = set()
        for node in nodes:
            read = [x for x in node.inputs if x in frames]
            if node.op is CONTRACT and not node.attrs.is_implicit and not layout.is_call(node):
                plain = Side(node.ndim - 2), Side(node.ndim - 1)
                self._domains[node] = node.inputs[0], frames.get(node.inputs[0], plain)
            elif read and node.op.kind is Kind.REDUCE:
                self._domains[node] = read[0], frames[read[0]]
            elif read and is_thin_slice(node, frames[read[0]], policy):
                self._domains[node] = node, frames[read[0]]
                self.stored.add(node)
            elif node not in frames and not layout.is_call(node):
                self.stored.update(read)
        self.inlined = self._as_large() - self.stored

    def _private_axis(self, width: int) -> Axis:
        """Its width may be spelled as a loop's length, and kernels need the number."""
        return self._axis_of_width(fixed(width))

    def _as_large(self) -> set[Node]:
        """The matrices, and the masks, biases and random draws that are as large as one member of their batch."""
        least = {x: math.prod(hint(x.shape[side.axis]) for side in frame) for x, frame in self._domains.values()}
        for node in reversed(self._nodes) if least else ():
            if node in least and node.op is not CONTRACT and node not in self._layout.stored:
                for x in node.inputs:
                    is_large = self._policy.large_value_ratio * hint(x.numel) > least[node]
                    if is_large and x.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT):
                        least.setdefault(x, least[node])
        return {x for x in least if x in self._frames or x.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT)}

    def pieces(self, buffers: Mapping[Node, Buffer]) -> dict[Node, Piece]:
        """For those roots that have a product to compute."""
        found = {node: self._piece(node, buffers) for node in buffers if node in self._domains}
        return {node: piece for node, piece in found.items() if any(x.op == "product" for x in piece.values)}

    def _operand(self, buffers: Mapping[Node, Buffer], product: Node, position: int, at: Coordinates) -> Expr:
        base, shape, strides, offset = self._layout.operands[product][position]
        return masked_load(Access(buffers[base], weighted(at, strides) + offset), at, shape)

    def _piece(self, node: Node, buffers: Mapping[Node, Buffer]) -> Piece:
        (domain, frame), buffer = self._domains[node], buffers[node]
        operand = functools.partial(self._operand, buffers)
        scalariser = _BlockScalariser(buffers, self._policy, operand, self._private_axis)
        axes, matrix, at = _coordinates(domain.shape, frame)
        reduced, private = frozenset[Axis](), frozenset[Axis]()
        if node.op.kind is Kind.REDUCE:
            reduced = reduced.union(*(at[axis].axes for axis in node.attrs.axes))
            value = expr("reduce", [scalariser.value(domain, at)], node.dtype, Reduction(node.op.name, reduced))
            at = tuple(Index() if axis in node.attrs.axes else index for axis, index in enumerate(at))
        elif domain is not node:
            reduced, column = at[-1].axes, Index.of(self._private_axis(node.shape[-1]))
            factors = scalariser.value(domain, at), operand(node, -1, (*at[:-2], at[-1], column))
            at, private = (*at[:-1], column), column.axes
            value = _contraction(node, *factors, at, reduced)
        else:
            value = scalariser.compute(node, at)
        store = Store(Access(buffer, weighted(at, buffer.strides)), value, (frozenset(axes) - reduced) | private)
        piece = Piece(node, axes, store, origins_of(node, scalariser), matrix=matrix)
        while factorings := without_divisions(piece):
            piece = piece.with_axes(factorings[0])
        return piece


def _coordinates(shape: Shape, frame: Frame) -> tuple[tuple[Axis, ...], tuple[Axis, Axis], Coordinates]:
    """All axes, those of the matrix, and the coordinates that they make."""
    axes = axes_of(shape)
    at, matrix = [Index.of(axis) for axis in axes], []
    for position, run in frame:
        matrix.append(Axis(shape[position] if run is None else run))
        axes[position] = Axis(1 if run is None else exact_quotient(shape[position], run) or shape[position] // run)
        at[position] = weighted([Index.of(axes[position]), Index.of(matrix[-1])], [matrix[-1].size, 1])
    rows, columns = matrix
    return (*(axis for axis in axes if Index.of(axis).terms), rows, columns), (rows, columns), tuple(at)


def _contraction(node: Node, a: Expr, b: Expr, at: Coordinates, over: frozenset[Axis]) -> Expr:
    dtype = ir.widen(node).dtype
    term = expr("product", [a, b], dtype, Factors(over.union(*(index.axes for index in at)), node.attrs.is_exact))
    return converted(expr("reduce", [term], dtype, Reduction("sum", over)), node.dtype)


class _BlockScalariser(Scalariser):
    def __init__(
        self,
        buffers: Mapping[Node, Buffer],
        policy: Policy,
        operand: Callable[[Node, int, Coordinates], Expr],
        private_axis: Callable[[int], Axis],
    ) -> None:
        super().__init__(buffers, policy)
        self._operand, self._private_axis = operand, private_axis

    def _element(self, node: Node, at: Coordinates) -> Work:
        if not is_implicit_product(node):
            return (yield from super()._element(node, at))
        self.computed[node] = None
        *batch, row, column = at
        depth = Index.of(self._private_axis(node.inputs[0].shape[-1]))
        a, b = self._operand(node, 0, (*batch, row, depth)), self._operand(node, 1, (*batch, depth, column))
        return _contraction(node, a, b, at, depth.axes)
