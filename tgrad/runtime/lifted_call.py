"""A compiled call under transforms: everything between the guarded objects and the function's return value."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.autodiff.differentiable import Differentiable
from tgrad.compile import differentiable
from tgrad.errors import Unsupported
from tgrad.frontend.samples import EagerRun
from tgrad.frontend.trace import Trace
from tgrad.frontend.undo import bookmark
from tgrad.frontend.values import as_real
from tgrad.ir import Graph, size
from tgrad.ir.loop import node_count
from tgrad.lifting.segments import segments
from tgrad.rewrites.simplify import simplify
from tgrad.runtime.backends import Compiler
from tgrad.runtime.bridge import compiled_graph
from tgrad.runtime.comparison import coarsest_rounding, compare
from tgrad.runtime.faults import BackwardRescue
from tgrad.runtime.interpreter import Interpreted
from tgrad.runtime.levels import Compile, Lifted, Run
from tgrad.runtime.variants import Variants, decide_ranges


class _Chain:
    """Runs a graph's segments, each on the very tensors that the earlier ones gave."""

    def __init__(self, source: Differentiable, lift: Callable[[Differentiable], Lifted]) -> None:
        self._source, self._segments = source, [(lift(x.source), x.reads, x.gives) for x in segments(source)]
        self._cuts: dict[Any, Any] = {cut.result: cut.node for cut in source.cuts}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values: dict[Any, torch.Tensor] = dict(zip(self._source.graph.inputs, inputs, strict=True))
        for lifted, reads, gives in self._segments:
            for name, value in zip(gives, lifted([values[x] for x in reads]), strict=True):
                values[name] = values[self._cuts.get(name, name)] = value
        return [values[at] for at in range(len(self._source.results))]


