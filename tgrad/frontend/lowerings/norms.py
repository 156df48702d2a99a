"""Softmax and normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.frontend.lowerings.moments import centre, squared_deviations
from tgrad.frontend.lowerings.reductions import count, mean_over
from tgrad.frontend.lowerings.registry import Site, along, assume, axes_of, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node
from tgrad.ir.conditions import decide


def _shifted(x: Node, axes: Sequence[int]) -> Node:
    x = ir.widen(x)
    return x - ir.reduce_max(ir.stop_gradient(x), axes)


def _divided(whole: Node | int, x: Node, axes: Sequence[int]) -> Node:
    """`softmax(x) * whole`, in one product for each element."""
    weights = ir.exp(_shifted(x, axes))
    return weights * (whole / ir.reduce_sum(weights, axes))


def _softmax_vjp(g: Node, y: Node, x: Node, axes: tuple[int, ...], dtype: torch.dtype) -> Node:
    g, y = ir.widen(g), ir.widen(y)
    return ir.cast(y * (g - ir.reduce_sum(g * y, axes)), x.dtype)


@ir.differentiated_by(_softmax_vjp)
def _softmax(x: Node, axes: tuple[int, ...], dtype: torch.dtype) -> Node:
    return ir.cast(_divided(1, x, axes), dtype)


@lowers(aten._softmax.default)
def softmax(site: Site, x: Node, dim: int, half_to_float: bool) -> Node:
    return _softmax(x, tuple(axes_of(x, dim)), site.dtype)


@ir.differentiated_by(_softmax_vjp)
def softmax_or_zeros(x: Node, axes: tuple[int, ...], dtype: torch.dtype) -> Node:
    return ir.where(ir.eq(ir.reduce_max(ir.widen(x), axes), -math.inf), 0, _softmax(x, axes, dtype))


@lowers(aten._safe_softmax.default)
def safe_softmax(site: Site, x: Node, dim: int, dtype: object = None) -> Node:
    return softmax_or_zeros(ir.cast(x, site.dtype), tuple(axes_of(x, dim)), site.dtype)


@lowers(aten._softmax_backward_data.default)
def softmax_backward(g: Node, y: Node, dim: int, input_dtype: torch.dtype) -> Node:
    return _softmax_vjp(g, y, ir.widen(y), tuple(axes_of(y, dim)), input_dtype)


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(g: Node, y: Node, dim: int, input_dtype: torch.dtype) -> Node:
    g = ir.widen(g)
    return g - ir.exp(ir.widen(y)) * ir.reduce_sum(g, axes_of(y, dim))


def _shares_vjp(g: Node, y: Node, x: Node, whole: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    weights = _softmax(x, axes, g.dtype)
    return _softmax_vjp(g * whole, weights, x, axes, g.dtype), ir.reduce_sum(g * weights, axes)


@ir.differentiated_by(_shares_vjp)
def _shares(x: Node, whole: Node, axes: tuple[int, ...]) -> Node:
    return _divided(whole, x, axes)


def _log_softmax_vjp(g: Node, y: Node, x: Node, axes: tuple[int, ...]) -> Node:
    """The definition's next derivative has two parts, through the weights and their sum, that may cancel much later."""
    return ir.cast(g - _shares(x, ir.reduce_sum(g, axes), axes), x.dtype)


@ir.differentiated_by(_log_softmax_vjp)
def _log_softmax(x: Node, axes: tuple[int, ...]) -> Node:
    shifted = _shifted(x, axes)
    return shifted - ir.log(ir.reduce_sum(ir.exp(shifted), axes))


@lowers(aten._log_softmax.default)
def log_softmax(x: Node, dim: int, half_to_float: bool) -> Node:
    return _log_softmax(x, tuple(axes_of(x, dim)))


