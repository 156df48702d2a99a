"""Changes to a kernel that every renderer needs on the way to tiling it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tgrad.ir.size import hint, same
from tgrad.ir.strides import dense_strides
from tgrad.kernels.index import Axis, Index, Lookup, digits, weighted
from tgrad.kernels.kernel import Access, Buffer, Kernel, Reduction, Store, expr, extent, walk


def flattened(kernel: Kernel, group: Sequence[Axis]) -> Kernel:
    """Runs axes of one role as a single axis, in the place of the last."""
    if len(group) < 2:
        return kernel
    flat = Axis(extent(group))
    coordinates = dict(zip(group, digits(Index.of(flat), [axis.size for axis in group]), strict=True))
    inner = (kernel.inner - {*group}) | {flat} if group[0] in kernel.inner else kernel.inner
    return kernel.with_stores(
        (store.rewritten(coordinates) for store in kernel.stores),
        axes=tuple(flat if axis is group[-1] else axis for axis in kernel.axes if axis not in group[:-1]),
        inner=inner,
    )


def coalesced(kernel: Kernel) -> Kernel:
    """Flattens axes wherever that needs no division."""
    indices = list(kernel.indices())

    def can_merge(outer: Axis, axis: Axis) -> bool:
        """Whether one step of `outer` is a whole run of `axis`, in every index."""
        if kernel.role(outer) != kernel.role(axis):
            return False
        strides = ((index.stride(outer), index.stride(axis)) for index in indices)
        return all(stride is not None and same(outer_stride, stride * axis.size) for outer_stride, stride in strides)

    runs: list[list[Axis]] = []
    for axis in kernel.axes:  # in a transpose, axes that can merge need not be neighbours
        if run := next((run for run in reversed(runs) if can_merge(run[-1], axis)), None):
            run.append(axis)
        else:
            runs.append([axis])
    for run in runs:
        kernel = flattened(kernel, run)
    return kernel


def split(kernel: Kernel, counts: Mapping[Axis, int]) -> tuple[Kernel, list[Kernel]]:
    """Spreads each axis over `counts[axis]` workers. A count may be symbolic, and then may be 1.

    A reduction across workers stores one partial result for each. The finishing kernels, returned second, reduce
    those in a fixed order, which keeps results the same from run to run, and do whatever followed the reduction.
    """
    reduced = frozenset[Axis]().union(*kernel.reduced)
    parts = {axis: Axis(counts[axis]) for axis in kernel.axes if axis in reduced and not same(counts.get(axis, 1), 1)}
    by_domain: dict[frozenset[Axis], list[Store]] = {}
    for store in kernel.stores:
        by_domain.setdefault(store.axes, []).append(store)
    stores, finishers = [], []
    for domain, group in by_domain.items():
        spread = [part for axis, part in parts.items() if axis not in domain]
        if spread:
            partials, finisher = in_two_steps(kernel, group, spread)
            stores += partials
            finishers.append(finisher)
        else:
            stores += group
    return kernel.with_stores(stores, parts=parts), finishers


def in_two_steps(kernel: Kernel, stores: Sequence[Store], parts: Sequence[Axis]) -> tuple[list[Store], Kernel]:
    """The stores of the partial results, and the kernel that finishes `stores` from them."""
    kept = [axis for axis in kernel.axes if axis in stores[0].axes]
    layout = [*parts, *kept]
    shape = tuple(axis.size for axis in layout)
    offset = weighted([Index.of(axis) for axis in layout], dense_strides(shape))
    partials, totals = [], {}
    for value in walk((store.value for store in stores), enter=lambda value: value.op != "reduce"):
        if value.op == "reduce":
            buffer = Buffer("partial", shape, dense_strides(shape), value.dtype, stores[0].target.buffer.device)
            own_part = expr("reduce", value.args, value.dtype, value.attr._replace(axes=value.attr.axes - {*parts}))
            partials.append(Store(Access(buffer, offset), own_part, frozenset(layout)))
            loaded = expr("load", (), value.dtype, Access(buffer, offset))
            totals[value] = expr("reduce", [loaded], value.dtype, Reduction(value.attr.kind, frozenset(parts)))
    finished = tuple(store.rewritten({}, lambda value: totals.get(value, value)) for store in stores)
    return partials, Kernel(tuple(layout if totals else kept), finished, origins=kernel.origins)


def interleaved(accesses: Iterable[Access], axis: Axis, widths: Sequence[int]) -> list[list[Access]]:
    """Sets of accesses that together cover a contiguous run along `axis`, like the x, y and z of points."""
    present = dict.fromkeys(accesses)
    groups = []
    for first in sorted(present, key=lambda access: hint(access.offset.constant)):
        if first.offset.moves_by(axis, *widths) and not any(isinstance(atom, Lookup) for atom in first.offset.atoms()):
            group = [Access(first.buffer, first.offset + step) for step in range(first.offset.terms[axis])]
            if all(access in present for access in group):
                groups.append(group)
                for access in group:
                    del present[access]
    return groups
