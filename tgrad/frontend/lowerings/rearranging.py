"""Ops that move, repeat, pad or mask elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from tgrad import ir
from tgrad.frontend.lowerings.creation import valid_shape
from tgrad.frontend.lowerings.derivatives import with_zero_gradient
from tgrad.frontend.lowerings.registry import Site, assume, axis_of, convertible, lowers
from tgrad.frontend.lowerings.views import diagonal
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar
from tgrad.ir.conditions import known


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
        return ir.reshape(roll(ir.reshape(x, (x.numel,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis, size = axis_of(x, dim), x.shape[dim]
        cut = size - shift if 0 <= shift <= size else -shift if -size <= shift < 0 else -shift % size
        if 0 < cut < size:
            x = ir.concat([ir.narrow(x, axis, cut, size - cut), ir.narrow(x, axis, 0, cut)], axis)
    return x


@lowers(aten.repeat.default, linear=True)
def repeat(x: Node, repeats: Sequence[int]) -> Node:
    pairs = list(zip(valid_shape(repeats), (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spaced = ir.reshape(x, [n for _, size in pairs for n in (1, size)])
    return ir.reshape(
        ir.broadcast(spaced, [n for pair in pairs for n in pair]), [times * size for times, size in pairs]
    )


def _shuffled(x: Node, blocks: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Node:
    return ir.reshape(ir.permute(ir.reshape(x, blocks), order), shape)


@lowers(aten.pixel_shuffle.default, linear=True)
def pixel_shuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = (math.prod(batch) * channels, factor, factor, height, width)
    return _shuffled(x, blocks, (0, 3, 1, 4, 2), (*batch, channels, height * factor, width * factor))


@lowers(aten.pixel_unshuffle.default, linear=True)
def pixel_unshuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = (math.prod(batch) * channels, height, factor, width, factor)
    return _shuffled(x, blocks, (0, 2, 4, 1, 3), (*batch, channels * factor**2, height, width))


@lowers(aten.channel_shuffle.default, linear=True)
def channel_shuffle(x: Node, groups: int) -> Node:
    assume(groups > 0)
    return _shuffled(x, (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])), (0, 2, 1, 3), x.shape)


def _above_diagonal(x: Node, offset: int) -> tuple[Node, int]:
    """How far each element lies above the main diagonal, and `offset` within the range of that dtype."""
    height = ir.positions(x.shape[-2:], 1, x.device) - ir.positions(x.shape[-2:], 0, x.device)
    largest = torch.iinfo(height.dtype).max
    return height, min(max(offset, -largest), largest)


@lowers(aten.tril.default, linear=True)
def tril(x: Node, offset: int = 0) -> Node:
    height, offset = _above_diagonal(x, offset)
    return ir.where(height <= offset, x, 0)


@lowers(aten.triu.default, linear=True)
def triu(x: Node, offset: int = 0) -> Node:
    height, offset = _above_diagonal(x, offset)
    return ir.where(height >= offset, x, 0)


@lowers(aten.trace.default, linear=True)
def trace(site: Site, x: Node) -> Node:
    return ir.reduce_sum(ir.cast(diagonal(x), site.dtype), [0])


@lowers(aten.diag_embed.default, linear=True)
def diag_embed(site: Site, x: Node, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Node:
    column = ir.unsqueeze(ir.pad(x, x.ndim - 1, max(-offset, 0), max(offset, 0)), x.ndim)
    square = ir.broadcast(column, (*column.shape[:-1], column.shape[-2]))
    square = ir.where(ir.eq(*_above_diagonal(square, offset)), square, 0)
    places = {dim1 % square.ndim: x.ndim - 1, dim2 % square.ndim: x.ndim}
    batch = itertools.count()
    return ir.permute(square, [places[axis] if axis in places else next(batch) for axis in range(square.ndim)])


@lowers(aten.block_diag.default, linear=True)
def block_diag(site: Site, blocks: Sequence[Node]) -> Node:
    blocks = [ir.reshape(ir.cast(block, site.dtype), (1, 1, *block.shape)[-2:]) for block in blocks]
    rows, start, width = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(ir.pad(block, 1, start, width - start - block.shape[1]))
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
    cropped = ir.narrow(x, axis, front - before, size)
    return cropped if cropped.tracked else with_zero_gradient([cropped], [x])[0]  # only padding may be left


def pad_with(x: Node, axis: int, before: int, after: int, value: Scalar) -> Node:
    def filling(x: Node, axis: int, width: int) -> Node:
        return ir.full_like(x, value, ir.resized(x.shape, axis, abs(width)))

    return padded(x, axis, before, after, None if known(value, "==", 0) else filling)


@lowers(aten.constant_pad_nd.default, on_empty=True)
def constant_pad(x: Node, widths: Sequence[int], value: Scalar = 0) -> Node:
    for axis, before, after in _margins(x, widths):
        assume(x.shape[axis] + min(before, 0) + min(after, 0) >= 0)
        x = pad_with(x, axis, before, after, convertible(value, x.dtype))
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
