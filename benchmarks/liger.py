"""The workloads that Liger-Kernel has a kernel for, written with it at its default settings.

Whatever Liger does not cover (the residual add, the mask, the final SiLU) stays eager, as it would for its users.
Several of its kernels overwrite their inputs or cotangents. Its rotary embedding needs both queries and keys, so
`rope` has no entry.
"""

import importlib
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def swiglu(liger: Any, a: Tensor, b: Tensor) -> Any:
    return liger.liger_swiglu(a, b)


def rms_norm(liger: Any, x: Tensor, w: Tensor) -> Any:
    return liger.liger_rms_norm(x, w, 1e-6)


def add_layer_norm(liger: Any, x: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> Any:
    return liger.liger_layer_norm(x + residual, w, b, 1e-5)


def masked_softmax(liger: Any, scores: Tensor, mask: Tensor) -> Any:
    return liger.liger_softmax((scores * 0.125).masked_fill(mask, -math.inf))


def cross_entropy(liger: Any, logits: Tensor, target: Tensor) -> Any:
    return liger.liger_cross_entropy(logits, target, label_smoothing=0.1, softcap=30.0)


def group_norm_silu(liger: Any, x: Tensor, w: Tensor, b: Tensor) -> Any:
    return F.silu(liger.liger_group_norm(x, w, b, x.shape[1], 32, 1e-5))


def linear_cross_entropy(liger: Any, hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
    return liger.liger_fused_linear_cross_entropy(hidden, weight, target)


def transformer_block(liger: Any, x: Tensor, *weights: Tensor) -> Any:
    n1, qkv, out, n2, up, down = weights
    q, k, v = F.linear(rms_norm(liger, x, n1), qkv).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), out)
    return x + F.linear(swiglu(liger, *F.linear(rms_norm(liger, x, n2), up).chunk(2, -1)), down)


VERSIONS: dict[str, Callable[..., Any]] = {
    "swiglu": swiglu,
    "rms_norm": rms_norm,
    "add_layer_norm": add_layer_norm,
    "masked_softmax": masked_softmax,
    "cross_entropy": cross_entropy,
    "group_norm_silu": group_norm_silu,
    "linear_cross_entropy": linear_cross_entropy,
    "transformer_block": transformer_block,
}


def installed() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def version_of(workload: str) -> Callable[..., Any]:
    """A function that takes the workload's arguments and computes the same thing."""
    return partial(VERSIONS[workload], importlib.import_module("liger_kernel.transformers.functional"))
