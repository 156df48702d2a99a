"""What is compared by value, and how to look inside everything else."""

from __future__ import annotations

import builtins
import contextvars
import functools
import inspect
import math
import operator
import reprlib
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tgrad.frontend.guards.bytecode import Chain
from tgrad.torch_private import gradient_hooks, has_accumulator_hooks


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING = _Missing()
MAX_ITEMS = 10_000  # in a container that is guarded whole and holds more than plain values

IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # in a type's __flags__

SINGLETONS = {type(None), bool, type(...), type(NotImplemented), _Missing, torch.dtype, torch.layout}
SCALARS = SINGLETONS | {int, float, complex, str, bytes, range, torch.device, torch.memory_format, torch.Size}

_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
SEQUENCES: tuple[type, ...] = (tuple, list, set, frozenset, deque, *_VIEWS)
MAPPINGS = (OrderedDict, dict, types.MappingProxyType)

# What a function keeps outside its __dict__.
FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__doc__", "__module__"),
    *("__defaults__", "__kwdefaults__", "__closure__"),
)
# Mentions so common that they are guarded only on the object that code reads them from, where that can be told.
TRACKED_BY_OWNER = frozenset({*FUNCTION_ATTRIBUTES, "base"})
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")  # where a torch module looks for attributes, in order

# What builtin objects hold outside any __dict__, as expressions in which @ is the object.
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("@.__self__", "@.__func__"),
    types.BuiltinMethodType: ("@.__self__", "@.__name__"),
    types.MethodWrapperType: ("@.__self__", "@.__name__"),
    functools.partial: ("@.func", "@.args", "@.keywords"),
    staticmethod: ("@.__func__",),
    classmethod: ("@.__func__",),
    property: ("@.fget", "@.fset"),
    slice: ("@.start", "@.stop", "@.step"),
    defaultdict: ("@.default_factory",),
    deque: ("@.maxlen",),
    types.CellType: ("contents(@)",),
    weakref.ref: ("@()",),
    contextvars.ContextVar: ("@.get(MISSING)",),
    np.ndarray: ("@.dtype", "@.shape", "@.strides", "@.tobytes()"),
}
# Builtin types with no state beyond those fields, their items and their attributes.
TRANSPARENT = {object, types.SimpleNamespace, threading.local, *SEQUENCES, *MAPPINGS, *FIELDS}

# Facts about a tensor that are guarded only if the code mentions them. "Used" is more than a test against None.
TENSOR_FACTS = {
    "grad": "grad_of(@)",
    "grad_fn": "(@.grad_fn is None)",
    "_base": "(@._base is None)",
    "grad_fn (used)": "type(@.grad_fn)",
    "_base (used)": "@._base",
    "_backward_hooks": "gradient_hooks(@)",
    "as_strided": "@.storage_offset()",
    **{name: f"@.{name}" for name in ("is_leaf", "retains_grad", "_version")},
    **{name: f"@.{name}()" for name in ("storage_offset", "is_inference", "is_pinned", "is_shared", "_is_view")},
}


def is_value(obj: Any) -> bool:
    """Whether `obj` is immutable all the way down, so that any equal object of its type can stand in for it."""
    kind = type(obj)
    if kind is tuple:
        return all(map(is_value, obj))
    return kind in SCALARS or issubclass(kind, np.number | np.bool_ | np.dtype)


def holds_tensors(obj: Any) -> bool:
    """Whether `obj` is a tensor, or a tuple with one in it."""
    return any(issubclass(type(item), torch.Tensor) for item in (obj if issubclass(type(obj), tuple) else (obj,)))


def same(new: Any, old: Any) -> bool:
    """Equality that tells 1 from True and 0.0 from -0.0, and holds for NaN. Other objects must be identical."""
    kind = type(old)
    if type(new) is not kind:
        return False
    if kind is float:
        return math.copysign(1, new) == math.copysign(1, old) and (new == old or (new != new and old != old))
    if kind is tuple:
        return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(same, new, old)))
    if kind is types.MethodType:  # made afresh on each look-up
        return new.__self__ is old.__self__ and new.__func__ is old.__func__
    if kind is complex or kind is range or issubclass(kind, np.inexact):
        return repr(new) == repr(old)
    return new is old or (is_value(old) and bool(new == old))


def contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def slot(obj: object, name: str) -> object:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return MISSING


