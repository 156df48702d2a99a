"""Puts symbolic tensors and numbers where the call will find them, for as long as the symbolic run lasts."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import CellType
from typing import Any

import torch

from tgrad.frontend.guards.script import Place
from tgrad.frontend.guards.values import layout_of

_MUTABLE = (dict, list, deque)


class Substitution:
    """`places` has, for each tuple by its id, all the places that hold it. A tuple is replaced by a changed copy."""

    def __init__(self, args: tuple[Any, ...], places: Mapping[int, Sequence[Place | None]]) -> None:
        self._args, self._places = args, places
        self._latest: dict[int, Any] = {}  # by the id of the original
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the id of the stand-in, which is kept alive
        self._restores: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Puts the originals back. Safe to repeat, for an interrupt can cut `__exit__` short."""
        while self._restores:
            self._restores[-1]()
            self._restores.pop()

    @property
    def args(self) -> tuple[Any, ...]:
        return self.stand_in(self._args)  # type: ignore[no-any-return]

    def stand_in(self, obj: Any) -> Any:
        return self._latest.get(id(obj), obj)

    def original(self, obj: Any) -> Any:
        return self._originals[id(obj)][0] if id(obj) in self._originals else obj

    def can_replace(self, obj: Any) -> bool:
        places = self._places.get(id(obj))
        return obj is self._args or bool(places and all(map(self.can_set, places)))

    def can_set(self, place: Place | None) -> bool:
        if place is None or not isinstance(place.holder, tuple) or isinstance(place.key, str):
            return place is not None
        is_plain = type(place.holder) is tuple or (
            hasattr(place.holder, "_make") and not hasattr(place.holder, "__dict__")
        )
        return is_plain and self.can_replace(place.holder)

    def replace(self, obj: Any, stand_in: Any) -> None:
        self._latest[id(obj)], self._originals[id(stand_in)] = stand_in, (obj, stand_in)
        for place in self._places.get(id(obj), ()):
            assert place is not None
            self.set(place, stand_in)

    def set(self, place: Place, value: Any) -> None:
        holder, key = place
        if isinstance(holder, tuple):
            items = list(self.stand_in(holder))
            items[key] = value
            return self.replace(holder, tuple.__new__(type(holder), items))
        read, write = _accessors(holder, key)
        original = read()

        def restore() -> None:
            """What the run itself assigned is undone with its other effects. Another thread's value has to stay."""
            with contextlib.suppress(LookupError, AttributeError, ValueError):  # it has been removed
                if read() is value:
                    write(original)

        self._restores.append(restore)
        write(value)


def _accessors(holder: Any, key: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """They run none of the user's code."""
    if isinstance(holder, type):
        return functools.partial(vars(holder).get, key), functools.partial(type.__setattr__, holder, key)
    base, slots = layout_of(type(holder))
    if base is CellType or (isinstance(key, str) and key in slots):
        read, write = object.__getattribute__, object.__setattr__
    else:
        own: Any = next(each for each in _MUTABLE if issubclass(base, each))
        read, write = own.__getitem__, own.__setitem__
    return functools.partial(read, holder, key), functools.partial(write, holder, key)


def with_items(value: Any, items: Sequence[Any]) -> Any:
    """A number, a tuple of numbers or a torch.Size like `value`."""
    return torch.Size(items) if type(value) is torch.Size else tuple(items) if type(value) is tuple else items[0]
