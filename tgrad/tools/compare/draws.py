"""Makes an eager run draw the random numbers that the compiled program draws."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad.frontend import schemas
from tgrad.frontend.values import as_real
from tgrad.runtime.kernel_draws import Keys, OneRandomOp
from tgrad.tools.snapshot import default_generators


def _states() -> list[Tensor]:
    return [generator.get_state() for generator in default_generators()]


def _set_states(states: Sequence[Tensor]) -> None:
    for generator, state in zip(default_generators(), states, strict=False):
        generator.set_state(state)


class CompiledDraws(torch_private.DispatchMode):
    """The first run under this mode works out each op's draws. Later ones, in any precision, get the same again."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[list[Tensor]] = []
        self._turns: dict[bytes, int] = {}  # by the generators' state, which a checkpoint sets back to draw again
        self._compiled_states = _states()
        self._keys = Keys()

    def rewind(self) -> None:
        self._turns.clear()

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not schemas.is_random(op, args, kwargs) or schemas.argument(op, "generator", args, kwargs) is not None:
            return op(*args, **kwargs)
        before = _states()
        state = b"".join(x.numpy().tobytes() for x in before)
        turn = self._turns.get(state, len(self._turns))
        lowering = OneRandomOp(self._keys)
        with lowering if turn == len(self._results) else contextlib.nullcontext():
            output = op(*args, **kwargs)
        after = _states()
        if all(map(torch.equal, before, after)):  # as for dropout in evaluation
            return output
        self._turns[state] = turn
        tensors = [*schemas.tensors_in(output), *(x for x, _ in schemas.written(op, args, kwargs))]
        if turn == len(self._results):
            _set_states(self._compiled_states)
            self._results.append(lowering.values_of(tensors))
            self._compiled_states = _states()
            _set_states(after)
        for tensor, drawn in zip(tensors, self._results[turn], strict=True):
            as_real(tensor).copy_(drawn)
        # Where an op does more than draw, the rest must remain eager's own work.
        if op is schemas.aten.native_dropout.default:
            (x, probability, *_), (dropped, mask) = args, output
            scale = 0.0 if probability == 1 else 1 / (1 - probability)
            dropped.copy_(schemas.aten.native_dropout_backward(x, mask, scale))
        elif op is schemas.aten.rrelu_with_noise.default:
            output.copy_(args[0] * args[1])
        return output
