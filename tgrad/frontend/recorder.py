"""Records ATen calls as IR while they run for real."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tgrad import ir, torch_private
from tgrad.errors import Unsupported, as_unsupported
from tgrad.frontend import caught_errors, cudnn_rnn, lowerings, schemas
from tgrad.frontend.aliasing import BoundWrite, Cell, Memory, ViewOp
from tgrad.frontend.draws import Draws
from tgrad.frontend.formulas import record_formula
from tgrad.frontend.guards import user_line
from tgrad.frontend.library import Transfer, routine_for, transferred
from tgrad.frontend.lowerings.derivatives import overwriting, with_zero_gradient
from tgrad.frontend.lowerings.registry import ON_EMPTY, Site
from tgrad.frontend.out_of_memory import is_out_of_memory, run_on_shapes
from tgrad.frontend.partial_writes import IndexedWrite, selected_by
from tgrad.frontend.schemas import Op, aten, map_instances, tensors_in
from tgrad.frontend.transcript import Transcript
from tgrad.frontend.unseen import ReadOnlyArguments, blank_value, formula_reads_values, holds_only
from tgrad.frontend.values import (
    Complex,
    Value,
    convert,
    has_kernels,
    library_type,
    pack,
    packed_type,
    unpack,
    without_kernels,
)
from tgrad.ir import Node, TensorType
from tgrad.ir.strides import may_overlap

_METADATA_QUERIES = {
    aten.is_same_size.default,
    aten._fused_sdp_choice.default,
    aten._has_compatible_shallow_copy_type.default,
    aten._use_cudnn_ctc_loss.default,
    aten._has_same_storage_numel.default,
}
# These never read their first argument, and yet eager gives it a gradient of zeros.
_OVERWRITING = {"copy", "fill", "zero", "uniform", "bernoulli", "exponential", "random"}
MAX_OPS = 20_000  # in one call, not counting views


class Recorder(torch_private.DispatchMode):
    """Never disturbs the run: after the first thing that it cannot follow, it keeps the cause and only passes calls on.

    `on_unknown` binds a tensor that no recorded op made. `before_effect(op, args, kwargs)` runs ahead of each op.
    """

    def __init__(
        self,
        on_unknown: Callable[[torch.Tensor], None],
        before_effect: Callable[[Op, Sequence[Any], Mapping[str, Any]], None] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory(on_unknown)
        self.failure: Unsupported | None = None
        self.checks: list[Node] = []
        self.constants: dict[Node, torch.Tensor] = {}
        self.library_results: list[list[Node]] = []
        self.random = False
        self.draws = Draws()
        self.op_count = 0
        self.has_stopped = False  # it has failed, and no longer looks at ops at all
        self.data_dependent = False  # some shape came from values
        self.accepts_literals = True
        self.out_of_memory: Exception | None = None  # if set, the run's results have shapes and no values
        self.new_views: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # (source, view), while someone asks
        self.transcript = Transcript()
        self._before_effect = before_effect
        self._blank: set[Cell] = set()  # from `empty`, and not used since
        self._whole_storages: Any = WeakIdKeyDictionary()  # tensors that `set_` pointed at a storage, and their views
        self._made_in_handlers: list[Node] = []  # by ops whose errors the function might catch
        self._record_formula = functools.partial(record_formula, Recorder)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self, torch_private.resolving_lazy_views(False):
            yield

    def detach(self) -> None:
        """Drops the callbacks, once the run is over."""
        self._before_effect = self.memory.on_unknown = None

    def fail(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = as_unsupported(error).with_traceback(None)  # whose frames hold tensors
            self.failure.where = self.failure.where or user_line()

    def stop(self, cause: Unsupported) -> None:
        self.fail(cause)
        self.has_stopped = True

    def check_unused_ops(self, inputs: Collection[Node], results: Sequence[Node]) -> None:
        """An op whose result is not used must still run if the function might catch its error."""
        used, known = [*results, *self.checks], {*inputs, *self.constants}
        for flag in caught_errors.unused_that_may_raise(self._made_in_handlers, used, known):
            with ir.coming_from(flag.origin):
                self._check(flag, True)

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        if self.failure is None:
            try:
                action(*args)
            except Exception as error:
                self.fail(error)

    def __torch_dispatch__(self, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.has_stopped:
            with torch_private.resolving_lazy_views(True):
                return op(*args, **kwargs)
        hook = sys.getprofile()
        if callable(hook):  # before Python 3.12 cProfile's is not, and could not be put back
            sys.setprofile(None)
        try:
            with torch_private.without_torch_function(), torch_private.resolving_lazy_views(True):
                if self.failure is None and torch_private.is_composite(op):  # autograd expands these, when it runs
                    with self.recording():
                        return torch_private.expand_composite(op, *args, **kwargs)
                if any(self.memory.is_protected(tensor) for tensor, _ in schemas.written(op, args, kwargs)):
                    raise RuntimeError("it writes to a tensor that it did not create")
                if self._reaches_whole_storage(op, args):
                    return self._run_on_whole_storage(op, args, kwargs)
                return self._run_and_record(op, args, kwargs)
        finally:
            if callable(hook):
                sys.setprofile(hook)

    def _reaches_whole_storage(self, op: Op, args: Sequence[Any]) -> bool:
        if op is aten.set_.source_Storage and self.memory.knows(args[0]):
            return self.memory.alias(args[0]).cell.source is None and not args[0].numel()
        return schemas.is_view(op) and args[0] in self._whole_storages and not self.memory.knows(args[0])

    def _run_on_whole_storage(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Torch finds the flat buffer of an RNN's weights so. Any other use of the result is of an unknown tensor."""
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
        self.attempt(self._prepare, op, args, kwargs)
        if self.failure is not None:
            return op(*given, **kwargs)
        origin = ir.NodeOrigin(schemas.name_of(op), user_line())
        read_only = ReadOnlyArguments(op, args, kwargs)
        try:
            output = self._run(op, given, kwargs)
        except Exception as error:
            with ir.coming_from(origin):
                self.attempt(self._record_error, error, op, args, kwargs)
            raise
        self.attempt(read_only.check)
        self.attempt(self.transcript.add_call, op, args, kwargs, output)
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

    def _prepare(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.namespace in ("c10d", "_c10d_functional"):
            raise Unsupported(f"it communicates with other processes through {op}")
        self.op_count += not schemas.is_view(op)
        if self.op_count > MAX_OPS:
            return self.stop(Unsupported(f"it runs more than {MAX_OPS:,} ops, which is the limit for one graph"))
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
            self.memory.bind_detached(output, args[0])
        elif op is aten._local_scalar_dense.default and not args[0].is_complex():
            self._check(self.memory.read(args[0], differentiable=False), output)
        elif torch.Tag.inplace_view in op.tags:
            self._record_reshaping_in_place(op, args, kwargs)
        elif schemas.is_view(op):
            for position, view in enumerate(tensors_in(output)):
                self.memory.bind_view(view, args[0], self._view_op(op, args, kwargs, output, position))
                if self.new_views is not None:
                    self.new_views.append((args[0], view))
        elif schemas.is_uninitialised(op):
            self._record_uninitialised(output, schemas.written(op, args, kwargs))
        else:
            self.random |= schemas.is_random(op, args, kwargs)
            if not self._record_lowered(op, args, kwargs, output):
                self._record_library(op, args, kwargs, output)
            if (first := next(tensors_in(output), None)) is not None and caught_errors.is_in_handler():
                self._made_in_handlers.append(self.memory.alias(first).cell.value)

    def _record_uninitialised(self, tensor: torch.Tensor, writes: Sequence[tuple[torch.Tensor, bool]]) -> None:
        shape, strides, _, device = packed_type(tensor)
        if may_overlap(shape, strides):
            raise Unsupported("it makes a tensor whose elements share memory")
        fill = blank_value(tensor.dtype)
        tensor.fill_(fill)  # so that the two runs can be compared
        value = ir.full(fill, tensor.shape, tensor.dtype.to_real(), device)
        self._store(tensor, _fitted(value, tensor), writes)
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
        self.memory.bind_view(tensor, tensor, self._view_op(twin, args, kwargs, tensor, 0))

    def _view_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any, position: int) -> ViewOp:
        source, *rest = args
        dtype, several = source.dtype, not isinstance(output, torch.Tensor)
        view = output[position] if several else output
        site = Site([TensorType.of(view)], _no_key, position=position)

        def replay(tensor: torch.Tensor) -> torch.Tensor:
            replayed: torch.Tensor = op(tensor, *rest, **kwargs)[position] if several else op(tensor, *rest, **kwargs)
            return replayed

        if schemas.name_of(op) == "as_strided":
            return lowerings.strided_view_op(self.memory.alias(source), source, view, replay)
        lowering = (lowerings.COMPLEX if dtype.is_complex or view.is_complex() else lowerings.REAL).get(op)
        if lowering is not None and has_kernels(dtype) and has_kernels(view.dtype):
            return ViewOp(lambda node: pack(lowering(site, unpack(node, dtype), *rest, **kwargs)), replay)
        routine, _, _ = routine_for(op, args, kwargs, output, self._record_formula)
        if view.is_floating_point() and not has_kernels(view.dtype) and self.memory.read(source).tracked:
            raise without_kernels(view.dtype)
        return ViewOp(lambda node: ir.library(routine, [node])[position], replay, writable=False)

    def _record_lowered(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> bool:
        results, touched = list(tensors_in(output)), list(tensors_in((args, kwargs, output)))
        table = lowerings.COMPLEX if any(tensor.is_complex() for tensor in touched) else lowerings.REAL
        writes = schemas.written(op, args, kwargs)
        outs = schemas.out_parameters(op)
        lowered_op = schemas.functional_twin(op) if outs or (writes and op not in table) else op
        inputs = {name: value for name, value in kwargs.items() if name not in outs}
        if (
            lowered_op not in table
            or not results
            or not all(has_kernels(tensor.dtype) for tensor in touched)
            or any(isinstance(x, torch.Generator) for x in (*args, *inputs.values()))
        ):
            return False
        from_cpu: set[Node] = set()
        site = Site([TensorType.of(tensor) for tensor in results], self.draws.key, from_cpu=from_cpu)
        operands = list(tensors_in((args, inputs)))

        def value_of(tensor: torch.Tensor) -> Value:
            value = self.memory.read(tensor)
            if value.device != site.device:
                value = transferred(value, site.device, _how_transferred(value, op, args, kwargs))
                from_cpu.update([value] if tensor.is_cpu else [])
            return unpack(value, tensor.dtype)

        if not any(tensor.numel() for tensor in (*results, *(tensor for tensor, _ in writes))):
            nothing = [ir.full(0, shape, dtype, device) for shape, _, dtype, device in map(packed_type, results)]
            values = with_zero_gradient(nothing, [self.memory.read(tensor) for tensor in operands])
        elif lowered_op not in ON_EMPTY and not all(tensor.numel() for tensor in (results[0], *operands)):
            return False
        else:
            call_args, call_kwargs = map_instances(torch.Tensor, value_of, (args, inputs))
            lowered = table[lowered_op](site, *call_args, **call_kwargs)
            if lowered is NotImplemented:
                return False
            pairs = [(lowered, output)] if isinstance(output, torch.Tensor) else zip(lowered, output, strict=True)
            values = [_fitted(value, tensor) for value, tensor in pairs if tensor is not None]
            if schemas.name_of(op).removesuffix("_") in _OVERWRITING and self.memory.is_whole(args[0]):
                values = [overwriting(self.memory.read(args[0]), values[0])]
        for position, value in site.writes.items():
            self._store(args[position], _fitted(value, args[position]), writes)
        by = self._indexed_write(op, args, kwargs) if writes else None
        for tensor, value in zip(results, values, strict=True):
            self._store(tensor, value, writes, by)
        return True

    def _record_library(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if op.namespace != "aten" and output is None and not schemas.written(op, args, kwargs):
            raise Unsupported(f"it calls {op}, which returns nothing and so must have an effect")
        routine, operands, results = routine_for(op, args, kwargs, output, self._record_formula)
        writes = schemas.written(op, args, kwargs)
        memories = {torch_private.storage_id(tensor) for tensor in operands}
        # cuDNN's RNN returns the weights' flat buffer last, for its backward op alone.
        for tensor in results[:-1] if op is cudnn_rnn.FORWARD else results:
            if torch_private.storage_id(tensor) in memories and not any(tensor is x for x, _ in writes):
                raise Unsupported(f"{op} returned one of its arguments without saying so in its schema")
        nodes = [self.memory.read(tensor) for tensor in operands]
        # An `out=` tensor may just have been resized, and its old value is never read.
        nodes = [
            node if node.shape == like.shape else ir.full_like(node, 0, like.shape)
            for node, like in zip(nodes, routine.operands, strict=True)
        ]
        values = (self.draws.library if routine.random else ir.library)(routine, nodes)
        for value in values:
            if value.tracked and value.dtype not in ir.DTYPES:  # its gradients would have to be summed
                raise without_kernels(value.dtype)
        self.library_results.append(values)
        self.data_dependent |= schemas.shape_depends_on_values(op, args)
        if len(values) > len(results):
            self._check(values[-1], True)
        if op.namespace != "aten":  # a custom op bumps versions before it reaches the recorder
            for tensor, _ in writes:
                self.memory.alias(tensor).cell.version = None
        by = self._indexed_write(op, args, kwargs) if writes else None
        for tensor, value in zip(results, values, strict=False):
            self._store(tensor, value, writes, by)

    def _indexed_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundWrite | None:
        selection = selected_by(op, args)
        if selection is None or list(tensors_in(kwargs)) or (window := self.memory.window(args[0])) is None:
            return None
        slotted, operands = schemas.with_slots(args[1:])
        types = [self.memory.alias(args[0]).cell.type, *map(library_type, operands)]
        nodes = [self.memory.read(tensor, differentiable=False) for tensor in operands]
        return IndexedWrite(window, types, selection.elements, op, slotted, kwargs), nodes

    def _store(
        self,
        tensor: torch.Tensor,
        value: Node,
        writes: Sequence[tuple[torch.Tensor, bool]],
        by: BoundWrite | None = None,
    ) -> None:
        is_declared = next((is_declared for written, is_declared in writes if written is tensor), None)
        if is_declared is None:
            self.memory.bind(tensor, value)
        elif self.memory.read(tensor, differentiable=False).shape == value.shape:
            self.memory.write(tensor, value, bumps_version=is_declared, by=by)
        elif (cell := self.memory.alias(tensor).cell).source is None and cell.value.numel == 0:
            self.memory.bind(tensor, value)
        else:
            raise Unsupported("it resizes an `out=` tensor")


def _how_transferred(value: Node, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Transfer:
    if schemas.argument(op, "non_blocking", args, kwargs):
        return Transfer.NON_BLOCKING
    return Transfer.AS_NUMBER if value.device.type == "cpu" and not value.ndim else Transfer.BLOCKING


def _no_key(device: torch.device) -> NoReturn:
    raise ValueError("a view draws no random numbers")


def _fitted(value: Value, tensor: torch.Tensor) -> Node:
    """A lowering's result in eager's dtype and shape. It may have kept reduced axes, or not yet be broadcast."""

    def fit(node: Node) -> Node:
        return (ir.reshape if node.numel == tensor.numel() else ir.broadcast)(node, tuple(tensor.shape))

    shape, _, dtype, device = packed_type(tensor)
    if not tensor.numel():
        return ir.full(0, shape, dtype, device)
    value = convert(value, tensor.dtype)
    return pack(Complex(fit(value.re), fit(value.im))) if isinstance(value, Complex) else fit(value)
