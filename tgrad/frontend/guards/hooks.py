"""Installs Python's profile hook, which shows calls, and its trace hook, which shows instructions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

Hook = Callable[[FrameType, Any, Any], object]


class Hooks:
    """The hooks of one watcher. The trace hook is left to a debugger or coverage tool that has it."""

    is_unreliable = False  # Python has left out instructions in this process, so they are no longer asked for

    def __init__(self) -> None:
        # It only turns tracing on: the profile hook picks the frames. Each watcher has its own, to tell it by.
        self._trace_hook: Any = self._ignore_call

    def _ignore_call(self, frame: FrameType, event: str, arg: object) -> None:
        return None

    def show_instructions(self) -> bool:
        return sys.gettrace() is self._trace_hook

    def take_trace_hook(self) -> bool:
        if sys.gettrace() is not None or Hooks.is_unreliable:
            return False
        sys._getframe().f_trace_opcodes = True  # Python 3.12 shows none unless some frame has asked beforehand
        sys.settrace(self._trace_hook)
        return True

    def release_trace_hook(self) -> None:
        if self.show_instructions():
            sys.settrace(None)


def suspend_trace_hook() -> Any:
    """Removes and returns the trace hook, if it is a watcher's. Any trace hook slows down all Python code."""
    hook = sys.gettrace()
    if type(getattr(hook, "__self__", None)) is not Hooks:
        return None
    sys.settrace(None)
    return hook


class Installed:
    """Installs a profile hook for a while. A class, since contextlib's frames would be watched."""

    def __init__(self, hooks: Hooks, profile_hook: Hook | None, refuse: Callable[[str], None]) -> None:
        self._hooks = hooks
        self._profile_hook = profile_hook
        self._refuse = refuse
        self._outer: list[tuple[Any, bool]] = []  # the previous profile hook, and whether the trace hook was taken

    def __enter__(self) -> None:
        self._outer.append((sys.getprofile(), self._profile_hook is not None and self._hooks.take_trace_hook()))
        sys.setprofile(self._profile_hook)

    def __exit__(self, *exception: object) -> None:
        hook, (outer, took_trace_hook) = sys.getprofile(), self._outer.pop()
        sys.setprofile(outer if callable(outer) else None)
        if took_trace_hook:
            self._hooks.release_trace_hook()
        if hook is not self._profile_hook:
            self._refuse("it replaces the profile hook that tgrad watches it with")
        if not callable(outer) and hasattr(outer, "enable"):
            outer.enable()  # before Python 3.12, cProfile's hook is a C function that only it can install
