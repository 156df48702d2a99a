"""Guards the attributes that code reads, and the absence of those that would hide them.

A read from a known object concerns that object and its classes. A read from an unknown one concerns every object that
has an attribute of that name. A read and the path to its object may turn up in either order.
"""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from tgrad.frontend.guards import absence, kinds
from tgrad.frontend.guards.bytecode import Author, Chain, file_author, module_author
from tgrad.frontend.guards.changes import Change
from tgrad.frontend.guards.containers import CONTAINERS, Containers
from tgrad.frontend.guards.namespace import BOOKKEEPING, IGNORED_NAMES, MODULE_TABLES, LooseNames, Namespace
from tgrad.frontend.guards.native import NativeAttributes
from tgrad.frontend.guards.script import Found, Place, Reached, Script
from tgrad.frontend.guards.values import IMMUTABLE_TYPE, MISSING, TRACKED_BY_OWNER
from tgrad.torch_private import COMPILED_CALL

_MUTABLE_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, SimpleNamespace)


class Attributes:
    """Leaves each attribute that matters in `found`, for its value to be guarded."""

    def __init__(self, script: Script, found: deque[Found], containers: Containers, problems: list[str]) -> None:
        self.entered: set[int] = set()  # the ids of the code that has run
        self.assigned: set[str] = set()  # the names that this thread's code may have assigned, on any object
        self.native = NativeAttributes(found, problems)
        self._script = script
        self._found = found
        self._containers = containers
        self._problems = problems
        self._loose = LooseNames()
        self._all_open = False
        self._spaces: dict[int, Namespace] = {}  # by the id of the owner, or of a module's dict
        self._dicts: dict[int, list[Namespace]] = {}  # by the id of the live dict, which instances can share
        self._classes: list[type] = []
        self._libraries: list[Namespace] = []  # few and large, so quicker to ask than to index
        self._holders: defaultdict[str, list[Namespace]] = defaultdict(list)  # the others, by each name in them
        self._not_run: defaultdict[int, list[tuple[Namespace, str]]] = defaultdict(list)  # methods, by their code's id
        self._empty_tables: list[tuple[dict[Any, Any], str]] = []
        self._class_reads: dict[tuple[int, str, bool], type] = {}  # done already; holding a class keeps its id valid
        # By the id of an object that no path has led to so far.
        self._early_reads: defaultdict[int, set[str]] = defaultdict(set)
        self._early_opens: set[int] = set()

    def add_instance(self, obj: object, live: dict[str, Any], source: str, name: str, ignored: frozenset[str]) -> None:
        if live:
            self._script.assign(var := f"d{len(self._spaces)}", source, name)
            source = var
        space = self._spaces[id(obj)] = Namespace(live, f"{name}.", source, ignored=ignored, kind=type(obj))
        space.owner = obj
        self._dicts.setdefault(id(live), []).append(space)
        self._subscribe(space, self._loose.read)
        self._catch_up(space, id(obj), id(live))

    def add_native(self, owner: Reached) -> None:
        self.native.add(owner, self._early_reads.get(id(owner.obj), ()), id(owner.obj) in self._early_opens)

    def add_class(self, kind: type, is_library: bool) -> None:
        live = vars(kind)
        (table,) = gc.get_referents(live)  # the dict behind the proxy, which a guard reads faster
        ignored = frozenset({COMPILED_CALL} if kind is torch.nn.Module else ())  # any thread's partial call sets it
        space = Namespace(live, f"{kind.__name__}.", self._script.constant(table), True, is_library, ignored)
        space.owner = kind
        self._spaces[id(kind)] = space
        self._classes.append(kind)
        self.native.class_members.update(map(id, space.before.values()))
        self._subscribe(space, self._loose.read)
        self._catch_up(space, id(kind))
        for name in sorted(self._loose.of_classes.intersection(space.before)):
            self._follow_if_run(space, name)
        for name, member in () if is_library else space.before.items():
            if name.startswith("__") and (callable(member) or type(member) is classmethod):
                self._follow_if_run(space, name)  # Python calls special methods without any code naming them

    def add_module(self, module: ModuleType) -> None:
        space = self._module(vars(module))
        self._subscribe(space, self._loose.read_by_user if space.is_library else self._loose.read)
        self._catch_up(space, id(vars(module)))

    def read(self, obj: Any, name: str, author: Author, whole: bool) -> None:
        """Code looks up `name` on `obj`. With `whole`, what it does with the value cannot be followed."""
        kind = type(obj)
        if issubclass(kind, ModuleType):
            space = self._module(vars(obj))
            if not space.is_library:
                self._read_in(space, name, whole)
            elif author is not Author.STDLIB and name in space.before:
                self._follow_global(space, name, author is Author.USER, whole)
        elif issubclass(kind, type):
            self.read_on_classes(obj.__mro__, name, whole)
        else:
            self.read_own(obj, name, whole)
            self.native.read(obj, name)
        if (id(kind), name, whole) not in self._class_reads:
            self._class_reads[id(kind), name, whole] = kind
            self.read_on_classes(kind.__mro__, name, whole)

    def read_own(self, obj: object, name: str, whole: bool) -> None:
        if (space := self._spaces.get(id(obj))) is None:
            self._early_reads[id(obj)].add(name)
        else:
            self._read_in(space, name, whole)

    def read_on_classes(self, classes: Iterable[type], name: str, whole: bool) -> None:
        for each in classes:
            if not each.__flags__ & IMMUTABLE_TYPE:
                self.read_own(each, name, whole)
            if name in each.__dict__:
                break

    def read_in_dict(self, table: object, key: object, author: Author) -> None:
        """Code looks up `key` in a container, which may be some object's `__dict__`."""
        if type(key) is not str:
            return self.open_dict(table)
        self._early_reads[id(table)].add(key)
        for space in self._dicts.get(id(table), ()):
            if not space.is_library:
                self._read_in(space, key, whole=False)
            elif author is Author.USER:
                self._follow_global(space, key, by_user=True, whole=False)

    def open_dict(self, table: object) -> None:
        """Code may read all of a container, which may be some object's `__dict__`."""
        self._early_opens.add(id(table))
        self._open_all(self._dicts.get(id(table), ()))

    def read_anywhere(self, name: str, by_user: bool, is_called: bool = False) -> None:
        """Code reads an attribute of an unknown object, and would raise if it were absent."""
        if not is_called:
            if name in TRACKED_BY_OWNER and by_user:
                self.native.read(MISSING, name)
            return self._add_names({name}, by_user)
        if name not in self._loose.called:
            self._loose.called.add(name)
            self.native.read(MISSING, name)
            for space in (*self._holders.get(name, ()), *self._libraries):
                self._follow_if_callable(space, name)

    def read_on_tensors(self, name: str) -> None:
        if name not in self._loose.of_tensors:
            self._loose.of_tensors.add(name)
            self.read_on_classes(torch.nn.Parameter.__mro__, name, whole=True)
            for space in self._holders.get(name, ()):
                if space.is_tensor:
                    self._follow(space, name)

    def add_method_name(self, name: str) -> None:
        """C code may have looked up this method, on the class of any object."""
        if name not in self._loose.of_classes:
            self._loose.of_classes.add(name)
            for space in (*self._holders.get(name, ()), *self._libraries):
                if space.is_class and name in space.before:
                    self._follow_if_run(space, name)

    def add_names(self, names: Iterable[str], by_user: bool) -> None:
        """Code may read these attributes of any object, or find them absent."""
        names = set(names)
        self._loose.maybe_absent |= names - IGNORED_NAMES
        self._add_names(names, by_user)

    def _add_names(self, names: set[str], by_user: bool) -> None:
        for name in sorted(names - TRACKED_BY_OWNER):
            self.native.read(MISSING, name)
        for name in sorted(names - (self._loose.read_by_user if by_user else self._loose.read) - IGNORED_NAMES):
            self._loose.read.add(name)
            if by_user:
                self._loose.read_by_user.add(name)
            for space in (*self._holders.get(name, ()), *self._libraries):
                if name in space.before and name in (space.names or ()):
                    self._follow_named(space, name)

    def read_global(
        self, scope: dict[str, Any], builtins: dict[str, Any], name: str, by_user: bool, whole: bool = False
    ) -> object:
        space = self._module(scope)
        if name not in space.before:
            if space.is_library:
                return MISSING
            self._read_in(space, name, whole)
            space = self._module(builtins)
        return self._follow_global(space, name, by_user, whole)

    def add_chain(self, scope: dict[str, Any], builtins: dict[str, Any], chain: Chain, by_user: bool) -> None:
        """A global and the attributes after it, as far as they lead through modules."""
        value = self.read_global(scope, builtins, chain[0], by_user, whole=True)
        for name in chain[1:]:
            if not issubclass(type(value), ModuleType):
                break
            value = self._follow_global(self._module(vars(value)), name, by_user, whole=True)

    def enter(self, code_id: int) -> None:
        self.entered.add(code_id)
        for space, name in self._not_run.pop(code_id, ()):
            self._follow(space, name)

    def open(self, obj: Any) -> None:
        """Guard every attribute of `obj`, or of every object of the user's if it is MISSING."""
        if obj is MISSING:
            self._all_open = True
            spaces = [space for space in self._spaces.values() if space.names is self._loose.read]
        else:
            owner = vars(obj) if issubclass(type(obj), ModuleType) else obj
            classes = obj.__mro__ if issubclass(type(obj), type) else type(obj).__mro__
            spaces = [self._spaces[id(each)] for each in (owner, *classes) if id(each) in self._spaces]
            self._early_opens.update(map(id, (owner, *classes)))
        self._open_all(spaces)
        self.native.open(obj)

    def notice_imports(self) -> None:
        """A package that has gained a submodule is taken to have had it all along."""
        for space in [space for space in self._spaces.values() if space.is_shared]:
            for name in space.live.keys() - space.before.keys():
                if issubclass(type(space.live[name]), ModuleType):
                    space.before[name] = space.live[name]
                    self._offer(space, [name])
                    if name in space.read or space.is_library:  # NumPy imports `random` when it is first read
                        self._follow(space, name)

    def test_absent_names(self, script: Script) -> None:
        absence.test_absent_names(script, self._spaces, self._classes, self._loose)

    def changes(self) -> Iterator[Change]:
        for space in self._spaces.values():
            yield from space.changes(self.assigned)
        if (name := self.native.changed()) is not None:
            yield Change(name)
        yield from (Change(name) for table, name in self._empty_tables if table)

    def _module(self, live: dict[str, Any]) -> Namespace:
        if id(live) not in self._spaces:
            name, file = live.get("__name__"), live.get("__file__")
            author = file_author(file) if isinstance(file, str) else module_author(name)
            prefix = "" if author is Author.USER else f"{name}."
            space = Namespace(live, prefix, self._script.constant(live), True, author is not Author.USER)
            self._spaces[id(live)] = space
            self._dicts.setdefault(id(live), []).append(space)
        return self._spaces[id(live)]

    def _subscribe(self, space: Namespace, names: set[str]) -> None:
        space.names = names
        if space.is_library:
            self._libraries.append(space)
        self._offer(space, sorted(space.names.intersection(space.before)) if space.is_library else space.before)
        for name in sorted(self._loose.called.intersection(space.before)):
            self._follow_if_callable(space, name)
        for name in sorted(self._loose.of_tensors.intersection(space.before)) if space.is_tensor else ():
            self._follow(space, name)
        if self._all_open and not space.is_library:
            self._open(space)

    def _catch_up(self, space: Namespace, *owners: int) -> None:
        """Applies the reads from before a path led to the object."""
        for owner in owners:
            for name in sorted(self._early_reads.get(owner, ())):
                self._read_in(space, name, whole=True)
            if owner in self._early_opens and not space.is_library:
                self._open(space)

    def _read_in(self, space: Namespace, name: str, whole: bool) -> None:
        if name not in IGNORED_NAMES or name in ("__module__", "__doc__"):
            space.read.add(name)
            if name in space.before:
                self._follow(space, name, whole)

    def _follow_global(self, space: Namespace, name: str, by_user: bool, whole: bool) -> object:
        if name not in space.before:
            return MISSING
        value = space.before[name]
        self._follow(space, name, whole)
        is_mutable = space.is_library and type(value) in _MUTABLE_CONTAINERS and value is not sys.modules
        if by_user and is_mutable and name not in space.read:  # such as sys.argv
            space.read.add(name)
            self._found.append(Found(f"{space.var}[{name!r}]", value, space.prefix + name, whole))
        return value

    def _follow_if_callable(self, space: Namespace, name: str) -> None:
        """What cannot be called was not the method of that name: a list named `log` has no part in `x.log()`."""
        if name in space.before and (callable(member := space.before[name]) or hasattr(type(member), "__get__")):
            self._follow_named(space, name)

    def _offer(self, space: Namespace, keys: Iterable[str]) -> None:
        names = space.names or ()
        for key in keys:
            if key in names:
                self._follow_named(space, key)
            elif not space.is_library:
                self._holders[key].append(space)

    def _open_all(self, spaces: Iterable[Namespace]) -> None:
        for space in spaces:
            if not space.is_library or space.names is self._loose.read_by_user:  # not the classes of libraries
                self._open(space)

    def _open(self, space: Namespace) -> None:
        if not space.is_open:
            space.is_open = True
            for key in space.before:
                if type(key) is str and not (space.is_shared and key.startswith(BOOKKEEPING)):
                    self._follow_if_run(space, key)

    def _follow_named(self, space: Namespace, key: str) -> None:
        if key == "__init__":  # every class has one, and `super().__init__` names them all
            return self._follow_if_run(space, key)
        self._follow(space, key)

    def _follow_if_run(self, space: Namespace, key: str) -> None:
        """Like `_follow`, but of a class's many methods only those that run are guarded."""
        member = space.before[key]
        function = member.__func__ if type(member) in (classmethod, staticmethod) else member
        if space.is_shared and type(function) is FunctionType and id(function.__code__) not in self.entered:
            self._not_run[id(function.__code__)].append((space, key))
        else:
            self._follow(space, key)

    def _follow(self, space: Namespace, key: str, whole: bool = True) -> None:
        value = space.before[key]
        if whole and type(value) in CONTAINERS:
            self._containers.read_whole(value)
        if key in space.followed:
            return None
        space.followed.add(key)
        source, name = f"{space.var}[{key!r}]", space.prefix + key
        if key in MODULE_TABLES and type(value) in (dict, OrderedDict) and not value:
            # Most of a model's guard would be these, so they get the shortest test.
            self._empty_tables.append((value, name))
            return self._script.test_length(source, 0, name)
        if key == "__dataclass_fields__" or (space.is_library and not kinds.worth_following(key, value)):
            if space.prefix == "numpy.random.":
                self._problems.append(f"it uses {name}")
            return self._script.compare(source, "is", value, name)
        holder = space.owner if space.is_class else space.live
        self._found.append(Found(source, value, name, whole, space.is_class, Place(holder, key)))
