"""Gathers and scatters."""

from __future__ import annotations

from tgrad import ir
from tgrad.frontend.lowerings.registry import axis_of, lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node


def _along(x: Node, index: Node, axis: int) -> Node:
    """A flat list of indices, repeated over the other axes of `x`."""
    line = ir.reshape(index, ir.resized((1,) * x.ndim, axis, index.numel))
    return ir.broadcast(line, ir.resized(x.shape, axis, index.numel))


@lowers(aten.gather.default, linear=True)
def gather(x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if sparse_grad or not (x.ndim and index.ndim):
        return NotImplemented
    axis = axis_of(x, dim)
    for other in set(range(x.ndim)) - {axis}:
        x = ir.narrow(x, other, 0, index.shape[other])
    return ir.gather(x, ir.checked_index(index, x.shape[axis]), axis)


@lowers(aten.index_select.default, linear=True)
def index_select(x: Node, dim: int, index: Node) -> Node:
    x = ir.reshape(x, x.shape or (1,))
    axis = axis_of(x, dim)
    return ir.gather(x, _along(x, ir.checked_index(index, x.shape[axis]), axis), axis)
