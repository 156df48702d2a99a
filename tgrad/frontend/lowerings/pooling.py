"""Pooling, one axis at a time. A window is a short list of taps, each a shifted and strided slice of the input."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import ir
from tgrad.frontend.lowerings import views
from tgrad.frontend.lowerings.creation import valid_shape
from tgrad.frontend.lowerings.indexing import take
from tgrad.frontend.lowerings.reductions import mean_over
from tgrad.frontend.lowerings.registry import Lowered, along, assume, lowers
from tgrad.frontend.lowerings.scatters import assigned
from tgrad.frontend.schemas import aten
from tgrad.ir import Node
from tgrad.ir.conditions import known
from tgrad.ir.size import exact_quotient, is_symbolic, symbols_in

MOST_TAPS = 9  # along one axis; wider windows are left to the library, which loops over them


class Tap(NamedTuple):
    """One element of every window along an axis."""

    read: Callable[[Node], Node]
    position: Node
    inside: Node


def _windows(length: int, size: int, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> int:
    room = length + 2 * padding - dilation * (size - 1) - 1
    last = (room + (stride - 1 if ceil_mode else 0)) // stride
    if ceil_mode and last * stride >= length + padding:  # no window may start in the padding at the end
        last -= 1
    assume(last >= 0)
    return last + 1


def _sliding(
    x: Node, axis: int, size: int, stride: int, padding: int, dilation: int = 1, ceil_mode: bool = False
) -> list[Tap]:
    length = x.shape[axis]
    windows = _windows(length, size, stride, padding, dilation, ceil_mode)
    starts = along(ir.positions((windows,), 0, x.device), axis, x.ndim) * stride

    def tap(first: int) -> Tap:
        overhang = first + (windows - 1) * stride + 1 - length
        if is_symbolic(overhang):  # it varies with a remainder of the length, and a bound does as well
            overhang = 0 if known(overhang, "<=", 0) else padding + stride

        def read(y: Node) -> Node:
            before = max(-first, 0)
            return ir.every_nth(ir.pad(y, axis, before, max(overhang, 0)), axis, first + before, windows, stride)

        position = starts + first
        inside = position >= 0 if first < 0 else ir.full(True, position.shape, torch.bool, x.device)
        return Tap(read, position, inside & (position < length) if overhang > 0 else inside)

    return [tap(offset * dilation - padding) for offset in range(size)]


def _adaptive(x: Node, axis: int, windows: int) -> list[Tap]:
    length = x.shape[axis]
    if length % windows == 0:
        return _sliding(x, axis, length // windows, length // windows, 0)
    at = along(ir.iota(windows, ir.index_dtype((length + 1) * windows), x.device), axis, x.ndim)
    starts, ends = ir.idiv(at * length, windows), ir.idiv((at + 1) * length + (windows - 1), windows)
    widest = max(-(-(n + 1) * length // windows) - n * length // windows for n in range(windows))
    positions = [starts + offset for offset in range(widest)]
    return [
        Tap(functools.partial(take, index=position, axis=axis), position, position < ends) for position in positions
    ]


def _sum(x: Node, taps: Sequence[Tap]) -> Node:
    total: Node = functools.reduce(operator.add, (ir.where(tap.inside, tap.read(x), 0) for tap in taps))
    return total


def _count(flags: Sequence[Node], like: Node) -> Node:
    total: Node = functools.reduce(operator.add, (ir.cast(flag, like.dtype) for flag in flags))
    return total


def _largest(x: Node, windows: dict[int, list[Tap]]) -> Any:
    """Maxima and their flat positions. As in eager, the first of equals wins, or the last NaN."""
    if any(len(taps) > MOST_TAPS for taps in windows.values()):
        return NotImplemented
    dtype = ir.index_dtype(x.numel)
    index, step = ir.full(0, x.shape, dtype, x.device), 1
    for axis, taps in sorted(windows.items(), reverse=True):
        (best, winner), *others = [(tap.read(x), tap.read(index) + ir.cast(tap.position, dtype) * step) for tap in taps]
        found = taps[0].inside
        for tap, (value, position) in zip(taps[1:], others, strict=True):
            better = tap.inside & (~found | (value > best) | ir.isnan(value))
            best, winner, found = ir.where(better, value, best), ir.where(better, position, winner), found | tap.inside
        x, index, step = best, winner, step * x.shape[axis]
    return x, index


def _per_axis(x: Node, rank: int, *options: Sequence[int]) -> list[tuple[int, ...]]:
    """Each pooled axis with its own value of each option."""
    return [(x.ndim - rank + at, *(option[at % len(option)] for option in options)) for at in range(rank)]


def max_pool(
    rank: int,
    x: Node,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    axes = _per_axis(x, rank, size, stride or size, padding, dilation)
    if any(gap > x.shape[axis] for axis, *_, gap in axes):  # a window could miss the input altogether
        return NotImplemented
    return _largest(
        x, {axis: _sliding(x, axis, n, step, margin, gap, ceil_mode) for axis, n, step, margin, gap in axes}
    )


def adaptive_max_pool(x: Node, sizes: Sequence[int]) -> Any:
    if symbols_in((sizes, x.shape[-len(sizes) :])):  # the number of taps would vary
        return NotImplemented
    return _largest(x, {axis: _adaptive(x, axis, size) for axis, size in _per_axis(x, len(sizes), sizes)})


def avg_pool(
    rank: int,
    x: Node,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Lowered:
    if max(size) > MOST_TAPS or not x.dtype.is_floating_point:
        return NotImplemented
    x = ir.widen(x)
    counts = ir.full_like(x, 1, ())
    for axis, width, step, margin in _per_axis(x, rank, size, stride or size, padding):
        assume(rank == 2 or width <= x.shape[axis])
        taps = _sliding(x, axis, width, step, margin, ceil_mode=ceil_mode)
        if count_padding and not ceil_mode:
            counts = counts * width
        else:
            counts = counts * _count(
                [t.position < x.shape[axis] + margin if count_padding else t.inside for t in taps], x
            )
        x = _sum(x, taps)
    return x / (counts if divisor is None else divisor)


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Node, sizes: Sequence[int]) -> Lowered:
    x = ir.widen(x)
    for axis, size in _per_axis(x, len(sizes), sizes):
        assume(size > 0)
        if (width := exact_quotient(x.shape[axis], size)) is not None:
            blocks = ir.reshape(x, (*x.shape[:axis], size, width, *x.shape[axis + 1 :]))
            x = ir.squeeze(mean_over(blocks, [axis + 1]), [axis + 1])
        elif not symbols_in((x.shape[axis], size)) and x.shape[axis] < MOST_TAPS * size:
            taps = _adaptive(x, axis, size)
            x = _sum(x, taps) / _count([tap.inside for tap in taps], x)
        else:
            return NotImplemented
    return x


lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)(adaptive_max_pool)
for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices").default)(functools.partial(max_pool, _rank))
    lowers(getattr(aten, f"avg_pool{_rank}d").default)(functools.partial(avg_pool, _rank))


@lowers(aten.im2col.default)
def im2col(
    x: Node, size: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Node:
    *batch, channels = x.shape[:-2]
    x = ir.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    for axis, width, step, margin, gap in reversed(_per_axis(x, 2, size, stride, padding, dilation)):
        count = _windows(x.shape[axis], width, step, margin, gap)
        x = views.windows(ir.pad(x, axis, margin, margin), axis, count, step, width, gap)
    _, rows, height, columns, width = x.shape
    return ir.reshape(ir.permute(x, (0, 2, 4, 1, 3)), (*batch, channels * height * width, rows * columns))


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Node, index: Node, sizes: Sequence[int], *_: object) -> Node:
    batch, area = x.shape[: -len(sizes)], math.prod(valid_shape(sizes))
    rows = (math.prod(batch), math.prod(x.shape[len(batch) :]))
    x, index = ir.reshape(x, rows), ir.reshape(ir.with_sizes(index, x.shape), rows)
    return ir.reshape(
        assigned(ir.full_like(x, 0, (rows[0], area)), ir.checked_index(index, area), x, 1), (*batch, *sizes)
    )
