"""Puts a graph under autograd: one node for the whole call, whose backward is compiled on demand, to any order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.reverse import backpropagate, vjp
from tgrad.frontend.outputs import Result
from tgrad.ir import Graph, Node, Shape
from tgrad.ir.strides import dense_strides
from tgrad.passes.ownership import Request, Sharing
from tgrad.passes.partition import choose_saved
from tgrad.passes.simplify import simplify
from tgrad.runtime.backends import Compiler, Program
from tgrad.runtime.interpreter import Interpreted

Strides = tuple[Shape, ...]


class Differentiable:
    """A graph with what it saves for its backward pass, for inputs of given strides.

    Saved intermediates that have a derivative are extra, hidden outputs. A gradient of the next order flows into
    those, so each order is one more graph of this kind.
    """

    def __init__(
        self,
        graph: Graph,
        input_strides: Sequence[Shape],
        results: Sequence[Result],
        compiler: Compiler,
        volatile_inputs: Collection[int] = (),
        order: int = 0,
    ) -> None:
        self.graph, self.input_strides, self.results = graph, input_strides, results
        self.compiler, self.volatile_inputs, self.order = compiler, volatile_inputs, order
        self.phase = "backward" if order else "forward"
        self.needs_grad = any(result.requires_grad for result in results)
        self._backwards: dict[tuple[Shape | None, ...], Backward] = {}

    @cached_property
    def plain_requests(self) -> list[Request]:
        return [Request(result.strides, Sharing.ANY if self.order else Sharing.NONE) for result in self.results]

    @cached_property
    def plain(self) -> Program:
        """The program that saves nothing."""
        return self.compiler.build(self.graph, self.input_strides, self.plain_requests, (), self.phase)

    @cached_property
    def saved(self) -> list[Node]:
        outputs = [result.node for result in self.results if result.requires_grad]
        cotangents = [ir.placeholder_like("cotangent", output, tracked=True) for output in outputs]
        flows = backpropagate(outputs, cotangents, self.graph.inputs)
        gradients = [flows[x] for x in self.graph.inputs if x in flows]
        changeable = [result.node for result in self.results if not result.may_be_saved]
        changeable += [self.graph.inputs[position] for position in self.volatile_inputs]
        return choose_saved(self.graph, gradients, cotangents, flows, changeable)

    @cached_property
    def saving(self) -> Saving:
        return Saving(self)

    def prepare(self) -> Program:
        """Compiles now what a call will run."""
        return self.saving.program if self.needs_grad else self.plain

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The results, and after them any hidden outputs."""
        if not self.needs_grad:
            return self.plain(inputs)
        if not torch.is_grad_enabled():  # the function turns it on inside
            with torch.enable_grad():
                return self(inputs)
        outputs: Sequence[torch.Tensor] = _apply(self.saving, *inputs, *self.saving.anchor)
        return outputs

    def backward(self, layouts: tuple[Shape | None, ...]) -> Backward:
        """For the strides of the saved tensors, then those of the cotangents, None for each that is absent."""
        if layouts not in self._backwards:
            self._backwards[layouts] = Backward(self, layouts)
        return self._backwards[layouts]


class Saving:
    """The forward program of a Differentiable, and where to find each value that it saves."""

    def __init__(self, owner: Differentiable) -> None:
        self.owner = owner
        graph, results = owner.graph, owner.results
        inputs = [None if position in owner.volatile_inputs else x for position, x in enumerate(graph.inputs)]
        at_hand = [*inputs, *(result.node if result.may_be_saved else None for result in results)]
        places = {node: position for position, node in enumerate(at_hand) if node is not None}
        extras = sorted((node for node in owner.saved if node not in places), key=lambda node: not node.tracked)
        places |= {node: len(at_hand) + position for position, node in enumerate(extras)}
        self.places = [places[node] for node in owner.saved]
        self.outputs = [*graph.outputs, *(node for node in extras if node.tracked)]
        self.constant_results = [position for position, result in enumerate(results) if not result.requires_grad]
        # Outputs require grad even when only a leaf made inside the call does, so autograd needs some input that does.
        self.anchor = () if any(x.tracked for x in graph.inputs) else (torch.empty(0, device="cpu").requires_grad_(),)
        self.graph = Graph(graph.inputs, [*graph.outputs, *extras], graph.checks)
        self.requests = [Request(r.strides, Sharing.WITH_SAVED if r.may_be_saved else Sharing.NONE) for r in results]
        self.requests += [Request(None, Sharing.ANY)] * len(extras)

    @cached_property
    def program(self) -> Program:
        owner = self.owner
        return owner.compiler.build(self.graph, owner.input_strides, self.requests, owner.volatile_inputs, owner.phase)


