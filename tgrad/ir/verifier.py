"""Checks that a graph is well formed."""

from __future__ import annotations

from typing import Any

from tgrad.ir.calls import EXPECT, LIBRARY, MEASURE, RESULT
from tgrad.ir.elementwise import DTYPES
from tgrad.ir.graph import Graph
from tgrad.ir.loop import loop_of
from tgrad.ir.markers import COPY, CUSTOM, CUSTOM_RESULT
from tgrad.ir.node import Kind, Node
from tgrad.ir.sources import INPUT

_READERS_OF_TUPLES = {LIBRARY: RESULT, CUSTOM: CUSTOM_RESULT}


class InvalidGraph(Exception):
    pass


def _fault(node: Node, inputs: set[Node]) -> str | None:
    if node.op is INPUT:
        return None if node in inputs else "is not among the graph's inputs"
    computes = node.op.kind not in (Kind.OPAQUE, Kind.MARKER, Kind.SOURCE) and node.op is not COPY
    if computes and any(x.dtype not in DTYPES for x in (node, *node.inputs)):
        return "has a dtype that kernels do not support"
    if any(_READERS_OF_TUPLES.get(x.op, node.op) is not node.op for x in node.inputs):
        return "reads a tuple as if it were a tensor"
    if node.op.kind not in (Kind.OPAQUE, Kind.MARKER) and any(x.device != node.device for x in node.inputs):
        return "has operands on several devices"
    if node.op.kind is Kind.ELEMENTWISE and any(x.shape != node.shape for x in node.inputs):
        return "has operands of several shapes"
    if (loop := loop_of(node)) is not None:
        verify(loop.body)
        states = zip(loop.body.inputs[: loop.states], loop.body.outputs, strict=False)
        pairs: list[tuple[Any, Any]] = [*states, *zip(node.inputs, loop.operands, strict=True)]
        if any(len(a.shape) != len(b.shape) or a.dtype != b.dtype for a, b in pairs):
            return "has an operand or a next state of another type than its body takes"
    try:
        rebuilt = node.op.build(*node.inputs, *node.attrs)
    except (TypeError, ValueError) as error:
        return f"breaks its type rule: {error}"
    return None if (rebuilt.shape, rebuilt.dtype) == (node.shape, node.dtype) else f"should have the type of {rebuilt}"


def verify(graph: Graph) -> None:
    """Raises InvalidGraph, naming the first node at fault."""
    if any(x.op is not INPUT for x in graph.inputs) or any(
        x.op not in (EXPECT, MEASURE, LIBRARY) for x in graph.effects
    ):
        raise InvalidGraph("inputs must be placeholders, and effects must be checks, measurements or library calls")
    inputs = set(graph.inputs)
    for node in graph.nodes:
        if fault := _fault(node, inputs):
            raise InvalidGraph(f"{node}{f' from {node.origin.line}' if node.origin else ''} {fault}")
