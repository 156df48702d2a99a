"""Plans a trace's programs as a call would, and builds nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tgrad.frontend.trace import Trace
from tgrad.kernels.renderer import Launch, Renderer
from tgrad.kernels.triton.backend import TARGETS, TritonRenderer
from tgrad.passes.plan import Plan
from tgrad.runtime.backends import Compiler, Job, rendered_plan
from tgrad.runtime.bridge import Differentiable
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.wrapper import Program


class Stage(NamedTuple):
    """One program. Order 0 is the forward pass."""

    order: int
    differentiable: Differentiable
    job: Job
    plan: Plan
    launches: Sequence[Launch]
    gradient_of: Sequence[int]  # for each output, its input in the stage before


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


def renderer_for(target: str) -> Renderer[Any]:
    if target != "cpu":
        return TritonRenderer(TARGETS[target])
    from tgrad.kernels.c.backend import CRenderer

    return CRenderer()


@dataclass
class _Planner(Compiler):
    """Keeps the job that it is asked to build."""

    jobs: list[Job] = field(default_factory=list)

    def build(self, job: Job) -> Program:
        self.jobs.append(job)
        return list


def plan_stages(
    trace: Trace, name: str, renderer: Renderer[Any], order: int, *, save_inputs: bool, for_these_sizes: bool = True
) -> list[Stage]:
    """The forward pass, then `order` backward passes, each with a cotangent for every output that can have one.

    Unless `for_these_sizes`, the steps do not depend on sizes: a huge product is computed whole, for one.
    """
    planner = _Planner(name, "auto")
    current = CompiledCall(trace, planner, save_inputs=save_inputs).forward
    if not for_these_sizes:
        current = Differentiable(trace.graph, trace.input_strides, trace.results, planner, current.volatile_inputs)
    stages, gradient_of = [], list[int]()
    for stage in range(order + 1):
        saves = stage < order and current.needs_grad
        _ = current.saving.program if saves else current.plain
        job = planner.jobs.pop()._replace(for_these_sizes=for_these_sizes)
        plan, launches = rendered_plan(job, renderer, name)
        stages.append(Stage(stage, current, job, plan, launches, gradient_of))
        if not saves:
            break
        strides = [*current.input_strides, *(output.strides for output in plan.outputs)]
        cotangents = [result.strides if result.requires_grad else None for result in current.results]
        hidden = [None] * (len(current.saving.outputs) - len(cotangents))
        backward = current.backward((*(strides[place] for place in current.saving.places), *cotangents, *hidden))
        current, gradient_of = backward.run, [target - 1 for target in backward.targets]
    return stages
