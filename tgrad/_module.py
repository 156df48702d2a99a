"""A jitted module: it shares the original's state and has a compiled `forward`."""

from __future__ import annotations

import abc
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tgrad import torch_private
from tgrad.runtime.function import JitFunction, Options, name_of

_SLOTS = ("_tgrad_original", "_tgrad_function", "_tgrad_assigned")
_set_class = vars(object)["__class__"].__set__


class _Forward:
    """On the class, the plain function, for tracers and `inspect` to read. On an instance, the compiled method."""

    def __get__(self, module: JitModule | None, owner: Any) -> Any:
        if module is None:
            return super(JitModule, owner).forward  # type: ignore[misc]
        assigned = module._tgrad_assigned
        return _compiled_forward(module) if assigned is None else assigned

    def __set__(self, module: JitModule, forward: Any) -> None:
        if forward == _compiled_forward(module):  # a library has put back what it found
            forward = None
        elif _is_unwrapped_forward(module, forward):
            module._tgrad_original.forward = MethodType(forward.__func__, module._tgrad_original)
            forward = None
        object.__setattr__(module, "_tgrad_assigned", forward)

    def __delete__(self, module: JitModule) -> None:
        if module._tgrad_assigned is None:
            del module._tgrad_original.forward
        object.__setattr__(module, "_tgrad_assigned", None)


def _compiled_forward(module: JitModule) -> Callable[..., Any]:
    """The original's `forward` as it is now, compiled."""
    plain = module._tgrad_original.forward
    if is_dynamo_compiling():
        return _forward_under_dynamo(module, plain)
    function: JitFunction = module._tgrad_function
    if type(plain) is not MethodType:
        return function if function.__wrapped__ is plain else _follow(module, plain)
    if function.__wrapped__ is not plain.__func__:
        function = _follow(module, plain.__func__)
    return MethodType(function, plain.__self__)


def _forward_under_dynamo(module: JitModule, plain: Callable[..., Any]) -> Callable[..., Any]:
    """Does not read the JitFunction: torch 2.11 would take it for a method."""
    if not torch_private.dynamo_needs_one_graph():
        return functools.partial(_forward_after_graph_break, module)
    # Dynamo names submodules by its path to them, which should not lead through the original.
    if type(plain) is MethodType and plain.__self__ is module._tgrad_original:
        return functools.partial(plain.__func__, module)
    return plain


@torch_private.outside_dynamo
def _forward_after_graph_break(module: JitModule, /, *args: Any, **kwargs: Any) -> Any:
    return _compiled_forward(module)(*args, **kwargs)


def _follow(module: JitModule, plain: Callable[..., Any]) -> JitFunction:
    """The original has another `forward`. Whoever holds the old JitFunction keeps the old code."""
    old, new = module._tgrad_function, object.__new__(JitFunction)
    vars(new).update(vars(old))
    for name in JitFunction.__slots__:  # the counters carry over, and so do the traces, whose guards test the code
        setattr(new, name, getattr(old, name))
    functools.update_wrapper(new, plain, updated=())
    object.__setattr__(module, "_tgrad_function", new)
    return new


def _is_unwrapped_forward(module: JitModule, forward: Any) -> bool:
    """Whether a library has taken off its own wrappers of `forward` by following `__wrapped__`, and tgrad's too."""
    is_own_method = type(forward) is MethodType and forward.__self__ is module
    return is_own_method and any(forward.__func__ is inner for inner in _wrapped_by(module._tgrad_function))


def _wrapped_by(function: Any) -> Iterator[Any]:
    while (function := getattr(function, "__wrapped__", None)) is not None:
        yield function


