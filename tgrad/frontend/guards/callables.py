"""The code that a call of a function, method, partial or module ends up in."""

from __future__ import annotations

import functools
import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from tgrad.frontend.guards.bytecode import instructions, user_line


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


def unread_parameters(fn: Any) -> set[str]:
    """Those that the code of a plain function or method never names, like the `batch_idx` of many a training step."""
    function = fn.__func__ if type(fn) is MethodType else fn
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return set()
    code = function.__code__
    if not {"locals", "vars", "eval", "exec", "super"}.isdisjoint(code.co_names):
        return set()
    named = {op.argval for op in instructions(code) if isinstance(op.argval, str)}
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - named - set(code.co_cellvars)


def definition_of(fn: Any) -> str:
    code, _ = _code_of(fn)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()
