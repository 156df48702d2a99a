"""Writing at indices, and into parts of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.frontend.aliasing import written_through
from tgrad.frontend.lowerings import views
from tgrad.frontend.lowerings.derivatives import overwriting
from tgrad.frontend.lowerings.indexing import Subscript, cropped_to
from tgrad.frontend.lowerings.registry import Lowered, along, at_least_1d, axis_of, convertible, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand, Scalar

Scatter = Callable[[Node, Node, Node, int], Node]
"""`(base, index, source, axis)`, where `index` broadcasts to the shape of `source`."""


def added(base: Node, index: Node, source: Node, axis: int) -> Node:
    return ir.scatter(base, ir.broadcast(index, source.shape), source, axis, "sum")


def _last_writer(base: Node, index: Node, axis: int) -> Node:
    """For each element of `base`, the last position in `index` that names it, or -1."""
    writers = ir.positions(index.shape, axis, index.device)
    if index.shape[axis] == 1:
        return ir.where(ir.eq(ir.positions(base.shape, axis, base.device), index), writers, -1)
    return ir.scatter(
        ir.full_like(writers, -1, ir.resized(index.shape, axis, base.shape[axis])), index, writers, axis, "max"
    )


def _assigned_vjp(g: Node, y: Node, base: Node, index: Node, source: Node, axis: int) -> list[Node | None]:
    """As in eager, a write gets its gradient even if a later one covers it."""
    kept = _last_writer(base, index, axis) < 0
    return [ir.where(kept, g, 0), None, ir.gather(g, ir.broadcast(index, source.shape), axis)]


@ir.differentiated_by(_assigned_vjp)
def assigned(base: Node, index: Node, source: Node, axis: int) -> Node:
    writer = ir.broadcast(_last_writer(base, index, axis), base.shape)
    uniform = ir.constant_of(source) is not None or source.shape[axis] == 1
    return ir.where(writer < 0, base, ir.narrow(source, axis, 0, 1) if uniform else ir.gather(source, writer, axis))


def _scattered(how: Scatter, base: Node, dim: int, index: Node, source: Operand) -> Node:
    base, index, axis = at_least_1d(base), at_least_1d(index), axis_of(base, dim)
    source = (
        at_least_1d(source)
        if isinstance(source, Node)
        else ir.full_like(base, convertible(source, base.dtype), index.shape)
    )
    source = ir.narrow(cropped_to(source, index, axis), axis, 0, index.shape[axis])
    part = how(cropped_to(base, index, axis), ir.checked_index(index, base.shape[axis]), source, axis)
    return written_through(lambda x: cropped_to(x, index, axis), base, part)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(base: Node, dim: int, index: Node, source: Operand, reduce: str | None = None) -> Lowered:
    if reduce not in (None, "add"):
        return NotImplemented
    return _scattered(added if reduce else assigned, base, dim, index, source)


@lowers(aten.scatter_add.default, linear=True)
def scatter_add(base: Node, dim: int, index: Node, source: Node) -> Node:
    return _scattered(added, base, dim, index, source)


def _summing(*, mean: bool, include_self: bool) -> Scatter:
    def how(base: Node, index: Node, source: Node, axis: int) -> Node:
        ones = ir.full(1, index.shape, ir.index_dtype(index.shape[axis]), index.device)
        counts = added(ir.full_like(ones, 0, ir.resized(index.shape, axis, base.shape[axis])), index, ones, axis)
        total = added(ir.widen(base if include_self else ir.where(counts > 0, 0, base)), index, ir.widen(source), axis)
        divisor = ir.cast(ir.maximum(counts + int(include_self), 1), total.dtype)
        return ir.cast(total / divisor if mean else total, base.dtype)

    return how


def _reducing(base: Node, reduce: str, include_self: bool) -> Scatter | None:
    """The IR scatters floats only by adding."""
    if reduce == "sum" or (reduce == "mean" and base.dtype.is_floating_point):
        return _summing(mean=reduce == "mean", include_self=include_self)
    return None


@lowers(aten.scatter_reduce.two)
def scatter_reduce(base: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True) -> Node:
    how = _reducing(base, reduce, include_self)
    return NotImplemented if how is None else _scattered(how, base, dim, index, source)


def _at_slices(how: Scatter, base: Node, dim: int, index: Node, source: Node, *, from_end: bool = False) -> Node:
    base, axis = at_least_1d(base), axis_of(base, dim)
    line = along(ir.checked_index(index, base.shape[axis], from_end=from_end), axis, base.ndim)
    shape = ir.resized(base.shape, axis, index.numel)
    source = ir.with_sizes(source, shape) if source.ndim == base.ndim else ir.broadcast(source, shape)
    return how(base, line, source, axis)


@lowers(aten.index_add.default)
def index_add(base: Node, dim: int, index: Node, source: Node, alpha: Scalar = 1) -> Node:
    return _at_slices(added, base, dim, index, source * alpha)


@lowers(aten.index_reduce.default)
def index_reduce(base: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True) -> Node:
    how = _reducing(base, reduce, include_self)
    return NotImplemented if how is None else _at_slices(how, base, dim, index, source)


@lowers(aten.index_copy.default, linear=True)
def index_copy(base: Node, dim: int, index: Node, source: Node) -> Node:
    return _at_slices(assigned, base, dim, index, source)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(base: Node, dim: int, index: Node, value: Operand) -> Node:
    base, axis = at_least_1d(base), axis_of(base, dim)
    line = along(ir.checked_index(index, base.shape[axis], from_end=True), axis, base.ndim)
    value = ir.cast(value, base.dtype) if isinstance(value, Node) else convertible(value, base.dtype)
    return ir.where(_last_writer(base, line, axis) < 0, base, value)


@lowers(aten.put.default, linear=True)
def put(base: Node, index: Node, source: Node, accumulate: bool = False) -> Node:
    flat, source = ir.reshape(base, (base.numel,)), ir.reshape(source, (source.numel,))
    return ir.reshape(_at_slices(added if accumulate else assigned, flat, 0, index, source, from_end=True), base.shape)


def _under_mask(base: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Lowered:
    """`base[mask] = value` is a choice, whatever the number of elements that the mask picks."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or values.numel != 1:
        return NotImplemented
    (axis, mask), value = given[0], ir.reshape(values, ())
    mask = ir.reshape(ir.cast(mask, torch.bool), (*mask.shape, *[1] * (base.ndim - axis - mask.ndim)))
    return ir.where(mask, base + value if accumulate else value, base)


