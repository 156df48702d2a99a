"""Loops among tgrad's other features."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.loop_cases import CASES, leaf
from tests.loops.test_rolling import ROUNDS, loops_of
from tests.stepping import assert_compiles
from tests.support import assert_like_eager, gradients

RECURRENCES = [name for name, workload in WORKLOADS.items() if workload.group == "recurrence"]


def compare(jitted, fn, args):
    got, expected = jitted(*args), fn(*args)
    torch.testing.assert_close((got, gradients(got, args)), (expected, gradients(expected, args)))


@pytest.mark.parametrize("name", RECURRENCES)
def test_workloads_take_few_launches_and_do_not_spill(name):
    with torch.device("meta"):
        fn, args = WORKLOADS[name](2)
    report = tgrad.explain(fn, args, target="sm_90")
    assert len(report.steps) <= 10 and loops_of(report) == loops_of(report, "backward") == ["kernel"]
    assert not any(kernel.resources.spill_bytes for kernel in report.kernels)


def test_a_selective_scan_saves_no_state():
    with torch.device("meta"):
        fn, args = WORKLOADS["selective_scan"](4)
    assert tgrad.explain(fn, args).saved_bytes <= 2 * sum(x.nbytes for x in args)


@pytest.mark.parametrize("name", ["gated_sum", "selective_scan", "layer_norm_gru", "wide_recurrent_layer"])
def test_a_new_length_builds_nothing(name):
    jitted, built = tgrad.jit(fn := CASES[name](0)[0], strict=True, backend="c"), []
    for rounds in (24, 31, 64):
        compare(jitted, fn, CASES[name](rounds)[1])
        built.append(tgrad.stats(jitted).kernels_built)
    assert len(set(built)) == 1 and tgrad.stats(jitted).compiled_calls == 3


def test_lengths_that_never_come_again_are_not_traced_for_ever():
    jitted = tgrad.jit(fn := CASES["gated_sum"](0)[0], backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning, match="traces are not being used again"):
        for rounds in range(16, 32):
            compare(jitted, fn, CASES["gated_sum"](rounds)[1])
    assert tgrad.stats(jitted).traces <= 10


@pytest.mark.parametrize("backend", ["interpreter", "c"])
def test_one_trace_serves_all_batch_sizes(backend):
    fn, (_, u) = CASES["layer_norm_gru"](ROUNDS)
    jitted = tgrad.jit(fn, strict=True, backend=backend)
    for batch in (2, 3, 5, 8, 21):
        compare(jitted, fn, (leaf(ROUNDS, batch, 18), u))
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).eager_calls) == (2, 0)
    assert loops_of(tgrad.explain(jitted, (leaf(ROUNDS, 6, 18), u))) == ["kernel"]


def test_a_number_that_changes_from_call_to_call():
    def fn(x, rate):
        for t in range(ROUNDS):
            x = x + rate * (t + 1) * x.sin()
        return x

    jitted = tgrad.jit(fn, strict=True)
    for rate in (0.01, 0.02, 0.03, 0.04):
        compare(jitted, fn, (leaf(5), rate))
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).eager_calls) == (2, 0)


def test_a_whole_step_of_a_recurrent_network():
    reports = []

    def job(jit):
        cell, head = nn.LSTMCell(3, 6).double(), nn.Linear(6, 1).double()
        optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()])

        def step(x):
            state, out = None, []
            for x_t in x:
                state = cell(x_t, state)
                out.append(head(state[0]))
            loss = torch.stack(out).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        jitted = jit(step)

        def run(number):
            x = torch.randn(ROUNDS, 2, 3, dtype=torch.float64)
            reports.extend([tgrad.explain(jitted, (x,))] if number == 4 else [])
            return jitted(x), list(cell.parameters())

        return run

    assert_compiles(job)
    assert loops_of(reports[-1]) == ["kernel"] * 2 and len(reports[-1].steps) < 40


TRANSFORMS = {
    "vmap": lambda f: lambda x, *rest: torch.vmap(lambda x: f(x, *rest))(torch.stack([x, 2 * x])),
    "grad": lambda f: torch.func.grad(lambda *args: f(*args).sin().sum(), (0, 1)),
    "jvp": lambda f: lambda *args: torch.func.jvp(f, args, args),
    "jacrev": lambda f: torch.func.jacrev(lambda *args: f(*args).flatten()[-3:], (0, 1)),
    "hessian": lambda f: (
        lambda x, *rest: torch.func.hessian(lambda s: f(s[0] * x + s[1], *rest).sin().sum())(x.new_ones(2))
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["gated_sum", "selective_scan", "lstm_of_linear_layers"])
def test_under_torch_func(name, transform):
    fn, args = CASES[name](ROUNDS)
    jitted = tgrad.jit(fn, strict=True, backend="interpreter")
    for _ in range(2):
        torch.testing.assert_close(TRANSFORMS[transform](jitted)(*args), TRANSFORMS[transform](fn)(*args))
    assert tgrad.stats(jitted).compiled_calls >= 1


def test_batched_cotangents():
    fn, args = CASES["selective_scan"](ROUNDS)
    seeds = torch.randn(2, *fn(*args).shape, dtype=torch.float64)
    found = [
        torch.autograd.grad(f(*args), args, seeds, is_grads_batched=True) for f in (tgrad.jit(fn, strict=True), fn)
    ]
    torch.testing.assert_close(*found)


def test_a_tangent_where_a_norm_is_zero():
    def fn(x):
        h = torch.zeros_like(x[0])
        for x_t in x:
            h = x_t + h.norm(dim=-1, keepdim=True)
        return h

    x = torch.cat([torch.zeros(3, 2, 4), torch.randn(ROUNDS, 2, 4) / 9]).double()
    jitted = tgrad.jit(fn, strict=True, backend="interpreter")
    for _ in range(2):
        torch.testing.assert_close(*(torch.func.jvp(f, (x,), (x + 1,)) for f in (jitted, fn)))


class ByGradMode(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 0.9)
    backward = staticmethod(lambda ctx, g: g * (0.8 if torch.is_grad_enabled() else 0.7))


@pytest.mark.parametrize("order", [1, 2])
def test_a_custom_backward_that_reads_the_grad_mode(order):
    def fn(x):
        h = x[0]
        for x_t in x:
            h = ByGradMode.apply(h).sin() + ByGradMode.apply(x_t)
        return h

    assert_like_eager(fn, [leaf(ROUNDS, 3)], "interpreter", order=order)


def test_a_returned_state_from_the_middle_gets_its_whole_gradient():
    def fn(x, w):
        h, states = x[0], []
        for x_t in x:
            states.append(h := torch.tanh(h * w + x_t))
        return states[ROUNDS], h

    args = leaf(2 * ROUNDS + 1, 3), leaf(3)
    runs = [f(*args) for f in (tgrad.jit(fn, strict=True), fn)]
    torch.testing.assert_close(
        *(torch.autograd.grad(last.sum() + middle.sum(), (middle, *args)) for middle, last in runs)
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_over_stretches_of_time(reentrant):
    scan, (x, w) = CASES["last_state_alone"](ROUNDS)
    jitted = tgrad.jit(
        fn := lambda x, w: sum(checkpoint(scan, part, w, use_reentrant=reentrant) for part in (x, x.cos())), strict=True
    )
    found = []
    for f in (jitted, fn):
        x.grad = w.grad = None
        f(x, w).sin().sum().backward()
        found.append((x.grad, w.grad))
    torch.testing.assert_close(*found)
    assert tgrad.stats(jitted).compiled_calls == 1


def test_a_memory_budget_is_kept():
    def fn(h, w):
        for _ in range(64):
            h = torch.tanh(h @ w)
        return h

    args = leaf(40, 6), leaf(6, 6, scale=0.5)
    jitted = tgrad.jit(fn, strict=True, backend="interpreter", memory_budget=0.4)
    compare(jitted, fn, args)
    assert tgrad.explain(jitted, args).trades[0].share <= 0.4


def test_a_loop_of_4096_steps_passes_gradcheck():
    def fn(x, w):
        h = torch.zeros_like(x[0])
        for x_t in x:
            h = torch.tanh(h * w + x_t) + 0.1 * x_t.sin() - 0.1 * h
        return h

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tgrad.gradcheck(tgrad.jit(fn, strict=True), (leaf(4096, 3), leaf(3, scale=0.5)), fast_mode=True)
