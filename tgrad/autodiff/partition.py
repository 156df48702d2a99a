"""Chooses which forward values the backward pass is given and which it recomputes: a minimum cut on bytes."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import torch

from tgrad import ir
from tgrad.autodiff.budget import Trade, cost_of_recomputing, operations, segment_borders, total_bytes, within_budget
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.autodiff.min_cut import SINK, SOURCE, sink_side
from tgrad.autodiff.recomputation import (
    Checkpoints,
    checkpoint_of,
    choices,
    compared_sources,
    compared_values,
    has_checkpoints,
    is_alias,
    is_repeatable,
    is_rounded_anew,
    is_summed_anew,
    shifts,
    spellings,
    unaliased,
)
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, RESULT, result
from tgrad.ir.conditions import known
from tgrad.ir.loop import loop_of
from tgrad.ir.markers import CUSTOM, KEPT, NAMED
from tgrad.ir.size import hint
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import implicit_matrices
from tgrad.rewrites.ownership import viewed_base
from tgrad.rewrites.row_regions import loss_regions
from tgrad.rewrites.simplify import is_unrolled

_PRECISION = 1 << 10  # under a budget, costs are whole multiples of this part of a byte


def choose_saved(
    forward: Graph,
    gradients: Sequence[Node],
    cotangents: Collection[Node],
    differentiated: Collection[Node],
    needs_copy: Collection[Node],
    policy: Policy,
    state: Collection[Node] = (),
) -> tuple[list[Node], Trade | None]:
    """`differentiated` are the forward values that get a cotangent. `needs_copy` may change before the backward.

    `state` are the inputs that take their memory whether they are saved or not, and so do not count against a budget.
    """
    backward_only = set(cotangents)
    nodes = ir.ancestors(gradients)
    for node in nodes:
        if any(x in backward_only for x in node.inputs):
            backward_only.add(node)
    read = {x for node in backward_only for x in node.inputs} | set(gradients)
    costs = _Costs(forward, backward_only, differentiated, needs_copy, policy)
    costs.lasting = set(state).difference(needs_copy)
    return _choose(read - backward_only, costs, forward, gradients, policy)


def choose_recomputed(
    forward: Graph,
    backward: set[Node],
    needed: set[Node],
    state: Collection[Node],
    results: Collection[Node],
    policy: Policy,
) -> tuple[set[Node], Trade | None]:
    """For a backward pass in the same program, which reads `needed`. The program's `results` are stored anyway."""
    costs = _Costs(forward, backward, set(forward.nodes), (), policy)
    costs.lasting, costs.kept = {*state, *results}, set(results)
    saved, trade = _choose(needed, costs, forward, list(backward), policy)
    # What no checkpoint or budget asks for is left to the planner's inlining.
    wanted = needed if policy.has_budget else filter(costs.is_dropped, needed)
    return set(ir.ancestors(wanted, stop_at=set(saved))).difference(saved), trade


def _choose(
    needed: set[Node], costs: _Costs, forward: Graph, gradients: Sequence[Node], policy: Policy
) -> tuple[list[Node], Trade | None]:
    costs.compared = list(compared_values(gradients))
    saved = usual = _cut_with_whole_calls(needed, costs)
    if not (policy.has_budget or has_checkpoints(forward)) or not costs.held(usual):
        return saved, None
    compared = [between for between in costs.compared if all(map(is_repeatable, between))]
    costs.shifts = [between for between in shifts(gradients) if all(map(is_repeatable, between))]
    costs.kept |= choices(forward)
    if has_checkpoints(forward):
        saved = _cut_at_checkpoints(needed, costs, Checkpoints(forward, compared), gradients)
    if policy.has_budget and costs.held(saved):
        usual = saved
        dropped = costs.dropped.union(*compared)
        sizes = {x: x.nbytes or 1 for x in costs.held(usual)}

        def cut_at(price: float, segments: int) -> list[Node]:
            costs.price, costs.pinned, costs.dropped = price, segment_borders(forward, sizes, segments), set(dropped)
            return _cut_with_whole_calls(needed, costs)

        saved = within_budget(cut_at, costs.held, usual, policy)
    again = set(ir.ancestors(needed, stop_at=set(saved))).difference(saved).intersection(forward.nodes)
    held, usual_bytes = (hint(total_bytes(costs.held(values))) for values in (saved, usual))
    budget = policy.memory_budget if policy.has_budget else None
    trade = Trade(budget, held, usual_bytes, sum(map(operations, again)), sum(map(operations, forward.nodes)))
    return saved, trade if usual_bytes else None


