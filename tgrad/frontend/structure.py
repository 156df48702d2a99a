"""Writes the code that rebuilds the containers and objects which a function returned, around new tensors.

An object is made by the builtin type that it derives from, and is then given the original's items and attributes.
No constructor of the user's runs again, and objects that the result shares, or that form a cycle, still do.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import itertools
import operator
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.guards.bytecode import instructions
from tgrad.frontend.guards.identity import addresses_in
from tgrad.frontend.guards.kinds import has_identity, is_handle
from tgrad.frontend.guards.values import MISSING, contents, is_value, layout_of, slot
from tgrad.frontend.out_of_memory import ShapeOnlyTensor
from tgrad.frontend.values import plain
from tgrad.ir.size import concrete

Build = Callable[[Sequence[Any]], Any]

_SCALARS: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    str: str.__str__,
    bytes: bytes.__bytes__,
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_FILLED_BY = {list: list.extend, deque: deque.extend, set: set.update}
_LITERALS: dict[type, str] = {list: "[]", dict: "{}"}
_CONTAINERS = (tuple, frozenset, *_MAPPINGS, *_FILLED_BY)


class Origins(NamedTuple):
    """Questions about where an object comes from."""

    existed: Callable[[Any], bool]  # before the call, and the guard can fetch its counterpart
    is_constant: Callable[[Any], bool]  # the guard holds it to be the very same
    is_new: Callable[[Any], bool]
    holder_of: Callable[[CellType], tuple[Any, int] | None]  # a function from before that has this cell, and where


class Registration(NamedTuple):
    """A call `register(tensor, *arguments)` that is repeated with each new tensor, and the handle that it returned."""

    register: Callable[..., Any]
    tensor: torch.Tensor | None  # None stands for one that `build` is given after the leaves, counting from the end
    arguments: tuple[Any, ...]
    handle: Any


class Structure:
    """`build` makes the like of `value` from counterparts of `leaves`: its tensors and its objects from before."""

    def __init__(self, value: Any, origins: Origins, registrations: Sequence[Registration] = ()) -> None:
        self.leaves: list[Any] = []
        self.constants: list[Any] = []
        self._origins, self._existed = origins, origins.existed
        self._lines: list[str] = []
        self._made: dict[int, str] = {}  # the expression for each object met so far, by id
        self._met: dict[int, Any] = {}
        extras = (f"found[-{at}]" for at in itertools.count(1))
        pairs = [(x, next(extras) if x.tensor is None else None) for x in registrations]
        self._handles = {id(pair[0].handle): pair for pair in pairs if pair[0].handle is not None}
        for pair in pairs:
            self._register(*pair)
        root = self._expression(value)
        if any(not origins.existed(self._met[at]) for at in addresses_in(self.constants) & self._met.keys()):
            raise Unsupported("it returns or stores the id() of an object that it makes")
        self.build = operator.itemgetter(0) if root == "found[0]" and not self._lines else self._compiled(root)

    def _compiled(self, root: str) -> Build:
        scope = {f"c{at}": constant for at, constant in enumerate(self.constants)}
        source = "\n    ".join(["def build(found):", *self._lines, f"return {root}"])
        exec(compile(source, f"{__file__}:build", "exec"), scope)
        build: Build = scope.pop("build")
        return build

    def _expression(self, value: Any) -> str:
        if id(value) in self._made:
            return self._made[id(value)]
        kind, self._met[id(value)] = type(value), value
        is_size = issubclass(kind, tuple) and isinstance(value, torch.Size)
        if issubclass(kind, _SYMBOLIC) or (is_size and not (kind is torch.Size and set(map(type, value)) <= {int})):
            return self._symbolic(value)
        if is_value(value):
            return self._constant(value)
        if issubclass(kind, type | enum.Enum):
            self._check_is_reusable(value if issubclass(kind, type) else kind)
            return self._constant(value)
        if kind is not tuple and self._existed(value):
            return self._leaf(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if id(value) in self._handles:
            return self._register(*self._handles[id(value)])
        if kind is FunctionType and self._origins.is_new(value) and (_captured(value) or vars(value)):
            return self._function(value)
        if kind is functools.partial:
            return self._partial(value)
        if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | type | None):
            return self._call(getattr, self._expression(value.__self__), repr(value.__name__))
        if kind is FunctionType or (kind is BuiltinFunctionType and _is_importable(value)):
            self._check_is_reusable(value)
            return self._constant(value)
        if kind is MethodType:
            return self._call(MethodType, self._expression(value.__func__), self._expression(value.__self__))
        if kind is slice:
            return self._call(slice, *map(self._expression, (value.start, value.stop, value.step)))
        if kind is not tuple and not self._origins.is_new(value) and self._origins.is_constant(value):
            return self._constant(value)
        return self._new_object(value)

    def _register(self, registration: Registration, extra: str | None) -> str:
        register, tensor, arguments, handle = registration
        operands = [extra or self._expression(tensor), *map(self._expression, arguments)]
        if handle is None or id(handle) not in self._made:  # a hook may hold its own handle
            self._define(registration if handle is None else handle, self._call(register, *operands))
        return self._made[id(registration if handle is None else handle)]

    def _function(self, function: FunctionType) -> str:
        """It shares the cells from before the call. Its own are filled last, since they may refer to it."""
        cells = function.__closure__ or ()
        own = [cell for cell in cells if id(cell) not in self._made and not self._share(cell)]
        for cell in own:
            self._define(cell, self._call(CellType))
        fixed = map(self._constant, (function.__code__, function.__globals__, function.__name__))
        closure = f"({''.join(self._made[id(cell)] + ', ' for cell in cells)})"
        var = self._define(function, self._call(FunctionType, *fixed, "None", closure))
        for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__doc__", "__module__"):
            self._lines.append(f"{var}.{name} = {self._expression(getattr(function, name))}")
        for cell in own:
            if (held := contents(cell)) is not MISSING:
                self._lines.append(f"{self._made[id(cell)]}.cell_contents = {self._expression(held)}")
        self._set_attributes(var, function, ())
        return var

    def _share(self, cell: CellType) -> bool:
        if self._origins.is_new(cell):
            return False
        if (holder := self._origins.holder_of(cell)) is None:
            raise Unsupported("it makes a function around a variable that tgrad cannot find on a later call")
        self._define(cell, f"{self._expression(holder[0])}.__closure__[{holder[1]}]")
        return True

    def _partial(self, value: functools.partial[Any]) -> str:
        function, args, keywords = map(self._expression, (value.func, value.args, value.keywords))
        if id(value) not in self._made:
            var = self._define(value, self._call(functools.partial, function, f"*{args}", f"**{keywords}"))
            self._set_attributes(var, value, ())
        return self._made[id(value)]

    def _constant(self, value: Any) -> str:
        if id(value) not in self._made:
            self._made[id(value)] = f"c{len(self.constants)}"
            self.constants.append(value)
        return self._made[id(value)]

    def _symbolic(self, value: Any) -> str:
        if isinstance(value, torch.Size):
            return self._call(torch.Size, self._tuple(value))
        if type(value) is torch.SymBool:
            return self._constant(bool(value))
        number = self._call(concrete, self._constant(value.node.number))
        return self._call(value.__class__, number) if isinstance(value, float) else number

    def _leaf(self, value: Any) -> str:
        self._made[id(value)] = f"found[{len(self.leaves)}]"
        self.leaves.append(value)
        return self._made[id(value)]

    def _define(self, value: Any, expression: str) -> str:
        self._made[id(value)] = var = f"v{len(self._lines)}"
        self._lines.append(f"{var} = {expression}")
        return var

    def _call(self, function: Any, *arguments: str) -> str:
        return f"{self._constant(function)}({', '.join(arguments)})"

    def _tuple(self, items: Iterable[Any]) -> str:
        return f"({''.join(self._expression(item) + ', ' for item in items)})"

    def _tensor(self, tensor: torch.Tensor) -> str:
        if type(plain(tensor)) not in (torch.Tensor, ShapeOnlyTensor):
            raise Unsupported(f"it returns or stores a new {type(tensor).__name__}, which tgrad cannot rebuild")
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            raise Unsupported("it returns or stores a new tensor whose .grad it has set")
        if any(getattr(tensor, "names", ())):
            raise Unsupported("it returns a tensor with named dimensions")
        var = self._leaf(tensor)
        if tensor.retains_grad:
            self._lines.append(f"{var}.retain_grad()")
        if type(tensor) is not ShapeOnlyTensor:
            self._set_attributes(var, tensor, ())
        return var

    def _new_object(self, value: Any) -> str:
        kind = type(value)
        base, slots = layout_of(kind)
        is_record = self._origins.is_new(value) or dataclasses.is_dataclass(kind) or torch_private.is_pytree_node(kind)
        if not (base in _CONTAINERS or base in _SCALARS or (base in (object, SimpleNamespace) and is_record)):
            raise Unsupported(f"it returns or stores a new {kind.__name__}, which tgrad cannot rebuild")
        if hasattr(kind, "__del__") or weakref.getweakrefcount(value):
            raise Unsupported(f"it returns or stores a new {kind.__name__} that has a finalizer or a weak reference")
        self._check_is_reusable(kind)
        if base in _SCALARS:
            own = self._constant(_SCALARS[base](value))
            var = self._define(value, self._call(base.__new__, self._constant(kind), own))
        elif base in (tuple, frozenset):
            items = self._tuple(base.__iter__(value))
            if id(value) in self._made:  # one of its items holds it
                return self._made[id(value)]
            var = self._define(value, self._immutable(value, base, items))
        else:
            var = self._mutable(value, base)
        self._set_attributes(var, value, slots)
        return var

    def _immutable(self, value: Any, base: type, items: str) -> str:
        kind = type(value)
        if kind is tuple:
            return items
        if hasattr(kind, "n_sequence_fields"):  # a named tuple written in C, such as the result of `torch.max`
            if kind.n_fields != len(value):
                raise Unsupported(f"it returns or stores a new {kind.__name__}, which tgrad cannot rebuild")
            return self._call(kind, items)
        return self._call(base.__new__, self._constant(kind), items)

    def _mutable(self, value: Any, base: Any) -> str:
        """Defined before it is filled, so that its items may refer to it."""
        kind = type(value)
        empty = _LITERALS.get(kind) or self._call(base.__new__, self._constant(kind))
        var = self._define(value, empty)
        if base is deque:
            maxlen = self._constant(deque.maxlen.__get__(value))
            self._lines.append(self._call(deque.__init__, var, "()", maxlen))
        if base is defaultdict:
            factory = self._expression(slot(value, "default_factory"))
            self._lines.append(self._call(defaultdict.__init__, var, factory))
        if base in _FILLED_BY:
            items = self._tuple(base.__iter__(value))
            self._lines.append(f"{var} += {items}" if kind is list else self._call(_FILLED_BY[base], var, items))
        for pair in base.items(value) if base in _MAPPINGS else ():
            key, item = map(self._expression, pair)
            self._lines.append(
                f"{var}[{key}] = {item}" if kind is base else self._call(base.__setitem__, var, key, item)
            )
        return var

    def _set_attributes(self, var: str, value: Any, slots: Sequence[str]) -> None:
        for name in slots:
            if (held := slot(value, name)) is not MISSING:
                self._lines.append(self._call(getattr(type(value), name).__set__, var, self._expression(held)))
        attributes: Any = slot(value, "__dict__")
        if attributes is value:  # a dict whose items are also its attributes
            self._lines.append(self._call(object.__setattr__, var, "'__dict__'", var))
        elif attributes is not MISSING and attributes:
            pairs = [f"{self._expression(name)}: {self._expression(held)}" for name, held in attributes.items()]
            own = self._call(object.__getattribute__, var, "'__dict__'")
            self._lines.append(f"{own}.update({{{', '.join(pairs)}}})")

    def _check_is_reusable(self, definition: Any) -> None:
        """A class or function that the call defined serves later calls too, unless it holds something of this one."""
        if self._is_settled(definition):
            return
        members = vars(definition).items()
        public = [held for name, held in members if not name.startswith("_")]
        captured = [] if isinstance(definition, type) else _captured(definition)
        is_stateful = any(isinstance(held, list | dict | set | deque) for held in (*public, *captured))
        if is_stateful or _assigns_its_cells(definition) or self._holds_state(definition):
            raise Unsupported(
                f"it returns or stores `{definition.__name__}`, which it defines around the state of one call"
            )

    def _is_settled(self, definition: Any) -> bool:
        return self._existed(definition) or _is_importable(definition)

    def _holds_state(self, definition: Any) -> bool:
        seen, stack = {id(definition)}, [definition]
        while stack:
            holder = stack.pop()
            is_function = type(holder) is FunctionType
            for held in [*_captured(holder), vars(holder)] if is_function else gc.get_referents(holder):
                kind = type(held)
                if id(held) in seen or is_value(held) or issubclass(kind, ModuleType | CodeType):
                    continue
                seen.add(id(held))
                if issubclass(kind, type | enum.Enum) and self._is_settled(held if issubclass(kind, type) else kind):
                    continue
                if issubclass(kind, torch.Tensor) or (self._existed(held) and _is_data(held)):
                    return True
                if not (self._existed(held) or _is_importable(held)):
                    stack.append(held)
        return False


def _assigns_its_cells(definition: Any) -> bool:
    if isinstance(definition, type):
        return False
    return any(op.opname == "STORE_DEREF" for op in instructions(definition.__code__))


def _is_data(obj: Any) -> bool:
    """Whether it may be another object on the next call. Markers such as `dataclasses.MISSING` are not."""
    return not (has_identity(obj) or _is_importable(obj))


def _captured(function: Any) -> list[Any]:
    cells = [contents(cell) for cell in function.__closure__ or ()]
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_importable(definition: Any) -> bool:
    if not issubclass(type(definition), type | FunctionType | BuiltinFunctionType):
        return False
    if type(definition) is BuiltinFunctionType:
        return is_handle(definition)
    if isinstance(definition, type) and layout_of(definition)[0] is definition:  # written in C
        return True
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is definition
