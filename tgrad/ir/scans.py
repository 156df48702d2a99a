"""Running sums and extremes along one axis."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tgrad.ir.elementwise import HALVES, cast, widen
from tgrad.ir.node import Kind, Node, Primitive, make


def scan(x: Node, axis: int, kind: str = "sum", reverse: bool = False) -> Node:
    """Each element folded with all before it, or with all after it. `kind` is "sum", "max" or "min".

    Only sums have a derivative: a running extreme is differentiated by gathering its winners.
    """
    if x.shape[axis] == 1:
        return x
    if x.dtype.itemsize < 4:
        return cast(scan(widen(x) if x.dtype in HALVES else cast(x, torch.int32), axis, kind, reverse), x.dtype)
    return make(SCAN, (x,), (axis, kind, reverse), x.shape, differentiable=kind == "sum")


def _evaluate(node: Node, x: torch.Tensor) -> torch.Tensor:
    axis, kind, reverse = node.attrs
    x = x.flip(axis) if reverse else x
    y: torch.Tensor = x.cumsum(axis, dtype=x.dtype) if kind == "sum" else getattr(x, f"cum{kind}")(axis).values
    return y.flip(axis) if reverse else y


def _derivative(node: Node, g: Node, _: Sequence[bool]) -> list[Node | None]:
    axis, kind, reverse = node.attrs
    return [scan(g, axis, kind, not reverse)]


SCAN = Primitive("scan", Kind.SCAN, scan, _evaluate, _derivative, attributes="axis kind reverse")
