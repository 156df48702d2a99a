"""Turns a sum of scatters into zeros, which is the gradient of several gathers, into a chain of scatters.

The planner runs a chain in one buffer, so there is one fill and nothing to add up afterwards.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.indexing import SCATTER


class _Term(NamedTuple):
    """A term of a sum, which is a view of scatters into zeros."""

    node: Node
    views: tuple[Hashable, ...]
    scatters: list[Node]  # each is the base of the next


def chain_scatters(graph: Graph) -> Graph:
    """For a simplified graph."""
    groups = _alike_terms(graph)
    if not groups:
        return graph
    continues = {term.scatters[-1]: (term, group[at]) for group in groups for at, term in enumerate(group[1:])}
    absorbed = {term.node for group in groups for term in group[:-1]}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        rest = [x for x in node.inputs if x not in absorbed]
        if node in continues:
            term, previous = continues[node]
            total = new[previous.scatters[-1]]
            for scatter in term.scatters:
                total = scatter.with_inputs([total, *(new[x] for x in scatter.inputs[1:])])
            new[node] = total
        elif len(rest) == len(node.inputs):
            new[node] = node.with_inputs([new[x] for x in node.inputs])
        elif rest:
            new[node] = new[rest[0]]
        else:
            absorbed.add(node)
    return Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])


def _alike_terms(graph: Graph) -> list[list[_Term]]:
    """Sets of two or more terms of one sum that have the same views, each in running order."""
    if sum(node.op is SCATTER for node in graph.nodes) < 2:
        return []
    readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    sums: dict[Node, Node] = {}  # the whole sum that each term or partial sum is in
    groups: dict[Hashable, list[_Term]] = {}
    for node in reversed(graph.nodes):
        if node.op.name == "add":
            sums |= {x: sums.get(node, node) for x in node.inputs if readers[x] == 1}
        elif node in sums and (term := _as_term(node, readers)) is not None:
            groups.setdefault((sums[node], term.views), []).append(term)
    position = {node: at for at, node in enumerate(graph.nodes)}
    return [sorted(group, key=lambda x: position[x.scatters[-1]]) for group in groups.values() if len(group) > 1]


def _as_term(node: Node, readers: Counter[Node]) -> _Term | None:
    x, views, scatters = node, list[Hashable](), list[Node]()
    while x.op.kind is Kind.MOVEMENT and len(x.inputs) == 1 and readers[x] == 1:
        views.append((x.op, x.attrs, x.inputs[0].shape))
        x = x.inputs[0]
    while x.op is SCATTER and x.attrs.combine == "sum" and readers[x] == 1:
        scatters.append(x)
        x = x.inputs[0]
    start = ir.constant_of(x)
    is_zero = start == 0 and math.copysign(1, start) > 0
    return _Term(node, tuple(views), scatters[::-1]) if scatters and is_zero else None
