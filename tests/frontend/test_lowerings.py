"""What the OpInfo samples leave out: edges, second derivatives, inner gradients, errors, and what fuses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.spying import library_calls
from tests.support import assert_like_eager, leaf
from tgrad import ir
from tgrad.frontend.lowerings import REAL
from tgrad.frontend.lowerings.registry import Site
from tgrad.frontend.schemas import aten
from tgrad.runtime.interpreter import evaluate

INF, NAN = math.inf, math.nan
LABELS, ROWS = torch.tensor([2, 0, -100, 5]), torch.tensor([[3, 0], [1, 3]])


def double(*shape):
    return leaf(*shape, dtype=torch.float64)


def image(x):
    return x.view(1, 1, 4, 6)


def activated(activation):
    return lambda x, w: activation(x * w * 3)


ACTIVATIONS = "tanh sigmoid relu gelu silu mish elu elu_ softplus leaky_relu logsigmoid hardtanh hardswish glu"
# Each takes a matrix of 4 by 6 and a vector of 6.
WITH_BACKWARD_OPS = {
    **{name: activated(getattr(F, name)) for name in ACTIVATIONS.split()},
    "gelu tanh": lambda x, w: F.gelu(x * w, approximate="tanh"),
    "prelu": F.prelu,
    "abs": lambda x, w: (x * w).abs(),
    "slices": lambda x, w: x[1] * w + x[:, 1::2].sum() + x.diagonal(1).sum() + x.unfold(1, 3, 2).sum(),
    "softmax": lambda x, w: (x * w).softmax(0),
    "cross entropy": lambda x, w: F.cross_entropy(x, LABELS, w.detach().abs()) * w,
    "mse": lambda x, w: F.mse_loss(x, w.expand(4, 6)),
    "huber": lambda x, w: F.huber_loss(x, w.expand(4, 6)) + F.smooth_l1_loss(x, w.expand(4, 6), reduction="none"),
    "bce": lambda x, w: F.binary_cross_entropy(x.sigmoid(), w.sigmoid().expand(4, 6)),
    "layer norm": lambda x, w: F.layer_norm(x, (6,), w, w * 2),
    "rms norm": lambda x, w: F.rms_norm(x, (6,), w),
    "group norm": lambda x, w: F.group_norm(x.view(2, 2, 6).mT.contiguous(), 2, w, w * 2),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w, w * 2, training=True),
    "batch norm in eval": lambda x, w: F.batch_norm(x, x.new_ones(6), x.new_ones(6) * 2, w, w * 2),
    "embedding": lambda x, w: F.embedding(ROWS, x, padding_idx=0) * w,
    "indexing": lambda x, w: x[ROWS] * w + x.gather(0, ROWS).sum(),
    "extremes": lambda x, w: (x * w).max(0).values + x.amin() + x.clamp(min=w).sum(0),
    "norms": lambda x, w: (x * w).norm(dim=0) + x.std(0) + x.logsumexp(0),
}
OTHERS = {
    "max pool": lambda x, w: F.max_pool2d(image(x * w), 3, 2, 1),
    "avg pool": lambda x, w: F.avg_pool2d(image(x * w), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pools": lambda x, w: (
        F.adaptive_avg_pool2d(image(x), (3, 4)) * F.adaptive_max_pool2d(image(x * w), (3, 4))
    ),
    "bicubic": lambda x, w: F.interpolate(image(x * w), (7, 5), mode="bicubic"),
    "nearest": lambda x, w: F.interpolate(image(x * w), (8, 9)),
    "scatter": lambda x, w: x.scatter(0, ROWS[:1], (x * w)[3:, :2]) * x.index_add(0, ROWS[0], x[:2] * w),
    "rearranging": lambda x, w: F.pad(x.roll(1, 0).flip(1).tril() * w, (2, 1), "replicate").repeat(2, 1),
    "gamma": lambda x, w: (x * w).lgamma(),
    "inverse erf": lambda x, w: (x * w).tanh().erfinv(),
}


def with_inner_gradient(fn):
    def gradient(x, w):
        return torch.autograd.grad(fn(x, w).sin().sum(), (x, w), create_graph=True)

    return gradient


@pytest.mark.parametrize("name", [*WITH_BACKWARD_OPS, *OTHERS])
def test_fuses_and_agrees_to_second_order(name):
    fn, args = (WITH_BACKWARD_OPS | OTHERS)[name], (double(4, 6), double(6))
    assert_like_eager(lambda x, w: fn(x, w).sin(), args, "interpreter", order=2)
    assert library_calls(fn, args) == set()


@pytest.mark.parametrize("name", WITH_BACKWARD_OPS)
def test_inner_gradients_fuse_and_are_differentiable(name):
    fn, args = with_inner_gradient(WITH_BACKWARD_OPS[name]), (double(4, 6), double(6))
    assert_like_eager(fn, args, "interpreter")
    assert library_calls(fn, args) == set()


@pytest.mark.parametrize("name", ["rms norm", "batch norm"])
def test_inner_gradients_of_norms_in_kernels(name, backend, device):
    """On a GPU these dispatch cuDNN's batch norm and the fused RMS norm."""
    assert_like_eager(with_inner_gradient(WITH_BACKWARD_OPS[name]), (double(4, 6), double(6)), backend, device)


