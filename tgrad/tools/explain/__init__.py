"""`tgrad.explain`: what tgrad makes of a function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tgrad.runtime.variants import decide_ranges
from tgrad.tools.calling import Invocation, check_count, options_of
from tgrad.tools.explain.planning import check_target, default_target, plan_stages, policy_for, renderer_for
from tgrad.tools.explain.report import Report
from tgrad.tools.explain.symbols import Sizes, cached_trace, trace_with
from tgrad.tools.free_axes import Free

__all__ = ["Report", "explain"]


def explain(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    free: Free | None = None,
    target: str | None = None,
    order: int = 1,
) -> Report:
    """The kernels, library calls and saved values of a function's forward and backward passes.

    For a jitted function with a symbolic trace that fits the inputs, they are of that trace, planned at these sizes.

    Args:
        inputs: one tensor, or a tuple of positional arguments. Meta tensors plan any size without using memory.
        free: the axes to trace with symbolic sizes, in the forms that `export` takes. `()` fixes every size.
        target: "sm_80", "sm_90", "sm_100", "gfx942" or "cpu". It needs no such device. By default, the inputs' own.
        order: how many backward passes to plan.
    """
    check_target(target)
    check_count("order", order, 0)
    call, options = Invocation.of(fn, inputs, kwargs), options_of(fn)
    cached = cached_trace(fn, inputs, kwargs) if free is None else None
    trace, values = cached or (trace_with(call, () if free is None else free), {})
    target = target or default_target(trace.graph.device, options.backend)
    sizes, renderer = Sizes(trace, values), renderer_for(target)
    with sizes.present(keeps_conditions=True):
        decide_ranges(trace.graph)
        stages = plan_stages(
            trace,
            call.name,
            renderer,
            order,
            policy_for(target).with_budget(options.memory_budget),
            save_inputs=options.save_inputs,
            apart=True,
        )
    with sizes.present():
        return Report(call.name, target, stages, sizes, trace.effects.names if trace.effects else ())
