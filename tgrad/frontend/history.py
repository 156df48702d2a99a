"""Questions about the graph that torch's autograd has recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tgrad import torch_private


def nodes_behind(tensors: Iterable[torch.Tensor], since: int = 0) -> Iterator[Any]:
    """The nodes that a backward pass from `tensors` reaches. One older than `since` is listed but not entered."""
    seen = {x.grad_fn for x in tensors if x.grad_fn is not None}
    stack: list[Any] = list(seen)
    while stack:
        node = stack.pop()
        yield node
        if torch_private.sequence_number(node) >= since:
            earlier = {edge for edge, _ in node.next_functions if edge is not None} - seen
            seen |= earlier
            stack += earlier


def is_derived(tensor: torch.Tensor, sources: Sequence[torch.Tensor]) -> bool:
    """Whether a gradient of `tensor` may flow to one of `sources`."""
    targets = {torch.autograd.graph.get_gradient_edge(x).node for x in sources if x.requires_grad and x is not tensor}
    return bool(targets) and not targets.isdisjoint(nodes_behind([tensor]))
