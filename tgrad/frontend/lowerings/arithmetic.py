"""Arithmetic and elementary functions."""

from __future__ import annotations

import math

import torch

from tgrad import ir
from tgrad.frontend.lowerings.derivatives import Elementwise, with_derivatives
from tgrad.frontend.lowerings.registry import Lowered, Scalars, Site, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand, Scalar
from tgrad.ir.size import is_symbolic

_FUNCTIONS = "exp expm1 log log1p sqrt rsqrt sigmoid sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
for _name in (*_FUNCTIONS.split(), "erfc"):
    pointwise(getattr(aten, _name).default)(getattr(ir, _name))
for _name in ("atan2", "hypot", "copysign"):
    pointwise(getattr(aten, _name))(getattr(ir, _name))


@pointwise(aten.add.Tensor, aten.add.Scalar, rounded=Scalars.AS_IN_SUMS)
def add(a: Node, b: Operand, alpha: Operand = 1) -> Node:
    return a + b * alpha


@pointwise(aten.sub.Tensor, aten.sub.Scalar, rounded=Scalars.AS_IN_SUMS)
def sub(a: Node, b: Operand, alpha: Operand = 1) -> Node:
    return a - b * alpha


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar, rounded=Scalars.AS_IN_SUMS)
def rsub(a: Node, b: Operand, alpha: Operand = 1) -> Node:
    return b - a * alpha


@pointwise(aten.mul.Tensor, aten.mul.Scalar, rounded=Scalars.AS_IN_PRODUCTS)
def mul(a: Node, b: Operand) -> Node:
    return a * b


@pointwise(aten.div.Tensor, aten.div.Scalar, rounded=Scalars.AS_IN_PRODUCTS)
def div(a: Node, b: Operand) -> Node:
    if a.device.type in ("cuda", "meta") and not isinstance(b, Node):
        return a * (1 / ir.full_like(a, b, ()))  # as eager does on a GPU, which meta tensors stand for
    return a / b


@pointwise(aten.reciprocal.default)
def reciprocal(x: Node) -> Node:
    return 1 / x


@pointwise(aten.neg.default)
def neg(x: Node) -> Node:
    return -x


@pointwise(aten.abs.default)
def absolute(x: Node) -> Node:
    return ir.absolute(x) if x.dtype.is_signed else x


@pointwise(aten.addcmul.default)
def addcmul(x: Node, a: Node, b: Node, value: Scalar = 1) -> Node:
    return x + value * a * b


@pointwise(aten.addcdiv.default)
def addcdiv(x: Node, a: Node, b: Node, value: Scalar = 1) -> Node:
    return x + value * a / b


@pointwise(aten.lerp.Scalar, aten.lerp.Tensor)
@with_derivatives(lambda g, y, a, b, w: g * (1 - w), lambda g, y, a, b, w: g * w, lambda g, y, a, b, w: g * (b - a))
def lerp(a: Node, b: Node, weight: Node) -> Node:
    """Measured from the nearer end, so that both ends are exact."""
    return ir.where(ir.absolute(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


@pointwise(aten.deg2rad.default)
def deg2rad(x: Node) -> Node:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg.default)
def rad2deg(x: Node) -> Node:
    return x * (180 / math.pi)


def _small_power(x: Node, exponent: Scalar) -> Node:
    """The exponents that eager also computes without `pow`."""
    if exponent in (0, 1, 2, 3):
        return ir.full_like(x, 1) if exponent == 0 else x * _small_power(x, exponent - 1)
    if exponent in (-1, -2):
        return 1 / _small_power(x, -exponent)
    return ir.sqrt(x) if exponent == 0.5 else ir.rsqrt(x) if exponent == -0.5 else ir.power(x, exponent)


def _power_of(x: Node, exponent: Scalar, dtype: torch.dtype | None = None) -> Node:
    """Eager rounds the exponent to a half `dtype`, but takes the slope's factor and exponent from the exact one."""
    return _small_power(x, ir.representable(exponent, dtype) if dtype in ir.HALVES else exponent)


def _power_vjp(g: Node, y: Node, x: Node, exponent: Scalar, dtype: torch.dtype | None = None) -> Node:
    return ir.full_like(g, 0) if exponent == 0 else g * (exponent * constant_power(x, exponent - 1, dtype))


constant_power = ir.differentiated_by(_power_vjp)(_power_of)


def _changing_power_vjp(g: Node, y: Node, x: Node, exponent: Scalar, dtype: torch.dtype) -> Node:
    factor = ir.full_like(x, exponent, ())
    is_flat = ir.eq(factor, 0)  # the operands are masked too, so that no NaN reaches the next derivative
    slope = factor * _changing_power(ir.where(is_flat, 1, x), exponent - 1, dtype)
    return ir.where(is_flat, 0, ir.where(is_flat, 0, g) * slope)


@ir.differentiated_by(_changing_power_vjp)
def _changing_power(x: Node, exponent: Scalar, dtype: torch.dtype) -> Node:
    """For a symbolic exponent. Eager takes a root for 0.5 and -0.5, which differs from `pow` at -inf and -0.0."""
    n = ir.cast(ir.full(exponent, (), dtype, x.device), x.dtype)
    return ir.where(ir.eq(n, 0.5), ir.sqrt(x), ir.where(ir.eq(n, -0.5), ir.rsqrt(x), ir.power(x, n)))


@pointwise(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def power(site: Site, x: Node, exponent: Operand) -> Lowered:
    if isinstance(exponent, Node):
        return ir.power(x, exponent) if x.dtype.is_floating_point else NotImplemented
    if not x.dtype.is_floating_point and (is_symbolic(exponent) or exponent not in (0, 1, 2, 3)):
        return NotImplemented
    return (_changing_power if is_symbolic(exponent) else constant_power)(x, exponent, site.dtype)


pointwise(aten.pow.Scalar, rounded=Scalars.ALL)(power)


def _whole_power(base: int, n: Node) -> Node:
    """`base ** abs(n)` for a whole `n`. Unlike a GPU's `pow`, it is exact wherever the dtype can be."""
    bits, power = ir.cast(ir.absolute(n), torch.int32), ir.full_like(n, 1)
    for bit in range(int(math.log(torch.finfo(n.dtype).max / 2, base)).bit_length()):
        power = power * ir.where(ir.ne(bits & (1 << bit), 0), ir.full_like(n, base ** (1 << bit)), 1)
    return power


@pointwise(aten.exp2.default)
@with_derivatives(lambda g, y, x: g * y * math.log(2))
def exp2(x: Node) -> Node:
    reach = -math.log2(torch.finfo(x.dtype).tiny)
    n = ir.minimum(ir.maximum(ir.round_even(x), -reach), reach)
    rest, scale = ir.exp((x - n) * math.log(2)), _whole_power(2, n)
    return ir.where(n < 0, rest / scale, rest * scale)


def _logarithm(base: int) -> Elementwise:
    """Exact at the powers of the base, where callers round the result."""

    @with_derivatives(lambda g, y, x: g / (x * math.log(base)))
    def logarithm(x: Node) -> Node:
        y = ir.log(x) * (1 / math.log(base))
        n = ir.round_even(y)
        power = _whole_power(base, n)
        return ir.where(ir.where(n < 0, ir.eq(x * power, 1), ir.eq(x, power)), n, y)

    return logarithm


pointwise(aten.log2.default)(_logarithm(2))
pointwise(aten.log10.default)(_logarithm(10))
