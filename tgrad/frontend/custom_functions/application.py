"""What is known about one call of a Function's `apply`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.aliasing import Alias, Memory, written_through
from tgrad.ir import Node

Operands = dict[int, tuple[Node, torch.dtype]]  # the arguments that need a gradient, by position


@dataclass
class Application:
    function: Any
    recorded: bool  # grad mode was on
    first_autograd_node: int
    frame: FrameType | None = None
    context: Any = None
    materializes: bool = True
    is_checkpoint: bool = False  # a reentrant one, whose ops are recorded with their own derivatives
    operands: Operands = field(default_factory=dict)
    returned: Sequence[Any] = ()
    saved: list[tuple[torch.Tensor, Alias, int]] = field(default_factory=list)  # each with its place in `cell.detached`

    def rebind(self, memory: Memory, output: torch.Tensor, value: Node) -> None:
        """Gives an output, and what autograd saved of it, the Function's value and history."""
        alias = memory.alias(output)
        if alias.cell.source is output:
            raise Unsupported("a custom Function changes or returns a tensor from outside the call")
        if alias.view_ops or torch_private.is_view(output):
            alias.cell.frozen = memory.bind(output, value).frozen = True
            for tensor, viewed, position in self.saved:
                if (
                    tensor is output
                    and 0 not in output.stride()
                    and all(view_op.writable for view_op in viewed.view_ops)
                ):
                    whole = written_through(viewed.view_of, ir.stop_gradient(viewed.cell.value), value)
                    viewed.cell.detached[position].detached_from = whole
        else:
            alias.cell.value = alias.history.owner = value = memory.named(value)
            for history in alias.cell.detached:
                history.detached_from = value
