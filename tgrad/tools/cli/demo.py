"""`tgrad demo`: one function through the whole compiler."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import Tensor

import tgrad
from tgrad.tools.display import code, show, text

EXAMPLE = """\
def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
"""


def example() -> Any:
    """The function as if from a user's file, since kernels never cite lines of tgrad's own."""
    namespace: dict[str, Any] = {"torch": torch, "__name__": "example"}
    exec(compile(EXAMPLE, "example.py", "exec"), namespace)
    return namespace["rms_norm"]


def demo() -> bool:
    has_triton = importlib.util.find_spec("triton") is not None
    on_gpu = has_triton and torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    place = f"on {torch.cuda.get_device_name()}" if on_gpu else "in Triton's interpreter, since there is no GPU"

    def inputs(rows: int, columns: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        shapes = [(rows, columns), (columns,)]
        return tuple(torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)

    torch.manual_seed(0)
    show(text("1. Plain PyTorch, compiled by tgrad.jit\n", "bold"), code(EXAMPLE))
    jitted = tgrad.jit(example(), backend="triton" if has_triton else "interpreter", strict=True)
    x, weight = inputs(32, 256, torch.float32)

    report = tgrad.explain(jitted, (x, weight), target=None if on_gpu else "sm_90")
    show(text("2. Its Triton kernels, forward and backward: tgrad.explain\n", "bold"))
    show(*(code(kernel.source[kernel.source.rindex("@triton.jit") :]) for kernel in report.kernels), report)

    running = f"them {place}" if has_triton else "it without them, since Triton is not installed"
    show(text(f"\n3. Running {running}\n", "bold"))
    jitted(x, weight).sum().backward()
    show(text(str(tgrad.stats(jitted))))

    show(text("\n4. Against eager: tgrad.compare\n", "bold"))
    comparison = tgrad.compare(jitted, (x, weight))
    show(comparison)

    show(text("\n5. Against finite differences: tgrad.gradcheck\n", "bold"))
    tgrad.gradcheck(jitted, inputs(2, 4, torch.float64))
    show(text("The compiled gradients pass.", "bold green"))
    return comparison.ok
