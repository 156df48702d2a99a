"""How sizes and constants are written in a Triton kernel, and which of its arguments Triton should specialise on."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from tgrad.ir import Scalar
from tgrad.ir.printer import UniqueNames
from tgrad.ir.size import is_symbolic, terms_of
from tgrad.kernels.arguments import Marks, Number

_LONGEST_VECTOR = 8  # elements


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def literal(number: Number) -> str:
    """With the fewest digits that give back the same value."""
    return str(np.float32(number.value)) if number.dtype == torch.float32 else repr(number.value)


def signed(value: int) -> tuple[int, int]:
    """1 or -1, and the value without that factor. A symbolic value takes the sign of its first term."""
    sign = -1 if next(iter(terms_of(value).values()), 0) < 0 else 1
    return sign, sign * value


class Scalars:
    """The numbers of one kernel, each written as a mark (see kernels/arguments.py).

    An access is 128 bits wide only if the compiler knows that its strides and its mask's bound divide by the vector's
    length. So `256 * s0` is written as a product in the kernel. Where the form of a size does not show that, Triton
    makes a binary of its own for the calls in which the argument divides by 16.
    """

    def __init__(self, has_wide_offsets: bool) -> None:
        self._marks, self._has_wide_offsets = Marks(), has_wide_offsets
        self._aligning: set[int] = set()  # the ids of symbolic values, which are interned
        self.numbers = self._marks.numbers

    def restart(self) -> list[Number]:
        """Returns the numbers so far, whose marks the caller has to replace."""
        numbers, self._marks = self.numbers, Marks()
        self.numbers = self._marks.numbers
        return numbers

    def mark(self, number: Number) -> str:
        return self._marks.mark(number, None)

    def size(self, value: int, *, aligns: bool = True) -> str:
        """A size, a stride or a count. It `aligns` if the width of an access can depend on it."""
        if not is_symbolic(value):
            return self._marks.size(value)
        factor = math.gcd(*terms_of(value).values())
        mark = self._marks.size(rest := value // factor)
        if aligns and factor % _LONGEST_VECTOR:
            self._aligning.add(id(rest))
        text = f"tl.cast({mark}, tl.int64)" if self._has_wide_offsets else mark
        return text if factor == 1 else f"({text} * {self._marks.size(factor)})"

    def offset(self, value: int) -> str:
        if is_symbolic(value):
            return self.size(value)
        return self._marks.constant(value) if value > 3 else str(value)

    def untyped(self, value: Scalar, dtype: torch.dtype) -> str:
        if is_symbolic(value):
            return self._marks.constant(value, dtype)
        if not dtype.is_floating_point:
            may_vary = dtype != torch.bool and 2 < abs(value) < 2**31 - 1
            return self._marks.constant(value, dtype) if may_vary else repr(int(value))
        if not math.isfinite(value):
            return f"float('{value}')"
        return repr(float(value)) if value in (0, 1, -1) else self._marks.constant(value, dtype)

    def typed(self, value: Scalar, dtype: torch.dtype) -> str:
        if not is_symbolic(value) and dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:
            return f"(tl.full((), 0, tl.float32) * -1.0).to({type_name(dtype)})"
        return f"tl.full((), {self.untyped(value, dtype)}, {type_name(dtype)})"

    def parameter_names(self, positions: Sequence[int], names: UniqueNames) -> dict[int, str]:
        """A number that is one symbol is named after it."""
        chosen = {}
        for at in positions:
            value = self.numbers[at].value
            is_symbol = is_symbolic(value) and repr(value).isidentifier()
            chosen[at] = names.new(repr(value) if is_symbol else "c" if is_float(self.numbers[at]) else "n")
        return chosen

    def needs_one_binary(self, position: int) -> bool:
        """Whether this is an integer argument on which specialising would cost builds and gain nothing."""
        number = self.numbers[position]
        return is_symbolic(number.value) and not is_float(number) and id(number.value) not in self._aligning


def is_float(number: Number) -> bool:
    return number.dtype is not None and number.dtype.is_floating_point
