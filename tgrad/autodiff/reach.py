"""Where gradients flow in a graph. An input that none reaches gets `None`, which is not the same as zeros."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from tgrad.ir import Graph, Node


def ends_reached(graph: Graph, ends: Sequence[Node]) -> dict[Node, int]:
    """For any node, a bit for each of the ends that its gradient flows to."""
    masks: dict[Node, int] = defaultdict(int)
    for position, end in enumerate(ends):
        masks[end] |= end.tracked << position
    for node in graph.nodes:
        if node.tracked:
            masks[node] = functools.reduce(operator.or_, (masks[x] for x in node.inputs), masks[node])
    return masks


def on_lost_paths(graph: Graph, rewritten: Graph) -> list[Node]:
    """The nodes of `graph` that lead to an input or output which some output's gradient no longer reaches."""
    before, after = (ends_reached(x, [*x.inputs, *x.outputs]) for x in (graph, rewritten))
    pairs = zip(graph.outputs, rewritten.outputs, strict=True)
    lost = functools.reduce(operator.or_, (before[old] & ~after[new] for old, new in pairs), 0)
    return [node for node, mask in before.items() if mask & lost]
