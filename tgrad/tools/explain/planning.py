"""Plans a trace's programs as a call would, and builds nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tgrad import compile
from tgrad import policy as policies
from tgrad.autodiff.differentiable import Forward
from tgrad.frontend.trace import Trace
from tgrad.ir.conditions import Condition, Facts, current_facts
from tgrad.kernels.renderer import Renderer
from tgrad.kernels.triton.backend import TARGETS, TritonRenderer
from tgrad.planner.schedule import Schedule
from tgrad.policy import Policy


class Stage(NamedTuple):
    """One program. Order 0 is the forward pass."""

    job: compile.Job
    schedule: Schedule
    conditions: Sequence[Condition]  # that the schedule assumes, beyond those of its job
    forward: Forward | None  # if it saves values for the next stage
    gradient_of: Sequence[int]  # for each output, its input in the stage before
    policy: Policy

    @property
    def order(self) -> int:
        return self.job.of.order


def check_target(target: str | None) -> None:
    if target is not None and target not in (*TARGETS, "cpu"):
        raise ValueError(f"unknown target {target!r}; choose one of {', '.join(map(repr, (*TARGETS, 'cpu')))}")


def default_target(device: torch.device, backend: str) -> str:
    """The known target that is closest to where the function would run."""
    if device.type != "cuda":
        return "sm_90" if backend == "triton" else "cpu"
    if torch.version.hip:
        return "gfx942"
    major, _ = torch.cuda.get_device_capability(device)
    return "sm_80" if major < 9 else "sm_90" if major == 9 else "sm_100"


def policy_for(target: str) -> Policy:
    return replace(policies.DEFAULT, meta_is_gpu=target != "cpu")


def renderer_for(target: str) -> Renderer[Any]:
    if target != "cpu":
        return TritonRenderer(TARGETS[target])
    from tgrad.kernels.c.backend import CRenderer

    return CRenderer()


def plan_stages(
    trace: Trace,
    name: str,
    renderer: Renderer[Any],
    order: int,
    policy: Policy,
    *,
    save_inputs: bool = True,
    apart: bool = False,
) -> list[Stage]:
    """The forward pass, then `order` backward passes, each with a cotangent for every output that can have one.

    The open Facts gather what the plans assume of symbols. With `apart`, each stage keeps its own conditions instead.
    """

    def planned(job: compile.Job) -> tuple[compile.Job, Schedule, Sequence[Condition]]:
        if trace.facts is None or not apart:
            return job, compile.schedule(job, renderer, name, policy), ()
        with Facts(current_facts()).open() as own:
            return job, compile.schedule(job, renderer, name, policy), own.needed()

    source = compile.differentiable(trace, policy, save_inputs=save_inputs)
    last_job, stages = compile.without_saving(source, policy), []
    gradient_of: Sequence[int] = ()
    while source.order < order and source.needs_grad:
        forward, job = compile.forward(source, policy)
        stages.append(Stage(*planned(job), forward, gradient_of, policy))
        strides = [*source.input_strides, *(output.strides for output in stages[-1].schedule.outputs)]
        cotangents = [result.strides if result.requires_grad else None for result in source.results]
        hidden = [None] * (forward.output_count - len(cotangents))
        layouts = (*(strides[place] for place in forward.places), *cotangents, *hidden)
        backward, last_job = compile.backward(forward.whole, layouts, source.order + 1 < order, policy)
        source, gradient_of = backward.gradients, backward.targets
    return [*stages, Stage(*planned(last_job), None, gradient_of, policy)]
