"""Vector norms, and what is built on them."""

from __future__ import annotations

import math

from tgrad import ir
from tgrad.frontend.lowerings.arithmetic import constant_power
from tgrad.frontend.lowerings.reductions import Dims, share_among_winners
from tgrad.frontend.lowerings.registry import Lowered, Site, assume, axes_of, axis_of, lowers, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node
from tgrad.ir.size import is_symbolic


def _norm_vjp(g: Node, y: Node, x: Node, order: float, axes: tuple[int, ...]) -> Node | list[None]:
    if order == 0:
        return [None]
    if order == 1:
        return g * ir.sign(x)
    if math.isinf(order):
        return share_among_winners(g, y, ir.absolute(x), axes) * ir.sign(x)
    if order == 2:
        return x * ir.where(ir.eq(y, 0), 0, g / y)
    steepness = ir.sign(x) * constant_power(ir.absolute(x), order - 1)
    if order < 1:
        return ir.where(ir.eq(x, 0), 0, steepness) * (g * constant_power(y, 1 - order))
    return steepness * ir.where(ir.eq(y, 0), 0, g / constant_power(y, order - 1))


@ir.differentiated_by(_norm_vjp)
def norm_over(x: Node, order: float, axes: tuple[int, ...]) -> Node:
    if order == 0:
        return ir.reduce_sum(ir.cast(ir.ne(x, 0), x.dtype), axes)
    if math.isinf(order) or all(x.shape[axis] == 1 for axis in axes):
        return (ir.reduce_max if order > 0 else ir.reduce_min)(ir.absolute(x), axes)
    return constant_power(ir.reduce_sum(constant_power(x if order == 2 else ir.absolute(x), order), axes), 1 / order)


@lowers(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(
    site: Site, x: Node, order: float | None = 2, dims: Dims = None, keepdim: bool = False, dtype: object = None
) -> Lowered:
    if is_symbolic(order):
        return NotImplemented
    return norm_over(ir.widen(ir.cast(x, site.dtype)), 2 if order is None else order, tuple(axes_of(x, dims)))


@pointwise(aten.dist.default)
def dist(a: Node, b: Node, order: float = 2) -> Lowered:
    gap = a - b
    return NotImplemented if is_symbolic(order) else norm_over(gap, order, tuple(range(gap.ndim)))


@pointwise(aten.renorm.default)
def renorm(x: Node, order: float, dim: int, limit: float) -> Lowered:
    if is_symbolic(order):
        return NotImplemented
    assume(limit >= 0)
    norm = norm_over(x, order, tuple(axis for axis in range(x.ndim) if axis != axis_of(x, dim)))
    return x * ir.where(norm > limit, limit / (norm + 1e-7), 1)


@pointwise(aten._weight_norm_interface.default)
def weight_norm(direction: Node, length: Node, dim: int = 0) -> tuple[Node, Node]:
    norm = norm_over(direction, 2, tuple(axis for axis in range(direction.ndim) if axis != dim))
    return direction * (ir.reshape(length, norm.shape) / norm), norm
