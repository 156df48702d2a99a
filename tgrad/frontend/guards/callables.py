"""The code that a call of a function, method, partial or module ends up in."""

from __future__ import annotations

import functools
import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from tgrad.frontend.guards.bytecode import user_line


def _code_of(fn: Any) -> tuple[CodeType | None, int]:
    """The code that a call of `fn` ends up in, and how many of its positional parameters are bound already."""
    bound = 0
    for _ in range(16):  # wrappers can form a cycle
        if type(fn) is MethodType:
            fn, bound = fn.__func__, bound + 1
        elif isinstance(fn, functools.partial):
            fn, bound = fn.func, bound + len(fn.args)
        elif inspect.getattr_static(fn, "__wrapped__", None) is not None:
            fn = fn.__wrapped__
        elif type(fn) is FunctionType:
            return fn.__code__, bound
        elif isinstance(fn, torch.nn.Module):
            fn = fn.forward
        elif callable(fn) and type(type(fn).__call__) is FunctionType:
            fn = fn.__call__
    return None, 0


def argument_names(fn: Any, count: int) -> list[str]:
    code, bound = _code_of(fn)
    names = list(code.co_varnames[bound : code.co_argcount][:count]) if code else []
    return names + [f"args[{index}]" for index in range(len(names), count)]


def definition_of(fn: Any) -> str:
    code, _ = _code_of(fn)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
