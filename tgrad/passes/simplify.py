"""Readies a graph for running: drops what only steered differentiation, and what has no elements.

Equal computations merge by themselves, because nodes are interned. No rewrite changes a NaN, an infinity or the sign
of a zero.
"""

from __future__ import annotations

import functools
import itertools

import torch

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.indexing import GATHER, SCATTER
from tgrad.ir.markers import CUSTOM_RESULT, KEPT, STOP
from tgrad.ir.movement import CONCAT, PAD
from tgrad.ir.node import PRIMITIVES
from tgrad.ir.reductions import COMBINERS, identity, is_short
from tgrad.passes.closed_sums import closed_sum
from tgrad.passes.ordered_scatters import in_fixed_order

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def simplify(graph: Graph) -> Graph:
    """The result has inputs of its own, which are not tracked.

    Every program is built through here, so this is the one place that reads deterministic mode.
    """
    inputs = [ir.placeholder_like(x.attrs[0], x, tracked=False) for x in graph.inputs]
    roots = ir.rebuild([*graph.effects, *graph.outputs], dict(zip(graph.inputs, inputs, strict=True)), _simpler)
    if torch.are_deterministic_algorithms_enabled():
        roots = ir.rebuild(roots, rewrite=in_fixed_order)
    return Graph(inputs, roots[len(graph.effects) :], list(dict.fromkeys(roots[: len(graph.effects)])))


def _simpler(node: Node) -> Node:
    if node.op in (STOP, KEPT):
        return node.inputs[0]
    if node.op is CUSTOM_RESULT:
        position: int = node.attrs[0]
        return node.inputs[0].inputs[position]
    if node.op.kind in (Kind.INPUT, Kind.OPAQUE, Kind.MARKER):
        return node
    if node.numel == 0:
        return ir.full_like(node, 0)
    if any(x.numel == 0 for x in node.inputs):
        return _without_empty_operands(node)
    if node.op.kind is Kind.REDUCE and is_short(node):
        return _written_out(node)
    if node.op.name == "sum" and (closed := closed_sum(node)) is not None:
        return closed
    if node.op.name in _ON_BOOLS and node.dtype == torch.bool:
        return PRIMITIVES[_ON_BOOLS[node.op.name]].build(*node.inputs)
    return node


def _without_empty_operands(node: Node) -> Node:
    if node.op is CONCAT:
        return ir.concat([x for x in node.inputs if x.numel], node.attrs[0])
    if node.op is SCATTER:
        return node.inputs[0]
    return ir.full_like(node, 0 if node.op in (PAD, GATHER) else identity(node.op.name, node.dtype))


def _written_out(reduction: Node) -> Node:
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
