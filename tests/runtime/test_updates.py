"""Optimizers' steps: equal to eager's, in place, in few launches, and never half made."""

import dataclasses
import signal
import sys

import pytest
import torch
from torch import nn

import tgrad
from tests.spying import spy_on_calls
from tests.support import assert_like_eager, gradients, leaf, moved
from tgrad import compile, policy
from tgrad._jit import jit_function_of
from tgrad.kernels.triton import backend as triton_backend
from tgrad.planner.schedule import Allocate
from tgrad.tools.benchmark.clocks import HostClock

FUSED = ["SGD", "Adam", "AdamW", "Adagrad"]
OPTIMIZERS = [
    *((name, {"foreach": x}) for name in [*FUSED, "RMSprop", "Adadelta", "NAdam", "RAdam", "Adamax"] for x in (0, 1)),
    *((name, {"fused": True}) for name in FUSED),
]


@pytest.fixture
def schedules(monkeypatch):
    made, schedule = [], compile.schedule
    monkeypatch.setattr(compile, "schedule", lambda *args: made.append(schedule(*args)) or made[-1])
    return made


def updated(schedule):
    """The positions of the inputs that its last phase stores into."""
    stored = {store.target.buffer for launch in schedule.updates for store in launch.kernel.stores}
    return [at for at, buffer in enumerate(schedule.inputs) if buffer in stored]


