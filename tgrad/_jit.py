"""`tgrad.jit` and `tgrad.stats`, on functions, methods and modules."""

from __future__ import annotations

import functools
import os
import types
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch

from tgrad._module import JitModule, jit_module
from tgrad.runtime.backends import check_backend
from tgrad.runtime.function import JitFunction, Options, name_of, switched_off
from tgrad.runtime.partial import Parts
from tgrad.runtime.stats import Stats
from tgrad.torch_private import outside_dynamo

__all__ = ["JitFunction", "Options", "Stats", "jit", "jit_function_of", "name_of", "stats", "switched_off", "unwrap"]

F = TypeVar("F", bound=Callable[..., Any])

_jit_module = jit_module  # older pickles name it


def _is_disabled() -> bool:
    return os.environ.get("TGRAD_DISABLE", "0") not in ("", "0")


def _check_budget(share: object) -> None:
    if share is None:
        return
    expected = "memory_budget is a share from 0 to 1 of what would otherwise be saved, such as 0.3"
    if isinstance(share, bool) or not isinstance(share, int | float):
        raise TypeError(f"{expected}, not {share!r}")
    if not 0 <= share <= 1:
        raise ValueError(f"{expected}, not {share!r}")


def jit_function_of(fn: Any) -> JitFunction | None:
    """The JitFunction behind a jitted function, method or module."""
    found = fn._tgrad_function if isinstance(fn, JitModule) else fn.forward if isinstance(fn, torch.nn.Module) else fn
    found = getattr(found, "__func__", found)
    return found if isinstance(found, JitFunction) else None


def unwrap(fn: Any) -> Any:
    """The plain function, method or module behind a jitted one. A module with an assigned `forward` stays as it is."""
    if isinstance(fn, JitModule):
        return unwrap(fn._tgrad_original) if fn._tgrad_assigned is None else fn
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, JitFunction):
        return types.MethodType(fn.__func__.__wrapped__, fn.__self__)
    return fn.__wrapped__ if isinstance(fn, JitFunction) else fn


@overload
def jit(
    fn: F,
    /,
    *,
    backend: str = "auto",
    strict: bool = False,
    save_inputs: bool = True,
    autotune: bool = False,
    dynamic: bool = True,
    memory_budget: float | None = None,
) -> F: ...
@overload
def jit(
    *,
    backend: str = "auto",
    strict: bool = False,
    save_inputs: bool = True,
    autotune: bool = False,
    dynamic: bool = True,
    memory_budget: float | None = None,
) -> Callable[[F], F]: ...
@outside_dynamo
def jit(
    fn: Any = None,
    /,
    *,
    backend: str = "auto",
    strict: bool = False,
    save_inputs: bool = True,
    autotune: bool = False,
    dynamic: bool = True,
    memory_budget: float | None = None,
) -> Any:
    """Compiles a function, method or module, forward and backward, on its first call.

    Args:
        backend: "triton", "c" or "interpreter". "auto" takes Triton for GPU tensors and C for CPU tensors.
        strict: raise NotCompilable instead of warning and running eagerly, whole or in part.
        save_inputs: let the backward pass read the inputs. Pass False if they are changed in place before it runs.
        autotune: time each large GPU kernel under several launch settings when it is built. Results are kept on disk.
        dynamic: make sizes and numbers symbolic once they are seen to change. If False, each value gets its own trace.
        memory_budget: save at most this share, from 0 to 1, of the usual bytes for backward, and recompute the rest.
    """
    check_backend(backend)
    _check_budget(memory_budget)
    options = Options(backend, strict, save_inputs, autotune, dynamic, memory_budget)
    if fn is None:
        return functools.partial(jit, **options._asdict())
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"tgrad.jit takes a function, a method or a module instance, not {fn!r}")
    if _is_disabled():
        return fn
    if isinstance(fn, staticmethod):
        return staticmethod(jit(fn.__func__, **options._asdict()))
    wrap = jit_module if isinstance(fn, torch.nn.Module) else JitFunction
    return wrap(unwrap(fn), options)


def _jit_functions_in(module: torch.nn.Module) -> Iterator[JitFunction]:
    """Those of a module and its submodules: a compiled `forward`, jitted methods and jitted attributes."""
    for each in module.modules():
        members = dict(ChainMap(vars(each), *map(vars, type(each).__mro__)))  # type: ignore[arg-type]
        if isinstance(each, JitModule):
            members["forward"] = each._tgrad_function
        for member in members.values():
            function = member.__func__ if type(member) in (types.MethodType, staticmethod, classmethod) else member
            if issubclass(type(function), JitFunction):
                yield function


@outside_dynamo
def stats(jitted: Callable[..., Any]) -> Stats:
    """Counts of traces, kernels and calls, with the reason for each retrace and eager call.

    For a module, jitted or not, they are summed over everything jitted in it.
    """
    found = _jit_functions_in(jitted) if isinstance(jitted, torch.nn.Module) else [jit_function_of(jitted)]
    functions = {id(function.stats): function for function in found if function is not None}
    if not functions and not _is_disabled():
        raise TypeError(f"tgrad.stats takes what tgrad.jit returned, or a module that contains it, not {jitted!r}")
    total = Stats()
    for function in functions.values():
        parts = list(function.parts.functions.values()) if isinstance(function.parts, Parts) else []
        total.traces += sum(each.stats.traces for each in (function, *parts))
        total.kernels_built += sum(each.compiler.kernels_built for each in (function, *parts))
        total.compiled_calls += function.stats.compiled_calls
        total.partial_calls += function.stats.partial_calls
        total.eager_calls += function.stats.eager_calls
        total.retrace_reasons += function.stats.retrace_reasons
        for part in parts:
            total.retrace_reasons += [f"in {part.compiler.name}: {reason}" for reason in part.stats.retrace_reasons]
        total.eager_reasons += function.stats.eager_reasons
    return total
