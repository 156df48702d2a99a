"""Rolls the repeated stretches of a traced graph into loops. It comes before differentiation."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import torch

from tgrad import ir
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import EXPECT, LIBRARY, MATMUL
from tgrad.ir.indexing import GATHER, SCATTER
from tgrad.ir.loop import Refusal
from tgrad.ir.markers import CUSTOM, NAMED
from tgrad.ir.movement import CONCAT, NARROW
from tgrad.loops.builder import LoopBuilder
from tgrad.loops.columns import Column, NotALoop, Sequences, first_different, operand_columns, slice_step
from tgrad.loops.derivative import differentiable_loop
from tgrad.loops.periods import Run, find_runs, in_rounds, is_transparent, repeated_nodes
from tgrad.loops.slice_writes import without_slice_writes
from tgrad.policy import Policy

Rounds = Sequence[Sequence[Node]]
_MOST_TRIES = 8  # at one run, each without the round that spoilt the last
_INDEPENDENT = "its rounds work on tensors of their own, as an optimizer does, and are better batched"


def rolled(graph: Graph, policy: Policy) -> tuple[Graph, list[Refusal]]:
    fewest = policy.fewest_rounds
    if len(graph.nodes) < 2 * fewest:
        return graph, []
    plain = without_slice_writes(graph, policy)
    nodes, numbers = repeated_nodes(plain, fewest)
    runs = find_runs(numbers, fewest)
    if not runs and plain is graph:
        return graph, []
    roller, done, refusals = _Roller(plain, policy), 0, []
    for run in runs:
        run = run._replace(start=max(run.start, done))
        if run.end - run.start >= fewest * run.period:
            if (reason := roller.attempt(nodes, run)) is None:
                done = run.end
            elif reason != _INDEPENDENT and (origin := nodes[run.start].origin):
                refusals.append(Refusal(origin.line, (run.end - run.start) // run.period, reason))
    roots = roller.mapped([*plain.effects, *plain.outputs])
    count = len(plain.effects)
    return Graph(plain.inputs, roots[count:], roots[:count]), refusals


class _Roller:
    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.policy, self._effects, self._roots = policy, set(graph.effects), {*graph.outputs, *graph.effects}
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        self._variable = set(graph.inputs)
        for node in graph.nodes:
            for x in node.inputs:
                self._readers[x].append(node)
            if node.op.kind is Kind.OPAQUE or not self._variable.isdisjoint(node.inputs):
                self._variable.add(node)
        self._reached: dict[Node, int] = defaultdict(int)  # a bit for each result whose gradient flows to a node
        for position, y in enumerate(graph.outputs):
            self._reached[y] |= y.tracked << position
        for node in filter(self._reached.get, reversed(graph.nodes)):
            for x in node.inputs:
                self._reached[x] |= self._reached[node] * x.tracked
        self._original = set(graph.nodes)
        self._new: dict[Node, Node] = {}
        self._stacked: dict[Node, tuple[Node, int]] = {}  # the sequence that has a round's value, and its place

    def is_constant(self, node: Node) -> bool:
        return node in self._original and node not in self._variable

    def readers(self, node: Node) -> Iterator[Node]:
        """Through views. One that is a result counts as its own reader."""
        yield from [node] if node in self._roots else []
        for reader in self._readers[node]:
            yield from self.readers(reader) if is_transparent(reader) else [reader]

    def mapped(self, roots: Sequence[Node]) -> list[Node]:
        """In terms of the loops so far."""
        new = self._new
        for node in ir.ancestors(roots, _Either(new, self._stacked)):
            if node not in new:
                with ir.coming_from(node.origin):
                    if node in self._stacked:
                        new[node] = ir.select(self._stacked[node][0], 0, self._stacked[node][1])
                    else:
                        new[node] = self._rebuilt(node, [new[x] for x in node.inputs])
        return [new[root] for root in roots]

    def _rebuilt(self, node: Node, operands: Sequence[Node]) -> Node:
        if node.op is not CONCAT or len(operands) < self.policy.fewest_rounds:
            return node.with_inputs(operands)
        runs = itertools.groupby(operands, key=_way_of_slicing)
        return ir.concat(
            [x for way, run in runs for x in self._joined(tuple(run), way, node.attrs.axis)], node.attrs.axis
        )

    def _joined(self, pieces: Column, way: object, axis: int) -> Sequence[Node]:
        """The operands of a stack that are like views of successive slices, as one."""
        if way is None or len(pieces) < 3 or slice_step(tuple(map(_slice_behind, pieces))) in (None, 0):
            return pieces
        builder = LoopBuilder(len(pieces), False, self.policy, None)
        (whole,) = builder.finish({}, [Sequences(builder, False, self.policy).value(pieces, self.is_constant)]).stacked
        moved = ir.permute(whole, [*range(1, axis + 1), 0, *range(axis + 1, whole.ndim)])
        return [ir.reshape(moved, ir.resized(pieces[0].shape, axis, len(pieces) * pieces[0].shape[axis]))]

    def attempt(self, nodes: Sequence[Node], run: Run) -> str | None:
        """Gives the reason if none of it could be rolled."""
        reasons, is_rolled = [], False
        pending = [in_rounds(nodes, run, self.readers)]
        for _ in range(_MOST_TRIES):
            pending = [rounds for rounds in pending if len(rounds) >= max(self.policy.fewest_rounds - 2, 3)]
            if not pending:
                break
            rounds = pending.pop()
            try:
                self._roll(rounds)
                is_rolled = True
            except NotALoop as refusal:
                reasons.append(str(refusal))
                if refusal.round is not None:
                    pending += [rounds[refusal.round + 1 :], rounds[: refusal.round]]
        return None if is_rolled else reasons[0] if reasons else "too few of its rounds are alike"

    def _is_read_unevenly(self, column: Column, body: _Body) -> bool:
        def reached_from_outside(node: Node) -> int:
            return functools.reduce(
                operator.or_, (self._reached[x] for x in self.readers(node) if x not in body.members or x is node), 0
            )

        return (
            column[-1].tracked
            and len(set(map(reached_from_outside, column[:-1] if body.is_carried(column) else column))) > 1
        )

    def _check_gradients_reach_alike(self, columns: Sequence[Column]) -> None:
        """Zeros would flow through the rounds that eager leaves alone, and zero times an infinite slope is NaN."""
        for at in range(1, len(columns[0])):
            if any(self._reached[column[at]] != self._reached[column[at - 1]] for column in columns):
                raise NotALoop("its results' gradients reach different rounds", at)

    def _roll(self, rounds: Rounds) -> None:
        body = _Body(self, rounds)
        places = range(len(rounds))[:: -1 if body.reverse else 1]
        members, stacked, last = set(body.members), [], []
        for column in body.columns:
            readers = [at for at, x in enumerate(column) if x in self._roots or not members.issuperset(self.readers(x))]
            if not readers:
                continue
            effects = {x.op for node in column[:-1] for x in self.readers(node) if x in self._effects}
            if effects - {EXPECT} or (effects and any(map(_takes_indices, rounds[0]))):
                raise NotALoop("Python reads a value in each round, or a library call draws from one")
            if column[0].op in (LIBRARY, CUSTOM):
                raise NotALoop("one round uses another result of a call", readers[0])
            stacked += [column] if readers != [len(rounds) - 1] or not body.updates else []
            last += [column] if column not in stacked else []
        if any(self._is_read_unevenly(column, body) for column in stacked):
            self._check_gradients_reach_alike(body.columns)
        carries = [body.carry_of(column) for column in last]
        with ir.coming_from(rounds[0][-1].origin):
            found = body.builder.finish(body.updates, [body.values[column] for column in stacked])
        if body.sequences.has_copies and not body.builder.has_state:
            raise NotALoop(_INDEPENDENT)
        for column, whole in zip(stacked, found.stacked, strict=True):
            self._stacked |= {x: (whole, at) for x, at in zip(column, places, strict=True)}
        self._new |= {column[-1]: found.last[carry] for column, carry in zip(last, carries, strict=True)}


def _takes_indices(node: Node) -> bool:
    """The checks of a rolled loop come after it, too late to keep an index within its range."""
    return node.op in (GATHER, SCATTER) or (node.op is LIBRARY and any(x.dtype == torch.int64 for x in node.inputs))


class _Either:
    def __init__(self, *tables: Container[object]) -> None:
        self._first, self._second = tables

    def __contains__(self, node: object) -> bool:
        return node in self._first or node in self._second


def _slice_behind(node: Node) -> Node:
    """The first slice on the way from a value to this view of it. The node itself if there is none."""
    found = node
    while is_transparent(node):
        found, node = node if node.op is NARROW else found, node.inputs[0]
    return found


def _way_of_slicing(node: Node) -> object:
    first, steps = _slice_behind(node), []
    if first.op is not NARROW:
        return None
    while node is not first:
        steps.append((node.op, node.attrs))
        node = node.inputs[0]
    return first.inputs[0], first.attrs.axis, first.shape, steps


def _why_unlike(column: Column) -> str:
    node = column[-1]
    assert node.origin is not None
    if len({tuple(x.shape for x in (each, *each.inputs)) for each in column}) > 2:
        return "the shapes change from round to round"
    if node.op is NAMED:
        return "a gradient may be looked at in each round"
    return f"its `{node.origin.op}` differs from round to round"


class _Body:
    """One round, made from the columns of all."""

    def __init__(self, roller: _Roller, rounds: Rounds) -> None:
        self._roller, self.columns = roller, list(zip(*rounds, strict=True))
        self.members = {node: at for at, each in enumerate(rounds) for node in each}
        if any(has_nonlinear_rule(column[0]) for column in self.columns):
            raise NotALoop("it applies a custom Function whose backward is not linear")
        self._first_serial = rounds[0][0].serial
        self.reverse = self._runs_backwards()
        self.builder = differentiable_loop(len(rounds), self.reverse, roller.policy)
        self.sequences = Sequences(self.builder, self.reverse, roller.policy)
        self.values: dict[Column, Node] = {}
        self._followed: dict[Node, Column] = {}  # for each carry, the column that is one round ahead of it
        for column in self.columns:
            like = column[-1]
            read = enumerate(zip(*(node.inputs for node in column), strict=True))
            operands = [self._value(x, is_weight=at > 0 and like.op in (MATMUL, LIBRARY)) for at, x in read]
            with ir.coming_from(like.origin):
                self.values[column] = like.op.build(*operands, *like.attrs)
        self.updates = {carry: self.values[column] for carry, column in self._followed.items()}

    def _runs_backwards(self) -> bool:
        reads = (pair for column in self.columns for pair in zip(column[-2].inputs, column[-1].inputs, strict=False))
        steps = [slice_step(tuple(map(_slice_behind, self._outside(pair)))) or 0 for pair in reads]
        return sum(step < 0 for step in steps) > sum(step > 0 for step in steps)

    def _outside(self, nodes: Column) -> Column:
        return nodes if any(map(self._is_inside, nodes)) else tuple(self._roller.mapped(nodes))

    def _is_inside(self, node: Node) -> bool:
        """Whether it follows from the rounds."""
        pending = [node]
        seen = set(pending)
        while pending:
            if (x := pending.pop()) in self.members:
                return True
            if x.serial > self._first_serial:
                pending += [each for each in x.inputs if each not in seen]
                seen.update(x.inputs)
        return False

    def is_carried(self, column: Column) -> bool:
        return column in self._followed.values()

    def carry_of(self, column: Column) -> Node:
        """One whose last value is the column's."""
        carry = next((carry for carry, followed in self._followed.items() if followed == column), None)
        if carry is None:
            carry = self.builder.carry(ir.full_like(column[-1], 0), tracked=column[-1].tracked)
            self.updates[carry] = self.values[column]
        return carry

    def _value(self, column: Column, is_weight: bool = False) -> Node:
        if column not in self.values:
            self.values[column] = self._find(column, is_weight)
        return self.values[column]

    def _find(self, column: Column, is_weight: bool) -> Node:
        like = column[-1]
        if like.op in (LIBRARY, CUSTOM):
            raise NotALoop("its rounds share the results of calls")
        if not self._is_inside(like):
            if inside := [at for at, x in enumerate(column) if x is not like and self._is_inside(x)]:
                raise NotALoop("one round reads another kind of value", inside[0])
            return self.sequences.value(tuple(self._roller.mapped(column)), self._roller.is_constant, is_weight)
        if is_transparent(like) and (operands := operand_columns(column)):
            with ir.coming_from(like.origin):
                return like.op.build(self._value(operands[0]), *like.attrs)
        if self.members.keys().isdisjoint(column) and like.origin:
            raise NotALoop(_why_unlike(column), self._odd_round(column))
        lag = len(column) - 1 - self.members.get(like, len(column))
        own = next((each for each in self.columns if lag > 0 and each[-1 - lag] is like), None)
        if own is None or lag > _MOST_TRIES or column[lag:] != own[:-lag] or any(map(self._is_inside, column[:lag])):
            raise NotALoop("its rounds are not joined in the same way", self._odd_round(column))
        if column[0].shape != like.shape or column[0].dtype != like.dtype:
            raise NotALoop("the shapes change from round to round", 0)
        ahead = (*column[1:], own[-lag])
        if lag > 1:
            self._value(ahead)
        carry = self.builder.carry(self._roller.mapped(column[:1])[0], tracked=any(x.tracked for x in column))
        self._followed[carry] = ahead
        return carry

    def _odd_round(self, column: Column) -> int | None:
        def way(at: int, x: Node) -> object:
            return (x.op, x.shape, x.origin, at - self.members[x] if x in self.members else None)

        ways = [way(at, x) for at, x in enumerate(column)]
        later = first_different(ways[1:])  # the first round may read anything as its state
        return 0 if later is None else later + 1
