"""Cumulative sums and extremes."""

from __future__ import annotations

import functools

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
