"""`tgrad.export`: a function's Triton kernels as one file that needs no tgrad."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tgrad import torch_private
from tgrad.errors import NotCompilable, Unsupported
from tgrad.frontend.trace import Trace
from tgrad.ir import size
from tgrad.ir.calls import EXPECT
from tgrad.ir.conditions import Condition, Facts
from tgrad.ir.printer import UniqueNames
from tgrad.kernels.triton.backend import TARGETS, TritonRenderer
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.standalone import standalone_source
from tgrad.tools.calling import Invocation, state_of
from tgrad.tools.compare import compare_runs
from tgrad.tools.explain.planning import default_target
from tgrad.tools.export import conditions
from tgrad.tools.export.function import FunctionWriter
from tgrad.tools.export.interface import CHECK, expressions_of, public_function, returned, state_name
from tgrad.tools.export.tracing import Traced, first_that_traces
from tgrad.tools.free_axes import Free, choices
from tgrad.version import __version__

__all__ = ["export"]

# Blocks are chosen for sizes that fill a GPU, whatever the example's are.
_TUNED_ELEMENTS = 2**25
_TUNED_BATCHES = (128, 2**14)  # the least and the most
_TUNED_LENGTH = 256  # of each free axis but the first


def export(
    fn: Callable[..., Any],
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    free: Free | None = None,
    target: str | None = None,
) -> Path:
    """Writes the forward and backward kernels, an `autograd.Function` and a function of the original's name.

    Raises NotCompilable, with the reason, for what a file cannot do.

    Args:
        inputs: example arguments. Only the tensors that require grad here get gradients there.
        free: the axes whose size may change. `{"x": (0, 1), "mask": (0, 1)}` gives them for each argument, and those
            that are equally long in the example share a size. `{"x": {0: "batch", 1: "time"}}` ties them by name.
            A list of arguments frees their leading dimension. By default that of the first tensor is free, with the
            others that must follow it. Pass `()` to fix every shape.
        target: the GPU to choose block sizes for. The file runs on others too.
    """
    if target is not None and target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; choose one of {', '.join(map(repr, TARGETS))}")
    call = Invocation.of(fn, inputs, kwargs)
    if any(x.is_meta for x in call.tensors):
        raise ValueError("export checks its file against eager, so it needs values, and meta tensors have none")
    try:
        source = _Exporter(call, free, target).source()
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
    if trace.has_hooks:
        raise Unsupported("it registers a hook, or calls retain_grad()")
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
    def __init__(self, call: Invocation, free: Free | None, target: str | None) -> None:
        self._call, self._name = call, UniqueNames().new(call.name)
        trace, externals = call.trace()
        _check_exportable(call, trace, externals)
        self._device = externals[0].device
        self._renderer = TritonRenderer(TARGETS[target or default_target(self._device, "triton")])
        self._choices = list(choices(call, free))

    def source(self) -> str:
        try:
            return self._checked_source(first_that_traces(self._call, self._choices))
        except Unsupported as error:
            if self._choices[0].places and error.where is None:
                error.cause += "; free=() exports it for the example's shapes alone"
            raise

    def _checked_source(self, traced: Traced) -> str:
        write, found = self._planned(traced)
        namespace = load(write([]))
        namespace["INTERPRETED"] = True  # lets CPU tensors through, to tgrad's own emulation

        def problem(sizes: Mapping[str, int]) -> str | None:
            what = self._problem(namespace, traced.axes.resized(self._call, sizes), audited=True)
            return what and f"with {conditions.described(sizes)}, {what}"

        kept = conditions.kept_after_trials(found, traced.sizes, problem)
        if not conditions.holds(kept, example := traced.axes.example):
            raise Unsupported(next(why for x, why in kept.items() if why and not conditions.holds([x], example)))
        if what := self._problem(namespace, self._call, audited=False):
            raise Unsupported(f"on the example, {what}")
        for condition, why in kept.items():
            if why or (condition in traced.conditions and not conditions.is_far_bound(condition)):
                needs = f"needs {condition.text}, where {conditions.meaning(condition, traced.axes)}"
                why = why or "the function may do something else at other sizes"
                warnings.warn(f"The exported `{self._name}` {needs}, because {why}", stacklevel=4)
        return write(list(kept))

    def _planned(self, traced: Traced) -> tuple[Callable[[Sequence[Condition]], str], list[Condition]]:
        """The file for given conditions to check, and all that its trace and its plans assume."""
        trace, axes = traced.trace, traced.axes
        facts = Facts(trace.facts, traced.values(_tuned_sizes(traced)))
        with facts.open(), size.bound(traced.values(traced.sizes)):
            function = FunctionWriter(self._name, trace, list(axes.places), self._renderer)
            public = public_function(self._name, self._call, trace, traced.externals, axes, function)
        imports, stand_ins, kernels = standalone_source(function.kernels)
        header = f'"""{self._name}, forward and backward, in Triton. Exported by tgrad {__version__}."""'

        def write(checked: Sequence[Condition]) -> str:
            parts = [kernels, function.source, public, conditions.check_source(checked, axes), CHECK, stand_ins]
            needs_math = any("math." in part for part in parts)
            parts.insert(0, f"{header}\n\n" + "import math\n" * needs_math + imports)
            return "\n\n\n".join(part.strip("\n") for part in parts if part) + "\n"

        return write, conditions.excluding_one(conditions.needed(facts.all_conditions()), traced.values(traced.sizes))

    def _problem(self, namespace: Mapping[str, Any], call: Invocation, *, audited: bool) -> str | None:
        """Runs the file against eager. An audit of its accesses would be too slow for a large example."""
        from tgrad.kernels.triton.without_gpu.audit import auditing
        from tgrad.kernels.triton.without_gpu.emulation import interpreting

        state = {state_name(call): found} if (found := state_of(call.fn)) else {}
        try:
            trace, externals = call.trace()
            audit = auditing() if audited else contextlib.nullcontext()
            with audit, interpreting() if self._device.type == "cpu" else contextlib.nullcontext():
                exported = namespace[self._name]
                comparison = compare_runs(call, trace, externals, lambda: exported(*call.args, **call.kwargs, **state))
        except Exception as error:
            return f"it fails with {type(error).__name__}: {error}"
        return next((f"its {row.name} would be wrong ({row.problem})" for row in comparison.rows if not row.ok), None)


def _tuned_sizes(traced: Traced) -> Mapping[str, int]:
    """Multiples of the traced sizes, or those themselves if the trace does not hold so far off."""
    if not traced.sizes:
        return {}
    axes, (first, *others) = traced.axes, traced.sizes
    wanted = {name: max(traced.sizes[name], _TUNED_LENGTH) for name in others}
    shapes = (axes.shape(text, axes.tensors[text], wanted | {first: 1}) for text, _ in axes.places[first])
    least, most = _TUNED_BATCHES
    wanted[first] = max(min(_TUNED_ELEMENTS // max(*map(math.prod, shapes), 1), most), least)
    sizes = {name: max(wanted[name] // length, 1) * length for name, length in traced.sizes.items()}
    return sizes if conditions.holds(traced.conditions, sizes) else traced.sizes
