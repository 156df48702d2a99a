"""Integer expressions over loop axes, kept in a normal form so that equal addresses compare equal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from tgrad.ir.conditions import known
from tgrad.ir.size import Size, concrete, exact_quotient, hint, long_division, polynomial, same, symbols_in, terms_of


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable that runs over range(size). A symbolic size is never 0, but may be 1."""

    size: int

    @cached_property
    def hint(self) -> int:
        """The size to tune for."""
        return max(hint(self.size), 1)

    @property
    def is_late(self) -> bool:
        """Whether its size comes from values, so that the hint says little about the next call's."""
        return any(symbol.is_late for symbol in symbols_in(self.size))


@dataclass(frozen=True)
class Quotient:
    operand: Index  # never negative, so that C and Triton round it as Python does
    divisor: int


@dataclass(frozen=True)
class Remainder:
    operand: Index
    divisor: int


@dataclass(frozen=True)
class Lookup:
    """An integer that the kernel computes from data: an Expr whose value is within range(size)."""

    value: Any
    size: int


Atom: TypeAlias = Axis | Quotient | Remainder | Lookup


class Index:
    """A constant plus whole multiples of atoms."""

    def __init__(self, terms: Mapping[Atom, int] | None = None, constant: int = 0) -> None:
        self.terms = {atom: factor for atom, factor in (terms or {}).items() if type(factor) is Size or factor}
        self.constant = constant
        self._hash = hash((frozenset(self.terms.items()), constant))

    @staticmethod
    def of(value: Atom | int) -> Index:
        if isinstance(value, int | Size):
            return Index({}, value)
        return Index() if isinstance(value, Axis) and same(value.size, 1) else Index({value: 1})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index) or self._hash != other._hash or len(self.terms) != len(other.terms):
            return False
        # Hashes can collide, and `==` between a symbolic number and 0 or 1 would add a condition.
        factors = map(other.terms.get, self.terms)
        return same(self.constant, other.constant) and all(map(same, self.terms.values(), factors))

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor}*{atom}" for atom, factor in self.terms.items()), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        return weighted([self, other], [1, 1]) if isinstance(other, Index) else Index(self.terms, self.constant + other)

    def __mul__(self, factor: int) -> Index:
        return weighted([self], [factor])

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Terms that the divisor divides go straight into the quotient, so that most divisions vanish."""
        quotients = ((atom, exact_quotient(factor, divisor)) for atom, factor in self.terms.items())
        whole = {atom: quotient for atom, quotient in quotients if quotient is not None}
        rest = Index({atom: factor for atom, factor in self.terms.items() if atom not in whole}, self.constant)
        carried = _quotient_bound(rest.bounds[0], divisor, is_upper=False)
        quotient, rest = Index(whole, carried), rest + -carried * divisor
        if known(rest.bounds[1], "<", divisor):
            return quotient, rest
        return quotient + Index.of(Quotient(rest, divisor)), Index.of(Remainder(rest, divisor))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        least = greatest = self.constant
        for atom, factor in self.terms.items():
            if factor >= 0:
                greatest += factor * _largest(atom)
            else:
                least += factor * _largest(atom)
        return least, greatest

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones first, but not those inside a Lookup."""
        for atom in self.terms:
            if isinstance(atom, Quotient | Remainder):
                yield from atom.operand.atoms()
            yield atom

    @cached_property
    def axes(self) -> frozenset[Axis]:
        direct = (atom for atom in self.atoms() if isinstance(atom, Axis))
        return frozenset(direct).union(*(atom.value.axes for atom in self.atoms() if isinstance(atom, Lookup)))

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    def stride(self, axis: Axis) -> int | None:
        """How far one step of `axis` moves, or None if that varies."""
        hidden = any(axis in Index.of(atom).axes for atom in self.terms if not isinstance(atom, Axis))
        return None if hidden else self.terms.get(axis, 0)

    def moves_by(self, axis: Axis, *strides: int) -> bool:
        """Whether one step of `axis` moves by one of these constants, at every size."""
        stride = self.stride(axis)
        return type(stride) is int and stride in strides

    def substitute(self, axes: Mapping[Axis, Index], values: Callable[[Any], Any] = lambda value: value) -> Index:
        def replaced(atom: Atom) -> Index:
            if isinstance(atom, Axis):
                return axes[atom] if atom in axes else Index.of(atom)
            if isinstance(atom, Lookup):
                return Index.of(Lookup(values(atom.value), atom.size))
            quotient, remainder = divmod(atom.operand.substitute(axes, values), atom.divisor)
            return remainder if isinstance(atom, Remainder) else quotient

        return weighted([*map(replaced, self.terms)], [*self.terms.values()]) + self.constant