@lowers(aten.index_put.default, aten._index_put_impl_.default, aten._unsafe_index_put.default, linear=True)
def index_put(
    base: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False, unsafe: bool = False
) -> Node:
    subscript, values = Subscript.of(base, indices), ir.cast(values, base.dtype)
    if subscript is None:
        return _under_mask(base, indices, values, accumulate)
    _, folded_shape, axis, index = subscript
    picked = subscript.picked_shape
    source = ir.broadcast(ir.reshape(values, values.shape[max(values.ndim - len(picked), 0) :]), picked)
    source = ir.reshape(source, ir.resized(folded_shape, axis, index.numel))
    folded = (added if accumulate else assigned)(subscript.fold(base), along(index, axis, source.ndim), source, axis)
    return subscript.unfold(folded, base.shape)


def _into(view: Callable[..., Node]) -> Callable[..., Node]:
    def lower(base: Node, source: Node, *args: Any) -> Node:
        source = ir.broadcast(ir.cast(source, base.dtype), view(base, *args).shape)
        whole = written_through(lambda x: view(x, *args), base, source)
        return overwriting(base, whole) if source.numel == base.numel else whole

    return lower


lowers(aten.select_scatter.default, linear=True)(_into(views.select))
lowers(aten.slice_scatter.default, linear=True)(_into(views.slice_))
lowers(aten.diagonal_scatter.default, linear=True)(_into(views.diagonal))
