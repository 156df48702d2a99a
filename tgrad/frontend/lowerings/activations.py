"""Activation functions."""

from __future__ import annotations

import math

import torch

from tgrad import ir
from tgrad.frontend.lowerings.derivatives import with_derivatives
from tgrad.frontend.lowerings.logic import clamped
from tgrad.frontend.lowerings.registry import Scalars, Site, assume, axis_of, convertible, lowers, pointwise, rounded_to
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand, Scalar

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise(aten.relu.default)
@ir.differentiated_by(lambda g, y, x: ir.where(y <= 0, 0, g))
def relu(x: Node) -> Node:
    return ir.maximum(x, 0)


@pointwise(aten.silu.default)
def silu(x: Node) -> Node:
    return x * ir.sigmoid(x)


@pointwise(aten.gelu.default)
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
        return x * ir.sigmoid(x * (2 * _GELU_SCALE + 2 * _GELU_SCALE * _GELU_CUBIC * (x * x)))
    return x * 0.5 * (1 + ir.erf(x * math.sqrt(0.5)))


@ir.differentiated_by(lambda g, y, x: g * ir.sigmoid(-x))
def log_sigmoid(x: Node) -> Node:
    return ir.minimum(x, 0) - ir.log1p(ir.exp(-ir.absolute(x)))


@pointwise(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(x: Node) -> tuple[Node, Node]:
    return log_sigmoid(x), ir.exp(-ir.absolute(x))


@pointwise(aten.leaky_relu.default, aten._prelu_kernel.default)
def leaky_relu(x: Node, slope: Node | Scalar = 0.01) -> Node:
    return _leaky_relu(x, slope)


@with_derivatives(
    lambda g, y, x, slope: ir.where(x > 0, g, g * slope), lambda g, y, x, slope: ir.where(x > 0, 0, g * x)
)
def _leaky_relu(x: Node, slope: Node) -> Node:
    return ir.where(x > 0, x, x * slope)


def is_at_most(x: Node, limit: Scalar) -> Node:
    """The test in `threshold`. Eager rounds the limit to a half on a GPU, and not on a CPU."""
    return (ir.widen(x) if x.device.type == "cpu" else x) <= limit


@lowers(aten.threshold.default)
def threshold(x: Node, limit: Scalar, value: Scalar) -> Node:
    return ir.where(is_at_most(x, limit), convertible(value, x.dtype), x)


def _elu_vjp(g: Node, y: Node, x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    negative_part = ir.where(x <= 0, x, 0)  # an overflow in the branch not taken would spoil the next derivative
    return g * ir.where(x <= 0, ir.exp(negative_part * input_scale) * (alpha * scale * input_scale), scale)


@ir.differentiated_by(_elu_vjp)
def _elu(x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    return ir.where(x > 0, x * scale, ir.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.elu.default)
def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return _elu(x, alpha, scale, input_scale)


@pointwise(aten.celu.default)
def celu(x: Node, alpha: float = 1) -> Node:
    return _elu(x, alpha, 1, 1 / alpha)


@ir.differentiated_by(lambda g, y, x, beta, limit: ir.where(x * beta > limit, g, g * ir.sigmoid(x * beta)))
def _softplus(x: Node, beta: float, limit: float) -> Node:
    return ir.where(x * beta > limit, x, ir.log1p(ir.exp(x * beta)) / beta)


@pointwise(aten.softplus.default)
def softplus(x: Node, beta: float = 1, limit: float = 20) -> Node:
    return _softplus(x, beta, limit)


@pointwise(aten.mish.default)
def mish(x: Node) -> Node:
    return x * ir.tanh(_softplus(x, 1, math.inf))


@ir.differentiated_by(lambda g, y, x, low, high: ir.where((x <= low) | (x >= high), 0, g))
def _hardtanh(x: Node, low: Scalar, high: Scalar) -> Node:
    return clamped(x, low, high)


@lowers(aten.hardtanh.default)
def hardtanh(x: Node, low: Scalar = -1, high: Scalar = 1) -> Node:
    low, high = (convertible(bound, x.dtype) for bound in (low, high))
    return _hardtanh(ir.widen(x), low, high) if x.dtype.is_signed else NotImplemented


@pointwise(aten.hardsigmoid.default)
@ir.differentiated_by(lambda g, y, x: ir.where((x > -3) & (x < 3), g * (1 / 6), 0))
def hardsigmoid(x: Node) -> Node:
    return clamped(x + 3, 0, 6) / 6


@pointwise(aten.hardswish.default)
@ir.differentiated_by(lambda g, y, x: ir.where(x <= -3, 0, ir.where(x < 3, g * (x / 3 + 0.5), g)))
def hardswish(x: Node) -> Node:
    return x * clamped(x + 3, 0, 6) / 6


@pointwise(aten.hardshrink.default, rounded=Scalars.ALL)
def hardshrink(x: Node, limit: Operand = 0.5) -> Node:
    return ir.where(ir.absolute(x) <= limit, 0, x)


def shrunk(x: Node, limit: Operand) -> Node:
    step = limit if isinstance(limit, Node) else ir.full_like(x, limit)
    return ir.where(ir.absolute(x) <= limit, 0, x - ir.where(x > 0, step, -limit))


@pointwise(aten.softshrink.default)
def softshrink(site: Site, x: Node, limit: float = 0.5) -> Node:
    assume(limit >= 0)
    rounded = rounded_to(convertible(limit, site.dtype), site.dtype, x.dtype, x.device)
    if x.dtype != site.dtype and x.device.type == "cpu" and torch.__version__ < "2.14":  # rounds it only in backward
        return shrunk(ir.where(ir.absolute(x) <= rounded, ir.stop_gradient(x), x), limit)
    return shrunk(x, rounded)


@pointwise(aten.glu.default)
def glu(x: Node, dim: int = -1) -> Node:
    axis, half = axis_of(x, dim), x.shape[dim] // 2
    assume(x.shape[dim] % 2 == 0)
    return ir.narrow(x, axis, 0, half) * ir.sigmoid(ir.narrow(x, axis, half, half))
