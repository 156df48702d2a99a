"""Follows `autograd.Function`s: the forward is recorded as any code is, and the backward becomes its derivative."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.library import transferred
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.values import convert, pack, unpack
from tgrad.ir import Node

Operands = dict[int, tuple[Node, torch.dtype]]  # the arguments that need a gradient, by position


@dataclass(frozen=True, eq=False)
class _RecordedBackward:
    """A rule whose operands are the Function's differentiable arguments, then the values that `backward` captured."""

    cotangents: Sequence[Node]
    results: Sequence[Node]
    captured: Sequence[Node]
    gradients: Sequence[Node | None]

    def __call__(
        self, cotangents: Sequence[Node | None], results: Sequence[Node], operands: Sequence[Node], _: Sequence[bool]
    ) -> list[Node | None]:
        given = [ir.full_like(y, 0) if g is None else g for g, y in zip(cotangents, results, strict=True)]
        old, new = (
            [*self.cotangents, *self.results, *self.captured],
            [*given, *results, *operands[len(self.gradients) :]],
        )
        replaced = dict(zip(old, new, strict=True))
        built = [None if g is None else ir.rebuild([g], replaced)[0] for g in self.gradients]
        return built + [None] * len(self.captured)


def _not_twice(cotangents: Sequence[Node], *_: Any) -> list[Node]:
    raise Unsupported("it differentiates twice a Function marked once_differentiable")


@dataclass
class _Application:
    function: Any
    recorded: bool  # grad mode was on
    frame: FrameType | None = None
    arguments: Sequence[Any] = ()
    operands: Operands = field(default_factory=dict)
    returned: Sequence[Any] = ()


