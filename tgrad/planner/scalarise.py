"""Writes one element of a value as a scalar expression, by pushing its coordinates back through the graph."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence

import torch

from tgrad.ir import HALVES, Kind, Node, Shape
from tgrad.ir.conditions import known
from tgrad.ir.indexing import GATHER
from tgrad.ir.markers import COPY
from tgrad.ir.movement import BROADCAST, CONCAT, FLIP, NARROW, PAD, PERMUTE, RESHAPE, inverse_order, piece_offsets
from tgrad.ir.size import same
from tgrad.ir.sources import CONST, IOTA, NUMBER
from tgrad.ir.strides import dense_strides, is_dense, reshape_groups
from tgrad.kernels.index import Axis, Index, Lookup, digits, fit_32_bits, weighted
from tgrad.kernels.kernel import Access, Buffer, Expr, constant, expr, looked_up, walk
from tgrad.planner.stencils import has_slivers, is_sliver
from tgrad.policy import Policy

Coordinates = tuple[Index, ...]
Corners = Mapping[tuple[Buffer, int], tuple[int, ...] | None]
"""By a load's buffer and constant offset, the constant in each of its coordinates. None if that says too little."""
Work = Generator[tuple[Node, Coordinates], Expr, Expr]
"""Yields each element that it needs and is sent its value, so that a deep graph takes no deep stack."""


def moved(at: Coordinates, axis: int, index: Index) -> Coordinates:
    return (*at[:axis], index, *at[axis + 1 :])