@pytest.mark.parametrize("name", ["max pool", "scatter"])
def test_windows_and_indices_in_kernels(name, backend, device):
    rows = ROWS.to(device)
    fn = OTHERS[name] if name != "scatter" else lambda x, w: x.index_put((rows[0],), w) * F.embedding(rows, x).sum()
    assert_like_eager(fn, (double(4, 6), double(6)), backend, device)


def lowered(op, *args):
    """Evaluates the lowering of an op that has no CPU kernel."""
    values = {
        ir.placeholder("x", x.shape, x.dtype, x.device, tracked=False): x for x in args if isinstance(x, torch.Tensor)
    }
    nodes = iter(list(values))
    site = Site([ir.TensorType.of(args[0])], None)
    roots = REAL[op](site, *(next(nodes) if isinstance(x, torch.Tensor) else x for x in args))
    for node in ir.ancestors([*roots, *site.writes.values()]):
        if node not in values:
            values[node] = evaluate(node, *(values[x] for x in node.inputs))
    return [values[x].squeeze() for x in (*roots, *site.writes.values())]


def test_the_fused_rms_norm_of_gpus():
    x, w, g = double(4, 6), double(6), torch.randn(4, 6, dtype=torch.float64)
    expected = F.rms_norm(x, (6,), w)
    y, rstd = lowered(aten._fused_rms_norm.default, x, [6], w, None)
    found = lowered(aten._fused_rms_norm_backward.default, g, x, [6], rstd, w, [True, True])
    torch.testing.assert_close([y, *found], [expected, *torch.autograd.grad(expected, (x, w), g)])


def test_the_batch_norm_of_cudnn():
    x, w, b, g = double(4, 3, 5), double(3), double(3), torch.randn(4, 3, 5, dtype=torch.float64)
    running = torch.rand(2, 3, dtype=torch.float64).unbind()
    y, mean, rstd, reserve, *moved = lowered(aten.cudnn_batch_norm.default, x, w, b, *running, True, 0.1, 1e-5)
    found = lowered(aten.cudnn_batch_norm_backward.default, x, g, w, *running, mean, rstd, 1e-5, reserve)
    expected = F.batch_norm(x, *running, w, b, training=True)
    torch.testing.assert_close([y, *moved, *found], [expected, *running, *torch.autograd.grad(expected, (x, w, b), g)])


@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group == "higher_order"])
def test_higher_order_workloads_call_only_matrix_products(name):
    assert library_calls(*WORKLOADS[name](64)) <= {"matmul"}


def test_layers_call_only_products_convolution_and_attention():
    stem = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(2)
    )
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    calls = library_calls(
        lambda x, mask: encoder(stem(x).flatten(2), None, mask), (leaf(2, 3, 9, 9), torch.eye(2, 8) > 0)
    )
    assert {name for name in calls if "convolution" not in name and "attention" not in name} == {
        "matmul",
        "random_seed",
    }


ROWS_WITH_EDGES = [[1, 1, 0, -2], [0, 0, 0, 0], [NAN, 1, NAN, 2], [-INF] * 4, [INF, 1, INF, -INF], [0, 3, 2, 3]]
AT_EDGES = {
    "max": lambda x: (*x.max(1), x.argmin(1), x[:2].max(), x[:3].min()),
    "amax": lambda x: x.amax(1),
    "softmax": lambda x: (x.softmax(1), aten._safe_softmax(x, 1)),
    "logsumexp": lambda x: x.logsumexp(1),
    "norms": lambda x: [x[[0, 1, 5]].norm(order, 1) for order in (0.5, 1, 1.5, 2, 3, INF, -INF)],
    "prod": lambda x: x[[0, 1, 5]].prod(1),
    "std": lambda x: x.std(1),
    "nansum": lambda x: x.nansum(1),
    "max pool": lambda x: F.max_pool2d(x[None], (2, 3), 1, 1, return_indices=True),
    "clamp": lambda x: (x.clamp(0, 1), x.clamp(max=2), x.clamp(1, 0)),
    "clamp by tensors": lambda x: torch.clamp(*torch.meshgrid([x.flatten()] * 3, indexing="ij")),
}


@pytest.mark.parametrize("name", AT_EDGES)
def test_ties_zeros_infinities_and_nan(name):
    assert_like_eager(
        AT_EDGES[name], (torch.tensor(ROWS_WITH_EDGES, dtype=torch.float64).requires_grad_(),), "interpreter"
    )


