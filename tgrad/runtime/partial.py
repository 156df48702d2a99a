"""Partial compilation: a function that cannot compile whole runs in Python, and the modules that it calls compile.

Each module's `forward` is a *part*: a jitted function of its own, which may in its turn run in Python.

A part draws random numbers with eager's own ops. So the code around it can replay it eagerly, as a reentrant checkpoint
does. Under saved-tensor hooks there are no parts, since a replay must also save the same tensors.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn

from tgrad import torch_private
from tgrad.frontend.guards import Author, file_author
from tgrad.frontend.tracer import Tracer
from tgrad.frontend.undo import fingerprint
from tgrad.runtime.backends import Compiler
from tgrad.runtime.module_calls import Forward, call_with, redirecting
from tgrad.runtime.stats import Stats

_FEWEST_OPS = 3  # with fewer, a compiled call costs more than fusion saves
_KEPT_PARTS = 256
_FIRST_TRACES = 4  # for a part's set-up and its sizes
_CALLS_FOR_A_TRACE = 32  # that need none, and so earn a part one more
_NAMES_SHOWN = 5


class Jitted(Protocol):
    """A JitFunction."""

    __wrapped__: Forward
    compiler: Compiler
    stats: Stats
    parts: Parts | Part

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclass
class _Known:
    """A module that has been called."""

    module: weakref.ref[nn.Module]
    first_call: int  # the number of the function's call
    is_too_small: bool = False
    function: Jitted | None = None


class _Call:
    """One call of the function that the user jitted."""

    def __init__(self, whole: Parts, number: int) -> None:
        self.whole, self.number, self.has_compiled = whole, number, False

    def forward_of(self, module: nn.Module) -> Forward:
        forward = module.forward
        if torch_private.has_hooks_on_last_op(module):  # so that op has to be eager's
            return functools.partial(call_with, None, forward)
        function = self.whole.function_for(module, forward, self.number)
        return forward if function is None else functools.partial(self._run, function, module)

    def _run(self, function: Jitted, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        part, stats = function.parts, function.stats
        assert isinstance(part, Part)
        compiled_calls, outer = stats.compiled_calls, _running.call
        part.enter(self.number)
        try:
            _running.call = self
            return call_with(None, function, module, *args, **kwargs)
        finally:
            _running.call = outer
            self.has_compiled |= stats.compiled_calls != compiled_calls


class _Running(threading.local):
    call: _Call | None = None  # whose part this thread is in


_running = _Running()


class Parts:
    """The parts of a function that the user jitted."""

    def __init__(self, jit: Callable[[Forward], Jitted], stats: Stats) -> None:
        self.functions: dict[Hashable, Jitted] = {}
        self._jit, self._stats = jit, stats
        self._known: dict[int, _Known] = {}
        self._names: list[str] = []  # of the largest modules that the last trace called
        self._calls = 0
        self._mixes_draws = False

    def allows_trace(self) -> bool:
        return True

    @contextlib.contextmanager
    def tracing(self, tracer: Tracer) -> Iterator[None]:
        with self.learning_from(tracer):
            yield
        self._names = [_name(module, tracer) for module in _outermost(filter(_may_pay, tracer.modules.values()))]

    @contextlib.contextmanager
    def learning_from(self, tracer: Tracer) -> Iterator[None]:
        generators = [torch.default_generator, *torch.cuda.default_generators]
        before = fingerprint(generators)
        yield
        # A jitted function draws other numbers on its own than inside a part, and a replay could not tell which it did.
        self._mixes_draws |= tracer.calls_jitted and fingerprint(generators) != before
        for module in filter(_may_pay, tracer.modules.values()):
            self._know(module, self._calls)

    def named(self) -> str:
        """For a warning: the modules that a call made now would compile. Empty if there are none."""
        if not self._are_allowed():
            return ""
        names = list(dict.fromkeys(self._names))
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return ", ".join(names[:_NAMES_SHOWN]) + rest

    def run(self, fn: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the Python of a call that has been counted as eager."""
        self._calls = number = self._calls + 1
        # A function that has called no module is looked at ever more seldom, in case another branch does.
        if not (self._known or number.bit_count() == 1) or not self._are_allowed():
            return call_with(None, fn, *args, **kwargs)
        call = _Call(self, number)
        try:
            with redirecting():
                return call_with(call.forward_of, fn, *args, **kwargs)
        finally:
            if call.has_compiled:
                self._stats.eager_calls -= 1
                self._stats.partial_calls += 1

    def function_for(self, module: nn.Module, forward: Forward, call: int) -> Jitted | None:
        """None if the module's own `forward` is to run."""
        is_method = type(forward) is MethodType and forward.__self__ is module
        plain = getattr(forward, "__func__", None)
        if not (is_method and type(plain) is FunctionType and _may_pay(module) and self._are_allowed()):
            return None
        known = self._know(module, call)
        if known.is_too_small or known.first_call >= call:  # it may be made anew on each call
            return None
        if known.function is None or known.function.__wrapped__ is not plain:
            known.function = self._shared_function(module, plain)
        return known.function

    def leave_out(self, module: nn.Module) -> None:
        self._know(module, self._calls).is_too_small = True

    def _are_allowed(self) -> bool:
        return not (self._mixes_draws or torch_private.has_saved_tensor_hooks() or torch_private.foreign_context())

    def _know(self, module: nn.Module, call: int) -> _Known:
        known, key = self._known, id(module)
        if (found := known.get(key)) is None or found.module() is not module:
            found = known[key] = _Known(weakref.ref(module, lambda _: known.pop(key, None)), call)
        return found

    def _shared_function(self, module: nn.Module, forward: Forward) -> Jitted | None:
        """Layers that are built alike share one, and so can share its traces."""
        key = (forward, *map(type, module.modules()))
        if key not in self.functions and len(self.functions) < _KEPT_PARTS:
            function = self._jit(forward)
            function.compiler.name, function.parts = type(module).__name__, Part(self)
            self.functions[key] = function
        return self.functions.get(key)


