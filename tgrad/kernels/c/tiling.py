"""Decides how a kernel runs on a CPU: the order of its loops, its vector axis, and the tiles that threads take.

Nothing here depends on the number of threads, so neither do the results. Tile lengths are constants, chosen for the
hints of symbolic sizes. The number of tiles then follows the sizes, except where each has a private copy of a buffer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tgrad.ir.size import exact_quotient, hint, is_symbolic, same
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import ALONG_ROWS, Access, Buffer, Expr, Kernel, Store, extent_hint, looked_up, walk
from tgrad.kernels.transforms import interleaved

RECORD_WIDTHS = (2, 3, 4)
WORTH_KEEPING = 3  # the cost above which a value is read back from scratch memory instead of being computed again
LONG_REUSE = 64  # steps of an outer loop, over which the cost of an invariant no longer counts

_COSTS = {"const": 0, "number": 0, "reduce": 0, "div": 5, "sqrt": 8, "rsqrt": 12, "pow": 50, "idiv": 20, "fmod": 20}
_COSTS |= dict.fromkeys(("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "erfc", "sin", "cos", "tan"), 16)
_COSTS |= dict.fromkeys(("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "hypot"), 24)
_TILE_WORK = 1 << 17  # in cost times elements: about 10 us, which repays waking a thread
_MOST_TILES = 128
_ELEMENTS_PER_PARTIAL = 64
_LIGHT_COST = 64
_MOST_PRIVATE_COPIES = 16
_SHORTEST_RUN = 256  # elements of a row that one tile takes
_FIRST_CACHE = 16 << 10  # the bytes of L1, and of L2, that a tile may count on
_SECOND_CACHE = 256 << 10
_LINE, _PAGE, _WAYS = 64, 4096, 8  # the bytes of a cache line and of a page, and the associativity of L1
_STREAMED_BYTES = 16 << 20  # a smaller output may still be in the cache when it is next read
_PREFETCHED_BYTES = 1 << 20
_BYTES_AHEAD = 1024


@dataclass(frozen=True)
class Tiling:
    loops: tuple[Axis, ...]  # outermost first
    vector: Axis
    lanes: int
    unroll: int  # vectors in one step of the vector loop
    tile: Mapping[Axis, int]  # the length of a tile, along each axis that is cut
    private_copies: int = 0  # of each scatter's destination, one for each tile; 0 if tiles do not collide

    @property
    def counts(self) -> dict[Axis, int]:
        return {axis: _ceil_div(axis.size, length) for axis, length in self.tile.items()}

    def steps(self, axis: Axis) -> int:
        """How many elements of a tile lie along an axis; along the vector axis, how many vectors."""
        return _ceil_div(self.tile.get(axis, axis.size), self.lanes if axis is self.vector else 1)


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def divides(divisor: int, size: int) -> bool:
    """At every value of a symbolic size."""
    return exact_quotient(size, divisor) is not None


def cost(values: Iterable[Expr], vector: Axis) -> int:
    """Roughly the cycles for one vector of each value."""

    def cycles(value: Expr) -> int:
        is_strided_load = value.op == "load" and not value.attr.offset.moves_by(vector, 0, 1)
        return 4 if is_strided_load else _COSTS.get(value.op, 1)

    return sum(map(cycles, values))


def frontier(roots: Sequence[Expr], wanted: Callable[[Expr], bool], enter: Callable[[Expr], bool]) -> list[Expr]:
    """The wanted values that are nearest to the roots."""
    return [value for value in walk(roots, lambda value: enter(value) and not wanted(value)) if wanted(value)]


def choose_tiling(kernel: Kernel, register_bytes: int) -> Tiling:
    def lanes(axis: Axis) -> int:
        return register_bytes // max([4, *(value.dtype.itemsize for value in kernel.values if axis in value.axes)])

    if not kernel.axes:
        return Tiling((), Axis(1), register_bytes // 8, 1, {})
    has_shuffles = any(value.op == "row" for value in kernel.values)  # their rows lie along the last axis
    candidates = kernel.axes[-1:] if has_shuffles else kernel.axes
    vector = min(reversed(candidates), key=lambda axis: _cost_per_element(kernel, axis, lanes(axis)))
    loops = _loop_order(kernel, vector)
    work = extent_hint(kernel.axes) * (cost(kernel.values, vector) + len(kernel.stores))
    unroll = _unroll(kernel, vector, lanes(vector)) if loops[-1] is vector and work > 8 * _TILE_WORK else 1
    tile = _tile(kernel, loops, vector, lanes(vector) * unroll, work)
    tiling = Tiling(loops, vector, lanes(vector), unroll, tile)
    return _with_private_copies(kernel, tiling, work)


def _cost_per_element(kernel: Kernel, vector: Axis, lanes: int) -> float:
    """Roughly the cycles for one element, if this axis is the one that is vectorised."""
    records = {access for group in interleaved(kernel.accesses, vector, RECORD_WIDTHS) for access in group}

    def access_cost(access: Access) -> float:
        if access.offset.moves_by(vector, 0, 1):
            return 1
        reuse = extent_hint(kernel.axes) / extent_hint(access.offset.axes | {vector})
        if reuse >= LONG_REUSE and not access.offset.is_affine and not looked_up(access.offset):
            return 1  # a tile gathers it once
        shuffle_or_gather = 3 if access in records else 2 * lanes
        return shuffle_or_gather / min(reuse, 2)

    arithmetic = cost((value for value in kernel.values if value.op != "load"), vector)
    iteration = sum(map(access_cost, kernel.accesses)) + arithmetic
    across_lanes = 8 * sum(value.op == "reduce" and vector in value.attr.axes for value in kernel.values)
    remainder = 0 if divides(lanes, vector.size) else 8 * len(kernel.accesses)
    whole_loop = iteration * _ceil_div(vector.hint, lanes) + (across_lanes + remainder)
    # The planner puts last the axis that suits the caches best.
    penalty = 1 if vector is kernel.axes[-1] else 1.5
    return whole_loop / vector.hint * penalty


def _loop_order(kernel: Kernel, vector: Axis) -> tuple[Axis, ...]:
    """A row's loops go inside the others. The vector loop is innermost, except for short axes of smaller stride."""
    after = kernel.axes[kernel.axes.index(vector) + 1 :]
    inside = after if extent_hint(after) <= 64 else ()
    outside = [axis for axis in kernel.axes if axis is not vector and axis not in inside]
    return (*sorted(outside, key=lambda axis: axis in kernel.inner), vector, *inside)


