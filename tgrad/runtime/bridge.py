"""Puts a graph under autograd: one node, or one for each stage, whose backward is compiled on demand, to any order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from tgrad import compile, torch_private
from tgrad.autodiff import stages
from tgrad.autodiff.differentiable import Differentiable, Layouts, Part, next_order
from tgrad.errors import Unsupported
from tgrad.ir import Graph, Node, size
from tgrad.ir.conditions import Facts, checker, current_facts
from tgrad.ir.size import concrete
from tgrad.rewrites.simplify import simplify
from tgrad.runtime.autograd_node import Gradients, make_function, usual_backward
from tgrad.runtime.backends import Compiler
from tgrad.runtime.comparison import (
    Tensors,
    coarsest_rounding,
    compare,
    compares_saved_values,
    is_affordable,
    is_capturing,
    suspicious,
)
from tgrad.runtime.executor import Program
from tgrad.runtime.faults import BackwardRescue
from tgrad.runtime.interpreter import Interpreted, evaluate
from tgrad.runtime.layouts import SymbolicLayouts
from tgrad.runtime.levels import Lifted
from tgrad.runtime.staged import Staged, Staging
from tgrad.runtime.variants import Variants

_SELECTIONS = 8  # sets of wanted gradients that get programs of their own
_FUSED, _APART = Staging(may_fuse=True), Staging(may_fuse=False)


class _Runnable:
    """A job whose program is built when it is first needed."""

    def __init__(self, job: compile.Job, compiler: Compiler, rescue: BackwardRescue | None) -> None:
        self._job, self.compiler, self.rescue = job, compiler, rescue
        self.facts = current_facts()  # None at fixed sizes

    @cached_property
    def program(self) -> Program:
        if not (self._job.of.order and self.rescue):
            return self._built(self.compiler.build)
        build, interpret = partial(self._built, self.compiler.build), partial(self._built, self._interpreted)
        return self.rescue(build, interpret, self._check, partial(setattr, self, "program"))

    def _built(self, build: Callable[[compile.Job], Program]) -> Program:
        """A program with symbols is built for their present values, and again whenever they leave its conditions."""
        if self.facts is None:
            return build(self._job)
        plans = Variants(self.facts, partial(build, self._job), self._job.graph.late_symbols)
        plans.get()
        return lambda inputs: plans.get()(inputs)

    def _interpreted(self, job: compile.Job, evaluate: Callable[..., Any] = evaluate) -> Program:
        return Interpreted(compile.rewrite(job, replace(self.compiler.policy, by_size=False)), job.requests, evaluate)

    def _check(self, inputs: Tensors, outputs: Tensors) -> None:
        """Holds the first run of a backward pass's kernels against the interpreter."""
        graph, policy = self._job.graph, self.compiler.policy
        if not policy.checks_gradients or graph.late_symbols or is_capturing() or not is_affordable(graph):
            return
        with contextlib.nullcontext() if self.facts is None else Facts(self.facts).open():
            if compares_saved_values(simplify(graph, policy)):
                return

        def interpreted(evaluate: Callable[..., Any], *, with_checks: bool) -> Tensors:
            return self._built(partial(self._interpreted, evaluate=evaluate))(list(inputs))

        with torch.no_grad():
            pairs = dict(enumerate(zip(outputs, interpreted(evaluate, with_checks=True), strict=True)))
            compare(suspicious(pairs), interpreted, coarsest_rounding(graph), "gradient {}".format, "the interpreter's")


def compiled_graph(source: Differentiable, compiler: Compiler, rescue: BackwardRescue | None = None) -> CompiledGraph:
    return (WithGrad if source.needs_grad else WithoutGrad)(source, compiler, rescue)


