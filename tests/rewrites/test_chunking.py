"""A huge product that flows into a loss is never held whole."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.support import assert_like_eager, leaf
from tgrad import ir, policy
from tgrad.rewrites.row_regions import _is_huge_product, rows_per_chunk

ROWS, WIDTH, CLASSES = 70, 4, 96


@pytest.fixture
def small_chunks(monkeypatch):
    small = {"chunk_bytes": 16 * CLASSES * 8, "gpu_tile": 16, "gpu_chunk_rows": 16}
    monkeypatch.setattr(policy, "DEFAULT", dataclasses.replace(policy.DEFAULT, **small))


def arguments():
    hidden, weight, bias = (
        leaf(*shape, dtype=torch.float64) for shape in ((ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,))
    )
    return hidden, weight, bias, torch.randint(CLASSES, (ROWS,))


def with_z_loss_and_accuracy(h, w, b, t):
    logits = F.linear(h.view(7, 10, WIDTH), w, b)
    loss = F.cross_entropy(logits.view(ROWS, -1), t, label_smoothing=0.1) + logits.logsumexp(-1).square().mean()
    return loss, logits.detach().amax(-1)


def distillation(h, w, b, t):
    teacher = F.linear(h.detach().sin(), w.detach().cos()).softmax(-1)
    return -(teacher * (F.linear(h, w) / b[0]).log_softmax(-1)).sum(-1).mean()


LOSSES = {
    "cross_entropy": lambda h, w, b, t: F.cross_entropy(F.linear(h.tanh(), w, b), t, ignore_index=3),
    "per_row": lambda h, w, b, t: F.cross_entropy(F.linear(h, w, b), t, reduction="none"),
    "nonlinear_in_the_sum": lambda h, w, b, t: F.linear(h, w, b).square().mean().sqrt(),
    "two_losses": lambda h, w, b, t: (F.linear(h, w).sin().sum(), F.linear(h, w).cos().sum(0) * b),
    "z_loss_and_accuracy": with_z_loss_and_accuracy,
    "distillation": distillation,
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_match_eager_to_second_order_in_chunks(name, small_chunks):
    args = arguments()
    jitted = assert_like_eager(LOSSES[name], args, "interpreter", order=2)
    report = tgrad.explain(jitted, args, target="sm_90")
    whole = ROWS * CLASSES * 8
    assert report.saved_bytes < whole / 2
    assert max(call.bytes / call.repeats for call in report.library_calls) < whole / 2


def with_backward(backward):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    Custom.backward = staticmethod(lambda ctx, g: backward(g))
    return lambda h, w, b, t: F.cross_entropy(Custom.apply(F.linear(h, w, b)), t)


@pytest.mark.parametrize("backward", [lambda g: g.clamp(-1e-3, 1e-3), torch.sign, lambda g: g + 1, lambda g: g * g])
def test_gradients_are_not_taken_early_through_a_backward_that_is_not_linear(backward, small_chunks):
    assert_like_eager(with_backward(backward), arguments(), "interpreter", order=2)


def test_gradients_are_taken_early_through_a_linear_backward(small_chunks):
    args = arguments()
    report = tgrad.explain(assert_like_eager(with_backward(lambda g: -2 * g), args, "interpreter"), args)
    assert {call.phase for call in report.library_calls} == {"forward"}


def test_chunks_on_each_back_end(small_chunks, backend, device):
    assert_like_eager(LOSSES["cross_entropy"], arguments(), backend, device)


def test_logits_that_are_needed_whole_are_left_whole(small_chunks):
    def centred(h, w, b, t):
        logits = F.linear(h, w, b)
        return (logits - logits.mean()).square().sum(), logits

    args = arguments()
    report = tgrad.explain(assert_like_eager(centred, args, "interpreter"), args, target="sm_90")
    assert len(report.library_calls) == 3


@pytest.mark.parametrize(("target", "chunks"), [("cpu", 16), ("sm_90", 4)])
def test_linear_cross_entropy_saves_little_and_multiplies_no_more_than_eager(target, chunks):
    with torch.device("meta"):
        fn, args = WORKLOADS["linear_cross_entropy"](1)
    report = tgrad.explain(fn, args, target=target)
    assert report.saved_bytes < 40 * 2**20
    products = [(call.phase, call.repeats) for call in report.library_calls if call.name != "loop"]
    assert products == [("forward", chunks)] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "width", "depth"), [(3000, 50257, 768), (16384, 128256, 4096), (8192, 50257, 768)])
def test_a_gpus_chunks_are_whole_tiles_and_are_not_cut_again(count, width, depth, dtype):
    def chunk_of(rows):
        a, b = (ir.full(1, shape, dtype, torch.device("meta")) for shape in ((rows, depth), (depth, width)))
        product = ir.matmul(a, b)
        return rows_per_chunk(product, policy.DEFAULT), _is_huge_product(product, policy.DEFAULT)

    rows, is_chunked = chunk_of(count)
    assert is_chunked
    assert rows % 128 == 0 and 256 <= rows <= count / 4
    assert not chunk_of(rows)[1]


def test_sums_fold_into_products(backend, device):
    def shared_weight(x, y, w, b):
        return x @ w + b, y @ w

    args = [leaf(*shape, dtype=torch.float64) for shape in ((2, 5, 3), (4, 3), (3, 6), (6,))]
    report = tgrad.explain(assert_like_eager(shared_weight, args, backend, device), args, target="sm_90")
    assert [kernel.phase for kernel in report.kernels] == ["backward"]  # the bias gradient
    assert [call.name for call in report.library_calls].count("addmm") == 2


def test_thin_products_fuse_with_their_neighbours(backend, device):
    def field(points, first, last):
        return (points @ first).tanh() @ last

    args = [leaf(*shape, dtype=torch.float64) for shape in ((1100, 2), (2, 128), (128, 1))]
    report = tgrad.explain(assert_like_eager(field, args, backend, device), args, target="sm_90")
    assert not report.library_calls


CAPPED_RUN = """
import resource, torch, tgrad
from benchmarks.workloads import WORKLOADS

