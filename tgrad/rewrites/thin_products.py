"""Writes out large matrix products that have one tiny dimension, such as points times a 3 x 64 matrix.

They are bound by memory, not arithmetic, so they gain more from fusing with their neighbours than from the library.
"""

from __future__ import annotations

from tgrad import ir
from tgrad.ir import Graph, Node
from tgrad.ir.calls import MATMUL
from tgrad.ir.conditions import known
from tgrad.ir.size import hint
from tgrad.policy import Policy
from tgrad.rewrites.simplify import simplify


def _is_thin(node: Node, policy: Policy) -> bool:
    if node.op is not MATMUL or not node.dtype.is_floating_point:
        return False
    depth = node.inputs[0].shape[-1]
    has_thin_side = any(known(side, "<=", policy.thin_side) for side in (depth, *node.shape[-2:]))
    return has_thin_side and hint(node.numel * depth) >= policy.thin_multiplications


def as_sum(node: Node) -> Node:
    a, b, *bias = map(ir.widen, node.inputs)
    shared = node.ndim - 1
    total = ir.squeeze(ir.reduce_sum(ir.unsqueeze(a, node.ndim) * ir.unsqueeze(b, shared - 1), [shared]), [shared])
    return ir.cast(total + bias[0] if bias else total, node.dtype)


def write_out_thin_products(graph: Graph, policy: Policy) -> Graph:
    """For a simplified graph."""
    if not any(_is_thin(node, policy) for node in graph.nodes):
        return graph
    return simplify(graph.rebuilt(rewrite=lambda x: as_sum(x) if _is_thin(x, policy) else x), policy)
