"""Arithmetic, comparisons and elementary functions."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from tgrad import ir
from tgrad.frontend.lowerings.registry import Site, lowers, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand, Scalar

for _name in ("exp expm1 log log1p sqrt rsqrt sigmoid sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
              "erf erfc").split():  # fmt: skip
    pointwise(getattr(aten, _name).default)(getattr(ir, _name))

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


def _scaled(x: Operand, alpha: Scalar) -> Operand:
    return x if alpha == 1 else x * alpha


@pointwise(aten.add.Tensor, aten.add.Scalar)
def add(a: Node, b: Operand, alpha: Scalar = 1) -> Node:
    return a + _scaled(b, alpha)


@pointwise(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Node, b: Operand, alpha: Scalar = 1) -> Node:
    return a - _scaled(b, alpha)


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(a: Node, b: Operand, alpha: Scalar = 1) -> Node:
    return b - a * alpha


@pointwise(aten.mul.Tensor, aten.mul.Scalar)
def mul(a: Node, b: Operand) -> Node:
    return a * b


@pointwise(aten.div.Tensor, aten.div.Scalar)
def div(a: Node, b: Operand) -> Node:
    return a / b


@pointwise(aten.reciprocal.default)
def reciprocal(x: Node) -> Node:
    return 1 / x


@pointwise(aten.neg.default)
def neg(x: Node) -> Node:
    return -x


pointwise(aten.abs.default)(ir.absolute)
pointwise(aten.maximum.default)(ir.maximum)
pointwise(aten.minimum.default)(ir.minimum)


def _small_power(x: Node, exponent: Scalar) -> Node:
    """The exponents that eager also computes without `pow`."""
    if exponent in (0, 1, 2, 3):
        return ir.full_like(x, 1) if exponent == 0 else x * _small_power(x, exponent - 1)
    if exponent in (-1, -2):
        return 1 / _small_power(x, -exponent)
    return ir.sqrt(x) if exponent == 0.5 else ir.rsqrt(x) if exponent == -0.5 else ir.power(x, exponent)


def _power_slope(g: Node, y: Node, x: Node, exponent: Scalar) -> Node:
    return ir.full_like(g, 0) if exponent == 0 else g * (exponent * constant_power(x, exponent - 1))


constant_power = ir.differentiated_by(_power_slope)(_small_power)


@pointwise(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Node, exponent: Operand) -> Node:
    if not x.dtype.is_floating_point and (isinstance(exponent, Node) or exponent not in (0, 1, 2, 3)):
        return NotImplemented
    return ir.power(x, exponent) if isinstance(exponent, Node) else constant_power(x, exponent)


def _clamp_slope(g: Node, y: Node, x: Node, low: Scalar | None, high: Scalar | None) -> Node:
    inside = x <= high if low is None else x >= low if high is None else (x >= low) & (x <= high)  # type: ignore[operator]
    return ir.where(inside, g, 0)


@pointwise(aten.clamp.default, aten.clamp_min.default)
def clamp(x: Node, low: Scalar | None = None, high: Scalar | None = None) -> Node:
    return _clamp(x, low, high)


@ir.differentiated_by(_clamp_slope)
def _clamp(x: Node, low: Scalar | None, high: Scalar | None) -> Node:
    x = x if low is None else ir.maximum(x, low)
    return x if high is None else ir.minimum(x, high)


@lowers(aten.where.self)
def where(site: Site, condition: Node, a: Node, b: Node) -> Node:
    return ir.where(ir.cast(condition, torch.bool), ir.cast(a, site.dtype), ir.cast(b, site.dtype))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Node, mask: Node, value: Operand) -> Node:
    return ir.where(mask, ir.cast(value, x.dtype) if isinstance(value, Node) else value, x)
