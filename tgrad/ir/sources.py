"""Primitives without operands: inputs, constants, run-time numbers and iota."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tgrad.ir.node import PRIMITIVES, Kind, Node, Primitive, Scalar, make
from tgrad.ir.size import Real, is_symbolic, real, rounded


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
    if is_symbolic(value):
        return _full_of_symbolic(value, shape, dtype, device)
    return make(CONST, (), (representable(value, dtype), tuple(shape), dtype, device), shape, dtype, device)


def _full_of_symbolic(value: Scalar, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Node:
    """Kernels take the number in a dtype that they compute in, and narrow it themselves."""
    if dtype == torch.bool:
        return full(bool(value), shape, dtype, device)
    if dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.float32)
        scalar = number(value if type(value) is Real else real("float", value), wide, device)
    else:
        whole = rounded("trunc", value)
        scalar = number(
            whole, torch.int32 if dtype != torch.int64 and -(2**31) <= whole < 2**31 else torch.int64, device
        )
    return PRIMITIVES["broadcast"].build(PRIMITIVES["cast"].build(scalar, dtype), shape)


def number(value: Scalar, dtype: torch.dtype, device: torch.device) -> Node:
    """A symbolic number as a tensor without axes: a Real in float32 or float64, or a Size in int32 or int64."""
    if dtype == torch.int64 and not -(2**63) <= value < 2**63:
        raise OverflowError(f"{value} does not fit in 64 bits")
    return make(NUMBER, (), (value, dtype, device), (), dtype, device)


def _evaluate_number(node: Node) -> torch.Tensor:
    return torch.full((), representable(node.attrs.value, node.dtype), dtype=node.dtype, device=node.device)


NUMBER = Primitive("number", Kind.SOURCE, number, _evaluate_number, attributes="value dtype device")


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
