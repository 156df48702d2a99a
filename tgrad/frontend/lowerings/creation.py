"""Factories, copies and joins."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.registry import Lowered, Site, lowers, lowers_complex, precise_dtype
from tgrad.frontend.schemas import aten
from tgrad.frontend.values import Value
from tgrad.ir import Node, Scalar


@lowers(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
@lowers_complex(aten.clone.default, aten._to_copy.default)
def same_value(x: Value, **_: object) -> Value:
    return x


@lowers(aten.copy.default)
@lowers_complex(aten.copy.default)
def copy(target: Value, source: Value, non_blocking: bool = False) -> Value:
    return source


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor, linear=True, on_empty=True)
def zeros(site: Site, *_: object, **__: object) -> Node:
    return ir.full(0, site.shape, site.dtype, site.device)


@lowers(aten.ones, aten.ones_like, aten.new_ones, on_empty=True)
def ones(site: Site, *_: object, **__: object) -> Node:
    return ir.full(1, site.shape, site.dtype, site.device)


@lowers(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill.Scalar, on_empty=True)
def full(site: Site, *args: Scalar, **_: object) -> Node:
    return ir.full(args[-1], site.shape, site.dtype, site.device)


@lowers(aten.fill.Tensor)
def fill(x: Node, value: Node) -> Node:
    return value


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(site: Site, *bounds: Scalar, **_: object) -> Lowered:
    start, _end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = isinstance(start, int) and isinstance(step, int)
    if not whole and not site.dtype.is_floating_point:
        return NotImplemented
    steps = ir.positions(site.shape, 0, site.device)
    reach = int(abs(start) + abs(step) * site.shape[0])
    steps = ir.cast(steps, ir.index_dtype(reach) if whole else precise_dtype(site.dtype, site.device))
    return steps * step + start


@lowers(aten.linspace.default)
def linspace(site: Site, start: Scalar, end: Scalar, size: int, **_: object) -> Lowered:
    """Counts from the nearer end, so that both ends are exact."""
    if not site.dtype.is_floating_point:
        return NotImplemented
    at, step = ir.positions(site.shape, 0, site.device), (end - start) / max(size - 1, 1)
    dtype = torch.promote_types(site.dtype, torch.float32)
    return ir.where(
        at < max(size // 2, 1), start + ir.cast(at, dtype) * step, end - ir.cast(size - 1 - at, dtype) * step
    )


@lowers(aten.eye.default, aten.eye.m)
def eye(site: Site, *_: object, **__: object) -> Node:
    return ir.eq(ir.positions(site.shape, 0, site.device), ir.positions(site.shape, 1, site.device))


@lowers(aten.cat.default, linear=True, on_empty=True)
def cat(site: Site, pieces: Sequence[Node], dim: int = 0) -> Node:
    axis = dim % len(site.shape)
    # An empty vector joins any shape.
    pieces = [x if x.numel else ir.reshape(x, ir.resized(site.shape, axis, 0)) for x in pieces]
    return ir.concat([ir.cast(x, site.dtype) for x in pieces], axis)


@lowers(aten.stack.default, linear=True)
def stack(site: Site, pieces: Sequence[Node], dim: int = 0) -> Node:
    axis = dim % len(site.shape)
    return ir.concat([ir.unsqueeze(ir.cast(x, site.dtype), axis) for x in pieces], axis)
