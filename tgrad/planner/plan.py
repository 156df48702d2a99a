"""From a simplified graph to a plan: the kernels and calls that compute it, and the buffers between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import EXPECT, LIBRARY, MEASURE, RESULT
from tgrad.ir.printer import short_line, type_of
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.renderer import Limits
from tgrad.planner.blockwise import ImplicitMatrices
from tgrad.planner.components import in_parts
from tgrad.planner.fuse import Fuser, Task
from tgrad.planner.groups import Group, kernel_of
from tgrad.planner.inlining import choose_roots
from tgrad.planner.layout import Layout, Placement
from tgrad.planner.pieces import Piece, PieceMaker, aligned
from tgrad.policy import Policy
from tgrad.rewrites.ownership import Request


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int

    @staticmethod
    def of(buffer: Buffer) -> View:
        return View(buffer, buffer.shape, buffer.strides, 0)


class LibraryCall(NamedTuple):
    """A node that torch computes. `results` has the buffer for each position of its value that is read."""

    node: Node
    operands: Sequence[View]
    results: Mapping[int, Buffer]
    after: Sequence[Buffer] = ()  # not read, but computed first: they read what the call overwrites
    donated: int | None = None  # the operand that is overwritten with the result; the schedule decides
    bodies: Sequence[Any] = ()  # of a loop on the host: a Schedule for each


@dataclass
class Plan:
    inputs: Sequence[Buffer]
    steps: Sequence[Kernel | LibraryCall]
    outputs: Sequence[View]
    stops: Mapping[Kernel, Sequence[str]]  # why a kernel did not join those that feed it
    updates: Sequence[Kernel] = ()  # the last phase, which stores into inputs


def make_plan(
    graph: Graph,
    input_strides: Sequence[Shape],
    requests: Sequence[Request],
    device: torch.device,
    limits: Limits,
    policy: Policy,
) -> Plan:
    layout = Layout(graph, input_strides, requests, device)
    nodes = [x for node in dict.fromkeys([*graph.inputs, *graph.nodes]) for x in (node, *layout.copies.get(node, ()))]
    nodes = _reaching_memory(nodes, layout)
    implicit = ImplicitMatrices(nodes, layout, policy)
    roots = choose_roots(nodes, {*layout.stored, *implicit.stored}, implicit.inlined, policy)
    names = {view.base: request.name or "out" for view, request in zip(layout.outputs, requests, strict=True)}
    names |= {node: node.attrs.name for node in graph.inputs}
    buffers = {
        node: Buffer(
            names.get(node) or (node.origin.op if node.origin else node.op.name),
            node.shape,
            layout.stored[node] if node in layout.stored else layout.natural(node),
            node.dtype,
            node.device,
        )
        for node in nodes
        if node in roots
    }
    for scatter in reversed(_continuing_scatters(nodes, layout)):
        buffers[scatter.inputs[0]] = buffers[scatter]

    def view(placement: Placement) -> View:
        return View(buffers[placement.base], *placement[1:])

    calls: dict[Node, LibraryCall] = {}
    results: dict[Node, dict[int, Buffer]] = {}
    for node in buffers:
        if node.op is RESULT:
            results[node.inputs[0]][node.attrs.position] = buffers[node]
        elif layout.is_call(node):
            results[node] = {} if node.op in (LIBRARY, EXPECT, MEASURE) else {0: buffers[node]}
            views = [view(placement) for placement in layout.operands[node]]
            count = len(node.attrs.routine.operands) if node.op is LIBRARY else len(views)
            calls[node] = LibraryCall(node, views[:count], results[node], [each.buffer for each in views[count:]])
    maker, blockwise = PieceMaker(buffers, policy), implicit.pieces(buffers)
    computed = [node for node in buffers if node.op.kind is not Kind.INPUT and not layout.is_call(node)]
    pieces = [piece for node in computed for piece in ([blockwise[node]] if node in blockwise else maker.pieces(node))]
    pieces = in_parts(aligned(pieces, policy), policy)
    outputs = [view(placement) for placement in layout.outputs]
    tasks = _fused(list(buffers), calls, pieces, set(graph.effects), Fuser(pieces, limits, policy))
    steps, stops = _steps(tasks, calls, outputs)
    return Plan([buffers[node] for node in graph.inputs], steps, outputs, stops)


def _reaching_memory(nodes: Sequence[Node], layout: Layout) -> list[Node]:
    """Drops the views that calls and outputs take by strides alone, which would otherwise count as readers."""
    live = set(layout.stored)
    for node in reversed(nodes):
        if node in live and not layout.is_call(node):
            live.update(node.inputs[: len(node.inputs) - len(layout.operands.get(node, ()))])
    return [node for node in nodes if node in live]


def _continuing_scatters(nodes: Sequence[Node], layout: Layout) -> list[Node]:
    """Those that go on in their base's own buffer, because it is a like scatter that nothing else reads."""
    readers = Counter(x for node in nodes for x in node.inputs)
    scatters = [node for node in nodes if node.op.kind is Kind.SCATTER and not layout.is_call(node)]
    unseen = {node: node.attrs.combine for node in scatters if readers[node] == 1 and node not in layout.stored}
    return [node for node in scatters if unseen.get(node.inputs[0]) == node.attrs.combine]