def _quotient_bound(dividend: int, divisor: int, *, is_upper: bool) -> int:
    """`dividend // divisor`, or a bound on it that is free of symbolic divisions, which few proofs get through."""
    if type(dividend) is Size or type(divisor) is Size:
        quotient, rest = long_division(dividend, divisor)
        for guess in (quotient + hint(rest) // max(hint(divisor), 1), quotient):
            if known(dividend, "<", (guess + 1) * divisor) if is_upper else known(dividend, ">=", guess * divisor):
                return guess
    return dividend // divisor


def fit_32_bits(numbers: Iterable[int]) -> bool:
    """Whether all are below 2**31 in magnitude. Only a yes adds conditions, as 64 bits are always right."""
    distinct = dict.fromkeys(numbers)
    if any(abs(concrete(number)) >= 2**31 for number in distinct):
        return False
    for number in distinct:
        # A bound on each product of symbols is enough, and a whole program has only a few of those to check.
        terms = terms_of(number)
        weight = sum(abs(factor) for monomial, factor in terms.items() if monomial)
        most = (2**31 - 1 - abs(terms.get((), 0))) // max(weight, 1)
        products = [polynomial({monomial: 1}) for monomial in terms if monomial]
        if all(abs(concrete(product)) <= most for product in products):
            holds = all(-most <= product <= most for product in products)
        else:
            holds = -(2**31) < number < 2**31
        if not holds:
            return False
    return True


def _largest(atom: Atom) -> int:
    if isinstance(atom, Quotient):
        return _quotient_bound(atom.operand.bounds[1], atom.divisor, is_upper=True)
    return (atom.divisor if isinstance(atom, Remainder) else atom.size) - 1


def weighted(indices: Sequence[Index], weights: Sequence[int]) -> Index:
    """The sum of the indices, each times its weight."""
    terms: dict[Atom, int] = {}
    for index, weight in zip(indices, weights, strict=True):
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
    constant = sum(index.constant * weight for index, weight in zip(indices, weights, strict=True))
    return _without_divisions(Index(terms, constant))


def _without_divisions(index: Index) -> Index:
    """Rewrites `x // a * a + x % a` as `x`, and `x // a % b * a + x % a` as `x % (a * b)`."""
    for low, factor in index.terms.items():
        if not isinstance(low, Remainder):
            continue
        quotient = Quotient(low.operand, low.divisor)
        for high, high_factor in index.terms.items():
            if not same(high_factor, factor * low.divisor):
                continue
            if high == quotient:
                joined = low.operand
            elif isinstance(high, Remainder) and high.operand == Index.of(quotient):
                _, joined = divmod(low.operand, low.divisor * high.divisor)
            else:
                continue
            others = {atom: weight for atom, weight in index.terms.items() if atom not in (low, high)}
            return weighted([Index(others, index.constant), joined], [1, factor])
    return index


def digits(index: Index, sizes: Sequence[int]) -> list[Index]:
    """The coordinates of a flat position in a row-major block. The first takes whatever overflows."""
    found = []
    for size in reversed(sizes[1:]):
        index, digit = divmod(index, size)
        found.append(digit)
    return [index, *reversed(found)]
