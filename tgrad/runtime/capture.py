"""How a jitted function behaves towards torch's other tracers.

torch.fx, torch.export and TorchScript capture a whole program, so they get the plain code. torch.compile can break its
graph, so it does, and the call runs through tgrad with Dynamo switched off.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tgrad import torch_private

_READERS_OF_FUNCTIONS = re.compile(r"inspect|torch\.fx\..*")


class _OfWrapped:
    """An attribute that is read from the wrapped function, unless it has been set on the wrapper."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: FunctionLike | None, owner: type) -> Any:
        if wrapper is None:
            raise AttributeError(self._name)
        return getattr(wrapper.__wrapped__, self._name)


class FunctionLike:
    """A wrapper that `inspect`, torch.fx and TorchScript can read as the function that it wraps."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self.__wrapped__ = fn  # not annotated in the class, which would hide the annotations of `fn` on Python 3.14

    def __prepare_scriptable__(self) -> Any:
        plain = self.__wrapped__
        return plain.__prepare_scriptable__() if isinstance(plain, FunctionLike) else plain

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """torch.fx accepts only true functions, and so does `inspect`, through which TorchScript reads them.

        Other callers get the real class, or cloudpickle would take the wrapper apart as if it were a function.
        """
        caller = sys._getframe().f_back
        is_reader = caller is not None and _READERS_OF_FUNCTIONS.fullmatch(str(caller.f_globals.get("__name__")))
        return FunctionType if is_reader and type(self.__prepare_scriptable__()) is FunctionType else type(self)


_FUNCTION_ATTRIBUTES = ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__")
for _name in (*_FUNCTION_ATTRIBUTES, torch_private.TORCHSCRIPT_MODIFIER):
    setattr(FunctionLike, _name, _OfWrapped(_name))
torch_private.skip_frames_in_dynamo(*vars(FunctionLike).values(), _OfWrapped.__get__)


def call_under_dynamo(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What Dynamo sees of a call when it traces the caller."""
    if torch_private.dynamo_needs_one_graph():
        return jitted.__wrapped__(*args, **kwargs)
    return _call_after_graph_break(jitted, args, kwargs)


@torch_private.outside_dynamo
def _call_after_graph_break(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return jitted(*args, **kwargs)
