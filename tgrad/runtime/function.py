"""A jitted function: the decision between a trace that it has, a new one and an eager call."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tgrad.errors import Bug, NotCompilable, Unsupported, as_unsupported
from tgrad.frontend.caught_errors import is_about_values
from tgrad.frontend.guards import Guard, definition_of, is_installed
from tgrad.frontend.symbolic import Profile, generalised
from tgrad.frontend.trace import Trace
from tgrad.frontend.tracer import Expected, Tracer, active_tracer
from tgrad.frontend.transcript import Transcript
from tgrad.frontend.undo import bookmark
from tgrad.ir.calls import ValueChanged
from tgrad.runtime.backends import Compiler
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.capture import FunctionLike, call_under_dynamo
from tgrad.runtime.checkpoints import Record, Saved, packing_afterwards, record_for
from tgrad.runtime.comparison import is_capturing
from tgrad.runtime.failures import Failures, without_frames
from tgrad.runtime.faults import BackwardRescue, is_for_the_caller, write_script
from tgrad.runtime.first_call import DURING_CAPTURE, checked_first_run
from tgrad.runtime.first_gradients import EagerGradients, check_gradients, eager_gradients
from tgrad.runtime.kernel_draws import KernelDraws
from tgrad.runtime.messages import warn_caller, with_own_line
from tgrad.runtime.module_calls import call_with
from tgrad.runtime.partial import Part, Parts
from tgrad.runtime.patience import NOT_REUSED, Patience
from tgrad.runtime.replayed_draws import CallDraws, Drawn
from tgrad.runtime.stats import KEPT_REASONS, Stats
from tgrad.runtime.symbolic_call import SymbolicCall
from tgrad.runtime.trace_cache import Entry, TraceCache, callers_of
from tgrad.runtime.under_transforms import Caller, UnderTransforms
from tgrad.torch_private import (
    foreign_context,
    has_saved_tensor_hooks,
    is_capturing_program,
    is_only_transformed,
    restoring_modes,
    skip_frames_in_dynamo,
    without_saved_tensor_hooks,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
logger = logging.getLogger("tgrad")

TRACES_FOR_VALUES = 8  # of one set of guards, told apart only by values read from tensors
_OP_RAISED = "one of its ops raised an error"
_LONGEST_WAIT = 5.0  # in seconds, for another thread's trace, which may in turn be waiting for this thread

switched_off: ContextVar[bool] = ContextVar("switched_off", default=False)
"""While set, jitted functions run as plain ones. The tools take their eager reference under it."""


class Options(NamedTuple):
    backend: str = "auto"
    strict: bool = False
    save_inputs: bool = True
    autotune: bool = False
    dynamic: bool = True
    memory_budget: float | None = None


class _Miss(NamedTuple):
    reason: str


class _FirstRun(NamedTuple):
    guard: Guard
    call: CompiledCall | SymbolicCall
    externals: Sequence[Any]
    results: Sequence[torch.Tensor]


def _first_results(
    call: CompiledCall | SymbolicCall,
    externals: Sequence[Any],
    expected: Sequence[Expected],
    gradients: EagerGradients | None,
) -> Sequence[torch.Tensor]:
    # Saved-tensor hooks must not be given the tensors of a run that fails.
    with without_saved_tensor_hooks(), call.specialised(externals) as first:
        results = checked_first_run(first, externals, expected)
        if gradients is not None:
            check_gradients(first, externals, results, gradients)
        return results


class JitFunction(FunctionLike):
    """What `jit` makes of a function."""

    # Kept out of `__dict__`, which `functools.wraps` copies into other libraries' wrappers.
    __slots__ = (
        "_draws",
        "_failures",
        "_patience",
        "_profile",
        "_traces",
        "_tracing",
        "_under_transforms",
        "compiler",
        "options",
        "parts",
        "stats",
    )

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        super().__init__(fn)
        self.options, self.stats = options, Stats()
        self.compiler = Compiler(name_of(fn), options.backend, options.strict, options.autotune)
        self.compiler.policy = self.compiler.policy.with_budget(options.memory_budget)
        self._traces, self._profile, self._patience = TraceCache(), Profile(), Patience()
        self._failures = Failures(self._profile, strict=options.strict)
        self._draws: dict[Hashable, Any] | None = {}  # the log that CallDraws keeps
        self.parts: Parts | Part = Parts(functools.partial(_jit_part, options), self.stats)
        self._tracing, self._under_transforms = threading.RLock(), UnderTransforms()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call_under_dynamo(self, args, kwargs)
        fn = self.__wrapped__
        if switched_off.get():
            return fn(*args, **kwargs)
        context = foreign_context()
        if context is not None and ((tracer := active_tracer.get()) is not None or is_capturing_program()):
            if tracer is not None:
                tracer.calls_jitted = True
                if type(tracer) is Tracer and has_saved_tensor_hooks():
                    with tracer.paused():  # if the traced run's result stands, a checkpoint in it replays this call
                        record_for(fn, (args, kwargs))
            return fn(*args, **kwargs)  # becomes part of the outer trace
        if has_saved_tensor_hooks():
            record, is_replay = record_for(fn, (args, kwargs))
            return (self._replay if is_replay else self._dispatch)(args, kwargs, context, record)
        # Most calls are like the last one.
        entry = self._traces.latest
        if context is not None or entry is None:
            return self._dispatch(args, kwargs, context, None)
        if (externals := entry.guard.check(fn, args, kwargs)) is None:
            return self._dispatch(args, kwargs, None, None, entry)
        output = self._run(entry, externals, args, kwargs, None)
        if type(output) is _Miss:
            return self._dispatch(args, kwargs, None, None, entry, (output.reason,))
        return output

    def _dispatch(
        self,
        args: Args,
        kwargs: Kwargs,
        context: str | None,
        record: Record | None,
        tried: Entry | None = None,
        value_misses: tuple[str, ...] = (),
    ) -> Any:
        """Runs a trace that fits, or a new one, or the function itself. `record` learns which, for a checkpoint."""
        if context is not None and is_only_transformed():
            options, note = self.options, self._note_eager_call
            caller = Caller(
                self.__wrapped__, self.compiler, self.stats, options.save_inputs, options.dynamic, note, switched_off
            )
            return self._under_transforms(caller, args, kwargs)
        if context is not None:
            return self._run_eagerly(Unsupported(f"it is called under {context}"), args, kwargs)
        fn, traces = self.__wrapped__, self._traces
        known = traces.entries
        for entry in traces.candidates(args, kwargs):
            if entry is not tried and (externals := entry.guard.check(fn, args, kwargs)) is not None:
                traces.use(entry, args, kwargs)
                output = self._run(entry, externals, args, kwargs, record)
                if type(output) is not _Miss:
                    return output
                value_misses += (output.reason,)
        if is_capturing():
            return self._run_eagerly(Unsupported(DURING_CAPTURE), args, kwargs)
        # Threads that miss together wait for one trace.
        has_turn = self._tracing.acquire(timeout=_LONGEST_WAIT)
        try:
            if traces.entries is known:
                return self._trace(value_misses, args, kwargs, record)
        finally:
            if has_turn:
                self._tracing.release()
        return self._dispatch(args, kwargs, context, record)

    def _run(self, entry: Entry, externals: Args, args: Args, kwargs: Kwargs, record: Record | None) -> Any:
        """Runs an entry whose guard has passed. Gives a _Miss if its program finds other values than it needs."""
        call = entry.call
        if isinstance(call, Unsupported):
            entry.is_reused = True
            return self._run_eagerly(call, args, kwargs)
        if record and call.trace.effects:
            return self._run_eagerly(
                Unsupported(f"it changes `{call.trace.effects.names[0]}` under a checkpoint"), args, kwargs
            )
        draws = CallDraws(self._draws, args, kwargs) if call.is_random else None
        if draws and draws.earlier not in (None, Drawn.IN_KERNELS):
            return self._replay_eagerly(args, kwargs)
        try:
            output = record.run(entry.guard, call, externals, (args, kwargs)) if record else call.run(externals)
        except ValueChanged as miss:
            return _Miss(str(miss))
        except Unsupported as cause:
            return self._run_eagerly(cause, args, kwargs)
        except Exception as error:
            if is_for_the_caller(error):
                raise
            if is_about_values(error):  # another trace, or a new one, finds out whether the function catches it
                return _Miss(_OP_RAISED)
            failure = without_frames(as_unsupported(error))
        else:
            if draws:
                draws.done(Drawn.IN_KERNELS)
            self.stats.compiled_calls += 1
            entry.is_reused = True
            return output
        return self._recover(entry, call.trace.transcript, failure, externals, args, kwargs)

    def _replay(self, args: Args, kwargs: Kwargs, context: str | None, record: Record) -> Any:
        """Gives a checkpoint the tensors that the recorded call saved, whichever way this call has to run."""
        fn = self.__wrapped__
        if record.saved is Saved.BY_EAGER:
            return self._replay_eagerly(args, kwargs)
        by_program = record.saved is Saved.BY_PROGRAM
        externals = record.guard.check(fn, args, kwargs) if by_program else None
        if externals is not None and context is None:
            try:
                self.stats.compiled_calls += 1  # beforehand, since the checkpoint may stop the call
                return record.run_again(externals)
            except ValueChanged:
                self.stats.compiled_calls -= 1
        with packing_afterwards():
            if by_program and not record.save_again((args, kwargs)):
                is_guarded = externals is None
                change = record.guard.why_not(fn, args, kwargs) if is_guarded else "a value that it checks has changed"
                raise RuntimeError(f"a checkpoint cannot replay `{self.compiler.name}`, because {change}")
            with without_saved_tensor_hooks():
                return self._dispatch(args, kwargs, context, None)

    def _trace(self, value_misses: Sequence[str], args: Args, kwargs: Kwargs, record: Record | None) -> Any:
        fn, draws = self.__wrapped__, CallDraws(self._draws, args, kwargs)
        if draws.earlier not in (None, Drawn.IN_KERNELS):
            return self._replay_eagerly(args, kwargs)
        if not self.parts.allows_trace():
            return self._run_eagerly(Unsupported(NOT_REUSED), args, kwargs)
        if entries := self._traces.entries:
            nearest = self._traces.latest or entries[0]
            reason = value_misses[0] if value_misses else nearest.guard.why_not(fn, args, kwargs)
            if not self._patience.allows_trace(entries, callers_of(args)):
                self._warn_of_retracing(reason)
                if not self.options.strict:
                    self.stats.count_eager_call(NOT_REUSED)
                    return self._run_python(args, kwargs, in_part=True)
            self.stats.add_retrace_reason(reason)
            logger.info("retracing %s: %s", self.compiler.name, reason)
        tracer = Tracer(fn, args, kwargs, functools.partial(self._failures.replays, under_checkpoint=bool(record)))
        try:
            with _drawing_as(draws.earlier) as check_draws, self.parts.tracing(tracer):
                output = tracer.run()
        except Exception:
            if _OP_RAISED in value_misses:
                self.stats.count_eager_call("it raised an error")
            raise
        self.stats.traces += 1
        if len(value_misses) >= TRACES_FOR_VALUES and not (tracer.failure or tracer.recorder.out_of_memory):
            tracer.failure = Unsupported(f"its Python code depends on values that keep changing: {value_misses[0]}")
        if tracer.failure is not None:
            check_draws()
            if record:
                record.saved = Saved.NOTHING
            draws.done(Drawn.IN_A_TRACE)
            self._keep_eager_result(tracer, tracer.failure, args, kwargs)
            return output
        del output
        self._failures.forget()
        return self._run_first(tracer, args, kwargs, draws, record)

    def _keep_eager_result(self, tracer: Tracer, cause: Unsupported, args: Args, kwargs: Kwargs) -> None:
        if isinstance(cause, Bug):
            write_script(cause, tracer.transcript, self.options.backend, tracer.inputs)
        is_set_up, entry = self._failures.judge(tracer, cause)
        if is_set_up:
            return self.stats.count_eager_call(f"on one call, {cause.cause}")
        if entry is not None:
            self._traces.use(entry, args, kwargs)
        self._note_eager_call(cause)

    def _run_first(self, tracer: Tracer, args: Args, kwargs: Kwargs, draws: CallDraws, record: Record | None) -> Any:
        """The traced run is undone first, so that a failure or an interrupt from here on finds nothing changed."""
        try:
            gradients = eager_gradients(tracer) if self.compiler.policy.checks_gradients else None
        finally:
            expected, rewind = tracer.rewind(), bookmark(tracer.trace.generators)
        symbolic = self._first_symbolic_run(tracer, expected, gradients, draws)
        guard = symbolic.guard if symbolic else tracer.watcher.guard(tracer.externals)
        try:
            if symbolic:
                _, call, externals, results = symbolic
            else:
                call, externals = self._compiled(tracer.trace), tracer.externals
                results = _first_results(call, externals, expected, gradients)
        except ValueChanged as miss:
            cause = Unsupported(f"{miss} between the eager and the compiled run")
            # If rounding moved the value, the trace may serve later. A random branch would be taken too often.
            self._traces.use(Entry(guard, cause if tracer.trace.generators else call), args, kwargs)
        except Exception as error:
            if is_for_the_caller(error):
                raise
            cause = as_unsupported(error).with_traceback(None)
            if isinstance(cause, Bug):
                write_script(cause, tracer.transcript, self.options.backend, tracer.inputs)
            self._traces.use(Entry(guard, without_frames(cause)), args, kwargs)
        else:
            self._traces.use(Entry(guard, call), args, kwargs)
            self.stats.compiled_calls += 1
            draws.done(Drawn.IN_KERNELS)
            with call.specialised(externals) as first:
                if record is None and not first.may_write_in_place and not call.trace.graph.late_symbols:
                    return first.finish(externals, results)
            del results, expected, gradients, symbolic
            rewind()
            return record.run(guard, call, externals, (args, kwargs)) if record else call.run(externals)
        return self._run_eagerly(cause, args, kwargs)

    def _compiled(self, trace: Trace) -> CompiledCall | SymbolicCall:
        rescue = BackwardRescue(self.compiler, trace.transcript)
        make = functools.partial(
            CompiledCall, trace, self.compiler, save_inputs=self.options.save_inputs, rescue=rescue
        )
        return make() if trace.facts is None else SymbolicCall(trace, make)

    def _first_symbolic_run(
        self, tracer: Tracer, expected: Sequence[Expected], gradients: EagerGradients | None, draws: CallDraws
    ) -> _FirstRun | None:
        """None if the trace at fixed sizes has to serve."""
        with _drawing_as(draws.earlier):
            found = generalised(tracer, expected, self._profile) if self.options.dynamic else None
        if found is None:
            return None
        trace, guard = found
        try:
            if (externals := guard.check(tracer.fn, tracer.args, tracer.kwargs)) is None:
                raise Bug(f"its guard fails at once: {guard.why_not(tracer.fn, tracer.args, tracer.kwargs)}")
            call = self._compiled(trace)
            return _FirstRun(guard, call, externals, _first_results(call, externals, expected, gradients))
        except Exception as error:
            if is_for_the_caller(error):
                raise
            self._profile.give_up(as_unsupported(error))
            return None

    def _recover(
        self, entry: Entry, transcript: Transcript, cause: Unsupported, externals: Args, args: Args, kwargs: Kwargs
    ) -> Any:
        """A program raised, before it wrote anything. Usually a value is bad, and eager has the error for it."""
        try:
            output = self._run_python(args, kwargs)
        except Exception:
            self.stats.count_eager_call("it raised an error")
            raise
        if isinstance(cause, Bug):
            write_script(cause, transcript, self.options.backend, externals)
        entry.call = cause
        self._note_eager_call(cause)
        return output

    def _run_eagerly(self, cause: Unsupported, args: Args, kwargs: Kwargs) -> Any:
        self._note_eager_call(cause)
        return self._run_python(args, kwargs, in_part=cause.allows_parts)

    def _replay_eagerly(self, args: Args, kwargs: Kwargs) -> Any:
        self.stats.count_eager_call("it replays a call that ran eagerly")
        return self._run_python(args, kwargs)

    def _run_python(self, args: Args, kwargs: Kwargs, *, in_part: bool = False) -> Any:
        fn, draws = self.__wrapped__, CallDraws(self._draws, args, kwargs)
        with _drawing_as(draws.earlier) as check_draws:
            output = self.parts.run(fn, args, kwargs) if in_part else call_with(None, fn, *args, **kwargs)
        check_draws()
        draws.done(Drawn.EAGERLY)
        return output

    def _note_eager_call(self, cause: Unsupported) -> None:
        where, name = cause.where or definition_of(self.__wrapped__), self.compiler.name
        if self.options.strict:
            message = f"{where}: `{name}` cannot be compiled because {with_own_line(cause, where)}.{cause.footnote}"
            raise NotCompilable(message) from cause.__cause__
        reason, reasons = f"{where}: {cause.cause}", self.stats.eager_reasons
        if reason not in reasons and len(reasons) < KEPT_REASONS:
            advice = "Pass" if is_installed(where) or self.parts.named() else "Move that out of the function, or pass"
            advice = cause.footnote or f"\n{advice} strict=True to make this an error."
            self._warn(f"{where}: `{name}` runs eagerly because {with_own_line(cause, where)}.", advice, cause)
        self.stats.count_eager_call(reason)

    def _warn(self, message: str, advice: str, cause: Unsupported) -> None:
        if isinstance(self.parts, Part):  # the function that calls the module has warned
            return logger.info("%s", message)
        if cause.allows_parts and not self.options.strict and (modules := self.parts.named()):
            message += f"\ntgrad still compiles the modules that it calls, whole or in part: {modules}."
        warn_caller((message + advice).rstrip())

    def _warn_of_retracing(self, change: str) -> None:
        if self._patience.has_warned:
            return
        self._patience.has_warned = True
        outcome = "is traced again on most calls" if self.options.strict else "runs eagerly where no trace fits"
        why = self._profile.why_not_symbolic() if self.options.dynamic else "It is jitted with dynamic=False."
        message = (
            f"{definition_of(self.__wrapped__)}: `{self.compiler.name}` {outcome}, because {NOT_REUSED}: {change}."
        )
        self._warn(message, f"\n{why}", Unsupported(NOT_REUSED))

    def traces_for(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[Trace, Args]]:
        """Those whose guards pass, with their externals, in the order in which a call would try them."""
        for entry in self._traces.candidates(args, kwargs):
            externals = entry.guard.check(self.__wrapped__, args, kwargs)
            if externals is not None and not isinstance(entry.call, Unsupported):
                yield entry.call.trace, externals

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = functools.partial if is_dynamo_compiling() else types.MethodType  # Dynamo cannot make this method
        return self if instance is None else bind(self, instance)

    def __reduce__(self) -> Any:
        """By name, like a function, if the name leads here. Traces are never kept."""
        name = getattr(self, "__qualname__", "")
        named: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        return name if named is self else (JitFunction, (self.__wrapped__, self.options))

    def __repr__(self) -> str:
        return f"<tgrad.jit of {self.__wrapped__!r}>"


skip_frames_in_dynamo(*vars(JitFunction).values())


@contextlib.contextmanager
def _drawing_as(earlier: Drawn | None) -> Iterator[Callable[[], None]]:
    """Gives a check to make if the run's result is to stand."""
    # A trace and its kernels take in the jitted functions that the function calls, so their replay does too.
    token = switched_off.set(earlier in (Drawn.IN_A_TRACE, Drawn.IN_KERNELS))
    try:
        if earlier is Drawn.IN_KERNELS:
            with restoring_modes(), KernelDraws() as mode:
                yield mode.check
        else:
            yield lambda: None
    finally:
        switched_off.reset(token)


def _jit_part(options: Options, forward: Callable[..., Any]) -> JitFunction:
    """The Python around a part may change its inputs in place."""
    function = JitFunction(forward, options._replace(save_inputs=False))
    function._draws = None
    # A part may be a single layer, which cannot save less than its argument.
    function.compiler.policy = function.compiler.policy.with_budget(options.memory_budget, insists=False)
    return function


def name_of(fn: Any) -> str:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    return "fn" if name == "<lambda>" else str(name)
