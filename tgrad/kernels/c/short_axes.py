"""Runs a short innermost axis together with the next, as the channels of all groups in a channels-last group norm.

Alone it would leave vectors partly empty. What is indexed by only one of the two then needs a division, so this is done
only where a tile can gather such values once and use them many times.
"""

from __future__ import annotations

from tgrad.ir.size import same
from tgrad.kernels.c.tiling import LONG_REUSE
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Kernel, Reduction, Store, expr, extent_hint
from tgrad.kernels.transforms import flattened, in_two_steps

_SHORT = 32
_FEWEST_ELEMENTS = 1 << 17  # fewer would not repay a finishing kernel


def without_short_axis(kernel: Kernel) -> tuple[Kernel, list[Kernel]]:
    """A reduction over only one of the two axes keeps both. The kernels that then finish it are returned second."""
    if not _gains(kernel):
        return kernel, []
    pair = kernel.axes[-2:]
    by_domain: dict[frozenset[Axis], list[Store]] = {}
    for store in kernel.stores:
        by_domain.setdefault(store.axes, []).append(store)
    stores, finishers = [], []
    for domain, group in by_domain.items():
        left_out = [axis for axis in pair if axis not in domain]
        if len(left_out) == 1:
            partials, finisher = in_two_steps(kernel, group, left_out)
            stores += [_keeping(partial, *left_out) for partial in partials]
            finishers.append(finisher)
        else:
            stores += group
    return flattened(kernel.with_stores(stores), pair), finishers


def _gains(kernel: Kernel) -> bool:
    if len(kernel.axes) < 3 or kernel.inner or extent_hint(kernel.axes) < _FEWEST_ELEMENTS:
        return False
    *others, outer, short = kernel.axes
    if type(short.size) is not int or short.size > _SHORT or any(store.combine for store in kernel.stores):
        return False

    def runs_on(index: Index) -> bool:
        stride = index.stride(short)
        return stride is not None and same(index.stride(outer), stride * short.size)

    divided = [index for index in kernel.indices() if not runs_on(index)]
    reusing = [x for x in others if x.hint >= LONG_REUSE and not any(x in index.axes for index in divided)]
    is_streamed = any(x.offset.moves_by(short, 1) and x.offset.axes == {*kernel.axes} for x in kernel.accesses)
    return bool(reusing) and is_streamed and not any(axes <= {outer, short} for axes in kernel.reduced)


def _keeping(partial: Store, axis: Axis) -> Store:
    value = partial.value
    reduction = Reduction(value.attr.kind, value.attr.axes - {axis})
    return Store(partial.target, expr("reduce", value.args, value.dtype, reduction), partial.axes)