def _cut_at_checkpoints(
    needed: set[Node], costs: _Costs, checkpoints: Checkpoints, gradients: Sequence[Node]
) -> list[Node]:
    costs.dropped, costs.pinned = checkpoints.inside | checkpoints.compared, set(checkpoints.borders)
    saved = _cut_with_whole_calls(needed, costs)
    unread = {x for x in map(unaliased, saved) if checkpoint_of(x) and is_repeatable(x)}
    if not unread:
        return saved
    # A checkpoint's result is recomputed too, if only that checkpoint's own derivative reads it.
    for node in set(ir.ancestors(gradients, stop_at=set(saved))).difference(saved):
        if not is_alias(node):
            unread -= {x for x in map(unaliased, node.inputs) if checkpoint_of(x) != checkpoint_of(node)}
    costs.dropped |= unread
    costs.pinned |= set(saved)
    return _cut_with_whole_calls(needed, costs) if unread else saved


def _cut_with_whole_calls(needed: set[Node], costs: _Costs) -> list[Node]:
    while True:
        saved = _cut(needed, costs)
        # A second-order gradient may reach a result that the first order only read, and then needs the whole call.
        calls = {x.inputs[0] for x in saved if x.op is RESULT and x.tracked and x not in costs.differentiated}
        whole_calls = {x for call in calls | costs.loops for x in costs.read_by_derivative(call)}
        if whole_calls <= needed and not costs.keep_extremes_with_their_values(set(saved)):
            return saved
        needed = needed | whole_calls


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
        self._forward, self.differentiated = set(forward.nodes), differentiated
        self._needs_copy = {viewed_base(x) for x in needs_copy}
        self._in_memory = _operands_of_calls(forward.nodes) | {viewed_base(x) for x in forward.outputs}
        self._never_whole = {x for region in loss_regions(forward, policy) for x in region.rows if region.is_large(x)}
        self._never_whole.update(implicit_matrices(forward, policy))
        # Recomputed, these would be differentiated by the next order for a part of their cotangent.
        self._never_recomputed = {x for x in forward.nodes if has_nonlinear_rule(x) and x in differentiated}
        self._never_whole = {x for x in self._never_whole - self._never_recomputed if x.op is not KEPT}
        self._in_memory_twice = self._in_memory & _operands_of_calls(backward_only) - self._needs_copy
        self._reads: dict[Node, set[Node]] = {}
        self.loops = {x.inputs[0] for x in differentiated if x.op is RESULT and loop_of(x.inputs[0])}
        self.compared: list[set[Node]] = []
        self.shifts: list[set[Node]] = []
        self.dropped: set[Node] = set()  # never saved, like the values inside a checkpoint
        self.pinned: set[Node] = set()  # never recomputed, like those at a checkpoint's border
        self.kept: set[Node] = set()  # not recomputed for a checkpoint or a budget
        self.lasting: set[Node] = set()  # take their memory whether they are saved or not
        self.price: float | None = None  # of a saved byte, under a budget
        self._places = {node: position / len(forward.nodes) for position, node in enumerate(forward.nodes)}

    def keep_extremes_with_their_values(self, saved: set[Node]) -> bool:
        """Keeps a saved maximum from meeting values that are rounded anew. Returns whether the next cut may differ.

        The backward pass may run on other kernels, or on the interpreter. So it finds the maximum again, unless that
        takes a call, whose operands are then saved as in eager.
        """
        before = len(self.dropped), len(self.pinned)
        for between in self.compared:
            values = compared_sources(between)
            if not saved.isdisjoint(between) and is_rounded_anew(values, saved):
                if not values <= self.pinned and any(x.op is RESULT or not is_repeatable(x) for x in between):
                    self.pinned |= values
                elif all(map(is_repeatable, between)):
                    self.dropped |= between
        for between in self.shifts:
            if not saved.isdisjoint(between) and is_summed_anew(compared_sources(between), saved, self._never_whole):
                self.dropped |= between
        return before != (len(self.dropped), len(self.pinned))

    def read_by_derivative(self, call: Node) -> Collection[Node]:
        """Whichever of its results get a gradient."""
        if call not in self._reads:
            results = [result(call, position) for position in range(len(call.attrs.routine.results))]
            own = self._reads[call] = {*call.inputs, *results}
            if loop_of(call):
                slots = [ir.placeholder_like("cotangent", y, tracked=False) if y.tracked else None for y in results]
                found = call.attrs.routine.derivative(call, slots, [x.tracked for x in call.inputs])
                own.intersection_update(ir.ancestors([g for g in found if g is not None], own))
        return self._reads[call]

    def _memory(self, node: Node) -> Node:
        """The value that saving this one keeps alive."""
        *_, base = spellings(node)
        return base if base in self._in_memory or base.op.kind in (Kind.INPUT, Kind.OPAQUE) else node

    def held(self, saved: Iterable[Node]) -> set[Node]:
        return set(map(self._memory, saved)) - self.lasting

    def is_dropped(self, node: Node) -> bool:
        is_own = node in self._forward or node.op.kind is Kind.INPUT
        nodes = [node] if is_own else node.inputs
        return any((x in self.dropped or unaliased(x) in self.dropped) and unaliased(x) not in self.kept for x in nodes)

    def of_recomputing(self, node: Node) -> int:
        """Under a budget. Early layers cost a little less, since most that was saved is free when their turn comes."""
        if self.price is None or node not in self._forward:
            return 0
        lateness = 1 + self._policy.late_recomputation_cost * self._places[node]
        return round(_PRECISION * lateness * cost_of_recomputing(node, node in self._in_memory, self._policy))

    def of_saving(self, node: Node) -> float:
        """Bytes moved: a read in the backward pass, and a write unless the forward pass has to store it anyway."""
        if node.op in (LIBRARY, CUSTOM, NAMED) or node.op.kind is Kind.SOURCE or node in self._never_whole:
            return math.inf
        if self.dropped and self.is_dropped(node):
            return math.inf
        if node.op is RESULT and node.inputs[0] not in self._forward:  # each derivation makes such calls anew
            return math.inf
        if node.op is not RESULT and node.op.kind is not Kind.INPUT:
            # A saved value is an output of the forward pass, so it must have a derivative that can be recomputed.
            if node.tracked and node not in self.differentiated:
                return math.inf
            if node not in self._forward and not self._is_one_step_from_forward(node):
                return math.inf
        stored = node in self._in_memory or node.op.kind in (Kind.INPUT, Kind.OPAQUE)
        passes = 1 if stored else 2
        if node in self._needs_copy:
            passes = 3  # the copy's read and write, and the backward pass's read
        tie_break = 1 if is_alias(node) else 0  # prefer the value itself to an alias of it
        if not stored and node.dtype == torch.int32:
            tie_break += 1  # and an int64 index to its narrowed copy, which could take a launch of its own
        if self.price is None:
            return passes * node.nbytes + tie_break
        rent = self.price * sum(x.nbytes for x in self.held([node]))
        return round(_PRECISION * (passes * node.nbytes + rent)) + tie_break

    def _is_one_step_from_forward(self, node: Node) -> bool:
        near = all(x in self._forward or x.op.kind is Kind.SOURCE for x in node.inputs)
        return near and node.op.kind is Kind.ELEMENTWISE

    def must_be_saved(self, node: Node) -> bool:
        """Whether recomputing would repeat a call, a reduction or a store."""
        has_a_price = self.price is not None and node not in self.pinned and node not in self.kept
        if (has_a_price or (self.dropped and self.is_dropped(node))) and is_repeatable(node):
            return False
        if node.op is RESULT:
            return node.inputs[0] in self._forward
        if node.op.kind is Kind.INPUT or node.op is KEPT or node in self._never_recomputed:
            return True
        if node not in self._forward or math.isinf(self.of_saving(node)):
            return False
        if node in self.pinned or node in self.kept:
            return True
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
            if work := costs.of_recomputing(node):
                yield SOURCE, ("made", node), work
            for source in [SOURCE] if costs.must_be_saved(node) else node.inputs:
                yield source, ("made", node), math.inf
            if node in needed:
                yield node, SINK, math.inf

    in_backward = sink_side(edges())
    return [node for node in candidates if node in in_backward and ("made", node) not in in_backward]
