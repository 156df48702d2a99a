"""What is assumed about symbols, and what follows from it.

Code that depends on a symbolic number has three ways to ask. `known` proves, and adds nothing: it is for a rewrite
that may be left out. A comparison decides: it adds a condition that whoever made the `Facts` must check on each call.
`size.hint` only steers profit.
"""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tgrad.ir import size
from tgrad.ir.size import Atom, Size, Symbol, Values, concrete, is_symbolic, polynomial, source, symbols_in, terms_of

_RELATIONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    """`text` is a Python expression in the symbols' names and `math`. Where it raises, it counts as false."""

    text: str
    symbols: frozenset[Symbol]
    nonnegative: int | None = None  # for an inequality of ints, the polynomial that it bounds


class Facts:
    """The conditions of one trace, derivative or plan, on top of those of its `parent`."""

    def __init__(
        self,
        parent: Facts | None = None,
        hints: Mapping[Symbol, Any] | None = None,
        *,
        tracing: bool = False,
        allows_one: bool = False,
    ) -> None:
        self.parent, self.tracing = parent, tracing
        self.depth: int = parent.depth + 1 if parent else 0
        self.allows_one: bool = parent.allows_one if parent else allows_one
        self.hints: Mapping[Symbol, Any] = hints if hints is not None else parent.hints if parent else {}
        self.conditions: list[Condition] = []
        self.fixed: set[Symbol] = set()  # those of which some code needed a plain number
        self._outcomes: dict[str, bool] = dict(parent._outcomes) if parent else {}
        self._nonnegative: list[int] = list(parent._nonnegative) if parent else []
        self._least: dict[Atom, int] = dict(parent._least) if parent else {}
        self._proofs: dict[int, bool] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[Facts]:
        token = size.decider.set(self)
        try:
            yield self
        finally:
            size.decider.reset(token)

    def all_conditions(self) -> list[Condition]:
        return [*(self.parent.all_conditions() if self.parent else ()), *self.needed()]

    def needed(self) -> list[Condition]:
        """Its own conditions in order, without the bounds that a tighter one implies."""
        kept = list(self.conditions)
        for condition in self.conditions:
            bounds = (x.nonnegative for x in kept if x is not condition and x.nonnegative is not None)
            if (own := condition.nonnegative) is not None and any(
                _is_implied(own, other, condition.symbols) for other in bounds
            ):
                kept.remove(condition)
        return kept

    def decide(self, left: Any, relation: str, right: Any) -> bool:
        if (outcome := self.outcome(left, relation, right)) is not None:
            return outcome
        outcome = bool(_RELATIONS[relation](*concrete((left, right))))
        if not _are_whole(left, right):
            text = f"{source(left)} {relation} {source(right)}"
            self._add(text, outcome, text if outcome else f"not {text}", (left, right))
        elif relation == "==":
            difference = _signed(left - right)
            self._add(f"{difference} == 0", outcome, _text(difference, "==" if outcome else "!="), difference)
            for bound in (difference, -difference) if outcome else ():
                self._learn(bound)
        else:
            margin = _margin(left, relation, right)
            margin = _tightened(margin if outcome else -margin - 1)
            self.conditions.append(Condition(_text(margin, ">="), symbols_in(margin), margin))
            self._learn(margin)
        return outcome

    def compare(self, left: Any, relation: str, right: Any) -> bool:
        """What an operator gives. Code treats a size of 1 apart to save work, and the general way is right for it too.

        So with `allows_one` that question adds no condition, and only the layouts of results may differ from eager's.
        """
        if (
            self.allows_one
            and type(left) is Size
            and right == 1
            and relation in ("==", ">", "<=")
            and concrete(left) > 1
        ):
            return self.decide(left, ">=", 1) and relation == ">"
        return self.decide(left, relation, right)

    def assume(self, conditions: Collection[Condition]) -> bool:
        """Decides whether they all hold."""
        new = [x for x in conditions if self._outcomes.get(x.text) is not True]
        if not new:
            return True
        text, symbols = " and ".join(x.text for x in new), frozenset[Symbol]().union(*(x.symbols for x in new))
        if text not in self._outcomes:
            outcome = checker(new)({symbol: concrete(symbol.number) for symbol in symbols})
            self._add(text, outcome, text if outcome else f"not ({text})", [x.number for x in symbols])
        return self._outcomes[text]

    def fix(self, number: Any) -> Any:
        value = concrete(number)
        self.fixed |= number.symbols
        if type(number) is Size:
            self.decide(number, "==", value)
        elif (text := f"repr({number}) == {repr(value)!r}") not in self._outcomes:  # holds for NaN, and tells -0.0
            self._add(text, True, text, number)
        return value

    def require_defined(self, number: Any) -> None:
        """Python raised no error in computing it, so the trace stands only for calls in which it raises none."""
        concrete(number)
        if (text := f"({number},)") not in self._outcomes:
            self._add(text, True, text, number)

    def outcome(self, left: Any, relation: str, right: Any) -> bool | None:
        """What the comparison must give, if that follows from the conditions so far."""
        if not _are_whole(left, right):
            is_plain = not (is_symbolic(left) or is_symbolic(right))
            key = f"{source(left)} {relation} {source(right)}"
            return bool(_RELATIONS[relation](left, right)) if is_plain else self._outcomes.get(key)
        if relation != "==":
            margin = _margin(left, relation, right)
            return True if self._proves(margin) else False if self._proves(-margin - 1) else None
        difference = left - right
        if self._proves(difference - 1) or self._proves(-difference - 1):
            return False
        if self._proves(difference) and self._proves(-difference):
            return True
        return self._outcomes.get(f"{_signed(difference)} == 0")

    def _add(self, key: str, outcome: bool, text: str, numbers: object) -> None:
        self._outcomes[key] = outcome
        self.conditions.append(Condition(text, symbols_in(numbers)))

    def _learn(self, margin: int) -> None:
        constant = terms_of(margin).get((), 0)
        rest = margin - constant
        if type(rest) is Size and rest.is_atom:
            ((atom,),) = rest.terms
            self._least[atom] = max(-constant, self._least.get(atom, -constant))
        self._nonnegative.append(margin)
        self._proofs = {margin: True for margin, is_proved in self._proofs.items() if is_proved}

    def _proves(self, margin: int) -> bool:
        """Whether it cannot be negative. False may also mean that no proof was found."""
        if type(margin) is not Size:
            return margin >= 0
        if margin not in self._proofs:
            tight = _tightened(margin)
            self._proofs[margin] = self._by_form(tight) or any(map(self._by_form, self._less_a_fact(tight)))
        return self._proofs[margin]

    def _less_a_fact(self, margin: int) -> Iterator[int]:
        """The margin less such multiples of known ones as cancel a term."""
        symbols = symbols_in(margin)
        for fact in self._nonnegative:
            own_symbols = symbols_in(fact)
            # A fact on a late symbol is checked only once that is bound, which may be after the margin is relied on.
            if symbols.isdisjoint(own_symbols) or any(symbol.is_late for symbol in own_symbols - symbols):
                continue
            yield margin - fact
            for own, m in terms_of(margin).items():
                for other, n in terms_of(fact).items():
                    times = size.without(own, other) if other and m * n > 0 else None
                    if times is not None and self._by_form(polynomial({times: 1})):
                        yield margin * abs(n) - fact * polynomial({times: abs(m)})

    def _by_form(self, margin: int) -> bool:
        least = self._lower_bound(margin)
        if least is not None and least >= 0:
            return True
        for monomial, factor in terms_of(margin).items():
            if factor < 0 and len(monomial) == 1 and monomial[0].op == "min":  # which is at most its limit
                return self._by_form(margin + factor * (monomial[0].operands[1] - polynomial({monomial: 1})))
        floors = [atom for monomial in terms_of(margin) for atom in monomial if atom.op == "//"]
        if not floors:
            return False
        # With `margin = slope * (a // b) + rest`, put in the end of `a - b < b * (a // b) <= a` that makes it least.
        floor = max(floors, key=lambda atom: atom.serial)
        (a, b), terms = floor.operands, terms_of(margin).items()
        if any(monomial.count(floor) > 1 for monomial, _ in terms):
            return False
        slope = polynomial({own: n for monomial, n in terms if (own := size.without(monomial, (floor,))) is not None})
        rest = margin - slope * polynomial({(floor,): 1})
        ends = [end for sign, end in ((1, a - b + 1), (-1, a)) if self._by_form(sign * slope)]
        return bool(ends) and self._by_form(slope * ends[0] + b * rest + b - 1)

    def _lower_bound(self, x: int) -> int | None:
        """Counts each atom from its least value. If no term can then be negative, the constant is a bound."""
        shifted = 0
        for monomial, term in terms_of(x).items():
            for atom in monomial:
                if (least := self._least_of(atom)) is None:
                    return None
                term *= polynomial({(atom,): 1, (): least})
            shifted += term
        terms = terms_of(shifted)
        return terms.get((), 0) if all(factor > 0 for monomial, factor in terms.items() if monomial) else None

    def _least_of(self, atom: Atom) -> int | None:
        own = atom.least if isinstance(atom, Symbol) else None
        if atom.op == "//" and (top := self._lower_bound(atom.operands[0])) is not None:
            own = top // atom.operands[1] if type(atom.operands[1]) is int else min(top, 0)
        if atom.op == "min" and (top := self._lower_bound(atom.operands[0])) is not None:
            own = min(top, atom.operands[1])
        return max((least for least in (own, self._least.get(atom)) if least is not None), default=None)


