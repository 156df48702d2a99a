"""Matrix products."""

from __future__ import annotations

from tgrad import ir
from tgrad.frontend.lowerings.registry import lowers
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar

lowers(aten.mm.default, aten.bmm.default)(ir.matmul)


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Node, a: Node, b: Node, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    if beta != 1 or alpha != 1:
        return NotImplemented
    return ir.matmul(a, b, ir.reshape(bias, (1,) * (a.ndim - bias.ndim) + bias.shape))
