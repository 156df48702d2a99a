"""A loop as one Triton kernel. A program takes one block of rows through all the rounds.

A carry that is read just where it is written stays in registers. Any other value that passes from one of the body's
kernels to another goes through memory, behind a barrier.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tgrad.ir.loop import SEGMENT
from tgrad.ir.size import hint, same
from tgrad.kernels.kernel import Buffer, Expr, Store
from tgrad.kernels.loop import LoopKernel, Role
from tgrad.kernels.triton.launches import TritonLaunch
from tgrad.kernels.triton.loops import LoopWriter
from tgrad.kernels.triton.rows import RowWriter
from tgrad.kernels.triton.scalars import type_name
from tgrad.kernels.triton.tiles import TileWriter
from tgrad.kernels.triton.tiling import Tiling

_STAGES = 3  # of the pipeline that loads slices ahead of their rounds


@dataclass(eq=False, kw_only=True)
class TritonLoop(TritonLaunch):
    loop: LoopKernel

    @staticmethod
    def of(loop: LoopKernel, name: str) -> TritonLoop:
        stages: list[TritonLaunch] = [*loop.replay, *loop.main]
        warps, is_wide = max(x.tiling.warps for x in stages), any(x.tiling.has_wide_offsets for x in stages)
        return TritonLoop(
            name, Tiling(loop.summary, {}, {}, warps, has_wide_offsets=is_wide), stages[0].for_nvidia, loop=loop
        )

    @property
    def grid(self) -> int:
        return math.prod(self.loop.grid)

    @property
    def options(self) -> dict[str, Any]:
        checks = {"debug": True} if any("debug" in x.options for x in (*self.loop.replay, *self.loop.main)) else {}
        return super().options | checks

    def _tiles(self, buffer_names: Sequence[str]) -> TileWriter:
        tiles = TileWriter(self.tiling, buffer_names)
        _RoundWriter(tiles, self.loop).write()
        return tiles


class _StageWriter(RowWriter):
    """One of the body's kernels, among the lines of the loop. `held` are the buffers that are variables instead."""

    def __init__(
        self, tiling: Tiling, outer: TileWriter, held: Mapping[Buffer, str], only_if: Mapping[Buffer, str]
    ) -> None:
        super().__init__(
            replace(tiling, has_wide_offsets=outer.has_wide_offsets), [x.name for x in tiling.kernel.buffers]
        )
        self.names, self.scalars, self._held, self._only_if = outer.names, outer.scalars, held, only_if
        self._buffer_names = {x: f"value{at}" for at, x in enumerate(self.kernel.buffers)}
        self.axis_names = {axis: self.names.new(name) for axis, name in self.axis_names.items()}
        self.updates: list[str] = []  # of the variables, once all that reads them has been written
        self._condition: tuple[str, ...] = ()

    def mask(self, axes: Any, *more: str) -> str:
        return super().mask(axes, *more, *self._condition)

    def _load(self, value: Expr, level: int) -> str:
        if value.attr.buffer in self._held:
            return self._held[value.attr.buffer]
        for test in value.args:
            self.text(test)
        is_needed = self._only_if.get(value.attr.buffer) if value not in self._load_groups else None
        self._condition = (is_needed,) if is_needed else ()
        name, self._condition = super()._load(value, level), ()
        return name

    def store(self, stores: Sequence[Store]) -> None:
        first, *others = stores
        if first.target.buffer in self._held:
            return self.updates.append(f"{self._held[first.target.buffer]} = {self.broadcast(first.value, first.axes)}")
        self.text(first.value)
        is_needed = None if others else self._only_if.get(first.target.buffer)
        self._condition = (is_needed,) if is_needed else ()
        super().store(stores)
        self._condition = ()
        return None


