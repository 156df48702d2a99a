"""When two groups that compute an implicit matrix can share a kernel, and so compute it once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tgrad.ir.size import same
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Access
from tgrad.kernels.renderer import Limits
from tgrad.planner.groups import CannotFuse, Group, Member, axes_by_step, paired_axes
from tgrad.policy import Policy

_NOT_BLOCKWISE = "only one of them loops over the blocks of a matrix"


def joined_blockwise(first: Group, second: Group, limits: Limits, policy: Policy) -> Group:
    """Raises CannotFuse if the two cannot share a kernel, or should not."""
    if first.matrix is None:
        first, second = second, first
    assert first.matrix is not None
    others = _in_axes_of(first, second) if second.matrix else _as_epilogue(first, second)
    members = sorted([*first.members, *others], key=lambda member: member.position)
    if len(members) > policy.kernel_pieces or len({x.buffer for m in members for x in m.reads}) > policy.kernel_reads:
        raise CannotFuse("the kernel would be too large for the registers")
    matrix = frozenset(first.matrix)
    inner = _inner_axes(members, first.axes, matrix, limits)
    over = {member.axes - member.kept for member in members}
    over_batch = {axes for axes in over if axes and not axes & matrix}
    if len(over_batch) > 1:
        raise CannotFuse("it would sum a matrix over different axes of its batch")
    if not limits.owns_whole_matrices:
        looped = {axes & matrix for axes in over if len(axes & matrix) == 1}
        if len(looped) > 1 or (over_batch and len(over) > 1):
            raise CannotFuse("a program can finish the results of its rows or those of its columns, but not both")
        widths = (axis.size for m in members for axis in (m.target.offset.axes | m.axes).difference(first.axes))
        if sum(1 << (width - 1).bit_length() for width in widths) > policy.accumulated_width:
            raise CannotFuse("its sums would be too wide for the registers")
    return Group(first.axes, tuple(members), inner, first.matrix)


def _in_axes_of(first: Group, second: Group) -> list[Member]:
    """The members of the second, upright or transposed: whichever way they share more with the first."""
    assert first.matrix is not None and second.matrix is not None
    if any(same(axis.size, 1) for axis in second.matrix):  # no index names such an axis, so renaming would lose it
        raise CannotFuse("it takes a single row or column")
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


def _as_epilogue(first: Group, second: Group) -> list[Member]:
    """For pointwise work on the results of the first."""
    for member in second.members:
        is_pointwise = member.kept == {*second.axes} and not (member.piece.store.combine or second.inner)
        if not is_pointwise or any(value.op == "require" for value in member.piece.values):
            raise CannotFuse(_NOT_BLOCKWISE)
    targets = {member.target.buffer: axes_by_step(member.target) for member in first.members}
    for read in (x for member in second.members for x in member.reads if x.buffer in targets):
        own, theirs = axes_by_step(read), targets[read.buffer]
        if own.keys() == theirs.keys() and len(own) == len(second.axes):
            return [member.renamed({own[step]: theirs[step] for step in own}) for member in second.members]
    raise CannotFuse(_NOT_BLOCKWISE)


def _inner_axes(
    members: Sequence[Member], axes: Sequence[Axis], matrix: frozenset[Axis], limits: Limits
) -> frozenset[Axis]:
    """Checks that each value is read in the row where it is made, and finds the axis of that row."""
    written = {member.target.buffer for member in members}
    swept: dict[Access, frozenset[Axis]] = {}  # the axes along which all blocks must be done before a value is known
    inner = frozenset[Axis]()
    for member in members:
        reads = [x for x in member.reads if x.buffer in written]
        if not all(x in swept and swept[x] < matrix for x in reads):
            raise CannotFuse("a value is needed before all its blocks are done")
        awaited = frozenset[Axis]().union(*(swept[x] for x in reads))
        if member.piece.matrix is None and len(awaited) != 1:
            raise CannotFuse(_NOT_BLOCKWISE)
        if member.piece.matrix and not (limits.owns_whole_matrices or all(x.offset.axes <= {*axes} for x in reads)):
            raise CannotFuse("one product takes the result of another")
        inner |= awaited if member.piece.matrix else frozenset()
        swept[member.target] = member.axes - member.kept if member.piece.matrix else awaited
    if len(inner) > 1:
        raise CannotFuse("it needs finished reductions of both rows and columns")
    return inner
