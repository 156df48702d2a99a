"""Sums, means, extremes and moments."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tgrad import ir
from tgrad.frontend.lowerings.registry import Site, axes_of, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

Dims = int | Sequence[int] | None


def count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def mean_over(x: Node, axes: Sequence[int]) -> Node:
    return ir.reduce_sum(x, axes) / count(x, axes)


@lowers(aten.sum.default, aten.sum.dim_IntList, linear=True)
def sum_(site: Site, x: Node, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    return ir.reduce_sum(ir.cast(x, site.dtype), axes_of(x, dims))


@lowers(aten.mean.default, aten.mean.dim, linear=True)
def mean(site: Site, x: Node, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    return mean_over(ir.widen(ir.cast(x, site.dtype)), axes_of(x, dims))


@lowers(aten.amax.default)
def amax(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return ir.reduce_max(x, axes_of(x, dims))


@lowers(aten.amin.default)
def amin(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return ir.reduce_min(x, axes_of(x, dims))


def _spread_slope(g: Node, y: Node, x: Node, mean: Node, axes: tuple[int, ...]) -> tuple[Node, None]:
    """Deviations sum to zero, so the mean gets no gradient, and a backward pass needs one round of sums, not two."""
    return 2 * g * (x - mean), None


@ir.differentiated_by(_spread_slope)
def squared_deviations(x: Node, mean: Node, axes: tuple[int, ...]) -> Node:
    """The sum of squares about `mean`, which must be the mean of `x` over `axes`."""
    return ir.reduce_sum((x - mean) * (x - mean), axes)
