"""Picks a back end, and turns graphs into programs with it."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tgrad import torch_private
from tgrad.errors import BackendUnavailable, EagerFallbackWarning, NotCompilable, Unsupported
from tgrad.ir import Graph, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.printer import Names
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.renderer import Launch, Renderer
from tgrad.kernels.triton import requirements
from tgrad.passes.chunking import in_chunks
from tgrad.passes.fold_products import fold_products
from tgrad.passes.ownership import Request, separate
from tgrad.passes.plan import Call, Plan, make_plan
from tgrad.passes.simplify import simplify
from tgrad.passes.thin_products import write_out_thin_products
from tgrad.runtime.interpreter import Interpreted
from tgrad.runtime.wrapper import Program, write_program

BACKENDS = ("auto", "triton", "c", "interpreter")
_NATIVE_BACKENDS = {"cuda": "triton", "cpu": "c", "meta": "interpreter"}


class _NoKernels(Unsupported):
    """A device that tgrad generates no code for. Eager is faster there than the interpreter."""

    @property
    def footnote(self) -> str:
        return '\nPass backend="interpreter" or strict=True to run it on tgrad\'s interpreter, which is slower.'


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(map(repr, BACKENDS))}")


class Job(NamedTuple):
    """A graph to compile, and how its inputs come and its outputs are wanted."""

    graph: Graph
    input_strides: Sequence[Shape]
    requests: Sequence[Request]
    volatile_inputs: Collection[int] = ()
    phase: str = "forward"
    repeated_products: Collection[Shape] = ()  # see in_chunks
    for_these_sizes: bool = True  # False keeps the steps of the plan the same at every batch size

    @property
    def device(self) -> torch.device:
        """Where the kernels run: the accelerator, if any value is on one."""
        devices = (node.device for node in self.graph.nodes if node.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def simplified(self) -> Graph:
        graph = simplify(self.graph)
        if self.for_these_sizes:
            graph = in_chunks(fold_products(write_out_thin_products(graph)), self.repeated_products)
        return separate(graph, self.requests, self.volatile_inputs)


def rendered_plan(job: Job, renderer: Renderer[Any], name: str) -> tuple[Plan, list[Launch]]:
    """The plan whose kernels are exactly those of the launches."""
    output_names = [request.name or "out" for request in job.requests]
    plan = make_plan(job.simplified(), job.input_strides, job.requests, job.device, renderer.limits, output_names)
    names, steps, launches, stops = Names(), list[Kernel | Call](), [], {}
    for step in plan.steps:
        if isinstance(step, Call):
            steps.append(step)
        else:
            rendered = renderer.render(step, names.new(f"{name}_{job.phase}"))
            launches += rendered
            steps += [launch.kernel for launch in rendered]
            stops[rendered[0].kernel] = plan.stops[step]
    return replace(plan, steps=steps, stops=stops), launches


def _renderer(backend: str, device: torch.device, autotune: bool) -> Renderer[Any] | None:
    """None for the interpreter."""
    if backend == "auto":
        backend = _NATIVE_BACKENDS.get(device.type, "interpreter")
    if backend == "interpreter" or device.type == "meta":
        return None
    if backend == "c":
        if device.type != "cpu":
            raise BackendUnavailable(f"the C back end runs on the CPU, and its tensors are on {device}")
        from tgrad.kernels.c.backend import CRenderer

        return CRenderer()
    requirements.check_installed()
    if device.type not in ("cuda", "cpu"):
        raise BackendUnavailable(f"the Triton back end does not support tensors on {device}")
    from tgrad.kernels.triton.backend import TritonRenderer

    return TritonRenderer.for_device(device, autotune)


_warned: set[str] = set()


@dataclass
class Compiler:
    """Builds the programs of one jitted function."""

    name: str
    backend: str
    strict: bool = False
    autotune: bool = False
    kernels_built: int = 0

    def build(self, job: Job) -> Program:
        """Raises Unsupported if the call is better run eagerly."""
        if self.backend == "auto" and not self.strict and job.device.type not in _NATIVE_BACKENDS:
            raise _NoKernels(f"tgrad has no kernels for {job.device.type} tensors")
        try:
            if (renderer := _renderer(self.backend, job.device, self.autotune)) is not None:
                return self._generate(job, renderer)
        except BackendUnavailable as error:
            if self.strict:
                raise NotCompilable(f"`{self.name}` cannot be compiled because {error}") from error
            if (reason := str(error).partition("\n")[0]) not in _warned:
                _warned.add(reason)
                message = f"`{self.name}` runs on tgrad's interpreter, without fused kernels, because {error}"
                warnings.warn(message, EagerFallbackWarning, stacklevel=1)
        return Interpreted(job.simplified(), job.requests)

    def _generate(self, job: Job, renderer: Renderer[Any]) -> Program:
        plan, launches = rendered_plan(job, renderer, self.name)
        statements, built = renderer.build(launches)
        self.kernels_built += built
        by_kernel = {launch.kernel: statement for launch, statement in zip(launches, statements, strict=True)}
        calls = (step.node for step in plan.steps if isinstance(step, Call))
        products = {x: own for x in calls if x.op is MATMUL and (own := renderer.product(x))}
        labels = {launch.kernel: launch.name for launch in launches}
        program = write_program(plan, by_kernel, products, f"{self.name} {job.phase}", labels)
        if len(launches) < len(plan.steps):
            program = _unobserved(program)
        return _on_gpu(program, job.device) if job.device.type == "cuda" and torch.cuda.device_count() > 1 else program


def _unobserved(program: Program) -> Program:
    """Calls into torch must not be recorded by autograd or recast by autocast."""

    def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if torch.is_grad_enabled() or torch_private.is_any_autocast_enabled():
            with torch.no_grad(), torch_private.without_autocast():
                return program(inputs)
        return program(inputs)

    return run


def _on_gpu(program: Program, device: torch.device) -> Program:
    """Triton launches on the current device, in that device's current stream."""

    def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if torch.cuda.current_device() == device.index:
            return program(inputs)
        with torch.cuda.device(device):
            return program(inputs)

    return run