class WithoutGrad(_Runnable):
    """A graph none of whose results requires grad."""

    saved: Sequence[Node] = ()
    direct: Callable[..., Any] | None = None

    def __init__(self, source: Differentiable, compiler: Compiler, rescue: BackwardRescue | None) -> None:
        super().__init__(compile.without_saving(source, compiler.policy), compiler, rescue)

    def staging_for(self, inputs: Sequence[torch.Tensor]) -> Staging:
        return _FUSED

    def __call__(self, inputs: list[torch.Tensor], staging: Staging | None = None) -> Sequence[torch.Tensor]:
        return self.program(inputs)


class WithGrad(_Runnable):
    """A graph that saves values, and the backward passes that have been asked of it."""

    def __init__(self, source: Differentiable, compiler: Compiler, rescue: BackwardRescue | None) -> None:
        self.forward, job = compile.forward(source, compiler.policy)
        super().__init__(job, compiler, rescue)
        self.saved = self.forward.saved
        viewed = (at for cut in source.cuts if cut.derivation for at in cut.derivation.operands)
        reached = frozenset(at for at in viewed if at < len(source.graph.inputs)).union(*self.forward.groups)
        # An input that is only read detached gets no edge, or a backward pass would run and free its history.
        self._unreached = [at for at, x in enumerate(source.graph.inputs) if x.tracked and at not in reached]
        self._anchor = _anchor(reached)
        self._staged: dict[tuple[int, ...], Staged | None] = {}  # by the sizes of DDP's buckets
        has_several = not source.order and sum(result.requires_grad for result in source.results) > 1
        self._is_always_staged = bool(source.cuts) or source.has_hooks
        self._is_always_staged |= has_several and stages.are_apart(self.forward)
        staged = self._in_stages() if self._is_always_staged else None
        always_reached = staged.always_reached if staged else reached.intersection(*self.forward.groups)
        self._partly_reached = sorted(reached - always_reached)
        may_meet_ddp = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_direct = not (self._unreached or self._partly_reached or self._anchor or staged or may_meet_ddp)
        # Autograd ignores surplus Nones, which stand for the arguments that a node may have after its inputs.
        whole, places = (self.forward.whole, ()) if staged else stages.as_one_stage(self.forward)
        self._apply = make_function(self, places, Passes(self, whole, surplus=len(self._anchor)), _backward)
        self.direct = self._apply if is_direct else None
        """With grad mode on, this does for unpacked inputs all that a call does."""

    def _in_stages(self, buckets: tuple[int, ...] = (), inputs: Sequence[torch.Tensor] = ()) -> Staged | None:
        """None if the gradients of its parameters fill no bucket before the last."""
        if buckets not in self._staged:
            with contextlib.nullcontext() if self.facts is None else Facts(self.facts).open():
                pairs = zip(self.forward.graph.inputs, inputs, strict=False)
                parameters = [node for node, x in pairs if isinstance(x, torch.nn.Parameter)]
                cuts = stages.bucket_cuts(self.forward, parameters, buckets) if buckets else ()
                is_split = cuts or not buckets
                self._staged[buckets] = Staged(self.forward, partial(Passes, self), cuts) if is_split else None
        return self._staged[buckets]

    def staging_for(self, inputs: Sequence[torch.Tensor]) -> Staging:
        """Stages run apart for DDP or hooks, and if it would show that a pass reached an input that it does not need.

        Autograd would call that input's hooks with None, and run and free its history.
        """
        if (buckets := torch_private.ddp_bucket_sizes()) and self._in_stages(buckets, inputs):
            return Staging(False, buckets)
        partly_reached = map(inputs.__getitem__, self._partly_reached)
        would_show = any(x.grad_fn is not None or torch_private.has_gradient_hooks(x) for x in partly_reached)
        return _APART if would_show or self.forward.source.has_hooks else _FUSED

    def __call__(self, inputs: list[torch.Tensor], staging: Staging | None = None) -> Sequence[torch.Tensor]:
        """The results, and after them the tensors of the cuts or any hidden outputs."""
        if not torch.is_grad_enabled():  # the function turns it on inside
            with torch.enable_grad():
                return self(inputs, staging)
        for position in self._unreached:
            inputs[position] = inputs[position].detach()
        may_fuse, buckets = staging or self.staging_for(inputs)
        if (self._is_always_staged or not may_fuse) and (staged := self._in_stages(buckets, inputs)):
            with torch.no_grad():
                computed = self.program([*inputs])
            return staged.attach(inputs, computed, may_fuse=may_fuse)
        outputs: Sequence[torch.Tensor] = self._apply(*inputs, *self._anchor)
        return outputs


