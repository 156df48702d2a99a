"""Chooses block sizes, warps and the grid for a kernel, from a small model of the device.

Each axis is cut into blocks, which its programs share. A program loops over at most two axes:

- `reduction_loop` is a grid-stride loop along a reduced axis. The program accumulates a partial result over it.
- `row_loop` goes along a row that is too long for registers. It runs once for each pass: softmax, for one, finds the
  maximum and the sum in a first pass, and divides in a second.

A row is the extent of the kernel's `inner` axes. A tile is one block of each axis.

Blocks and warps are chosen for a symbolic size's hint, and are right at any size. A symbolic row is looped over. A
symbolic reduced axis is the reduction loop, with a limit on its programs, or else has a program for each block.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from tgrad.ir.conditions import decide
from tgrad.ir.size import at_most, concrete, hint, is_symbolic, same, terms_of
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Access, Kernel, extent_hint
from tgrad.kernels.transforms import coalesced, flattened, interleaved
from tgrad.kernels.triton.stencils import unrolled_stencil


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
    shared_bytes: int = 227 << 10  # the most for one program
    multiplies_from_shared: bool = True  # its tensor cores can read both operands there, so neither takes registers
    splits_float32: bool = True  # for its tensor cores. Only on sm_90 have their roundings been checked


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
    has_wide_offsets: bool = False
    most_programs: int = 1  # along the reduction loop. A symbolic axis with fewer blocks has one for each

    @property
    def grid(self) -> int:
        return math.prod(self.programs.values())

    def step(self, axis: Axis) -> int:
        """The stride of the loop along an axis. Its programs take the blocks in turn."""
        return self.blocks[axis] * (self.most_programs if axis is self.reduction_loop else 1)

    @property
    def overrun(self) -> int:
        """How far past the end of an axis a program may count: the lanes of a last block, or a loop's last steps."""
        steps = [self.step(axis) * self.stages for axis in (self.reduction_loop, self.row_loop) if axis]
        return max([*self.blocks.values(), *steps], default=0)

    def after_split(self, kernel: Kernel) -> Self:
        """Settles the width of offsets. A 32-bit coordinate that overflowed would be negative, and pass its mask."""
        shift = max((abs(immediate(access.offset)) for access in kernel.accesses), default=0)
        is_wide = kernel.overflows(self.overrun + shift) or kernel.needs_wide_offsets
        return replace(self, kernel=kernel, has_wide_offsets=is_wide)


_VECTOR_BYTES = 16
_OTHER_REGISTERS = 40  # addresses, masks and temporaries
_MANY_VALUES = 48  # beyond this, a kernel is short of registers
_FEW_PARTIAL_BYTES = 3 << 20  # this many bytes of partial results are affordable in any kernel
_UNSPLIT_STEPS = 16  # a loop this short is quicker than a second launch
_LONG_RUN = 16  # elements per thread, over which a long prologue is spread
_WAVES = 16  # programs per processor that must remain
_HEADROOM = 4  # how many times its hint a symbolic size may grow before its block is too small


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _blocks_in(size: int, block: int) -> int:
    return (size + block - 1) // block


