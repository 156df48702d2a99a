"""Shares out a scatter whose tiles would collide. Each tile scatters into a private copy of the destination.

A finishing kernel folds the copies in order. Their number follows from the sizes, and never from the threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from tgrad.ir.reductions import COMBINERS, identity
from tgrad.kernels.c.expressions import ExpressionWriter
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Access, Buffer, Kernel, Store, expr

_GRAIN = 16  # copies are padded to whole vectors, so that they share no cache line either


def privatised(kernel: Kernel, copies: int) -> tuple[Kernel, list[Kernel]]:
    """The kernel with its scatters aimed at the first copy, and the kernels that fold the copies."""
    private: dict[Buffer, Buffer] = {}
    finishers = []
    for buffer, combine in {x.target.buffer: x.combine for x in kernel.stores if x.combine}.items():
        length, axis = (buffer.span + _GRAIN - 1) // _GRAIN * _GRAIN, Axis(buffer.span)
        private[buffer] = Buffer("private", (copies, length), (length, 1), buffer.dtype, buffer.device)
        target = Access(buffer, Index.of(axis))
        terms = [target, *(Access(private[buffer], target.offset + copy * length) for copy in range(copies))]
        loads = [expr("load", (), buffer.dtype, term) for term in terms]
        total = functools.reduce(lambda a, b: expr(COMBINERS[combine], [a, b], a.dtype), loads)
        axes = tuple(target.offset.axes)
        finishers.append(Kernel(axes, (Store(target, total, frozenset(axes)),), origins=kernel.origins))
    stores = [
        replace(x, target=Access(private[x.target.buffer], x.target.offset)) if x.combine else x for x in kernel.stores
    ]
    return kernel.with_stores(stores), finishers


def own_copies(writer: ExpressionWriter) -> Iterator[str]:
    """The lines with which a tile moves on to its own copies, and clears them."""
    for buffer, combine in {x.target.buffer: x.combine for x in writer.kernel.stores if x.combine}.items():
        pointer, length = writer.pointer(buffer), writer.marks.size(buffer.strides[0], buffer)
        vectors = writer.type(buffer.dtype)
        # Adding -0.0 changes nothing, whereas adding 0.0 would turn a -0.0 in the destination into 0.0.
        is_float = buffer.dtype.is_floating_point
        empty = f"splat_{vectors}(-0.0)" if is_float else writer.literal(identity(combine, buffer.dtype), buffer.dtype)
        yield f"{pointer} += tile * {length};"
        yield f"for (i64 e = 0; e < {length}; e += {writer.lanes}) store_{vectors}(&{pointer}[e], {empty});"
