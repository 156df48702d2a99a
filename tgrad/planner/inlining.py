"""Decides which values are computed once, as roots of their own, and which are recomputed by each reader.

A root is not yet a trip to memory: fusion keeps it in registers if it can join all its readers.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tgrad.ir import HALVES, Kind, Node
from tgrad.ir.contractions import is_implicit_product
from tgrad.ir.elementwise import REQUIRE
from tgrad.ir.indexing import GATHER
from tgrad.ir.movement import BROADCAST, CONCAT, NARROW, PAD, PERMUTE, RESHAPE, VIEWS
from tgrad.ir.size import hint
from tgrad.ir.strides import reshape_groups
from tgrad.planner.stencils import CHEAP_OPS, shifted_roots
from tgrad.policy import Policy

_ALWAYS_ROOTS = (Kind.REDUCE, Kind.SCAN, Kind.SCATTER, Kind.CONTRACT)


class _Cost(NamedTuple):
    """What recomputing one element of a value takes."""

    ops: frozenset[int]  # the same op at two offsets counts twice
    reads: frozenset[Node]
    costly: bool = False
    asserts: bool = False
    divisions: int = 0  # nested ones, in coordinates


def is_wide_concat(node: Node, policy: Policy) -> bool:
    """It is stored one operand at a time, since no kernel could choose among so many for each element."""
    return node.op is CONCAT and len(node.inputs) > policy.concat_operands


def choose_roots(
    nodes: Sequence[Node], stored: Collection[Node], implicit: Collection[Node], policy: Policy
) -> set[Node]:
    """What is `implicit` is inlined, however much work that takes."""
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for x in dict.fromkeys(node.inputs):
            readers.setdefault(x, []).append(node)
    roots = {*stored, *(node for node in nodes if node.op.kind in _ALWAYS_ROOTS)}
    roots |= shifted_roots(nodes, roots, policy).difference(implicit)
    costs = {node: _Cost(frozenset(), frozenset([node])) for node in roots}
    for node in nodes:
        if node in roots:
            continue
        cost = _cost(node, [costs[x] for x in node.inputs])
        if _must_be_kept(node, cost, readers, policy) or (
            node not in implicit and _is_better_kept(node, cost, readers, policy)
        ):
            roots.add(node)
            cost = _Cost(frozenset(), frozenset([node]))
        costs[node] = cost
    return {node for node in roots if node in stored or not is_implicit_product(node)}


def _cost(node: Node, operands: Sequence[_Cost]) -> _Cost:
    ops = frozenset[int]().union(*(x.ops for x in operands))
    if node.op.kind is Kind.MOVEMENT:
        ops = frozenset(hash((node.serial, op)) for op in ops)
    divisions = max((x.divisions for x in operands), default=0)
    if _divides_coordinates(node):
        divisions += 1
    return _Cost(
        ops if node.op.kind is Kind.SOURCE else ops | {node.serial},
        frozenset[Node]().union(*(x.reads for x in operands)),
        any(x.costly for x in operands) or (node.op.kind is Kind.ELEMENTWISE and node.op.name not in CHEAP_OPS),
        any(x.asserts for x in operands) or node.op is REQUIRE,
        divisions,
    )


def _divides_coordinates(node: Node) -> bool:
    return node.op is RESHAPE and any(len(old) > 1 for old, _ in reshape_groups(node.inputs[0].shape, node.shape))


def _must_be_kept(node: Node, cost: _Cost, readers: dict[Node, list[Node]], policy: Policy) -> bool:
    if is_wide_concat(node, policy) or cost.divisions > policy.nested_divisions:
        return True
    # Padding evaluates its operand out of bounds too, where an assertion would fail on a value that is never used.
    return cost.asserts and any(reader.op in (PAD, CONCAT) for reader in readers[node])


def _is_better_kept(node: Node, cost: _Cost, readers: dict[Node, list[Node]], policy: Policy) -> bool:
    if node.op.kind is Kind.SOURCE:
        return False
    read_bytes = sum(x.nbytes for x in cost.reads)
    is_large = node.nbytes > policy.large_value_ratio * read_bytes or node.op in VIEWS
    most = policy.inlined_ops * (2 if any(x.dtype in HALVES for x in cost.reads) else 1)  # casts double the count
    if len(cost.ops) > (policy.inlined_ops_of_large_value if is_large else most):
        return True
    if node.op in VIEWS:
        return False
    is_trivial = len(cost.ops) <= policy.trivial_ops and hint(node.numel) < policy.launch_elements
    if len(readers[node]) > 1 and not is_trivial and read_bytes > policy.reread_ratio * node.nbytes:
        return True
    return cost.costly and _is_repeated(node, readers, policy)


def _is_repeated(node: Node, readers: dict[Node, list[Node]], policy: Policy) -> bool:
    """Whether a large reader would recompute each element many times. Repeats along a row are hoisted, so free."""
    for reader in readers[node]:
        if reader.op in (RESHAPE, PERMUTE, NARROW) and _is_repeated(reader, readers, policy):
            return True
        repeats = policy.repeated_gathers if reader.op is GATHER else policy.repeated_reads
        is_large = hint(reader.numel) >= max(policy.launch_elements, repeats * hint(node.numel))
        if is_large and reader.inputs[0] is node:
            last_varying = max((axis for axis, size in enumerate(node.shape) if size > 1), default=0)
            if reader.op is GATHER or (
                reader.op is BROADCAST and reader.shape[:last_varying] != node.shape[:last_varying]
            ):
                return True
    return False
