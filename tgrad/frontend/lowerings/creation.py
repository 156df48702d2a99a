"""Factories, copies and joins."""

from __future__ import annotations

from collections.abc import Sequence

from tgrad import ir
from tgrad.frontend.lowerings.registry import Site, axis_of, lowers, lowers_complex
from tgrad.frontend.schemas import aten
from tgrad.frontend.values import Value
from tgrad.ir import Node, Scalar


@lowers(aten.clone.default, aten._to_copy.default)
@lowers_complex(aten.clone.default, aten._to_copy.default)
def same_value(x: Value, **_: object) -> Value:
    return x


@lowers(aten.copy.default)
@lowers_complex(aten.copy.default)
def copy(target: Value, source: Value, non_blocking: bool = False) -> Value:
    return source


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor, linear=True)
@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, linear=True)
def zeros(site: Site, *_: object, **__: object) -> Node:
    return ir.full(0, site.shape, site.dtype, site.device)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(site: Site, *_: object, **__: object) -> Node:
    return ir.full(1, site.shape, site.dtype, site.device)


@lowers(aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill.Scalar)
def full(site: Site, *args: Scalar, **_: object) -> Node:
    return ir.full(args[-1], site.shape, site.dtype, site.device)


@lowers(aten.cat.default, linear=True)
def cat(site: Site, pieces: Sequence[Node], dim: int = 0) -> Node:
    return ir.concat([ir.cast(x, site.dtype) for x in pieces], axis_of(pieces[0], dim))


@lowers(aten.stack.default, linear=True)
def stack(site: Site, pieces: Sequence[Node], dim: int = 0) -> Node:
    axis = dim % len(site.shape)
    return ir.concat([ir.unsqueeze(ir.cast(x, site.dtype), axis) for x in pieces], axis)
