"""The profile hook that watches one call and makes its guard."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
import torch.utils.weak

from tgrad.errors import Unsupported
from tgrad.frontend.guards import identity, machinery
from tgrad.frontend.guards.builtin_calls import BuiltinCalls, check_callback, check_tensor_method, value_of
from tgrad.frontend.guards.bytecode import Author, Mentions, file_author, mentions_in, own_line, user_line
from tgrad.frontend.guards.callables import argument_names, definition_of, unread_parameters
from tgrad.frontend.guards.changes import Change
from tgrad.frontend.guards.guard import Guard
from tgrad.frontend.guards.hooks import Hook, Hooks, Installed, Unwatched
from tgrad.frontend.guards.lookup import MODULE_GETATTR
from tgrad.frontend.guards.reach import Reach
from tgrad.frontend.guards.reads import Reads
from tgrad.frontend.guards.script import Script, argument_script
from tgrad.frontend.guards.settings import Settings
from tgrad.frontend.guards.shadow import (
    Instruction,
    LostTrack,
    ShadowFrame,
    can_follow,
    decode,
    keep_following,
    shadow_of,
)
from tgrad.frontend.guards.uses import uses_in
from tgrad.frontend.guards.values import MISSING, holds_tensors, printed_by_c, resolve
from tgrad.torch_private import has_accumulator_hooks


class Watcher:
    """Finds what one call of `fn` depends on besides the values in its tensors, and what it does besides return."""

    followed: Any = None  # a builtin that is being called, and whose effect `on_frame` has taken care of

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
        self._lost_track = False
        self._hooks = Hooks()
        self._imports: set[str] = set()  # modules that user code asks for, until they are loaded
        self._settings = Settings()
        self._printed: set[int] = set()  # the ids of the known objects that `_follow_uses` has searched

        names = argument_names(fn, len(args))
        self._argument_tests = argument_script(args, kwargs, names)
        self._reach = reach = Reach(unread_parameters(fn))
        self.reached_tensors, self.numbers, self.places = reach.tensors, reach.numbers, reach.places
        reach.add_arguments(args, names)
        reach.add_keywords(kwargs)
        reach.add("fn", fn, fn.__name__ if type(fn) is FunctionType else "self")
        self._settle()
        self._reads = Reads(reach)
        self._builtin_calls = BuiltinCalls(reach, self._reads, self._settings, getattr(fn, "__name__", None))
        self._reads.call(fn, args, list(kwargs.values()), Author.USER)
        self._settle()

    @property
    def compares_numbers_by_identity(self) -> bool:
        return self._reads.compares_numbers_by_identity

    def watching(self) -> Installed:
        """Watches the code that runs in this thread. May be entered more than once."""
        return Installed(self._hooks, self._hook, self._refuse)

    def stop(self) -> None:
        """Lets the rest of a call that cannot be compiled run at full speed."""
        self._is_stopped = True
        sys.setprofile(None)
        self._hooks.release_trace_hook()

    def reach(self, obj: object) -> None:
        """Guards the state of an object that the call uses without a path from `fn` or its arguments."""
        with Unwatched():
            self._reach.add_constant(obj, getattr(obj, "__name__", type(obj).__name__))
            self._settle()

    def guard_gradient_hooks(self, tensor: torch.Tensor) -> None:
        """An `autograd.grad` inside the call runs the hooks of the known tensor that it differentiates by."""
        self._reach.add_gradient_hooks(tensor)
        if tensor.retains_grad:
            self._refuse(f"it differentiates by `{self.name_of(tensor)}`, which retains its gradient")

    def guard_accumulation(self, leaves: Iterable[torch.Tensor]) -> None:
        """A `backward()` inside the call is about to set or add to the `.grad` of these known tensors."""
        self._reach.add_tensor_facts({"grad"})
        for leaf in leaves:
            self._reach.add_leaf(leaf)
            if has_accumulator_hooks(leaf):
                self._refuse(f"its backward() runs a hook on the node that accumulates `{self.name_of(leaf)}.grad`")
        self._settle()

    def skip(self, frame: FrameType | None) -> None:
        """Ignores a frame that is being entered, with all that it calls."""
        self._unwatched = frame

    def guard_setting(self, name: str, get: Callable[[], object]) -> None:
        self._settings.getters[name] = get

    def is_constant(self, obj: object) -> bool:
        """Whether the guard holds on to this very object."""
        return any(obj is constant for constant in self._reach.script.constants.values())

    def on_c_event(self, event: str, function: Any) -> None:
        self._reach.containers.on_c_event(event, function)

    def pin_addresses_in(self, values: Iterable[object]) -> None:
        """Guards the identity of the objects whose ids or default reprs are among `values`."""
        self._reach.pinned |= identity.addresses_in(values)

    def knows(self, obj: object) -> bool:
        """Whether `obj` is from before the call, and a guard can fetch its counterpart on a later one."""
        return id(obj) in self._reach.objects

    def holder_of(self, cell: object) -> tuple[Any, int] | None:
        """A known function that has this cell in its closure, and where."""
        functions = (each.obj for each in self._reach.objects.values() if type(each.obj) is FunctionType)
        return next(((f, at) for f in functions for at, own in enumerate(f.__closure__ or ()) if own is cell), None)

    def name_of(self, obj: object) -> str:
        return self._reach.objects[id(obj)].name

    def tensors(self) -> list[torch.Tensor]:
        return [reached.obj for reached in self._reach.tensors]

    def changes(self) -> list[Change]:
        """What the call has changed in the objects from before it."""
        return list(self._reach.changes())

    def undo(self, changes: Sequence[Change]) -> None:
        for change in reversed(changes):
            change.undo()

    def side_effect(self, changes: Sequence[Change] | None = None) -> Unsupported | None:
        """The first of `changes`, by default of all. Or any other effect of the call, which nothing can replay."""
        changed, changes = self._settings.changed(), self.changes() if changes is None else changes
        if changed is None and changes:
            changed = f"`{changes[0].name}`"
        if changed is None and self._filled is not None:
            changed = f"the cache of `{self._filled}`"
        if changed is None and self._lost_track:
            return Unsupported("another thread or a debugger disturbed its trace", definition_of(self._fn))
        return None if changed is None else Unsupported(f"it changes {changed}", definition_of(self._fn))

    def guard(self, wanted: Sequence[object], *, with_modes: bool = True) -> Guard:
        """A guard for calls like this one, which fetches their counterparts of the known objects in `wanted`.

        Without modes it suits a backward pass, by when grad mode differs and the model may have been frozen.
        """
        return Guard(self.script(with_modes=with_modes), list(map(self.variable_of, wanted)))

    def variable_of(self, obj: object) -> str:
        return self._reach.objects[id(obj)].var

    def script(self, *, with_modes: bool = True) -> Script:
        script = self._reach.finished_script()
        if with_modes:
            self._settings.test_modes(script)
        else:
            script.lines = [line for line in script.lines if not line.is_about_autograd]
        self._settings.test_getters(script)
        return script

    def argument_guard(self, *, at_any_size: bool = False) -> Guard:
        """A guard on torch's modes and the arguments' types and tensor metadata alone."""
        script = Script(self._argument_tests.lines, self._argument_tests.constants)
        if at_any_size:
            script.lines = [line for line in script.lines if not line.name.endswith((".shape", ".stride()"))]
        self._settings.test_modes(script)
        return Guard(script, [])

    def _settle(self) -> None:
        self._reach.settle()
        if self._reach.problems:
            self._refuse(self._reach.problems[0])

    def _refuse(self, cause: str, where: str | None = None) -> None:
        if self.problem is None and not self._is_stopped:
            self.problem = Unsupported(
                cause, where or (user_line(self._frame) if self._frame else definition_of(self._fn))
            )
            self.problem.own_line = own_line(self._frame)

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        if frame.f_code.co_filename in machinery.ON_EVERY_OP:
            return keep_following(frame.f_back) if event == "return" else None
        self._frame = frame
        try:
            if self.on_frame is not None:
                self.on_frame(frame, event, arg)
            if event == "return":
                keep_following(frame.f_back)
            elif event != "call":
                self.on_c_event(event, arg)
            if self._unwatched is not None:
                if event == "return" and frame is self._unwatched:
                    self._unwatched = None
                    if "importlib" in frame.f_code.co_filename:
                        self._reach.attributes.notice_imports()
                        self._reach_imports()
            elif event == "call":
                self._on_call(frame)
            elif event == "c_call":
                followed, self.followed = self.followed, None
                if arg is not followed:
                    self._builtin_calls.on_call(frame, arg, may_print=self._filling is not None)
            elif event == "return":
                self._on_return(frame, arg)
            else:
                return
            self._settle()
        except Exception as error:  # raised here, it would surface in the user's code
            self._on_error(error)
        except BaseException:  # Python drops this hook, and the interrupt may skip the code that removes the other
            self._hooks.release_trace_hook()
            raise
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
        author = file_author(code.co_filename)
        if author is Author.TGRAD or machinery.enters_own_context(frame):
            return
        if self._skips(frame):
            return self._reads.escape_variables(frame)
        key = (id(code), id(frame.f_globals))
        if key not in self._entered:
            self._entered[key] = (code, decode(code) if can_follow(code) else None)
            self._on_new_code(frame, author, mentions_in(code))
            self._settle()
        if code.co_name == "__getattr__" and code.co_argcount == 2:
            self._reads.missing_attribute(frame, author)
        if code is not MODULE_GETATTR.__code__:
            program = self._entered[key][1]
            if program is not None and self._hooks.show_instructions():
                ShadowFrame(frame, program, author, self._reads, self._on_error)
            else:
                self._reads.assume_all_runs(frame, author)
        if code is machinery.READS_SIGNATURE:
            self._reach.settle()
            for attribute in ("__defaults__", "__kwdefaults__"):
                self._reach.attributes.native.read(frame.f_locals["obj"], attribute)
        if author is Author.USER:
            if self._filling is None and self._reach.is_cached(frame):
                self._filling = frame
            self._follow_uses(frame)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        code = frame.f_code
        if file_author(code.co_filename) is Author.USER:
            self._follow_uses(frame)  # again, now that its local variables are set
        if id(code) in self._reach.cached_code:
            self._on_cached_result(frame, result)
        elif code is importlib.import_module.__code__:
            self._reach.add_constant(result, frame.f_locals["name"])

    def _follow_uses(self, frame: FrameType) -> None:
        uses = uses_in(frame.f_code)
        for chain in uses.read_whole:
            if id(operand := resolve(chain, frame)) not in self._printed:
                for obj in printed_by_c(operand):
                    self._reach.settle()
                    self._reach.attributes.open(obj)
                if self.knows(operand):
                    self._printed.add(id(operand))
        for builtin, chain in uses.called_from_c:
            check_callback(builtin, resolve(chain, frame))
        for key in uses.module_keys:
            if key is None:
                self._refuse("it looks in sys.modules under a name that it computes")
            elif type(name := value_of(key, frame)) is str:
                self._imports.add(name)
                self._reach_imports()

    def _on_cached_result(self, frame: FrameType, result: Any) -> None:
        """Later calls get a cached tensor as it then is, so this call's way of making it does not stand for them."""
        if frame is self._filling:
            self._filling = None
            if holds_tensors(result) or self.problem is not None:
                self._filled = frame.f_code.co_name
        if not holds_tensors(result):
            self._reach.add_result(result, f"{frame.f_code.co_name}()")

    def _on_new_code(self, frame: FrameType, author: Author, names: Mentions) -> None:
        code, reach = frame.f_code, self._reach
        if id(code) in machinery.REFUSED:
            self._refuse(machinery.REFUSED[id(code)])
        reach.enter(code)
        reach.attributes.assigned |= names.assigned
        for name in sorted(names.read_by_c):
            reach.attributes.read_anywhere(name, by_user=False)
        caller = shadow_of(frame.f_back)
        if code.co_name.startswith("__") or caller is None or not caller.awaits(code):
            reach.attributes.add_method_name(code.co_name)
        if author is Author.STDLIB:
            return
        if author is Author.TORCH:
            if not code.co_filename.startswith(machinery.AUTOGRAD_FILES):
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
                check_tensor_method(getattr(torch.Tensor, chain[-1], None))
            elif chain[:2] == ("sys", "modules"):
                self._imports |= names.strings | {str(frame.f_globals.get("__name__"))}
        self._reach_imports()

    def _skips(self, frame: FrameType) -> bool:
        """Whether the frame is machinery whose inner workings do not matter. If so, ignores it until it returns."""
        code = frame.f_code
        if code is machinery.WRITES_LOG and self._filling is not None:  # as in `warning_once`
            frame = frame.f_back or frame
        elif code is torch.nn.Module.__init__.__code__:  # it names every attribute that modules have
            if self.knows(frame.f_locals["self"]):
                return False
        elif not (self._settings.stands_for(frame) or machinery.is_machinery(code)):
            return False
        self._unwatched = frame
        return True

    def _reach_imports(self) -> None:
        for name in [name for name in self._imports if name in sys.modules]:
            self._imports.remove(name)
            for module in (name, name.partition(".")[0]):
                self._reach.add_constant(sys.modules.get(module), module)
