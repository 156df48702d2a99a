"""Lets an eager run draw the numbers that kernels would, for the replay of a compiled call that cannot be compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.frontend import schemas
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.undo import bookmark, generators_of
from tgrad.frontend.values import as_real, packed_type
from tgrad.ir import Node
from tgrad.ir.calls import LIBRARY
from tgrad.runtime.interpreter import evaluate


@dataclass
class Keys:
    """The keys that a program would have drawn so far. One library call draws those of several ops."""

    streams: dict[torch.device, Iterator[Node]] = field(default_factory=dict)
    drawn: dict[Node, Any] = field(default_factory=dict)


class OneRandomOp(Recorder):
    """Records a single op, with the keys that it has in the whole program."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(self._bind)
        self.draws.streams, self._keys = keys.streams, keys
        self._operands: dict[Node, Any] = {}

    def _bind(self, tensor: torch.Tensor) -> None:
        shape, _, dtype, device = packed_type(tensor)
        node = ir.placeholder("operand", shape, dtype, device, tracked=False)
        self.memory.bind(tensor, node)
        self._operands[node] = as_real(tensor.detach()).clone()

    def values_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What a program would compute for the op's results. It draws from the generators as that would."""
        roots = [self.memory.read(tensor, differentiable=False) for tensor in tensors]
        values = self._operands | self._keys.drawn
        for node in ir.ancestors(roots, stop_at=values):
            if node not in values:
                values[node] = evaluate(node, *(values[x] for x in node.inputs))
        self._keys.drawn = {node: value for node, value in values.items() if node.op is LIBRARY and not node.inputs}
        return [values[root].clone() for root in roots]


class KernelDraws(torch_private.DispatchMode):
    """Puts the values that kernels would compute in place of each random op's results."""

    def __init__(self) -> None:
        super().__init__()
        self._keys = Keys()
        self._hooks = len(torch_private.saved_tensor_hooks())
        self._drew_in_a_checkpoint = False

    def check(self) -> None:
        """An inner checkpoint recomputes later, outside this mode."""
        if self._drew_in_a_checkpoint:
            raise RuntimeError(
                "a checkpoint's forward pass ran compiled and its replay cannot, and tgrad cannot repeat the random "
                "numbers of a second checkpoint inside that replay. Jit the parts of the checkpointed function instead."
            )

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not schemas.is_random(op, args, kwargs):
            return op(*args, **kwargs)
        self._drew_in_a_checkpoint |= len(torch_private.saved_tensor_hooks()) > self._hooks
        recorder, rewind = OneRandomOp(self._keys), bookmark(generators_of(args, kwargs))
        output = recorder.__torch_dispatch__(op, types, args, kwargs)
        if recorder.failure or recorder.library_results:  # a compiled call runs this very op
            return output
        rewind()
        tensors = [*schemas.tensors_in(output), *(tensor for tensor, _ in schemas.written(op, args, kwargs))]
        for tensor, value in zip(tensors, recorder.values_of(tensors), strict=True):
            as_real(tensor.data).copy_(value)
        return output
