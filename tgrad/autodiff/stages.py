"""Splits the backward pass of a graph at its cuts. The forward pass stays one program, with one set of saved values."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tgrad import ir
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.autodiff.differentiable import Cut, Forward, Part
from tgrad.autodiff.reverse import vjp
from tgrad.ir import Kind, Node
from tgrad.ir.calls import LIBRARY
from tgrad.ir.markers import CUSTOM, unnamed
from tgrad.ir.movement import VIEWS

_SAVE_NOTHING = {"add", "sub", "neg", "sum", "cast", "copy", "named"}
_SPARE_GAPS = 2  # a full bucket may wait for this many more parameters, if the graph is narrower after them


class Output(NamedTuple):
    """A result of the call, a cut, or both."""

    node: Node
    result: int | None
    cut: int | None


@dataclass(eq=False)
class Stage:
    """One autograd node: outputs that depend directly on the same inputs and cuts."""

    inputs: list[Node]  # of the graph, and cuts
    body: set[Node]  # the tracked nodes from there to the outputs
    outputs: list[Output] = field(default_factory=list)
    hidden: list[Node] = field(default_factory=list)  # saved values that the next order differentiates
    saved: list[Node] = field(default_factory=list)
    holders: dict[Node, Stage] = field(default_factory=dict)  # whose hidden outputs are among `saved`
    edges: dict[Node, Node] = field(default_factory=dict)  # values that it reads, with the cuts that they belong to

    @property
    def output_nodes(self) -> list[Node]:
        return [*(output.node for output in self.outputs), *self.hidden]


def _reach(node: Node, cuts: Collection[Node], *, is_cut: bool) -> tuple[frozenset[Node], set[Node]]:
    """The inputs and cuts that a gradient of `node` flows to directly, and the nodes on its way."""
    ends, body = set[Node](), set[Node]()
    stack = [node] if node.tracked else []
    while stack:
        x = stack.pop()
        if x.op.kind is Kind.INPUT or (x in cuts and not (is_cut and x is node)):
            ends.add(x)
        elif x not in body:
            body.add(x)
            stack += [operand for operand in x.inputs if operand.tracked]
    return frozenset(ends), body


def _saves_in_eager(node: Node) -> bool:
    return node.op.kind is not Kind.MOVEMENT and node.op.name not in _SAVE_NOTHING


def _is_transparent(node: Node) -> bool:
    """Such a node is never made a cut: it costs little to repeat, and its readers may fold it away."""
    return node.op in VIEWS or node.op.name == "cast"


def _is_tuple(node: Node) -> bool:
    return node.op in (CUSTOM, LIBRARY)


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.serial)


def split(forward: Forward, more_cuts: Collection[Node] = ()) -> tuple[list[Stage], list[Cut]]:
    """The stages, each after those that it depends on, and all cuts: the source's, and then some that nobody sees."""
    avoided: set[Node] = set()
    while True:
        stages, cuts = _with_cuts(forward, set(more_cuts) - avoided, avoided)
        if (unsaved := _share_out_saved(forward, stages, cuts)) <= avoided:
            return stages, cuts
        avoided |= unsaved


def _with_cuts(forward: Forward, more_cuts: set[Node], avoided: set[Node]) -> tuple[list[Stage], list[Cut]]:
    cuts, known = list(forward.source.cuts), {cut.node for cut in forward.source.cuts}
    cuts += [Cut(node) for node in _in_order(more_cuts - known)]
    stages = _grouped(forward, cuts, joins=not cuts)
    # Where paths pass a cut by, every stage would go through all that comes before it. And no stage may apply a rule
    # that is not linear to only a part of its cotangent.
    is_needed = len(stages) > 1 and (cuts or any(has_nonlinear_rule(x) for stage in stages for x in stage.body))
    if is_needed:
        cuts += map(Cut, _in_order(_where_stages_meet(stages, {cut.node for cut in cuts}, avoided)))
        stages = _grouped(forward, cuts)
    return stages, cuts


