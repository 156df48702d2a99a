"""Reductions. They keep the reduced axes, at size 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tgrad.ir.elementwise import HALVES, cast, eq, where, widen
from tgrad.ir.movement import broadcast
from tgrad.ir.node import Kind, Node, Primitive, Scalar, make

COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""The elementwise primitive that each reduction folds with."""


def identity(reduction: str, dtype: torch.dtype) -> Scalar:
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def _declare(
    name: str, evaluate: Callable[..., torch.Tensor], rule: Callable[[Node, Node, Node], Node]
) -> Callable[[Node, Sequence[int]], Node]:
    def build(x: Node, axes: Sequence[int]) -> Node:
        axes = tuple(axis for axis in sorted(axes) if x.shape[axis] != 1)
        if not axes:
            return x
        if x.dtype in HALVES or x.dtype.itemsize < 4:
            return cast(build(widen(x) if x.dtype in HALVES else cast(x, torch.int32), axes), x.dtype)
        return make(op, (x,), (axes,), [1 if axis in axes else size for axis, size in enumerate(x.shape)])

    op = Primitive(
        name,
        Kind.REDUCE,
        build,
        lambda node, x: evaluate(x, node.attrs.axes),
        lambda node, g, _: [rule(g, node, node.inputs[0])],
        attributes="axes",
    )
    return build


def _product(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


def _split_among_ties(g: Node, y: Node, x: Node) -> Node:
    winners = cast(eq(x, y), x.dtype)
    return g / reduce_sum(winners, y.attrs.axes) * winners


def _product_of_others(g: Node, y: Node, x: Node) -> Node:
    """Never divides by zero. A lone other zero stays a factor, which keeps the second derivative right."""
    axes = y.attrs.axes
    zero = eq(x, 0)
    nonzero = where(zero, 1, x)
    product, zeros = reduce_prod(nonzero, axes), reduce_sum(cast(zero, x.dtype), axes)
    other_zeros = zeros - cast(zero, x.dtype)
    value_of_other_zero = reduce_sum(where(zero, x, 0), axes) - where(zero, x, 0)
    factor = where(eq(other_zeros, 0), 1, where(eq(other_zeros, 1), value_of_other_zero, 0))
    return g * (product / nonzero) * factor


reduce_sum = _declare(
    "sum", lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype), lambda g, y, x: broadcast(g, x.shape)
)
reduce_prod = _declare("prod", _product, _product_of_others)
reduce_max = _declare("max", lambda x, axes: x.amax(axes, keepdim=True), _split_among_ties)
reduce_min = _declare("min", lambda x, axes: x.amin(axes, keepdim=True), _split_among_ties)


def extent(reduction: Node) -> int:
    """How many elements go into each result."""
    return math.prod(reduction.inputs[0].shape[axis] for axis in reduction.attrs.axes)
