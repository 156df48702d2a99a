"""`tgrad.compare`: the compiled program against eager, and both against float64."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tgrad.frontend.trace import Trace
from tgrad.runtime.backends import Compiler, check_backend
from tgrad.runtime.call import CompiledCall
from tgrad.tools.calling import Invocation, cotangents_for, eagerly, options_of
from tgrad.tools.compare.draws import CompiledDraws
from tgrad.tools.compare.verdicts import Comparison
from tgrad.tools.snapshot import Snapshot
from tgrad.tools.trees import tensors_of
from tgrad.tools.widening import InFloat64, is_inexact, lent, wide_dtype
from tgrad.torch_private import restoring_modes

__all__ = ["Comparison", "compare", "compare_runs"]


def compare(
    fn: Callable[..., Any], inputs: Any, *, kwargs: Mapping[str, Any] | None = None, backend: str | None = None
) -> Comparison:
    """Compares every output, gradient and changed input with eager's. Inputs, modules and generators are left alone.

    Args:
        inputs: one tensor, or a tuple of positional arguments.
        backend: by default a jitted function's own.
    """
    options, call = options_of(fn, backend), Invocation.of(fn, inputs, kwargs)
    check_backend(options.backend)
    trace, externals = call.trace()
    if any(x.is_meta for x in (*call.tensors, *externals) if isinstance(x, Tensor)):
        raise ValueError("compare needs values, and meta tensors have none")
    compiler = Compiler(call.name, options.backend, strict=options.backend != "auto", autotune=options.autotune)
    compiler.policy = compiler.policy.with_budget(options.memory_budget)
    compiled = CompiledCall(trace, compiler, save_inputs=options.save_inputs)
    return compare_runs(call, trace, externals, lambda: compiled(externals))


def _inputs_by_name(trace: Trace, externals: Sequence[Any]) -> dict[str, Tensor]:
    """Two closures may each call a tensor of their own `weight`."""
    count, named, uses = len(trace.graph.inputs) - len(trace.constants), {}, Counter[str]()
    for node, x in zip(trace.graph.inputs[:count], externals, strict=False):
        name = node.attrs.name
        uses[name] += 1
        named[name if uses[name] == 1 else f"{name} ({uses[name]})"] = x
    return named


def compare_runs(call: Invocation, trace: Trace, externals: Sequence[Any], compiled: Callable[[], Any]) -> Comparison:
    """`compiled` runs some translation of the trace on the call's own tensors."""
    call.make_leaves()
    used, targets = _inputs_by_name(trace, externals), {id(externals[write.target]) for write in trace.writes}
    before, draws = Snapshot([*externals, *trace.generators]), CompiledDraws()
    drawing = draws if trace.random else contextlib.nullcontext()

    def observed(run: Callable[[], Any]) -> dict[str, Tensor | None]:
        outputs = {f"output{path}": y for path, y in tensors_of(run()).items()}
        found: dict[str, Tensor | None] = {name: y.detach().clone() for name, y in outputs.items()}
        wanted = {name: x for name, x in used.items() if x.requires_grad}
        if (ys := [y for y in outputs.values() if y.requires_grad]) and wanted:
            # The graph is retained since it may lead into the history of a captured tensor.
            sources, seeds = list(wanted.values()), cotangents_for(ys)
            gradients = torch.autograd.grad(ys, sources, seeds, retain_graph=True, allow_unused=True)
            found |= {f"gradient of {name}": g for name, g in zip(wanted, gradients, strict=True)}
        return found | afterwards(targets)

    def afterwards(ids: Collection[int]) -> dict[str, Tensor]:
        return {f"{name} afterwards": x.detach().clone() for name, x in used.items() if id(x) in ids}

    def rewind() -> None:
        before.restore()
        draws.rewind()

    try:
        with eagerly(), restoring_modes(), drawing:
            eager = observed(call.run)
        if not eager:
            raise ValueError(f"there is nothing to compare: `{call.name}` returns no tensor and changes none")
        rewind()
        ours = observed(compiled)
        stray = {id(x) for x, _ in before.changed()} - targets
        ours |= afterwards(stray)
        rewind()
        eager |= afterwards(stray)
        notes = ["Eager was given the compiled program's random draws."] if trace.random else []
        exact: dict[str, Tensor | None] = {}
        if not torch.is_grad_enabled() and any(x.requires_grad for x in used.values()):
            notes.append("No gradient was compared, because grad mode is off.")
        try:
            wide = [(x, x.detach().to(wide_dtype(x.dtype), copy=True)) for x in used.values() if is_inexact(x)]
            with lent(wide), eagerly(), restoring_modes(), drawing, InFloat64():
                exact = observed(call.run)
        except (RuntimeError, TypeError, ValueError) as error:
            notes.append(f"There is no float64 reference: {str(error).splitlines()[0]}")
    finally:
        rewind()
    return Comparison(call.name, eager, ours, exact, notes)
