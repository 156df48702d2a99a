"""Tells whether a value is read only within the row in which it is made, as by a shift along its last axes.

A row is a run of a buffer's elements that covers its fastest dimensions whole. It can then stay on chip.
"""

from __future__ import annotations

from collections.abc import Collection

from tgrad.ir.size import hint, same
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Access, Row
from tgrad.planner.pieces import Piece


def position_in(row: Collection[Axis], target: Access, access: Access) -> Index:
    """Where an access lies, counted from the start of the row that `target` stores."""
    terms = {axis: step for axis, step in access.offset.terms.items() if axis in row}
    return Index(terms, access.offset.constant - target.offset.constant)


def rows_with(read: Access, target: Access, reader: Piece) -> list[Row]:
    """The rows of `target`, shortest first, that the read stays within wherever its value is used.

    An offset alone cannot tell that: the element before a row's first may be padding, or the last of the row before.
    """
    buffer, corner = read.buffer, reader.corners.get((read.buffer, read.offset.constant))
    if corner is None or not (read.offset.is_affine and target.offset.is_affine):
        return []
    if any(value.op == "require" for value in reader.values):  # it could see a value that is not meant to be used
        return []
    rows, axes, length = [], list[Axis](), 1
    for axis in sorted(target.offset.axes, key=lambda axis: hint(target.offset.terms[axis])):
        if type(axis.size) is not int or not same(target.offset.terms[axis], length):
            break
        axes.append(axis)
        length *= axis.size
        dims = [(size, stride, at) for size, stride, at in zip(buffer.shape, buffer.strides, corner, strict=True)]
        inside = [(size, stride) for size, stride, _ in dims if type(stride) is int and stride < length]
        covers_dims = all(type(size) is int and size * stride <= length for size, stride in inside)
        start = sum(at * stride for _, stride, at in dims if type(stride) is not int or stride >= length)
        across = Index({x: step for x, step in read.offset.terms.items() if x not in axes}, start)
        own = Index({x: step for x, step in target.offset.terms.items() if x not in axes}, target.offset.constant)
        steps = position_in(axes, target, read)
        is_short = all(type(n) is int for n in (steps.constant, *steps.terms.values()))
        if covers_dims and across == own and is_short and all(abs(step) < length for step in steps.terms.values()):
            rows.append(Row(position_in(axes, target, target)))
    return rows
