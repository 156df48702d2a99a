"""Softmax and normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.reductions import count, mean_over, squared_deviations
from tgrad.frontend.lowerings.registry import Site, axes_of, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node


def _shifted(x: Node, axes: Sequence[int]) -> Node:
    x = ir.widen(x)
    return x - ir.reduce_max(ir.stop_gradient(x), axes)


def _softmax_slope(g: Node, y: Node, x: Node, axes: tuple[int, ...], dtype: torch.dtype) -> Node:
    g, y = ir.widen(g), ir.widen(y)
    return ir.cast(y * (g - ir.reduce_sum(g * y, axes)), x.dtype)


@ir.differentiated_by(_softmax_slope)
def _softmax(x: Node, axes: tuple[int, ...], dtype: torch.dtype) -> Node:
    weights = ir.exp(_shifted(x, axes))
    return ir.cast(weights * (1 / ir.reduce_sum(weights, axes)), dtype)


@lowers(aten._softmax.default)
def softmax(site: Site, x: Node, dim: int, half_to_float: bool) -> Node:
    return _softmax(x, tuple(axes_of(x, dim)), site.dtype)


@lowers(aten._log_softmax.default)
def log_softmax(x: Node, dim: int, half_to_float: bool) -> Node:
    axes = axes_of(x, dim)
    shifted = _shifted(x, axes)
    return shifted - ir.log(ir.reduce_sum(ir.exp(shifted), axes))


def _standardised(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node, Node]:
    x = ir.widen(x)
    mean = mean_over(x, axes)
    rstd = ir.rsqrt(squared_deviations(x, mean, tuple(axes)) / count(x, axes) + eps)
    return (x - mean) * rstd, mean, rstd


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Sequence[int]) -> Node:
    x = x if weight is None else x * ir.reshape(ir.cast(weight, x.dtype), shape)
    return x if bias is None else x + ir.reshape(ir.cast(bias, x.dtype), shape)


@lowers(aten.native_layer_norm.default)
def layer_norm(x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float) -> Sequence[Node]:
    y, mean, rstd = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(y, weight, bias, shape), mean, rstd


@lowers(aten.native_group_norm.default)
def group_norm(
    x: Node, weight: Node | None, bias: Node | None, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> Sequence[Node]:
    y, mean, rstd = _standardised(ir.reshape(x, (batch, groups, channels // groups, pixels)), (2, 3), eps)
    return _affine(y, weight, bias, (groups, channels // groups, 1)), mean, rstd
