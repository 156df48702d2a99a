"""Complex numbers. The IR is real: a complex tensor is a node with a last axis of 2, or a pair of nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tgrad import ir
from tgrad.errors import Unsupported
from tgrad.ir import Node, Shape, TensorType
from tgrad.ir.size import concrete
from tgrad.ir.strides import symbolic_strides

_COMPLEX = (torch.complex64, torch.complex128)


@dataclass(frozen=True, eq=False)
class Complex:
    """What a lowering receives and returns for a complex tensor."""

    re: Node
    im: Node

    @property
    def shape(self) -> Shape:
        return self.re.shape

    @property
    def ndim(self) -> int:
        return self.re.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.re.dtype.to_complex()

    def like(self, value: Complex | Node | complex) -> Complex:
        """A number or a real value as a complex value of this one's dtype."""
        if isinstance(value, Complex):
            return value
        if isinstance(value, Node):
            return Complex(value, ir.full_like(value, 0))
        return Complex(ir.full_like(self.re, value.real, ()), ir.full_like(self.re, value.imag, ()))

    def conj(self) -> Complex:
        return Complex(self.re, -self.im)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __add__(self, other: Complex | complex) -> Complex:
        other = self.like(other)
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex | complex) -> Complex:
        other = self.like(other)
        return Complex(_minus(self.re, other.re), _minus(self.im, other.im))

    def __mul__(self, other: Complex | Node | complex) -> Complex:
        """Products with a zero part stay, as in eager, where they turn an infinity in the other part into NaN."""
        other = self.like(other)
        return Complex(_minus(self.re * other.re, self.im * other.im), self.re * other.im + self.im * other.re)


def _minus(a: Node, b: Node) -> Node:
    is_identity = repr(ir.constant_of(b)) == "0.0"  # unlike subtracting -0.0
    return ir.broadcast(a, ir.common_shape([a.shape, b.shape])) if is_identity else a - b


Value: TypeAlias = Node | Complex


def pack(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    return ir.concat([ir.unsqueeze(part, value.ndim) for part in (value.re, value.im)], value.ndim)


def unpack(node: Node, dtype: torch.dtype) -> Value:
    if not dtype.is_complex:
        return node
    return Complex(ir.select(node, node.ndim - 1, 0), ir.select(node, node.ndim - 1, 1))


def convert(value: Value, dtype: torch.dtype) -> Value:
    """`Tensor.to(dtype)`, for real and complex values alike."""
    if dtype.is_complex:
        real = dtype.to_real()
        if isinstance(value, Complex):
            return Complex(ir.cast(value.re, real), ir.cast(value.im, real))
        return Complex(ir.cast(value, real), ir.full(0, value.shape, real, value.device))
    if isinstance(value, Complex):
        return ir.ne(value.re, 0) | ir.ne(value.im, 0) if dtype == torch.bool else ir.cast(value.re, dtype)
    return ir.cast(value, dtype)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor behind one whose sizes are symbolic."""
    return getattr(tensor, "real_tensor", tensor)


def storage_offset(tensor: torch.Tensor) -> Any:
    """An int, a Size, or None where a symbolic view's place is not known."""
    return tensor.symbolic_offset if hasattr(tensor, "symbolic_offset") else tensor.storage_offset()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose memory holds the packed value, with no lazy conjugation or negation."""
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def real_strides(tensor: torch.Tensor) -> Shape:
    """Those of `as_real(tensor)`."""
    like, strides = library_type(tensor), as_real(plain(tensor)).stride()
    return (
        like.strides
        if concrete(like.strides) == strides
        else symbolic_strides(like.shape, strides, strides.__getitem__)
    )


def is_resolved(tensor: torch.Tensor) -> bool:
    """Whether `as_real` would return the tensor itself."""
    return not (tensor.is_complex() or tensor.is_neg())


def has_kernels(dtype: torch.dtype) -> bool:
    return dtype in ir.DTYPES or dtype in _COMPLEX


def without_kernels(dtype: torch.dtype) -> Unsupported:
    return Unsupported(f"it uses a tensor of {dtype}, which tgrad's kernels do not support")


def packed_type(tensor: torch.Tensor) -> TensorType:
    """The type of the real node that stands for a tensor which kernels may read or write."""
    found = library_type(tensor)
    if not has_kernels(tensor.dtype):
        raise without_kernels(tensor.dtype)
    return found


def library_type(tensor: torch.Tensor) -> TensorType:
    """Like `packed_type`, for a tensor that may only pass between library calls, and so be of any real dtype."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported("it uses a sparse, nested or quantized tensor")
    if tensor.is_complex() and not has_kernels(tensor.dtype):
        raise without_kernels(tensor.dtype)
    shape, strides, dtype, device = TensorType.of(tensor)
    if dtype.is_complex:
        return TensorType((*shape, 2), (*(2 * stride for stride in strides), 1), dtype.to_real(), device)
    return TensorType(shape, strides, dtype, device)
