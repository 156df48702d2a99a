"""Translates one ATen call that has just run into IR: by its lowering if it has one, or else as a library call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import cudnn_rnn, fused_attention, lowerings, schemas
from tgrad.frontend.aliasing import BoundWrite, Memory, ViewOp
from tgrad.frontend.draws import Draws
from tgrad.frontend.library import RecordFormula, Transfer, routine_for, transferred
from tgrad.frontend.lowerings.derivatives import overwriting, with_zero_gradient
from tgrad.frontend.lowerings.registry import ON_EMPTY, Site
from tgrad.frontend.partial_writes import IndexedWrite, indexing_of
from tgrad.frontend.schemas import Op, map_instances, tensors_in
from tgrad.frontend.values import (
    Complex,
    Value,
    convert,
    has_kernels,
    library_type,
    pack,
    packed_type,
    plain,
    unpack,
    without_kernels,
)
from tgrad.ir import Node, TensorType
from tgrad.ir.size import concrete, symbols_in

# These never read their first argument, and yet eager gives it a gradient of zeros.
_OVERWRITING = {"copy", "fill", "zero", "uniform", "bernoulli", "exponential", "random"}


class Translator:
    """Reads each call's operands from `memory`, and stores its results there."""

    def __init__(self, memory: Memory, draws: Draws, record_formula: RecordFormula | None) -> None:
        self._memory, self._draws, self._record_formula = memory, draws, record_formula

    def view_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any, position: int) -> ViewOp:
        """How the view at `position` of the output is made from the first argument."""
        source, *rest = args
        dtype, several = source.dtype, not isinstance(output, torch.Tensor)
        view = output[position] if several else output
        site = Site([TensorType.of(plain(view))], _no_key, position=position)
        is_symbolic = bool(symbols_in((rest, kwargs)))

        def replay(tensor: torch.Tensor) -> torch.Tensor:
            views = op(tensor, *concrete(rest), **concrete(kwargs)) if is_symbolic else op(tensor, *rest, **kwargs)
            replayed: torch.Tensor = views[position] if several else views
            return replayed

        if schemas.name_of(op) == "as_strided":
            return lowerings.strided_view_op(self._memory.alias(source), source, view, replay)
        lowering = (lowerings.COMPLEX if dtype.is_complex or view.is_complex() else lowerings.REAL).get(op)
        if lowering is not None and has_kernels(dtype) and has_kernels(view.dtype):
            return ViewOp(lambda node: pack(lowering(site, unpack(node, dtype), *rest, **kwargs)), replay)
        routine, _, _ = routine_for(op, args, kwargs, output, self._record_formula)
        if view.is_floating_point() and not has_kernels(view.dtype) and self._memory.read(source).tracked:
            raise without_kernels(view.dtype)
        return ViewOp(lambda node: ir.library(routine, [node])[position], replay, writable=False)

    def new_view(self, view: torch.Tensor, source: torch.Tensor, view_op: ViewOp) -> torch.Tensor:
        """What the function gets for a view that an op has made."""
        return view

    def standing_for(self, result: torch.Tensor) -> torch.Tensor:
        """What the function gets for a result that has been stored."""
        return result

    def lower(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> bool:
        """False if no lowering takes this call."""
        if op in lowerings.optimizers.RULES:
            return self._lower_on_lists(op, args, kwargs, output)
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
            or (not self._draws.in_kernels and schemas.is_random(op, args, kwargs))
        ):
            return False
        from_cpu: set[Node] = set()
        site = Site([TensorType.of(plain(tensor)) for tensor in results], self._draws.key, from_cpu=from_cpu)
        operands = list(tensors_in((args, inputs)))

        def value_of(tensor: torch.Tensor) -> Value:
            value = self._memory.read(tensor)
            if value.device != site.device:
                value = transferred(value, site.device, _how_transferred(value, op, args, kwargs))
                if tensor.is_cpu:
                    from_cpu.add(value)
            return unpack(value, tensor.dtype)

        if not any(plain(tensor).numel() for tensor in (*results, *(tensor for tensor, _ in writes))):
            if schemas.shape_depends_on_values(op, args):  # other values may give some elements
                return False
            if schemas.is_differentiated(args, kwargs) and not schemas.is_random(op, args, kwargs):
                return False  # torch's formula tells what the gradient depends on
            nothing = [ir.full(0, shape, dtype, device) for shape, _, dtype, device in map(packed_type, results)]
            values = with_zero_gradient(nothing, [self._memory.read(tensor) for tensor in operands])
        elif lowered_op not in ON_EMPTY and not all(plain(tensor).numel() for tensor in (results[0], *operands)):
            return False
        else:
            call_args, call_kwargs = map_instances(torch.Tensor, value_of, (args, inputs))
            lowered = table[lowered_op](site, *call_args, **call_kwargs)
            if lowered is NotImplemented:
                return False
            pairs = [(lowered, output)] if isinstance(output, torch.Tensor) else zip(lowered, output, strict=True)
            values = [fitted(value, plain(tensor)) for value, tensor in pairs if tensor is not None]
            if schemas.name_of(op).removesuffix("_") in _OVERWRITING and self._memory.is_whole(args[0]):
                values = [overwriting(old := self._memory.read(args[0]), ir.with_sizes(values[0], old.shape))]
        for position, value in site.writes.items():
            self.store(args[position], fitted(value, plain(args[position])), writes)
        by = self._indexed_write(op, args, kwargs) if writes else None
        for tensor, value in zip(results, values, strict=True):
            self.store(tensor, value, writes, by)
        return True

    def _lower_on_lists(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> bool:
        arguments, writes = schemas.arguments(op, args, kwargs), schemas.written(op, args, kwargs)
        cells = {self._memory.alias(tensor).cell for tensor, _ in writes}
        if len(cells) < len(writes) or schemas.is_differentiated(args, kwargs):
            return False
        if not lowerings.optimizers.takes(op, map_instances(torch.Tensor, plain, arguments)):
            return False
        device = next(tensors_in(args)).device

        def value_of(tensor: torch.Tensor) -> Node:
            return transferred(self._memory.read(tensor, differentiable=False), device, Transfer.AS_NUMBER)

        new = lowerings.optimizers.RULES[op](**map_instances(torch.Tensor, value_of, arguments))
        for name, values in new.items():
            for tensor, value in zip(tensors_in(arguments.get(name, output)), values, strict=True):
                self.store(tensor, fitted(value, plain(tensor)), writes)
        return True

    def call_library(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any
    ) -> tuple[list[Node], Node | None]:
        """Returns the call's results, and the one among them that must be true on every run, if it has such a flag."""
        if op.namespace != "aten" and output is None and not schemas.written(op, args, kwargs):
            raise Unsupported(f"it calls {op}, which returns nothing and so must have an effect")
        routine, operands, results = routine_for(op, args, kwargs, output, self._record_formula)
        routine.own_derivative = fused_attention.derivative_of(op, args, kwargs, output)
        writes = schemas.written(op, args, kwargs)
        memories = {torch_private.storage_id(tensor) for tensor in operands}
        # cuDNN's RNN returns the weights' flat buffer last, for its backward op alone.
        for tensor in results[:-1] if op is cudnn_rnn.FORWARD else results:
            if torch_private.storage_id(tensor) in memories and not any(tensor is x for x, _ in writes):
                raise Unsupported(f"{op} returned one of its arguments without saying so in its schema")
        nodes = [self._memory.read(tensor) for tensor in operands]
        # An `out=` tensor may just have been resized, and its old value is never read.
        nodes = [
            node if node.shape == like.shape else ir.full_like(node, 0, like.shape)
            for node, like in zip(nodes, routine.operands, strict=True)
        ]
        values = (self._draws.library if routine.random else ir.library)(routine, nodes)
        for value in values:
            if value.tracked and value.dtype not in ir.DTYPES:  # its gradients would have to be summed
                raise without_kernels(value.dtype)
        if op.namespace != "aten":  # a custom op bumps versions before it reaches the recorder
            for tensor, _ in writes:
                self._memory.alias(tensor).cell.version = None
        by = self._indexed_write(op, args, kwargs) if writes else None
        for tensor, value in zip(results, values, strict=False):
            self.store(tensor, value, writes, by)
        flag = values[-1] if len(values) > len(results) else None
        return values, flag

    def _indexed_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundWrite | None:
        indexing = indexing_of(op, args)
        if indexing is None or list(tensors_in(kwargs)):
            return None
        window = self._memory.window(args[0])
        if window is None:
            return None
        slotted, operands = schemas.with_slots(args[1:])
        types = [self._memory.alias(args[0]).cell.type, *map(library_type, operands)]
        nodes = [self._memory.read(tensor, differentiable=False) for tensor in operands]
        count = indexing.count(map_instances(torch.Tensor, plain, args))
        return IndexedWrite(window, types, count, indexing, op, slotted, kwargs), nodes

    def store(
        self,
        tensor: torch.Tensor,
        value: Node,
        writes: Sequence[tuple[torch.Tensor, bool]],
        by: BoundWrite | None = None,
    ) -> None:
        """Binds a new result, or writes to one of the arguments in `writes`."""
        is_declared = next((is_declared for written, is_declared in writes if written is tensor), None)
        if is_declared is None:
            self._memory.bind(tensor, value)
        elif concrete(shape := self._memory.read(tensor, differentiable=False).shape) == concrete(value.shape):
            self._memory.write(tensor, ir.with_sizes(value, shape), bumps_version=is_declared, by=by)
        elif (cell := self._memory.alias(tensor).cell).source is None and cell.value.numel == 0:
            self._memory.bind(tensor, value)
        else:
            raise Unsupported("it resizes an `out=` tensor")


def _how_transferred(value: Node, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Transfer:
    if schemas.argument(op, "non_blocking", args, kwargs):
        return Transfer.NON_BLOCKING
    return Transfer.AS_NUMBER if value.device.type == "cpu" and not value.ndim else Transfer.BLOCKING


def _no_key(device: torch.device) -> NoReturn:
    raise ValueError("a view draws no random numbers")


def fitted(value: Value, tensor: torch.Tensor) -> Node:
    """A lowering's result in eager's dtype and rank. It may have kept or dropped axes of size 1."""

    def fit(node: Node) -> Node:
        sizes = [size for size in node.shape if size != 1]
        if concrete(sizes) != [size for size in tensor.shape if size != 1]:
            raise ValueError(f"the lowering gave {node}, where eager gave the shape {tuple(tensor.shape)}")
        return ir.reshape(node, [1 if size == 1 else sizes.pop(0) for size in tensor.shape])

    if not tensor.numel():  # some ops return an empty vector for a result that they do not compute
        has_shape = concrete(value.shape) == tensor.shape
        value = ir.full(0, value.shape if has_shape else tensor.shape, tensor.dtype.to_real(), tensor.device)
    value = convert(value, tensor.dtype)
    return pack(Complex(fit(value.re), fit(value.im))) if isinstance(value, Complex) else fit(value)
