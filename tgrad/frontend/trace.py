"""What tracing one call produces: its graph, and all that the runtime needs to run that in the call's place."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tgrad.autodiff.differentiable import Cut, Result
from tgrad.frontend.backward_state import BackwardState
from tgrad.frontend.effects import Effects
from tgrad.frontend.outputs import OutputSpec
from tgrad.frontend.structure import Build
from tgrad.frontend.transcript import Transcript
from tgrad.frontend.undo import Generator
from tgrad.ir import Graph, Shape
from tgrad.ir.conditions import Facts
from tgrad.ir.size import Symbol


class Write(NamedTuple):
    """A result of the program that is copied into an input."""

    target: int
    result: int
    bumps_version: bool
    follows_last_save: bool  # in eager, so that a checkpoint's replay may stop short of it


@dataclass(eq=False)
class Trace:
    """The graph of one call. Its inputs are the first of the call's externals, then `constants`.

    The externals are the objects from before the call that it needs. The guard fetches them anew for each call.
    """

    graph: Graph
    input_strides: Sequence[Shape]
    constants: Sequence[torch.Tensor]
    unresolved_inputs: Sequence[int]  # complex or lazily negated
    results: Sequence[Result]
    writes: Sequence[Write]
    output_specs: Sequence[OutputSpec]
    build: Build
    random: bool
    generators: Sequence[Generator]  # those that it may draw from
    depends_on_values: bool  # so its program may stop with ValueChanged
    transcript: Transcript
    differentiated_inputs: Sequence[int]  # those that an inner `autograd.grad` differentiates by
    made_to_require_grad: Sequence[int]  # the arguments on which the function calls `requires_grad_()`
    safe_to_save: Collection[int]  # the inputs that eager's backward pass reads too
    trusted: Collection[int]  # other inputs that may be saved, as long as torch owns their memory
    gradient_sources: Mapping[int, int]  # see `history.gradient_sources`
    backward_states: Sequence[BackwardState]
    op_count: int = 0  # that it recorded, without views
    cuts: Sequence[Cut] = ()
    hooked: Sequence[int | None] = ()  # the results that only get a hook; `build` takes them last, in reverse
    has_hooks: bool = False
    activations: Collection[int] = ()  # the inputs that saving keeps alive, unlike parameters and other state
    effects: Effects | None = None  # with those, `build` gives the return value and their operands
    facts: Facts | None = None  # if it has symbols. Their values are then the last of the externals
    symbols: Sequence[Symbol] = ()

    def volatile_inputs(self, save_inputs: bool) -> set[int]:
        """Those that may change, noticed or not, before the backward pass."""
        stable = {*self.safe_to_save, *self.trusted} if save_inputs else set()
        inputs = set(range(len(self.graph.inputs) - len(self.constants)))
        written = {write.target for write in self.writes}
        return (inputs - stable) | written
