"""Sizes and Python numbers that are known only at run time. A constant one is always a plain int or float.

They compute like the numbers that they stand for, and print as Python source. An ordering, a truth test or a
comparison with 0 or 1 is answered for the present values and adds a condition, so code written for ints stays right.
Any other `==` of sizes asks whether they are the same expression. `int(x)` fixes `x` at its present value.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:  # so that `int` and `float` in an annotation admit symbolic values too
    _Int: TypeAlias = int
    _Float: TypeAlias = float
else:
    _Int = _Float = object

T = TypeVar("T")
Values: TypeAlias = "dict[Symbol, Any]"
Monomial: TypeAlias = "tuple[Atom, ...]"

_MOST_OPERATIONS = 256  # in one float's expression; a loop that adds to it would otherwise make it grow without end
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

values: ContextVar[Values] = ContextVar("values", default={})  # noqa: B039
"""The symbols' values in the call that is running. A symbol that is absent has its value from tracing."""


class Decider(Protocol):
    """See `conditions.Facts`."""

    @property
    def hints(self) -> Mapping[Symbol, Any]: ...

    def decide(self, left: Any, relation: str, right: Any) -> bool: ...

    def compare(self, left: Any, relation: str, right: Any) -> bool: ...

    def fix(self, number: Any) -> Any: ...

    def require_defined(self, number: Any) -> None: ...


decider: ContextVar[Decider | None] = ContextVar("decider", default=None)


def deciding() -> Decider:
    if (facts := decider.get()) is None:
        raise RuntimeError("code depends on a symbolic number where nothing would check the condition")
    return facts


class Atom:
    """A whole number that no polynomial can express: a symbol, a floor division, a minimum, or a rounded float."""

    def __init__(self, op: str, operands: tuple[Any, ...]) -> None:
        self.op, self.operands, self.serial = op, operands, next(_serials)
        self.symbols: frozenset[Symbol] = symbols_in(operands)

    def evaluate(self, given: Mapping[Symbol, Any]) -> Any:
        return _function(self.op)(*(evaluate(x, given) for x in self.operands))

    def __repr__(self) -> str:
        return _spelled(self.op, self.operands)


class Symbol(Atom):
    """`name` is an identifier, unique in its trace. `source` says where its value comes from, in the user's terms.

    A late symbol gets its value while the forward program runs. A constant one keeps the value that it was traced with.
    """

    def __init__(
        self,
        name: str,
        traced: float,
        source: str,
        least: int | None = None,
        is_late: bool = False,
        is_constant: bool = False,
    ) -> None:
        super().__init__("symbol", ())
        self.is_constant = is_constant
        self.name, self.traced, self.source, self.least, self.is_late = name, traced, source, least, is_late
        self.symbols = frozenset([self])

    @property
    def number(self) -> Any:
        return _interning(Real, "symbol", (self,)) if type(self.traced) is float else polynomial({(self,): 1})

    def evaluate(self, given: Mapping[Symbol, Any]) -> Any:
        return given.get(self, self.traced)

    def __repr__(self) -> str:
        return self.name


_INFIX: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}
_BUILTINS: dict[str, Callable[..., Any]] = {"float": float, "abs": abs, "round": round, "min": min, "max": max}
_BUILTINS["neg"] = operator.neg
_ALWAYS_DEFINED = {"+", "-", "*", "neg", "abs", "float", "min", "max"}


def _function(op: str) -> Callable[..., Any]:
    return _INFIX.get(op) or _BUILTINS.get(op) or getattr(math, op)


def _spelled(op: str, operands: tuple[Any, ...]) -> str:
    texts = [source(x) if type(x) is not Size or x.is_atom else f"({x})" for x in operands]
    if op in _INFIX:
        return f"({f' {op} '.join(texts)})"
    name = "-" if op == "neg" else op if op in _BUILTINS else f"math.{op}"
    return f"{name}({', '.join(map(source, operands))})"


def source(number: Any) -> str:
    """An expression in the symbols' names and the module `math`."""
    is_special = type(number) is float and not math.isfinite(number)
    return f"float('{number}')" if is_special else repr(number)


def _interning(kind: Callable[..., T], op: str, operands: tuple[Any, ...]) -> T:
    key = (kind, op, *(repr(x) if type(x) in (int, float) else id(x) for x in operands))
    found = _interned.get(key)
    return _interned.setdefault(key, kind(op, operands)) if found is None else found  # type: ignore[no-any-return]


def real(op: str, *operands: Any) -> Any:
    """A float computed on the host. `op` is an operator, "float", "abs", "neg", or the name of a function in `math`."""
    if sum(x.operations for x in operands if type(x) is Real) >= _MOST_OPERATIONS:
        operands = tuple(map(fixed, operands))
    if not any(map(is_symbolic, operands)):
        return _function(op)(*operands)
    number = _interning(Real, op, tuple(int(x) if type(x) is bool else x for x in operands))
    cannot_fail = op in _ALWAYS_DEFINED or (op == "/" and not is_symbolic(operands[1]) and operands[1] != 0)
    if not cannot_fail:
        deciding().require_defined(number)
    return number