class Passes:
    """The backward passes that have been asked of one part of a graph."""

    def __init__(self, owner: WithGrad, part: Part, surplus: int = 0) -> None:
        self.part, self.saved, self.surplus = part, part.saved, surplus
        self.compiler, self.rescue, self.facts = owner.compiler, owner.rescue, owner.facts
        self.layouts = None if self.facts is None else SymbolicLayouts(part)
        self._backwards: dict[tuple[Any, ...], Variants[_Backward]] = {}
        self._selections: set[tuple[int, ...]] = set()

    def unwanted(self, ctx: Any) -> tuple[int, ...]:
        """The inputs whose gradients the running pass would throw away."""
        if torch_private.is_whole_backward():
            return ()
        edges = enumerate(ctx.next_functions[: len(self.part.inputs)])
        found = tuple(at for at, (node, _) in edges if node is not None and not torch_private.will_use_gradient(node))
        if len(self._selections) < _SELECTIONS:
            self._selections.add(found)
        return found if found in self._selections else ()

    def backward(self, tensors: Sequence[torch.Tensor | None], unwanted: tuple[int, ...] = ()) -> _Backward:
        """For these saved tensors and then cotangents."""
        layouts = self.layouts(tensors) if self.layouts else tuple(None if x is None else x.stride() for x in tensors)
        key = (layouts, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), unwanted)
        if key not in self._backwards:
            self._backwards[key] = Variants(self.facts, partial(_Backward, self, layouts, key[1], unwanted))
        return self._backwards[key].get()

    def run(self, given: list[Any], sizes: Any, ctx: Any = None, *, is_usual: bool = False) -> Gradients:
        """Empties `given`, the saved tensors and then the cotangents, and has `ctx` let go of its own."""
        with size.bound({} if self.facts is None else dict(sizes)):
            if not all(map(_is_like, given, self.saved)):
                raise RuntimeError(
                    f"a tensor that `{self.compiler.name}` saved for its backward pass has changed its shape, dtype "
                    "or device since the forward pass"
                )
            tensors, unwanted = [x for x in given if x is not None], self.unwanted(ctx) if is_usual else ()
            if not all(map(torch_private.is_in_memory, tensors)) or torch_private.in_transform_or_dual_level():
                return _backward_of_unusual(self, given, unwanted)
            backward = self.backward(given, unwanted)
            if torch.is_grad_enabled():
                return backward.in_order(backward.with_graph(tensors))
            if is_usual and not unwanted:  # later passes are likely to be like this one
                torch_private.set_backward(type(ctx), backward.usual)
            cotangents = given[len(self.saved) :]
            given.clear()
            if ctx is not None:
                torch_private.release_saved_tensors(ctx)
            found = backward.program(tensors)
        deliveries = backward.backward.deliveries
        return backward.in_order([(cotangents if is_cotangent else found)[at] for is_cotangent, at in deliveries])


CompiledGraph = WithGrad | WithoutGrad


def _anchor(reached: frozenset[int]) -> tuple[torch.Tensor, ...]:
    """Outputs require grad even when only a leaf made inside the call does, so autograd needs some input that does."""
    return () if reached else (torch.empty(0, device="cpu").requires_grad_(),)


