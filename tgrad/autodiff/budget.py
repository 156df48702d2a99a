"""Meets a memory budget: puts a price on each saved byte, and finds the lowest at which the minimum cut fits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from tgrad.autodiff.recomputation import is_alias, unaliased
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, MATMUL
from tgrad.ir.conditions import decide
from tgrad.ir.markers import CUSTOM
from tgrad.ir.size import hint, symbols_in
from tgrad.policy import Policy

_LOWEST_PRICE, _HIGHEST_PRICE = 2.0**-4, 2.0**40  # of a saved byte, in bytes moved
_SEARCH_STEPS = 16
_CLOSE_ENOUGH = 0.98  # of the budget


class Trade(NamedTuple):
    """What checkpoints or a memory budget make of one backward pass. Parameters and other state do not count."""

    budget: float | None
    held: int  # bytes
    usual: int  # without the budget, or if there is none, without the checkpoints
    repeated_operations: int  # of products, convolutions and attention
    operations: int  # of those in the forward pass

    @property
    def share(self) -> float:
        """Rounded up, so that it can be met as a budget."""
        return -(-1000 * self.held // self.usual) / 1000

    @property
    def is_over_budget(self) -> bool:
        return self.budget is not None and self.held > _exactly(self.budget) * self.usual


def _exactly(share: float) -> Fraction:
    return Fraction(share).limit_denominator(10**6)


def operations(node: Node) -> int:
    """The floating-point operations of a product, a convolution or attention. 0 for any other node."""
    if node.op is MATMUL:
        return 2 * hint(node.numel) * hint(node.inputs[0].shape[-1])
    name = node.attrs.routine.name if node.op is LIBRARY else ""
    if name == "convolution":
        weight, output = node.inputs[min(1, len(node.inputs) - 1)], node.attrs.routine.results[0]
        return 2 * hint(math.prod(output.shape)) * hint(math.prod(weight.shape[1:]))
    if "scaled_dot_product" in name and node.inputs[0].ndim > 1:
        query, key = node.inputs[0], node.inputs[min(1, len(node.inputs) - 1)]
        return 4 * hint(query.numel) * hint(key.shape[-2])
    return 0


def cost_of_recomputing(node: Node, is_stored: bool, policy: Policy) -> float:
    """In bytes moved, or in what takes as long."""
    if node.op in (MATMUL, LIBRARY):
        results = node.attrs.routine.results if node.op is LIBRARY else [node]
        written = sum(hint(math.prod(x.shape)) * x.dtype.itemsize for x in results)
        moved = written + sum(x.nbytes for x in node.inputs)
        if count := operations(node):
            return moved + count / policy.operations_per_byte
        return moved * policy.library_passes
    if node.op.kind in (Kind.REDUCE, Kind.SCAN, Kind.SCATTER):
        return max(node.nbytes, node.inputs[0].nbytes)
    fused = node.nbytes / policy.fused_ops_per_pass if node.op.kind is Kind.ELEMENTWISE else 0
    return fused + (2 * node.nbytes if is_stored and node.op.kind is not Kind.OPAQUE else 0)


def segment_borders(forward: Graph, saved: Mapping[Node, int], count: int) -> set[Node]:
    """The values that cross from one to the next of `count` segments, which hold about equal parts of `saved`.

    Each border lies where the fewest bytes are alive, which in a residual network is between its blocks.
    """
    nodes = sorted(forward.nodes, key=lambda node: node.serial)
    last_read = {unaliased(x): at for at, node in enumerate(nodes) if not is_alias(node) for x in node.inputs}
    lives = {x: range(at, last_read.get(x, 0)) for at, x in enumerate(nodes) if x.tracked and x.inputs}
    changes, total = [0] * len(nodes), sum(saved.values())
    for node, life in lives.items():
        if life:
            weight = total if node.op in (LIBRARY, CUSTOM) else node.nbytes  # a tuple cannot be saved
            changes[life.start] += weight
            changes[life.stop] -= weight
    alive = list(itertools.accumulate(changes))
    passed = list(itertools.accumulate(count * saved.get(node, 0) / total for node in nodes))
    windows = itertools.groupby(range(len(nodes)), key=lambda at: round(passed[at]))
    places = [
        min(window, key=lambda at: (alive[at], abs(passed[at] - number)))
        for number, window in windows
        if 0 < number < count
    ]
    return {node for node, life in lives.items() if any(at in life for at in places)}


def total_bytes(values: Iterable[Node]) -> int:
    """Symbolic where their sizes are."""
    return sum(x.numel * x.dtype.itemsize for x in values)


def within_budget(
    cut_at: Callable[[float, int], list[Node]],
    held: Callable[[Sequence[Node]], Collection[Node]],
    usual: Sequence[Node],
    policy: Policy,
) -> list[Node]:
    """The values to save, or if the budget cannot be met, those that come closest.

    `cut_at(price, segments)` saves less as the price rises, and recomputes nothing across a segment's border. Without
    segments, a cheap chain such as a residual stream would be recomputed whole, and the peak would be no lower.
    `held` gives the tensors that saved values keep alive.
    """
    assert policy.memory_budget is not None
    share, usual_bytes = _exactly(policy.memory_budget), total_bytes(held(usual))

    def size(saved: Sequence[Node]) -> int:
        return hint(total_bytes(held(saved)))

    limit = share * hint(usual_bytes)
    best = cut_at(_HIGHEST_PRICE, 1)
    if size(best) > limit:
        return min(best, list(usual), key=size)
    aim = max(float(limit) * policy.budget_at_symbolic_sizes, size(best)) if symbols_in(usual_bytes) else limit
    segments, most = 1, math.ceil(policy.segments_in_a_budget / share) if share else 1
    count = most
    while segments < most:  # bisects for as many as fit
        if size(saved := cut_at(_HIGHEST_PRICE, count)) > aim:
            most = count - 1
        else:
            best, segments = saved, count
        count = (segments + most + 1) // 2
    low, high = _LOWEST_PRICE, _HIGHEST_PRICE
    for _ in range(_SEARCH_STEPS):
        if size(best) >= _CLOSE_ENOUGH * aim:
            break
        price = math.sqrt(low * high)
        if size(saved := cut_at(price, segments)) > aim:
            low = price
        else:
            best, high = saved, price
    excess = total_bytes(held(best)) * share.denominator - usual_bytes * share.numerator
    if not any(symbol.is_late for symbol in symbols_in(excess)):
        decide(excess, "<=", 0)  # at sizes where this fails, the choice is made again
    return best
