"""Python runs a signal's handler at the start of any function, also of one that cleans up."""

import ast
import functools
import inspect
import itertools
import sys
import traceback
import types
from pathlib import Path

import pytest
import torch

import tgrad
from tests.stepping import thread_state

PACKAGE = str(Path(tgrad.__file__).parent)


@functools.cache
def lines_of_finally_blocks(file):
    tries = (node for node in ast.walk(ast.parse(Path(file).read_text())) if isinstance(node, ast.Try))
    return {line for node in tries for part in node.finalbody for line in range(part.lineno, part.end_lineno + 1)}


def cleans_up(frame, line):
    file = frame.f_code.co_filename
    is_final = file.startswith(PACKAGE) and file.endswith(".py") and line in lines_of_finally_blocks(file)
    return is_final or frame.f_code.co_name in ("__enter__", "__exit__")


def cleanups_of(call, interrupt_at=None):
    """The places at which it starts one of tgrad's functions to clean up."""
    places, outer = {}, sys.gettrace()

    def on_call(frame, event, argument):
        code, callers = frame.f_code, list(itertools.islice(traceback.walk_stack(frame), 3))
        if code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR:
            place = tuple(f"{each.f_code.co_qualname}:{line}" for each, line in callers)
            if place == interrupt_at:
                raise KeyboardInterrupt
            if any(itertools.starmap(cleans_up, callers)):
                places[place] = None

    sys.settrace(on_call)
    try:
        call()
    finally:
        sys.settrace(outer)
    return list(places)


def with_state(earlier_calls):
    """Its first call counts as set-up, its second traces with symbols, and its third only runs a program."""
    state = types.SimpleNamespace(rate=0.0, calls=0, total=torch.zeros(()), table=torch.zeros(1 << 15))

    @tgrad.jit(backend="interpreter", strict=True)
    def fn(x):
        state.calls += 1
        state.total += 1
        state.table[:2] += 1
        return x * state.rate * len(x) + state.table.sum()

    def call():
        state.rate += 0.5
        x = torch.ones(3 + state.calls, requires_grad=True)
        torch.testing.assert_close(fn(x), x * state.rate * len(x) + state.table.sum())

    def check():
        assert [*map(type, vars(state).values())] == [float, int, torch.Tensor, torch.Tensor]
        assert "len" not in globals()
        if earlier_calls > 1:  # a traced run stops where eager would
            assert state.calls == state.total == state.table[0]

    for _ in range(earlier_calls):
        call()
    return fn, call, check


def under_vmap(earlier_calls):
    state = types.SimpleNamespace(x=None)
    fn = tgrad.jit(lambda: state.x.sin(), backend="interpreter", strict=True)

    def on_sample(x):
        state.x = x
        try:
            return fn()
        finally:
            assert state.x is x

    def call():
        x = torch.randn(2, 3)
        torch.testing.assert_close(torch.vmap(on_sample)(x), x.sin())

    return fn, call, lambda: None


@pytest.mark.parametrize(("job", "earlier_calls"), [*((with_state, n) for n in range(3)), (under_vmap, 0)])
def test_an_interrupted_cleanup_leaves_nothing_behind(job, earlier_calls):
    job(earlier_calls)[1]()  # fills the process's caches, so that all later calls take one path
    before, places = thread_state(), cleanups_of(job(earlier_calls)[1])
    assert places
    for place in places:
        fn, call, check = job(earlier_calls)
        with pytest.raises(KeyboardInterrupt):
            cleanups_of(call, interrupt_at=place)
        assert thread_state() == before, place
        check()
        call()
        compiled_calls = tgrad.stats(fn).compiled_calls
        call()
        assert tgrad.stats(fn).compiled_calls == compiled_calls + 1, place
