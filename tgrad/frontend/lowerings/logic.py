"""Comparisons, logic, bits, and the ops that choose between their operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tgrad import ir
from tgrad.frontend.lowerings.derivatives import Elementwise, eager_derivative, with_derivatives, zero_derivative
from tgrad.frontend.lowerings.registry import Site, convertible, lowers, pointwise, rounded_to
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand, Scalar

_COMPARISONS: dict[str, Callable[[Node, Operand], Node]] = {
    "eq": ir.eq,
    "ne": ir.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
for _name, _compare in _COMPARISONS.items():
    pointwise(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar, widen=False)(_compare)


def truth(x: Node) -> Node:
    return ir.cast(x, torch.bool)


def _on_truths(combine: Elementwise) -> Elementwise:
    return lambda *operands: combine(*map(truth, operands))


for _name, _combine in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    pointwise(getattr(aten, f"bitwise_{_name}"))(_combine)
    lowers(getattr(aten, f"logical_{_name}").default)(_on_truths(_combine))
pointwise(aten.bitwise_not.default)(operator.invert)
lowers(aten.logical_not.default)(_on_truths(operator.invert))


def _shift_count(x: Node, count: Operand) -> tuple[Node, Node]:
    """A count that the primitives accept, and whether it is the one that was asked for."""
    count = count if isinstance(count, Node) else ir.full_like(x, count, ())
    fits = (count >= 0) & (count < 8 * x.dtype.itemsize)
    return ir.where(fits, count, 8 * x.dtype.itemsize - 1), fits


@pointwise(aten.bitwise_left_shift, aten.__lshift__.Scalar, aten.__lshift__.Tensor)
def shift_left(x: Node, count: Operand) -> Node:
    count, fits = _shift_count(x, count)
    return ir.where(fits, x << count, 0)


@pointwise(aten.bitwise_right_shift, aten.__rshift__.Scalar, aten.__rshift__.Tensor)
def shift_right(x: Node, count: Operand) -> Node:
    count, fits = _shift_count(x, count)
    return x >> count if x.dtype.is_signed else ir.where(fits, x >> count, 0)


def _equals(x: Node, special: float) -> Node:
    return ir.eq(x, special) if x.dtype.is_floating_point else ir.full(False, x.shape, torch.bool, x.device)


@lowers(aten.isinf.default)
def isinf(x: Node) -> Node:
    return _equals(ir.absolute(x) if x.dtype.is_floating_point else x, math.inf)


lowers(aten.isnan.default)(ir.isnan)
lowers(aten.isposinf.default)(lambda x: _equals(x, math.inf))
lowers(aten.isneginf.default)(lambda x: _equals(x, -math.inf))


@pointwise(aten.signbit.default)
def signbit(x: Node) -> Node:
    return (ir.copysign(1, x) if x.dtype.is_floating_point else x) < 0


@pointwise(aten.sign.default, aten.sgn.default)
@with_derivatives(zero_derivative)
def sign(x: Node) -> Node:
    return x if x.dtype == torch.bool else ir.sign(x)


@pointwise(aten.angle.default)
@with_derivatives(zero_derivative)
def angle(x: Node) -> Node:
    return ir.where(ir.isnan(x), x, ir.cast(x < 0, x.dtype) * math.pi)


@pointwise(aten.heaviside.default)
def heaviside(x: Node, at_zero: Node) -> Node:
    return ir.where(ir.eq(x, 0), at_zero, ir.cast(x > 0, x.dtype))


@lowers(aten.where.self)
def where(site: Site, condition: Node, a: Node, b: Node) -> Node:
    return ir.where(truth(condition), ir.cast(a, site.dtype), ir.cast(b, site.dtype))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Node, mask: Node, value: Operand) -> Node:
    return ir.where(mask, ir.cast(value, x.dtype) if isinstance(value, Node) else convertible(value, x.dtype), x)


@lowers(aten.nan_to_num.default)
def nan_to_num(x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Node:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    y = ir.where(ir.eq(x, math.inf), largest if posinf is None else posinf, x)
    y = ir.where(ir.eq(x, -math.inf), -largest if neginf is None else neginf, y)
    return ir.where(ir.isnan(x), 0 if nan is None else nan, y)


# Releases of torch differ in what a tie does to the gradient of these ops.
_DERIVATIVE_AT_BOUND = eager_derivative(lambda x: x.clamp(min=0), 0.0)
_CLAMP_SPLITS_TIES = eager_derivative(torch.clamp_min, 0.0, 0.0) == 0.5
_FMAX_SPLITS_TIES = eager_derivative(torch.fmax, 0.0, 0.0) == 0.5

pointwise(aten.maximum.default)(ir.maximum)
pointwise(aten.minimum.default)(ir.minimum)


def _ignoring_nan(beats: Elementwise) -> Elementwise:
    def choose(a: Node, b: Node) -> Node:
        return ir.where(beats(b, a) | ir.isnan(a) & ~ir.isnan(b), b, a)

    def share(g: Node, mine: Node, other: Node) -> Node:
        return ir.where(beats(other, mine), 0, ir.where(ir.eq(mine, other), g * 0.5, g))

    splitting = with_derivatives(lambda g, y, a, b: share(g, a, b), lambda g, y, a, b: share(g, b, a))
    return splitting(choose) if _FMAX_SPLITS_TIES else choose


pointwise(aten.fmax.default)(_ignoring_nan(operator.gt))
pointwise(aten.fmin.default)(_ignoring_nan(operator.lt))


def clamped(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else ir.maximum(x, low)
    return x if high is None else ir.minimum(x, high)


def _within(x: Node, low: Operand | None, high: Operand | None, below: Elementwise) -> Node:
    return below(x, high) if low is None else below(low, x) if high is None else below(low, x) & below(x, high)


def _bounds(x: Node, low: Scalar | None, high: Scalar | None, dtype: torch.dtype) -> tuple[Any, ...]:
    return tuple(n if n is None else rounded_to(n, dtype, x.dtype, x.device) for n in (low, high))


def _vjp_between_numbers(
    g: Node, y: Node, x: Node, low: Scalar | None, high: Scalar | None, dtype: torch.dtype
) -> Node:
    lowest, highest = _bounds(x, low, high, dtype)
    return ir.where(_within(x, lowest, highest, operator.le if _DERIVATIVE_AT_BOUND else operator.lt), g, 0)


@ir.differentiated_by(_vjp_between_numbers)
def _between_numbers(x: Node, low: Scalar | None, high: Scalar | None, dtype: torch.dtype) -> Node:
    """The bounds are rounded to `dtype`."""
    return clamped(x, *_bounds(x, low, high, dtype))


def _vjp_between_tensors(g: Node, y: Node, x: Node, low: Node, high: Node) -> list[Node]:
    if not _CLAMP_SPLITS_TIES:
        winners = _within(x, low, high, operator.le), (x < low) & (low < high), (x > high) | (high < low)
        return [ir.where(wins, g, 0) for wins in winners]
    at_low, at_high = ir.eq(x, low) & (low < high), ir.eq(x, high) & (low < high)
    g = ir.where(at_low | at_high, g * 0.5, g)
    return [
        ir.where((x < low) | (x > high), 0, g),
        ir.where(at_low | (x < low) & (low <= high), g, 0),
        ir.where(at_high | (x > high) & (low <= high) | (high < low), g, 0),
    ]


def _one_sided(extreme: Elementwise, beats: Elementwise) -> Elementwise:
    rules = with_derivatives(
        lambda g, y, x, bound: ir.where(beats(x, bound) | ir.eq(x, bound), g, 0),
        lambda g, y, x, bound: ir.where(beats(bound, x), g, 0),
    )
    return extreme if _CLAMP_SPLITS_TIES else rules(extreme)


_between_tensors = ir.differentiated_by(_vjp_between_tensors)(clamped)
_at_least, _at_most = _one_sided(ir.maximum, operator.gt), _one_sided(ir.minimum, operator.lt)


@pointwise(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(site: Site, x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    if isinstance(low, Node) and isinstance(high, Node):
        shape = ir.common_shape([x.shape, low.shape, high.shape])
        return _between_tensors(*(ir.broadcast(operand, shape) for operand in (x, low, high)))
    if isinstance(low, Node) or isinstance(high, Node):
        return _at_least(x, low) if high is None else _at_most(x, high)
    dtype = site.dtype if site.dtype in ir.HALVES else x.dtype
    low, high = convertible(low, dtype), convertible(high, dtype)
    if not x.dtype.is_floating_point and x.dtype != torch.bool:  # a bound beyond the dtype's range must not wrap
        limits = torch.iinfo(x.dtype)
        low, high = (None if n is None else min(max(n, limits.min), limits.max) for n in (low, high))
    return _between_numbers(x, low, high, dtype)


@pointwise(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(site: Site, x: Node, high: Operand) -> Node:
    return clamp(site, x, None, high)
