"""Minimum cut by Dinic's algorithm. NetworkX has one, but importing it costs more than most compilations."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

SOURCE, SINK = "source", "sink"
_Residual = dict[Hashable, dict[Hashable, float]]


def sink_side(edges: Iterable[tuple[Hashable, Hashable, float]]) -> set[Hashable]:
    """The smallest set around SINK whose incoming edges have the least total capacity."""
    residual: _Residual = defaultdict(dict)
    for tail, head, capacity in edges:
        residual[tail][head] = capacity
        residual[head].setdefault(tail, 0)
    while SOURCE in (distance := _distances_to_sink(residual)):
        _saturate(residual, distance)
    return set(distance)


def _distances_to_sink(residual: _Residual) -> dict[Hashable, int]:
    distance: dict[Hashable, int] = {SINK: 0}
    queue: list[Hashable] = [SINK]
    for head in queue:
        for tail in residual[head]:
            if tail not in distance and residual[tail][head] > 0:
                distance[tail] = distance[head] + 1
                queue.append(tail)
    return distance


def _saturate(residual: _Residual, distance: dict[Hashable, int]) -> None:
    """Pushes flow along shortest paths until none is left."""
    onward = {
        tail: [head for head in residual[tail] if distance.get(head) == steps - 1] for tail, steps in distance.items()
    }
    path: list[Hashable] = [SOURCE]
    while path:
        tail = path[-1]
        if tail == SINK:
            hops = list(itertools.pairwise(path))
            flow = min(residual[a][b] for a, b in hops)
            if math.isinf(flow):
                raise ValueError("no cut has a finite capacity")
            for a, b in hops:
                residual[a][b] -= flow
                residual[b][a] += flow
            del path[1:]
        elif not onward[tail]:
            path.pop()
        elif residual[tail][head := onward[tail][-1]] > 0 and (head == SINK or onward[head]):
            path.append(head)
        else:
            onward[tail].pop()
