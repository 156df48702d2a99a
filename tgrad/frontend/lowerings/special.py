"""Special functions. Series are cut where the dtype stops noticing."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.derivatives import Elementwise, with_derivatives
from tgrad.frontend.lowerings.logic import clamped, isinf
from tgrad.frontend.lowerings.registry import Lowered, Scalars, Site, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node
from tgrad.ir.size import is_symbolic

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_ROOT_PI = math.sqrt(math.pi)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The constant term comes first."""
    return functools.reduce(lambda y, c: y * x + c, reversed(coefficients[:-1]), ir.full_like(x, coefficients[-1]))


def _total(terms: Iterable[Node]) -> Node:
    total: Node = functools.reduce(operator.add, terms)
    return total


def _by_precision(x: Node, single: int, double: int) -> int:
    return double if x.dtype == torch.float64 else single


def _log_of_sum(base: float) -> Elementwise:
    scale = math.log(base)

    @with_derivatives(
        lambda g, y, a, b: g * ir.sigmoid((a - b) * scale), lambda g, y, a, b: g * ir.sigmoid((b - a) * scale)
    )
    def log_of_sum(a: Node, b: Node) -> Node:
        excess = ir.log1p(ir.exp(ir.absolute(a - b) * -scale)) / scale
        return ir.where(isinf(a) & ir.eq(a, b), a, ir.maximum(a, b) + excess)

    return log_of_sum


pointwise(aten.logaddexp.default)(_log_of_sum(math.e))
pointwise(aten.logaddexp2.default)(_log_of_sum(2))


def _times_log(log: Elementwise, pole: int) -> Elementwise:
    """x log(y - pole), which is 0 wherever x is."""

    def vjp_by_x(g: Node, _: Node, x: Node, y: Node) -> Node:
        return ir.where(ir.eq(x, 0) & (y <= pole), 0, times_log(g, y))

    @with_derivatives(vjp_by_x, lambda g, _, x, y: g * x / (y - pole))
    def times_log(x: Node, y: Node) -> Node:
        return ir.where(ir.eq(x, 0) & ~ir.isnan(y), 0, x * log(y))

    return times_log


pointwise(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other, rounded=Scalars.ALL)(
    _times_log(ir.log, 0)
)
pointwise(aten.special_xlog1py, rounded=Scalars.ALL)(_times_log(ir.log1p, -1))


@pointwise(aten.special_entr.default)
@with_derivatives(lambda g, y, x: g * -(1 + ir.log(x)))
def entr(x: Node) -> Node:
    return ir.where(x < 0, -math.inf, ir.where(ir.eq(x, 0), 0, -x * ir.log(x)))


def _logit_vjp(g: Node, y: Node, x: Node, eps: float | None, dtype: torch.dtype) -> Node:
    outside = (x < 0) | (x > 1) if eps is None else (x < eps) | (x > 1 - eps)
    return ir.where(outside, math.nan if eps is None else 0, g / (x * (1 - x)))


@ir.differentiated_by(_logit_vjp)
def _logit(x: Node, eps: float | None, dtype: torch.dtype) -> Node:
    """The bounds are rounded to `dtype`."""
    if eps is not None:
        low = ir.representable(eps, dtype)
        x = clamped(x, low, ir.representable(1 - low, dtype))
    return ir.log(x / (1 - x))


@pointwise(aten.logit.default)
def logit(site: Site, x: Node, eps: float | None = None) -> Lowered:
    if eps is not None and (is_symbolic(eps) or not 0 <= eps <= 0.5):
        return NotImplemented
    return _logit(x, eps, site.dtype if x.device.type == "cpu" else x.dtype)


@pointwise(aten.sinc.default)
@with_derivatives(lambda g, y, x: ir.where(ir.eq(x, 0), 0, g * (ir.cos(math.pi * x) - y) / x))
def sinc(x: Node) -> Node:
    return ir.where(ir.eq(x, 0), 1, ir.sin(math.pi * x) / (math.pi * x))


# The gamma functions reflect negative arguments, step up to where Stirling's series is exact, and step back.


def _stirling_terms(x: Node) -> tuple[int, list[tuple[int, float]]]:
    """How far to step up, and the series' even indices with their Bernoulli numbers."""
    return _by_precision(x, 4, 10), [(2 * k + 2, b) for k, b in enumerate(_BERNOULLI[: _by_precision(x, 4, 8)])]


def _angle_past_integer(x: Node) -> Node:
    return math.pi * (x - ir.round_even(x))


def _lgamma_vjp(g: Node, y: Node, x: Node) -> Node:
    return g * digamma(x)


