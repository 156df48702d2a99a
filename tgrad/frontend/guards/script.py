"""The lines of a guard, as they are collected."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tgrad.frontend.guards.changes import Change
from tgrad.frontend.guards.values import HELPERS, SINGLETONS

# The names that a guard makes up: a0 for an argument, c0 for a constant, d0 for a `__dict__`, v0 for any other value.
# Strings and attributes are matched only to pass over them.
_NAME = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\.\w+|\b([acdv]\d+(?:_\d+)?)\b""")
_SHORT_LITERAL = 40
_FEW_NAMES = 12  # up to here, a test for each is quicker than one call for all
_CPU_TYPES = (
    *(torch.FloatTensor, torch.DoubleTensor, torch.HalfTensor, torch.BFloat16Tensor, torch.BoolTensor),
    *(torch.LongTensor, torch.IntTensor, torch.ShortTensor, torch.CharTensor, torch.ByteTensor),
)
_CPU_TYPE_TESTS = {kind.dtype: kind.__instancecheck__ for kind in _CPU_TYPES}


@dataclass(eq=False)
class Reached:
    """An object that the call can reach."""

    obj: Any
    name: str
    var: str  # the variable or constant that holds it in the guard
    layout_tests: Sequence[Line] = ()  # of a tensor's shape and strides


class Place(NamedTuple):
    """An item of a container, a cell's contents, a slot, or an attribute of a class."""

    holder: Any
    key: Any


class Number(NamedTuple):
    """An int or a float that the call can reach, or a tuple with some in it."""

    name: str
    value: Any
    place: Place
    test: Line


class Found(NamedTuple):
    """A value that is yet to be guarded."""

    source: str  # the expression that gives it in the guard
    obj: Any
    name: str
    whole: bool = True  # if not, each use of it will be reported, and a container is guarded only as far as those go
    is_lasting: bool = False  # held by something that seldom changes: a class, or the closure of its method
    place: Place | None = None


class Reading(NamedTuple):
    """What an expression in @ gave for an object before the call could change that."""

    obj: Any
    expression: str
    value: Any
    name: str
    change: Change | None = None  # how it is written, if it can be


class Line(NamedTuple):
    """One line of a guard. It misses if it raises, or if it is a test and comes out false."""

    code: str
    is_test: bool
    name: str  # of the thing tested, as the user would write it
    now: str = ""  # an expression for what the thing is now
    was: object = None  # what it was; without `now`, the rest of the message
    is_about_autograd: bool = False  # it decides which gradients are computed, and no value
    parts: tuple[Line, ...] = ()  # slower tests that it stands for, which tell why it failed


def names_in_code(code: str) -> list[str]:
    """The variables and constants in some lines of a guard."""
    return list(filter(None, _NAME.findall(code)))


def rename(code: str, names: dict[str, str]) -> str:
    return _NAME.sub(lambda match: names.get(match[0], match[0]), code)