def _efficient_block(axis: Axis, most: int, least: int) -> int | None:
    """The largest block that leaves at most an eighth of the lanes idle; for a symbolic size, on average."""
    size = axis.hint
    block = min(_power_of_two(size), most)
    if is_symbolic(axis.size):
        return min(block, max(_power_of_two(size) // 4, least)) if block >= least else None
    while block >= least and 8 * _blocks_in(size, block) * block > 9 * size:
        block //= 2
    return block if block >= least else None


def immediate(offset: Index) -> int:
    """The constant of an offset, if it is small enough to be part of a load or store instruction, or else 0."""
    constant = terms_of(offset.constant).get((), 0)
    return constant if abs(constant) < 1 << 20 else 0


def vector_groups(accesses: Collection[Access], axis: Axis) -> list[list[Access]]:
    """The interleaved accesses that one thread can make together."""
    groups = interleaved(accesses, axis, (2, 4, 8))
    return [group for group in groups if len(group) <= max(4, _VECTOR_BYTES // group[0].buffer.dtype.itemsize)]


def _vector_length(kernel: Kernel) -> int:
    """Elements of the fastest axis in one 16-byte access to the narrowest of the large buffers."""
    most = max(access.elements for access in kernel.accesses)
    large = [access for access in kernel.accesses if 4 * access.elements >= most]
    groups = vector_groups(large, kernel.axes[-1]) if kernel.axes else []
    widths = {group[0].buffer: len(group) for group in groups}  # a stencil's lone neighbours count as in their group
    sizes = [max(access.buffer.dtype.itemsize, 2) * widths.get(access.buffer, 1) for access in large]
    return max(_VECTOR_BYTES // min(sizes), 1)


def _transposed_axis(kernel: Kernel) -> Axis | None:
    """An axis along which a large buffer is contiguous, if that buffer jumps along the fastest axis."""
    most = max(access.nbytes for access in kernel.accesses)
    for access in kernel.accesses:
        if 8 * access.nbytes >= most and abs(hint(access.offset.terms.get(kernel.axes[-1], 0))) > 8:
            for axis in kernel.axes[:-1]:
                if same(access.offset.terms.get(axis), 1) and axis.hint >= 8:
                    return axis
    return None


def _flatten_by_role(kernel: Kernel, small: int, may_split: bool) -> tuple[Kernel, Axis | None]:
    """Flattens the axes of each role into one, and also returns the transposed axis, if there is one.

    In a kernel of more than `small` points, the fastest axis stays apart if it tiles well. Values that are constant
    along it are then computed once for each block.
    """
    kernel = coalesced(kernel)
    if len(kernel.axes) < 2:
        return kernel, None
    fast = kernel.axes[-1]
    transposed = None if kernel.inner else _transposed_axis(kernel)
    tiles_well = fast not in kernel.inner and extent_hint(kernel.axes) > small and _efficient_block(fast, fast.hint, 32)
    if not may_split and is_symbolic(fast.size) and any(kernel.role(fast)):
        tiles_well = False  # only one reduced axis can be looped over
    roles: dict[object, list[Axis]] = {}
    for axis in kernel.axes:
        apart = axis is transposed or (axis is fast and (transposed or tiles_well))
        roles.setdefault(axis if apart else kernel.role(axis), []).append(axis)
    for group in roles.values():
        kernel = flattened(kernel, group)
    return kernel, transposed


def _fill_tile(blocks: dict[Axis, int], axes: list[Axis], tile: int) -> None:
    """Gives blocks to the axes that have none, in this order, until the tile is full.

    If the last is symbolic, it takes all the room that is left, which no other axis needs.
    """
    waiting = [axis for axis in dict.fromkeys(axes) if axis not in blocks]
    for axis in waiting:
        room = max(tile // math.prod(blocks.values()), 1)
        may_grow = axis is waiting[-1] and is_symbolic(axis.size)
        blocks[axis] = room if may_grow else min(_power_of_two(axis.hint), room)


def choose_tiling(kernel: Kernel, device: Device, *, may_split: bool = True) -> Tiling:
    kernel, transposed = _flatten_by_role(kernel, device.threads * 8 * _UNSPLIT_STEPS, may_split)
    kernel = kernel if transposed else unrolled_stencil(kernel)
    vector = _vector_length(kernel)
    if kernel.inner:
        return _tile_rows(kernel, device, vector)
    many_values = _MANY_VALUES // 2 if kernel.reduced else _MANY_VALUES
    has_16_bit_data = vector >= 8
    is_heavy = len(kernel.values) > many_values or len(kernel.accesses) > 8 or has_16_bit_data
    tile = device.threads * vector * (device.heavy_vectors if is_heavy else device.vectors)
    threads = device.threads
    if _has_long_prologue(kernel) and extent_hint(kernel.axes) >= _WAVES * device.processors * threads * _LONG_RUN:
        tile = max(tile, min(threads * min(_LONG_RUN, 4 * vector), _power_of_two(kernel.axes[-1].hint)))
    if not may_split:  # few programs, so each takes more at a time
        threads = 512
        tile = threads * vector * 2
    blocks: dict[Axis, int] = {}
    if len(kernel.axes) > 1:
        fast = kernel.axes[-1]
        most = _widest_fast_block(kernel, device, vector, tile, transposed)
        blocks[fast] = _efficient_block(fast, most, min(32, most)) or min(_power_of_two(fast.hint), most)
    reduced = [axis for axis in kernel.axes if any(axis in axes for axes in kernel.reduced)]
    first = [transposed] if transposed else []
    _fill_tile(blocks, [*first, *reduced[::-1], *kernel.axes[::-1]], tile)
    busy_threads = min(math.prod(blocks.values()) // vector, threads)
    warps = max(busy_threads // device.warp_size, 1)
    return _with_programs(Tiling(kernel, blocks, {}, warps), reduced, device, may_split)


def _has_long_prologue(kernel: Kernel) -> bool:
    """Whether a pointwise kernel has about as many values that each thread computes once as values for each element."""
    if not kernel.axes or kernel.reduced or sum(kernel.axes[-1] in x.offset.axes for x in kernel.accesses) > 4:
        return False  # with more accesses, a longer run would take too many registers
    varies = [kernel.axes[-1] in value.axes for value in kernel.values if value.op != "const"]
    return varies.count(False) >= max(varies.count(True) // 2, _MANY_VALUES // 2)


def _widest_fast_block(kernel: Kernel, device: Device, vector: int, tile: int, transposed: Axis | None) -> int:
    fast = kernel.axes[-1]
    if transposed:
        return 32
    if all(fast in axes for axes in kernel.reduced):
        return tile
    # Sums down columns: narrow tiles give more programs for each set of partial sums.
    columns = extent_hint(axis for axis in kernel.axes if axis not in kernel.reduced[0])
    wanted = _power_of_two(columns // device.processors)
    leaves_row_sums = any(fast in axes for axes in kernel.reduced)  # a set of them for each tile across
    narrowest = (8 if leaves_row_sums or extent_hint(kernel.axes) > 2**21 else 2) * vector
    widest = device.column_bytes * vector // _VECTOR_BYTES
    if extent_hint(kernel.axes) >= 2**23:
        return min(widest, tile)
    return min(widest, tile, max(wanted, narrowest))


def _with_programs(tiling: Tiling, reduced: list[Axis], device: Device, may_split: bool = True) -> Tiling:
    """Gives each block a program, except along one reduced axis, which becomes the reduction loop.

    That axis gets just enough programs to fill the GPU, because each of them leaves a set of partial results.
    """
    kernel, blocks = tiling.kernel, tiling.blocks
    tiling.programs = {axis: 1 if axis in kernel.inner else _blocks_in(axis.size, blocks[axis]) for axis in kernel.axes}
    counts = {axis: max(hint(count), 1) for axis, count in tiling.programs.items()}
    candidates = [axis for axis in reduced if not same(tiling.programs[axis], 1)]
    if not candidates:
        return tiling
    # The axis with the most blocks, but the fastest one only if there is no other.
    axis = max(candidates, key=lambda axis: (axis is not kernel.axes[-1], counts[axis]))
    steps = counts[axis]
    others = math.prod(counts.values()) // steps
    resident = device.resident_row_threads if tiling.kernel.inner else device.resident_threads
    wanted = device.processors * max(resident // (tiling.warps * device.warp_size), 1)
    if tiling.kernel.inner and (tiling.row_loop or steps > _UNSPLIT_STEPS // 4):
        programs = max(wanted // others, 2)
    elif steps <= _UNSPLIT_STEPS or 2 * others >= wanted or not may_split:
        programs = 1
    else:
        programs = min(wanted // others, _blocks_in(steps, 8), _affordable_parts(tiling.kernel, axis))
    if is_symbolic(axis.size):
        tiling.programs[axis] = at_most(tiling.programs[axis], programs) if programs > 1 else 1
    else:  # as few as finish in the same number of steps
        tiling.programs[axis] = programs = _blocks_in(steps, _blocks_in(steps, programs))
    if programs < steps or is_symbolic(axis.size):
        tiling.reduction_loop, tiling.most_programs = axis, programs
    tiling.stages = device.stages if tiling.kernel.inner and not tiling.row_loop else 1
    return tiling


def _affordable_parts(kernel: Kernel, axis: Axis) -> int:
    """How many sets of partial results add little to the bytes that the kernel moves."""
    results = [x for x in kernel.values if x.op == "reduce" and axis in x.attr.axes]
    each = sum(extent_hint(x.axes) * x.dtype.itemsize for x in results)
    return max(max(_FEW_PARTIAL_BYTES, kernel.nbytes // 32) // max(each, 1), 1)


def _registers_per_value(kernel: Kernel) -> int:
    return 2 if any(x.dtype.itemsize == 8 and x.axes & kernel.inner for x in kernel.values) else 1


def _registers_per_element(kernel: Kernel) -> int:
    """The registers that are live for each element of a row: its loads, its column sums, and one temporary."""
    held = [
        x for x in kernel.values if x.op in ("load", "reduce", "scan", "shuffle") and len(x.axes & kernel.inner) > 0
    ]
    return _registers_per_value(kernel) * (len(held) + 1)


def _tile_rows(kernel: Kernel, device: Device, vector: int) -> Tiling:
    """Each program takes whole rows. It holds them in registers if they fit, and otherwise loops over them."""
    fast, inner = kernel.axes[-1], [axis for axis in kernel.axes if axis in kernel.inner]
    outer = [axis for axis in kernel.axes if axis not in kernel.inner]
    reduced = [axis for axis in outer if any(axis in axes for axes in kernel.reduced)]
    blocks = {axis: _power_of_two(axis.hint) for axis in inner}
    if fast in outer:  # memory is contiguous across rows, so a tile takes several
        blocks[fast] = min(_power_of_two(fast.hint), 4 * vector)
    # Each point of an interleaved row is several elements. Pairs ran fastest with half the usual elements as well.
    interleaving = max(map(len, vector_groups(kernel.accesses, fast)), default=1)
    per_thread = max(vector, device.row_elements // (interleaving**2 * _registers_per_value(kernel)))
    row_loop, threads = _loop_or_hold(kernel, blocks, per_thread, device)
    tile = threads * per_thread
    if kernel.holds_rows:  # as many elements as leave room for all their neighbours
        tile = threads * (vector if _registers_per_element(kernel) <= _MANY_VALUES // 2 else 1)
    if row_loop:
        _fill_looped_tile(blocks, row_loop, threads * vector)
        tile = threads * vector if is_symbolic(row_loop.size) else 1  # a long row leaves no room for others
    _fill_tile(blocks, [*reduced[::-1], *outer[::-1]], tile)
    threads = min(threads, max(math.prod(blocks.values()) // (1 if kernel.holds_rows else vector), device.warp_size))
    tiling = _with_programs(Tiling(kernel, blocks, {}, threads // device.warp_size, row_loop=row_loop), reduced, device)
    tiling.registers = _register_limit(tiling, device, vector) if device.is_nvidia else None
    return tiling


def _register_limit(tiling: Tiling, device: Device, vector: int) -> int | None:
    """The assembler may spill a few values to fit one more program on a processor. An explicit limit stops that."""
    kernel, threads = tiling.kernel, tiling.warps * device.warp_size
    resident = max(threads, device.resident_row_threads if tiling.reduction_loop else device.resident_threads)
    limit = min(max(device.registers // resident, 64), 255)
    if tiling.row_loop:
        may_spill = vector >= 8 and (tiling.reduction_loop or 2 * len(kernel.values) <= _MANY_VALUES)
        return limit if may_spill else None
    needed = _OTHER_REGISTERS + _registers_per_element(kernel) * math.prod(tiling.blocks.values()) // threads
    return limit if tiling.reduction_loop and 4 * needed <= 3 * limit else None  # the grid has no such program anyway


def _loop_or_hold(kernel: Kernel, blocks: dict[Axis, int], per_thread: int, device: Device) -> tuple[Axis | None, int]:
    """The axis of a row to loop over, if any, and the number of threads. Widens the blocks of other symbolic axes."""
    inner = [axis for axis in kernel.axes if axis in kernel.inner]
    if kernel.holds_rows:
        held = math.prod(blocks.values())
        roomy = _threads_to_hold(held, per_thread, 2 * _registers_per_element(kernel), device)
        return None, roomy or max(min(held // 2, 512), device.threads)
    symbolic = [axis for axis in inner if is_symbolic(axis.size)]
    row_loop = max(symbolic, key=lambda axis: (axis.is_late, axis.hint), default=None)
    blocks |= {axis: _power_of_two(_HEADROOM * max(axis.hint, concrete(axis.size))) for axis in symbolic}
    held = math.prod(block for axis, block in blocks.items() if axis is not row_loop)
    if (threads := _threads_to_hold(held, per_thread, _registers_per_element(kernel), device)) is None:
        row_loop, threads = max(inner, key=lambda axis: axis.hint), device.looped_threads
    elif row_loop:
        wanted = _power_of_two(extent_hint(inner)) // per_thread
        threads = max(threads, min(wanted, device.looped_threads))
    for axis in symbolic:
        if axis is not row_loop:
            decide(axis.size, "<=", blocks[axis])
    return row_loop, threads


def _fill_looped_tile(blocks: dict[Axis, int], row_loop: Axis, tile: int) -> None:
    del blocks[row_loop]
    room = max(tile // math.prod(blocks.values()), 1)
    shortest = 32 if is_symbolic(row_loop.size) else 1
    blocks[row_loop] = min(max(_power_of_two(row_loop.hint), shortest), room)


def _threads_to_hold(elements: int, per_thread: int, registers_each: int, device: Device) -> int | None:
    """How many threads hold these elements in their registers. None if no program can."""
    threads = min(max(elements // per_thread, device.threads), 512)
    for count in (threads, 1024):
        if _OTHER_REGISTERS + registers_each * elements // count <= min(device.registers // count, 255):
            return count
    return None
