"""Rounding, and division with a whole quotient."""

from __future__ import annotations

from tgrad import ir
from tgrad.frontend.lowerings.derivatives import Elementwise, with_derivatives, zero_derivative
from tgrad.frontend.lowerings.registry import Scalars, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Operand


def _on_floats(rounding: Elementwise) -> Elementwise:
    return lambda x: rounding(x) if x.dtype.is_floating_point else x


for _name, _rounding in {"floor": ir.floor, "ceil": ir.ceil, "trunc": ir.trunc, "round": ir.round_even}.items():
    pointwise(getattr(aten, _name).default)(_on_floats(_rounding))


@pointwise(aten.round.decimals)
def round_to(x: Node, decimals: int) -> Node:
    scale = 10.0 ** abs(decimals)
    return ir.round_even(x * scale) / scale if decimals >= 0 else ir.round_even(x / scale) * scale


@pointwise(aten.frac.default)
def frac(x: Node) -> Node:
    return x - ir.trunc(ir.stop_gradient(x))


def _divisor(a: Node, b: Operand) -> Node:
    """Eager raises on an integer division by zero, but only on a CPU."""
    b = b if isinstance(b, Node) else ir.full_like(a, b, ())
    checked = a.device.type == "cpu" and not a.dtype.is_floating_point
    return ir.require(b, ir.ne(b, 0), "integer division by zero") if checked else b


def _overshoots(rest: Node, b: Node) -> Node:
    """Whether the quotient that left `rest` was rounded up."""
    return ir.ne(rest, 0) & ((rest < 0) ^ (b < 0))


@with_derivatives(zero_derivative, zero_derivative)
def _floored_quotient(a: Node, b: Node) -> Node:
    """Taken from the exact remainder, because a / b may round up to a whole number."""
    rest = ir.fmod(a, b)
    excess = ir.cast(_overshoots(rest, b), a.dtype)
    if not a.dtype.is_floating_point:
        return ir.idiv(a, b) - excess
    quotient = (a - rest) / b - excess
    whole = ir.floor(quotient)
    whole = ir.where(quotient - whole > 0.5, whole + 1, whole)
    return ir.where(ir.eq(b, 0), a / b, ir.where(ir.eq(quotient, 0), ir.copysign(0, a / b), whole))


@with_derivatives(zero_derivative, zero_derivative)
def _truncated_quotient(a: Node, b: Node) -> Node:
    return ir.trunc(a / b) if a.dtype.is_floating_point else ir.idiv(a, b)


@pointwise(
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    aten.floor_divide.default,
    aten.floor_divide.Scalar,
    rounded=Scalars.AS_IN_PRODUCTS,
)
def divide(a: Node, b: Operand, rounding_mode: str | None = "floor") -> Node:
    if rounding_mode is None:
        return a / b
    return (_floored_quotient if rounding_mode == "floor" else _truncated_quotient)(a, _divisor(a, b))


@pointwise(aten.fmod.Tensor, aten.fmod.Scalar, rounded=Scalars.ALL)
def fmod(a: Node, b: Operand) -> Node:
    return ir.fmod(a, _divisor(a, b))


@with_derivatives(lambda g, y, a, b: g, lambda g, y, a, b: -g * _floored_quotient(a, b))
def _remainder(a: Node, b: Node) -> Node:
    rest = ir.fmod(a, b)
    return ir.where(_overshoots(rest, b), rest + b, rest)


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, rounded=Scalars.ALL)
def remainder(a: Node, b: Operand) -> Node:
    return _remainder(a, _divisor(a, b))
