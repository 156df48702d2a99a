"""Pooling, one axis at a time. A window is a short list of taps, each a shifted and strided slice of the input."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import ir
from tgrad.frontend.lowerings.indexing import take
from tgrad.frontend.lowerings.reductions import mean_over
from tgrad.frontend.lowerings.registry import Lowered, Site, along, lowers
from tgrad.frontend.lowerings.scatters import assigned
from tgrad.frontend.lowerings.views import take_strided
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

MOST_TAPS = 9  # along one axis; wider windows are left to the library, which loops over them


class Tap(NamedTuple):
    """One element of every window along an axis."""

    read: Callable[[Node], Node]
    position: Node
    inside: Node


def _sliding(x: Node, axis: int, windows: int, size: int, stride: int, padding: int, dilation: int = 1) -> list[Tap]:
    length, starts = x.shape[axis], along(ir.positions((windows,), 0, x.device), axis, x.ndim) * stride

    def tap(first: int) -> Tap:
        overhang = first + (windows - 1) * stride + 1 - length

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
        return _sliding(x, axis, windows, length // windows, length // windows, 0)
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
    site: Site,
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
    return _largest(x, {axis: _sliding(x, axis, site.shape[axis], *options) for axis, *options in axes})


def adaptive_max_pool(x: Node, sizes: Sequence[int]) -> Any:
    return _largest(x, {axis: _adaptive(x, axis, size) for axis, size in _per_axis(x, len(sizes), sizes)})


def avg_pool(
    rank: int,
    site: Site,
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
        taps = _sliding(x, axis, site.shape[axis], width, step, margin)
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
        if x.shape[axis] % size == 0:
            blocks = ir.reshape(x, (*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :]))
            x = ir.squeeze(mean_over(blocks, [axis + 1]), [axis + 1])
        elif x.shape[axis] < MOST_TAPS * size:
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
    x = ir.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
    for axis, width, step, margin, gap in reversed(_per_axis(x, 2, size, stride, padding, dilation)):
        x = ir.pad(x, axis, margin, margin)
        x = take_strided(x, axis, (width, (x.shape[axis] - gap * (width - 1) - 1) // step + 1), (gap, step), 0)
    return ir.permute(x, (0, 1, 3, 2, 4))


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Node, index: Node, sizes: Sequence[int], *_: object) -> Node:
    planes, area = math.prod(x.shape[: -len(sizes)]), math.prod(sizes)
    x, index = (ir.reshape(each, (planes, x.numel // planes)) for each in (x, index))
    return assigned(ir.full_like(x, 0, (planes, area)), ir.checked_index(index, area), x, 1)
