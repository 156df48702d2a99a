"""Bugs in tgrad, interrupts, threads, processes, other tools' hooks, huge graphs and leaks."""

import cProfile
import functools
import gc
import multiprocessing
import pstats
import re
import runpy
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.support import gradients, leaf, moved
from tgrad import ir, torch_private
from tgrad.frontend import lowerings
from tgrad.frontend.guards import Watcher
from tgrad.frontend.tracer import active_tracer
from tgrad.ir.calls import ValueChanged
from tgrad.runtime import comparison
from tgrad.runtime.backends import Compiler
from tgrad.runtime.interpreter import other_size

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
lenient = functools.partial(tgrad.jit, backend="interpreter")
same = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::tgrad.EagerFallbackWarning")


def wave(x):
    return x.sin() * x


def counting(x, count):
    count += 1
    return (x[:, 1:].T.sin() * torch.tensor([2.0, -1.0])).max(1).values


def broken(*args):
    raise ZeroDivisionError("planted")


def plant_in_lowering(monkeypatch, lowering):
    monkeypatch.setitem(lowerings.REAL, torch.ops.aten.sin.default, lowering)


def plant_in_programs(monkeypatch, phase, spoil):
    build = Compiler.build

    def spoiled(self, job):
        return spoil(build(self, job)) if job.phase == phase else build(self, job)

    monkeypatch.setattr(Compiler, "build", spoiled)


def off_by_one(program):
    return lambda inputs: [y + 1 for y in program(inputs)]


@ir.differentiated_by(lambda g, y, x: g * ir.sin(x))
def wrongly_derived_sine(x):
    return ir.sin(x)


FAULTS = {
    "wrong lowering": lambda patch: plant_in_lowering(patch, lambda site, x: x + 3),
    "failing lowering": lambda patch: plant_in_lowering(patch, broken),
    "failing build": lambda patch: plant_in_programs(patch, "forward", broken),
    "failing kernel": lambda patch: plant_in_programs(patch, "forward", lambda program: broken),
    "wrong kernel": lambda patch: plant_in_programs(patch, "forward", off_by_one),
    "wrong derivative": lambda patch: plant_in_lowering(patch, lambda site, x: wrongly_derived_sine(x)),
    "wrong backward kernel": lambda patch: plant_in_programs(patch, "backward", off_by_one),
    "failing backward build": lambda patch: plant_in_programs(patch, "backward", broken),
    "failing backward kernel": lambda patch: plant_in_programs(patch, "backward", lambda program: broken),
}


@pytest.fixture(autouse=True)
def _own_cache(request, monkeypatch, tmp_path):
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bug_gives_eagers_result_one_warning_and_a_script(fault, monkeypatch, tmp_path):
    jitted, count = lenient(counting), torch.zeros(())
    with monkeypatch.context() as patch:
        FAULTS[fault](patch)
        with pytest.warns(tgrad.EagerFallbackWarning, match="bug in tgrad") as caught:
            for x in (leaf(2, 4), leaf(2, 4), leaf(2, 4)):
                got, expected = jitted(x, count), counting(x, torch.zeros(()))
                same(*((y, torch.autograd.grad(y.sum(), x)) for y in (got, expected)))
        assert (len(caught), count) == (1, 3)
        script = re.search(r"reproduces it: (.*)", str(caught[0].message))[1]
        assert Path(script).is_relative_to(tmp_path.resolve())
        with pytest.raises(tgrad.NotCompilable, match="bug in tgrad"):
            runpy.run_path(script)
    runpy.run_path(script)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bug_raises_under_strict(fault, monkeypatch):
    FAULTS[fault](monkeypatch)
    with pytest.raises(tgrad.NotCompilable, match="bug in tgrad"):
        jit(counting)(leaf(2, 4), torch.zeros(())).sum().backward()


def test_a_program_that_fails_on_a_later_call_is_dropped(monkeypatch):
    def failing_later(program):
        runs = iter([program])
        return lambda inputs: next(runs, broken)(inputs)

    plant_in_programs(monkeypatch, "forward", failing_later)
    jitted, x = lenient(wave), leaf(3)
    with pytest.warns(tgrad.EagerFallbackWarning, match="planted") as caught:
        same([jitted(x) for _ in range(4)], [wave(x)] * 4)
    assert (len(caught), tgrad.stats(jitted).eager_calls) == (1, 3)


