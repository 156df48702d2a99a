"""Grows a program one line at a time. Each line is run eagerly as it is written, so every program is valid."""

import math

import torch

from tests.fuzz.program import NAMESPACE, Input
from tgrad.ir.strides import dense_strides

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
_SIZES = [2, 3, 4, 5, 6, 8, 2, 3, 4, 1, 7, 9, 12, 16, 17, 24, 32, 33, 64, 70, 130]


class Rejected(Exception):
    """The line does not fit the values at hand."""


class Var:
    """Formats as its name."""

    def __init__(self, name, tensor):
        self.name, self.tensor = name, tensor
        self.shape, self.ndim, self.dtype = tuple(tensor.shape), tensor.ndim, tensor.dtype

    def __repr__(self):
        return self.name

    def shares_memory(self, other):
        return self.tensor.untyped_storage().data_ptr() == other.tensor.untyped_storage().data_ptr()


class Builder:
    def __init__(self, random, most_elements):
        self.random, self.most_elements = random, most_elements
        self.inputs, self.lines, self.vars = {}, [], []
        self._namespace = dict(NAMESPACE)
        # Sizes recur within a program, so that unrelated values can meet and axes can be mistaken for each other.
        self.sizes = [self.pick(_SIZES) for _ in range(4)] + [0] * self.chance(0.04)
        if most_elements > 10_000:
            self.sizes += [self.pick([257, 1000, 1024, 4100, 20_000])] * 2
        self.dtype = self.pick([torch.float32] * 5 + [torch.float64] * 5 + FLOATS[2:])
        self.is_mixed = self.chance(0.25)
        self.values = self.pick(["normal"] * 6 + ["whole", "special"])

    def pick(self, choices):
        return choices[self.number(0, len(choices) - 1)]

    def number(self, low, high):
        if high < low:
            raise Rejected
        return self.random.randint(low, high)

    def chance(self, probability):
        return self.number(0, 99) >= 100 * (1 - probability)

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.number(0, len(rest) - 1)) for _ in range(len(rest))]

    def size(self):
        return self.pick(self.sizes)

    def shape(self):
        shape = [self.size() for _ in range(self.pick([2, 3, 2, 3, 4, 1, 2, 3, 4, 0]))]
        while math.prod(shape) > self.most_elements // 2:
            shape.pop(self.number(0, len(shape) - 1))
        return tuple(shape)

    def axis(self, x):
        return self.number(0, x.ndim - 1)

    def axes(self, x):
        return tuple(sorted(self.shuffled(range(x.ndim))[: self.number(1, x.ndim)]))

    def _strides(self, shape):
        layout = self.pick(["dense"] * 5 + ["permuted", "permuted", "gaps", "repeated"])
        if layout == "dense":
            return None
        order = [rank + 1 for rank in self.shuffled(range(len(shape)))]
        if layout == "gaps":
            step = self.number(1, 2)
            return tuple(step * s for s in dense_strides([size + self.number(0, 2) for size in shape], order))
        return tuple(s * (layout == "permuted" or self.chance(0.6)) for s in dense_strides(shape, order))

    def input(self, shape, dtype=None, values=None):
        if math.prod(shape) > self.most_elements:
            raise Rejected
        dtype = dtype or (self.pick(FLOATS + INTEGERS) if self.is_mixed and self.chance(0.4) else self.dtype)
        is_float, name = dtype.is_floating_point, f"x{len(self.inputs)}"
        values = values or (self.values if is_float and self.chance(0.6) else "normal")
        offset = self.number(1, 5) if self.chance(0.15) else 0
        self.inputs[name] = Input(
            tuple(shape), dtype, self._strides(shape), offset, is_float and self.chance(0.8), values
        )
        return self._define(name, self.inputs[name].tensor(0))

    def index(self, shape, size):
        """Positions within range(size), given or computed."""
        if size == 0:
            raise Rejected
        if self.chance(0.75):
            given = self.input(shape, torch.int64, size)
            self.vars.remove(given)  # so that nothing writes to it
            return given
        return f"({self.input(shape, torch.int32)}.long() * {self.number(1, 5)} % {size})"

    def _define(self, name, tensor):
        self._namespace[name] = tensor
        self.vars.append(Var(name, tensor))
        return self.vars[-1]

    def let(self, text):
        try:
            tensor = eval(text, self._namespace)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise Rejected from error
        if tensor.numel() > self.most_elements or tensor.ndim > 6:
            raise Rejected
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return self._define(name, tensor)

    def do(self, statement):
        try:
            exec(statement, self._namespace)
        except (RuntimeError, IndexError) as error:
            raise Rejected from error
        self.lines.append(statement)

    def recent(self):
        return self.vars[-1] if self.chance(0.65) else self.pick(self.vars[-5:] if self.chance(0.5) else self.vars)

    def real(self, x):
        return x if x.dtype.is_floating_point else self.let(f"{x}.to({self.dtype})")

    def partner(self, shape, dtype=None, *, exact=False, avoid=None):
        """A value that broadcasts to `shape`, or with `exact` has it. Old values are preferred: they make diamonds."""

        def fits(x):
            sizes = zip(x.shape[::-1], shape[::-1], strict=False)
            return x.shape == tuple(shape) if exact else x.ndim <= len(shape) and all(a in (1, b) for a, b in sizes)

        usable = [x for x in self.vars if x is not avoid and dtype in (None, x.dtype)]
        if (found := list(filter(fits, usable))) and self.chance(0.65):
            return self.pick(found)
        if (found := [x for x in usable if x.tensor.numel() == math.prod(shape)]) and self.chance(0.3):
            return self.let(f"{self.pick(found)}.reshape({tuple(shape)})")
        if not exact:
            shape = [size if self.chance(0.7) else 1 for size in shape][self.chance(0.3) :]
        return self.input(shape, dtype)