def train(jit, name, options, shapes, steps, device="cpu", dtype=torch.float64, clip=False):
    """The first step, which makes the state, is eager."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    momentum = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    optimizer = getattr(torch.optim, name)(params, lr=0.01, weight_decay=0.1, **momentum, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    def step():
        if clip:
            nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    jitted = jit(step)
    for at in range(steps):
        for param in params:
            param.grad = torch.randn_like(param)
        (jitted if at else step)()
        scheduler.step()
    return params, [param.grad for param in params], list(optimizer.state.values())


def assert_trains_like_eager(backend, name, options, shapes, steps, *args, **kwargs):
    made = []

    def jit(step):
        made.append(jitted := tgrad.jit(step, backend=backend, strict=True))
        made.append(spy_on_calls(jitted))
        return jitted

    own, eager = (train(wrap, name, options, shapes, steps, *args, **kwargs) for wrap in (jit, lambda step: step))
    exact = {"rtol": 1e-12, "atol": 1e-12} if own[0][0].dtype == torch.float64 else {}
    torch.testing.assert_close(own, eager, **exact)
    assert [x._version > 1 for x in own[0]] == [x._version > 1 for x in eager[0]]
    jitted, library_calls = made
    assert tgrad.stats(jitted).compiled_calls == steps - 1
    assert not set(library_calls) - {"to_device"}
    return jitted


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers_under_a_scheduler(name, options):
    jitted = assert_trains_like_eager("interpreter", name, options, [(3, 5), (7,)], 5)
    assert tgrad.stats(jitted).traces == 2


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_adamw_allocates_nothing_as_large_as_a_parameter(backend, device, options, schedules):
    assert_trains_like_eager(backend, "AdamW", options, [(8, 4, 3, 3), (50,)], 4, device)
    schedule = schedules[-1]
    assert all(not step.view.shape for step in schedule.steps if isinstance(step, Allocate))
    assert sum(bool(schedule.inputs[at].shape) for at in updated(schedule)) == 6


@pytest.mark.parametrize(("backend", "count", "most"), [("c", 50, 4), ("triton", 8, 12)])
def test_many_small_parameters_take_few_launches(backend, device, count, most, schedules):
    shapes = [(6, 5), (9,)] * count
    assert_trains_like_eager(backend, "AdamW", {"fused": True}, shapes, 4, device, torch.float32, clip=True)
    assert len(updated(schedules[-1])) == 5 * len(shapes)
    assert len(schedules[-1].work) <= most


def test_a_whole_step_needs_no_more_memory_than_eager():
    def peak(jit):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 200))
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 200)

        def step():
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step()
        step = jit(step)
        for _ in range(3):
            step()
        return step, HostClock().peak_bytes(step)

    (jitted, own), (_, eager) = peak(lambda step: tgrad.jit(step, strict=True)), peak(lambda step: step)
    assert tgrad.stats(jitted).eager_calls == 0
    assert 2 * 200 * 300 * 4 <= own <= eager


def test_equal_shapes_cost_no_more_builds():
    def fn(xs, ys):
        torch._foreach_addcmul_(xs, ys, ys, value=0.375)

    for count, builds in ((8, 1), (200, 0)):
        args = tuple([torch.randn(11, 13) for _ in range(count)] for _ in range(2))
        assert jit_function_of(assert_like_eager(fn, args, "c")).compiler.kernels_built == builds


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def rotate(a, b):
    """Each reads the other at other elements."""
    new_a, new_b = a + b.flip(0), b + a.roll(1, 1)
    a.copy_(new_a)
    b.copy_(new_b)


def read_old_and_new(a, b):
    old = a.t() * 2
    a.mul_(3)
    b.add_(old + a.flip(1))


HAZARDS = [
    (swap, 0),
    (rotate, 1),
    (read_old_and_new, 0),
    (lambda a, b: a.copy_(a.t() + b), 0),
    (lambda a, b: a.copy_(a.softmax(1)), 0),
    (lambda a, b: (b.add_(a.flip(0)), a.sin_()), 1),
    (lambda a, b: (a.sin_(), b.add_(a.flip(0))), 2),
    (lambda a, b: a.add_(b) @ b, 0),
    (lambda a, b: (a @ b, a.sum(), a.clone(), a.add_(b).exp()), 1),
    (lambda a, b: a.div_(a.norm()), 0),
    (lambda a, b: a[1:].add_(a[:-1].clone()), 0),
    (lambda a, b: a.add_(b[b.argmax(0)]), 0),
]


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize(("fn", "in_place"), HAZARDS)
def test_no_read_sees_the_wrong_value(fn, in_place, backend, device, schedules, monkeypatch):
    # Shuffles would keep these small tensors on chip, where no hazard arises.
    monkeypatch.setattr(policy, "DEFAULT", dataclasses.replace(policy.DEFAULT, shortest_shuffled_axis=64))
    jitted, args = tgrad.jit(fn, backend=backend, strict=True), (torch.randn(40, 40), torch.randn(40, 40))
    own, eager = moved(args, device), moved(args, device)
    for _ in range(2):
        torch.testing.assert_close((jitted(*own), own), (fn(*eager), eager), rtol=1e-4, atol=1e-3)
    assert tgrad.stats(jitted).compiled_calls == 2
    assert len(updated(schedules[-1])) == in_place


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("fn", [read_old_and_new, lambda a, b: (a.sin_(), b.add_(a.flip(0)))])
def test_a_shuffle_stays_out_of_the_last_phase(fn, backend, device):
    jitted, args = tgrad.jit(fn, backend=backend, strict=True), (torch.randn(40, 40), torch.randn(40, 40))
    own, eager = moved(args, device), moved(args, device)
    for _ in range(2):
        torch.testing.assert_close((jitted(*own), own), (fn(*eager), eager))
    assert tgrad.stats(jitted).compiled_calls == 2


def test_a_reduction_is_finished_before_the_update_that_reads_it(schedules):
    def fn(bias, rows):
        bias.sub_(rows.sum(0), alpha=0.1)

    jitted, bias, rows = tgrad.jit(fn, strict=True), torch.zeros(30), torch.ones(50, 30)
    for _ in range(3):
        jitted(bias, rows)
    torch.testing.assert_close(bias, torch.full((30,), -15.0))
    assert updated(schedules[-1]) == [1 - [x.shape for x in schedules[-1].inputs].index((50, 30))]


def test_a_program_that_raises_has_written_nothing(schedules):
    def fn(state, table, index):
        found = table[index]
        state.add_(1)
        return found

    jitted, state, table = tgrad.jit(fn, strict=True), torch.zeros(5), torch.randn(4, 5)
    for _ in range(2):
        jitted(state, table, torch.tensor([3]))
    with pytest.raises(IndexError):
        jitted(state, table, torch.tensor([4]))
    assert updated(schedules[0]) and state.tolist() == [2] * 5


def test_what_a_backward_pass_needs_is_not_overwritten():
    def fn(x, state):
        y = x * state.clone()
        state.mul_(2)
        return y

    jitted, x, state = tgrad.jit(fn, strict=True), leaf(9), torch.randn(9)
    for _ in range(3):
        expected = gradients(x * state.clone(), x)
        torch.testing.assert_close(gradients(jitted(x, state), x), expected)


def test_an_inference_tensor_is_refused_as_in_eager():
    jitted = tgrad.jit(lambda x: x.add_(1))
    for _ in range(2):
        jitted(torch.zeros(3))
    with torch.inference_mode():
        x = torch.zeros(3)
    with pytest.raises(RuntimeError, match="inference tensor outside InferenceMode"):
        jitted(x)


def count_in_four_ways(log):
    def fn(first, second, copied, cache):
        first.add_(1)
        second.add_(1)
        copied.copy_(copied.flip(0) + 1)
        cache[0] += 1
        if log is not None:
            log.append(1)

    return fn, (torch.zeros(3), torch.zeros(50), torch.zeros(4), torch.zeros(1 << 17))


@pytest.mark.parametrize("log", [None, []], ids=["without effects", "with effects"])
def test_an_interrupt_at_any_line_leaves_all_writes_or_none(log):
    fn, args = count_in_four_ways(log)
    jitted, countdown = tgrad.jit(fn, strict=True), [0]
    for _ in range(2):
        jitted(*args)

    def interrupt(frame, event, _):
        countdown[0] -= event == "line" and "tgrad" in frame.f_code.co_filename.replace(__file__, "")
        if countdown[0] == 0:
            raise KeyboardInterrupt
        return interrupt

    for line in range(1, 2000):
        countdown[0] = line
        with torch.enable_grad():
            sys.settrace(interrupt)
            try:
                jitted(*args)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
        assert len({x[0].item() for x in args} | ({len(log)} if log else set())) == 1
        if countdown[0] > 0:
            break
    assert 20 < line < 1999


def test_a_signal_between_triton_launches_waits_for_the_last(monkeypatch):
    fn, args = count_in_four_ways(None)
    jitted, emulate = tgrad.jit(fn, backend="triton", strict=True), triton_backend.emulate
    jitted(*args)

    def interrupted(run, *tensors, **options):
        if any(x is args[0] or x is args[1] for x in tensors):
            signal.raise_signal(signal.SIGINT)
        emulate(run, *tensors, **options)

    monkeypatch.setattr(triton_backend, "emulate", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jitted(*args)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [x[0].item() for x in args] == [2] * 4
