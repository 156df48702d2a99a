"""Picks a back end, and turns graphs into programs with it."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tgrad import compile, policy
from tgrad.errors import BackendUnavailable, EagerFallbackWarning, NotCompilable, Unsupported
from tgrad.frontend.library import LibraryRoutine
from tgrad.ir import Graph
from tgrad.ir.calls import LIBRARY, MATMUL
from tgrad.ir.conditions import Facts, current_facts
from tgrad.ir.loop import loop_of
from tgrad.kernels.renderer import Renderer
from tgrad.kernels.triton import requirements
from tgrad.policy import Policy
from tgrad.runtime.executor import Program, make_program
from tgrad.runtime.interpreter import Interpreted

BACKENDS = ("auto", "triton", "c", "interpreter")
_NATIVE_BACKENDS = {"cuda": "triton", "cpu": "c", "meta": "interpreter"}


class _NoKernels(Unsupported):
    """A device that tgrad generates no code for. Eager is faster there than the interpreter."""

    allows_parts = False

    @property
    def footnote(self) -> str:
        return '\nPass backend="interpreter" or strict=True to run it on tgrad\'s interpreter, which is slower.'


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(map(repr, BACKENDS))}")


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
    policy: Policy = field(default_factory=lambda: policy.DEFAULT)

    def build(self, job: compile.Job) -> Program:
        """Raises Unsupported if the call is better run eagerly."""
        if self.backend == "auto" and not self.strict and job.device.type not in _NATIVE_BACKENDS:
            raise _NoKernels(f"tgrad has no kernels for {job.device.type} tensors")
        try:
            if (renderer := _renderer(self.backend, job.device, self.autotune)) is not None:
                self._refuse_sparse_gradients(job.graph)
                return self._generate(job, renderer)
        except BackendUnavailable as error:
            if self.strict:
                raise NotCompilable(f"`{self.name}` cannot be compiled because {error}") from error
            if (reason := str(error).partition("\n")[0]) not in _warned:
                _warned.add(reason)
                message = f"`{self.name}` runs on tgrad's interpreter, without fused kernels, because {error}"
                warnings.warn(message, EagerFallbackWarning, stacklevel=1)
        return Interpreted(compile.rewrite(job, self.policy), job.requests)

    def _refuse_sparse_gradients(self, graph: Graph) -> None:
        """Under `strict`, only once one is computed: the caller may never ask for it."""
        for call in graph.nodes:
            if call.op is LIBRARY and isinstance(routine := call.attrs.routine, LibraryRoutine):
                is_due = routine.has_sparse_gradient and call.inputs[0].tracked and not self.strict
                if routine.is_sparse or is_due:
                    raise Unsupported(
                        "it has a sparse gradient, which kernels cannot read", call.origin and call.origin.line
                    )

    def _generate(self, job: compile.Job, renderer: Renderer[Any]) -> Program:
        has_loops = any(map(loop_of, job.graph.nodes))
        with Facts().open() if has_loops and current_facts() is None else contextlib.nullcontext():
            schedule = compile.schedule(job, renderer, self.name, replace(self.policy, shares_lengths=has_loops))
            launches = [launch for each in schedule.with_bodies for launch in each.launches]
            built, new = renderer.build(launches)
            self.kernels_built += new
            kernels = {launch.kernel: kernel for launch, kernel in zip(launches, built, strict=True)}
            matmuls = [call.node for each in schedule.with_bodies for call in each.calls if call.node.op is MATMUL]
            products = {node: own for node in matmuls if (own := renderer.product(node))}
            return make_program(schedule, kernels, products, job.device, f"{self.name} {job.phase}")