def _unroll(kernel: Kernel, vector: Axis, lanes: int) -> int:
    """Unrolling hides latency, at a price in registers, build time and longer remainder loops."""
    varying = [value for value in kernel.values if vector in value.axes]
    has_long_chains = any(_COSTS.get(value.op, 0) >= 16 for value in varying)
    if len(varying) > 100:
        return 1
    most = 4 if has_long_chains and len(varying) <= 50 else 2
    # A factor fits if it leaves less than one vector over, or if the remainder is a small share of the loop.
    if is_symbolic(vector.size):
        fits = (n for n in (4, 2, 1) if n == 1 or divides(n * lanes, vector.size) or vector.hint >= 4 * n * lanes)
    else:
        fits = (n for n in (4, 2, 1) if vector.size % (n * lanes) < lanes or vector.size >= 16 * n * lanes)
    return min(most, next(fits))


def _tile(kernel: Kernel, loops: Sequence[Axis], vector: Axis, step: int, work: int) -> dict[Axis, int]:
    """The tile's length along each axis that is cut: short enough for the caches, and to share out the work."""
    wanted = min(work // _TILE_WORK, _MOST_TILES)
    free = [axis for axis in loops if axis not in kernel.inner and _keeps_scatters_apart(kernel, axis)]
    longest = _cache_blocks(kernel, loops, vector)
    tile = {}
    for axis in free:
        if axis.hint > longest.get(axis, axis.hint):
            tile[axis] = longest[axis]
    for axis in free:
        others = math.prod(_ceil_div(other.hint, length) for other, length in tile.items() if other is not axis)
        pieces = _ceil_div(max(wanted, 1), others)
        length = max(_ceil_div(axis.hint, pieces), _shortest_tile(kernel, loops, axis, vector))
        if length < tile.get(axis, axis.hint):
            tile[axis] = length
    # A kernel that is too small to share out may grow. Cutting a reduced axis would cost a second launch now.
    growing = [axis for axis in free if is_symbolic(axis.size) and not any(axis in axes for axes in kernel.reduced)]
    for axis in growing[:1] if not tile and 8 * work > _TILE_WORK else ():
        tile[axis] = max(axis.hint, 2 * _TILE_WORK * axis.hint // work)
    if vector in tile:
        grain = max(step, 64 if vector is loops[-1] and tile[vector] > 64 else 16)  # tiles share no cache line
        tile[vector] = _ceil_div(tile[vector], grain) * grain
    return {axis: tile[axis] for axis in loops if axis in tile and (tile[axis] < axis.hint or axis in growing)}


def _keeps_scatters_apart(kernel: Kernel, axis: Axis) -> bool:
    """Whether two tiles that differ along the axis never scatter into one element."""
    strides: dict[Buffer, int] = {}
    return all(
        axis in offset.terms and same(strides.setdefault(buffer, offset.terms[axis]), offset.terms[axis])
        for buffer, offset in (store.target for store in kernel.stores if store.combine)
    )


def _with_private_copies(kernel: Kernel, tiling: Tiling, work: int) -> Tiling:
    """Cuts an axis along which scatters collide, if that gives more tiles and updates far outnumber the elements.

    Each copy has to be cleared and folded, so the best number of them grows as the root of that ratio.
    """
    colliding = [axis for axis in tiling.loops if axis not in kernel.inner and not _keeps_scatters_apart(kernel, axis)]
    if not colliding:
        return tiling
    axis, destinations = max(colliding, key=lambda x: x.hint), [x.target.buffer for x in kernel.stores if x.combine]
    ratio = extent_hint(kernel.axes) * len(destinations) // sum(buffer.elements for buffer in set(destinations))
    longest = axis.hint // _shortest_tile(kernel, tiling.loops, axis, tiling.vector)
    most = min(math.isqrt(ratio), work // _TILE_WORK, longest, _MOST_PRIVATE_COPIES)
    copies = 1 << max(most.bit_length() - 1, 0)  # a power of two, which most teams of threads divide
    if copies <= hint(math.prod(tiling.counts.values())):
        return tiling
    # The length follows a symbolic size here, so that the memory for the copies does not.
    grain = tiling.lanes * tiling.unroll if axis is tiling.vector else 1
    return replace(tiling, tile={axis: _ceil_div(axis.size, copies * grain) * grain}, private_copies=copies)


def _invariants(kernel: Kernel, axis: Axis, vector: Axis) -> list[Expr]:
    """Costly vectors that stay the same along an outer axis, which a tile computes only once."""
    roots = [root for store in kernel.stores if axis in store.axes for root in store.roots]
    roots += [x for value in kernel.values if value.op in ALONG_ROWS for x in value.args]
    found = frontier(roots, lambda value: axis not in value.axes and value.op not in ALONG_ROWS, lambda _: True)
    return [value for value in found if vector in value.axes and cost(walk([value]), vector) >= WORTH_KEEPING]


def _shortest_tile(kernel: Kernel, loops: Sequence[Axis], axis: Axis, vector: Axis) -> int:
    """Below this length, a tile spends too much on partial results, on starting up, or on what it could reuse."""
    heaviness = max(cost(kernel.values, vector) // _LIGHT_COST, 1)  # more work for each element pays for them sooner
    per_partial = _ceil_div(_ELEMENTS_PER_PARTIAL, heaviness)
    lengths = [_ceil_div(per_partial * axis.hint, extent_hint(axes)) for axes in kernel.reduced if axis in axes]
    strides = (store.target.offset.terms.get(axis) for store in kernel.stores if store.combine)
    lengths += [_ceil_div(_SHORTEST_RUN, max(abs(hint(stride)), 1)) for stride in strides if stride is not None]
    if axis is loops[-1]:
        lengths.append(_SHORTEST_RUN)
    elif axis is not vector:
        tables = [load for load in kernel.loads if axis not in load.offset.axes and load.nbytes > _SECOND_CACHE]
        if invariants := _invariants(kernel, axis, vector):
            share = 8 * cost(walk(invariants), vector) / cost(kernel.values, vector)
            lengths.append(math.ceil(32 * min(share, 1)))
        elif tables:
            lengths.append(16)
    return max(lengths, default=1)


def _cache_blocks(kernel: Kernel, loops: Sequence[Axis], vector: Axis) -> dict[Axis, int]:
    """Cache blocking: the longest that a tile can be along each axis, if the data it reuses is to stay cached."""
    longest: dict[Axis, int] = {}
    outer = loops[: loops.index(vector)]
    reductions = [value for value in kernel.values if value.op == "reduce"]
    held = {value for axis in outer for value in _invariants(kernel, axis, vector)}
    held |= {value for value in reductions if vector in value.axes and value.attr.axes & {*outer}}
    if held:
        longest[vector] = max(256, _FIRST_CACHE // sum(value.dtype.itemsize for value in held))
    if kernel.inner & {*outer}:
        longest[vector] = min(
            longest.get(vector, vector.hint), max(32, _SECOND_CACHE // (4 * extent_hint(kernel.inner)))
        )
    for value in reductions:
        first = min(map(loops.index, value.attr.axes))
        kept = [axis for axis in loops[first:] if axis in value.axes]
        room = _SECOND_CACHE // 64
        for axis in reversed(kept):
            if axis is not vector:
                longest[axis] = min(longest.get(axis, axis.hint), max(room, 1))
            room //= _ceil_div(min(axis.hint, longest.get(axis, axis.hint)), 16 if axis is vector else 1)
    # The rows of a transpose may fall in only a few cache sets. A tile takes no more rows than those sets can hold.
    for buffer, offset in kernel.accesses:
        across = [axis for axis in outer if offset.moves_by(axis, 1)]
        step = offset.stride(vector)
        stride = 0 if step is None else abs(hint(step))
        if across and stride >= 16 and not kernel.reduced:
            sets = _PAGE // max(math.gcd(stride * buffer.dtype.itemsize, _PAGE), _LINE)
            sets = min(sets, 8) if is_symbolic(step) else sets  # it may become a power of two
            longest |= {vector: max(16, _LINE // buffer.dtype.itemsize, _WAYS * sets), across[0]: 1024}
    return longest


def is_streamed(stores: Sequence[Store], tiling: Tiling) -> bool:
    """Whether to use non-temporal stores, which save reading each line first. They need whole, aligned lines."""
    (buffer, offset), vector = stores[0].target, tiling.vector
    steps = [offset.constant, vector.size, *(factor for atom, factor in offset.terms.items() if atom is not vector)]
    return (
        stores[0].target.nbytes * len(stores) >= _STREAMED_BYTES
        and not stores[0].combine
        and tiling.loops[-1:] == (vector,)
        and offset.moves_by(vector, len(stores))
        and all(divides(_LINE, step * buffer.dtype.itemsize) for step in steps)
    )


class Prefetch(NamedTuple):
    access: Access
    ahead: int  # in elements
    within_row: Index  # the part of the offset that the passes over a row go through


def prefetches(accesses: Iterable[Access], inner: frozenset[Axis], tiling: Tiling) -> list[Prefetch]:
    """One for each run through a large buffer. Hardware prefetchers stop at every page, and idle between passes."""
    vector, found = tiling.vector, list[Prefetch]()
    row = inner if vector in inner else frozenset()
    outer = [axis for axis in tiling.loops[:-1] if axis not in row]
    for access in sorted(accesses, key=lambda access: -hint(access.offset.constant)):
        buffer, offset = access
        runs = offset.is_affine and offset.axes == {*tiling.loops} and tiling.loops[-1:] == (vector,)
        if not runs or not offset.moves_by(vector, 1, *RECORD_WIDTHS) or access.nbytes < _PREFETCHED_BYTES:
            continue
        stride = offset.terms[vector]
        run = stride * max(hint(tiling.tile.get(vector, extent_hint(row | {vector}))), 1)
        ahead = _BYTES_AHEAD // buffer.dtype.itemsize
        # An access that closely follows a prefetched one needs no prefetch of its own.
        prefetched = [
            x.access.offset
            for x in found
            if x.access.buffer is buffer and Index(x.access.offset.terms) == Index(offset.terms)
        ]
        if any(hint(other.constant - offset.constant) < stride * vector.hint for other in prefetched):
            continue
        if outer and (row or vector in tiling.tile or run < 4 * ahead):
            ahead = offset.terms[outer[-1]] * _ceil_div(ahead, run)
        found.append(Prefetch(access, ahead, Index({axis: offset.terms[axis] for axis in tiling.loops if axis in row})))
    return found
