"""Guards the attributes that code reads, and the absence of those that would hide them.

A read from a known object concerns that object and its classes. A read from an unknown one concerns every object that
has an attribute of that name. A read and the path to its object may turn up in either order.
"""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from tgrad.frontend.guards import kinds
from tgrad.frontend.guards.bytecode import Chain, Origin, file_origin, module_origin
from tgrad.frontend.guards.script import Found, Reached, Script
from tgrad.frontend.guards.containers import CONTAINERS, Containers
from tgrad.frontend.guards.lookup import class_member
from tgrad.frontend.guards.values import IMMUTABLE_TYPE, MISSING, TRACKED_BY_OWNER, peek, same

_BOOKKEEPING = ("__", "_abc_")  # how the names start that Python keeps in classes and modules
_MODULE_TABLES = frozenset(vars(torch.nn.Module()))
# Not worth a test on every class and module. A hook's options go with its id.
_IGNORED_NAMES = {"__dict__", "__module__", "__doc__", "_non_persistent_buffers_set"} | {
    name for name in _MODULE_TABLES if name.endswith(("_with_kwargs", "_always_called"))
}
_NEVER_HIDDEN = _IGNORED_NAMES | {"__class__"}
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_PROTOCOLS = (
    "new init del call get set delete getattr getattribute setattr delattr dir eq ne lt le gt ge hash bool str repr "
    "format bytes len length_hint contains iter next reversed getitem setitem delitem missing enter exit neg pos abs "
    "invert int float complex index round trunc floor ceil instancecheck subclasscheck torch_function array"
)
# Python looks these up on a class without any code naming them, and makes do if they are absent.
_OPTIONAL_METHODS = {
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(f"__{side}{name}__" for side in ("", "r", "i") for name in _OPERATORS.split()),
}
_MUTABLE_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, SimpleNamespace)


@dataclass(eq=False)
class Namespace:
    """The attributes of an instance, a class or a module."""

    live: Any
    prefix: str
    var: str
    is_shared: bool = False  # of a class or module, and so a constant in the guard
    is_library: bool = False
    ignored: frozenset[str] = frozenset()  # tgrad's own, on a function that it wraps
    before: dict[str, Any] = field(init=False)
    followed: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # looked up in this very namespace, present or not
    kind: type | None = None  # of the instance
    names: set[str] | None = None  # which names apply to it; a module that is only some code's globals has none
    is_open: bool = False  # all of its attributes matter

    def __post_init__(self) -> None:
        self.before = self.live.copy()
        self.followed |= self.ignored


