"""Turns a plain trace into one that serves many sizes and numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.errors import Unsupported, as_unsupported
from tgrad.frontend.guards import Guard
from tgrad.frontend.observed import Source
from tgrad.frontend.symbolic.inputs import Choose, Inputs
from tgrad.frontend.symbolic.profile import Profile, Symbols
from tgrad.frontend.symbolic.tracer import SymbolicTracer
from tgrad.frontend.trace import Trace
from tgrad.frontend.tracer import Expected, Tracer
from tgrad.ir.conditions import Facts

_ATTEMPTS = 3  # that fail, after which a function is only ever traced at fixed sizes


def _symbolic_run(
    tracer: Tracer, expected: Sequence[Expected], inputs: Inputs, symbols: Symbols, facts: Facts
) -> SymbolicTracer:
    if tracer.watcher.compares_numbers_by_identity:
        raise Unsupported("it may compare numbers with `is`, which a symbol cannot answer")
    with contextlib.closing(inputs.substitution), torch_private.restoring_modes(), inputs.substitution, facts.open():
        inputs.substitute()
        run = SymbolicTracer(tracer, inputs.substitution, symbols, facts)
        try:
            run.run()
            if run.failure is not None:
                raise run.failure
            run.check_values(expected)
            run.take_back()  # here too, so that an interrupt can skip only one of the two
        finally:
            run.take_back()
    run.trace.backward_states = [
        state._replace(guard=inputs.backward_guard(*tracer.backward_readers[id(state)]))
        for state in run.trace.backward_states
    ]
    return run


def observe(tracer: Tracer, profile: Profile) -> None:
    """For a run whose result stands. What changes from it to the next trace is symbolic there at once."""
    profile.observe(Inputs(tracer.watcher, tracer.args).seen | tracer.recorder.observed)


def _by_history(symbols: Symbols, varying: set[Source]) -> Choose:
    def choose(source: Source, value: Any) -> Any:
        if source not in varying:
            return value
        least = {"size": 2, "stride": 1}.get(source.kind)
        return (symbols.shared(source) or symbols.new(source, value, least=least)).number

    return choose


def generalised(tracer: Tracer, expected: Sequence[Expected], profile: Profile) -> tuple[Trace, Guard] | None:
    """For a plain run that has been undone. None if nothing has changed so far, or if the plain trace has to stand."""
    inputs = Inputs(tracer.watcher, tracer.args)
    profile.observe(inputs.seen | tracer.recorder.observed)
    return _with_symbols(tracer, expected, profile, inputs)


def _with_symbols(
    tracer: Tracer, expected: Sequence[Expected], profile: Profile, inputs: Inputs
) -> tuple[Trace, Guard] | None:
    varying = set(profile.varying())
    if not varying or len(profile.failures) >= _ATTEMPTS:
        return None
    symbols, facts = Symbols(profile), Facts(tracing=True)
    inputs.choose(_by_history(symbols, varying))
    if not symbols.sources and not any(source.kind == "value" for source in varying):
        return None
    try:
        run = _symbolic_run(tracer, expected, inputs, symbols, facts)
    except Exception as error:
        profile.give_up(as_unsupported(error))
        return None
    profile.fixed.update(source for symbol in run.always_fixed for source in symbols.sources.get(symbol, ()))
    if facts.fixed.issuperset(symbol for symbol, (first, *_) in symbols.sources.items() if first.kind != "result"):
        return None
    if any(source.kind == "size" and source in profile.fixed for source in varying):
        # Such as the length of a loop. Later traces will have it as a number, and should find this one's kernels.
        return _with_symbols(tracer, expected, profile, Inputs(tracer.watcher, tracer.args))
    return run.trace, inputs.guard(run.externals, facts, run.items)


def guard_at_any_size(tracer: Tracer, profile: Profile) -> Guard | None:
    """For a run that cannot be compiled: its guard, without the sizes and numbers that have changed, if any have."""
    inputs = Inputs(tracer.watcher, tracer.args)
    profile.observe(inputs.seen)
    symbols = Symbols(profile)
    inputs.choose(_by_history(symbols, profile.changing))
    return inputs.guard([], None) if symbols.sources else None


def trace_with_free_axes(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    free: Mapping[str, Sequence[tuple[torch.Tensor, int]]],
    least: int = 1,
    *,
    with_effects: bool = False,
) -> Tracer:
    """A run, already undone, with a symbol of each name for the size of those axes. Raises Unsupported."""
    tracer = Tracer(fn, args, kwargs, lambda _: with_effects)
    tracer.run()
    if tracer.failure is not None:
        raise tracer.failure
    expected = tracer.rewind()
    if not free:
        return tracer
    inputs, profile, chosen = Inputs(tracer.watcher, args), Profile(), dict[Source, Any]()
    profile.observe(inputs.seen | tracer.recorder.observed)
    profile.changing |= {source for source in profile.history[-1] if source.kind == "value"}
    symbols = Symbols(profile)
    for name, axes in free.items():
        sources = [(inputs.sources_of(tensor), axis) for tensor, axis in axes]
        sizes = {tensor.shape[axis] for tensor, axis in axes}
        if len(sizes) != 1 or min(sizes) < 2 or not all(found for found, _ in sources):
            raise Unsupported(f"the axes named {name} must belong to plain arguments, and have one size of at least 2")
        own = [found[axis] for found, axis in sources if found]
        chosen |= dict.fromkeys(own, symbols.new(own[0], min(sizes), name, least).number)
    inputs.choose(chosen.get)
    try:
        return _symbolic_run(tracer, expected, inputs, symbols, Facts(tracing=True, allows_one=least < 2))
    except Exception as error:
        raise as_unsupported(error) from error
