"""Elementary functions of a complex value, from real nodes.

The formulas choose among branches to get cuts, zeros and overflow right, so they would differentiate badly. Each has
its derivative declared instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tgrad import ir
from tgrad.frontend.values import Complex
from tgrad.ir import Node
from tgrad.ir.markers import NAMED
from tgrad.ir.movement import VIEWS

Function = Callable[..., Complex]


def _pairs(parts: Sequence[Node]) -> list[Complex]:
    return [Complex(re, im) for re, im in zip(parts[::2], parts[1::2], strict=True)]


def _chain_rule(
    cotangents: Sequence[Node | None],
    results: Sequence[Node],
    operands: Sequence[Node],
    needed: Sequence[bool],
    *rules: Function,
) -> list[Node | None]:
    g = Complex(*(ir.full_like(y, 0) if part is None else part for part, y in zip(cotangents, results, strict=True)))
    gradients: list[Node | None] = []
    for at, rule in enumerate(rules):
        z = rule(g.conj(), Complex(*results), *_pairs(operands)).conj() if any(needed[2 * at : 2 * at + 2]) else None
        gradients += [None, None] if z is None else [z.re, z.im]
    return gradients


def holomorphic(*rules: Function) -> Callable[[Function], Function]:
    """One `rule(g, result, *operands)` for each operand gives g times the derivative. Conjugation is done here."""

    def decorate(function: Function) -> Function:
        def apply(first: Complex, *others: Complex | complex) -> Complex:
            parts = [part for z in (first, *map(first.like, others)) for part in (z.re, z.im)]
            shape = ir.common_shape([part.shape for part in parts])
            parts = [ir.broadcast(part, shape) for part in parts]
            y = function(*_pairs([ir.stop_gradient(part) for part in parts]))
            return Complex(*ir.with_rule([y.re, y.im], parts, _chain_rule, *rules))

        return apply

    return decorate


def where(condition: Node, a: Complex, b: Complex) -> Complex:
    return Complex(ir.where(condition, a.re, b.re), ir.where(condition, a.im, b.im))


def is_zero(z: Complex) -> Node:
    return ir.eq(z.re, 0) & ir.eq(z.im, 0)


def _direction(re: Node, im: Node, length: Node) -> Complex:
    divisor = ir.where(ir.eq(length, 0), math.inf, length)  # 0 at 0, and so are all derivatives
    return Complex(re / divisor, im / divisor)


def _modulus_vjp(g: Node, y: Node, re: Node, im: Node) -> tuple[Node, Node]:
    unit = _direction(re, im, y)
    return g * unit.re, g * unit.im


_modulus = ir.differentiated_by(_modulus_vjp)(ir.hypot)


def absolute(z: Complex) -> Node:
    return _modulus(z.re, z.im)


def angle(z: Complex) -> Node:
    return ir.atan2(z.im, z.re)


def sgn(z: Complex) -> Complex:
    return _direction(z.re, z.im, absolute(z))


@holomorphic(lambda g, y, a, b: divide(g, b), lambda g, y, a, b: -g * divide(y, b))
def divide(a: Complex, b: Complex) -> Complex:
    """Smith's method, which squares nothing and so does not overflow early."""
    real = ir.constant_of(b.im) == 0
    wide = ir.eq(b.im, 0) if real else ir.absolute(b.re) >= ir.absolute(b.im)
    large, small = ir.where(wide, b.re, b.im), ir.where(wide, b.im, b.re)
    ratio = small if real else small / large
    scale = 1 / (large + small * ratio)
    p, q = ir.where(wide, 1, ratio), ir.where(wide, ratio, 1)
    quotient = Complex((a.re * p + a.im * q) * scale, (a.im * p - a.re * q) * scale)
    return where(is_zero(b), Complex(a.re * math.inf, a.im * math.inf), quotient)


@holomorphic(lambda g, y, z: -g * (y * y))
def reciprocal(z: Complex) -> Complex:
    return divide(z.like(1), z)


