"""Questions about the graph that torch's autograd has recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.autodiff.differentiable import COTANGENT

_LARGEST_STATISTIC = 1 << 16  # in bytes; a buffer that is passed as an argument is taken to be no larger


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


def last_save(outputs: Sequence[torch.Tensor], since: int) -> int:
    """The sequence number of the last node that saves a tensor, or -1."""
    numbers = {torch_private.sequence_number(node): node for node in nodes_behind(outputs, since)}
    return max((at for at, node in numbers.items() if at >= since and list(torch_private.saved_by(node))), default=-1)


def is_trusted(x: torch.Tensor, arguments: Sequence[torch.Tensor]) -> bool:
    """Whether the backward pass may read an input where eager's does not. Autograd reports most writes to it.

    It misses those through `.data`, NumPy or batch norm's update. They go to parameters, buffers, other state and
    borrowed memory, so the backward pass reads a copy of those, or what was computed from them.
    """
    if type(x) is not torch.Tensor or not owns_memory(x):
        return False
    is_argument = any(x is argument for argument in arguments)
    return x.grad_fn is not None or (is_argument and (x.requires_grad or x.nbytes > _LARGEST_STATISTIC))


Edge = tuple[Any, int]  # a node, and which of its forward results


def gradient_sources(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], since: int) -> dict[int, int]:
    """A number for each input with a gradient, by position. Eager gives one tensor to inputs with the same number."""
    senders: dict[Edge, list[Any]] = defaultdict(list)  # None stands for the caller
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
            edge = _first_edge_of_gradient(edge, senders, x)
            sources[position] = COTANGENT if senders[edge] == [None] else numbers.setdefault(edge, position)
    return sources


def _first_edge_of_gradient(edge: Edge, senders: Mapping[Edge, Sequence[Any]], x: torch.Tensor) -> Edge:
    """Follows `x`'s gradient towards the outputs, through the nodes that hand on the very tensor that they get."""
    while len(senders[edge]) == 1:
        (sender,) = senders[edge]
        if sender is None or not torch_private.passes_gradient_on(sender, x):
            break
        edge = (sender, 0)
    return edge
