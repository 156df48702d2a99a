"""Decides which numbers of a kernel are literals in its source, and which are arguments.

A renderer writes a template: source with a mark in place of each number. A symbolic number is an argument. So is one
that differs between the launches of a program which have one template, as the steps of an unrolled loop do, so that
they share a build. Every other number is a literal, which gives the best code.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from tgrad.ir.size import is_symbolic

_MARK = re.compile(r"<<(\d+)>>")
_MOST_SHAPES = 3  # of one template that each get a build. More are likely a loop over a slice that grows.


class Number(NamedTuple):
    value: int | float  # or a Size or a Real
    dtype: torch.dtype | None  # None for a size, a stride or an offset
    is_size: bool = False  # or a stride, or anything else that follows from the shapes

    @property
    def key(self) -> Hashable:
        """Equal for the same number. Comparing symbolic values themselves would add conditions."""
        return (id(self.value),) if is_symbolic(self.value) else repr(self.value), self.dtype, self.is_size


class Marks:
    """The numbers of one template. Equal ones share a mark if they have the same `role`."""

    def __init__(self) -> None:
        self.numbers: list[Number] = []
        self._positions: dict[Hashable, int] = {}

    def size(self, value: int, role: Hashable = None) -> str:
        """The mark for a size, a stride, a divisor or a count."""
        return self.mark(Number(value, None, is_size=True), role)

    def constant(self, value: int | float, dtype: torch.dtype | None = None) -> str:
        """The mark for a finite constant or a symbolic number. Without a dtype, for an offset."""
        return self.mark(Number(value, dtype), None)

    def mark(self, number: Number, role: Hashable) -> str:
        position = self._positions.setdefault(
            (number.key, None if is_symbolic(number.value) else role), len(self.numbers)
        )
        if position == len(self.numbers):
            self.numbers.append(number)
        return f"<<{position}>>"


def filled(template: str, text_of: Callable[[int], str]) -> str:
    """With each mark replaced by the text for its position."""
    return _MARK.sub(lambda match: text_of(int(match[1])), template)


def symbolic(numbers: Sequence[Number]) -> list[int]:
    """The positions of the numbers that a launch takes as arguments when it is alone."""
    return [at for at, number in enumerate(numbers) if is_symbolic(number.value)]


def choose_arguments(launches: Sequence[tuple[Hashable, Sequence[Number]]]) -> list[list[int]]:
    """For the template and the numbers of each launch of a program: the positions of those that are arguments."""
    alike: dict[Hashable, dict[Hashable, list[int]]] = {}
    for launch, (template, numbers) in enumerate(launches):
        shapes = tuple(None if is_symbolic(x.value) else x.value for x in numbers if x.is_size)
        alike.setdefault((template, tuple(x.dtype for x in numbers)), {}).setdefault(shapes, []).append(launch)
    chosen: list[list[int]] = [[] for _ in launches]
    for by_shapes in alike.values():
        groups = list(by_shapes.values())
        for group in groups if len(groups) <= _MOST_SHAPES else [[launch for each in groups for launch in each]]:
            columns = zip(*(launches[launch][1] for launch in group), strict=True)
            varying = [at for at, column in enumerate(columns) if _varies(column)]
            for launch in group:
                chosen[launch] = varying
    return chosen


def _varies(numbers: Sequence[Number]) -> bool:
    return is_symbolic(numbers[0].value) or len({number.key for number in numbers}) > 1
