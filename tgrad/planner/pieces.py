"""Turns each root into pieces: single stores over rectangular domains, which are what fusion joins."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tgrad.ir import Kind, Node, NodeOrigin, Shape
from tgrad.ir.conditions import known
from tgrad.ir.movement import piece_offsets
from tgrad.ir.size import exact_quotient, hint, same
from tgrad.kernels.index import Axis, Index, Quotient, Remainder, weighted
from tgrad.kernels.kernel import Access, Buffer, Expr, Reduction, Scan, Store, expr, extent_hint, walk
from tgrad.planner.inlining import is_wide_concat
from tgrad.planner.scalarise import Coordinates, Corners, Scalariser, lookup, moved
from tgrad.policy import Policy


@dataclass(frozen=True, eq=False)
class Piece:
    node: Node
    axes: tuple[Axis, ...]  # those of the store, then those that it reduces over
    store: Store
    origins: tuple[NodeOrigin, ...]
    corners: Corners = field(default_factory=dict)
    shared_ops: int = 0  # that an earlier part of the same piece has too
    matrix: tuple[Axis, Axis] | None = None  # see `Kernel`

    @cached_property
    def values(self) -> list[Expr]:
        return walk(self.store.roots)

    @cached_property
    def reads(self) -> list[Access]:
        return list(dict.fromkeys(value.attr for value in self.values if value.op == "load"))

    @property
    def own_ops(self) -> int:
        return max(len(self.values) - self.shared_ops, 1)

    @property
    def scan(self) -> Scan | None:
        return self.store.value.attr if self.store.value.op == "scan" else None

    def may_divide(self, axis: Axis) -> bool:
        if self.matrix is not None:
            return axis in self.axes and axis not in self.matrix
        return self.scan is None or axis is not self.scan.axis

    def with_axes(self, replaced: Mapping[Axis, Index]) -> Piece:
        return replace(self, axes=_replaced_axes(self.axes, replaced), store=self.store.rewritten(replaced))


def _replaced_axes(axes: Sequence[Axis], replaced: Mapping[Axis, Index]) -> tuple[Axis, ...]:
    new: list[Axis] = []
    for axis in axes:
        if axis in replaced:
            new += [atom for atom in replaced[axis].terms if isinstance(atom, Axis)]
        else:
            new.append(axis)
    return tuple(new)


def axes_of(shape: Shape) -> list[Axis]:
    return [Axis(1 if size == 1 else size) for size in shape]  # a symbolic size too may be 1


def _factoring_for(piece: Piece, axis: Axis, stride: int, boundary: int) -> dict[Axis, Index]:
    """Splits an axis in two where its steps cross a boundary evenly."""
    inner = exact_quotient(boundary, stride)
    if inner is None or not (known(inner, ">", 1) and known(stride, ">", 0) and piece.may_divide(axis)):
        return {}
    outer = exact_quotient(axis.size, inner)
    return {axis: Index({Axis(outer): inner, Axis(inner): 1})} if outer is not None and known(outer, ">", 1) else {}


def without_divisions(piece: Piece) -> list[dict[Axis, Index]]:
    """A reshape divides coordinates. Factoring the axis instead keeps addresses affine."""
    indices = [value.index for value in piece.values if value.index is not None]
    for index in (*indices, piece.store.target.offset):
        for atom in index.atoms():
            if isinstance(atom, Quotient | Remainder):
                for axis, stride in atom.operand.terms.items():
                    if isinstance(axis, Axis) and (factoring := _factoring_for(piece, axis, stride, atom.divisor)):
                        return [factoring]
    return []


class PieceMaker:
    """Roots must come operands first."""

    def __init__(self, buffers: Mapping[Node, Buffer], policy: Policy) -> None:
        self._buffers, self._policy = buffers, policy
        self._by_component: set[Buffer] = set()
        self._reductions: set[Buffer] = set()

    def pieces(self, node: Node) -> list[Piece]:
        if 0 in node.shape:
            return []
        if node.op.kind is Kind.SCATTER:
            is_filled = self._buffers.get(node.inputs[0]) is self._buffers[node]  # by an earlier scatter of a chain
            return [*([] if is_filled else self._cover(node, node.inputs[0])), self._scatter(node)]
        if node.op.kind is Kind.REDUCE:
            self._reductions.add(self._buffers[node])
        if is_wide_concat(node, self._policy):
            stride = self._buffers[node].strides[node.attrs.axis]
            operands = zip(node.inputs, piece_offsets(node), strict=True)
            return [piece for x, start in operands for piece in self._cover(node, x, start * stride)]
        return self._cover(node, node)

    def _cover(self, node: Node, content: Node, offset: int = 0) -> list[Piece]:
        """Pieces that store `content` in the node's buffer, from `offset` on."""
        domain = node.inputs[0] if node.op.kind is Kind.REDUCE else content
        axes = axes_of(domain.shape)
        todo = [(tuple(axis for axis in axes if axis.size > 1), tuple(map(Index.of, axes)))]
        done: list[Piece] = []
        while todo:
            live, at = todo.pop()
            piece, boundaries = self._piece(node, content, offset, live, at)
            room = self._policy.most_pieces - len(done) - len(todo)
            regions = (
                without_divisions(piece)
                or self._by_operand(piece, boundaries, room)
                or self._by_components(piece, room)
                or self._by_rows_of_components(piece, room)
            )
            todo += [(_replaced_axes(live, new), tuple(index.substitute(new) for index in at)) for new in regions[::-1]]
            if not regions:
                done.append(piece)
        return done

    def _piece(
        self, node: Node, content: Node, offset: int, axes: tuple[Axis, ...], at: Coordinates
    ) -> tuple[Piece, dict[Axis, set[int]]]:
        scalariser, buffer = Scalariser(self._buffers, self._policy), self._buffers[node]
        reduced: frozenset[Axis] = frozenset()
        if node.op.kind is Kind.REDUCE:
            reduced = reduced.union(*(at[axis].axes for axis in node.attrs.axes))
            value = expr("reduce", [scalariser.value(node.inputs[0], at)], node.dtype, Reduction(node.op.name, reduced))
            at = tuple(Index() if axis in node.attrs.axes else index for axis, index in enumerate(at))
        elif node.op.kind is Kind.SCAN:
            axis, kind, reverse = node.attrs
            (along,) = at[axis].axes
            value = expr("scan", [scalariser.value(x, at) for x in node.inputs], node.dtype, Scan(kind, along, reverse))
        else:
            value = scalariser.compute(node, at) if content is node else scalariser.value(content, at)
        store = Store(Access(buffer, weighted(at, buffer.strides) + offset), value, frozenset(axes) - reduced)
        return Piece(node, axes, store, origins_of(node, scalariser), scalariser.corners), scalariser.boundaries

    def _scatter(self, node: Node) -> Piece:
        (_, index, source), (axis, combine) = node.inputs, node.attrs
        scalariser, buffer, axes = Scalariser(self._buffers, self._policy), self._buffers[node], axes_of(source.shape)
        at, live = tuple(map(Index.of, axes)), tuple(axis for axis in axes if axis.size > 1)
        offset = weighted(moved(at, axis, lookup(scalariser.value(index, at), node.shape[axis])), buffer.strides)
        store = Store(Access(buffer, offset), scalariser.value(source, at), frozenset(live), combine)
        piece = Piece(node, live, store, origins_of(node, scalariser))
        while factorings := without_divisions(piece):
            piece = piece.with_axes(factorings[0])
        return piece

    def _by_operand(self, piece: Piece, boundaries: Mapping[Axis, set[int]], room: int) -> list[dict[Axis, Index]]:
        """Each operand of a concatenation becomes a piece, so that no element computes more than one of them."""
        for axis in piece.axes:
            # A row that is normalised has to stay whole to share a kernel with its reduction.
            normalised = any(read.buffer in self._reductions and axis not in read.offset.axes for read in piece.reads)
            is_short = type(axis.size) is int and axis.size <= self._policy.components
            if (
                axis in boundaries
                and axis in piece.store.axes
                and piece.may_divide(axis)
                and len(boundaries[axis]) < room
                and (is_short or not normalised)
            ):
                if is_short and axis is self._innermost(piece):
                    self._by_component.add(piece.store.target.buffer)
                    return _cut(axis, range(1, axis.size))
                return _cut(axis, _ascending(boundaries[axis]))
        return []

    def _innermost(self, piece: Piece) -> Axis | None:
        strides = piece.store.target.offset.terms
        return next((axis for axis in piece.store.axes if same(strides.get(axis), 1)), None)

    def _by_components(self, piece: Piece, room: int) -> list[dict[Axis, Index]]:
        """A short innermost axis would leave vectors nearly empty, unless it is contiguous with the next axis."""
        axis = self._innermost(piece)
        if (
            axis is None
            or type(axis.size) is not int
            or axis.size > min(self._policy.components, room)
            or len(piece.store.axes) < 2
            or not piece.may_divide(axis)
        ):
            return []
        strides = [stride for read in piece.reads if (stride := read.offset.stride(axis)) is not None]
        if piece.store.value.op == "reduce" and any(abs(hint(stride)) > self._policy.far_stride for stride in strides):
            return []  # it is innermost only in the small result
        following = [other for other in piece.store.axes if piece.store.target.offset.terms[other] == axis.size]
        for read in piece.reads:
            stride = read.offset.stride(axis)
            is_contiguous = stride is not None and any(
                same(read.offset.stride(other), stride * axis.size) for other in following
            )
            if not is_contiguous or read.buffer in self._by_component:
                self._by_component.add(piece.store.target.buffer)
                return _cut(axis, range(1, axis.size))
        return []

    def _by_rows_of_components(self, piece: Piece, room: int) -> list[dict[Axis, Index]]:
        """With one piece for each element, work on small matrices all has one loop, and fuses whole."""
        buffer, offset = piece.store.target
        if buffer not in self._by_component or len(piece.store.axes) < 2:
            return []
        axis = min(piece.store.axes, key=lambda axis: hint(offset.terms.get(axis, 0)))
        if type(axis.size) is not int or axis.size > min(self._policy.components, room) or not piece.may_divide(axis):
            return []
        is_small = known(offset.terms.get(axis, 0) * axis.size, "<=", self._policy.matrix_elements)
        is_worth_building = extent_hint(piece.axes) >= self._policy.launch_elements
        return _cut(axis, range(1, axis.size)) if is_small and is_worth_building else []


