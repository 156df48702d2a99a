"""Keeps TRITON_INTERPRET from affecting tgrad's kernels, while the user's own kernels still obey it.

With that variable set, `triton.jit` makes functions that neither the compiler nor tgrad's emulation can use. If it was
set when Triton was imported, `tl.sum` and the rest of Triton's own library are such functions too.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from tgrad.kernels.triton.private.patching import TRITON_LOCK, patched

_was_switched_off = threading.Event()


def is_in_use() -> bool:
    """Also true while this or another thread has switched the mode off."""
    return _is_on() or _was_switched_off.is_set()


def _is_on() -> bool:
    return bool(triton.knobs.runtime.interpret) or not isinstance(tl.sum, JITFunction)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Inside, Triton is as it would be had the variable never been set. Other threads wait their turn."""
    with TRITON_LOCK, contextlib.ExitStack() as stack:
        if _is_on():
            _was_switched_off.set()
            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.interpret = False
            stack.enter_context(patched(_compilable_library() | _unpatched_core()))
        yield


def switch_off_for_launches(namespace: dict[str, Any]) -> None:
    """Triton compiles a kernel at a launch, so each launch of these kernels must switch the mode off."""

    def run(kernel: Any, *args: Any, **keywords: Any) -> Any:
        with switched_off():
            return JITFunction.run(kernel, *args, **keywords)

    for kernel in namespace.values():
        if isinstance(kernel, JITFunction):
            kernel.run = functools.partial(run, kernel)


@functools.cache
def _compilable(function: Callable[..., Any]) -> Any:
    return JITFunction(function)


def _compilable_library() -> dict[tuple[Any, str], Any]:
    from triton.runtime.interpreter import InterpretedFunction  # which a run on a GPU otherwise never imports

    replacements = {
        (module, name): _compilable(value.fn)
        for module in (tl, tl.core, tl.standard, tl.random)
        for name, value in vars(module).items()
        if isinstance(value, InterpretedFunction)
    }
    methods = {(tl.tensor, name): value for (_, name), value in replacements.items() if name in vars(tl.tensor)}
    return replacements | methods


def _unpatched_core() -> dict[tuple[Any, str], Any]:
    """Once Triton's interpreter has run a library function, it leaves its own builtins in `tl.core` for good."""
    originals = {}
    for name, value in vars(tl.core).items():
        function = getattr(value, "func", value)
        if getattr(function, "__module__", None) == "triton.runtime.interpreter":
            wrapped = (function.__kwdefaults__ or {}).get("member")
            originals[tl.core, name] = wrapped or getattr(tl, name)
    return originals
