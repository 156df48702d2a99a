"""`tgrad.jit` and `tgrad.stats`, on functions, methods and modules."""

from __future__ import annotations

import copy
import functools
import os
import types
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from tgrad.runtime.backends import check_backend
from tgrad.runtime.function import JitFunction, Options, Stats, name_of, switched_off

__all__ = ["JitFunction", "Options", "Stats", "jit", "jit_function_of", "name_of", "stats", "switched_off", "unwrap"]

F = TypeVar("F", bound=Callable[..., Any])


class JitModule:
    """Mixed into a module's own class. The instance shares the original's `__dict__`, and so all of its state."""

    __slots__ = ()
    _tgrad_original: torch.nn.Module
    _tgrad_forward: JitFunction
    _tgrad_assigned: Callable[..., Any] | None  # a wrapper of `forward`, such as a training library installs

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in slicing a Sequential, makes a plain module."""
        return cls.__mro__[cls.__mro__.index(JitModule) + 1](*args, **kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        function = self._tgrad_forward
        function.__wrapped__ = self._tgrad_original.forward
        return self._tgrad_assigned or function

    @forward.setter
    def forward(self, wrapper: Callable[..., Any]) -> None:
        self._tgrad_assigned = wrapper

    def __reduce_ex__(self, protocol: object) -> Any:
        return _jit_module, (self._tgrad_original, self._tgrad_forward.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Module:
        return _jit_module(copy.deepcopy(self._tgrad_original, memo), self._tgrad_forward.options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(value, JitModule):  # a lazy module has found its sizes
            self._tgrad_original.__class__ = value
        else:
            super().__setattr__(name, value)


def _jit_module(module: torch.nn.Module, options: Options) -> torch.nn.Module:
    forward = JitFunction(module.forward, options)
    forward.compiler.name = name_of(module)
    slots = {"_tgrad_original": module, "_tgrad_forward": forward, "_tgrad_assigned": None}
    namespace = {"__slots__": tuple(slots), "__module__": type(module).__module__}
    jitted: torch.nn.Module = object.__new__(type(type(module).__name__, (JitModule, type(module)), namespace))
    for name, value in {"__dict__": vars(module), **slots}.items():
        object.__setattr__(jitted, name, value)
    return jitted


def _is_disabled() -> bool:
    return os.environ.get("TGRAD_DISABLE", "0") not in ("", "0")


def jit_function_of(fn: Any) -> JitFunction | None:
    """The JitFunction behind a jitted function, method or module."""
    found = fn._tgrad_forward if isinstance(fn, JitModule) else fn.forward if isinstance(fn, torch.nn.Module) else fn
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
def jit(
    fn: F, /, *, backend: str = "auto", strict: bool = False, save_inputs: bool = True, autotune: bool = False
) -> F: ...
@overload
def jit(
    *, backend: str = "auto", strict: bool = False, save_inputs: bool = True, autotune: bool = False
) -> Callable[[F], F]: ...
def jit(
    fn: Any = None, /, *, backend: str = "auto", strict: bool = False, save_inputs: bool = True, autotune: bool = False
) -> Any:
    """Compiles a function, method or module, forward and backward, on its first call.

    Args:
        backend: "triton", "c" or "interpreter". "auto" takes Triton for GPU tensors and C for CPU tensors.
        strict: raise NotCompilable instead of warning and running eagerly.
        save_inputs: let the backward pass read the inputs. Pass False if they are changed in place before it runs.
        autotune: time each large GPU kernel under several launch settings when it is built. Results are kept on disk.
    """
    check_backend(backend)
    options = Options(backend, strict, save_inputs, autotune)
    if fn is None:
        return functools.partial(jit, **options._asdict())
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"tgrad.jit takes a function, a method or a module instance, not {fn!r}")
    if _is_disabled():
        return fn
    if isinstance(fn, staticmethod):
        return staticmethod(jit(fn.__func__, **options._asdict()))
    wrap = _jit_module if isinstance(fn, torch.nn.Module) else JitFunction
    return wrap(unwrap(fn), options)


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
