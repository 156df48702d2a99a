"""Depthwise convolutions with few taps. They are stencils, bound by memory, so they gain from fusing."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from tgrad import ir
from tgrad.frontend.lowerings.rearranging import padded
from tgrad.frontend.lowerings.registry import Lowered, Site, along, assume, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node
from tgrad.ir.size import concrete, symbols_in

_MOST_PRODUCTS = 32  # for each element of the input; beyond that the library's fused multiply-adds are faster


@lowers(aten.convolution.default)
def convolution(
    site: Site,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Lowered:
    if symbols_in((weight.shape, stride, padding, dilation, groups)) or transposed or not x.dtype.is_floating_point:
        return NotImplemented
    filters, depth, *window = weight.shape
    if depth != 1 or max(stride) > 1 or weight.numel > _MOST_PRODUCTS * groups:
        return NotImplemented
    if groups > 1 and concrete(site.results[0].strides[1]) == 1:  # the library is at its best with channels last
        return NotImplemented
    batch, channels, *_ = x.shape
    assume(channels == groups)
    margins, gaps = (list(option) * (len(window) // len(option)) for option in (padding, dilation))
    x = ir.reshape(ir.widen(x), (batch, groups, 1, *x.shape[2:]))
    growths = [2 * margin - gap * (width - 1) for margin, gap, width in zip(margins, gaps, window, strict=True)]
    sizes = [size + growth for size, growth in zip(x.shape[3:], growths, strict=True)]
    assume(*(size > 0 for size in sizes))
    taps = ir.reshape(ir.widen(weight), (filters, math.prod(window)))

    def for_each_filter(values: Node) -> Node:
        return ir.reshape(values, (1, groups, filters // groups, *(1 for _ in window)))

    def term(number: int, place: Sequence[int]) -> Node:
        shifted = x  # each tap pads for itself, so that the gradient is summed without the margins
        for axis, at in enumerate(place):
            before = margins[axis] - at * gaps[axis]
            shifted = padded(shifted, 3 + axis, before, growths[axis] - before, None)
        return shifted * for_each_filter(ir.select(taps, 1, number))

    terms = itertools.starmap(term, enumerate(itertools.product(*map(range, window))))
    total = ir.reshape(functools.reduce(operator.add, terms), (batch, filters, *sizes))
    return total + (0 if bias is None else along(ir.widen(bias), 1, total.ndim))  # a sum starts from +0.0
