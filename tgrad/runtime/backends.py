"""Picks a back end, and turns graphs into programs with it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from tgrad.ir import Graph, Shape
from tgrad.passes.ownership import Request, separate
from tgrad.passes.simplify import simplify
from tgrad.runtime.interpreter import Interpreted

BACKENDS = ("auto", "triton", "c", "interpreter")
Program = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(map(repr, BACKENDS))}")


@dataclass
class Compiler:
    """Builds the programs of one jitted function."""

    name: str
    backend: str
    strict: bool = False
    kernels_built: int = 0

    def build(
        self,
        graph: Graph,
        input_strides: Sequence[Shape],
        requests: Sequence[Request],
        volatile_inputs: Collection[int] = (),
        phase: str = "forward",
    ) -> Program:
        graph = separate(simplify(graph), requests, volatile_inputs)
        return Interpreted(graph, requests)
