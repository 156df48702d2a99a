"""Takes a loss's gradients in the forward pass, while each chunk of a huge product is at hand.

Otherwise the backward pass has to compute that product again. The gradients are as small as the product's operands,
and the backward pass only scales them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tgrad import ir
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.autodiff.reverse import vjp
from tgrad.ir import Graph, Node
from tgrad.ir.markers import kept
from tgrad.ir.movement import BROADCAST
from tgrad.policy import Policy
from tgrad.rewrites.row_regions import RowRegion, find_regions
from tgrad.rewrites.simplify import simplify


def with_early_gradients(graph: Graph, policy: Policy) -> Graph:
    replaced = {}
    for region in find_regions(graph, policy):
        # Gradients in float16 underflow unless the loss is scaled first, and its scale comes only with backward.
        if any(node.dtype == torch.float16 for node in region.rows):
            continue
        loss = _only_loss(graph, region)
        if loss is None or any(map(has_nonlinear_rule, _downstream(ir.ancestors([loss]), region))):
            continue
        operands = _operands(loss, region)
        gradients = vjp([loss], [ir.full_like(loss, 1)], operands)
        pairs = [(x, g) for x, g in zip(operands, gradients, strict=True) if g is not None]
        roots = [loss, *(g for _, g in pairs)]
        joint = simplify(Graph(graph.inputs, roots), policy)
        if pairs and find_regions(joint, policy):
            sources, found = zip(*pairs, strict=True)
            (replaced[loss],) = ir.with_rule([loss], [*sources, *map(kept, found), *found], _scaled)
    return Graph(graph.inputs, ir.rebuild(graph.outputs, replaced), graph.effects) if replaced else graph


def _downstream(nodes: Sequence[Node], region: RowRegion) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in nodes:
        if node in region.products or any(x in found for x in node.inputs):
            found[node] = None
    return found


def _only_loss(graph: Graph, region: RowRegion) -> Node | None:
    """The first single number through which every gradient reaches the region."""
    scalars = [node for node in _downstream(graph.nodes, region) if node.tracked and node.numel == 1]
    untracked = {node for node in graph.nodes if not node.tracked}
    candidates = [node for node in scalars if node.op.name not in ("custom", "library")]  # those two are tuples
    for loss in candidates[: region.policy.loss_candidates]:
        reached = ir.ancestors(graph.outputs, stop_at=untracked | {loss})
        if not any(node.tracked for node in set(reached).intersection(region.products)):
            return loss
    return None


def _operands(loss: Node, region: RowRegion) -> list[Node]:
    inside = _downstream(ir.ancestors([loss]), region)
    outside = (x for node in inside for x in node.inputs if x.tracked and x not in inside)
    return list(dict.fromkeys(x.inputs[0] if x.op is BROADCAST else x for x in outside))


def _scaled(
    cotangents: Sequence[Node], _: Sequence[Node], operands: Sequence[Node], needed: Sequence[bool]
) -> list[Node | None]:
    """`operands` are the region's operands, then their saved gradients, then the graphs that define those.

    The backward pass only reads the saved gradients. A second derivative goes through their definitions.
    """
    count, scale = len(operands) // 3, ir.reshape(cotangents[0], ())
    scaled: list[Node | None] = []
    for value, definition in zip(operands[count : 2 * count], operands[2 * count :], strict=True):
        gradient = ir.widen(ir.redirect(value, definition))
        scaled.append(ir.cast(gradient * ir.cast(scale, gradient.dtype), value.dtype))
    return scaled + [None] * (2 * count)
