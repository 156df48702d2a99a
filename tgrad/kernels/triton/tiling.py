"""Chooses block sizes, warps and the grid for a kernel, from a small model of the device.

Each axis has a block and a number of programs. At most two axes are looped over inside a program: `sweep`, along
which a program gathers its share of a reduction, and `passes`, a row too long to hold, which is run through once
for each round of reductions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Kernel, extent
from tgrad.kernels.transforms import coalesced, flattened, interleaved


@dataclass(frozen=True)
class Device:
    """The defaults describe an H100 or an H200. They were chosen with `benchmarks/tune.py` on the latter."""

    processors: int = 132
    warp_size: int = 32
    registers: int = 65536  # of one processor, and so the most for one program
    threads: int = 128  # of a program, unless a row needs more
    vectors: int = 2  # 16-byte accesses that each thread makes to each buffer
    heavy_vectors: int = 1  # the same in a kernel of many values, or of 16-bit data
    row_elements: int = 16  # that a thread holds of a row, before more warps are added
    sweeping_threads: int = 1024  # on each processor, in a kernel that keeps partial sums
    sweeping_row_threads: int = 512  # the same if it also holds rows, which takes more registers
    looped_threads: int = 512  # of a program that loops over its row
    column_bytes: int = 2048  # of a row, in a tile that sums down columns
    stages: int = 1  # of a sweep's loads in flight
    is_nvidia: bool = True


@dataclass
class Tiling:
    kernel: Kernel
    blocks: dict[Axis, int]
    programs: dict[Axis, int]
    warps: int
    sweep: Axis | None = None
    passes: Axis | None = None
    stages: int = 1
    registers: int | None = None  # that a thread may use

    @property
    def grid(self) -> int:
        return math.prod(self.programs.values())

    def step(self, axis: Axis) -> int:
        """Of the loop along an axis. Its programs take the blocks in turn."""
        return self.blocks[axis] * self.programs[axis]

    @property
    def overrun(self) -> int:
        """How far past the end of an axis a program may count: the lanes of a last block, or a loop's last steps."""
        steps = [self.step(axis) * self.stages for axis in (self.sweep, self.passes) if axis]
        return max([*self.blocks.values(), *steps], default=0)

    @property
    def needs_wide_offsets(self) -> bool:
        """A coordinate that wrapped round would be negative, and so pass for one within bounds."""
        return self.kernel.needs_wide_offsets or self.kernel.reach + self.overrun >= 2**31


_VECTOR_BYTES = 16
_OTHER_REGISTERS = 40  # addresses, masks and temporaries
_MANY_VALUES = 48
_SMALL_KERNEL = 1 << 18
_FEW_PARTIAL_BYTES = 3 << 20
_UNSPLIT_STEPS = 16  # a loop this short is quicker than a second launch


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def _snug_block(size: int, most: int, least: int) -> int | None:
    """The largest block that leaves at most an eighth of the lanes idle."""
    block = min(_power_of_two(size), most)
    while block >= least and 8 * _blocks_in(size, block) * block > 9 * size:
        block //= 2
    return block if block >= least else None


