"""Values to differentiate by in the middle of a graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tgrad.ir.graph import ancestors, rebuild
from tgrad.ir.markers import CUSTOM_RESULT, with_rule
from tgrad.ir.node import Node
from tgrad.ir.sources import full_like, placeholder

_ANCHOR = placeholder("anchor", (), torch.float32, torch.device("cpu"), tracked=True)


def _pass_on(cotangents: Sequence[Node | None], *_: object) -> list[Node | None]:
    return [cotangents[0], None]


def variable(x: Node) -> Node:
    """`x` as a node that is tracked and new, so that a derivative by it sees no other use of `x`."""
    return with_rule([x], [x, _ANCHOR], _pass_on, object())[0]


def without_variables(roots: Sequence[Node]) -> list[Node]:
    """Puts each variable's value in its place, once no more derivatives will be taken by it."""

    def unmarked(node: Node) -> Node:
        is_variable = node.op is CUSTOM_RESULT and node.inputs[0].attrs.rule is _pass_on
        return node.inputs[0].inputs[1] if is_variable else node

    if _ANCHOR not in ancestors(roots):
        return list(roots)
    return rebuild(roots, {_ANCHOR: full_like(_ANCHOR, 0)}, unmarked)
