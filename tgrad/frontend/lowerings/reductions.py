"""Sums, means and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.logic import isinf, truth
from tgrad.frontend.lowerings.registry import Site, at_least_1d, axes_of, axis_of, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

Dims = int | Sequence[int] | None
Reduce = Callable[[Node, Sequence[int]], Node]


def count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def mean_over(x: Node, axes: Sequence[int]) -> Node:
    return ir.reduce_sum(x, axes) / count(x, axes)


@lowers(aten.sum.default, aten.sum.dim_IntList, linear=True, on_empty=True)
def sum_(site: Site, x: Node, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    return ir.reduce_sum(ir.cast(x, site.dtype), axes_of(x, dims))


@lowers(aten.mean.default, aten.mean.dim, linear=True, on_empty=True)
def mean(site: Site, x: Node, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    return mean_over(ir.widen(ir.cast(x, site.dtype)), axes_of(x, dims))


@lowers(aten.nansum.default, on_empty=True)
def nansum(site: Site, x: Node, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    return sum_(site, ir.where(ir.isnan(x), 0, x), dims)


@lowers(aten.prod.default, aten.prod.dim_int, on_empty=True)
def prod(site: Site, x: Node, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Node:
    return ir.reduce_prod(ir.cast(x, site.dtype), axes_of(x, dims))


def any_over(x: Node, axes: Sequence[int]) -> Node:
    return ir.reduce_max(ir.cast(x, torch.int32), axes) > 0


@lowers(aten.any.default, aten.any.dim, aten.any.dims, on_empty=True)
def any_(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return any_over(truth(x), [] if dims == [] else axes_of(x, dims))


@lowers(aten.all.default, aten.all.dim, aten.all.dims, on_empty=True)
def all_(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return ~any_(~truth(x), dims)


@lowers(aten.count_nonzero.default, aten.count_nonzero.dim_IntList, on_empty=True)
def count_nonzero(x: Node, dims: Dims = None) -> Node:
    return ir.reduce_sum(ir.cast(truth(x), ir.index_dtype(x.numel)), axes_of(x, dims))


@ir.differentiated_by(lambda g, y, x, axes: g * ir.exp(x - y))
def _logsumexp(x: Node, axes: tuple[int, ...]) -> Node:
    peak = ir.reduce_max(x, axes)
    peak = ir.where(isinf(peak), 0, peak)
    return ir.log(ir.reduce_sum(ir.exp(x - peak), axes)) + peak


@lowers(aten.logsumexp.default, on_empty=True)
def logsumexp(site: Site, x: Node, dims: Dims, keepdim: bool = False) -> Node:
    return _logsumexp(ir.widen(ir.cast(x, site.dtype)), tuple(axes_of(x, dims)))


@lowers(aten.amax.default)
def amax(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return ir.reduce_max(x, axes_of(x, dims))


@lowers(aten.amin.default)
def amin(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return ir.reduce_min(x, axes_of(x, dims))


def attains(x: Node, extreme: Node) -> Node:
    """A NaN makes the extreme NaN, and then counts as the winner."""
    return ir.eq(x, extreme) | ir.isnan(x)


def share_among_winners(g: Node, y: Node, x: Node, axes: Sequence[int]) -> Node:
    winners = attains(x, y)
    return ir.where(
        winners, ir.cast(ir.widen(g) / ir.reduce_sum(ir.cast(winners, ir.widen(g).dtype), axes), g.dtype), 0
    )


@ir.differentiated_by(lambda g, y, x, reduce, axes: share_among_winners(g, y, x, axes))
def _shared_extreme(x: Node, reduce: Reduce, axes: tuple[int, ...]) -> Node:
    return reduce(x, axes)


def _at_winner(g: Node, y: Node, x: Node, index: Node, reduce: Reduce, axis: int) -> tuple[Node, None]:
    return ir.where(ir.eq(ir.positions(x.shape, axis, x.device), index), g, 0), None


@ir.differentiated_by(_at_winner)
def _indexed_extreme(x: Node, index: Node, reduce: Reduce, axis: int) -> Node:
    return reduce(x, [axis])


def first_extreme(reduce: Reduce, x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    """The extreme along an axis and its first position, which alone gets the gradient."""
    x = ir.reshape(x, (x.numel,)) if dim is None else at_least_1d(x)
    axis, values = axis_of(x, dim or 0), ir.stop_gradient(x)
    places = ir.where(attains(values, reduce(values, [axis])), ir.positions(x.shape, axis, x.device), x.shape[axis])
    index = ir.reduce_min(places, [axis])
    return _indexed_extreme(x, index, reduce, axis), index


def _register_extreme(name: str, reduce: Reduce) -> None:
    lowers(getattr(aten, name).default)(lambda x: _shared_extreme(x, reduce, tuple(range(x.ndim))))
    lowers(getattr(aten, name).dim)(lambda *args: first_extreme(reduce, *args))
    lowers(getattr(aten, f"arg{name}").default)(lambda *args: first_extreme(reduce, *args)[1])


_register_extreme("max", ir.reduce_max)
_register_extreme("min", ir.reduce_min)


@lowers(aten.aminmax.default)
def aminmax(x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    return amin(x, dim), amax(x, dim)
