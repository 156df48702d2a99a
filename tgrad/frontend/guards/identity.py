"""Guards for code that tells objects apart by address: `id`, `hash` and the default `repr`.

Equal objects normally share a trace, and torch itself hashes tensors only to tell them from one another. An address
says more than that only if code computes with it, or if it meets one that was stored before the call.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from types import MethodType
from typing import Any

from tgrad.frontend.guards.script import Reached, Script

_HASH_SHIFT = 4  # an object's default hash is its address without the low bits
# Wide enough for every heap address and its hash, and far above the numbers in a model's settings.
_PLAUSIBLE = range(id(object()) >> (_HASH_SHIFT + 1), id(object()) << 1)
_DIGITS = re.compile(r"[0-9a-fA-F]{9,}")


def addresses_in(values: Iterable[object]) -> set[int]:
    """The addresses that these numbers and strings may stand for."""
    numbers = [number for number in _numbers(values) if number in _PLAUSIBLE]
    return {*numbers, *(number << _HASH_SHIFT for number in numbers)}


def _numbers(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if type(value) is int:
            yield value
        elif type(value) is tuple:
            yield from _numbers(value)
        elif type(value) is str:
            for digits in _DIGITS.findall(value):
                if len(digits) <= 20:
                    yield from (int(digits, 16), int(digits) if digits.isdecimal() else 0)


def ids_in_key(key: Any, depth: int = 4) -> Iterator[int]:
    """The ids of the objects whose identity the hash of `key` may depend on."""
    kind: Any = type(key)
    parts: Iterable[object] = ()
    if issubclass(kind, tuple | frozenset):
        parts = key
    elif kind is MethodType:
        parts = (key.__self__, key.__func__)
    else:
        yield id(key)
        if kind.__hash__ is not object.__hash__:
            parts = getattr(key, "__dict__", {}).values()
    for part in parts if depth else ():
        yield from ids_in_key(part, depth - 1)


def test_addresses(script: Script, nodes: Sequence[Reached], pinned: set[int]) -> None:
    """Pinned objects must stay the same, and so must the objects at the addresses that the call could look up.

    The tests compare ids, which keeps no object alive.
    """
    stored = addresses_in(script.constants.values())
    others = []
    for node in nodes:
        if id(node.obj) in pinned or id(node.obj) in stored:
            script.test(f"id({node.var}) == {id(node.obj)}", node.name, "is another object, and its identity is used")
        else:
            others.append(f"id({node.var}), ")
    if stored and others:
        test = f"{script.constant(stored)}.isdisjoint(({''.join(others)}))"
        script.test(test, "one of its objects", "is now one whose id is stored")
