"""The derivative of a loop is a loop in the other direction, whose carries are the gradients of the first one's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from tgrad import ir
from tgrad.autodiff.reverse import backpropagate, vjp
from tgrad.ir import Kind, Node
from tgrad.ir.calls import MATMUL, RESULT, result
from tgrad.ir.loop import Loop, without_replay
from tgrad.ir.movement import VIEWS
from tgrad.loops.builder import LoopBuilder
from tgrad.policy import Policy

Gradients = list[Node | None]
_MOST_PEELED = 3


def differentiable_loop(length: int, reverse: bool, policy: Policy) -> LoopBuilder:
    return LoopBuilder(length, reverse, policy, functools.partial(_derivative, policy))


def _derivative(policy: Policy, call: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> Gradients:
    loop: Loop = call.attrs.routine
    if not loop.replayed:
        return _Backward(call, cotangents, needed, policy).gradients()
    operands = [ir.placeholder_like("operand", x, tracked=need) for x, need in zip(call.inputs, needed, strict=True)]
    results = ir.library(*without_replay(call.with_inputs(operands), loop))
    given = [(y, g) for y, g in zip(results, cotangents, strict=True) if g is not None]
    found = vjp([y for y, _ in given], [g for _, g in given], operands)
    built = iter(ir.rebuild([g for g in found if g is not None], dict(zip(operands, call.inputs, strict=True))))
    return [None if g is None else next(built) for g in found]


def is_replayed(loop: Loop, policy: Policy) -> bool:
    """Whether the backward pass computes the states again: they are large, and each step gives the same bits again."""
    updates = ir.ancestors(loop.body.outputs[: loop.carries])
    if any(x.op.kind in (Kind.REDUCE, Kind.SCAN, Kind.SCATTER) for x in updates):
        return False
    if any(x.op.kind is Kind.OPAQUE for x in loop.body.nodes):
        return False
    state = sum(x.nbytes for x in loop.body.inputs[: loop.carries])
    has_neighbours = any(x.op.kind is Kind.MOVEMENT and x.op not in VIEWS for x in updates)
    if has_neighbours and loop.length * state < policy.replayed_history_bytes:  # no block would stay in the cache
        return False
    streams = [*(loop.body.inputs[at] for at in loop.sliced), *(x for x in loop.stacked if x not in loop.body.inputs)]
    return state >= max(policy.replayed_state_bytes, policy.replayed_state_ratio * sum(x.nbytes for x in streams))


class _Backward:
    def __init__(self, call: Node, cotangents: Sequence[Node | None], needed: Sequence[bool], policy: Policy) -> None:
        self._loop: Loop = call.attrs.routine
        loop, inputs = self._loop, self._loop.body.inputs
        self._call, self._policy = call, policy
        self._carries, self._updates = inputs[: loop.carries], loop.body.outputs[: loop.carries]
        self._sources = [x for at, x in enumerate(inputs) if at < loop.carries or needed[at]]
        self._operands = dict(zip(inputs, call.inputs, strict=True))
        self._incoming = {x: g for x, g in zip(self._carries, cotangents, strict=False) if g is not None}
        stacks = zip(loop.stacked, cotangents[loop.carries :], strict=True)
        self._seeds = [(y, g) for y, g in stacks if g is not None and y.tracked]
        self._sequences = {inputs[at]: call.inputs[at] for at in loop.sliced}
        for position, y in enumerate(loop.stacked, start=loop.carries):
            if y in self._carries or y.op in (MATMUL, RESULT) or y.op.kind is Kind.REDUCE:
                self._sequences[y] = result(call, position)

    def _flows(self, incoming: Mapping[Node, Node], at_round: Callable[[Node], Node]) -> dict[Node, Node]:
        """Through the body, from the gradients of the next carries and those of this round's results."""
        pairs = [(y, incoming[x]) for x, y in zip(self._carries, self._updates, strict=True) if x in incoming]
        pairs += [(y, at_round(g)) for y, g in self._seeds]
        return backpropagate([y for y, _ in pairs], [g for _, g in pairs], self._sources)

    def _reach(self, carries: Collection[Node]) -> set[Node]:
        """The nodes that get a gradient if these carries have one. Placeholders will do for the gradients."""
        slots = {x: ir.placeholder_like("cotangent", x, tracked=False) for x in carries}
        return set(
            self._flows(slots, lambda g: ir.placeholder("cotangent", g.shape[1:], g.dtype, g.device, tracked=False))
        )

    def _steady(self) -> tuple[list[Node], bool]:
        """The carries that have a gradient in some round, and whether zeros can stand in where one has none.

        They cannot if they would flow through work that eager leaves alone, whose slope may be infinite.
        """
        carries, reaches = set(self._incoming), [self._reach(self._incoming)]
        while not carries.issuperset(found := reaches[-1].intersection(self._carries)):
            carries |= found
            reaches.append(self._reach(carries))
        later = reaches[-1] if found == carries else self._reach(found)
        idle = reaches[-1] - (reaches[0] & later)
        is_harmless = all(x.op in VIEWS or x.op.kind is Kind.INPUT or x.op.name in ("add", "sub") for x in idle)
        return [x for x in self._carries if x in carries], is_harmless

    def gradients(self) -> Gradients:
        loop, peeled = self._loop, list[Mapping[Node, Node]]()
        carries, is_steady = self._steady()
        replays = is_replayed(loop, self._policy)
        if replays and not is_steady:  # a twin of the loop gives the states, since none were saved
            twin = ir.library(loop.with_outputs(loop.body.outputs), self._call.inputs)
            self._sequences |= {
                y: x for y, x in zip(loop.stacked, twin[loop.carries :], strict=True) if y in self._carries
            }
            replays = False
        while not is_steady and len(peeled) < min(_MOST_PEELED, loop.length - 2):
            peeled.append(self._one_round(len(peeled) if loop.reverse else loop.length - 1 - len(peeled)))
            self._incoming = {x: peeled[-1][x] for x in self._carries if x in peeled[-1]}
            carries, is_steady = self._steady()
        found = self._rounds(carries, len(peeled), replays)
        return [self._joined(x, found.get(x), peeled) for x in loop.body.inputs]

    def _one_round(self, t: int) -> dict[Node, Node]:
        slots: dict[Node, Node] = {}

        def slot_for(g: Node) -> Node:
            slots[placeholder := ir.placeholder_like("cotangent", g, tracked=True)] = g
            return placeholder

        incoming = {x: slot_for(g) for x, g in self._incoming.items()}
        flows = self._flows(incoming, lambda g: slot_for(ir.select(g, 0, t)))
        values = self._operands | slots | {x: ir.select(whole, 0, t) for x, whole in self._sequences.items()}
        reached = [x for x in self._sources if x in flows]
        return dict(zip(reached, ir.rebuild([flows[x] for x in reached], values), strict=True))

    def _rounds(self, carries: Sequence[Node], peeled: int, replays: bool) -> dict[Node, Node]:
        loop, count = self._loop, self._loop.length - peeled
        builder = differentiable_loop(count, not loop.reverse, self._policy)

        def sliced(whole: Node) -> Node:
            return builder.slice(ir.narrow(whole, 0, peeled * loop.reverse, count))

        incoming = {x: builder.carry(self._incoming.get(x, ir.full_like(x, 0)), tracked=True) for x in carries}
        values = self._operands | {x: sliced(whole) for x, whole in self._sequences.items()}
        again = self._carries if replays else ()
        values |= {x: builder.carry(self._operands[x], tracked=x.tracked, is_replayed=True) for x in again}
        flows = self._flows(incoming, sliced)
        stacked = [x for x in self._sources[loop.carries :] if x in flows and x in self._sequences]
        summed = [x for x in self._sources[loop.carries :] if x in flows and x not in self._sequences]
        updates = [*(flows.get(x, ir.full_like(x, 0)) for x in carries), *self._updates[: len(again)]]
        roots = ir.rebuild([*updates, *(flows[x] for x in (*stacked, *summed))], values)
        states, rest = [*incoming.values(), *(values[x] for x in again)], roots[len(updates) :]
        found = builder.finish(dict(zip(states, roots, strict=False)), rest[: len(stacked)], rest[len(stacked) :])
        firsts = {x: found.last[incoming[x]] for x in carries if x in flows}
        return firsts | dict(zip((*stacked, *summed), (*found.stacked, *found.summed), strict=True))

    def _joined(self, x: Node, found: Node | None, peeled: Sequence[Mapping[Node, Node]]) -> Node | None:
        """The gradient of an operand, from that of the loop and those of the rounds that were taken alone."""
        terms = [flows.get(x) for flows in peeled]
        if x in self._carries or (found is None and all(term is None for term in terms)):
            return found
        if x not in self._sequences:
            return ir.cast(
                functools.reduce(Node.__add__, (ir.widen(g) for g in (found, *terms) if g is not None)), x.dtype
            )
        pieces = [ir.unsqueeze(ir.full_like(x, 0) if g is None else g, 0) for g in terms]
        pieces.append(ir.full_like(x, 0, (self._loop.length - len(terms), *x.shape)) if found is None else found)
        return ir.concat(pieces if self._loop.reverse else pieces[::-1], 0)
