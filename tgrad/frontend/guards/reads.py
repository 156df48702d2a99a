"""What an operation on known or unknown operands reads, and what it gives. MISSING stands for an unknown value."""

from __future__ import annotations

import inspect
import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, FrameType, FunctionType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch

from tgrad.frontend.guards import lookup
from tgrad.frontend.guards.bytecode import Author, file_author, mentions_in
from tgrad.frontend.guards.containers import CONTAINERS, DICTS, is_key
from tgrad.frontend.guards.lookup import ResultOf, class_member
from tgrad.frontend.guards.reach import Reach
from tgrad.frontend.guards.uses import uses_in
from tgrad.frontend.guards.values import MEMBER_TABLES, MISSING, SCALARS, resolve


class _TorchResult:
    """An unknown value that torch computed from tensors. If it is from before the call, it is a tensor."""


TORCH_RESULT = _TorchResult()
TENSORS = frozenset({torch.Tensor, torch.nn.Parameter, _TorchResult})

_TENSOR_METHOD = _TorchResult()  # a method of TORCH_RESULT
_TAKES_HOOK = _TorchResult()  # its `register_hook`
_EXPOSE_VARIABLES = ("f_locals", "cell_contents")
_CONVERSIONS = (str, int, repr, abs, min, max, len)  # often used to compute keys
_LOOKUPS = (getattr, hasattr, setattr, delattr)  # the profile hook sees to these
_APPENDS = {(list, "append"), (list, "extend"), (deque, "append")}
_MAY_ESCAPE = CONTAINERS | {BuiltinFunctionType, MethodWrapperType, WrapperDescriptorType}


