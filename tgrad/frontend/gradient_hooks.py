"""Follows the hooks that a call puts on its tensors, and that torch puts around a module with backward hooks.

A hook is not traced. Each call registers the like of it on the tensor of a cut, and autograd calls it there.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from tgrad import ir, torch_private
from tgrad.autodiff.differentiable import Cut, Derivation
from tgrad.errors import Unsupported
from tgrad.frontend.cuts import CutFinder, blank
from tgrad.frontend.guards import Watcher
from tgrad.frontend.history import nodes_behind
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.structure import Registration
from tgrad.frontend.undo import Undo
from tgrad.frontend.values import packed_type
from tgrad.ir import Node, TensorType
from tgrad.ir.markers import owner_of

_REGISTERS = torch.Tensor.register_hook.__code__
_NEW_HANDLE = RemovableHandle.__init__.__code__


class _Junction(NamedTuple):
    """The identity node that torch puts on a module's arguments or results, to hook their gradients together."""

    types: Sequence[TensorType]
    operands: Mapping[int, Node]  # those that require grad, by position
    outputs: Mapping[int, Node]


class _Hook(NamedTuple):
    handle: RemovableHandle
    table: Mapping[int, Any]  # that it is in, unless it has been removed
    autograd_node: Any
    target: torch.Tensor | Cut | _Junction
    viewed: Node | None  # for a view, its value then


def _through_junction(types: Sequence[TensorType], positions: Sequence[int], *operands: torch.Tensor) -> Any:
    given = dict(zip(positions, operands, strict=True))
    return torch_private.MODULE_JUNCTION.apply(*(given[at] if at in given else blank(x) for at, x in enumerate(types)))


def _with_zeros(cotangents: Sequence[Node | None], results: Sequence[Node], *_: object) -> list[Node]:
    return [ir.full_like(y, 0) if g is None else g for g, y in zip(cotangents, results, strict=True)]


def _register_on_node(tensor: torch.Tensor, hook: Any) -> Any:
    return (tensor.grad_fn or tensor.clone().grad_fn).register_hook(hook)  # type: ignore[union-attr]


