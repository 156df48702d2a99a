"""Catches the torch calls that read tensor values without going through the dispatcher."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.unseen import inspect_call

_OVERRIDE_TESTS = (torch.overrides.has_torch_function, torch.overrides.has_torch_function_unary,
                   torch.overrides.has_torch_function_variadic)  # fmt: skip
_DATA_POSITIONS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}


def _with_python_number(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], at: int
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Torch takes the scalars of newer NumPy releases through DLPack, which shows no literal to the recorder."""
    with torch_private.outside_modes():
        made = func(*args, **kwargs | {"device": "cpu"})
        number = made.item()
    return (*args[:at], number, *args[at + 1 :]), kwargs | {"dtype": made.dtype}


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
        name, cause, is_open = inspect_call(func, args, kwargs)
        if name == "__get__" and self._before_getter and self._recorder.checkpoint:
            self._before_getter(getattr(func.__self__, "__name__", ""), args[0], sys._getframe(1))  # type: ignore[attr-defined]
        if cause is not None:
            self._recorder.fail(cause)
        if name == "linalg_matrix_rank" and kwargs.get("out") is not None:
            self._recorder.fail(
                Unsupported("it calls matrix_rank with `out=`, which torch leaves unwritten in a trace")
            )
            with torch_private.outside_modes():
                return func(*args, **kwargs)
        at = _DATA_POSITIONS.get(name, len(args))
        if at < len(args) and issubclass(type(args[at]), np.number | np.bool_):
            args, kwargs = _with_python_number(func, args, kwargs, at)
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
