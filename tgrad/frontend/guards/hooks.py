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
        self._taker = 0  # the id of the frame within which it is installed

    def _ignore_call(self, frame: FrameType, event: str, arg: object) -> None:
        return None

    def show_instructions(self) -> bool:
        return sys.gettrace() is self._trace_hook

    def take_trace_hook(self, taker: FrameType) -> None:
        if sys.gettrace() is not None or Hooks.is_unreliable:
            return
        # Python 3.12 shows no instructions unless some frame has asked beforehand. This one never runs.
        (_ for _ in ()).gi_frame.f_trace_opcodes = True  # type: ignore[attr-defined]
        self._taker = id(taker)
        sys.settrace(self._trace_hook)

    def release_trace_hook(self) -> None:
        if self.show_instructions():
            frame: FrameType | None = sys._getframe()
            while frame is not None and id(frame) != self._taker:
                stop_asking_for_instructions(frame)
                frame = frame.f_back
            sys.settrace(None)


def stop_asking_for_instructions(frame: FrameType) -> None:
    """Python 3.12 crashes if a frame asks on a thread without a trace hook, while another thread has one.

    From 3.13 on the request is the whole code's, and has to stay.
    """
    if sys.version_info < (3, 13):
        frame.f_trace_opcodes = False


class Unwatched:
    """Removes the profile hook for a while, and the trace hook if it is a watcher's. Either slows down all Python code.

    On Python 3.12, code that has run under the trace hook alone would show no instructions once both are back.
    """

    def __enter__(self) -> None:
        profile_hook, trace_hook = sys.getprofile(), sys.gettrace()
        self._profile_hook = profile_hook if callable(profile_hook) else None  # before Python 3.12 cProfile's is not
        self._trace_hook = trace_hook if type(getattr(trace_hook, "__self__", None)) is Hooks else None
        if self._trace_hook is not None:
            sys.settrace(None)
        if self._profile_hook is not None:
            sys.setprofile(None)

    def __exit__(self, *exception: object) -> None:
        if self._profile_hook is not None:
            sys.setprofile(self._profile_hook)
        if self._trace_hook is not None:
            sys.settrace(self._trace_hook)


class Installed:
    """Installs a profile hook for a while. A class, since contextlib's frames would be watched.

    An interrupt can cut `__exit__` short, and `contextlib.closing` around it then finishes its work.
    """

    def __init__(self, hooks: Hooks, profile_hook: Hook, refuse: Callable[[str], None]) -> None:
        self._hooks = hooks
        self._profile_hook = profile_hook
        self._refuse = refuse
        self._outer: tuple[Any, bool] | None = None  # the previous profile hook, and whether it had the trace hook

    def __enter__(self) -> None:
        self._outer = sys.getprofile(), self._hooks.show_instructions()
        self._hooks.take_trace_hook(sys._getframe(1))
        sys.setprofile(self._profile_hook)

    def __exit__(self, *exception: object) -> None:
        hook = sys.getprofile()
        sys.setprofile(None)  # or it would watch `close`
        self.close()
        if hook is not self._profile_hook:
            self._refuse("it replaces the profile hook that tgrad watches it with")

    def close(self) -> None:
        """Safe to repeat."""
        if self._outer is None:
            return
        outer, had_trace_hook = self._outer
        sys.setprofile(outer if callable(outer) else None)
        if not had_trace_hook:
            self._hooks.release_trace_hook()
        if not callable(outer) and hasattr(outer, "enable"):
            outer.enable()  # before Python 3.12, cProfile's hook is a C function that only it can install
        self._outer = None
