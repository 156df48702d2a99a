"""A group is pieces that share one loop nest. This says when two groups can be one, and makes the kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

from tgrad.ir.size import hint
from tgrad.kernels.index import Axis, Index, Lookup
from tgrad.kernels.kernel import Access, Buffer, Expr, Kernel, Row, Store, expr, extent_hint
from tgrad.kernels.renderer import Limits
from tgrad.planner.pieces import Piece
from tgrad.planner.shuffles import position_in, rows_with
from tgrad.policy import Policy

_OTHER_SHAPES = "they loop over different shapes"
_OTHER_PLACES = "a value is read at other places than where it is computed"


class CannotFuse(Exception):
    """Why two groups stay apart."""


@dataclass(frozen=True)
class Member:
    """A piece, in the axes of its group."""

    piece: Piece
    position: int
    names: Mapping[Axis, Axis]  # the group's axis for each of the piece's own
    target: Access
    reads: Sequence[Access]

    @staticmethod
    def alone(piece: Piece, position: int) -> Member:
        return Member(piece, position, {axis: axis for axis in piece.axes}, piece.store.target, piece.reads)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(self.names.values())

    @cached_property
    def kept(self) -> frozenset[Axis]:
        """The axes that it does not reduce over."""
        return frozenset(self.names[axis] for axis in self.piece.store.axes if axis in self.names)

    @cached_property
    def rows_with(self) -> Callable[[Access, Access], list[Row]]:
        """For one of its reads, and another member's target. Each join asks again."""
        return cache(partial(rows_with, reader=self.piece))

    def renamed(self, pairs: Mapping[Axis, Axis]) -> Member:
        indices = {old: Index.of(new) for old, new in pairs.items()}
        target, *reads = (Access(buffer, offset.substitute(indices)) for buffer, offset in (self.target, *self.reads))
        return Member(
            self.piece, self.position, {own: pairs.get(old, old) for own, old in self.names.items()}, target, reads
        )


@dataclass(frozen=True)
class Group:
    axes: tuple[Axis, ...]
    members: tuple[Member, ...]
    inner: frozenset[Axis] = frozenset()  # those of a scan, or of a reduction whose result is used along them
    matrix: tuple[Axis, Axis] | None = None  # see `Kernel`

    @staticmethod
    def alone(piece: Piece, position: int) -> Group:
        inner = frozenset([piece.scan.axis] if piece.scan else [])
        return Group(piece.axes, (Member.alone(piece, position),), inner, piece.matrix)

    @cached_property
    def accesses(self) -> list[Access]:
        return [access for member in self.members for access in (member.target, *member.reads)]

    @cached_property
    def traffic(self) -> dict[Buffer, int]:
        """The bytes of its largest access to each buffer."""
        most: dict[Buffer, int] = {}
        for access in dict.fromkeys(self.accesses):
            most[access.buffer] = max(most.get(access.buffer, 0), access.nbytes)
        return most


def joined(first: Group, second: Group, limits: Limits, policy: Policy) -> Group:
    """Raises CannotFuse if the two cannot share a kernel, or should not."""
    if (extent_hint(second.axes), len(second.members)) > (extent_hint(first.axes), len(first.members)):
        first, second = second, first
    members = [*first.members, *second.members]
    written = {member.target.buffer for member in members}
    read = {access.buffer for member in members for access in member.reads} - written
    op_count = sum(member.piece.own_ops for member in members)
    if op_count > policy.kernel_ops or len(read) > policy.kernel_reads:
        raise CannotFuse("the kernel would be too large for the registers")
    is_small = extent_hint(first.axes) < policy.launch_elements
    if len(members) > policy.kernel_pieces or (is_small and op_count > limits.small_kernel_ops):
        raise CannotFuse("the kernel would take long to build")
    pairs = paired_axes(first, second, {})
    members = sorted([*first.members, *(member.renamed(pairs) for member in second.members)], key=lambda m: m.position)
    group = Group(first.axes, tuple(members), _inner_axes(frozenset(first.axes), members, limits, policy))
    _check_shape(group, limits, policy)
    return group


def axes_by_step(access: Access) -> dict[tuple[int, int], Axis]:
    return {(stride, axis.size): axis for axis, stride in access.offset.terms.items() if isinstance(axis, Axis)}


