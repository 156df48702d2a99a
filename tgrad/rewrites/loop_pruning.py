"""Simplifies the body of each loop, and drops what no result needs: stacks, carries and operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tgrad import ir
from tgrad.ir import Graph, Node
from tgrad.ir.calls import RESULT
from tgrad.ir.loop import Loop, loop_of, with_loops_replaced
from tgrad.policy import Policy
from tgrad.rewrites.simplify import simplify


def prune_loops(graph: Graph, policy: Policy) -> Graph:
    """For a simplified graph."""
    if not any(map(loop_of, graph.nodes)):
        return graph
    live, read = {*graph.outputs, *graph.effects}, defaultdict[Loop, set[int]](set)
    pruned: dict[Loop, tuple[Loop, list[int], list[int]]] = {}
    for node in reversed(graph.nodes):  # a loop's results come after it
        if node in live and node.op is RESULT and (loop := loop_of(node.inputs[0])):
            read[loop].add(node.attrs.position)
        if node in live and (loop := loop_of(node)):
            pruned[loop] = _pruned(loop, read[loop], policy)
            live.update(node.inputs[at] for at in pruned[loop][1])
        elif node in live:
            live.update(node.inputs)

    def replacement(call: Node, loop: Loop) -> list[Node | None] | None:
        if loop not in pruned:
            return None
        smaller, operands, positions = pruned[loop]
        found = dict(zip(positions, ir.library(smaller, [call.inputs[at] for at in operands]), strict=True))
        return [found.get(at, ir.full(0, x.shape, x.dtype, x.device)) for at, x in enumerate(loop.results)]

    return with_loops_replaced(graph, replacement)


def _pruned(loop: Loop, read: Collection[int], policy: Policy) -> tuple[Loop, list[int], list[int]]:
    """Also gives the old positions of its operands and of its results."""
    body = simplify(loop.body, policy)
    stacks = [at for at in sorted(read) if at >= loop.carries]
    stacked = [body.outputs[at + loop.replayed] for at in stacks]
    states = {at for at in read if at < loop.carries}
    while True:
        outputs = [*(body.outputs[at] for at in sorted(states)), *stacked]
        needed = set(ir.ancestors(outputs))
        if states >= (found := {at for at in range(loop.states) if body.inputs[at] in needed}):
            break
        states |= found
    operands = [at for at, x in enumerate(body.inputs) if at in states or x in needed]
    carries = [at for at in sorted(states) if at < loop.carries]
    smaller = replace(
        loop,
        body=prune_loops(Graph([body.inputs[at] for at in operands], outputs), policy),
        carries=len(carries),
        replayed=len(states) - len(carries),
        slices=sum(at in loop.sliced for at in operands),
    )
    return smaller, operands, [*carries, *stacks]
