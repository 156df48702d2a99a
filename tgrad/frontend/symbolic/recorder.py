"""Records a run whose tensors have symbolic sizes. Each op runs for real, and its lowering says what its sizes are."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import lowerings, schemas
from tgrad.frontend.aliasing import BoundWrite, ViewOp
from tgrad.frontend.observed import Source
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.schemas import Op, aten, map_instances, tensors_in
from tgrad.frontend.symbolic.batch_sizes import batch_sizes
from tgrad.frontend.symbolic.list_ops import HeldNumbers
from tgrad.frontend.symbolic.numbers import NumberNode, traced, untraced
from tgrad.frontend.symbolic.profile import Symbols
from tgrad.frontend.symbolic.result_sizes import Candidates, convolved_shape, guessed_size
from tgrad.frontend.symbolic.tensors import SizedTensor, placement, run_for_real, sized, sized_result
from tgrad.frontend.translator import Translator
from tgrad.frontend.values import library_type, plain, storage_offset
from tgrad.ir import Node, Shape, TensorType, size
from tgrad.ir.calls import measure
from tgrad.ir.conditions import Facts, decide
from tgrad.ir.markers import STOP
from tgrad.ir.movement import RESHAPE
from tgrad.ir.size import Symbol, concrete, fixed, symbols_in
from tgrad.ir.strides import dense_strides, same_layout, symbolic_strides

_EXACT = {
    torch.float32: 2**24,
    torch.float64: 2**53,
    torch.int32: 2**31,
    torch.int64: 2**63,
}  # whole numbers up to here


def _has_symbols(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(type(x) is SizedTensor for x in tensors_in((args, kwargs))) or bool(symbols_in((args, kwargs)))


def _settled(node: Node) -> Node:
    """Torch treats sizes 0 and 1 apart, in strides, broadcasts and errors, so a tensor's symbolic size is neither."""
    return ir.reshape(node, [concrete(n) if n <= 1 and decide(n, "==", concrete(n)) else n for n in node.shape])


def _keep_order_of_axes(x: SizedTensor) -> None:
    """Torch lays a result out in the order of its operands' strides, and goes by size where two of those are equal."""
    shape, strides = x.symbolic_type[:2]
    axes = [(stride, n) for stride, n in zip(strides, shape, strict=True) if concrete(stride) and concrete(n) > 1]
    for inner, outer in itertools.pairwise(sorted(axes, key=concrete)):
        for a, b in zip(inner, outer, strict=True):
            if decide(a, "<", b):
                break
            decide(a, "==", b)


def _shape_of(node: Node, real: torch.Tensor) -> Shape:
    return node.shape[: real.ndim]  # without the last axis of a complex value


def _without_added_constant(node: Node) -> tuple[Node, int]:
    added = 0
    while True:
        if node.op in (STOP, RESHAPE):
            node = node.inputs[0]
        elif node.op.name == "add" and not added and (constant := ir.constant_of(node.inputs[1])) and constant % 1 == 0:
            node, added = node.inputs[0], int(constant)
        else:
            return node, added