def _times(size: Node, wave: Node) -> Node:
    """A product in which an exact zero beats an infinity or a NaN."""
    return ir.where(
        ir.eq(wave, 0), wave * ir.copysign(1, size), ir.where(ir.eq(size, 0) & ir.isnan(wave), 0, size * wave)
    )


def _exp(z: Complex) -> Complex:
    half = ir.exp(z.re * 0.5)  # the result can be finite where exp(re) is not
    cosine = ir.where(ir.eq(z.re, math.inf) & ~(ir.absolute(z.im) < math.inf), 1, ir.cos(z.im))
    return Complex(_times(half, _times(half, cosine)), _times(half, _times(half, ir.sin(z.im))))


_general_exp = holomorphic(lambda g, y, z: g * y)(_exp)


def _as_computed(part: Node) -> Node:
    """What computed a part, seen through the tensor that holds both."""
    if part.op is NAMED:
        return _as_computed(part.inputs[0])
    return part.with_inputs([_as_computed(part.inputs[0])]) if part.op in VIEWS else part


def exp(z: Complex) -> Complex:
    real = _as_computed(z.re)
    if real.op.name == "mul" and any(ir.constant_of(x) == 0 for x in real.inputs):
        size = z.re + 1  # in exp(1j * x) the real part is 0 or NaN
        return Complex(size * ir.cos(z.im), size * ir.sin(z.im))
    return _general_exp(z)


@holomorphic(lambda g, y, z: g * (y + 1))
def expm1(z: Complex) -> Complex:
    sine = ir.sin(z.im * 0.5)
    return Complex(ir.expm1(z.re) * ir.cos(z.im) - 2 * sine * sine, ir.exp(z.re) * ir.sin(z.im))


@holomorphic(lambda g, y, z: divide(g, z))
def log(z: Complex) -> Complex:
    return Complex(ir.log(absolute(z)), angle(z))


@holomorphic(lambda g, y, z: divide(g, z + 1))
def log1p(z: Complex) -> Complex:
    far = log(Complex(z.re + 1, z.im))
    near = 0.5 * ir.log1p(z.re * (z.re + 2) + z.im * z.im)
    return Complex(ir.where(ir.absolute(z.re) + ir.absolute(z.im) < 0.5, near, far.re), far.im)


@holomorphic(lambda g, y, z: divide(g, y * 2))
def sqrt(z: Complex) -> Complex:
    large = ir.sqrt(0.5 * ir.absolute(z.re) + 0.5 * absolute(z))
    small = ir.where(ir.eq(large, 0), 0, ir.absolute(z.im) / (2 * large))
    steep = ir.eq(ir.absolute(z.im), math.inf)
    large, small = ir.where(steep, math.inf, large), ir.where(steep, math.inf, small)
    return Complex(ir.where(z.re < 0, small, large), ir.copysign(ir.where(z.re < 0, large, small), z.im))


@holomorphic(lambda g, y, z: g * (y * y * y) * -0.5)
def rsqrt(z: Complex) -> Complex:
    return reciprocal(sqrt(z))


def _vjp_by_base(g: Complex, y: Complex, z: Complex, w: Complex) -> Complex:
    return where(is_zero(w), g.like(0), g * (w * power(z, w - 1)))


def _vjp_by_exponent(g: Complex, y: Complex, z: Complex, w: Complex) -> Complex:
    return g * where(is_zero(z) & ir.eq(w.im, 0) & (w.re >= 0), g.like(0), y * log(z))


@holomorphic(_vjp_by_base, _vjp_by_exponent)
def power(z: Complex, w: Complex) -> Complex:
    return _exp(w * log(z))


@holomorphic(lambda g, y, z: g * (y.like(1) - y) * y)
def sigmoid(z: Complex) -> Complex:
    return reciprocal(exp(-z) + 1)


