"""A compiled call: everything between the guarded objects and the function's return value."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import compile, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.history import is_derived, owns_memory
from tgrad.frontend.outputs import OutputSpec
from tgrad.frontend.trace import Trace, Write
from tgrad.frontend.undo import bookmark
from tgrad.frontend.values import as_real, packed_type
from tgrad.ir.calls import ValueChanged
from tgrad.ir.loop import node_count
from tgrad.ir.size import concrete, symbols_in
from tgrad.ir.strides import span
from tgrad.ir.updates import UPDATE, Transaction, present_journal
from tgrad.rewrites.ownership import memory_of
from tgrad.runtime.backends import Compiler
from tgrad.runtime.bridge import compiled_graph
from tgrad.runtime.faults import BackwardRescue
from tgrad.runtime.overlap import first_shared
from tgrad.runtime.staged import Staging
from tgrad.runtime.writes import Call, Writes, pending


class CompiledCall:
    def __init__(
        self, trace: Trace, compiler: Compiler, *, save_inputs: bool = True, rescue: BackwardRescue | None = None
    ) -> None:
        self.trace, self.is_random = trace, bool(trace.generators)
        self.input_count = len(trace.graph.inputs) - len(trace.constants)
        layouts = zip(trace.graph.inputs, trace.input_strides, strict=True)
        self._input_bytes = [span(x.shape, strides) * x.dtype.itemsize for x, strides in layouts]
        self._spans_vary = bool(symbols_in(self._input_bytes))
        self._written = {write.target for write in trace.writes}
        self._versioned = [write.target for write in trace.writes if write.bumps_version]
        self.source = source = compile.differentiable(trace, compiler.policy, save_inputs=save_inputs)
        self.forward, self.policy = compiled_graph(source, compiler, rescue), compiler.policy
        self.planned_nodes = node_count(source.graph)
        saved = set(map(memory_of, self.forward.saved))
        self._must_own_memory = [at for at in trace.trusted if trace.graph.inputs[at] in saved]
        self.may_write_in_place = bool(trace.writes) and any(node.op is UPDATE for node in trace.graph.nodes)
        self._complex_results = [position for position, result in enumerate(trace.results) if result.is_complex]
        self.run = self._runner()
        """From the guarded objects to the return value. If it raises, it has written to none of them."""

    def specialised(self, externals: Sequence[Any]) -> contextlib.AbstractContextManager[CompiledCall]:
        """As for a SymbolicCall."""
        return contextlib.nullcontext(self)

    def _runner(self) -> Callable[[Sequence[Any]], Any]:
        """Most calls need little of `inputs` and `finish`, and a small function would notice their cost."""
        trace, forward = self.trace, self.forward
        prepares = (
            trace.constants or trace.made_to_require_grad or trace.differentiated_inputs or trace.unresolved_inputs
        )
        finishes = self._complex_results or any(r != OutputSpec(False, at) for at, r in enumerate(trace.output_specs))
        rewinds = self.is_random and trace.depends_on_values
        changes = trace.writes or trace.effects or trace.hooked
        if prepares or finishes or rewinds or changes or trace.backward_states or trace.facts:
            return self.__call__
        build, must_own_memory = trace.build, self._must_own_memory
        direct = forward.direct if torch.is_grad_enabled() else None  # the guard holds the mode to this

        def run(externals: Sequence[Any]) -> Any:
            for position in must_own_memory:
                if not externals[position].untyped_storage().resizable():  # `owns_memory`, without its frame
                    return self(externals)
            return build(direct(*externals) if direct else forward([*externals]))

        return run

    def __call__(self, externals: Sequence[Any], staging: Staging | None = None) -> Any:
        if not self._written:
            return self.finish(externals, self._results(externals, staging))
        is_refused = any(map(torch.Tensor.is_inference, map(externals.__getitem__, self._versioned)))
        if is_refused and not torch.is_inference_mode_enabled():
            raise RuntimeError("it writes to an inference tensor outside inference mode")
        updates = Writes()
        if not self.may_write_in_place:
            return self.finish(externals, self.results(externals, staging, updates), updates=updates)
        with contextlib.closing(transaction := Transaction()), transaction:
            return self.finish(externals, self.results(externals, staging, updates), updates=updates)

    def results(
        self, externals: Sequence[Any], staging: Staging | None = None, updates: Writes | None = None
    ) -> Sequence[torch.Tensor]:
        """Runs the forward program, which writes to its inputs only inside a transaction.

        With `updates`, it leaves its last phase there, and the inputs themselves stand for their new values.
        """
        token = pending.set(updates)
        try:
            return self._results(externals, staging)
        finally:
            pending.reset(token)

    def _results(self, externals: Sequence[Any], staging: Staging | None) -> Sequence[torch.Tensor]:
        for state in self.trace.backward_states:
            state.fetch(externals)
        if not (self.is_random and self.trace.depends_on_values):
            return self.forward(self.inputs(externals), staging)
        # Random values must not depend on which traces were tried first, or a checkpoint would draw others.
        rewind = bookmark(self.trace.generators)
        try:
            return self.forward(self.inputs(externals), staging)
        except ValueChanged:
            rewind()
            raise

    def _watch_backward_state(self, externals: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
        checks = [state.watch(externals) for state in self.trace.backward_states]

        def check_state(_: object) -> None:
            for check in checks:
                check()

        for node in {y.grad_fn for y in results}:
            if node is not None:
                node.register_prehook(check_state)

    def accepts(self, tensors: Sequence[Any]) -> bool:
        """Whether the program can read these in place of its inputs."""
        for tensor, node, strides in zip(tensors, self.trace.graph.inputs, self.trace.input_strides, strict=False):
            if packed_type(tensor) != (*concrete((node.shape, strides)), node.dtype, node.device):
                return False
        return True

    def inputs(self, externals: Sequence[Any]) -> list[torch.Tensor]:
        """Raises Unsupported if these tensors are related in a way that the trace's were not."""
        trace = self.trace
        inputs = [*externals[: self.input_count], *trace.constants]
        for position in self._must_own_memory:
            if not owns_memory(inputs[position]):
                raise ValueChanged(
                    f"`{trace.graph.inputs[position].attrs.name}` now shares memory with another library"
                )
        for position in trace.made_to_require_grad:
            externals[position].requires_grad_()
        if trace.writes or trace.differentiated_inputs:
            self.check_independence(inputs)
        for position in trace.unresolved_inputs:
            with torch.enable_grad():
                inputs[position] = as_real(inputs[position])
        return inputs

    def finish(
        self,
        externals: Sequence[Any],
        results: Sequence[torch.Tensor],
        writes: Sequence[Write] | None = None,
        updates: Writes | None = None,
    ) -> Any:
        """Makes `writes`, or by default all, and builds the return value."""
        trace = self.trace
        writes = trace.writes if writes is None else writes
        write_back = functools.partial(self.write_back, externals, results, writes, updates)
        if trace.effects is None:
            write_back()
            return self._output(externals, results)
        output, operands = self._output(externals, results)
        trace.effects.commit(operands, write_back)
        return output

    def _output(self, externals: Sequence[Any], results: Sequence[torch.Tensor]) -> Any:
        trace = self.trace
        if trace.backward_states:
            self._watch_backward_state(externals, results)
        if self._complex_results:
            results = list(results)
            for position in self._complex_results:
                with torch.enable_grad():
                    results[position] = torch.view_as_complex(results[position])
        found = [spec.make(externals, results) for spec in trace.output_specs]
        for at in reversed(trace.hooked):
            found.append(torch.empty(0, device="cpu", requires_grad=True) if at is None else results[at])
        return trace.build(found)

    def write_back(
        self,
        externals: Sequence[Any],
        results: Sequence[torch.Tensor],
        writes: Sequence[Write],
        updates: Writes | None = None,
    ) -> None:
        """An interrupt finds all of the writes made, or none."""
        if not writes:
            return
        targets, values, changed = [], [], []
        for position, result, bumps_version, _ in writes:
            target, value = externals[position], results[result]
            if value is not target and value.data_ptr() != (target.data_ptr() or None):
                targets.append(target if bumps_version else target.data)
                values.append(torch.view_as_complex(value) if target.is_complex() else value)
            elif bumps_version:
                changed.append(target)
        calls: list[Call] = [(torch_private.increment_versions, changed)] if changed else []
        if self.may_write_in_place and writes is self.trace.writes:
            calls.append((present_journal().clear,))
        if self.trace.unresolved_inputs:  # which torch cannot write to in bulk
            calls += [(target.copy_, value) for target, value in zip(targets, values, strict=True)]
        elif targets:
            calls.append((torch_private.copy_all, targets, values))
        with torch.no_grad() if targets else contextlib.nullcontext():
            (updates or Writes()).make(calls)

    def check_independence(self, inputs: Sequence[torch.Tensor]) -> None:
        trace = self.trace
        spans = concrete(self._input_bytes) if self._spans_vary and trace.writes else self._input_bytes
        if trace.writes and (target := first_shared(inputs, spans, self._written)) is not None:
            name = trace.graph.inputs[target].attrs.name
            raise Unsupported(f"it writes to `{name}`, which shares memory with another of its inputs")
        if trace.differentiated_inputs:
            sources = [inputs[position] for position in trace.differentiated_inputs]
            if any(x.grad_fn is not None and is_derived(x, sources) for x in inputs):
                raise Unsupported("it differentiates by one of its inputs, from which another input is derived")
