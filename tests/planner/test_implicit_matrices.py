"""Matrices between products are computed a block at a time, at every order, and give eager's results."""

import math
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tgrad
from benchmarks.problem import full_size
from benchmarks.workloads import WORKLOADS
from tests import attention_cases
from tests.attention_cases import CASES, places, scores
from tests.fuzz.backends import prepared
from tests.support import assert_like_eager, gradients, leaf, moved
from tgrad import policy

MIB = 1 << 20
ON_TRITON = ["causal", "window_with_a_finite_fill", "an_extra_column", "contrastive_loss", "best_matches"]


@pytest.fixture
def small(monkeypatch):
    """Takes matrices of a few blocks down the path of large ones."""
    thresholds = {"implicit_side": 20, "implicit_elements": 1, "implicit_widening": 1, "unbatched_widening": 1}
    monkeypatch.setattr(policy, "DEFAULT", policy.Policy(verify=True, **thresholds))


def operands(rows=75, columns=83, depth=12, dtype=torch.float64):
    return leaf(2, 2, rows, depth, dtype=dtype), *(leaf(2, 2, columns, depth, dtype=dtype) for _ in range(2))


def on_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def blockwise(report):
    return [step for step in report.kernels if step.launch.kernel.matrix]


def largest_buffer(report):
    return max(buffer.elements for step in report.steps for buffer in (*step.reads, *step.writes))


def assert_implicit(fn, args, backend, device="cpu", **options):
    assert blockwise(tgrad.explain(fn, args, target="cpu" if backend == "c" else "sm_90"))
    return assert_like_eager(fn, args, backend, device, **options)


@pytest.mark.parametrize("name", CASES)
def test_c_gives_eagers_first_and_second_derivatives(name, small):
    assert_implicit(CASES[name], operands(), "c", order=2)


@pytest.mark.parametrize("name", CASES)
def test_the_plans_for_a_gpu_give_them_too(name):
    with prepared("planner", {"implicit_side": 20}) as backend:
        assert_like_eager(CASES[name], operands(40, 45, 6), backend, order=2)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("name", ON_TRITON)
def test_triton_gives_eagers_gradients(name, small, backend, device):
    args = operands(70, 67, dtype=torch.float32)
    assert_implicit(lambda *xs: CASES[name](*(x[:, :1] for x in xs)), args, backend, device, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("name", [name for name in CASES if name != "contrastive_loss"])
def test_no_matrix_is_in_memory_at_any_order(name, target):
    report = tgrad.explain(CASES[name], tuple(on_meta(2, 2, 1024, 16) for _ in range(3)), target=target, order=2)
    assert largest_buffer(report) < 1024 * 1024


@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group == "attention"])
def test_workloads_move_little_more_than_their_inputs_and_results(name):
    fn, args = WORKLOADS[name]()
    args = tuple(torch.empty_like(x, device="meta").requires_grad_(x.requires_grad) for x in args)
    least = sum(x.nbytes * (1 + x.requires_grad) for x in args) + 2 * fn(*args).nbytes
    assert sum(step.bytes for step in tgrad.explain(fn, args, target="sm_90").steps) <= 8 * least + 32 * MIB


@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group == "attention"])
def test_workloads_in_bfloat16_have_blockwise_kernels(name):
    fn, args = full_size(name, torch.bfloat16)
    kernels = blockwise(tgrad.explain(fn, tuple(args), target="sm_90"))
    assert kernels and all("tl.dot(" in step.source for step in kernels)


