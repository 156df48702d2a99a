"""Keeps the numbers of foreach and fused ops symbolic, though torch's argument parser would fix them.

The parser gets plain numbers, and the recorder puts the symbolic ones back when the op reaches it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from tgrad import torch_private
from tgrad.frontend import foreach, lowerings, schemas
from tgrad.frontend.schemas import Op
from tgrad.frontend.symbolic.numbers import untraced
from tgrad.ir.size import concrete, symbols_in

_FUSED = {schemas.name_of(op) for op in lowerings.optimizers.RULES}


class HeldNumbers(NamedTuple):
    """The symbolic arguments of one call, by their position or keyword."""

    name: str
    numbers: Mapping[int | str, Any]

    def removed_from(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        plain = {key: concrete(value) for key, value in self.numbers.items()}
        return [plain.get(at, x) for at, x in enumerate(args)], {name: plain.get(name, x) for name, x in kwargs.items()}

    def put_into(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The dispatcher leaves out an argument that equals its default, so all are spelled out."""
        given, positional, keywords = schemas.arguments(op, args, kwargs), [], {}
        for at, parameter in enumerate(torch_private.schema(op).arguments):
            value = self.numbers.get(at, self.numbers.get(parameter.name, given[parameter.name]))
            if parameter.kwarg_only:
                keywords[parameter.name] = value
            else:
                positional.append(value)
        return positional, keywords


def held_numbers(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> HeldNumbers | None:
    """None for other calls, and where autograd would save the plain numbers for its own formula."""
    name = func.__name__ if type(func) is BuiltinFunctionType else ""
    if not (name.startswith(foreach.PREFIX) or name in _FUSED) or schemas.is_differentiated(args, kwargs):
        return None
    given: dict[int | str, Any] = untraced({**dict(enumerate(args)), **kwargs})
    numbers = {key: value for key, value in given.items() if symbols_in(value)}
    return HeldNumbers(name, numbers) if numbers else None
