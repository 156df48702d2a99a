"""Arithmetic on shapes and strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tgrad.ir.conditions import known
from tgrad.ir.node import Shape
from tgrad.ir.size import concrete, hint


def dense_strides(shape: Sequence[int], like: Sequence[float] | None = None) -> Shape:
    """Strides without gaps: row-major, or with the axes in the order of the strides `like`."""
    order = list(range(len(shape)))
    if like is not None:
        placed = [axis for axis in order if hint(like[axis]) and shape[axis] > 1]
        for slot, axis in zip(placed, sorted(placed, key=lambda axis: -hint(like[axis])), strict=True):
            order[slot] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def symbolic_strides(shape: Sequence[int], strides: Sequence[int], unexplained: Callable[[int], int]) -> Shape:
    """Expressions for a real tensor's strides. `unexplained` gives one for an axis that continues no other."""
    sizes, found = concrete(tuple(shape)), list(strides)
    spans = {0: 0, 1: 1}
    for axis in sorted(range(len(sizes)), key=lambda axis: (strides[axis], sizes[axis] > 1)):
        stride = strides[axis]
        found[axis] = spans[stride] if stride in spans else spans.setdefault(stride, unexplained(axis))
        if stride and sizes[axis] > 1:
            spans[stride * sizes[axis]] = found[axis] * shape[axis]
    return tuple(found)


def same_layout(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Strides of axes of size 1, and of empty tensors, mean nothing."""
    return 0 in shape or all(size == 1 or known(a, "==", b) for size, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return same_layout(shape, strides, dense_strides(shape, strides))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each axis steps over all that the axes of smaller stride reach."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True), key=hint):
        if size > 1 and not known(stride, ">", reach):
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes of two non-empty shapes that hold the same elements. Axes of size 1 are left out."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1][::-1] for shape in (old, new))
    while olds:
        left, right = [olds.pop()], [news.pop()]
        while not known(difference := math.prod(old[a] for a in left) - math.prod(new[a] for a in right), "==", 0):
            if not (olds and news):  # symbolic sizes whose equality does not show in their form
                left, right, olds, news = left + olds[::-1], right + news[::-1], [], []
                break
            if hint(difference) < 0:
                left.append(olds.pop())
            else:
                right.append(news.pop())
        yield left, right


def reshaped_strides(old: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> Shape | None:
    """The strides of a reshape that moves no data, or None if it would have to."""
    result = list(dense_strides(new))
    if 0 in old:
        return tuple(result)
    for left, right in reshape_groups(old, new):
        if not all(known(strides[a], "==", strides[b] * old[b]) for a, b in itertools.pairwise(left)):
            return None
        step = strides[left[-1]]
        for axis in reversed(right):
            result[axis], step = step, step * new[axis]
    return tuple(result)
