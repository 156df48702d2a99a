"""Running sums, products and extremes along one axis, and linear recurrences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tgrad.ir.elementwise import HALVES, cast, widen
from tgrad.ir.movement import concat, narrow, resized, with_sizes
from tgrad.ir.node import Kind, Node, Primitive, Scalar, make
from tgrad.ir.sources import full_like


def scan(x: Node, axis: int, kind: str = "sum", reverse: bool = False) -> Node:
    """Each element folded with all before it, or with all after it. `kind` is "sum", "prod", "max" or "min".

    A running extreme has no derivative: it is differentiated by gathering its winners.
    """
    if x.shape[axis] == 1:
        return x
    if x.dtype.itemsize < 4:
        return cast(scan(widen(x) if x.dtype in HALVES else cast(x, torch.int32), axis, kind, reverse), x.dtype)
    return make(SCAN, (x,), (axis, kind, reverse), x.shape, differentiable=kind in ("sum", "prod"))


def recurrence(a: Node, b: Node, axis: int, reverse: bool = False) -> Node:
    """h[t] = a[t] * h[t - 1] + b[t], starting from 0, or the same from the other end. For float32 and float64."""
    if b.shape[axis] == 1:
        return b
    return make(SCAN, (with_sizes(a, b.shape), b), (axis, "linear", reverse), b.shape)


def previous(x: Node, axis: int, first: Scalar, reverse: bool = False) -> Node:
    """For each element the one that a scan met just before it, and `first` where the scan starts."""
    start = full_like(x, first, resized(x.shape, axis, 1))
    rest = narrow(x, axis, int(reverse), x.shape[axis] - 1)
    return with_sizes(concat([rest, start] if reverse else [start, rest], axis), x.shape)


def _build(*args: Any) -> Node:
    *operands, axis, kind, reverse = args
    return recurrence(operands[0], operands[1], axis, reverse) if kind == "linear" else scan(*args)


def _evaluate(node: Node, *operands: torch.Tensor) -> torch.Tensor:
    axis, kind, reverse = node.attrs
    x, *rest = (operand.flip(axis) if reverse else operand for operand in operands)
    if kind == "linear":
        y = _by_doubling(x.movedim(axis, 0), rest[0].movedim(axis, 0)).movedim(0, axis)
    elif kind in ("sum", "prod"):
        y = getattr(x, f"cum{kind}")(axis, dtype=x.dtype)
    else:
        y = getattr(x, f"cum{kind}")(axis).values
    return y.flip(axis) if reverse else y


def _by_doubling(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b, distance = a.clone(), b.clone(), 1
    while distance < len(b):
        b[distance:] += a[distance:] * b[:-distance]
        a[distance:] = a[distance:] * a[:-distance]
        distance *= 2
    return b


def _derivative(node: Node, g: Node, _: Sequence[bool]) -> list[Node | None]:
    """A product's derivative divides by nothing, so it is right at zeros, at every order."""
    axis, kind, reverse = node.attrs
    if kind == "sum":
        return [scan(g, axis, kind, not reverse)]
    total = recurrence(previous(node.inputs[0], axis, 0, not reverse), g, axis, not reverse)
    if kind == "prod":
        return [total * previous(node, axis, 1, reverse)]
    return [total * previous(node, axis, 0, reverse), total]


SCAN = Primitive("scan", Kind.SCAN, _build, _evaluate, _derivative, attributes="axis kind reverse")
