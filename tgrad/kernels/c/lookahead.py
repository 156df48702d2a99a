"""Prefetches the rows that a gather or a scatter will reach a few steps on. No hardware prefetcher can guess them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tgrad.ir.size import hint
from tgrad.kernels.c.expressions import ExpressionWriter
from tgrad.kernels.c.tiling import Tiling, cost
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import ALONG_ROWS, Access, Expr, Store, constant, looked_up, walk

_ROWS_AHEAD = 8
_SMALLEST_TABLE = 512 << 10  # bytes; a smaller one stays in the second cache
_MOST_ROW_BYTES = 512  # the hardware follows a longer row by itself
_MOST_COST = 48  # of an index, which is computed twice
_LINE = 64


def prefetch_rows(writer: ExpressionWriter, accesses: Iterable[Access], axis: Axis) -> None:
    """Call this first in the loop over `axis`, with the accesses that the loop makes."""
    tiling = writer.tiling
    depth = tiling.loops.index(axis) + 1
    rows = [_unchecked(access) for access in dict.fromkeys(accesses) if _picks_row(access, axis, tiling)]
    if not rows:
        return
    # A short loop, as over the neighbours of a point, ends too soon to look ahead in.
    picking = [
        x for x in tiling.loops[:depth] if any(x in index.axes for row in rows for index in looked_up(row.offset))
    ]
    is_short = len(picking) > 1 and axis.hint < 8 * _ROWS_AHEAD
    stepped, steps = (picking[-2], math.ceil(_ROWS_AHEAD / axis.hint)) if is_short else (axis, _ROWS_AHEAD)
    names, last = writer.variables, f"{writer.marks.size(stepped.size, stepped)} - 1"
    starts = {x: f"{names[x]}_start" if x in tiling.tile else "0" for x in tiling.loops[depth:]}
    with writer.block("/* rows ahead */"):
        writer.line(f"const i64 ahead = smaller({names[stepped]} + {steps}, {last});")
        writer.known, writer.variables = {}, {**names, **starts, stepped: "ahead"}
        for row in rows:
            for value in writer.missing(looked_up(row.offset)):
                writer.define(value)
            elements = math.prod(hint(tiling.tile.get(x, x.size)) for x in starts if x in row.offset.terms)
            nbytes = elements * row.buffer.dtype.itemsize
            nbytes += _LINE - 1 if nbytes % _LINE and _LINE % nbytes else 0  # it may start anywhere in a line
            writer.line(f"prefetch({writer.address(row)}, {min(nbytes, _MOST_ROW_BYTES)});")
    writer.variables = names


def _picks_row(access: Access, axis: Axis, tiling: Tiling) -> bool:
    """Whether each step of the axis takes the access to another contiguous row, at a place that the data decide."""
    values = walk(looked_up(access.offset))
    picking = [x for x in tiling.loops if any(x in value.axes for value in values)]
    return (
        picking[-1:] == [axis]
        and tiling.loops.index(axis) < tiling.loops.index(tiling.vector)
        and access.offset.moves_by(tiling.vector, 1)
        and access.buffer.elements * access.buffer.dtype.itemsize >= _SMALLEST_TABLE
        and not any(value.op in ALONG_ROWS for value in values)
        and cost(values, tiling.vector) <= _MOST_COST
    )


def _unchecked(access: Access) -> Access:
    """An index is checked when its own step comes. It is clamped, so it is safe to follow before that."""

    def passed(value: Expr) -> Expr:
        return value.args[0] if value.op == "require" else value

    return Store(access, constant(0, access.buffer.dtype), frozenset()).rewritten({}, passed).target
