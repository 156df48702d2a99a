"""Loss functions."""

from __future__ import annotations

import torch

from tgrad import ir
from tgrad.frontend.lowerings.activations import log_sigmoid
from tgrad.frontend.lowerings.reductions import mean_over
from tgrad.frontend.lowerings.registry import lowers, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

NONE, MEAN, SUM = range(3)


def reduced(loss: Node, reduction: int) -> Node:
    return loss if reduction == NONE else (mean_over if reduction == MEAN else ir.reduce_sum)(loss, range(loss.ndim))


@pointwise(aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    x: Node, target: Node, weight: Node | None = None, pos_weight: Node | None = None, reduction: int = MEAN
) -> Node:
    log_p = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * x - log_p
    return reduced(loss if weight is None else loss * weight, reduction)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(x: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int) -> tuple[Node, Node]:
    axis = min(1, x.ndim - 1)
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
