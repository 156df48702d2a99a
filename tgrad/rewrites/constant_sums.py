"""Sums that need no loop: rows that are constant, or constant but for one element.

The gradient of a mean, or of picking one class from a row, is such a row. Without this, the backward pass of
cross-entropy would run through every row once more only to add it up.
"""

from __future__ import annotations

from tgrad import ir
from tgrad.ir import Kind, Node
from tgrad.ir.movement import BROADCAST, RESHAPE
from tgrad.ir.sources import CONST, IOTA
from tgrad.policy import Policy


def constant_sum(total: Node, policy: Policy) -> Node | None:
    (row,), (axes,) = total.inputs, total.attrs
    if len(axes) != 1:
        return None
    axis = axes[0]
    size: int = row.shape[axis]
    constants: dict[Node, Node] = {}
    picks: dict[Node, Node] = {}
    stack, steps = [row], 0
    while stack:
        node = stack.pop()
        steps += 1
        if steps > policy.constant_sum_nodes:
            return None
        if (same := _constant_along(node, axis)) is not None:
            constants[node] = same
        elif (index := _picked_index(node, axis)) is not None:
            picks[node] = index
        elif node.op.kind is Kind.ELEMENTWISE and node.op.name != "copy":
            stack += node.inputs
        else:
            return None
    if len(picks) > 1:
        return None

    def element(picked: bool) -> Node:
        flags = {node: ir.full(picked, total.shape, node.dtype, node.device) for node in picks}
        return ir.broadcast(ir.rebuild([row], constants | flags)[0], total.shape)

    other = element(False)
    if not picks:
        return other * size + 0  # a sum starts from +0.0
    (index,) = picks.values()
    return ir.where((index >= 0) & (index < size), element(True), other) + other * (size - 1) + 0


def _constant_along(node: Node, axis: int) -> Node | None:
    shape = ir.resized(node.shape, axis, 1)
    if node.op is CONST:
        return ir.full_like(node, node.attrs.value, shape)
    return ir.broadcast(node.inputs[0], shape) if node.op is BROADCAST and node.inputs[0].shape[axis] == 1 else None


def _picked_index(node: Node, axis: int) -> Node | None:
    """For `positions == index`, the index."""
    if node.op.name != "eq":
        return None
    positions, index = node.inputs
    if positions.op is BROADCAST:
        positions = positions.inputs[0]
    source = positions.inputs[0] if positions.op is RESHAPE else positions
    runs_along_axis = positions.numel == positions.shape[axis] > 1
    return _constant_along(index, axis) if source.op is IOTA and runs_along_axis else None
