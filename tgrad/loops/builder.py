"""Makes a loop from a body, and leaves outside all the work that need not go round by round.

Before the loop go values that are the same in every round, and products of slices. After it go the products with
weights that no carry needs, the gradients of weights among them. Both are done for all rounds at once.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, MATMUL, RESULT
from tgrad.ir.indexing import GATHER
from tgrad.ir.loop import Loop
from tgrad.ir.movement import BROADCAST, PERMUTE, RESHAPE
from tgrad.ir.size import hint
from tgrad.ir.sources import CONST
from tgrad.lifting.batching import Batch
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import implicit_matrices

Later = Callable[[], Node]
"""A value that can be built once the loop has been."""


class Results(NamedTuple):
    last: Mapping[Node, Node]  # of each carry
    stacked: Sequence[Node]
    summed: Sequence[Node]


@dataclass(frozen=True)
class _Older(Container[Node]):
    serial: int

    def __contains__(self, node: Any) -> bool:
        return bool(node.serial < self.serial)


class LoopBuilder:
    """A body is made of the placeholders that this gives out, and of any values from outside."""

    def __init__(self, length: int, reverse: bool, policy: Policy, rule: Callable[..., Any] | None) -> None:
        self.length, self._reverse, self._policy, self._rule = length, reverse, policy, rule
        self._first: dict[Node, Node] = {}  # each carry's value in round one
        self._replayed: set[Node] = set()
        self._slices: dict[Node, Node] = {}  # by their sequences
        self._batch = Batch(length)
        self._stacked: dict[Node, None] = {}  # what the body gives in each round
        self._varying: set[Node] = set()
        self._sequential: set[Node] = set()  # those that need a carry, or a library call
        self._after: set[Node] = set()  # those of them that can wait until the loop has ended
        self._updates: dict[Node, Node] = {}
        self._last: dict[Node, Node] = {}

    @property
    def has_state(self) -> bool:
        """After `finish`: whether some round needs another."""
        return bool(self._updates)

    def carry(self, first: Node, *, tracked: bool, is_replayed: bool = False) -> Node:
        placeholder = ir.placeholder_like("state", first, tracked=tracked)
        self._first[placeholder] = first
        self._replayed.update([placeholder] * is_replayed)
        return placeholder

    def slice(self, sequence: Node) -> Node:
        if sequence.op is CONST:
            return ir.full_like(sequence, sequence.attrs.value, sequence.shape[1:])
        if sequence not in self._slices:
            self._slices[sequence] = self._batch.member_of(sequence)
        return self._slices[sequence]

    def finish(
        self, updates: Mapping[Node, Node], stacked: Sequence[Node] = (), summed: Sequence[Node] = ()
    ) -> Results:
        """`updates` has each carry's next value. The others are wanted from all rounds: stacked, or added up."""
        roots = self._with_early_products([*updates.values(), *stacked, *summed])
        self._updates = dict(zip(updates, roots, strict=False))
        stacked, summed = roots[len(updates) : len(updates) + len(stacked)], roots[len(updates) + len(stacked) :]
        nodes = self._classify(roots)
        totals = self._running_totals(nodes, [*stacked, *summed])
        for carry in totals:
            del self._updates[carry]
        self._find_late_work(nodes)
        stacks, sums = [*map(self._stack, stacked)], [*map(self._sum, [*summed, *totals.values()])]
        self._last = self._make_loop() if self._updates or self._stacked else {}
        found = [later() for later in sums]
        last = self._last | {x: self._first[x] + total for x, total in zip(totals, found[len(summed) :], strict=True)}
        return Results(last, [later() for later in stacks], found[: len(summed)])

    def _classify(self, roots: Iterable[Node]) -> list[Node]:
        """Gives the nodes that vary from round to round."""
        placeholders = {*self._first, *self._slices.values()}
        nodes = ir.ancestors(roots, _Older(min((x.serial for x in placeholders), default=1 << 62)))
        self._varying, self._sequential = set(placeholders), set(self._first)
        for node in nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.add(node)
                if node.op is LIBRARY or not self._sequential.isdisjoint(node.inputs):
                    self._sequential.add(node)
            elif node not in placeholders:
                self._batch.bind(node, node, False)
        return [node for node in nodes if node in self._varying]

    def _invariants(self, nodes: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
        return [x for x in (*(x for node in nodes for x in node.inputs), *roots) if x not in self._varying]

    def _with_early_products(self, roots: list[Node]) -> list[Node]:
        nodes = self._classify(roots)
        new = {x: x for x in self._invariants(nodes, roots)}
        early = [node for node in nodes if node.op in (MATMUL, GATHER) and node not in self._sequential]
        new |= {node: self.slice(whole) for node, whole in zip(early, self._batch.build(early), strict=True)}
        return ir.rebuild(roots, new)

    def _running_totals(self, nodes: Sequence[Node], wanted: Sequence[Node]) -> dict[Node, Node]:
        """The carries that only add up a term, such as a loss, where the term is better summed some other way."""
        reads = [*(x for node in nodes for x in node.inputs), *wanted, *self._updates.values()]
        found: dict[Node, Node] = {}
        for carry, update in self._updates.items():
            is_sum = update.op.name == "add" and carry in update.inputs and carry.dtype not in ir.HALVES
            if is_sum and carry not in self._replayed and reads.count(carry) == reads.count(update) == 1:
                term = update.inputs[update.inputs[0] is carry]
                is_narrowed = hint(term.numel) < self._state_elements or _has_product(term, self._varying)
                found |= {carry: term} if is_narrowed or term not in self._sequential else {}
        return found

    @property
    def _state_elements(self) -> int:
        return max((hint(x.numel) for x in self._first), default=0)

    def _find_late_work(self, nodes: Sequence[Node]) -> None:
        """That includes what follows a sum over the rows, so that rows can be worked on apart."""
        calls = [node for node in nodes if node.op is LIBRARY]
        inside = set(ir.ancestors([*self._updates.values(), *calls], _Older(min((x.serial for x in nodes), default=0))))

        def sums_rows(x: Node) -> bool:
            return (
                x.op.kind is Kind.REDUCE and x not in inside and x in self._sequential and x.attrs.axes != (x.ndim - 1,)
            )

        for node in (x for x in nodes if x not in inside and x in self._sequential and x.op is not RESULT):
            has_weight = node.op is MATMUL and not self._varying.issuperset(node.inputs[:2])
            if has_weight or any(x in self._after or sums_rows(x) for x in node.inputs):
                self._after.add(node)

    def _stack(self, node: Node) -> Later:
        pending, seen = [node], {node}
        while pending:
            x = pending.pop()
            if x in self._after or (x in self._sequential and x.op in (RESHAPE, PERMUTE, BROADCAST)):
                pending += [each for each in x.inputs if each not in seen]
                seen.update(x.inputs)
            elif x in self._sequential:
                self._stacked[x] = None
        return lambda: ir.broadcast(self._batch.build([node])[0], (self.length, *node.shape))

    def _sum(self, term: Node) -> Later:
        """In float32 at least."""
        if term.op is MATMUL and term.ndim == 2 and self._varying.issuperset(term.inputs) and len(term.inputs) == 2:
            left, right = map(self._stack, term.inputs)
            return lambda: ir.widen(
                ir.matmul(ir.swap_axes(_as_rows(ir.swap_axes(left(), 1, 2)), 0, 1), _as_rows(right()))
            )
        is_small_sum = term.op.name == "sum" and hint(term.inputs[0].numel) <= self._state_elements
        is_linear = term.op in (RESHAPE, PERMUTE) or term.op.name == "neg" or is_small_sum
        if term in self._sequential and (
            is_linear or (term.op.name == "cast" and term.inputs[0].dtype.is_floating_point)
        ):
            inner = self._sum(term.inputs[0])
            if term.op.name == "cast":
                return lambda: ir.cast(inner(), ir.widen(term).dtype)
            return lambda: term.op.build(inner(), *term.attrs)
        if term.op.name == "add" and (_has_product(term, self._varying) or hint(term.numel) < self._state_elements):
            first, second = map(self._sum, term.inputs)
            return lambda: first() + second()
        if term in self._after or term not in self._sequential or term.op.kind is Kind.REDUCE:
            whole = self._stack(term)
            return lambda: ir.squeeze(ir.reduce_sum(ir.widen(whole()), [0]), [0])
        total = self.carry(ir.full_like(ir.widen(term), 0), tracked=term.tracked)
        self._updates[total] = total + ir.widen(term)
        return lambda: self._last[total]

    def _make_loop(self) -> dict[Node, Node]:
        carries = sorted(self._updates, key=self._replayed.__contains__)
        own = [x for x in carries if x not in self._replayed]
        updates, wanted = [self._updates[x] for x in carries], list(self._stacked)
        nodes = self._classify([*updates, *wanted])
        used = set(nodes)
        slices = {sequence: x for sequence, x in self._slices.items() if x in used}
        read = self._invariants(nodes, [*updates, *wanted])
        cores = (x.inputs[0] if x.op is BROADCAST else x for x in read if x.op is not CONST)
        invariants = {x: ir.placeholder_like("weight", x, tracked=x.tracked) for x in dict.fromkeys(cores)}
        inputs = [*carries, *slices.values(), *invariants.values()]
        outputs = ir.rebuild([*updates, *wanted], invariants)
        if self._rule is not None:
            outputs += _for_the_derivative(Graph(inputs, outputs), len(carries), self._policy)
        loop = Loop(
            Graph(inputs, outputs),
            self.length,
            len(own),
            len(slices),
            self._reverse,
            len(carries) - len(own),
            self._rule,
        )
        results = ir.library(loop, [*(self._first[x] for x in carries), *slices, *invariants])
        for x, result in zip(wanted, results[len(own) :], strict=False):
            self._batch.bind(x, result if x.tracked else ir.stop_gradient(result), True)
        return {x: y if self._updates[x].tracked else ir.stop_gradient(y) for x, y in zip(own, results, strict=False)}


def _as_rows(x: Node) -> Node:
    return ir.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))


def _has_product(term: Node, varying: Container[Node]) -> bool:
    pending = [term]
    while pending:
        if (x := pending.pop()).op is MATMUL:
            return True
        if x in varying and (x.op in (RESHAPE, PERMUTE) or x.op.name in ("add", "cast")):
            pending += x.inputs
    return False


def _for_the_derivative(body: Graph, states: int, policy: Policy) -> list[Node]:
    """More values to stack: each round's state, and what is costly to compute again. Most turn out not to be read."""
    implicit = implicit_matrices(body, policy)
    costly = [x for x in body.nodes if x.op in (MATMUL, RESULT) and x not in implicit]
    state = max((hint(x.numel) for x in body.inputs[:states]), default=0)
    reductions = (x for x in ir.ancestors(body.outputs[:states]) if x.op.kind is Kind.REDUCE)
    costly += [x for x in reductions if hint(x.numel) <= state <= hint(x.inputs[0].numel) // policy.small_share]
    inner_loops = {x for x in costly if x.op is RESULT and isinstance(x.inputs[0].attrs.routine, Loop)}
    return [x for x in (*body.inputs[:states], *costly) if x not in body.outputs[states:] and x not in inner_loops]
