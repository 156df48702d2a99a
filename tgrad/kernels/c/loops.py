"""Writes the loop nest that runs one tile of a kernel.

The nest is built from the outside in. Each value is computed in the outermost loop that it varies in. A loop whose
reductions or scans are needed along that same loop is written once for each pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tgrad.ir import HALVES
from tgrad.ir.reductions import COMBINERS, identity
from tgrad.kernels.c.expressions import Array, Writer, compute_type
from tgrad.kernels.c.tiling import FOLDS, RECORD_WIDTHS, WORTH_KEEPING, Tiling, cost, frontier, is_streamed, prefetches
from tgrad.kernels.index import Axis, weighted
from tgrad.kernels.kernel import Access, Expr, Kernel, Store
from tgrad.kernels.transforms import interleaved

_SUM_BLOCK = 16  # steps between carries into a sum's second level
_MOST_KEPT_BYTES = 1 << 20  # for one value; more would fall out of the cache


@dataclass(frozen=True, eq=False)
class _Task:
    """Something to do once for each point of `axes`: to store, to accumulate a reduction, or to keep a value."""

    axes: frozenset[Axis]
    roots: Sequence[Expr]
    stores: Sequence[Store] = ()
    reduction: Expr | None = None
    into: Array | None = None  # None for a reduction outside all its loops
    scan: Expr | None = None  # its operand is kept, and then scanned in place


class _Accumulator(NamedTuple):
    """Each loop of a reduction has its own. `carried` is the second level of a sum of floats."""

    task: _Task
    reduction: Expr
    running: Array
    carried: Array | None


class Nest(Writer):
    def __init__(self, kernel: Kernel, tiling: Tiling, folds_partials: bool) -> None:
        super().__init__(kernel, tiling)
        self._folds_partials = folds_partials
        self.scratch_bytes = 0
        self._passes: list[tuple[int, str, int]] = []  # where each main vector loop starts, its indent and its cost
        tasks = self._store_tasks()
        self._write(tasks, tiling.loops)
        cached = [task.stores[0].target for task in tasks if not is_streamed(task.stores, tiling)]
        self._insert_prefetches(cached)
        if len(cached) < len(tasks):
            self.line("fence();")

    def _store_tasks(self) -> list[_Task]:
        stores = {store.target: _unrounded(store) for store in self.kernel.stores if not store.combine}
        records = [[stores.pop(x) for x in group] for group in interleaved(stores, self.vector, RECORD_WIDTHS)]
        singles = [*stores.values(), *(store for store in self.kernel.stores if store.combine)]
        return [
            _Task(group[0].axes & {*self.tiling.loops}, [root for store in group for root in store.roots], group)
            for group in (*records, *([store] for store in singles))
        ]

    def _needs(self, tasks: Sequence[_Task]) -> list[Expr]:
        return self.missing([root for task in tasks for root in task.roots])

    def _write(self, tasks: Sequence[_Task], loops: Sequence[Axis]) -> None:
        """Does the tasks over those of the remaining loops that each has."""
        if not loops:
            self._hoist(tasks, loops)
            for task in tasks:
                self._do(task)
            return
        axis, rest = loops[0], loops[1:]
        starting = [x for x in self._needs(tasks) if x.op in FOLDS and self._first_loop(x) is axis]
        pending = [*(self._fold_task(x, loops) for x in starting), *tasks]
        while pending:
            self._hoist(pending, loops)
            ready = [task for task in pending if {*starting}.isdisjoint(self._needs([task]))]
            pending = [task for task in pending if task not in ready]
            if outside := [task for task in ready if axis not in task.axes]:
                self._write(outside, rest)
            if inside := [task for task in ready if axis in task.axes]:
                self._pass(inside, pending, loops)

    def _first_loop(self, fold: Expr) -> Axis:
        axes = [fold.attr.axis] if fold.op == "scan" else fold.attr.axes
        return next(axis for axis in self.tiling.loops if axis in axes)

    def _fold_task(self, fold: Expr, loops: Sequence[Axis]) -> _Task:
        if fold.op == "scan":
            return _Task(fold.axes, fold.args, into=self._array("scanned", fold, loops), scan=fold)
        return _Task(fold.axes | fold.attr.axes, fold.args, reduction=fold)

    def _computable(self, tasks: Sequence[_Task], excluded: Sequence[Axis]) -> list[Expr]:
        """What the tasks need that waits for no reduction and varies along none of the excluded axes."""
        blocked: set[Expr] = set()
        needs = self._needs(tasks)
        for value in needs:
            if value.op in FOLDS or not value.axes.isdisjoint(excluded) or not blocked.isdisjoint(value.children):
                blocked.add(value)
        return [value for value in needs if value not in blocked]

    def _hoist(self, tasks: Sequence[_Task], loops: Sequence[Axis]) -> None:
        for value in self._computable(tasks, loops):
            self.define(value)

    def _pass(self, tasks: Sequence[_Task], later: Sequence[_Task], loops: Sequence[Axis]) -> None:
        axis, rest = loops[0], loops[1:]
        invariant = self._keep(self._computable(tasks, [axis]), tasks, rest)
        if invariant:
            self._write(invariant, rest)
            self._remember(invariant)
        kept = self._keep(self._computable(tasks, []), [task for task in later if axis in task.axes], loops)
        opened = {task: self._open(task, rest) for task in tasks if task.reduction and axis in task.reduction.attr.axes}
        body = [*kept, *(replace(task, into=opened[task].running) if task in opened else task for task in tasks)]
        self._loop(body, loops, list(opened.values()))
        self._remember(kept)
        for accumulator in opened.values():
            self._close(accumulator)
        for task in tasks:
            if task.scan and task.into and task.scan.attr.axis is axis:
                self._scan(task.scan, task.into)

    def _loop(self, tasks: Sequence[_Task], loops: Sequence[Axis], accumulators: Sequence[_Accumulator]) -> None:
        axis, name = loops[0], self.variables[loops[0]]
        start, end = (f"{name}_start", f"{name}_end") if axis in self.tiling.tile else ("0", self.hole(axis, axis.size))
        step = self.lanes * self.tiling.unroll if axis is self.vector else 1
        header = f"{name} < {end}; {name}++" if step == 1 else f"{name} + {step} <= {end}; {name} += {step}"
        with self.block(f"for (i64 {name} = {start}; {header})"):
            self.copies = self.tiling.unroll if axis is self.vector else 1
            if axis is self.vector and any(task.axes >= {*self.tiling.loops} for task in tasks):
                self._passes.append((len(self.lines), self.indent, cost(self._needs(tasks), axis) + 2 * len(tasks)))
            self._write(tasks, loops[1:])
            self.copies = 1
            if sums := [(running, carried, x) for _, x, running, carried in accumulators if carried]:
                # Terms that are sums themselves are few and large, so they are carried more often.
                plain = not self._folds_partials and any(x.attr.axes.isdisjoint(loops[1:]) for _, _, x in sums)
                block = step * (_SUM_BLOCK if plain else 2)
                with self.block(f"if ({name} % {block} == {block - step})"):
                    for running, carried, x in sums:
                        self._for_each(running, f"carry_{self.type(x.dtype)}(&{_each(carried)}, &{_each(running)});")
        if axis.size % step:
            with self.block(f"for (i64 {name} = {end} - {end} % {step}; {name} < {end}; {name} += {self.lanes})"):
                self.line(f"const i64 n = smaller({end} - {name}, {self.lanes});")
                self.in_tail = True
                self._write(tasks, loops[1:])
                self.in_tail = False

    def _do(self, task: _Task) -> None:
        if task.into is None:
            self.store(task.stores, is_streamed(task.stores, self.tiling))
            return
        values = [self.text(task.roots[0], copy) for copy in range(self.copies)]
        fold = task.reduction or task.scan
        if self.in_tail and fold and self.vector in (fold.attr.axes if task.reduction else [fold.attr.axis]):
            values = [self.operation("where", fold.dtype, self.real_lanes(), values[0], self._identity(fold))]
        if task.reduction is None:
            for copy, value in enumerate(values):
                self.line(f"{self.element(task.into, copy)} = {value};")
        elif self.vector in task.reduction.attr.axes:
            while len(values) > 1:
                pairs = zip(values[::2], values[1::2], strict=True)
                values = [f"({self._combined(task.reduction, a, b)})" for a, b in pairs]
            self.line(self._update(task.reduction, self.element(task.into), values[0]))
        else:
            for copy, value in enumerate(values):
                self.line(self._update(task.reduction, self.element(task.into, copy), value))

    def _insert_prefetches(self, written: Sequence[Access]) -> None:
        """The passes over one row fetch the next, each a share (in sixteenths) that goes by its cost."""
        wanted = prefetches([*self.kernel.loads, *written], self.kernel.inner, self.tiling)
        costs = [0, *itertools.accumulate(weight for _, _, weight in self._passes)]
        shares = itertools.pairwise(16 * done // max(costs[-1], 1) for done in costs)
        for (at, indent, _), (first, last) in reversed(list(zip(self._passes, shares, strict=True))):
            for (buffer, offset), ahead, row in wanted if first < last else ():
                start = self.scalar(offset + ahead)
                nbytes = self.lanes * self.tiling.unroll * offset.terms[self.vector] * buffer.dtype.itemsize
                if row.terms and last - first < 16:
                    begun = weighted([offset, row], [1, -1]) + (ahead + (row.bounds[1] + 1) * first // 16)
                    start = f"{self.scalar(begun)} + (({self.scalar(row)}) * {last - first} >> 4)"
                    nbytes = max(nbytes * (last - first) // 16, 1)
                self.lines.insert(at, f"{indent}prefetch(&{self.pointer(buffer)}[{start}], {nbytes});")

    # Scratch memory

    def _bytes(self, value: Expr, axes: Sequence[Axis]) -> int:
        return math.prod(map(self.tiling.steps, axes)) * self.lanes * max(value.dtype.itemsize, 4)

    def _array(self, stem: str, value: Expr, loops: Sequence[Axis], initial: str | None = None) -> Array:
        array = Array(self.new_name(stem), tuple(axis for axis in loops if axis in value.axes))
        if not array.axes:
            self.line(f"{self.type(value.dtype)} {array.name} = {initial};")
            return array
        self.line(f"{self.type(value.dtype)} *{array.name} = scratch + {self.hole(array.name, self.scratch_bytes)};")
        # The gap keeps arrays whose sizes are powers of two out of each other's cache sets.
        self.scratch_bytes += self._bytes(value, array.axes) // 128 * 128 + 384
        if initial:
            self._for_each(array, f"{_each(array)} = {initial};")
        return array

    def _for_each(self, array: Array, statement: str) -> None:
        self.line(f"for (i64 e = 0; e < {self.steps(array.axes)}; e++) {statement}" if array.axes else statement)

    def _keep(self, available: Sequence[Expr], users: Sequence[_Task], loops: Sequence[Axis]) -> list[_Task]:
        """Tasks that put in scratch memory the available values that the users would pay most to compute."""
        roots, chosen = [root for task in users for root in task.roots], []
        for value in frontier(roots, set(available).__contains__, lambda x: x not in self.known and x.op not in FOLDS):
            axes = [axis for axis in loops if axis in value.axes]
            costly = cost(self.missing([value]), self.vector) >= WORTH_KEEPING
            if axes and costly and self._bytes(value, axes) <= _MOST_KEPT_BYTES:
                chosen.append(_Task(value.axes, [value], into=self._array("kept", value, loops)))
        return chosen

    def _remember(self, kept: Sequence[_Task]) -> None:
        self.known |= {task.roots[0]: task.into for task in kept if task.into}

    # Reductions and scans

    def _identity(self, reduction: Expr) -> str:
        return self.literal(identity(reduction.attr.kind, reduction.dtype), reduction.dtype)

    def _combined(self, reduction: Expr, a: str, b: str) -> str:
        return self.operation(COMBINERS[reduction.attr.kind], reduction.dtype, a, b)

    def _update(self, reduction: Expr, target: str, value: str) -> str:
        if reduction.attr.kind == "sum":
            return f"{target} += {value};"
        return f"{target} = {self._combined(reduction, target, value)};"

    def _open(self, task: _Task, rest: Sequence[Axis]) -> _Accumulator:
        reduction = task.reduction
        assert reduction is not None
        kind, initial = reduction.attr.kind, self._identity(reduction)
        running = self._array(kind, reduction, rest, initial)
        rounds = kind == "sum" and reduction.dtype.is_floating_point
        return _Accumulator(
            task, reduction, running, self._array("carried", reduction, rest, initial) if rounds else None
        )

    def _close(self, accumulator: _Accumulator) -> None:
        task, reduction, running, carried = accumulator
        result = f"{_each(carried)} + {_each(running)}" if carried else _each(running)
        if task.into is not None:  # the accumulator of an enclosing loop, whose last axes are ours
            place = self.place(task.into, open_axes=len(task.into.axes) - len(running.axes))
            target = f"{task.into.name}[{place} + e]" if running.axes else self.element(task.into)
            self._for_each(running, self._update(reduction, target, result))
            return
        if self.vector in reduction.attr.axes:
            vectors = self.type(reduction.dtype)
            result = f"splat_{vectors}({reduction.attr.kind}_{vectors}({result}))"
        if result != _each(running):
            self._for_each(running, f"{_each(running)} = {result};")
        self.known[reduction] = running

    def _scan(self, scan: Expr, array: Array) -> None:
        """The scanned axis is the array's first. Each of its other elements has a chain of its own."""
        (kind, axis, reverse), vectors = scan.attr, self.type(scan.dtype)
        steps, chains, neutral = self.steps([axis]), self.steps(array.axes[1:]), self._identity(scan)
        with self.block(f"for (i64 e = 0; e < {chains}; e++)"):
            self.line(f"{vectors} so_far = {neutral};")
            with self.block(f"for (i64 s = {f'{steps} - 1; s >= 0; s--' if reverse else f'0; s < {steps}; s++'})"):
                self.line(f"{vectors} *at = &{array.name}[s * {chains} + e], v = *at;")
                if axis is not self.vector:
                    self.line(f"*at = so_far = {self._combined(scan, 'so_far', 'v')};")
                else:
                    self.line(f"SCAN_{vectors}({COMBINERS[kind]}_{vectors}, v, {neutral}, {-1 if reverse else 1})")
                    total = f"splat_{vectors}(v[{0 if reverse else self.lanes - 1}])"
                    self.line(f"*at = {self._combined(scan, 'so_far', 'v')};")
                    self.line(f"so_far = {self._combined(scan, 'so_far', total)};")
        self.known[scan] = array


def _each(array: Array) -> str:
    return f"{array.name}[e]" if array.axes else array.name


def _unrounded(store: Store) -> Store:
    """A store rounds or wraps by itself."""
    value = store.value
    narrows = value.op == "cast" and value.dtype in (*HALVES, torch.int8, torch.uint8, torch.int16)
    if narrows and value.args[0].dtype != torch.bool and compute_type(value.args[0].dtype) == compute_type(value.dtype):
        return replace(store, value=value.args[0])
    return store
