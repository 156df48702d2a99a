"""Integers and booleans that are the same in every lane, written as plain C: indices, their checks and their clamps.

As in a vector, a boolean is an i32 of 0 or -1.
"""

from __future__ import annotations

import torch

from tgrad.ir.printer import INFIX
from tgrad.kernels.kernel import Expr

_FORMS = {op: f"{{0}} {INFIX[op]} {{1}}" for op in ("add", "sub", "mul", "and", "or", "xor")}
_FORMS |= {op: f"-({{0}} {INFIX[op]} {{1}})" for op in ("eq", "ne", "lt", "le")}
_FORMS |= {"neg": "-{0}", "not": "~{0}", "where": "{0} ? {1} : {2}"}
_FORMS |= {"maximum": "{0} > {1} ? {0} : {1}", "minimum": "{0} < {1} ? {0} : {1}"}


def has_scalar_form(value: Expr) -> bool:
    if value.dtype.is_floating_point:
        return False
    if value.op == "cast":
        return value.dtype == torch.bool or value.dtype.itemsize >= 4  # the others wrap
    return value.op in ("load", "index") or (
        value.op in _FORMS and not any(x.dtype.is_floating_point for x in value.args)
    )


def scalar_form(op: str, *operands: str) -> str:
    return _FORMS[op].format(*operands)


def scalar_operation(value: Expr, *operands: str) -> str:
    """To be assigned to a variable of the value's compute type. The operand of a load is the element in memory."""
    if value.op not in ("cast", "load"):
        return scalar_form(value.op, *operands)
    if value.dtype == torch.bool:
        return f"-({operands[0]} != 0)"
    return f"-{operands[0]}" if value.op == "cast" and value.args[0].dtype == torch.bool else operands[0]
