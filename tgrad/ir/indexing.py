"""Gather and scatter along one axis. Indices are clamped into range; `checked_index` turns that into an error."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tgrad.ir.elementwise import HALVES, cast, eq, require, where, widen
from tgrad.ir.movement import positions, resized, with_sizes
from tgrad.ir.node import Kind, Node, Primitive, make
from tgrad.ir.sources import full_like, index_dtype


def checked_index(index: Node, size: int, *, from_end: bool = False) -> Node:
    """`index`, required to lie within an axis of `size`. With `from_end`, negative values count from the end."""
    index = cast(index, torch.int32) if index.dtype.itemsize < 4 else index
    if from_end:
        index = where(index < 0, index + size, index)
    return cast(require(index, (index >= 0) & (index < size), "index out of range"), index_dtype(size))


def _clamped(index: torch.Tensor, size: int) -> torch.Tensor:
    return index.clamp(0, size - 1).long()


def gather(x: Node, index: Node, axis: int) -> Node:
    """`x` at `index` along `axis`. The other axes of the two agree."""
    index = with_sizes(index, resized(x.shape, axis, index.shape[axis]))
    return make(GATHER, (x, index), (axis,), index.shape)


GATHER = Primitive(
    "gather",
    Kind.MOVEMENT,
    gather,
    lambda node, x, index: x.gather(node.attrs.axis, _clamped(index, x.shape[node.attrs.axis])),
    lambda node, g, _: [scatter(full_like(node.inputs[0], 0), node.inputs[1], g, node.attrs.axis, "sum"), None],
    attributes="axis",
)


def scatter(base: Node, index: Node, source: Node, axis: int, combine: str) -> Node:
    """`base` with `source` folded in at `index`, by "sum" or (for int32 and int64) "max"."""
    index, source = (with_sizes(x, resized(base.shape, axis, index.shape[axis])) for x in (index, source))
    if index.shape[axis] == 1 and combine == "sum":
        # One write a row is a comparison, which fuses with its neighbours and needs no zero-fill.
        hit = eq(positions(base.shape, axis, base.device, index.dtype), index)
        return where(hit, base + source, base)
    if base.dtype in HALVES:
        return cast(scatter(widen(base), index, widen(source), axis, combine), base.dtype)
    if base.dtype.itemsize < 4:
        return cast(scatter(cast(base, torch.int32), index, cast(source, torch.int32), axis, combine), base.dtype)
    return make(SCATTER, (base, index, source), (axis, combine), base.shape)


def _evaluate_scatter(node: Node, base: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    axis, combine = node.attrs
    index = _clamped(index, base.shape[axis])
    return (
        base.scatter_add(axis, index, source) if combine == "sum" else base.scatter_reduce(axis, index, source, "amax")
    )


def _gather_back(node: Node, g: Node, _: Sequence[bool]) -> list[Node | None]:
    return [g, None, gather(g, node.inputs[1], node.attrs.axis)]


SCATTER = Primitive("scatter", Kind.SCATTER, scatter, _evaluate_scatter, _gather_back, attributes="axis combine")
