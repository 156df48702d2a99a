"""The profile hook that watches one call and makes its guard."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch.utils.checkpoint
import torch.utils.weak

from tgrad.errors import Unsupported
from tgrad.frontend.guards import calls, identity
from tgrad.frontend.guards.bytecode import Names, Origin, file_origin, names_in, user_line
from tgrad.frontend.guards.callables import argument_names, definition_of
from tgrad.frontend.guards.calls import Effect
from tgrad.frontend.guards.guard import Guard
from tgrad.frontend.guards.script import Script
from tgrad.frontend.guards.hooks import Hook, Hooks, Installed
from tgrad.frontend.guards.reads import TORCH_RESULT, Reads
from tgrad.frontend.guards.lookup import MODULE_GETATTR, has_ordinary_lookup, has_python_lookup
from tgrad.frontend.guards.shadow import Instruction, LostTrack, ShadowFrame, can_follow, decode, shadow_of
from tgrad.frontend.guards.reach import Reach
from tgrad.frontend.guards.uses import Operand, call_arguments, is_only_a_key, uses_in
from tgrad.frontend.guards.values import MISSING, TRACKED_BY_OWNER, holds_tensors, is_value, printed_by_c, resolve
from tgrad.torch_private import NOT_IN_ANY_AUTOCAST, is_any_autocast_enabled

# Python functions whose effects a trace would lose.
_REFUSED = {
    id(inspect.unwrap(function).__code__): cause
    for function, cause in (
        (torch.autograd.backward, "it calls backward()"),
        (torch.Tensor.register_hook, "it calls Tensor.register_hook()"),
        (torch.Tensor.register_post_accumulate_grad_hook, "it calls Tensor.register_post_accumulate_grad_hook()"),
        (torch.manual_seed, "it calls torch.manual_seed()"),
        (logging.Logger.findCaller, "it writes to a log"),
        (type(os.environ).__iter__, "it reads all of os.environ"),
        (type(os.environ).__len__, "it reads all of os.environ"),
        (type(os.environ).__repr__, "it reads all of os.environ"),
    )
}
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_READS_SIGNATURE = inspect.signature.__code__
_WRITES_LOG = logging.Logger.findCaller.__code__
_READS_LOG_LEVEL = logging.Logger.isEnabledFor.__code__
_GETS_LOG_LEVEL = logging.Logger.getEffectiveLevel.__code__
# Torch fills in tables of its own when these first run.
_LAZY_LOOKUPS = {
    *(id(type(x).__getattr__.__code__) for x in (torch.ops, torch.ops.aten, torch.ops.aten.add)),
    id(torch.utils.checkpoint.DefaultDeviceType.get_device_type.__code__),
}
_UNWATCHED_FILES = (
    warnings.WarningMessage.__init__.__code__.co_filename,  # since Python 3.14, not that of `warnings` itself
    "<frozen importlib",
    os.path.join(torch.__path__[0], "_library", "simple_reg"),
)
# Caches for `copy` and for vmap, and the stacks that anomaly detection keeps.
_UNWATCHED_FUNCTIONS = ("__del__", "_slotnames", "lazy_load_decompositions", "format_stack")
# These read a tensor's .grad or .grad_fn only to keep autograd's own books.
_AUTOGRAD_FILES = tuple(os.path.join(torch.__path__[0], part) for part in ("autograd", "_", "utils", "overrides"))


class Watcher:
    """Finds what one call of `fn` depends on besides the values in its tensors, and what it does besides return."""

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_frame: Hook | None = None) -> None:
        self.problem: Unsupported | None = None
        self._fn = fn
        self._is_stopped = False
        self.on_frame = on_frame
        self._frame: FrameType | None = None  # of the event being handled
        self._unwatched: FrameType | None = None  # a frame to ignore until it returns, with all that it calls
        self._filling: FrameType | None = None  # of a function under lru_cache, whose body the next call will not run
        self._filled: str | None = None  # the name of one that may have set something up
        self._entered: dict[tuple[int, int], tuple[CodeType, dict[int, Instruction] | None]] = {}
        self._scanned: set[tuple[int, int]] = set()  # the code that has run without being followed
        self._lost_track = False
        self._hooks = Hooks()
        self._imports: set[str] = set()  # modules that user code asks for, until they are loaded
        self._state = {name: get() for name, get in calls.SETTINGS.items()}
        self._any_autocast = is_any_autocast_enabled()
        # The device types whose autocast is guarded in full. For the rest, a guard tests only that it is off.
        self._autocast_devices = set(filter(torch.is_autocast_enabled, calls.AUTOCAST_DEVICES))
        if self._autocast_devices:
            self._autocast_devices |= calls.USUAL_DEVICES
        self._getters: calls.Getters = {}  # other state that the call read

        names = argument_names(fn, len(args))
        self._argument_tests = _test_arguments(args, kwargs, names)
        self._reach = reach = Reach()
        reach.add_arguments(args, names)
        reach.add_keywords(kwargs)
        reach.add("fn", fn, fn.__name__ if type(fn) is FunctionType else "self")
        self._settle()
        self._reads = Reads(reach)
        self._reads.call(fn, args, list(kwargs.values()), Origin.USER)
        self._settle()

    def watching(self) -> AbstractContextManager[None]:
        """Watches the code that runs in this thread. May be entered more than once."""
        return Installed(self._hooks, self._hook, self._refuse)

    def stop(self) -> None:
        """Lets the rest of a call that cannot be compiled run at full speed."""
        self._is_stopped = True
        sys.setprofile(None)
        self._hooks.release_trace_hook()

    def reach(self, obj: object) -> None:
        """Guards the state of an object that the call uses without a path from `fn` or its arguments."""
        with Installed(self._hooks, None, self._refuse):
            self._reach.add_constant(obj, getattr(obj, "__name__", type(obj).__name__))
            self._settle()

    def guard_gradient_hooks(self, tensor: torch.Tensor) -> None:
        """An `autograd.grad` inside the call runs the hooks of the known tensor that it differentiates by."""
        self._reach.add_gradient_hooks(tensor)
        if tensor.retains_grad:
            self._refuse(f"it differentiates by `{self.name_of(tensor)}`, which retains its gradient")

    def pin_addresses_in(self, values: Iterable[object]) -> None:
        """Guards the identity of the objects whose ids or default reprs are among `values`."""
        self._reach.pinned |= identity.addresses_in(values)

    def knows(self, obj: object) -> bool:
        """Whether `obj` is from before the call, and a guard can fetch its counterpart on a later one."""
        return id(obj) in self._reach.nodes

    def name_of(self, obj: object) -> str:
        return self._reach.nodes[id(obj)].name

    def tensors(self) -> list[torch.Tensor]:
        return [node.obj for node in self._reach.tensors]

    def side_effect(self) -> Unsupported | None:
        """Something from before the call that the call changed."""
        changed = next((name for name, get in calls.SETTINGS.items() if get() != self._state[name]), None)
        if changed is None and (path := self._reach.changed()) is not None:
            changed = f"`{path}`"
        if changed is None and self._filled is not None:
            changed = f"the cache of `{self._filled}`"
        if changed is None and self._lost_track:
            return Unsupported("another thread or a debugger disturbed its trace", definition_of(self._fn))
        return None if changed is None else Unsupported(f"it changes {changed}", definition_of(self._fn))

    def guard(self, wanted: Sequence[object], *, with_modes: bool = True) -> Guard:
        """A guard for calls like this one, which fetches their counterparts of the known objects in `wanted`."""
        script = self._reach.finished_script()
        if with_modes:
            self._test_modes(script)
        for name, get in self._getters.items():
            try:
                # Read after the call, so that a setting which it changes and puts back has its outside value.
                value = self._state[name] if name in self._state else get()
            except Exception:
                continue  # it takes arguments, so it is no getter
            if is_value(value):
                script.test_value(f"{script.constant(get)}()", value, name)
        return Guard(script, [self._reach.nodes[id(obj)].var for obj in wanted])

    def argument_guard(self) -> Guard:
        """A guard on torch's modes and the arguments' types and tensor metadata alone."""
        script = Script(self._argument_tests.lines, self._argument_tests.constants)
        self._test_modes(script)
        return Guard(script, [])

    def _test_modes(self, script: Script) -> None:
        modes = calls.MODES | calls.autocast_getters(self._autocast_devices)
        for name, get in modes.items():
            script.test_value(f"{script.constant(get)}()", self._state[name], name)
        script.test_value(f"{script.constant(is_any_autocast_enabled)}()", self._any_autocast, "autocast")
        for device in sorted((calls.USUAL_DEVICES & NOT_IN_ANY_AUTOCAST) - self._autocast_devices):
            is_enabled = script.constant(torch.is_autocast_enabled)
            script.test_value(f"{is_enabled}({device!r})", False, f"autocast on {device}")

    def _settle(self) -> None:
        self._reach.settle()
        if self._reach.problems:
            self._refuse(self._reach.problems[0])

    def _refuse(self, cause: str, where: str | None = None) -> None:
        if self.problem is None and not self._is_stopped:
            self.problem = Unsupported(
                cause, where or (user_line(self._frame) if self._frame else definition_of(self._fn))
            )

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        self._frame = frame
        try:
            if self.on_frame is not None:
                self.on_frame(frame, event, arg)
            if self._unwatched is not None:
                if event == "return" and frame is self._unwatched:
                    self._unwatched = None
                    if "importlib" in frame.f_code.co_filename:
                        self._reach.attributes.notice_imports()
                        self._reach_imports()
            elif event == "call":
                self._on_call(frame)
            elif event == "c_call":
                self._on_c_call(frame, arg)
            elif event == "return":
                self._on_return(frame, arg)
            else:
                return
            self._settle()
        except Exception as error:  # raised here, it would surface in the user's code
            self._on_error(error)
        finally:
            self._frame = None

    def _on_error(self, error: Exception) -> None:
        if isinstance(error, LostTrack):
            self._lost_track = Hooks.is_unreliable = True
        elif isinstance(error, Unsupported):
            self._refuse(error.cause, error.where)
        else:
            self._refuse(f"tgrad could not follow its Python state ({type(error).__name__}: {error})")

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        origin = file_origin(code.co_filename)
        if origin is Origin.TGRAD:
            return
        if self._skips(frame):
            return self._reads.escape(frame.f_locals.values() if code.co_flags & inspect.CO_OPTIMIZED else ())
        key = (id(code), id(frame.f_globals))
        if key not in self._entered:
            self._entered[key] = (code, decode(code) if can_follow(code) else None)
            self._on_new_code(frame, origin, names_in(code))
            self._settle()
        if code.co_name == "__getattr__" and code.co_argcount == 2:
            self._on_getattr(frame, origin)
        program = self._entered[key][1]
        if code is MODULE_GETATTR.__code__:
            pass
        elif program is not None and self._hooks.show_instructions():
            ShadowFrame(frame, program, origin, self._reads, self._on_error)
        else:
            self._assume_all_runs(frame, origin, is_first=key not in self._scanned)
            self._scanned.add(key)
        if code is _READS_SIGNATURE:
            self._reach.settle()
            for attribute in ("__defaults__", "__kwdefaults__"):
                self._reach.attributes.read_native(frame.f_locals["obj"], attribute)
        if origin is Origin.USER:
            if self._filling is None and self._reach.is_cached(frame):
                self._filling = frame
            self._follow_uses(frame)

    def _on_getattr(self, frame: FrameType, origin: Origin) -> None:
        """`__getattr__` runs because an attribute is absent, whoever asked for it."""
        owner, name = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
        if type(name) is str:
            self._reach.attributes.read(owner, name, origin, whole=False)
            if frame.f_code is MODULE_GETATTR.__code__ and isinstance(owner, torch.nn.Module):
                self._reads.module_member(owner, name)

    def _assume_all_runs(self, frame: FrameType, origin: Origin, is_first: bool) -> None:
        """Guards all that a frame could read, when its instructions cannot be followed."""
        code, attributes = frame.f_code, self._reach.attributes
        names, by_user = names_in(code), origin is Origin.USER
        if is_first:
            attributes.add_names(names.attributes, by_user)
            attributes.add_names(names.strings, by_user=False)
            for chain in () if origin is Origin.STDLIB else names.globals:
                attributes.add_chain(frame.f_globals, frame.f_builtins, chain, by_user)
            if not {"f_locals", "cell_contents"}.isdisjoint(names.attributes):
                self._reach.containers.read_all()
        self._reach.settle()
        if self._reach.containers.partial:
            self._reads.escape(list(frame.f_locals.values()))
        for opened in names.opened if by_user else ():
            attributes.open(resolve(opened, frame))
        for owner, attribute in uses_in(code).asked_for_names if by_user else ():
            attributes.read_native(resolve(owner, frame), attribute)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        code = frame.f_code
        if file_origin(code.co_filename) is Origin.USER:
            self._follow_uses(frame)  # again, now that its local variables are set
        if id(code) in self._reach.cached_code:
            self._on_cached_result(frame, result)
        elif code is importlib.import_module.__code__:
            self._reach.add_constant(result, frame.f_locals["name"])

    def _follow_uses(self, frame: FrameType) -> None:
        uses = uses_in(frame.f_code)
        for chain in uses.read_whole:
            for obj in printed_by_c(resolve(chain, frame)):
                self._reach.settle()
                self._reach.attributes.open(obj)
        for builtin, chain in uses.called_from_c:
            self._on_handed_over(builtin, resolve(chain, frame))
        for key in uses.module_keys:
            if key is None:
                self._refuse("it looks in sys.modules under a name that it computes")
            elif type(name := _value_of(key, frame)) is str:
                self._imports.add(name)
                self._reach_imports()

    def _on_handed_over(self, builtin: str, function: object) -> None:
        """No hook sees a call from C to C."""
        if type(function) in (BuiltinFunctionType, MethodDescriptorType):
            verdict, label = calls.classify(function)
            is_ordered_by_address = verdict is Effect.ADDRESS and builtin != "map"
            if verdict is Effect.IMPURE or is_ordered_by_address:
                self._refuse(f"it hands {label}() to {builtin}(), whose calls tgrad cannot see")

    def _on_cached_result(self, frame: FrameType, result: Any) -> None:
        """Later calls get a cached tensor as it then is, so this call's way of making it does not stand for them."""
        if frame is self._filling:
            self._filling = None
            if holds_tensors(result) or self.problem is not None:
                self._filled = frame.f_code.co_name
        if not holds_tensors(result):
            self._reach.add_result(result, f"{frame.f_code.co_name}()")

    def _on_new_code(self, frame: FrameType, origin: Origin, names: Names) -> None:
        code, reach = frame.f_code, self._reach
        if id(code) in _REFUSED:
            self._refuse(_REFUSED[id(code)])
        reach.enter(code)
        for name in sorted(names.read_by_c):
            reach.attributes.read_anywhere(name, by_user=False)
        caller = shadow_of(frame.f_back)
        if code.co_name.startswith("__") or caller is None or not caller.awaits(code):
            reach.attributes.add_method_name(code.co_name)
        if origin is Origin.STDLIB:
            return
        if origin is Origin.TORCH:
            if not code.co_filename.startswith(_AUTOGRAD_FILES):
                reach.add_tensor_facts(names.attributes & {"grad"})
            return

        if names.reads_any_attribute:
            reach.attributes.open(MISSING)
        reach.add_tensor_facts(names.attributes | uses_in(code).tensor_facts)
        if "datetime64" in code.co_names and not names.strings.isdisjoint(("now", "today")):
            self._refuse("it reads the clock through numpy.datetime64")
        if names.assigns_data is not None:
            self._refuse("it assigns to Tensor.data", f"{code.co_filename}:{names.assigns_data}")
        package = frame.f_globals.get("__package__")
        self._imports |= {importlib.util.resolve_name(n, package) for n in names.imports if package or n[0] != "."}
        for chain in names.globals:
            if chain[-2:-1] == ("Tensor",):
                self._on_tensor_method(getattr(torch.Tensor, chain[-1], None))
            elif chain[:2] == ("sys", "modules"):
                self._imports |= names.strings | {str(frame.f_globals.get("__name__"))}
        self._reach_imports()

    def _on_tensor_method(self, method: Any) -> None:
        """`Tensor.tolist` may be handed to `map`, whose calls no hook sees."""
        if type(method) is MethodDescriptorType and (found := calls.classify(method))[0] is Effect.IMPURE:
            self._refuse(f"it calls {found[1]}(), which tgrad cannot follow")

    def _skips(self, frame: FrameType) -> bool:
        """Whether the frame is machinery whose inner workings do not matter. If so, ignores it until it returns."""
        code = frame.f_code
        if code is _READS_ENVIRONMENT:
            environment, key = frame.f_locals["self"], frame.f_locals["key"]
            self._getters[f"os.environ[{key!r}]"] = functools.partial(environment.get, key)
        elif code is _READS_LOG_LEVEL:
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self._getters[f"logging at level {level} to {logger.name}"] = functools.partial(logger.isEnabledFor, level)
        elif code is _GETS_LOG_LEVEL:
            logger = frame.f_locals["self"]
            self._getters[f"the level of the logger {logger.name}"] = logger.getEffectiveLevel
        elif code is _WRITES_LOG and self._filling is not None:  # as in `warning_once`
            frame = frame.f_back or frame
        elif code is torch.nn.Module.__init__.__code__:  # it names every attribute that modules have
            if self.knows(frame.f_locals["self"]):
                return False
        elif not _is_machinery(code):
            return False
        self._unwatched = frame
        return True

    def _reach_imports(self) -> None:
        for name in [name for name in self._imports if name in sys.modules]:
            self._imports.remove(name)
            for module in (name, name.partition(".")[0]):
                self._reach.add_constant(sys.modules.get(module), module)

    def _on_c_call(self, frame: FrameType, function: Any) -> None:
        caller = frame
        while file_origin(caller.f_code.co_filename) is Origin.STDLIB and caller.f_back is not None:
            caller = caller.f_back
        is_ours = file_origin(caller.f_code.co_filename) is Origin.TGRAD
        if is_ours and function.__name__ != getattr(self._fn, "__name__", None):
            return
        verdict, label = calls.classify(function)
        if verdict is Effect.PURE:
            return
        if verdict is Effect.LOOKUP:
            self._on_lookup(frame, function)
        elif verdict is Effect.ADDRESS:
            self._on_address(frame, function)
        elif verdict is Effect.GETTER:
            if function not in calls.MODES.values():
                self._getters[f"{label}()"] = function
        elif verdict is Effect.AUTOCAST:
            self._on_autocast(frame, function.__name__)
        elif verdict is Effect.ATTENTION:
            self._getters |= calls.ATTENTION
        elif not (_is_checkpointing(caller) or (function is print and self._filling is not None)):
            self._refuse(f"it calls {label}(), which tgrad cannot follow")

    def _on_address(self, frame: FrameType, function: Any) -> None:
        """An address that is only a key is covered by the guard's test for stored ones. Any other use pins it."""
        code = frame.f_code
        if file_origin(code.co_filename) is not Origin.USER or code.co_name == "__hash__":
            return
        if function is id and is_only_a_key(code, frame.f_lasti):
            return
        obj, *_ = (*_arguments(frame), MISSING)
        if obj is MISSING:
            self._refuse(f"it computes with the {function.__name__}() of an object that tgrad cannot identify")
        self._reach.pinned.update([id(obj)] if function is id else identity.ids_in_key(obj))

    def _on_autocast(self, frame: FrameType, name: str) -> None:
        self._autocast_devices |= calls.USUAL_DEVICES | set(name.split("_"))  # as in `is_autocast_xla_enabled`
        if name in ("is_autocast_enabled", "get_autocast_dtype"):
            for device in _arguments(frame):
                self._autocast_devices |= {device} if type(device) is str else calls.AUTOCAST_DEVICES

    def _on_lookup(self, frame: FrameType, function: Any) -> None:
        """Guards what `getattr` or one of its kin is about to read."""
        if function.__name__.startswith("__"):  # copy and pickle
            return self._reach.attributes.open(function.__self__)
        if function is globals:
            return self._reach.attributes.open(frame.f_globals)
        by_user = file_origin(frame.f_code.co_filename) is Origin.USER
        obj, name, *_ = (*_arguments(frame), MISSING, MISSING)
        if type(name) is str and name != "__dict__":
            if by_user:
                self._reach.add_tensor_facts({name})
                if name in TRACKED_BY_OWNER:
                    self._reach.attributes.read_native(obj, name)
                if function is setattr and name == "data":
                    self._refuse("it assigns to Tensor.data")
            if has_ordinary_lookup(obj):
                origin = file_origin(frame.f_code.co_filename)
                self._reach.attributes.read(obj, name, origin, whole=function is getattr)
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
    return [_value_of(operand, frame) for operand in call_arguments(frame.f_code, frame.f_lasti)]


