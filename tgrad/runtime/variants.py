"""What is derived or built from a symbolic graph may assume more than its trace does, so there may be several."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from tgrad.ir import Graph, size
from tgrad.ir.conditions import Facts, checker, decide
from tgrad.ir.size import Symbol, Values, concrete, symbols_in

T = TypeVar("T")
KEPT_VARIANTS = 32
_RANGE = 8  # a size this many times larger or smaller than the one planned for gets plans of its own
_SMALL = 32  # all sizes up to here count as one


def decide_ranges(graph: Graph) -> None:
    """Adds the conditions that keep each size near its present value."""
    sizes = symbols_in([node.shape for node in graph.nodes]).difference(graph.late_symbols)
    for number in (symbol.number for symbol in sorted(sizes, key=lambda x: x.serial) if type(symbol.traced) is int):
        decide(number, "<=", _RANGE * max(concrete(number), _SMALL))
        if concrete(number) > _RANGE * _SMALL:
            decide(number, ">=", concrete(number) // _RANGE)


class Variants(Generic[T]):
    """`get()` gives what `make` made under conditions that hold at the present sizes, and calls it if none do.

    Conditions on the `unbound` symbols are left to the program that binds them.
    With `tuned`, each variant takes its hints from the sizes that it is made at. Without `facts` there is only one.
    """

    def __init__(
        self, facts: Facts | None, make: Callable[[], T], unbound: Collection[Symbol] = (), *, tuned: bool = False
    ) -> None:
        self._facts, self._make, self._unbound, self._tuned = facts, make, unbound, tuned
        self._made: list[tuple[Callable[[Values], bool], T]] = []  # replaced, never changed; the newest first

    def get(self) -> T:
        given = size.values.get()
        for holds, made in self._made:
            if holds(given):
                return made
        if self._facts is None:
            self._made = [(lambda _: True, made := self._make())]
            return made
        with Facts(self._facts, dict(given) if self._tuned else None).open() as own:
            made = self._make()
        holds = checker(x for x in own.needed() if x.symbols.isdisjoint(self._unbound))
        self._made = [(holds, made), *self._made[: KEPT_VARIANTS - 1]]
        return made

    def __len__(self) -> int:
        return len(self._made)
