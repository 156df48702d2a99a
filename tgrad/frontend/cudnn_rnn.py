"""Torch gives cuDNN's RNN op two tensors that no recorded op made: the weights' flat buffer and the dropout state.

It makes the first by pointing an empty tensor at the weights' storage with `set_`, and keeps the second in C++.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.schemas import Op, aten

FORWARD = aten._cudnn_rnn.default
_BACKWARD = aten._cudnn_rnn_backward.default
_WEIGHTS, _FLAT_BUFFER = 1, 3  # positions among the arguments of both ops


@dataclass(frozen=True)
class _FlatLayout:
    """Stands for the flat buffer among a recorded call's arguments."""

    size: int
    offsets: tuple[int, ...]

    def __repr__(self) -> str:
        return "None"  # in a script that reproduces a bug, cuDNN packs the weights itself

    def buffer(self, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """The weights' own memory while they lie as they did in tracing, and otherwise a copy."""
        with torch_private.outside_modes(), torch.no_grad():
            first = weights[0]
            fits = first.untyped_storage().nbytes() >= self.size * first.element_size()
            in_one_storage = len(set(map(torch_private.storage_id, weights))) == 1
            if fits and in_one_storage and _offsets(weights) == self.offsets:
                return first.data.as_strided((self.size,), (1,), 0)
            flat = first.new_zeros(self.size)
            for weight, offset in zip(weights, self.offsets, strict=True):
                flat[offset : offset + weight.numel()].view(weight.shape).copy_(weight)
            return flat


def _offsets(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(int(weight.storage_offset()) for weight in weights)


def recorded_arguments(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """A call's arguments without those two tensors. Any other op's come back as they are."""
    if op is not FORWARD and op is not _BACKWARD:
        return args
    if schemas.argument(op, "train", args, {}) and schemas.argument(op, "dropout", args, {}):
        raise Unsupported("it runs a cuDNN RNN with dropout, whose random state torch keeps out of tgrad's sight")
    names = [parameter.name for parameter in torch_private.schema(op).arguments]
    recorded = [None if name == "dropout_state" else value for name, value in zip(names, args, strict=True)]
    weights, flat = args[_WEIGHTS], args[_FLAT_BUFFER]
    if op is FORWARD and flat is not None:
        recorded[_FLAT_BUFFER] = _FlatLayout(flat.numel(), _offsets(weights))
    return recorded


def run_forward(*args: Any) -> Any:
    """The forward op, on recorded arguments."""
    layout = args[_FLAT_BUFFER]
    flat = None if layout is None else layout.buffer(args[_WEIGHTS])
    return FORWARD(*args[:_FLAT_BUFFER], flat, *args[_FLAT_BUFFER + 1 :])
