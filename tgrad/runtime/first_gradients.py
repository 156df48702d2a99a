"""Holds a trace's derivative against eager's, while the traced run's autograd graph is still there.

The derivative is interpreted, so nothing is built for a backward pass that may never come, or not in this form.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.custom_rules import in_grad_mode
from tgrad.autodiff.recomputation import has_checkpoints
from tgrad.autodiff.reverse import vjp
from tgrad.frontend.history import is_derived
from tgrad.frontend.library import default_autograd
from tgrad.frontend.tracer import Tracer
from tgrad.ir import Graph
from tgrad.ir.conditions import Facts
from tgrad.rewrites.loop_pruning import prune_loops
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.rewrites.simplify import simplify
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.comparison import Tensors, coarsest_rounding, compare, is_affordable, suspicious
from tgrad.runtime.interpreter import Interpreted, evaluate

_PASSES = 3  # a forward and a backward pass take about as long as this many forward ones


class EagerGradients(NamedTuple):
    cotangents: dict[int, torch.Tensor]  # by the positions of the returned tensors
    gradients: dict[int, torch.Tensor]  # by the inputs' positions


def _can_be_checked(tracer: Tracer) -> bool:
    """An extra backward pass must run none of the user's hooks or code, and has to be comparable.

    In halves it is not: eager adds gradients up in them, and can be far off.
    """
    trace, inputs = tracer.trace, [x for x in tracer.inputs if x.requires_grad]
    if not (inputs and any(result.requires_grad for result in trace.results)) or tracer.recorder.out_of_memory:
        return False
    if trace.random or trace.has_hooks or trace.unresolved_inputs or any(x.is_complex for x in trace.results):
        return False
    if any(torch_private.has_gradient_hooks(x) or x.retains_grad or x.is_meta for x in inputs):
        return False
    if coarsest_rounding(trace.graph) or has_checkpoints(trace.graph) or not is_affordable(trace.graph, _PASSES):
        return False
    return not any(x.grad_fn is not None and is_derived(x, inputs) for x in inputs)


def eager_gradients(tracer: Tracer) -> EagerGradients | None:
    """For random cotangents, from a run that has not been undone."""
    if not _can_be_checked(tracer):
        return None
    generator, returned = (
        torch.Generator().manual_seed(0),
        enumerate(zip(tracer.leaves, tracer.trace.output_specs, strict=True)),
    )
    outputs = {at: y for at, (y, spec) in returned if not spec.is_external and y.requires_grad}
    cotangents = {
        at: torch.randn(y.shape, dtype=y.dtype, device="cpu", generator=generator).to(y.device)
        for at, y in outputs.items()
    }
    inputs = {at: x for at, x in enumerate(tracer.inputs) if x.requires_grad}
    try:
        found = torch.autograd.grad([*outputs.values()], [*inputs.values()], [*cotangents.values()], allow_unused=True)
    except Exception:  # it will be raised by the backward pass, if there is one
        return None
    return EagerGradients(
        cotangents,
        {at: torch.zeros_like(x) if g is None else g for (at, x), g in zip(inputs.items(), found, strict=True)},
    )


def _cotangents_of_results(call: CompiledCall, results: Tensors, eager: EagerGradients) -> dict[int, torch.Tensor]:
    """What is returned may be views of the program's results."""
    specs = [call.trace.output_specs[at]._replace(cut=None) for at in eager.cotangents]
    with default_autograd():
        bases = {x.position: results[x.position].detach().requires_grad_() for x in specs}
        views = [x.make((), bases) for x in specs]  # type: ignore[arg-type]
        found = torch.autograd.grad(views, [*bases.values()], [*eager.cotangents.values()])
    return dict(zip(bases, found, strict=True))


def check_gradients(call: CompiledCall, externals: Sequence[Any], results: Tensors, eager: EagerGradients) -> None:
    """Raises Bug on a difference that rounding cannot explain."""
    forward, cotangents = call.source.graph, _cotangents_of_results(call, results, eager)
    outputs, inputs = [forward.outputs[at] for at in cotangents], [forward.inputs[at] for at in eager.gradients]
    slots = [ir.placeholder_like("cotangent", y, tracked=False) for y in outputs]

    def conditions_apart() -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if call.trace.facts is None else Facts(call.trace.facts).open()

    def interpreted(evaluate: Callable[..., Any], *, with_checks: bool) -> Tensors:
        with conditions_apart():
            program = Interpreted(graph, [Request(None, Sharing.ANY)] * len(inputs), evaluate)
        return program([*call.inputs(externals), *cotangents.values()])

    with conditions_apart():
        found = [
            ir.full_like(x, 0) if g is None else g for g, x in zip(vjp(outputs, slots, inputs), inputs, strict=True)
        ]
        graph = Graph([*forward.inputs, *slots], in_grad_mode(found, enabled=False))
        graph = prune_loops(simplify(graph, call.policy), call.policy)
    with torch.no_grad():
        both = zip(interpreted(evaluate, with_checks=True), eager.gradients.values(), strict=True)
        # Where a slope is infinite, torch's own routes to one derivative disagree on NaNs.
        pairs = [(torch.where(x.isfinite(), x, y), y) for x, y in ((x.to_dense(), y.to_dense()) for x, y in both)]
        compare(suspicious(dict(enumerate(pairs))), interpreted, 0, lambda at: f"gradient of `{inputs[at].attrs.name}`")
