"""Catches the torch calls that read tensor values without going through the dispatcher."""

from __future__ import annotations

import enum
import sys
from collections import UserList, deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.guards.values import is_value
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.unseen import composite_reads_values

_OVERRIDE_TESTS = (torch.overrides.has_torch_function, torch.overrides.has_torch_function_unary,
                   torch.overrides.has_torch_function_variadic)  # fmt: skip
# A short cut that matters, since every call made here is an event for the watcher.
_HIDE_NOTHING = {torch.Tensor, torch.nn.Parameter, int, float, bool, type(None), torch.dtype}
_HOLD_NO_TENSOR = (int, float, str, slice, enum.Enum, type, FunctionType, BuiltinFunctionType, torch.Generator)


def _hides_data(value: Any, *, in_list: bool = False) -> bool:
    """Whether torch might read numbers out of `value` that are not Python's own. Any unknown object may hold some."""
    if UserList in type(value).__mro__:  # `isinstance` would run code of `abc`, for the watcher to follow
        value = value.data
    if isinstance(value, list | tuple | deque):
        return any(_hides_data(item, in_list=True) for item in value)
    if isinstance(value, torch.Tensor):
        return in_list
    return not (is_value(value) or isinstance(value, _HOLD_NO_TENSOR))


class BlindSpots(TorchFunctionMode):
    """`torch.tensor([x[0]])` reaches the recorder as a literal. Here its arguments can still be seen."""

    def __init__(self, recorder: Recorder, before_getter: Callable[..., None] | None = None) -> None:
        self._recorder, self._before_getter = recorder, before_getter
        self._hidden = False
        recorder.accepts_literals = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__" and self._before_getter and self._recorder.checkpoint:
            self._before_getter(getattr(func.__self__, "__name__", ""), args[0], sys._getframe(1))  # type: ignore[attr-defined]
        second = args[1] if len(args) > 1 else None
        if (cause := composite_reads_values(name, args, kwargs)) is not None:
            self._recorder.fail(cause)
        if name == "linalg_matrix_rank" and kwargs.get("out") is not None:
            self._recorder.fail(
                Unsupported("it calls matrix_rank with `out=`, which torch leaves unwritten in a trace")
            )
            with torch_private.outside_modes():
                return func(*args, **kwargs)
        data = [*args, *kwargs.values()]
        if name in ("__getitem__", "__setitem__") and isinstance(second, tuple):
            data[1:2] = second
        is_open = _HIDE_NOTHING.issuperset(map(type, data)) or not any(map(_hides_data, data))
        previous, self._recorder.accepts_literals = self._recorder.accepts_literals, is_open
        try:
            return func(*args, **kwargs)
        finally:
            self._recorder.accepts_literals = previous

    def __exit__(self, *exception: object) -> None:
        if not self._hidden:  # it is only after an interrupt, or `step_aside`
            super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def step_aside(self) -> bool:
        """Leaves the stack of modes for good, if it is on top."""
        self._hidden = self._hidden or torch_private.pop_function_mode(self)
        return self._hidden

    def on_event(self, event: str, function: Any) -> None:
        """Steps aside while torch asks whether any mode is on, so that eager takes the paths that it always takes."""
        if event == "c_call" and function in _OVERRIDE_TESTS:
            self._hidden = torch_private.pop_function_mode(self)
        elif self._hidden and event in ("c_return", "c_exception"):
            self._hidden = False
            torch_private.push_function_mode(self)
