"""A list of tests as one generated function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tgrad.frontend.guards.values import HELPERS, SINGLETONS, describe


@dataclass(eq=False)
class Node:
    """An object that the call can reach."""

    obj: Any
    name: str
    var: str  # the variable or constant that holds it in the guard


class Step(NamedTuple):
    """One line of a guard. It misses if it raises, or if it is a test and comes out false."""

    code: str
    is_test: bool
    name: str  # of the thing tested, as the user would write it
    now: str = ""  # an expression for what the thing is now
    was: object = None  # what it was; without `now`, the rest of the message


class Script:
    """The steps of a guard so far, and the constants that they use."""

    def __init__(self, steps: Sequence[Step] = (), constants: dict[str, Any] = HELPERS) -> None:
        self.steps = list(steps)
        self.constants = dict(constants)
        self._names: dict[int, str] = {}

    def constant(self, obj: object) -> str:
        if obj is None or type(obj) is bool:
            return repr(obj)
        if id(obj) not in self._names:
            self._names[id(obj)] = name = f"c{len(self.constants)}"
            self.constants[name] = obj
        return self._names[id(obj)]

    def assign(self, target: str, source: str, name: str) -> None:
        self.steps.append(Step(f"{target} = {source}", False, name, was="is gone"))

    def test(self, condition: str, name: str, complaint: str) -> None:
        self.steps.append(Step(condition, True, name, was=complaint))

    def compare(self, source: str, operator: str, expected: object, name: str) -> None:
        self.steps.append(Step(f"{source} {operator} {self.constant(expected)}", True, name, source, expected))

    def test_value(self, source: str, expected: object, name: str) -> None:
        if type(expected) in SINGLETONS:
            return self.compare(source, "is", expected, name)
        old = self.constant(expected)
        self.steps.append(Step(f"(t := {source}) is {old} or same(t, {old})", True, name, source, expected))

    def test_length(self, source: str, length: int, name: str) -> None:
        code = f"len({source}) == {length}" if length else f"not {source}"
        self.steps.append(Step(code, True, f"len({name})", f"len({source})", length))

    def test_tensor(self, var: str, tensor: torch.Tensor, name: str) -> None:
        """Tests for all that a kernel assumes of a tensor whose type is already known."""
        is_unusual = unsupported_kind(tensor) is not None
        # In the other layouts, stride() raises or gives zeros beyond the first dimension.
        if is_unusual or tensor.dim() < 2 or 0 in tensor.stride():
            self.compare(f"{var}.layout", "is", tensor.layout, f"{name}.layout")
        if is_unusual:
            return self.compare(f"{var}.dtype", "is", tensor.dtype, f"{name}.dtype")
        self.compare(f"{var}.shape", "==", tuple(tensor.shape), f"{name}.shape")
        self.compare(f"{var}.dtype", "is", tensor.dtype, f"{name}.dtype")
        self.compare(f"{var}.stride()", "==", tensor.stride(), f"{name}.stride()")
        if tensor.is_cpu:  # quicker than making a device object
            self.steps.append(Step(f"{var}.is_cpu", True, f"{name}.device", f"{var}.device", tensor.device))
        else:
            self.compare(f"{var}.device", "==", tensor.device, f"{name}.device")
        if tensor.is_floating_point() or tensor.is_complex():
            self.compare(f"{var}.requires_grad", "is", tensor.requires_grad, f"{name}.requires_grad")
            # The negative bit comes from `z.conj().imag`, which no contiguous parameter can be.
            if type(tensor) is not torch.nn.Parameter or tensor.numel() < 2 or not tensor.is_contiguous():
                self.compare(f"{var}.is_neg()", "is", tensor.is_neg(), f"{name}.is_neg()")
        if tensor.is_complex():
            self.compare(f"{var}.is_conj()", "is", tensor.is_conj(), f"{name}.is_conj()")


def unsupported_kind(tensor: torch.Tensor) -> str | None:
    """What kind of tensor this is, unless it is an ordinary one."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a tensor subclass ({type(tensor).__name__})"
    if tensor.is_nested or tensor.is_quantized:
        return "a nested tensor" if tensor.is_nested else "a quantized tensor"
    return None if tensor.layout is torch.strided else f"a tensor with layout {tensor.layout}"


class Guard:
    """Tells whether a call is like the traced one.

    `check(fn, args, kwargs)` gives that call's own wanted objects, or None if anything differs. It never raises.
    """

    def __init__(self, script: Script, results: Sequence[str]) -> None:
        self._steps = script.steps
        self._constants = script.constants
        lines = [f"if not ({step.code}): return None" if step.is_test else step.code for step in self._steps]
        lines.append(f"return ({''.join(var + ', ' for var in results)})")
        body = "".join(f"        {line}\n" for line in lines)
        self.source = f"def check(fn, args, kwargs):\n    try:\n{body}    except Exception:\n        return None\n"
        # Under this file's name, a watcher takes the function for tgrad's own.
        exec(compile(self.source, f"{__file__}:check", "exec"), self._constants)
        self.check: Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
        self.check = self._constants.pop("check")

    def why_not(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The first difference from the traced call."""
        scope = {**self._constants, "fn": fn, "args": args, "kwargs": kwargs}
        for step in self._steps:
            try:
                if not step.is_test:
                    exec(step.code, scope)
                elif not eval(step.code, scope):
                    if not step.now:
                        return f"{step.name} {step.was}"
                    was, now = describe(step.was), describe(eval(step.now, scope))
                    return f"{step.name} was replaced" if was == now else f"{step.name} changed from {was} to {now}"
            except Exception:
                return f"{step.name} is gone"
        return "nothing changed"
