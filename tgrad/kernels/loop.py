"""A loop as one launch. Each worker takes one block of rows through all the rounds of the body's kernels."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tgrad.ir import Shape
from tgrad.ir.loop import SEGMENT
from tgrad.ir.size import concrete
from tgrad.kernels.kernel import Access, Buffer, Kernel


class Role(enum.IntEnum):
    """Which element of its tensor a buffer of the body is, in a round. The numbers are those of c/rounds.h."""

    FIXED = 0
    FIRST = 1  # the same, and read only in the first round
    LAST = 2  # the same, and of use only after the last round
    ROUND = 3  # at t
    CARRY = 4  # one of two, which swap after each round
    NEXT_CARRY = 5
    SLOT = 6  # of a replayed carry: see `slot_count`
    NEXT_SLOT = 7
    DONE = 8  # in no tensor: the number of rounds
    REMAINING = 9


class Binding(NamedTuple):
    role: Role
    buffer: Buffer | None = None
    offset: int = 0
    grid_strides: Shape = ()
    step: int = 0  # between the elements that its role picks from


def slot_count(length: int) -> int:
    """The state before round r is in slot r % SEGMENT. If that is 0, it stays in slot SEGMENT + r // SEGMENT."""
    return SEGMENT + length // SEGMENT + 1


@dataclass(frozen=True, eq=False)
class LoopSummary(Kernel):
    """What a whole loop reads and writes. Its stores have no true values, so this is never tiled."""

    reads: Sequence[Access] = ()
    rounds: int = 0
    blocks: int = 1
    replays: bool = False

    def describe(self) -> str:
        replay = f", keeps every {SEGMENT}th state and computes the others again" if self.replays else ""
        blocks = f" over {count:,} independent blocks" if (count := concrete(self.blocks)) > 1 else ""
        return f"a loop of {concrete(self.rounds):,} rounds{blocks}{replay}"

    @cached_property
    def loads(self) -> list[Access]:
        return list(self.reads)


@dataclass(frozen=True, eq=False)
class LoopKernel:
    """With `replay`, a first pass keeps the state at the start of each segment.

    Then each segment, from the last, is replayed before the `main` kernels go through it.
    """

    grid: Shape
    length: int
    reverse: bool
    main: Sequence[Any]  # launches, each of which needs the earlier ones to have ended
    replay: Sequence[Any]
    bindings: Mapping[Buffer, Binding]
    summary: LoopSummary
