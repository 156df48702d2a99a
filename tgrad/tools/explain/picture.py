"""Lays out one pass as a picture: a box for each kernel or call with its ops inside, and an arrow for each buffer."""

from __future__ import annotations

import itertools
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx

from tgrad.tools.display import size_text
from tgrad.tools.explain.planning import Stage
from tgrad.tools.explain.steps import ReportStep

_CHARACTER, LINE, _PADDING, _GAP, _RISE = 7.3, 16, 10, 18, 44  # in pixels, for a 12-pixel monospace font
_COLUMNS, _MOST_LINES = 40, 8


@dataclass(eq=False)
class Box:
    kind: str  # "input", "output", "kernel", "library", or "bend" where an arrow passes through a layer
    lines: Sequence[str] = ()
    link: str = ""
    x: float = 0  # of its middle
    y: float = 0  # of its top
    width: float = field(init=False)
    height: float = field(init=False)

    def __post_init__(self) -> None:
        self.width = max((len(line) * _CHARACTER + 2 * _PADDING for line in self.lines), default=0)
        self.height = len(self.lines) * LINE + _PADDING


class Picture(NamedTuple):
    width: float
    height: float
    boxes: Sequence[Box]
    arrows: Sequence[tuple[str, str]]  # an SVG path, and what it carries


def _step_box(step: ReportStep) -> Box:
    ops = [part for line in step.lines for part in textwrap.wrap(line, _COLUMNS, subsequent_indent="  ")]
    if len(ops) > _MOST_LINES:
        ops[_MOST_LINES:] = ["..."]
    return Box(step.kind, [step.name, *ops, size_text(step.bytes)], step.anchor)


def _flow(stage: Stage, steps: Sequence[ReportStep]) -> networkx.DiGraph:
    graph = networkx.DiGraph()
    made = {x: Box("input", [x.name[-_COLUMNS:], str(list(x.shape))]) for x in stage.schedule.inputs}
    readers = [(_step_box(step), step.reads, step.writes) for step in steps]
    for view, request in zip(stage.schedule.outputs, stage.job.requests, strict=True):
        readers.append(
            (Box("output", [request.name[-_COLUMNS:] or "output", str(list(view.shape))]), [view.buffer], [])
        )
    for box, reads, writes in readers:
        graph.add_node(box)
        for buffer in filter(made.__contains__, reads):
            earlier = graph.get_edge_data(made[buffer], box, {"carries": []})["carries"]
            graph.add_edge(made[buffer], box, carries=[*earlier, f"{buffer.name} {list(buffer.shape)}"])
        made |= dict.fromkeys(writes, box)
    return graph


def _layers(graph: networkx.DiGraph) -> dict[Box, int]:
    """As early as can be, except that an input sits just above its first reader."""
    layers = {box: at for at, boxes in enumerate(networkx.topological_generations(graph)) for box in boxes}
    return layers | {box: min(layers[x] for x in graph[box]) - 1 for box in graph if box.kind == "input"}


def picture(stage: Stage, steps: Sequence[ReportStep]) -> Picture:
    graph = _flow(stage, steps)
    layer_of, above, routes = _layers(graph), networkx.DiGraph(), []
    above.add_nodes_from(graph)
    for source, target, carries in graph.edges(data="carries"):
        bends = {Box("bend"): layer for layer in range(layer_of[source] + 1, layer_of[target])}
        layer_of |= bends
        networkx.add_path(above, route := [source, *bends, target])
        routes.append((route, ", ".join(carries)))
    layers = [[box for box in above if layer_of[box] == at] for at in range(max(layer_of.values(), default=-1) + 1)]
    for sweep in range(5):  # each box moves towards its neighbours, which untangles the arrows
        neighbours = above.successors if sweep % 2 else above.predecessors
        for layer in reversed(layers) if sweep % 2 else layers:
            _spread(layer, {box: statistics.fmean([x.x for x in neighbours(box)] or [box.x]) for box in layer})
    left, top = min((box.x - box.width / 2 for box in above), default=0) - _GAP, float(_GAP)
    for layer in layers:
        height = max(box.height for box in layer)
        for box in layer:
            box.height = height if box.kind == "bend" else box.height
            box.x, box.y = box.x - left, top + (height - box.height) / 2
        top += height + _RISE
    width = max((box.x + box.width / 2 for box in above), default=0) + _GAP
    return Picture(width, top - _RISE + _GAP, list(graph), [(_path(route), text) for route, text in routes])


def _spread(layer: list[Box], wishes: dict[Box, float]) -> None:
    """Places the boxes in the order of their preferred positions, apart from each other, and on average there."""
    layer.sort(key=wishes.__getitem__)
    edge = -float("inf")
    for box in layer:
        box.x = max(wishes[box], edge + box.width / 2)
        edge = box.x + box.width / 2 + _GAP
    shift = statistics.fmean(box.x - wishes[box] for box in layer)
    for box in layer:
        box.x -= shift


def _path(route: Sequence[Box]) -> str:
    def port(box: Box, other: Box) -> float:
        reach = max(box.width / 2 - _PADDING, 0)
        return box.x + max(min((other.x - box.x) / 3, reach), -reach)

    parts = []
    for upper, lower in itertools.pairwise(route):
        x0, y0, x1, y1 = port(upper, lower), upper.y + upper.height, port(lower, upper), lower.y
        middle = (y0 + y1) / 2
        parts.append(f"{x0:.0f} {y0:.0f} C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} {x1:.0f} {y1:.0f}")
    return "M" + " L".join(parts)