class Attributes:
    """Leaves each attribute that matters in `found`, for its value to be guarded."""

    def __init__(self, script: Script, found: deque[Found], containers: Containers, problems: list[str]) -> None:
        self.entered: set[int] = set()  # the ids of the code that has run
        self._script = script
        self._found = found
        self._containers = containers
        self._problems = problems
        self._names: set[str] = set()  # read from unknown objects
        self._maybe_absent: set[str] = set()  # those of them that an object may have lacked
        self._called: set[str] = set()  # methods called on unknown objects
        self._tensor_names: set[str] = set()  # read from unknown tensors
        self._method_names: set[str] = set()  # which C code may have looked up on any class
        self._early_reads: defaultdict[int, set[str]] = defaultdict(set)  # by the id of an object not yet reached
        self._class_reads: dict[tuple[int, str, bool], type] = {}  # done already; holding a class keeps its id valid
        self._early_opens: set[int] = set()
        self._dicts: dict[int, Namespace] = {}  # by the id of the live dict
        self._user_names: set[str] = set()
        self._spaces: dict[int, Namespace] = {}  # by the id of the owner, or of a module's dict
        self._waiting: defaultdict[str, list[Namespace]] = defaultdict(list)
        self._libraries: list[Namespace] = []  # few and large, so quicker to ask than to index
        self._methods: defaultdict[int, list[tuple[Namespace, str]]] = defaultdict(list)  # by the id of their code
        self._empty_tables: list[tuple[dict[Any, Any], str]] = []
        self._classes: list[type] = []
        self._class_members: set[int] = set()
        self._native_names: set[str] = set()
        self._unnamed: defaultdict[str, list[Reached]] = defaultdict(list)  # by a native attribute of theirs
        self._native: dict[tuple[Reached, str], object] = {}  # those that are followed, as they were
        self._all_open = False

    def add_instance(self, obj: object, live: dict[str, Any], source: str, name: str, ignored: frozenset[str]) -> None:
        if live:
            self._script.assign(var := f"d{len(self._spaces)}", source, name)
            source = var
        space = self._spaces[id(obj)] = Namespace(live, f"{name}.", source, ignored=ignored, kind=type(obj))
        self._dicts[id(live)] = space
        self._subscribe(space, self._names)
        self._catch_up(space, id(obj), id(live))

    def add_native(self, node: Reached) -> None:
        """The attributes that an object keeps outside any `__dict__` matter once code names them."""
        for key in kinds.native_attributes(node.obj):
            self._unnamed[key].append(node)
            is_open = (self._all_open and key not in TRACKED_BY_OWNER) or id(node.obj) in self._early_opens
            is_read = key in self._early_reads.get(id(node.obj), ())
            if is_open or is_read or (key in self._native_names and self._may_differ(node)):
                self._follow_native(node, key)

    def read_native(self, obj: object, key: str) -> None:
        """Code reads such an attribute of `obj`, or of any object if it is MISSING."""
        if obj is MISSING:
            self._native_names.add(key)
        elif type(obj) is MethodType:
            obj = obj.__func__
        for node in self._unnamed.get(key, ()):
            if node.obj is obj or (obj is MISSING and self._may_differ(node)):
                self._follow_native(node, key)

    def add_class(self, kind: type, is_library: bool) -> None:
        live = vars(kind)
        (table,) = gc.get_referents(live)  # the dict behind the proxy, which a guard reads faster
        space = Namespace(live, f"{kind.__name__}.", self._script.constant(table), True, is_library)
        self._spaces[id(kind)] = space
        self._classes.append(kind)
        self._class_members.update(map(id, space.before.values()))
        self._subscribe(space, self._names)
        self._catch_up(space, id(kind))
        for name in sorted(self._method_names.intersection(space.before)):
            self._follow_if_run(space, name)
        for name, member in () if is_library else space.before.items():
            if name.startswith("__") and (callable(member) or type(member) is classmethod):
                self._follow_if_run(space, name)  # Python calls special methods without any code naming them

    def add_module(self, module: ModuleType) -> None:
        # Library code reaches other library modules by plain chains, which `add_global` follows.
        space = self._module(vars(module))
        self._subscribe(space, self._user_names if space.is_library else self._names)
        self._catch_up(space, id(vars(module)))

    def read(self, obj: Any, name: str, origin: Origin, whole: bool) -> None:
        """Code looks up `name` on `obj`. With `whole`, what it does with the value cannot be followed."""
        kind = type(obj)
        if issubclass(kind, ModuleType):
            space = self._module(vars(obj))
            if not space.is_library:
                self._read_in(space, name, whole)
            elif origin is not Origin.STDLIB and name in space.before:
                self._follow_global(space, name, origin is Origin.USER, whole)
        elif issubclass(kind, type):
            self.read_on_classes(obj.__mro__, name, whole)
        else:
            self.read_own(obj, name, whole)
            if name in self._unnamed:
                self.read_native(obj, name)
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

    def read_in_dict(self, table: Any, key: object) -> bool:
        """Code looks up `key` in a dict. Returns whether that was a read of an attribute, through `__dict__`."""
        if (space := self._dicts.get(id(table))) is None:
            return False
        if type(key) is not str or space.is_library:
            self.open_dict(table)
            return False
        self._read_in(space, key, whole=False)
        return True

    def open_dict(self, table: object) -> None:
        """Code may read all of a container, which may be some object's `__dict__`."""
        if (space := self._dicts.get(id(table))) is not None and not space.is_library:
            self._open(space)

    def read_anywhere(self, name: str, by_user: bool, is_called: bool = False) -> None:
        """Code reads an attribute of an unknown object, and would raise if it were absent."""
        if not is_called:
            if name in TRACKED_BY_OWNER and by_user:
                self.read_native(MISSING, name)
            return self._add_names({name}, by_user)
        if name not in self._called:
            self._called.add(name)
            self.read_native(MISSING, name)
            for space in (*self._waiting.get(name, ()), *self._libraries):
                self._follow_if_callable(space, name)

    def read_on_tensors(self, name: str) -> None:
        if name not in self._tensor_names:
            self._tensor_names.add(name)
            self.read_on_classes(torch.nn.Parameter.__mro__, name, whole=True)
            for space in self._waiting.get(name, ()):
                if _is_tensor(space):
                    self._follow(space, name)

    def add_method_name(self, name: str) -> None:
        """C code may have looked up this method, on the class of any object."""
        if name not in self._method_names:
            self._method_names.add(name)
            for space in (*self._waiting.get(name, ()), *self._libraries):
                if _is_class(space) and name in space.before:
                    self._follow_if_run(space, name)

    def add_names(self, names: Iterable[str], by_user: bool) -> None:
        """Code may read these attributes of any object, or find them absent."""
        names = set(names)
        self._maybe_absent |= names - _IGNORED_NAMES
        self._add_names(names, by_user)

    def _add_names(self, names: set[str], by_user: bool) -> None:
        for name in sorted(names - self._native_names - TRACKED_BY_OWNER):
            self.read_native(MISSING, name)
        for name in sorted(names - (self._user_names if by_user else self._names) - _IGNORED_NAMES):
            self._names.add(name)
            if by_user:
                self._user_names.add(name)
            for space in (*self._waiting.get(name, ()), *self._libraries):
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
        for space, name in self._methods.pop(code_id, ()):
            self._follow(space, name)

    def open(self, obj: Any) -> None:
        """Guard every attribute of `obj`, or of every object of the user's if it is MISSING."""
        if obj is MISSING:
            self._all_open = True
            spaces = [space for space in self._spaces.values() if space.names is self._names]
        else:
            owner = vars(obj) if issubclass(type(obj), ModuleType) else obj
            classes = obj.__mro__ if issubclass(type(obj), type) else type(obj).__mro__
            spaces = [self._spaces[id(each)] for each in (owner, *classes) if id(each) in self._spaces]
            self._early_opens.update(map(id, (owner, *classes)))
        for space in spaces:
            if not space.is_library or space.names is self._user_names:
                self._open(space)
        for key, nodes in self._unnamed.items():
            for node in nodes:
                if node.obj is obj or (obj is MISSING and key not in TRACKED_BY_OWNER):
                    self._follow_native(node, key)

    def notice_imports(self) -> None:
        """A package that has gained a submodule is taken to have had it all along."""
        for space in [space for space in self._spaces.values() if space.is_shared]:
            for name in space.live.keys() - space.before.keys():
                if issubclass(type(space.live[name]), ModuleType):
                    space.before[name] = space.live[name]
                    self._offer(space, [name])
                    if name in space.read:
                        self._follow(space, name)

    def test_absent_names(self, script: Script) -> None:
        """Adds the tests that no attribute has appeared which the code would see."""
        unowned = self._names | self._called
        hiding = self._names_that_hide(unowned | self._method_names)
        inherited: dict[type, set[str]] = {}  # those of the names that each class provides to its instances
        own_classes = [space for space in self._spaces.values() if _is_class(space) and not space.is_library]
        if own_classes:  # each must lack many special methods, and comparing their names as they are is quicker
            tables = ", ".join(f"*{space.var}" for space in own_classes)
            keys = script.constant([key for space in own_classes for key in space.before])
            script.assign("same_members", f"[{tables}] == {keys}", "a class")
        for space in self._spaces.values():
            name = space.prefix.rstrip(".") or "the module"
            if space.is_open and not space.is_library:
                present = tuple(space.live if space.is_shared else space.before)
                script.compare(f"tuple({space.var})", "==", present, f"the attributes of {name}")
                continue
            names, unless = space.read | self._maybe_absent, ""
            if space.kind is not None:
                if space.kind not in inherited:
                    candidates = unowned | self._tensor_names if _is_tensor(space) else unowned
                    classes = space.kind.__mro__
                    inherited[space.kind] = {each for each in candidates if class_member(classes, each) is not MISSING}
                names |= inherited[space.kind]
            elif not _is_class(space):
                for key in sorted(space.read - space.before.keys()):
                    script.test(f"{key!r} not in {space.var}", space.prefix + key, "is now defined")
                names = unowned if space.names is self._names else set()
            elif space.is_library:
                names |= hiding[id(space)]
            else:
                names, unless = names | hiding[id(space)] | _OPTIONAL_METHODS, "same_members"
            script.test_absent(space.var, names - space.before.keys() - _NEVER_HIDDEN, space.live, name, unless)

    def _names_that_hide(self, names: set[str]) -> defaultdict[int, set[str]]:
        """By the id of a class's namespace, those of `names` that it would hide in a later class if it gained them."""
        hiding: defaultdict[int, set[str]] = defaultdict(set)
        for kind in self._classes:
            provided: set[str] = set()
            for base in reversed(kind.__mro__):
                if id(base) in self._spaces:
                    hiding[id(self._spaces[id(base)])] |= provided
                provided |= names.intersection(vars(base))
        return hiding

    def changed(self) -> str | None:
        """The name of something that is not as it was before the call."""
        for space in self._spaces.values():
            if space.is_shared:
                named = space.live if space.is_open else space.live.keys() & (space.read | (space.names or set()))
                keys = space.followed | {key for key in named if not key.startswith(_BOOKKEEPING)}
            else:
                keys = (space.before.keys() | space.live.keys()) - space.ignored
            for key in keys:
                if not same(space.live.get(key, MISSING), space.before.get(key, MISSING)):
                    return f"{space.prefix}{key}"
        for (node, key), value in self._native.items():
            if not same(peek(node.obj, key), value):
                return f"{node.name}.{key}"
        return next((name for table, name in self._empty_tables if table), None)

    def _module(self, live: dict[str, Any]) -> Namespace:
        if id(live) not in self._spaces:
            name, file = live.get("__name__"), live.get("__file__")
            origin = file_origin(file) if isinstance(file, str) else module_origin(name)
            prefix = "" if origin is Origin.USER else f"{name}."
            space = Namespace(live, prefix, self._script.constant(live), True, origin is not Origin.USER)
            self._spaces[id(live)] = self._dicts[id(live)] = space
        return self._spaces[id(live)]

    def _subscribe(self, space: Namespace, names: set[str]) -> None:
        space.names = names
        if space.is_library:
            self._libraries.append(space)
        self._offer(space, sorted(space.names.intersection(space.before)) if space.is_library else space.before)
        for name in sorted(self._called.intersection(space.before)):
            self._follow_if_callable(space, name)
        for name in sorted(self._tensor_names.intersection(space.before)) if _is_tensor(space) else ():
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
        if name not in _IGNORED_NAMES or name in ("__module__", "__doc__"):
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
        names, waiting = space.names or (), self._waiting
        for key in keys:
            if key in names:
                self._follow_named(space, key)
            elif not space.is_library:
                waiting[key].append(space)

    def _open(self, space: Namespace) -> None:
        if not space.is_open:
            space.is_open = True
            for key in space.before:
                if type(key) is str and not (space.is_shared and key.startswith(_BOOKKEEPING)):
                    self._follow_if_run(space, key)

    def _may_differ(self, node: Reached) -> bool:
        """False for a method or a top-level function: its code, which is guarded, tells it from every other."""
        if type(node.obj) is not FunctionType:
            return True
        code = node.obj.__code__
        is_method = id(node.obj) in self._class_members or code.co_name.startswith("__")
        return "<" in code.co_qualname and not is_method

    def _follow_native(self, node: Reached, key: str) -> None:
        if (node, key) not in self._native:
            self._native[node, key] = value = peek(node.obj, key)
            source = f"peek({node.var}, {key!r})" if value is MISSING else f"{node.var}.{key}"
            self._found.append(Found(source, value, f"{node.name}.{key}"))

    def _follow_named(self, space: Namespace, key: str) -> None:
        if key == "__init__":  # every class has one, and `super().__init__` names them all
            return self._follow_if_run(space, key)
        self._follow(space, key)

    def _follow_if_run(self, space: Namespace, key: str) -> None:
        """Like `_follow`, but of a class's many methods only those that run are guarded."""
        member = space.before[key]
        function = member.__func__ if type(member) in (classmethod, staticmethod) else member
        if space.is_shared and type(function) is FunctionType and id(function.__code__) not in self.entered:
            self._methods[id(function.__code__)].append((space, key))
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
        if key in _MODULE_TABLES and type(value) in (dict, OrderedDict) and not value:
            # Most of a model's guard would be these, so they get the shortest test.
            self._empty_tables.append((value, name))
            return self._script.test_length(source, 0, name)
        if key == "__dataclass_fields__" or (space.is_library and not kinds.worth_following(key, value)):
            if space.prefix == "numpy.random.":
                self._problems.append(f"it uses {name}")
            return self._script.compare(source, "is", value, name)
        self._found.append(Found(source, value, name, whole, is_lasting=_is_class(space)))


def _is_class(space: Namespace) -> bool:
    return type(space.live) is MappingProxyType


def _is_tensor(space: Namespace) -> bool:
    return space.kind is not None and issubclass(space.kind, torch.Tensor)
