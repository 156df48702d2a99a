"""Records ATen calls as IR while they run for real."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tgrad import ir, torch_private
from tgrad.errors import Unsupported, as_unsupported
from tgrad.frontend import caught_errors, cudnn_rnn, foreach, lowerings, schemas
from tgrad.frontend.aliasing import Cell, Memory
from tgrad.frontend.draws import Draws
from tgrad.frontend.guards import Unwatched, own_line, user_line
from tgrad.frontend.library import RecordFormula
from tgrad.frontend.observed import Observed
from tgrad.frontend.out_of_memory import is_out_of_memory, run_on_shapes
from tgrad.frontend.schemas import Op, aten, tensors_in
from tgrad.frontend.size_limit import OpCounter
from tgrad.frontend.transcript import Transcript
from tgrad.frontend.translator import Translator
from tgrad.frontend.unseen import ReadOnlyArguments, blank_value, formula_reads_values, holds_only
from tgrad.frontend.values import convert, pack, packed_type
from tgrad.ir import Node
from tgrad.ir.strides import may_overlap

_METADATA_QUERIES = {
    aten.is_same_size.default,
    aten._fused_sdp_choice.default,
    aten._has_compatible_shallow_copy_type.default,
    aten._use_cudnn_ctc_loss.default,
    aten._has_same_storage_numel.default,
}


class Recorder(torch_private.DispatchMode):
    """Never disturbs the run. At the first op that it cannot record it sets `failure`, and from then on only runs ops.

    `on_unknown` binds a tensor that no recorded op made. `before_effect(op, args, kwargs)` runs ahead of each op.
    `record_formula` gives the derivatives of library calls, which it records with a Recorder of its own.
    """

    translator_type = Translator

    def __init__(
        self,
        on_unknown: Callable[[torch.Tensor], None],
        before_effect: Callable[[Op, Sequence[Any], Mapping[str, Any]], None] | None = None,
        record_formula: RecordFormula | None = None,
    ) -> None:
        super().__init__()
        self.memory = Memory(on_unknown)
        self.failure: Unsupported | None = None
        self.checks: list[Node] = []
        self.constants: dict[Node, torch.Tensor] = {}
        self.library_results: list[list[Node]] = []
        self.random = False
        self.draws = Draws()
        self.ops = OpCounter()
        self.checkpoint = 0  # the number of the one that is running, if any
        self._outer_backward = torch_private.running_backward()
        self.has_stopped = False  # it has failed, and no longer looks at ops at all
        self._paused: Callable[..., None] | None = None
        self.data_dependent = False  # some shape came from values
        self.sized_by: list[Node] = []  # the library calls whose results' sizes Python may have relied on
        self.observed = Observed()
        self.accepts_literals = True
        self.out_of_memory: Exception | None = None  # if set, the run's results have shapes and no values
        self.new_views: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # (source, view), while someone asks
        self.transcript = Transcript()
        self._always_run: set[Node] = set()  # among those; their readers may be empty, and so be dropped later
        self._before_effect = before_effect
        self._blank: set[Cell] = set()  # from `empty`, and not used since
        self._whole_storages: Any = WeakIdKeyDictionary()  # tensors that `set_` pointed at a storage, and their views
        self._made_in_handlers: list[Node] = []  # by ops whose errors the function might catch
        self._translator = self.translator_type(self.memory, self.draws, record_formula)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self, torch_private.resolving_lazy_views(False):
            yield

    def pause(self, before_op: Callable[..., None] | None) -> None:
        """From now on ops only run, after `before_op(op, args, kwargs)`. None ends that."""
        self._paused = before_op

    def detach(self) -> None:
        """Drops the callbacks, once the run is over."""
        self._before_effect = self.memory.on_unknown = None

    def fail(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = as_unsupported(error).with_traceback(None)  # whose frames hold tensors
            self.failure.where = self.failure.where or user_line()
            self.failure.own_line = own_line()

    def stop(self, cause: Unsupported) -> None:
        self.fail(cause)
        self.has_stopped = True

    def check_unused_ops(self, inputs: Collection[Node], results: Sequence[Node]) -> None:
        """An op whose result is not used must still run if the function might catch its error."""
        live = set(ir.ancestors([*results, *self.checks]))
        for call in self.sized_by:  # its sizes are checked only if it runs
            if call in live and call not in self._always_run:
                continue
            if all(x in inputs or x in self.constants or x.op.kind is not ir.Kind.INPUT for x in ir.ancestors([call])):
                self.checks.append(call)
        used, known = [*results, *self.checks], {*inputs, *self.constants}
        for flag in caught_errors.unused_that_may_raise(self._made_in_handlers, used, known):
            with ir.coming_from(flag.origin):
                self._check(flag, True)

    def origin(self, name: str) -> ir.NodeOrigin:
        backward = torch_private.running_backward()
        return ir.NodeOrigin(name, user_line(), self.checkpoint, 0 if backward == self._outer_backward else backward)

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        if self.failure is None:
            try:
                action(*args)
            except Exception as error:
                self.fail(error)

    def __torch_dispatch__(self, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.has_stopped or self._paused:
            if self._paused:
                self._paused(op, args, kwargs)
            with torch_private.resolving_lazy_views(True):
                return foreach.moving_versions(op, args, lambda: self._run_unrecorded(op, args, kwargs))
        with Unwatched(), torch_private.without_torch_function(), torch_private.resolving_lazy_views(True):
            if self.failure is None and torch_private.is_composite(op):  # autograd expands these, when it runs
                with self.recording():
                    return torch_private.expand_composite(op, *args, **kwargs)
            if any(self.memory.is_protected(tensor) for tensor, _ in schemas.written(op, args, kwargs)):
                raise RuntimeError("it writes to a tensor that it did not create")
            if self._reaches_whole_storage(op, args):
                return self._run_on_whole_storage(op, args, kwargs)
            return foreach.moving_versions(op, args, lambda: self._run_and_record(op, args, kwargs))

    def _run_unrecorded(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _reaches_whole_storage(self, op: Op, args: Sequence[Any]) -> bool:
        if op is aten.set_.source_Storage and self.memory.knows(args[0]):
            return self.memory.alias(args[0]).cell.source is None and not args[0].numel()
        return schemas.is_view(op) and args[0] in self._whole_storages and not self.memory.knows(args[0])

    def _run_on_whole_storage(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Torch does this to find the flat buffer of an RNN's weights. To any other op, the result is unknown."""
        output = op(*args, **kwargs)
        if self.memory.knows(args[0]):
            self.memory.forget(args[0])
        self._whole_storages.update((tensor, None) for tensor in tensors_in(output))
        return output

    def _run_and_record(self, op: Op, given: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args = given
        try:
            args = cudnn_rnn.recorded_arguments(op, given)
        except Unsupported as cause:
            self.fail(cause)
        if self.failure is not None:
            return op(*given, **kwargs)
        origin = self.origin(schemas.name_of(op))
        self.attempt(self._prepare, op, args, kwargs, origin)
        if self.failure is not None:
            return op(*given, **kwargs)
        read_only = ReadOnlyArguments(op, args, kwargs)
        try:
            output = self._run(op, given, kwargs)
        except Exception as error:
            with ir.coming_from(origin):
                self.attempt(self._record_error, error, op, args, kwargs)
            raise
        self.attempt(read_only.check)
        self.attempt(self._transcribe, op, args, kwargs, output)
        with ir.coming_from(origin):
            self.attempt(self._record, op, args, kwargs, output)
        return output

    def _run(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.out_of_memory = error.with_traceback(None)
        return run_on_shapes(op, args, kwargs, self.out_of_memory)

    def _transcribe(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        self.transcript.add_call(op, args, kwargs, output)

    def _prepare(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], origin: ir.NodeOrigin) -> None:
        if op.namespace in ("c10d", "_c10d_functional"):
            raise Unsupported(f"it communicates with other processes through {op}")
        if not schemas.is_view(op) and (cause := self.ops.add((origin.op, origin.line))) is not None:
            return self.stop(cause)
        if (formula := formula_reads_values()) is not None:
            raise Unsupported(f"it runs {formula}, which reads a tensor in C++, where tgrad cannot see it")
        if op is not aten.lift_fresh.default:
            for tensor in tensors_in((args, kwargs)):
                if (cell := self.memory.alias(tensor).cell) in self._blank:
                    self._blank.remove(cell)
                    if not holds_only(tensor, blank_value(tensor.dtype)):
                        raise Unsupported("one of its ops fills a tensor in C++, where tgrad cannot see it")
        if schemas.is_random(op, args, kwargs):
            self.draws.before(op, args, kwargs)
        if self._before_effect:
            self._before_effect(op, args, kwargs)

    def _record_error(self, error: Exception, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """If the trace is ever finished, the function has caught this error."""
        if not (is_out_of_memory(error) or caught_errors.follows_from_types(error, op, args, kwargs)):
            self.random |= schemas.is_random(op, args, kwargs)
            self._check(caught_errors.raises_again(error, op, args, kwargs, self.memory), True)

    def _record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if op.namespace == "profiler" or op in _METADATA_QUERIES:
            return
        if op is aten.lift_fresh.default:
            self._record_literal(output)
        elif op is aten.detach.default:
            self._record_detached(output, args[0])
        elif op is aten._local_scalar_dense.default and not args[0].is_complex():
            self._record_item(args[0], output)
        elif torch.Tag.inplace_view in op.tags:
            self._record_reshaping_in_place(op, args, kwargs)
        elif schemas.is_view(op):
            for position, view in enumerate(tensors_in(output)):
                view_op = self._translator.view_op(op, args, kwargs, output, position)
                view = self._translator.new_view(view, args[0], view_op)
                self.memory.bind_view(view, args[0], view_op)
                if self.new_views is not None:
                    self.new_views.append((args[0], view))
        elif schemas.is_uninitialised(op):
            self._record_uninitialised(output, self._shape_of_new(op, args, output), schemas.written(op, args, kwargs))
        elif foreach.is_foreach(op) and (calls := foreach.single_calls(op, args, kwargs, output)):
            for call in calls:
                self._record(*call)
        else:
            self.random |= schemas.is_random(op, args, kwargs)
            if not self._translator.lower(op, args, kwargs, output):
                self._record_library_call(op, args, kwargs, output)
            if (first := next(tensors_in(output), None)) is not None and caught_errors.is_in_handler():
                self._made_in_handlers.append(self.memory.alias(self._translator.standing_for(first)).cell.value)

    def _record_detached(self, detached: torch.Tensor, source: torch.Tensor) -> None:
        self.memory.bind_detached(detached, source)

    def _record_item(self, tensor: torch.Tensor, value: ir.Scalar) -> None:
        self.observed.add_item(value)
        self._check(self.memory.read(tensor, differentiable=False), value)

    def _record_library_call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        self.observed.add_results(op, args, schemas.fresh_results(op, args, kwargs, output))
        self._call_library(op, args, kwargs, output)

    def _call_library(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        results, flag = self._translator.call_library(op, args, kwargs, output)
        self.library_results.append(results)
        if schemas.shape_depends_on_values(op, args):
            self.data_dependent = True
            self._guess_sizes(results[0].inputs[0], must_run=True)
        elif op.namespace != "aten" and not torch_private.inside_backward():  # nothing says what its sizes follow
            self._guess_sizes(results[0].inputs[0], must_run=not all(result.numel for result in results))
        if flag is not None:
            self._check(flag, True)

    def _guess_sizes(self, call: Node, must_run: bool) -> None:
        """Only running the call checks the sizes of its results. Nothing reads an empty one, so that must run."""
        self.sized_by.append(call)
        if must_run:
            self._always_run.add(call)

    def _shape_of_new(self, op: Op, args: Sequence[Any], tensor: torch.Tensor) -> ir.Shape:
        return tuple(tensor.shape)

    def _record_uninitialised(
        self, tensor: torch.Tensor, shape: ir.Shape, writes: Sequence[tuple[torch.Tensor, bool]]
    ) -> None:
        like = packed_type(tensor)
        if may_overlap(like.shape, like.strides):
            raise Unsupported("it makes a tensor whose elements share memory")
        fill = blank_value(tensor.dtype)
        tensor.fill_(fill)  # so that the two runs can be compared
        value = ir.full(fill, shape, tensor.dtype.to_real(), like.device)
        self._translator.store(tensor, pack(convert(value, tensor.dtype)), writes)
        tensor = self._translator.standing_for(tensor)
        if tensor.is_cpu and not self.out_of_memory and self.memory.alias(tensor).cell.source is None:
            self._blank.add(self.memory.alias(tensor).cell)

    def _check(self, value: Node, seen: ir.Scalar) -> None:
        if ir.constant_of(value) is None:
            self.checks.append(ir.expect(value, seen))

    def _record_literal(self, tensor: torch.Tensor) -> None:
        if not self.accepts_literals:
            raise Unsupported(
                "it builds a tensor from an array, or from a list of tensors, which tgrad cannot see into"
            )
        shape, _, dtype, device = packed_type(tensor)
        if tensor.numel() == 1 and not tensor.is_complex() and not tensor.is_meta:
            value = ir.full(tensor.item(), shape, dtype, device)
        else:
            value = ir.placeholder("constant", shape, dtype, device, tracked=False)
            self.constants[value] = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).clone()
        self.memory.bind(tensor, value)

    def _record_reshaping_in_place(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        tensor, twin = args[0], schemas.functional_twin(op)
        if op is aten.as_strided_.default and self.memory.restride(tensor):
            return
        if twin is None or twin not in lowerings.REAL or self.memory.alias(tensor).cell.source is tensor:
            raise Unsupported(f"it changes a tensor's shape or storage in place with {schemas.name_of(op)}")
        self.memory.bind_view(tensor, tensor, self._translator.view_op(twin, args, kwargs, tensor, 0))
