"""Which objects are guarded by identity, which by structure, and which cannot be guarded."""

from __future__ import annotations

import enum
import functools
import io
import operator
import random
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from tgrad.frontend.guards import values
from tgrad.frontend.guards.bytecode import Origin, file_origin, module_origin
from tgrad.frontend.guards.calls import is_pure_package
from tgrad.frontend.guards.values import is_value

MAX_ARRAY_BYTES = 1 << 16

# Objects from these modules are handles. What they hold is caches, or is watched in some other way.
_HANDLES = ("torch._ops", "torch._library", "dataclasses", "logging", "typing", "pathlib", "os", "re")


def worth_following(key: str, value: Any) -> bool:
    """Whether to look inside something that torch or the standard library keeps. Most is code, caches or registries."""
    kind = type(value)
    if kind is FunctionType:
        return file_origin(value.__code__.co_filename) is Origin.USER  # a patch
    if issubclass(kind, type | ModuleType) or is_value(value) or key.startswith("_global_"):  # hooks on all modules
        return True
    return issubclass(kind, torch.Tensor | functools.partial) or module_origin(kind.__module__) is Origin.USER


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
        return file_origin(code.co_filename) is not Origin.USER and "<locals>" not in code.co_qualname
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
    if base in values.TRANSPARENT or issubclass(base, str | bytes) or is_handle(obj):
        return None
    is_foreign = callable(obj) and not is_pure_package(module) and module is not None
    if is_foreign or hasattr(base, "__setitem__") or base is operator.attrgetter or base is operator.methodcaller:
        return f"a {kind.__name__}, which tgrad cannot look inside"
    return None
