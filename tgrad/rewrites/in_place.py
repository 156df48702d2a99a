"""Makes a small write into a large tensor cost what it touches.

Fused, an update computes every element of the new tensor. That is free where a kernel computes them anyway, and ruinous
for a KV cache or a loop that fills rows. Those become calls that change the old tensor, once nothing else needs it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, RESULT
from tgrad.ir.markers import CUSTOM_RESULT, STOP, copy
from tgrad.ir.size import hint
from tgrad.ir.updates import UPDATE, InPlace
from tgrad.policy import Policy
from tgrad.rewrites.ownership import Request, memory_of

_IN_MEMORY = (Kind.REDUCE, Kind.SCAN, Kind.SCATTER, Kind.OPAQUE)


def write_in_place(graph: Graph, requests: Sequence[Request], policy: Policy) -> Graph:
    """Takes the updates that lead from an input to its new value, and those of long chains."""
    small = {node for node in graph.nodes if node.op is UPDATE and _is_small(node, policy)}
    into_input: dict[Node, bool] = {}
    for output, request in zip(graph.outputs, requests, strict=True):
        if request.written_input is not None:
            chain = list(_chain(_unmarked(output), small))
            if chain and _base(chain[-1]) is graph.inputs[request.written_input]:
                into_input |= dict.fromkeys(chain, True)
    for last in small - set(map(_base, small)):
        chain = list(_chain(last, small))
        if len(chain) > policy.in_place_chain:
            into_input = dict.fromkeys(chain, False) | into_input
    if not into_input:
        return graph
    new: dict[Node, Node] = {}
    for node in sorted(graph.nodes, key=lambda node: node.serial):
        inputs = [new[x] for x in node.inputs]
        if node in into_input:
            with ir.coming_from(node.origin):
                (new[node],) = ir.library(InPlace(node.attrs.write, into_input[node]), inputs[1:])
        else:
            new[node] = node.with_inputs(inputs)
    return Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])


def _is_small(update: Node, policy: Policy) -> bool:
    is_large = update.nbytes >= policy.in_place_bytes
    return is_large and update.attrs.write.elements * policy.in_place_share <= hint(update.numel)


def _unmarked(node: Node) -> Node:
    while node.op in (STOP, CUSTOM_RESULT):
        node = node.inputs[0] if node.op is STOP else node.inputs[0].inputs[node.attrs.position]
    return node


def _base(update: Node) -> Node:
    return _unmarked(update.inputs[1])


def _chain(last: Node, updates: set[Node]) -> Iterator[Node]:
    while last in updates:
        yield last
        last = _base(last)


def order_reads_before_writes(graph: Graph) -> Graph:
    """For a simplified graph. What is read of a tensor's old value gets into memory before the write.

    It does so by becoming one more operand of the write. Otherwise a later kernel might inline the read.
    """
    writes = [node for node in graph.nodes if node.op is LIBRARY and isinstance(node.attrs.routine, InPlace)]
    if not writes:
        return graph
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
    outputs = set(graph.outputs)
    earlier = {write: _outliving(write, readers, outputs) for write in writes}
    aliases = {x for write in writes for x in earlier[write] if x is write.inputs[0] or memory_of(x) is not x}

    new: dict[Node, Node] = {}
    uncopied: dict[Node, Node] = {}
    for node in sorted(graph.nodes, key=lambda node: node.serial):
        inputs = [new[x] for x in node.inputs]
        with ir.coming_from(node.origin):
            if node in earlier:
                base = uncopied.get(node.inputs[0], inputs[0]) if node.attrs.routine.into_input else inputs[0]
                new[node] = LIBRARY.build(base, *inputs[1:], *map(new.get, earlier[node]), *node.attrs)
            else:
                new[node] = node.with_inputs(inputs)
            if node in aliases:
                uncopied[node], new[node] = new[node], copy(new[node], "before a write")
    return Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])


def _outliving(write: Node, readers: Mapping[Node, Sequence[Node]], outputs: set[Node]) -> list[Node]:
    """The values that depend on the old tensor's memory, and must be computed before the write changes it."""
    base = write.inputs[0]
    found, seen, stack = [], {base}, [base]
    while stack:
        node = stack.pop()
        before = [reader for reader in readers[node] if reader.serial < write.serial]
        after = [reader for reader in readers[node] if reader.serial > write.serial]
        # A call comes first only if the write can name one of its results.
        after += [x for x in before if x.op is LIBRARY and all(y.serial > write.serial for y in readers[x])]
        overlaps_target = node in write.inputs[1:] and memory_of(node) is memory_of(base)
        if node is not base and node.op.kind in _IN_MEMORY and node.op is not LIBRARY:
            found += [node] if readers[node] or node in outputs else []  # a check has no value
        elif node.op is LIBRARY:
            found += [reader for reader in before if reader.op is RESULT]
        elif after or node in outputs or overlaps_target:
            found.append(node)
        else:
            stack += [reader for reader in before if reader not in seen]
            seen.update(before)
    if base in found and not write.attrs.routine.into_input:
        return []  # all of the old tensor lives on, so the write goes into a copy
    return sorted(found, key=lambda node: node.serial)
