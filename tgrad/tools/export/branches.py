"""Finds Python code that decides something by the leading dimension, as `if len(x) == 32` does.

A trace shows only the side that its own size takes. So the function is run at a few sizes with numbers that log each
comparison. One that leans the same way at the smallest size and at the largest does so at all sizes between them.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tgrad._jit import name_of
from tgrad.errors import Unsupported
from tgrad.frontend.guards import user_line
from tgrad.tools.calling import Invocation, eagerly
from tgrad.tools.export.probing import on_meta
from tgrad.tools.snapshot import Snapshot

_log: ContextVar[list[tuple[str, object]] | None] = ContextVar("_log", default=None)
_len = builtins.len
_READ_SIZES = {"shape", "size", "numel", "nelement", "stride", "nbytes"}


def _note(outcome: object) -> None:
    if (log := _log.get()) is not None:
        log.append((user_line(), outcome))


class _Int(int):
    """A size, or a number computed from one."""


class _Float(float):
    """A number computed from a size."""


def _plain(x: Any) -> Any:
    """The built-in number behind a logging one. `int(x)` and `float(x)` could themselves be logged."""
    if isinstance(x, _Int):
        return int.__add__(x, 0)
    return float.__add__(x, 0.0) if isinstance(x, _Float) else x


def _logging(x: Any) -> Any:
    if type(x) in (tuple, torch.Size):
        return type(x)(map(_logging, x))
    return _Int(x) if type(x) is int else _Float(x) if type(x) is float else x


def _method(name: str, op: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(x, int | float) for x in operands):
            return NotImplemented
        values = [_plain(x) for x in (operands[::-1] if reflected else operands)]
        result = op(*values)
        a, b = values[0], values[1] if _len(values) > 1 else 0
        if name in _COMPARISONS:
            _note((a > b) - (a < b))  # the sign of a - b
        elif name in _DIVISIONS:
            _note(a % b)
        elif name in _IRREGULAR or (name in _CONVERSIONS and _caller_compares()):
            _note(a)
        return result if name in (*_CONVERSIONS, "hash") else _logging(result)

    return method


def _caller_compares() -> bool:
    """`int(n)` and `math.sqrt(n)` give plain numbers, whose comparisons go unlogged."""
    code = sys._getframe(2).f_code
    return any(step.opname in ("COMPARE_OP", "CONTAINS_OP") for step in dis.get_instructions(code))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "neg", "pos")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "abs")
_DIVISIONS = ("floordiv", "mod", "divmod")
_IRREGULAR = ("and", "or", "xor", "lshift", "rshift", "round", "hash")
_CONVERSIONS = ("int", "float")
for _name in (*_ARITHMETIC, *_COMPARISONS, *_DIVISIONS, *_IRREGULAR, *_CONVERSIONS):
    _op = getattr(builtins, _name, None) or getattr(operator, f"__{_name}__")
    for _kind in (_Int, _Float):
        setattr(_kind, f"__{_name}__", _method(_name, _op))
        if hasattr(int, f"__r{_name}__"):
            setattr(_kind, f"__r{_name}__", _method(_name, _op, reflected=True))


class _LoggingSizes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        token = _log.set(None)  # what an op does with a size is in the trace
        try:
            result = function(*args, **kwargs or {})
        finally:
            _log.reset(token)
        named = function.__self__ if name_of(function) == "__get__" else function
        return _logging(result) if name_of(named) in _READ_SIZES else result


def _logging_len(x: Any) -> int:
    length: int = _len(x)
    return _Int(length) if isinstance(x, Tensor) and _log.get() is not None else length


@contextlib.contextmanager
def _logged() -> Iterator[list[tuple[str, object]]]:
    """`len` itself is replaced meanwhile, because it turns whatever `__len__` returns into a plain int."""
    log: list[tuple[str, object]] = []
    token, builtins.len = _log.set(log), _logging_len
    try:
        with _LoggingSizes():
            yield log
    finally:
        builtins.len = _len
        _log.reset(token)


def check_branches(call: Invocation, free: Collection[str], sizes: Sequence[int]) -> None:
    logs, generators = [], Snapshot()
    for size in sizes:
        with on_meta(call, free, size) as meta, eagerly(), _logged() as log:
            try:
                meta.run()
            except Exception as error:
                raise Unsupported(f"it fails with {size} rows ({str(error).splitlines()[0]})") from error
            finally:
                generators.restore()
        logs.append([*log, ("", None)])
    for entries in zip(*logs, strict=False):
        if len(set(entries)) > 1:
            where = next(line for line, _ in entries if line)
            raise Unsupported(f"its Python code decides by the leading dimension, at {where}")
