"""Rounds a float32 to bfloat16 precision in one instruction, where a cast down and a cast up would take two.

The compiler does better still with arithmetic whose operands and result are all bfloat16: it packs two elements into
one instruction. It recognises that by the casts, so those stay.
"""

from __future__ import annotations

import torch

from tgrad.kernels.kernel import Expr, Kernel, expr

_PACKED = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum")


def with_direct_roundings(kernel: Kernel) -> Kernel:
    if not any(value.op == "cast" and value.dtype == torch.bfloat16 for value in kernel.values):
        return kernel
    return kernel.with_stores(store.rewritten({}, _rewritten) for store in kernel.stores)


def _is_cast(value: Expr, source: torch.dtype, target: torch.dtype) -> bool:
    return value.op == "cast" and (value.args[0].dtype, value.dtype) == (source, target)


def _holds_bfloat16(value: Expr) -> bool:
    if value.op == "const":
        return bool(torch.tensor(value.attr, dtype=torch.bfloat16, device="cpu").item() == value.attr)
    return value.op == "round_to_bf16" or _is_cast(value, torch.bfloat16, torch.float32)


def _is_packed(value: Expr) -> bool:
    return value.op in _PACKED and all(map(_holds_bfloat16, value.args))


def _as_casts(value: Expr) -> Expr:
    if value.op != "round_to_bf16":
        return value
    return expr("cast", [expr("cast", value.args, torch.bfloat16)], torch.float32)


def _rewritten(value: Expr) -> Expr:
    if _is_cast(value, torch.float32, torch.bfloat16) and _is_packed(exact := value.args[0]):
        return expr("cast", [expr(exact.op, [*map(_as_casts, exact.args)], exact.dtype)], value.dtype)
    if _is_cast(value, torch.bfloat16, torch.float32) and _is_cast(value.args[0], torch.float32, torch.bfloat16):
        (exact,) = value.args[0].args
        return value if _is_packed(exact) else expr("round_to_bf16", [exact], torch.float32)
    return value
