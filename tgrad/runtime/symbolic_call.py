"""A compiled call for a symbolic trace: one specialisation for each broad range of sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tgrad.frontend.trace import Trace
from tgrad.ir import Graph, size
from tgrad.ir.conditions import decide
from tgrad.ir.size import concrete, symbols_in
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.variants import Variants

_RANGE = 8  # a size this many times larger or smaller than the one planned for gets plans of its own
_SMALL = 32  # all sizes up to here count as one


def decide_ranges(graph: Graph) -> None:
    """Adds the conditions that keep each size near its present value."""
    sizes = symbols_in([node.shape for node in graph.nodes]).difference(graph.late_symbols)
    for number in (symbol.number for symbol in sorted(sizes, key=lambda x: x.serial) if type(symbol.traced) is int):
        decide(number, "<=", _RANGE * max(concrete(number), _SMALL))
        if concrete(number) > _RANGE * _SMALL:
            decide(number, ">=", concrete(number) // _RANGE)


class SymbolicCall:
    """What is saved, and where products are cut, is chosen once in a specialisation, so all its passes agree."""

    def __init__(self, trace: Trace, make: Callable[[], CompiledCall]) -> None:
        self.trace, self.is_random = trace, bool(trace.generators)

        def specialise() -> CompiledCall:
            decide_ranges(trace.graph)
            return make()

        self.specialisations = Variants(trace.facts, specialise, trace.graph.late_symbols, tuned=True)

    @contextlib.contextmanager
    def specialised(self, externals: Sequence[Any]) -> Iterator[CompiledCall]:
        with size.bound(dict(externals[-1])):
            yield self.specialisations.get()

    def run(self, externals: Sequence[Any]) -> Any:
        token = size.values.set(externals[-1])
        try:
            return self.specialisations.get()(externals)
        finally:
            size.values.reset(token)
