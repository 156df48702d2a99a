"""Lets one build serve many sizes and coefficients.

A renderer writes source with holes for numbers. The first time a template is seen its holes are filled with
literals, which gives the best code. A hole that is later seen with another value becomes an argument for good.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")
_HOLE = re.compile(r"<<(\d+)>>")
_KEPT_TEMPLATES = 4096


class Number(NamedTuple):
    value: int | float
    dtype: torch.dtype | None  # None for a size, a stride or an offset
    apart: bool = False


class Holes:
    def __init__(self) -> None:
        self.numbers: list[Number] = []

    def __call__(self, value: int | float, dtype: torch.dtype | None = None, *, apart: bool = False) -> str:
        """A mark to write in place of a finite, non-zero number. Equal numbers share a hole, unless `apart`."""
        number = Number(value, dtype, apart)
        if number not in self.numbers:
            self.numbers.append(number)
        return f"<<{self.numbers.index(number)}>>"


def filled(template: str, text_of: Callable[[int], str]) -> str:
    return _HOLE.sub(lambda match: text_of(int(match[1])), template)


class Specialiser(Generic[T]):
    """Remembers, for each template, the latest build and which holes it takes as arguments."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Sequence[Number], list[int], T]] = {}
        self._lock = threading.Lock()

    def get(self, key: object, numbers: Sequence[Number], build: Callable[[list[int]], T]) -> tuple[T, list[int]]:
        """`key` identifies the template. `build` is called with the holes to take as arguments, if no build fits."""
        with self._lock:
            literals, variable, built = self._known.get(key, (numbers, [], None))
            wanted = [at for at, number in enumerate(numbers) if at in variable or number != literals[at]]
            if built is None or wanted != variable:
                if len(self._known) >= _KEPT_TEMPLATES:
                    self._known.clear()
                built = build(wanted)
                self._known[key] = (literals, wanted, built)
            return built, wanted
