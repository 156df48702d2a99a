"""Runs a graph on the tensors of torch.func and forward-mode AD.

Each step takes off the innermost transform and hands a derived graph to the next. Plain tensors get a program.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from tgrad import torch_private
from tgrad.autodiff.differentiable import Differentiable
from tgrad.errors import Unsupported
from tgrad.ir import size
from tgrad.ir.conditions import Facts, current_facts
from tgrad.ir.size import Symbol, symbols_in
from tgrad.ir.strides import symbolic_strides
from tgrad.lifting import derived
from tgrad.lifting.derived import Flags
from tgrad.policy import Policy
from tgrad.runtime.variants import Variants, decide_ranges

T = TypeVar("T")
Tensors = Sequence[torch.Tensor]
Run = Callable[[list[torch.Tensor]], Tensors]
Compile = Callable[[Differentiable], Run]

_KEPT_GRAPHS = 64


class _Derived:
    """What has been derived from one graph. Each may hold only for some of that graph's sizes."""

    def __init__(self) -> None:
        self.facts = current_facts()  # None at fixed sizes
        self._kept: dict[Hashable, Variants[Any]] = {}  # replaced, never changed

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (found := self._kept.get(key)) is None:
            found = Variants(self.facts, _plainly(make))
            self._kept = dict([*self._kept.items(), (key, found)][-_KEPT_GRAPHS:])
        made: T = found.get()
        return made


def _plainly(make: Callable[[], T]) -> Callable[[], T]:
    """Deriving a graph may run torch's formulas on samples, which no transform must see."""
    return torch_private.outside_transforms()(make)


class Lifted:
    """A graph as a function that any transform can be applied to. With `dynamic`, a second batch size is symbolic."""

    def __init__(self, source: Differentiable, compile: Compile, policy: Policy, *, dynamic: bool = True) -> None:
        self.source, self._compile, self._policy, self._dynamic = source, compile, policy, dynamic
        self._tracked = [x.tracked for x in source.graph.inputs]
        self._symbolic_shapes = [(at, x.shape) for at, x in enumerate(source.graph.inputs) if symbols_in(x.shape)]
        self._derived = _Derived()
        self._first_sizes: dict[Hashable, int] = {}
        self._at_any_size: dict[Hashable, tuple[Symbol, Variants[tuple[Lifted, Flags]]]] = {}

    def __call__(self, tensors: Tensors) -> Tensors:
        """Raises Unsupported, before it has run anything, for what it cannot do."""
        tensors = list(map(torch_private.without_ended_transforms, tensors))
        level = torch_private.innermost_transform()
        if level is not None and level.kind == "Vmap":
            return self._under_vmap(level, tensors)
        if level is not None and level.kind not in ("Grad", "Jvp"):
            raise Unsupported("it is called under torch.func.functionalize")
        is_own = [
            tracked and (level is None or level.wraps(x)) for x, tracked in zip(tensors, self._tracked, strict=True)
        ]
        if torch_private.in_dual_level():
            duals = {at: torch_private.unpack_dual(x) for at, x in enumerate(tensors) if is_own[at]}
            if duals := {at: pair for at, pair in duals.items() if pair[1] is not None}:
                return self._in_forward_mode(tensors, duals)
        records = torch.is_grad_enabled()
        wanted = tuple(records and own and x.requires_grad for x, own in zip(tensors, is_own, strict=True))
        if level is None:
            return self._on_plain(tensors, wanted)
        if not any(wanted):
            return level.below(self, tensors)
        backward = self._derived.get(("saving", wanted), lambda: _Backward(self, wanted))
        outputs: Tensors = torch_private.apply_at_one_level(_Jitted, backward, level, *tensors)
        return outputs[: len(self.source.results)]

    def like(self, source: Differentiable) -> Lifted:
        return Lifted(source, self._compile, self._policy, dynamic=self._dynamic)

    def saving(self, wanted: Flags) -> derived.Saving:
        return derived.saving(self.source, wanted, self._policy)

    def _batched(self, is_batched: Flags, randomness: str, count: int) -> tuple[Lifted, Flags]:
        source, batched_results = derived.batched(self.source, is_batched, count, randomness)
        if symbols_in(count):
            decide_ranges(source.graph)
        return self.like(source), batched_results

    def _under_vmap(self, level: torch_private.Transform, tensors: Tensors) -> Tensors:
        key, count = (tuple(map(level.wraps, tensors)), level.randomness), level.batch_size
        if count < 2 or not self._dynamic or self._first_sizes.setdefault(key, count) == count:
            lifted, batched_results = self._derived.get((key, count), partial(self._batched, *key, count))
            return level.below(lifted, tensors, batched_results)
        if key not in self._at_any_size:
            facts = Facts(self._derived.facts)
            symbol = Symbol(f"batch{facts.depth}", count, "the size of a vmap", least=2)
            make = _plainly(partial(self._batched, *key, symbol.number))
            self._at_any_size[key] = symbol, Variants(facts, make, tuned=True)
        symbol, variants = self._at_any_size[key]
        with size.bound({**size.values.get(), symbol: count}):
            lifted, batched_results = variants.get()
            return level.below(lifted, tensors, batched_results)

    def _in_forward_mode(self, tensors: Tensors, duals: dict[int, Any]) -> Tensors:
        is_dual = tuple(at in duals for at in range(len(tensors)))

        def make() -> tuple[Lifted, Flags]:
            source, has_tangent = derived.with_tangents(self.source, is_dual)
            return self.like(source), has_tangent

        lifted, has_tangent = self._derived.get(("tangents", is_dual), make)
        primals = [duals[at][0] if at in duals else x for at, x in enumerate(tensors)]
        found = lifted([*primals, *(tangent for _, tangent in duals.values())])
        tangents = iter(found[len(has_tangent) :])
        return [
            forward_ad.make_dual(y, next(tangents)) if has else y for y, has in zip(found, has_tangent, strict=False)
        ]

    def _on_plain(self, tensors: Tensors, wanted: Flags) -> Tensors:
        if not all(map(torch_private.is_in_memory, tensors)):
            if (level := torch_private.autograd_vmap_over(tensors)) is not None:
                return self._under_vmap(level, tensors)
            tensors = list(map(torch_private.materialized, tensors))
            if not all(map(torch_private.is_in_memory, tensors)):
                raise Unsupported("it is given a tensor subclass under a transform")
        strides = [x.stride() for x in tensors]
        for at, shape in self._symbolic_shapes:
            strides[at] = symbolic_strides(shape, strides[at], strides[at].__getitem__)
        key = (*strides, wanted, torch_private.is_deterministic())
        run = self._derived.get(key, lambda: self._compile(derived.for_tensors(self.source, strides, wanted)))
        if any(wanted):  # autograd must see no other input that requires grad
            tensors = [
                x.detach() if x.requires_grad and not flag else x for x, flag in zip(tensors, wanted, strict=True)
            ]
        return run(list(tensors))[: len(self.source.results)]


