"""The objects that a call can get at, and the test that each must pass on a later call.

Python code gets from one object to the next by reading an attribute or an item. Each read is reported here before it
happens, which makes the shallow copy taken of each object a picture from before the call. Every step along a path
appends a line to the guard.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from tgrad.frontend.guards import caches, identity, kinds, values
from tgrad.frontend.guards.attributes import Attributes
from tgrad.frontend.guards.bytecode import Author, file_author, instructions, module_author
from tgrad.frontend.guards.caches import CACHED_FUNCTION
from tgrad.frontend.guards.calls import impure_label
from tgrad.frontend.guards.changes import Change, is_unchanged, write_cell, write_slot
from tgrad.frontend.guards.containers import CONTAINERS, Containers, is_member_table
from tgrad.frontend.guards.script import Found, Number, Place, Reached, Reading, Script, unsupported_kind
from tgrad.frontend.guards.values import MISSING, is_value, reader, same

# Code does not ask whether two of these are one object.
_COMPARED_BY_PARTS = (
    *(tuple, slice, weakref.ref, property, staticmethod, classmethod),
    *(MethodType, BuiltinFunctionType, MethodWrapperType),
)
# From `sys.modules`, for one, a path leads to most of the process.
_MOST_OBJECTS = 200_000
_MOST_UNGUARDED_OBJECTS = 10_000  # once the call is known to run in Python, where only its modules matter
_TENSOR_METADATA = "(@.shape, @.stride(), @.dtype, @.requires_grad)"


class Reach:
    def __init__(self, unread: Collection[str] = ()) -> None:
        self._unread = unread  # the names of parameters
        self._unread_values: list[tuple[str, Any, str]] = []
        self.script = Script()
        self.objects: dict[int, Reached] = {}
        self.tensors: list[Reached] = []
        self.numbers: list[Number] = []
        self.places: defaultdict[int, list[Place | None]] = defaultdict(list)  # of each tensor and tuple, by its id
        self.cached_code: set[int] = set()  # of functions under lru_cache
        self.problems: list[str] = []  # why the call cannot be guarded
        self.cached_containers: set[int] = set()  # in their results. Each is for one key, so its numbers never vary
        self.pinned: set[int] = set()  # the ids of objects that no equal one can stand in for
        self._found: deque[Found] = deque()
        self._readings: list[Reading] = []
        self.containers = Containers(self.script, self._found, self._readings, self.problems)
        self.attributes = Attributes(self.script, self._found, self.containers, self.problems)
        self._caches: list[Reached] = []  # the user's functions under lru_cache
        self._hooked: set[int] = set()  # the tensors whose hooks are guarded
        self._tensor_facts: set[str] = set()
        self._not_entered: defaultdict[int, list[Reached]] = defaultdict(list)
        self._lookalikes: defaultdict[object, list[Reached]] = defaultdict(list)
        self._queue: deque[Reached] = deque()

    # Ways in. Each leaves work in the queue for `settle`.

    def add(
        self, source: str, obj: Any, name: str, whole: bool = True, is_lasting: bool = False, place: Place | None = None
    ) -> None:
        """Guard that the expression `source` gives something like `obj`."""
        if whole and type(obj) in CONTAINERS:
            self.containers.read_whole(obj)
        if is_value(obj):
            self.script.test_value(source, obj, name)
            if place is not None and _holds_numbers(obj) and id(place.holder) not in self.cached_containers:
                self.numbers.append(Number(name, obj, place, self.script.lines[-1]))
            return None
        if issubclass(type(obj), torch.Tensor | tuple):
            self.places[id(obj)].append(place)
        if kinds.has_identity(obj) or _is_defined_once(obj, is_lasting):
            self.script.compare(source, "is", obj, name)
            return self.add_constant(obj, name)
        if (first := self.objects.get(id(obj))) is not None:
            return self.script.test(f"{source} is {first.var}", name, f"is no longer the same object as {first.name}")
        var = source if source.isidentifier() else f"v{len(self.objects)}"
        if var != source:
            self.script.assign(var, source, name)
        reached = Reached(obj, name, var)
        if not (type(obj) is dict and is_member_table(reached)):  # the guard repeats the very lookups of a module
            self.script.compare(f"type({var})", "is", type(obj), f"type({name})")
        self._discover(reached)

    def add_constant(self, obj: Any, name: str) -> None:
        if issubclass(type(obj), torch.Tensor | tuple):
            self.places[id(obj)].append(None)
        if type(obj) in CONTAINERS:
            self.containers.read_whole(obj)
        if id(obj) not in self.objects:
            self._discover(Reached(obj, name, self.script.constant(obj)))
        elif (reached := self.objects[id(obj)]).var not in self.script.constants:
            self.script.compare(reached.var, "is", obj, reached.name)

    def add_arguments(self, args: tuple[Any, ...], names: list[str]) -> None:
        self.script.test_length("args", len(args), "args")
        if args:
            self.script.assign("".join(f"a{index}, " for index in range(len(args))).rstrip(), "args", "args")
        for index, arg in enumerate(args):
            self._add_argument(f"a{index}", arg, names[index], Place(args, index))

    def add_keywords(self, kwargs: dict[str, Any]) -> None:
        if kwargs:
            self.script.compare("(*kwargs,)", "==", tuple(kwargs), "the keys of kwargs")
        else:
            self.script.test_length("kwargs", 0, "kwargs")
        for name, arg in kwargs.items():
            self._add_argument(f"kwargs[{name!r}]", arg, name, Place(kwargs, name))

    def _add_argument(self, source: str, arg: Any, name: str, place: Place) -> None:
        if name in self._unread and is_value(arg):
            self._unread_values.append((source, arg, name))
        else:
            self.add(source, arg, name, whole=False, place=place)

    def add_result(self, result: Any, name: str) -> None:
        """Guard the state of something that an lru_cache may hand out."""
        kind = type(result)
        is_container = kind in (*values.SEQUENCES, *values.MAPPINGS, defaultdict, SimpleNamespace, np.ndarray)
        is_users = module_author(kind.__module__) is Author.USER
        if (is_container or is_users or values.holds_tensors(result)) and not is_value(result):
            self.add_constant(result, name)
            pending = [result]
            while pending:
                if type(each := pending.pop()) in (list, tuple, dict) and id(each) not in self.cached_containers:
                    self.cached_containers.add(id(each))
                    pending += each.values() if type(each) is dict else each

    def add_gradient_hooks(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._hooked:
            return
        self._hooked.add(id(tensor))
        reached = self.objects[id(tensor)]
        self._field(reached, "gradient_hooks(@)", f"the hooks of {reached.name}")
        self._field(reached, "@.retains_grad", f"{reached.name}.retains_grad")

    def add_leaf(self, tensor: torch.Tensor) -> None:
        reached = self.objects[id(tensor)]
        self.script.compare(f"{reached.var}.is_leaf", "is", tensor.is_leaf, f"{reached.name}.is_leaf")
        self.script.test(f"not has_accumulator_hooks({reached.var})", reached.name, "now has a hook on its accumulator")

    def add_tensor_facts(self, names: set[str]) -> None:
        for fact in sorted((values.TENSOR_FACTS.keys() & names) - self._tensor_facts):
            self._tensor_facts.add(fact)
            for reached in self.tensors:
                self._field(reached, values.TENSOR_FACTS[fact], f"{reached.name}.{fact}")

    def enter(self, code: CodeType) -> None:
        """The closures and defaults of a function matter from when it runs."""
        self.attributes.enter(id(code))
        for reached in self._not_entered.pop(id(code), ()):
            self._closure(reached)

    def is_cached(self, frame: FrameType) -> bool:
        """Whether a frame runs the body of a function under lru_cache, also one that no path has led to."""
        code, named = frame.f_code, frame.f_globals.get(frame.f_code.co_name)
        if type(named) is CACHED_FUNCTION and getattr(named.__wrapped__, "__code__", None) is code:
            self.cached_code.add(id(code))
        return id(code) in self.cached_code

    def settle(self) -> None:
        while self._found or self._queue:
            if self._found:
                self.add(*self._found.popleft())
            elif len(self.objects) > (_MOST_UNGUARDED_OBJECTS if self.problems else _MOST_OBJECTS):
                self.problems[:] = self.problems or [f"it can reach more than {_MOST_OBJECTS:,} objects"]
                self._queue.clear()
            else:
                self._look_inside(self._queue.popleft())

    # Results.

    def finished_script(self) -> Script:
        """The script so far, plus the tests that need every name and object to be known."""
        script = Script(self.script.lines, self.script.constants)
        self.attributes.test_absent_names(script)
        for source, value, name in self._unread_values if self.containers.all_whole else ():  # it looked into frames
            script.test_value(source, value, name)
        cached = {
            each
            for reached in self._caches
            for key in caches.table_of(reached.obj)
            for each in identity.ids_in_key(key)
        }
        variable = [reached for reached in self.objects.values() if reached.var not in script.constants]
        identity.test_addresses(script, variable, self.pinned | cached)
        for reached in self._caches:
            caches.test_not_cleared(script, reached)
        identity.test_distinct(script, self._lookalikes.values(), self.tensors)
        return script

    def changes(self) -> Iterator[Change]:
        """All that is not as it was before the call."""
        yield from self.attributes.changes()
        yield from self.containers.changes()
        for obj, read, old, name, change in self._readings:
            new = reader(read)(obj)
            if change is None:
                yield from () if same(new, old) else [Change(name)]
            elif not is_unchanged(new, old):
                is_own = change.write is not write_cell or name in self.attributes.assigned
                yield change._replace(old=old, new=new) if is_own else Change(name)

    # Looking inside objects.

    def _discover(self, reached: Reached) -> None:
        self.objects[id(reached.obj)] = reached
        self._queue.append(reached)

    def _look_inside(self, reached: Reached) -> None:
        obj, kind = reached.obj, type(reached.obj)
        if issubclass(kind, type):
            return self._class(obj)
        if issubclass(kind, ModuleType):
            return self.attributes.add_module(obj)
        if kind is FunctionType:
            return self._function(reached)
        if module_author(kind.__module__) is Author.TGRAD and hasattr(obj, "__wrapped__"):
            self._instance(reached, ignored=_assigned_by(kind))
            return self._field(reached, "@.__wrapped__", reached.name)
        if issubclass(kind, torch.Tensor):
            return self._tensor(reached)
        if (cause := kinds.hidden_state(obj)) is not None:
            return self.problems.append(f"it can reach `{reached.name}`, {cause}")
        self.attributes.add_native(reached)
        if kinds.is_handle(obj):
            return None

        base, slots = values.layout_of(kind)
        self.add_constant(kind, kind.__name__)
        if base is CACHED_FUNCTION:
            self._cached_results(reached)
        for expression in values.FIELDS.get(base, ()):
            is_self = expression == "@.__self__" and reached.var == "fn"
            self._field(reached, expression, "self" if is_self else expression.replace("@", reached.name))
        for name in slots:
            self._field(reached, f"slot(@, {name!r})", f"{reached.name}.{name}", Place(obj, name))
        called = obj.func if base is functools.partial else obj.__func__ if base is MethodType else None
        if label := impure_label(called):  # no hook sees a call from C to C
            self.problems.append(f"it can reach `{reached.name}`, which calls {label}()")
        if issubclass(base, values.MAPPINGS + values.SEQUENCES):
            self.containers.add(reached)
        if base not in _COMPARED_BY_PARTS and not is_member_table(reached):
            self._lookalikes[kind].append(reached)
        if issubclass(kind, torch.nn.Module):
            self.attributes.add_method_name("__call__")
        if not (kind.__module__ == "collections" and base is kind):  # a module's many hook dicts have no attributes
            self._instance(reached)

    def _field(self, reached: Reached, expression: str, name: str, place: Place | None = None) -> None:
        value = reader(expression)(reached.obj)
        key = "grad" if expression == values.TENSOR_FACTS["grad"] else place and place.key
        change = Change(name, write_slot, reached.obj, key) if key else None
        self._readings.append(Reading(reached.obj, expression, value, name, change))
        self.add(expression.replace("@", reached.var), value, name, place=place)

    def _tensor(self, reached: Reached) -> None:
        reached.layout_tests = self.script.test_tensor(reached.var, reached.obj, reached.name)
        if (kind := unsupported_kind(reached.obj)) is not None:
            return self.problems.append(f"`{reached.name}` is {kind}")
        metadata = reader(_TENSOR_METADATA)(reached.obj)
        self._readings.append(
            Reading(reached.obj, _TENSOR_METADATA, metadata, f"the shape or requires_grad of {reached.name}")
        )
        self._lookalikes[type(reached.obj), metadata].append(reached)
        self.tensors.append(reached)
        for fact in sorted(self._tensor_facts):
            self._field(reached, values.TENSOR_FACTS[fact], f"{reached.name}.{fact}")
        self.add_constant(type(reached.obj), "Tensor")
        self._instance(reached)

    def _function(self, reached: Reached) -> None:
        code = reached.obj.__code__
        author = file_author(code.co_filename)
        if author is not Author.USER and kinds.has_identity(reached.obj):
            return None
        self.script.compare(f"{reached.var}.__code__", "is", code, reached.name)
        self._instance(reached)
        self.attributes.add_native(reached)
        if author is Author.TGRAD and hasattr(reached.obj, "__wrapped__"):
            return self._field(reached, "@.__wrapped__", reached.name)
        self._lookalikes[id(code)].append(reached)
        if id(code) in self.attributes.entered or author is Author.TGRAD:
            return self._closure(reached)
        self._not_entered[id(code)].append(reached)

    def _closure(self, reached: Reached) -> None:
        function, code = reached.obj, reached.obj.__code__
        is_constant = reached.var in self.script.constants  # then its globals and its cells stay the same too
        if not is_constant:
            self.script.compare(
                f"{reached.var}.__globals__", "is", function.__globals__, f"the globals of {reached.name}"
            )
        if function.__defaults__:  # without any, the traced call passed every argument, and so will this one
            self._field(reached, "@.__defaults__", f"{reached.name}.__defaults__")
        if function.__kwdefaults__:
            self._field(reached, "@.__kwdefaults__", f"{reached.name}.__kwdefaults__")
        is_watched = file_author(code.co_filename) is not Author.TGRAD
        for index, name in enumerate(code.co_freevars):
            cell: CellType = function.__closure__[index]
            value = values.contents(cell)
            self._readings.append(Reading(cell, "contents(@)", value, name, Change(name, write_cell, function, index)))
            source = self.script.constant(cell) if is_constant else f"{reached.var}.__closure__[{index}]"
            source = f"contents({source})" if value is MISSING else f"{source}.cell_contents"
            self.add(
                source, value, name, whole=not is_watched, is_lasting=is_constant, place=Place(cell, "cell_contents")
            )

    def _cached_results(self, reached: Reached) -> None:
        """An lru_cache hands out objects without running any code, and they can change afterwards."""
        self.cached_code.add(id(getattr(reached.obj.__wrapped__, "__code__", None)))
        if module_author(getattr(reached.obj, "__module__", None)) is Author.USER:
            self._caches.append(reached)
        for result in caches.results_of(reached.obj):
            self.add_result(result, f"{reached.name}()")

    def _instance(self, reached: Reached, ignored: frozenset[str] = frozenset()) -> None:
        kind = type(reached.obj)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            read = "slot(@, '__dict__')" if type(kind.__getattribute__) is FunctionType else "@.__dict__"
            source = read.replace("@", reached.var)
            self.attributes.add_instance(reached.obj, reader(read)(reached.obj), source, reached.name, ignored)

    def _class(self, kind: type) -> None:
        author = module_author(kind.__module__)
        if kind.__flags__ & values.IMMUTABLE_TYPE:
            return
        if author is not Author.TGRAD:
            self.attributes.add_class(kind, is_library=author is not Author.USER)
        for base in (*kind.__mro__[1:], type(kind)):
            self.add_constant(base, base.__name__)


def _holds_numbers(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, torch.Size):
        return any(type(x) in (int, float) for x in value)
    return kind in (int, float, np.float64)


def _is_defined_once(obj: Any, is_lasting: bool) -> bool:
    """Whether it is a function that is not made anew from call to call. Comparing its identity saves several tests."""
    if type(obj) is not FunctionType:
        return False
    is_decorated = is_lasting and "<" not in obj.__qualname__
    return is_decorated or "<" not in obj.__code__.co_qualname


def _assigned_by(kind: type) -> frozenset[str]:
    """The attributes that a class's own methods assign."""
    methods = [member for base in kind.__mro__ for member in vars(base).values() if type(member) is FunctionType]
    ops = [op for method in methods for op in instructions(method.__code__)]
    return frozenset({"__wrapped__", *(op.argval for op in ops if op.opname == "STORE_ATTR")})
