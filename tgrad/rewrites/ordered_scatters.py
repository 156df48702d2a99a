"""For deterministic mode: kernels add with atomics, in an order that varies, so torch does the scattered sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tgrad.ir import Graph, Node, TensorType
from tgrad.ir.calls import library
from tgrad.ir.indexing import SCATTER, gather
from tgrad.ir.movement import BROADCAST, broadcast
from tgrad.ir.strides import dense_strides


def order_scatters(graph: Graph) -> Graph:
    return graph.rebuilt(rewrite=_in_fixed_order)


def _in_fixed_order(node: Node) -> Node:
    """A library call in place of a scattered sum of floats. Integers sum to the same in any order."""
    if node.op is not SCATTER or not node.dtype.is_floating_point:
        return node
    base, index, source = node.inputs
    operands = (base, index.inputs[0] if index.op is BROADCAST else index, source)
    types = tuple(TensorType(x.shape, dense_strides(x.shape), x.dtype, x.device) for x in operands)
    return library(_ScatterAdd(types, types[:1], node.attrs.axis), operands)[0]


@dataclass(frozen=True)
class _ScatterAdd:
    """Takes a base, an index that broadcasts to the shape of the source, and the source."""

    operands: Sequence[TensorType]
    results: Sequence[TensorType]
    axis: int
    name: str = "scatter_add"

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        base, index, source = tensors
        index = index.clamp(0, base.shape[self.axis] - 1).long().expand(source.shape)
        return [base.scatter_add(self.axis, index, source)]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        (g,), (_, index, source) = cotangents, node.inputs
        return [g, None, None if g is None else gather(g, broadcast(index, source.shape), self.axis)]
