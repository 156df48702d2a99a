"""Runs a job that keeps state, once eagerly and once jitted, and compares all that each of its steps can show."""

import collections
import contextvars
import dataclasses
import gc
import sys
import types
import warnings

import pytest
import torch

import tgrad
from tgrad.frontend.symbolic.batch_sizes import batch_sizes
from tgrad.frontend.tracer import active_tracer
from tgrad.ir import size
from tgrad.ir.updates import _journal
from tgrad.runtime.function import switched_off
from tgrad.runtime.writes import pending


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def picture(value, seen=None):
    """A copy as nested lists, with the types, the order of keys, and which objects are one and the same."""
    seen = {} if seen is None else seen
    if value is None or isinstance(value, int | float | str | type | types.FunctionType):
        return value if type(value) is float else getattr(value, "__name__", repr(value))
    if type(value) is not tuple:
        if id(value) in seen:
            return f"object {seen[id(value)][0]}"
        seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        layout = (
            value.layout if value.is_sparse else [s for n, s in zip(value.shape, value.stride(), strict=True) if n > 1]
        )
        return [f"{value.dtype} {layout} {value.requires_grad}", value.detach().to_dense().clone()]
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple | set | collections.deque):
        parts = sorted(value) if isinstance(value, set) else value
    elif isinstance(value, types.MethodType):
        parts = (value.__func__, value.__self__)
    else:
        parts = dataclasses.astuple(value) if not hasattr(value, "__dict__") else list(vars(value).items())
    return [type(value).__name__, *(picture(part, seen) for part in parts)]


def assert_same(got, expected, tolerance, where="step"):
    if isinstance(expected, list):
        assert isinstance(got, list) and len(got) == len(expected), (where, got, expected)
        for at, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{at}]")
    elif isinstance(expected, str):
        assert got == expected, where
    else:
        assert type(got) is type(expected), where
        torch.testing.assert_close(got, expected, rtol=0, atol=tolerance, equal_nan=True, msg=f"{where}: {{}}".format)


def run_both(job, *, steps=6, backend="interpreter", strict=True, tolerance=1e-10):
    """`job(jit)` gives a function from a step's number to what it shows. Returns each jitted function's stats."""
    made, runs = [], []

    def jit(fn):
        made.append(tgrad.jit(fn, backend=backend, strict=strict))
        return made[-1]

    for wrap in (lambda fn: fn, jit):
        torch.manual_seed(0)
        step = job(wrap)
        runs.append([picture(step(number)) for number in range(steps)])
    assert_same(runs[1], runs[0], tolerance)
    return [tgrad.stats(fn) for fn in made]


def assert_compiles(job, *, traces=4, steps=7, eager_calls=2, **options):
    for stats in run_both(job, steps=steps, **options):
        assert stats.traces <= traces, stats
        assert stats.eager_calls <= eager_calls and stats.compiled_calls >= 3, stats


def assert_falls_back(job, cause, **options):
    with pytest.warns(tgrad.EagerFallbackWarning) as warned:
        warnings.simplefilter("always")
        run_both(job, strict=False, **options)
    assert any(cause in str(warning.message) for warning in warned), [str(w.message) for w in warned]


def cases():
    """A table, and a decorator that enters a job in it with some options."""
    table = []

    def case(job=None, **options):
        if job is None:
            return lambda job: case(job, **options)
        table.append(pytest.param(job, options, id=job.__name__))
        return job

    return table, case


def check(job, options):
    (assert_falls_back if "cause" in options else assert_compiles)(job, **options)


def thread_state():
    """What a call may change while it runs, and must put back however it ends."""
    variables = (active_tracer, switched_off, pending, _journal, size.decider, batch_sizes)
    return {variable.name: variable.get() for variable in variables} | {
        "sizes": dict(size.values.get()),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "keys": (str(torch._C._dispatch_tls_local_include_set()), str(torch._C._dispatch_tls_local_exclude_set())),
        "grad mode": torch.is_grad_enabled(),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "hooks": (sys.getprofile(), sys.gettrace()),
        "collector": gc.isenabled(),
    }


def interrupted(fn, countdown):
    """Whether `fn` got as far as that many instructions, at which a KeyboardInterrupt is raised."""

    def on_event(frame, event, _):
        nonlocal countdown
        frame.f_trace_opcodes = True
        countdown -= event == "opcode"
        if event == "opcode" and countdown == 0:
            raise KeyboardInterrupt
        return on_event

    outer = sys.gettrace()
    gc.disable()  # the collector would swallow an interrupt in one of its callbacks or finalizers
    sys.settrace(on_event)
    try:
        contextvars.copy_context().run(fn)  # an interrupt can skip the reset of a variable
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
        gc.enable()
        torch.set_grad_enabled(True)  # an interrupt can skip the end of any `with` block
    return False