class _Backward(_Runnable):
    def __init__(self, owner: Passes, layouts: Layouts, create_graph: bool, unwanted: tuple[int, ...]) -> None:
        self.backward, job = compile.backward(owner.part, layouts, create_graph, owner.compiler.policy, unwanted)
        super().__init__(job, owner.compiler, owner.rescue)
        self._input_count, self._surplus = len(owner.part.inputs), (None,) * owner.surplus
        deliveries = self.in_order(self.backward.deliveries)
        self.stride_symbols = dict(owner.layouts.symbols) if owner.layouts else {}
        self.holds = checker(self.facts.needed() if self.facts else ())
        self.usual = usual_backward(self, owner.saved, layouts, deliveries, _backward)
        self._next_orders: dict[tuple[bool, ...], Variants[CompiledGraph]] = {}

    def in_order(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """As the node returns them."""
        by_input = dict(zip(self.backward.targets, gradients, strict=False))
        return *map(by_input.get, range(self._input_count)), *self._surplus

    def with_graph(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The gradients under `create_graph`, from the saved tensors and then the cotangents."""
        cotangents = tensors[len(tensors) - len(self.backward.derived.inputs) :]
        flags = tuple(g.requires_grad for g in cotangents)
        if flags not in self._next_orders:
            backward, compiler, rescue = self.backward, self.compiler, self.rescue
            self._next_orders[flags] = Variants(
                self.facts, lambda: compiled_graph(next_order(backward, flags), compiler, rescue)
            )
        return self._next_orders[flags].get()(tensors)[: len(self.backward.targets)]

    @cached_property
    def lifted(self) -> Variants[Lifted]:
        """For batched and dual tensors."""
        build = partial(compiled_graph, compiler=self.compiler, rescue=self.rescue)
        return Variants(self.facts, partial(Lifted, self.backward.gradients, build, self.compiler.policy))

    @cached_property
    def _simplified(self) -> Variants[Graph]:
        return Variants(self.facts, partial(simplify, self.backward.gradients.graph, self.compiler.policy))

    def interpret(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """One torch call a node, with no detach after them, so that batches and tangents come through."""
        graph = self._simplified.get()
        values: dict[Node, Any] = dict(zip(graph.inputs, tensors, strict=True))
        with torch_private.without_autocast():
            for node in graph.nodes:
                if node not in values:
                    values[node] = evaluate(node, *(values[x] for x in node.inputs))
        return [values[x].clone() for x in graph.outputs]


def _is_like(tensor: torch.Tensor, node: Node) -> bool:
    return tensor.shape == concrete(node.shape) and tensor.dtype == node.dtype and tensor.device == node.device


def _backward(ctx: Any, given: list[Any]) -> Gradients:
    passes: Passes = ctx.passes
    return passes.run(given, passes.facts and ctx.sizes, ctx, is_usual=True)


def _backward_of_unusual(graph: Passes, given: Sequence[torch.Tensor | None], unwanted: tuple[int, ...]) -> Gradients:
    """For tensors that no kernel can read as they are: lazy, batched, dual or of a subclass."""

    def backward_for(tensors: Sequence[torch.Tensor]) -> _Backward:
        present = iter(tensors)
        return graph.backward([None if x is None else next(present) for x in given], unwanted)

    def run(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        backward = backward_for(tensors)
        if not torch.is_grad_enabled():
            return backward.interpret(tensors)
        ordinary = all(map(torch_private.is_in_memory, tensors)) and not torch_private.in_transform()
        if ordinary and all(unpack_dual(x).tangent is None for x in tensors):
            return backward.with_graph(list(tensors))
        # Autograd does not see a Function that is applied to a batch, so each member gets a call of its own.
        if (found := torch_private.map_over_batch(run, tensors)) is not None:
            return found
        raise RuntimeError(
            f"tgrad cannot run the backward pass of `{graph.compiler.name}` with create_graph=True on cotangents "
            "that are dual, of a tensor subclass, or from torch.func.grad. Call the function in that context too."
        )

    tensors = [torch_private.materialized(x) for x in given if x is not None]
    backward = backward_for(tensors)
    with contextlib.suppress(Unsupported):
        return backward.in_order(backward.lifted.get()(tensors))
    return backward.in_order(run(tensors))
