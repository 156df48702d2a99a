"""What a trace takes from the generators: keys for the random ops that kernels compute, and library calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.library import LibraryRoutine
from tgrad.frontend.schemas import Op
from tgrad.frontend.undo import fingerprint, generators_of
from tgrad.ir import Node, TensorType
from tgrad.ir.markers import unnamed

_KEY_WORDS = 4  # two are used; four keep every key aligned alike
_KEYS_PER_CALL = 64  # one launch then serves most models


@dataclass
class _Draw:
    """What one random op took."""

    op: Op
    keys: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)  # of its library call


class Draws:
    """A checkpoint's recomputation puts the generators back, so an op that finds them as before repeats that draw."""

    def __init__(self) -> None:
        self.in_kernels = True  # if not, each random op is a library call, and draws what it draws in eager
        self.streams: dict[torch.device, Iterator[Node]] = {}
        self.calls: dict[Node, None] = {}
        """The library calls that move a generator. A program makes them all, in this order, needed or not."""
        self._by_state: dict[int, _Draw] = {}
        self._current = _Draw(None)
        self._repeated: _Draw | None = None

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._current, self._repeated = _Draw(op), None
        if torch_private.has_saved_tensor_hooks():
            state = fingerprint(generators_of(args, kwargs))
            earlier = self._by_state.get(state)
            if earlier is None or not (earlier.keys or any(x.numel for x in earlier.results)):
                self._by_state[state] = self._current
            elif earlier.op is op:
                self._repeated = earlier
            elif torch_private.inside_backward():
                raise Unsupported("a checkpoint in it draws other random numbers when it is recomputed")

    def key(self, device: torch.device) -> Node:
        keys = self._current.keys
        if self._repeated is not None:
            keys.append(self._repeated.keys[len(keys)])
        else:
            keys.append(next(self.streams.setdefault(device, _keys(device))))
            self.calls[keys[-1].inputs[0]] = None
        return keys[-1]

    def library(self, routine: LibraryRoutine, operands: Sequence[Node]) -> list[Node]:
        if self._repeated is None:
            self._current.results = ir.library(routine, operands)
            self.calls[self._current.results[0].inputs[0]] = None
            return self._current.results
        values = ir.rebuild([*self._repeated.results[0].inputs[0].inputs, *operands], rewrite=unnamed)
        if values != 2 * values[len(values) - len(operands) :]:
            raise Unsupported(f"it differentiates through a checkpoint that would have to repeat `{routine.name}`")
        return self._repeated.results


def _keys(device: torch.device) -> Iterator[Node]:
    """Keys of int32 words from the device's default generator, drawn on each call and safe under CUDA graph capture.

    Each is a tensor of its own, so that layers which differ only in their key share a kernel.
    """
    key = TensorType((_KEY_WORDS,), (1,), torch.int32, device)

    def draw() -> Any:
        """A table, whose rows are the results. A program takes only those that it needs."""
        return torch.randint(-(2**31), 2**31, (_KEYS_PER_CALL, _KEY_WORDS), dtype=torch.int32, device=device)

    while True:
        yield from ir.library(LibraryRoutine("random_seed", draw, [], [key] * _KEYS_PER_CALL, random=True), [])
