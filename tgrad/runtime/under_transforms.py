"""A function's calls under transforms: the decision between a trace of one sample, a new one and an eager call."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

from tgrad import torch_private
from tgrad.errors import Unsupported, as_unsupported
from tgrad.frontend.caught_errors import is_about_values
from tgrad.frontend.samples import EagerRun, grad_mode_for_trace, traces_of_sample
from tgrad.frontend.symbolic import Profile
from tgrad.ir.calls import ValueChanged
from tgrad.runtime.backends import Compiler
from tgrad.runtime.comparison import is_capturing
from tgrad.runtime.failures import SET_UP_CALLS, without_frames
from tgrad.runtime.faults import is_for_the_caller
from tgrad.runtime.first_call import DURING_CAPTURE
from tgrad.runtime.lifted_call import LiftedCall
from tgrad.runtime.patience import NOT_REUSED, Patience
from tgrad.runtime.stats import Stats
from tgrad.runtime.trace_cache import Entry, TraceCache, callers_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Caller(NamedTuple):
    """What these calls need of a jitted function."""

    fn: Callable[..., Any]
    compiler: Compiler
    stats: Stats
    save_inputs: bool
    dynamic: bool
    note_eager_call: Callable[[Unsupported], None]
    switched_off: ContextVar[bool]


class UnderTransforms:
    """Each stack of transforms has traces of its own, since it has errors of its own in eager."""

    def __init__(self) -> None:
        self._by_stack: dict[Hashable, _Calls] = defaultdict(_Calls)

    def __call__(self, caller: Caller, args: Args, kwargs: Kwargs) -> Any:
        return self._by_stack[torch_private.running_transforms()](caller, args, kwargs)


class _Calls:
    """Calls take no lock. Two threads may lose each other's change, which costs a retrace and no more."""

    def __init__(self) -> None:
        self._traces, self._profile, self._patience = TraceCache(), Profile(), Patience()
        self._set_up_calls: Counter[Hashable] = Counter()

    def __call__(self, caller: Caller, args: Args, kwargs: Kwargs) -> Any:
        reason = None
        for entry in self._traces.candidates(args, kwargs):
            call = cast(LiftedCall | Unsupported, entry.call)
            if isinstance(call, Unsupported):
                if entry.guard.check(caller.fn, args, kwargs) is None:
                    continue
                entry.is_reused = True
                return _run_eagerly(caller, call, args, kwargs)
            with grad_mode_for_trace():
                externals = entry.guard.check(caller.fn, args, kwargs)
            if externals is None:
                continue
            if not call.serves(externals):
                reason = "other tensors are batched or differentiated by"
                continue
            try:
                output = call(externals)
            except ValueChanged as miss:
                reason = str(miss)
                continue
            except Exception as error:
                return self._recover(caller, entry, error, args, kwargs)
            self._traces.use(entry, args, kwargs)
            entry.is_reused = True
            caller.stats.compiled_calls += 1
            return output
        if is_capturing():
            return _run_eagerly(caller, Unsupported(DURING_CAPTURE), args, kwargs)
        if entries := self._traces.entries:
            if not (self._patience.allows_trace(entries, callers_of(args)) or caller.compiler.strict):
                return _run_eagerly(caller, Unsupported(NOT_REUSED), args, kwargs)
            with grad_mode_for_trace():
                caller.stats.add_retrace_reason(reason or entries[0].guard.why_not(caller.fn, args, kwargs))
        return self._trace(caller, args, kwargs)

    def _trace(self, caller: Caller, args: Args, kwargs: Kwargs) -> Any:
        token = caller.switched_off.set(True)  # the jitted functions that it calls become part of it
        try:
            run = EagerRun(caller.fn, args, kwargs)
        finally:
            caller.switched_off.reset(token)
        caller.stats.traces += 1
        if run.side_effect is not None:
            self._set_up_calls[callers_of(args)] += 1
            if self._set_up_calls[callers_of(args)] <= SET_UP_CALLS:
                caller.stats.count_eager_call(f"on one call, {run.side_effect.cause}")
                return run.output
        try:
            if (failure := run.failure or run.side_effect) is not None:
                raise failure
            return self._run_first(caller, run, args, kwargs)
        except Exception as error:
            if is_for_the_caller(error):
                raise
            cause = _cause_of(error)
        is_unsure = run.side_effect is not None or run.watcher.problem is not None
        guard = run.watcher.argument_guard() if is_unsure else run.watcher.guard([])
        self._traces.use(Entry(guard, without_frames(cause), is_last_resort=True), args, kwargs)
        caller.note_eager_call(cause)
        return run.output

    def _run_first(self, caller: Caller, run: EagerRun, args: Args, kwargs: Kwargs) -> Any:
        """The trace at fixed sizes comes last, and serves if a symbolic one goes wrong."""
        for trace, guard in traces_of_sample(run, self._profile if caller.dynamic else None):
            try:
                with grad_mode_for_trace():
                    if (externals := guard.check(caller.fn, args, kwargs)) is None:
                        change = guard.why_not(caller.fn, args, kwargs)
                        raise Unsupported(f"a transform shows in what it reads: {change}")
                options = {"save_inputs": caller.save_inputs, "dynamic": caller.dynamic}
                call = LiftedCall(trace, externals, caller.compiler, **options)
                with run.drawing_again():
                    output = call.checked_first_run(externals, run)
                break
            except Exception as error:
                if isinstance(error, ValueChanged):
                    raise Unsupported(f"{error} between the eager and the compiled run") from None
                if trace.facts is None or is_for_the_caller(error):
                    raise
                self._profile.give_up(as_unsupported(error))
        self._traces.use(Entry(guard, cast(Any, call)), args, kwargs)
        caller.stats.compiled_calls += 1
        return output

    def _recover(self, caller: Caller, entry: Entry, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        """Usually a value is bad, and eager has the error for it."""
        if is_for_the_caller(error):
            raise error
        try:
            output = caller.fn(*args, **kwargs)
        except Exception:
            caller.stats.count_eager_call("it raised an error")
            raise
        cause = _cause_of(error)
        entry.call = without_frames(cause)
        caller.note_eager_call(cause)
        return output


def _cause_of(error: Exception) -> Unsupported:
    """For a program's error, where the function itself has raised none."""
    if is_about_values(error):
        return Unsupported("it catches an error that depends on values, under a transform")
    return as_unsupported(error)


def _run_eagerly(caller: Caller, cause: Unsupported, args: Args, kwargs: Kwargs) -> Any:
    caller.note_eager_call(cause)
    return caller.fn(*args, **kwargs)
