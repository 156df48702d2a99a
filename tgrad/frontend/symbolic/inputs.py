"""The sizes and numbers that a call is given: what a plain run saw of them, their stand-ins, and the guard for them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tgrad.frontend.guards import Guard, Watcher
from tgrad.frontend.guards.script import Line, Number, Place, Reached, Script, unsupported_kind
from tgrad.frontend.observed import Source
from tgrad.frontend.symbolic.numbers import as_numpy, traced
from tgrad.frontend.symbolic.substitution import Substitution, with_items
from tgrad.frontend.symbolic.tensors import sized, sized_copy
from tgrad.ir import Shape
from tgrad.ir.conditions import Facts, described
from tgrad.ir.size import Symbol, symbols_in
from tgrad.ir.strides import symbolic_strides

Choose = Callable[[Source, Any], Any]
"""From a source and its value to a symbolic number, or to that very value."""


def _items(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple) else (float(value) if type(value) is np.float64 else value,)


class Inputs:
    def __init__(self, watcher: Watcher, args: tuple[Any, ...]) -> None:
        self._watcher = watcher
        self.substitution = Substitution(args, watcher.places)
        self._counts: Counter[str] = Counter()
        self._sizes: dict[Reached, list[Source]] = {}
        self._strides: dict[Reached, list[Source]] = {}
        self._numbers: dict[Hashable, tuple[list[Number], list[Source]]] = {}  # by place
        self.seen: dict[Source, Any] = {}
        for reached in watcher.reached_tensors:
            self._add_tensor(reached)
        for number in watcher.numbers:
            self._add_number(number)
        self._layouts: dict[Reached, tuple[Shape, Shape]] = {}
        self._values: list[tuple[Number, list[Any]]] = []

    def _sources(self, name: str, values: tuple[Any, ...], kind: str, *, indexed: bool = True) -> list[Source]:
        self._counts[name] += 1
        place = (self._counts[name], len(values))
        sources = [Source(f"{name}[{at}]" if indexed else name, place, kind) for at in range(len(values))]
        self.seen |= zip(sources, values, strict=True)
        return sources

    def _add_tensor(self, reached: Reached) -> None:
        tensor = reached.obj
        if type(tensor) is torch.nn.Parameter:
            self._sources(f"{reached.name}.shape", tuple(tensor.shape), "parameter")
        elif unsupported_kind(tensor) is None and self.substitution.can_replace(tensor):
            self._sizes[reached] = self._sources(f"{reached.name}.shape", tuple(tensor.shape), "size")
            self._strides[reached] = self._sources(f"{reached.name}.stride()", tensor.stride(), "stride")

    def _add_number(self, number: Number) -> None:
        place = _key(number.place)
        if place in self._numbers:
            self._numbers[place][0].append(number)
        elif self.substitution.can_set(number.place):
            indexed = isinstance(number.value, tuple)
            self._numbers[place] = [number], self._sources(number.name, _items(number.value), "number", indexed=indexed)

    def sources_of(self, tensor: torch.Tensor) -> list[Source] | None:
        return next((sources for reached, sources in self._sizes.items() if reached.obj is tensor), None)

    def choose(self, choose: Choose) -> None:
        """Sizes come first, so that a number which follows one shares its symbol."""
        shapes = {
            reached: tuple(
                n if n < 2 else choose(source, n) for source, n in zip(sources, reached.obj.shape, strict=True)
            )
            for reached, sources in self._sizes.items()
        }
        for reached, shape in shapes.items():
            sources, steps = self._strides[reached], reached.obj.stride()
            strides = symbolic_strides(shape, steps, lambda axis: choose(sources[axis], steps[axis]))  # noqa: B023
            if symbols_in((shape, strides)):
                self._layouts[reached] = shape, strides
        for numbers, sources in self._numbers.values():
            values = zip(sources, _items(numbers[0].value), strict=True)
            items = [choose(source, x) if type(x) in (int, float) else x for source, x in values]
            self._values += [(number, items) for number in numbers] if symbols_in(items) else []

    def substitute(self) -> None:
        for reached, (shape, strides) in self._layouts.items():
            self.substitution.replace(reached.obj, _stand_in(reached.obj, shape, strides))
        for number, items in self._values:
            is_numpy = type(number.value) is np.float64
            stand_in = as_numpy(items[0]) if is_numpy else with_items(number.value, traced(items))
            self.substitution.set(number.place, stand_in)

    def guard(self, externals: list[Any], facts: Facts | None, items: Sequence[tuple[torch.Tensor, Any]] = ()) -> Guard:
        """The plain run's guard, but for what is symbolic. It fetches the externals, then the symbols' values.

        Without `facts` it fetches nothing, and holds at any sizes and numbers.
        """
        script = self._watcher.script()
        fetched = _loosen(script, self._layouts, [number for number, _ in self._values])
        if facts is None:
            return Guard(script, [])
        tests = _SymbolTests(script)
        for reached, (shape, _) in self._layouts.items():
            tests.match(f"{reached.var}.shape", shape, f"{reached.name}.shape")
        for reached, (_, strides) in self._layouts.items():
            tests.match(f"stride({reached.var})", strides, f"{reached.name}.stride()")
        for number, values in self._values:
            tests.match_numbers(fetched[id(number.test)], number, values)
        for tensor, value in items:
            name = f"{self._watcher.name_of(tensor)}.item()"
            tests.match_number(f"{self._watcher.variable_of(tensor)}.item()", value, name)
        tests.distinct(list(self._layouts), self._watcher.reached_tensors)
        tests.conditions(facts)
        given = "".join(f"{script.constant(symbol)}: {symbol}, " for symbol in tests.bound)
        script.constants["math"] = math
        return Guard(script, [*map(self._watcher.variable_of, externals), f"{{{given}}}"], tests.script.lines)

    def backward_guard(self, watcher: Watcher, wanted: Sequence[torch.Tensor]) -> Guard:
        """For what a custom backward reads. It fetches the symbolic numbers too, which must not change before it."""
        tensors = {id(reached.obj) for reached in self._layouts}
        places = {_key(number.place) for number, _ in self._values}
        script = watcher.script(with_modes=False)
        fetched = _loosen(
            script,
            [reached for reached in watcher.reached_tensors if id(reached.obj) in tensors],
            [number for number in watcher.numbers if _key(number.place) in places],
        )
        return Guard(script, [*map(watcher.variable_of, wanted), *fetched.values()])


def _is_symbol(number: Any) -> bool:
    return any(symbol.number is number for symbol in symbols_in(number))


def _key(place: Place) -> Hashable:
    return id(place.holder), place.key


def _loosen(script: Script, tensors: Iterable[Reached], numbers: Iterable[Number]) -> dict[int, str]:
    """Drops the tests of these layouts and numbers. Gives the variable that holds each number, by its test's id."""
    fetched = {id(number.test): f"v{len(script.lines)}_{at}" for at, number in enumerate(numbers)}
    dropped = {id(line) for reached in tensors for line in reached.layout_tests}
    script.lines = [
        Line(f"{fetched[id(line)]} = {line.now}", False, line.name) if id(line) in fetched else line
        for line in script.lines
        if id(line) not in dropped
    ]
    return fetched