def _swapped(z: Complex) -> Complex:
    """i times the conjugate. Applied before and after, it turns an odd hyperbolic function into the circular one."""
    return Complex(z.im, z.re)


@holomorphic(lambda g, y, z: g * cosh(z))
def sinh(z: Complex) -> Complex:
    return Complex(_times(ir.sinh(z.re), ir.cos(z.im)), _times(ir.cosh(z.re), ir.sin(z.im)))


@holomorphic(lambda g, y, z: g * sinh(z))
def cosh(z: Complex) -> Complex:
    return Complex(ir.cosh(z.re) * ir.cos(z.im), _times(ir.sinh(z.re), ir.sin(z.im)))


@holomorphic(lambda g, y, z: g * (y.like(1) - y * y))
def tanh(z: Complex) -> Complex:
    height, slope, decay = ir.tanh(z.re), ir.tan(z.im), 1 / ir.cosh(z.re)
    divisor = 1 + (height * slope) * (height * slope)
    re = ir.where(ir.eq(decay, 0) | ir.eq(height, 0), height, height * (1 + slope * slope) / divisor)
    return Complex(re, _times(decay * decay / ir.where(ir.isnan(divisor), 1, divisor), slope))


def sin(z: Complex) -> Complex:
    return _swapped(sinh(_swapped(z)))


def cos(z: Complex) -> Complex:
    return cosh(_swapped(z)).conj()


def tan(z: Complex) -> Complex:
    return _swapped(tanh(_swapped(z)))


# The inverse functions follow Kahan's formulas, which keep the sign of a zero on the branch cuts.


def _roots_about_one(z: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(1 + z.re, z.im))


def _asin(z: Complex) -> Complex:
    a, b = _roots_about_one(z)
    near = Complex(ir.atan2(z.re, a.re * b.re - a.im * b.im), ir.asinh(a.re * b.im - b.re * a.im))
    far = Complex(ir.atan2(z.re, ir.absolute(z.im)), ir.copysign(math.inf, z.im))
    return where(ir.eq(absolute(z), math.inf), far, near)


def _atanh(z: Complex) -> Complex:
    x, y = ir.absolute(z.re), z.im
    distance = ir.hypot(1 - x, y)
    at_pole = 0.5 * (ir.log(1 + x) - ir.log(distance))
    re = ir.where(distance < 1e-9, at_pole, 0.25 * ir.log1p(4 * (x / distance) / distance))
    scale = ir.maximum(ir.absolute(y), 1)
    im = 0.5 * ir.atan2(2 * (y / scale), (1 - x) / scale * (1 + x) - y / scale * y)
    far = Complex(ir.full_like(x, 0), ir.where(ir.isnan(y), y, ir.copysign(math.pi / 2, y)))
    return where(ir.eq(distance, math.inf), far, Complex(ir.copysign(re, z.re), im))


asin = holomorphic(lambda g, y, z: g * rsqrt(-z * z + 1))(_asin)
asinh = holomorphic(lambda g, y, z: g * rsqrt(z * z + 1))(lambda z: _swapped(_asin(_swapped(z))))
atanh = holomorphic(lambda g, y, z: divide(g, z.like(1) - z * z))(_atanh)
atan = holomorphic(lambda g, y, z: divide(g, z * z + 1))(lambda z: _swapped(_atanh(_swapped(z))))


@holomorphic(lambda g, y, z: -g * rsqrt(-z * z + 1))
def acos(z: Complex) -> Complex:
    a, b = _roots_about_one(z)
    re = ir.where(ir.eq(absolute(z), math.inf), ir.absolute(angle(z)), 2 * ir.atan2(a.re, b.re))
    return Complex(re, -_asin(z).im)


@holomorphic(lambda g, y, z: g * (rsqrt(z + 1) * rsqrt(z + -1)))
def acosh(z: Complex) -> Complex:
    turned = acos(z)
    return Complex(ir.absolute(turned.im), ir.copysign(turned.re, z.im))
