"""Chooses block sizes, warps and the grid for a kernel, from a small model of the device.

Each axis is cut into blocks, which its programs share. A program loops over at most two axes:

- `reduction_loop` is a grid-stride loop along a reduced axis. The program accumulates a partial result over it.
- `row_loop` goes along a row that is too long for registers. It runs once for each pass: softmax, for one, finds the
  maximum and the sum in a first pass, and divides in a second.

A row is the extent of the kernel's `inner` axes. A tile is one block of each axis.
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

    processors: int = 132  # streaming multiprocessors, or AMD's compute units
    warp_size: int = 32
    registers: int = 65536  # per processor, which is also the most for one program
    threads: int = 128  # per program, unless a row needs more
    vectors: int = 2  # 16-byte accesses that each thread makes to each buffer
    heavy_vectors: int = 1  # the same in a kernel of many values, or of 16-bit data
    row_elements: int = 16  # elements of a row per thread, before more warps are added
    resident_threads: int = 1024  # per processor, in a kernel with a reduction loop
    resident_row_threads: int = 512  # the same if the kernel also has rows, which take more registers
    looped_threads: int = 512  # per program, in a kernel with a row loop
    column_bytes: int = 2048  # the width of a tile that sums down columns
    stages: int = 1  # of the software pipeline in a reduction loop
    is_nvidia: bool = True


@dataclass
class Tiling:
    kernel: Kernel
    blocks: dict[Axis, int]
    programs: dict[Axis, int]
    warps: int
    reduction_loop: Axis | None = None
    row_loop: Axis | None = None
    stages: int = 1
    registers: int | None = None  # a limit per thread

    @property
    def grid(self) -> int:
        return math.prod(self.programs.values())

    def step(self, axis: Axis) -> int:
        """The stride of the loop along an axis. Its programs take the blocks in turn."""
        return self.blocks[axis] * self.programs[axis]

    @property
    def overrun(self) -> int:
        """How far past the end of an axis a program may count: the lanes of a last block, or a loop's last steps."""
        steps = [self.step(axis) * self.stages for axis in (self.reduction_loop, self.row_loop) if axis]
        return max([*self.blocks.values(), *steps], default=0)

    @property
    def needs_wide_offsets(self) -> bool:
        """Whether to count in 64 bits. A 32-bit coordinate that overflowed would be negative, and pass its mask."""
        return self.kernel.needs_wide_offsets or self.kernel.overflows(self.overrun)


_VECTOR_BYTES = 16
_OTHER_REGISTERS = 40  # addresses, masks and temporaries
_MANY_VALUES = 48  # beyond this, a kernel is short of registers
_SMALL_KERNEL = 1 << 18
_FEW_PARTIAL_BYTES = 3 << 20  # this many bytes of partial results are affordable in any kernel
_UNSPLIT_STEPS = 16  # a loop this short is quicker than a second launch


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def _efficient_block(size: int, most: int, least: int) -> int | None:
    """The largest block that leaves at most an eighth of the lanes idle."""
    block = min(_power_of_two(size), most)
    while block >= least and 8 * _blocks_in(size, block) * block > 9 * size:
        block //= 2
    return block if block >= least else None


def _vector_length(kernel: Kernel) -> int:
    """Elements of the fastest axis in one 16-byte access to the narrowest of the large buffers."""
    most = max(access.elements for access in kernel.accesses)
    large = [access for access in kernel.accesses if 4 * access.elements >= most]
    groups = interleaved(large, kernel.axes[-1], (2, 4)) if kernel.axes else []
    widths = {access: len(group) for group in groups for access in group}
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


