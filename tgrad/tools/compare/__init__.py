"""`tgrad.compare`: the compiled program against eager, and both against float64."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tgrad.frontend.trace import Trace
from tgrad.runtime.backends import Compiler, check_backend
from tgrad.runtime.call import CompiledCall
from tgrad.tools.calling import Invocation, Snapshot, cotangents_for, eagerly, options_of, tensors_of
from tgrad.tools.compare.draws import CompiledDraws
from tgrad.tools.compare.verdicts import Comparison, Observed
from tgrad.tools.widening import InFloat64, is_inexact, lent, wide_dtype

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
    if any(x.is_meta for x in call.tensors):
        raise ValueError("compare needs values, and meta tensors have none")
    trace, outside = call.trace()
    compiler = Compiler(call.name, options.backend, strict=options.backend != "auto", autotune=options.autotune)
    compiled = CompiledCall(trace, compiler, save_inputs=options.save_inputs)
    return compare_runs(call, trace, outside, lambda: compiled(outside))


def compare_runs(call: Invocation, trace: Trace, outside: Sequence[Any], compiled: Callable[[], Any]) -> Comparison:
    """`compiled` runs some translation of the trace on the call's own tensors."""
    call.make_leaves()
    count = len(trace.graph.inputs) - len(trace.constants)
    used = {node.attrs[0]: x for node, x in zip(trace.graph.inputs[:count], outside, strict=False)}
    wanted = {name: x for name, x in used.items() if x.requires_grad}
    written = {name: x for at, (name, x) in enumerate(used.items()) if any(at == w.target for w in trace.writes)}
    before, draws = Snapshot([*written.values(), *(outside[at] for at in trace.made_to_require_grad)]), CompiledDraws()
    drawing = draws if trace.random else contextlib.nullcontext()

    def observed(run: Callable[[], Any]) -> Observed:
        outputs = {f"output{path}": y for path, y in tensors_of(run()).items()}
        found: dict[str, Tensor | None] = {name: y.detach().clone() for name, y in outputs.items()}
        if (ys := [y for y in outputs.values() if y.requires_grad]) and wanted:
            gradients = torch.autograd.grad(ys, list(wanted.values()), cotangents_for(ys), allow_unused=True)
            found |= {f"gradient of {name}": g for name, g in zip(wanted, gradients, strict=True)}
        return found | {f"{name} afterwards": x.detach().clone() for name, x in written.items()}

    def rewind() -> None:
        before.restore()
        draws.rewind()

    try:
        with eagerly(), drawing:
            eager = observed(call.run)
        rewind()
        ours = observed(compiled)
        rewind()
        notes, exact = ["Eager was given the compiled program's random draws."] * trace.random, dict[str, Any]()
        try:
            wide = [(x, x.detach().to(wide_dtype(x.dtype))) for x in used.values() if is_inexact(x)]
            with lent(wide), eagerly(), drawing, InFloat64():
                exact = dict(observed(call.run))
        except (RuntimeError, TypeError, ValueError) as error:
            notes.append(f"There is no float64 reference: {str(error).splitlines()[0]}")
    finally:
        rewind()
    return Comparison(call.name, eager, ours, exact, notes)
