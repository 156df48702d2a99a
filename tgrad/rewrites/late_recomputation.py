"""Orders a backward pass so that each recomputed value lives briefly.

In the order of the forward pass, all recomputation would run first, and hold all the memory that was not saved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.barriers import barrier
from tgrad.ir.calls import MATMUL, RESULT
from tgrad.ir.movement import VIEWS
from tgrad.rewrites.ownership import viewed_base


def recompute_late(graph: Graph, input_strides: Sequence[Shape], saved_count: int) -> Graph:
    """For a simplified graph whose first inputs are saved values. What follows from those alone waits for a reader."""
    inputs = [ir.placeholder_like(x.attrs.name, x, tracked=False) for x in graph.inputs]
    new = dict(zip(graph.inputs, inputs, strict=True))  # nodes run in the order in which they are made
    without_barrier = dict(zip(graph.inputs[:saved_count], input_strides, strict=False))
    last_call: Node | None = None
    for node in _gradients_in_order(graph, saved_count):
        needed = ir.ancestors([node], stop_at=new)
        work = [x for x in needed[:-1] if x not in new and x.op not in VIEWS and x.op.kind is not Kind.SOURCE]
        if last_call is not None and work:
            for x in ir.ancestors(work, stop_at=new):
                if x in without_barrier:  # or fusion could move the work up, into a kernel with the same operands
                    with ir.coming_from(node.origin):
                        new[x] = barrier(new[x], without_barrier.pop(x), last_call, copies=False)
        for x in needed:
            if x not in new:
                new[x] = x.with_inputs([new[operand] for operand in x.inputs])
        if node.op in (MATMUL, RESULT):
            last_call = new[node]
    rebuilt = graph.rebuilt(new)
    return Graph(inputs, rebuilt.outputs, rebuilt.effects)


def _gradients_in_order(graph: Graph, saved_count: int) -> list[Node]:
    """A shared weight's gradient is a chain of products at the very end. Each moves up, to let go of its operands."""
    places: dict[Node, int] = dict.fromkeys(graph.inputs[saved_count:], -1)
    slots: dict[int, list[Node]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        if operands := [places[x] for x in node.inputs if x in places]:
            accumulates = node.op is MATMUL and any(viewed_base(x).op is MATMUL for x in node.inputs[2:])
            places[node] = max(operands) if accumulates or node.op in VIEWS else position
            slots[places[node]].append(node)
    return [node for place in sorted(slots) for node in slots[place]]
