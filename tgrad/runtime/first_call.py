"""Holds a program's first results against the eager run that it was traced from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad.frontend.tracer import Expected, WrittenParts
from tgrad.frontend.undo import bookmark
from tgrad.ir import Graph
from tgrad.ir.conditions import Facts
from tgrad.ir.updates import Transaction
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.rewrites.simplify import simplify
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.comparison import Pair, Tensors, coarsest_rounding, compare, is_affordable
from tgrad.runtime.interpreter import Interpreted, evaluate, with_strides

DURING_CAPTURE = "it would be traced during CUDA graph capture; call it once before the capture"


def checked_first_run(call: CompiledCall, externals: Sequence[Any], expected: Sequence[Expected]) -> Tensors:
    """Builds and runs the forward program. Raises Bug on a difference from `expected` that rounding cannot explain.

    Eager draws other random numbers than kernels do, so a program that draws any is held against the interpreter
    instead, if it is small enough for that to be cheap. Whatever fails, the generators are left as they were.
    Writes in place are always undone.
    """
    graph, inputs = call.trace.graph, call.inputs(externals)
    _ = call.forward.program  # a failure to build must come before any draw
    rewind = bookmark(call.trace.generators)

    def interpreted(evaluate: Callable[..., Any], *, with_checks: bool) -> Tensors:
        resume = bookmark(call.trace.generators)
        rewind()
        try:
            with contextlib.nullcontext() if call.trace.facts is None else Facts(call.trace.facts).open():
                simplified = simplify(graph if with_checks else Graph(graph.inputs, graph.outputs), call.policy)
                program = Interpreted(simplified, [Request(None, Sharing.ANY)] * len(graph.outputs), evaluate)
            return program(list(inputs))
        finally:
            resume()

    try:
        if call.trace.random:
            expected = interpreted(evaluate, with_checks=True) if is_affordable(graph) else ()
        with contextlib.closing(transaction := Transaction(commit=False)), transaction:
            results = call.results(externals)
            pairs = {at: _pair(results[at], y, call, at) for at, y in enumerate(expected) if y is not None}
        with torch.no_grad():
            compare(pairs, interpreted, coarsest_rounding(graph))
    except BaseException:
        rewind()
        raise
    return results


def _pair(got: torch.Tensor, expected: torch.Tensor | WrittenParts, call: CompiledCall, position: int) -> Pair:
    """A result and eager's, as tensors that outlast the transaction."""
    if isinstance(expected, WrittenParts):
        return expected.read(expected.parts, with_strides(got, expected.strides)), expected.values
    may_be_an_input = call.may_write_in_place and call.trace.results[position].written_input is not None
    return got.clone() if may_be_an_input else got, expected
