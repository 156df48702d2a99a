"""Gives torch's fused attention the derivatives that it lacks.

Its own kernels run at first order. Their backward op cannot be differentiated, so that op gets a definition in
ordinary nodes. The traced run needs the same from autograd, if it takes a derivative of a derivative itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.reverse import vjp
from tgrad.frontend import schemas
from tgrad.frontend.history import nodes_behind
from tgrad.frontend.library import Derivative
from tgrad.frontend.lowerings import norms
from tgrad.ir import Node

_ON_CPU, _FLASH = "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention"
_FUSED = (_ON_CPU, _FLASH, "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")


def derivative_of(op: schemas.Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> Derivative | None:
    """For a backward op without dropout, whose draws only the library could repeat."""
    name = schemas.name_of(op).removesuffix("_backward")
    if name not in _FUSED or name == schemas.name_of(op) or op.namespace != "aten":
        return None
    slotted, _ = schemas.with_slots((tuple(args), dict(kwargs)))
    given, returned = schemas.arguments(op, *slotted), [x is not None for x in output]

    def derivative(call: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        operands = [
            ir.placeholder_like("operand", x, tracked=need) for x, need in zip(call.inputs, needed, strict=True)
        ]
        named = {key: operands[x.position] if isinstance(x, schemas.Slot) else x for key, x in given.items()}
        results = itertools.compress(_gradients(named, aligns_ends=name == _FLASH), returned)
        pairs = [(y, ir.with_sizes(g, y.shape)) for y, g in zip(results, cotangents, strict=False) if g is not None]
        found = vjp([y for y, _ in pairs], [g for _, g in pairs], operands)
        built = iter(ir.rebuild([g for g in found if g is not None], dict(zip(operands, call.inputs, strict=True))))
        return [None if g is None else next(built) for g in found]

    return None if given["dropout_p"] else derivative


def _gradients(given: Mapping[str, Any], aligns_ends: bool) -> list[Node]:
    """Of the query, the key, the value and the bias."""
    g, q, k, v = given.get("grad_out", given.get("grad_out_")), given["query"], given["key"], given["value"]
    bias, (batch, heads, rows, depth), columns = given.get("attn_mask", given.get("attn_bias")), q.shape, k.shape[2]
    scale = depth**-0.5 if given["scale"] is None else given["scale"]

    def for_each_head(x: Node) -> Node:
        repeated = ir.broadcast(ir.unsqueeze(x, 2), (batch, x.shape[1], heads // x.shape[1], *x.shape[2:]))
        return ir.reshape(repeated, (batch * heads, *x.shape[2:]))

    def summed_as(x: Node, like: Node) -> Node:
        groups = ir.reshape(x, (batch, like.shape[1], heads // like.shape[1], *x.shape[1:]))
        return ir.reshape(ir.reduce_sum(groups, [2]), like.shape)

    def times(a: Node, b: Node) -> Node:
        return ir.matmul(ir.cast(a, q.dtype), b)

    seeds, queries, keys, values = map(for_each_head, (g, q, k, v))
    scores = ir.reshape(ir.widen(times(queries, ir.swap_axes(keys, 1, 2))) * scale, (batch, heads, rows, columns))
    scores = scores if bias is None else scores + ir.cast(bias, scores.dtype)
    if given["is_causal"]:
        row, column = (ir.positions((rows, columns), axis, q.device) for axis in range(2))
        scores = ir.where(column - row > (columns - rows if aligns_ends else 0), -math.inf, scores)
    weights = ir.reshape(norms.softmax_or_zeros(scores, (3,), scores.dtype), (batch * heads, rows, columns))
    of_weights = ir.widen(times(seeds, ir.swap_axes(values, 1, 2)))
    of_scores = weights * (of_weights - ir.reduce_sum(of_weights * weights, [2]))
    return [
        summed_as(times(of_scores * scale, keys), q),
        summed_as(times(ir.swap_axes(of_scores * scale, 1, 2), queries), k),
        summed_as(times(ir.swap_axes(weights, 1, 2), seeds), v),
        ir.cast(ir.reshape(of_scores, scores.shape), (q if bias is None else bias).dtype),
    ]


def make_twice_differentiable(outputs: Iterable[torch.Tensor], since: int) -> None:
    """Before a backward pass that creates a graph. `since` is the sequence number of the first node to change."""
    for node in nodes_behind(outputs, since):
        is_fused = node.name().startswith("ScaledDotProduct") and torch_private.sequence_number(node) >= since
        if is_fused and _with_graph.__name__ not in node.metadata and torch_private.can_repeat_attention(node):
            node.metadata[_with_graph.__name__] = node.register_hook(_with_graph)


def _with_graph(fused: Sequence[torch.Tensor | None], cotangents: Sequence[torch.Tensor]) -> Any:
    """A hook that puts the same gradients, from ordinary ops, in the place of the fused ones."""
    if not torch.is_grad_enabled() or cotangents[0] is None:
        return None
    q, k, v, bias, scale, causal_offset = torch_private.arguments_of_running_attention()
    g, wide = cotangents[0], torch.promote_types(q.dtype, torch.float32)
    scale, repeats = q.shape[-1] ** -0.5 if scale is None else scale, q.shape[1] // k.shape[1]
    keys, values = (x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))
    with torch_private.without_autocast():
        scores = (q @ keys.mT).to(wide) * scale
        scores = scores if bias is None else scores + bias
        if causal_offset is not None:
            row, column = (torch.arange(size, device=q.device) for size in scores.shape[2:])
            scores = scores.masked_fill(column - row[:, None] > causal_offset, -math.inf)
        weights, of_weights = schemas.aten._safe_softmax(scores, -1), (g @ values.mT).to(wide)
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        scaled = (of_scores * scale).to(q.dtype)
        shared = [(a.mT @ b).unflatten(1, (-1, repeats)).sum(2) for a, b in ((scaled, q), (weights.to(q.dtype), g))]
        found = (scaled @ keys, *shared, of_scores)
    return tuple(None if old is None else new.to(old.dtype) for old, new in zip(fused, found, strict=False))