class GradientHooks:
    def __init__(self, recorder: Recorder, watcher: Watcher, undo: Undo) -> None:
        self._recorder, self._watcher, self._undo = recorder, watcher, undo
        self.forget()

    def forget(self) -> None:
        self._hooks: list[_Hook] = []
        self._junctions: dict[Any, _Junction] = {}  # by the autograd node
        self._target: Any = None  # the tensor or junction's node that is about to get a hook
        self._retaining: list[torch.Tensor] = []  # from before the call
        self.count = 0  # of hooks and calls of `retain_grad` so far

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code is _REGISTERS:
            if self._target is None and frame.f_locals["self"].requires_grad:
                self._target = frame.f_locals["self"]
                self._watcher.skip(frame)
        elif event == "call" and frame.f_code is _NEW_HANDLE and self._target is not None:
            target, self._target, self.count = self._target, None, self.count + 1
            if not isinstance(target, torch.Tensor):
                self._watcher.skip(frame)
            self._recorder.attempt(self._add, target, frame.f_locals["self"], frame.f_locals["hooks_dict"])
        elif event == "call" and frame.f_code is torch_private.RUNS_ENGINE:
            self._recorder.attempt(self._check_are_visible)
        elif event == "c_call" and argument.__name__ in ("register_hook", "retain_grad"):
            if isinstance(owner := argument.__self__, torch.Tensor):
                self.count += 1
                self._retaining += [owner] if self._watcher.knows(owner) else []
                self._watcher.followed = argument
            elif isinstance(owner, torch.autograd.function.FunctionCtx) and owner in self._junctions:
                self._target, self._watcher.followed = owner, argument

    def _check_are_visible(self) -> None:
        """A backward pass inside the call is about to run the hooks, and nobody sees a call from C to C."""
        for hook in (each.table[each.handle.id] for each in self._registered):
            while isinstance(hook, functools.partial):
                hook = hook.func
            is_builtin = isinstance(hook, BuiltinFunctionType)
            if is_builtin and not hook.__qualname__.startswith("_VariableFunctionsClass."):
                raise Unsupported(f"it takes gradients through the hook {hook.__qualname__}, which is a builtin")

    def _add(self, owner: Any, handle: RemovableHandle, table: Mapping[int, Any]) -> None:
        if torch_private.in_transform():
            raise Unsupported("it registers a hook under torch.func")
        if not isinstance(owner, torch.Tensor):
            return self._hooks.append(_Hook(handle, table, owner, self._junctions[owner], None))
        memory = self._recorder.memory
        if self._watcher.knows(owner):
            self._undo.add(handle, handle.remove)
            return self._hooks.append(_Hook(handle, table, None, owner, None))
        if owner.grad_fn is None:
            raise Unsupported("it registers a hook on a leaf tensor that it makes")
        if memory.alias(owner).view_ops or owner.is_complex():  # the call will return it, with the views around it
            hook = _Hook(handle, table, None, owner, memory.alias(owner).cell.value)
        else:
            node = owner_of(memory.read(owner, differentiable=True))
            hook = _Hook(handle, table, owner.grad_fn, Cut(node, None, torch_private.saves_its_result(owner)), None)
        self._hooks.append(hook)

    def add_junction(self, autograd_node: Any, arguments: Sequence[Any], operands: Mapping[int, Node]) -> list[Node]:
        """Gives the values of its outputs that require grad."""
        if any(x.is_complex() for x in arguments):
            raise Unsupported("a module with a backward hook takes or returns a complex tensor")
        memory = self._recorder.memory
        before = [memory.named(x) for x in operands.values()]
        after = [memory.named(x) for x in ir.with_rule(before, before, _with_zeros)]
        nodes = (dict(zip(operands, each, strict=True)) for each in (before, after))
        self._junctions[autograd_node] = _Junction([packed_type(x) for x in arguments], *nodes)
        return after

    @property
    def _registered(self) -> list[_Hook]:
        return [hook for hook in self._hooks if hook.handle.id in hook.table]

    @property
    def changed_inputs(self) -> list[torch.Tensor]:
        """The tensors from before the call that it has given a hook, or told to retain their gradients."""
        targets = (hook.target for hook in self._hooks)
        return [x for x in (*targets, *self._retaining) if isinstance(x, torch.Tensor) and self._watcher.knows(x)]

    def registrations(self) -> list[Registration]:
        found = [Registration(torch.Tensor.retain_grad, x, (), None) for x in self._retaining]
        for handle, table, _, target, viewed in self._registered:
            if viewed is not None and self._recorder.memory.alias(target).cell.value is not viewed:  # type: ignore[arg-type]
                raise Unsupported("it registers a hook on a view or a complex tensor, and then changes that in place")
            register = _register_on_node if isinstance(target, _Junction) else torch.Tensor.register_hook
            tensor = target if isinstance(target, torch.Tensor) else None
            found.append(Registration(register, tensor, (table[handle.id],), handle))
        return found

    def add_cuts(self, finder: CutFinder, outputs: Sequence[torch.Tensor], since: int) -> list[int | None]:
        """For each registration without a tensor: where a call finds its cut. None if no gradient can get there."""
        hooks = [hook for hook in self._registered if not isinstance(hook.target, torch.Tensor)]
        reached = set(nodes_behind(outputs, since)) if hooks else set()
        places = []
        for hook in hooks:
            cut = self._add_cuts(finder, hook.target)
            if cut is None and hook.autograd_node in reached:
                raise Unsupported("it registers a hook on a tensor whose gradient tgrad finds to be always zero")
            places.append(None if cut is None else finder.as_result(cut))
        return places

    def _add_cuts(self, finder: CutFinder, target: Any) -> int | None:
        if isinstance(target, Cut):
            return finder.add(target) if finder.is_reached(target.node) else None
        if not any(map(finder.is_reached, target.outputs.values())):
            return None
        operands = [finder.as_operand(finder.add(Cut(x))) for x in target.operands.values()]
        derivation = Derivation(operands, functools.partial(_through_junction, target.types, list(target.operands)))
        return min(finder.add(Cut(x, derivation=derivation, output=at)) for at, x in target.outputs.items())
