"""Joins pieces into kernels, greedily by the bytes that they share, and puts kernels and calls in order."""

from __future__ import annotations

import bisect
import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tgrad.ir import Node
from tgrad.ir.calls import EXPECT, bindings
from tgrad.ir.size import hint
from tgrad.kernels.kernel import Buffer
from tgrad.kernels.renderer import Limits
from tgrad.planner.blockwise_groups import joined_blockwise
from tgrad.planner.groups import CannotFuse, Group, joined
from tgrad.planner.pieces import Piece
from tgrad.policy import Policy


@dataclass(eq=False)
class Task:
    """One future launch: a group, or the call that computes a node."""

    work: Group | Node
    serial: int
    position: int  # the least serial of those that it has absorbed
    epoch: int  # how many checks, and calls that bind late symbols, run before it; no kernel straddles one
    before: set[Task] = field(default_factory=set)
    after: set[Task] = field(default_factory=set)
    level: int = 0  # above the level of everything in `before`
    merged_into: Task | None = None
    refusals: dict[Task, str] = field(default_factory=dict)

    def current(self) -> Task:
        task = self
        while task.merged_into:
            task = task.merged_into
        return task


def _near(tasks: list[Task], task: Task, count: int) -> list[Task]:
    middle = bisect.bisect(tasks, task.serial, key=lambda other: other.serial)
    return tasks[max(middle - count, 0) : middle + count]