def _is_apply(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply"


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, _, values = inspect.getargvalues(frame)
    return [*(values[name] for name in names[: frame.f_code.co_argcount]), *(values[rest] if rest else ())]


class FunctionFollower:
    """Listens to profile events: `apply` is a C call, and inside it `forward` has a frame."""

    def __init__(self, recorder: Recorder, reach: Callable[[object], None]) -> None:
        self._recorder, self._reach = recorder, reach
        self._stack: list[_Application] = []

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        current = self._stack[-1] if self._stack else None
        if event == "call":
            if (
                current
                and current.frame is None
                and frame.f_code is getattr(current.function.forward, "__code__", None)
            ):
                self._recorder.attempt(self._enter, current, frame)
            elif frame.f_code.co_name in ("forward", "setup_context"):
                self._recorder.attempt(self._check_was_announced, current, frame)
        elif event == "return":
            if current and current.frame is frame and current.operands:
                current.returned = argument if isinstance(argument, tuple) else (argument,)
                self._recorder.new_views = []
        elif _is_apply(argument):
            if event == "c_call":
                self._stack.append(_Application(argument.__self__, torch.is_grad_enabled()))
            elif self._stack.pop().operands and current and event == "c_return":
                self._recorder.attempt(self._leave, current)

    def _check_was_announced(self, current: _Application | None, frame: FrameType) -> None:
        context = next(iter(_arguments(frame)), None)
        if isinstance(context, FunctionCtx) and (current is None or current.frame is None):
            raise Unsupported("it applies a custom Function from C code, such as map() or functools.partial")

    def _enter(self, application: _Application, frame: FrameType) -> None:
        application.frame = frame
        application.arguments = [x for x in _arguments(frame) if not isinstance(x, FunctionCtx)]
        application.operands = {
            at: (self._recorder.memory.read(x, differentiable=True), x.dtype)
            for at, x in enumerate(application.arguments)
            if application.recorded and isinstance(x, torch.Tensor) and x.requires_grad
        }
        if application.operands:
            if torch_private.has_saved_tensor_hooks() or torch_private.in_transform():
                raise Unsupported("it applies a custom Function under a checkpoint or under torch.func")
            self._reach(application.function)

    def _outputs(self, application: _Application) -> list[Any]:
        """Autograd returns an argument that `forward` passed through as a new view of it."""
        views, self._recorder.new_views = self._recorder.new_views or [], None
        outputs = []
        for y in application.returned:
            passed = [at for at, (source, _) in enumerate(views) if source is y]
            outputs.append(views.pop(passed[0])[1] if passed and any(y is x for x in application.arguments) else y)
        return outputs

    def _leave(self, application: _Application) -> None:
        memory, function, operands = self._recorder.memory, application.function, application.operands
        returned = self._outputs(application)
        outputs = {at: y for at, y in enumerate(returned) if isinstance(y, torch.Tensor) and y.requires_grad}
        if not outputs:
            return
        values = [memory.read(y, differentiable=False) for y in outputs.values()]
        stand_ins = [ir.placeholder_like("result", value, tracked=True) for value in values]
        for y, stand_in in zip(outputs.values(), stand_ins, strict=True):
            self._rebind(y, stand_in)
        seeds = [torch.ones_like(y).requires_grad_(y.requires_grad) if torch.is_tensor(y) else None for y in returned]
        cotangents = [ir.placeholder_like("cotangent", value, tracked=True) for value in values]
        for at, seed in enumerate(seeds):
            if seed is not None:
                zeros = ir.full_like(memory.read(seed, differentiable=False), 0)
                memory.bind(seed, dict(zip(outputs, cotangents, strict=True)).get(at, zeros), external=True)

        context = next(iter(outputs.values())).grad_fn
        gradients = self._gradients(function, context, seeds, operands)
        found = [g for g in gradients if g is not None]
        captured = _captured(found, {*cotangents, *stand_ins})
        rule = _RecordedBackward(cotangents, stand_ins, captured, gradients)
        results = ir.with_rule(values, [*(node for node, _ in operands.values()), *captured], rule)
        for y, value in zip(outputs.values(), results, strict=True):
            self._rebind(y, value)

    def _rebind(self, output: torch.Tensor, value: Node) -> None:
        """Gives an output, and what autograd saved of it, the Function's value and history."""
        memory = self._recorder.memory
        alias = memory.alias(output)
        if alias.cell.source is output:
            raise Unsupported("a custom Function changes one of the call's inputs in place")
        if alias.steps or torch_private.is_view(output):
            alias.cell.frozen = memory.bind(output, value).frozen = True
        else:
            alias.cell.value = alias.history.owner = value
            for history in alias.cell.detached:
                history.detached_from = value

    def _gradients(
        self, function: Any, context: Any, seeds: Sequence[torch.Tensor | None], operands: Operands
    ) -> list[Node | None]:
        recorder = self._recorder
        once = getattr(function.backward, "__code__", None) is _ONCE_DIFFERENTIABLE
        state, checks, random = dict(vars(context)), len(recorder.checks), recorder.random
        recorder.random = False
        try:
            with torch.set_grad_enabled(not once), torch_private.without_autocast(), recorder.memory.read_only():
                found = sys.call_tracing(context.apply, tuple(seeds))
        except Exception as error:
            raise Unsupported(f"tgrad cannot record {function.__name__}.backward ({error})") from error
        finally:
            vars(context).update(state)
        if recorder.random or len(recorder.checks) > checks:
            raise Unsupported(f"{function.__name__}.backward draws random numbers or reads values from tensors")
        recorder.random = random
        found = found if isinstance(found, tuple) else (found,)
        gradients: list[Node | None] = []
        for at, (operand, dtype) in operands.items():
            gradient = None if found[at] is None else self._fitted(found[at], operand, dtype)
            if once and gradient is not None:
                (gradient,) = ir.with_rule([gradient], [operand], _not_twice)
            gradients.append(gradient)
        return gradients

    def _fitted(self, gradient: torch.Tensor, operand: Node, dtype: torch.dtype) -> Node:
        """Autograd converts a gradient to its argument's dtype, and sums it to that argument's shape."""
        value = pack(convert(unpack(self._recorder.memory.read(gradient), gradient.dtype), dtype))
        shape = (1,) * (value.ndim - operand.ndim) + operand.shape
        value = ir.reduce_sum(value, [axis for axis, size in enumerate(shape) if size == 1])
        if value.shape != shape:
            raise Unsupported("a custom Function returns a gradient of the wrong shape")
        return transferred(ir.reshape(value, operand.shape), operand.device)


_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(lambda: None).__code__


def _captured(gradients: Sequence[Node], own: set[Node]) -> list[Node]:
    """The values from outside `backward` that the gradients read."""
    earlier = _Before(min(node.serial for node in own))
    nodes = ir.ancestors(gradients, earlier)
    return [x for x in nodes if x in earlier or (x.op.kind is ir.Kind.INPUT and x not in own)]


@dataclass(frozen=True)
class _Before:
    serial: int

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.serial < self.serial
