"""Writes out large matrix products that have one tiny dimension, such as points times a 3 x 64 matrix.

They are bound by memory, not arithmetic, so they gain more from fusing with their neighbours than from the library.
"""

from __future__ import annotations

from tgrad import ir
from tgrad.ir import Graph, Node
from tgrad.ir.calls import MATMUL
from tgrad.passes.simplify import simplify

_THIN = 3
_WORTH_FUSING = 1 << 17  # multiplications


def _is_thin(node: Node) -> bool:
    if node.op is not MATMUL or not node.dtype.is_floating_point:
        return False
    depth = node.inputs[0].shape[-1]
    return min(depth, *node.shape[-2:]) <= _THIN and node.numel * depth >= _WORTH_FUSING


def _written_out(node: Node) -> Node:
    if not _is_thin(node):
        return node
    a, b, *bias = map(ir.widen, node.inputs)
    shared = node.ndim - 1
    total = ir.squeeze(ir.reduce_sum(ir.unsqueeze(a, node.ndim) * ir.unsqueeze(b, shared - 1), [shared]), [shared])
    return ir.cast(total + bias[0] if bias else total, node.dtype)


def write_out_thin_products(graph: Graph) -> Graph:
    """For a simplified graph."""
    if not any(map(_is_thin, graph.nodes)):
        return graph
    return simplify(graph.rebuilt(rewrite=_written_out))
