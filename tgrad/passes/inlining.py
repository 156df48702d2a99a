"""Decides which values are computed once, as roots of their own, and which are recomputed by each reader.

A root is not yet a trip to memory: fusion keeps it in registers if it can join all its readers.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tgrad.ir import HALVES, Kind, Node
from tgrad.ir.elementwise import REQUIRE
from tgrad.ir.indexing import GATHER
from tgrad.ir.movement import BROADCAST, CONCAT, PAD, RESHAPE, VIEWS
from tgrad.ir.strides import reshape_groups

_CHEAP = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", "cast", "require", "floor", "ceil"}
_CHEAP |= {"trunc", "round", "eq", "ne", "lt", "le", "and", "or", "xor", "not", "shl", "shr", "copysign"}
_ALWAYS_ROOTS = (Kind.REDUCE, Kind.SCAN, Kind.SCATTER)
_MOST_STEPS = 64
_MOST_STEPS_TO_AVOID_A_LARGE_STORE = 240
_MOST_NESTED_DIVISIONS = 4  # each multiplies the length of an address
_MOST_OPERANDS_TO_CHOOSE_FROM = 32
_WORTH_A_LAUNCH = 1 << 16


class _Recipe(NamedTuple):
    """What recomputing one element of a value takes."""

    steps: frozenset[int]  # the same op at two offsets counts twice
    reads: frozenset[Node]
    costly: bool = False
    asserts: bool = False
    divisions: int = 0  # nested ones, in coordinates


def is_wide_concat(node: Node) -> bool:
    """It is stored one operand at a time, since no kernel could choose among so many for each element."""
    return node.op is CONCAT and len(node.inputs) > _MOST_OPERANDS_TO_CHOOSE_FROM


def choose_roots(nodes: Sequence[Node], stored: Collection[Node]) -> set[Node]:
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for x in dict.fromkeys(node.inputs):
            readers.setdefault(x, []).append(node)
    roots = set(stored)
    recipes = {node: _Recipe(frozenset(), frozenset([node])) for node in stored}
    for node in nodes:
        if node in roots:
            continue
        recipe = _recipe(node, [recipes[x] for x in node.inputs])
        if node.op.kind in _ALWAYS_ROOTS or _is_better_kept(node, recipe, readers):
            roots.add(node)
            recipe = _Recipe(frozenset(), frozenset([node]))
        recipes[node] = recipe
    return roots


def _recipe(node: Node, operands: Sequence[_Recipe]) -> _Recipe:
    steps = frozenset[int]().union(*(x.steps for x in operands))
    if node.op.kind is Kind.MOVEMENT:
        steps = frozenset(hash((node.serial, step)) for step in steps)
    return _Recipe(
        steps if node.op.kind is Kind.SOURCE else steps | {node.serial},
        frozenset[Node]().union(*(x.reads for x in operands)),
        any(x.costly for x in operands) or (node.op.kind is Kind.ELEMENTWISE and node.op.name not in _CHEAP),
        any(x.asserts for x in operands) or node.op is REQUIRE,
        max((x.divisions for x in operands), default=0) + _divides_coordinates(node),
    )


def _divides_coordinates(node: Node) -> bool:
    return node.op is RESHAPE and any(len(old) > 1 for old, _ in reshape_groups(node.inputs[0].shape, node.shape))


def _is_better_kept(node: Node, recipe: _Recipe, readers: dict[Node, list[Node]]) -> bool:
    if node.op.kind is Kind.SOURCE:
        return False
    if is_wide_concat(node) or recipe.divisions > _MOST_NESTED_DIVISIONS:
        return True
    # Padding evaluates its operand out of bounds too, where an assertion would go off for nothing.
    if recipe.asserts and any(reader.op in (PAD, CONCAT) for reader in readers[node]):
        return True
    read_bytes = sum(x.nbytes for x in recipe.reads)
    is_large = node.nbytes > 4 * read_bytes or node.op in VIEWS
    most = _MOST_STEPS * (2 if any(x.dtype in HALVES for x in recipe.reads) else 1)  # casts double the count
    if len(recipe.steps) > (_MOST_STEPS_TO_AVOID_A_LARGE_STORE if is_large else most):
        return True
    if node.op in VIEWS:
        return False
    is_trifling = len(recipe.steps) <= 4 and node.numel < _WORTH_A_LAUNCH
    if len(readers[node]) > 1 and not is_trifling and read_bytes > 2.25 * node.nbytes:
        return True
    return recipe.costly and _is_repeated(node, readers)


def _is_repeated(node: Node, readers: dict[Node, list[Node]]) -> bool:
    """Whether a large reader would recompute each element many times. Repeats along a row are hoisted, so free."""
    for reader in readers[node]:
        if reader.op is RESHAPE and _is_repeated(reader, readers):
            return True
        if reader.numel >= max(_WORTH_A_LAUNCH, 8 * node.numel) and reader.inputs[0] is node:
            last_varying = max((axis for axis, size in enumerate(node.shape) if size > 1), default=0)
            if reader.op is GATHER or (
                reader.op is BROADCAST and reader.shape[:last_varying] != node.shape[:last_varying]
            ):
                return True
    return False
