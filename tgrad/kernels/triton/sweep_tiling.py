"""Chooses the blocks of a blockwise kernel, from estimates of its registers and its shared memory.

The estimates were fitted to what the compiler reports for attention and its derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tgrad.ir.contractions import float32_precision
from tgrad.kernels.blockwise import Sweep, is_contraction
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Expr, Kernel, extent_hint
from tgrad.kernels.positions import with_narrow_positions
from tgrad.kernels.rescaling import with_late_factors
from tgrad.kernels.triton.roundings import with_direct_roundings
from tgrad.kernels.triton.tiling import Device, Tiling

_MOST_REGISTERS = 255  # of a thread
_USABLE_REGISTERS = 195  # temporaries take the rest
_OPS_PER_BLOCK = 24  # elementwise ops that keep about one more block alive
_WHOLE_DEPTH = 1 << 30
_FEWEST_STEPS = 8  # along the columns, for a program that has only a part of them


@dataclass(kw_only=True)
class SweepTiling(Tiling):
    depth_block: int  # a deeper product is summed in a loop, which loads both its operands a part at a time
    precision: str  # of float32 operands
    splits_float32: bool  # into two TF32 numbers, whose three largest products keep nearly all of its digits
    is_coarse: bool  # its products take halves, beside whose rounding a quicker `exp` costs nothing

    @property
    def sweep(self) -> Sweep:
        *_, rows, columns = self.kernel.axes
        return Sweep(self.kernel, rows, columns)


class _Choice(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    depth: int = _WHOLE_DEPTH


def padded(width: int) -> int:
    """`tl.dot` takes powers of two from 16 on."""
    return max(1 << (width - 1).bit_length(), 16)


class _Needs:
    """Widths are of all the operands or results of one kind together."""

    def __init__(self, sweep: Sweep) -> None:
        products = [x for x in sweep.kernel.values if is_contraction(x)]
        sources = [x for x in products if sweep.is_source(x)]
        consumers = [x for x in products if x not in sources]
        elements = [x for x in sweep.kernel.values if sweep.varies_both_ways(x) and x.axes <= {*sweep.kernel.axes}]
        loaded = [x for x in elements if x.op == "load"]

        def width(values: Iterable[Expr]) -> int:
            return sum(padded(max(x.size for x in sweep.kernel.private_axes if x in value.axes)) for value in values)

        self.itemsize = max(x.args[0].args[0].dtype.itemsize for x in products)
        self.is_exact = any(x.args[0].attr.is_exact for x in sources)
        self.sums = width(consumers)
        self.for_rows = sum(padded(axis.size) for x in sources for axis in x.attr.axes)
        self.for_columns = self.for_rows + sum(
            width([x]) for x in consumers if all(x.args[0].args[1] not in source.args[0].args for source in sources)
        )
        self.sums_the_batch = bool(sweep.summed_batch)
        self.blocks = 1 + len(sources) + len(loaded) + self.sums_the_batch + len(elements) / _OPS_PER_BLOCK
        self.loaded_bytes = sum(x.dtype.itemsize for x in loaded)

    def fits(self, choice: _Choice, device: Device) -> bool:
        """A warp has 16 rows, however many warps there are."""
        rows, columns, _, stages, depth = choice
        is_whole = depth == _WHOLE_DEPTH
        held = self.for_rows * self.itemsize / 4 if is_whole and not device.multiplies_from_shared else 0
        turned = self.sums * columns * 4 / rows if self.itemsize == 4 else 0  # tensor cores transpose only halves
        addresses = self.for_columns * self.itemsize * columns / (8 * rows) + self.for_rows * is_whole / 32
        per_row = self.sums + self.blocks * columns + held + turned + addresses
        operands = self.for_rows * rows * (stages if self.sums_the_batch else 1) + stages * self.for_columns * columns
        if not is_whole:
            operands = 2 * stages * depth * (rows + columns) + self.sums * columns
        shared = max(operands, self.sums * rows) * self.itemsize + (stages * self.loaded_bytes + 4) * rows * columns
        return per_row * 16 / device.warp_size <= _USABLE_REGISTERS and shared <= device.shared_bytes


def _on_tensor_cores(needs: _Needs, sweep: Sweep, device: Device) -> Iterator[_Choice]:
    """The largest first."""
    fills_the_device = extent_hint(sweep.batch) * math.ceil(sweep.rows.hint / 128) >= device.processors
    for columns in (64, 32, 16):
        for stages in (3, 2) if device.is_nvidia else (1,):
            if fills_the_device and device.is_nvidia:
                yield _Choice(128, columns, 8, stages)
            yield _Choice(64, columns, 4, stages)
    yield _Choice(64, 16, 4, 1, 64)


def _for_split_products(needs: _Needs) -> _Choice:
    """Both parts of every operand pass through registers.

    Fewer than 64 rows would take other instructions, and every kernel must give a score the same bits.
    """
    if needs.for_rows + needs.sums <= 192:
        return _Choice(64, 32, 4, 1)
    if needs.sums <= 128 and needs.for_rows <= 128:
        return _Choice(64, 32, 4, 1, 32)
    return _Choice(64, 32, 8, 1, 16 if needs.is_exact and needs.sums >= 256 else 32)


def _choose(needs: _Needs, sweep: Sweep, precision: str, device: Device) -> _Choice:
    adds_in_order = needs.itemsize == 4 and precision == "ieee" and device.is_nvidia  # whatever the blocks
    if adds_in_order and device.splits_float32:
        return _for_split_products(needs)
    if needs.is_exact and not adds_in_order:
        return _Choice(32, 32, 4, 1, 64) if needs.itemsize == 2 else _Choice(16, 16, 4, 1, 16)
    if needs.itemsize == 2 or precision == "tf32":
        fitting = (x for x in _on_tensor_cores(needs, sweep, device) if needs.fits(x, device))
        return next(fitting, _Choice(32, 16, 4, 1, 32))
    # Without tensor cores a thread loads all the depth of its operands into registers.
    if needs.itemsize == 8:
        return _Choice(32 if needs.sums <= 128 else 16, 16, 4, 1, 16)
    return _Choice(64 if needs.sums <= 128 else 32, 32 if needs.sums <= 64 and needs.blocks < 4 else 16, 8, 1, 16)


def choose_sweep_tiling(kernel: Kernel, device: Device) -> tuple[SweepTiling, list[Kernel]]:
    """Also gives the kernels that finish its reductions."""
    sweep = Sweep.of(with_narrow_positions(kernel))
    needs = _Needs(sweep)
    precision = float32_precision() if needs.itemsize == 4 else "ieee"
    choice = _choose(needs, sweep, precision, device)
    blocks = dict.fromkeys(sweep.batch, 1) | {sweep.rows: choice.rows, sweep.columns: choice.columns}
    programs = {axis: (axis.size + block - 1) // block for axis, block in blocks.items()}
    programs |= dict.fromkeys(sweep.summed_batch or [sweep.columns], 1)
    others = extent_hint(sweep.batch) * math.ceil(sweep.rows.hint / choice.rows)
    parts = min(device.processors // others, sweep.columns.hint // (_FEWEST_STEPS * choice.columns))
    is_split = parts > 1 and not (kernel.inner or sweep.summed_batch)
    programs |= {sweep.columns: parts} if is_split else {}
    sweep, finishers = sweep.split({sweep.columns: Axis(parts)} if is_split else {})
    main = with_direct_roundings(with_late_factors(sweep).kernel)
    main = replace(main, axes=(*sweep.batch, sweep.rows, sweep.columns))
    tiling = SweepTiling(
        main,
        blocks,
        programs,
        choice.warps,
        stages=choice.stages,
        registers=_MOST_REGISTERS if device.is_nvidia else None,  # or the assembler may spill a few to use fewer
        depth_block=choice.depth,
        precision=precision,
        splits_float32=precision == "ieee" and device.splits_float32,
        is_coarse=needs.itemsize == 2,
    )
    return tiling.after_split(main), finishers
