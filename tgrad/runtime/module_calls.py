"""Puts another function in place of a module's `forward`, for the calls that one thread makes. No module is changed."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tgrad import torch_private
from tgrad.frontend.tracer import active_tracer

Forward = Callable[..., Any]
ForwardOf = Callable[[torch.nn.Module], Forward]


class _Thread(threading.local):
    forward_of: ForwardOf | None = None


_thread = _Thread()
_lock = threading.Lock()
_users: set[object] = set()  # one for each `redirecting` block that is running, in any thread


class _Redirect:
    """Stands in `nn.Module` where torch looks for a compiled call. To other threads it is None, as that usually is."""

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if is_dynamo_compiling() or (forward_of := _thread.forward_of) is None:
            return None
        if module is None or active_tracer.get() is not None:
            return None
        reader = sys._getframe(1).f_code
        if reader is torch_private.call_with_hooks.__code__:
            return forward_of(module)
        if reader is torch_private.MODULE_CALL and torch_private.has_usual_call(module):
            return MethodType(torch_private.call_with_hooks, module)
        return None


torch_private.skip_frames_in_dynamo(_Redirect.__get__)
_REDIRECT = _Redirect()


def call_with(forward_of: ForwardOf | None, fn: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` with another choice of forwards, or with None for the modules' own."""
    outer = _thread.forward_of
    try:
        _thread.forward_of = forward_of
        return fn(*args, **kwargs)
    finally:
        _thread.forward_of = outer


@contextlib.contextmanager
def redirecting() -> Iterator[None]:
    """`call_with` has its effect only inside this."""
    user = object()
    try:
        with _lock:
            _users.add(user)
            if len(_users) == 1:
                setattr(torch.nn.Module, torch_private.COMPILED_CALL, _REDIRECT)
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                setattr(torch.nn.Module, torch_private.COMPILED_CALL, None)
