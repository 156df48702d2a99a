"""A compiled call for a symbolic trace: one specialisation for each broad range of sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tgrad.frontend.trace import Trace
from tgrad.ir import size
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.variants import Variants, decide_ranges


class SymbolicCall:
    """What is saved, and where products are cut, is chosen once in a specialisation, so all its passes agree."""

    def __init__(self, trace: Trace, make: Callable[[], CompiledCall]) -> None:
        self.trace, self.is_random = trace, bool(trace.generators)
        self.planned_nodes = 0

        def specialise() -> CompiledCall:
            decide_ranges(trace.graph)
            call = make()
            self.planned_nodes = call.planned_nodes
            return call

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
