"""ATen ops on complex tensors. Linear ops are not here: they lower one part at a time, with the real ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tgrad import ir
from tgrad.frontend.lowerings import complex_functions as functions
from tgrad.frontend.lowerings.creation import FILLING, broadcast, factory
from tgrad.frontend.lowerings.registry import REAL, Lowered, Site, axes_of, lowers_complex, promoted_dtype
from tgrad.frontend.schemas import Op, aten
from tgrad.frontend.values import Complex, Value, convert
from tgrad.ir import Node, Shape
from tgrad.ir.size import is_symbolic

F = TypeVar("F", bound=Callable[..., Any])


def _as_complex(value: Value | complex, dtype: torch.dtype, device: torch.device) -> Complex:
    if not isinstance(value, Value):
        value = Complex(*(ir.full(part, (), dtype.to_real(), device) for part in (value.real, value.imag)))
    converted = convert(value, dtype)
    assert isinstance(converted, Complex)
    return converted


def pointwise(*ops: Op) -> Callable[[F], F]:
    """Positional arguments, tensors and numbers alike, come as complex values of the dtype that eager computes in."""

    def register(function: F) -> F:
        @lowers_complex(*ops)
        def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
            dtype = promoted_dtype(args)
            if not dtype.is_complex:  # only an `out=` tensor is complex
                return NotImplemented
            return function(*(_as_complex(x, dtype, site.device) for x in args), **kwargs)

        return function

    return register


for _name in ("angle", "sgn", "reciprocal", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "sin", "cos",
              "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"):  # fmt: skip
    pointwise(getattr(aten, _name).default)(getattr(functions, _name))

pointwise(aten.abs.default)(functions.absolute)
pointwise(aten.neg.default)(Complex.__neg__)
pointwise(aten.conj_physical.default, aten._conj_physical.default)(Complex.conj)
pointwise(aten.mul.Tensor, aten.mul.Scalar)(Complex.__mul__)
pointwise(aten.div.Tensor, aten.div.Scalar)(functions.divide)


@pointwise(aten.add.Tensor, aten.add.Scalar)
def add(a: Complex, b: Complex, alpha: Complex | complex = 1) -> Complex:
    """Eager multiplies by `alpha` even when it is 1, so an infinity in one part of `b` makes the other part NaN."""
    alpha = a.like(alpha)
    if ir.constant_of(alpha.im) != 0:
        return a + b * alpha
    crossed = Complex(-ir.stop_gradient(b.im * 0), ir.stop_gradient(b.re * 0))
    return a + (Complex(b.re * alpha.re, b.im * alpha.re) + crossed)


@pointwise(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Complex, b: Complex, alpha: Complex | complex = 1) -> Complex:
    return add(a, b, -alpha)


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(a: Complex, b: Complex, alpha: Complex | complex = 1) -> Complex:
    return add(b, a, -alpha)


@pointwise(aten.addcmul.default)
def addcmul(z: Complex, a: Complex, b: Complex, value: complex = 1) -> Complex:
    return z + a * value * b


@pointwise(aten.addcdiv.default)
def addcdiv(z: Complex, a: Complex, b: Complex, value: complex = 1) -> Complex:
    return z + functions.divide(a * value, b)


@pointwise(aten.lerp.Tensor, aten.lerp.Scalar)
def lerp(start: Complex, end: Complex, weight: Complex) -> Complex:
    near_start = functions.absolute(weight) < 0.5
    return functions.where(near_start, start + (end - start) * weight, end + (end - start) * (weight - 1))


def _scaled(z: Complex, factor: float) -> Complex:
    return Complex(z.re * factor, z.im * factor)


pointwise(aten.exp2.default)(lambda z: functions.exp(_scaled(z, math.log(2))))
pointwise(aten.log2.default)(lambda z: _scaled(functions.log(z), 1 / math.log(2)))
pointwise(aten.log10.default)(lambda z: _scaled(functions.log(z), 1 / math.log(10)))
pointwise(aten.pow.Tensor_Tensor)(functions.power)

_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    0: functions.holomorphic(lambda g, y, z: z.like(ir.full_like(z.re, 0)))(lambda z: z.like(ir.full_like(z.re, 1))),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    -1: functions.reciprocal,
    -2: lambda z: functions.reciprocal(z * z),
    0.5: functions.sqrt,
    -0.5: functions.rsqrt,
}
"""The exponents that eager also computes without a logarithm."""


@lowers_complex(aten.pow.Tensor_Scalar)
def constant_power(site: Site, base: Value, exponent: complex) -> Complex | Lowered:
    if is_symbolic(exponent):
        return NotImplemented
    z = _as_complex(base, site.dtype, site.device)
    return _POWERS[exponent](z) if exponent in _POWERS else functions.power(z, exponent)


@pointwise(aten.pow.Scalar)
def power_of_constant(base: Complex, exponent: Complex) -> Complex:
    is_one = (ir.constant_of(base.re), ir.constant_of(base.im)) == (1, 0)
    return _POWERS[0](exponent) if is_one else functions.power(base, exponent)


@pointwise(aten.eq.Tensor, aten.eq.Scalar)
def equal(a: Complex, b: Complex) -> Node:
    return ir.eq(a.re, b.re) & ir.eq(a.im, b.im)


pointwise(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: ~equal(a, b))
pointwise(aten.isnan.default)(lambda z: ir.isnan(z.re) | ir.isnan(z.im))
pointwise(aten.logical_not.default)(functions.is_zero)
pointwise(aten.logical_and.default)(lambda a, b: ~(functions.is_zero(a) | functions.is_zero(b)))
pointwise(aten.logical_or.default)(lambda a, b: ~(functions.is_zero(a) & functions.is_zero(b)))
pointwise(aten.logical_xor.default)(lambda a, b: functions.is_zero(a) ^ functions.is_zero(b))


@lowers_complex(aten.where.self)
def where(site: Site, condition: Node, a: Value | complex, b: Value | complex) -> Complex:
    return functions.where(ir.cast(condition, torch.bool), *(_as_complex(x, site.dtype, site.device) for x in (a, b)))


@lowers_complex(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(site: Site, z: Complex, mask: Node, value: Value | complex) -> Complex:
    return where(site, mask, value, z)


@lowers_complex(aten.complex.default)
def from_parts(re: Node, im: Node) -> Value:
    return broadcast(Complex(re, im), ir.common_shape([re.shape, im.shape]))


def _polar_vjp(g: Sequence[Node | None], y: Sequence[Node], operands: Sequence[Node], _: object) -> list[Node]:
    """Eager goes by the result's direction, so the modulus's gradient is 0 at 0, reversed below it, NaN at inf."""
    (size, turn), (re, im) = operands, y
    g_re, g_im = (ir.full_like(re, 0) if part is None else part for part in g)
    along = (g_re * ir.cos(turn) + g_im * ir.sin(turn)) * ir.sign(size)
    return [ir.where(ir.absolute(size) < math.inf, slope, math.nan) for slope in (along, g_im * re - g_re * im)]


@lowers_complex(aten.polar.default)
def polar(size: Node, turn: Node) -> Complex:
    parts = [size * ir.cos(turn), size * ir.sin(turn)]
    if not size.tracked:
        return Complex(*parts)
    return Complex(*ir.with_rule(parts, [ir.broadcast(x, parts[0].shape) for x in (size, turn)], _polar_vjp))


@factory(*FILLING, by=lowers_complex)
def full(site: Site, shape: Shape, *args: Any, **_: object) -> Value:
    return broadcast(_as_complex(args[-1], torch.promote_types(site.dtype, torch.complex64), site.device), shape)


def _total(z: Complex) -> Complex:
    return Complex(*(ir.reduce_sum(part, axes_of(z, None)) for part in (z.re, z.im)))


pointwise(aten.dot.default)(lambda a, b: _total(a * b))
pointwise(aten.vdot.default)(lambda a, b: _total(a.conj() * b))


def _through_real(op: Op, reduce: Callable[[Callable[[Node], Any], Complex], Any]) -> None:
    """Lowers an op with a real result by `reduce(real_form, z)`."""

    @lowers_complex(op)
    def lower(site: Site, z: Value, *args: Any, **kwargs: Any) -> Any:
        if op not in REAL or not isinstance(z, Complex) or kwargs.get("dtype") is not None:
            return NotImplemented
        return reduce(lambda x: REAL[op](site, x, *args, **kwargs), z)


def _sum_over_parts(real_form: Callable[[Node], Any], z: Complex) -> Any:
    return NotImplemented if (first := real_form(z.re)) is NotImplemented else first + real_form(z.im)


_through_real(aten.linalg_vector_norm.default, lambda norm, z: norm(functions.absolute(z)))
_through_real(aten.var.correction, _sum_over_parts)
for _op in (aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims):
    _through_real(_op, lambda test, z: test(~functions.is_zero(z)))