def test_a_wrong_random_kernel_is_caught_and_eager_gets_its_own_draws(monkeypatch):
    plant_in_programs(monkeypatch, "forward", off_by_one)
    x, results = leaf(50), []
    with pytest.warns(tgrad.EagerFallbackWarning, match="differed"):
        for fn in (lenient(F.dropout), F.dropout):
            torch.manual_seed(1)
            results.append(fn(x))
    same(*results)


def test_one_wrong_element_is_found_in_any_piece(monkeypatch):
    def spoil(program):
        def run(inputs):
            (y,) = program(inputs)
            y[-1, -1] += 9
            return [y]

        return run

    monkeypatch.setattr(comparison, "_PIECE", 16)
    plant_in_programs(monkeypatch, "forward", spoil)
    with pytest.raises(tgrad.NotCompilable, match="in 1 of 77 elements"):
        jit(wave)(torch.randn(7, 11))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_does_not_trip_the_check(dtype, backend, device):
    def sensitive(x):
        return (x - x.mean(1, keepdim=True)).sum(1), x.sin() ** 2 + x.cos() ** 2 - 1, x.exp().log() > x

    jitted = tgrad.jit(sensitive, backend=backend, strict=True)
    jitted(torch.randn(9, 300, dtype=dtype, device=device))
    assert tgrad.stats(jitted).compiled_calls == 1


def test_a_sum_that_cancels_to_zero_in_only_one_order_is_no_bug():
    def fn(x):
        return (x - x.mean()).mean() != 0

    differing = 0
    for _ in range(12):
        x, jitted = torch.randn(37), tgrad.jit(fn, backend="c", strict=True)
        differing += bool(jitted(x) != fn(x))
        assert tgrad.stats(jitted).compiled_calls == 1
    assert differing


def test_a_gradient_that_cancels_exactly_only_here_raises_no_false_alarm():
    def fn(x, wide):
        return x - wide.clone().copy_(x)  # eager sums one term in float32 and the other in float64

    x, wide, jitted = leaf(1, 16, 5), torch.randn(7, 16, 5, dtype=torch.float64), tgrad.jit(fn, strict=True)
    assert not torch.autograd.grad(jitted(x, wide), x, wide)[0].any()
    assert tgrad.stats(jitted).compiled_calls == 1


def test_a_disturbed_run_that_selects_other_elements_does_not_decide_the_check():
    def interpreted(rounding, with_checks):
        runs.append(rounding)
        if len(runs) == 2 or (not is_decided and not with_checks):
            raise other_size()
        return [torch.tensor([1.0 if with_checks else 2.0])]

    pairs, runs, is_decided = {0: (torch.tensor([1.0]), torch.tensor([2.0]))}, [], True
    comparison.compare(pairs, interpreted, 0)
    assert len(runs) == 3
    is_decided = False
    with pytest.raises(ValueChanged):  # the call then runs eagerly, and no bug is claimed
        comparison.compare(pairs, interpreted, 0)


def test_rounding_does_not_trip_the_check_of_gradients(backend, device):
    def sensitive(x, shift):
        centred = (x - x.mean(1, keepdim=True)).sum(1)
        return (x + shift).softmax(1), centred.abs(), (x.sin() ** 2 + x.cos() ** 2 - 1).relu()

    jitted, args = tgrad.jit(sensitive, backend=backend, strict=True), moved((leaf(9, 300), leaf(9, 1)), device)
    gradients(jitted(*args), args)
    assert tgrad.stats(jitted).compiled_calls == 1


def test_a_chaotic_loop_does_not_trip_the_checks():
    def logistic(x):
        for _ in range(64):
            x = 3.9 * x.sigmoid().logit() * (1 - x)
        return x

    jitted, x = tgrad.jit(logistic, backend="c", strict=True), torch.rand(4096, requires_grad=True)
    gradients(jitted(x), x)
    assert tgrad.stats(jitted).compiled_calls == 1


