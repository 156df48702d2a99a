"""Finds the stretches of a graph in which the same ops come round again and again."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, RESULT
from tgrad.ir.loop import attributes_key
from tgrad.ir.markers import CUSTOM, STOP
from tgrad.ir.movement import VIEWS
from tgrad.ir.size import hint

_MOST_REPEATS = 4  # of a round's rarest op
_UNCUT = 1 << 60  # the weight of a tuple, which has to stay in one round with its results


class Run(NamedTuple):
    """Positions in a list of nodes. It need not end on a whole period."""

    start: int
    end: int
    period: int


def is_transparent(node: Node) -> bool:
    """Such nodes fold into their neighbours, so the first round may lack them. They are matched by their readers."""
    return node.op in VIEWS or node.op is STOP


def signature(node: Node) -> Hashable:
    """Each round may take a gradient of its own."""
    origin = node.origin and node.origin._replace(backward=bool(node.origin.backward))
    return node.op, attributes_key(node), node.shape, node.dtype, origin


def repeated_nodes(graph: Graph, fewest: int) -> tuple[list[Node], list[int]]:
    """In the order of the run, those that could belong to a loop of at least `fewest` rounds, and a number for each.

    Two have the same number if they do the same, and read the same of the values that many rounds read.
    """
    effects, variable, nodes = set(graph.effects), set(graph.inputs), []
    for node in sorted(graph.nodes, key=lambda node: node.serial):
        if node.op.kind is Kind.OPAQUE or not variable.isdisjoint(node.inputs):
            variable.add(node)
            is_effect = node in effects or (node.op is RESULT and node.inputs[0] in effects)
            nodes += [] if is_effect or is_transparent(node) else [node]
    kinds = _numbered(map(signature, nodes))
    reads = Counter((x, kind) for node, kind in zip(nodes, kinds, strict=True) for x in node.inputs if x in variable)
    shared = {x for (x, _), count in reads.items() if count >= fewest}
    bases = {*shared, *(_viewed(x) for x in shared)}
    keys = ((kind, *(x if x in shared else None for x in node.inputs)) for node, kind in zip(nodes, kinds, strict=True))
    numbers = _numbered(keys)
    counts = Counter(numbers)
    kept = [at for at, node in enumerate(nodes) if counts[numbers[at]] >= fewest - 1 and node not in bases]
    return [nodes[at] for at in kept], [numbers[at] for at in kept]


def _viewed(node: Node) -> Node:
    while is_transparent(node):
        node = node.inputs[0]
    return node


def _numbered(keys: Iterator[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def find_runs(numbers: Sequence[Hashable], fewest: int) -> list[Run]:
    """By their starts, and an outer one before those inside it."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    for at, number in enumerate(numbers):
        places[number].append(at)
    runs: dict[int, list[Run]] = defaultdict(list)  # by period
    for own in sorted(places.values(), key=len):
        for repeats in range(1, _MOST_REPEATS + 1):
            end = 0
            for first, second, last in zip(own, own[repeats:], own[repeats * (fewest - 1) :], strict=False):
                period = second - first
                if first < end or last - first != period * (fewest - 1):
                    continue
                known = (run for each, found in runs.items() if period % each == 0 for run in found)
                run = next((run for run in known if run.start <= first and last < run.end), None)
                if run is None:
                    run = _extended(numbers, first, period)
                    runs[period] += [run] * (run.end - run.start >= fewest * period)
                end = run.end - period
    return sorted(itertools.chain(*runs.values()), key=lambda run: (run.start, -run.end, run.period))


def _extended(numbers: Sequence[Hashable], at: int, period: int) -> Run:
    start, end = at, at + period
    while start and numbers[start - 1] == numbers[start - 1 + period]:
        start -= 1
    while end < len(numbers) and numbers[end] == numbers[end - period]:
        end += 1
    return Run(start, end, period)


def in_rounds(nodes: Sequence[Node], run: Run, readers: Callable[[Node], Iterator[Node]]) -> list[Sequence[Node]]:
    """Cuts a run where the fewest bytes pass from one round to the next."""
    start, end, period = run
    slack, middle = (end - start) % period, start + period
    places: Mapping[Node, int] = {node: at for at, node in enumerate(nodes[start : middle + 2 * period])}
    changes = [0] * (3 * period + 2)
    for node in nodes[start : middle + period]:
        last = max((places.get(x, 0) for x in readers(node)), default=0)
        if last > places[node]:
            weight = _UNCUT if node.op in (LIBRARY, CUSTOM) else hint(node.nbytes)
            changes[places[node] + 1] += weight
            changes[last + 1] -= weight
    crossing = list(itertools.accumulate(changes))[period : 2 * period]
    start += min(range(period), key=lambda offset: (crossing[offset], offset > slack, offset != slack))
    return [nodes[at : at + period] for at in range(start, end - period + 1, period)]
