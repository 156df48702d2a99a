"""What happens when tgrad itself fails: the user still gets a right result, and a script that shows the bug."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tgrad import torch_private
from tgrad.errors import Bug, EagerFallbackWarning, MemoryBudgetError, NotCompilable, as_unsupported
from tgrad.frontend.out_of_memory import is_out_of_memory
from tgrad.frontend.transcript import Transcript
from tgrad.ir.printer import as_comment
from tgrad.kernels import cache
from tgrad.runtime.backends import Compiler
from tgrad.runtime.comparison import Tensors
from tgrad.runtime.executor import Program
from tgrad.version import __version__

_KEPT_INPUT_BYTES = 256 * 2**20

_CHECK = """

import tgrad

results = []
for function in (tgrad.jit(fn, backend={backend!r}, strict=True), fn):
    torch.manual_seed(0)
    inputs = make_inputs()
    outputs = function(*inputs)
    if tracked := [y for y in outputs if y.requires_grad]:
        torch.autograd.backward(tracked, [torch.ones_like(y) for y in tracked])
    results.append((outputs, inputs, [x.grad for x in inputs]))
"""
_COMPARISON = "torch.testing.assert_close(*results, equal_nan=True, rtol=1e-2, atol=1e-3)\n"


def is_for_the_caller(error: Exception) -> bool:
    """Whether an exception is no fault of tgrad's. A warning is raised when the user's filters make it an error."""
    is_expected = isinstance(error, NotCompilable | MemoryBudgetError | Warning | MemoryError)
    return is_expected or is_out_of_memory(error) or torch_private.stops_recomputation(error)


def write_script(bug: Bug, transcript: Transcript, backend: str, inputs: Sequence[torch.Tensor] = ()) -> None:
    """Leaves a script that reproduces the bug in the cache folder, and its path in `bug.script`."""
    with contextlib.suppress(Exception):  # a full disk, or a device in a bad state, must not hide the bug itself
        header = f"# tgrad {__version__}, torch {torch.__version__}: {as_comment(bug.cause)}\n"
        text = header + transcript.source(inputs) + "\n" + _CHECK.format(backend=backend)
        text += "" if transcript.is_random else _COMPARISON
        path: Path = cache.fetch(f"bug_{cache.key(text)[:12]}.py", lambda file: file.write_text(text, "utf-8"), Path)
        bug.script = str(path) if path.exists() else None


class BackwardRescue:
    """A backward pass cannot fall back to eager, whose graph was never built, so it falls back to the interpreter."""

    def __init__(self, compiler: Compiler, transcript: Transcript) -> None:
        self._compiler, self._transcript = compiler, transcript

    def __call__(
        self,
        build: Callable[[], Program],
        interpret: Callable[[], Program],
        check: Callable[[Tensors, Tensors], None],
        install: Callable[[Program], None],
    ) -> Program:
        """A program for the first run, which has its outputs checked, and hands the one that worked to `install`."""

        def first_run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            kept: list[torch.Tensor] | None = list(inputs)
            try:
                program = build()
                # Triton compiles a kernel when it is first launched. By then some inputs are freed, unless kept here.
                kept = kept if sum(x.nbytes for x in inputs) <= _KEPT_INPUT_BYTES else None
                outputs = program(inputs)
                if kept is not None:
                    check(kept, outputs)
            except Exception as error:
                if is_for_the_caller(error) or kept is None:
                    raise
                program = interpret()
                outputs = program(kept)  # if this raises too, the error is the function's own
                self._report(error)
            install(program)
            return outputs

        return first_run

    def _report(self, error: Exception) -> None:
        compiler, cause = self._compiler, as_unsupported(error)
        if isinstance(cause, Bug):
            write_script(cause, self._transcript, compiler.backend)
        subject = f"The backward pass of `{compiler.name}`"
        if compiler.strict:
            raise NotCompilable(f"{subject} cannot be compiled because {cause.cause}.{cause.footnote}") from error
        message = f"{subject} runs on tgrad's interpreter, without fused kernels, because {cause.cause}."
        warnings.warn(message + cause.footnote, EagerFallbackWarning, stacklevel=1)
