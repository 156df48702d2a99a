"""Runs a loop on the host: one call of its body's program for each round."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from tgrad.ir import TensorType
from tgrad.ir.loop import SEGMENT, Loop
from tgrad.ir.size import concrete

Program = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
Tensors = Sequence[torch.Tensor]
_PENDING_BYTES = 1 << 18


def run_rounds(loop: Loop, programs: Sequence[Program], *operands: torch.Tensor) -> list[torch.Tensor]:
    """`programs` are those of `loop.main` and `loop.replay`. They may overwrite the carries that they are given."""
    sequences = [operands[at].unbind(0)[:: -1 if loop.reverse else 1] for at in loop.sliced]
    rounds = list(zip(*sequences, strict=True)) if sequences else [()] * concrete(loop.length)
    carries, invariants = _dense(operands[: loop.carries]), operands[loop.sliced.stop :]
    stacks = [_Stack(like, loop.reverse) for like in loop.results[loop.carries :]]
    replayed: Iterator[Tensors] = itertools.repeat(())
    if loop.replayed:
        firsts = _dense(operands[loop.carries : loop.states])
        replayed = _states(programs[1], firsts, [(*x, *invariants) for x in rounds[::-1]])
    for slices, states in zip(rounds, replayed, strict=False):
        carries += (*states, *slices, *invariants)
        results = programs[0](carries)
        carries = [*results[: loop.carries]]
        for at, stack in enumerate(stacks, start=loop.carries):
            stack.add(results[at])
        del results
    return [*carries, *(stack.whole for stack in stacks)]


class _Stack:
    """It copies a few rounds' values at a time, while they are still in the cache."""

    def __init__(self, like: TensorType, reverse: bool) -> None:
        self.whole = torch.empty(concrete(like.shape), dtype=like.dtype, device=like.device)
        self._parts = list(self.whole.split(max(_PENDING_BYTES // max(self.whole[0].nbytes, 1), 1)))
        self._parts = self._parts if reverse else self._parts[::-1]
        self._order, self._pending = -1 if reverse else 1, list[torch.Tensor]()

    def add(self, value: torch.Tensor) -> None:
        self._pending.append(value)
        if len(self._pending) == len(self._parts[-1]):
            torch.stack(self._pending[:: self._order], out=self._parts.pop())
            self._pending.clear()


def _dense(firsts: Tensors) -> list[torch.Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in firsts]


def _states(program: Program, first: Tensors, rounds: Sequence[Tensors]) -> Iterator[Tensors]:
    """The state before each round, from the last to the first."""

    def segment(state: Tensors, start: int, count: int) -> list[Tensors]:
        return list(
            itertools.accumulate(rounds[start : start + count], lambda old, new: program([*old, *new]), initial=state)
        )

    starts, kept = range(0, len(rounds), SEGMENT), [first]
    for start in starts[:-1]:
        kept.append(segment(kept[-1], start, SEGMENT)[-1])
    for start in reversed(starts):
        states = segment(kept.pop(), start, min(SEGMENT, len(rounds) - start) - 1)
        while states:
            yield states.pop()