def test_the_check_of_gradients_runs_no_hook_and_draws_nothing():
    seen, x, state = [], leaf(3), torch.get_rng_state()
    hooked, retaining = x * 2, x * 3
    hooked.register_hook(seen.append)
    retaining.retain_grad()
    for args in ((x, x * 1), (hooked, leaf(3).detach()), (retaining, x.detach()), (x * 4, x.detach())):
        state = torch.get_rng_state()
        jit(lambda a, b: wave(a) * b)(*args)
        assert torch.equal(torch.get_rng_state(), state)
    assert not seen and x.grad is None and retaining.grad is None


# Interrupts


def ambient_state():
    flags = (torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), torch._C._is_multithreading_enabled())
    keys = repr(torch._C._dispatch_tls_local_exclude_set())
    return torch_private.foreign_context(), sys.getprofile(), sys.gettrace(), active_tracer.get(), flags, keys


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_in_the_function_leaves_what_it_leaves_in_eager(error):
    def fn(x, count, fails):
        count += 1
        if fails:
            raise error
        return wave(x)

    jitted, x, count, before = jit(fn), leaf(3), torch.zeros(()), ambient_state()
    with pytest.raises(error):
        jitted(x, count, True)
    assert (ambient_state(), count) == (before, 1)
    same(jitted(x, count, False), wave(x))


def test_an_interrupt_at_any_event_of_a_trace_leaves_no_mode_or_hook(monkeypatch):
    settle, countdown = Watcher._settle, [0]

    def interrupting(self):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise KeyboardInterrupt
        settle(self)

    monkeypatch.setattr(Watcher, "_settle", interrupting)
    jitted, x, before = jit(lambda x: F.relu(x).sin()), leaf(3), ambient_state()
    for event in range(1, 1000):
        countdown[0] = event
        try:
            y = jitted(x)
            break
        except KeyboardInterrupt:
            assert ambient_state() == before
    assert event > 10
    same(y, F.relu(x).sin())


@pytest.mark.parametrize("during", ["build", "run"])
def test_an_interrupt_after_the_trace_leaves_tensors_and_generators_untouched(during, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), leaf(5, 3)
    jitted, before = jit(model), [*(b.clone() for b in model.buffers()), torch.get_rng_state()]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        plant_in_programs(
            patch, "forward", interrupt if during == "build" else lambda run: lambda xs: interrupt(run(xs))
        )
        jitted(x)
    same([*model.buffers(), torch.get_rng_state()], before)
    jitted(x)
    assert model[0].num_batches_tracked == 1


def test_a_trace_during_the_recomputation_of_a_checkpoint():
    x = leaf(4)
    checkpoint(lambda x: jit(wave)(x), x, use_reentrant=False).sum().backward()
    same(x.grad, torch.autograd.grad(wave(x).sum(), x)[0])


# Threads and processes


@pytest.mark.parametrize("shared", [True, False], ids=["one function", "one each"])
def test_threads_trace_and_call_together(shared, backend, device):
    one, start = tgrad.jit(wave, backend=backend, strict=True), threading.Barrier(4)

    def work(number):
        jitted = one if shared else tgrad.jit(wave, backend=backend, strict=True)
        start.wait()
        for step in range(4):
            x = torch.randn(7 + (number + step) % 2, device=device, requires_grad=True)
            same(*((y := fn(x), torch.autograd.grad(y.sum(), x)) for fn in (jitted, wave)))

    if backend == "triton" and device.type == "cpu":
        start = threading.Barrier(1)  # the fixture that audits launches patches Triton for all threads
    with ThreadPoolExecutor(start.parties) as pool:
        list(pool.map(work, range(start.parties)))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    if shared:
        assert (tgrad.stats(one).traces, tgrad.stats(one).compiled_calls) == (2, 4 * start.parties)