class Part:
    """What a module's `forward` has in place of `Parts`."""

    def __init__(self, whole: Parts) -> None:
        self._whole = whole
        self._calls = self._misses = self._tracing_calls = 0  # each counts calls of the whole function
        self._last_call = self._last_miss = self._last_tracing_call = 0

    def named(self) -> str:
        return ""

    def enter(self, call: int) -> None:
        self._calls += call != self._last_call
        self._last_call = call

    def allows_trace(self) -> bool:
        """A trace that serves only the call which made it does not pay, however often that call uses it."""
        call = self._last_call
        self._misses += call != self._last_miss
        self._last_miss = call
        if call != self._last_tracing_call:
            earned = self._calls.bit_length() + (self._calls - self._misses) // _CALLS_FOR_A_TRACE
            if self._tracing_calls >= _FIRST_TRACES + earned:
                return False
            self._tracing_calls, self._last_tracing_call = self._tracing_calls + 1, call
        return True

    @contextlib.contextmanager
    def tracing(self, tracer: Tracer) -> Iterator[None]:
        tracer.recorder.draws.in_kernels = False
        with self._whole.learning_from(tracer):
            yield
        if tracer.failure is None and tracer.recorder.ops.total < _FEWEST_OPS:
            if not torch_private.has_submodules(module := tracer.args[0]):
                self._whole.leave_out(module)
            tracer.refuse("it is too small to gain from fusion")

    def run(self, fn: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = _running.call
        return call_with(call.forward_of if call else None, fn, *args, **kwargs)


def _may_pay(module: nn.Module) -> bool:
    """One of torch's own layers is one op, or close to it."""
    if torch_private.has_submodules(module):
        return True
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    return code is not None and file_author(code.co_filename) is Author.USER


def _outermost(modules: Iterable[nn.Module]) -> Sequence[nn.Module]:
    found, inside = [], set[int]()
    for module in modules:
        if id(module) not in inside:
            found.append(module)
            inside.update(map(id, module.modules()))
    return found


def _name(module: nn.Module, tracer: Tracer) -> str:
    kind = type(module).__name__
    if not tracer.watcher.knows(module):
        return kind
    path = tracer.watcher.name_of(module).replace("._modules['", ".").replace("']", "")
    return f"`{path}` ({kind})"
