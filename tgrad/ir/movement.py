"""Index maps, and the sum that undoes a broadcast. Each primitive here is linear, so its derivative is another."""

from __future__ import annotations

import bisect
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tgrad.ir.conditions import demand, known
from tgrad.ir.node import PRIMITIVES, Kind, Node, Primitive, Shape, make
from tgrad.ir.size import hint
from tgrad.ir.sources import CONST, full_like, index_dtype, iota
from tgrad.ir.strides import reshaped_strides


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _uniform(x: Node, shape: Sequence[int]) -> Node | None:
    return full_like(x, x.attrs.value, shape) if x.op is CONST else None


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if not demand(math.prod(shape), "==", x.numel):
        raise ValueError(f"cannot reshape {x} to {shape}")
    if x.op is RESHAPE:
        x = x.inputs[0]
    if shape == x.shape:
        return x
    if (folded := _uniform(x, shape)) is not None:
        return folded
    return make(RESHAPE, (x,), (shape,), shape)


def with_sizes(x: Node, shape: Sequence[int]) -> Node:
    """`x`, whose sizes must equal these, spelled as these. A symbolic size may have more than one expression."""
    if x.shape == shape:
        return x
    if x.ndim != len(shape) or not all(demand(old, "==", new) for old, new in zip(x.shape, shape, strict=True)):
        raise ValueError(f"{x} should have the shape {tuple(shape)}")
    return reshape(x, shape)


RESHAPE = Primitive(
    "reshape",
    Kind.MOVEMENT,
    reshape,
    lambda node, x: x.reshape(node.shape),
    lambda node, g, _: [reshape(g, node.inputs[0].shape)],
    attributes="shape",
)


def permute(x: Node, order: Sequence[int]) -> Node:
    order = tuple(order)
    if x.op is PERMUTE:
        x, order = x.inputs[0], tuple(x.attrs.order[axis] for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved) or x.op is CONST:
        return reshape(x, shape)
    return make(PERMUTE, (x,), (order,), shape)


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


PERMUTE = Primitive(
    "permute",
    Kind.MOVEMENT,
    permute,
    lambda node, x: x.permute(node.attrs.order),
    lambda node, g, _: [permute(g, inverse_order(node.attrs.order))],
    attributes="order",
)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    """Repeats `x` along its axes of size 1 and along new leading axes."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    pairs = list(zip((1,) * (len(shape) - x.ndim) + x.shape, shape, strict=True))
    if any(old != 1 and not demand(old, "==", new) for old, new in pairs):
        raise ValueError(f"cannot broadcast {x} to {shape}")
    if x.op is BROADCAST:
        return broadcast(x.inputs[0], shape)
    x = reshape(x, [new if old != 1 or new == 1 else 1 for old, new in pairs])
    if shape == x.shape:
        return x
    if (folded := _uniform(x, shape)) is not None:
        return folded
    return make(BROADCAST, (x,), (shape,), shape)


def _sum_over_repeats(node: Node, g: Node, _: Sequence[bool]) -> list[Node]:
    axes = [axis for axis, size in enumerate(node.inputs[0].shape) if size != node.shape[axis]]
    return [PRIMITIVES["sum"].build(g, axes)]


BROADCAST = Primitive(
    "broadcast", Kind.MOVEMENT, broadcast, lambda node, x: x.expand(node.shape), _sum_over_repeats, attributes="shape"
)


def narrow(x: Node, axis: int, start: int, size: int) -> Node:
    if not (demand(0, "<=", start) and demand(0, "<=", size) and demand(start + size, "<=", x.shape[axis])):
        raise ValueError(f"cannot take [{start}:{start + size}] along axis {axis} of {x}")
    shape = resized(x.shape, axis, size)
    while shape != x.shape and x.op in (NARROW, CONCAT) and x.attrs.axis == axis:
        if x.op is NARROW:
            x, start = x.inputs[0], x.attrs.start + start
            continue
        offsets = piece_offsets(x)
        position = bisect.bisect(offsets, hint(start), key=hint) - 1
        end = offsets[position] + x.inputs[position].shape[axis]
        if not (known(offsets[position], "<=", start) and known(start + size, "<=", end)):
            break
        x, start = x.inputs[position], start - offsets[position]
    if shape == x.shape:
        return x
    if (folded := _uniform(x, shape)) is not None:
        return folded
    return make(NARROW, (x,), (axis, start, size), shape)


def _pad_back(node: Node, g: Node, _: Sequence[bool]) -> list[Node]:
    axis, start, size = node.attrs
    return [pad(g, axis, start, node.inputs[0].shape[axis] - start - size)]


NARROW = Primitive(
    "narrow", Kind.MOVEMENT, narrow, lambda node, x: x.narrow(*node.attrs), _pad_back, attributes="axis start size"
)


def pad(x: Node, axis: int, before: int, after: int) -> Node:
    """Adds zeros at both ends of an axis."""
    if known(before, "==", 0) and known(after, "==", 0):
        return x
    shape = resized(x.shape, axis, before + x.shape[axis] + after)
    if x.op is CONST and x is full_like(x, 0):
        return full_like(x, 0, shape)
    return make(PAD, (x,), (axis, before, after), shape)


def _evaluate_pad(node: Node, x: torch.Tensor) -> torch.Tensor:
    axis, before, after = node.attrs
    return torch.constant_pad_nd(x, (0, 0) * (node.ndim - 1 - axis) + (before, after))


PAD = Primitive(
    "pad",
    Kind.MOVEMENT,
    pad,
    _evaluate_pad,
    lambda node, g, _: [narrow(g, node.attrs.axis, node.attrs.before, node.inputs[0].shape[node.attrs.axis])],
    attributes="axis before after",
)


def concat(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    if any((x.ndim, x.dtype) != (first.ndim, first.dtype) for x in pieces):
        raise ValueError(f"cannot concatenate {pieces} along axis {axis}")
    pieces = [with_sizes(x, resized(first.shape, axis, x.shape[axis])) for x in pieces]
    if len(pieces) == 1:
        return first
    starts = list(itertools.accumulate((x.shape[axis] for x in pieces), initial=0))
    if first.op is NARROW and all(
        x.op is NARROW and x.inputs[0] is first.inputs[0] and (x.attrs.axis, x.attrs.start) == (axis, start)
        for x, start in zip(pieces, starts, strict=False)
    ):
        return narrow(first.inputs[0], axis, 0, starts[-1])
    return make(CONCAT, pieces, (axis,), resized(first.shape, axis, starts[-1]))


_offsets: weakref.WeakKeyDictionary[Node, Sequence[int]] = weakref.WeakKeyDictionary()


def piece_offsets(joined: Node) -> Sequence[int]:
    """Where each operand of a concatenation starts. Remembered, because each operand's slice asks again."""
    if joined not in _offsets:
        _offsets[joined] = (0, *itertools.accumulate(x.shape[joined.attrs.axis] for x in joined.inputs[:-1]))
    return _offsets[joined]


