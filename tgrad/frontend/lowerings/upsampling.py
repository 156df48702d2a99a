"""Interpolation, one axis at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.indexing import take
from tgrad.frontend.lowerings.logic import clamped
from tgrad.frontend.lowerings.registry import Lowered, assume, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node
from tgrad.ir.conditions import decide
from tgrad.ir.size import exact_quotient

Weights = Callable[[Node], list[Node]]
"""From the distance past the sample on the left, the weights of the nearest few samples, left to right."""


def _axes(sizes: Sequence[int], scales: Sequence[float | None]) -> list[tuple[int, int, float | None]]:
    """Each axis with its new size, and its scale if one is given."""
    assume(*(size > 0 for size in sizes))
    return list(zip(itertools.count(2), sizes, [*scales, *[None] * len(sizes)], strict=False))


def _step(length: int, size: int, scale: float | None) -> float:
    """How far a step in the result moves in the input."""
    return 1 / scale if scale else length / size


def _repeats(length: int, size: int, scale: float | None) -> int | None:
    """How often each element is repeated, if that is all that happens."""
    if not scale:
        return exact_quotient(size, length)
    return round(scale) if scale == round(scale) and decide(size, "==", round(scale) * length) else None


def _places(size: int, dtype: torch.dtype, device: torch.device) -> Node:
    return ir.cast(ir.positions((size,), 0, device), dtype)


def nearest(offset: float, x: Node, sizes: Sequence[int], *scales: float | None) -> Lowered:
    for axis, size, scale in _axes(sizes, scales):
        length = x.shape[axis]
        if (repeats := _repeats(length, size, scale)) is not None:
            repeated = ir.broadcast(ir.unsqueeze(x, axis + 1), (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]))
            x = ir.reshape(repeated, ir.resized(x.shape, axis, length * repeats))
        elif scale and (decide(size, "==", length) or decide(size, "==", 2 * length)):
            return NotImplemented  # here eager ignores the scale in some of its kernels and not in others
        else:
            source = (_places(size, torch.float32, x.device) + offset) * _step(length, size, scale)
            x = take(x, ir.minimum(ir.cast(source, ir.index_dtype(length)), length - 1), axis)
    return x


def _linear(t: Node) -> list[Node]:
    return [1 - t, t]


def _cubic(t: Node) -> list[Node]:
    """Keys' kernel, with eager's a = -0.75."""
    near, far = (lambda d: (1.25 * d - 2.25) * d * d + 1), (lambda d: ((3.75 - 0.75 * d) * d - 6) * d + 3)
    return [far(t + 1), near(t), near(1 - t), far(2 - t)]  # type: ignore[no-untyped-call]


def interpolated(
    weights_at: Weights, x: Node, sizes: Sequence[int], align_corners: bool, *scales: float | None
) -> Lowered:
    if not x.dtype.is_floating_point:
        return NotImplemented
    x = ir.widen(x)
    for axis, size, scale in _axes(sizes, scales):
        length, places = x.shape[axis], ir.unsqueeze(_places(size, x.dtype, x.device), 1)
        if decide(size, "==", length):
            if align_corners or not scale or scale == 1:
                continue
            return NotImplemented  # as for `nearest`
        if align_corners:
            source = places * ((length - 1) / max(size - 1, 1))
        else:
            source = (places + 0.5) * _step(length, size, scale) - 0.5
        source = ir.maximum(source, 0) if weights_at is _linear else source
        left = ir.minimum(ir.floor(source), length - 1)
        weights = ir.concat(weights_at(ir.minimum(source - left, 1)), 1)
        taps, dtype = weights.shape[1], ir.index_dtype(length)
        index = clamped(ir.cast(left, dtype) + (ir.iota(taps, dtype, x.device) - (taps // 2 - 1)), 0, length - 1)
        samples = ir.reshape(take(x, index, axis), (*x.shape[:axis], size, taps, *x.shape[axis + 1 :]))
        weights = ir.reshape(weights, (size, taps, *[1] * (x.ndim - 1 - axis)))
        x = ir.squeeze(ir.reduce_sum(samples * weights, [axis + 1]), [axis + 1])
    return x


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), start=1):
    lowers(getattr(aten, f"upsample_nearest{_rank}d").default)(functools.partial(nearest, 0.0))
    lowers(getattr(aten, f"_upsample_nearest_exact{_rank}d").default)(functools.partial(nearest, 0.5))
    lowers(getattr(aten, f"upsample_{_name}{_rank}d").default)(functools.partial(interpolated, _linear))
lowers(aten.upsample_bicubic2d.default)(functools.partial(interpolated, _cubic))