@pointwise(aten.lgamma.default)
@with_derivatives(_lgamma_vjp)
def lgamma(x: Node) -> Node:
    steps, terms = _stirling_terms(x)
    positive = ir.where(x < 0, 1 - x, x)
    far = positive >= steps
    z = ir.where(far, positive, positive + steps)
    stepped_over = ir.where(far, 1, functools.reduce(operator.mul, (positive + k for k in range(steps))))
    series = _polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in terms]) / z
    y = (z - 0.5) * (ir.log(z) - 1) + (math.log(2 * math.pi) / 2 - 0.5) + series - ir.log(stepped_over)
    y = ir.where(x < 0, math.log(math.pi) - ir.log(ir.absolute(ir.sin(_angle_past_integer(x)))) - y, y)
    return ir.where(isinf(x), math.inf, ir.where(ir.eq(x, 1) | ir.eq(x, 2), 0, ir.where(ir.eq(x, 0), math.inf, y)))


@pointwise(aten.digamma.default)
@with_derivatives(lambda g, y, x: g * _trigamma(x))
def digamma(x: Node) -> Node:
    steps, terms = _stirling_terms(x)
    positive = ir.where(x < 0, 1 - x, x)
    z = positive + steps
    series = _polynomial(1 / (z * z), [0, *(b / n for n, b in terms)])
    y = ir.log(z) - 0.5 / z - series - 1 / positive - _total(1 / (positive + k) for k in range(1, steps))
    angle = _angle_past_integer(x)
    return ir.where(x < 0, ir.where(ir.eq(angle, 0), math.nan, y - math.pi / ir.tan(angle)), y)


def _trigamma(x: Node) -> Node:
    steps, terms = _stirling_terms(x)
    positive = ir.where(x < 0, 1 - x, x)
    z = positive + steps
    series = _polynomial(1 / (z * z), [1, *(b for _, b in terms)]) / z
    y = series + 0.5 / (z * z) + _total(1 / ((positive + k) * (positive + k)) for k in range(steps))
    sine = ir.sin(math.pi * ir.where(x < 0, x, 0.5))
    return ir.where(x < 0, math.pi**2 / (sine * sine) - y, y)


@pointwise(aten.mvlgamma.default)
def mvlgamma(x: Node, dimensions: int) -> Node:
    return _total(lgamma(x - k / 2) for k in range(dimensions)) + dimensions * (dimensions - 1) * math.log(math.pi) / 4


@pointwise(aten.special_erfcx.default)
@with_derivatives(lambda g, y, x: g * (2 * x * y - 2 / _ROOT_PI))
def erfcx(x: Node) -> Node:
    """exp(x²) erfc(x), by a continued fraction where the factors would lose digits or overflow."""
    fraction = x
    for k in range(_by_precision(x, 6, 20), 0, -1):
        fraction = x + (k / 2) / fraction
    return ir.where(x < 4, ir.exp(x * x) * ir.erfc(x), (1 / _ROOT_PI) / fraction)


@pointwise(aten.special_log_ndtr.default)
@with_derivatives(lambda g, y, x: g * ir.exp(-(y + x * x / 2)) * (1 / math.sqrt(2 * math.pi)))
def log_ndtr(x: Node) -> Node:
    t = x * math.sqrt(0.5)
    return ir.where(x < -1, ir.log(erfcx(-t) / 2) - t * t, ir.log1p(-ir.erfc(t) / 2))


def _inverse_erf(size: Node, rest: Node) -> Node:
    """The root of erf(y) = size, where `rest` is 1 - size: Winitzki's estimate, then Halley's method."""
    small = size < 0.5
    log = ir.where(small, ir.log1p(-size * size), ir.log(rest * (1 + size)))
    middle = 2 / (math.pi * 0.147) + log / 2
    y = ir.sqrt(ir.maximum(ir.sqrt(middle * middle - log / 0.147) - middle, 0))
    for _ in range(_by_precision(size, 2, 3)):
        growth = ir.exp(y * y / 2)
        step = ir.where(small, ir.erf(y) - size, rest - ir.erfc(y)) * growth * growth * (_ROOT_PI / 2)
        y = y - step / (1 + y * step)
    return ir.where(ir.eq(rest, 0), math.inf, y)


@pointwise(aten.erfinv.default)
@with_derivatives(lambda g, y, x: g * (_ROOT_PI / 2) * ir.exp(y * y))
def erfinv(x: Node) -> Node:
    return ir.copysign(_inverse_erf(ir.absolute(x), 1 - ir.absolute(x)), x)


@pointwise(aten.special_ndtri.default)
@with_derivatives(lambda g, y, p: g * math.sqrt(2 * math.pi) * ir.exp(y * y / 2))
def ndtri(p: Node) -> Node:
    return ir.copysign(_inverse_erf(ir.absolute(2 * p - 1), 2 * ir.minimum(p, 1 - p)) * math.sqrt(2), p - 0.5)