def test_attention_takes_one_kernel_forward_and_one_for_each_kept_axis_backward():
    args = tuple(on_meta(4, 8, 2048, 64) for _ in range(3))
    on_gpu, on_cpu = (tgrad.explain(attention_cases.causal, args, target=target) for target in ("sm_90", "cpu"))
    assert [len(re.findall(r"[=+] dot_\w*parts\(", step.source)) for step in on_gpu.steps] == [2, 5, 4]
    assert len(on_cpu.steps) == 2
    assert [value.type for value in on_gpu.saved if not value.is_input] == ["f32[4, 8, 2048, 1]"] * 2


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_bias_that_learns(backend, device, batch, small):
    def fn(q, k, v, bias):
        return (scores(q, k) + bias).softmax(-1) @ v

    args = (*(leaf(batch, 1, 37, 8) for _ in range(3)), leaf(1, 37, 37))
    assert_implicit(fn, args, backend, device, order=2 if backend == "c" else 1, atol=1e-4, rtol=1e-4)
    large = (*(on_meta(batch, 2, 1024, 16) for _ in range(3)), on_meta(2, 1024, 1024))
    report = tgrad.explain(fn, large, target="cpu" if backend == "c" else "sm_90")
    written = [buffer for step in report.steps for buffer in step.writes if buffer.elements >= MIB]
    assert [buffer.elements for buffer in written] == [2 * MIB]


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_operands_that_are_expanded(backend, device, small):
    q, k, v = leaf(1, 30, 8), leaf(1, 1, 8).expand(1, 40, 8), leaf(1, 40, 1).expand(1, 40, 8)
    assert_implicit(
        lambda q, k, v: attention_cases.causal(q, k, v).sum(), (q, k, v), backend, device, atol=1e-4, rtol=1e-4
    )


def test_a_table_of_biases_by_distance(small):
    def fn(q, k, v, table):
        i, j = places(q, k)
        return (scores(q, k) + table[(j - i).clamp(-8, 8) + 8].permute(2, 0, 1)).softmax(-1) @ v

    assert_implicit(fn, (*operands(), leaf(17, 2, dtype=torch.float64)), "c", order=2)