def _fused(
    order: Sequence[Node],
    calls: Mapping[Node, LibraryCall],
    pieces: Sequence[Piece],
    effects: Collection[Node],
    fuser: Fuser,
) -> Sequence[Task]:
    by_node: dict[Node, list[Piece]] = {}
    for piece in pieces:
        by_node.setdefault(piece.node, []).append(piece)
    for node in order:
        if node in calls:
            reads = [*(operand.buffer for operand in calls[node].operands), *calls[node].after]
            fuser.add_call(node, reads, calls[node].results.values(), is_draw=node in effects and node.op is LIBRARY)
        for piece in by_node.get(node, ()):
            fuser.add_piece(piece)
    return fuser.finish()


def _steps(
    tasks: Sequence[Task], calls: Mapping[Node, LibraryCall], outputs: Sequence[View]
) -> tuple[list[Kernel | LibraryCall], dict[Kernel, Sequence[str]]]:
    """Goes backwards, so that a kernel knows which of its values anything later reads."""
    needed = {output.buffer for output in outputs}
    steps: list[Kernel | LibraryCall] = []
    stops: dict[Kernel, Sequence[str]] = {}
    for task in reversed(tasks):
        if not isinstance(task.work, Group):
            steps.append(calls[task.work])
            needed.update(operand.buffer for operand in calls[task.work].operands)
        elif (kernel := kernel_of(task.work, needed)).stores:
            steps.append(kernel)
            needed.update(load.buffer for load in kernel.loads)
            refusals = {other.current(): why for other, why in task.refusals.items()}
            feeding = [(other.work, why) for other, why in refusals.items() if other in task.before]
            stops[kernel] = sorted({_between(x, task.work) + why for x, why in feeding if isinstance(x, Group)})
    return steps[::-1], stops


def _between(first: Group, second: Group) -> str:
    """Names the largest value that passes from one to the other, and what it is read for."""
    writers = {member.target.buffer: member for member in first.members}
    passing = [(read, member) for member in second.members for read in member.reads if read.buffer in writers]
    if not passing:
        return ""
    read, reader = max(passing, key=lambda pair: pair[0].nbytes)
    return f"between {_described(writers[read.buffer].piece)} and {_described(reader.piece)}, "


def _described(piece: Piece) -> str:
    node, loop = piece.node, " x ".join(str(axis.size) for axis in piece.axes) or "1"
    where = f"{short_line(node.origin.line)}, " if node.origin else ""
    return f"{piece.store.target.buffer.name}: {type_of(node)} ({where}a loop over {loop})"