def _grouped(forward: Forward, cuts: Sequence[Cut], *, joins: bool = True) -> list[Stage]:
    source, nodes = forward.source, {cut.node for cut in cuts}
    taken = {cut.result for cut in cuts}
    outputs = [Output(cut.node, cut.result, at) for at, cut in enumerate(cuts) if cut.derivation is None]
    outputs += [Output(x.node, at, None) for at, x in enumerate(source.results) if x.requires_grad and at not in taken]
    stages: list[Stage] = []
    by_ends: dict[frozenset[Node], list[Stage]] = {}
    for output in sorted(outputs, key=lambda output: output.node.serial):
        ends, body = _reach(output.node, nodes, is_cut=output.cut is not None)
        # A backward pass from one output frees that of another only where they share a node that saves something.
        alike = by_ends.setdefault(ends, [])
        joined = [x for x in alike if joins and (source.order or any(map(_saves_in_eager, body & x.body)))]
        if not joined:
            joined = [Stage(_in_order(ends), set())]
            alike += joined
            stages += joined
        stage, *others = joined
        for other in others:
            stage.outputs += other.outputs
            stage.body |= other.body
            alike.remove(other)
            stages.remove(other)
        stage.outputs.append(output)
        stage.body |= body
    return stages


def _where_stages_meet(stages: Sequence[Stage], cuts: Collection[Node], avoided: set[Node]) -> set[Node]:
    """The further cuts after which no two stages have any work in common."""
    senders: dict[Node, set[object]] = defaultdict(set)  # of each node's gradient: stages, and the new cuts
    makers = {x.node: stage for stage in stages for x in stage.outputs if x.cut is not None}
    for stage in stages:
        for output in stage.outputs:
            senders[output.node].add(stage)
    found, readers = set[Node](), defaultdict[Node, list[Node]](list)
    for node in reversed(_in_order(set[Node]().union(*(stage.body for stage in stages)))):
        if node in makers:
            senders[node] = {makers[node]}
        elif len(senders[node]) > 1 and not _is_transparent(node) and node not in avoided:
            found.update(readers[node] if _is_tuple(node) else [node])
            senders[node] = {node}
        for x in node.inputs:
            senders[x] |= senders[node]
            readers[x].append(node)
    return found.difference(cuts, avoided)


def are_apart(forward: Forward) -> bool:
    """Whether, in eager, a backward pass from one result would leave another all that it has saved."""
    stages = _grouped(forward, ())
    shared = set.intersection(*(stage.body for stage in stages)) if stages else set()
    return len(stages) > 1 and not any(map(_saves_in_eager, shared))


def bucket_cuts(forward: Forward, parameters: Collection[Node], sizes: Sequence[int]) -> set[Node]:
    """Cuts at which the backward pass has finished that many more bytes of gradients. The last size repeats."""
    roots = [result.node for result in forward.source.results if result.requires_grad]
    nodes = _in_order(set[Node]().union(*(_reach(root, (), is_cut=False)[1] for root in roots)))
    bases: dict[Node, Node] = {}
    first_use, last_use = dict[Node, int](), dict[Node, int]()
    for position, node in enumerate(nodes):
        operands = [bases.get(x, x) for x in node.inputs if x.tracked]
        if _is_transparent(node):
            bases[node] = operands[0]
            continue
        for x in operands:
            first_use.setdefault(x, position)
            last_use[x] = position

    # A cut at `position` lies just before that node, and goes through all values that are still to be used there.
    spans = {node: range(at + 1, last_use[node] + 1) for at, node in enumerate(nodes) if node in last_use}
    steps = [0] * (len(nodes) + 1)
    for node, span in spans.items():
        steps[span.start] += _width(node)
        steps[span.stop] -= _width(node)
    widths = list(itertools.accumulate(steps))

    finished: dict[int, int] = defaultdict(int)
    for x in filter(first_use.__contains__, parameters):
        finished[first_use[x]] += x.nbytes
    places, cuts = sorted(finished, reverse=True), set[Node]()
    limits = itertools.chain(sizes, itertools.repeat(sizes[-1]))
    limit, filled, last_cut = next(limits), 0, math.inf
    for at, place in enumerate(places[:-1]):
        filled += finished[place] if place < last_cut else 0
        if filled >= limit:
            end = places[min(at + 1 + _SPARE_GAPS, len(places) - 1)]
            last_cut = min(range(place, end, -1), key=widths.__getitem__)
            cuts.update(node for node, span in spans.items() if last_cut in span)
            limit, filled = next(limits), 0
    return {node for node in cuts if not _is_tuple(node)}


def _width(node: Node) -> int:
    return 1 << 62 if _is_tuple(node) else node.nbytes


