"""What a call has changed in the objects from before it, and how to make or undo each change.

Every way to write is idempotent, and runs none of the user's code.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tgrad.frontend.guards.values import MISSING, describe, layout_of, same

Write = Callable[[Any, Any, Any], None]
"""Takes the owner, the key and the value. MISSING as the value deletes."""


class Change(NamedTuple):
    """Without `write`, it can be neither repeated nor undone."""

    name: str
    write: Write | None = None
    owner: Any = None
    key: Any = None
    old: Any = MISSING
    new: Any = MISSING
    is_owner_fixed: bool = False  # a class or a module's globals, which the guard holds to be the very same

    @property
    def place(self) -> tuple[object, ...]:
        return self.write, id(self.owner), self.name

    def undo(self) -> None:
        if self.write is not None:
            self.write(self.owner, self.key, self.old)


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
    write_item(object.__getattribute__(instance, "__dict__"), name, value)


def write_class_attribute(kind: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(kind, name, value)
    elif name in vars(kind):
        type.__delattr__(kind, name)


def write_slot(instance: Any, name: str, value: Any) -> None:
    """Also for a tensor's `grad`."""
    if value is not MISSING:
        object.__setattr__(instance, name, value)
    elif hasattr(instance, name):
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
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


def write_tail(sequence: Any, before: Any, items: Sequence[Any]) -> None:
    """`before` is what `start_of_tail` gave."""
    if type(sequence) is list or sequence.maxlen is None:
        while len(sequence) > before:
            sequence.pop()
    else:
        write_contents(sequence, None, before)
    sequence.extend(items)


def start_of_tail(sequence: Any) -> Any:
    """The length of a list. A bounded deque loses items as it gains others, so for that it is the items."""
    return len(sequence) if type(sequence) is list or sequence.maxlen is None else tuple(sequence)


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
