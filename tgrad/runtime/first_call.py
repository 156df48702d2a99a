"""Holds a program's first results against the eager run that it was traced from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tgrad.errors import Unsupported
from tgrad.ir import Graph, Kind, Node
from tgrad.passes.ownership import Request, Sharing
from tgrad.passes.simplify import simplify
from tgrad.runtime.interpreter import Interpreted, evaluate

_TOLERANCE = 0.02
_NOISE_IN_ULPS = 8
_NOISY_RUNS = 3


def _wrong_elements(got: torch.Tensor, expected: torch.Tensor) -> int:
    if not got.dtype.is_floating_point:
        return int((got != expected).sum())
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    close = torch.isclose(got, expected, rtol=0, atol=_TOLERANCE * scale + torch.finfo(got.dtype).tiny, equal_nan=True)
    return got.numel() - int(close.sum())


def _rounded_differently(graph: Graph, inputs: Sequence[torch.Tensor], seed: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def noisily(node: Node, *operands: Any) -> Any:
        value = evaluate(node, *operands)
        if node.dtype.is_floating_point and node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCE) or node.op.name == "matmul":
            noise = torch.randn(node.shape, generator=generator, dtype=torch.float64, device="cpu").to(node.device)
            return (value * (1 + _NOISE_IN_ULPS * torch.finfo(node.dtype).eps * noise)).to(node.dtype)
        return value

    unchecked = simplify(Graph(graph.inputs, graph.outputs))
    return Interpreted(unchecked, [Request(None, Sharing.ANY)] * len(graph.outputs), noisily)(list(inputs))


def check_first_call(
    graph: Graph, inputs: Sequence[torch.Tensor], got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor | None]
) -> None:
    """Raises Unsupported on a difference that rounding cannot explain.

    Cancellation and steps make some results very sensitive. A result that also moves when the interpreter's rounding
    is disturbed is such a one, and is let through.
    """
    with torch.no_grad():
        pairs = {at: (got[at], y) for at, y in enumerate(expected) if y is not None and y.numel() and not y.is_meta}
        wrong = {
            at: count for at, pair in pairs.items() if not torch.equal(*pair) and (count := _wrong_elements(*pair))
        }
        if not wrong:
            return
        exact = Interpreted(simplify(graph), [Request(None, Sharing.ANY)] * len(graph.outputs))(list(inputs))
        for seed in range(_NOISY_RUNS):
            noisy = _rounded_differently(graph, inputs, seed)
            wrong = {at: count for at, count in wrong.items() if 10 * _wrong_elements(noisy[at], exact[at]) < count}
    for at, count in wrong.items():
        raise Unsupported(
            f"its compiled result {at} differed from eager's in {count} of {got[at].numel()} elements, "
            "which is a bug in tgrad"
        )
