"""What a function does over many calls whose sizes, numbers or values change."""

import copy
import functools
import gc
import pickle
import threading
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.support import leaf
from tgrad._jit import jit_function_of
from tgrad.frontend.symbolic.recorder import SymbolicRecorder
from tgrad.ir import size
from tgrad.runtime import patience, trace_cache

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
lenient = functools.partial(tgrad.jit, backend="interpreter")
same = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::tgrad.EagerFallbackWarning")


def counts(jitted):
    stats = tgrad.stats(jitted)
    return stats.traces, stats.compiled_calls, stats.eager_calls


def wave(x):
    return x.sin() / len(x)


def unrolled(x):
    return x * len(range(len(x)))


def test_a_far_size_gets_its_own_plans_without_a_trace():
    jitted = tgrad.jit(lambda x: x.softmax(0), backend="c", strict=True)
    for n in (5, 7, 50_000, 9, 60_000):
        x = torch.randn(n)
        same(jitted(x), x.softmax(0))
    assert counts(jitted) == (2, 5, 0) and len(jitted._traces.latest.call.specialisations) == 2


def test_backward_passes_keep_the_sizes_of_their_own_calls():
    jitted, xs = jit(lambda x, a: (x * a).sin().mean()), [leaf(n) for n in (3, 4, 9, 700, 6)]
    losses = [jitted(x, len(x) / 7) for x in xs]
    same(torch.autograd.grad(losses, xs), [(x * (len(x) / 7)).cos() / 7 for x in xs])
    assert counts(jitted) == (2, 5, 0)


def test_dynamic_false_traces_each_size():
    jitted = jit(wave, dynamic=False)
    for n in (3, 4, 5, 4):
        x = leaf(n)
        same(jitted(x), wave(x))
    assert counts(jitted) == (3, 4, 0)


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_copy_keeps_the_option_and_no_trace(dynamic):
    jitted = jit(wave, dynamic=dynamic)
    jitted(leaf(2)), jitted(leaf(3))
    loaded = pickle.loads(pickle.dumps(jitted))
    for n in (3, 4, 5):
        loaded(leaf(n))
    assert counts(loaded) == (2 if dynamic else 3, 3, 0)


def test_an_argument_that_is_never_read_is_not_guarded():
    jitted, x = jit(lambda x, batch_idx: x * 2), leaf(3)
    for step in range(5):
        same(jitted(x, step), x * 2)
    assert counts(jitted) == (1, 5, 0)


def test_a_fallback_that_no_size_causes_is_not_traced_for_each():
    jitted = lenient(lambda x: torch.from_numpy(x.numpy() * 2))
    with pytest.warns(tgrad.EagerFallbackWarning):
        for n in range(2, 30):
            same(jitted(torch.ones(n)), torch.full((n,), 2.0))
    assert counts(jitted) == (4, 0, 28)


@pytest.mark.parametrize("strict", [False, True])
def test_traces_that_are_not_used_again_stop_with_one_warning(strict):
    jitted = lenient(unrolled, strict=strict)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in range(2, 32):
            same(jitted(torch.ones(n)), torch.full((n,), float(n)))
    (warning,) = caught
    assert "x.shape changed" in str(warning.message) and "x.shape[0] as a plain number" in str(warning.message)
    traces = 30 if strict else patience.UNUSED_TRACES + 1
    assert counts(jitted) == (traces, traces, 30 - traces)


def test_calls_that_settle_down_are_compiled_again():
    jitted = lenient(unrolled)
    with pytest.warns(tgrad.EagerFallbackWarning, match="not being used again"):
        for n in [*range(2, 16), *[50] * 20]:
            jitted(torch.ones(n))
    before = counts(jitted)
    jitted(torch.ones(50))
    assert counts(jitted) == (before[0], before[1] + 1, before[2])


def test_the_cache_is_bounded_by_memory(monkeypatch):
    monkeypatch.setattr(trace_cache, "KEPT_BYTES", 100_000)  # each trace holds a constant of 40,000 bytes
    monkeypatch.setattr(trace_cache, "_BYTES_PER_NODE", 100)
    monkeypatch.setattr(trace_cache, "_BYTES_PER_PLANNED_NODE", 100)
    jitted = jit(lambda x: x.sum() + torch.tensor([0.5] * 5_000, dtype=torch.float64), dynamic=False)
    for n in range(1, 6):
        jitted(torch.ones(n))
    assert len(jitted._traces.entries) == 2


