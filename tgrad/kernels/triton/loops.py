"""The loops of a Triton kernel: which block a program takes, its reduction loop, and its passes over a long row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tgrad.ir.size import is_symbolic
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Expr, Store
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.scalars import type_name
from tgrad.kernels.triton.tiles import TileWriter


def _softmax_maximum(total: Expr) -> Expr | None:
    """For sum(exp(x - max(x))), that maximum. The two can then be found in one pass."""
    if total.attr.kind == "sum" and total.args[0].op == "exp" and total.args[0].args[0].op == "sub":
        x, maximum = total.args[0].args[0].args
        if maximum.op == "reduce" and maximum.attr == ("max", total.attr.axes) and maximum.args[0] is x:
            return maximum
    return None


def _deviation_in(moment: Expr) -> Expr:
    """The d of sum(d * d) or of sum(d)."""
    term = moment.args[0]
    return term.args[0] if term.op == "mul" and term.args[0] is term.args[1] else term


def _total_of_mean(moment: Expr) -> Expr | None:
    """For the sum of x - sum(x) / n, or of its square, that sum of x. They can then all be found in one pass."""
    deviation = _deviation_in(moment)
    if moment.attr.kind == "sum" and deviation.op == "sub" and deviation.args[1].op == "div":
        x, (total, count) = deviation.args[0], deviation.args[1].args
        is_total = total.op == "reduce" and total.attr == moment.attr and total.args[0] is x
        if is_total and count.op in ("const", "number"):
            return total
    return None


def _roots(groups: Sequence[list[Store]]) -> list[Expr]:
    return [root for group in groups for store in group for root in store.roots]


class LoopWriter:
    """Writes a kernel's body into a TileWriter. tiling.py describes the two kinds of loop."""

    def __init__(self, tiles: TileWriter) -> None:
        self._tiles, self._tiling, self._kernel = tiles, tiles.tiling, tiles.kernel
        reduction_loop, row_loop = self._tiling.reduction_loop, self._tiling.row_loop
        reductions = [value for value in self._kernel.values if value.op == "reduce"]
        self._across_iterations = [r for r in reductions if reduction_loop in r.attr.axes]
        self._along_row = [r for r in reductions if row_loop in r.attr.axes and reduction_loop not in r.attr.axes]
        # A looped row cannot keep column sums in registers, so they accumulate in the partials buffer.
        self._in_partials = [r for r in self._across_iterations if row_loop is not None and row_loop not in r.attr.axes]

        # Online softmax finds a sum in the pass of its maximum, and Welford's algorithm a variance in that of its mean.
        self._softmax_sums = {maximum: r for r in self._along_row if (maximum := _softmax_maximum(r)) is not None}
        self._central_moments = {r: total for r in self._along_row if (total := _total_of_mean(r)) is not None}
        self._without_own_pass = {*self._softmax_sums.values(), *self._central_moments}

        self._passes_before: dict[Expr, int] = {}  # the passes over the row that must end before a value is known
        for value in self._kernel.values:
            before_operands = max((self._passes_before[child] for child in value.children), default=0)
            takes_a_pass = value in self._along_row and value not in self._without_own_pass
            self._passes_before[value] = before_operands + 1 if takes_a_pass else before_operands

        # Names and text in the generated code.
        self._accumulators: dict[Expr, str] = {}
        self._welford_state: dict[Expr, tuple[str, str, str]] = {}  # each lane's count, mean and M2
        self._is_first_iteration = ""

    def write(self) -> None:
        tiles, reduction_loop = self._tiles, self._tiling.reduction_loop
        starts = tiles.program_starts()
        for axis in self._kernel.axes:
            if axis not in (reduction_loop, self._tiling.row_loop):
                tiles.open_axis(axis, starts.get(axis))
        stores = self._store_groups()
        if reduction_loop is None:
            self._write_iteration(stores)
            return
        in_registers = [r for r in self._across_iterations if r not in self._in_partials]
        inside = [group for group in stores if reduction_loop in group[0].axes or group[0].value in self._in_partials]
        for reduction in in_registers:
            self._start(reduction)
        with self._loop(reduction_loop, starts.get(reduction_loop)) as start:
            self._is_first_iteration = f"{start} == {starts.get(reduction_loop, 0)}"
            self._write_iteration(inside)
        for reduction in in_registers:
            self._finish(reduction)
        for group in stores:
            if group not in inside:
                tiles.store(group)

    def _store_groups(self) -> list[list[Store]]:
        plain = {s.target: s for s in self._kernel.stores if s.combine is None and s.value not in self._in_partials}
        groups = [[plain[access] for access in group] for group in self._tiles.interleaved_groups(plain)]
        return groups + [[store] for store in self._kernel.stores if not any(store in group for group in groups)]

    @contextlib.contextmanager
    def _loop(self, axis: Axis, first: str | None) -> Iterator[str]:
        tiles, step = self._tiles, self._tiling.step(axis)
        start = tiles.names.new(f"{tiles.axis_names[axis]}_start")
        end = tiles.size(axis)
        if tiles.has_wide_offsets and not is_symbolic(axis.size):  # a loop counter has the type of its widest bound
            end = f"tl.cast({end}, tl.int64)"
        if axis is self._tiling.row_loop and not is_symbolic(axis.size):
            # A factor of 1 that hides the bound. Otherwise the compiler unrolls the whole loop, and spills registers.
            end += " * tl.num_programs(1)"
        bounds = f"{first or 0}, {end}, {tiles.scalars.size(step) if step > self._tiling.blocks[axis] else step}"
        pipelined = axis is self._tiling.reduction_loop and self._tiling.stages > 1
        steps = f"tl.range({bounds}, num_stages={self._tiling.stages})" if pipelined else f"range({bounds})"
        with tiles.loop(axis, f"for {start} in {steps}:"):
            tiles.open_axis(axis, start)
            yield start

    def _write_iteration(self, stores: Sequence[list[Store]]) -> None:
        """One iteration of the reduction loop, or all of a program's work if there is none."""
        row_loop = self._tiling.row_loop
        in_row_loop = [g for g in stores if row_loop in g[0].axes]
        if row_loop is None:
            self._tiles.load_early([*(r.args[0] for r in self._across_iterations), *_roots(stores)])
            for reduction in self._across_iterations:
                self._accumulate(reduction)
        else:
            self._write_passes(row_loop, in_row_loop)
        for group in stores:
            if group not in in_row_loop:
                self._tiles.store(group)

    def _write_passes(self, axis: Axis, stores: Sequence[list[Store]]) -> None:
        """Writes the row loop once for each pass. A reduction or store goes in the first pass that has its operands."""
        tiles = self._tiles
        reductions = [r for r in self._across_iterations if r not in self._in_partials]
        reductions += [r for r in self._along_row if r not in self._without_own_pass]
        store_passes = [max(self._passes_before[root] for root in _roots([group])) for group in stores]
        last = max([*store_passes, *(self._passes_before[r.args[0]] for r in reductions)])
        for this_pass in range(last + 1):
            now = [r for r in reductions if self._passes_before[r.args[0]] == this_pass]
            finished = [r for r in now if r in self._along_row]
            for reduction in finished:
                self._start(reduction)
            # The row stays in the cache until its last pass.
            policy = "evict_first" if this_pass == last else "evict_last"
            tiles.load_hint = f", eviction_policy={policy!r}"
            with self._loop(axis, None):
                due = [group for group, store_pass in zip(stores, store_passes, strict=True) if store_pass == this_pass]
                tiles.load_early([*(r.args[0] for r in now), *_roots(due)])
                for reduction in now:
                    self._accumulate(reduction)
                for group in due:
                    if group[0].value in self._in_partials:
                        self._accumulate_in_partials(group[0])
                    else:
                        tiles.store(group)
            for reduction in finished:
                self._finish(reduction)
        if self._in_partials:
            tiles.emit("tl.debug_barrier()")  # in the next iteration, another thread may read these partial sums

    def _start(self, reduction: Expr) -> None:
        """Defines the accumulators of a reduction, before its loop. Each lane has its own."""
        tiles = self._tiles
        shape = tiles.shape(reduction.args[0].axes | reduction.attr.axes)
        dtype = type_name(reduction.dtype)
        together = [reduction, self._softmax_sums[reduction]] if reduction in self._softmax_sums else [reduction]
        for member in together:
            initial = f"tl.full({shape}, {tiles.identity(member)}, {dtype})"
            self._accumulators[member] = tiles.assign(initial, f"running_{member.attr.kind}")
        if reduction in self._central_moments.values():
            zeros = f"tl.full({shape}, 0.0, {dtype})"
            count, mean, squares = (tiles.assign(zeros, f"lane_{stem}") for stem in ("count", "mean", "squares"))
            self._welford_state[reduction] = count, mean, squares

    def _accumulate(self, reduction: Expr) -> None:
        tiles, running = self._tiles, self._accumulators[reduction]
        value = tiles.masked_operand(reduction)
        if reduction in self._softmax_sums:
            # Each lane keeps its sum relative to its own maximum, and rescales it when that rises.
            total = self._accumulators[self._softmax_sums[reduction]]
            value = tiles.assign(value, "term")
            # The gap is NaN between equal infinities, and then nothing is added.
            gap = tiles.assign(f"{value} - {running}", "gap")
            scale = tiles.assign(f"{expressions.exponential(reduction.dtype)}(tl.abs({gap}) * -1.0)", "scale")
            added = f"tl.where({gap} <= 0, {total} + {scale}, {total})"
            tiles.emit(f"{total} = tl.where({gap} > 0, tl.fma({total}, {scale}, 1.0), {added})")
        if reduction in self._welford_state:
            # Welford's update, in each lane.
            count, mean, squares = self._welford_state[reduction]
            value = tiles.assign(value, "term")
            mask = tiles.mask(reduction.attr.axes)
            tiles.emit(f"{count} += {f'tl.where({mask}, 1.0, 0.0)' if mask else 1.0}")
            gap = tiles.assign(f"tl.where({mask}, {value} - {mean}, 0.0)" if mask else f"{value} - {mean}", "gap")
            tiles.emit(f"{mean} += {gap} / tl.maximum({count}, 1.0)")
            tiles.emit(f"{squares} += {gap} * ({value} - {mean})")
        tiles.emit(f"{running} = {expressions.combination(reduction.attr.kind, reduction.dtype, running, value)}")

    def _accumulate_in_partials(self, store: Store) -> None:
        tiles, reduction = self._tiles, store.value
        value = tiles.reduced(reduction, tiles.masked_operand(reduction))
        address, mask = tiles.address(store.target), tiles.mask(store.axes)
        earlier = tiles.mask(store.axes, f"~({self._is_first_iteration})")
        so_far = tiles.assign(f"tl.load({address}, mask={earlier}, other={tiles.identity(reduction)})", "so_far")
        total = expressions.combination(reduction.attr.kind, reduction.dtype, so_far, value)
        tiles.count_issued(store.target, store.axes, 2)
        masking = f", mask={mask}" if mask else ""
        tiles.emit(f"tl.store({address}, {total}{masking})")

    def _finish(self, reduction: Expr) -> None:
        """Reduces the accumulators across lanes, after the loop."""
        tiles, running = self._tiles, self._accumulators[reduction]
        result = tiles.scopes[-1].known[reduction] = tiles.assign(tiles.reduced(reduction, running))
        if (total := self._softmax_sums.get(reduction)) is not None:
            rescaled = f"{self._accumulators[total]} * {expressions.exponential(total.dtype)}({running} - {result})"
            tiles.scopes[-1].known[total] = tiles.assign(tiles.reduced(total, rescaled))
        for moment in (moment for moment, total in self._central_moments.items() if total is reduction):
            count, mean, squares = self._welford_state[reduction]
            deviation = _deviation_in(moment)
            gap = tiles.assign(f"{mean} - {tiles.text(deviation.args[1])}", "gap")
            lanes = f"{count} * {gap}" if deviation is moment.args[0] else f"{squares} + {count} * {gap} * {gap}"
            tiles.scopes[-1].known[moment] = tiles.assign(tiles.reduced(moment, lanes))
