"""A `backward()` inside the traced function.

Torch's engine runs for real, so that its results stand if the trace fails, but its ops are not recorded: each `.grad`
is bound to tgrad's own derivative. Where that cannot stand for what the engine does, as with a hook or with a leaf
that the function made, the engine's ops are recorded like any others.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.custom_rules import in_grad_mode
from tgrad.autodiff.inner_passes import mark_as_backward
from tgrad.autodiff.reverse import vjp
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.checkpoints import CheckpointTracer, is_reentrant_node
from tgrad.frontend.custom_functions.backward import raising
from tgrad.frontend.gradient_hooks import GradientHooks
from tgrad.frontend.guards import Author, Watcher, file_author
from tgrad.frontend.guards.changes import Change, write_slot
from tgrad.frontend.guards.values import same
from tgrad.frontend.history import nodes_behind
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.undo import Undo
from tgrad.ir import Node

_FREED = (
    "Trying to backward through the graph a second time: the backward() inside the jitted function has freed it. "
    "Specify retain_graph=True there if you need to."
)


class _Derived(NamedTuple):
    leaf: torch.Tensor
    old: torch.Tensor | None
    gradient: Node | None


def _is_users(frame: FrameType) -> bool:
    return file_author(frame.f_code.co_filename) is Author.USER


def _is_raising(frame: FrameType) -> bool:
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


class InnerBackward:
    def __init__(
        self,
        recorder: Recorder,
        watcher: Watcher,
        undo: Undo,
        hooks: GradientHooks,
        checkpoints: CheckpointTracer,
        since: int,
    ) -> None:
        self._hooks, self._checkpoints = hooks, checkpoints
        self._recorder, self._watcher, self._undo, self._since = recorder, watcher, undo, since
        self._frame: FrameType | None = None  # of the engine, while it runs
        self._derived: list[_Derived] | None = None
        self._holding: list[Any] = []  # the nodes that had saved tensors before it ran
        self._freed: set[Any] = set()
        self._changes: dict[object, Change] = {}  # those made before it ran

    @property
    def is_unrecorded(self) -> bool:
        return self._derived is not None

    def on_event(self, frame: FrameType, event: str, differentiate_by: Callable[[Any], None]) -> None:
        if self._frame is None:
            if event == "call" and (call := torch_private.accumulating_backward(frame)) is not None:
                self._frame = frame
                self._recorder.attempt(self._start, call, differentiate_by)
                if self.is_unrecorded:
                    self._recorder.pause(self._before_unrecorded)
                    self._watcher.skip(frame)
        elif frame is self._frame and event == "return":
            derived, self._frame, self._derived = self._derived, None, None
            self._recorder.pause(None)
            if derived is not None and _is_raising(frame):
                self._recorder.fail(Unsupported("it catches an error from its backward()"))
            self._recorder.attempt(self._end, derived or [])
        elif self.is_unrecorded and event == "call" and frame.f_back is self._frame and _is_users(frame):
            self._recorder.fail(Unsupported(f"its backward() runs the hook {frame.f_code.co_name}"))

    def _start(self, call: torch_private.EngineCall, differentiate_by: Callable[[Any], None]) -> None:
        if not all(isinstance(x, torch.Tensor) for x in (*call.roots, *call.inputs)):
            raise Unsupported("it calls backward() on a GradientEdge")
        nodes = list(nodes_behind(call.roots, self._since))
        leaves = [node.variable for node in nodes if hasattr(node, "variable") and not node.next_functions]
        leaves += [x for x in call.roots if x.grad_fn is None]
        leaves += self._checkpoints.leaves_inside(nodes)
        known = [x for x in (*leaves, *call.inputs) if self._watcher.knows(x)]
        if any(torch_private.sequence_number(node) < self._since for node in nodes):
            raise Unsupported("its backward() goes through history that was recorded before the call")
        if any(hasattr(x, "real_tensor") for x in known):
            raise Unsupported("its backward() gives a .grad to a tensor whose size changes")
        differentiate_by(known)
        self._watcher.guard_accumulation(known)
        self._holding = [node for node in nodes if any(True for _ in torch_private.saved_by(node))]
        is_ordinary = len(known) == len(leaves) and not (call.inputs or call.create_graph or self._hooks.count)
        if is_ordinary and not any(map(torch_private.has_gradient_hooks, leaves)):
            self._derive(call, list({id(x): x for x in leaves}.values()))
        elif any(map(is_reentrant_node, nodes)):
            raise Unsupported("its backward() has hooks, options or leaves of its own, and a reentrant checkpoint")

    def _derive(self, call: torch_private.EngineCall, leaves: Sequence[torch.Tensor]) -> None:
        memory = self._recorder.memory
        roots = [memory.read(y, differentiable=True) for y in call.roots]
        seeds = (memory.read(g, differentiable=False) for g in call.gradients)
        cotangents = [ir.with_sizes(ir.cast(g, y.dtype), y.shape) for g, y in zip(seeds, roots, strict=True)]
        start = ir.placeholder_like("start", roots[0], tracked=False)
        found = vjp(roots, cotangents, _owners(self._recorder, leaves))
        present = in_grad_mode([g for g in found if g is not None], enabled=False)
        mark_as_backward(present, start)
        gradients = iter(present)
        derived = [
            _Derived(x, x.grad, None if g is None else next(gradients)) for x, g in zip(leaves, found, strict=True)
        ]
        for old in (each.old for each in derived if each.old is not None):
            if (source := memory.alias(old).cell.source) is not None:
                with torch_private.outside_modes(), torch.no_grad():
                    self._undo.before_write(source)
        self._derived, self._changes = derived, self._other_changes()

    def _other_changes(self) -> dict[object, Change]:
        return {x.place: x for x in self._watcher.changes() if not (x.write is write_slot and x.key == "grad")}

    def _check_no_change(self) -> None:
        """A checkpoint runs the user's code again, and what that stores was not recorded."""
        before, after, self._changes = self._changes, self._other_changes(), {}
        for place, change in (before | after).items():
            if not (place in before and place in after and same(before[place].new, after[place].new)):
                raise Unsupported(f"its backward() changes `{change.name}`")

    def _before_unrecorded(self, op: schemas.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for tensor, _ in schemas.written(op, args, kwargs):
            is_gradient = any(tensor is each.old for each in self._derived or ())
            if not is_gradient and (self._recorder.memory.knows(tensor) or self._watcher.knows(tensor)):
                self._recorder.fail(Unsupported("its backward() writes to a tensor from before it"))

    def _end(self, derived: Sequence[_Derived]) -> None:
        memory = self._recorder.memory
        self._freed.update(node for node in self._holding if not any(True for _ in torch_private.saved_by(node)))
        self._holding = []
        if derived:
            self._check_no_change()
        with torch.no_grad():
            for leaf, old, gradient in derived:
                if leaf.grad is None or (gradient is None and leaf.grad is old):
                    continue
                value = ir.full_like(memory.read(leaf), 0) if gradient is None else ir.stop_gradient(gradient)
                if old is not None:
                    value = ir.cast(ir.widen(memory.read(old)) + ir.widen(value), value.dtype)
                if leaf.grad.dtype != leaf.dtype:
                    raise Unsupported("its backward() gives a .grad of another dtype than its tensor's")
                (memory.write if leaf.grad is old else memory.bind)(leaf.grad, value)

    def has_freed(self, output: torch.Tensor) -> bool:
        return bool(self._freed) and not self._freed.isdisjoint(nodes_behind([output], self._since))

    def with_freed_history(self, output: torch.Tensor, value: Node, inputs: Sequence[Node]) -> Node:
        """A result whose graph is gone raises eager's error if it is differentiated, and so saves nothing."""
        if not (value.tracked and self.has_freed(output)):
            return value
        return ir.with_rule([value], [next(x for x in inputs if x.tracked)], raising, _FREED)[0]


def _owners(recorder: Recorder, leaves: Sequence[torch.Tensor]) -> list[Node]:
    owners = [recorder.memory.owner(x) for x in leaves]
    return [owner for owner in owners if owner is not None]