def test_weights_that_are_returned_too(small):
    def fn(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v, weights

    assert_implicit(fn, operands(), "c", order=2)


def test_a_matrix_that_a_library_call_needs_stays_with_the_library():
    def fn(q, k, v):
        return scores(q, k).sort(-1).values.softmax(-1) @ v

    with torch.no_grad():
        assert not blockwise(tgrad.explain(fn, tuple(on_meta(2, 2, 1024, 16) for _ in range(3)), target="sm_90"))


@pytest.mark.parametrize("shapes", [[(2, 2, 64, 16)] * 3, [(4096, 256), (1024, 256), (1024, 256)]])
def test_small_matrices_and_feed_forward_layers_stay_with_the_library(shapes):
    assert not blockwise(tgrad.explain(attention_cases.plain, tuple(on_meta(*x) for x in shapes), target="sm_90"))


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("fill", [-math.inf, -1e9])
@pytest.mark.parametrize("weights", ["softmax", "safe", "zeroed"])
def test_rows_that_are_all_masked(backend, device, fill, weights, small):
    def fn(q, k, v):
        i, j = places(q, k)
        s = scores(q, k).masked_fill(j > i - 70, fill)
        found = torch.ops.aten._safe_softmax(s, -1) if weights == "safe" else s.softmax(-1)
        return (found.masked_fill(j > i - 70, 0) if weights == "zeroed" else found) @ v

    args = leaf(1, 140, 8), leaf(1, 70, 8), leaf(1, 70, 8)
    assert_implicit(fn, args, backend, device, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("name", ["causal", "added_mask", "window_with_a_finite_fill", "sigmoid_weights"])
def test_masked_blocks_are_not_computed(backend, device, name, small):
    """A NaN among the last values reaches a row only through a product with a zero weight."""
    q, k, v = (torch.randn(1, 200, 8, device=device) for _ in range(3))
    poisoned = v.index_fill(1, torch.tensor(199, device=device), math.nan)
    fn = tgrad.jit(CASES[name], backend=backend, strict=True)
    fn(q, k, v)
    torch.testing.assert_close(fn(q, k, poisoned)[:, :128], CASES[name](q, k, v)[:, :128])
    assert tgrad.stats(fn).eager_calls == 0


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("fill", [-math.inf, -1e4])
def test_a_masked_value_that_is_rounded_to_bfloat16_still_skips_its_blocks(backend, device, fill, small):
    def fn(q, k, v):
        i, j = places(q, k)
        return ((q @ k.mT).masked_fill(j > i, fill) / 3).softmax(-1) @ v

    q, k, v = (torch.randn(1, 200, 8, dtype=torch.bfloat16, device=device) for _ in range(3))
    poisoned = v.index_fill(1, torch.tensor(199, device=device), math.nan)
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    jitted(q, k, v)
    got, exact = jitted(q, k, poisoned)[:, :128], fn(q.double(), k.double(), v.double())[:, :128]
    assert (got - exact).norm() <= 2 * (fn(q, k, v)[:, :128] - exact).norm()
    assert tgrad.stats(jitted).eager_calls == 0


def test_dropout_draws_the_same_mask_in_every_pass(small):
    def fn(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.25) @ v

    q, k, _ = operands(40, 24, 8)
    identity = torch.eye(24, dtype=q.dtype).expand(2, 2, -1, -1).clone().requires_grad_()
    jitted = tgrad.jit(fn, backend="c", strict=True)
    jitted(q, k, identity)
    dropped = jitted(q, k, identity)
    kept = dropped != 0
    expected = (scores(q, k).softmax(-1) * kept / 0.75) @ identity
    assert 0.7 < kept.double().mean() < 0.8 and tgrad.stats(jitted).eager_calls == 0
    torch.testing.assert_close(*([y, gradients(y, (q, k, identity))] for y in (dropped, expected)))
    report = tgrad.explain(fn, tuple(on_meta(2, 2, 1024, 16) for _ in range(3)), target="sm_90", order=2)
    assert largest_buffer(report) < MIB


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_error_in_halves_is_at_most_twice_eagers(backend, device, dtype, small):
    args = moved([leaf(1, 2, 96, 32, dtype=dtype) for _ in range(3)], device)
    jitted, seed = tgrad.jit(attention_cases.causal, backend=backend, strict=True), torch.randn_like(args[0])

    def step(fn, wide=dtype):
        inputs = [x.detach().to(wide).requires_grad_() for x in args]
        return (y := fn(*inputs), *torch.autograd.grad(y, inputs, seed.to(wide)))

    runs = step(jitted), step(attention_cases.causal), step(attention_cases.causal, torch.float64)
    assert all((got - exact).norm() <= 2 * (eager - exact).norm() for got, eager, exact in zip(*runs, strict=True))
    assert tgrad.stats(jitted).eager_calls == 0


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_lengths_that_change(backend, device, small):
    jitted = tgrad.jit(attention_cases.causal, backend=backend, strict=True)
    for rows, columns in [(40, 50), (45, 66), (70, 33), (2, 5)]:
        args = moved([leaf(1, n, 8) for n in (rows, columns, columns)], device)
        torch.testing.assert_close(*([y := fn(*args), gradients(y, args)] for fn in (jitted, attention_cases.causal)))
    assert tgrad.stats(jitted).traces <= 3 and tgrad.stats(jitted).eager_calls == 0


def test_results_do_not_depend_on_the_number_of_threads():
    args, runs = [leaf(1, 2, 600, 16) for _ in range(3)], []
    jitted = tgrad.jit(attention_cases.causal, backend="c", strict=True)
    assert blockwise(tgrad.explain(attention_cases.causal, tuple(args)))
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append([y := jitted(*args), gradients(y, args)])
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_label_out_of_range_raises_eagers_error(small):
    jitted = tgrad.jit(lambda a, b, labels: F.cross_entropy(a @ b.T, labels), backend="c", strict=True)
    a, b, labels = leaf(30, 4), leaf(40, 4), torch.arange(30)
    torch.testing.assert_close(jitted(a, b, labels), F.cross_entropy(a @ b.T, labels))
    with pytest.raises(IndexError, match="out of bounds"):
        jitted(a, b, labels + 11)


def test_tangents_and_gradcheck(small):
    args = operands(24, 28, 4)
    tangents = tuple(map(torch.randn_like, args))
    got = tgrad.jvp(attention_cases.causal, args, tangents, backend="c", strict=True)
    torch.testing.assert_close(got, torch.func.jvp(attention_cases.causal, args, tangents))
    assert tgrad.gradcheck(attention_cases.causal, args, order=2, fast_mode=True)


CAPPED_RUN = """
import resource, torch, tgrad
import torch._dynamo  # some releases import it on their first meta op, which is no part of a step
from benchmarks.workloads import WORKLOADS

def kib(field):
    return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])

def step(function, length):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, length, 32, requires_grad=at > 0) for at in range(3))
    open("/proc/self/clear_refs", "w").write("5")
    before, loss = kib("VmRSS"), function(q, k, v)
    results = [loss.detach(), *torch.autograd.grad(loss, (k, v))]
    return kib("VmHWM") - before, results

torch.set_num_threads(1)
fn, _ = WORKLOADS["attention_gradient_penalty"](64)
jitted = tgrad.jit(fn, backend="c", strict=True, dynamic=False)
(eager_peak, expected), (_, got) = step(fn, 2048), step(jitted, 2048)
torch.testing.assert_close(got, expected)
cap = 16 * eager_peak // 10  # eager's memory grows with the square of the length
resource.setrlimit(resource.RLIMIT_DATA, ((kib("VmData") + cap) * 1024, resource.RLIM_INFINITY))
step(jitted, 8192)
assert tgrad.stats(jitted).eager_calls == 0
print(step(jitted, 2048)[0], step(jitted, 8192)[0], cap)
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="reads memory use from Linux's /proc")
def test_a_long_gradient_penalty_runs_under_a_tenth_of_eagers_memory():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # freed tensors leave the process at once
    done = subprocess.run([sys.executable, "-c", CAPPED_RUN], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    short, long, cap = map(int, done.stdout.split())
    assert long <= 5 * short and long < cap / 4


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("depth", [16, 64, 128])
def test_every_kernel_gives_a_score_the_same_bits(depth, dtype, backend, device, small):
    """One unit in the last place of these would turn a weight of 1 into 0 or infinity."""

    def fn(q, k, v):
        return (2.0**60 * (q @ k.mT)).softmax(-1) @ v

    length = 160 if device.type == "cpu" else 2048
    args = moved([leaf(1, length, depth, dtype=dtype) for _ in range(3)], device)
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    assert blockwise(tgrad.explain(fn, args, target="sm_90"))
    jitted(*args).sum().backward()
    assert args[2].grad[..., 0].double().sum().item() == pytest.approx(length, rel=1e-3)  # each row's weights add to 1
    assert tgrad.stats(jitted).compiled_calls == 1


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("value", [math.inf, math.nan, torch.finfo().max])
@pytest.mark.parametrize("operand", [1, 2], ids=["keys", "values"])
def test_float32_products_keep_extreme_values(operand, value, backend, device, small):
    def fn(q, k, v):
        return (q @ k.mT).sigmoid() @ v

    args = [torch.randn(1, 70, 8) / 8 for _ in range(3)]
    args[operand][0, 3, 2], args[0][0, 5, 2], args[0][0, 6, 2] = value, 0.0, 0.5
    assert_implicit(fn, args, backend, device)


def test_a_backward_pass_that_needs_the_scores_whole_rounds_them_as_the_forward_pass_did():
    def fn(q, k, v, u, w):  # the bias is too deep a product for its gradients to be taken by blocks
        return (1e20 * (q @ k.mT) + (u @ w).tanh()).softmax(-1) @ v

    args = *operands(), leaf(2, 2, 75, 300, dtype=torch.float64), leaf(2, 2, 300, 83, dtype=torch.float64)
    with prepared("planner", {"implicit_side": 20}) as backend:  # which sums in another order than the library
        jitted = tgrad.jit(fn, backend=backend, strict=True)
        torch.testing.assert_close(gradients(jitted(*args), args), gradients(fn(*args), args))
    assert tgrad.stats(jitted).compiled_calls == 1


@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["budget", "checkpoint"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_scores_that_the_library_made_and_a_kernel_repeats_get_a_new_maximum(name, is_checkpointed):
    def block(q, k, v):
        x = 1e20 * (q @ k.mT)
        y = getattr(x, name)(-1)
        return y if name == "logsumexp" else y @ v, x.detach().argsort(-1)  # a sort needs the scores whole

    def fn(*args):
        y, order = checkpoint(block, *args, use_reentrant=False) if is_checkpointed else block(*args)
        return y.square(), order  # whose derivative has `y` saved

    args = operands()
    with prepared("planner", {"implicit_side": 20}) as backend:
        jitted = tgrad.jit(fn, backend=backend, strict=True, memory_budget=None if is_checkpointed else 0.5)
        torch.testing.assert_close(gradients(jitted(*args), args), gradients(fn(*args), args))
    assert tgrad.stats(jitted).compiled_calls == 1
