"""Moves the stores of inputs' new values to a last phase, where they go straight into the inputs.

That phase holds nothing else, and nothing in it can fail. All other work runs before it and sees the old values. A new
value that cannot be stored so keeps its own buffer, which the caller copies into the input.
"""

from __future__ import annotations

import dataclasses
import graphlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tgrad.ir.size import hint, same
from tgrad.ir.strides import dense_strides, is_dense, same_layout
from tgrad.kernels.index import Index, weighted
from tgrad.kernels.kernel import ALONG_ROWS, Access, Buffer, Expr, Kernel, Store, expr, walk
from tgrad.planner.plan import LibraryCall, Plan, View
from tgrad.policy import Policy
from tgrad.rewrites.ownership import Request


class _Update(NamedTuple):
    """A store that could wait for the last phase. It still goes into the new value's own buffer."""

    source: Kernel
    store: Store
    reductions: Sequence[Store]  # what `source` would store for it instead
    loads: Sequence[Access]


_Group = tuple[Buffer, ...]  # the new values that one kernel of the last phase stores


def with_updates_in_place(plan: Plan, requests: Sequence[Request], policy: Policy) -> Plan:
    inputs = _inputs_by_new_value(plan, requests)
    kernels = [step for step in plan.steps if isinstance(step, Kernel) and not step.matrix] if inputs else []
    store_counts = Counter(store.target.buffer for kernel in kernels for store in kernel.stores)
    updates = {
        store.target.buffer: update
        for kernel in kernels
        for store in kernel.stores
        if store.target.buffer in inputs and store_counts[store.target.buffer] == 1
        if (update := _as_update(store, kernel, inputs)) is not None
    }
    rejected = _holding_memory(updates, {*plan.inputs, *(view.buffer for view in plan.outputs)}, policy)
    while updates := {new: update for new, update in updates.items() if new not in rejected}:
        if rejected := updates.keys() & _read_earlier(plan, updates):
            continue
        order, rejected = _ordered(_groups(updates, inputs), updates, inputs)
        if not rejected:
            return _moved(plan, order, updates, {new: inputs[new] for new in updates})
    return plan


def _inputs_by_new_value(plan: Plan, requests: Sequence[Request]) -> dict[Buffer, Buffer]:
    """Only where each element has the same offset in both."""
    uses, found = Counter([*plan.inputs, *(view.buffer for view in plan.outputs)]), {}
    for view, request in zip(plan.outputs, requests, strict=True):
        if request.written_input is not None and uses[view.buffer] == 1:
            old = plan.inputs[request.written_input]
            lies_alike = is_dense(old.shape, old.strides) and same_layout(old.shape, view.strides, old.strides)
            if lies_alike and same((view.offset, view.buffer.span), (0, old.span)):
                found[view.buffer] = old
    return found


def _as_update(store: Store, kernel: Kernel, new_values: Collection[Buffer]) -> _Update | None:
    """What the kernel stores anyway is read back, and so are its reductions. The rest has to be pointwise."""
    reductions = _stored_reductions(store, kernel)
    in_memory = {
        other.value: expr("load", (), other.value.dtype, other.target)
        for other in (*kernel.stores, *reductions)
        if other.axes == store.axes and other.value.children and other.value.dtype == other.target.buffer.dtype
        if not other.combine and other.target.buffer not in new_values
    }
    if in_memory:
        store = store.rewritten({}, lambda value: in_memory.get(value, value))
    values = walk(store.roots)
    # A back end may keep a value that varies along only some axes in scratch memory, which it can fail to allocate.
    is_pointwise = all(x.op not in (*ALONG_ROWS, "require") and x.axes in (store.axes, set()) for x in values)
    if store.combine or not is_pointwise or not store.target.offset.is_affine:
        return None
    return _Update(kernel, store, reductions, [value.attr for value in values if value.op == "load"])


def _stored_reductions(store: Store, kernel: Kernel) -> list[Store]:
    axes = [axis for axis in kernel.axes if axis in store.axes]
    shape = tuple(axis.size for axis in axes)
    offset = weighted([Index.of(axis) for axis in axes], strides := dense_strides(shape))
    return [
        Store(Access(Buffer("reduced", shape, strides, x.dtype, store.target.buffer.device), offset), x, store.axes)
        for x in walk(store.roots, enter=lambda x: x.op != "reduce")
        if x.op == "reduce" and x.attr.axes == set(kernel.axes) - store.axes
    ]


def _bytes(buffer: Buffer) -> int:
    return hint(buffer.span) * buffer.dtype.itemsize


