"""`tgrad.jit`: the cache of traces, and the decision between a compiled and an eager call."""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, overload

import torch

from tgrad import torch_private
from tgrad.errors import EagerFallbackWarning, NotCompilable, Unsupported
from tgrad.frontend.guards import Guard, user_line
from tgrad.frontend.recorder import as_unsupported
from tgrad.frontend.trace import Tracer, active_tracer
from tgrad.ir.calls import ValueChanged
from tgrad.ir.elementwise import RequirementFailed
from tgrad.runtime.backends import Compiler, check_backend
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.first_call import check_first_call

F = TypeVar("F", bound=Callable[..., Any])
logger = logging.getLogger("tgrad")

KEPT_TRACES = 256
TRACES_FOR_VALUES = 8  # of one set of guards, told apart only by values read from tensors
_KEPT_REASONS = 100

switched_off: ContextVar[bool] = ContextVar("switched_off", default=False)
"""While set, jitted functions run as plain ones. The tools take their eager reference under it."""


class Options(NamedTuple):
    backend: str = "auto"
    strict: bool = False
    save_inputs: bool = True


@dataclass
class Stats:
    """What a jitted function has done so far."""

    traces: int = 0
    kernels_built: int = 0
    compiled_calls: int = 0
    eager_calls: int = 0
    retrace_reasons: list[str] = field(default_factory=list)
    eager_reasons: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        counts = f"{self.traces} traces, {self.kernels_built} kernels built, "
        lines = [f"{counts}{self.compiled_calls} compiled calls, {self.eager_calls} eager calls"]
        lines += [f"  retraced: {reason}" for reason in self.retrace_reasons]
        lines += [f"  eager ({count}x): {reason}" for reason, count in self.eager_reasons.items()]
        return "\n".join(lines)


class _Entry(NamedTuple):
    guard: Guard
    call: CompiledCall | Unsupported


