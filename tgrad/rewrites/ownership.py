"""Copies the outputs that must not share memory with an input or with each other."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tgrad.ir import Graph, Node, Shape
from tgrad.ir.calls import RESULT
from tgrad.ir.elementwise import REQUIRE
from tgrad.ir.markers import NAMED, STOP, copy
from tgrad.ir.movement import BROADCAST, VIEWS
from tgrad.ir.updates import InPlace


class Sharing(enum.Enum):
    NONE = enum.auto()  # the caller may change it in place
    WITH_SAVED = enum.auto()  # the caller's alone, but the backward pass may keep it
    GRADIENT = enum.auto()  # as NONE, but at any strides under which no two elements share memory
    WRITE_BACK = enum.auto()  # an input's new value: copied into it after the call, unless it is there already
    ANY = enum.auto()  # only ever read, as saved values are


class Request(NamedTuple):
    """How an output is wanted."""

    strides: Shape | None
    sharing: Sharing
    name: str = ""  # for generated source
    written_input: int | None = None

    @property
    def is_exact(self) -> bool:
        """Otherwise the strides are only a preference."""
        return self.sharing in (Sharing.NONE, Sharing.WITH_SAVED, Sharing.WRITE_BACK)


def viewed_base(node: Node) -> Node:
    while node.op in VIEWS or node.op is NAMED:
        node = node.inputs[0]
    return node


def memory_of(node: Node) -> Node:
    """The node whose memory this one may be a view of, in a program."""
    while node.op in VIEWS or node.op in (NAMED, REQUIRE, STOP) or is_written_input(node):
        node = node.inputs[0].inputs[0] if node.op is RESULT else node.inputs[0]
    return node


def is_written_input(node: Node) -> bool:
    """Whether the node is an input as a write in place has left it."""
    routine = node.inputs[0].attrs.routine if node.op is RESULT else None
    return isinstance(routine, InPlace) and routine.into_input


def _repeats_elements(node: Node) -> bool:
    while node.op in VIEWS and node.op is not BROADCAST:
        node = node.inputs[0]
    return node.op is BROADCAST


def separate(graph: Graph, requests: Sequence[Request], volatile_inputs: Collection[int]) -> Graph:
    """`volatile_inputs` may change after the call, so nothing may alias them. The caller's outputs come first."""
    taken = set(graph.inputs)
    private = {graph.inputs[position] for position in volatile_inputs}
    outputs = []
    for position, (node, request) in enumerate(zip(graph.outputs, requests, strict=True)):
        is_shared = memory_of(node) in (private if request.sharing is Sharing.ANY else taken)
        if request.sharing is Sharing.WRITE_BACK and is_written_input(node):
            is_shared = memory_of(node) is not graph.inputs[request.written_input or 0]
        if is_shared or (request.sharing is Sharing.GRADIENT and _repeats_elements(node)):
            node = copy(node, position)
        taken.add(memory_of(node))
        if request.sharing is Sharing.NONE:
            private.add(memory_of(node))
        outputs.append(node)
    return Graph(graph.inputs, outputs, graph.effects)
