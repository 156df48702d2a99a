"""Primitives that run as calls into torch: matrix products, library calls and checks on values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from tgrad.ir.movement import PERMUTE, reshape, swap_axes, with_sizes
from tgrad.ir.node import Kind, Node, Primitive, Scalar, Shape, make
from tgrad.ir.reductions import reduce_sum
from tgrad.ir.size import Symbol, concrete
from tgrad.ir.strides import dense_strides, may_overlap


class TensorType(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        """A tensor whose sizes are symbolic says what its type is."""
        own: TensorType | None = getattr(tensor, "symbolic_type", None)
        return own or TensorType(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def unexpanded_shape(self) -> Shape:
        """The shape with each axis that only repeats an element cut to one."""
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def strides_for_copy(self) -> Shape:
        """Its own strides, gaps and repeats included, unless they make windows that overlap."""
        overlaps = may_overlap(self.unexpanded_shape, self.strides)
        return dense_strides(self.shape, self.strides) if overlaps else self.strides


def copied_as(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    """A copy that is laid out as eager's operand was. Where that was expanded, `tensor` must repeat too."""
    like = concrete(like)
    strides = like.strides_for_copy
    shape = like._replace(strides=strides).unexpanded_shape
    copy = tensor.new_empty_strided(shape, strides).copy_(tensor[tuple(map(slice, shape))])
    return copy if shape == like.shape else copy.as_strided(like.shape, strides).detach()


def matmul(a: Node, b: Node, *bias: Node) -> Node:
    """The product of two matrices or two batches of them, plus a bias of the same rank that may broadcast."""
    if a.ndim != b.ndim or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a} by {b}")
    b, shape = with_sizes(b, (*a.shape[:-2], a.shape[-1], b.shape[-1])), (*a.shape[:-1], b.shape[-1])
    biases = (with_sizes(x, tuple(1 if own == 1 else n for own, n in zip(x.shape, shape, strict=True))) for x in bias)
    return make(MATMUL, (a, b, *biases), (), shape)


def matmul_function(node: Node) -> Any:
    """The torch function for a product. It takes the bias first."""
    return ((torch.mm, torch.addmm), (torch.bmm, torch.baddbmm))[node.ndim - 2][len(node.inputs) - 2]


def _transposed(x: Node) -> Node:
    return swap_axes(x, -1, -2)


def _product_laid_out_like(operand: Node, a: Node, b: Node) -> Node:
    """The gradient of a transposed weight is computed transposed, so that it needs no copy."""
    if operand.op is PERMUTE and operand.attrs.order[-2] == operand.ndim - 1:
        return _transposed(matmul(_transposed(b), _transposed(a)))
    return matmul(a, b)


def _matmul_derivative(node: Node, g: Node, needed: Sequence[bool]) -> list[Node | None]:
    a, b, *bias = node.inputs
    return [
        _product_laid_out_like(a, g, _transposed(b)) if needed[0] else None,
        _product_laid_out_like(b, _transposed(a), g) if needed[1] else None,
        *(reshape(reduce_sum(g, [i for i, n in enumerate(x.shape) if n != g.shape[i]]), x.shape) for x in bias),
    ]


MATMUL = Primitive(
    "matmul", Kind.OPAQUE, matmul, lambda node, a, b, *bias: matmul_function(node)(*bias, a, b), _matmul_derivative
)


class Routine(Protocol):
    """A torch op with its non-tensor arguments bound. It maps real tensors to a tuple of fresh real tensors."""

    @property
    def name(self) -> str: ...

    @property
    def operands(self) -> Sequence[TensorType]: ...

    @property
    def results(self) -> Sequence[TensorType]: ...

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]: ...

    def derivative(
        self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]
    ) -> list[Node | None]: ...


def _build_library(*args: Any) -> Node:
    *operands, routine = args
    device = routine.results[0].device if routine.results else operands[0].device
    return make(LIBRARY, operands, (routine,), (), torch.float32, device)


LIBRARY = Primitive(
    "library",
    Kind.OPAQUE,
    _build_library,
    lambda node, *tensors: node.attrs.routine(*tensors),
    lambda node, cotangents, needed: node.attrs.routine.derivative(node, cotangents, needed),
    attributes="routine",
)
"""Its value is a tuple, which only `result` reads."""


def result(call: Node, position: int) -> Node:
    routine: Routine = call.attrs.routine
    shape, _, dtype, device = routine.results[position]
    return make(RESULT, (call,), (position,), shape, dtype, device)


RESULT = Primitive(
    "result", Kind.OPAQUE, result, lambda node, results: results[node.attrs.position], attributes="position"
)


def library(routine: Routine, operands: Sequence[Node]) -> list[Node]:
    call = _build_library(*operands, routine)
    return [result(call, position) for position in range(len(routine.results))]


class ValueChanged(Exception):
    """A value that Python read during tracing is different now, so the trace does not apply."""


def expect(x: Node, value: Scalar) -> Node:
    """Stops the program unless the single element of `x` is `value`."""
    return make(EXPECT, (x,), (repr(value),), (), torch.bool)


def _evaluate_expect(node: Node, x: torch.Tensor) -> None:
    if repr(x.item()) != node.attrs.text:
        raise ValueChanged(f"the value read at {node.origin.line if node.origin else 'run time'} changed")


EXPECT: Primitive = Primitive(
    "expect",
    Kind.OPAQUE,
    lambda x, text: make(EXPECT, (x,), (text,), (), torch.bool),
    _evaluate_expect,
    attributes="text",
)


def measure(x: Node, symbol: Symbol) -> Node:
    """An effect that gives a late symbol the value of the single element of `x`."""
    return make(MEASURE, (x,), (symbol,), (), torch.bool)


MEASURE = Primitive("measure", Kind.OPAQUE, measure, lambda node, x: x.item(), attributes="symbol")
"""Its value is a Python number, which no node reads."""


def bindings(effect: Node) -> Mapping[Symbol, tuple[int, int] | None]:
    """The late symbols that an effect binds. For a library call, each with the result and the axis whose size it is."""
    if effect.op is MEASURE:
        return {effect.attrs.symbol: None}
    return getattr(effect.attrs.routine, "binds", {}) if effect.op is LIBRARY else {}


_EXACT = {"max", "min", "maximum", "minimum", "where", "neg", "abs"}


def rounds(node: Node) -> bool:
    """Whether this primitive computes new floats, whose last digits may depend on the back end."""
    is_arithmetic = node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCE, Kind.SCAN) or node.op is MATMUL
    return is_arithmetic and node.op.name not in _EXACT and node.dtype.is_floating_point
