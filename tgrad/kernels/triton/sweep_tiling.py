"""Chooses the blocks of a blockwise kernel, from an estimate of its registers and its shared memory."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

import torch

from tgrad.kernels.blockwise import Sweep, is_contraction
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Kernel, extent_hint
from tgrad.kernels.positions import with_narrow_positions
from tgrad.kernels.rescaling import with_late_factors
from tgrad.kernels.triton.roundings import with_direct_roundings
from tgrad.kernels.triton.tiling import Device, Tiling


@dataclass(kw_only=True)
class SweepTiling(Tiling):
    depth_block: int  # a deeper product is summed in a loop, which loads both its operands a part at a time
    precision: str  # of float32 operands
    is_coarse: bool  # its products take halves, beside whose rounding a quicker `exp` costs nothing

    @property
    def sweep(self) -> Sweep:
        *_, rows, columns = self.kernel.axes
        return Sweep(self.kernel, rows, columns)


def padded(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


def choose_sweep_tiling(kernel: Kernel, device: Device) -> tuple[SweepTiling, list[Kernel]]:
    """Also gives the kernels that finish its reductions."""
    sweep = Sweep.of(with_narrow_positions(kernel))
    products = [x.args[0] for x in kernel.values if is_contraction(x)]
    itemsize = max(x.args[0].dtype.itemsize for x in products)
    precision = "tf32" if itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    rows, columns, warps, stages, depth = map(int, os.environ.get("BLK", "64,32,4,2,256").split(","))
    blocks = dict.fromkeys(sweep.batch, 1) | {sweep.rows: rows, sweep.columns: columns}
    programs = {axis: (axis.size + block - 1) // block for axis, block in blocks.items()}
    programs |= dict.fromkeys(sweep.summed_batch or [sweep.columns], 1)
    parts = {}
    if not (kernel.inner or sweep.summed_batch):
        others = extent_hint(sweep.batch) * math.ceil(sweep.rows.hint / rows)
        count = min(device.processors // others, sweep.columns.hint // (8 * columns))
        if count > 1:
            programs[sweep.columns], parts[sweep.columns] = count, Axis(count)
    sweep, finishers = sweep.split(parts)
    main = with_direct_roundings(with_late_factors(sweep).kernel)
    main = replace(main, axes=(*sweep.batch, sweep.rows, sweep.columns))
    tiling = SweepTiling(
        main, blocks, programs, warps, stages=stages, depth_block=depth, precision=precision, is_coarse=itemsize == 2
    )
    return tiling.after_split(main), finishers
