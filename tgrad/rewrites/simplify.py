"""Readies a graph for running: drops what only steered differentiation, and what has no elements.

Equal computations merge by themselves, because nodes are interned. No rewrite changes a NaN, an infinity or the sign
of a zero.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection

import torch

from tgrad import ir
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import LIBRARY, RESULT
from tgrad.ir.contractions import is_implicit_product
from tgrad.ir.indexing import GATHER, SCATTER
from tgrad.ir.markers import CUSTOM_RESULT, KEPT, NAMED, STOP
from tgrad.ir.movement import CONCAT, PAD
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.reductions import COMBINERS, extent, identity
from tgrad.ir.size import hint, is_symbolic
from tgrad.ir.updates import UPDATE
from tgrad.policy import Policy
from tgrad.rewrites.constant_sums import constant_sum
from tgrad.rewrites.implicit_matrices import frames_of, is_source

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def simplify(graph: Graph, policy: Policy) -> Graph:
    """The result has inputs of its own, which are not tracked."""
    inputs = [ir.placeholder_like(x.attrs.name, x, tracked=False) for x in graph.inputs]
    rewrite = functools.partial(_simpler, policy, _implicit_shapes(graph, policy))
    simpler = graph.rebuilt(dict(zip(graph.inputs, inputs, strict=True)), rewrite)
    return Graph(inputs, simpler.outputs, list(dict.fromkeys(simpler.effects)))


def is_unrolled(reduction: Node, policy: Policy) -> bool:
    """Whether a reduction is written out term by term."""
    if is_symbolic(extent(reduction)):
        return False
    is_over_a_small_batch = reduction.attrs.axes == (0,) and 1 < hint(reduction.numel) <= policy.small_batch_outputs
    longest = max(reduction.inputs[0].shape[axis] for axis in reduction.attrs.axes)
    is_short = longest <= policy.unrolled_extent and extent(reduction) <= policy.matrix_elements
    is_worth_building = extent(reduction) <= policy.unrolled_extent or hint(reduction.numel) >= policy.launch_elements
    return is_short and is_worth_building and not is_over_a_small_batch


def _implicit_shapes(graph: Graph, policy: Policy) -> set[Shape]:
    """The shapes of those that may be implicit. Written out, a sum of them would compute a product for each term."""
    return {x.shape for x in frames_of(graph.nodes, lambda x: is_implicit_product(x) or is_source(x, policy), policy)}


def _simpler(policy: Policy, implicit: Collection[Shape], node: Node) -> Node:
    if node.op in (STOP, KEPT, NAMED, UPDATE):
        return node.inputs[0]
    if node.op is CUSTOM_RESULT:
        position: int = node.attrs.position
        return node.inputs[0].inputs[position]
    if node.op.kind in (Kind.INPUT, Kind.OPAQUE, Kind.MARKER) and not _is_empty_by_its_operands(node):
        return node
    if node.numel == 0:
        return ir.full_like(node, 0)
    if any(x.numel == 0 for x in node.inputs):
        return _without_empty_operands(node)
    if node.op.kind is Kind.REDUCE and node.inputs[0].shape not in implicit and is_unrolled(node, policy):
        return written_out(node)
    if node.op.name == "sum" and (without_loop := constant_sum(node, policy)) is not None:
        return without_loop
    if node.op.name in _ON_BOOLS and node.dtype == torch.bool:
        return PRIMITIVES[_ON_BOOLS[node.op.name]].build(*node.inputs)
    return node


def _is_empty_by_its_operands(node: Node) -> bool:
    """Whether it is an empty result of a call that has no effects, on an empty tensor."""
    if node.op is not RESULT or node.numel != 0 or (call := node.inputs[0]).op is not LIBRARY:
        return False
    return getattr(call.attrs.routine, "is_repeatable", False) and any(x.numel == 0 for x in call.inputs)


def _without_empty_operands(node: Node) -> Node:
    if node.op is CONCAT:
        return ir.concat([x for x in node.inputs if x.numel], node.attrs.axis)
    if node.op is SCATTER:
        return node.inputs[0]
    return ir.full_like(node, 0 if node.op in (PAD, GATHER) else identity(node.op.name, node.dtype))


def written_out(reduction: Node) -> Node:
    (x,), (axes,) = reduction.inputs, reduction.attrs
    terms = []
    for coordinates in itertools.product(*(range(x.shape[axis]) for axis in axes)):
        term = x
        for axis, coordinate in zip(axes, coordinates, strict=True):
            term = ir.narrow(term, axis, coordinate, 1)
        terms.append(term)
    is_square = x.op.name == "mul" and x.inputs[0] is x.inputs[1]
    if reduction.op.name == "sum" and not is_square:
        terms[0] = terms[0] + 0  # a sum starts from +0.0
    return functools.reduce(PRIMITIVES[COMBINERS[reduction.op.name]].build, terms)
