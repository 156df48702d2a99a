"""Loss functions."""

from __future__ import annotations

import math

import torch

from tgrad import ir
from tgrad.frontend.lowerings.activations import log_sigmoid, softplus
from tgrad.frontend.lowerings.arithmetic import constant_power
from tgrad.frontend.lowerings.derivatives import with_derivatives
from tgrad.frontend.lowerings.reductions import mean_over
from tgrad.frontend.lowerings.registry import along, assume, at_least_1d, lowers, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar
from tgrad.ir.conditions import known
from tgrad.ir.size import fixed

NONE, MEAN, SUM = range(3)


def reduced(loss: Node, reduction: int) -> Node:
    return loss if reduction == NONE else (mean_over if reduction == MEAN else ir.reduce_sum)(loss, range(loss.ndim))


@pointwise(aten.mse_loss.default)
def mse_loss(x: Node, target: Node, reduction: int = MEAN) -> Node:
    return reduced(constant_power(x - target, 2), reduction)


def _huber_vjp(g: Node, y: Node, gap: Node, knee: float, scale: float) -> Node:
    is_sharp = known(knee, "==", 0)
    return g * (ir.sign(gap) if is_sharp else ir.where(ir.absolute(gap) >= knee, ir.sign(gap), gap / knee)) * scale


@ir.differentiated_by(_huber_vjp)
def _huber(gap: Node, knee: float, scale: float) -> Node:
    """Quadratic up to `knee`, and from there on of slope `scale`."""
    size = ir.absolute(gap)
    return ir.where(size < knee, 0.5 * size * size / knee, size - 0.5 * knee) * scale


@pointwise(aten.smooth_l1_loss.default)
def smooth_l1_loss(x: Node, target: Node, reduction: int = MEAN, beta: float = 1.0) -> Node:
    assume(beta >= 0)
    return reduced(_huber(x - target, beta, 1), reduction)


@pointwise(aten.huber_loss.default)
def huber_loss(x: Node, target: Node, reduction: int = MEAN, delta: float = 1.0) -> Node:
    assume(delta > 0)
    return reduced(_huber(x - target, delta, delta), reduction)


@pointwise(aten.soft_margin_loss.default)
def soft_margin_loss(x: Node, target: Node, reduction: int = MEAN) -> Node:
    return reduced(softplus(-x * target, 1, math.inf), reduction)


@with_derivatives(
    lambda g, y, p, target: g * (p - target) / ir.maximum((1 - p) * p, 1e-12),
    lambda g, y, p, target: -g * ir.log(p / (1 - p)),
)
def _cross_entropy_of_probabilities(p: Node, target: Node) -> Node:
    return (target - 1) * ir.maximum(ir.log1p(-p), -100) - target * ir.maximum(ir.log(p), -100)


@pointwise(aten.binary_cross_entropy.default)
def binary_cross_entropy(p: Node, target: Node, weight: Node | None = None, reduction: int = MEAN) -> Node:
    target = ir.reshape(target, p.shape)
    valid = (p >= 0) & (p <= 1) & (target >= 0) & (target <= 1)
    loss = ir.require(_cross_entropy_of_probabilities(p, target), valid, "probabilities must lie in [0, 1]")
    return reduced(loss if weight is None else loss * weight, reduction)


@ir.differentiated_by(lambda g, y, x, target: (g * (ir.sigmoid(x) - target), -g * x))
def _cross_entropy_of_logits(x: Node, target: Node) -> Node:
    return (1 - target) * x - log_sigmoid(x)


@pointwise(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    x: Node, target: Node, weight: Node | None = None, pos_weight: Node | None = None, reduction: int = MEAN
) -> Node:
    if pos_weight is None:
        loss = _cross_entropy_of_logits(x, target)
    else:
        loss = (1 - target) * x - log_sigmoid(x) * ((pos_weight - 1) * target + 1)
    return reduced(loss if weight is None else loss * weight, reduction)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(x: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int) -> tuple[Node, Node]:
    axis = min(1, x.ndim - 1)
    target = ir.with_sizes(target, (x.shape[0], *x.shape[2:])) if axis else target
    classes, target = x.shape[axis], ir.reshape(target, ir.resized(x.shape, axis, 1))
    target = ir.cast(target, torch.int64)
    counted = ir.ne(target, ignore_index)
    index = ir.checked_index(ir.where(counted, target, 0), classes)
    picked = -ir.gather(ir.widen(x), index, axis)
    share = ir.full_like(picked, 1)
    if weight is not None:
        line = ir.reshape(ir.cast(weight, picked.dtype), ir.resized((1,) * x.ndim, axis, classes))
        share = ir.gather(ir.broadcast(line, x.shape), index, axis)
    loss, total = ir.where(counted, picked * share, 0), reduced(ir.where(counted, share, 0), SUM)
    if reduction == NONE:
        return loss, total if x.ndim == 1 else ir.full_like(total, 0)
    return reduced(loss, SUM) / total if reduction == MEAN else reduced(loss, SUM), total


@lowers(aten.multi_margin_loss.default)
def multi_margin_loss(
    x: Node, target: Node, p: Scalar = 1, margin: Scalar = 1, weight: Node | None = None, reduction: int = MEAN
) -> Node:
    classes = at_least_1d(x).shape[-1]
    x = ir.reshape(ir.widen(x), (target.numel, classes))
    index = ir.checked_index(along(target, 0, 2), classes)
    shortfall = margin - ir.gather(x, index, 1) + x
    counted = (shortfall > 0) & ir.ne(ir.positions(x.shape, 1, x.device), index)
    loss = mean_over(ir.where(counted, constant_power(shortfall, fixed(p)), 0), [1])
    if weight is not None:
        loss = loss * ir.gather(ir.broadcast(ir.cast(weight, x.dtype), x.shape), index, 1)
    return reduced(loss, reduction)
