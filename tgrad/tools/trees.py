"""Finds the tensors in arguments and results."""

from __future__ import annotations

import collections
import dataclasses
import gc
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tgrad import torch_private
from tgrad._jit import JitFunction

_CODE = (type, types.ModuleType, types.CodeType, JitFunction)
_SEQUENCES = (list, tuple, collections.deque)


def _one_level(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    if isinstance(tree, tuple) and hasattr(tree, "_make"):  # a named tuple
        return list(tree), tree._make
    return None if isinstance(tree, Tensor) else torch_private.flatten_one_level(tree)


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The tree with `change(path, leaf)` for each leaf. A container in which nothing changes is kept as it is."""
    if (level := _one_level(tree)) is None:
        return change(path, tree)
    children, rebuild = level
    keys = tree if isinstance(tree, Mapping) else range(len(children))
    new = [map_leaves(change, child, f"{path}[{key!r}]") for key, child in zip(keys, children, strict=True)]
    return tree if all(a is b for a, b in zip(new, children, strict=True)) else rebuild(new)


def leaves(tree: Any) -> dict[str, Any]:
    """What `map_leaves` can replace, by path. An object that is no container is a leaf."""
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, tree)
    return found


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree).values() if isinstance(x, Tensor)]


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, Mapping):
        return list(holder.items())
    if isinstance(holder, _SEQUENCES):
        return list(enumerate(holder))
    if isinstance(holder, np.ndarray) and holder.dtype == object:
        return list(enumerate(holder.flat))
    level = _one_level(holder)
    return list(enumerate(level[0])) if level else []


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(holder, "__dict__", {}).items()
    for kind in type(holder).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(slot) and hasattr(holder, name):
                yield name, getattr(holder, name)


def _parts(holder: Any) -> list[tuple[str, Any]]:
    """Items and attributes. A value that is both, as in Hugging Face's outputs, is listed once."""
    if isinstance(holder, _CODE):
        return []
    items = _items(holder)
    listed = {id(item) for _, item in items}
    attributes = [(f".{name}", value) for name, value in _attributes(holder) if id(value) not in listed]
    return [*((f"[{key!r}]", item) for key, item in items), *attributes]


def tensors_of(value: Any) -> dict[str, Tensor]:
    """Every tensor that items and attributes lead to, by path, in any kind of object."""
    found: dict[str, Tensor] = {}
    entered: dict[int, Any] = {}
    stack: list[tuple[str, Any, tuple[int, ...]]] = [("", value, ())]
    while stack:
        path, part, holders = stack.pop()
        # Plain data counts at each place where it appears. Other objects may link to each other, so they count once.
        is_data = isinstance(part, (Tensor, Mapping, *_SEQUENCES)) or dataclasses.is_dataclass(part)
        if id(part) in (holders if is_data else entered):
            continue
        entered[id(part)] = part
        if isinstance(part, Tensor):
            found[path] = part
        stack += [(path + step, child, (*holders, id(part))) for step, child in reversed(_parts(part))]
    return found


def hiding_place(value: Any) -> str | None:
    """The type of an object that holds a computed tensor which `tensors_of` misses: a set, a closure, a generator."""
    seen = {id(x): x for x in tensors_of(value).values()}
    stack: list[tuple[Any, str | None]] = [(value, None)]
    while stack:
        part, place = stack.pop()
        if id(part) in seen or isinstance(part, _CODE):
            continue
        seen[id(part)] = part
        if isinstance(part, Tensor):
            if part.grad_fn is not None:
                return place
            continue
        named = [child for _, child in _parts(part)]
        is_function = isinstance(part, types.FunctionType)  # whose other referents are its globals
        others = [part.__closure__, part.__defaults__, part.__kwdefaults__] if is_function else gc.get_referents(part)
        stack += [(child, place or type(part).__name__) for child in others]
        stack += [(child, place) for child in named]
    return None
