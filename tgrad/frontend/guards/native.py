"""Guards the attributes that code reads and that are in no `__dict__`, such as a function's name.

To name a pybind11 method counts as calling it. The profile hook misses these calls before Python 3.12.5, and those
with `*args` on later releases.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection
from types import FunctionType, MethodType

from tgrad.frontend.guards import kinds
from tgrad.frontend.guards.script import Found, Reached
from tgrad.frontend.guards.values import MISSING, TRACKED_BY_OWNER, layout_of, peek, same


class NativeAttributes:
    def __init__(self, found: deque[Found], problems: list[str]) -> None:
        self.class_members: set[int] = set()  # the ids of the values in the known classes
        self._found, self._problems = found, problems
        self._loose_names: set[str] = set()  # read from unknown objects
        self._owners: defaultdict[str, list[Reached]] = defaultdict(list)  # by the name of an attribute
        self._methods: defaultdict[str, list[tuple[object, str]]] = defaultdict(list)  # owners and labels, by name
        self._before: dict[tuple[Reached, str], object] = {}  # those that are guarded, as they were
        self._all_open = False

    def add(self, owner: Reached, already_read: Collection[str], is_open: bool) -> None:
        for name in kinds.native_attributes(owner.obj):
            self._owners[name].append(owner)
            is_opened = is_open or (self._all_open and name not in TRACKED_BY_OWNER)
            if is_opened or name in already_read or (name in self._loose_names and self._may_differ(owner)):
                self._follow(owner, name)
        for name, label in kinds.impure_methods(layout_of(type(owner.obj))[0]).items():
            self._methods[name].append((owner.obj, label))
            if name in already_read or name in self._loose_names:
                self._refuse_call(label)

    def read(self, obj: object, name: str) -> None:
        """Code reads this attribute of `obj`, or of any object if that is MISSING."""
        if obj is MISSING:
            if name in self._loose_names:
                return
            self._loose_names.add(name)
        elif type(obj) is MethodType:
            obj = obj.__func__
        for owner in self._owners.get(name, ()):
            if owner.obj is obj or (obj is MISSING and self._may_differ(owner)):
                self._follow(owner, name)
        for holder, label in self._methods.get(name, ()):
            if holder is obj or obj is MISSING:
                self._refuse_call(label)

    def open(self, obj: object) -> None:
        """Code may read every attribute of `obj`, or of any object if that is MISSING."""
        self._all_open |= obj is MISSING
        for name, owners in self._owners.items():
            for owner in owners:
                if owner.obj is obj or (obj is MISSING and name not in TRACKED_BY_OWNER):
                    self._follow(owner, name)

    def changed(self) -> str | None:
        for (owner, name), value in self._before.items():
            if not same(peek(owner.obj, name), value):
                return f"{owner.name}.{name}"
        return None

    def _refuse_call(self, label: str) -> None:
        self._problems.append(f"it calls {label}(), which tgrad cannot follow")

    def _may_differ(self, owner: Reached) -> bool:
        """False for a method or a top-level function: its code, which is guarded, tells it from every other."""
        if type(owner.obj) is not FunctionType:
            return True
        code = owner.obj.__code__
        is_method = id(owner.obj) in self.class_members or code.co_name.startswith("__")
        return "<" in code.co_qualname and not is_method

    def _follow(self, owner: Reached, name: str) -> None:
        if (owner, name) not in self._before:
            self._before[owner, name] = value = peek(owner.obj, name)
            source = f"peek({owner.var}, {name!r})" if value is MISSING else f"{owner.var}.{name}"
            self._found.append(Found(source, value, f"{owner.name}.{name}"))