def test_a_condition_that_fails_late_leaves_no_write_and_no_draw():
    def fn(x, steps, cache):
        steps.add_(1)
        cache[:, steps[0]] += 1
        noise = torch.rand(3)
        kept = x[x > 0]
        return noise, kept * 2 if len(kept) > 4 else kept

    jitted, steps, cache, noises = jit(fn), torch.zeros(1, dtype=torch.int64), torch.zeros(2, 50_000), []
    for count in (2, 3, 4, 6, 3, 7, 2):
        torch.manual_seed(0)
        x = count - torch.arange(9.0)
        noise, kept = jitted(x, steps, cache)
        same(kept, x[:count] * (1 + (count > 4)))
        noises.append((noise, torch.rand(1)))
    same(noises[1:], noises[:-1])
    assert steps.item() == 7 and cache[0, :9].tolist() == [0, *[1] * 7, 0] and counts(jitted) == (3, 7, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint_with_dropout_and_a_mask(reentrant):
    jitted = jit(lambda x: F.dropout(x[x > 0], 0.5).pow(2))
    xs = [torch.arange(-2.0, n).requires_grad_() for n in (15, 17, 22, 16, 400)]
    ys = [checkpoint(jitted, x, use_reentrant=reentrant) for x in xs]
    for x, y in zip(xs, ys, strict=True):
        y.sum().backward()
        same(x.grad[3:], 2 * y / x[3:])
    assert tgrad.stats(jitted).traces == 2 + reentrant and not tgrad.stats(jitted).eager_calls


def test_threads_keep_their_own_sizes():
    jitted, results = jit(lambda x: x[x > 0].sum() / len(x)), {}

    def work(first):
        for n in range(first, first + 40, 3):
            x = torch.arange(float(n), requires_grad=True)
            results[n] = torch.autograd.grad(jitted(x), x)[0]

    threads = [threading.Thread(target=work, args=(first,)) for first in (4, 5, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(results, {n: (torch.arange(n) > 0) / n for n in range(4, 46)})
    assert counts(jitted) == (2, 42, 0)


@pytest.fixture
def during_symbolic_run(monkeypatch):
    """Calls an action at the first op of a symbolic run, where no watcher sees it."""

    def install(action):
        run, actions = SymbolicRecorder._run, [action]

        def run_after_action(*args):
            if actions:
                actions.pop()()
            return run(*args)

        monkeypatch.setattr(SymbolicRecorder, "_run", run_after_action)

    return install


def test_another_thread_may_read_and_write_what_a_symbolic_run_has_replaced(during_symbolic_run):
    state, seen = types.SimpleNamespace(rate=0.1, step=1), []
    jitted, x = jit(lambda x: x * state.rate * state.step), torch.ones(2)

    def log():
        seen.extend([f"{state.rate:.1f}", state.rate > 0, state.step // 2, (x * state.rate * state.step).tolist()])
        seen.append(copy.deepcopy(state.step + 1))
        state.step = 9

    def in_thread():
        thread = threading.Thread(target=log)
        thread.start()
        thread.join()

    jitted(x)
    during_symbolic_run(in_thread)
    state.rate, state.step = 0.5, 4
    with warnings.catch_warnings(action="ignore"):
        jitted(x)
    assert seen == ["0.5", True, 2, [2.0, 2.0], 5] and vars(state) == {"rate": 0.5, "step": 9}
    same(jitted(x), x * 4.5)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_nothing_symbolic_outlasts_an_error(error, during_symbolic_run):
    state = types.SimpleNamespace()

    def fail():
        raise error

    jitted = jit(lambda: state.x.mul_(state.rate) * len(state.x))
    state.x, state.rate = torch.ones(2), 2.0
    jitted()
    during_symbolic_run(fail)
    state.x, state.rate = torch.ones(3), 3.0
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            jitted()
        same(state.x, torch.ones(3))
    same(jitted(), torch.full((3,), 9.0))
    assert (type(state.x), type(state.rate)) == (torch.Tensor, float) and "len" not in globals()
    assert size.decider.get() is None and not size.values.get()


@pytest.mark.parametrize("stored", [lambda n: 2 * n, lambda n: n // 100, lambda n: (n // 100, 1)])
def test_a_size_that_is_stored_is_plain_and_is_stored_on_every_call(stored):
    state = types.SimpleNamespace(seen=None)

    def fn(x):
        state.seen = stored(len(x))
        return x * 2

    jitted = lenient(fn)
    with warnings.catch_warnings(action="ignore"):
        for n in (3, 3, 4, 4, 5, 5, 6, 300):
            jitted(torch.ones(n))
            assert pickle.dumps(state.seen) == pickle.dumps(stored(n))


def test_tensors_are_freed_without_the_collector():
    state = types.SimpleNamespace(rate=0.0)
    jitted = jit(lambda x, y: F.conv1d(x, x[:, :, :2]).sin() * state.rate + y[y > -9].sum())
    gc.disable()
    try:
        for n in (4, 5, 6):
            x, y, state.rate = leaf(1, 1, n), leaf(n + 3) * 2, n / 7
            result = jitted(x, y)
            result.sum().backward()
            memories = [weakref.ref(each.untyped_storage()) for each in (x, y, result)]
            del x, y, result
            assert [memory() for memory in memories] == [None] * 3
    finally:
        gc.enable()
    assert jit_function_of(jitted).stats.traces == 2
