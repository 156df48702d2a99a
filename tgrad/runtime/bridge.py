"""Puts a graph under autograd: one node for the whole call, whose backward is compiled on demand, to any order."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from tgrad import ir, torch_private
from tgrad.autodiff.custom_rules import has_nonlinear_rule, in_grad_mode
from tgrad.autodiff.reverse import backpropagate, vjp
from tgrad.errors import Unsupported
from tgrad.frontend.history import COTANGENT
from tgrad.frontend.outputs import Result
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.markers import STOP
from tgrad.ir.strides import dense_strides
from tgrad.passes.ownership import Request, Sharing, separate
from tgrad.passes.partition import choose_saved
from tgrad.passes.row_regions import dimensions, loss_regions
from tgrad.passes.simplify import simplify
from tgrad.runtime.backends import Compiler, Job
from tgrad.runtime.faults import BackwardRescue
from tgrad.runtime.interpreter import Interpreted, evaluate
from tgrad.runtime.shortcut import Gradients, Shortcut, write_shortcut
from tgrad.runtime.wrapper import Program


def _request(result: Result, sharing: Sharing) -> Request:
    return Request(result.strides, sharing, result.name and f"grad_{result.name}")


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
        rescue: BackwardRescue | None = None,
        gradient_of: Differentiable | None = None,
        gradient_sources: Mapping[int, int] | None = None,
    ) -> None:
        self.gradient_sources = gradient_sources or {}
        self.graph, self.input_strides, self.results = graph, input_strides, results
        self.compiler, self.volatile_inputs, self.rescue = compiler, volatile_inputs, rescue
        self.order: int = gradient_of.order + 1 if gradient_of else 0
        self.repeated_products: set[Shape] = {dimensions(x) for r in loss_regions(graph) for x in r.products}
        self.repeated_products |= gradient_of.repeated_products if gradient_of else set()
        self.shortcut: Shortcut = lambda ctx, given: None  # for cotangents like the latest
        self.phase = "backward" if self.order else "forward"
        self.needs_grad = any(result.requires_grad for result in results)
        self._backwards: dict[tuple[object, ...], Backward] = {}

    @cached_property
    def plain_requests(self) -> list[Request]:
        return [_request(result, Sharing.GRADIENT if self.order else Sharing.NONE) for result in self.results]

    @cached_property
    def plain(self) -> Program:
        """The program that saves nothing."""
        return self.build(self.graph, self.plain_requests, (), partial(setattr, self, "plain"))

    def build(
        self, graph: Graph, requests: Sequence[Request], volatile: Collection[int], install: Callable[[Program], None]
    ) -> Program:
        job = Job(graph, self.input_strides, requests, volatile, self.phase, self.repeated_products)
        build = partial(self.compiler.build, job)
        if not (self.order and self.rescue):
            return build()
        return self.rescue(build, lambda: Interpreted(separate(simplify(graph), requests, volatile), requests), install)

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

    def needs_several_nodes(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether it would show if a backward pass from some outputs reached an input that only others depend on.

        Autograd would call that input's hooks with None, and run and free its history.
        """
        positions = self.saving.partly_reached if self.needs_grad else ()
        return any(inputs[at].grad_fn is not None or torch_private.has_gradient_hooks(inputs[at]) for at in positions)

    def __call__(self, inputs: list[torch.Tensor], several_nodes: bool | None = None) -> Sequence[torch.Tensor]:
        """The results, and after them any hidden outputs."""
        if not self.needs_grad:
            return self.plain(inputs)
        if not torch.is_grad_enabled():  # the function turns it on inside
            with torch.enable_grad():
                return self(inputs, several_nodes)
        saving = self.saving
        for position in saving.unreached:
            inputs[position] = inputs[position].detach()
        if saving.partly_reached and (self.needs_several_nodes(inputs) if several_nodes is None else several_nodes):
            return self._with_several_nodes(inputs)
        outputs: Sequence[torch.Tensor] = _apply(saving, *inputs, *saving.anchor)
        return outputs

    def _with_several_nodes(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """One run of the program, and a node for each group of results, with edges to that group's inputs alone."""
        saving = self.saving
        if saving.has_nonlinear_rule:  # each node would apply it to a part of its cotangent
            raise Unsupported("its outputs depend on different inputs, through a custom backward that is not linear")
        with torch.no_grad():
            computed = saving.program([*inputs])
        shared = copy.copy(saving)
        shared.program = lambda _: [y.detach() for y in computed]
        results = list(computed[: len(self.results)])
        for reached, positions in saving.groups.items():
            shared.anchor = () if reached else (_anchor(),)
            outputs = _apply(
                shared, *(x if at in reached else x.detach() for at, x in enumerate(inputs)), *shared.anchor
            )
            for position in positions:
                results[position] = outputs[position]
        return results

    def backward(self, layouts: tuple[Shape | None, ...], create_graph: bool = False) -> Backward:
        """For the strides of the saved tensors, then those of the cotangents, None for each that is absent."""
        key = (layouts, create_graph, torch.are_deterministic_algorithms_enabled())
        if key not in self._backwards:
            self._backwards[key] = Backward(self, layouts, create_graph)
        return self._backwards[key]


def _anchor() -> torch.Tensor:
    """Outputs require grad even when only a leaf made inside the call does, so autograd needs some input that does."""
    return torch.empty(0, device="cpu").requires_grad_()


def _groups(graph: Graph, results: Sequence[Result]) -> dict[frozenset[int], list[int]]:
    """The positions of the results that require grad, by the positions of the inputs that their gradients reach."""
    masks = {x: 1 << position for position, x in enumerate(graph.inputs) if x.tracked}
    for node in graph.nodes:
        if node.tracked and node not in masks:
            masks[node] = reduce(operator.or_, (masks.get(x, 0) for x in node.inputs), 0)
    by_mask: dict[int, list[int]] = {}
    for position, result in enumerate(results):
        if result.requires_grad:
            by_mask.setdefault(masks.get(result.node, 0), []).append(position)
    positions = range(len(graph.inputs))
    return {frozenset(at for at in positions if mask >> at & 1): group for mask, group in by_mask.items()}


def _shares_nonlinear_rule(results: Sequence[Result], groups: Collection[Sequence[int]]) -> bool:
    seen: set[Node] = set()
    for group in groups if len(groups) > 1 else ():
        rules = {x.inputs[0] for x in ir.ancestors(results[at].node for at in group) if has_nonlinear_rule(x)}
        if rules & seen:
            return True
        seen |= rules
    return False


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
        self.groups = _groups(graph, results)
        reached = frozenset[int]().union(*self.groups)
        # An input that is only read detached gets no edge, or a backward pass would run and free its history.
        self.unreached = [position for position, x in enumerate(graph.inputs) if x.tracked and position not in reached]
        self.partly_reached = sorted(reached - reached.intersection(*self.groups))
        self.anchor = () if reached else (_anchor(),)
        self.has_nonlinear_rule = _shares_nonlinear_rule(results, self.groups.values())
        self.graph = Graph(graph.inputs, [*graph.outputs, *extras], graph.effects)
        self.requests = [_request(r, Sharing.WITH_SAVED if r.may_be_saved else Sharing.NONE) for r in results]
        self.requests += [Request(None, Sharing.ANY, "saved")] * len(extras)

    @cached_property
    def program(self) -> Program:
        owner = self.owner
        return owner.build(self.graph, self.requests, owner.volatile_inputs, partial(setattr, self, "program"))


class Backward:
    """The gradient graph for one set of cotangents. Absent ones are left out, since zeros would breed NaNs."""

    def __init__(self, forward: Differentiable, layouts: Sequence[Shape | None], create_graph: bool) -> None:
        saved, inputs = forward.saved, forward.graph.inputs
        pairs = zip(forward.saving.outputs, layouts[len(saved) :], strict=True)
        outputs = [output for output, strides in pairs if strides is not None]
        cotangents = [ir.placeholder_like("grad_out", output, tracked=True) for output in outputs]
        gradients = {at: g for at, g in enumerate(vjp(outputs, cotangents, inputs)) if g is not None}
        gradients = dict(zip(gradients, in_grad_mode(list(gradients.values()), create_graph), strict=True))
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
        self.run = Differentiable(graph, strides, results, forward.compiler, (), forward.rescue, forward)
        self._forward = forward
        self.targets = [1 + at for at in gradients]
        self.arity = 2 + len(inputs)  # autograd ignores a last None, where a call had no anchor
        self._gradients, self._cotangents = list(gradients.values()), cotangents
        self._constants = [x for x in forward.graph.nodes if not x.tracked]
        self._differentiables: dict[tuple[bool, ...], Differentiable] = {}

        # Gradients are the caller's to change in place, so two are one tensor only where they are in eager.
        simplified = self._simplified = simplify(graph)
        given = [at for at, strides in enumerate(layouts[len(saved) :]) if strides is not None]
        passed = dict(zip(simplified.inputs[len(saved) :], given, strict=True))
        firsts: dict[tuple[Node, int], int] = {}
        sources, as_given = {}, {}
        for position, (at, node) in enumerate(zip(gradients, simplified.outputs, strict=True)):
            source = forward.gradient_sources.get(at, at)
            if source == COTANGENT and node in passed:
                as_given[1 + at] = passed[node]
            else:
                sources[1 + at] = firsts.setdefault((node, at if source == COTANGENT else source), position)
        self.shortcut = write_shortcut(self.run, saved, layouts, [*map(sources.get, range(self.arity))], as_given)
        owners = set(sources.values())
        self.run.plain_requests = [
            _request(result, Sharing.GRADIENT if position in owners else Sharing.ANY)
            for position, result in enumerate(results)
        ]

    def differentiable(self, tensors: Sequence[torch.Tensor]) -> Differentiable:
        """`run`, for these saved tensors and cotangents: no more of its results require grad than have reason to."""
        flags = tuple(g.requires_grad for g in tensors[len(tensors) - len(self._cotangents) :])
        if flags not in self._differentiables:
            run, constant = self.run, [g for g, flag in zip(self._cotangents, flags, strict=True) if not flag]
            replaced = {g: ir.placeholder_like("grad_out", g, tracked=False) for g in constant}
            graph = Graph([replaced.get(x, x) for x in run.graph.inputs], ir.rebuild(run.graph.outputs, replaced))
            varying = _varying(self._gradients, {*constant, *self._constants})
            results = [
                result._replace(node=node, requires_grad=gradient in varying)
                for result, node, gradient in zip(run.results, graph.outputs, self._gradients, strict=True)
            ]
            self._differentiables[flags] = Differentiable(
                graph, run.input_strides, results, run.compiler, (), run.rescue, self._forward
            )
        return self._differentiables[flags]

    def interpret(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """One torch call a node, with no detach after them, so that batches and tangents come through."""
        values: dict[Node, Any] = dict(zip(self._simplified.inputs, tensors, strict=True))
        with torch_private.without_autocast():
            for node in self._simplified.nodes:
                if node not in values:
                    values[node] = evaluate(node, *(values[x] for x in node.inputs))
        return [values[x].clone() for x in self._simplified.outputs]


def _varying(gradients: Sequence[Node], constant: Collection[Node]) -> set[Node]:
    """What depends on a tracked input, if only through a rule's comparison, as eager's gradient of relu or abs does."""
    varying: set[Node] = set()
    for node in ir.ancestors(gradients):
        depends = node.tracked if node.op.kind is Kind.INPUT else any(x in varying for x in node.inputs)
        if depends and node.op is not STOP and node not in constant:
            varying.add(node)
    return varying


class Jitted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saving: Saving, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if saving.anchor:
            inputs = inputs[:-1]
        outputs = saving.program([*inputs])
        ctx.save_for_backward(*map((*inputs, *outputs).__getitem__, saving.places))
        ctx.set_materialize_grads(False)
        ctx.forward = saving.owner
        if saving.constant_results:
            ctx.mark_non_differentiable(*[outputs[position] for position in saving.constant_results])
        return tuple(outputs[: len(saving.outputs)])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Gradients:
        try:
            given = [*ctx.saved_tensors, *cotangents]
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise RuntimeError(
                f"{error}\nThe backward pass of `{ctx.forward.compiler.name}` reads the function's inputs, where eager "
                "may not. To change an input in place before backward(), jit the function with save_inputs=False."
            ) from None
        return ctx.forward.shortcut(ctx, given) or _backward(ctx, given, cotangents)


def _is_like(tensor: torch.Tensor, node: Node) -> bool:
    return tensor.shape == node.shape and tensor.dtype == node.dtype and tensor.device == node.device


def _backward(ctx: Any, given: list[Any], cotangents: Sequence[torch.Tensor | None]) -> Gradients:
    forward: Differentiable = ctx.forward
    if not all(map(_is_like, given, forward.saved)):
        raise RuntimeError(
            f"a tensor that `{forward.compiler.name}` saved for its backward pass has changed its shape, dtype or "
            "device since the forward pass"
        )
    tensors = [x for x in given if x is not None]
    if not all(map(torch_private.is_in_memory, tensors)) or torch_private.in_transform_or_dual_level():
        return _backward_of_unusual(ctx, tensors, cotangents)
    backward = forward.backward(tuple(None if x is None else x.stride() for x in given), torch.is_grad_enabled())
    if torch.is_grad_enabled():
        gradients = dict(zip(backward.targets, backward.differentiable(tensors)(tensors), strict=False))
        return tuple(map(gradients.get, range(backward.arity)))
    del tensors
    forward.shortcut = backward.shortcut
    found = backward.shortcut(ctx, given)
    assert found is not None
    return found


def _backward_of_unusual(
    ctx: Any, tensors: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor | None]
) -> Gradients:
    """For tensors that no kernel can read as they are: lazy, batched, dual or of a subclass."""
    forward: Differentiable = ctx.forward

    def backward_for(tensors: Sequence[torch.Tensor]) -> Backward:
        strides = iter([x.stride() for x in tensors])
        layouts = tuple(None if x is None else next(strides) for x in (*forward.saved, *cotangents))
        return forward.backward(layouts, torch.is_grad_enabled())

    def run(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        backward = backward_for(tensors)
        if not torch.is_grad_enabled():
            return backward.interpret(tensors)
        ordinary = all(map(torch_private.is_in_memory, tensors)) and not torch_private.in_transform()
        if ordinary and all(unpack_dual(x).tangent is None for x in tensors):
            return backward.differentiable(tensors)(tensors)[: len(backward.targets)]
        # Autograd does not see a Function that is applied to a batch, so each member gets a call of its own.
        if (found := torch_private.map_over_batch(run, tensors)) is not None:
            return found
        raise RuntimeError(
            f"tgrad cannot run the backward pass of `{forward.compiler.name}` with create_graph=True on cotangents "
            "that are dual, of a tensor subclass, or from torch.func.grad. Call the function in that context too."
        )

    tensors = [torch_private.materialized(x) for x in tensors]
    backward = backward_for(tensors)
    gradients = dict(zip(backward.targets, run(tensors), strict=True))
    return tuple(map(gradients.get, range(backward.arity)))


_apply = torch_private.direct_apply(Jitted)
