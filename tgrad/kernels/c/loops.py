"""Writes the loop nest that runs one tile of a kernel.

The nest is built from the outside in. Each value is computed in the outermost loop that it varies in. A loop whose
reductions or scans are needed along that same loop is written once for each pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tgrad.ir import HALVES
from tgrad.ir.conditions import known
from tgrad.ir.reductions import COMBINERS, identity
from tgrad.ir.size import hint
from tgrad.kernels.c.expressions import ExpressionWriter, InRow, ScratchArray, compute_type
from tgrad.kernels.c.lookahead import prefetch_rows
from tgrad.kernels.c.tiling import (
    RECORD_WIDTHS,
    WORTH_KEEPING,
    Tiling,
    cost,
    divides,
    frontier,
    is_streamed,
    prefetches,
)
from tgrad.kernels.index import Axis, weighted
from tgrad.kernels.kernel import ALONG_ROWS, Access, Expr, Kernel, Store, looked_up
from tgrad.kernels.transforms import interleaved

_SUM_BLOCK = 16  # iterations after which a running sum is moved into its outer sum
_FIRST_CACHE_BYTES = 48 << 10  # a larger array is slower to read back
_MOST_KEPT_BYTES = 1 << 20  # for one value; more would fall out of the cache


@dataclass(frozen=True, eq=False)
class _Task:
    """Work for each point of `axes`: a store, a step of a reduction, or a value to keep in scratch memory."""

    axes: frozenset[Axis]
    roots: Sequence[Expr]
    stores: Sequence[Store] = ()
    reduction: Expr | None = None
    into: ScratchArray | None = None  # None for a reduction outside all its loops
    scan: Expr | None = None  # its last operand is kept, and then scanned in place
    factors: ScratchArray | None = None  # the first operand of a linear scan
    row: Expr | None = None  # its operand is kept element by element, for shuffles


class _Accumulator(NamedTuple):
    """The state of a reduction in one of its loops.

    A sum of floats has two levels, to limit its rounding error: `running` is moved into `outer_sum` every few
    iterations.
    """

    task: _Task
    reduction: Expr
    running: ScratchArray
    outer_sum: ScratchArray | None


class _VectorLoop(NamedTuple):
    """The main vector loop of one pass, into which prefetches are inserted."""

    first_line: int
    indent: str
    cost: int


class LoopNest(ExpressionWriter):
    def __init__(self, kernel: Kernel, tiling: Tiling, is_finisher: bool) -> None:
        super().__init__(kernel, tiling)
        self._is_finisher = is_finisher
        self.scratch_bytes = 0
        self._vector_loops: list[_VectorLoop] = []
        self._loaded = {load.buffer for load in kernel.loads}
        self._has_lookups = any(looked_up(access.offset) for access in kernel.accesses)
        tasks = self._store_tasks()
        self._write(tasks, tiling.loops)
        cached = [task.stores[0].target for task in tasks if not self._is_streamed(task.stores)]
        self._insert_prefetches(cached)
        if len(cached) < len(tasks):
            self.line("fence();")

    def _is_streamed(self, stores: Sequence[Store]) -> bool:
        """An update in place has just loaded the line, so it has nothing to save."""
        return stores[0].target.buffer not in self._loaded and is_streamed(stores, self.tiling)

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
        """Writes each task inside those of `loops` that it varies along, in as many passes as the reductions need."""
        if not loops:
            self._hoist(tasks, loops)
            for task in tasks:
                self._write_task(task)
            return
        axis, rest = loops[0], loops[1:]
        starting = [x for x in self._needs(tasks) if x.op in ALONG_ROWS and self._first_loop(x) is axis]
        pending = [*(self._reducing_task(x, loops) for x in starting), *tasks]
        while pending:
            self._hoist(pending, loops)
            ready = [task for task in pending if {*starting}.isdisjoint(self._needs([task]))]
            pending = [task for task in pending if task not in ready]
            if outside := [task for task in ready if axis not in task.axes]:
                self._write(outside, rest)
            if inside := [task for task in ready if axis in task.axes]:
                self._write_pass(inside, pending, loops)

    def _first_loop(self, reducing: Expr) -> Axis:
        return next(axis for axis in self.tiling.loops if axis in _reduced_axes(reducing))

    def _reducing_task(self, reducing: Expr, loops: Sequence[Axis]) -> _Task:
        if reducing.op == "scan":
            factors = self._array("factors", reducing, loops) if reducing.attr.kind == "linear" else None
            into = self._array("scanned", reducing, loops)
            return _Task(reducing.axes, reducing.args, into=into, scan=reducing, factors=factors)
        if reducing.op == "row":
            return _Task(reducing.axes | reducing.attr.axes, reducing.args, into=self._row(reducing), row=reducing)
        return _Task(reducing.axes | reducing.attr.axes, reducing.args, reduction=reducing)

    def _ready_values(self, tasks: Sequence[_Task], excluded: Sequence[Axis]) -> list[Expr]:
        """The values that the tasks need, which depend on no unfinished reduction and on none of the excluded axes."""
        blocked: set[Expr] = set()
        needs = self._needs(tasks)
        for value in needs:
            is_excluded = not value.axes.isdisjoint(excluded)
            if value.op in ALONG_ROWS or is_excluded or not blocked.isdisjoint(value.children):
                blocked.add(value)
        return [value for value in needs if value not in blocked]

    def _hoist(self, tasks: Sequence[_Task], loops: Sequence[Axis]) -> None:
        for value in self._ready_values(tasks, loops):
            self.define(value)

    def _write_pass(self, tasks: Sequence[_Task], later: Sequence[_Task], loops: Sequence[Axis]) -> None:
        """One run of the outermost of `loops`. Costly values that the `later` passes need are kept for them."""
        axis, rest = loops[0], loops[1:]
        invariant = self._tasks_to_keep(self._ready_values(tasks, [axis]), tasks, rest)
        if invariant:
            self._write(invariant, rest)
            self._remember(invariant)
        users, in_rows = [task for task in later if axis in task.axes], {x.roots[0] for x in tasks if x.row}
        kept = self._tasks_to_keep(self._ready_values(tasks, []), users, loops, in_rows)
        reducing_here = [task for task in tasks if task.reduction and axis in task.reduction.attr.axes]
        opened = {task: self._start_reduction(task, rest) for task in reducing_here if not self._adds_on(task, loops)}
        body = [*kept, *(replace(task, into=opened[task].running) if task in opened else task for task in tasks)]
        self._loop(body, loops, list(opened.values()))
        self._remember(kept)
        for accumulator in opened.values():
            self._finish_reduction(accumulator)
        for task in tasks:
            if task.scan and task.into and task.scan.attr.axis is axis:
                self._scan(task.scan, task.into, task.factors)
            elif task.row and task.into and self._first_loop(task.row) is axis:
                self.known[task.row] = task.into
                if task.roots[0].axes >= task.row.attr.axes:
                    self.known.setdefault(task.roots[0], InRow(task.into.name, task.row.attr.position))

    def _adds_on(self, task: _Task, loops: Sequence[Axis]) -> bool:
        """Whether a short innermost loop goes on with the enclosing loop's accumulator, in place of one of its own."""
        is_short = len(loops) == 1 and known(self.tiling.steps(loops[0]), "<=", _SUM_BLOCK // 2)
        return is_short and task.into is not None and not task.into.axes

    def _loop(self, tasks: Sequence[_Task], loops: Sequence[Axis], accumulators: Sequence[_Accumulator]) -> None:
        axis, name = loops[0], self.variables[loops[0]]
        if axis in self.tiling.tile:
            start, end = f"{name}_start", f"{name}_end"
        else:
            start, end = "0", self.marks.size(axis.size, axis)
        step = self.lanes * self.tiling.unroll if axis is self.vector else 1
        header = f"{name} < {end}; {name}++" if step == 1 else f"{name} + {step} <= {end}; {name} += {step}"
        with self.block(f"for (i64 {name} = {start}; {header})"):
            self.copies = self.tiling.unroll if axis is self.vector else 1
            if axis is self.vector and any(task.axes >= {*self.tiling.loops} for task in tasks):
                cycles = cost(self._needs(tasks), axis) + 2 * len(tasks)
                self._vector_loops.append(_VectorLoop(len(self.lines), self.indent, cycles))
            if axis is not self.vector and self._has_lookups:
                loads = [value.attr for value in self._needs(tasks) if value.op == "load"]
                prefetch_rows(self, [*loads, *(store.target for task in tasks for store in task.stores)], axis)
            self._write(tasks, loops[1:])
            self.copies = 1
            self._carry(accumulators, loops, step)
        if not divides(step, axis.size):
            with self.block(f"for (i64 {name} = {end} - {end} % {step}; {name} < {end}; {name} += {self.lanes})"):
                self.line(f"const i64 n = smaller({end} - {name}, {self.lanes});")
                self.in_tail = True
                self._write(tasks, loops[1:])
                self.in_tail = False

    def _carry(self, accumulators: Sequence[_Accumulator], loops: Sequence[Axis], step: int) -> None:
        """Ends an iteration of `loops[0]`. Every so often it moves the running sums of floats into their outer sums."""
        sums = [(x.reduction, x.running, x.outer_sum) for x in accumulators if x.outer_sum]
        if not sums:
            return
        # Terms that are sums themselves are few and large, so they are moved more often.
        within = [[axis for axis in loops[1:] if axis in reduction.attr.axes] for reduction, _, _ in sums]
        terms = min(hint(math.prod(map(self.tiling.steps, axes))) for axes in within)
        period = step * (2 if self._is_finisher else max(_SUM_BLOCK >> (max(terms, 1) - 1).bit_length(), 2))
        with self.block(f"if ({self.variables[loops[0]]} % {period} == {period - step})"):
            for reduction, running, outer_sum in sums:
                operands = f"&{_current_element(outer_sum)}, &{_current_element(running)}"
                self._for_each(running, f"carry_{self.type(reduction.dtype)}({operands});")

    def _write_task(self, task: _Task) -> None:
        if task.into is None:
            self.store(task.stores, self._is_streamed(task.stores))
            return
        values = [self.text(task.roots[-1], copy) for copy in range(self.copies)]
        if task.factors:
            self._keep_factors(task.roots[0], task.factors)
        reducing = task.reduction or task.scan
        if self.in_tail and reducing and self.vector in _reduced_axes(reducing):
            values = [self.operation("where", reducing.dtype, self.active_lanes(), values[0], self._identity(reducing))]
        if task.row:  # a last vector runs over into what is stored next, or into the margin
            for copy, value in enumerate(values):
                place = f"&{task.into.name}[{self.scalar(task.row.attr.position, copy)}]"
                self.line(f"store_{self.type(task.row.dtype)}({place}, {value});")
        elif task.reduction is None:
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
        """The passes over a row prefetch the next row. Each takes some sixteenths of it, in proportion to its cost."""
        wanted = prefetches(dict.fromkeys([*self.kernel.loads, *written]), self.kernel.inner, self.tiling)
        costs = [0, *itertools.accumulate(loop.cost for loop in self._vector_loops)]
        shares = itertools.pairwise(16 * done // max(costs[-1], 1) for done in costs)
        for (at, indent, _), (first, last) in reversed(list(zip(self._vector_loops, shares, strict=True))):
            if first == last:
                continue
            for (buffer, offset), ahead, row in wanted:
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

    def _array(self, stem: str, value: Expr, loops: Sequence[Axis], initial: str | None = None) -> ScratchArray:
        array = ScratchArray(self.new_name(stem), tuple(axis for axis in loops if axis in value.axes))
        if not array.axes:
            self.line(f"{self.type(value.dtype)} {array.name} = {initial};")
            return array
        self.line(
            f"{self.type(value.dtype)} *{array.name} = scratch + {self.marks.size(self.scratch_bytes, array.name)};"
        )
        # The gap keeps arrays whose sizes are powers of two out of each other's cache sets.
        self.scratch_bytes += self._bytes(value, array.axes) // 128 * 128 + 384
        if initial:
            self._for_each(array, f"{_current_element(array)} = {initial};")
        return array

    def _row(self, row: Expr) -> ScratchArray:
        """With margins, so that no shuffle needs a test of its bounds."""
        reads = [x.attr for x in self.kernel.values if x.op == "shuffle" and x.args[0] is row]
        lows, highs = zip(*(index.bounds for index in (row.attr.position, *reads)), strict=True)
        name, itemsize = self.new_name("row"), max(row.dtype.itemsize, 4)
        self.scratch_bytes += (self.lanes - min(lows)) * itemsize // 128 * 128 + 128
        self.line(f"{compute_type(row.dtype)} *{name} = scratch + {self.marks.size(self.scratch_bytes, name)};")
        self.scratch_bytes += (max(highs) + self.lanes) * itemsize // 128 * 128 + 384
        return ScratchArray(name, ())

    def _for_each(self, array: ScratchArray, statement: str) -> None:
        self.line(f"for (i64 e = 0; e < {self.steps(array.axes)}; e++) {statement}" if array.axes else statement)

    def _tasks_to_keep(
        self, available: Sequence[Expr], users: Sequence[_Task], loops: Sequence[Axis], in_rows: Collection[Expr] = ()
    ) -> list[_Task]:
        """Tasks that put in scratch memory the available values that the users would pay most to compute."""

        def is_recomputed(value: Expr) -> bool:
            return value not in self.known and value.op not in ALONG_ROWS

        roots, chosen = [root for task in users for root in task.roots], []
        for value in frontier(roots, set(available).__contains__, is_recomputed):
            axes = [axis for axis in loops if axis in value.axes]
            nbytes = hint(self._bytes(value, axes))
            least = WORTH_KEEPING * (3 if nbytes >= _FIRST_CACHE_BYTES else 1)
            costly = value not in in_rows and cost(self.missing([value]), self.vector) >= least
            if axes and costly and nbytes <= _MOST_KEPT_BYTES:
                chosen.append(_Task(value.axes, [value], into=self._array("kept", value, loops)))
        return chosen

    def _remember(self, kept: Sequence[_Task]) -> None:
        self.known |= {task.roots[0]: task.into for task in kept if task.into}

    # Reductions and scans

    def _identity(self, reduction: Expr) -> str:
        return self.literal(identity(reduction.attr.kind.replace("linear", "sum"), reduction.dtype), reduction.dtype)

    def _combined(self, reduction: Expr, a: str, b: str) -> str:
        return self.operation(COMBINERS[reduction.attr.kind], reduction.dtype, a, b)

    def _update(self, reduction: Expr, target: str, value: str) -> str:
        if reduction.attr.kind == "sum":
            return f"{target} += {value};"
        return f"{target} = {self._combined(reduction, target, value)};"

    def _start_reduction(self, task: _Task, rest: Sequence[Axis]) -> _Accumulator:
        reduction = task.reduction
        assert reduction is not None
        kind, initial = reduction.attr.kind, self._identity(reduction)
        running = self._array(kind, reduction, rest, initial)
        is_float_sum = kind == "sum" and reduction.dtype.is_floating_point
        outer_sum = self._array("carried", reduction, rest, initial) if is_float_sum else None
        return _Accumulator(task, reduction, running, outer_sum)

    def _finish_reduction(self, accumulator: _Accumulator) -> None:
        task, reduction, running, outer_sum = accumulator
        result = _current_element(running)
        if outer_sum:
            result = f"{_current_element(outer_sum)} + {result}"
        if task.into is not None:  # an enclosing loop's accumulator, whose trailing axes are those of `running`
            place = self.place(task.into, open_axes=len(task.into.axes) - len(running.axes))
            target = f"{task.into.name}[{place} + e]" if running.axes else self.element(task.into)
            self._for_each(running, self._update(reduction, target, result))
            return
        if self.vector in reduction.attr.axes:
            vectors = self.type(reduction.dtype)
            result = f"splat_{vectors}({reduction.attr.kind}_{vectors}({result}))"
        if result != _current_element(running):
            self._for_each(running, f"{_current_element(running)} = {result};")
        self.known[reduction] = running

    def _keep_factors(self, factor: Expr, array: ScratchArray) -> None:
        for copy in range(self.copies):
            text = self.text(factor, copy)
            if self.in_tail:
                text = self.operation("where", factor.dtype, self.active_lanes(), text, self.literal(1, factor.dtype))
            self.line(f"{self.element(array, copy)} = {text};")

    def _scan(self, scan: Expr, array: ScratchArray, factors: ScratchArray | None) -> None:
        """Scans the array in place along its first axis, once for each position along the others."""
        (kind, axis, reverse), vectors = scan.attr, self.type(scan.dtype)
        steps, chains, neutral = self.steps([axis]), self.steps(array.axes[1:]), self._identity(scan)
        with self.block(f"for (i64 e = 0; e < {chains}; e++)"):
            self.line(f"{vectors} so_far = {neutral};")
            header = f"i64 s = {steps} - 1; s >= 0; s--" if reverse else f"i64 s = 0; s < {steps}; s++"
            with self.block(f"for ({header})"):
                self.line(f"{vectors} *at = &{array.name}[s * {chains} + e], v = *at;")
                last = 0 if reverse else self.lanes - 1
                if factors:
                    self.line(f"{vectors} a = {factors.name}[s * {chains} + e];")
                    if axis is self.vector:
                        self.line(f"LINEAR_SCAN_{vectors}(a, v, {-1 if reverse else 1})")
                    self.line("*at = so_far = a * so_far + v;")
                    if axis is self.vector:
                        self.line(f"so_far = splat_{vectors}(so_far[{last}]);")
                elif axis is not self.vector:
                    self.line(f"*at = so_far = {self._combined(scan, 'so_far', 'v')};")
                else:
                    self.line(f"SCAN_{vectors}({COMBINERS[kind]}_{vectors}, v, {neutral}, {-1 if reverse else 1})")
                    total = f"splat_{vectors}(v[{last}])"
                    self.line(f"*at = {self._combined(scan, 'so_far', 'v')};")
                    self.line(f"so_far = {self._combined(scan, 'so_far', total)};")
        self.known[scan] = array


def _reduced_axes(reducing: Expr) -> frozenset[Axis]:
    """The axes that a reduction or a scan runs along."""
    return frozenset([reducing.attr.axis] if reducing.op == "scan" else reducing.attr.axes)


def _current_element(array: ScratchArray) -> str:
    """For a statement that `_for_each` repeats."""
    return f"{array.name}[e]" if array.axes else array.name


def _unrounded(store: Store) -> Store:
    """Drops a final cast to a narrower dtype, because the store instruction rounds or wraps in the same way."""
    value = store.value
    narrows = value.op == "cast" and value.dtype in (*HALVES, torch.int8, torch.uint8, torch.int16)
    if narrows and value.args[0].dtype != torch.bool and compute_type(value.args[0].dtype) == compute_type(value.dtype):
        return replace(store, value=value.args[0])
    return store