def _build_concat(*args: Any) -> Node:
    return concat(args[:-1], args[-1])


def _split_back(node: Node, g: Node, _: Sequence[bool]) -> list[Node]:
    (axis,) = node.attrs
    return [narrow(g, axis, at, x.shape[axis]) for x, at in zip(node.inputs, piece_offsets(node), strict=True)]


CONCAT = Primitive(
    "concat",
    Kind.MOVEMENT,
    _build_concat,
    lambda node, *xs: torch.cat(xs, node.attrs.axis),
    _split_back,
    attributes="axis",
)


def flip(x: Node, axis: int) -> Node:
    return x if x.shape[axis] <= 1 or x.op is CONST else make(FLIP, (x,), (axis,), x.shape)


FLIP = Primitive(
    "flip",
    Kind.MOVEMENT,
    flip,
    lambda node, x: x.flip(node.attrs.axis),
    lambda node, g, _: [flip(g, *node.attrs)],
    attributes="axis",
)

VIEWS = frozenset({RESHAPE, PERMUTE, BROADCAST, NARROW})
"""The primitives that strides alone can often express."""


def strides_of_view(view: Node, strides: Shape) -> Shape | None:
    """From those of its operand. None if it would have to move data."""
    source = view.inputs[0]
    if view.op is RESHAPE:
        return reshaped_strides(source.shape, strides, view.shape)
    if view.op is PERMUTE:
        return tuple(strides[axis] for axis in view.attrs.order)
    if view.op is BROADCAST:
        axes = zip(strides, source.shape, view.shape, strict=True)
        return tuple(stride if old == new else 0 for stride, old, new in axes)
    return strides


def squeeze(x: Node, axes: Sequence[int]) -> Node:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def unsqueeze(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def select(x: Node, axis: int, position: int) -> Node:
    return squeeze(narrow(x, axis, position, 1), [axis])


def swap_axes(x: Node, first: int, second: int) -> Node:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def every_nth(x: Node, axis: int, start: int, size: int, step: int) -> Node:
    """A slice with a step: one column of the axis folded into rows of `step`."""
    if step == 1 or size <= 1:
        return narrow(x, axis, start, size)
    step = int(step)
    x = pad(x, axis, 0, -x.shape[axis] % step)
    folded = reshape(x, (*x.shape[:axis], x.shape[axis] // step, step, *x.shape[axis + 1 :]))
    return select(narrow(folded, axis, start // step, size), axis + 1, start % step)


def positions(shape: Sequence[int], axis: int, device: torch.device, dtype: torch.dtype | None = None) -> Node:
    """Each element's coordinate along `axis`."""
    line = iota(shape[axis], dtype or index_dtype(shape[axis]), device)
    return broadcast(reshape(line, resized((1,) * len(shape), axis, shape[axis])), shape)
