"""Which objects are guarded by identity, which by structure, and which cannot be guarded."""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import inspect
import io
import logging
import operator
import random
import struct
import types
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from tgrad.frontend.guards import values
from tgrad.frontend.guards.bytecode import Author, file_author, module_author
from tgrad.frontend.guards.caches import CACHED_FUNCTION
from tgrad.frontend.guards.calls import impure_label, is_pure_package
from tgrad.frontend.guards.values import is_value

MAX_ARRAY_BYTES = 1 << 16

# Objects from these modules are handles. What they hold is caches, or is watched in some other way.
_HANDLES = ("torch._ops", "torch._library", "dataclasses", "logging", "typing", "pathlib", "os", "re")

# Types written in C whose instances never change, or change only in what no result depends on.
_IMMUTABLE = (
    *(int, float, complex, str, bytes, np.generic, decimal.Decimal, struct.Struct, operator.itemgetter),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(torch.finfo, torch.iinfo, torch.qscheme, torch.Stream, torch.ScriptFunction, np.ufunc, type(np.sum)),
    *(types.CodeType, types.GenericAlias, types.UnionType, CACHED_FUNCTION),
)
# The ways to read a C object that show neither as a call nor as the name of an attribute.
_UNSEEN_READS = frozenset(
    f"__{name}__"
    for name in (
        *("call", "getattr", "getitem", "setitem", "len", "iter", "contains", "lt", "str"),
        *("bool", "int", "float", "index", "add", "mul", "array_interface", "array_struct"),
    )
)


def worth_following(key: str, value: Any) -> bool:
    """Whether to look inside something that torch or the standard library keeps. Most is code, caches or registries."""
    kind = type(value)
    if kind is FunctionType:
        return file_author(value.__code__.co_filename) is Author.USER  # a patch
    if issubclass(kind, type | ModuleType) or is_value(value) or key.startswith("_global_"):  # hooks on all modules
        return True
    return issubclass(kind, torch.Tensor | functools.partial) or module_author(kind.__module__) is Author.USER


def is_handle(obj: Any) -> bool:
    kind = type(obj)
    if kind is BuiltinFunctionType:  # unless it is a method, bound to something that can change
        return obj.__module__ is not None or issubclass(type(obj.__self__), type | ModuleType | None)
    module = str(kind.__module__)
    return module in _HANDLES or module.rpartition(".")[0] in _HANDLES


def has_identity(obj: Any) -> bool:
    """Whether only this very object will do, and not another of the same structure."""
    kind = type(obj)
    if kind is FunctionType:
        code = obj.__code__
        return file_author(code.co_filename) is not Author.USER and "<locals>" not in code.co_qualname
    if issubclass(kind, torch.Tensor):
        return False
    if kind is object or issubclass(kind, enum.Enum) or is_handle(obj):
        return True
    return values.layout_of(kind)[0] not in values.TRANSPARENT and not hasattr(kind, "__next__")


def hidden_state(obj: Any) -> str | None:
    """What `obj` is, if using it can read or change state that neither a guard nor the hook would see."""
    kind = type(obj)
    base = values.layout_of(kind)[0]
    module = obj.__module__ if "cython_function" in kind.__name__ else base.__module__
    if issubclass(kind, random.Random | torch.Generator) or str(module).startswith("numpy.random"):
        return "a random number generator"
    if issubclass(kind, io.IOBase):  # writing shows as a call, but a loop over the lines does not
        return "a file open for reading" if not obj.closed and obj.readable() else None
    if hasattr(base, "__next__") and base not in weakref.ProxyTypes:
        return "an iterator"
    if base is np.ndarray:
        return "a NumPy array too large to check" if obj.nbytes > MAX_ARRAY_BYTES or obj.dtype.hasobject else None
    if base in values.TRANSPARENT or is_handle(obj) or _is_immutable(base) or _shows_every_read(obj, base, module):
        return None
    return f"a {kind.__name__}, which tgrad cannot look inside"


def native_attributes(obj: Any) -> list[str]:
    """The attributes that `obj` keeps outside any `__dict__`, if they are guarded once code names them."""
    kind = type(obj)
    if kind is FunctionType:
        return list(values.FUNCTION_ATTRIBUTES)
    if issubclass(kind, np.ndarray):
        return ["base"]
    if issubclass(kind, logging.Logger):
        return ["level", "disabled", "propagate"]
    base = values.layout_of(kind)[0]
    if base in values.TRANSPARENT or is_handle(obj) or _is_immutable(base):
        return []
    members = _own_members(base).items()
    return [name for name, member in members if inspect.isdatadescriptor(member) and not name.startswith("__")]


@functools.lru_cache(maxsize=1024)
def impure_methods(base: type) -> dict[str, str]:
    """Those that pybind11 has made for a type written in C, with their labels."""
    members = _own_members(base).items()
    wrapped = {name: x.__func__ for name, x in members if type(x).__name__ == "instancemethod" and name[:2] != "__"}
    return {name: label for name, function in wrapped.items() if (label := impure_label(function))}


def _is_immutable(base: type) -> bool:
    if issubclass(base, _IMMUTABLE):
        return not issubclass(base, np.void)  # a row of a structured array is a view of it
    is_descriptor = hasattr(base, "__get__") and is_pure_package(base.__module__)
    return is_descriptor or "__members__" in vars(base)  # pybind11's enums have that


def _shows_every_read(obj: Any, base: type, module: object) -> bool:
    """Whether a C object, such as a lock, can be read only by naming an attribute or by a call that is refused."""
    members = _own_members(base)
    has_methods = any(callable(member) and not name.startswith("_") for name, member in members.items())
    if has_methods and is_pure_package(module) and not ("distributed" in str(module) or isinstance(obj, torch.Event)):
        return False  # their calls are let through, unlike those of process groups and events
    return _UNSEEN_READS.isdisjoint(members) and not _has_buffer(obj)


def _own_members(base: type) -> dict[str, Any]:
    return {name: member for each in reversed(base.__mro__[:-1]) for name, member in vars(each).items()}


def _has_buffer(obj: Any) -> bool:
    try:
        memoryview(obj).release()
    except (TypeError, ValueError, BufferError) as error:
        return not isinstance(error, TypeError)
    return True
