"""Cumulative sums, products and extremes."""

from __future__ import annotations

import functools
import math

from tgrad import ir
from tgrad.frontend.lowerings.reductions import attains
from tgrad.frontend.lowerings.registry import Lowered, Site, at_least_1d, axis_of, lowers, precise_dtype
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

_LONGEST = 1 << 17  # one program or thread runs through a whole row, where the library can split it


@lowers(aten.cumsum.default, linear=True)
def cumsum(site: Site, x: Node, dim: int, dtype: object = None) -> Lowered:
    x, axis = at_least_1d(ir.cast(x, site.dtype)), axis_of(x, dim)
    if x.shape[axis] > _LONGEST:
        return NotImplemented
    if x.dtype.is_floating_point:
        x = ir.cast(x, precise_dtype(x.dtype, x.device)) + 0  # a sum starts from +0.0
    return ir.scan(x, axis)


@lowers(aten.cumprod.default)
def cumprod(site: Site, x: Node, dim: int, dtype: object = None) -> Lowered:
    x, axis = at_least_1d(ir.cast(x, site.dtype)), axis_of(x, dim)
    if x.shape[axis] > _LONGEST:
        return NotImplemented
    return ir.scan(ir.cast(x, precise_dtype(x.dtype, x.device)) if x.dtype.is_floating_point else x, axis, "prod")


def _running_sum_of_exp(x: Node, axis: int) -> tuple[Node, Node, Node]:
    """The largest element so far, the factor that rescales the sum when that rises, and the sum relative to it."""
    largest = ir.scan(x, axis, "max")

    def relative(value: Node) -> Node:
        are_equal_infinities = ir.eq(value, largest) & ir.eq(ir.absolute(largest), math.inf)
        return ir.exp(ir.where(are_equal_infinities, 0, value - largest))

    rescale = relative(ir.previous(largest, axis, -math.inf))
    return largest, rescale, ir.recurrence(rescale, relative(x), axis)


def _share_of_later_sums(g: Node, y: Node, x: Node, axis: int) -> Node:
    """Not from `y`, which has too few digits left where `x` is large."""
    largest, rescale, total = _running_sum_of_exp(x, axis)
    later = ir.recurrence(ir.previous(rescale, axis, 0, reverse=True), g / total, axis, reverse=True)
    return ir.exp(x - largest) * later


@ir.differentiated_by(_share_of_later_sums)
def _log_of_running_sum(x: Node, axis: int) -> Node:
    largest, _, total = _running_sum_of_exp(x, axis)
    return largest + ir.log(total)


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Node, dim: int) -> Lowered:
    x, axis = at_least_1d(x), axis_of(x, dim)
    if x.shape[axis] > _LONGEST:
        return NotImplemented
    return _log_of_running_sum(ir.widen(x), axis)


def running_extreme(kind: str, x: Node, dim: int) -> Lowered:
    """The extremes so far and their positions. The latest of equals wins, and alone gets the gradient."""
    row, axis = at_least_1d(x), axis_of(x, dim)
    if row.shape[axis] > _LONGEST:
        return NotImplemented
    values = ir.stop_gradient(row)
    wins = attains(values, ir.scan(values, axis, kind))
    index = ir.scan(ir.where(wins, ir.positions(row.shape, axis, x.device), 0), axis, "max")
    return ir.reshape(ir.gather(row, index, axis), x.shape), ir.reshape(index, x.shape)


lowers(aten.cummax.default)(functools.partial(running_extreme, "max"))
lowers(aten.cummin.default)(functools.partial(running_extreme, "min"))
