"""Copies the outputs that must not share memory with an input or with each other."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tgrad.ir import Graph, Node, Shape
from tgrad.ir.elementwise import REQUIRE
from tgrad.ir.markers import copy
from tgrad.ir.movement import VIEWS


class Sharing(enum.Enum):
    NONE = enum.auto()  # the caller may change it in place
    WITH_SAVED = enum.auto()  # the caller's alone, but the backward pass may keep it
    ANY = enum.auto()  # only ever read: saved values and gradients


class Request(NamedTuple):
    """How an output is wanted. Under Sharing.ANY the strides are only a preference."""

    strides: Shape | None
    sharing: Sharing
    name: str = ""  # for generated source


def viewed_base(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def _memory_of(node: Node) -> Node:
    while node.op in VIEWS or node.op is REQUIRE:
        node = node.inputs[0]
    return node


def separate(graph: Graph, requests: Sequence[Request], volatile_inputs: Collection[int]) -> Graph:
    """`volatile_inputs` may change after the call, so nothing may alias them. The caller's outputs come first."""
    taken = set(graph.inputs)
    private = {graph.inputs[position] for position in volatile_inputs}
    outputs = []
    for position, (node, request) in enumerate(zip(graph.outputs, requests, strict=True)):
        if _memory_of(node) in (private if request.sharing is Sharing.ANY else taken):
            node = copy(node, position)
        taken.add(_memory_of(node))
        if request.sharing is Sharing.NONE:
            private.add(_memory_of(node))
        outputs.append(node)
    return Graph(graph.inputs, outputs, graph.checks)