def _share_out_saved(forward: Forward, stages: Sequence[Stage], cuts: Sequence[Cut]) -> set[Node]:
    """Gives each stage what its backward pass reads, with the history that a gradient of the next order needs.

    That of a cut's value is an edge to the cut, even where the value is recomputed. Any other saved value is a hidden
    output of a stage. Returns the cuts for whose gradients too little is saved, since no input's depends on them.
    """
    unsaved: set[Node] = set()
    saved, input_count = set(forward.saved), len(forward.graph.inputs)
    missing = set(forward.graph.inputs) - saved
    computed = {x for x, place in zip(forward.saved, forward.places, strict=True) if place >= input_count}
    cut_nodes, results = {cut.node for cut in cuts}, forward.source.results
    for position, stage in reversed(list(enumerate(stages))):
        upstream = cut_nodes & set[Node]().union(*(_reach(x, (), is_cut=False)[1] for x in stage.inputs))
        edges = {x: x for x in upstream}
        for node, result, cut in stage.outputs:
            if (cut is not None and cuts[cut].is_saved) or (result is not None and results[result].may_be_saved):
                edges.setdefault(unnamed(node), node)
        known = -1
        while known < len(stage.hidden):
            known, by_input = len(stage.hidden), _gradients(stage.output_nodes, stage.inputs)
            gradients = list(by_input.values())
            read, direct = set(ir.ancestors(gradients, saved)), _differentiated(gradients, saved.union(edges))
            if not missing.isdisjoint(read):
                unsaved.update(x for x, g in by_input.items() if missing.intersection(ir.ancestors([g], saved)))
            stage.saved = [x for x in forward.saved if x in read]
            stage.edges = {x: edges[x] for x in direct if x in edges}
            for node in direct:
                if node in computed and node not in edges and node not in stage.holders:
                    stage.holders[node] = holder = _holder(node, stage, stages[:position], upstream)
                    if node not in holder.hidden:
                        holder.hidden.append(node)
    return unsaved


def _gradients(outputs: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, Node]:
    cotangents = [ir.placeholder_like("cotangent", x, tracked=True) for x in outputs]
    return {x: g for x, g in zip(inputs, vjp(outputs, cotangents, inputs), strict=True) if g is not None}


def _differentiated(gradients: Sequence[Node], ends: Collection[Node]) -> list[Node]:
    """The ends that a derivative of the gradients reaches."""
    stops = {x for x in ir.ancestors(gradients, ends) if x in ends or not x.tracked}
    return [x for x in ir.ancestors(gradients, stops) if x.tracked and x in ends]


def _holder(node: Node, reader: Stage, earlier: Sequence[Stage], upstream: Collection[Node]) -> Stage:
    if node in reader.body:
        return reader
    ends, _ = _reach(node, upstream, is_cut=False)
    return next(stage for stage in (reader, *reversed(earlier)) if node in stage.body or ends.issubset(stage.inputs))


def as_one_stage(forward: Forward) -> tuple[Part, list[int]]:
    """A graph without cuts, and the places of what its node saves.

    Where eager saves a result, the next order passes through that tensor. So one that is recomputed is held too.
    """
    first, saved = len(forward.graph.inputs), set(forward.saved)
    results = {x.node: at for at, x in enumerate(forward.source.results, first) if x.may_be_saved and x.requires_grad}
    results = {x: at for x, at in results.items() if x not in saved}
    gradients = [*_gradients(forward.whole.outputs, forward.graph.inputs).values()] if results else []
    edges = [x for x in _differentiated(gradients, saved.union(results)) if x in results]
    part = replace(forward.whole, saved=[*forward.saved, *edges], edge_count=len(edges))
    return part, [*forward.places, *map(results.__getitem__, edges)]


def part_of(forward: Forward, stage: Stage) -> Part:
    return Part(forward.source, stage.inputs, stage.output_nodes, [*stage.saved, *stage.edges], len(stage.edges))


def fused_part(forward: Forward, stages: Sequence[Stage]) -> Part:
    """From the outputs of these stages, among which are all that they depend on, to the graph's inputs."""
    saved = {x for stage in stages for x in stage.saved}
    outputs = [x for stage in stages for x in stage.output_nodes]
    return Part(forward.source, forward.graph.inputs, outputs, [x for x in forward.saved if x in saved])