class _RoundWriter:
    def __init__(self, tiles: TileWriter, loop: LoopKernel) -> None:
        self._tiles, self._loop = tiles, loop
        self._length = tiles.scalars.size(loop.length, aligns=False)
        self._held: dict[Buffer, str] = {}
        self._starts: dict[Buffer, str] = {}

    def write(self) -> None:
        tiles, loop = self._tiles, self._loop
        self._hold_carries()
        self._find_block()
        if not loop.replay:
            is_alone = len(loop.main) == 1 and not self._needs_barriers(loop.main)
            steps = (
                f"tl.range(0, {self._length}, 1, num_stages={_STAGES})" if is_alone else f"range(0, {self._length}, 1)"
            )
            return self._rounds(loop.main, steps, "{}")
        last, turn = tiles.assign(f"({self._length} - 1) // {SEGMENT}", "last"), tiles.names.new("turn")
        with tiles.loop(None, f"for {turn} in range(0, 2 * {last} + 1, 1):"):  # up to the last segment, and down again
            start = tiles.assign(f"({last} - tl.abs({turn} - {last})) * {SEGMENT}", "start")
            count = tiles.assign(f"tl.minimum({self._length} - {start}, {SEGMENT})", "count")
            self._rounds(loop.replay, f"range(0, {count}, 1)", f"{self._length} - 1 - {start} - {{}}")
            steps = f"range(0, tl.where({turn} >= {last}, {count}, 0), 1)"
            self._rounds(loop.main, steps, f"{self._length} - {start} - {count} + {{}}")
            tiles.emit("tl.debug_barrier()")
        return None

    def _hold_carries(self) -> None:
        bindings, main = self._loop.bindings, self._loop.main
        users = Counter(
            bindings[x].buffer
            for launch in main
            for x in {bindings[y].buffer: y for y in launch.kernel.buffers}.values()
        )
        for launch in main:
            tiling, kernel = launch.tiling, launch.kernel
            if tiling.reduction_loop or tiling.row_loop or not same(tiling.grid, 1):
                continue
            for store in (x for x in kernel.stores if bindings[x.target.buffer].role is Role.NEXT_CARRY):
                tensor = bindings[store.target.buffer].buffer
                loads = [x for x in kernel.values if x.op == "load" and bindings[x.attr.buffer].buffer is tensor]
                is_alone = (
                    users[tensor] == 1 and sum(x.target.buffer is store.target.buffer for x in kernel.stores) == 1
                )
                is_in_place = all(
                    x.attr.offset == store.target.offset and bindings[x.attr.buffer].role is Role.CARRY for x in loads
                )
                if is_alone and is_in_place and store.axes == store.target.offset.axes:
                    shape, dtype = (
                        TileWriter(tiling, [""] * len(kernel.buffers)).shape(store.axes),
                        store.target.buffer.dtype,
                    )
                    name = self._tiles.assign(f"tl.full({shape}, 0, {type_name(dtype)})", "state")
                    self._held |= dict.fromkeys([store.target.buffer, *(x.attr.buffer for x in loads)], name)

    def _find_block(self) -> None:
        tiles, size = self._tiles, self._tiles.scalars.size
        rest, places = tiles.assign("tl.program_id(0).to(tl.int64)", "program"), []
        for count in self._loop.grid[:0:-1]:
            places.append(tiles.assign(f"{rest} % {size(count, aligns=False)}", "block"))
            rest = f"{rest} // {size(count, aligns=False)}"
        places = [tiles.assign(rest, "block"), *places[::-1]] if self._loop.grid else []
        for own, (_, tensor, offset, strides, _) in self._loop.bindings.items():
            if tensor is not None and own not in self._held:
                terms = [
                    f"{place} * {size(stride)}"
                    for place, stride in zip(places, strides, strict=True)
                    if not same(stride, 0)
                ]
                terms += [] if same(offset, 0) else [size(offset)]
                self._starts[own] = tiles.assign(" + ".join([tiles.pointers[tensor], *terms]), "start_ptr")

    def _needs_barriers(self, stages: Sequence[TritonLaunch]) -> bool:
        bindings = self._loop.bindings
        written = {bindings[store.target.buffer].buffer for launch in stages for store in launch.kernel.stores}
        return any(
            bindings[x.buffer].buffer in written and x.buffer not in self._held
            for launch in stages
            for x in launch.kernel.loads
        )

    def _rounds(self, stages: Sequence[TritonLaunch], steps: str, rounds_done: str) -> None:
        tiles, bindings, step = self._tiles, self._loop.bindings, self._tiles.names.new("step")
        with tiles.loop(None, f"for {step} in {steps}:"):
            done = tiles.assign(f"tl.cast({rounds_done.format(step)}, tl.int32)", "done")
            remaining = tiles.assign(f"tl.cast({self._length} - 1 - {done}, tl.int32)", "remaining")
            indices = {Role.ROUND: remaining if self._loop.reverse else done}
            indices |= {Role.CARRY: f"({done} & 1)", Role.NEXT_CARRY: f"(~{done} & 1)"}
            for role, r in ((Role.SLOT, remaining), (Role.NEXT_SLOT, f"({remaining} + 1)")):
                indices[role] = f"tl.where({r} % {SEGMENT} == 0, {SEGMENT} + {r} // {SEGMENT}, {r} % {SEGMENT})"
            counters = {Role.DONE: done, Role.REMAINING: remaining}
            conditions = {Role.FIRST: f"(({done} == 0) | ({remaining} == 0))", Role.LAST: f"({remaining} == 0)"}
            held = self._held | {
                x: counters[binding.role] for x, binding in bindings.items() if binding.role in counters
            }
            only_if = {x: conditions[binding.role] for x, binding in bindings.items() if binding.role in conditions}
            pointers = dict(self._starts)
            for own in dict.fromkeys(x for launch in stages for x in launch.kernel.buffers):
                if own in pointers and (index := indices.get(bindings[own].role)):
                    moved = f"{pointers[own]} + {index}.to(tl.int64) * {tiles.scalars.size(bindings[own].step)}"
                    pointers[own] = tiles.assign(moved, "round_ptr")
            for launch in stages:
                stage = _StageWriter(launch.tiling, tiles, held, only_if)
                self._write_stage(stage, pointers, launch.grid, len(stages) > 1 or self._needs_barriers(stages))

    def _write_stage(
        self, stage: _StageWriter, pointers: Mapping[Buffer, str], programs: int, has_barrier: bool
    ) -> None:
        """What would be its programs take turns."""
        tiles = self._tiles
        stage.pointers, stage.program = dict(pointers), tiles.names.new("part")
        LoopWriter(stage).write()
        lines = [*stage.scopes[0].lines, *stage.updates]
        if not same(programs, 1):
            count = f"{tiles.scalars.size(programs, aligns=False)} * tl.num_programs(1)"  # so that it is not unrolled
            header = f"for {stage.program} in range(0, {count}, 1):"
            lines = [header, *(f"    {line}" for line in lines)]
        tiles.scopes[-1].lines += [*lines, *["tl.debug_barrier()"] * has_barrier]
        tiles.issued_bytes += stage.issued_bytes * hint(self._loop.length * math.prod(self._loop.grid))