def _flatten_by_role(kernel: Kernel, small: int) -> tuple[Kernel, Axis | None]:
    """Flattens the axes of each role into one, and also returns the transposed axis, if there is one.

    In a kernel of more than `small` points, the fastest axis stays apart if it tiles well. Values that are constant
    along it are then computed once for each block.
    """
    kernel = coalesced(kernel)
    if len(kernel.axes) < 2:
        return kernel, None
    fast = kernel.axes[-1]
    transposed = None if kernel.inner else _transposed_axis(kernel)
    tiles_well = fast not in kernel.inner and extent(kernel.axes) > small and _efficient_block(fast.size, fast.size, 32)
    roles: dict[object, list[Axis]] = {}
    for axis in kernel.axes:
        apart = axis is transposed or (axis is fast and (transposed or tiles_well))
        roles.setdefault(axis if apart else kernel.role(axis), []).append(axis)
    for group in roles.values():
        kernel = flattened(kernel, group)
    return kernel, transposed


def _fill_tile(blocks: dict[Axis, int], axes: list[Axis], tile: int, batch: Axis | None = None) -> None:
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
    kernel, transposed = _flatten_by_role(kernel, device.threads * 8 * _UNSPLIT_STEPS)
    vector = _vector_length(kernel)
    if kernel.inner:
        return _tile_rows(kernel, device, vector)
    many_values = _MANY_VALUES // 2 if kernel.reduced else _MANY_VALUES
    has_16_bit_data = vector >= 8
    is_heavy = len(kernel.values) > many_values or len(kernel.accesses) > 8 or has_16_bit_data
    tile = device.threads * vector * (device.heavy_vectors if is_heavy else device.vectors)
    threads, batch = device.threads, batch_axis(kernel)
    if not may_split:  # few programs, so each takes more at a time
        threads, batch = 512, None
        tile = threads * vector * 2
    blocks: dict[Axis, int] = {}
    if len(kernel.axes) > 1:
        fast = kernel.axes[-1]
        most = _widest_fast_block(kernel, device, vector, tile, transposed)
        blocks[fast] = _efficient_block(fast.size, most, min(32, most)) or min(_power_of_two(fast.size), most)
    reduced = [axis for axis in kernel.axes if any(axis in axes for axes in kernel.reduced)]
    first = [transposed] if transposed else []
    _fill_tile(blocks, [*first, *reduced[::-1], *kernel.axes[::-1]], tile, batch)
    busy_threads = min(math.prod(blocks.values()) // vector, threads)
    warps = max(busy_threads // device.warp_size, 1)
    return _with_programs(Tiling(kernel, blocks, {}, warps), reduced, device, may_split)


def _widest_fast_block(kernel: Kernel, device: Device, vector: int, tile: int, transposed: Axis | None) -> int:
    fast = kernel.axes[-1]
    if transposed:
        return 32
    if all(fast in axes for axes in kernel.reduced):
        return tile
    # Sums down columns: narrow tiles give more programs for each set of partial sums.
    columns = extent(axis for axis in kernel.axes if axis not in kernel.reduced[0])
    wanted = _power_of_two(columns // device.processors)
    narrowest = (8 if extent(kernel.axes) > 2**21 else 2) * vector
    widest = device.column_bytes * vector // _VECTOR_BYTES
    if extent(kernel.axes) >= 2**23:
        return min(widest, tile)
    return min(widest, tile, max(wanted, narrowest))


def _with_programs(tiling: Tiling, reduced: list[Axis], device: Device, may_split: bool = True) -> Tiling:
    """Gives each block a program, except along one reduced axis, which becomes the reduction loop.

    That axis gets just enough programs to fill the GPU, because each of them leaves a set of partial results.
    """
    tiling.programs = {axis: _blocks_in(axis.size, tiling.blocks[axis]) for axis in tiling.kernel.axes}
    if tiling.row_loop:
        tiling.programs[tiling.row_loop] = 1
    candidates = [axis for axis in reduced if tiling.programs[axis] > 1]
    if not candidates:
        return tiling
    # The axis with the most blocks, but the fastest one only if there is no other.
    axis = max(candidates, key=lambda axis: (axis is not tiling.kernel.axes[-1], tiling.programs[axis]))
    steps = tiling.programs[axis]
    others = tiling.grid // steps
    resident = device.resident_row_threads if tiling.kernel.inner else device.resident_threads
    wanted = device.processors * max(resident // (tiling.warps * device.warp_size), 1)
    if tiling.kernel.inner and (tiling.row_loop or steps > _UNSPLIT_STEPS // 4):
        programs = min(steps, max(wanted // others, 2))
    elif steps <= _UNSPLIT_STEPS or 2 * others >= wanted or not may_split:
        programs = 1
    else:
        programs = min(wanted // others, _blocks_in(steps, 8), _affordable_parts(tiling.kernel, axis))
    programs = _blocks_in(steps, _blocks_in(steps, programs))  # as few as finish in the same number of steps
    tiling.programs[axis] = programs
    tiling.reduction_loop = axis if programs < steps else None
    tiling.stages = device.stages if tiling.kernel.inner and not tiling.row_loop else 1
    return tiling


def _affordable_parts(kernel: Kernel, axis: Axis) -> int:
    """How many sets of partial results add little to the bytes that the kernel moves."""
    results = [x for x in kernel.values if x.op == "reduce" and axis in x.attr.axes]
    each = sum(extent(x.axes) * x.dtype.itemsize for x in results)
    return max(max(_FEW_PARTIAL_BYTES, kernel.nbytes // 32) // max(each, 1), 1)


def _registers_per_value(kernel: Kernel) -> int:
    return 2 if any(x.dtype.itemsize == 8 and x.axes & kernel.inner for x in kernel.values) else 1


def _registers_per_element(kernel: Kernel) -> int:
    """The registers that are live for each element of a row: its loads, its column sums, and one temporary."""
    held = [x for x in kernel.values if x.op in ("load", "reduce", "scan") and len(x.axes & kernel.inner) > 0]
    return _registers_per_value(kernel) * (len(held) + 1)


def _tile_rows(kernel: Kernel, device: Device, vector: int) -> Tiling:
    """Each program takes whole rows. It holds them in registers if they fit, and otherwise loops over them."""
    fast, inner = kernel.axes[-1], [axis for axis in kernel.axes if axis in kernel.inner]
    outer = [axis for axis in kernel.axes if axis not in kernel.inner]
    reduced = [axis for axis in outer if any(axis in axes for axes in kernel.reduced)]
    blocks = {axis: _power_of_two(axis.size) for axis in inner}
    if fast in outer:  # memory is contiguous across rows, so a tile takes several
        blocks[fast] = min(_power_of_two(fast.size), 4 * vector)
    per_thread = max(vector, device.row_elements // _registers_per_value(kernel))
    threads = _threads_to_hold(math.prod(blocks.values()), per_thread, _registers_per_element(kernel), device)
    row_loop = None
    if threads is None:
        row_loop, threads = max(inner, key=lambda axis: axis.size), device.looped_threads
        del blocks[row_loop]
        _fill_tile(blocks, [row_loop], threads * vector)
    tile = 1 if row_loop else threads * per_thread  # a looped row leaves no room for others
    _fill_tile(blocks, [*reduced[::-1], *outer[::-1]], tile, batch_axis(kernel))
    threads = min(threads, max(math.prod(blocks.values()) // vector, device.warp_size))
    tiling = _with_programs(Tiling(kernel, blocks, {}, threads // device.warp_size, row_loop=row_loop), reduced, device)
    # With 16-bit data, the assembler may spill a few values to fit one more program on a processor. An explicit
    # register limit stops that.
    may_spill = vector >= 8 and (tiling.reduction_loop or 2 * len(kernel.values) <= _MANY_VALUES)
    if row_loop and may_spill and device.is_nvidia:
        resident = max(threads, device.resident_row_threads if tiling.reduction_loop else device.resident_threads)
        tiling.registers = min(max(device.registers // resident, 64), 255)
    return tiling


def _threads_to_hold(elements: int, per_thread: int, registers_each: int, device: Device) -> int | None:
    """How many threads hold these elements in their registers. None if no program can."""
    threads = min(max(elements // per_thread, device.threads), 512)
    for count in (threads, 1024):
        if _OTHER_REGISTERS + registers_each * elements // count <= min(device.registers // count, 255):
            return count
    return None