class _Backward:
    """What one level of `torch.func.grad` or `vjp` needs of a graph."""

    def __init__(self, owner: Lifted, wanted: Flags) -> None:
        self.saving = owner.saving(wanted)
        self.forward = owner if self.saving.source is owner.source else owner.like(self.saving.source)
        self.constant_results = [not flag for flag in derived.varying_results(self.saving.source, wanted)]
        self._passes = _Derived()

    def __call__(self, saved: Tensors, cotangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        key = (tuple(g is not None for g in cotangents), torch.is_grad_enabled())

        def make() -> tuple[Lifted, list[int]]:
            source, targets = derived.gradients(self.saving, *key)
            return self.forward.like(source), targets

        lifted, targets = self._passes.get(key, make)
        try:
            found = lifted([*saved, *(g for g in cotangents if g is not None)]) if targets else ()
        except Unsupported as cause:
            raise RuntimeError(f"tgrad cannot run a backward pass, because {cause.cause}") from cause
        by_input = dict(zip(targets, found, strict=True))
        return list(map(by_input.get, range(len(self.saving.wanted))))


class _Jitted(torch_private.SingleLevelFunction):  # type: ignore[misc]
    """A node in the autograd graph of one transform. Those below it record the graph's run for themselves."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, level: torch_private.Transform, *tensors: torch.Tensor) -> Any:
        with torch.enable_grad():
            outputs = level.below(backward.forward, tensors)
        at_hand = (*tensors, *outputs)
        ctx.backward_of, ctx.sizes = backward, size.values.get()
        ctx.save_for_backward(*(at_hand[place] for place in backward.saving.places))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*itertools.compress(outputs, backward.constant_results))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        with size.bound(dict(ctx.sizes)):
            return None, None, *ctx.backward_of(ctx.saved_tensors, cotangents)