def test_activations_at_zero_and_far_out(backend, device):
    def fn(x):
        return F.softplus(x), torch.logaddexp(x, torch.zeros_like(x)), F.elu(x), F.logsigmoid(x), F.mish(x)

    assert_like_eager(fn, (torch.tensor([-300.0, -1, 0, 1, 300], requires_grad=True),), backend, device)


def test_floor_division_is_exact(backend, device):
    args = torch.arange(1, 21).double(), torch.full((20,), 0.2).double().round(decimals=1), torch.arange(-9, 11)
    assert_like_eager(
        lambda a, b, n: (a // b, a % b, n // -4, n % -4, n.fmod(4)), args, backend, device, atol=0, rtol=0
    )


def test_logarithms_are_exact_at_powers_of_their_base(backend, device):
    args = 2.0 ** torch.arange(-40, 40), 10.0 ** torch.arange(10)
    got = tgrad.jit(lambda a, b: (a.log2(), b.log10()), backend=backend, strict=True)(*(x.to(device) for x in args))
    assert [x.tolist() for x in got] == [list(range(-40, 40)), list(range(10))]
    assert torch.equal(tgrad.jit(torch.exp2, backend=backend, strict=True)(got[0]).cpu(), args[0])


def test_std_of_tiny_huge_and_shifted_values():
    unit = torch.rand(64) * 2 - 1
    x = torch.stack([unit + 3e4, unit * 1e-28, unit * 1e28])
    got = tgrad.jit(lambda x: x.std(1), backend="interpreter", strict=True)(x)
    torch.testing.assert_close(got.double(), x.double().std(1), rtol=1e-6, atol=0)


POSITIVE = torch.logspace(-30, 30, 601, dtype=torch.float64)
SPECIAL = {
    torch.exp2: torch.linspace(-125, 127.9, 1000),
    torch.log2: POSITIVE,
    torch.log10: POSITIVE,
    torch.lgamma: torch.cat([POSITIVE, torch.linspace(-20.05, 20, 400)]),
    torch.digamma: torch.cat([POSITIVE, torch.linspace(-20.05, 20, 400)]),
    torch.special.erfcx: torch.cat([POSITIVE, torch.linspace(-5, 10, 400)]),
    torch.special.log_ndtr: torch.linspace(-100, 10, 1000),
    torch.erfinv: torch.cat([POSITIVE[:300], POSITIVE[230:300] - 1, torch.linspace(-1, 1, 400)]),
    torch.special.ndtri: torch.cat([POSITIVE[:300], torch.linspace(0, 1, 400)]),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.float64, 1e-13)], ids=str)
@pytest.mark.parametrize("fn", SPECIAL, ids=lambda fn: fn.__name__)
def test_special_functions_over_their_range(fn, dtype, tolerance):
    x = SPECIAL[fn].to(dtype)
    got = tgrad.jit(fn, backend="interpreter", strict=True)(x)
    has_roots = fn in (torch.lgamma, torch.digamma, torch.special.log_ndtr)
    torch.testing.assert_close(got.double(), fn(x.double()), rtol=tolerance, atol=tolerance * has_roots)


def test_the_last_of_several_writes_wins():
    index = torch.tensor([2, 0, 2, 2, 0])
    assert_like_eager(
        lambda x, v: (x.index_put((index,), v), x.scatter(0, index, v)), (leaf(4), leaf(5)), "interpreter"
    )


@pytest.mark.parametrize(
    ("fn", "bad", "message"),
    [
        (lambda n: 7 // n, 0, "ZeroDivisionError"),
        (lambda n: 7 % n, 0, "ZeroDivisionError"),
        (lambda n: torch.ones(3)[n], -4, "out of bounds"),
        (lambda n: F.embedding(n, torch.ones(3, 2)), -1, "out of range"),
        (lambda n: torch.ones(3).index_fill(0, n, 2), 3, "out of bounds"),
    ],
)
def test_bad_values_raise_eagers_error_on_a_later_call(fn, bad, message, backend):
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    jitted(torch.tensor([1, 2]))
    with pytest.raises((RuntimeError, IndexError), match=message):
        jitted(torch.tensor([1, bad]))


def test_deterministic_mode_leaves_scattered_sums_to_the_library():
    fn, args = WITH_BACKWARD_OPS["embedding"], (double(4, 6), double(6))
    torch.use_deterministic_algorithms(True)
    try:
        assert_like_eager(lambda x, w: fn(x, w).sin(), args, "interpreter", order=2)
        assert library_calls(fn, args) == {"scatter_add"}
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_library_op_that_reads_the_grad_mode():
    lstm = nn.LSTM(2, 2)
    assert_like_eager(lambda x: lstm(x), (leaf(3, 1, 2),), "interpreter")
