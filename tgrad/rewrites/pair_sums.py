"""Writes out the sum over a short axis of all pairs, as in the distances between two sets of points.

Its result is far larger than what it is made from. Written out, it is elementwise work, which the backward pass does
again rather than have it saved. This precedes differentiation, so that both passes add the terms in one order.
"""

from __future__ import annotations

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.movement import BROADCAST
from tgrad.ir.reductions import extent
from tgrad.ir.size import hint, is_symbolic
from tgrad.policy import Policy
from tgrad.rewrites.simplify import written_out


def write_out_pair_sums(graph: Graph, policy: Policy) -> Graph:
    if not any(_is_over_pairs(node, policy) for node in graph.nodes):
        return graph
    return graph.rebuilt(rewrite=lambda x: _in_terms(x.inputs[0], x.attrs.axes) if _is_over_pairs(x, policy) else x)


@ir.differentiated_by(lambda g, y, x, axes: ir.broadcast(g, x.shape))
def _in_terms(x: Node, axes: tuple[int, ...]) -> Node:
    return written_out(ir.reduce_sum(x, axes))


def _is_over_pairs(node: Node, policy: Policy) -> bool:
    if node.op.name != "sum" or is_symbolic(extent(node)) or hint(node.numel) < policy.launch_elements:
        return False
    if not policy.unrolled_extent < extent(node) <= policy.pair_extent:
        return False
    seen, stack = set(node.inputs), list(node.inputs)
    while stack:
        x = stack.pop()
        if x.op.kind in (Kind.ELEMENTWISE, Kind.MARKER) and len(seen) < policy.inlined_ops:
            stack += set(x.inputs) - seen
            seen.update(x.inputs)
            continue
        is_small = x.op is BROADCAST and x.inputs[0].nbytes * policy.large_value_ratio <= node.nbytes
        if not (is_small or x.op.kind is Kind.SOURCE):
            return False
    return True
