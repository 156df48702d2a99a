"""Primitives without operands: inputs, constants and iota."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tgrad.ir.node import Kind, Node, Primitive, Scalar, make


def placeholder(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, tracked: bool) -> Node:
    """A new input, distinct from every other."""
    return Node(INPUT, (), (name,), tuple(shape), dtype, device, tracked and dtype.is_floating_point)


def placeholder_like(name: str, like: Node, *, tracked: bool) -> Node:
    return placeholder(name, like.shape, like.dtype, like.device, tracked=tracked)


def _unbound(*args: Any) -> NoReturn:
    raise ValueError("an input has no value of its own")


INPUT = Primitive("input", Kind.INPUT, _unbound, _unbound, attributes="name")


@functools.lru_cache(maxsize=1024)
def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def representable(value: Scalar, dtype: torch.dtype) -> Scalar:
    if dtype == torch.bool:
        return bool(value)
    if dtype == torch.float64 or (dtype.is_floating_point and value in (0, 1, -1)):
        return float(value)
    if dtype.is_floating_point:
        return _rounded(float(value), dtype)
    limits = torch.iinfo(dtype)
    return (int(value) - limits.min) % (1 << limits.bits) + limits.min


def full(value: Scalar, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Node:
    return make(CONST, (), (representable(value, dtype), tuple(shape), dtype, device), shape, dtype, device)


def full_like(x: Node, value: Scalar, shape: Sequence[int] | None = None) -> Node:
    return full(value, x.shape if shape is None else shape, x.dtype, x.device)


def constant_of(x: Node) -> Scalar | None:
    """The value of every element, if `x` is a constant."""
    value: Scalar | None = x.attrs.value if x.op is CONST else None
    return value


CONST = Primitive(
    "const",
    Kind.SOURCE,
    full,
    lambda node: torch.full((), node.attrs.value, dtype=node.dtype, device=node.device).expand(node.shape),
    attributes="value shape dtype device",
)


def index_dtype(size: int) -> torch.dtype:
    """The narrowest dtype in which kernels can count to `size`."""
    return torch.int32 if size < 2**31 else torch.int64


def iota(size: int, dtype: torch.dtype, device: torch.device) -> Node:
    """0, 1, ..., size - 1, in int32 or int64."""
    return make(IOTA, (), (size, dtype, device), (size,), dtype, device)


IOTA = Primitive(
    "iota",
    Kind.SOURCE,
    iota,
    lambda node: torch.arange(node.numel, dtype=node.dtype, device=node.device),
    attributes="size dtype device",
)
