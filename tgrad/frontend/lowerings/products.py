"""Matrix products. Those with a vector are sums, which fuse."""

from __future__ import annotations

from tgrad import ir
from tgrad.frontend.lowerings.derivatives import with_zero_gradient
from tgrad.frontend.lowerings.registry import assume, axis_of, lowers, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar
from tgrad.ir.conditions import known

lowers(aten.mm.default, aten.bmm.default)(ir.matmul)


def _scaled_sum(bias: Node, product: Node, beta: Scalar, alpha: Scalar) -> Node:
    """With a `beta` of zero, not even a NaN in the bias shows."""
    return product * alpha + (with_zero_gradient([ir.full_like(bias, 0)], [bias])[0] if beta == 0 else bias * beta)


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Node, a: Node, b: Node, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    if not (known(beta, "==", 1) and known(alpha, "==", 1)):
        # A product rounded to a half before it is scaled could overflow.
        return _scaled_sum(bias, ir.matmul(a, b), beta, alpha) if a.dtype not in ir.HALVES else NotImplemented
    return ir.matmul(a, b, ir.reshape(bias, (1,) * (a.ndim - bias.ndim) + bias.shape))


@pointwise(aten.dot.default, aten.vdot.default, aten.mv.default)
def dot(a: Node, b: Node) -> Node:
    return ir.reshape(ir.reduce_sum(a * b, [a.ndim - 1]), a.shape[:-1])


@pointwise(aten.linalg_cross.default, widen=False)
def cross(a: Node, b: Node, dim: int = -1) -> Node:
    axis = axis_of(a, dim)
    assume(a.shape[axis] == 3, b.shape[axis] == 3)
    u, v = ([ir.narrow(x, axis, at, 1) for at in range(3)] for x in (a, b))
    return ir.concat([u[at - 2] * v[at - 1] - u[at - 1] * v[at - 2] for at in range(3)], axis)


@pointwise(aten.addmv.default)
def addmv(bias: Node, a: Node, b: Node, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    return _scaled_sum(bias, dot(a, b), beta, alpha)


@pointwise(aten.addr.default)
def addr(bias: Node, a: Node, b: Node, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    return _scaled_sum(bias, ir.unsqueeze(a, 1) * b, beta, alpha)