def _vector_length(kernel: Kernel) -> int:
    """Elements of the fastest axis in one 16-byte access to the narrowest of the large buffers."""
    most = max(access.elements for access in kernel.accesses)
    large = [access for access in kernel.accesses if 4 * access.elements >= most]
    widths = {
        access: len(group)
        for axis in kernel.axes[-1:]
        for group in interleaved(large, axis, (2, 4))
        for access in group
    }
    sizes = [max(access.buffer.dtype.itemsize, 2) * widths.get(access, 1) for access in large]
    return max(_VECTOR_BYTES // min(sizes), 1)


def _transposed_axis(kernel: Kernel) -> Axis | None:
    """An axis along which a large buffer is contiguous, if that buffer jumps along the fastest axis."""
    most = max(access.nbytes for access in kernel.accesses)
    for access in kernel.accesses:
        if 8 * access.nbytes >= most and abs(access.offset.terms.get(kernel.axes[-1], 0)) > 8:
            for axis in kernel.axes[:-1]:
                if access.offset.terms.get(axis) == 1 and axis.size >= 8:
                    return axis
    return None


def _with_few_axes(kernel: Kernel, small: int) -> tuple[Kernel, Axis | None]:
    """One axis for each role. The fastest stays apart if it tiles well: what is constant along it is then hoisted."""
    kernel = coalesced(kernel)
    if len(kernel.axes) < 2:
        return kernel, None
    fast, transposed = kernel.axes[-1], None if kernel.inner else _transposed_axis(kernel)
    tiles_well = fast not in kernel.inner and extent(kernel.axes) > small and _snug_block(fast.size, fast.size, 32)
    roles: dict[object, list[Axis]] = {}
    for axis in kernel.axes:
        apart = axis is transposed or (axis is fast and (transposed or tiles_well))
        roles.setdefault(axis if apart else kernel.role(axis), []).append(axis)
    for group in roles.values():
        kernel = flattened(kernel, group)
    return kernel, transposed


def _fill(blocks: dict[Axis, int], axes: list[Axis], tile: int, batch: Axis | None = None) -> None:
    """Gives blocks to the axes that have none, in this order, until the tile is full.

    The `batch` axis takes all the room that is left however short it is, so that one build serves every batch size.
    """
    for axis in axes:
        if axis not in blocks:
            room = max(tile // math.prod(blocks.values()), 1)
            blocks[axis] = room if axis is batch else min(_power_of_two(axis.size), room)


def batch_axis(kernel: Kernel) -> Axis | None:
    """The outermost axis of a kernel so small that its launch costs more than a few idle lanes and a mask."""
    is_small = kernel.axes and extent(kernel.axes) <= _SMALL_KERNEL
    return kernel.axes[0] if is_small and kernel.axes[0] not in kernel.inner else None


def choose_tiling(kernel: Kernel, device: Device, *, may_split: bool = True) -> Tiling:
    kernel, transposed = _with_few_axes(kernel, device.threads * 8 * _UNSPLIT_STEPS)
    vector = _vector_length(kernel)
    if kernel.inner:
        return _rows(kernel, device, vector)
    is_heavy = (
        len(kernel.values) > _MANY_VALUES // (2 if kernel.reduced else 1) or len(kernel.accesses) > 8 or vector >= 8
    )
    tile = device.threads * vector * (device.heavy_vectors if is_heavy else device.vectors)
    threads, batch = device.threads, batch_axis(kernel)
    if not may_split:  # few programs, so each takes more at a time
        threads, batch = 512, None
        tile = threads * vector * 2
    blocks: dict[Axis, int] = {}
    if len(kernel.axes) > 1:
        fast = kernel.axes[-1]
        most = _widest_fast_block(kernel, device, vector, tile, transposed)
        blocks[fast] = _snug_block(fast.size, most, min(32, most)) or min(_power_of_two(fast.size), most)
    reduced = [axis for axis in kernel.axes if any(axis in axes for axes in kernel.reduced)]
    _fill(blocks, [*filter(None, [transposed]), *reduced[::-1], *kernel.axes[::-1]], tile, batch)
    warps = max(min(math.prod(blocks.values()) // vector, threads) // device.warp_size, 1)
    return _swept(Tiling(kernel, blocks, {}, warps), reduced, device, may_split)


def _widest_fast_block(kernel: Kernel, device: Device, vector: int, tile: int, transposed: Axis | None) -> int:
    fast = kernel.axes[-1]
    if transposed:
        return 32
    if all(fast in axes for axes in kernel.reduced):
        return tile
    # Sums down columns: narrow tiles give more programs for each set of partial sums.
    wanted = _power_of_two(extent(axis for axis in kernel.axes if axis not in kernel.reduced[0]) // device.processors)
    narrowest = (8 if extent(kernel.axes) > 2**21 else 2) * vector
    widest = device.column_bytes * vector // _VECTOR_BYTES
    return min(widest, tile, max(wanted, narrowest) if extent(kernel.axes) < 2**23 else widest)


def _swept(tiling: Tiling, reduced: list[Axis], device: Device, may_split: bool = True) -> Tiling:
    """Loops over one reduced axis, so that there are few partial results and yet enough programs."""
    tiling.programs = {axis: _blocks_in(axis.size, tiling.blocks[axis]) for axis in tiling.kernel.axes}
    if tiling.passes:
        tiling.programs[tiling.passes] = 1
    candidates = [axis for axis in reduced if tiling.programs[axis] > 1]
    if not candidates:
        return tiling
    axis = max(candidates, key=lambda axis: (axis is not tiling.kernel.axes[-1], tiling.programs[axis]))
    steps = tiling.programs[axis]
    others = tiling.grid // steps
    resident = device.sweeping_row_threads if tiling.kernel.inner else device.sweeping_threads
    wanted = device.processors * max(resident // (tiling.warps * device.warp_size), 1)
    if tiling.kernel.inner and (tiling.passes or steps > _UNSPLIT_STEPS // 4):
        programs = min(steps, max(wanted // others, 2))
    elif steps <= _UNSPLIT_STEPS or 2 * others >= wanted or not may_split:
        programs = 1
    else:
        programs = min(wanted // others, _blocks_in(steps, 8), _affordable_parts(tiling.kernel, axis))
    programs = _blocks_in(steps, _blocks_in(steps, programs))  # as few as finish in the same number of steps
    tiling.programs[axis] = programs
    tiling.sweep = axis if programs < steps else None
    tiling.stages = device.stages if tiling.kernel.inner and not tiling.passes else 1
    return tiling


def _affordable_parts(kernel: Kernel, axis: Axis) -> int:
    """How many sets of partial results add little to the bytes that the kernel moves."""
    results = [x for x in kernel.values if x.op == "reduce" and axis in x.attr.axes]
    each = sum(extent(x.axes) * x.dtype.itemsize for x in results)
    return max(max(_FEW_PARTIAL_BYTES, kernel.nbytes // 32) // max(each, 1), 1)


def _registers_per_value(kernel: Kernel) -> int:
    return 2 if any(x.dtype.itemsize == 8 and x.axes & kernel.inner for x in kernel.values) else 1


def _registers_per_element(kernel: Kernel) -> int:
    """What a row holds while it waits for its reductions: its loads, its column sums, and a value in the making."""
    held = [x for x in kernel.values if x.op in ("load", "reduce", "scan") and len(x.axes & kernel.inner) > 0]
    return _registers_per_value(kernel) * (len(held) + 1)


def _rows(kernel: Kernel, device: Device, vector: int) -> Tiling:
    """A program sees whole rows."""
    fast, inner = kernel.axes[-1], [axis for axis in kernel.axes if axis in kernel.inner]
    outer = [axis for axis in kernel.axes if axis not in kernel.inner]
    reduced = [axis for axis in outer if any(axis in axes for axes in kernel.reduced)]
    blocks = {axis: _power_of_two(axis.size) for axis in inner}
    if fast in outer:  # neighbouring rows are what is contiguous
        blocks[fast] = min(_power_of_two(fast.size), 4 * vector)
    per_thread = max(vector, device.row_elements // _registers_per_value(kernel))
    threads = _threads_to_hold(math.prod(blocks.values()), per_thread, _registers_per_element(kernel), device)
    passes = None
    if threads is None:
        passes, threads = max(inner, key=lambda axis: axis.size), device.looped_threads
        del blocks[passes]
        _fill(blocks, [passes], threads * vector)
    _fill(blocks, [*reduced[::-1], *outer[::-1]], 1 if passes else threads * per_thread, batch_axis(kernel))
    threads = min(threads, max(math.prod(blocks.values()) // vector, device.warp_size))
    tiling = _swept(Tiling(kernel, blocks, {}, threads // device.warp_size, passes=passes), reduced, device)
    # With 16-bit data and no limit, the assembler may spill a few values to fit one more program on a processor.
    is_near_a_step = vector >= 8 and (tiling.sweep or 2 * len(kernel.values) <= _MANY_VALUES)
    if passes and is_near_a_step and device.is_nvidia:
        resident = max(threads, device.sweeping_row_threads if tiling.sweep else device.sweeping_threads)
        tiling.registers = min(max(device.registers // resident, 64), 255)
    return tiling


def _threads_to_hold(elements: int, per_thread: int, registers_each: int, device: Device) -> int | None:
    threads = min(max(elements // per_thread, device.threads), 512)
    for count in (threads, 1024):
        if _OTHER_REGISTERS + registers_each * elements // count <= min(device.registers // count, 255):
            return count
    return None