class JitModule:
    """Mixed into a module's own class. The instance shares the original's `__dict__`, and so all of its state.

    Only an assigned `forward` is its own: that is usually a library's wrapper around the compiled one.
    """

    __slots__ = ()
    _tgrad_original: Any
    _tgrad_function: JitFunction
    _tgrad_assigned: Callable[..., Any] | None

    forward = _Forward()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """tgrad's subclass is not announced to its base, which might register it or wrap its `forward` again."""
        if JitModule not in cls.__bases__:
            super().__init_subclass__(**kwargs)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` makes a plain module."""
        return cls.__mro__[cls.__mro__.index(JitModule) + 1](*args, **kwargs)

    @property
    def __class__(self) -> type:
        """The original's, so that what parametrizations and FSDP derive from it or add to it reaches the original."""
        if JitModule not in type(self).__bases__ or torch_private.looks_up_for_dynamo(sys._getframe().f_back):
            return type(self)
        kind: type = self._tgrad_original.__class__
        return kind

    @__class__.setter
    def __class__(self, kind: type) -> None:
        if issubclass(kind, JitModule):  # derived from `type(self)`
            return _set_class(self, kind)  # type: ignore[no-any-return]
        self._tgrad_original.__class__ = kind
        own = next(each for each in type(self).__mro__ if JitModule in each.__bases__)
        own.__bases__ = (JitModule, kind)
        own.__name__, own.__qualname__, own.__module__ = kind.__name__, kind.__qualname__, kind.__module__
        _set_class(self, own)

    def __getattr__(self, name: str) -> Any:
        if is_dynamo_compiling():  # it recognises these paths only, and names submodules by them
            for table in torch_private.member_tables(self):
                if name in table:
                    return table[name]
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name in _SLOTS:
                raise
        return getattr(self._tgrad_original, name)  # it may be in a slot, or in a class that the original has taken

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("forward", "__class__"):
            setattr(self._tgrad_original, name, value)
        if name in ("forward", "__class__", "__dict__"):
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if name == "forward":
            object.__delattr__(self, name)
        else:
            delattr(self._tgrad_original, name)

    def __reduce_ex__(self, protocol: object) -> Any:
        arguments = self._tgrad_original, self._tgrad_function.options
        return jit_module, arguments, _forwards_of(self), None, None, _finish_copy

    def __copy__(self) -> torch.nn.Module:
        duplicate = jit_module(copy.copy(self._tgrad_original), self._tgrad_function.options)
        _finish_copy(duplicate, _Forwards(self._tgrad_assigned, []))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Module:
        original = copy.deepcopy(self._tgrad_original, memo)
        if id(self) not in memo:  # it is there if the module's state leads back to the module
            memo[id(self)] = jit_module(original, self._tgrad_function.options)
        duplicate: torch.nn.Module = memo[id(self)]
        _finish_copy(duplicate, copy.deepcopy(_forwards_of(self), memo))
        return duplicate

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        """nn.DataParallel makes new replicas on every call, so they share this module's traces."""
        original = self._tgrad_original._replicate_for_data_parallel()
        return _instance(type(self), original, self._tgrad_function, self._tgrad_assigned)


class _Forwards(NamedTuple):
    """What a copy of a jitted module needs besides a copy of the original."""

    assigned: Callable[..., Any] | None
    saved_as: list[str]  # the attributes in which a library keeps the compiled `forward`


def _forwards_of(module: JitModule) -> _Forwards:
    compiled = _compiled_forward(module)
    saved_as = [name for name, value in vars(module).items() if type(value) is type(compiled) and value == compiled]
    return _Forwards(module._tgrad_assigned, saved_as)


def _finish_copy(module: Any, forwards: _Forwards) -> None:
    state = vars(module._tgrad_original)  # in a cycle, the original may have got it after the jitted module was made
    object.__setattr__(module, "__dict__", state)
    object.__setattr__(module, "_tgrad_assigned", forwards.assigned)
    state.update({name: _compiled_forward(module) for name in forwards.saved_as})


def _recompile(module: JitModule) -> Any:
    """A GraphModule writes its new `forward` into `type(self)`, which must be the original's class."""
    return module._tgrad_original.recompile()


def _subclass(base: type) -> Any:
    namespace: dict[str, Any] = {"__slots__": _SLOTS, "__qualname__": base.__qualname__}
    namespace |= {"__module__": base.__module__, "__doc__": base.__doc__}
    if issubclass(base, torch.fx.GraphModule):
        namespace["recompile"] = _recompile
    # A metaclass's own code is not run, for the reason given in `__init_subclass__`. An ABC needs its caches, though.
    create: Any = abc.ABCMeta.__new__ if isinstance(base, abc.ABCMeta) else type.__new__
    return create(type(base), base.__name__, (JitModule, base), namespace)


def _instance(kind: type, original: Any, function: JitFunction, assigned: Any) -> torch.nn.Module:
    module: torch.nn.Module = object.__new__(kind)
    for name, value in zip(("__dict__", *_SLOTS), (vars(original), original, function, assigned), strict=True):
        object.__setattr__(module, name, value)
    return module


def _plain_class(module: Any) -> type:
    return _plain_class(module._tgrad_original) if isinstance(module, JitModule) else type(module)


def jit_module(module: torch.nn.Module, options: Options) -> torch.nn.Module:
    """Each jitted module has a class of its own, whose base changes when the original's class does."""
    plain = module.forward
    function = JitFunction(plain.__func__ if type(plain) is MethodType else plain, options)
    function.compiler.name = name_of(module)
    return _instance(_subclass(_plain_class(module)), module, function, None)


torch_private.skip_frames_in_dynamo(*vars(JitModule).values(), *vars(_Forward).values())
