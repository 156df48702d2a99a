"""Chooses which forward values the backward pass is given and which it recomputes: a minimum cut on bytes."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import torch

from tgrad import ir
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.autodiff.min_cut import SINK, SOURCE, sink_side
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, RESULT, result
from tgrad.ir.conditions import known
from tgrad.ir.markers import CUSTOM, KEPT, NAMED, STOP
from tgrad.ir.movement import VIEWS
from tgrad.policy import Policy
from tgrad.rewrites.ownership import viewed_base
from tgrad.rewrites.row_regions import loss_regions
from tgrad.rewrites.simplify import is_unrolled


def choose_saved(
    forward: Graph,
    gradients: Sequence[Node],
    cotangents: Collection[Node],
    differentiated: Collection[Node],
    needs_copy: Collection[Node],
    policy: Policy,
) -> list[Node]:
    """`differentiated` are the forward values that get a cotangent. `needs_copy` may change before the backward."""
    backward_only = set(cotangents)
    nodes = ir.ancestors(gradients)
    for node in nodes:
        if any(x in backward_only for x in node.inputs):
            backward_only.add(node)
    read = {x for node in backward_only for x in node.inputs} | set(gradients)
    costs = _Costs(forward, backward_only, differentiated, needs_copy, policy)
    needed = read - backward_only
    while True:
        saved = _cut(needed, costs)
        # A second-order gradient may reach a result that the first order only read, and then needs the whole call.
        calls = {x.inputs[0] for x in saved if x.op is RESULT and x.tracked and x not in differentiated}
        whole_calls = {x for call in calls for x in (*call.inputs, *_results(call))}
        if whole_calls <= needed:
            return saved
        needed |= whole_calls


def _results(call: Node) -> list[Node]:
    return [result(call, position) for position in range(len(call.attrs.routine.results))]


def _operands_of_calls(nodes: Iterable[Node]) -> set[Node]:
    return {viewed_base(x) for node in nodes if node.op.kind is Kind.OPAQUE for x in node.inputs}


class _Costs:
    def __init__(
        self,
        forward: Graph,
        backward_only: set[Node],
        differentiated: Collection[Node],
        needs_copy: Collection[Node],
        policy: Policy,
    ) -> None:
        self._policy = policy
        self._forward, self._differentiated = set(forward.nodes), differentiated
        self._needs_copy = {viewed_base(x) for x in needs_copy}
        self._in_memory = _operands_of_calls(forward.nodes) | {viewed_base(x) for x in forward.outputs}
        self._never_whole = {x for region in loss_regions(forward, policy) for x in region.rows if region.is_large(x)}
        # Recomputed, these would be differentiated by the next order for a part of their cotangent.
        self._never_recomputed = {x for x in forward.nodes if has_nonlinear_rule(x) and x in differentiated}
        self._never_whole -= self._never_recomputed
        self._in_memory_twice = self._in_memory & _operands_of_calls(backward_only) - self._needs_copy

    def of_saving(self, node: Node) -> float:
        """Bytes moved: a read in the backward pass, and a write unless the forward pass has to store it anyway."""
        if node.op in (LIBRARY, CUSTOM, NAMED) or node.op.kind is Kind.SOURCE or node in self._never_whole:
            return math.inf
        if node.op is RESULT and node.inputs[0] not in self._forward:  # each derivation makes such calls anew
            return math.inf
        if node.op is not RESULT and node.op.kind is not Kind.INPUT:
            # A saved value is an output of the forward pass, so it must have a derivative that can be recomputed.
            if node.tracked and node not in self._differentiated:
                return math.inf
            if node not in self._forward and not self._is_one_step_from_forward(node):
                return math.inf
        stored = node in self._in_memory or node.op.kind in (Kind.INPUT, Kind.OPAQUE)
        passes = 1 if stored else 2
        if node in self._needs_copy:
            passes = 3  # the copy's read and write, and the backward pass's read
        tie_break = 1 if node.op in VIEWS or node.op is STOP else 0  # prefer the value itself to an alias of it
        if not stored and node.dtype == torch.int32:
            tie_break += 1  # and an int64 index to its narrowed copy, which could take a launch of its own
        return passes * node.nbytes + tie_break

    def _is_one_step_from_forward(self, node: Node) -> bool:
        near = all(x in self._forward or x.op.kind is Kind.SOURCE for x in node.inputs)
        return near and node.op.kind is Kind.ELEMENTWISE

    def must_be_saved(self, node: Node) -> bool:
        """Whether recomputing would repeat a call, a reduction or a store."""
        if node.op is RESULT:
            return node.inputs[0] in self._forward
        if node.op.kind is Kind.INPUT or node.op is KEPT or node in self._never_recomputed:
            return True
        if node not in self._forward or math.isinf(self.of_saving(node)):
            return False
        if node.op.kind is Kind.REDUCE:
            return not is_unrolled(node, self._policy)
        if node.op.kind is Kind.SCAN and not known(node.shape[node.attrs.axis], "<=", self._policy.short_scan):
            return True
        return node.op.kind in (Kind.OPAQUE, Kind.SCATTER) or node in self._in_memory_twice

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and self.must_be_saved(node)


def _cut(needed: set[Node], costs: _Costs) -> list[Node]:
    candidates = ir.ancestors(needed, stop_at=costs)

    def edges() -> Iterator[tuple[Hashable, Hashable, float]]:
        for node in candidates:
            yield ("made", node), node, costs.of_saving(node)
            for source in [SOURCE] if costs.must_be_saved(node) else node.inputs:
                yield source, ("made", node), math.inf
            if node in needed:
                yield node, SINK, math.inf

    in_backward = sink_side(edges())
    return [node for node in candidates if node in in_backward and ("made", node) not in in_backward]
