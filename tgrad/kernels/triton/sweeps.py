"""The loops of a blockwise Triton kernel. A program takes a block of rows, and sweeps along them once for each pass.

Each pass computes the products again. A softmax's maximum shares its pass with the sums that follow from it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from tgrad.ir.size import same
from tgrad.kernels.blockwise import is_contraction, term_of
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Expr
from tgrad.kernels.masks import find_skipping
from tgrad.kernels.rescaling import rescaled_sums
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.blocks import BlockWriter
from tgrad.kernels.triton.scalars import type_name

_CHECKED_COLUMNS = 1024  # at a time, for whether masked terms vanish


class SweepWriter:
    def __init__(self, tiles: BlockWriter) -> None:
        self._tiles, self._sweep = tiles, tiles.sweep
        rows, columns, blocks = tiles.sweep.rows, tiles.sweep.columns, tiles.tiling.blocks
        self._first = {rows: Axis(rows.size), columns: Axis(columns.size)}  # the first coordinates of a block
        corners = {axis: (Index({x: 1}), Index({x: 1}, blocks[axis] - 1)) for axis, x in self._first.items()}
        self._skipping = None if self._sweep.summed_batch else find_skipping(self._sweep, corners)
        # With a finite fill, masked terms vanish only beside the finished maximum.
        fills = self._skipping.fills if self._skipping else {}
        self._rescaled = {x: sums for x, sums in rescaled_sums(self._sweep).items() if x not in fills}
        self._totals: dict[Expr, str] = {}

    def write(self) -> None:
        tiles, sweep = self._tiles, self._sweep
        starts = tiles.program_starts()
        for axis in (*sweep.batch, sweep.rows):
            if axis not in sweep.summed_batch:
                tiles.open_axis(axis, starts.get(axis))
        tiles.axis_names[self._first[sweep.rows]] = f"({starts.get(sweep.rows, '0')})"
        if sweep.summed_batch:
            self._sum_over_batch(starts.get(sweep.columns, "0"))
        else:
            self._write_passes()
        for store in sweep.kernel.stores:
            if sweep.summed_batch or sweep.columns not in store.axes:
                tiles.store([store])

    def _sum_over_batch(self, start: str) -> None:
        """The program has one block, of every member in turn."""
        tiles, results = self._tiles, self._sweep.results
        self._start(results)
        tiles.open_columns(start)
        with contextlib.ExitStack() as loops:
            for axis in self._sweep.summed_batch:
                member = tiles.names.new("member")
                loops.enter_context(tiles.loop(axis, f"for {member} in range(0, {tiles.size(axis)}, 1):"))
                tiles.open_axis(axis, member)
            self._make_blocks([*map(term_of, results)])
            for result in results:
                total, term = self._totals[result], tiles.text(term_of(result))
                tiles.emit(f"{total} = {expressions.combination(result.attr.kind, result.dtype, total, term)}")
        tiles.scopes[0].known |= self._totals

    def _write_passes(self) -> None:
        tiles, sweep = self._tiles, self._sweep
        sums = {x: maximum for maximum, each in self._rescaled.items() for x in each}
        before = sweep.passes(sums)
        whole = [store for store in sweep.kernel.stores if sweep.columns in store.axes]
        bounds = self._unmasked_blocks()
        for this in range(max([*(before[x] for x in sweep.results), *(before[x.value] + 1 for x in whole)])):
            results = [x for x in sweep.results if before[x] == this + 1]
            stores = [x for x in whole if before[x.value] == this]
            own = self._widened(bounds, [x for x in results if x not in sums])
            self._start(results, own)
            with self._over_columns(*own):
                self._make_blocks([*map(term_of, results), *(x.value for x in stores)])
                for result in results:
                    self._accumulate(result)
                for store in stores:
                    tiles.store([store])
            tiles.scopes[0].known |= {x: self._totals[x] for x in results}
            for maximum in filter(self._rescaled.__contains__, results):
                peak = self._totals[maximum]
                for total in self._rescaled[maximum]:  # an infinite maximum makes them NaN, as in eager
                    tiles.emit(f"{self._totals[total]} *= ({peak} - {peak} + 1.0).to({type_name(total.dtype)})")

    def _block_count(self) -> str:
        columns = self._sweep.columns
        block = self._tiles.tiling.blocks[columns]
        return self._tiles.scalars.size((columns.size + block - 1) // block, aligns=False)

    def _unmasked_blocks(self) -> tuple[str, str]:
        """The first block that is not all masked, and the one after the last."""
        tiles, count, columns = self._tiles, self._block_count(), self._sweep.columns
        if self._skipping is None:
            return "0", count
        first, last = (
            tiles.assign(f"tl.full((), {count}, tl.int32)", "first"),
            tiles.assign("tl.full((), 0, tl.int32)", "last"),
        )
        number, start = tiles.names.new("number"), self._first[columns]
        with tiles.loop(start, f"for {number} in range(0, {count}, 1):"):
            tiles.axis_names[start] = tiles.assign(
                f"{tiles.as_offset(number)} * {tiles.tiling.blocks[columns]}", "start"
            )
            is_masked = tiles.text(self._skipping.is_masked)
            tiles.emit(f"{first} = tl.where({is_masked}, {first}, tl.minimum({first}, {number})).to(tl.int32)")
            tiles.emit(f"{last} = tl.where({is_masked}, {last}, {number} + 1).to(tl.int32)")
        return first, last

    def _widened(self, bounds: tuple[str, str], results: Sequence[Expr]) -> tuple[str, str]:
        """To all blocks, if a masked term of these results is not zero after all."""
        tiles, skipping = self._tiles, self._skipping
        conditions = dict.fromkeys(x for result in results for x in skipping.conditions[result]) if skipping else {}
        if not conditions:
            return bounds
        needs_all = tiles.assign(" | ".join(map(self._fails_somewhere, conditions)), "needs_all")
        first, last = (
            f"tl.where({needs_all}, {end}, {own})" for end, own in zip(("0", self._block_count()), bounds, strict=True)
        )
        return tiles.assign(first, "first"), tiles.assign(last, "last")

    def _fails_somewhere(self, condition: Expr) -> str:
        tiles, columns = self._tiles, self._sweep.columns

        def fails() -> str:
            return f"({tiles.mask(condition.axes, f'~{tiles.text(condition)}')})"

        if columns not in condition.axes:
            return f"(tl.max({fails()}.to(tl.int32)) > 0)" if tiles.shape(condition.axes) else fails()
        failed, start = tiles.assign(f"tl.zeros([1, {_CHECKED_COLUMNS}], tl.int32)", "failed"), tiles.names.new("start")
        header = f"for {start} in range(0, {tiles.size(columns)}, {_CHECKED_COLUMNS}):"
        with tiles.in_blocks_of(columns, _CHECKED_COLUMNS), tiles.loop(columns, header):
            tiles.open_axis(columns, start)
            tiles.emit(f"{failed} |= {fails()}.to(tl.int32)")
        return f"(tl.max({failed}) > 0)"

    @contextlib.contextmanager
    def _over_columns(self, first: str, last: str) -> Iterator[None]:
        tiles, columns = self._tiles, self._sweep.columns
        number, parts = tiles.names.new("step"), tiles.tiling.programs[columns]
        part = "0" if same(parts, 1) else tiles.axis_names[tiles.kernel.parts[columns]]
        # A factor of 1 hides a fixed bound, or the compiler would unroll the whole loop. Counting from a computed
        # block can make it lose track of alignment.
        count = f"{last} - {first}" if self._skipping else f"{last} * tl.num_programs(1)"
        with tiles.loop(columns, f"for {number} in range({part}, {count}, {parts}):"):
            number = tiles.assign(f"{first} + {number}", "number") if self._skipping else number
            tiles.open_columns(f"{tiles.as_offset(number)} * {tiles.tiling.blocks[columns]}")
            yield

    def _start(self, results: Sequence[Expr], bounds: tuple[str, str] = ("", "")) -> None:
        tiles, sweep = self._tiles, self._sweep
        for result in results:
            shape = tiles.shape({*result.axes, sweep.rows, *([sweep.columns] if sweep.summed_batch else [])})
            initial = f"tl.full({shape}, {tiles.identity(result)}, {type_name(result.dtype)})"
            if self._skipping and result in self._skipping.fills:
                skips = f"{bounds[1]} - {bounds[0]} < {self._block_count()}"
                initial = f"tl.where({skips}, {tiles.text(self._skipping.fills[result])}, {initial})"
            self._totals[result] = tiles.assign(
                initial, "product" if is_contraction(result) else f"running_{result.attr.kind}"
            )

    def _make_blocks(self, roots: Sequence[Expr]) -> None:
        for source in filter(self._sweep.is_source, self._sweep.within_a_block(roots)):
            self._tiles.make_block(source)

    def _accumulate(self, result: Expr) -> None:
        tiles, total, (kind, _) = self._tiles, self._totals[result], result.attr
        if is_contraction(result):
            return tiles.emit(f"{total} = {tiles.consumed(result, total)}")
        part = expressions.reduction(kind, result.dtype, tiles.masked_operand(result), 1)
        combined = expressions.combination(kind, result.dtype, total, part)
        if result not in self._rescaled:
            return tiles.emit(f"{total} = {combined}")
        peak = tiles.assign(combined, "peak")
        shift = tiles.scopes[-1].known[result] = tiles.assign(
            f"tl.where({peak} == float('-inf'), 0.0, {peak})", "shift"
        )
        exp = "quick_exp_f32" if result.dtype == torch.float32 and tiles.is_coarse else "libdevice.exp"
        scale = tiles.assign(f"{exp}({total} - {shift})", "scale")
        for each in self._rescaled[result]:
            tiles.emit(f"{self._totals[each]} *= {scale}.to({type_name(each.dtype)})")
        return tiles.emit(f"{total} = {peak}")
