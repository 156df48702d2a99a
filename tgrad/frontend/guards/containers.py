"""Guards lists, dicts and their kin: item by item while every use is a lookup, and otherwise whole."""

from __future__ import annotations

import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tgrad.frontend.guards import identity, values
from tgrad.frontend.guards.appends import Appends
from tgrad.frontend.guards.changes import Change, append_items, changes_in, contents_of
from tgrad.frontend.guards.script import Found, Place, Reached, Reading, Script
from tgrad.frontend.guards.values import MAX_ITEMS, MISSING, SCALARS, describe, is_value, reader

_FEW_VALUES = 8  # up to here each gets a test of its own, so that a miss can name it

DICTS = frozenset({dict, OrderedDict, defaultdict})
SETS = frozenset({set, frozenset})
INDEXED = frozenset({list, tuple, deque})
CONTAINERS = DICTS | SETS | INDEXED  # exactly these types: a subclass may redefine any operation

_MEMBER_SUFFIXES = tuple(f".{table}" for table in values.MEMBER_TABLES)


def is_member_table(container: Reached) -> bool:
    return container.name.endswith(_MEMBER_SUFFIXES)


def is_key(key: Any) -> bool:
    """Whether a guard can repeat a lookup of `key` by keeping it as a constant."""
    kind = type(key)
    if key is MISSING:
        return False
    if kind is tuple:
        return len(key) <= _FEW_VALUES and all(map(is_key, key))
    if kind in (int, str):
        return not identity.addresses_in([key])  # with another object, the call would look up another address
    if kind in SCALARS or is_value(key):
        return bool(key == key)  # a NaN is found only by identity
    return (issubclass(kind, type) and kind.__hash__ is type.__hash__) or issubclass(kind, enum.Enum)


