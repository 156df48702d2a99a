"""A column has one node for each round of a loop. This writes a column as one value of the loop's body."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tgrad import ir
from tgrad.ir import Kind, Node, TensorType
from tgrad.ir.conditions import known
from tgrad.ir.loop import attributes_key, dense_type
from tgrad.ir.movement import NARROW
from tgrad.ir.sources import CONST
from tgrad.ir.strides import dense_strides
from tgrad.loops.builder import LoopBuilder
from tgrad.loops.periods import is_transparent
from tgrad.policy import Policy

Column = tuple[Node, ...]


class NotALoop(Exception):
    """Why some rounds stay written out. `round` is the first that does not fit, if one is to blame."""

    def __init__(self, reason: str, round: int | None = None) -> None:
        super().__init__(reason)
        self.round = round


def first_different(keys: Sequence[Any]) -> int | None:
    """From the one in the middle."""
    return next((at for at, key in enumerate(keys) if key != keys[len(keys) // 2]), None)


def operand_columns(column: Column) -> list[Column] | None:
    """Those of its nodes' operands, if all the nodes do the same. A view of a first state may have been folded."""
    first, like = column[0], column[-1]
    keys = [(x.op, attributes_key(x), x.shape, *(y.shape for y in x.inputs)) for x in column]
    if like.op.kind is Kind.INPUT or first_different(keys[1:]) is not None:
        return None
    if keys[0] == keys[-1]:
        return list(zip(*(x.inputs for x in column), strict=True))
    if is_transparent(like) and (first.op is CONST or like.op.kind is Kind.MARKER):
        source = ir.full_like(like.inputs[0], first.attrs.value) if first.op is CONST else first
        if like.with_inputs([source]) is first:
            return [(source, *(x.inputs[0] for x in column[1:]))]
    return None


def slice_starts(column: Column) -> list[int] | None:
    """If they are like slices of one value."""
    first = column[0]
    if any(x.op is not NARROW or x.inputs != first.inputs or x.shape != first.shape for x in column):
        return None
    if any(x.attrs.axis != first.attrs.axis or type(x.attrs.start) is not int for x in column):
        return None
    return [x.attrs.start for x in column]


def slice_step(column: Column) -> int | None:
    """How far each round's slice lies from the last, if they are evenly spaced."""
    steps = {b - a for a, b in itertools.pairwise(slice_starts(column) or ())}
    return steps.pop() if len(steps) == 1 else None


class Sequences:
    """For columns of values from outside the loop. They come in the order in which the rounds run."""

    def __init__(self, builder: LoopBuilder, reverse: bool, policy: Policy) -> None:
        self._builder, self._reverse, self._policy = builder, reverse, policy
        self._copies: dict[Column, Node] = {}

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def value(self, column: Column, is_constant: Callable[[Node], bool], is_weight: bool = False) -> Node:
        like, ordered = column[-1], column[::-1] if self._reverse else column
        if all(x is like for x in column):
            return like
        if (at := first_different([(x.shape, x.dtype, x.device) for x in column])) is not None:
            raise NotALoop("the shapes change from round to round", at)
        if all(x.op is CONST for x in column):
            return ir.broadcast(self._builder.slice(_numbers([x.attrs.value for x in ordered], like)), like.shape)
        if slice_starts(ordered) is not None:
            return self._builder.slice(_slices(ordered, slice_step(ordered)))
        is_cheap = is_transparent(like) or is_constant(like)
        if is_cheap and (operands := operand_columns(column)):
            with ir.coming_from(like.origin):
                return like.op.build(*(self.value(x, is_constant, is_weight) for x in operands), *like.attrs)
        kinds = [(_viewed(x).op, _viewed(x).origin, x.tracked) for x in column]
        changes = [at for at in range(1, len(column)) if kinds[at] != kinds[at - 1]]
        if 0 < len(changes) <= 2:
            raise NotALoop("some rounds read another kind of value", changes[0] if changes[0] > 1 else 0)
        is_short = like.tracked and len(column) < self._policy.fewest_stacked_rounds
        if is_short or (is_weight and like.nbytes > self._policy.stacked_weight_bytes):
            raise NotALoop("each round reads other tensors, as the layers of a model do")
        if column not in self._copies:
            self._copies[column] = ir.library(_Stack(dense_type(like), len(column)), ordered)[0]
        return self._builder.slice(self._copies[column])


def _viewed(node: Node) -> Node:
    return _viewed(node.inputs[0]) if is_transparent(node) else node


def _slices(column: Column, step: int | None) -> Node:
    first, count = column[0], len(column)
    (x,), (axis, start, size) = first.inputs, first.attrs
    if step is not None and step < 0:
        return ir.flip(_slices(column[::-1], -step), 0)
    split = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    if step is not None and type(size) is int and step >= size:
        # A window of `step` for each round, which may begin before its slice.
        before = max(start + count * step - x.shape[axis], 0) if type(x.shape[axis]) is int else min(start, step - size)
        if before <= min(start, step - size) and known(start - before + count * step, "<=", x.shape[axis]):
            windows = ir.reshape(ir.narrow(x, axis, start - before, count * step), ir.resized(split, axis + 1, step))
            return _axis_first(ir.narrow(windows, axis + 1, before, size), axis)
    offsets = ir.iota(size, ir.index_dtype(x.shape[axis]), x.device)
    starts = ir.unsqueeze(_numbers([each.attrs.start for each in column], offsets), 1)
    places = ir.reshape(starts + offsets, ir.resized((1,) * x.ndim, axis, count * size))
    taken = ir.gather(x, ir.broadcast(places, ir.resized(x.shape, axis, count * size)), axis)
    return _axis_first(ir.reshape(taken, split), axis)


def _axis_first(x: Node, axis: int) -> Node:
    return ir.permute(x, [axis, *(other for other in range(x.ndim) if other != axis)])


def _numbers(values: Sequence[Any], like: Node) -> Node:
    count, first = len(values), values[0]
    step: int = values[1] - first
    is_whole = like.dtype in (torch.int32, torch.int64)
    if is_whole and all(value == first + at * step for at, value in enumerate(values)):
        return ir.iota(count, like.dtype, like.device) * step + int(first)
    return ir.library(Table(tuple(values), TensorType((count,), (1,), like.dtype, like.device)), [])[0]


@dataclass(frozen=True, eq=False)
class Table:
    """Numbers that Python computed from the index of a loop."""

    values: Sequence[ir.Scalar]
    type: TensorType

    name, operands, is_repeatable = "table", (), True

    @property
    def results(self) -> Sequence[TensorType]:
        return [self.type]

    @functools.cached_property
    def _tensor(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.tensor(self.values, dtype=self.type.dtype, device=self.type.device)

    def __call__(self, *_: torch.Tensor) -> Sequence[torch.Tensor]:
        return [self._tensor.clone()]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        return []


@dataclass(frozen=True, eq=False)
class _Stack:
    """As a call it needs no kernel for each of its many operands."""

    member: TensorType
    count: int

    name, is_repeatable = "stack", True

    @property
    def operands(self) -> Sequence[TensorType]:
        return [self.member] * self.count

    @property
    def results(self) -> Sequence[TensorType]:
        shape = self.member.shape
        return [self.member._replace(shape=(self.count, *shape), strides=dense_strides((self.count, *shape)))]

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return [torch.stack(tensors)]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        return [None if g is None else ir.select(g, 0, at) for g in cotangents for at in range(self.count)]
