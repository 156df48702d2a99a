"""Runs a graph with one torch call a node. It needs no compiler, and is the reference for the other back ends."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.ir import Graph, Node, Shape, TensorType, size
from tgrad.ir.calls import LIBRARY, ValueChanged, bindings, copied_as
from tgrad.ir.conditions import checker, due_at
from tgrad.ir.loop import Loop
from tgrad.ir.size import Symbol, Values, concrete
from tgrad.ir.strides import same_layout
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.runtime.loops import run_rounds


def other_size() -> ValueChanged:
    return ValueChanged("a result whose size depends on the values of a tensor changed its size")


def with_strides(tensor: torch.Tensor, strides: Shape) -> torch.Tensor:
    """The same values in the given layout, copied only if they are not already so."""
    if tensor.stride() == strides:
        return tensor
    if same_layout(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides).detach()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def conformed(tensor: torch.Tensor, expected: TensorType) -> torch.Tensor:
    """A library call's result, which the rest of the program takes to be of the type seen in tracing."""
    expected = concrete(expected)
    if tensor.shape != expected.shape or tensor.dtype != expected.dtype:
        raise other_size()
    return with_strides(tensor, expected.strides)


def as_operand(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    """`tensor` with the strides that eager gave a library op, whose kernels may accept no others."""
    like = concrete(like)
    if tensor.stride() == like.strides or not torch_private.is_in_memory(tensor):
        return tensor
    if same_layout(like.unexpanded_shape, tensor.stride(), like.strides):
        return tensor.as_strided(like.shape, like.strides)
    return tensor if tensor.stride() == like.strides_for_copy else copied_as(tensor, like)


def left_conditions(symbol: Symbol) -> ValueChanged:
    """What a program raises when a late symbol's value breaks one of its conditions."""
    return ValueChanged(f"{symbol.source} took the value {size.values.get()[symbol]}, which its trace does not cover")


def at_present_sizes(node: Node) -> Node:
    """A stand-in with plain numbers in its shape and attributes, for its primitive to evaluate."""
    if not size.values.get():
        return node
    plain = copy.copy(node)
    plain.shape, plain.attrs = concrete((node.shape, node.attrs))
    return plain


def evaluate(node: Node, *operands: Any, in_loops: Callable[..., Any] | None = None) -> Any:
    """`in_loops` takes its place for the nodes of a loop's body."""
    if node.op is not LIBRARY:
        return node.op.evaluate(at_present_sizes(node), *operands)
    routine = node.attrs.routine
    if isinstance(routine, Loop):
        bodies = (routine.main, routine.replay)
        programs = [Interpreted(x, [Request(None, Sharing.ANY)] * len(x.outputs), in_loops or evaluate) for x in bodies]
        return run_rounds(routine, programs, *operands)
    results = routine(*map(as_operand, operands, routine.operands))
    for symbol, (position, axis) in getattr(routine, "binds", {}).items():
        size.values.get()[symbol] = results[position].shape[axis]
    if any(x.shape != concrete(expected.shape) for x, expected in zip(results, routine.results, strict=True)):
        raise other_size()
    return results


class Interpreted:
    """A program: called with a list of inputs, which it empties so that each can be freed at its last use."""

    def __init__(self, graph: Graph, requests: Sequence[Request], evaluate: Callable[..., Any] = evaluate) -> None:
        self._graph, self._requests, self._evaluate = graph, requests, evaluate
        self._checks: dict[Symbol, Callable[[Values], bool]] = {
            symbol: checker(conditions) for symbol, conditions in due_at(graph.late_symbols).items()
        }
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
                if self._checks:
                    self._check_symbols(node, values[node])
                for x in node.inputs:
                    if self._last_reader.get(x) is node:
                        values.pop(x, None)
            return [
                _delivered(values[x], request) for x, request in zip(self._graph.outputs, self._requests, strict=True)
            ]

    def _check_symbols(self, node: Node, value: Any) -> None:
        given = size.values.get()
        for symbol, place in bindings(node).items():
            if place is None:
                given[symbol] = value
            if symbol in self._checks and not self._checks[symbol](given):
                raise left_conditions(symbol)


def _delivered(tensor: torch.Tensor, request: Request) -> torch.Tensor:
    if not torch_private.is_in_memory(tensor):
        return tensor
    if request.strides is not None and (request.is_exact or 0 in tensor.stride()):
        tensor = with_strides(tensor, concrete(request.strides))
    return tensor.detach()
