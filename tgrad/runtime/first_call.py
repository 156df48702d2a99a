"""Holds a program's first results against the eager run that it was traced from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tgrad.errors import Bug
from tgrad.frontend.tracer import Expected, WrittenParts
from tgrad.frontend.undo import bookmark
from tgrad.ir import HALVES, Graph, Kind, Node
from tgrad.ir.calls import MATMUL
from tgrad.ir.conditions import Facts
from tgrad.ir.size import concrete
from tgrad.ir.updates import Transaction
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.rewrites.simplify import simplify
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.interpreter import Interpreted, evaluate, with_strides

_TOLERANCE = 0.02  # of a result's largest magnitude
_NOISE_IN_ULPS = 8
_NOISY_RUNS = 3
_PIECE = 1 << 20  # elements compared at a time, which bounds the check's own memory
_INTERPRETED_ELEMENTS = 1 << 27  # over all of a graph's nodes

DURING_CAPTURE = "it would be traced during CUDA graph capture; call it once before the capture"

Tensors = Sequence[torch.Tensor]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. It would take in the traced run, and a first run synchronises."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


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
            is_small = sum(concrete(node.numel) for node in graph.nodes) <= _INTERPRETED_ELEMENTS
            expected = interpreted(evaluate, with_checks=True) if is_small else ()
        with Transaction(commit=False):
            results = call.results(externals)
            pairs = {at: _pair(results[at], y, call, at) for at, y in enumerate(expected) if y is not None}
        with torch.no_grad():
            compare(pairs, interpreted, coarsest_rounding(graph))
    except BaseException:
        rewind()
        raise
    return results


Pair = tuple[torch.Tensor, torch.Tensor]


def _pair(got: torch.Tensor, expected: torch.Tensor | WrittenParts, call: CompiledCall, position: int) -> Pair:
    """A result and eager's, as tensors that outlast the transaction."""
    if isinstance(expected, WrittenParts):
        return expected.read(expected.parts, with_strides(got, expected.strides)), expected.values
    may_be_an_input = call.may_write_in_place and call.trace.results[position].written_input is not None
    return got.clone() if may_be_an_input else got, expected


def compare(pairs: Mapping[int, Pair], interpreted: Callable[..., Tensors], coarsest: float) -> None:
    """Cancellation and steps make some results very sensitive.

    A result that also moves when the interpreter's rounding is disturbed is such a one, and is let through.
    """
    pairs = {at: (got, y) for at, (got, y) in pairs.items() if y.numel() and not y.is_meta}
    wrong = {at: count for at, pair in pairs.items() if (count := _wrong_elements(*pair))}
    if wrong:
        exact = interpreted(evaluate, with_checks=True)
        for seed in range(_NOISY_RUNS):
            noisy = interpreted(_rounding_differently(seed, coarsest), with_checks=False)
            wrong = {at: count for at, count in wrong.items() if 10 * _wrong_elements(noisy[at], exact[at]) < count}
    for at, count in wrong.items():
        raise Bug(f"its compiled result {at} differed from eager's in {count} of {pairs[at][0].numel()} elements")


def _pieces(x: torch.Tensor) -> Iterator[torch.Tensor]:
    if x.numel() <= _PIECE:
        yield x
    else:
        for half in x.chunk(2, next(axis for axis, size in enumerate(x.shape) if size > 1)):
            yield from _pieces(half)


def _wrong_elements(got: torch.Tensor, expected: torch.Tensor) -> int:
    pairs = list(zip(_pieces(got), _pieces(expected), strict=True))
    if got.dtype.is_floating_point:
        scale = float(torch.stack([y.nan_to_num(0, 0, 0).abs_().max() for _, y in pairs]).max())
        tolerance = _TOLERANCE * scale + torch.finfo(got.dtype).tiny
        right = [torch.isclose(x, y, rtol=0, atol=tolerance, equal_nan=True).count_nonzero() for x, y in pairs]
    else:
        right = [(x == y).count_nonzero() for x, y in pairs]
    return got.numel() - int(torch.stack(right).sum())


def coarsest_rounding(graph: Graph) -> float:
    """Given halves, eager's kernels may round to them inside too, where tgrad's keep float32."""
    return max((torch.finfo(dtype).eps for dtype in {x.dtype for x in graph.nodes} if dtype in HALVES), default=0)


def _rounding_differently(seed: int, coarsest: float) -> Callable[..., Any]:
    generator = torch.Generator().manual_seed(seed)

    def noisily(node: Node, *operands: Any) -> Any:
        value = evaluate(node, *operands)
        rounds = node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCE, Kind.SCAN) or node.op is MATMUL
        if rounds and node.dtype.is_floating_point:
            dtype = torch.promote_types(node.dtype, torch.float32)
            noise = torch.randn(concrete(node.shape), generator=generator, dtype=dtype, device="cpu").to(node.device)
            size = max(_NOISE_IN_ULPS * torch.finfo(node.dtype).eps, coarsest)
            return noise.mul_(size).add_(1).mul_(value).to(node.dtype)
        return value

    return noisily