class SymbolicTranslator(Translator):
    """Leaves in `sized` what stands for each real result whose sizes are symbolic."""

    sized: dict[int, torch.Tensor]

    def view_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any, position: int) -> ViewOp:
        if schemas.name_of(op) == "as_strided" and _has_symbols(args, kwargs):
            offset = schemas.argument(op, "storage_offset", args, kwargs)
            offset = storage_offset(args[0]) if offset is None else offset
            output = sized(plain(output), tuple(args[1]), tuple(args[2]), offset)
        view_op = super().view_op(op, args, kwargs, output, position)
        return dataclasses.replace(view_op, lower=lambda node: _settled(view_op.lower(node)))

    def view_layout(self, real: torch.Tensor, source: torch.Tensor, view_op: ViewOp) -> tuple[Shape, Shape, int | None]:
        """The offset is None where the strides are only a guess. No value depends on those."""
        like = library_type(source)
        probe = ir.placeholder("source", like.shape, like.dtype, like.device, tracked=False)
        view = view_op.lower(probe)
        shape, own = _shape_of(view, real), TensorType.of(source).strides
        exact = None if real.is_complex() or source.is_complex() else placement(view, probe, own)
        if exact is not None and not same_layout(real.shape, concrete(exact[0]), real.stride()):
            exact = None
        diagonals = map(sum, itertools.combinations(own, 2))
        steps = [*own, *diagonals, *(n * stride for stride in own for n in range(2, 17))]

        def stride_at(axis: int) -> int:
            value = real.stride(axis)
            return next((stride for stride in steps if concrete(stride) == value), value)

        strides = symbolic_strides(shape, real.stride(), stride_at)
        if exact is None or storage_offset(source) is None:
            return shape, strides, None
        strides = tuple(guess if n == 1 else found for n, guess, found in zip(shape, strides, exact[0], strict=True))
        return shape, strides, storage_offset(source) + exact[1]

    def new_view(self, view: torch.Tensor, source: torch.Tensor, view_op: ViewOp) -> torch.Tensor:
        layout = self.view_layout(view, source, view_op)
        if type(source) is not SizedTensor and not symbols_in(layout):
            return view
        return self.sized.setdefault(id(view), sized(view, *layout))

    def standing_for(self, result: torch.Tensor) -> torch.Tensor:
        return self.sized.get(id(result), result)

    def lower(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> bool:
        is_empty = not all(plain(x).numel() for x in tensors_in(output))  # then no lowering gives its other sizes
        return not (is_empty and _has_symbols(args, kwargs)) and super().lower(op, args, kwargs, output)

    def store(
        self,
        tensor: torch.Tensor,
        value: Node,
        writes: Sequence[tuple[torch.Tensor, bool]],
        by: BoundWrite | None = None,
    ) -> None:
        if symbols_in(value.shape) and symbols_in((value := _settled(value)).shape):
            is_new = type(tensor) is not SizedTensor and not any(tensor is x for x, _ in writes)
            if is_new:
                tensor = self.sized.setdefault(id(tensor), sized_result(tensor, _shape_of(value, tensor)))
        super().store(tensor, value, writes, by)


class SymbolicRecorder(Recorder):
    """A plain run of the same call has just succeeded, so this one may give up at any point, by raising.

    Without `symbols` it records a derivative, where nothing can be left to a check.
    """

    translator_type = SymbolicTranslator
    _translator: SymbolicTranslator

    def __init__(self, facts: Facts, symbols: Symbols | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._facts, self._symbols = facts, symbols
        self.items: dict[Node, Any] = {}  # inputs of one element, as numbers that the guard reads
        self.is_external: Callable[[Node], bool] = lambda _: False
        self._outcome: Any = None  # what an op gives Python in place of its real numbers
        self.next_results: Sequence[TensorType] = ()  # of the next library call, where those are known
        self.held: HeldNumbers | None = None  # of the running call of a foreach or fused op

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        with self._facts.open():
            super().attempt(action, *args)

    def _run_and_record(self, op: Op, given: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is torch_private.SYM_IS_CONTIGUOUS or op.namespace == "prim":
            return self._answer(op, given, kwargs)
        self._translator.sized, self._outcome = {}, None
        (given, kwargs), batches = untraced((given, kwargs)), batch_sizes.get()
        if self.held is not None and self.held.name == schemas.name_of(op):
            (given, kwargs), self.held = self.held.put_into(op, given, kwargs), None
        if batches is not None and batches.in_transform:
            given, kwargs = map_instances(int, batches.lifted, (given, kwargs))
        output = None if self.failure else super()._run_and_record(op, given, kwargs)
        if self.failure is not None:
            raise self.failure
        output = output if self._outcome is None else self._outcome
        output = map_instances(torch.Tensor, self._translator.standing_for, output)
        self._translator.sized, self._outcome = {}, None  # autograd wants the only reference to a result
        if batches is not None and batches.in_transform:
            batches.note([TensorType.of(x).shape for x in tensors_in((given, kwargs, output))])
        return output

    def _answer(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.namespace == "prim":
            return run_for_real(op, args, kwargs)
        sizes, strides = ([NumberNode(n) for n in each] for each in TensorType.of(args[0])[:2])
        if schemas.argument(op, "memory_format", args, kwargs) in (torch.channels_last, torch.channels_last_3d):
            fits = len(sizes) == (4 if args[-1] is torch.channels_last else 5)
            return fits and sizes[0].is_channels_last_contiguous_2d(sizes, strides).bool_()
        return NumberNode(0).is_contiguous(sizes, strides).bool_()

    def _run(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return run_for_real(op, args, kwargs)

    def _run_unrecorded(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is torch_private.SYM_IS_CONTIGUOUS:
            return self._answer(op, args, kwargs)
        return run_for_real(op, args, kwargs)

    def detach(self) -> None:
        super().detach()
        self.is_external = lambda _: False

    def pause(self, before_op: Callable[..., None] | None) -> None:
        """What is not recorded leaves no condition."""
        super().pause(before_op)
        size.decider.set(self._facts if before_op is None else Facts(self._facts))

    def _transcribe(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        """The plain run's transcript serves."""

    def _record_error(self, error: Exception, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if _has_symbols(args, kwargs):
            raise Unsupported(f"it goes on after an error from {schemas.name_of(op)}, which may depend on a size")
        super()._record_error(error, op, args, kwargs)

    def _record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if op is aten.is_same_size.default and args[0].ndim == args[1].ndim:
            shapes = (TensorType.of(x).shape for x in args)
            all(decide(a, "==", b) for a, b in zip(*shapes, strict=True))  # which leaves the answer's conditions
        for x in tensors_in((args, kwargs)) if self._symbols is not None and not schemas.is_view(op) else ():
            if type(x) is SizedTensor and not x.real_tensor.is_contiguous():
                _keep_order_of_axes(x)
        super()._record(op, args, kwargs, output)

    def _record_detached(self, detached: torch.Tensor, source: torch.Tensor) -> None:
        if type(source) is SizedTensor:
            like = sized(detached, *source.symbolic_type[:2], source.symbolic_offset)
            detached = self._translator.sized.setdefault(id(detached), like)
        super()._record_detached(detached, source)

    def _record_item(self, tensor: torch.Tensor, value: ir.Scalar) -> None:
        source, node = self.observed.add_item(value), self.memory.read(tensor, differentiable=False)
        profile = self._symbols.profile if self._symbols else None
        is_changing = profile is not None and source in profile.changing and source not in profile.fixed
        if self._symbols is None or type(value) is bool or not is_changing or ir.constant_of(node) is not None:
            return self._check(node, value)
        if (number := self._number_on_host(node, source, value)) is not None:
            self._outcome = traced(number)
            return
        earlier = next((x.attrs.symbol for x in self.checks if x.op.name == "measure" and x.inputs[0] is node), None)
        symbol = earlier or self._symbols.new(source, value)
        if earlier is None:
            self.checks.append(measure(node, symbol))
        self._outcome = traced(symbol.number)

    def _number_on_host(self, node: Node, source: Source, value: Any) -> Any:
        """For a CPU input plus a whole number, as an optimizer's step count is. The guard reads that input."""
        node, added = _without_added_constant(node)
        if self._symbols is None or not (self.is_external(node) and node.device.type == "cpu" and node.dtype in _EXACT):
            return None
        if node not in self.items:
            own = self._symbols.counter(source, value, added) if added else self._symbols.new(source, value, early=True)
            self.items[node] = own.number
        number = self.items[node]
        is_exact = not added or (number % 1 == 0 and abs(number) < _EXACT[node.dtype] - abs(added))
        return (number + added if added else number) if is_exact and concrete(number) + added == value else None

    def _shape_of_new(self, op: Op, args: Sequence[Any], tensor: torch.Tensor) -> Shape:
        values = map_instances(torch.Tensor, lambda x: ir.full(0, TensorType.of(x).shape, torch.bool, x.device), args)
        shape = tuple(lowerings.creation.shape_of_new(op, values))
        if schemas.name_of(op).endswith("empty_strided"):  # the result will be taken to be dense
            dense = dense_strides(shape, tensor.stride())
            if not all(n == 1 or decide(a, "==", b) for n, a, b in zip(shape, args[-1], dense, strict=True)):
                shape, _ = fixed((shape, args[-1]))
        return shape

    def _record_library_call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        fresh = schemas.fresh_results(op, args, kwargs, output)
        if isinstance(output, list) and args and isinstance(args[0], torch.Tensor):  # its length may follow a size
            fixed((TensorType.of(args[0]).shape, args[1:]))
        candidates, binds = Candidates(args, kwargs), dict[Symbol, tuple[int, int]]()
        is_symbolic, known, self.next_results = _has_symbols(args, kwargs), self.next_results, ()
        for position, (real, sources) in enumerate(zip(fresh, self.observed.add_results(op, args, fresh), strict=True)):
            if known:
                shape = known[position].shape[: real.ndim]
            elif (convolved := convolved_shape(op, args)) is not None and concrete(convolved) == real.shape:
                shape = convolved
            elif self._symbols is None:
                shape = candidates.sure_shape(real)
            elif is_symbolic or schemas.shape_depends_on_values(op, args):
                sizes = [
                    guessed_size(n, source, candidates, candidates.at_axis(real.ndim, axis), self._symbols)
                    for axis, (n, source) in enumerate(zip(real.shape, sources, strict=True))
                ]
                binds |= {n: (position, axis) for axis, n in enumerate(sizes) if isinstance(n, Symbol)}
                shape = tuple(n.number if isinstance(n, Symbol) else n for n in sizes)
            else:
                continue
            if symbols_in(shape):
                shape = _settled(ir.full(0, shape, torch.bool, real.device)).shape
                self._translator.sized[id(real)] = sized_result(real, shape)
        self._call_library(op, args, kwargs, map_instances(torch.Tensor, self._translator.standing_for, output))
        call = self.library_results[-1][0].inputs[0]
        if binds:
            call.attrs.routine.binds = binds
            self.checks.append(call)
        elif is_symbolic and not torch_private.inside_backward():
            self._guess_sizes(call, must_run=not all(real.numel() for real in fresh))
        if is_symbolic and op.namespace == "aten" and isinstance(output, tuple):  # its numbers are sizes
            self._outcome = tuple(traced(candidates.only(y)) if type(y) is int else y for y in output)

    def _record_reshaping_in_place(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        tensor, twin = args[0], schemas.functional_twin(op)
        if type(tensor) is not SizedTensor:
            if symbols_in((args, kwargs)):
                raise Unsupported(f"it gives a tensor symbolic sizes in place with {schemas.name_of(op)}")
            return super()._record_reshaping_in_place(op, args, kwargs)
        real, old = tensor.real_tensor, tensor.symbolic_type
        if op is aten.as_strided_.default:  # the plain run has made sure that it moves no element
            layout = old.shape, sized_result(real, old.shape).symbolic_type.strides, tensor.symbolic_offset
        else:
            view_op = self._translator.view_op(twin, args, kwargs, real, 0)
            layout = self._translator.view_layout(real, tensor, view_op)
            self.memory.bind_view(tensor, tensor, view_op)
        tensor.symbolic_type, tensor.symbolic_offset = old._replace(shape=layout[0], strides=layout[1]), layout[2]
        torch_private.set_sizes(tensor, *traced((*layout[:2], layout[2] or 0)))
        if op is aten.as_strided_.default:
            self.memory.restride(tensor)
