"""A barrier holds a value back until another has been computed, and so decides when a recomputation runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tgrad.ir.calls import TensorType, library
from tgrad.ir.node import Node, Shape


@dataclass(eq=False)
class Barrier:
    """A library call, so no kernel reaches across it. No two are equal, so what follows one merges with nothing."""

    operands: Sequence[TensorType]
    results: Sequence[TensorType]
    copies: bool
    name: str = "barrier"

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return [tensors[0].clone() if self.copies else tensors[0]]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        return [cotangents[0], *[None] * (len(needed) - 1)]


def barrier(x: Node, strides: Shape, after: Node | None, *, copies: bool) -> Node:
    """`x`, once `after` is in memory. It must be copied unless nothing in the program can write to it."""
    like = TensorType(x.shape, strides, x.dtype, x.device)
    return library(Barrier([like], [like], copies), [x] if after is None else [x, after])[0]
