"""Questions about the graph that torch's autograd has recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.autodiff.differentiable import COTANGENT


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


def owns_memory(tensor: torch.Tensor) -> bool:
    """False if NumPy, or any other library, can write to the tensor without autograd's knowledge."""
    return tensor.untyped_storage().resizable()


def saved_inputs(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], since: int) -> set[int]:
    """The positions of the inputs whose memory eager's backward pass reads."""
    nodes = [node for node in nodes_behind(outputs, since) if torch_private.sequence_number(node) >= since]
    saved = (x for node in nodes for x in torch_private.saved_by(node) if torch_private.is_in_memory(x))
    storages = set(map(torch_private.storage_id, saved))
    return {position for position, x in enumerate(inputs) if torch_private.storage_id(x) in storages}


Edge = tuple[Any, int]  # a node, and which of its forward results


def gradient_sources(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], since: int) -> dict[int, int]:
    """A number for each input with a gradient, by position. Eager gives one tensor to inputs with the same number."""
    senders: dict[Edge, list[Any]] = defaultdict(list)
    accumulators = {}
    for y in outputs:
        senders[y.grad_fn, y.output_nr].append(None)
    for node in nodes_behind(outputs, since):
        if torch_private.sequence_number(node) >= since:
            for edge in node.next_functions:
                senders[edge].append(node)
            if not node.next_functions:
                accumulators[id(getattr(node, "variable", None))] = node

    numbers: dict[Edge, int] = {}
    sources = {}
    for position, x in enumerate(inputs):
        if x.requires_grad:
            edge = (accumulators.get(id(x)), 0) if x.grad_fn is None else (x.grad_fn, x.output_nr)
            while (
                len(senders[edge]) == 1 and senders[edge][0] and torch_private.passes_gradient_on(senders[edge][0], x)
            ):
                edge = (senders[edge][0], 0)
            sources[position] = COTANGENT if senders[edge] == [None] else numbers.setdefault(edge, position)
    return sources