def _is_implied(margin: int, other: int, symbols: Collection[Symbol]) -> bool:
    # A late symbol's conditions are checked when it is bound, so one on later symbols cannot stand in for them.
    return symbols_in(other) <= set(symbols) and Facts()._by_form(margin - other)


def _are_whole(left: Any, right: Any) -> bool:
    return type(left) in (int, bool, Size) and type(right) in (int, bool, Size)


def _margin(left: int, relation: str, right: int) -> int:
    """What is nonnegative exactly where the inequality holds."""
    return (left - right if relation[0] == ">" else right - left) - (len(relation) == 1)


def _tightened(margin: int) -> int:
    common = math.gcd(*(factor for monomial, factor in terms_of(margin).items() if monomial)) or 1
    return polynomial({monomial: factor // common for monomial, factor in terms_of(margin).items()})


def _signed(difference: int) -> int:
    """One spelling for all multiples of a polynomial."""
    factors = list(terms_of(difference).values())
    common = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
    return polynomial({monomial: factor // common for monomial, factor in terms_of(difference).items()})


def _text(difference: int, relation: str) -> str:
    left = polynomial({monomial: factor for monomial, factor in terms_of(difference).items() if factor > 0})
    right = left - difference
    return f"{right} <= {left}" if type(left) is int and relation == ">=" else f"{left} {relation} {right}"


def current_facts() -> Facts | None:
    facts: Any = size.decider.get()
    return facts  # type: ignore[no-any-return]


def known(left: Any, relation: str, right: Any) -> bool:
    """Whether the comparison holds at every size that the code will see."""
    if type(left) is int and type(right) is int:
        return bool(_RELATIONS[relation](left, right))
    return (current_facts() or Facts()).outcome(left, relation, right) is True


def decide(left: Any, relation: str, right: Any) -> bool:
    """As the operator does, but for `==` too."""
    if type(left) is int and type(right) is int:
        return bool(_RELATIONS[relation](left, right))
    return size.deciding().decide(left, relation, right)


def demand(left: int, relation: str, right: int) -> bool:
    """For a type rule. In tracing it decides. Later graphs are derived from a well-typed one, so they are trusted."""
    if type(left) is int and type(right) is int:
        return bool(_RELATIONS[relation](left, right))
    facts = current_facts() or Facts()
    return facts.decide(left, relation, right) if facts.tracing else facts.outcome(left, relation, right) is not False


def described(text: str, symbols: Iterable[Symbol]) -> str:
    """An expression in the user's terms."""
    sources = {symbol.name: symbol.source for symbol in symbols}
    return re.sub(r"\b\w+\b", lambda word: sources.get(word[0], word[0]), text)


def checker(conditions: Iterable[Condition]) -> Callable[[Values], bool]:
    """A quick test of whether all the conditions hold."""
    conditions = list(conditions)
    symbols = {symbol.name: symbol for condition in conditions for symbol in condition.symbols}
    lines = [
        f"{name} = {x.traced}" if x.is_constant else f"{name} = given[symbols[{name!r}]]" for name, x in symbols.items()
    ]
    test = " and ".join(condition.text for condition in conditions) or "True"
    lines += [f"try: return bool({test})", "except (ArithmeticError, ValueError): return False"]
    scope: dict[str, Any] = {"symbols": symbols, "math": math}
    exec(compile("\n    ".join(["def check(given):", *lines]), f"{__file__}:check", "exec"), scope)
    check: Callable[[Values], bool] = scope.pop("check")
    return check


def due_at(bound_here: Collection[Symbol]) -> dict[Symbol, list[Condition]]:
    """For the symbols that a program binds, in order: the present conditions to check as soon as each is bound."""
    facts, order = current_facts(), list(bound_here)
    due: dict[Symbol, list[Condition]] = {symbol: [] for symbol in order}
    for symbol in order:
        if symbol.least is not None:
            due[symbol].append(Condition(f"{symbol} >= {symbol.least}", symbol.symbols))
    for condition in facts.all_conditions() if facts else ():
        if own := condition.symbols.intersection(order):
            due[max(own, key=order.index)].append(condition)
    return due
