"""Moves the products that make and consume implicit matrices into kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.contractions import contract, is_implicit_product
from tgrad.ir.markers import copy
from tgrad.ir.movement import BROADCAST, PERMUTE, RESHAPE
from tgrad.ir.size import same
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import (
    Frames,
    Region,
    consumed_operand,
    dimensions,
    find_regions,
    frames_of,
    is_pick,
    is_source,
)

_COMPARISONS = ("eq", "ne", "lt", "le")


def contract_products(graph: Graph, chunked: Collection[Shape], blockwise: Collection[Shape], policy: Policy) -> Graph:
    """For a simplified graph. `chunked` and `blockwise` have the dimensions of the products that others compute so."""
    regions, frames = find_regions(graph, policy, chunked)
    # The library would round these otherwise, and then a softmax's saved maximum and sum would not fit them.
    alike = set(blockwise).difference(chunked)
    repeated = {x for x in graph.nodes if is_source(x, policy) and dimensions(x) in alike}
    if not (regions or repeated):
        return graph
    exact = {x for region in regions if _compares_extremes(region, graph.nodes, frames) for x in region.matrices}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = [new[x] for x in node.inputs]
        with ir.coming_from(node.origin):
            if node.op is MATMUL and node in frames:
                new[node] = _product(node, inputs, None, node in exact)
            elif (position := consumed_operand(node, frames, policy)) is not None:
                new[node] = _product(node, inputs, position, False)
            elif node in repeated:
                new[node] = copy(_product(node, inputs, None, False), "product")
            elif is_pick(node, frames):
                new[node] = _picked(inputs[0], inputs[1], node.attrs.axis)
            else:
                new[node] = node.with_inputs(inputs)
    graph = Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])
    return _with_batch_sums_last(graph, policy)


def _compares_extremes(region: Region, nodes: Sequence[Node], frames: Frames) -> bool:
    """Whether an element is compared with what may be that very element, as in the gradient of `amax`."""
    own, chosen = set(region.matrices), set[Node]()
    for node in nodes:
        selects = node.op.name in ("max", "min") or (node.op.kind is Kind.MOVEMENT and node not in frames)
        passes_on = node.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) or selects
        if (selects and node.inputs[0] in own) or (passes_on and not chosen.isdisjoint(node.inputs)):
            if node in own and node.op.name in _COMPARISONS and node.inputs[0].dtype.is_floating_point:
                return True
            if node.dtype.is_floating_point:
                chosen.add(node)
    return False


def _product(node: Node, inputs: Sequence[Node], consumed: int | None, is_exact: bool) -> Node:
    """`consumed` is the position of the implicit operand. With None, the result is implicit."""
    a, b, *bias = inputs
    if consumed == 1:
        a, b = ir.swap_axes(b, -1, -2), ir.swap_axes(a, -1, -2)
    if consumed is not None and b.shape[-1] == 1:
        total = ir.reduce_sum(ir.widen(a) * ir.swap_axes(ir.widen(b), -1, -2), [a.ndim - 1])
    elif consumed is None and a.shape[-1] == 1:
        total = ir.widen(a) * ir.widen(b) + 0  # a sum starts from +0.0
    else:
        total = contract(a, b, ir.widen(node).dtype if bias else node.dtype, consumed is None, is_exact)
    total = ir.swap_axes(total, -1, -2) if consumed == 1 else total
    return ir.cast(total + ir.widen(bias[0]) if bias else total, node.dtype)


def _picked(x: Node, index: Node, axis: int) -> Node:
    """One element of each row, as a maximum. A finished reduction is applied afterwards, which saves a pass."""
    if x.op.name in ("sub", "add") and (other := x.inputs[1]).op is BROADCAST and other.inputs[0].shape[axis] == 1:
        return x.op.build(_picked(x.inputs[0], index, axis), other.inputs[0])
    if x.op.name == "cast" and x.inputs[0].dtype.is_floating_point:
        return ir.cast(_picked(x.inputs[0], index, axis), x.dtype)
    clamped = ir.minimum(ir.maximum(index, 0), x.shape[axis] - 1)
    is_chosen = ir.eq(ir.positions(x.shape, axis, x.device, index.dtype), clamped)
    return ir.reduce_max(ir.where(is_chosen, x, -math.inf), [axis])


def _with_batch_sums_last(graph: Graph, policy: Policy) -> Graph:
    """A sum over the batch leaves a whole matrix. If that is only scaled and summed again, one sum does both.

    The gradient of a slope for each head is such a sum.
    """
    frames = frames_of(graph.nodes, is_implicit_product, policy)
    new: dict[Node, Node] = {}
    terms: dict[Node, Node] = {}  # of which a node is the sum, along a new first axis
    for node in graph.nodes:
        with ir.coming_from(node.origin):
            new[node] = node.with_inputs([new[x] for x in node.inputs])
            if node.op.name == "sum" and node.inputs[0] in terms:
                new[node] = ir.reshape(_sum_of_terms(terms[node.inputs[0]], node.attrs.axes), node.shape)
            elif node.op.name == "sum" and (frame := frames.get(node.inputs[0])):
                if all(side.axis not in node.attrs.axes for side in frame):
                    terms[node] = _stacked(new[node.inputs[0]], node.attrs.axes, node.shape)
            elif _is_linear_in(node, terms):
                terms[node] = _on_terms(node, [terms.get(x, new[x]) for x in node.inputs])
    return Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])


def _sum_of_terms(terms: Node, axes: Sequence[int]) -> Node:
    return ir.reduce_sum(terms, [0, *(axis + 1 for axis in axes)])


def _stacked(x: Node, axes: Sequence[int], shape: Sequence[int]) -> Node:
    moved = ir.permute(x, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    return ir.reshape(moved, (math.prod(x.shape[axis] for axis in axes), *shape))


def _is_linear_in(node: Node, sums: Collection[Node]) -> bool:
    positions = [at for at, x in enumerate(node.inputs) if x in sums]
    if len(positions) != 1:
        return False
    if node.op.name == "where":
        return same(ir.constant_of(node.inputs[3 - positions[0]]), 0.0)
    if node.op.name == "cast":
        return node.dtype.is_floating_point
    return node.op.name in ("mul", "neg") or (positions == [0] and node.op.name in ("div", "reshape", "permute"))


def _on_terms(node: Node, inputs: Sequence[Node]) -> Node:
    if node.op is RESHAPE:
        return ir.reshape(inputs[0], (inputs[0].shape[0], *node.shape))
    if node.op is PERMUTE:
        return ir.permute(inputs[0], (0, *(axis + 1 for axis in node.attrs.order)))
    return node.op.build(*inputs, *node.attrs)