def paired_axes(first: Group, second: Group, pairs: dict[Axis, Axis]) -> dict[Axis, Axis]:
    """For each axis of the second, the axis of the first that steps alike through the buffers that both touch.

    `pairs` are those that are settled already.
    """
    written = {member.target.buffer for member in (*first.members, *second.members)}
    known: dict[tuple[Buffer, frozenset[tuple[int, int]]], list[Access]] = {}
    for access in dict.fromkeys(first.accesses):
        known.setdefault((access.buffer, frozenset(axes_by_step(access))), []).append(access)
    for access in sorted(dict.fromkeys(second.accesses), key=lambda a: (a.buffer not in written, -a.elements)):
        steps = axes_by_step(access)
        for other in known.get((access.buffer, frozenset(steps)), []):
            trial = pairs | {steps[step]: axis for step, axis in axes_by_step(other).items()}
            if pairs.items() <= trial.items() and len(set(trial.values())) == len(trial):
                pairs = trial
                break
    free = [axis for axis in first.axes if axis not in pairs.values()]
    rest = [axis for axis in second.axes if axis not in pairs]
    if rest and [axis.size for axis in rest] != [axis.size for axis in free]:
        raise CannotFuse(_OTHER_SHAPES)
    return pairs | dict(zip(rest, free, strict=False))


def _inner_axes(domain: frozenset[Axis], members: Sequence[Member], limits: Limits, policy: Policy) -> frozenset[Axis]:
    """Checks that each value is read in the row where it is made, and finds the axes of that row."""
    writers = {member.target: member for member in members}
    written = {access.buffer for access in writers}
    scattered = {member.target.buffer for member in members if member.piece.store.combine}
    if any(member.target.buffer in scattered and not member.piece.store.combine for member in members):
        raise CannotFuse("a scatter needs its destination to be complete")
    reduced = {domain - member.kept for member in members if member.kept != member.axes}
    after_reduction: set[Access] = set()
    scans = [(member.names[scan.axis], scan.reverse) for member in members if (scan := member.piece.scan)]
    inner = {frozenset([axis]) for axis, _ in scans}
    shuffled: list[tuple[Access, Access, Member]] = []
    for member in members:
        whole = member.axes == domain
        is_pointwise = member.kept == member.axes and not (member.piece.store.combine or member.piece.scan)
        if not whole and not (is_pointwise and domain - member.axes in reduced):
            raise CannotFuse(_OTHER_SHAPES)
        for read in member.reads:
            if read.buffer not in written:
                continue
            source = writers.get(read)
            if source is None and whole:
                source = _writer_of_row(read, member, members)
                shuffled.append((read, source.target, member))
            elif source is None or source.piece.store.combine or not (whole or source.kept == member.axes):
                raise CannotFuse(_OTHER_PLACES)
            if read in after_reduction and whole:
                inner.add(domain - source.kept)
            elif read in after_reduction:
                after_reduction.add(member.target)
        if member.kept != member.axes:
            after_reduction.add(member.target)
    if shuffled:
        inner.add(_shuffled_axes(shuffled, inner, reduced, policy))
    if len(inner) > 1:
        raise CannotFuse("it needs finished reductions, scans or shifts over two different sets of axes")
    axes = inner.pop() if inner else frozenset()
    if shuffled or len({reverse for _, reverse in scans}) > 1:
        _check_held(axes, domain, members, limits, policy)
    return axes


def _writer_of_row(read: Access, reader: Member, members: Sequence[Member]) -> Member:
    for member in members:
        is_plain = member.kept == reader.axes and not member.piece.store.combine
        if member.target.buffer is read.buffer and is_plain and reader.rows_with(read, member.target):
            return member
    raise CannotFuse(_OTHER_PLACES)


def _shuffled_axes(
    shuffled: Sequence[tuple[Access, Access, Member]],
    needed: Collection[frozenset[Axis]],
    reduced: Collection[frozenset[Axis]],
    policy: Policy,
) -> frozenset[Axis]:
    """The shortest row that holds all that is read at other positions, and which the other work can use too."""
    first, *others = (reader.rows_with(read, target) for read, target, reader in shuffled)
    for row in first:
        axes = row.axes
        is_whole_in_sums = all(axes <= over or axes.isdisjoint(over) for over in reduced)
        if all(row in rows for rows in others) and is_whole_in_sums and all(axes == x for x in needed):
            if min(axes, key=row.position.terms.__getitem__).size < policy.shortest_shuffled_axis:
                break
            return axes
    raise CannotFuse(_OTHER_PLACES)


def _check_held(
    row: frozenset[Axis], domain: frozenset[Axis], members: Sequence[Member], limits: Limits, policy: Policy
) -> None:
    is_contiguous = any(member.target.offset.moves_by(axis, 1) for member in members for axis in row)
    held = extent_hint(row) * (1 if is_contiguous else policy.adjacent_rows)
    if any(type(axis.size) is not int for axis in row) or held > limits.longest_held_row:
        raise CannotFuse("a row that is read at other positions, or scanned both ways, would not fit on chip")
    if extent_hint(domain - row) < limits.enough_rows and extent_hint(domain) > policy.launch_elements:
        raise CannotFuse("there are too few rows to keep the device busy")