def peek(obj: object, name: str) -> object:
    """An attribute that C code computes, which may fail in any way."""
    try:
        return getattr(obj, name)
    except Exception:
        return MISSING


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None  # torch warns about the others


# What the expressions of a guard may use.
HELPERS: dict[str, Any] = {
    "MISSING": MISSING,
    **{
        helper.__name__: helper
        for helper in (same, contents, slot, peek, grad_of, gradient_hooks, has_accumulator_hooks)
    },
    **{name: getattr(torch.Tensor, name) for name in ("stride", "is_contiguous", "is_neg")},  # quicker than methods
}


@functools.lru_cache(maxsize=1024)
def reader(expression: str) -> Callable[[Any], Any]:
    """An expression in @ as a function, so that the watcher and the generated guard read by one rule."""
    read: Callable[[Any], Any] = eval("lambda obj: " + expression.replace("@", "obj"), dict(HELPERS))
    return read


_C_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)
_LAYOUTS: weakref.WeakKeyDictionary[type, tuple[type, tuple[str, ...]]] = weakref.WeakKeyDictionary()


def layout_of(kind: type) -> tuple[type, tuple[str, ...]]:
    """The nearest base of `kind` that is written in C, and the slots that Python classes add to it."""
    if kind in _LAYOUTS:
        return _LAYOUTS[kind]
    slots: list[str] = []
    for base in kind.__mro__:
        if _is_written_in_c(base):
            break
        slots += [name for name, member in vars(base).items() if type(member) is types.MemberDescriptorType]
    # Named tuples written in C, such as sys.version_info, are tuples and no more.
    layout = (tuple if issubclass(base, tuple) else base, tuple(slots))
    return _LAYOUTS.setdefault(kind, layout)


def _is_written_in_c(kind: type) -> bool:
    if kind.__flags__ & IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return True
    # The classes of pybind11, PyO3 and their like have the flags of Python's own, so only their members tell.
    for name, member in vars(kind).items():
        if type(member) in _C_DESCRIPTORS and member.__objclass__ is kind and name not in ("__dict__", "__weakref__"):
            return True
        if type(member).__name__ == "instancemethod" or (
            name == "__new__" and type(member) is types.BuiltinFunctionType
        ):
            return True
    return False


def resolve(chain: Chain | None, frame: types.FrameType) -> object:
    """The object that `chain` stands for in `frame`, or MISSING if finding out would run the user's code."""
    if not chain:
        return MISSING
    obj = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0], vars(builtins).get(chain[0], MISSING)))
    for name in chain[1:]:
        owner, obj = obj, inspect.getattr_static(obj, name, MISSING)
        if type(obj) is types.MemberDescriptorType or name == "__class__":
            obj = slot(owner, name)
        elif obj is MISSING and issubclass(type(owner), torch.nn.Module):
            tables = [vars(owner).get(table, {}) for table in MEMBER_TABLES]
            obj = next((table[name] for table in tables if name in table), MISSING)
        if obj is MISSING or (hasattr(type(obj), "__get__") and type(obj) is not types.FunctionType):
            return MISSING
    return obj


def printed_by_c(obj: Any, depth: int = 4) -> Iterator[object]:
    """The namespaces and functions whose attributes `obj == other` and `repr(obj)` read without any Python code."""
    kind = type(obj)
    if kind in (types.SimpleNamespace, types.FunctionType):
        yield obj
    held = vars(obj) if kind is types.SimpleNamespace else obj
    if depth and type(held) in (dict, list, tuple) and len(held) <= MAX_ITEMS:
        for item in held.values() if type(held) is dict else held:
            if type(item) is not types.FunctionType:  # tables of functions are searched, and seldom printed
                yield from printed_by_c(item, depth - 1)


def describe(obj: Any) -> str:
    """A few words for a message. Runs none of the user's code and keeps nothing alive."""
    kind = type(obj)
    if kind is torch.Size:
        return str(tuple(obj))
    if is_value(obj):
        return reprlib.repr(obj) if kind in (str, bytes, tuple) else repr(obj)
    if kind is types.CodeType:
        return f"{obj.co_name} (line {obj.co_firstlineno})"
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
        return str(obj.__name__)
    name = slot(obj, "_name_")  # of an enum's member
    return f"{kind.__name__}.{name}" if isinstance(name, str) else f"a {kind.__name__}"
