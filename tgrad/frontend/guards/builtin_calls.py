"""Guards what a call into C reads, and raises Unsupported if a trace cannot stand in for it."""

from __future__ import annotations

from types import BuiltinFunctionType, FrameType, MethodDescriptorType
from typing import Any

from tgrad.errors import Unsupported
from tgrad.frontend.guards import calls, identity
from tgrad.frontend.guards.bytecode import Author, file_author
from tgrad.frontend.guards.calls import Effect
from tgrad.frontend.guards.lookup import has_ordinary_lookup, has_python_lookup
from tgrad.frontend.guards.machinery import is_checkpointing
from tgrad.frontend.guards.reach import Reach
from tgrad.frontend.guards.reads import TORCH_RESULT, Reads
from tgrad.frontend.guards.settings import Settings
from tgrad.frontend.guards.shadow import shadow_of
from tgrad.frontend.guards.uses import Operand, call_arguments, is_only_a_key
from tgrad.frontend.guards.values import MISSING, TRACKED_BY_OWNER, resolve


class BuiltinCalls:
    def __init__(self, reach: Reach, reads: Reads, settings: Settings, own_name: object) -> None:
        self._reach = reach
        self._reads = reads
        self._settings = settings
        self._own_name = own_name  # of the jitted function, which may itself be a builtin

    def on_call(self, frame: FrameType, function: Any, may_print: bool) -> None:
        caller = frame
        while (author := file_author(caller.f_code.co_filename)) is Author.STDLIB and caller.f_back is not None:
            caller = caller.f_back
        if author is Author.TGRAD and function.__name__ != self._own_name:
            return
        effect, label = calls.classify(function)
        if effect is Effect.PURE:
            return
        if effect is Effect.LOOKUP:
            self._on_lookup(frame, function)
        elif effect is Effect.ADDRESS:
            self._on_address(frame, function)
        elif effect is Effect.GETTER:
            if function not in calls.MODES.values():
                self._settings.getters[f"{label}()"] = function
        elif effect is Effect.AUTOCAST:
            self._settings.read_autocast(function.__name__, _arguments(frame))
        elif effect is Effect.ATTENTION:
            self._settings.getters |= calls.ATTENTION
        elif not (is_checkpointing(caller) or (function is print and may_print)):
            raise Unsupported(f"it calls {label}(), which tgrad cannot follow")

    def _on_address(self, frame: FrameType, function: Any) -> None:
        """An address that is only a key is covered by the guard's test for stored ones. Any other use pins it."""
        code = frame.f_code
        if file_author(code.co_filename) is not Author.USER or code.co_name == "__hash__":
            return
        if function is id and is_only_a_key(code, frame.f_lasti):
            return
        obj, *_ = (*_arguments(frame), MISSING)
        if obj is MISSING:
            raise Unsupported(f"it computes with the {function.__name__}() of an object that tgrad cannot identify")
        self._reach.pinned.update([id(obj)] if function is id else identity.ids_in_key(obj))

    def _on_lookup(self, frame: FrameType, function: Any) -> None:
        """Guards what `getattr` or one of its kin is about to read."""
        if function.__name__.startswith("__"):  # copy and pickle
            return self._reach.attributes.open(function.__self__)
        if function is globals:
            return self._reach.attributes.open(frame.f_globals)
        by_user = file_author(frame.f_code.co_filename) is Author.USER
        obj, name, *_ = _arguments(frame) + [MISSING] * 2
        if type(name) is str and name != "__dict__":
            if function in (setattr, delattr):
                self._reach.attributes.assigned.add(name)
            if by_user:
                self._reach.add_tensor_facts({name})
                if name in TRACKED_BY_OWNER:
                    self._reach.attributes.native.read(obj, name)
                if function is setattr and name == "data":
                    raise Unsupported("it assigns to Tensor.data")
            if has_ordinary_lookup(obj):
                author = file_author(frame.f_code.co_filename)
                self._reach.attributes.read(obj, name, author, whole=function is getattr)
            elif not has_python_lookup(obj) or function not in (getattr, hasattr):
                self._reach.attributes.add_names([name], by_user)
        elif obj is not MISSING:
            self._reach.attributes.open(obj)
        else:
            self._reads.any_attribute(frame, MISSING)


def _arguments(frame: FrameType) -> list[Any]:
    """The arguments of the call that a frame is making, with MISSING for those that are unknown."""
    shadow = shadow_of(frame)
    if shadow is not None and (known := shadow.arguments_of_call()) is not None:
        return [MISSING if each is TORCH_RESULT else each for each in known]
    return [value_of(operand, frame) for operand in call_arguments(frame.f_code, frame.f_lasti)]


def value_of(operand: Operand, frame: FrameType) -> object:
    return operand if isinstance(operand, str) else resolve(operand, frame)


def check_callback(builtin: str, function: object) -> None:
    """No hook sees a call from C to C."""
    if type(function) in (BuiltinFunctionType, MethodDescriptorType):
        effect, label = calls.classify(function)
        is_ordered_by_address = effect is Effect.ADDRESS and builtin != "map"
        if effect is Effect.IMPURE or is_ordered_by_address:
            raise Unsupported(f"it hands {label}() to {builtin}(), whose calls tgrad cannot see")


def check_tensor_method(method: Any) -> None:
    """`Tensor.tolist` may be handed to `map`, whose calls no hook sees."""
    if label := calls.impure_label(method):
        raise Unsupported(f"it calls {label}(), which tgrad cannot follow")
