"""What the traces of one function have seen, and so which of its sizes and numbers get a symbol."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from tgrad.errors import Unsupported
from tgrad.frontend.observed import Source
from tgrad.ir import size
from tgrad.ir.size import Symbol

logger = logging.getLogger("tgrad")
_KEPT_TRACES = 16


class Profile:
    def __init__(self) -> None:
        self.history: list[Mapping[Source, Any]] = []  # the newest last
        self.changing: set[Source] = set()
        self.fixed: set[Source] = set()  # code needs these as plain numbers, so a symbol would serve one value only
        self.failures: list[str] = []  # why symbolic runs were of no use
        self._latest: dict[Source, Any] = {}

    def observe(self, seen: Mapping[Source, Any]) -> None:
        changed = {source for source, value in seen.items() if repr(self._latest.get(source, value)) != repr(value)}
        # One line of a loop may count for each expert. Where one count changes, all may.
        lines = {source.name for source in changed if source.kind == "value"}
        self.changing |= changed | {source for source in seen if source.name in lines and source.kind == "value"}
        self._latest |= seen
        self.history = [*self.history, seen][-_KEPT_TRACES:]

    def give_up(self, cause: Unsupported) -> None:
        """Python's numbers are the likelier culprit, since any library may be handed one. Sizes get another try."""
        logger.info("a symbolic run failed because %s", cause.cause, exc_info=cause.__cause__)
        self.failures.append(f"{cause.where}: {cause.cause}" if cause.where else cause.cause)
        self.fixed |= {source for source in self.changing if source.kind == "number"}

    def why_not_symbolic(self) -> str:
        if self.failures:
            return f"Its sizes and numbers could not be made symbolic: {self.failures[-1]}."
        names = ", ".join(sorted({source.name for source in self.fixed}))
        return names and f"Its code needs {names} as a plain number, as `range()`, a list's index or a dict's key does."

    def signature(self, source: Source) -> tuple[Any, ...]:
        return tuple(seen.get(source) for seen in self.history)

    def varying(self) -> list[Source]:
        """Those of the newest trace that should be symbolic. What follows a parameter's size is a model's width."""
        changing = [source for source in self.history[-1] if source in self.changing]
        widths = {self.signature(source) for source in changing if source.kind == "parameter"}
        return [source for source in changing if source not in self.fixed and self.signature(source) not in widths]


class Symbols:
    """Those of one symbolic run. Ints that have always been equal share one, and the trace checks that they are."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.sources: dict[Symbol, list[Source]] = {}
        self._counters: dict[tuple[Any, ...], Symbol] = {}
        self._by_signature: dict[tuple[Any, ...], Symbol] = {}

    def new(
        self, source: Source, value: Any, name: str = "", least: int | None = None, *, early: bool = False
    ) -> Symbol:
        name = name or f"{'f' if type(value) is float else 's'}{len(self.sources)}"
        symbol = Symbol(name, value, source.name, least, is_late=source.kind in ("result", "value") and not early)
        self.sources[symbol] = [source]
        if type(value) is int and not early and len(set(signature := self.profile.signature(source)) - {None}) > 1:
            self._by_signature.setdefault(signature, symbol)
        return symbol

    def counter(self, source: Source, value: Any, added: int) -> Symbol:
        """For a tensor's element before `added` was. Counters that have kept step share a symbol."""
        key = (added, *self.profile.signature(source))
        if key not in self._counters:
            self._counters[key] = self.new(source._replace(place=None), value - added, early=True)
        return self._counters[key]

    def shared(self, source: Source) -> Symbol | None:
        symbol = self._by_signature.get(self.profile.signature(source))
        if symbol is not None:
            self.sources[symbol].append(source)
        return symbol

    def agrees(self, number: int, source: Source) -> bool:
        """Whether an expression would have given the source's value in each of the earlier traces."""
        for seen in self.profile.history:
            given = {symbol: seen.get(self.sources[symbol][0]) for symbol in size.symbols_in(number)}
            try:
                if source in seen and None not in given.values() and size.evaluate(number, given) != seen[source]:
                    return False
            except (ArithmeticError, ValueError):
                return False
        return True