def _standardised(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node, Node]:
    x = ir.widen(x)
    mean = centre(x, tuple(axes))
    rstd = ir.rsqrt(squared_deviations(x, mean, tuple(axes)) / count(x, axes) + eps)
    return (x - mean) * rstd, mean, rstd


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Sequence[int]) -> Node:
    x = x if weight is None else x * ir.reshape(ir.cast(weight, x.dtype), shape)
    return x if bias is None else x + ir.reshape(ir.cast(bias, x.dtype), shape)


def _last_axes(x: Node, shape: Sequence[int], *parameters: Node | None) -> range:
    """The axes to normalise. They must be of `shape`, like the parameters."""
    axes = range(x.ndim - len(shape), x.ndim)
    for own in (x.shape[axes.start :], *(each.shape for each in parameters if each is not None)):
        assume(*(decide(a, "==", b) for a, b in zip(own, shape, strict=True)))
    return axes


@lowers(aten.native_layer_norm.default)
def layer_norm(x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float) -> Any:
    if x.dtype in ir.HALVES and math.prod(shape) == 1:  # eager's result is then its own rounding error
        return NotImplemented
    y, mean, rstd = _standardised(x, _last_axes(x, shape, weight, bias), eps)
    return _affine(y, weight, bias, shape), mean, rstd


@lowers(aten.native_group_norm.default)
def group_norm(
    x: Node, weight: Node | None, bias: Node | None, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> Sequence[Node]:
    y, mean, rstd = _standardised(ir.reshape(x, (batch, groups, channels // groups, pixels)), (2, 3), eps)
    return ir.reshape(_affine(y, weight, bias, (groups, channels // groups, 1)), x.shape), mean, rstd


@lowers(aten._fused_rms_norm.default)
def rms_norm(x: Node, shape: Sequence[int], weight: Node | None, eps: float | None) -> Sequence[Node]:
    x = ir.widen(x)
    mean_square = mean_over(x * x, _last_axes(x, shape, weight))
    rstd = ir.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return _affine(x * rstd, weight, None, shape), rstd


def per_channel(line: Node, x: Node) -> Node:
    return along(ir.cast(line, x.dtype), 1, x.ndim)


def batch_axes(x: Node) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@lowers(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    site: Site,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[Node]:
    x, axes = ir.widen(x), batch_axes(x)
    if training:
        y, mean, rstd = _standardised(x, axes, eps)
        unbiased = squared_deviations(x, mean, axes) / (count(x, axes) - 1)
        for position, running, new in ((3, running_mean, mean), (4, running_var, unbiased)):
            if running is not None:
                site.writes[position] = ir.stop_gradient(momentum * new + (1 - momentum) * per_channel(running, x))
    else:
        assert running_mean is not None and running_var is not None
        mean, rstd = per_channel(running_mean, x), ir.rsqrt(per_channel(running_var, x) + eps)
        y = (x - mean) * rstd
    return _affine(y, weight, bias, mean.shape), mean, rstd


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(site: Site, x: Node, weight: Node | None, bias: Node | None, *rest: Any) -> Any:
    return batch_norm(site, x, weight, bias, None, None, *rest)


def _with_mode(args: Sequence[Any], *, training: bool) -> list[Any]:
    return [*args[:5], training, *args[5:]]


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_eval(site: Site, *args: Any) -> Sequence[Node]:
    return batch_norm(site, *_with_mode(args, training=False))


@lowers(aten.cudnn_batch_norm.default)
def batch_norm_with_workspace(site: Site, *args: Any) -> Sequence[Node]:
    """The last result is scratch memory for cuDNN's backward op, whose lowering does not read it."""
    return *batch_norm(site, *args), ir.full(0, site.results[-1].shape, torch.uint8, site.device)


@lowers(aten._batch_norm_with_update.default)
def batch_norm_with_update(site: Site, *args: Any) -> Sequence[Node]:
    return batch_norm_with_workspace(site, *_with_mode(args, training=True))


@lowers(aten._batch_norm_no_update.default)
def batch_norm_no_update(site: Site, *args: Any) -> Sequence[Node]:
    return batch_norm_with_workspace(site, *_with_mode(args, training=False))
