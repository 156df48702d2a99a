"""Which forward values may be computed a second time, and which of them a checkpoint asks for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from tgrad import ir
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import LIBRARY, RESULT, rounds
from tgrad.ir.markers import CUSTOM_RESULT, KEPT, NAMED, STOP
from tgrad.ir.movement import VIEWS

_COMPARISONS = {"eq", "ne", "lt", "le"}
_COMPARING_CALLS = {"_cdist_backward", "_pdist_backward", "_segment_reduce_backward"}
_STEPS_TO_A_COMPARISON = 8  # enough for `(x / x.abs().amax() * 127).clamp(-127, 127)`


def checkpoint_of(node: Node) -> int:
    """The number of the checkpoint that a node, or the op that it differentiates, was traced in. 0 outside any."""
    return node.origin.checkpoint if node.origin else 0


def has_checkpoints(graph: Graph) -> bool:
    return any(node.tracked and checkpoint_of(node) for node in graph.nodes)


def variable_nodes(nodes: Iterable[Node]) -> set[Node]:
    """Those that are not made of constants alone. The others are shared between traces, so their origin may be any."""
    found: set[Node] = set()
    for node in nodes:
        if node.op.kind in (Kind.INPUT, Kind.OPAQUE) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def is_repeatable(node: Node) -> bool:
    """Draws are not, nor are other libraries' ops, which may have effects, nor calls whose sizes depend on values."""
    call = node.inputs[0] if node.op is RESULT else node
    if call.op is LIBRARY:
        return bool(getattr(call.attrs.routine, "is_repeatable", False))
    return node.op.kind is not Kind.INPUT and node.op is not KEPT and not has_nonlinear_rule(node)


def is_alias(node: Node) -> bool:
    return node.op in VIEWS or node.op in (STOP, NAMED)


def unaliased(node: Node) -> Node:
    while is_alias(node):
        node = node.inputs[0]
    return node


def _marked(node: Node) -> Node:
    """What an alias, or a custom Function's result, stands for."""
    return node.inputs[0].inputs[node.attrs.position] if node.op is CUSTOM_RESULT else node.inputs[0]


def spellings(node: Node) -> Iterator[Node]:
    """The node, and in turn each that it only views or marks."""
    yield node
    while node.op is CUSTOM_RESULT or is_alias(node):
        node = _marked(node)
        yield node


def choices(forward: Graph) -> set[Node]:
    """The indices that the forward pass finds and then uses, as a router does. At a near tie, a second run may not."""
    read = {x for node in forward.nodes for x in node.inputs if x.op is RESULT or x.op.kind is Kind.REDUCE}
    return {x for x in read if x.dtype in (torch.int32, torch.int64)}


def _sources(node: Node) -> Sequence[Node]:
    if node.op is CUSTOM_RESULT:
        return [_marked(node)]
    return node.inputs[0].inputs if node.op is RESULT else node.inputs


def _nearby(roots: Iterable[Node]) -> set[Node]:
    """The roots, and what they are computed from in a few elementwise steps."""
    found: set[Node] = set()
    for _ in range(_STEPS_TO_A_COMPARISON):
        new = {x for root in roots for x in spellings(root) if x.op.kind is not Kind.SOURCE} - found
        found |= new
        roots = [x for node in new if node.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) for x in node.inputs]
    return found


def _selects(node: Node) -> bool:
    """Whether its elements may be those of an operand, as a maximum's or a median's are."""
    may = node.op is RESULT or node.op.name in ("max", "min") or node.op.kind in (Kind.SCAN, Kind.SCATTER)
    return may and node.dtype.is_floating_point


def compared_values(roots: Iterable[Node]) -> Iterator[set[Node]]:
    """For each comparison of a value with its own maximum or the like, all that lies between the value and it.

    A recomputed value may round differently, and then no element would equal the saved maximum. So none of
    these may be saved if the value is recomputed.
    """
    for node in ir.ancestors(roots):
        is_call = node.op is LIBRARY and node.attrs.routine.name in _COMPARING_CALLS
        if is_call or (node.op.name in _COMPARISONS and node.inputs[0].dtype.is_floating_point):
            yield from _extremes_of_operands(node)


def shifts(roots: Iterable[Node]) -> Iterator[set[Node]]:
    """The same for each `exp(x - x.max())`, as in a softmax. It overflows if a large `x` outgrows the saved maximum."""
    for node in ir.ancestors(roots):
        if node.op.name == "exp":
            yield from _extremes_of_operands(node)


def _extremes_of_operands(node: Node) -> Iterator[set[Node]]:
    near = _nearby(node.inputs)
    for selected in filter(_selects, near):
        behind = _nearby(_sources(selected))
        between = set[Node]()
        for x in sorted((near | behind) - (common := near & behind), key=lambda x: x.serial):
            if any(source in common or source in between for source in _sources(x)):
                between.add(x)
        if between:
            yield between


def compared_sources(between: set[Node]) -> set[Node]:
    """The values whose maximum, or the like, is taken."""
    return {x for node in between for x in _sources(node) if x.dtype.is_floating_point} - between


def is_rounded_anew(values: Iterable[Node], saved: Collection[Node]) -> bool:
    again = set(ir.ancestors(values, stop_at=saved)).difference(saved)
    return any(x.op is RESULT or rounds(x) for x in again)


def is_summed_anew(values: Iterable[Node], saved: Collection[Node], repeated: Collection[Node]) -> bool:
    """Whether their terms may be added in another order. Every pass computes the `repeated` nodes alike."""
    again = set(ir.ancestors(values, stop_at=saved)).difference(saved, repeated)
    return any(x.op.kind in (Kind.OPAQUE, Kind.REDUCE, Kind.SCAN, Kind.SCATTER) for x in again)


class Checkpoints:
    """`inside` are the values that never leave their checkpoint. `borders` enter or leave one."""

    def __init__(self, forward: Graph, compared: Collection[set[Node]]) -> None:
        variables = variable_nodes(forward.nodes)
        members = {x for x in variables if checkpoint_of(x) and is_repeatable(x) and not is_alias(x)}
        self.borders = set(map(unaliased, forward.outputs)) & members
        for node in forward.nodes:
            if node in variables and not is_alias(node):  # a view is made by its first reader, wherever that is
                operands = variables.intersection(map(unaliased, node.inputs))
                self.borders.update(x for x in operands if checkpoint_of(x) != checkpoint_of(node))
        self.compared = set[Node]().union(*(each for each in compared if not members.isdisjoint(each)))
        self.borders -= self.compared
        self.inside = members - self.borders