class Reads:
    """Each method guards what one operation is about to read.

    A container is guarded item by item for as long as every reference to it is known. When one escapes, to C code or
    into another object, the container is guarded whole.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._attributes = reach.attributes
        self._containers = reach.containers
        self._globals: set[tuple[int, str]] = set()  # those already guarded
        self._scanned: set[tuple[int, int]] = set()  # the globals and code of the frames that were not followed
        self.compares_numbers_by_identity = False

    def escape(self, operands: Iterable[Any]) -> None:
        for operand in operands:
            kind = type(operand)
            if kind not in _MAY_ESCAPE:
                continue
            if kind in CONTAINERS:
                self._containers.read_whole(operand)
                self._attributes.open_dict(operand)
            elif operand.__name__ == "__getattribute__":
                self._attributes.open(getattr(operand, "__self__", MISSING))
            elif kind is not WrapperDescriptorType:
                self.escape([operand.__self__])
            self._reach.settle()

    def assume_all_runs(self, frame: FrameType, author: Author) -> None:
        """Guards all that a frame could read, when its instructions cannot be followed."""
        code, attributes = frame.f_code, self._attributes
        names, by_user = mentions_in(code), author is Author.USER
        if (id(frame.f_globals), id(code)) not in self._scanned:
            self._scanned.add((id(frame.f_globals), id(code)))
            attributes.add_names(names.attributes, by_user)
            attributes.add_names(names.strings, by_user=False)
            attributes.assigned |= names.strings
            for chain in () if author is Author.STDLIB else names.globals:
                attributes.add_chain(frame.f_globals, frame.f_builtins, chain, by_user)
            if not names.attributes.isdisjoint(_EXPOSE_VARIABLES):
                self._containers.read_all()
        self._reach.settle()
        self.escape_variables(frame)
        if by_user:
            for opened in names.opened:
                attributes.open(resolve(opened, frame))
            for owner, name in uses_in(code).asked_for_names:
                attributes.native.read(resolve(owner, frame), name)
            self.compares_numbers_by_identity |= not {"is_", "is_not"}.isdisjoint(code.co_names)
            for test in uses_in(code).identity_tests.values():
                self.identity([resolve(chain, frame) for chain in test.operands], test.names_tensor_attribute)

    def escape_variables(self, frame: FrameType) -> None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED or frame.f_locals is not frame.f_globals:
            self.escape(list(frame.f_locals.values()))

    def global_variable(self, frame: FrameType, name: str, author: Author) -> Any:
        scope = frame.f_globals
        if author is not Author.STDLIB and (id(scope), name) not in self._globals:
            self._globals.add((id(scope), name))
            self._attributes.read_global(scope, frame.f_builtins, name, by_user=author is Author.USER)
            self._reach.settle()
        return scope[name] if name in scope else frame.f_builtins.get(name, MISSING)

    def attribute(self, frame: FrameType, owner: Any, name: str, author: Author, is_called: bool = False) -> Any:
        kind = type(owner)
        if name in _EXPOSE_VARIABLES:
            self._containers.read_all()
        appends = is_called and (kind, name) in _APPENDS and self._containers.append(owner)
        appends = appends or (kind is list and name == "append" and not is_called)  # until the method escapes
        if kind in CONTAINERS and not (appends or (name == "get" and kind in DICTS)):
            self.escape([owner])
        getattribute = MISSING if owner is MISSING else kind.__getattribute__
        if kind is _TorchResult:
            self._attributes.read_on_tensors(name)
            is_method = type(class_member(torch.Tensor.__mro__, name)) is type(torch.Tensor.add)
            value = _TENSOR_METHOD if is_method else _TAKES_HOOK if name == "register_hook" else MISSING
        elif kind is super and owner.__self_class__ is not None:
            value = lookup.super_attribute(owner, name)
            self._attributes.read_on_classes(lookup.classes_after(owner), name, whole=value is MISSING)
        elif type(getattribute) is FunctionType:
            return ResultOf(getattribute.__code__)
        elif getattribute in lookup.ORDINARY_LOOKUPS:
            value = self._ordinary_attribute(owner, name, author)
        else:
            value = MISSING
            self._attributes.read_anywhere(name, by_user=author is Author.USER, is_called=is_called)
        if value is MISSING and name in ("__dict__", "__getattribute__"):
            self.any_attribute(frame, MISSING if kind in (super, _TorchResult) else owner)
        self._reach.settle()
        return value

    def any_attribute(self, frame: FrameType, owner: Any) -> None:
        """A read under an unknown name. Torch and the standard library are taken to spell such names out."""
        if file_author(frame.f_code.co_filename) is Author.USER:
            self._attributes.open(owner)
        else:
            self._attributes.add_names(mentions_in(frame.f_code).strings, by_user=False)

    def write_attribute(self, owner: Any, name: str, author: Author) -> None:
        """The old value is noted, so that the change is noticed."""
        if type(owner) is _TorchResult or not lookup.has_ordinary_lookup(owner):
            self._attributes.read_anywhere(name, by_user=author is Author.USER)
        else:
            self._attributes.read(owner, name, author, whole=False)
        self._reach.settle()

    def attributes_anywhere(self, names: Iterable[str], author: Author) -> None:
        """Code may have read these attributes of any object, or found them absent."""
        self._attributes.add_names(names, by_user=author is Author.USER)
        self._reach.settle()

    def missing_attribute(self, frame: FrameType, author: Author) -> None:
        """A `__getattr__` method runs because an attribute is absent, whoever asked for it."""
        owner, name = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
        if type(name) is str:
            self._attributes.read(owner, name, author, whole=False)
            if frame.f_code is lookup.MODULE_GETATTR.__code__ and isinstance(owner, torch.nn.Module):
                self._module_member(owner, name)

    def _module_member(self, module: torch.nn.Module, name: str) -> None:
        """The reads of `Module.__getattr__`, which runs too often to follow instruction by instruction."""
        for table_name in MEMBER_TABLES:
            self._attributes.read_own(module, table_name, whole=False)
            self._reach.settle()
            table = vars(module).get(table_name)
            if type(table) is not dict:
                self.escape([table])
            elif (member := self._containers.read_item(table, name)) is not MISSING:
                self._reach.settle()
                return self.escape([member])

    def item(self, container: Any, key: Any, author: Author) -> Any:
        kind = type(container)
        self.escape([key])
        if kind in CONTAINERS:
            if kind is defaultdict and not (is_key(key) and key in container):
                self.escape([container])  # the lookup inserts the key
            return self._item(container, key, author)
        if kind in TENSORS:
            return TORCH_RESULT
        if kind is str and type(key) in (int, slice):
            return evaluate(str.__getitem__, [container, key])
        method = MISSING if container is MISSING else class_member(kind.__mro__, "__getitem__")
        return ResultOf(method.__code__) if type(method) is FunctionType else MISSING

    def membership(self, container: Any, key: Any, author: Author) -> None:
        self.escape([key])
        if type(container) in CONTAINERS:
            self._attributes.read_in_dict(container, key, author)
            self._containers.read_membership(container, key)
            self._reach.settle()

    def identity(self, operands: Sequence[Any], names_tensor_attribute: bool = False) -> None:
        """A symbol is not told of an `is`. Torch and the standard library are taken not to use that on numbers."""
        if names_tensor_attribute and not any(type(x) in (int, float) for x in operands):
            return
        if all(x is MISSING or type(x) in (int, float, _TorchResult) for x in operands):
            self.compares_numbers_by_identity = True

    def truth(self, operand: Any) -> None:
        if type(operand) in CONTAINERS:
            self._attributes.open_dict(operand)
            self._containers.read_truth(operand)
            self._reach.settle()

    def call(self, callee: Any, positional: Sequence[Any], keywords: Sequence[Any], author: Author) -> Any:
        if callee is _TAKES_HOOK:  # nothing is done with the hook until a backward pass
            return MISSING
        function, bound = lookup.python_function(callee)
        if function is not None and file_author(function.__code__.co_filename) is not Author.TGRAD:
            # The callee's own frame is followed, but not the tuple and dict that take its extra arguments.
            code = function.__code__
            self.escape(positional[max(code.co_argcount - bound, 0) :])
            if code.co_flags & inspect.CO_VARKEYWORDS:
                self.escape(keywords)
            return ResultOf(code)
        self.escape(keywords)
        if keywords or not positional:
            return self._opaque_call(callee, [*positional, *keywords], is_complete=not keywords)
        return self._builtin_call(callee, positional, author)

    def _builtin_call(self, callee: Any, arguments: Sequence[Any], author: Author) -> Any:
        first, *rest = arguments
        kind = type(callee)
        if callee is len and type(first) in CONTAINERS:
            self._attributes.open_dict(first)
            self._containers.read_length(first)
            self._reach.settle()
            return len(first)
        if callee is type and not rest:
            return MISSING if first is MISSING or type(first) is _TorchResult else type(first)
        if callee is operator.is_ or callee is operator.is_not:
            self.identity(arguments)
        if callee is isinstance:
            self.escape(rest)
            return MISSING
        appends = kind is BuiltinFunctionType and (type(callee.__self__), callee.__name__) in _APPENDS
        if appends and self._containers.append(callee.__self__):
            return self.escape(arguments)
        if kind is BuiltinFunctionType and callee.__name__ == "get" and type(callee.__self__) in DICTS:
            self.escape(arguments)
            return self._item(callee.__self__, first, author)
        if kind in (MethodWrapperType, WrapperDescriptorType) and callee.__name__ == "__getattribute__":
            owner, name = (callee.__self__, first) if kind is MethodWrapperType else (first, arguments[-1])
            is_ordinary = vars(callee.__objclass__)["__getattribute__"] in lookup.ORDINARY_LOOKUPS
            if is_ordinary and owner is not MISSING and type(owner) is not _TorchResult and type(name) is str:
                self.escape([owner])
                value = self._ordinary_attribute(owner, name, author)
                self._reach.settle()
                return value
        return self._opaque_call(callee, arguments, is_complete=True)

    def _opaque_call(self, callee: Any, arguments: Sequence[Any], is_complete: bool) -> Any:
        self.escape([callee, *arguments])
        owner = callee.__self__ if type(callee) is BuiltinFunctionType else MISSING
        if callee is _TENSOR_METHOD or type(owner) in TENSORS or _is_torch_operator(callee):
            return TORCH_RESULT
        if type(owner) is str or any(callee is each for each in _CONVERSIONS):
            is_plain = is_complete and all(type(argument) in SCALARS for argument in arguments)
            return evaluate(callee, arguments) if is_plain else MISSING
        if type(owner) not in CONTAINERS and not any(callee is each for each in _LOOKUPS):
            for argument in arguments:
                if type(argument) is str and argument.isidentifier():  # C code may look up an attribute by it
                    self._attributes.read_anywhere(argument, by_user=False)
                    self._attributes.assigned.add(argument)
                    self._reach.settle()
        return MISSING

    def _item(self, container: Any, key: Any, author: Author) -> Any:
        self._attributes.read_in_dict(container, key, author)
        value = self._containers.read_item(container, key)
        self._reach.settle()
        return value

    def _ordinary_attribute(self, owner: Any, name: str, author: Author) -> Any:
        value = lookup.ordinary_attribute(owner, name)
        self._attributes.read(owner, name, author, whole=value is MISSING)
        classes = type(owner).__mro__
        if value is MISSING and class_member(classes, "__getattr__") is lookup.MODULE_GETATTR:
            return lookup.module_member(owner, name) if class_member(classes, name) is MISSING else MISSING
        return value


def _is_torch_operator(callee: Any) -> bool:
    """Whether it is a function such as `torch.cat`, which is also an ATen op."""
    return type(callee) is BuiltinFunctionType and callee.__qualname__.startswith("_VariableFunctionsClass.")


def evaluate(function: Any, operands: Sequence[Any]) -> Any:
    """The result of a pure function of plain values. Any error is left for the real operation to raise."""
    if any(operand is MISSING for operand in operands):
        return MISSING
    try:
        return function(*operands)
    except Exception:
        return MISSING