def split_off_names(code: str) -> tuple[str, list[str]]:
    """The code with a mark in place of each variable and constant, and those in order."""
    names = []

    def mark(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        names.append(match[1])
        return "@"

    return _NAME.sub(mark, code), names


def is_constant(name: str) -> bool:
    return name.startswith("c")


class Script:
    """The lines of a guard so far, and the constants that they use."""

    def __init__(self, lines: Sequence[Line] = (), constants: dict[str, Any] = HELPERS) -> None:
        self.lines = list(lines)
        self.constants = dict(constants)
        self._names: dict[int, str] = {}
        self._name_sets: dict[frozenset[str], frozenset[str]] = {}

    def constant(self, obj: object) -> str:
        if obj is None or type(obj) is bool:
            return repr(obj)
        if id(obj) not in self._names:
            self._names[id(obj)] = name = f"c{len(self.constants)}"
            self.constants[name] = obj
        return self._names[id(obj)]

    def literal(self, obj: object) -> str:
        """Like `constant`, for a value that is compared by equality. Python loads a literal faster than a name."""
        is_sizes = type(obj) is tuple and len(obj) <= _FEW_NAMES and all(type(item) is int for item in obj)
        is_short = type(obj) in (int, str) and len(repr(obj)) < _SHORT_LITERAL
        return repr(obj) if is_sizes or is_short else self.constant(obj)

    def assign(self, target: str, source: str, name: str) -> None:
        self.lines.append(Line(f"{target} = {source}", False, name, was="is gone"))

    def test(self, condition: str, name: str, complaint: str) -> None:
        self.lines.append(Line(condition, True, name, was=complaint))

    def compare(self, source: str, operator: str, expected: object, name: str) -> None:
        right = self.literal(expected) if operator == "==" else self.constant(expected)
        self.lines.append(Line(f"{source} {operator} {right}", True, name, source, expected))

    def test_value(self, source: str, expected: object, name: str) -> None:
        if type(expected) in SINGLETONS:
            return self.compare(source, "is", expected, name)
        old = self.constant(expected)
        self.lines.append(Line(f"(t := {source}) is {old} or same(t, {old})", True, name, source, expected))

    def test_length(self, source: str, length: int, name: str) -> None:
        code = f"len({source}) == {length}" if length else f"not {source}"
        self.lines.append(Line(code, True, f"len({name})", f"len({source})", length))

    def test_absent(self, var: str, names: set[str], table: Any, name: str, unless: str = "") -> None:
        """Tests that a namespace, which is now `table`, has gained none of these attributes."""
        if not names:
            return
        absent = self.constant(self._name_sets.setdefault(frozenset(names), frozenset(names)))
        if not table:
            test = f"not {var} or {absent}.isdisjoint({var})"
        elif len(names) <= min(len(table) // 2, _FEW_NAMES):
            test = " and ".join(f"{each!r} not in {var}" for each in sorted(names))
        elif len(names) < len(table):  # `isdisjoint` loops over its argument
            test = f"{var}.keys().isdisjoint({absent})"
        else:
            test = f"{absent}.isdisjoint({var})"
        if unless:
            test = f"{unless} or {test}"
        added = f"tuple(sorted({absent}.intersection({var})))"
        self.lines.append(Line(test, True, f"the set of attributes added to {name}", added, ()))

    def test_tensor(self, var: str, tensor: torch.Tensor, name: str) -> list[Line]:
        """Tests for all that a kernel assumes of a tensor of known type. Returns those of its shape and strides."""
        if unsupported_kind(tensor) is not None:
            self.compare(f"{var}.layout", "is", tensor.layout, f"{name}.layout")
            self.compare(f"{var}.dtype", "is", tensor.dtype, f"{name}.dtype")
            return []
        self._test_tensor_type(var, tensor, name)
        self.compare(f"{var}.shape", "==", tuple(tensor.shape), f"{name}.shape")
        # Without a dimension of size 1, the shape of a contiguous tensor fixes its strides.
        is_dense = tensor.is_contiguous() and min(tensor.shape, default=0) > 1
        test = f"is_contiguous({var})" if is_dense else f"stride({var}) == {tensor.stride()}"
        self.lines.append(Line(test, True, f"{name}.stride()", f"{var}.stride()", tensor.stride()))
        layout_tests = self.lines[-2:]
        if tensor.is_floating_point() or tensor.is_complex():
            flag = f"{var}.requires_grad"
            test = flag if tensor.requires_grad else f"not {flag}"
            line = Line(test, True, f"{name}.requires_grad", flag, tensor.requires_grad, is_about_autograd=True)
            self.lines.append(line)
        if tensor.is_complex():
            self.compare(f"{var}.is_conj()", "is", tensor.is_conj(), f"{name}.is_conj()")
        return layout_tests

    def _test_tensor_type(self, var: str, tensor: torch.Tensor, name: str) -> None:
        """Tests the layout, dtype, device and negative bit. On the CPU, one `isinstance` test covers all four."""
        first = len(self.lines)
        # A sparse tensor is never contiguous, and its stride() raises or gives zeros. An mkldnn one is on the CPU.
        if tensor.is_cpu or not any(tensor.stride()):
            self.compare(f"{var}.layout", "is", tensor.layout, f"{name}.layout")
        self.compare(f"{var}.dtype", "is", tensor.dtype, f"{name}.dtype")
        self.compare(f"{var}.device", "==", tensor.device, f"{name}.device")
        # The negative bit comes from `z.conj().imag`, which no contiguous parameter can be.
        is_plain_parameter = type(tensor) is torch.nn.Parameter and tensor.numel() > 1 and tensor.is_contiguous()
        if (tensor.is_floating_point() or tensor.is_complex()) and not is_plain_parameter:
            self.compare(f"is_neg({var})", "is", tensor.is_neg(), f"{name}.is_neg()")
        has_type = _CPU_TYPE_TESTS.get(tensor.dtype)
        if has_type is not None and has_type(tensor):
            parts = tuple(self.lines[first:])
            self.lines[first:] = [Line(f"{self.constant(has_type)}({var})", True, name, was="changed", parts=parts)]


def unsupported_kind(tensor: torch.Tensor) -> str | None:
    """What kind of tensor this is, unless it is an ordinary one."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a tensor subclass ({type(tensor).__name__})"
    if tensor.is_nested or tensor.is_quantized:
        return "a nested tensor" if tensor.is_nested else "a quantized tensor"
    return None if tensor.layout is torch.strided else f"a tensor with layout {tensor.layout}"


def argument_script(args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]) -> Script:
    """Tests on the arguments' types and tensor metadata alone."""
    script = Script()
    script.test_length("args", len(args), "args")
    script.compare("(*kwargs,)", "==", tuple(kwargs), "the keyword arguments")
    positional = [(f"args[{at}]", names[at], arg) for at, arg in enumerate(args)]
    keywords = [(f"kwargs[{name!r}]", name, arg) for name, arg in kwargs.items()]
    for source, name, arg in positional + keywords:
        script.assign("arg", source, name)
        script.compare("type(arg)", "is", type(arg), f"type({name})")
        if isinstance(arg, torch.Tensor):
            script.test_tensor("arg", arg, name)
    return script
