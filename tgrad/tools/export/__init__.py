"""`tgrad.export`: a function's Triton kernels as one file that needs no tgrad."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tgrad import torch_private
from tgrad.errors import NotCompilable, Unsupported
from tgrad.frontend.trace import Trace
from tgrad.ir.calls import EXPECT
from tgrad.ir.printer import UniqueNames
from tgrad.kernels.triton.backend import TARGETS, TritonRenderer
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.standalone import standalone_source
from tgrad.tools.calling import Invocation, state_of
from tgrad.tools.compare import compare_runs
from tgrad.tools.explain.planning import default_target
from tgrad.tools.export.branches import check_branches
from tgrad.tools.export.function import FunctionWriter
from tgrad.tools.export.interface import CHECK, expressions_of, public_function, returned, state_name
from tgrad.tools.export.probing import check_regular, guess_free, probe, sizes_near
from tgrad.tools.export.size_formulas import Irregular
from tgrad.version import __version__

__all__ = ["export"]

_LEAST_BASE = 131  # past the sizes that the planner treats specially
_FAR = 10**7


def export(
    fn: Callable[..., Any],
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    free: Sequence[str] | None = None,
    target: str | None = None,
) -> Path:
    """Writes the forward and backward kernels, an `autograd.Function` and a function of the original's name.

    Raises NotCompilable, with the reason, for what a file cannot do.

    Args:
        inputs: example arguments. Only the tensors that require grad here get gradients there.
        free: the arguments whose leading dimension may change, all together. By default the first tensor, and the
            others that must follow it. Pass `()` to fix every shape.
        target: the GPU to choose block sizes for. The file runs on others too.
    """
    if target is not None and target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; choose one of {', '.join(map(repr, TARGETS))}")
    call = Invocation.of(fn, inputs, kwargs)
    if any(x.is_meta for x in call.tensors):
        raise ValueError("export checks its file against eager, so it needs values, and meta tensors have none")
    try:
        source = _Exporter(call, [free] if isinstance(free, str) else free, target).source()
    except Unsupported as error:
        where = f"{error.where}: " if error.where else ""
        raise NotCompilable(f"{where}`{call.name}` cannot be exported because {error.cause}.") from error.__cause__
    Path(path).write_text(source, encoding="utf-8")
    return Path(path)


def _check_exportable(call: Invocation, trace: Trace, externals: Sequence[Any]) -> None:
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("Triton is not installed")
    if torch_private.is_any_autocast_enabled():
        raise Unsupported("autocast is on; cast its inputs instead")
    if checks := [node for node in trace.graph.effects if node.op is EXPECT]:
        origin = checks[0].origin
        raise Unsupported("its Python code reads the value of a tensor", origin and origin.line)
    returned(trace, ["out"] * len(trace.results))
    if not trace.results or not externals:
        raise Unsupported("it computes no tensor from its inputs")
    given = [id(x) for x in expressions_of(call).values() if isinstance(x, Tensor)]
    for node, x in zip(trace.graph.inputs, externals, strict=False):
        if id(x) not in given:
            raise Unsupported(f"it reads the tensor `{node.attrs.name}`, which is not one of its arguments")
        if given.count(id(x)) > 1 and not any(x is kept for kept in state_of(call.fn).values()):
            raise Unsupported(f"the example gives one tensor, `{node.attrs.name}`, for two arguments")


class _Exporter:
    def __init__(self, call: Invocation, free: Sequence[str] | None, target: str | None) -> None:
        self._call, self._name = call, UniqueNames().new(call.name)
        trace, externals = call.trace()
        _check_exportable(call, trace, externals)
        self._device = externals[0].device
        self._renderer = TritonRenderer(TARGETS[target or default_target(self._device, "triton")])
        state = [id(x) for x in state_of(call.fn).values()]
        self._tensors = {
            text: x
            for text, x in expressions_of(call).items()
            if isinstance(x, Tensor) and x.ndim and id(x) not in state
        }
        lengths = {text: len(x) for text, x in self._tensors.items() if free is None or text in free}
        if free is not None and (len(lengths) != len(set(free)) or len(set(lengths.values())) > 1):
            raise ValueError(f"`free` must name tensors of one length among {', '.join(self._tensors)}, not {free!r}")
        self._free: Sequence[str] = [text for text, length in lengths.items() if length == next(iter(lengths.values()))]
        self._base = 0
        if self._free:
            if not lengths[self._free[0]]:
                raise ValueError(f"export needs an example with at least one row, and `{self._free[0]}` has none")
            # Blocks are chosen for a batch that fills a GPU, whatever the example's is.
            row = max(self._tensors[text][:1].numel() for text in self._free)
            self._base = max(lengths[self._free[0]], min(2**25 // max(row, 1), 2**14), _LEAST_BASE)
        self._is_guessed = free is None

    def source(self) -> str:
        try:
            if self._free and self._is_guessed:
                self._free = guess_free(self._call, self._free, sizes_near(self._base)[0])
            # Sizes may lie on both sides of a planner's threshold, or be too large for float32 to tell n from n - 1.
            for base in (self._base, self._base * 4 // 3) if self._free else ():
                with contextlib.suppress(Irregular):
                    return self._checked_source(base)
            return self._checked_source(_LEAST_BASE)
        except Unsupported as error:
            if self._free and error.where is None:
                error.cause += "; free=() exports it for the example's shapes alone"
            raise

    def _checked_source(self, base: int) -> str:
        write, largest = self._planned(base)
        source = write(1)
        namespace = load(source)
        namespace["INTERPRETED"] = True  # lets CPU tensors through, to tgrad's own emulation
        single = None
        if self._free:
            if problem := self._problem(namespace, 2):
                raise Irregular(problem)
            single = self._problem(namespace, 1)
            check_branches(self._call, self._free, [3, 4, largest])
        if problem := self._problem(namespace, None):
            raise Unsupported(problem)
        if single:
            warnings.warn(f"The exported `{self._name}` needs at least 2 rows, because {single}", stacklevel=4)
            return write(2)
        return source

    def _planned(self, base: int) -> tuple[Callable[[int], str], int]:
        """The file for a given least number of rows, and the most that it takes."""
        first, *sizes = sizes_near(base) if self._free else [0, 0]
        traces, externals = zip(*(probe(self._call, self._free, size) for size in [first, *sizes]), strict=True)
        function = FunctionWriter(self._name, traces, sizes, self._renderer)

        def check_at(size: int) -> None:
            even = size // 2 * 2
            check_regular([*traces[1:], probe(self._call, self._free, even)[0]], [*sizes, even])

        largest = function.largest or max(64 * self._base, _FAR)
        if self._free:
            check_at(self._base)
            check_at(far := min(largest, max(_FAR, self._base)))
            try:
                check_at(largest)
            except Unsupported:  # in float32, n / (n - 1) is 1 there. The file takes only the sizes that were checked
                largest = far
        function.largest = largest
        imports, stand_ins, kernels = standalone_source(function.kernels)
        header = f'"""{self._name}, forward and backward, in Triton. Exported by tgrad {__version__}."""'

        def write(smallest: int) -> str:
            public = public_function(self._name, self._call, traces[0], externals[0], self._free, function, smallest)
            parts = [f"{header}\n\n{imports}", kernels, function.source, public, CHECK, stand_ins]
            return "\n\n\n".join(part.strip("\n") for part in parts if part) + "\n"

        return write, largest

    def _problem(self, namespace: Mapping[str, Any], size: int | None) -> str | None:
        """Runs the file against eager: on the example, or at a small size, which is most unlike those of the plans."""
        from tgrad.kernels.triton.without_gpu.audit import auditing
        from tgrad.kernels.triton.without_gpu.emulation import interpreting

        call, when = self._call, "on the example"
        if size is not None:
            call = call.resized([self._tensors[text] for text in self._free], size)
            when = f"with a leading dimension of {size}"
        state = {state_name(call): found} if (found := state_of(call.fn)) else {}
        try:
            trace, externals = call.trace()
            audit = contextlib.nullcontext() if size is None else auditing()  # too slow for a large example
            with audit, interpreting() if self._device.type == "cpu" else contextlib.nullcontext():
                exported = namespace[self._name]
                comparison = compare_runs(call, trace, externals, lambda: exported(*call.args, **call.kwargs, **state))
        except Exception as error:
            return f"{when}, it fails with {type(error).__name__}: {error}"
        wrong = [f"its {row.name} would be wrong ({row.problem})" for row in comparison.rows if not row.ok]
        return f"{when}, {wrong[0]}" if wrong else None
