"""Interpolation, one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.indexing import take
from tgrad.frontend.lowerings.logic import clamped
from tgrad.frontend.lowerings.registry import Lowered, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

Weights = Callable[[Node], list[Node]]
"""From the distance past the sample on the left, the weights of the nearest few samples, left to right."""


def _axes(x: Node, sizes: Sequence[int], scales: Sequence[float | None]) -> list[tuple[int, int, float]]:
    """Each axis with its new size, and how far a step in the result moves in the input."""
    factors = [*scales, *[None] * len(sizes)]
    return [
        (2 + at, size, 1 / factor if factor else x.shape[2 + at] / size)
        for at, (size, factor) in enumerate(zip(sizes, factors, strict=False))
    ]


def _places(size: int, dtype: torch.dtype, device: torch.device) -> Node:
    return ir.cast(ir.positions((size,), 0, device), dtype)


def nearest(offset: float, x: Node, sizes: Sequence[int], *scales: float | None) -> Lowered:
    for axis, size, step in _axes(x, sizes, scales):
        length = x.shape[axis]
        if size % length == 0 and step == length / size:
            repeated = ir.broadcast(
                ir.unsqueeze(x, axis + 1), (*x.shape[: axis + 1], size // length, *x.shape[axis + 1 :])
            )
            x = ir.reshape(repeated, ir.resized(x.shape, axis, size))
        elif size in (length, 2 * length):  # here eager ignores the scale in some of its kernels and not in others
            return NotImplemented
        else:
            source = (_places(size, torch.float32, x.device) + offset) * step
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
    for axis, size, step in _axes(x, sizes, scales):
        length, places = x.shape[axis], ir.unsqueeze(_places(size, x.dtype, x.device), 1)
        if size == length:
            if align_corners or step == 1:
                continue
            return NotImplemented  # as for `nearest`
        source = places * ((length - 1) / max(size - 1, 1)) if align_corners else (places + 0.5) * step - 0.5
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