class Backward:
    """The gradient graph for one set of cotangents. Absent ones are left out, since zeros would breed NaNs."""

    def __init__(self, forward: Differentiable, layouts: Sequence[Shape | None]) -> None:
        saved, inputs = forward.saved, forward.graph.inputs
        pairs = zip(forward.saving.outputs, layouts[len(saved) :], strict=True)
        outputs = [output for output, strides in pairs if strides is not None]
        cotangents = [ir.placeholder_like("grad_out", output, tracked=True) for output in outputs]
        gradients = {at: g for at, g in enumerate(vjp(outputs, cotangents, inputs)) if g is not None}
        stand_ins = [ir.placeholder_like(x.attrs[0] if x in inputs else "saved", x, tracked=x.tracked) for x in saved]
        nodes = ir.rebuild(list(gradients.values()), dict(zip(saved, stand_ins, strict=True)))
        graph = Graph([*stand_ins, *cotangents], nodes)
        if not set(inputs).isdisjoint(graph.nodes):
            raise RuntimeError(f"tgrad did not save a value that this gradient of `{forward.compiler.name}` needs")
        results = [
            Result(
                node, dense_strides(node.shape, forward.input_strides[at]), requires_grad=True, name=inputs[at].attrs[0]
            )
            for at, node in zip(gradients, nodes, strict=True)
        ]
        strides = [layout for layout in layouts if layout is not None]
        self.run = Differentiable(graph, strides, results, forward.compiler, order=forward.order + 1)
        self.targets = [1 + at for at in gradients]
        self.arity = 1 + len(inputs) + len(forward.saving.anchor)

    @cached_property
    def interpreted(self) -> Program:
        return Interpreted(simplify(self.run.graph), self.run.plain_requests)


class Jitted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saving: Saving, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if saving.anchor:
            inputs = inputs[:-1]
        outputs = saving.program(list(inputs))
        values = (*inputs, *outputs)
        ctx.save_for_backward(*[values[place] for place in saving.places])
        ctx.set_materialize_grads(False)
        ctx.forward = saving.owner
        if saving.constant_results:
            ctx.mark_non_differentiable(*[outputs[position] for position in saving.constant_results])
        return tuple(outputs[: len(saving.outputs)])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        try:
            tensors = [*ctx.saved_tensors, *cotangents]
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise RuntimeError(
                f"{error}\nThe backward pass of `{ctx.forward.compiler.name}` reads the function's inputs, where eager "
                "may not. To change an input in place before backward(), jit the function with save_inputs=False."
            ) from None
        backward = ctx.forward.backward(tuple([None if x is None else x.stride() for x in tensors]))
        tensors = [x for x in tensors if x is not None]
        if not all(map(torch_private.is_in_memory, tensors)):
            if torch.is_grad_enabled():
                raise RuntimeError("tgrad cannot differentiate again a gradient that was taken for batched cotangents")
            found = backward.interpreted(tensors)
        elif torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            found = backward.run(tensors)
        else:
            torch_private.release_saved_tensors(ctx)
            found = backward.run.plain(tensors)
        gradients: list[torch.Tensor | None] = [None] * backward.arity
        for target, gradient in zip(backward.targets, found, strict=False):
            gradients[target] = gradient
        return tuple(gradients)


_apply = torch_private.direct_apply(Jitted)