def test_a_generator_from_a_trace_runs_while_another_thread_traces():
    def count():
        yield from range(len("abc"))

    def starts(x):
        numbers = count()
        return x + next(numbers), numbers

    def waits(x):
        inside.release()
        assert done.acquire(timeout=60)
        return x

    inside, done = threading.Lock(), threading.Lock()
    assert inside.acquire() and done.acquire()
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("ignore", tgrad.EagerFallbackWarning)
        _, numbers = tgrad.jit(starts)(torch.ones(2))
        other = pool.submit(tgrad.jit(waits), torch.ones(2))
        assert inside.acquire(timeout=60)
        rest = list(numbers)
        done.release()
        same(other.result(), torch.ones(2))
    assert rest == [1, 2]


@tgrad.jit(strict=True)
def augment(x):
    return x.sin() * x


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return augment(torch.arange(5.0 + index)), tgrad.stats(augment).compiled_calls


@pytest.mark.parametrize("method", [m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()])
def test_dataloader_workers_call_and_trace(method):
    augment(torch.arange(5.0))
    loader = torch.utils.data.DataLoader(Samples(), None, num_workers=1, multiprocessing_context=method, timeout=200)
    for index, (y, calls) in enumerate(loader):
        same(y, wave(torch.arange(5.0 + index)))
        assert calls > index


# Other tools


def test_profilers_keep_profiling():
    def afterwards():
        pass

    jitted, x = jit(wave), leaf(3)
    with cProfile.Profile() as profile:
        same(jitted(x), wave(x))
        afterwards()
    assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles
    with cProfile.Profile():  # the derivative of a library call is recorded too, after the trace
        jit(torch.linalg.inv)(leaf(3, 3)).sum().backward()
    with torch.profiler.profile() as profile:
        jitted(leaf(4)).sum().backward()
    assert "JittedBackward" in {event.name for event in profile.events()}
    assert tgrad.stats(jitted).compiled_calls == 2


def test_the_collectors_callbacks_are_not_taken_for_the_function():
    def timing(phase, info):
        time.perf_counter()

    jitted, x = jit(lambda x: x * len([[] for _ in range(5000)])), leaf(3)
    gc.callbacks.append(timing)
    try:
        same(jitted(x), x * 5000)
    finally:
        gc.callbacks.remove(timing)
    assert gc.isenabled()


def test_a_debugger_or_coverage_sees_the_traced_lines():
    lines, previous = [], sys.gettrace()

    def tracer(frame, event, argument):
        if frame.f_code is wave.__code__:
            lines.append((event, sorted(frame.f_locals)))
            return tracer
        return None

    jitted, x = jit(wave), leaf(3)
    sys.settrace(tracer)
    try:
        y = jitted(x)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)
    assert lines == [("call", ["x"]), ("line", ["x"]), ("return", ["x"])]
    same(y, wave(x))


# Size and memory


def test_a_hundred_thousand_calls_at_changing_sizes_leak_nothing():
    jitted = tgrad.jit(lambda x, scale: wave(x).sum(1) * scale, strict=True)

    def blocks_after(steps, longest):
        for step in range(steps):
            y = jitted(torch.ones(2 + step % longest, 2 + step % 7, requires_grad=True), 0.5 + step)
            if step % 10 == 0:
                y.backward(torch.ones_like(y))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(200, 20)
    assert blocks_after(100_000, 251) - before < 500
    assert tgrad.stats(jitted).traces <= 3
    assert tgrad.stats(jitted).compiled_calls == 100_200


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_a_dropped_module_frees_its_tensors_at_once(backend, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Unflatten(1, (2, 2))).to(device)
    jitted = tgrad.jit(model, backend=backend, strict=True)
    jitted(torch.randn(3, 4, device=device)).square().sum().backward()
    tensors = [weakref.ref(x) for x in (*model.parameters(), *model.buffers())]
    del model, jitted
    assert not any(ref() is not None for ref in tensors)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("fn", [wave, lambda x: wave(x)[1:], lambda x: x * x.tolist()[0], lambda x: x.to_sparse()])
def test_a_trace_keeps_no_argument_or_result(fn):
    jitted = lenient(fn)
    for _ in range(2):
        with warnings.catch_warnings(action="ignore"):
            y = jitted(x := leaf(4))
        tensors = weakref.ref(x), weakref.ref(y)
        del x, y
        assert [ref() for ref in tensors] == [None, None]
