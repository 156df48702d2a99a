"""The loops of a Triton kernel: which block a program takes, its sweep, and its passes over a long row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Expr, Store
from tgrad.kernels.triton import spelling
from tgrad.kernels.triton.tiles import Tiles


def _shift_of(total: Expr) -> Expr | None:
    """For sum(exp(x - max(x))), that maximum. The two can then be found in one pass."""
    if total.attr.kind == "sum" and total.args[0].op == "exp" and total.args[0].args[0].op == "sub":
        x, shift = total.args[0].args[0].args
        if shift.op == "reduce" and shift.attr == ("max", total.attr.axes) and shift.args[0] is x:
            return shift
    return None


def _deviation_in(moment: Expr) -> Expr:
    term = moment.args[0]
    return term.args[0] if term.op == "mul" and term.args[0] is term.args[1] else term


def _total_of_mean(moment: Expr) -> Expr | None:
    """For the sum of x - sum(x) / n, or of its square, that sum of x. They can then all be found in one pass."""
    deviation = _deviation_in(moment)
    if moment.attr.kind == "sum" and deviation.op == "sub" and deviation.args[1].op == "div":
        x, (total, count) = deviation.args[0], deviation.args[1].args
        if total.op == "reduce" and total.attr == moment.attr and total.args[0] is x and count.op == "const":
            return total
    return None


def _roots(groups: Sequence[list[Store]]) -> list[Expr]:
    return [root for group in groups for store in group for root in store.roots]


class Loops:
    def __init__(self, tiles: Tiles) -> None:
        self._tiles, self._tiling, self._kernel = tiles, tiles.tiling, tiles.kernel
        sweep, passes = self._tiling.sweep, self._tiling.passes
        reductions = [value for value in self._kernel.values if value.op == "reduce"]
        self._along_row = [r for r in reductions if passes in r.attr.axes and sweep not in r.attr.axes]
        self._online = {shift: r for r in self._along_row if (shift := _shift_of(r)) is not None}
        self._moments = {r: total for r in self._along_row if (total := _total_of_mean(r)) is not None}
        self._riders = {*self._online.values(), *self._moments}  # found in the pass of another reduction
        self._lane_moments: dict[Expr, tuple[str, str, str]] = {}
        self._swept = [r for r in reductions if sweep in r.attr.axes]
        # Column sums of a row that is not held have nowhere to wait but in their partial results.
        self._in_memory = [r for r in self._swept if passes is not None and passes not in r.attr.axes]
        self._accumulators: dict[Expr, str] = {}
        self._ready: dict[Expr, int] = {}  # after how many passes
        for value in self._kernel.values:
            waits = value in self._along_row and value not in self._riders
            self._ready[value] = max((self._ready[child] for child in value.children), default=0) + waits
        self._first_step = ""

    def write(self) -> None:
        tiles, sweep = self._tiles, self._tiling.sweep
        starts = self._program_starts()
        for axis in self._kernel.axes:
            if axis not in (sweep, self._tiling.passes):
                tiles.open_axis(axis, starts.get(axis))
        stores = self._store_groups()
        if sweep is None:
            self._step(stores)
            return
        held = [r for r in self._swept if r not in self._in_memory]
        inside = [group for group in stores if sweep in group[0].axes or group[0].value in self._in_memory]
        for reduction in held:
            self._start(reduction)
        with self._loop(sweep, starts.get(sweep)) as start:
            self._first_step = f"{start} == {starts.get(sweep, 0)}"
            self._step(inside)
        for reduction in held:
            self._finish(reduction)
        for group in stores:
            if group not in inside:
                tiles.store(group)

    def _program_starts(self) -> dict[Axis, str]:
        """The grid has one dimension, the only one without a small limit. Neighbours differ along the fastest axis."""
        tiles, starts = self._tiles, {}
        spread = [axis for axis in self._kernel.axes if self._tiling.programs[axis] > 1 or self._grows(axis)]
        rest = tiles.assign(f"tl.program_id(0){'.to(tl.int64)' * tiles.wide}", "program") if spread else ""
        for axis in reversed(spread):
            number = rest
            if axis is not spread[0]:
                count = tiles.holes(self._tiling.programs[axis])
                number = tiles.assign(f"{rest} % {count}", f"{tiles.axis_names[axis]}_block")
                rest = f"{rest} // {count}"
            if axis in self._kernel.parts:
                number = tiles.axis_names[self._kernel.parts[axis]] = tiles.assign(
                    number, f"{tiles.axis_names[axis]}_part"
                )
            block = self._tiling.blocks[axis]
            starts[axis] = f"{number} * {block}" if block > 1 else number if number.isidentifier() else f"({number})"
        return starts

    def _grows(self, axis: Axis) -> bool:
        """The outermost axis is written as spread even when one program covers it, so that more rows need no build."""
        return axis is self._kernel.axes[0] and not any(self._kernel.role(axis))

    def _store_groups(self) -> list[list[Store]]:
        plain = {s.target: s for s in self._kernel.stores if s.combine is None and s.value not in self._in_memory}
        groups = [[plain[access] for access in group] for group in self._tiles.groups(plain)]
        return groups + [[store] for store in self._kernel.stores if not any(store in group for group in groups)]

    @contextlib.contextmanager
    def _loop(self, axis: Axis, first: str | None) -> Iterator[str]:
        tiles, programs, step = self._tiles, self._tiling.programs[axis], self._tiling.step(axis)
        start = tiles.names.new(f"{tiles.axis_names[axis]}_start")
        # A counter is as wide as its widest bound.
        end = f"tl.cast({tiles.size(axis)}, tl.int64)" if tiles.wide else tiles.size(axis)
        # The grid's second dimension is 1. Knowing the bound, the compiler would unroll the passes whole, and spill.
        end += " * tl.num_programs(1)" * (axis is self._tiling.passes)
        bounds = f"{first or 0}, {end}, {tiles.holes(step) if programs > 1 else step}"
        pipelined = axis is self._tiling.sweep and self._tiling.stages > 1
        steps = f"tl.range({bounds}, num_stages={self._tiling.stages})" if pipelined else f"range({bounds})"
        with tiles.loop(axis, f"for {start} in {steps}:"):
            tiles.open_axis(axis, start)
            yield start

    def _step(self, stores: Sequence[list[Store]]) -> None:
        """All the work for one block of the sweep."""
        passes = self._tiling.passes
        in_passes = [g for g in stores if passes in g[0].axes]
        if passes is None:
            self._tiles.load_early([*(r.args[0] for r in self._swept), *_roots(stores)])
            for reduction in self._swept:
                self._accumulate(reduction)
        else:
            self._passes(passes, in_passes)
        for group in stores:
            if group not in in_passes:
                self._tiles.store(group)

    def _passes(self, axis: Axis, stores: Sequence[list[Store]]) -> None:
        tiles = self._tiles
        reductions = [r for r in self._swept if r not in self._in_memory]
        reductions += [r for r in self._along_row if r not in self._riders]
        store_turns = [max(self._ready[root] for root in _roots([group])) for group in stores]
        last = max([*store_turns, *(self._ready[r.args[0]] for r in reductions)])
        for turn in range(last + 1):
            now = [r for r in reductions if self._ready[r.args[0]] == turn]
            whole = [r for r in now if r in self._along_row]
            for reduction in whole:
                self._start(reduction)
            tiles.load_hint = f", eviction_policy='evict_{'first' if turn == last else 'last'}'"
            with self._loop(axis, None):
                due = [group for group, store_turn in zip(stores, store_turns, strict=True) if store_turn == turn]
                tiles.load_early([*(r.args[0] for r in now), *_roots(due)])
                for reduction in now:
                    self._accumulate(reduction)
                for group in due:
                    if group[0].value in self._in_memory:
                        self._accumulate_in_memory(group[0])
                    else:
                        tiles.store(group)
            for reduction in whole:
                self._finish(reduction)
        if self._in_memory:
            tiles.emit("tl.debug_barrier()")  # the next step may read a partial sum in another thread

    def _start(self, reduction: Expr) -> None:
        tiles = self._tiles
        shape, dtype = tiles.shape(reduction.args[0].axes | reduction.attr.axes), spelling.type_name(reduction.dtype)
        for one in filter(None, (reduction, self._online.get(reduction))):
            self._accumulators[one] = tiles.assign(
                f"tl.full({shape}, {tiles.neutral(one)}, {dtype})", f"running_{one.attr.kind}"
            )
        if reduction in self._moments.values():
            zeros = f"tl.full({shape}, 0.0, {dtype})"
            count, mean, squares = (tiles.assign(zeros, f"lane_{stem}") for stem in ("count", "mean", "squares"))
            self._lane_moments[reduction] = count, mean, squares

    def _accumulate(self, reduction: Expr) -> None:
        tiles, running = self._tiles, self._accumulators[reduction]
        value = tiles.masked_operand(reduction)
        if reduction in self._online:
            # Each lane keeps its sum relative to its own maximum, and rescales it when that rises.
            total, value = self._accumulators[self._online[reduction]], tiles.assign(value, "term")
            gap = f"tl.where({value} == {running}, 0.0, -tl.abs({value} - {running}))"
            scale = tiles.assign(f"{spelling.exponential(reduction.dtype)}({gap})", "scale")
            tiles.emit(f"{total} = tl.where({value} > {running}, {total} * {scale} + 1, {total} + {scale})")
        if reduction in self._lane_moments:
            # Welford's update, in each lane.
            (count, mean, squares), value = self._lane_moments[reduction], tiles.assign(value, "term")
            mask = tiles.mask(reduction.attr.axes)
            tiles.emit(f"{count} += {f'tl.where({mask}, 1.0, 0.0)' if mask else 1.0}")
            gap = tiles.assign(f"tl.where({mask}, {value} - {mean}, 0.0)" if mask else f"{value} - {mean}", "gap")
            tiles.emit(f"{mean} += {gap} / tl.maximum({count}, 1.0)")
            tiles.emit(f"{squares} += {gap} * ({value} - {mean})")
        tiles.emit(f"{running} = {spelling.combination(reduction.attr.kind, reduction.dtype, running, value)}")

    def _accumulate_in_memory(self, store: Store) -> None:
        tiles, reduction = self._tiles, store.value
        value, address, mask = (
            tiles.reduced(reduction, tiles.masked_operand(reduction)),
            tiles.address(store.target),
            tiles.mask(store.axes),
        )
        earlier = tiles.mask(store.axes, f"~({self._first_step})")
        so_far = tiles.assign(f"tl.load({address}, mask={earlier}, other={tiles.neutral(reduction)})", "so_far")
        total = spelling.combination(reduction.attr.kind, reduction.dtype, so_far, value)
        tiles.count_issued(store.target, store.axes, 2)
        tiles.emit(f"tl.store({address}, {total}{mask and f', mask={mask}'})")

    def _finish(self, reduction: Expr) -> None:
        tiles, running = self._tiles, self._accumulators[reduction]
        result = tiles.scopes[-1].known[reduction] = tiles.assign(tiles.reduced(reduction, running))
        if (total := self._online.get(reduction)) is not None:
            rescaled = f"{self._accumulators[total]} * {spelling.exponential(total.dtype)}({running} - {result})"
            tiles.scopes[-1].known[total] = tiles.assign(tiles.reduced(total, rescaled))
        for moment in (moment for moment, total in self._moments.items() if total is reduction):
            (count, mean, squares), deviation = self._lane_moments[reduction], _deviation_in(moment)
            gap = tiles.assign(f"{mean} - {tiles.text(deviation.args[1])}", "gap")
            lanes = f"{count} * {gap}" if deviation is moment.args[0] else f"{squares} + {count} * {gap} * {gap}"
            tiles.scopes[-1].known[moment] = tiles.assign(tiles.reduced(moment, lanes))
