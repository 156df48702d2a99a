"""Grows a program one line at a time. Each line is run eagerly as it is written, for every call that will be made.

So the first call is always valid. A later one, at other sizes, is sometimes left to raise an error.
"""

import math
import operator

import torch

from tests.fuzz.program import NAMESPACE, Input
from tgrad.ir.strides import dense_strides

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
_SIZES = [2, 3, 4, 5, 6, 8, 2, 3, 4, 1, 7, 9, 12, 16, 17, 24, 32, 33, 64, 70, 130]
_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError)


class Rejected(Exception):
    """The line does not fit the values at hand."""


def in_call(call, number):
    return number.values[call] if isinstance(number, Varying) else number


def varying(text, values):
    return Varying(text, values) if len(set(values)) > 1 else values[0]


def _arithmetic(sign, function):
    def method(a, b):
        values = [function(value, in_call(call, b)) for call, value in enumerate(a.values)]
        return a if (sign, b) == ("*", 1) and type(b) is int else varying(f"({a} {sign} {b})", values)

    return method


class Varying(int):
    """A size that differs between calls. It counts as its first value, and formats as Python that computes it."""

    def __new__(cls, text, values):
        self = super().__new__(cls, values[0])
        self.text, self.values = text, values
        return self

    def __repr__(self):
        return self.text

    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __sub__, __floordiv__ = _arithmetic("-", operator.sub), _arithmetic("//", operator.floordiv)


class Var:
    """Formats as its name. `tensor` is its value in the first call."""

    def __init__(self, name, tensors):
        self.name, self.tensor, self.ndim, self.dtype = name, tensors[0], tensors[0].ndim, tensors[0].dtype
        shapes = [x.shape if x is not None and x.ndim == self.ndim else self.tensor.shape for x in tensors]
        self.shape = tuple(varying(f"{name}.shape[{at}]", sizes) for at, sizes in enumerate(zip(*shapes, strict=True)))

    def __repr__(self):
        return self.name

    def shares_memory(self, other):
        return self.tensor.untyped_storage().data_ptr() == other.tensor.untyped_storage().data_ptr()