def _stand_in(tensor: torch.Tensor, shape: Shape, strides: Shape) -> torch.Tensor:
    stand_in: Any = sized(tensor.detach(), shape, strides, int(tensor.storage_offset()))
    stand_in.requires_grad_(tensor.requires_grad)
    if not tensor.is_leaf:
        with torch.enable_grad():
            stand_in = sized_copy(stand_in, shape, stand_in)
    vars(stand_in).update(vars(tensor))
    return stand_in  # type: ignore[no-any-return]


class _SymbolTests:
    """The last lines of a guard: they give each symbol its value, and test the rest against those."""

    def __init__(self, outer: Script) -> None:
        self.script, self._constant = Script(), outer.constant
        self.bound: dict[Symbol, None] = {}

    def match(self, source: str, numbers: tuple[Any, ...] | list[Any], name: str) -> None:
        self.script.assign("t", source, name)
        self.script.compare("len(t)", "==", len(numbers), f"the length of {name}")
        for at, number in sorted(enumerate(numbers), key=lambda item: not _is_symbol(item[1])):  # these bind
            self.match_number(f"t[{at}]", number, f"{name}[{at}]")

    def match_numbers(self, source: str, number: Number, items: list[Any]) -> None:
        is_tuple = isinstance(number.value, tuple)
        kind = f"type({source}) is {self._constant(type(number.value))}"
        self.script.test(kind + f" and len({source}) == {len(items)}" * is_tuple, number.name, "is of another type")
        for at, (item, value) in enumerate(zip(items, _items(number.value), strict=True)):
            text, name = (f"{source}[{at}]", f"{number.name}[{at}]") if is_tuple else (source, number.name)
            if not symbols_in(item):
                self.script.lines.append(Line(f"same({text}, {self._constant(value)})", True, name, text, value))
                continue
            if is_tuple:
                self.script.test(f"type({text}) is {type(value).__name__}", name, "is of another type")
            self.match_number(f"float({text})" if type(number.value) is np.float64 else text, item, name)

    def match_number(self, source: str, number: Any, name: str) -> None:
        if unbound := symbols_in(number) - self.bound.keys():
            (symbol,) = unbound
            self.bound[symbol] = None
            self.script.assign(symbol.name, source, name)
            if symbol.least is not None:
                self.script.test(f"{symbol} >= {symbol.least}", name, f"is below {symbol.least}")
        elif symbols_in(number):
            self.script.test(f"{source} == {number}", name, f"is no longer {described(str(number), number.symbols)}")
        else:
            self.script.compare(source, "==", number, name)

    def distinct(self, symbolic: list[Reached], tensors: list[Reached]) -> None:
        """Tensors whose shapes told them apart may now be one object."""
        kinds = {(x.obj.dtype, x.obj.ndim) for x in symbolic}
        alike = [x for x in tensors if type(x.obj) is torch.Tensor and (x.obj.dtype, x.obj.ndim) in kinds]
        if len(alike) > 1:
            test = f"len({{{', '.join(f'id({x.var})' for x in alike)}}}) == {len(alike)}"
            self.script.test(test, ", ".join(x.name for x in alike[:4]), "are no longer distinct objects")

    def conditions(self, facts: Facts) -> None:
        for text, symbols, _ in facts.needed():
            if symbols <= self.bound.keys():
                self.script.test(text, f"`{described(text, symbols)}`", "no longer holds")