class JitFunction:
    """What `jit` makes of a function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.options, self.stats = options, Stats()
        self.compiler = Compiler(name_of(fn), options.backend, options.strict)
        self._entries: list[_Entry] = []  # replaced, never changed, so that calls need no lock
        self._had_side_effect = False
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self.__wrapped__
        if switched_off.get():
            return fn(*args, **kwargs)
        if (context := torch_private.foreign_context()) is not None:
            if active_tracer.get() is not None:
                return fn(*args, **kwargs)  # becomes part of the outer trace
            return self._run_eagerly(Unsupported(f"it is called under {context}"), args, kwargs)
        value_misses: list[ValueChanged] = []
        entries = self._entries
        for entry in entries:
            if (outside := entry.guard.check(fn, args, kwargs)) is None:
                continue
            if isinstance(entry.call, Unsupported):
                return self._run_eagerly(entry.call, args, kwargs)
            try:
                output = entry.call(outside)
            except ValueChanged as miss:
                value_misses.append(miss)
                continue
            except RequirementFailed:
                return self._raise_as_eager_does(args, kwargs)
            except Unsupported as cause:
                return self._run_eagerly(cause, args, kwargs)
            if entry is not entries[0]:
                self._remember(entry)
            self.stats.compiled_calls += 1
            return output
        return self._trace(args, kwargs, value_misses)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], value_misses: list[ValueChanged]) -> Any:
        fn = self.__wrapped__
        if self._entries:
            reason = str(value_misses[0]) if value_misses else self._entries[0].guard.why_not(fn, args, kwargs)
            self.stats.retrace_reasons[:] = [*self.stats.retrace_reasons, reason][-_KEPT_REASONS:]
            logger.info("retracing %s: %s", self.compiler.name, reason)
        tracer = Tracer(fn, args, kwargs)
        output = tracer.run()
        self.stats.traces += 1
        if len(value_misses) >= TRACES_FOR_VALUES and tracer.failure is None:
            tracer.failure = Unsupported(
                f"its Python code depends on tensor values that keep changing: {value_misses[0]}"
            )
        if tracer.failure is None:
            try:
                call = CompiledCall(tracer.trace, self.compiler, save_inputs=self.options.save_inputs)
                call.inputs(tracer.outside)
                call.forward.prepare()
            except Exception as error:
                tracer.failure = as_unsupported(error)
        if tracer.failure is not None:
            self._keep_eager_result(tracer, tracer.failure)
            return output
        del output
        return self._run_first(tracer, call, args, kwargs)

    def _keep_eager_result(self, tracer: Tracer, cause: Unsupported) -> None:
        if not tracer.had_side_effect:
            self._remember(_Entry(tracer.watcher.guard([]), cause))
        elif self._had_side_effect:
            self._remember(_Entry(tracer.watcher.argument_guard(), cause))
        else:  # perhaps lazy set-up, which happens only once
            self._had_side_effect = True
            self.stats.eager_calls += 1
            self.stats.eager_reasons[f"on one call, {cause.cause}"] += 1
            return
        self._note_eager_call(cause)

    def _run_first(self, tracer: Tracer, call: CompiledCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard, outside, expected = tracer.watcher.guard(tracer.outside), tracer.outside, tracer.rewind()
        try:
            results = call.forward(call.inputs(outside))
            if not call.trace.random:
                check_first_call(call.trace.graph, call.inputs(outside), results, expected)
        except ValueChanged as miss:  # a random value, or one that rounding moved; the trace may still serve later
            self._remember(_Entry(guard, call))
            return self._run_eagerly(Unsupported(f"{miss} between the eager and the compiled run"), args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._remember(_Entry(guard, cause := as_unsupported(error)))
            return self._run_eagerly(cause, args, kwargs)
        self._had_side_effect = False
        self._remember(_Entry(guard, call))
        self.stats.compiled_calls += 1
        return call.finish(outside, results)

    def _remember(self, entry: _Entry) -> None:
        with self._lock:
            self._entries = [entry, *(other for other in self._entries if other is not entry)][:KEPT_TRACES]

    def _raise_as_eager_does(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A kernel met a bad index or divisor. Nothing has been written yet, so eager can start afresh."""
        self.stats.eager_calls += 1
        self.stats.eager_reasons["an index or a divisor was out of range"] += 1
        return self.__wrapped__(*args, **kwargs)

    def _run_eagerly(self, cause: Unsupported, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_eager_call(cause)
        return self.__wrapped__(*args, **kwargs)

    def _note_eager_call(self, cause: Unsupported) -> None:
        where, name = cause.where or _defined_at(self.__wrapped__), self.compiler.name
        if self.options.strict:
            raise NotCompilable(f"{where}: `{name}` cannot be compiled because {cause.cause}.") from cause.__cause__
        reason = f"{where}: {cause.cause}"
        if reason not in self.stats.eager_reasons:
            message = f"{where}: `{name}` runs eagerly because {cause.cause}.\n"
            advice = "Move that out of the function, or pass strict=True to make this an error."
            warnings.warn(message + advice, EagerFallbackWarning, stacklevel=_depth_of_caller())
        self.stats.eager_calls += 1
        self.stats.eager_reasons[reason] += 1

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        named: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            named = getattr(named, part, None)
        return self.__qualname__ if named is self else (JitFunction, (self.__wrapped__, self.options))  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<tgrad.jit of {self.__wrapped__!r}>"


class JitModule:
    """Mixed into a module's own class. The instance shares the original's `__dict__`, and so all of its state."""

    __slots__ = ()
    _tgrad_original: torch.nn.Module
    _tgrad_forward: JitFunction

    @property
    def forward(self) -> JitFunction:
        self._tgrad_forward.__wrapped__ = self._tgrad_original.forward
        return self._tgrad_forward

    def __reduce_ex__(self, protocol: object) -> Any:
        return _jit_module, (self._tgrad_original, self._tgrad_forward.options)


def _jit_module(module: torch.nn.Module, options: Options) -> torch.nn.Module:
    namespace = {"__slots__": ("_tgrad_original", "_tgrad_forward"), "__module__": type(module).__module__}
    jitted: torch.nn.Module = object.__new__(type(type(module).__name__, (JitModule, type(module)), namespace))
    forward = JitFunction(module.forward, options)
    forward.compiler.name = name_of(module)
    for name, value in (("__dict__", vars(module)), ("_tgrad_original", module), ("_tgrad_forward", forward)):
        object.__setattr__(jitted, name, value)
    return jitted


def _is_disabled() -> bool:
    return os.environ.get("TGRAD_DISABLE", "0") not in ("", "0")


def name_of(fn: Any) -> str:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    return "fn" if name == "<lambda>" else str(name)


def _defined_at(fn: Any) -> str:
    code = getattr(fn, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


def _depth_of_caller() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame, depth = frame.f_back, depth + 1
    return depth


def jit_function_of(fn: Any) -> JitFunction | None:
    """The JitFunction behind a jitted function, method or module."""
    found = fn.forward if isinstance(fn, torch.nn.Module) else fn
    found = getattr(found, "__func__", found)
    return found if isinstance(found, JitFunction) else None


def unwrap(fn: Any) -> Any:
    """The plain function, method or module behind a jitted one."""
    if isinstance(fn, JitModule):
        return fn._tgrad_original
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, JitFunction):
        return types.MethodType(fn.__func__.__wrapped__, fn.__self__)
    return fn.__wrapped__ if isinstance(fn, JitFunction) else fn


@overload
def jit(fn: F, /, *, backend: str = "auto", strict: bool = False, save_inputs: bool = True) -> F: ...
@overload
def jit(*, backend: str = "auto", strict: bool = False, save_inputs: bool = True) -> Callable[[F], F]: ...
def jit(fn: Any = None, /, *, backend: str = "auto", strict: bool = False, save_inputs: bool = True) -> Any:
    """Compiles a function, method or module, forward and backward, on its first call.

    Args:
        backend: "triton", "c" or "interpreter". "auto" takes Triton for GPU tensors and C for CPU tensors.
        strict: raise NotCompilable instead of warning and running eagerly.
        save_inputs: let the backward pass read the inputs. Pass False if they are changed in place before it runs.
    """
    check_backend(backend)
    if fn is None:
        return functools.partial(jit, backend=backend, strict=strict, save_inputs=save_inputs)
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"tgrad.jit takes a function, a method or a module instance, not {fn!r}")
    if _is_disabled():
        return fn
    wrap = _jit_module if isinstance(fn, torch.nn.Module) else JitFunction
    return wrap(unwrap(fn), Options(backend, strict, save_inputs))


def stats(jitted: Callable[..., Any]) -> Stats:
    """Counts of traces, kernels and calls, with the reason for each retrace and eager call."""
    function = jit_function_of(jitted)
    if function is None:
        if _is_disabled():
            return Stats()
        raise TypeError(f"tgrad.stats takes what tgrad.jit returned, not {jitted!r}")
    now = function.stats
    counts = (now.traces, function.compiler.kernels_built, now.compiled_calls, now.eager_calls)
    return Stats(*counts, list(now.retrace_reasons), Counter(now.eager_reasons))
