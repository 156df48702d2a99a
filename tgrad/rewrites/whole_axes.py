"""Runs a scan or a reduction of nearly a whole axis over all of it, so that it shares a loop with its neighbours.

That fuses the scan of all but the last element, and sums over differences or products at several shifts.
"""

from __future__ import annotations

from collections import defaultdict

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.movement import BROADCAST, NARROW
from tgrad.ir.size import hint
from tgrad.policy import Policy

_Margins = dict[int, tuple[int, int]]
"""By axis, how much was cut off before and after."""


def over_whole_axes(graph: Graph, policy: Policy) -> Graph:
    """For a simplified graph."""
    margins: dict[Node, _Margins] = {}
    by_domain: dict[Shape, set[Shape]] = defaultdict(set)
    for node in graph.nodes:
        found = _margins(node, margins, policy)
        if node.op.kind is Kind.REDUCE or (node.op.kind is Kind.SCAN and found):
            by_domain[_whole(node.inputs[0].shape, found)].add(node.inputs[0].shape)
        if found:
            margins[node] = found
    chosen = {
        node
        for node, found in margins.items()
        if node.op.kind is Kind.SCAN
        or (node.op.kind is Kind.REDUCE and len(by_domain[_whole(node.inputs[0].shape, found)]) > 1)
    }
    if not chosen:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        built = node.with_inputs([new[x] for x in node.inputs])
        with ir.coming_from(node.origin):
            new[node] = _widened(built, margins[node]) if node in chosen else built
    return Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])


def _margins(node: Node, known: dict[Node, _Margins], policy: Policy) -> _Margins:
    """For a scan or a reduction, those of its operand that it can do without."""
    if node.op.kind not in (Kind.ELEMENTWISE, Kind.REDUCE, Kind.SCAN) and node.op is not NARROW:
        return {}
    operands = [x for x in node.inputs if x.op is not BROADCAST and x.op.kind is not Kind.SOURCE]
    each = [{} if x.op.kind is Kind.REDUCE else known.get(x, {}) for x in operands]
    found = each[0] if each and all(each) else {}
    if node.op is NARROW:
        axis, before, size = node.attrs
        after = node.inputs[0].shape[axis] - before - size
        is_nearly_whole = type(before) is type(after) is int and (before + after) * policy.sliver_share <= hint(size)
        return found | {axis: (before, after)} if is_nearly_whole else {}
    if node.op.kind is Kind.SCAN:  # what is added has to come last, unless it is a zero in a sum
        axis, kind, reverse = node.attrs
        return {axis: found[axis]} if axis in found and (kind == "sum" or not found[axis][reverse]) else {}
    if node.op.kind is Kind.REDUCE and node.op.name != "sum":
        return {axis: margin for axis, margin in found.items() if axis not in node.attrs.axes}
    return found


def _whole(shape: Shape, margins: _Margins) -> Shape:
    return tuple(size + sum(margins.get(axis, ())) for axis, size in enumerate(shape))


def _widened(node: Node, margins: _Margins) -> Node:
    operands = list(node.inputs)
    for axis, (before, after) in margins.items():
        operands = [ir.pad(x, axis, before, after) for x in operands]
    whole = node.with_inputs(operands)
    for axis, (before, _) in margins.items():
        if node.op.kind is Kind.SCAN or axis not in node.attrs.axes:
            whole = ir.narrow(whole, axis, before, node.shape[axis])
    return whole
