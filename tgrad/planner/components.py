"""Takes a piece apart along an axis, where its parts can then share a kernel with their neighbours.

A row of 32 pairs thereby fuses with work on its even and odd elements, a value with work on its halves, and the sum
for each coordinate of all pairs of points with the work on their distances.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from tgrad.ir.conditions import known
from tgrad.ir.reductions import COMBINERS
from tgrad.ir.size import hint, same
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Buffer, Expr, Reduction, Store, constant, expr, extent_hint
from tgrad.planner.pieces import Piece
from tgrad.planner.scalarise import Corners
from tgrad.policy import Policy


def in_parts(pieces: Sequence[Piece], policy: Policy) -> list[Piece]:
    """For aligned pieces. One that is taken apart may call for the same in its own neighbours."""
    result = list(pieces)
    for _ in range(policy.parting_sweeps):
        neighbours = _Neighbours(result, policy)
        parted = [part for piece in result for part in neighbours.parts_of(piece)]
        if parted == result:
            break
        result = parted
    return result


class _Neighbours:
    def __init__(self, pieces: Sequence[Piece], policy: Policy) -> None:
        self._policy = policy
        self._readers: dict[Buffer, list[tuple[Index, int]]] = defaultdict(list)  # with the points of their loops
        self._reductions = {piece.store.target.buffer for piece in pieces if piece.store.value.op == "reduce"}
        self._by_component: set[tuple[Buffer, int, int]] = set()  # the width of a record, and the points in all
        for piece in pieces:
            points = extent_hint(piece.axes)
            for buffer, offset in piece.reads:
                self._readers[buffer].append((offset, points))
            for buffer, offset in (piece.store.target, *piece.reads):
                width = min((abs(hint(step)) for step in offset.terms.values()), default=0)
                if 1 < width <= policy.components:
                    self._by_component.add((buffer, width, width * points))

    def parts_of(self, piece: Piece) -> list[Piece]:
        for axis in () if piece.store.combine or piece.matrix else piece.axes:
            is_only_reduced_axis = {*piece.axes} - piece.store.axes == {axis}
            if type(axis.size) is not int or is_only_reduced_axis or not piece.may_divide(axis):
                continue
            if self._steps_through_records(piece, axis) or self._repeats_most_work(piece, axis):
                return _parts(piece, axis, 1)
            if axis in piece.store.axes and (length := self._length_of_slices(piece, axis)):
                return _parts(piece, axis, length)
        return [piece]

    def _steps_through_records(self, piece: Piece, axis: Axis) -> bool:
        """Those of which a neighbour takes one component at a time."""
        return axis.size <= self._policy.components and any(
            offset.moves_by(axis, 1) and (buffer, axis.size, extent_hint(piece.axes)) in self._by_component
            for buffer, offset in (piece.store.target, *piece.reads)
        )

    def _repeats_most_work(self, piece: Piece, axis: Axis) -> bool:
        """Whether it is a small sum, of much work or of a large value that is the same all along the axis."""
        policy, shared = self._policy, extent_hint(piece.axes) // axis.size
        if axis.size > policy.pair_extent or shared < policy.launch_elements or axis not in piece.store.axes:
            return False
        if any(
            x.elements * policy.small_share > shared
            for x in (piece.store.target, *piece.reads)
            if axis in x.offset.axes
        ):
            return False
        return any(extent_hint(value.axes) == shared and axis not in value.axes for value in piece.values)

    def _length_of_slices(self, piece: Piece, axis: Axis) -> int:
        """That of the equal slices in which all readers take the piece's value. 0 if they do not."""
        buffer, offset = piece.store.target
        if any(read.buffer in self._reductions and axis not in read.offset.axes for read in piece.reads):
            return 0  # a row that is normalised has to stay whole to share a kernel with its reduction
        lengths = set()
        for read, points in self._readers[buffer]:
            alike = (x.hint for x in read.axes if same(read.terms.get(x), offset.terms[axis]))
            length = next(alike, 0)
            count = axis.size // length if length and axis.size % length == 0 else 0
            if not 1 < count <= self._policy.components or count * points != extent_hint(piece.axes):
                return 0
            lengths.add(length)
        return lengths.pop() if len(lengths) == 1 else 0


def _parts(piece: Piece, axis: Axis, length: int) -> list[Piece]:
    """Each covers so much of the axis. A reduced axis is written out within one piece."""
    store, starts = piece.store, range(0, axis.size, length)
    if axis in store.axes:
        parts, shared = [], sum(axis not in value.axes for value in piece.values)
        for start in starts:
            part = piece.with_axes({axis: Index.of(Axis(length)) + start})
            part = replace(part, store=part.store.rewritten({}, _folded), corners=_corners(piece, axis, start))
            parts.append(replace(part, shared_ops=shared) if start else part)
        return parts
    (kind, over), dtype = store.value.attr, store.value.dtype
    term = Store(store.target, store.value.args[0], store.axes)
    terms = (term.rewritten({axis: Index.of(start)}, _folded).value for start in starts)
    total = functools.reduce(lambda a, b: expr(COMBINERS[kind], [a, b], dtype), terms)
    value = expr("reduce", [total], dtype, Reduction(kind, over - {axis}))
    axes = tuple(other for other in piece.axes if other is not axis)
    return [replace(piece, axes=axes, store=replace(store, value=value), corners={})]


def _corners(piece: Piece, axis: Axis, start: int) -> Corners:
    """Those of the part that begins at `start`."""
    found: dict[tuple[Buffer, int], tuple[int, ...] | None] = {}
    for buffer, offset in piece.reads:
        corner, step = piece.corners.get((buffer, offset.constant)), offset.terms.get(axis, 0)
        dims = [dim for dim, stride in enumerate(buffer.strides) if same(stride, step) and buffer.shape[dim] != 1]
        if corner is not None and axis in offset.axes:
            corner = tuple(at + start * (dim in dims) for dim, at in enumerate(corner)) if len(dims) == 1 else None
        key = buffer, offset.substitute({axis: Index.of(start)}).constant
        found[key] = corner if same(found.setdefault(key, corner), corner) else None
    return found


def _bounds(value: Expr) -> tuple[int, int] | None:
    if value.op == "const" and not value.dtype.is_floating_point:
        return value.attr, value.attr
    return value.attr.bounds if value.op == "index" else None


def _folded(value: Expr) -> Expr:
    """Without the tests of a position that is now known, which chose among the operands of a concatenation."""
    if value.op in ("lt", "le") and (left := _bounds(value.args[0])) and (right := _bounds(value.args[1])):
        holds, fails = ("<", ">=") if value.op == "lt" else ("<=", ">")
        if (is_true := known(left[1], holds, right[0])) or known(left[0], fails, right[1]):
            return constant(is_true, torch.bool)
    decided = [x for x in value.args if x.op == "const" and x.dtype == torch.bool]
    if value.op == "where" and value.args[0] in decided:
        return value.args[1 if value.args[0].attr else 2]
    if value.op == "and" and decided:
        return value.args[value.args[0] is decided[0]] if decided[0].attr else decided[0]
    if value.op == "load" and decided:
        return expr("load", (), value.dtype, value.attr) if decided[0].attr else constant(0, value.dtype)
    return value
