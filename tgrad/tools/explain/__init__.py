"""`tgrad.explain`: what tgrad makes of a function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tgrad import policy
from tgrad._jit import name_of, unwrap
from tgrad.tools.calling import check_count, options_of, traced
from tgrad.tools.explain.planning import check_target, default_target, plan_stages, renderer_for
from tgrad.tools.explain.report import Report

__all__ = ["Report", "explain"]


def explain(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    order: int = 1,
) -> Report:
    """The kernels, library calls and saved values of a function's forward and backward passes.

    Args:
        inputs: one tensor, or a tuple of positional arguments. Meta tensors plan any size without using memory.
        target: "sm_80", "sm_90", "sm_100", "gfx942" or "cpu". It needs no such device. By default, the inputs' own.
        order: how many backward passes to plan.
    """
    check_target(target)
    check_count("order", order, 0)
    trace, options, name = traced(fn, inputs, kwargs), options_of(fn), name_of(unwrap(fn))
    target = target or default_target(trace.graph.device, options.backend)
    stages = plan_stages(trace, name, renderer_for(target), order, policy.DEFAULT, save_inputs=options.save_inputs)
    return Report(name, target, stages)