def converted(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    if value.op == "const" and (value.dtype in HALVES or value.dtype == torch.bool) and dtype.itemsize >= 4:
        return constant(value.attr if dtype.is_floating_point else int(value.attr), dtype)
    if {value.dtype, dtype} & {*HALVES} and torch.float32 not in (value.dtype, dtype):
        value = converted(value, torch.float32)
    return expr("cast", [value], dtype)


def _arithmetic_dtype(op: str, dtype: torch.dtype) -> torch.dtype:
    if dtype in HALVES:
        return torch.float32
    is_logic = dtype == torch.bool and op in ("and", "or", "xor", "not")
    return dtype if is_logic or dtype.itemsize >= 4 else torch.int32


def _counting_dtype(*bounds: int) -> torch.dtype:
    return torch.int32 if fit_32_bits(bounds) else torch.int64


def lookup(value: Expr, size: int) -> Index:
    value = expr("maximum", [value, constant(0, value.dtype)], value.dtype)
    value = expr("minimum", [value, constant(size - 1, value.dtype)], value.dtype)
    return Index.of(Lookup(converted(value, _counting_dtype(size)), size))


def _as_index(value: Expr) -> Index | None:
    """For sums and whole multiples of coordinates, such as the positions in sliding windows."""
    if value.op in ("index", "const", "number"):
        return value.attr if value.op == "index" else Index.of(value.attr)
    if value.op not in ("add", "mul"):
        return None
    left, right = (_as_index(x) for x in value.args)
    if left is None or right is None or (value.op == "mul" and left.terms and right.terms):
        return None
    return left + right if value.op == "add" else left * right.constant if left.terms else right * left.constant


def _position(index: Index, compared_with: Sequence[int]) -> Expr:
    low, high = index.bounds
    return expr("index", (), _counting_dtype(low - 1, high + 1, *compared_with), index)


def _within(index: Index, start: int, end: int) -> list[Expr]:
    """The comparisons, of those that bound `index` to range(start, end), that could fail."""
    low, high = index.bounds
    is_after_start, is_before_end = known(start, "<=", low), known(high, "<", end)
    if is_after_start and is_before_end:
        return []
    value = _position(index, [bound for bound, holds in ((start, is_after_start), (end, is_before_end)) if not holds])
    tests = [] if is_after_start else [expr("le", [constant(start, value.dtype), value], torch.bool)]
    return tests + ([] if is_before_end else [expr("lt", [value, constant(end, value.dtype)], torch.bool)])


def _all(tests: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda a, b: expr("and", [a, b], torch.bool), tests)


def masked_load(access: Access, at: Coordinates, shape: Shape) -> Expr:
    """Of the element at these coordinates, which may lie outside the shape."""
    tests = [test for index, size in zip(at, shape, strict=True) for test in _within(index, 0, size)]
    return expr("load", [_all(tests)] if tests else [], access.buffer.dtype, access)


class Scalariser:
    """Nodes in `buffers` are loaded, and all others are computed in place.

    Coordinates may be out of bounds under a pad or a concatenation, where the value is then not used.
    """

    def __init__(self, buffers: Mapping[Node, Buffer], policy: Policy) -> None:
        self._buffers, self._policy = buffers, policy
        self.corners: dict[tuple[Buffer, int], tuple[int, ...] | None] = {}
        self._known: dict[tuple[Node, Coordinates], Expr] = {}
        self.computed: dict[Node, None] = {}
        self.boundaries: dict[Axis, set[int]] = {}  # where along an axis a concatenation moves on to its next operand

    def value(self, node: Node, at: Coordinates) -> Expr:
        return self._load(self._buffers[node], at) if node in self._buffers else self.compute(node, at)

    def compute(self, node: Node, at: Coordinates) -> Expr:
        """From its operands, even if the node has a buffer."""
        stack = [((node, at), self._element(node, at))]
        answer: Expr | None = None
        while True:
            element, work = stack[-1]
            try:
                wanted = next(work) if answer is None else work.send(answer)
            except StopIteration as finished:
                answer = self._known[element] = finished.value
                stack.pop()
                if not stack:
                    return self._known.pop(element)
            else:
                answer = self._known.get(wanted)
                if answer is None and wanted[0] in self._buffers:
                    answer = self._known[wanted] = self.value(*wanted)
                elif answer is None:
                    stack.append((wanted, self._element(*wanted)))

    def _load(self, buffer: Buffer, at: Coordinates) -> Expr:
        offset = weighted(at, buffer.strides)
        is_plain = all(index.is_affine for index in at) and sum(len(index.terms) for index in at) == len(offset.terms)
        corner = tuple(index.constant for index in at) if is_plain else None  # each axis moves along one dimension
        if not same(self.corners.setdefault((buffer, offset.constant), corner), corner):
            self.corners[buffer, offset.constant] = None
        if is_dense(buffer.shape, buffer.strides):
            tests = _within(offset, 0, buffer.span)
        else:
            dims = zip(at, buffer.shape, buffer.strides, strict=True)
            tests = [test for index, size, stride in dims if stride for test in _within(index, 0, size)]
        return expr("load", [_all(tests)] if tests else [], buffer.dtype, Access(buffer, offset))

    def _element(self, node: Node, at: Coordinates) -> Work:
        self.computed[node] = None
        if node.op is CONST or node.op is NUMBER:
            return constant(node.attrs.value, node.dtype)
        if node.op is IOTA:
            return expr("index", (), node.dtype, at[0])
        if node.op.kind is Kind.ELEMENTWISE:
            operands = []
            for x in node.inputs:
                operands.append((yield x, at))
            return self._elementwise(node, operands)
        if node.op in (PAD, CONCAT):
            return (yield from self._piecewise(node, at))
        if node.op is GATHER:
            return (yield from self._gathered(node, at))
        return (yield node.inputs[0], self._source_coordinates(node, at))

    def _gathered(self, node: Node, at: Coordinates) -> Work:
        (source, index), (axis,) = node.inputs, node.attrs
        wanted = yield index, at
        if (position := _as_index(wanted)) is not None and not _within(position, 0, source.shape[axis]):
            return (yield source, moved(at, axis, position))
        position = lookup(wanted, source.shape[axis])
        value = yield source, moved(at, axis, position)
        (clamped,) = looked_up(position)
        if clamped in walk([value]):
            return value
        # The source is the same all along the axis. Its index is read nonetheless, or a bad one would go unnoticed.
        is_read = expr("le", [constant(0, clamped.dtype), clamped], torch.bool)
        return expr("require", [value, is_read], value.dtype, "index out of range")

    def _elementwise(self, node: Node, operands: Sequence[Expr]) -> Expr:
        name = node.op.name
        if name == "cast" or node.op is COPY:
            return converted(operands[0], node.dtype)
        if name in ("where", "require"):
            return expr(name, operands, node.dtype, node.attrs.message if name == "require" else None)
        dtype = _arithmetic_dtype(name, operands[0].dtype)
        compares = name in ("eq", "ne", "lt", "le")
        return converted(
            expr(name, [converted(x, dtype) for x in operands], torch.bool if compares else dtype), node.dtype
        )

    def _source_coordinates(self, node: Node, at: Coordinates) -> Coordinates:
        source = node.inputs[0]
        if node.op is PERMUTE:
            return tuple(at[axis] for axis in inverse_order(node.attrs.order))
        if node.op is BROADCAST:
            return tuple(Index() if size == 1 else index for index, size in zip(at, source.shape, strict=True))
        if node.op is RESHAPE:
            found = [Index()] * source.ndim
            for old, new in reshape_groups(source.shape, node.shape):
                flat = weighted([at[axis] for axis in new], dense_strides([node.shape[axis] for axis in new]))
                for axis, digit in zip(old, digits(flat, [source.shape[axis] for axis in old]), strict=True):
                    found[axis] = digit
            return tuple(found)
        axis = node.attrs.axis
        if node.op is NARROW:
            return moved(at, axis, at[axis] + node.attrs.start)
        assert node.op is FLIP, f"{node} cannot be computed inside a kernel"
        return moved(at, axis, at[axis] * -1 + (node.shape[axis] - 1))

    def _piecewise(self, node: Node, at: Coordinates) -> Work:
        axis = node.attrs.axis
        index, (low, high) = at[axis], at[axis].bounds
        starts = [node.attrs.before] if node.op is PAD else piece_offsets(node)
        reached = [
            (x, start)
            for x, start in zip(node.inputs, starts, strict=True)
            if not (known(start, ">", high) or known(low, ">=", start + x.shape[axis]))
        ]
        value, is_worth_cutting = constant(0, node.dtype), node.op is CONCAT and not has_slivers(node, self._policy)
        for position, (x, start) in enumerate(reversed(reached)):
            piece = yield x, moved(at, axis, Index() if same(x.shape[axis], 1) else index + -start)
            if node.op is CONCAT and not is_worth_cutting and is_sliver(x, node, self._policy):
                is_worth_cutting = len(walk([piece])) > self._policy.sliver_ops
            if node.op is PAD:
                tests = _within(index, start, start + x.shape[axis])
            else:
                tests = _within(index, low, start + x.shape[axis]) if position else []
            if tests and piece.op == "where" and piece.args[2] is value and piece.args[0].op in ("le", "lt", "and"):
                tests, piece = [*tests, piece.args[0]], piece.args[1]  # padding on two axes takes one selection
            value = expr("where", [_all(tests), piece, value], node.dtype) if tests else piece
        for _, start in reached if is_worth_cutting else ():
            self._note_boundary(index, start)
        return value

    def _note_boundary(self, index: Index, start: int) -> None:
        if index.is_affine and same(tuple(index.terms.values()), (1,)):
            (axis,) = index.axes
            if known(start, ">", index.constant) and known(start - index.constant, "<", axis.size):
                self.boundaries.setdefault(axis, set()).add(start - index.constant)
