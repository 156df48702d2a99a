"""Splits a graph at the results that feed another, so that every transform sees the path between the two."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from tgrad import ir
from tgrad.autodiff.differentiable import Differentiable, Result
from tgrad.errors import Unsupported
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import RESULT
from tgrad.ir.markers import CUSTOM_RESULT
from tgrad.ir.strides import dense_strides


class Segment(NamedTuple):
    """Values are named by the whole graph's nodes, and its results by their positions."""

    source: Differentiable
    reads: Sequence[Node]
    gives: Sequence[Node | int]


def segments(source: Differentiable) -> list[Segment]:
    """In running order. Each but the last ends in a cut."""
    graph, results = source.graph, source.results
    if any(cut.result is None or results[cut.result].node is not cut.node for cut in source.cuts):
        raise Unsupported("it returns a view that it goes on computing with, under a transform")
    if not source.cuts:
        return [Segment(source, graph.inputs, range(len(results)))]
    ends = sorted(cut.node.serial for cut in source.cuts)
    places: dict[Node, int] = dict.fromkeys(graph.inputs, -1)  # a constant has none, and is built by each reader
    for node in graph.nodes:
        if node.op in (RESULT, CUSTOM_RESULT) and node.inputs[0] in places:
            places[node] = places[node.inputs[0]]
        elif node not in places and (node.op.kind is Kind.OPAQUE or any(x in places for x in node.inputs)):
            places[node] = bisect.bisect_left(ends, node.serial)
    crossing = {x: None for node, place in places.items() for x in node.inputs if -1 < places.get(x, place) < place}
    cut_results = {cut.node: cut.result for cut in source.cuts}
    strides = dict(zip(graph.inputs, source.input_strides, strict=True))
    volatile = {*cut_results, *(graph.inputs[at] for at in source.volatile_inputs)}  # the caller may change those

    def segment(place: int) -> Segment:
        own = [at for at, result in enumerate(results) if max(places.get(result.node, 0), 0) == place]
        passed = [x for x in crossing if places[x] == place and x not in cut_results]
        given = [*(results[at] for at in own), *(Result(x, dense_strides(x.shape), False, x.tracked) for x in passed)]
        effects = [x for x in graph.effects if places[x] == place]
        roots, earlier = [*(result.node for result in given), *effects], {x for x in places if places[x] < place}
        reads = [x for x in ir.ancestors(roots, earlier) if x in earlier]
        inputs = [ir.placeholder_like(x.attrs.name if x in strides else "t", x, tracked=x.tracked) for x in reads]
        built = ir.rebuild(roots, dict(zip(reads, inputs, strict=True)))
        part = Differentiable(
            Graph(inputs, built[: len(given)], built[len(given) :]),
            [strides.get(x) or dense_strides(x.shape) for x in reads],
            [result._replace(node=node) for result, node in zip(given, built, strict=False)],
            [at for at, x in enumerate(reads) if x in volatile],
        )
        return Segment(part, reads, [*own, *passed])

    return [x for x in map(segment, range(len(ends) + 1)) if x.gives or x.source.graph.effects]
