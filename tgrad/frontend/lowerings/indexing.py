"""Reading at indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tgrad import ir
from tgrad.frontend.lowerings.registry import Lowered, along, at_least_1d, axis_of, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Shape
from tgrad.ir.movement import inverse_order


def take(x: Node, index: Node, axis: int) -> Node:
    """`x` at a flat list of indices along one axis."""
    return ir.gather(x, ir.broadcast(along(index, axis, x.ndim), ir.resized(x.shape, axis, index.numel)), axis)


def cropped_to(x: Node, index: Node, axis: int) -> Node:
    """The part of `x` that `index` covers on the axes other than `axis`."""
    for other in range(x.ndim):
        x = x if other == axis else ir.narrow(x, other, 0, index.shape[other])
    return x


@lowers(aten.gather.default, linear=True)
def gather(x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Lowered:
    if sparse_grad:
        return NotImplemented
    x, index, axis = at_least_1d(x), at_least_1d(index), axis_of(x, dim)
    return ir.gather(cropped_to(x, index, axis), ir.checked_index(index, x.shape[axis]), axis)


@lowers(aten.index_select.default, linear=True)
def index_select(x: Node, dim: int, index: Node) -> Node:
    x, axis = at_least_1d(x), axis_of(x, dim)
    return take(x, ir.checked_index(index, x.shape[axis]), axis)


@lowers(aten.take.default, linear=True)
def take_flat(x: Node, index: Node) -> Node:
    taken = take(ir.reshape(x, (x.numel,)), ir.checked_index(index, x.numel, from_end=True), 0)
    return ir.reshape(taken, index.shape)


@ir.differentiated_by(lambda g, y, x, frozen: (ir.where(frozen, 0, g), None))
def _frozen_where(x: Node, frozen: Node) -> Node:
    return x


@ir.differentiated_by(lambda g, y, x, divisor: (g / divisor, None))
def _with_gradient_over(x: Node, divisor: Node) -> Node:
    return x


@lowers(aten.embedding.default)
def embedding(table: Node, index: Node, padding: int = -1, by_frequency: bool = False, sparse: bool = False) -> Lowered:
    if sparse:
        return NotImplemented
    shape = (*index.shape, table.shape[1])
    index = ir.checked_index(ir.reshape(index, (index.numel,)), table.shape[0])
    rows = take(table, index, 0)
    if by_frequency:
        counts = ir.scatter(ir.full_like(index, 0, table.shape[:1]), index, ir.full_like(index, 1), 0, "sum")
        rows = _with_gradient_over(rows, ir.cast(along(take(counts, index, 0), 0, 2), rows.dtype))
    return ir.reshape(rows if padding < 0 else _frozen_where(rows, along(ir.eq(index, padding), 0, 2)), shape)


class Subscript(NamedTuple):
    """`x[indices]` as one list of positions along one axis, into which the indexed axes of `x` are folded."""

    order: list[int]  # of the axes of `x`, with the indexed ones side by side
    folded_shape: Shape
    axis: int
    positions: Node

    @staticmethod
    def of(x: Node, indices: Sequence[Node | None]) -> Subscript | None:
        """None for a mask, which picks a number of elements that depends on its values."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            return None
        rest = [axis for axis in range(x.ndim) if axis not in given]
        at = min(given) if max(given) - min(given) < len(given) else 0  # indexed axes that lie apart go first
        size = math.prod(x.shape[axis] for axis in given)
        position = ir.full(0, (), ir.index_dtype(size), x.device)
        for axis, index in given.items():
            checked = ir.cast(ir.checked_index(index, x.shape[axis], from_end=True), position.dtype)
            position = checked if axis == min(given) else position * x.shape[axis] + checked
        sizes = [x.shape[axis] for axis in rest]
        return Subscript([*rest[:at], *given, *rest[at:]], (*sizes[:at], size, *sizes[at:]), at, position)

    @property
    def picked_shape(self) -> Shape:
        return (*self.folded_shape[: self.axis], *self.positions.shape, *self.folded_shape[self.axis + 1 :])

    def fold(self, x: Node) -> Node:
        return ir.reshape(ir.permute(x, self.order), self.folded_shape)

    def unfold(self, folded: Node, shape: Shape) -> Node:
        return ir.permute(ir.reshape(folded, [shape[axis] for axis in self.order]), inverse_order(self.order))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, linear=True)
def index(x: Node, indices: Sequence[Node | None]) -> Lowered:
    subscript = Subscript.of(x, indices)
    if subscript is None:
        return NotImplemented
    return ir.reshape(take(subscript.fold(x), subscript.positions, subscript.axis), subscript.picked_shape)
