"""Lets an eager run draw the numbers that kernels would, for the replay of a compiled call that cannot be compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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


class KernelDraws(torch_private.DispatchMode):
    """Records each random op on its own, and puts the value of what was recorded in place of its result."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keys: dict[torch.device, Iterator[Node]] = {}
        self._drawn: dict[Node, Any] = {}  # one library call draws the keys of several ops
        self._hooks = len(torch_private.saved_tensor_hooks())

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not schemas.is_random(op, args, kwargs):
            return op(*args, **kwargs)
        if len(torch_private.saved_tensor_hooks()) > self._hooks:
            raise RuntimeError(
                "a checkpoint's forward pass ran compiled and its replay cannot, and tgrad cannot repeat the random "
                "numbers of a second checkpoint inside that replay. Jit the parts of the checkpointed function instead."
            )
        values = dict(self._drawn)

        def bind(tensor: torch.Tensor) -> None:
            shape, _, dtype, device = packed_type(tensor)
            node = ir.placeholder("operand", shape, dtype, device, tracked=False)
            values[node] = as_real(tensor.detach()).clone()
            recorder.memory.bind(tensor, node)

        recorder = Recorder(bind)
        recorder.draws.streams = self._keys
        rewind = bookmark(generators_of(args, kwargs))
        output = recorder.__torch_dispatch__(op, types, args, kwargs)
        if recorder.failure or recorder.library_results:  # a compiled call runs this very op
            return output
        rewind()
        tensors = [*schemas.tensors_in(output), *(tensor for tensor, _ in schemas.written(op, args, kwargs))]
        nodes = [recorder.memory.read(tensor, differentiable=False) for tensor in tensors]
        for node in ir.ancestors([*recorder.checks, *nodes], values):
            if node not in values:
                values[node] = evaluate(node, *(values[x] for x in node.inputs))
                if node.op is LIBRARY and not node.inputs:
                    self._drawn[node] = values[node]
        for tensor, node in zip(tensors, nodes, strict=True):
            as_real(tensor.data).copy_(values[node])
        return output
