"""Loops are found, and give eager's results."""

import pytest
import torch

import tgrad
from tests.loop_cases import CASES, RUNS, leaf
from tests.support import assert_like_eager
from tgrad.frontend import size_limit
from tgrad.kernels.loop import LoopSummary
from tgrad.runtime.backends import Compiler

ROUNDS = 20
ON_TRITON = [
    "gated_sum",
    "discounted_returns",
    "filter_along_the_last_axis",
    "selective_scan",
    "layer_norm_gru",
    "best_path",
    "heat_equation",
    "wide_recurrent_layer",
]


def loops_of(report, phase="forward"):
    """How each of the pass's loops runs."""
    steps = [step for step in report.steps if step.phase == phase]
    kernels = ["kernel" for step in steps if step.kind == "kernel" and isinstance(step.launch.kernel, LoopSummary)]
    return kernels + ["host" for step in steps if step.name == "loop"]


@pytest.mark.parametrize("name", CASES)
def test_like_eager_to_second_order(name):
    fn, args = CASES[name](ROUNDS)
    assert_like_eager(fn, args, "interpreter", order=2)
    report = tgrad.explain(fn, args, target="sm_90")
    assert set(loops_of(report)) == {RUNS[name]} and loops_of(report, "backward")
    assert not report.unrolled


@pytest.mark.parametrize(("name", "backend"), [*((x, "c") for x in CASES), *((x, "triton") for x in ON_TRITON)])
def test_kernels(name, backend, device):
    assert_like_eager(*CASES[name](ROUNDS), backend, device)


@pytest.mark.parametrize("name", ["gated_sum", "selective_scan", "lstm_of_linear_layers", "wide_recurrent_layer"])
def test_third_order(name):
    assert_like_eager(*CASES[name](ROUNDS), "interpreter", order=3)


@pytest.mark.parametrize("rounds", [16, 17, 32, 33, 47])
def test_replayed_states_at_the_borders_of_segments(rounds):
    for backend in ("interpreter", "c"):
        assert_like_eager(*CASES["selective_scan"](rounds), backend)


def test_halves_are_rounded_in_each_round_as_in_eager(backend, device):
    fn, args = CASES["updates_in_place"](ROUNDS)
    assert_like_eager(fn, [x.detach().bfloat16() for x in args], backend, device, order=0, rtol=0, atol=0)


def test_each_round_draws_its_own_noise():
    def fn(x):
        h, states = torch.ones_like(x[0]), []
        for x_t in x:
            states.append(h := torch.nn.functional.dropout(x_t, 0.5) + 0 * h)
        return torch.stack(states)

    jitted, x = tgrad.jit(fn, strict=True), torch.ones(ROUNDS, 256, requires_grad=True)
    jitted(x)
    y = jitted(x)
    assert len(y.unique(dim=0)) == ROUNDS and 0.9 < y.mean() < 1.1
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert loops_of(tgrad.explain(fn, (x,))) == ["kernel"] and tgrad.stats(jitted).compiled_calls == 2


def test_an_index_out_of_range_in_a_round_raises_eagers_error():
    def fn(table, index):
        h = table[:, 0]
        for t in range(ROUNDS):
            h = h.sin() + (table * h[:, None]).gather(1, index[t])[:, 0]
        return h

    table, index = leaf(3, 5), torch.randint(5, (ROUNDS, 3, 1))
    jitted = assert_like_eager(fn, (table, index), "c")
    index[7, 1] = 5
    with pytest.raises(RuntimeError, match="index 5 is out of bounds"):
        jitted(table, index)


def test_a_loop_that_ends_by_a_test_runs_for_as_long_as_eagers():
    def fn(x):
        while x.abs().max() > 1e-3:
            x = 0.8 * x.sin()
        return x

    jitted = tgrad.jit(fn, strict=True)
    for scale in (1, 1, 0.05, 0.05, 1):
        x = torch.full((4,), float(scale), dtype=torch.float64)
        torch.testing.assert_close(jitted(x), fn(x))
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).eager_calls) == (2, 0)


