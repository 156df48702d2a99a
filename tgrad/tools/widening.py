"""Runs a function in float64, for a reference that rounding hardly touches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad.frontend import schemas


def is_inexact(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@contextlib.contextmanager
def lent(loans: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Meanwhile the first tensor of each pair holds the second's data, wherever the function finds it."""
    held = [(x.data, torch_private.version(x)) for x, _ in loans]
    try:
        for x, data in loans:
            x.data = data
        yield
    finally:
        for (x, _), (data, version) in zip(loans, held, strict=True):
            x.data = data
            if version is not None:  # its own data was not written to
                torch_private.set_version(x, version)


class InFloat64(torch_private.DispatchMode):
    """Widens what wide arguments do not reach: tensors that the function captures or creates, and its own casts."""

    def __init__(self) -> None:
        super().__init__()
        self.was_needed = False
        self.written: set[int] = set()  # storages

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(schemas.tensors_in((args, kwargs)))
        written = schemas.written(op, args, kwargs)
        self.written.update(torch_private.storage_id(x) for x, _ in written if x.layout == torch.strided)
        if schemas.is_view(op):
            return op(*args, **kwargs)
        kept = {id(x) for x, is_declared in written if is_declared}

        def widen(x: Tensor | torch.dtype) -> Tensor | torch.dtype:
            dtype = x.dtype if isinstance(x, Tensor) else x
            if wide_dtype(dtype) == dtype or id(x) in kept:
                return x
            self.was_needed = True
            return x.to(wide_dtype(dtype)) if isinstance(x, Tensor) else wide_dtype(dtype)

        if operands:  # a constant is made as the function makes it, and only then widened
            args, kwargs = schemas.map_instances((Tensor, torch.dtype), widen, (args, kwargs))
        return schemas.map_instances(Tensor, widen, op(*args, **kwargs))
