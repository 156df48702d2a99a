"""Reverse mode over the graph. Derivatives are ordinary nodes, so they can be differentiated again."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tgrad.ir.calls import RESULT
from tgrad.ir.conditions import known
from tgrad.ir.elementwise import add, cast, widen
from tgrad.ir.graph import ancestors
from tgrad.ir.markers import CUSTOM, CUSTOM_RESULT
from tgrad.ir.movement import PAD, concat, pad, resized, with_sizes
from tgrad.ir.node import Node, coming_from
from tgrad.ir.size import hint
from tgrad.ir.sources import full_like


def vjp(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node | None]:
    """The gradient for each input, or None where no output depends on it."""
    gradients = backpropagate(outputs, cotangents, inputs)
    return [gradients.get(x) for x in inputs]


def backpropagate(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, Node]:
    """The cotangent of every tensor on a differentiable path from the inputs to the outputs."""
    sources = set(inputs)
    order = ancestors(outputs, sources)
    active = {x for x in inputs if x.tracked}
    for node in order:
        if node.tracked and any(x in active for x in node.inputs):
            active.add(node)

    terms: dict[Node, list[Node]] = defaultdict(list)
    parts: dict[Node, dict[int, Node]] = defaultdict(dict)  # the cotangents of a tuple, by position
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[output].append(cotangent)
    gradients = {}
    for node in reversed(order):
        if node not in active or (node not in terms and node not in parts):
            continue
        with coming_from(node.origin):
            incoming: Any
            if node in parts:
                incoming = [parts[node].get(position) for position in range(tuple_length(node))]
            else:
                incoming = gradients[node] = total(terms.pop(node))
            if node in sources:
                continue
            if node.op in (RESULT, CUSTOM_RESULT):
                parts[node.inputs[0]][node.attrs.position] = incoming
                continue
            assert node.op.derivative is not None, f"{node} is tracked but has no derivative"
            needed = [x in active for x in node.inputs]
            for x, need, term in zip(node.inputs, needed, node.op.derivative(node, incoming, needed), strict=True):
                if need and term is not None:
                    assert term.dtype == x.dtype, f"{node} sent {term} to {x}"
                    terms[x].append(with_sizes(term, x.shape))
    return gradients


def tuple_length(node: Node) -> int:
    """The number of results of a library call or a custom rule."""
    return node.attrs.results if node.op is CUSTOM else len(node.attrs.routine.results)


def total(terms: Sequence[Node]) -> Node:
    """The sum of a value's cotangents. Those of disjoint slices are laid side by side instead of being added."""
    if len(terms) == 1:
        return terms[0]
    padded: dict[int, list[Node]] = defaultdict(list)
    summands: list[Node] = []
    for term in terms:
        # Joining would drop an empty slice, and a pass with fewer cotangents would then read more than was saved.
        joins = term.op is PAD and hint(term.inputs[0].shape[term.attrs.axis]) > 0
        (padded[term.attrs.axis] if joins else summands).append(term)
    for axis, group in padded.items():
        summands += _joined(group, axis)
    if len(summands) == 1:
        return summands[0]
    return cast(functools.reduce(add, map(widen, summands)), terms[0].dtype)


def _joined(pads: Sequence[Node], axis: int) -> list[Node]:
    by_place: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for term in pads:
        by_place[term.attrs.before, term.attrs.before + term.inputs[0].shape[axis]].append(term.inputs[0])
    places = sorted(by_place, key=hint)
    like, size = pads[0], pads[0].shape[axis]
    if len(places) == 1 or not all(known(end, "<=", start) for (_, end), (start, _) in itertools.pairwise(places)):
        # Two slices that make up the axis between them, as those of a roll do, still need no zeros.
        cuts = [end for start, end in places if known(start, "==", 0) and (end, size) in by_place]
        pairs = [concat([total(by_place.pop((0, cut))), total(by_place.pop((cut, size)))], axis) for cut in cuts]
        rest = [place for place in places if place in by_place]
        return [*pairs, *(pad(total(by_place[start, end]), axis, start, size - end) for start, end in rest)]
    pieces, filled = [], 0
    for start, end in [*places, (size, size)]:
        if start > filled:
            pieces.append(full_like(like, 0, resized(like.shape, axis, start - filled)))
        if end > start:
            pieces.append(total(by_place[start, end]))
        filled = end
    return [concat(pieces, axis)]