class LiftedCall:
    """It serves the calls whose tensors each transform sees as it saw `externals`, so eager would raise for none."""

    def __init__(
        self, trace: Trace, externals: Sequence[Any], compiler: Compiler, *, save_inputs: bool, dynamic: bool
    ) -> None:
        self.trace, self._policy, self._dynamic = trace, compiler.policy, dynamic
        self._input_count = len(trace.graph.inputs) - len(trace.constants)
        self._wrappings = self._wrappings_of(externals)
        self._save_inputs, self.planned_nodes = save_inputs, 0
        rescue = BackwardRescue(compiler, trace.transcript)
        self._compiled = self._lifted(functools.partial(compiled_graph, compiler=compiler, rescue=rescue))
        # Tangents flow in either grad mode, so the trace was made with it on. Otherwise the guard holds the mode.
        needs_grad = bool(trace.cuts) or any(result.requires_grad for result in trace.results)
        self._turns_grad_on = needs_grad and not (torch.is_grad_enabled() or torch_private.in_dual_level())
        self._batched_like: list[tuple[int, int]] = []  # results that eager batches as it does one of the inputs

    def _wrappings_of(self, externals: Sequence[Any]) -> list[Any]:
        return list(map(torch_private.wrapping_of, externals[: self._input_count]))

    def _lifted(self, compile: Compile) -> Variants[_Chain]:
        def specialise() -> _Chain:
            decide_ranges(self.trace.graph)
            source = differentiable(self.trace, self._policy, save_inputs=self._save_inputs, lifted=True)
            self.planned_nodes = node_count(source.graph)
            return _Chain(
                source, functools.partial(Lifted, compile=compile, policy=self._policy, dynamic=self._dynamic)
            )

        return Variants(self.trace.facts, specialise, tuned=True)

    def serves(self, externals: Sequence[Any]) -> bool:
        """A guard sees one sample, and not which transforms batch it or differentiate by it."""
        return self._wrappings_of(externals) == self._wrappings

    def __call__(self, externals: Sequence[Any]) -> Any:
        """If it raises, it has changed nothing."""
        rewind = bookmark(self.trace.generators) if self.trace.generators else None
        try:
            with self._at_sizes(externals):
                return self.trace.build(self._leaves(externals, self._compiled))
        except BaseException:
            if rewind:
                rewind()
            raise

    def _at_sizes(self, externals: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return size.bound({} if self.trace.facts is None else dict(externals[-1]))

    def _leaves(self, externals: Sequence[Any], lifted: Variants[_Chain]) -> list[Any]:
        trace = self.trace
        with torch.enable_grad() if self._turns_grad_on else contextlib.nullcontext():
            inputs = [*externals[: self._input_count], *trace.constants]
            for position in trace.unresolved_inputs:
                inputs[position] = as_real(inputs[position])
            results = lifted.get()(inputs)
            for position, like in self._batched_like:
                always = inputs[like].new_ones((), dtype=torch.bool, device=results[position].device)
                results[position] = torch.where(always, results[position], results[position])
            found = zip(results, trace.results, strict=True)
            results = [torch.view_as_complex(y) if result.is_complex else y for y, result in found]
        return [spec.make(externals, results) for spec in trace.output_specs]

    def checked_first_run(self, externals: Sequence[Any], run: EagerRun) -> Any:
        """Raises Unsupported if it does not do what the eager run did. That run's random draws have been taken back."""
        rewind, expected = bookmark(self.trace.generators), run.leaves()

        def again(lifted: Variants[_Chain]) -> list[Any]:
            rewind()
            return self._leaves(externals, lifted)

        def interpreted(evaluate: Callable[..., Any], *, with_checks: bool) -> list[torch.Tensor]:
            resume = bookmark(self.trace.generators)
            lifted = self._lifted(functools.partial(self._interpreted, evaluate))
            try:
                return [_whole(y) for y in again(lifted)]
            finally:
                resume()

        with self._at_sizes(externals):
            found = again(self._compiled)
            if len(found) != len(expected):
                raise Unsupported("it returns something else under a transform than for one sample")
            self._batched_like = self._lost_batches(externals, found, expected)
            found = again(self._compiled) if self._batched_like else found
            tensors = [at for at, y in enumerate(found) if isinstance(y, torch.Tensor) and y is not expected[at]]
            for at in tensors:
                _check_wrapping(found[at], expected[at])
            pairs = {at: (_whole(found[at]), _whole(expected[at])) for at in tensors}
            try:
                compare(pairs, interpreted, coarsest_rounding(self.trace.graph))
            except Unsupported:
                raise Unsupported("it computes or draws other values under a transform than for one sample") from None
            return self.trace.build(found)

    def _interpreted(self, evaluate: Callable[..., Any], source: Differentiable) -> Run:
        """Without the checks on values, which disturbed rounding would fail."""
        draws = [effect for effect in source.graph.effects if getattr(effect.attrs[0], "random", False)]
        graph = simplify(Graph(source.graph.inputs, source.graph.outputs, draws), self._policy)
        return Interpreted(graph, source.requests, evaluate)

    def _lost_batches(
        self, externals: Sequence[Any], found: Sequence[Any], expected: Sequence[Any]
    ) -> list[tuple[int, int]]:
        """`zeros_like(x)` is a constant in the graph, but the caller may write a batch into eager's."""
        lost = []
        for spec, own, eager in zip(self.trace.output_specs, found, expected, strict=True):
            if not spec.is_external:
                levels, wanted = _batch_levels(own), _batch_levels(eager)
                for position, more in enumerate(map(_batch_levels, externals[: self._input_count])):
                    if more <= wanted and not more <= levels:
                        lost.append((spec.position, position))
                        levels |= more
        return lost


def _batch_levels(tensor: torch.Tensor) -> set[int]:
    return {layer.level for layer in torch_private.wrapping_of(tensor) if layer.is_batch}


def _whole(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    with torch_private.outside_transforms():
        return as_real(torch_private.all_samples(leaf)[0])


def _check_wrapping(own: torch.Tensor, eager: Any) -> None:
    def tracking(x: torch.Tensor) -> set[int]:
        return {layer.level for layer in torch_private.wrapping_of(x) if layer.requires_grad}

    if not isinstance(eager, torch.Tensor) or (own.shape, own.dtype) != (eager.shape, eager.dtype):
        raise Unsupported("it returns something else under a transform than for one sample")
    if _batch_levels(own) != _batch_levels(eager):
        raise Unsupported("one of its results would not be batched as it is in eager")
    if not tracking(eager) <= tracking(own):
        raise Unsupported("one of its results would not require grad as it does in eager")