def _ascending(boundaries: Iterable[int]) -> list[int]:
    """In order, without any whose place in that order depends on the sizes."""
    kept: list[int] = []
    for boundary in sorted(boundaries, key=hint):
        if not kept or known(kept[-1], "<", boundary):
            kept.append(boundary)
    return kept


def _cut(axis: Axis, boundaries: Sequence[int]) -> list[dict[Axis, Index]]:
    return [
        {axis: Index.of(Axis(end - start)) + start} for start, end in itertools.pairwise([0, *boundaries, axis.size])
    ]


def origins_of(node: Node, scalariser: Scalariser) -> tuple[NodeOrigin, ...]:
    computed = sorted({node, *scalariser.computed}, key=lambda x: x.serial)
    return tuple(dict.fromkeys(x.origin for x in computed if x.origin and x.op.kind is not Kind.SOURCE))


def aligned(pieces: Sequence[Piece], policy: Policy) -> list[Piece]:
    """Factors axes until pieces that touch one buffer step through it alike, so that their axes can be paired."""
    result = list(pieces)
    boundaries: dict[Buffer, dict[int, int]] = {}  # each with its hint

    def steps(piece: Piece) -> Iterator[tuple[Buffer, Axis, int]]:
        for buffer, offset in (piece.store.target, *piece.reads):
            yield from ((buffer, axis, stride) for axis, stride in offset.terms.items() if isinstance(axis, Axis))

    def next_factoring(piece: Piece) -> dict[Axis, Index]:
        for buffer, _, stride in steps(piece):
            if stride not in boundaries.setdefault(buffer, {}):
                boundaries[buffer][stride] = hint(stride)
        tries = (
            _factoring_for(piece, axis, stride, at)
            for buffer, axis, stride in steps(piece)
            for at in sorted(boundaries[buffer], key=boundaries[buffer].__getitem__)
        )
        return next(filter(None, tries), {})

    order = list(range(len(result)))
    for sweep in range(policy.alignment_sweeps):
        before = list(result)
        for position in order if sweep % 2 == 0 else reversed(order):
            while factoring := next_factoring(result[position]):
                result[position] = result[position].with_axes(factoring)
        if sweep and result == before:
            break
    return result
