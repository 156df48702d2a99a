"""Keeps the batch size of a `vmap` symbolic, though torch's batching rules take it as a plain int.

A rule gives each member of the batch what it would get alone, so it uses that int only to lay out tensors. The int and
its multiples are turned back into the symbol wherever they reappear. That is sure only if the batch size has a prime
factor which no other number under the `vmap` has. Otherwise the trace holds for this batch size alone.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from tgrad import torch_private
from tgrad.frontend.schemas import map_instances
from tgrad.ir.size import Size, Symbol, concrete, exact_quotient, fixed, terms_of

_LEAST_PRIME = 5  # smaller numbers are everywhere, as axes and as flags
_SENTINEL = 2**62  # the end of a slice that has none


def _prime_factors(n: int) -> set[int]:
    factors, divisor = set(), 2
    while divisor * divisor <= n:
        if n % divisor:
            divisor += 1
        else:
            factors.add(divisor)
            n //= divisor
    return factors | {n}


class BatchSizes:
    def __init__(self) -> None:
        self.in_transform = False
        self._loose: dict[int, None] = {}  # the batch sizes that rules have taken, in the transform that is running
        self._taken: set[int] = set()
        self._literals: set[int] = set()
        self._in_members: set[Symbol] = set()  # the symbols in what the mapped function itself sees

    def on_call(self, numbers: Any) -> None:
        """For each torch function that Python calls under a transform, with its numbers and its tensors' sizes."""
        self.in_transform = True
        map_instances(Size, lambda n: self._in_members.update(n.symbols), numbers)
        self.note(numbers)

    def leave(self) -> None:
        self.in_transform, self._loose = False, {}

    def note(self, numbers: Any) -> None:
        map_instances(int | Size, lambda n: self._literals.update(terms_of(n).values()), numbers)

    def take(self, number: Any) -> Any:
        """A plain int for C++."""
        sizes = torch_private.vmap_sizes() if type(number) is Size and self.in_transform else ()
        rest, batches = number, list[int]()
        for batch in (size.node.number for size in sizes if type(size) is not int):
            if (quotient := exact_quotient(rest, batch)) is not None:
                rest, batches = quotient, [*batches, batch]
        if type(rest) is not int:
            return fixed(number)
        self._loose |= dict.fromkeys(batches)
        self._taken.update(batches)
        return concrete(number)

    def lifted(self, value: Any) -> Any:
        """A number that C++ hands over."""
        if type(value) is not int or not 0 < value < _SENTINEL:
            return value
        factor = 1
        for batch in self._loose:
            while value % concrete(batch) == 0:
                value, factor = value // concrete(batch), factor * batch
        if self.in_transform:
            self._literals.add(value)
        return value * factor

    def fix_unsure(self) -> None:
        for batch in self._taken:
            others = [*(n for n in self._literals if 0 < n < _SENTINEL), *(concrete(n) for n in self._taken - {batch})]
            primes = [prime for prime in _prime_factors(concrete(batch)) if prime >= _LEAST_PRIME]
            is_distinct = any(all(n % prime for n in others) for prime in primes)
            if not is_distinct or batch.symbols & self._in_members:  # type: ignore[attr-defined]
                fixed(batch)


batch_sizes: ContextVar[BatchSizes | None] = ContextVar("batch_sizes", default=None)
"""Those of the symbolic run, if one is on."""