class Containers:
    """A container starts out with only its type guarded. Each read adds to that, before the read happens."""

    def __init__(self, script: Script, found: deque[Found], readings: list[Reading], problems: list[str]) -> None:
        self._script = script
        self._found = found
        self._readings = readings
        self._problems = problems
        self.partial: dict[int, Reached] = {}  # by id, those that are not guarded whole
        self._whole: set[int] = set()  # the ids of those that must be, also of those that no path has led to yet
        self.all_whole = False
        self._done: set[tuple[int, str, object]] = set()
        self._contents: list[tuple[Reached, tuple[Any, ...]]] = []  # of those guarded whole, before the call
        self._appends: dict[int, Appends] = {}

    def add(self, container: Reached) -> None:
        obj = container.obj
        if type(obj) in CONTAINERS and id(obj) not in self._whole and not self.all_whole:
            self.partial[id(obj)] = container
        else:
            self._guard_whole(container)

    def read_whole(self, obj: object) -> None:
        """Code may do anything with `obj`, including change it."""
        self._whole.add(id(obj))
        if (container := self.partial.pop(id(obj), None)) is not None:
            self._guard_whole(container)

    def append(self, obj: Any) -> bool:
        """Code is about to append to a list or a deque. False if that has to count as reading it.

        One that is only appended to is not guarded beyond its type. Any later read guards it whole, as it was.
        """
        container = self.partial.get(id(obj))
        if container is not None and id(obj) not in self._appends:
            self._appends[id(obj)] = Appends(obj, container.name)
        return container is not None

    def on_c_event(self, event: str, function: Any) -> None:
        if (appends := self._appends.get(id(getattr(function, "__self__", None)))) is None:
            return
        if event == "c_call":
            appends.before()
        elif function.__name__ == "extend" or (function.__name__ == "append" and event == "c_return"):
            appends.after(function.__name__)

    def changes(self) -> Iterator[Change]:
        for container, old in self._contents:
            yield from changes_in(container.obj, old, container.name)
        for appends in self._appends.values():
            if items := appends.items:
                yield Change(appends.name, append_items, appends.sequence, None, appends, items)

    def read_all(self) -> None:
        """Code has a way to get at variables that cannot be followed."""
        self.all_whole = True
        while self.partial:
            self._guard_whole(self.partial.popitem()[1])

    def read_length(self, obj: Any) -> None:
        if container := self._first_read(obj, "length"):
            self._script.test_length(container.var, len(obj), container.name)

    def read_truth(self, obj: Any) -> None:
        if not obj:
            self.read_length(obj)
        elif container := self._first_read(obj, "truth"):
            self._script.test(container.var, container.name, "is now empty")

    def read_membership(self, obj: Any, key: Any) -> None:
        if type(obj) in INDEXED or not is_key(key):
            self.read_whole(obj)
        elif container := self._first_read(obj, "membership", key):
            operator, complaint = ("in", "is gone") if key in obj else ("not in", "was added")
            test = f"{self._script.literal(key)} {operator} {container.var}"
            self._script.test(test, _item_name(container, key), complaint)

    def read_item(self, obj: Any, key: Any) -> Any:
        """Guards `obj[key]` or its absence. Returns the item, or MISSING if it is absent or unknown."""
        kind = type(obj)
        if kind in DICTS and is_key(key):
            if key not in obj:
                self.read_membership(obj, key)
                return MISSING
        elif kind in INDEXED and type(key) is int:
            if not -len(obj) <= key < len(obj):
                self.read_length(obj)
                return MISSING
        elif kind in (list, tuple) and type(key) is slice and is_key((key.start, key.stop, key.step)):
            return self._read_slice(obj, key)
        else:
            self.read_whole(obj)
            return MISSING
        if container := self._first_read(obj, "item", key):
            constant = self._script.literal(key)
            # A subscript would insert the key into a defaultdict that has lost it.
            access = f".get({constant}, MISSING)" if kind is defaultdict else f"[{constant}]"
            name = _item_name(container, key)
            self._found.append(Found(container.var + access, obj[key], name, whole=False, place=Place(obj, key)))
        return obj[key]

    def _read_slice(self, obj: Any, key: slice) -> Any:
        bounds = (key.start, key.stop, key.step)
        if not all(bound is None or type(bound) is int for bound in bounds) or key.step == 0:
            self.read_whole(obj)
        elif container := self._first_read(obj, "slice", bounds):
            text = ":".join("" if bound is None else str(bound) for bound in bounds).removesuffix(":")
            self._found.append(Found(f"(*{container.var}[{text}],)", (*obj[key],), f"{container.name}[{text}]"))
        return MISSING

    def _first_read(self, obj: object, what: str, key: object = None) -> Reached | None:
        """The container, if this read of it still needs a test."""
        if id(obj) in self._appends:
            self.read_whole(obj)
        container = self.partial.get(id(obj))
        if container is None:
            self._whole.add(id(obj))  # in case a path to it turns up later
        elif (id(obj), what, key) not in self._done:
            self._done.add((id(obj), what, key))
            return container
        return None

    def _guard_whole(self, container: Reached) -> None:
        obj, name = container.obj, container.name
        if (appends := self._appends.pop(id(obj), None)) is not None:
            items = appends.items
            appends.undo()
            try:
                return self._guard_whole(container)
            finally:
                obj.extend(items)
        if (before_call := contents_of(obj)) is not None:
            self._contents.append((container, before_call))
        native = values.layout_of(type(obj))[0]
        base = next(each for each in values.MAPPINGS + values.SEQUENCES if issubclass(native, each))
        is_exact = type(obj) is base
        if is_exact and not obj:
            return self._script.test_length(container.var, 0, name)
        # A subclass may redefine iteration, so it is read through its base.
        of_base = f"type(@).__mro__[{type(obj).__mro__.index(base)}]"
        iteration = "@" if is_exact else f"{of_base}.__iter__(@)"
        if base in values.MAPPINGS:
            keys = self._guard_items(container, iteration, f"the keys of {name}", lambda at: f"list({name})[{at}]")
            contents = "@.values()" if is_exact else f"{of_base}.values(@)"
            places: Sequence[Any] = keys if issubclass(base, dict) else ()
            self._guard_items(container, contents, name, lambda at: _item_name(container, keys[at]), places, True)
        else:
            places = range(sum(1 for _ in reader(iteration)(obj))) if base in INDEXED else ()
            self._guard_items(container, iteration, name, lambda at: f"{name}[{at}]", places)

    def _guard_items(
        self,
        container: Reached,
        expression: str,
        name: str,
        name_at: Callable[[int], str],
        keys: Sequence[Any] = (),
        is_counted: bool = False,
    ) -> tuple[Any, ...]:
        as_tuple = f"(*{expression},)"
        items: tuple[Any, ...] = reader(as_tuple)(container.obj)
        if not (self._contents and self._contents[-1][0] is container):  # a view of a dict, say
            self._readings.append(Reading(container.obj, as_tuple, items, container.name))
        source, script = as_tuple.replace("@", container.var), self._script
        if not is_counted and all(type(item) is str for item in items):
            script.compare(source, "==", items, name)
        elif len(items) > _FEW_VALUES and is_value(items):
            script.test_value(source, items, name)
        elif len(items) > MAX_ITEMS:
            self._problems.append(f"it uses all of `{container.name}`, which has too many items to check")
        elif items:
            if not is_counted:
                script.test_length(container.var if expression == "@" else source, len(items), container.name)
            targets = [f"v{len(script.lines)}_{at}" for at in range(len(items))]
            script.assign(", ".join(targets) + ",", expression.replace("@", container.var), name)
            for at, item in enumerate(items):
                place = Place(container.obj, keys[at]) if keys else None
                self._found.append(Found(targets[at], item, name_at(at), place=place))
        return items


def _item_name(container: Reached, key: object) -> str:
    if is_member_table(container):
        return f"{container.name.rpartition('.')[0]}.{key}"
    return f"{container.name}[{describe(key)}]"
