"""The strides of the tensors that a backward pass is given, in terms of its graph's symbols."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from tgrad.autodiff.differentiable import Layouts, Part
from tgrad.ir import Node, Shape, size
from tgrad.ir.size import Symbol, concrete
from tgrad.ir.strides import symbolic_strides
from tgrad.rewrites.ownership import memory_of

_MOST_AXES = 8  # whose products are tried


class SymbolicLayouts:
    """A stride that no expression explains gets a symbol of its own, which each call reads from its tensor."""

    def __init__(self, part: Part) -> None:
        self._nodes = [*part.saved, *part.outputs]
        self._inputs = dict(zip(part.source.graph.inputs, part.source.input_strides, strict=True))
        self._order = part.source.order
        self.symbols: dict[tuple[int, int], Symbol] = {}  # by the tensor's position, and the axis

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> Layouts:
        """Also binds those symbols."""
        return tuple(None if x is None else self._strides(at, x.stride()) for at, x in enumerate(tensors))

    def _strides(self, position: int, strides: Shape) -> Shape:
        node = self._nodes[position]

        def unexplained(axis: int) -> int:
            found = next((x for x in self._candidates(memory_of(node)) if concrete(x) == strides[axis]), None)
            if found is not None:
                return found
            name = f"stride{self._order}_{position}_{axis}"
            symbol = self.symbols.setdefault((position, axis), Symbol(name, strides[axis], "a gradient's stride", 2))
            size.values.get()[symbol] = strides[axis]
            return symbol.number  # type: ignore[no-any-return]

        return symbolic_strides(node.shape, strides, unexplained)

    def _candidates(self, base: Node) -> Iterator[int]:
        yield from self._inputs.get(base, ())
        sizes = base.shape[::-1][:_MOST_AXES]
        yield from (math.prod(sizes[:count]) for count in range(1, len(sizes) + 1))
        for count in range(1, len(sizes)):
            yield from map(math.prod, itertools.combinations(sizes, count))