def kib(field):
    return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])

def peak_of(function):
    open("/proc/self/clear_refs", "w").write("5")
    before = kib("VmRSS")
    loss = function(*args)
    gradients = torch.autograd.grad(loss, args[:2])
    return kib("VmHWM") - before, [loss.detach(), *gradients]

torch.set_num_threads(1)
fn, args = WORKLOADS["linear_cross_entropy"](1)
jitted, unlimited = tgrad.jit(fn, backend="c", strict=True), resource.getrlimit(resource.RLIMIT_DATA)
resource.setrlimit(resource.RLIMIT_DATA, ((kib("VmData") + 240 * 1024) * 1024, unlimited[1]))
try:
    fn(*args)
except RuntimeError as error:
    assert "allocate memory" in str(error)
else:
    raise SystemExit("eager fits under the cap")
_, got = peak_of(jitted)
resource.setrlimit(resource.RLIMIT_DATA, unlimited)
(peak, _), (eager_peak, expected) = peak_of(jitted), peak_of(fn)
torch.testing.assert_close(got, expected)
print(peak, eager_peak)
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="reads memory use from Linux's /proc")
def test_linear_cross_entropy_runs_under_a_cap_that_eager_exceeds():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # freed tensors leave the process at once
    done = subprocess.run([sys.executable, "-c", CAPPED_RUN], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    peak, eager_peak = map(int, done.stdout.split())
    assert peak <= eager_peak / 8


@pytest.mark.parametrize("order", [1, 2])
def test_a_recomputed_product_is_cut_as_before_even_where_it_is_needed_whole(order, small_chunks, monkeypatch):
    def fn(h, w, offsets):
        return (F.linear(h, w) * offsets).amax(1).square()

    def rounds_by_size(a, b, mm=torch.mm):
        return mm(a, b) * (1 + 1e-14 * len(a))

    monkeypatch.setattr(torch, "mm", rounds_by_size)
    assert_like_eager(fn, (*arguments()[:2], leaf(ROWS, CLASSES, dtype=torch.float64)), "interpreter", order=order)
