"""Lets tracing go on when eager runs out of memory, since the compiled program may well fit.

The result that did not fit, and everything computed from it, is a tensor with a shape and no values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.frontend.schemas import Op, map_instances, tensors_in


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


class ShapeOnlyTensor(torch.Tensor):
    """A tensor without values. An op that needs them raises `error`, the one that eager ran into."""

    error: Exception
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        error = next(x.error for x in tensors_in((args, kwargs)) if isinstance(x, ShapeOnlyTensor))
        return run_on_shapes(op, args, kwargs or {}, error)


def run_on_shapes(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception) -> Any:
    tensors = list(tensors_in((args, kwargs)))
    devices = [kwargs.get("device"), *(x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu")]
    device = next(filter(None, devices))
    twins = {id(x): on_meta(x) for x in tensors}
    originals = {id(twins[id(x)]): x for x in tensors}
    meta_args, meta_kwargs = map_instances(torch.Tensor, lambda x: twins[id(x)], (args, dict(kwargs)))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = torch.device("meta")
    try:
        output = op(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):
        raise error from None
    if any((x.shape, x.stride()) != (twins[id(x)].shape, twins[id(x)].stride()) for x in tensors):
        raise error

    def shape_only(meta: torch.Tensor) -> torch.Tensor:
        if id(meta) in originals:  # written in place
            return originals[id(meta)]
        tensor: ShapeOnlyTensor = torch_private.tensor_without_storage(ShapeOnlyTensor, meta, device)
        tensor.error = error
        return tensor

    return map_instances(torch.Tensor, shape_only, output)


def on_meta(x: torch.Tensor) -> torch.Tensor:
    memory = torch.empty(2**60 // x.element_size(), dtype=x.dtype, device="meta")
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())
