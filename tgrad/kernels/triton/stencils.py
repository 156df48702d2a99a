"""Unrolls a stencil along its vectors, so that a neighbour comes from a register.

`x[j + 1]` is not aligned, so it would be loaded one element at a time, each under its own mask. With `j = 4 * J + u`,
three of the four neighbours are components of the aligned vector, and only the last needs a load. Values and masks that
neighbours share are then also computed once.
"""

from __future__ import annotations

import functools

import torch

from tgrad.ir.conditions import known
from tgrad.ir.size import exact_quotient, terms_of
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Expr, Kernel, constant, expr, extent_hint

_FEWEST_POINTS = 1 << 16  # a smaller kernel takes the time of its launch, and would only build more slowly
_MOST_VALUES = 2400  # after unrolling, for the same reason
_FEWEST_VECTORS = 4  # along the axis


def unrolled_stencil(kernel: Kernel) -> Kernel:
    """The kernel itself, unless it is pointwise, stores whole aligned vectors and loads some that are shifted."""
    if not kernel.axes or kernel.inner or kernel.reduced or extent_hint(kernel.axes) < _FEWEST_POINTS:
        return kernel
    fast = kernel.axes[-1]
    along = [access for access in kernel.accesses if access.offset.moves_by(fast, 1)]
    width = 8 if all(access.buffer.dtype.itemsize <= 2 for access in along) else 4
    vectors = exact_quotient(fast.size, width)
    if vectors is None or fast.hint < _FEWEST_VECTORS * width or width * len(kernel.values) > _MOST_VALUES:
        return kernel
    outer = Axis(vectors)
    first = Index.of(outer) * width
    shifts = {access: _shift(access.offset.substitute({fast: first}), width) for access in along}
    if not any(shifts.values()) or any(store.combine or shifts.get(store.target) != 0 for store in kernel.stores):
        return kernel
    simplify = functools.partial(_simplified, width=width)
    stores = [store.rewritten({fast: first + step}, simplify) for store in kernel.stores for step in range(width)]
    return kernel.with_stores(stores, axes=(*kernel.axes[:-1], outer))


def _shift(index: Index, width: int) -> int | None:
    """The remainder of an index by the width, if it is the same at every point."""
    shift = terms_of(index.constant).get((), 0) % width
    is_even = all(exact_quotient(part, width) is not None for part in (*index.terms.values(), index.constant - shift))
    return shift if is_even else None


def _truth(value: Expr) -> bool | None:
    return bool(value.attr) if value.op == "const" else None


def _simplified(value: Expr, width: int) -> Expr:
    if value.op == "lt" and value.args[0].op == "index":
        return _bound_test(value, value.args[0], value.args[1], width)
    if value.op == "le" and value.args[1].op == "index":
        return _bound_test(value, value.args[1], value.args[0], width)
    if value.op == "and" and value.dtype == torch.bool and any(map(_truth, value.args)):
        return value.args[1] if _truth(value.args[0]) else value.args[0]
    if value.op == "where" and _truth(value.args[0]) and value.args[1].axes == value.axes:
        return value.args[1]
    if value.op == "load" and value.args and _truth(value.args[0]):
        return expr("load", (), value.dtype, value.attr)
    return value


def _bound_test(test: Expr, position: Expr, bound: Expr, width: int) -> Expr:
    """`position < bound` or `bound <= position`, in one form for all the components of a vector that agree on it."""
    if bound.op not in ("const", "number") or position.dtype not in (torch.int32, torch.int64):
        return test
    index, (low, high) = position.attr, position.attr.bounds
    if not (known(-(2**31) + width, "<", low) and known(high, "<", 2**31)):
        return test  # the cast to its dtype may wrap
    if known(high, "<", bound.attr) if test.op == "lt" else known(bound.attr, "<=", low):
        return constant(True, torch.bool)
    rounded = expr("index", (), position.dtype, index + -(_shift(index + -bound.attr, width) or 0))
    return expr(test.op, [rounded if x is position else x for x in test.args], torch.bool)
