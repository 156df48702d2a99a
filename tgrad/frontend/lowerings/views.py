"""Views. Each lowering is linear in its first argument, so writes can be sent back through it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.errors import Unsupported
from tgrad.frontend.aliasing import Alias, ViewOp
from tgrad.frontend.lowerings.registry import REAL, Site, assume, axis_of, lowers, lowers_complex
from tgrad.frontend.schemas import Op, aten, name_of
from tgrad.frontend.values import Complex, pack, packed_type, storage_offset
from tgrad.ir import Node
from tgrad.ir.conditions import decide
from tgrad.ir.size import concrete, fixed, is_symbolic, symbols_in
from tgrad.ir.strides import is_dense, span

_FAR = 2**62  # beyond the end of any axis
_WIDEST_OVERLAID = 16  # the gradient of a wider window is scattered


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, linear=True)
def view(x: Node, shape: Sequence[int], *_: object) -> Node:
    assume(*(size >= -1 for size in shape if size < 0))
    given = math.prod(size for size in shape if size >= 0)
    return ir.reshape(x, [size if size >= 0 else x.numel // given for size in shape])


@lowers(aten.alias, linear=True)
def same_view(x: Node) -> Node:
    return x


@lowers(aten.squeeze, linear=True)
def squeeze(x: Node, dims: int | Sequence[int] | None = None) -> Node:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    return ir.squeeze(x, [axis_of(x, dim) for dim in dims if x.ndim and x.shape[dim] == 1])


@lowers(aten.unsqueeze, linear=True)
def unsqueeze(x: Node, dim: int) -> Node:
    return ir.unsqueeze(x, dim % (x.ndim + 1))


@lowers(aten.expand, linear=True)
def expand(x: Node, shape: Sequence[int], implicit: bool = False) -> Node:
    assume(*(size >= -1 for size in shape if size < 0))
    return ir.broadcast(x, [size if size >= 0 else x.shape[at - len(shape)] for at, size in enumerate(shape)])


@lowers(aten.permute, linear=True)
def permute(x: Node, dims: Sequence[int]) -> Node:
    return ir.permute(x, [axis_of(x, dim) for dim in dims])


@lowers(aten.transpose.int, aten.t, linear=True)
def transpose(x: Node, first: int = 0, second: int = -1) -> Node:
    return ir.swap_axes(x, first, second) if x.ndim else x


def _from_start(index: int, size: int) -> int:
    return index if index >= 0 else index + size


@lowers(aten.select.int, linear=True)
def select(x: Node, dim: int, index: int) -> Node:
    return ir.select(x, axis_of(x, dim), _from_start(index, x.shape[dim]))


def _slice_bound(index: int, size: int) -> int:
    if not is_symbolic(index) and abs(index) >= _FAR:
        return size if index > 0 else 0
    return min(index, size) if index >= 0 else max(index + size, 0)


def _every_nth(x: Node, axis: int, start: int, size: int, step: int) -> Node:
    return (
        take_strided(x, axis, (size,), (step,), start)
        if is_symbolic(step)
        else ir.every_nth(x, axis, start, size, step)
    )


@lowers(aten.slice.Tensor, linear=True)
def slice_(x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    assume(step > 0)
    axis, size = axis_of(x, dim), x.shape[dim]
    start, end = 0 if start is None else _slice_bound(start, size), size if end is None else _slice_bound(end, size)
    if end <= start:
        return ir.narrow(x, axis, 0, 0)
    return _every_nth(x, axis, start, (end - start + step - 1) // step, step)


@lowers(aten.unbind.int, linear=True)
def unbind(site: Site, x: Node, dim: int = 0) -> Node:
    fixed(x.shape[dim])  # Python has seen how many pieces there are
    return select(x, dim, site.position)


@lowers(aten.split.Tensor, aten.unsafe_split.Tensor, linear=True)
def split(site: Site, x: Node, size: int, dim: int = 0) -> Node:
    length = x.shape[dim]
    if length <= size:
        return x
    pieces = -(-concrete(length) // concrete(size))
    assume((pieces - 1) * size < length <= pieces * size)  # Python has seen how many pieces there are
    start = size * site.position
    return ir.narrow(x, axis_of(x, dim), start, size if site.position < pieces - 1 else length - start)


@lowers(aten.split_with_sizes, aten.unsafe_split_with_sizes, linear=True)
def split_with_sizes(site: Site, x: Node, sizes: Sequence[int], dim: int = 0) -> Node:
    assume(decide(sum(sizes), "==", x.shape[dim]), *(size >= 0 for size in sizes))
    return ir.narrow(x, axis_of(x, dim), sum(sizes[: site.position]), sizes[site.position])


def take_strided(x: Node, axis: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> Node:
    """Replaces one axis by several that step through it, overlapping or not."""
    dtype = ir.index_dtype(x.shape[axis])
    index = ir.full(offset, shape, dtype, x.device)
    for at, stride in enumerate(strides):
        index = index + ir.positions(shape, at, x.device, dtype) * stride
    line = ir.reshape(index, ir.resized((1,) * x.ndim, axis, index.numel))
    taken = ir.gather(x, ir.broadcast(line, ir.resized(x.shape, axis, index.numel)), axis)
    return ir.reshape(taken, (*x.shape[:axis], *shape, *x.shape[axis + 1 :]))


def _overlaid(g: Node, y: Node, x: Node, axis: int, count: int, step: int, size: int, gap: int) -> Node:
    """Each place in the window sends back one shifted slice, which needs no scatter."""
    terms = []
    for place in range(size):
        spread = ir.pad(ir.narrow(g, axis + 1, place, 1), axis + 1, 0, step - 1)
        term = ir.narrow(ir.reshape(spread, ir.resized(x.shape, axis, count * step)), axis, 0, (count - 1) * step + 1)
        terms.append(ir.widen(ir.pad(term, axis, place * gap, x.shape[axis] - place * gap - term.shape[axis])))
    return ir.cast(functools.reduce(operator.add, terms), x.dtype)


def _strided_windows(x: Node, axis: int, count: int, step: int, size: int, gap: int) -> Node:
    return take_strided(x, axis, (count, size), (step, gap), 0)


def windows(x: Node, axis: int, count: int, step: int, size: int, gap: int = 1) -> Node:
    """Replaces an axis by one that counts sliding windows, and one that goes through each."""
    is_narrow = not symbols_in((step, size, gap)) and 0 < size <= _WIDEST_OVERLAID
    take = ir.differentiated_by(_overlaid)(_strided_windows) if is_narrow else _strided_windows
    return take(x, axis, count, step, size, gap)


def _moved_last(x: Node, *axes: int) -> Node:
    return ir.permute(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])


@lowers(aten.diagonal.default, linear=True)
def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    x = _moved_last(x, axis_of(x, dim1), axis_of(x, dim2))
    rows, columns = x.shape[-2:]
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    for axis, start in ((x.ndim - 2, -offset), (x.ndim - 1, offset)):
        x = ir.narrow(x, axis, max(start, 0) if length else 0, length)
    return _main_diagonal(x)


def _on_the_diagonal(g: Node, y: Node, x: Node) -> Node:
    row, column = (ir.positions(x.shape[-2:], axis, x.device) for axis in range(2))
    return ir.where(ir.eq(row, column), ir.unsqueeze(g, g.ndim), 0)


@ir.differentiated_by(_on_the_diagonal)
def _main_diagonal(x: Node) -> Node:
    """One element of each row, which keeps the rows and columns of an implicit matrix apart."""
    return ir.reshape(ir.gather(x, ir.positions((*x.shape[:-1], 1), x.ndim - 2, x.device), x.ndim - 1), x.shape[:-1])


@lowers(aten.unfold, linear=True)
def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    if not x.ndim:
        return ir.narrow(ir.reshape(x, (1,)), 0, 0, size)
    axis = axis_of(x, dim)
    assume(0 <= size <= x.shape[axis], step > 0)
    return _moved_last(windows(x, axis, (x.shape[axis] - size) // step + 1, step, size), axis + 1)


def _register_copying(view: Op, copying: Op, *, several: bool) -> None:
    def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
        sites = [Site([result], site.random_key, position) for position, result in enumerate(site.results)]
        copies = [REAL[view](each, *args, **kwargs) for each in sites]
        return copies if several else copies[0]

    lowers(copying, linear=True)(lower)


for _view in [op for op in REAL if op.is_view]:
    _copying = getattr(getattr(aten, f"{name_of(_view)}_copy", None), str(_view).rpartition(".")[2], None)
    if _copying is not None:
        _register_copying(_view, _copying, several=name_of(_view).startswith(("split", "unbind")))


@lowers(aten.narrow_copy.default, linear=True)
def narrow_copy(x: Node, dim: int, start: int, length: int) -> Node:
    return ir.narrow(x, axis_of(x, dim), _from_start(start, x.shape[dim]), length)


def strided_view_op(
    alias: Alias, source: torch.Tensor, view: torch.Tensor, replay: Callable[..., torch.Tensor]
) -> ViewOp:
    """`as_strided` addresses memory, so it can be followed only while it stays within a gapless tensor."""
    shape, strides, _, _ = packed_type(source)
    new_shape, new_strides, _, _ = packed_type(view)
    start, first = storage_offset(source), storage_offset(view)
    if start is None or first is None:
        raise Unsupported("it calls as_strided on a view whose place in memory tgrad does not know")
    offset = (first - start) * (1 + source.is_complex())
    assume(*(number >= 0 for number in (*new_shape, *new_strides)))
    inside = offset >= 0 and offset + span(new_shape, new_strides) <= span(shape, strides)
    if not (inside and is_dense(shape, strides)) or (alias.cell.source is not None and offset + start):
        raise Unsupported("it calls as_strided on memory whose layout tgrad does not know")

    def lower(x: Node) -> Node:
        memory = ir.reshape(ir.permute(x, sorted(range(x.ndim), key=lambda axis: -strides[axis])), (x.numel,))
        order = sorted(range(len(new_shape)), key=lambda axis: -new_strides[axis])
        if not is_dense(new_shape, new_strides):
            return take_strided(memory, 0, new_shape, new_strides, offset)
        block = ir.reshape(ir.narrow(memory, 0, offset, span(new_shape, new_strides)), [new_shape[a] for a in order])
        return ir.permute(block, [order.index(axis) for axis in range(len(order))])

    return ViewOp(lower, replay)


@lowers(aten._neg_view, linear=True)
def negated(x: Node) -> Node:
    return -x


@lowers_complex(aten._conj)
def conjugated(z: Complex) -> Complex:
    return Complex(z.re, -z.im)


@lowers_complex(aten.view_as_real)
def view_as_real(z: Complex) -> Node:
    return pack(z)


@lowers_complex(aten.view_as_complex)
def view_as_complex(x: Node) -> Complex:
    return Complex(ir.select(x, x.ndim - 1, 0), ir.select(x, x.ndim - 1, 1))
