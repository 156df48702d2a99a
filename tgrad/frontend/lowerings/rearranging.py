"""Ops that move, repeat, pad or mask elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tgrad import ir
from tgrad.frontend.lowerings.registry import Site, axis_of, lowers
from tgrad.frontend.lowerings.views import diagonal
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar


@lowers(aten.flip.default, linear=True)
def flip(x: Node, dims: Sequence[int]) -> Node:
    for dim in dims if x.ndim else ():
        x = ir.flip(x, axis_of(x, dim))
    return x


@lowers(aten.rot90.default, linear=True)
def rot90(x: Node, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Node:
    x = flip(x, ([], dims[1:], dims, dims[:1])[turns % 4])
    return ir.swap_axes(x, *dims) if turns % 2 else x


@lowers(aten.roll.default, linear=True)
def roll(x: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    if not dims:
        x, dims = ir.reshape(x, (x.numel,)), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        axis, size = axis_of(x, dim), x.shape[dim]
        if cut := -shift % size:
            x = ir.concat([ir.narrow(x, axis, cut, size - cut), ir.narrow(x, axis, 0, cut)], axis)
    return x


@lowers(aten.repeat.default, linear=True)
def repeat(x: Node, repeats: Sequence[int]) -> Node:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = ir.reshape(x, [n for size in sizes for n in (1, size)])
    return ir.broadcast(spaced, [n for pair in zip(repeats, sizes, strict=True) for n in pair])


def _shuffled(x: Node, shape: Sequence[int], order: Sequence[int]) -> Node:
    return ir.permute(ir.reshape(x, shape), order)


@lowers(aten.pixel_shuffle.default, linear=True)
def pixel_shuffle(x: Node, factor: int) -> Node:
    return _shuffled(x, (math.prod(x.shape[:-2]) // factor**2, factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@lowers(aten.pixel_unshuffle.default, linear=True)
def pixel_unshuffle(x: Node, factor: int) -> Node:
    *batch, height, width = x.shape
    return _shuffled(x, (math.prod(batch), height // factor, factor, width // factor, factor), (0, 2, 4, 1, 3))


@lowers(aten.channel_shuffle.default, linear=True)
def channel_shuffle(x: Node, groups: int) -> Node:
    return _shuffled(x, (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])), (0, 2, 1, 3))


def _above_diagonal(x: Node) -> Node:
    """How far each element lies above the main diagonal."""
    return ir.positions(x.shape[-2:], 1, x.device) - ir.positions(x.shape[-2:], 0, x.device)


def _bounded(offset: int, x: Node) -> int:
    return min(max(offset, -x.shape[-2]), x.shape[-1])


@lowers(aten.tril.default, linear=True)
def tril(x: Node, offset: int = 0) -> Node:
    return ir.where(_above_diagonal(x) <= _bounded(offset, x), x, 0)


@lowers(aten.triu.default, linear=True)
def triu(x: Node, offset: int = 0) -> Node:
    return ir.where(_above_diagonal(x) >= _bounded(offset, x), x, 0)


@lowers(aten.trace.default, linear=True)
def trace(site: Site, x: Node) -> Node:
    return ir.reduce_sum(ir.cast(diagonal(x), site.dtype), [0])


@lowers(aten.diag_embed.default, linear=True)
def diag_embed(site: Site, x: Node, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Node:
    column = ir.unsqueeze(ir.pad(x, x.ndim - 1, max(-offset, 0), max(offset, 0)), x.ndim)
    square = ir.broadcast(column, (*column.shape[:-1], column.shape[-2]))
    square = ir.where(ir.eq(_above_diagonal(square), offset), square, 0)
    places = {dim1 % square.ndim: x.ndim - 1, dim2 % square.ndim: x.ndim}
    batch = itertools.count()
    return ir.permute(square, [places[axis] if axis in places else next(batch) for axis in range(square.ndim)])


@lowers(aten.block_diag.default, linear=True)
def block_diag(site: Site, blocks: Sequence[Node]) -> Node:
    rows, start = [], 0
    for block in blocks:
        block = ir.reshape(ir.cast(block, site.dtype), (1, 1, *block.shape)[-2:])
        rows.append(ir.pad(block, 1, start, site.shape[1] - start - block.shape[1]))
        start += block.shape[1]
    return ir.concat(rows, 0)


def _margins(x: Node, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return zip(reversed(range(x.ndim)), widths[::2], widths[1::2], strict=False)


def padded(x: Node, axis: int, before: int, after: int, edge: Callable[[Node, int, int], Node] | None) -> Node:
    """Adds zeros, or `edge(x, axis, before)` and `edge(x, axis, -after)`. A negative `before` or `after` crops."""
    size, front, back = x.shape[axis] + before + after, max(before, 0), max(after, 0)
    if edge is None:
        x = ir.pad(x, axis, front, back)
    else:
        head = [edge(x, axis, front)] if front else []
        tail = [edge(x, axis, -back)] if back else []
        x = ir.concat([*head, x, *tail], axis)
    return ir.narrow(x, axis, front - before, size)


def pad_with(x: Node, axis: int, before: int, after: int, value: Scalar) -> Node:
    def filling(x: Node, axis: int, width: int) -> Node:
        return ir.full_like(x, value, ir.resized(x.shape, axis, abs(width)))

    return padded(x, axis, before, after, filling if value else None)


@lowers(aten.constant_pad_nd.default, on_empty=True)
def constant_pad(x: Node, widths: Sequence[int], value: Scalar = 0) -> Node:
    for axis, before, after in _margins(x, widths):
        x = pad_with(x, axis, before, after, value)
    return x


def _reflection(x: Node, axis: int, width: int) -> Node:
    return ir.flip(ir.narrow(x, axis, 1 if width > 0 else x.shape[axis] - 1 + width, abs(width)), axis)


def _replication(x: Node, axis: int, width: int) -> Node:
    return ir.broadcast(
        ir.narrow(x, axis, 0 if width > 0 else x.shape[axis] - 1, 1), ir.resized(x.shape, axis, abs(width))
    )


def _padding_by(edge: Callable[[Node, int, int], Node]) -> Callable[[Node, Sequence[int]], Node]:
    def lower(x: Node, widths: Sequence[int]) -> Node:
        for axis, before, after in _margins(x, widths):
            x = padded(x, axis, before, after, edge)
        return x

    return lower


for _name, _edge in {"reflection": _reflection, "replication": _replication}.items():
    lowers(*(getattr(aten, f"{_name}_pad{n}d").default for n in (1, 2, 3)), linear=True)(_padding_by(_edge))
