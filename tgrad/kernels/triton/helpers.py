"""The functions that generated kernels call. A module gets the source of those that it uses.

On NVIDIA's GPUs from sm_80 on, some are written in the hardware's approximate instructions, without libdevice's
branches or Triton's rescaling of denormals. A result depends only on the argument, so every kernel gets the same bits.
"""

from __future__ import annotations

import re
import textwrap

PTX_IMPORT = "from triton.language.target_info import cuda_capability_geq\n"


def _function(signature: str, body: str) -> str:
    return f"@triton.jit\ndef {signature}:\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


def _in_ptx(name: str, body: str, elsewhere: str) -> str:
    indented = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return _function(f"{name}(x)", f"if cuda_capability_geq(8):\n{indented}\nelse:\n    return {elsewhere}")


_SIGMOID = """
    # The quarters keep the reciprocal from being a denormal, which would be flushed.
    power = ptx_f32("ex2.approx.ftz.f32 $0, $1;", x * -1.442695041)
    return ptx_f32("rcp.approx.ftz.f32 $0, $1;", tl.fma(power, 0.25, 0.25)) * 0.25
"""
_TANH = """
    z = x * x
    series = tl.fma(tl.fma(tl.fma(tl.fma(z, 0.016437436, -0.052671738), z, 0.13320725), z, -0.33332947), z, 1.0)
    power = ptx_f32("ex2.approx.ftz.f32 $0, $1;", tl.abs(x) * 2.885390082)
    large = tl.fma(ptx_f32("rcp.approx.ftz.f32 $0, $1;", power + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) < 0.55, x * series, libdevice.copysign(large, x))
"""
_LOG1P = """
    # The hardware's logarithm has a small relative error only outside [0.5, 2]. Inside, this is 2 * atanh(t / 2).
    t = x * ptx_f32("rcp.approx.ftz.f32 $0, $1;", tl.fma(x, 0.5, 1.0))
    z = t * t
    series = tl.fma(tl.fma(tl.fma(tl.fma(z, 0.0005471133, 0.0021876378), z, 0.012506728), z, 0.08333302), z, 1.0)
    large = ptx_f32("lg2.approx.ftz.f32 $0, $1;", x + 1.0) * 0.6931471806
    return tl.where((x >= -0.5) & (x <= 1.0), t * series, large)
"""
_EXP_FLUSHED = 'return ptx_f32("ex2.approx.ftz.f32 $0, $1;", x * 1.442695041)'
_ROUND = """
    # A bfloat16 packed above a zero is already its own float32.
    return ptx_f32("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", x)
"""
_TF32_PARTS = """
    # Rounding toward zero cannot overflow.
    high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high
"""
_DOT_PARTS = """
    a_high, a_low = tf32_parts(a)
    b_high, b_low = tf32_parts(b)
    high = tl.dot(a_high, b_high, high, input_precision="tf32")
    left = tl.dot(a_low, b_high, left, input_precision="tf32")
    right = tl.dot(a_high, b_low, right, input_precision="tf32")
    return high, left, right
"""
_SUM_OF_PARTS = """
    # The same bits whichever factor came first. An infinity's low part is NaN, which must not spread.
    low = left + right
    return high + tl.where(low == low, low, 0.0)
"""
_DOT_IN_PARTS = """
    a_high, a_low = tf32_parts(a)
    b_high, b_low = tf32_parts(b)
    low = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    return tl.dot(a_high, b_high, tl.where(low == low, low, 0.0), input_precision="tf32")
"""

HELPERS = {
    # Triton's own maximum and minimum drop NaN, where torch keeps it.
    "nan_max": _function("nan_max(a, b)", "return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)"),
    "nan_min": _function("nan_min(a, b)", "return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)"),
    "product": _function("product(a, b)", "return a * b"),
    "int_max": _function("int_max(a, b)", "return tl.maximum(a, b)"),
    "int_min": _function("int_min(a, b)", "return tl.minimum(a, b)"),
    "linear_steps": _function("linear_steps(a, b, c, d)", "return a * c, b * c + d"),
    "sigmoid_f32": _in_ptx("sigmoid_f32", _SIGMOID, "tl.sigmoid(x)"),
    "tanh_f32": _in_ptx("tanh_f32", _TANH, "libdevice.tanh(x)"),
    "log1p_f32": _in_ptx("log1p_f32", _LOG1P, "libdevice.log1p(x)"),
    "quick_exp_f32": _in_ptx("quick_exp_f32", _EXP_FLUSHED, "tl.exp(x)"),
    "round_to_bf16": _in_ptx("round_to_bf16", _ROUND, "x.to(tl.bfloat16).to(tl.float32)"),
    "dot_parts": _function("dot_parts(a, b, high, left, right)", _DOT_PARTS),
    "sum_of_parts": _function("sum_of_parts(high, left, right)", _SUM_OF_PARTS),
    "dot_in_parts": _function("dot_in_parts(a, b)", _DOT_IN_PARTS),
    "tf32_parts": _function("tf32_parts(x)", _TF32_PARTS),
    "ptx_f32": _function(
        "ptx_f32(code: tl.constexpr, x)", 'return tl.inline_asm_elementwise(code, "=r,r", [x], tl.float32, True, 1)'
    ),
}
"""Each comes before those that it calls."""


def helpers_for(code: str) -> list[str]:
    """The definitions that this code needs."""
    used: list[str] = []
    for name, definition in HELPERS.items():
        if any(re.search(rf"\b{name}\b", text) for text in (code, *used)):
            used.append(definition)
    return used
