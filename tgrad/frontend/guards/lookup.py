"""Python's attribute lookup, done ahead of the real one and without running any of the user's code."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch

from tgrad.frontend.guards.values import MEMBER_TABLES, MISSING, slot

MODULE_GETATTR = torch.nn.Module.__getattr__

_ORDINARY_TYPES = (
    *(object, type, ModuleType, SimpleNamespace, BuiltinFunctionType, functools.partial, BaseException),
    *(dict, defaultdict, list, tuple, set, frozenset, deque, str, int, float),
)
# Other types written in C, such as weak proxies, may pass a lookup on to another object.
ORDINARY_LOOKUPS: frozenset[object] = frozenset(kind.__getattribute__ for kind in _ORDINARY_TYPES)


class ResultOf(NamedTuple):
    """A value that Python code is about to compute."""

    code: CodeType


def class_member(classes: tuple[type, ...], name: str) -> Any:
    for each in classes:
        members = each.__dict__
        if name in members:
            return members[name]
    return MISSING


def has_ordinary_lookup(obj: Any) -> bool:
    return obj is not MISSING and type(obj).__getattribute__ in ORDINARY_LOOKUPS


def has_python_lookup(obj: Any) -> bool:
    return type(type(obj).__getattribute__) is FunctionType


def classes_after(proxy: Any) -> tuple[type, ...]:
    """The classes that a `super` object searches."""
    classes: tuple[type, ...] = proxy.__self_class__.__mro__
    return classes[classes.index(proxy.__thisclass__) + 1 :]


def python_function(callee: Any) -> tuple[FunctionType | None, int]:
    """The Python function that a call of `callee` enters directly, and how many arguments are bound already."""
    kind = type(callee)
    if kind is FunctionType:
        return callee, 0
    function = callee.__func__ if kind is MethodType else class_member(kind.__mro__, "__call__")
    return (function, 1) if type(function) is FunctionType else (None, 0)


def super_attribute(proxy: Any, name: str) -> Any:
    if proxy.__self__ is proxy.__self_class__:  # in a class method
        return _bind(class_member(classes_after(proxy), name), MISSING, proxy.__self__)
    return _bind(class_member(classes_after(proxy), name), proxy.__self__, proxy.__self_class__)


def ordinary_attribute(obj: Any, name: str) -> Any:
    """What `object.__getattribute__` or `type.__getattribute__` gives: a value, a ResultOf, or MISSING if unknown."""
    kind = type(obj)
    member = class_member(kind.__mro__, name)
    is_class = issubclass(kind, type)
    if name == "__class__" and member is vars(object)["__class__"]:
        return kind
    if member is not MISSING and _is_data_descriptor(member):
        is_plain_dict = name == "__dict__" and not is_class and type(member) is not property
        return slot(obj, name) if is_plain_dict else _bind(member, obj, kind)
    if is_class:
        if (own := class_member(obj.__mro__, name)) is not MISSING:
            return _bind(own, MISSING, obj)
    elif kind.__dictoffset__ and type(attributes := slot(obj, "__dict__")) is dict and name in attributes:
        return attributes[name]
    return _bind(member, obj, kind)


def module_member(module: torch.nn.Module, name: str) -> Any:
    """What `Module.__getattr__` gives."""
    for table in map(vars(module).get, MEMBER_TABLES):
        if type(table) is not dict:
            break
        if name in table:
            return table[name]
    return MISSING


def _is_data_descriptor(member: Any) -> bool:
    kind = type(member)
    return kind is not FunctionType and (hasattr(kind, "__set__") or hasattr(kind, "__delete__"))


def _bind(member: Any, obj: Any, kind: type) -> Any:
    """The descriptor protocol. `obj` is MISSING for a lookup on the class."""
    descriptor = type(member)
    if descriptor in (FunctionType, MethodDescriptorType, WrapperDescriptorType):
        return member if obj is MISSING or obj is None else member.__get__(obj, kind)
    if descriptor in (staticmethod, classmethod) and type(member.__func__) is FunctionType:
        return member.__get__(None, kind)
    if obj is not MISSING and descriptor is property and type(member.fget) is FunctionType:
        return ResultOf(member.fget.__code__)
    if obj is not MISSING and descriptor is MemberDescriptorType:
        try:
            return member.__get__(obj, kind)
        except AttributeError:
            return MISSING
    return MISSING if hasattr(descriptor, "__get__") else member
