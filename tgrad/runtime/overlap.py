"""Finds inputs that lie in the same memory, even through different storages, as two made from one array do."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence

import torch

from tgrad import torch_private


def first_shared(tensors: Sequence[torch.Tensor], sizes: Sequence[int], written: Collection[int]) -> int | None:
    """A position in `written` whose tensor shares a storage or an address with another. `sizes` are spans in bytes."""
    storages = list(map(torch_private.real_storage_id, tensors))
    if len(set(storages)) < len(storages):
        for position in written:
            if storages.count(storages[position]) > 1:
                return position
    starts = list(map(torch.Tensor.data_ptr, tensors))
    if all(map(operator.le, sorted(map(operator.add, starts, sizes)), sorted(starts)[1:])):
        return None  # no two overlap, which is quicker to tell
    reach = reach_of_written = last_written = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        start, size = starts[position], sizes[position]
        if not (start and size):  # meta and empty tensors
            continue
        if start < reach_of_written:
            return last_written
        if position in written:
            if start < reach:
                return position
            reach_of_written, last_written = start + size, position
        reach = max(reach, start + size)
    return None