def rounded(op: str, number: Any) -> Any:
    """`op` is "trunc", "floor", "ceil" or "round"."""
    if type(number) is not Real:
        return number if type(number) is Size else _function(op)(number)
    if number.op == "float":
        return number.operands[0]
    whole = polynomial({(_interning(Atom, op, (number,)),): 1})
    deciding().require_defined(whole)
    return whole


def _binary(op: str, *, reflected: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        if type(other) is complex:
            self = fixed(self)
        elif type(other) not in (int, float, bool, Size, Real):
            return NotImplemented
        return real(op, *((other, self) if reflected else (self, other)))

    return method


def _comparison(relation: str) -> Any:
    def method(self: Any, other: Any) -> Any:
        is_number = type(other) in (int, float, bool, Size, Real)
        return deciding().compare(self, relation, other) if is_number else NotImplemented

    return method


class _Symbolic:
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", reflected=True)
    __rpow__ = _binary("pow", reflected=True)

    def __bool__(self) -> bool:
        return not deciding().decide(self, "==", 0)

    def __float__(self) -> float:
        return float(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __trunc__(self) -> Any:
        return rounded("trunc", self)

    def __floor__(self) -> Any:
        return rounded("floor", self)

    def __ceil__(self) -> Any:
        return rounded("ceil", self)

    def __round__(self, digits: Any = None) -> Any:
        return rounded("round", self) if digits is None else round(fixed(self), digits)

    @property
    def real(self) -> Any:
        return self

    @property
    def imag(self) -> Any:
        return 0

    def __deepcopy__(self, memo: object) -> Any:
        return self


class Real(_Symbolic, _Float):
    """A float, as the tree of operations that Python made. Every comparison adds a condition."""

    def __init__(self, op: str, operands: tuple[Any, ...]) -> None:
        self.op, self.operands = op, operands
        self.symbols: frozenset[Symbol] = operands[0].symbols if op == "symbol" else symbols_in(operands)
        self.operations: int = 1 + sum(x.operations for x in operands if type(x) is Real)

    def evaluate(self, given: Mapping[Symbol, Any]) -> Any:
        if self.op == "symbol":
            return self.operands[0].evaluate(given)
        return _function(self.op)(*(evaluate(x, given) for x in self.operands))

    def __repr__(self) -> str:
        return repr(self.operands[0]) if self.op == "symbol" else _spelled(self.op, self.operands)

    __add__, __sub__, __mul__, __floordiv__, __mod__, __pow__ = map(_binary, ("+", "-", "*", "//", "%", "pow"))
    __radd__, __rsub__, __rmul__, __rfloordiv__, __rmod__ = (
        _binary(op, reflected=True) for op in ("+", "-", "*", "//", "%")
    )
    __eq__, __hash__ = _comparison("=="), object.__hash__

    def __neg__(self) -> Any:
        return real("neg", self)

    def __abs__(self) -> Any:
        return real("abs", self)


def _whole(op: str, function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    otherwise = _binary(op, reflected=reflected)

    def method(self: Any, other: Any) -> Any:
        if type(other) is not int and type(other) is not Size:
            return method(self, int(other)) if type(other) is bool else otherwise(self, other)
        return function(other, self) if reflected else function(self, other)

    return method


def terms_of(x: int) -> Mapping[Monomial, int]:
    return x.terms if type(x) is Size else {(): x} if x else {}


def _order(monomial: Monomial) -> tuple[int, list[int]]:
    return -len(monomial), [atom.serial for atom in monomial]


def polynomial(terms: Mapping[Monomial, int]) -> int:
    """The sum of each product of atoms times its coefficient."""
    kept = tuple((monomial, terms[monomial]) for monomial in sorted(terms, key=_order) if terms[monomial])
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    found = _interned.get(kept)
    return _interned.setdefault(kept, Size(dict(kept))) if found is None else found  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1 << 14)
def _sum(a: int, b: int) -> int:
    terms = dict(terms_of(a))
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return polynomial(terms)


@functools.lru_cache(maxsize=1 << 14)
def _product(a: int, b: int) -> int:
    terms: dict[Monomial, int] = {}
    for (left, m), (right, n) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
        terms[monomial] = terms.get(monomial, 0) + m * n
    return polynomial(terms)


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """One product of atoms divided by another, if that leaves no fraction."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@functools.lru_cache(maxsize=1 << 14)
def long_division(a: int, b: int) -> tuple[int, int]:
    """`q` and `r` with `a == q * b + r`, where the leading term of `b` divides no term of `r`."""
    (lead, factor), quotient = next(iter(terms_of(b).items())), 0
    while True:
        multiples = ((without(monomial, lead), n) for monomial, n in terms_of(a).items() if n % factor == 0)
        steps = ({rest: n // factor} for rest, n in multiples if rest is not None)
        if (step := next(steps, None)) is None:
            return quotient, a
        quotient, a = quotient + polynomial(step), a - polynomial(step) * b


def exact_quotient(a: int, b: int) -> int | None:
    """`a / b`, if the form of the two shows that it is whole. Adds no condition."""
    quotient, rest = divmod(a, b) if type(a) is int and type(b) is int else long_division(a, b)
    return quotient if type(rest) is int and not rest else None


def _floor_division(a: int, b: int) -> int:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    if b < 0:
        a, b = -a, -b
    quotient, rest = long_division(a, b)
    if type(rest) is int and (type(b) is int or not rest):
        return quotient + (rest // b if rest else 0)
    if type(b) is int:
        if next(iter(terms_of(rest).values())) < 0:  # one spelling for a division that rounds up
            return quotient - _floor_division(b - 1 - rest, b)
        common = math.gcd(b, *(factor for monomial, factor in terms_of(rest).items() if monomial))
        rest, b = polynomial({monomial: factor // common for monomial, factor in terms_of(rest).items()}), b // common
        carried = terms_of(rest).get((), 0) // b
        quotient, rest = quotient + carried, rest - carried * b
    return quotient + polynomial({(_interning(Atom, "//", (rest, b)),): 1})


def at_most(a: int, limit: int) -> int:
    """`min(a, limit)` for a constant limit, without deciding which is less."""
    return polynomial({(_interning(Atom, "min", (a, limit)),): 1}) if type(a) is Size else min(a, limit)


def _difference(a: int, b: int) -> int:
    return _sum(a, -b)


def _remainder(a: int, b: int) -> int:
    return a - a // b * b


class Size(_Symbolic, _Int):
    """An int, as a polynomial in atoms. Equal polynomials are one object."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.symbols = frozenset[Symbol]().union(*(atom.symbols for monomial in terms for atom in monomial))

    @property
    def is_atom(self) -> bool:
        return list(self.terms.values()) == [1] and len(next(iter(self.terms))) == 1

    def evaluate(self, given: Mapping[Symbol, Any]) -> int:
        total = 0
        for monomial, term in self.terms.items():
            for atom in monomial:
                term *= atom.evaluate(given)
            total += term
        return total

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            factors = [*[str(abs(factor))] * (abs(factor) != 1 or not monomial), *map(repr, monomial)]
            text += f" {'-' if factor < 0 else '+'} {' * '.join(factors)}"
        return text[3:] if text.startswith(" +") else f"-{text[3:]}"

    __add__ = __radd__ = _whole("+", _sum)
    __mul__ = __rmul__ = _whole("*", _product)
    __sub__, __rsub__ = _whole("-", _difference), _whole("-", _difference, reflected=True)
    __floordiv__, __rfloordiv__ = _whole("//", _floor_division), _whole("//", _floor_division, reflected=True)
    __mod__, __rmod__ = _whole("%", _remainder), _whole("%", _remainder, reflected=True)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) in (float, Real) or (type(other) in (int, bool) and other in (0, 1)):
            return deciding().compare(self, "==", other)
        return self is other

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        if type(exponent) in (float, Real) or exponent < 0:
            return real("pow", self, exponent)
        return math.prod([self] * operator.index(exponent))

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __neg__(self) -> int:
        return _product(self, -1)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __index__(self) -> int:
        return int(self)


def is_symbolic(x: object) -> bool:
    return type(x) is Size or type(x) is Real


def same(a: object, b: object) -> bool:
    """Whether two numbers, or tuples of them, are the same expression. Unlike `==`, it never adds a condition."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (not is_symbolic(a) and not is_symbolic(b) and a == b)


def map_numbers(change: Callable[[Any], Any], x: Any) -> Any:
    """With `change` applied to each symbolic number, inside tuples, lists and dicts too."""
    if is_symbolic(x):
        return change(x)
    if isinstance(x, tuple | list):
        items = [map_numbers(change, item) for item in x]
        is_same = all(map(operator.is_, items, x))
        return x if is_same else getattr(type(x), "_make", type(x))(items)
    return {key: map_numbers(change, item) for key, item in x.items()} if type(x) is dict else x


def symbols_in(x: Any) -> frozenset[Symbol]:
    if is_symbolic(x):
        return x.symbols  # type: ignore[no-any-return]
    items = x.values() if type(x) is dict else x if isinstance(x, tuple | list) else ()
    return frozenset[Symbol]().union(*(symbols_in(item) for item in items if type(item) is not int))


def evaluate(x: T, given: Mapping[Symbol, Any]) -> T:
    return x if type(x) is int else map_numbers(lambda number: number.evaluate(given), x)


def concrete(x: T) -> T:
    """With each symbol's present value. For code that runs with the call: it adds no condition."""
    return evaluate(x, values.get())


def hint(x: T) -> T:
    """At the sizes that the code is being tuned for. It may steer a choice between ways that are all right."""
    if type(x) is int:
        return x
    facts = decider.get()
    return evaluate(x, {} if facts is None else facts.hints)


def fixed(x: T) -> T:
    """With each symbol's present value, on the condition that it keeps it."""
    return map_numbers(lambda number: deciding().fix(number), x)  # type: ignore[no-any-return]


@contextlib.contextmanager
def bound(given: Values) -> Iterator[None]:
    token = values.set(given)
    try:
        yield
    finally:
        values.reset(token)
