"""Matches the names that code mentions with the attributes that objects have, whichever turns up first."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from tgrad.frontend.guards import kinds
from tgrad.frontend.guards.bytecode import Chain, Origin, file_origin, module_origin
from tgrad.frontend.guards.guard import Node, Script, Step
from tgrad.frontend.guards.values import MISSING, TRACKED_BY_OWNER, peek, same

_BOOKKEEPING = ("__", "_abc_")  # how the names start that Python keeps in classes and modules
_MODULE_TABLES = frozenset(vars(torch.nn.Module()))
# Not worth a test on every class and module. A hook's options go with its id.
_IGNORED_NAMES = {"__dict__", "__module__", "__doc__", "_non_persistent_buffers_set"} | {
    name for name in _MODULE_TABLES if name.endswith(("_with_kwargs", "_always_called"))
}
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
    names: set[str] | None = None  # which names apply to it; a module that is only some code's globals has none
    is_open: bool = False  # all of its attributes matter

    def __post_init__(self) -> None:
        self.before = self.live.copy()
        self.followed |= self.ignored


class Attributes:
    """Leaves each attribute that matters in `found`, as (expression, value, name), for its value to be guarded."""

    def __init__(self, script: Script, problems: list[str]) -> None:
        self.found: deque[tuple[str, Any, str]] = deque()
        self.entered: set[int] = set()  # the ids of the code that has run
        self._script = script
        self._problems = problems
        self._names: set[str] = set()
        self._user_names: set[str] = set()
        self._spaces: dict[int, Namespace] = {}  # by the id of the owner, or of a module's dict
        self._waiting: defaultdict[str, list[Namespace]] = defaultdict(list)
        self._libraries: list[Namespace] = []  # few and large, so quicker to ask than to index
        self._methods: defaultdict[int, list[tuple[Namespace, str]]] = defaultdict(list)  # by the id of their code
        self._empty_tables: list[tuple[dict[Any, Any], str]] = []
        self._class_members: set[int] = set()
        self._native_names: set[str] = set()
        self._unnamed: defaultdict[str, list[Node]] = defaultdict(list)  # by a native attribute of theirs
        self._native: dict[tuple[Node, str], object] = {}  # those that are followed, as they were
        self._all_open = False

    def add_instance(self, obj: object, live: dict[str, Any], source: str, name: str, ignored: frozenset[str]) -> None:
        if live:
            self._script.assign(var := f"d{len(self._spaces)}", source, name)
            source = var
        space = self._spaces[id(obj)] = Namespace(live, f"{name}.", source, ignored=ignored)
        self._subscribe(space, self._names)

    def add_native(self, node: Node) -> None:
        """The attributes that an object keeps outside any `__dict__` matter once code names them."""
        for key in kinds.native_attributes(node.obj):
            self._unnamed[key].append(node)
            is_open = self._all_open and key not in TRACKED_BY_OWNER
            if is_open or (key in self._native_names and self._may_differ(node)):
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
        space = Namespace(live, f"{kind.__name__}.", self._script.constant(live), True, is_library)
        self._spaces[id(kind)] = space
        self._class_members.update(map(id, space.before.values()))
        self._subscribe(space, self._names)
        for name, member in () if is_library else space.before.items():
            if name.startswith("__") and (callable(member) or type(member) is classmethod):
                self._follow_if_run(space, name)  # Python calls special methods without any code naming them

    def add_module(self, module: ModuleType) -> None:
        # Library code reaches other library modules by plain chains, which `add_global` follows.
        space = self._module(vars(module))
        self._subscribe(space, self._user_names if space.is_library else self._names)

    def add_names(self, names: Iterable[str], by_user: bool) -> None:
        names = set(names)
        for name in sorted(names - self._native_names - TRACKED_BY_OWNER):
            self.read_native(MISSING, name)
        for name in sorted(names - (self._user_names if by_user else self._names) - _IGNORED_NAMES):
            self._names.add(name)
            if by_user:
                self._user_names.add(name)
            for space in (*self._waiting.pop(name, ()), *self._libraries):
                if name in space.before and name in (space.names or ()):
                    self._follow_named(space, name)

    def add_global(self, scope: dict[str, Any], builtins: dict[str, Any], chain: Chain, by_user: bool) -> None:
        space = self._module(scope)
        if chain[0] not in space.before:
            if space.is_library:
                return
            self._follow(space, chain[0])
            space = self._module(builtins)
        for name in chain:
            if name not in space.before:
                break
            self._follow(space, name)
            value = space.before[name]
            if by_user and space.is_library and type(value) in _MUTABLE_CONTAINERS and value is not sys.modules:
                self.found.append((f"{space.var}[{name!r}]", value, space.prefix + name))  # such as sys.argv
            if not issubclass(type(value), ModuleType):
                break
            space = self._module(vars(value))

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

    def test_absent_names(self, script: Script) -> None:
        """Adds the tests that no attribute has appeared which the code would see."""
        absent_given: dict[tuple[frozenset[str], bool], frozenset[str]] = {}
        class_names = self._names | _OPTIONAL_METHODS
        for space in self._spaces.values():
            name = space.prefix.rstrip(".") or "the module"
            is_class = type(space.live) is MappingProxyType and not space.is_library
            if space.is_open and not space.is_library:
                keys = tuple(space.live if space.is_shared else space.before)
                script.compare(f"tuple({space.var})", "==", keys, f"the attributes of {name}")
            elif space.names is self._names and (self._names or is_class):
                names = class_names if is_class else self._names
                present = frozenset(space.before.keys() & names)
                if (present, is_class) not in absent_given:
                    absent_given[present, is_class] = frozenset(names - present)
                absent = script.constant(absent_given[present, is_class])
                # Either form loops over its argument, so the smaller side goes there.
                if space.is_shared and len(space.before) > len(self._names):
                    test = f"{script.constant(space.live.keys())}.isdisjoint({absent})"
                else:
                    test = f"{absent}.isdisjoint({space.var})"
                added = f"tuple(sorted({absent}.intersection({space.var})))"
                script.steps.append(Step(test, True, f"the set of attributes added to {name}", added, ()))

    def changed(self) -> str | None:
        """The name of something that is not as it was before the call."""
        for space in self._spaces.values():
            if space.is_shared:
                named = space.live if space.is_open else space.live.keys() & (space.names or set())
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
            self._spaces[id(live)] = space
        return self._spaces[id(live)]

    def _subscribe(self, space: Namespace, names: set[str]) -> None:
        space.names = names
        if space.is_library:
            self._libraries.append(space)
        self._offer(space, sorted(space.names.intersection(space.before)) if space.is_library else space.before)
        if self._all_open and not space.is_library:
            self._open(space)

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

    def _may_differ(self, node: Node) -> bool:
        """False for a method or a top-level function: its code, which is guarded, tells it from every other."""
        if type(node.obj) is not FunctionType:
            return True
        code = node.obj.__code__
        is_method = id(node.obj) in self._class_members or code.co_name.startswith("__")
        return "<" in code.co_qualname and not is_method

    def _follow_native(self, node: Node, key: str) -> None:
        if (node, key) not in self._native:
            self._native[node, key] = value = peek(node.obj, key)
            source = f"peek({node.var}, {key!r})" if value is MISSING else f"{node.var}.{key}"
            self.found.append((source, value, f"{node.name}.{key}"))

    def _follow_named(self, space: Namespace, key: str) -> None:
        if key == "__init__":  # every class has one, and `super().__init__` names them all
            return self._follow_if_run(space, key)
        self._follow(space, key)

    def _follow_if_run(self, space: Namespace, key: str) -> None:
        """Like `_follow`, but of a class's many methods only those that run are guarded."""
        member = space.before[key]
        if space.is_shared and type(member) is FunctionType and id(member.__code__) not in self.entered:
            self._methods[id(member.__code__)].append((space, key))
        else:
            self._follow(space, key)

    def _follow(self, space: Namespace, key: str) -> None:
        if key in space.followed:
            return None
        space.followed.add(key)
        source, name = f"{space.var}[{key!r}]", space.prefix + key
        if key not in space.before:
            return self._script.test(f"{key!r} not in {space.var}", name, "is now defined")
        value = space.before[key]
        if key in _MODULE_TABLES and type(value) in (dict, OrderedDict) and not value:
            # Most of a model's guard would be these, so they get the shortest test.
            self._empty_tables.append((value, name))
            return self._script.test_length(source, 0, name)
        if key == "__dataclass_fields__" or (space.is_library and not kinds.worth_following(key, value)):
            if space.prefix == "numpy.random.":
                self._problems.append(f"it uses {name}")
            return self._script.compare(source, "is", value, name)
        self.found.append((source, value, name))