def _check_shape(group: Group, limits: Limits, policy: Policy) -> None:
    reduced = list({member.axes - member.kept for member in group.members} - {frozenset()})
    roles: dict[tuple[bool, ...], list[Axis]] = {}
    for axis in group.axes:
        roles.setdefault(tuple(axis in axes for axes in (*reduced, group.inner)), []).append(axis)
    *held, _ = sorted((axes for axes in roles.values() if axes[0] in group.inner), key=extent_hint) or [[]]
    held_axes = [axis for axes in held for axis in axes]  # a back end can loop over only the longest part of a row
    too_many_loops = len(reduced) > policy.reduced_axis_sets or len(roles) > policy.axis_roles
    if too_many_loops or extent_hint(held_axes) > policy.outer_inner_extent or any(x.is_late for x in held_axes):
        raise CannotFuse("it would reduce along too many different axes")
    if group.inner:
        *_, fastest = order = _by_stride(group.axes, group.accesses)
        if limits.longest_column and _is_long_column(order, group.inner, limits.longest_column, policy):
            raise CannotFuse("the elements of a row lie too far apart to stay in the cache between its passes")
        together = 1 if fastest in group.inner else min(policy.adjacent_rows, fastest.hint)
        row = extent_hint(group.inner) * together
        if row > limits.longest_lone_row and extent_hint(group.axes) // row < limits.enough_rows:
            raise CannotFuse("there are too few rows to keep the device busy, so their reductions are split")


def _is_long_column(order: Sequence[Axis], inner: Collection[Axis], longest: int, policy: Policy) -> bool:
    """Whether a row is many short runs in a large tensor, as in BatchNorm1d or a channels-last group norm."""
    run = [*itertools.takewhile(inner.__contains__, reversed(order))]
    is_broken = len(run) < len(inner) and extent_hint(run) <= policy.short_run
    return is_broken and extent_hint(inner) > longest and extent_hint(order) >= policy.cached_elements


def _step(offset: Index, axis: Axis) -> int:
    """How far a step along the axis moves, or 0. One that leads to another index jumps at least two of its rows."""
    if axis in offset.terms:
        return max(abs(hint(offset.terms[axis])), 1)
    jumps = (hint(step) for atom, step in offset.terms.items() if isinstance(atom, Lookup) and axis in atom.value.axes)
    return 2 * abs(next(jumps, 0))


def _by_stride(axes: Sequence[Axis], accesses: Collection[Access]) -> list[Axis]:
    """Outermost first. Each access votes with its bytes; in a tie, the longer axis goes inside."""

    def mean_log_stride(axis: Axis) -> float:
        votes = [(x.nbytes, stride) for x in accesses if (stride := _step(x.offset, axis))]
        if not votes:
            return math.inf
        total_weight = sum(weight for weight, _ in votes)
        return sum(weight * math.log2(stride) for weight, stride in votes) / total_weight

    return sorted(axes, key=lambda axis: (-round(mean_log_stride(axis), 6), axis.hint))


def kernel_of(group: Group, needed: Collection[Buffer]) -> Kernel:
    """Values that the group makes stay in registers, or in a row on chip. Those in `needed` are stored as well."""
    made: dict[Access, Expr] = {}
    stores: list[Store] = []
    shuffled = _shuffled_reads(group)

    def found(value: Expr) -> Expr:
        if value.op != "load":
            return value
        if (target := shuffled.get(value.attr)) is None:
            return made.get(value.attr, value)
        row = expr("row", [made[target]], value.dtype, Row(position_in(group.inner, target, target)))
        return expr("shuffle", [row], value.dtype, position_in(group.inner, target, value.attr))

    for member in group.members:
        names = {own: Index.of(axis) for own, axis in member.names.items() if own is not axis}
        store = member.piece.store.rewritten(names, found)
        made[store.target] = store.value
        if store.target.buffer in needed:
            stores.append(store)
    origins = tuple(dict.fromkeys(origin for member in group.members for origin in member.piece.origins))
    kernel = Kernel(group.axes, tuple(stores), group.inner, origins, matrix=group.matrix)
    if group.matrix:
        return kernel
    axes = _by_stride(group.axes, kernel.accesses)
    if shuffled:
        steps = next(iter(shuffled.values())).offset.terms
        axes = [*(x for x in axes if x not in group.inner), *sorted(group.inner, key=lambda axis: -steps[axis])]
    return kernel.with_stores(stores, axes=tuple(axes))


def _shuffled_reads(group: Group) -> dict[Access, Access]:
    """For each read of the group's own values at another position, where that value is stored."""
    targets = {member.target for member in group.members}
    written = {target.buffer for target in targets}
    return {
        read: _writer_of_row(read, member, group.members).target
        for member in group.members
        for read in member.reads
        if read.buffer in written and read not in targets
    }
