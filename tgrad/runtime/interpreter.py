"""Runs a graph with one torch call a node. It needs no compiler, and is the reference for the other back ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.ir import Graph, Node, Shape, TensorType
from tgrad.ir.calls import LIBRARY, ValueChanged, copied_as
from tgrad.ir.strides import same_layout
from tgrad.rewrites.ownership import Request


def with_strides(tensor: torch.Tensor, strides: Shape) -> torch.Tensor:
    """The same values in the given layout, copied only if they are not already so."""
    if tensor.stride() == strides:
        return tensor
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def conformed(tensor: torch.Tensor, expected: TensorType) -> torch.Tensor:
    """A library call's result, which the rest of the program takes to be of the type seen in tracing."""
    if tensor.shape != expected.shape or tensor.dtype != expected.dtype:
        raise ValueChanged("a result whose size depends on the values of a tensor changed its size")
    return with_strides(tensor, expected.strides)


def as_operand(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    """`tensor` with the strides that eager gave a library op, whose kernels may accept no others."""
    if tensor.stride() == like.strides or not torch_private.is_in_memory(tensor):
        return tensor
    if same_layout(like.unexpanded_shape, tensor.stride(), like.strides):
        return tensor.as_strided(like.shape, like.strides)
    return tensor if tensor.stride() == like.strides_for_copy else copied_as(tensor, like)


def evaluate(node: Node, *operands: Any) -> Any:
    if node.op is not LIBRARY:
        return node.op.evaluate(node, *operands)
    routine = node.attrs.routine
    results = routine(*map(as_operand, operands, routine.operands))
    if any(tensor.shape != expected.shape for tensor, expected in zip(results, routine.results, strict=True)):
        raise ValueChanged("a result whose size depends on the values of a tensor changed its size")
    return results


class Interpreted:
    """A program: called with a list of inputs, which it empties so that each can be freed at its last use."""

    def __init__(self, graph: Graph, requests: Sequence[Request], evaluate: Callable[..., Any] = evaluate) -> None:
        self._graph, self._requests, self._evaluate = graph, requests, evaluate
        inputs = set(graph.inputs)
        self._order = [node for node in graph.nodes if node not in inputs]
        self._last_reader = {x: node for node in self._order for x in node.inputs}
        for output in graph.outputs:
            self._last_reader.pop(output, None)

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        values: dict[Node, Any] = dict(zip(self._graph.inputs, inputs, strict=True))
        inputs.clear()
        with torch.no_grad(), torch_private.without_autocast():
            for node in self._order:
                values[node] = self._evaluate(node, *(values[x] for x in node.inputs))
                for x in node.inputs:
                    if self._last_reader.get(x) is node:
                        values.pop(x, None)
            return [
                _delivered(values[x], request) for x, request in zip(self._graph.outputs, self._requests, strict=True)
            ]


def _delivered(tensor: torch.Tensor, request: Request) -> torch.Tensor:
    if not torch_private.is_in_memory(tensor):
        return tensor
    if request.strides is not None and (request.is_exact or 0 in tensor.stride()):
        tensor = with_strides(tensor, request.strides)
    return tensor.detach()
