"""Tensors that report symbolic sizes to Python, to autograd and to torch's composite ops, and hold a real one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.schemas import Op, map_instances, tensors_in
from tgrad.frontend.symbolic.numbers import traced, untraced
from tgrad.frontend.values import plain
from tgrad.ir import Node, Shape, TensorType
from tgrad.ir.conditions import known
from tgrad.ir.movement import NARROW, PAD, VIEWS, strides_of_view
from tgrad.ir.size import concrete
from tgrad.ir.strides import dense_strides, same_layout, symbolic_strides


class SizedTensor(torch.Tensor):
    """Outside a symbolic run, an op on it gives plain tensors."""

    __slots__ = ("real_tensor", "symbolic_offset", "symbolic_type")
    __torch_function__ = torch_private.no_torch_function
    real_tensor: torch.Tensor
    symbolic_type: TensorType
    symbolic_offset: int | None  # None if the strides are only a guess

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_for_real(op, args, kwargs or {})


def sized(real: torch.Tensor, shape: Shape, strides: Shape, offset: int | None = 0) -> SizedTensor:
    if concrete(shape) != real.shape:
        raise Unsupported(f"it has a tensor of shape {tuple(real.shape)} where tgrad computed {shape}")
    tensor: SizedTensor = torch_private.tensor_with_sizes(SizedTensor, real, *traced((shape, strides, offset or 0)))
    tensor.real_tensor, tensor.symbolic_offset = real, offset
    tensor.symbolic_type = TensorType(shape, strides, real.dtype, real.device)
    return tensor


def sized_result(real: torch.Tensor, shape: Shape) -> SizedTensor:
    """For a tensor in memory of its own."""
    strides = real.stride()
    if not same_layout(real.shape, strides, dense := dense_strides(real.shape, strides)):
        strides = dense
    return sized(real, shape, symbolic_strides(shape, strides, strides.__getitem__))


def run_for_real(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An argument that the op returns comes back as it was given."""
    given = {id(plain(x)): x for x in tensors_in((args, kwargs))}
    real_args, real_kwargs = concrete(untraced(map_instances(SizedTensor, plain, (args, kwargs))))
    return map_instances(torch.Tensor, lambda y: given.get(id(y), y), op(*real_args, **real_kwargs))


class Unrecorded(torch_private.DispatchMode):
    """Runs ops for real. Autograd may hand symbolic sizes to an op that has no symbolic tensor."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return run_for_real(op, args, kwargs or {})


class _Sizing(torch_private.DispatchMode):
    def __init__(self, shape: Shape, twin: SizedTensor | None) -> None:
        super().__init__()
        self._shape, self._twin = shape, twin

    def __torch_dispatch__(self, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (twin := self._twin) is None:
            return sized_result(run_for_real(op, args, kwargs or {}), self._shape)
        return sized(twin.real_tensor, self._shape, twin.symbolic_type.strides, twin.symbolic_offset)


def sized_copy(tensor: torch.Tensor, shape: Shape, twin: SizedTensor | None = None) -> torch.Tensor:
    """A clone, as autograd sees it, with these sizes. With a `twin`, it has that one's memory and layout."""
    with _Sizing(shape, twin):
        return tensor.clone()


def placement(view: Node, source: Node, strides: Shape) -> tuple[Shape, int] | None:
    """The strides and the offset of a view of `source`, if its lowering only moved through memory."""
    chain = []
    while view is not source:
        # A stepped slice pads its axis to a whole number of steps, and never reads the padding.
        if view.op not in VIEWS and not (view.op is PAD and known(view.attrs.before, "==", 0)):
            return None
        chain.append(view)
        view = view.inputs[0]
    offset = 0
    for step in reversed(chain):
        if step.op is NARROW:
            offset += step.attrs.start * strides[step.attrs.axis]
        if (found := strides_of_view(step, strides)) is None:
            return None
        strides = found
    return strides, offset
