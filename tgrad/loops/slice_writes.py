"""Turns a long chain of writes such as `out[t] = h` into a concatenation. A read of one row gets what was written."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tgrad import ir
from tgrad.autodiff.reach import on_lost_paths
from tgrad.ir import Graph, Node
from tgrad.ir.elementwise import WHERE
from tgrad.ir.markers import STOP
from tgrad.ir.movement import NARROW, PAD
from tgrad.ir.updates import UPDATE
from tgrad.policy import Policy


class _Write(NamedTuple):
    base: Node
    axis: int
    start: int
    value: Node

    @property
    def end(self) -> int:
        return self.start + self.value.shape[self.axis]


def _as_write(node: Node) -> _Write | None:
    """For a write of whole slices along one axis, through which gradients flow as they do through a concatenation."""
    if node.op is not UPDATE or node.inputs[0].op is not WHERE:
        return None
    covered, placed, base = node.inputs[0].inputs
    mask = covered.inputs[0] if covered.op.name == "ne" else covered
    if mask.op is not PAD or ir.constant_of(mask.inputs[0]) != 1 or not all(type(x) is int for x in mask.attrs):
        return None
    axis, before, _ = mask.attrs
    if placed.op is PAD and placed.attrs == mask.attrs:
        return _Write(base, axis, before, placed.inputs[0])
    return (
        _Write(base, axis, before, ir.full_like(placed, 0, mask.inputs[0].shape))
        if ir.constant_of(placed) == 0
        else None
    )


class _Chain:
    """The parts of a tensor that have been written so far, in the order of their places."""

    def __init__(self, base: Node, axis: int) -> None:
        self._base, self._axis = base, axis
        self._starts: list[int] = []
        self._values: list[Node] = []

    def write(self, start: int, value: Node) -> None:
        at = bisect.bisect_left(self._starts, start)
        count = self._starts[at : at + 1] == [start]
        self._starts[at : at + count], self._values[at : at + count] = [start], [value]

    def read(self, start: int, end: int) -> Node:
        pieces, axis = [], self._axis
        for at in range(max(bisect.bisect(self._starts, start) - 1, 0), bisect.bisect_left(self._starts, end)):
            own, value = self._starts[at], self._values[at]
            if own > start:
                pieces.append(ir.narrow(self._base, axis, start, own - start))
                start = own
            if (size := min(own + value.shape[axis], end) - start) > 0:
                pieces.append(ir.narrow(value, axis, start - own, size))
                start += size
        if start < end or not pieces:
            pieces.append(ir.narrow(self._base, axis, start, end - start))
        return ir.concat(pieces, axis)


def without_slice_writes(graph: Graph, policy: Policy) -> Graph:
    writes = {node: write for node in graph.nodes if (write := _as_write(node)) is not None}
    if len(writes) < policy.fewest_rounds:
        return graph
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
    firsts = {x: chain[0] for chain in _chains(writes, readers, set(graph.outputs), policy) for x in chain}
    if not firsts:
        return graph
    passed = {writes[x].base for x in firsts if firsts[x] is not x}  # whose whole value nobody needs
    skipped = {x.inputs[0] for x in firsts} | {x for each in passed for x in readers[each] if x.op is STOP}
    # New inputs make every node anew, so that they stay in the order of the run.
    new = {x: ir.placeholder_like(x.attrs.name, x, tracked=x.tracked) for x in graph.inputs}
    chains: dict[Node, _Chain] = {}
    for node in sorted(graph.nodes, key=lambda node: node.serial):
        source = node.inputs[0] if node.op is NARROW else None
        whole = source.inputs[0] if source is not None and source.op is STOP else source
        with ir.coming_from(node.origin):
            if node in firsts:
                base, axis, start, value = writes[node]
                chain = chains[firsts[node]] if base in passed else chains.setdefault(node, _Chain(new[base], axis))
                chain.write(start, new.get(value, value))
                new |= {} if node in passed else {node: chain.read(0, node.shape[axis])}
            elif whole in passed and whole is not None:
                part = chains[firsts[whole]].read(node.attrs.start, node.attrs.start + node.attrs.size)
                new[node] = part if source is whole else ir.stop_gradient(part)
            elif node not in new and node not in skipped:
                new[node] = node.with_inputs([new[x] for x in node.inputs])
    roots = ir.rebuild([new[x] for x in (*graph.outputs, *graph.effects)], {new[x]: x for x in graph.inputs})
    joined = Graph(graph.inputs, roots[: len(graph.outputs)], roots[len(graph.outputs) :])
    return graph if on_lost_paths(graph, joined) else joined  # what is overwritten still gets zeros in eager


def _chains(
    writes: Mapping[Node, _Write], readers: Mapping[Node, Sequence[Node]], outputs: set[Node], policy: Policy
) -> list[list[Node]]:
    """Those that cover much of their tensor in slices of one size, and between which only a few slices are read."""

    def only_slices_are_read(node: Node, following: Node) -> bool:
        write = writes[following]
        found = [y for x in readers[node] for y in (readers[x] if x.op is STOP and x not in outputs else [x])]
        others = [x for x in found if x is not following and x is not following.inputs[0]]
        most = policy.unrolled_extent * (write.end - write.start)
        are_slices = (x.op is NARROW and x.attrs.axis == write.axis and x.serial < following.serial for x in others)
        return (
            node not in outputs
            and all(are_slices)
            and all(type(x.attrs.start) is int and x.attrs.size <= most for x in others)
        )

    chains: dict[Node, list[Node]] = {}  # by the last of each
    for node in sorted(writes, key=lambda node: node.serial):
        write, earlier = writes[node], writes.get(writes[node].base)
        size = write.end - write.start
        is_alike = earlier is not None and (earlier.axis, earlier.end - earlier.start) == (write.axis, size)
        continues = (
            is_alike and earlier is not None and (write.start - earlier.start) % size == 0 and write.base in chains
        )
        chains[node] = chains.pop(write.base) if continues and only_slices_are_read(write.base, node) else []
        chains[node].append(node)

    def is_worthwhile(chain: Sequence[Node]) -> bool:
        covered = len({writes[x].start for x in chain}) * writes[chain[0]].value.nbytes
        return len(chain) >= policy.fewest_rounds and policy.in_place_share * covered >= chain[0].nbytes

    return list(filter(is_worthwhile, chains.values()))
