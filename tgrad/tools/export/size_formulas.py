"""Finds how a number follows the leading dimension `n`, from its values in plans made at several sizes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeVar

import torch

from tgrad.errors import Unsupported

T = TypeVar("T")
_INTEGER = re.compile(r"(?<![\w.])(\d+)(?![\w.])")


class Irregular(Unsupported):
    """The plans differ in a way that no formula covers. Those of other sizes may not."""


def same(variants: Sequence[T], what: str) -> T:
    if any(variant != variants[0] for variant in variants):
        raise Irregular(f"{what} changes with the leading dimension")
    return variants[0]


def _grouped(formula: str) -> str:
    return formula if re.fullmatch(r"[\w.]+(\([^()]*\))?", formula) else f"({formula})"


def primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def polynomial(sizes: Sequence[int], values: Sequence[int]) -> tuple[int, int, int] | None:
    """The whole coefficients of n * n, n and 1. Three values decide them, and the others confirm them."""
    (x0, x1, x2), (y0, y1, y2) = sizes[:3], values[:3]
    slope = Fraction(y1 - y0, x1 - x0)
    curve = (Fraction(y2 - y1, x2 - x1) - slope) / (x2 - x0)
    a, b = int(curve), int(slope - curve * (x0 + x1))
    c = y0 - a * x0 * x0 - b * x0
    return (a, b, c) if all(a * x * x + b * x + c == y for x, y in zip(sizes, values, strict=True)) else None


class SizeFormulas:
    """Python expressions in `n`, and in counts of programs that `definitions` derive from it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.definitions: dict[str, str] = {}
        self._counts: list[tuple[str, Sequence[int]]] = []
        self._lengths: dict[str, Sequence[int]] = {"n": sizes}

    def count(self, formula: str, near: int) -> Sequence[int]:
        """Makes up a count of programs for each plan. The plans never run, and these primes show where it went."""
        taken = {*self.sizes, *(value for _, values in self._counts for value in values)}
        values = list(itertools.islice((n for n in primes_from(max(near, 17)) if n not in taken), len(self.sizes)))
        self._counts.append((formula, values))
        return values

    def integer(self, values: Sequence[int]) -> str:
        if len(set(values)) == 1:
            return str(values[0])
        if (coefficients := polynomial(self.sizes, values)) is not None:
            terms = zip(coefficients, (" * n * n", " * n", ""), strict=True)
            formula = " + ".join(f"{factor}{power}" for factor, power in terms if factor).replace("+ -", "- ")
            formula = re.sub(r"\b1 \* ", "", formula)
            self._lengths[formula] = values
            return formula
        for name, counts in self._counts:
            if not any(value % count for value, count in zip(values, counts, strict=True)):
                rest = self.integer([value // count for value, count in zip(values, counts, strict=True)])
                return name if rest == "1" else f"{_grouped(rest)} * {_grouped(name)}"
        raise self._no_formula(values)

    def real(self, values: Sequence[float], dtype: torch.dtype) -> str:
        """A constant times a simple function of some length, as in a mean or a variance."""
        if all(value.is_integer() for value in values) and polynomial(self.sizes, whole := list(map(int, values))):
            return f"float({self.integer(whole)})"
        eps = torch.finfo(dtype).eps
        for text, factors in self._functions():
            scales = [value / factor for value, factor in zip(values, factors, strict=True)]
            if all(math.isclose(scale, scales[0], rel_tol=2 * eps) for scale in scales):
                scale = sum(scales) / len(scales)
                digits = next(d for d in range(1, 18) if math.isclose(float(f"{scale:.{d}g}"), scale, rel_tol=eps))
                return f"{float(f'{scale:.{digits}g}')} {text}"
        raise self._no_formula(values)

    def _functions(self) -> Iterator[tuple[str, list[float]]]:
        for less in (0, 1):
            for length, values in self._lengths.items():
                name, counts = _grouped(f"{length} - 1" if less else length), [value - less for value in values]
                for text, power in ((f"* {name}", 1), (f"/ {name}", -1), (f"* {name} ** 0.5", 0.5)):
                    yield text, [count**power for count in counts]
                yield f"/ {name} ** 0.5", [count**-0.5 for count in counts]
                if less:
                    yield f"* {_grouped(length)} / {name}", [(count + 1) / count for count in counts]

    def text(self, variants: Sequence[str]) -> str:
        """One text for all the variants, which may differ only in their whole numbers."""
        parts = [_INTEGER.split(variant) for variant in variants]
        merged = list(parts[0])
        same([part[::2] for part in parts], "its plan")
        merged[1::2] = [self.integer(list(map(int, column))) for column in zip(*(p[1::2] for p in parts), strict=True)]
        return "".join(merged)

    def _no_formula(self, values: Sequence[float]) -> Irregular:
        seen = ", ".join(f"{value:g} at {size}" for size, value in zip(self.sizes, values, strict=True))
        return Irregular(f"a number in it follows the leading dimension by no simple formula ({seen})")
