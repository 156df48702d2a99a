"""Follows `torch.utils.checkpoint` in the traced function, so that each node knows the checkpoint that it is in.

The reentrant kind runs its function without grad, and again with grad in the backward pass. A trace turns grad on for
the first run, which records the derivative of the second. Autograd then replaces the outputs' history as usual.
"""

from __future__ import annotations

import importlib
import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.aliasing import Alias, Cell
from tgrad.frontend.guards import Author, file_author
from tgrad.frontend.history import nodes_behind
from tgrad.frontend.recorder import Recorder
from tgrad.ir import Node

_HOOKS = torch.autograd.graph.saved_tensors_hooks
_ENTERS_HOOKS, _LEAVES_HOOKS = _HOOKS.__enter__.__code__, _HOOKS.__exit__.__code__
_ENTERS_NO_GRAD = torch.no_grad.__enter__.__code__
_ENTERS_GRAD = torch.enable_grad.__enter__.__code__
_SETS_GRAD_MODE = torch.set_grad_enabled.__init__.__code__


@dataclass
class _Reentrant:
    """A reentrant checkpoint that is running."""

    frame: FrameType  # of its `forward`
    first_autograd_node: int
    earlier: Collection[Alias]  # of the tensors from before it
    has_grad: bool = False  # where eager has none


def _is_users(frame: FrameType) -> bool:
    return file_author(frame.f_code.co_filename) is Author.USER


class CheckpointTracer:
    """Nested checkpoints count as the outermost."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._numbers = recorder, itertools.count(1)
        self._last_cells: list[int] = []  # for each that is running, the serial of the last cell from before it
        self._reentrant: list[_Reentrant] = []
        self._leaves: dict[int, list[torch.Tensor]] = {}  # by the sequence number of a reentrant checkpoint's node

    def leaves_inside(self, nodes: Iterable[Any]) -> list[torch.Tensor]:
        """Those that the reentrant checkpoints among these autograd nodes give gradients to, without an edge."""
        contexts = (node for node in nodes if is_reentrant_node(node))
        return [x for node in contexts for x in self._leaves.get(torch_private.sequence_number(node), ())]

    def check_write(self, cell: Cell) -> None:
        """Eager's second run would read what the first wrote, and write again."""
        if self._last_cells and (cell.source is not None or cell.serial <= self._last_cells[-1]):
            raise Unsupported("a checkpoint in it writes to a tensor from before that checkpoint")

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        code, current = frame.f_code, self._reentrant[-1] if self._reentrant else None
        if event == "call" and (code is _ENTERS_HOOKS or code is _LEAVES_HOOKS):
            if torch_private.starts_checkpoint(frame.f_locals["self"]):
                self._enter() if code is _ENTERS_HOOKS else self._leave()
        elif event == "call" and code is checkpoint.__code__ and torch_private.DYNAMO not in sys.modules:
            with torch_private.outside_modes(), torch_private.without_torch_function():
                importlib.import_module(torch_private.DYNAMO)  # it is about to, ten times as slowly under the watcher
        elif current is None:
            return
        elif event == "return" and code is _ENTERS_NO_GRAD and frame.f_back is current.frame:
            current.has_grad = True
            torch.set_grad_enabled(True)  # until that block ends
        elif event == "c_call" and argument is torch.is_grad_enabled and _is_users(frame):
            self._turn_grad_off("asks whether grad is enabled")
        elif event == "call" and (code is _ENTERS_GRAD or (code is _SETS_GRAD_MODE and frame.f_locals["mode"])):
            self._turn_grad_off("turns grad on")

    def before_getter(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None:
        is_about_history = self._reentrant and name in ("requires_grad", "grad_fn", "is_leaf") and _is_users(frame)
        if is_about_history and any(x is tensor for x in self._with_history_since(self._reentrant[0])):
            self._turn_grad_off(f"reads `{name}` of one of its results")

    def _turn_grad_off(self, cause: str) -> None:
        """The function could tell its two runs apart. The rest of this one goes as eager's first does."""
        if torch.is_grad_enabled() and self._reentrant[-1].has_grad:
            self._recorder.fail(Unsupported(f"a reentrant checkpoint in it {cause}"))
            self._detach(self._with_history_since(self._reentrant[0]))
            self._reentrant[-1].has_grad = False
            torch.set_grad_enabled(False)

    def _enter(self) -> None:
        self._last_cells.append(self._recorder.memory.newest)
        self._recorder.checkpoint = self._recorder.checkpoint or next(self._numbers)

    def _leave(self) -> None:
        self._last_cells.pop()
        if not self._last_cells:
            self._recorder.checkpoint = 0

    def enter_reentrant(self, frame: FrameType) -> None:
        earlier = {alias for _, alias in self._recorder.memory.aliases()}
        self._reentrant.append(_Reentrant(frame, torch_private.next_autograd_sequence_number(), earlier))
        self._enter()

    def check_reentrant(self, returned: Sequence[Any]) -> None:
        """As its `forward` returns, while the outputs still have the history of their ops."""
        current = self._reentrant[-1]
        since, given = current.first_autograd_node, current.frame.f_locals
        outputs = [y for y in returned if isinstance(y, torch.Tensor) and (y.is_floating_point() or y.is_complex())]
        if any(y.grad_fn is None or torch_private.sequence_number(y.grad_fn) < since for y in outputs):
            raise Unsupported("a reentrant checkpoint in it returns a constant, or one of its arguments")
        arguments = {x.grad_fn for x in given["args"] if isinstance(x, torch.Tensor)}
        nodes = set(nodes_behind(outputs, since)) - arguments
        if any(torch_private.sequence_number(node) < since for node in nodes):
            raise Unsupported("a reentrant checkpoint in it uses an earlier result that is not among its arguments")
        leaves = [node.variable for node in nodes if hasattr(node, "variable") and not node.next_functions]
        self._leaves[torch_private.sequence_number(given["ctx"])] = leaves + self.leaves_inside(nodes)

    def leave_reentrant(self) -> None:
        """Once `apply` has returned. In eager, only its outputs have a history."""
        current = self._reentrant.pop()
        self._leave()
        if current.has_grad:
            self._detach(self._with_history_since(current, but=current.frame.f_locals["ctx"]))

    def _with_history_since(self, start: _Reentrant, but: Any = None) -> list[torch.Tensor]:
        pairs = [(x, alias) for x, alias in self._recorder.memory.aliases() if alias not in start.earlier]
        with torch_private.outside_modes(), torch_private.without_torch_function():
            return [x for x, alias in pairs if x is not alias.cell.source and x.grad_fn not in (None, but)]

    def _detach(self, tensors: Iterable[torch.Tensor]) -> None:
        with torch_private.outside_modes(), torch_private.without_torch_function():
            for tensor in tensors:
                torch_private.detach_in_place(tensor)


def with_zeros_for_unused(outputs: Sequence[Node]) -> list[Node]:
    """A reentrant checkpoint differentiates all its outputs, so what only an unused one reads gets zeros, not None."""
    return ir.with_rule(outputs, outputs, _zeros_for_absent)


def _zeros_for_absent(cotangents: Sequence[Node | None], results: Sequence[Node], *_: object) -> list[Node]:
    return [ir.full_like(y, 0) if g is None else g for g, y in zip(cotangents, results, strict=True)]


def is_reentrant_node(node: Any) -> bool:
    return type(node) is torch_private.context_class(CheckpointFunction)
