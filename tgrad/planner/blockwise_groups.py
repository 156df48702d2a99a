"""When two groups that compute an implicit matrix can share a kernel, and so compute it once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tgrad.ir.size import same
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Access
from tgrad.kernels.renderer import Limits
from tgrad.planner.groups import CannotFuse, Group, Member, paired_axes
from tgrad.policy import Policy


def joined_blockwise(first: Group, second: Group, limits: Limits, policy: Policy) -> Group:
    """Raises CannotFuse if the two cannot share a kernel, or should not."""
    if first.matrix is None or second.matrix is None:
        raise CannotFuse("only one of them loops over the blocks of a matrix")
    members = sorted([*first.members, *_in_axes_of(first, second)], key=lambda member: member.position)
    if len(members) > policy.kernel_pieces or len({x.buffer for m in members for x in m.reads}) > policy.kernel_reads:
        raise CannotFuse("the kernel would be too large for the registers")
    matrix = frozenset(first.matrix)
    inner = _inner_axes(members, matrix)
    over = {member.axes - member.kept for member in members}
    over_batch = {axes for axes in over if axes and not axes & matrix}
    if len(over_batch) > 1:
        raise CannotFuse("it would sum a matrix over different axes of its batch")
    if not limits.reduces_both_ways:
        looped = {axes & matrix for axes in over if len(axes & matrix) == 1}
        if len(looped) > 1 or (over_batch and len(over) > 1):
            raise CannotFuse("a program can finish the results of its rows or those of its columns, but not both")
        widths = (axis.size for m in members for axis in m.piece.store.axes if axis not in m.piece.axes)
        if sum(widths) > policy.accumulated_width:
            raise CannotFuse("its sums would be too wide for the registers")
    return Group(first.axes, tuple(members), inner, first.matrix)


def _in_axes_of(first: Group, second: Group) -> list[Member]:
    """The members of the second, upright or transposed: whichever way they share more with the first."""
    assert first.matrix is not None and second.matrix is not None
    private = {axis: axis for x in second.accesses for axis in x.offset.axes if axis not in second.axes}
    options: list[list[Member]] = []
    for matrix in (first.matrix, first.matrix[::-1]):
        pairs = dict(zip(second.matrix, matrix, strict=True))
        if len(first.axes) == len(second.axes) and all(same(old.size, new.size) for old, new in pairs.items()):
            with contextlib.suppress(CannotFuse):
                pairs = paired_axes(first, second, pairs | private)
                options.append([member.renamed(pairs) for member in second.members])
    own = {x for x in first.accesses if not x.offset.axes <= {*first.axes} or x.offset.axes >= {*first.matrix}}

    def shared(members: Sequence[Member]) -> int:
        return len(own.intersection(x for member in members for x in member.reads))

    if not options or not shared(best := max(options, key=shared)):
        raise CannotFuse("they loop over different matrices")
    return best


def _inner_axes(members: Sequence[Member], matrix: frozenset[Axis]) -> frozenset[Axis]:
    """Checks that each value is read in the row where it is made, and finds the axis of that row."""
    writers: dict[Access, Member] = {member.target: member for member in members}
    written = {access.buffer for access in writers}
    inner: set[Axis] = set()
    for read in (x for member in members for x in member.reads if x.buffer in written):
        source = writers.get(read)
        if source is None or not read.offset.axes <= source.axes or not source.axes - source.kept < matrix:
            raise CannotFuse("a value is needed before all its blocks are done")
        inner |= source.axes - source.kept
    if len(inner) > 1:
        raise CannotFuse("it needs finished reductions of both rows and columns")
    return frozenset(inner)
