"""Factories, copies and joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.frontend.lowerings.registry import (
    F,
    Lowered,
    Lowering,
    Site,
    assume,
    convertible,
    is_whole,
    lowers,
    lowers_complex,
    overloads,
    precise_dtype,
)
from tgrad.frontend.schemas import Op, argument, aten
from tgrad.frontend.values import Complex, Value
from tgrad.ir import Node, Scalar, Shape


def valid_shape(sizes: Sequence[int]) -> Shape:
    assume(*(size >= 0 for size in sizes))
    return tuple(sizes)


def shape_of_new(op: Op, args: Sequence[Any]) -> Shape:
    """For an op that makes a tensor of a given `size`, or else one like its first argument."""
    sizes = argument(op, "size", args, {})
    return tuple(getattr(args[0], "shape", ())) if sizes is None else valid_shape(sizes)


def factory(*ops: Op, by: Callable[..., Any] = lowers, **options: bool) -> Callable[[F], F]:
    """The lowering takes the site and the new tensor's shape, ahead of the op's arguments."""

    def with_shape(op: Op, function: Lowering) -> Lowering:
        return lambda site, *args, **kwargs: function(site, shape_of_new(op, args), *args, **kwargs)

    def register(function: F) -> F:
        for op in overloads(ops):
            by(op, **options)(with_shape(op, function))
        return function

    return register


def broadcast(value: Value, shape: Shape) -> Value:
    if isinstance(value, Complex):
        return Complex(ir.broadcast(value.re, shape), ir.broadcast(value.im, shape))
    return ir.broadcast(value, shape)


@lowers(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
@lowers_complex(aten.clone.default, aten._to_copy.default)
def same_value(x: Value, **_: object) -> Value:
    return x


@lowers(aten.copy.default, aten.fill.Tensor)
@lowers_complex(aten.copy.default, aten.fill.Tensor)
def copy(target: Value, source: Value, non_blocking: bool = False) -> Value:
    return broadcast(source, target.shape)


@factory(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor, linear=True, on_empty=True)
def zeros(site: Site, shape: Shape, *_: object, **__: object) -> Node:
    return ir.full(0, shape, site.dtype, site.device)


@factory(aten.ones, aten.ones_like, aten.new_ones, on_empty=True)
@factory(aten.ones, aten.ones_like, aten.new_ones, by=lowers_complex)
def ones(site: Site, shape: Shape, *_: object, **__: object) -> Node:
    return ir.full(1, shape, site.dtype.to_real(), site.device)


FILLING = (aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill.Scalar)


@factory(*FILLING, on_empty=True)
def full(site: Site, shape: Shape, *args: Scalar, **_: object) -> Node:
    return ir.full(convertible(args[-1], site.dtype), shape, site.dtype, site.device)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(site: Site, *bounds: Any, **_: object) -> Lowered:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = is_whole(start) and is_whole(step)
    if not site.dtype.is_floating_point and not (whole and end % 1 == 0):  # releases differ in how they round these
        return NotImplemented
    assume(start <= end if step > 0 else start >= end)
    if whole and is_whole(end):
        size = (end - start + step - (1 if step > 0 else -1)) // step
    else:
        size = math.ceil((end - start) / step)
    dtype = ir.index_dtype(abs(start) + abs(step) * size) if whole else precise_dtype(site.dtype, site.device)
    return ir.cast(ir.positions((size,), 0, site.device), dtype) * step + start


@lowers(aten.linspace.default)
def linspace(site: Site, start: Scalar, end: Scalar, size: int, **_: object) -> Lowered:
    """Counts from the nearer end, so that both ends are exact."""
    if not site.dtype.is_floating_point:
        return NotImplemented
    at, step = ir.positions(valid_shape([size]), 0, site.device), (end - start) / max(size - 1, 1)
    dtype = torch.promote_types(site.dtype, torch.float32)
    return ir.where(
        at < max(size // 2, 1), start + ir.cast(at, dtype) * step, end - ir.cast(size - 1 - at, dtype) * step
    )


@lowers(aten.eye.default, aten.eye.m)
def eye(site: Site, rows: int, columns: int | None = None, **_: object) -> Node:
    shape = valid_shape([rows, rows if columns is None else columns])
    return ir.eq(ir.positions(shape, 0, site.device), ir.positions(shape, 1, site.device))


@lowers(aten.cat.default, linear=True, on_empty=True)
def cat(site: Site, pieces: Sequence[Node], dim: int = 0) -> Node:
    like = max(pieces, key=lambda x: x.ndim)
    axis = dim % like.ndim
    # An empty vector joins any shape.
    pieces = [x if x.ndim == like.ndim else ir.reshape(x, ir.resized(like.shape, axis, 0)) for x in pieces]
    return ir.concat([ir.cast(x, site.dtype) for x in pieces], axis)


@lowers(aten.stack.default, linear=True)
def stack(site: Site, pieces: Sequence[Node], dim: int = 0) -> Node:
    axis = dim % (pieces[0].ndim + 1)
    return ir.concat([ir.unsqueeze(ir.cast(x, site.dtype), axis) for x in pieces], axis)