def _holding_memory(updates: Mapping[Buffer, _Update], lasting: Collection[Buffer], policy: Policy) -> set[Buffer]:
    """Those that would keep a temporary alive to the end, when their own buffers are much smaller."""
    readers: dict[Buffer, set[Buffer]] = {}
    for new, update in updates.items():
        for load in update.loads:
            if load.buffer not in lasting and _bytes(load.buffer) > policy.small_kernel_bytes:
                readers.setdefault(load.buffer, set()).add(new)
    costly = (own for held, own in readers.items() if _bytes(held) > policy.held_for_update * sum(map(_bytes, own)))
    return set[Buffer]().union(*costly)


def _left_in(kernel: Kernel, updates: Mapping[Buffer, _Update]) -> list[Store]:
    stores: dict[Access, Store] = {}
    for store in kernel.stores:
        update = updates.get(store.target.buffer)
        stores |= {x.target: x for x in (update.reductions if update else [store])}
    return list(stores.values())


def _read_earlier(plan: Plan, updates: Mapping[Buffer, _Update]) -> set[Buffer]:
    read: set[Buffer] = set()
    for step in plan.steps:
        if isinstance(step, LibraryCall):
            read.update([*(view.buffer for view in step.operands), *step.after])
        else:
            read.update(load.buffer for load in step.with_stores(_left_in(step, updates)).loads)
    return read


def _groups(updates: Mapping[Buffer, _Update], inputs: Mapping[Buffer, Buffer]) -> list[_Group]:
    """Stores stay together if they share more than a scalar, so that equal parameters get equal kernels."""
    groups: dict[tuple[Kernel, Index], list[tuple[set[Buffer], _Group]]] = {}
    for new, (source, store, _, loads) in updates.items():
        touched = {inputs[new], *(load.buffer for load in loads if load.offset.axes == store.axes)}
        alike = groups.setdefault((source, store.target.offset), [])
        joined = [each for each in alike if not touched.isdisjoint(each[0])]
        alike[:] = [each for each in alike if each not in joined]
        alike.append((touched.union(*(own for own, _ in joined)), (*(x for _, group in joined for x in group), new)))
    return [group for alike in groups.values() for _, group in alike]


def _ordered(
    groups: Sequence[_Group], updates: Mapping[Buffer, _Update], inputs: Mapping[Buffer, Buffer]
) -> tuple[list[_Group], set[Buffer]]:
    """An input is stored after the reads of its old value and before those of its new one. Also, what prevents that."""
    makers = {new: group for group in groups for new in group}
    replacements = {inputs[new]: new for new in makers}
    earlier: dict[_Group, list[_Group]] = {group: [] for group in groups}
    rejected = set()
    for new, update in updates.items():
        for buffer, offset in update.loads:
            if buffer in makers:
                earlier[makers[new]].append(makers[buffer])
            elif (replacement := replacements.get(buffer)) is None:
                continue
            elif makers[replacement] is not makers[new]:
                earlier[makers[replacement]].append(makers[new])
            elif offset != update.store.target.offset:
                rejected.add(replacement)
    try:
        return list(graphlib.TopologicalSorter(earlier).static_order()), rejected
    except graphlib.CycleError as error:
        return [], rejected.union(*error.args[1])


def _narrowed(kernel: Kernel, stores: Iterable[Store]) -> Kernel:
    """Without the axes that these stores have no use for."""
    kernel = kernel.with_stores(stores)
    used = {axis for store in kernel.stores for axis in store.axes}
    used.update(axis for value in kernel.values if value.op == "reduce" for axis in value.attr.axes)
    has_row = any(value.op in ALONG_ROWS for value in kernel.values) and kernel.inner <= used
    axes = tuple(axis for axis in kernel.axes if axis in used)
    return dataclasses.replace(kernel, axes=axes, inner=kernel.inner if has_row else frozenset())


def _moved(
    plan: Plan, order: Sequence[_Group], updates: Mapping[Buffer, _Update], inputs: Mapping[Buffer, Buffer]
) -> Plan:
    def from_input(value: Expr) -> Expr:
        if value.op != "load" or value.attr.buffer not in inputs:
            return value
        return expr("load", value.args, value.dtype, Access(inputs[value.attr.buffer], value.attr.offset))

    def into_input(new: Buffer) -> Store:
        store = updates[new].store.rewritten({}, from_input)
        return dataclasses.replace(store, target=Access(inputs[new], store.target.offset))

    steps, stops, sources = list[Kernel | LibraryCall](), dict(plan.stops), {x.source for x in updates.values()}
    for step in plan.steps:
        if isinstance(step, LibraryCall) or step not in sources:
            steps.append(step)
        elif stores := _left_in(step, updates):
            steps.append(kernel := _narrowed(step, stores))
            stops[kernel] = plan.stops[step]
    last = [_narrowed(updates[group[0]].source, map(into_input, group)) for group in order]
    stops |= dict.fromkeys(last, ("it writes to an input, which waits for all that can fail",))
    outputs = [View.of(inputs[view.buffer]) if view.buffer in inputs else view for view in plan.outputs]
    return Plan(plan.inputs, steps, outputs, stops, last)
