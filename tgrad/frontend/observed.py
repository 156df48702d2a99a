"""The numbers that a run got from tensors: the sizes of library calls' results, and the values that Python read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tgrad.frontend import schemas
from tgrad.frontend.guards import user_line


class Source(NamedTuple):
    """Where a number comes from. Those with one `name` are told apart by `place`."""

    name: str
    place: Hashable = None
    kind: str = "number"  # or "size", "stride", "parameter", "result" of a library call, or "value" of a tensor


class Observed(dict[Source, Any]):
    """Another run of the same code names its numbers alike."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()

    def _next(self, what: str) -> tuple[str, int]:
        name = f"{what} at {os.path.basename(user_line())}"
        self._counts[name] += 1
        return name, self._counts[name]

    def add_item(self, value: Any) -> Source:
        source = Source(*self._next("item()"), "value")
        self[source] = value
        return source

    def add_results(self, op: schemas.Op, args: Sequence[Any], results: Sequence[torch.Tensor]) -> list[list[Source]]:
        name, count = self._next(schemas.name_of(op))
        kind = "value" if schemas.shape_depends_on_values(op, args) else "result"
        sources = [
            [Source(f"size {axis} of {name}", (count, position), kind) for axis in range(y.ndim)]
            for position, y in enumerate(results)
        ]
        for y, own in zip(results, sources, strict=True):
            self.update(zip(own, y.shape, strict=True))
        return sources
