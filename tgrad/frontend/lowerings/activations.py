"""Activation functions."""

from __future__ import annotations

import math

from tgrad import ir
from tgrad.frontend.lowerings.registry import pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise(aten.relu.default)
@ir.differentiated_by(lambda g, y, x: ir.where(y <= 0, 0, g))
def relu(x: Node) -> Node:
    return ir.maximum(x, 0)


@pointwise(aten.silu.default)
def silu(x: Node) -> Node:
    return x * ir.sigmoid(x)


@pointwise(aten.gelu.default)
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative x.
        return x * ir.sigmoid(x * (2 * _GELU_SCALE + 2 * _GELU_SCALE * _GELU_CUBIC * (x * x)))
    return x * 0.5 * (1 + ir.erf(x * math.sqrt(0.5)))


@ir.differentiated_by(lambda g, y, x: g * ir.sigmoid(-x))
def log_sigmoid(x: Node) -> Node:
    return ir.minimum(x, 0) - ir.log1p(ir.exp(-ir.absolute(x)))