def _value_of(operand: Operand, frame: FrameType) -> object:
    return operand if isinstance(operand, str) else resolve(operand, frame)


def _is_machinery(code: CodeType) -> bool:
    if id(code) in _LAZY_LOOKUPS or (code.co_name == "remove" and code.co_filename == torch.utils.weak.__file__):
        return True
    return code.co_name in _UNWATCHED_FUNCTIONS or code.co_filename.startswith(_UNWATCHED_FILES)


def _is_checkpointing(frame: FrameType | None) -> bool:
    """Checkpointing saves and restores the generators, and draws unique ids, to no effect outside itself."""
    while frame is not None and file_origin(frame.f_code.co_filename) is not Origin.USER:
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            return True
        if frame.f_code.co_filename.startswith(os.path.join(torch.__path__[0], "nn")):
            break
        frame = frame.f_back
    return False


def _test_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], names: list[str]) -> Script:
    script = Script()
    script.test_length("args", len(args), "args")
    script.compare("(*kwargs,)", "==", tuple(kwargs), "the keyword arguments")
    for holder, key, arg in [("args", *pair) for pair in enumerate(args)] + [("kwargs", *p) for p in kwargs.items()]:
        name = names[key] if isinstance(key, int) else key
        script.assign("arg", f"{holder}[{key!r}]", name)
        script.compare("type(arg)", "is", type(arg), f"type({name})")
        if isinstance(arg, torch.Tensor):
            script.test_tensor("arg", arg, name)
    return script
