"""Finds the values that are read at several shifts, and are better stored than computed again for each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

from tgrad.ir import Kind, Node
from tgrad.ir.conditions import known
from tgrad.ir.movement import BROADCAST, CONCAT, FLIP, NARROW, PAD
from tgrad.ir.size import hint
from tgrad.policy import Policy

CHEAP_OPS = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", "cast", "require", "floor", "ceil"}
CHEAP_OPS |= {"trunc", "round", "eq", "ne", "lt", "le", "and", "or", "xor", "not", "shl", "shr", "copysign"}
_SHIFTS = (NARROW, PAD, CONCAT, FLIP)
_LOAD, _COSTLY_OP = 2, 8  # in cheap ops
_MOST_SHIFTS = 64  # more are counted as one that reads as much

_Shifts = dict[Hashable, float]
"""For each way in which a value is read, the share of its elements that are read so."""


def is_sliver(operand: Node, concat: Node, policy: Policy) -> bool:
    """Such as the column that a roll wraps round, or a border of padding."""
    width, whole = operand.shape[concat.attrs.axis], concat.shape[concat.attrs.axis]
    return type(width) is int and width <= policy.widest_sliver and width * policy.sliver_share <= hint(whole)


def has_slivers(concat: Node, policy: Policy) -> bool:
    """Whether it is one operand with slivers beside it. Selecting those is cheaper than a launch for each."""
    slivers = sum(is_sliver(x, concat, policy) for x in concat.inputs)
    return len(concat.inputs) - 1 <= slivers <= policy.most_slivers


def shifted_roots(nodes: Sequence[Node], roots: Collection[Node], policy: Policy) -> set[Node]:
    """Goes from readers to operands. `roots` are computed once in any case."""
    if not any(node.op in (NARROW, PAD, FLIP) for node in nodes):
        return set()
    work, found = _work(nodes, roots, policy), set()
    shifts: dict[Node, _Shifts] = {}
    readers = Counter(x for node in nodes for x in set(node.inputs))
    scans = (node for node in nodes if node.op.kind is Kind.SCAN and node.attrs.axis == node.ndim - 1)
    scanned = {node.shape for node in scans if known(node.shape[-1], "<=", policy.short_scan)}
    for node in reversed(nodes):
        own = shifts.pop(node, {})
        # The operands of any other concatenation are stored in its place, so that its readers are cut as it is.
        can_be_stored = node.op.kind is Kind.ELEMENTWISE or (node.op is CONCAT and has_slivers(node, policy))
        can_be_stored = can_be_stored and not _scales_a_shared_value(node, readers)
        most = policy.shifted_work_in_scans if node.shape in scanned else policy.shifted_work
        if can_be_stored and node not in roots and (sum(own.values()) - 1) * work[node] > most:
            found.add(node)
        if node in roots or node in found:
            own = {(): 1.0}
        elif len(own) > _MOST_SHIFTS:
            own = {node.serial: sum(own.values())}
        for position, x in enumerate(node.inputs):
            if x not in roots:
                shifts.setdefault(x, {}).update(_through(node, position, own))
    return found


def _scales_a_shared_value(node: Node, readers: Mapping[Node, int]) -> bool:
    """That value is then stored in its place, and serves its other readers too."""
    operands = [x for x in node.inputs if x.op.kind is not Kind.SOURCE]
    return node.op.name in ("mul", "neg") and len(operands) == 1 and readers[operands[0]] > 1


def _through(reader: Node, position: int, shifts: _Shifts) -> _Shifts:
    if reader.op not in _SHIFTS:
        return shifts
    share = reader.nbytes / max(reader.inputs[0].nbytes, 1) if reader.op is NARROW else 1.0
    step = (reader.op, reader.attrs, position)
    return {hash((step, shift)): share * part for shift, part in shifts.items()}


def _work(nodes: Sequence[Node], roots: Collection[Node], policy: Policy) -> dict[Node, int]:
    """What one element of each value takes, counted no further than it matters."""
    parts: dict[Node, dict[Hashable, int]] = {}
    work: dict[Node, int] = {}
    for node in nodes:
        own: dict[Hashable, int] = {}
        if node in roots or node.op is BROADCAST:  # what is broadcast is small, and hoisted or stored
            own[node] = _LOAD
        elif node.op.kind is not Kind.SOURCE:
            for position, x in enumerate(node.inputs):
                if node.op in _SHIFTS:
                    own |= {hash((node.serial, position, key)): cost for key, cost in parts[x].items()}
                else:
                    own |= parts[x]
            if node.op.kind is Kind.ELEMENTWISE or node.op in (PAD, CONCAT):
                own[node] = _COSTLY_OP if node.op.kind is Kind.ELEMENTWISE and node.op.name not in CHEAP_OPS else 1
        work[node] = sum(own.values())
        parts[node] = own if work[node] <= 2 * policy.shifted_work else {node: 2 * policy.shifted_work + 1}
    return work