def growing(x):
    for _ in range(ROUNDS):
        x = torch.cat([x, x[-1:].sin()]).cos()
    return x


def all_states(x):
    return [x := x.sin() for _ in range(ROUNDS)]


def layers(x, *weights):
    for w in weights:
        x = (x * w).tanh()
    return x


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: g.clamp(-0.1, 0.1))


def clipped(x):
    for _ in range(ROUNDS):
        x = Clipped.apply(x) * 1.5
    return x


@pytest.mark.parametrize(
    ("fn", "count", "reason"),
    [
        (growing, 1, "the shapes change from round to round"),
        (all_states, 1, "a gradient may be looked at in each round"),
        (layers, 1 + ROUNDS, "each round reads other tensors"),
        (clipped, 1, "whose backward is not linear"),
    ],
)
def test_explain_says_why_a_loop_is_not_rolled(fn, count, reason):
    args = [leaf(3) for _ in range(count)]
    assert_like_eager(fn, args, "interpreter")
    report = tgrad.explain(fn, args)
    assert not loops_of(report) and len(report.unrolled) == 1
    assert reason in report.unrolled[0] and "test_rolling.py" in report.unrolled[0]


def test_explain_shows_loops():
    report = tgrad.explain(*CASES["selective_scan"](ROUNDS))
    text = " ".join(str(report).split())
    assert "a loop of 20 rounds" in text and "keeps every 16th state" in text
    assert "def body(state" in report.graphs[0] and "reverse=True" in report.graphs[1]
    assert "runs 20 times" in str(tgrad.explain(*CASES["wide_recurrent_layer"](ROUNDS)))


def chain(x, steps):
    for _ in range(steps):
        x = x.sin() + 1
    return x


def irregular(x, steps):
    for t in range(steps):
        x = (torch.sin, torch.cos, torch.tanh)[hash((t, 1)) % 3](x)
    return x


def test_the_limit_on_size_counts_a_loop_once(monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_OPS", 50)
    assert_like_eager(lambda x: chain(x, 200), [leaf(3)], "interpreter")


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: irregular(x, 200), "more than 50 ops outside loops"),
        (lambda x: clipped(clipped(x)), "more than 50 ops outside loops .* not linear"),
        (lambda x: chain(x, 300), "more than 500 ops"),
    ],
)
def test_past_a_limit_a_function_runs_eagerly_and_builds_nothing(fn, message, monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_OPS", 50)
    monkeypatch.setattr(size_limit, "MAX_RECORDED_OPS", 500)
    monkeypatch.delattr(Compiler, "build")
    jitted, x = tgrad.jit(fn), leaf(3)
    with pytest.warns(tgrad.EagerFallbackWarning, match=message):
        torch.testing.assert_close([jitted(x), jitted(x)], [fn(x)] * 2)
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 0)


@pytest.mark.parametrize("way", ["early states", "late results", "every fourth"])
def test_no_zero_flows_through_rounds_that_get_no_gradient(way):
    def fn(x, gate):
        h, states, roots = x[0], [], []
        for x_t, open_t in zip(x, gate, strict=True):
            states.append(
                h := (open_t * (h.square() + x_t.square())).sqrt() if way != "late results" else h.sin() + x_t
            )
            roots.append((open_t * h.square()).sqrt())
        if way == "late results":
            return torch.stack(roots[:-ROUNDS]), torch.stack(roots[-ROUNDS:])
        return torch.stack(states[: -ROUNDS : 4 if way == "every fourth" else 1]), h

    x, gate = leaf(2 * ROUNDS, 3), torch.ones(2 * ROUNDS, 3, dtype=torch.float64)
    jitted = tgrad.jit(fn, strict=True, backend="interpreter")
    jitted(x, gate)
    gate[-5] = 0
    got, expected = (torch.autograd.grad(f(x, gate)[0].sum(), x)[0] for f in (jitted, fn))
    assert expected.isfinite().all() and loops_of(tgrad.explain(fn, (x, gate)))
    torch.testing.assert_close(got, expected)
