"""Guards for code that tells objects apart by address: `id`, `hash` and the default `repr`.

Equal objects normally share a trace, and torch itself hashes tensors only to tell them from one another. An address
says more than that only if code computes with it, or if it meets one that was stored before the call.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import MethodType
from typing import Any

from tgrad.frontend.guards.script import Reached, Script, is_constant, names_in_code, rename

_HASH_SHIFT = 4  # an object's default hash is its address without the low bits
# Wide enough for every heap address and its hash, and far above the numbers in a model's settings.
_PLAUSIBLE = range(id(object()) >> (_HASH_SHIFT + 1), id(object()) << 1)
_LONGEST_PATH = 12  # from an object to a tensor in it, in assignments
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


def test_addresses(script: Script, objects: Sequence[Reached], pinned: set[int]) -> None:
    """Pinned objects must stay the same, and so must the objects at the addresses that the call could look up.

    The tests compare ids, which keeps no object alive.
    """
    stored = addresses_in(script.constants.values())
    others = []
    for reached in objects:
        if id(reached.obj) in pinned or id(reached.obj) in stored:
            script.test(
                f"id({reached.var}) == {id(reached.obj)}", reached.name, "is another object, and its identity is used"
            )
        else:
            others.append(f"id({reached.var}), ")
    if stored and others:
        test = f"{script.constant(stored)}.isdisjoint(({''.join(others)}))"
        script.test(test, "one of its objects", "is now one whose id is stored")


def test_distinct(script: Script, groups: Iterable[Sequence[Reached]], tensors: Sequence[Reached]) -> None:
    """Objects that would pass each other's tests must not become one object.

    All tensors are known to be distinct. So are objects from which one and the same path leads to a tensor.
    """
    paths = _paths_to(tensors, script)
    for group in groups:
        if len(group) < 2 or all(is_constant(each.var) for each in group):
            continue
        if set.intersection(*(paths[each.var] for each in group)):
            continue
        kind: Any = type(group[0].obj)
        if len(group) == 2:
            test = f"{group[0].var} is not {group[1].var}"
        else:
            is_own_key = kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
            keys = ", ".join(each.var if is_own_key else f"id({each.var})" for each in group)
            test = f"len({{{keys}}}) == {len(group)}"
        names = ", ".join(each.name for each in group[:4]) + (", ..." if len(group) > 4 else "")
        script.test(test, names, "are no longer distinct objects")


def _paths_to(tensors: Sequence[Reached], script: Script) -> defaultdict[str, set[tuple[object, ...]]]:
    """For each variable, the chains of assignments that lead from it to a tensor."""
    parents: dict[str, tuple[str, object]] = {}
    for line in script.lines:
        if not line.is_test:
            targets, source = line.code.split(" = ", 1)
            for parent in names_in_code(source)[:1]:
                expression = rename(source, {parent: "@"})
                for position, target in enumerate(names_in_code(targets)):
                    parents[target] = (parent, (expression, position if "," in targets else None))
    paths: defaultdict[str, set[tuple[object, ...]]] = defaultdict(set)
    for tensor in tensors:
        variable = tensor.var
        path: tuple[object, ...] = ()
        while variable in parents and len(path) < _LONGEST_PATH:
            variable, step = parents[variable]
            path = (step, *path)
            paths[variable].add(path)
    return paths
