"""Keeps `len(x)`, `int(x)`, `float(x)`, `type(x)` and `math.sqrt(n)` symbolic, though C would give plain results.

For the one instruction that loads such a function to call it, the module's globals hold a stand-in. Without the trace
hook, as under a debugger, the real functions run and fix the numbers that they are given.

A function under `lru_cache` gets a stand-in too, since the cache would hash its arguments.
"""

from __future__ import annotations

import dis
import functools
import itertools
import math
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from tgrad.errors import Unsupported
from tgrad.frontend.guards.caches import CACHED_FUNCTION
from tgrad.frontend.guards.changes import Change
from tgrad.frontend.guards.hooks import stop_asking_for_instructions
from tgrad.frontend.guards.values import is_value, same
from tgrad.frontend.symbolic.numbers import SizeWithProduct, TracedFloat, applied, at_present, is_traced, untraced
from tgrad.frontend.symbolic.tensors import SizedTensor
from tgrad.ir import size
from tgrad.ir.conditions import decide

_ABSENT = object()
_FLOAT_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan", "tanh", "fabs")


def _len(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.dim() and type(x).__len__ is torch.Tensor.__len__ else len(x)


def _converting(kind: type, convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if type(x) in (torch.Tensor, torch.nn.Parameter, SizedTensor) and x.numel() == 1 and not x.is_complex():
            return applied(convert, kind, x.item())
        return applied(convert, kind, x) if is_traced(x) else kind(*args, **kwargs)

    return stand_in


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1:
        (x,) = args
        if type(x) is SizedTensor:
            return torch.Tensor
        return type(at_present(x)) if is_traced(x) else torch.Size if type(x) is SizeWithProduct else type(x)
    name, bases, members = args
    return type(name, bases, {"__module__": sys._getframe(1).f_globals.get("__name__"), **members}, **kwargs)


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of floats it needs no condition. Of an int and a float, even the type depends on which wins."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < 2 or not all(type(x) in (float, TracedFloat) for x in args):
            return function(*args, **kwargs)
        return applied(functools.partial(size.real, function.__name__), function, *args)

    return stand_in


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(size.real, name) for name in _FLOAT_FUNCTIONS},
    "isnan": lambda x: not decide(x, "==", x),
    "isinf": lambda x: decide(abs(x), "==", math.inf),
    "isfinite": lambda x: decide(abs(x), "<", math.inf),
}
_MATH = {name: functools.partial(applied, function, getattr(math, name)) for name, function in _ON_NUMBERS.items()}


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    len: _len,
    type: _type,
    int: _converting(int, lambda x: size.rounded("trunc", x)),
    float: _converting(float, lambda x: x if type(x) is size.Real else size.real("float", x)),
    min: _extreme(min),
    max: _extreme(max),
    **{getattr(math, name): stand_in for name, stand_in in _MATH.items()},
}
_STAND_INS = {id(real): stand_in for real, stand_in in _FUNCTIONS.items()}
_NAMES = {real.__name__ for real in _FUNCTIONS}
_MATH_MODULE = types.SimpleNamespace(**vars(math) | _MATH)  # whole, since another thread may meet it


@functools.lru_cache(maxsize=4096)
def _loads(code: CodeType, cached: tuple[str, ...]) -> Mapping[int, tuple[str, bool]]:
    """By offset, each global that may be such a function, or the module that it is taken from, and which of the two."""
    loads: dict[int, tuple[str, bool]] = {}
    if _NAMES.isdisjoint(code.co_names) and not cached:
        return loads
    start, ops = None, []
    for op in dis.get_instructions(code):  # an instruction's event comes at its prefix
        start = op.offset if start is None else start
        if op.opname != "EXTENDED_ARG":
            ops.append((op, {start, op.offset}))
            start = None
    for (op, offsets), (following, _) in itertools.pairwise(ops):
        reads_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_called = bool((op.arg or 0) & 1) and not reads_attribute and op.argval in (*_NAMES, *cached)
        if op.opname == "LOAD_GLOBAL" and (is_called or (reads_attribute and following.argval in _MATH)):
            loads |= dict.fromkeys(offsets, (op.argval, reads_attribute))
    return loads


def _loads_in(frame: FrameType) -> Mapping[int, tuple[str, bool]]:
    code, scope = frame.f_code, frame.f_globals
    return _loads(code, tuple(name for name in code.co_names if type(scope.get(name)) is CACHED_FUNCTION))


def _are_same(before: Sequence[Change], after: Sequence[Change]) -> bool:
    return len(before) == len(after) and all(same(a.new, b.new) for a, b in zip(before, after, strict=True))


def _is_plain_data(x: Any) -> bool:
    if type(x) is dict:
        return _is_plain_data([*x.items()])
    return all(map(_is_plain_data, x)) if type(x) in (list, tuple) else is_value(x)


class StandIns:
    """`changes` tells what the run has changed in Python's state so far."""

    def __init__(self, changes: Callable[[], Sequence[Change]]) -> None:
        self._changes, self._pure = changes, set[Any]()
        self._replaced: tuple[dict[str, Any], str, Any] | None = None

    def follow(self, frame: FrameType) -> None:
        if loads := _loads_in(frame):
            frame.f_trace, frame.f_trace_lines = functools.partial(self._on_event, loads), False
            frame.f_trace_opcodes = True

    def _past_the_cache(self, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Where it only computes numbers from sizes, as einops does with shapes, that is done on the symbols."""
        if not size.symbols_in(untraced((args, [*kwargs.values()]))):
            return cached(*args, **kwargs)
        known = cached(*at_present(args), **at_present(kwargs))
        if known is not None and _is_plain_data(known):
            before = None if cached in self._pure else self._changes()
            found = cached.__wrapped__(*args, **kwargs)
            if before is not None and not _are_same(before, self._changes()):
                raise Unsupported(f"`{cached.__name__}` is under lru_cache, and changes Python's state")
            self._pure.add(cached)
            if at_present(found) == known:
                return found
        return cached(*args, **kwargs)

    def _on_event(self, loads: Mapping[int, tuple[str, bool]], frame: FrameType, event: str, argument: Any) -> Any:
        self.restore()
        if event == "return":
            frame.f_trace = None
            stop_asking_for_instructions(frame)
        elif event == "opcode" and (load := loads.get(frame.f_lasti)) is not None:
            (name, is_module), scope = load, frame.f_globals
            own = scope.get(name, _ABSENT)
            real = frame.f_builtins.get(name) if own is _ABSENT else own
            stand_in = (_MATH_MODULE if real is math else None) if is_module else _STAND_INS.get(id(real))
            if type(real) is CACHED_FUNCTION and not is_module:
                stand_in = functools.partial(self._past_the_cache, real)
            if stand_in is not None:
                self._replaced = scope, name, own
                scope[name] = stand_in

    def restore(self) -> None:
        if self._replaced is not None:
            scope, name, own = self._replaced
            if own is _ABSENT:
                scope.pop(name, None)
            else:
                scope[name] = own
            self._replaced = None
