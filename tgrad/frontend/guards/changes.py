"""What a call has changed in the objects from before it, and how to make or undo each change.

No way to write runs the user's code, and all but `append_items` can be made twice to the same effect.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tgrad.frontend.guards.values import MISSING, describe, is_value, layout_of, same, slot

Write = Callable[[Any, Any, Any], None]
"""Takes the owner, the key and the value. MISSING as the value deletes."""


class Change(NamedTuple):
    """Without `write`, it can be neither repeated nor undone."""

    name: str
    write: Write | None = None
    owner: Any = None
    key: Any = None
    old: Any = MISSING  # for `append_items`, the Appends
    new: Any = MISSING
    is_owner_fixed: bool = False  # a class or a module's globals, which the guard holds to be the very same

    @property
    def place(self) -> tuple[object, ...]:
        key = self.key if is_value(self.key) else id(self.key)
        return self.write, id(self.owner), self.name, key

    def undo(self) -> None:
        if self.write is append_items:
            self.old.undo()
        elif self.write is not None:
            self.write(self.owner, self.key, self.old)


def is_unchanged(new: Any, old: Any) -> bool:
    """A new tuple of the same objects is a change, since the guard may not have looked into the old one."""
    return new is old or (same(new, old) and (type(old) is not tuple or is_value(old)))


def _base(container: Any) -> Any:
    native = layout_of(type(container))[0]
    return next((base for base in (OrderedDict, dict, list, set, deque) if issubclass(native, base)), None)


def write_item(table: Any, key: Any, value: Any) -> None:
    base = dict if type(table) is dict else _base(table)
    if value is not MISSING:
        base.__setitem__(table, key, value)
    elif base.__contains__(table, key):
        base.__delitem__(table, key)


def write_attribute(instance: Any, name: str, value: Any) -> None:
    lookup = threading.local if issubclass(type(instance), threading.local) else object
    write_item(lookup.__getattribute__(instance, "__dict__"), name, value)


def write_class_attribute(kind: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(kind, name, value)
    elif name in vars(kind):
        type.__delattr__(kind, name)


def write_slot(instance: Any, name: str, value: Any) -> None:
    """Also for a tensor's `grad`."""
    if value is not MISSING:
        object.__setattr__(instance, name, value)
    elif slot(instance, name) is not MISSING:
        object.__delattr__(instance, name)


def write_cell(function: Any, index: int, value: Any) -> None:
    cell = function.__closure__[index]
    if value is not MISSING:
        cell.cell_contents = value
    else:
        cell.cell_contents = None
        del cell.cell_contents


def write_contents(container: Any, _: None, items: Sequence[Any]) -> None:
    base = _base(container)
    if base is set:  # the items that stay keep their order
        wanted = {item: item for item in items}
        stale = [item for item in set.__iter__(container) if not same(wanted.get(item, MISSING), item)]
        set.difference_update(container, stale)
        return set.update(container, items)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        base.extend(container, items)


def append_items(sequence: Any, _: None, items: Sequence[Any]) -> None:
    sequence.extend(items)


def contents_of(container: Any) -> tuple[Any, ...] | None:
    """Its items, or for a dict its pairs. None unless it can change."""
    base = _base(container)
    return (
        None if base is None else tuple(base.items(container) if issubclass(base, dict) else base.__iter__(container))
    )


def changes_in(container: Any, old: tuple[Any, ...], name: str) -> Iterator[Change]:
    new = contents_of(container) or ()
    if same(new, old):
        return
    is_dict = isinstance(container, dict)
    if not (is_dict and same(tuple(key for key, _ in new[: len(old)]), tuple(key for key, _ in old))):
        yield Change(name, write_contents, container, None, old, new)
        return
    for (key, value), (_, before) in zip(new, [*old, *[(None, MISSING)] * (len(new) - len(old))], strict=True):
        if not same(value, before):
            yield Change(f"{name}[{describe(key)}]", write_item, container, key, before, value)
