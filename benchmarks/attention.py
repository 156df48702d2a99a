"""The attention workloads written with torch's fused attention and with FlexAttention, where those can say them.

Neither has a second derivative or a forward mode. FlexAttention has a backward pass only on a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention


def fused_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@functools.cache
def _causal_blocks(length: int, device: torch.device) -> BlockMask:
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device=device)


@functools.cache
def _flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def flex_causal(q: Tensor, k: Tensor, v: Tensor) -> Any:
    return _flex()(q, k, v, block_mask=_causal_blocks(q.shape[-2], q.device))


def flex_capped_alibi(q: Tensor, k: Tensor, v: Tensor, slope: Tensor) -> Any:
    def changed(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return 20 * torch.tanh(score / 160) - slope[h].abs() * (i - j).abs()

    return _flex()(q, k, v, score_mod=changed, scale=1.0)


VERSIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "fused": {"causal_attention": fused_causal},
    "flex": {"causal_attention": flex_causal, "capped_alibi_attention": flex_capped_alibi},
}
