"""The convention that the tools share: `(fn, inputs, *, kwargs=None)`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tgrad._jit import Options, jit_function_of, name_of, unwrap
from tgrad.errors import NotCompilable
from tgrad.frontend.trace import Trace, Tracer


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def options_of(fn: Callable[..., Any]) -> Options:
    jitted = jit_function_of(fn)
    return jitted.options if jitted else Options()


def traced(fn: Callable[..., Any], inputs: Any, kwargs: Mapping[str, Any] | None) -> Trace:
    """Runs the function once, and leaves its tensors and the random generators as they were."""
    if not callable(fn):
        raise TypeError(f"expected a function or a module, not {fn!r}")
    for may_retry in (True, False):  # lazy set-up happens only once
        tracer = Tracer(unwrap(fn), as_arguments(inputs), dict(kwargs or {}))
        tracer.run()
        if tracer.failure is None:
            tracer.rewind()
            return tracer.trace
        if not (may_retry and tracer.had_side_effect):
            break
    where = f"{tracer.failure.where}: " if tracer.failure.where else ""
    raise NotCompilable(f"{where}`{name_of(unwrap(fn))}` cannot be compiled because {tracer.failure.cause}.")
