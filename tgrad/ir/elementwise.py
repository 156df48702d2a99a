"""Elementwise primitives: one line each gives the reference meaning and the derivative.

Operands share one dtype and are broadcast as they are built; Python numbers take the dtype of the other operands.
A derivative rule takes the cotangent, the result and the operands. At kinks it agrees with eager.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad.ir.conditions import demand
from tgrad.ir.movement import BROADCAST, broadcast
from tgrad.ir.node import Kind, Node, Operand, Primitive, Shape, make
from tgrad.ir.size import is_symbolic
from tgrad.ir.sources import CONST, constant_of, full, full_like

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (
    *HALVES,
    torch.float32,
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    common = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = [size for size in column if size != 1]
        common.append(min(sizes, key=is_symbolic, default=1))  # of two spellings, a constant is the more useful
        if not all(size is common[-1] or demand(size, "==", common[-1]) for size in sizes):
            raise ValueError(f"cannot broadcast {list(shapes)} together")
    return tuple(common)


def _apply(op: Primitive, operands: Sequence[Node], attrs: tuple[Any, ...], dtype: torch.dtype) -> Node:
    shape = common_shape([x.shape for x in operands])
    if not [x for x in operands if x.op is CONST or x.op is BROADCAST or x.shape != shape]:
        return make(op, operands, attrs, shape, dtype)
    # Work on repeated operands is done once, before they are repeated.
    cores = [
        full_like(x, x.attrs.value, ()) if x.op is CONST else x.inputs[0] if x.op is BROADCAST else x for x in operands
    ]
    core_shape = common_shape([x.shape for x in cores])
    node = make(op, [broadcast(x, core_shape) for x in cores], attrs, core_shape, dtype)
    if all(x.op is CONST for x in cores) and op.name not in ("require", "idiv", "fmod"):
        value = op.evaluate(node, *(torch.tensor(x.attrs.value, dtype=x.dtype, device="cpu") for x in cores))
        return full_like(node, value.item(), shape)
    return broadcast(node, shape)


def _as_nodes(name: str, operands: Sequence[Operand]) -> list[Node]:
    like = next(x for x in operands if isinstance(x, Node))
    nodes = [x if isinstance(x, Node) else full_like(like, x, ()) for x in operands]
    if any(x.dtype != like.dtype for x in nodes):
        raise TypeError(f"{name} needs operands of one dtype, not {nodes}")
    return nodes


Build = Callable[..., Node]


def _declare(
    name: str,
    evaluate: Callable[..., torch.Tensor],
    *rules: Callable[..., Node],
    compares: bool = False,
    shortcut: Callable[..., Node | None] | None = None,
) -> Build:
    def build(*operands: Operand) -> Node:
        nodes = _as_nodes(name, operands)
        if shortcut is not None and (simpler := shortcut(*nodes)) is not None:
            return broadcast(simpler, common_shape([x.shape for x in nodes]))
        return _apply(op, nodes, (), torch.bool if compares else nodes[0].dtype)

    def derivative(node: Node, g: Node, needed: Sequence[bool]) -> list[Node | None]:
        return [rule(g, node, *node.inputs) if need else None for rule, need in zip(rules, needed, strict=True)]

    op = Primitive(name, Kind.ELEMENTWISE, build, lambda _, *xs: evaluate(*xs), derivative if rules else None)
    return build


def _flat(g: Node, *_: Node) -> Node:
    return full_like(g, 0)


def _without_neutral(neutral: Callable[[Node], bool]) -> Callable[[Node, Node], Node | None]:
    return lambda a, b: a if neutral(b) else b if neutral(a) else None


def _is_one(x: Node) -> bool:
    return constant_of(x) == 1


def _is_integer_zero(x: Node) -> bool:
    """Adding a float zero is no identity: it turns -0.0 into 0.0."""
    return constant_of(x) == 0 and not x.dtype.is_floating_point


def _undoing(name: str) -> Callable[[Node], Node | None]:
    return lambda x: x.inputs[0] if x.op.name == name else None


def _share_of_extreme(g: Node, tied: Node, beaten: Node) -> Node:
    return where(beaten, 0, where(tied, g * 0.5, g))


def _integer_division(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode="trunc")


_ERF_SLOPE = 2 / math.sqrt(math.pi)

add = _declare("add", torch.add, lambda g, *_: g, lambda g, *_: g, shortcut=_without_neutral(_is_integer_zero))
sub = _declare("sub", torch.sub, lambda g, *_: g, lambda g, *_: -g)
mul = _declare("mul", torch.mul, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, shortcut=_without_neutral(_is_one))
div = _declare(
    "div",
    torch.div,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * (y / b),
    shortcut=lambda a, b: a if _is_one(b) else None,
)
idiv = _declare("idiv", _integer_division)
fmod = _declare("fmod", torch.fmod, lambda g, *_: g, lambda g, y, a, b: -g * trunc(a / b))
power: Build = _declare(
    "pow",
    torch.pow,
    lambda g, y, a, b: where(eq(b, 0), 0, g * (b * power(a, b - 1))),
    lambda g, y, a, b: g * where(eq(a, 0) & (b >= 0), 0, y * log(a)),
)
maximum = _declare(
    "maximum",
    torch.maximum,
    lambda g, y, a, b: _share_of_extreme(g, eq(a, b), a < b),
    lambda g, y, a, b: _share_of_extreme(g, eq(a, b), b < a),
)
minimum = _declare(
    "minimum",
    torch.minimum,
    lambda g, y, a, b: _share_of_extreme(g, eq(a, b), b < a),
    lambda g, y, a, b: _share_of_extreme(g, eq(a, b), a < b),
)
copysign = _declare("copysign", torch.copysign, lambda g, y, a, b: g * where(eq(a, 0), 0, y / a), _flat)
atan2 = _declare(
    "atan2",
    torch.atan2,
    lambda g, y, a, b: g * b * _inverse_or_zero(a * a + b * b),
    lambda g, y, a, b: g * -a * _inverse_or_zero(a * a + b * b),
)
hypot = _declare("hypot", torch.hypot, lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y))

neg = _declare("neg", torch.neg, lambda g, *_: -g, shortcut=_undoing("neg"))
absolute = _declare("abs", torch.abs, lambda g, y, x: g * sign(x))
# A GPU has an instruction for rsqrt. An exact root and an exact division by it take ten each.
sqrt = _declare("sqrt", torch.sqrt, lambda g, y, x: g * (0.5 * rsqrt(x)))
rsqrt: Build = _declare("rsqrt", torch.rsqrt, lambda g, y, x: -0.5 * g * (y * y * y))
exp = _declare("exp", torch.exp, lambda g, y, x: g * y)
expm1 = _declare("expm1", torch.expm1, lambda g, y, x: g * (y + 1))
log: Build = _declare("log", torch.log, lambda g, y, x: g / x)
log1p = _declare("log1p", torch.log1p, lambda g, y, x: g / (x + 1))
sigmoid = _declare("sigmoid", torch.sigmoid, lambda g, y, x: g * (1 - y) * y)
sin = _declare("sin", torch.sin, lambda g, y, x: g * cos(x))
cos: Build = _declare("cos", torch.cos, lambda g, y, x: g * -sin(x))
tan = _declare("tan", torch.tan, lambda g, y, x: g * (1 + y * y))
asin = _declare("asin", torch.asin, lambda g, y, x: g * rsqrt(1 - x * x))
acos = _declare("acos", torch.acos, lambda g, y, x: g * -rsqrt(1 - x * x))
atan = _declare("atan", torch.atan, lambda g, y, x: g / (1 + x * x))
sinh = _declare("sinh", torch.sinh, lambda g, y, x: g * cosh(x))
cosh: Build = _declare("cosh", torch.cosh, lambda g, y, x: g * sinh(x))
tanh = _declare("tanh", torch.tanh, lambda g, y, x: g * (1 - y * y))
asinh = _declare("asinh", torch.asinh, lambda g, y, x: g * rsqrt(x * x + 1))
acosh = _declare("acosh", torch.acosh, lambda g, y, x: g * rsqrt(x * x - 1))
atanh = _declare("atanh", torch.atanh, lambda g, y, x: g / (1 - x * x))
erf = _declare("erf", torch.erf, lambda g, y, x: g * (_ERF_SLOPE * exp(-(x * x))))
erfc = _declare("erfc", torch.erfc, lambda g, y, x: g * (-_ERF_SLOPE * exp(-(x * x))))
floor = _declare("floor", torch.floor, _flat)
ceil = _declare("ceil", torch.ceil, _flat)
trunc: Build = _declare("trunc", torch.trunc, _flat)
round_even = _declare("round", torch.round, _flat)

eq: Build = _declare("eq", torch.eq, compares=True)
ne = _declare("ne", torch.ne, compares=True)
lt = _declare("lt", torch.lt, compares=True)
le = _declare("le", torch.le, compares=True)
_declare("and", torch.bitwise_and, shortcut=_without_neutral(lambda x: constant_of(x) is True))
_declare("or", torch.bitwise_or, shortcut=_without_neutral(_is_integer_zero))
_declare("xor", torch.bitwise_xor)
_declare("not", torch.bitwise_not, shortcut=_undoing("not"))
# Shifts are defined only for counts below the width of the dtype; `shr` copies the sign bit.
_declare("shl", torch.bitwise_left_shift)
_declare("shr", torch.bitwise_right_shift)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    chosen, other = _as_nodes("where", (a, b))
    if condition.dtype != torch.bool:
        raise TypeError(f"where needs a bool condition, not {condition}")
    known = constant_of(condition)
    # A branch that is never taken still gets a zero gradient in eager.
    if known is not None and not (other if known else chosen).tracked:
        return broadcast(chosen if known else other, common_shape([condition.shape, chosen.shape, other.shape]))
    return _apply(WHERE, (condition, chosen, other), (), chosen.dtype)


WHERE = Primitive(
    "where",
    Kind.ELEMENTWISE,
    where,
    lambda _, *xs: torch.where(*xs),
    lambda node, g, _: [None, where(node.inputs[0], g, 0), where(node.inputs[0], 0, g)],
)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.op is CAST and x.inputs[0].dtype == dtype and dtype in HALVES and x.dtype == torch.float32:
        return x.inputs[0]
    return x if x.dtype == dtype else _apply(CAST, (x,), (dtype,), dtype)


CAST = Primitive(
    "cast",
    Kind.ELEMENTWISE,
    cast,
    lambda node, x: x.to(node.dtype),
    lambda node, g, _: [cast(g, node.inputs[0].dtype)],
    attributes="dtype",
)


class RequirementFailed(RuntimeError):
    """A `require` did not hold. The caller runs eagerly, which raises eager's own error."""


def require(x: Node, holds: Node, message: str) -> Node:
    """`x`, with an error (a device assertion on a GPU) wherever `holds` is false."""
    return x if constant_of(holds) else _apply(REQUIRE, (x, holds), (message,), x.dtype)


def _evaluate_require(node: Node, x: torch.Tensor, holds: torch.Tensor) -> torch.Tensor:
    if not holds.is_meta and not holds.all():
        raise RequirementFailed(node.attrs.message)
    return x


REQUIRE = Primitive(
    "require", Kind.ELEMENTWISE, require, _evaluate_require, lambda node, g, _: [g, None], attributes="message"
)


def widen(x: Node) -> Node:
    """`x` in the dtype that arithmetic on it uses."""
    return cast(x, torch.float32) if x.dtype in HALVES else x


def sign(x: Node) -> Node:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def isnan(x: Node) -> Node:
    return ne(x, x) if x.dtype.is_floating_point else full(False, x.shape, torch.bool, x.device)


def _inverse_or_zero(x: Node) -> Node:
    return where(eq(x, 0), 0, 1 / x)
