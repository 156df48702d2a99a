"""The sizes that an exported file serves, and the function in it that refuses others.

Tracing and planning treat sizes 0 and 1 apart, though the general code is nearly always right for those too. Such a
condition excludes only a few small sizes. Export runs the file at them, and drops the condition if that works.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tgrad.ir import size
from tgrad.ir.conditions import Condition, Facts, checker, known
from tgrad.ir.size import Symbol, Values, terms_of
from tgrad.tools.free_axes import FreeAxes

_SMALL_SIZES = (3, 2, 1)
_HUGE = 2**24  # a bound as far off as this comes from the width of an integer


def holds(conditions: Iterable[Condition], sizes: Mapping[str, int]) -> bool:
    conditions = list(conditions)
    return checker(conditions)({symbol: sizes[symbol.name] for x in conditions for symbol in x.symbols})


def needed(conditions: Iterable[Condition]) -> list[Condition]:
    """Without those that follow from another, and those that only say that a number can be computed."""
    facts = Facts()
    facts.conditions = list({x.text: x for x in conditions if not x.text.endswith(",)")}.values())
    return facts.needed()


def excluding_one(conditions: Sequence[Condition], traced: Values) -> list[Condition]:
    """With a condition against each size of 1 that they allow, because torch's own tests for that leave none."""
    allowed = [symbol for symbol in traced if checker(conditions)(traced | {symbol: 1})]
    return [*conditions, *(Condition(f"{x} >= 2", x.symbols, x.number - 2) for x in allowed)]


def fixes_a_size(condition: Condition, sizes: Mapping[str, int]) -> bool:
    if len(condition.symbols) != 1 or "==" not in condition.text:
        return False
    ((name, value),) = ((symbol.name, sizes[symbol.name]) for symbol in condition.symbols)
    return not any(holds([condition], {name: other}) for other in (value - 1, value + 1, 2 * value))


def is_far_bound(condition: Condition) -> bool:
    return condition.nonnegative is not None and terms_of(condition.nonnegative).get((), 0) >= _HUGE


def is_about_small_sizes(condition: Condition) -> bool:
    """Whether it holds wherever no size is small."""
    least = max(_SMALL_SIZES) + 1
    with Facts().open() as facts, size.bound(dict.fromkeys(condition.symbols, least)):
        for symbol in condition.symbols:
            facts.decide(symbol.number, ">=", least)
        if condition.nonnegative is not None:
            return known(condition.nonnegative, ">=", 0)
        if " != " not in condition.text:
            return False
        numbers = {symbol.name: symbol.number for symbol in condition.symbols}
        left, right = (eval(side, {"math": math}, numbers) for side in condition.text.split(" != "))
        return known(left, ">", right) or known(left, "<", right)


def small_cases(conditions: Sequence[Condition], traced: Mapping[str, int]) -> list[dict[str, int]]:
    """One choice of sizes for each way to fail only conditions on small sizes. The fewest failures come first."""
    tests = {x: (checker([x]), is_about_small_sizes(x)) for x in conditions}
    symbols: set[Symbol] = {symbol for condition in conditions for symbol in condition.symbols}
    cases: dict[tuple[tuple[str, ...], frozenset[tuple[str, int]]], dict[str, int]] = {}
    for values in itertools.product(*(dict.fromkeys([value, *_SMALL_SIZES]) for value in traced.values())):
        sizes = dict(zip(traced, values, strict=True))
        given = {symbol: sizes[symbol.name] for symbol in symbols}
        failed = [condition for condition, (test, _) in tests.items() if not test(given)]
        if failed and all(tests[condition][1] for condition in failed):
            involved = frozenset((symbol.name, given[symbol]) for x in failed for symbol in x.symbols)
            cases.setdefault((tuple(x.text for x in failed), involved), sizes)
    return [cases[key] for key in sorted(cases, key=lambda key: len(key[0]))]


def kept_after_trials(
    conditions: Sequence[Condition], traced: Mapping[str, int], problem: Callable[[Mapping[str, int]], str | None]
) -> dict[Condition, str | None]:
    """The conditions that the file must check. One on small sizes comes with what went wrong without it."""
    kept: dict[Condition, str | None] = {x: None for x in conditions if not is_about_small_sizes(x)}
    for sizes in small_cases(conditions, traced):
        if holds(kept, sizes) and (found := problem(sizes)):
            kept |= {condition: found for condition in conditions if not holds([condition], sizes)}
    return {condition: kept[condition] for condition in conditions if condition in kept}


def described(sizes: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


def meaning(condition: Condition, axes: FreeAxes) -> str:
    names = {symbol.name for symbol in condition.symbols}
    return " and ".join(f"{name} is {places[0]}" for name, places in axes.places.items() if name in names)


def check_source(conditions: Iterable[Condition], axes: FreeAxes) -> str:
    lines = [f"def _check_sizes({', '.join(axes.places)}):"]
    tests = [(f"{name} >= 1", f"{name} is {places[0]}", [name]) for name, places in axes.places.items()]
    for condition in conditions:
        names = [name for name in axes.places if any(name == symbol.name for symbol in condition.symbols)]
        tests.append((condition.text, meaning(condition, axes), names))
    for text, where, names in tests:
        start = f"this file needs {text}, where {where}, ".replace("{", "{{").replace("}", "}}")
        message = f"{start}but was given {described({name: f'{{{name}}}' for name in names})}"
        lines += [f"    if not ({text}):", f"        raise ValueError(f{message!r})"]
    return "\n".join(lines) if axes.places else ""