class Fuser:
    """Takes calls and `pieces` in running order."""

    def __init__(self, pieces: Sequence[Piece], limits: Limits, policy: Policy) -> None:
        self._limits, self._policy = limits, policy
        # Such as the factor and the norms of gradient clipping. The kernels around those are batched instead.
        single = Counter(x.buffer for piece in pieces for x in {piece.store.target, *piece.reads} if not x.offset.axes)
        self._widely_shared = {buffer for buffer, count in single.items() if count >= policy.widely_shared}
        self._tasks: list[Task] = []
        self._writers: dict[Buffer, list[Task]] = {}
        self._readers: dict[Buffer, list[Task]] = {}
        self._fills: dict[Buffer, list[Task]] = {}  # all that a scatter waits for, since scatters commute
        self._epoch = 0
        self._last_draw: Task | None = None

    def add_call(self, node: Node, reads: Iterable[Buffer], writes: Iterable[Buffer], *, is_draw: bool) -> None:
        task = self._add(node, reads, writes, [self._last_draw] if is_draw and self._last_draw else [])
        if is_draw:
            self._last_draw = task
        if node.op is EXPECT or bindings(node):
            self._epoch += 1

    def add_piece(self, piece: Piece) -> None:
        target = piece.store.target.buffer
        reads = [read.buffer for read in piece.reads]
        group = Group.alone(piece, len(self._tasks))
        fills = self._fills.setdefault(target, [])
        task = self._add(group, reads, [target], fills if piece.store.combine else [])
        if not piece.store.combine:
            fills.append(task)
        self._grow(task)
        for buffer in reads:
            self._readers.setdefault(buffer, []).append(task)

    def _add(
        self, work: Group | Node, reads: Iterable[Buffer], writes: Iterable[Buffer], previous: Iterable[Task]
    ) -> Task:
        task = Task(work, len(self._tasks), len(self._tasks), self._epoch)
        task.before = {writer.current() for buffer in reads for writer in self._writers.get(buffer, [])}
        task.before.update(earlier.current() for earlier in previous)
        task.level = 1 + max((earlier.level for earlier in task.before), default=0)
        for earlier in task.before:
            earlier.after.add(task)
        for buffer in writes:
            self._writers.setdefault(buffer, []).append(task)
        self._tasks.append(task)
        return task

    def _grow(self, task: Task) -> None:
        for other in self._partners(task):
            if self._holds_memory(task, other):
                task.refusals[other] = "a large buffer would have to be kept across a library call"
            elif self._raises_the_peak(task, other):
                task.refusals[other] = "under a memory budget, two large results are not made at once"
            elif not self._has_detour(task, other):
                assert isinstance(task.work, Group) and isinstance(other.work, Group)
                join = joined_blockwise if task.work.matrix or other.work.matrix else joined
                try:
                    group = join(other.work, task.work, self._limits, self._policy)
                except CannotFuse as refusal:
                    task.refusals[other] = str(refusal)
                else:
                    self._absorb(task, other, group)
            else:
                task.refusals[other] = "other work has to run between them"

    def _partners(self, task: Task) -> list[Task]:
        """Groups that touch the same buffers, the most bytes first."""
        assert isinstance(task.work, Group)
        policy = self._policy
        traffic, own = task.work.traffic, {member.target.buffer for member in task.work.members}
        shared: dict[Task, int] = {}
        for buffer, nbytes in traffic.items():
            if buffer in self._widely_shared and nbytes <= buffer.dtype.itemsize:
                continue
            writers = policy.near_siblings if buffer in own else policy.near_producers
            touching = _near(self._writers.get(buffer, []), task, writers)
            touching += _near(self._readers.get(buffer, []), task, policy.near_siblings)
            for other in dict.fromkeys(other.current() for other in touching):
                if other is not task and other.epoch == task.epoch and isinstance(other.work, Group):
                    shared[other] = shared.get(other, 0) + nbytes
        least = (sum(traffic.values()) - policy.small_kernel_bytes) / policy.shared_share
        worthwhile = [other for other, nbytes in shared.items() if nbytes >= least or other in task.before]
        return sorted(worthwhile, key=lambda other: (-shared[other], -other.position))

    def _holds_memory(self, first: Task, second: Task) -> bool:
        """Whether the earlier would wait for a call, and keep more bytes alive meanwhile than joining saves."""
        early, late = sorted((first, second), key=lambda task: task.position)
        calls = (task for task in late.before - early.before if isinstance(task.work, Node))
        if not any(call.position > early.position for call in calls):
            return False
        assert isinstance(early.work, Group) and isinstance(late.work, Group)
        shared = early.work.traffic.keys() & late.work.traffic.keys()
        read = {access.buffer for member in early.work.members for access in member.reads}
        held = sum(hint(b.span) * b.dtype.itemsize for b in read - shared if b in self._writers)
        saved = sum(late.work.traffic[buffer] for buffer in shared)
        return held > max(self._policy.held_bytes, saved // 2)

    def _raises_the_peak(self, first: Task, second: Task) -> bool:
        """Whether they only share operands. Apart, one's result can be used and freed before the other's is made."""
        if not self._policy.has_budget or first in second.before or second in first.before:
            return False
        groups = [task.work for task in (first, second) if isinstance(task.work, Group)]
        results = (max(member.target.nbytes for member in group.members) for group in groups)
        return min(results) >= self._policy.large_result_bytes

    def _has_detour(self, first: Task, second: Task) -> bool:
        """Whether one may depend on the other through a third, so that joining them would make a cycle."""
        low, high = sorted((first, second), key=lambda task: task.level)
        stack = [task for task in high.before if task.level > low.level]
        seen = set(stack)
        while stack:
            task = stack.pop()
            if low in task.before or len(seen) > self._policy.longest_detour:
                return True
            onward = {earlier for earlier in task.before if earlier.level > low.level} - seen
            seen |= onward
            stack += onward
        return False

    def _absorb(self, task: Task, other: Task, group: Group) -> None:
        for earlier in other.before:
            earlier.after.remove(other)
            earlier.after.add(task)
        for later in other.after:
            later.before.remove(other)
            later.before.add(task)
        task.before = (task.before | other.before) - {task, other}
        task.after = (task.after | other.after) - {task, other}
        task.work, other.merged_into = group, task
        task.position = min(task.position, other.position)
        task.refusals |= other.refusals
        task.level = 1 + max((earlier.level for earlier in task.before), default=0)
        stack = [task]
        while stack:
            raised = stack.pop()
            for later in raised.after:
                if later.level <= raised.level:
                    later.level = raised.level + 1
                    stack.append(later)

    def finish(self) -> Sequence[Task]:
        """The launches, in an order that respects every dependency and otherwise follows the program."""
        for task in self._tasks:  # a join that was refused may be possible now that its kernel has more reductions
            if task.merged_into is None and isinstance(task.work, Group):
                self._grow(task)
        tasks = {task.position: task for task in self._tasks if task.merged_into is None}
        waiting = {task: len(task.before) for task in tasks.values()}
        ready = sorted(position for position, task in tasks.items() if not task.before)
        order = []
        while ready:
            task = tasks[heapq.heappop(ready)]
            order.append(task)
            for later in task.after:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, later.position)
        assert len(order) == len(tasks), "fusion made a cycle"
        return order
