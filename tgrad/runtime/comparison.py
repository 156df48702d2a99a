"""Tells a wrong result from one that was only rounded differently."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.errors import Bug
from tgrad.ir import HALVES, Graph, Kind, Node
from tgrad.ir.calls import MATMUL, ValueChanged, rounds
from tgrad.ir.loop import loop_of
from tgrad.ir.size import concrete
from tgrad.ir.sources import CONST
from tgrad.rewrites.ownership import viewed_base
from tgrad.runtime.interpreter import evaluate

_TOLERANCE = 0.02  # of a result's largest magnitude
_NEGLIGIBLE = 1e-4  # of the largest gradient. A true zero, as of a bias before a softmax, comes out as noise
_NOISE_IN_ULPS = 8
_NOISY_RUNS = 8
_PIECE = 1 << 20  # elements compared at a time, which bounds the check's own memory
_INTERPRETED_ELEMENTS = 1 << 27  # over all of a graph's nodes
_ELEMENTS_PER_CALL = 4096  # take as long as starting an op
_PRODUCTS_PER_ELEMENT = 32

Tensors = Sequence[torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. It would take in the traced run, and a first run synchronises."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_affordable(graph: Graph, times: int = 1) -> bool:
    """Whether interpreting it takes a fraction of a second."""
    return times * _work(graph) <= _INTERPRETED_ELEMENTS


def _work(graph: Graph) -> int:
    def of(node: Node) -> int:
        if (loop := loop_of(node)) is not None:
            return concrete(loop.length) * _work(loop.body)
        depth = concrete(node.inputs[0].shape[-1]) if node.op is MATMUL else 0
        return max(concrete(node.numel) * (1 + depth // _PRODUCTS_PER_ELEMENT), _ELEMENTS_PER_CALL)

    return sum(map(of, graph.nodes))


def compares_saved_values(graph: Graph) -> bool:
    """Whether it looks for a saved maximum among values that it computes again, which takes the same rounding."""

    def is_saved(x: Node) -> bool:
        return viewed_base(x).op.kind is Kind.INPUT

    def compares(node: Node) -> bool:
        if (loop := loop_of(node)) is not None:
            return compares_saved_values(loop.body)
        operands = [x for x in node.inputs if x.dtype.is_floating_point and x.op is not CONST]
        return node.op.name in ("eq", "ne") and len(set(map(is_saved, operands))) > 1

    return any(map(compares, graph.nodes))


def suspicious(gradients: Mapping[int, Pair]) -> dict[int, Pair]:
    """The pairs of gradients that differ as a whole. A rounding on the other side of a kink moves single elements."""
    finite = {
        at: (torch.where(y.isfinite(), x, 0), y.nan_to_num(0, 0, 0))
        for at, (x, y) in gradients.items()
        if y.numel() and y.is_floating_point() and torch_private.is_in_memory(y) and not y.is_meta
    }
    floor = _NEGLIGIBLE * max((float(y.abs().max()) for _, y in finite.values()), default=0)

    def agree(x: torch.Tensor, y: torch.Tensor) -> bool:
        x, y = (each.to(torch.promote_types(y.dtype, torch.float32)) for each in (x, y))
        return bool((x - y).abs().max() <= floor or (x - y).norm() <= _TOLERANCE * y.norm())

    return {at: pair for at, pair in finite.items() if not agree(*pair)}


def compare(
    pairs: Mapping[int, Pair],
    interpreted: Callable[..., Tensors],
    coarsest: float,
    describe: Callable[[int], str] = "result {}".format,
    reference: str = "eager's",
) -> None:
    """Raises Bug where the first of a pair is not the second. Cancellation and steps make some results very sensitive.

    A result that also moves when the interpreter's rounding is disturbed is such a one, and is let through.
    """
    pairs = {at: (got, y) for at, (got, y) in pairs.items() if y.numel() and not y.is_meta}
    wrong = {at: count for at, pair in pairs.items() if (count := _wrong_elements(*pair))}
    if wrong:
        exact, undecided = interpreted(evaluate, with_checks=True), None
        for rounding in (*(_rounding_differently(seed, coarsest) for seed in range(_NOISY_RUNS)), _cancelling):
            try:
                noisy = interpreted(rounding, with_checks=False)
            except ValueChanged as error:  # the noise has changed the size of a selection, so this run tells nothing
                undecided = error
                continue
            wrong = {at: count for at, count in wrong.items() if 10 * _wrong_elements(noisy[at], exact[at]) < count}
            if not wrong:
                return
        if undecided is not None:
            raise undecided
    for at, count in wrong.items():
        raise Bug(
            f"its compiled {describe(at)} differed from {reference} in {count} of {pairs[at][0].numel()} elements"
        )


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
        value = evaluate(node, *operands, in_loops=noisily)
        if rounds(node):
            dtype = torch.promote_types(node.dtype, torch.float32)
            noise = torch.randn(concrete(node.shape), generator=generator, dtype=dtype, device="cpu").to(node.device)
            size = max(_NOISE_IN_ULPS * torch.finfo(node.dtype).eps, coarsest)
            if node.op.name in ("add", "sub"):  # terms that cancel exactly here may be rounded apart in eager
                terms = (abs(operands[0]) + abs(operands[1])).nan_to_num(0, 0, 0)
                return noise.mul_(size).mul_(terms).add_(value).to(node.dtype)
            return noise.mul_(size).add_(1).mul_(value).to(node.dtype)
        return value

    return noisily


def _cancelling(node: Node, *operands: Any) -> Any:
    """Sums that are lost in the rounding of their terms come out as exactly 0, which noise never gives."""
    value = evaluate(node, *operands, in_loops=_cancelling)
    if not (rounds(node) and node.op.name in ("add", "sub", "sum")):
        return value
    terms = [abs(x) for x in operands]
    total = evaluate(node, *terms) if node.op.name == "sum" else sum(terms)
    return torch.where(value.abs() < _NOISE_IN_ULPS * torch.finfo(node.dtype).eps * total, 0, value)
