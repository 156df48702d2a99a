"""Follows each call of a Function's `apply`, to find its arguments and outputs among the recorded tensors."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.checkpoints import CheckpointTracer, with_zeros_for_unused
from tgrad.frontend.custom_functions.application import Application
from tgrad.frontend.custom_functions.backward import BackwardRecorder
from tgrad.frontend.gradient_hooks import GradientHooks
from tgrad.frontend.guards import Watcher
from tgrad.frontend.recorder import Recorder

_MARKS_DIRTY = FunctionCtx.mark_dirty.__code__
_SETS_MATERIALIZE = FunctionCtx.set_materialize_grads.__code__


def _is_apply(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply"


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, _, values = inspect.getargvalues(frame)
    return [*(values[name] for name in names[: frame.f_code.co_argcount]), *(values[rest] if rest else ())]


class CustomFunctionTracer:
    """Listens to profile events: `apply` is, or makes, a C call, and inside that `forward` has a frame."""

    def __init__(
        self, recorder: Recorder, watcher: Watcher, hooks: GradientHooks, checkpoints: CheckpointTracer
    ) -> None:
        self._recorder, self._watcher, self._hooks, self._checkpoints = recorder, watcher, hooks, checkpoints
        self._stack: list[Application] = []
        self.backwards = BackwardRecorder(recorder, watcher)

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        self.backwards.on_event(frame, event, argument)
        current = self._stack[-1] if self._stack else None
        if event == "call":
            self._recorder.attempt(self._on_call, current, frame)
        elif event == "return":
            if current and current.frame is frame and current.operands:
                current.returned = argument if isinstance(argument, tuple) else (argument,)
                if current.is_checkpoint:
                    self._recorder.attempt(self._checkpoints.check_reentrant, current.returned)
                else:
                    self._recorder.new_views = []
        elif _is_apply(argument):
            if event == "c_call":
                first_node = torch_private.next_autograd_sequence_number()
                self._stack.append(Application(argument.__self__, torch.is_grad_enabled(), first_node))
            else:
                finished = self._stack.pop()
                if finished.is_checkpoint:
                    if event == "c_return":
                        self._recorder.attempt(self._join_outputs, finished)
                    self._checkpoints.leave_reentrant()
                elif finished.operands and event == "c_return" and self._watcher.problem is None:
                    self._recorder.attempt(self._leave, finished)

    @property
    def is_in_checkpoint_without_grad(self) -> bool:
        return any(each.function is CheckpointFunction and not each.is_checkpoint for each in self._stack)

    def before_detach(self, tensor: torch.Tensor) -> None:
        """Autograd saves an output by detaching it, after `forward` has returned."""
        if self._stack and self._stack[-1].returned:
            alias = self._recorder.memory.alias(tensor)
            self._stack[-1].saved.append((tensor, alias, len(alias.cell.detached)))

    def _on_call(self, current: Application | None, frame: FrameType) -> None:
        code = frame.f_code
        if current and current.frame is None and code is getattr(current.function.forward, "__code__", None):
            self._enter(current, frame)
        elif current and code is _SETS_MATERIALIZE:
            current.materializes = bool(_arguments(frame)[1])
        elif current and current.operands and code is _MARKS_DIRTY:
            memory = self._recorder.memory
            if any(torch_private.is_view(x) or memory.alias(x).view_ops for x in _arguments(frame)[1:]):
                raise Unsupported("a custom Function changes a view in place")
        elif code.co_name in ("forward", "setup_context"):
            context = next(iter(_arguments(frame)), None)
            if isinstance(context, FunctionCtx) and (current is None or current.frame is None):
                raise Unsupported("it applies a custom Function from C code, such as map() or functools.partial")

    def _enter(self, application: Application, frame: FrameType) -> None:
        application.frame = frame
        if not application.recorded or torch_private.only_holds_inputs(application.function):
            return
        if torch_private.in_transform():
            raise Unsupported("it applies a custom Function under torch.func")
        kind = torch_private.context_class(application.function)
        application.operands = {
            at: (self._recorder.memory.read(x, differentiable=True), x.dtype)
            for at, x in enumerate(x for x in _arguments(frame) if type(x) is not kind)
            if isinstance(x, torch.Tensor) and x.requires_grad
        }
        if application.operands:
            if torch_private.has_saved_tensor_hooks():
                raise Unsupported("it applies a custom Function under a checkpoint")
            if getattr(application.function, "clear_saved_tensors_on_access", False):
                raise Unsupported("it applies a custom Function whose saved tensors can be read only once")
            if application.function is CheckpointFunction:
                application.is_checkpoint = True
                self._checkpoints.enter_reentrant(frame)
            else:
                self._watcher.reach(application.function)

    def _outputs(self, application: Application) -> dict[int, torch.Tensor]:
        """The differentiable outputs by position. An argument that was passed through comes back as a new view."""
        views, self._recorder.new_views = self._recorder.new_views or [], None
        kind = torch_private.context_class(application.function)
        tensors = [y for y in (*application.returned, *(view for _, view in views)) if isinstance(y, torch.Tensor)]
        contexts = [y.grad_fn for y in tensors if type(y.grad_fn) is kind]
        context = application.context = max(contexts, key=torch_private.sequence_number, default=None)
        if context is None or torch_private.sequence_number(context) < application.first_autograd_node:
            return {}
        return {y.output_nr: y for y in tensors if y.grad_fn is context}

    def _join_outputs(self, application: Application) -> None:
        """Of a reentrant checkpoint."""
        memory, outputs = self._recorder.memory, list(self._outputs(application).values())
        if len(outputs) > 1:
            with ir.coming_from(self._recorder.origin("checkpoint")):
                values = with_zeros_for_unused([memory.read(y, differentiable=True) for y in outputs])
            for y, value in zip(outputs, values, strict=True):
                application.rebind(memory, y, value)

    def _leave(self, application: Application) -> None:
        outputs = self._outputs(application)
        if not outputs:
            return
        values = [self._recorder.memory.read(y, differentiable=False) for y in outputs.values()]
        with ir.coming_from(self._recorder.origin(f"{application.function.__name__}.apply")):
            if application.function is torch_private.MODULE_JUNCTION:
                operands = {at: node for at, (node, _) in application.operands.items()}
                results = self._hooks.add_junction(application.context, application.returned, operands)
                outputs = {at: outputs[at] for at in operands}
            else:
                results = self.backwards.with_derivative(application, outputs, values)
        for y, value in zip(outputs.values(), results, strict=True):
            application.rebind(self._recorder.memory, y, value)
