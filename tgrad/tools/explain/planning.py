"""Plans a trace's programs as a call would, and builds nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tgrad.frontend.trace import Trace
from tgrad.ir import Graph, Shape
from tgrad.kernels.renderer import Launch, Renderer
from tgrad.kernels.triton.backend import TARGETS, TritonRenderer
from tgrad.passes.ownership import Request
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

    def build(
        self,
        graph: Graph,
        input_strides: Sequence[Shape],
        requests: Sequence[Request],
        volatile_inputs: Collection[int] = (),
        phase: str = "forward",
    ) -> Program:
        self.jobs.append(Job(graph, input_strides, requests, volatile_inputs, phase))
        return list


def plan_stages(trace: Trace, name: str, renderer: Renderer[Any], order: int, *, save_inputs: bool) -> list[Stage]:
    """The forward pass, then `order` backward passes, each with a cotangent for every output that can have one."""
    planner = _Planner(name, "auto")
    current = CompiledCall(trace, planner, save_inputs=save_inputs).forward
    stages = []
    for stage in range(order + 1):
        saves = stage < order and current.needs_grad
        _ = current.saving.program if saves else current.plain
        job = planner.jobs.pop()
        plan, launches = rendered_plan(job, renderer, name)
        stages.append(Stage(stage, current, job, plan, launches))
        if not saves:
            break
        strides = [*current.input_strides, *(output.strides for output in plan.outputs)]
        cotangents = [result.strides if result.requires_grad else None for result in current.results]
        hidden = [None] * (len(current.saving.outputs) - len(cotangents))
        current = current.backward((*(strides[place] for place in current.saving.places), *cotangents, *hidden)).run
    return stages
