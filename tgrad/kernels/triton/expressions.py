"""How scalar expressions and indices are written in Triton."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tgrad.ir.printer import INFIX
from tgrad.ir.size import hint, same, terms_of
from tgrad.kernels.index import Atom, Axis, Index, Lookup, Quotient
from tgrad.kernels.kernel import Expr
from tgrad.kernels.triton.scalars import Scalars, signed, type_name

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"

NVIDIA_OPTIONS = ("enable_reflect_ftz", "maxnreg")
"""Launch options that Triton refuses on any other GPU."""

_ANY_FLOAT = {"abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil", "round": "libdevice.rint"}
# Triton's default division and square root are approximate, which would show in floor(x / 3).
_FLOAT32 = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn", "rsqrt": "tl.rsqrt"}
_FLOAT32 |= {"sigmoid": "sigmoid_f32", "tanh": "tanh_f32", "log1p": "log1p_f32", "round_to_bf16": "round_to_bf16"}
_INTEGER = {"neg": "-{}", "abs": "tl.abs({})", "not": "~{}"}
_INTEGER |= {"maximum": "tl.maximum({}, {})", "minimum": "tl.minimum({}, {})"}
# `-x` is `0 - x` in Triton 3.6, which loses the sign of a zero.
_FLOAT = {"neg": "{} * -1.0", "maximum": "nan_max({}, {})", "minimum": "nan_min({}, {})"}
_FLOAT |= {"sigmoid": "1 / (1 + libdevice.exp(-{}))"}


def is_plain_number(value: Expr) -> bool:
    """Whether Triton gives a bare literal this dtype and value in any position."""
    if value.op != "const" or value.dtype not in (torch.float32, torch.int32):
        return False
    return repr(value.attr) == "0.0" or value.dtype == torch.int32 or 2**-126 <= abs(value.attr) <= math.inf


def operation(value: Expr, operands: Sequence[str]) -> str:
    op, dtype = value.op, value.args[-1].dtype
    if op == "cast":
        return _cast(operands[0], dtype, value.dtype)
    if op == "where":
        return f"tl.where({', '.join(operands)})"
    if op == "div" and _is_power_of_two(value.args[1]):
        return " / ".join(operands)  # exact, and compiled to a product
    if dtype == torch.float32 and op in _FLOAT32:
        return f"{_FLOAT32[op]}({', '.join(operands)})"
    if op in INFIX:
        return f" {INFIX[op]} ".join(operands)
    if not dtype.is_floating_point and op in ("idiv", "fmod"):
        return _integer_division(op, dtype, *operands)
    if not dtype.is_floating_point:
        return _INTEGER[op].format(*operands)
    if op in _FLOAT:
        return _FLOAT[op].format(*operands)
    return f"{_ANY_FLOAT.get(op, f'libdevice.{op}')}({', '.join(operands)})"


def _is_power_of_two(value: Expr) -> bool:
    """Whether this is a constant such as 4, 0.5 or -2."""
    return value.op == "const" and abs(math.frexp(value.attr)[0]) == 0.5


def _integer_division(op: str, dtype: torch.dtype, a: str, b: str) -> str:
    """Divides the magnitudes, because Triton miscompiles `//` and `%` of consecutive negative numbers.

    Indices need no such care: what they divide is never negative.
    """
    unsigned = f"tl.uint{8 * dtype.itemsize}"
    symbol, sign = ("//", f"({a} ^ {b})") if op == "idiv" else ("%", a)
    magnitude = f"(tl.abs({a}).to({unsigned}) {symbol} tl.abs({b}).to({unsigned})).to({type_name(dtype)})"
    return f"{magnitude} * tl.where({sign} < 0, -1, 1)"


def _cast(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if target == torch.bool:
        return f"{text} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        text += ".to(tl.int32)"  # out of range, eager wraps and the GPU's own conversion saturates
    return f"{text}.to({type_name(target)})"


def reduction(kind: str, dtype: torch.dtype, text: str, axis: int | None) -> str:
    place = "None" if axis is None else f"{axis}, keep_dims=True"
    if kind == "sum" or (kind != "prod" and not dtype.is_floating_point):
        return f"tl.{kind}({text}, {place})"
    helper = {"max": "nan_max", "min": "nan_min", "prod": "product"}[kind]
    return f"tl.reduce({text}, {axis}, {helper}{'' if axis is None else ', keep_dims=True'})"


def scan(kind: str, dtype: torch.dtype, text: str, axis: int) -> str:
    """A linear scan takes a pair and gives a pair."""
    if kind in ("sum", "prod"):
        return f"tl.cum{kind}({text}, {axis})"
    if kind == "linear":
        return f"tl.associative_scan(({text}), {axis}, linear_steps)"
    helper = f"{'nan' if dtype.is_floating_point else 'int'}_{kind}"
    return f"tl.associative_scan({text}, {axis}, {helper})"


def combination(kind: str, dtype: torch.dtype, a: str, b: str) -> str:
    if kind in ("sum", "prod"):
        return f"{a} {'+' if kind == 'sum' else '*'} {b}"
    return f"nan_{kind}({a}, {b})" if dtype.is_floating_point else f"tl.{kind}imum({a}, {b})"


def splitting(whole: str, parts: Sequence[str], shape: Sequence[int], new_name: Callable[[str], str]) -> list[str]:
    """The statements that split the last dimension of `whole` into a power of two of tiles of this shape."""
    if len(parts) == 2:
        return [f"{', '.join(parts)} = tl.split({whole})"]
    even, odd = new_name("even"), new_name("odd")
    halving = f"{even}, {odd} = tl.split(tl.reshape({whole}, {[*shape, len(parts) // 2, 2]}))"
    return [halving, *splitting(even, parts[::2], shape, new_name), *splitting(odd, parts[1::2], shape, new_name)]


def joined(parts: Sequence[str], shape: Sequence[int]) -> str:
    """The inverse of `splitting`."""
    if len(parts) == 2:
        return f"tl.join({', '.join(parts)})"
    return f"tl.reshape(tl.join({joined(parts[::2], shape)}, {joined(parts[1::2], shape)}), {[*shape, len(parts)]})"


def index_text(index: Index, name_of: Callable[[Axis | Lookup], str], scalars: Scalars) -> str:
    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Axis | Lookup):
            return name_of(atom)
        operand = index_text(atom.operand, name_of, scalars)
        operand = operand if operand.isidentifier() else f"({operand})"
        return f"({operand} {'//' if isinstance(atom, Quotient) else '%'} {scalars.size(atom.divisor)})"

    terms = []
    for atom, factor in sorted(index.terms.items(), key=lambda term: -abs(hint(term[1]))):
        term, (sign, magnitude) = atom_text(atom), signed(factor)
        terms.append((sign, term if same(magnitude, 1) else f"{term} * {scalars.size(magnitude)}"))
    # Apart from its symbolic terms, so that the neighbours in a stencil share an argument.
    constant = terms_of(index.constant).get((), 0)
    for sign, magnitude in map(signed, (index.constant - constant, constant)):
        if not same(magnitude, 0):
            terms.append((sign, scalars.offset(magnitude)))
    text = " ".join(f"{'-' if sign < 0 else '+'} {term}" for sign, term in terms)
    return text.removeprefix("+ ") or "0"


def exponential(dtype: torch.dtype) -> str:
    """For the terms of a softmax's sum. The quick one loses digits only far below 0, where a term hardly counts."""
    return "quick_exp_f32" if dtype == torch.float32 else "libdevice.exp"
