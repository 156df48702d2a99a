"""Checkpoints and a memory budget, for the backward passes that a function runs itself.

Forward and backward are then one graph, in which a recomputed value would merge with its original. So it is computed
from copies of what the minimum cut keeps, each behind a barrier.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tgrad import ir
from tgrad.autodiff.budget import Trade
from tgrad.autodiff.partition import choose_recomputed
from tgrad.autodiff.recomputation import has_checkpoints, spellings, unaliased, variable_nodes
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.barriers import barrier
from tgrad.ir.calls import LIBRARY, MATMUL, RESULT
from tgrad.ir.markers import CUSTOM, CUSTOM_RESULT
from tgrad.ir.strides import dense_strides
from tgrad.policy import Policy
from tgrad.rewrites.row_regions import find_regions


def mark_as_backward(gradients: Sequence[Node], since: Node) -> None:
    """Notes in their origins that the nodes made after `since` are one backward pass."""
    for node in ir.ancestors(gradients):
        if node.serial > since.serial and node.origin:
            node.origin = node.origin._replace(backward=-since.serial)


def _passes(graph: Graph) -> list[set[Node]]:
    """Without those that the caller goes on to differentiate, for which the values are saved anyway."""
    passes: dict[int, set[Node]] = defaultdict(set)
    variables = variable_nodes(graph.nodes)
    for node in graph.nodes:
        source = node.inputs[0] if node.op in (RESULT, CUSTOM_RESULT) else node
        if node in variables and source.inputs and source.origin and source.origin.backward:
            passes[source.origin.backward].add(node)
    constants = {node for node in graph.nodes if not node.tracked}
    differentiated = set(ir.ancestors(graph.outputs, stop_at=constants)) - constants
    return [nodes for nodes in passes.values() if nodes.isdisjoint(differentiated)]


class _Pass:
    """Builds the nodes of one backward pass, and what each needs recomputed just before it."""

    def __init__(self, nodes: set[Node], again: set[Node], uncopied: Collection[Node], chunked: Collection[Node]):
        self._nodes, self._again, self._uncopied, self._chunked = nodes, again, uncopied, chunked
        self._own: dict[Node, Node] = {}
        self._last_gradient: Node | None = None  # that a call has read, and that is therefore in memory

    def build(self, node: Node, new: Mapping[Node, Node]) -> Node:
        for x in node.inputs:
            if x in self._again and x not in self._own:
                self._recompute(x, new)
        if node.op in (MATMUL, LIBRARY):
            for x in map(unaliased, node.inputs):
                if x in self._nodes and x not in self._chunked:
                    self._last_gradient = new[x]
        return node.with_inputs([self._own.get(x, new[x]) for x in node.inputs])

    def _recompute(self, value: Node, new: Mapping[Node, Node]) -> None:
        own = self._own
        for node in ir.ancestors([value], stop_at=self):
            if node in own:
                continue
            if node in self._again:
                own[node] = node.with_inputs([own.get(x, new[x]) for x in node.inputs])
            elif node.op not in (LIBRARY, CUSTOM) and [*spellings(node)][-1] not in self._uncopied:
                like = node.inputs[0].attrs.routine.results[node.attrs.position].strides if node.op is RESULT else None
                strides = dense_strides(node.shape, like) if like else dense_strides(node.shape)
                with ir.coming_from(value.origin):
                    own[node] = barrier(new[node], strides, self._last_gradient, copies=True)

    def __contains__(self, node: object) -> bool:
        """Whether it is at hand."""
        return node in self._own or node not in self._again


def with_inner_recomputation(graph: Graph, activations: Collection[int], policy: Policy) -> tuple[Graph, list[Trade]]:
    """For a graph that is not differentiated again. `activations` are the positions of the inputs that count."""
    if not (policy.has_budget or has_checkpoints(graph)) or not (passes := _passes(graph)):
        return graph, []
    chunked = {x for region in find_regions(graph, policy) for x in region.rows if region.is_large(x)}
    results = {x for output in graph.outputs for x in spellings(output)}
    state = set(graph.inputs).difference(graph.inputs[at] for at in activations)
    uncopied = state | (set(graph.nodes) - variable_nodes(graph.nodes))
    builders: dict[Node, _Pass] = {}
    trades = []
    for nodes in passes:
        read = {x for node in nodes for x in node.inputs} - nodes - chunked
        forward = Graph(graph.inputs, [], sorted(read, key=lambda x: x.serial))
        again, trade = choose_recomputed(forward, nodes, read, state, results, policy)
        builders |= dict.fromkeys(nodes, _Pass(nodes, again - nodes, uncopied, chunked))
        trades += [trade] if trade else []
    # Nodes run in the order in which they are made, and with new inputs all are made anew.
    inputs = [ir.placeholder_like(x.attrs.name, x, tracked=x.tracked) for x in graph.inputs]
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in sorted(graph.nodes, key=lambda x: x.serial):
        if node in builders:
            new[node] = builders[node].build(node, new)
        elif node.op.kind is not Kind.INPUT:
            new[node] = node.with_inputs([new[x] for x in node.inputs])
    return Graph(inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects]), trades
