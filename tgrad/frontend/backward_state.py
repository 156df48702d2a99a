"""The Python state that a custom backward reads. Eager reads it at backward time, and a trace at forward time."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import torch_private
from tgrad.frontend.guards import Guard
from tgrad.ir.calls import ValueChanged


class BackwardState(NamedTuple):
    """`guard` takes the Function and the objects that its `ctx` leads to.

    It fetches the tensors and the symbolic numbers that are read.
    """

    function: type
    guard: Guard
    roots: Sequence[int]  # positions among the call's externals

    def fetch(self, externals: Sequence[Any] | Mapping[int, Any]) -> Sequence[Any]:
        """Raises ValueChanged if the state is not what it was in tracing."""
        roots = tuple(externals[position] for position in self.roots)
        if (tensors := self.guard.check(self.function, roots, {})) is None:
            raise ValueChanged(self.guard.why_not(self.function, roots, {}))
        return tensors

    def watch(self, externals: Sequence[Any]) -> Callable[[], None]:
        """A check for the backward pass of a call that has just ended. It raises if the state has changed since."""
        roots, read = {position: externals[position] for position in self.roots}, self.fetch(externals)
        marks = list(map(_mark, read))

        def check() -> None:
            try:
                found = self.fetch(roots)
            except ValueChanged as miss:
                change = str(miss)
            else:
                changed = [old for old, new, mark in zip(read, found, marks, strict=True) if _mark(new) != mark]
                if not changed:
                    return
                change = "a tensor that it did not save was replaced or changed in place"
                if not isinstance(changed[0], torch.Tensor):
                    change = f"a number that it reads has changed from {changed[0]}"
            name = self.function.__name__
            raise RuntimeError(
                f"{name}.backward was compiled for the state that the forward pass found, but {change}. Make that "
                f"change before the forward pass, or apply {name} outside the jitted function."
            )

        return check


def _mark(x: Any) -> object:
    """A tensor's changes with a write, and with an assignment to `.data`."""
    return (id(x), torch_private.version(x), x.data_ptr()) if isinstance(x, torch.Tensor) else repr(x)


def earlier_objects(holders: Sequence[Any], existed: Callable[[Any], bool]) -> list[Any]:
    """The objects from before the call that `holders` are, or lead to through objects made in it."""
    found, seen, stack = [], {}, list(holders)
    while stack:
        obj = stack.pop()
        if id(obj) in seen or isinstance(obj, type | types.ModuleType):
            continue
        seen[id(obj)] = obj
        if existed(obj):
            found.append(obj)
        elif not isinstance(obj, torch.Tensor):
            stack += contents(obj)
    return found


def contents(obj: Any) -> Iterator[Any]:
    if isinstance(obj, list | tuple | dict):
        yield from obj.values() if isinstance(obj, dict) else obj
    elif isinstance(obj, types.MethodType):
        yield from (obj.__self__, obj.__func__)
    elif isinstance(obj, types.FunctionType):
        for cell in obj.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
    yield from getattr(obj, "__dict__", {}).values()