class Builder:
    def __init__(self, random, most_elements, calls=1):
        self.random, self.most_elements, self.calls = random, most_elements, range(calls)
        self.inputs, self.lines, self.vars = {}, [], []  # each input is a list, with an item for each call
        self._namespaces = {call: dict(NAMESPACE) for call in self.calls}  # of the calls that have not raised
        # Sizes recur within a program, so that unrelated values can meet and axes can be mistaken for each other.
        self.sizes = [self.pick(_SIZES) for _ in range(4)] + [0] * self.chance(0.04)
        if most_elements > 10_000:
            self.sizes += [self.pick([257, 1000, 1024, 4100, 20_000])] * 2
        self.scalar = 0.37
        if calls > 1:
            self._vary()
        self.dtype = self.pick([torch.float32] * 5 + [torch.float64] * 5 + FLOATS[2:])
        self.is_mixed = self.chance(0.25)
        self.values = self.pick(["normal"] * 6 + ["whole", "special"])

    def _vary(self):
        """The second call is the first to be traced symbolically, and sizes may agree there by chance."""
        shared = self.pick(_SIZES) if self.chance(0.3) else None
        for at, first in enumerate(self.sizes):
            if at == 0 or self.chance(0.6):
                near = [n for n in (*_SIZES, first + 1, 2 * first) if first / 8 < n <= 2 * first + 6 and n > 1]
                values = [first, *(self.pick(near) for _ in self.calls[1:])]
                values[1] = shared if shared in near else values[1]
                values[-1] = self.pick([values[-1], 0, 1, 1, 2]) if len(values) > 2 else values[-1]
                self.sizes[at] = varying(self._number(f"n{at}", values), values)
        self.scalar = self._number("c0", [0.37, *(self.pick([0.25, -1.5, 2.0, 0.0, 1.0, 0.1]) for _ in self.calls[1:])])

    def _number(self, name, values):
        self.inputs[name] = values
        for call, namespace in self._namespaces.items():
            namespace[name] = values[call]
        return name

    def agree(self, a, b):
        """Whether two sizes are equal in every call."""
        return all(in_call(call, a) == in_call(call, b) for call in self.calls)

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
        while any(self._is_too_large(call, 2 * in_call(call, math.prod(shape))) for call in self.calls):
            shape.pop(self.number(0, len(shape) - 1))
        return tuple(shape)

    def axis(self, x):
        return self.number(0, x.ndim - 1)

    def axes(self, x):
        return tuple(sorted(self.shuffled(range(x.ndim))[: self.number(1, x.ndim)]))

    def _layout(self, ndim):
        """A function from a shape to its strides."""
        layout = self.pick(["dense"] * 5 + ["permuted", "permuted", "gaps", "repeated"])
        if layout == "dense":
            return lambda shape: None
        order = [rank + 1 for rank in self.shuffled(range(ndim))]
        if layout == "gaps":
            step, gaps = self.number(1, 2), [self.number(0, 2) for _ in order]
            return lambda shape: tuple(step * s for s in dense_strides([*map(operator.add, shape, gaps)], order))
        kept = [layout == "permuted" or self.chance(0.6) for _ in order]
        return lambda shape: tuple(map(operator.mul, dense_strides(shape, order), kept))

    def _is_too_large(self, call, elements):
        return elements > self.most_elements * (8 if call else 1)

    def input(self, shape, dtype=None, values=None):
        shapes = [tuple(max(in_call(call, size), 0) for size in shape) for call in self.calls]
        if any(self._is_too_large(call, math.prod(each)) for call, each in enumerate(shapes)):
            raise Rejected
        dtype = dtype or (self.pick(FLOATS + INTEGERS) if self.is_mixed and self.chance(0.4) else self.dtype)
        is_float, name = dtype.is_floating_point, f"x{sum(name[0] == 'x' for name in self.inputs)}"
        values = values or (self.values if is_float and self.chance(0.6) else "normal")
        offset = self.number(1, 5) if self.chance(0.15) else 0
        strides, grad = self._layout(len(shape)), is_float and self.chance(0.8)
        self.inputs[name] = [
            Input(each, dtype, strides(each), offset, grad, in_call(call, values) or 1)
            for call, each in enumerate(shapes)
        ]
        return self._define(name, {call: x.tensor(0) for call, x in enumerate(self.inputs[name])})

    def index(self, shape, size):
        """Positions within range(size), given or computed."""
        if size == 0:
            raise Rejected
        if self.chance(0.75):
            given = self.input(shape, torch.int64, size)
            self.vars.remove(given)  # so that nothing writes to it
            return given
        return f"({self.input(shape, torch.int32)}.long() * {self.number(1, 5)} % {size})"

    def _define(self, name, tensors):
        for call, namespace in self._namespaces.items():
            namespace[name] = tensors[call]
        self.vars.append(Var(name, [tensors.get(call) for call in self.calls]))
        return self.vars[-1]

    def _results(self, run, text):
        """For each call in which the line raises no error."""
        results = {}
        for call, namespace in self._namespaces.items():
            try:
                results[call] = run(text, namespace)
            except _ERRORS as error:
                if call == 0:
                    raise Rejected from error
        return results

    def _add(self, line, results):
        self.lines.append(line)
        self._namespaces = {call: self._namespaces[call] for call in results}

    def let(self, text):
        tensors, name = self._results(eval, text), f"v{len(self.lines)}"
        if any(self._is_too_large(call, x.numel()) or x.ndim > 6 for call, x in tensors.items()):
            raise Rejected
        failing = self._namespaces.keys() - tensors.keys()
        if 1 in failing or (failing and self.chance(0.6)):
            raise Rejected
        self._add(f"{name} = {text}", tensors)
        return self._define(name, tensors)

    def do(self, statement):
        self._add(statement, self._results(exec, statement))

    def repeat(self, start, header):
        """Makes the lines after `start`, which have run once, the body of a loop."""
        block = [header, *(f"    {line}" for line in self.lines[start + 1 :])]
        results = self._results(exec, "\n".join(block))
        if 1 in self._namespaces.keys() - results.keys():
            raise Rejected
        self.lines[start:] = block
        self._namespaces = {call: self._namespaces[call] for call in results}

    def recent(self):
        return self.vars[-1] if self.chance(0.65) else self.pick(self.vars[-5:] if self.chance(0.5) else self.vars)

    def real(self, x):
        return x if x.dtype.is_floating_point else self.let(f"{x}.to({self.dtype})")

    def partner(self, shape, dtype=None, *, exact=False, avoid=None):
        """A value that broadcasts to `shape`, or with `exact` has it. Old values are preferred: they make diamonds."""

        def fits(x):
            sizes = zip(x.shape[::-1], shape[::-1], strict=False)
            has_rank = x.ndim == len(shape) if exact else x.ndim <= len(shape)
            return has_rank and all(self.agree(a, b) or (not exact and self.agree(a, 1)) for a, b in sizes)

        usable = [x for x in self.vars if x is not avoid and dtype in (None, x.dtype)]
        if (found := list(filter(fits, usable))) and self.chance(0.65):
            return self.pick(found)
        if (found := [x for x in usable if self.agree(math.prod(x.shape), math.prod(shape))]) and self.chance(0.3):
            return self.let(f"{self.pick(found)}.reshape({tuple(shape)})")
        if not exact:
            shape = [size if self.chance(0.7) else 1 for size in shape][self.chance(0.3) :]
        return self.input(shape, dtype)
