"""Puts many small launches that do not depend on each other into few, as for the parameters of an optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from tgrad.kernels.kernel import Buffer
from tgrad.kernels.loop import LoopSummary
from tgrad.kernels.renderer import Launch
from tgrad.planner.plan import LibraryCall
from tgrad.policy import Policy

Batch = Callable[[Sequence[Launch]], Sequence[Launch]]
"""From launches that may run in any order to launches that do the same."""


def batched(
    work: Sequence[Launch | LibraryCall], batch: Batch, inputs: Collection[Buffer], policy: Policy
) -> list[Launch | LibraryCall]:
    """No launch moves across a library call."""
    steps: list[Launch | LibraryCall] = []
    for is_call, run in itertools.groupby(work, key=lambda step: isinstance(step, LibraryCall)):
        own = list(run)
        launches = [step for step in own if not isinstance(step, LibraryCall)]
        fewer = own if is_call or len(own) < policy.fewest_batched else _in_batches(launches, batch, inputs, policy)
        steps += fewer if len(fewer) < len(own) else own
    return steps


class _Waiting:
    """Small launches by level. Each comes after those of lower levels that it depends on."""

    def __init__(self) -> None:
        self.levels: list[list[Launch]] = []
        self.new_bytes = 0
        self._last_read: dict[Buffer, int] = {}
        self._last_written: dict[Buffer, int] = {}

    def level_for(self, launch: Launch) -> int:
        """Plain stores into one buffer go to different elements, so they need no order."""
        kernel = launch.kernel
        read = [*(load.buffer for load in kernel.loads), *(x.target.buffer for x in kernel.stores if x.combine)]
        after_writes = (self._last_written.get(buffer, -1) for buffer in read)
        after_reads = (self._last_read.get(store.target.buffer, -1) for store in kernel.stores)
        return 1 + max([-1, *after_writes, *after_reads])

    def add(self, launch: Launch, inputs: Collection[Buffer]) -> None:
        level = self.level_for(launch)
        if level == len(self.levels):
            self.levels.append([])
        self.levels[level].append(launch)
        for load in launch.kernel.loads:
            self._last_read[load.buffer] = max(level, self._last_read.get(load.buffer, 0))
        for target in (store.target for store in launch.kernel.stores):
            self._last_written[target.buffer] = max(level, self._last_written.get(target.buffer, 0))
            self.new_bytes += 0 if target.buffer in inputs else target.nbytes

    def launches(self, batch: Batch, policy: Policy) -> list[Launch]:
        return [x for level in self.levels for x in (batch(level) if len(level) >= policy.fewest_batched else level)]


def _in_batches(launches: Sequence[Launch], batch: Batch, inputs: Collection[Buffer], policy: Policy) -> list[Launch]:
    """A small launch waits until a large one depends on it, or until too much memory is waiting."""
    done, waiting = list[Launch](), _Waiting()
    for launch in launches:
        kernel = launch.kernel
        is_plain = not (any(x.combine for x in kernel.stores) or any(x.op == "require" for x in kernel.values))
        can_wait = (
            is_plain
            and not (kernel.matrix or isinstance(kernel, LoopSummary))
            and kernel.nbytes <= policy.batched_bytes
        )
        if waiting.new_bytes > policy.held_bytes or (not can_wait and waiting.level_for(launch)):
            done += waiting.launches(batch, policy)
            waiting = _Waiting()
        if can_wait:
            waiting.add(launch, inputs)
        else:
            done.append(launch)
    return done + waiting.launches(batch, policy)
