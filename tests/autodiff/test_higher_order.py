"""Each order of derivative is one more compiled graph, right for any set of cotangents."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.scenarios import assert_same_story, data, grad, orders
from tests.support import assert_like_eager, leaf, moved

FUNCTIONS = {
    "rms_norm": lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3) * w[0],
    "attention": lambda x, w: (x @ w @ x.mT).softmax(-1) @ x,
    "cross_entropy": lambda x, w: F.cross_entropy(x @ w, torch.tensor([1, 0, 3]), label_smoothing=0.1),
    "mlp": lambda x, w: F.gelu(F.silu(x @ w).relu() @ w),
    "slices": lambda x, w: torch.cat((x[:, :2] * x[:, 2:], w[1:, ::2].exp()), 1).amax(1),
    "saved_output": lambda x, w: (x @ w).tanh(),
    "repeated_output": lambda x, w: (y := (x @ w).sigmoid(), y.clone(), y[0], x, w.t()),
    "detached_factor": lambda x, w: (y := x @ w).sin() * y.detach().cos(),
    "convolution": lambda x, w: F.conv1d(x.sin()[None], w[:3].unsqueeze(0)[..., :2]).tanh(),
    "singular_values": lambda x, w: torch.linalg.svdvals(x.sin() @ w),
    "eigenvalues": lambda x, w: torch.linalg.eigh(w @ w.mT + x.sum())[0],
    "log_determinant": lambda x, w: torch.linalg.slogdet(w.cos() + x[0])[1],
    "solve": lambda x, w: torch.linalg.solve(w + 4 * torch.eye(4), x.mT.exp()),
    "special": lambda x, w: torch.special.gammaln(x.square() + 1) * torch.special.i0(w[:3]),
    "sort": lambda x, w: (x @ w).sort(1).values.cumsum(1).square(),
    "spectrum": lambda x, w: torch.fft.rfft(x @ w).abs(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_third_order(name):
    def story(jit):
        inputs = data(3, 4), data(4, 4)
        return orders(jit(FUNCTIONS[name])(*inputs), inputs, 3)

    assert_same_story(story)


def test_third_order_of_layer_norm_follows_its_definition():
    """Eager's own third derivative is wrong: it takes the saved mean and deviation for constants."""
    x, w, b = inputs = data(3, 4), data(4), data(4)
    got = tgrad.jit(lambda x, w, b: F.layer_norm(x, (4,), w, b), backend="interpreter", strict=True)(*inputs)
    expected = (x - x.mean(1, keepdim=True)) * (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt() * w + b
    torch.testing.assert_close(orders(got, inputs, 3), orders(expected, inputs, 3))


def test_third_order_in_kernels(backend, device):
    def story(jit):
        inputs = data(8, device=device), data(8, device=device)
        return orders(jit(lambda x, w: (x * w).tanh())(*inputs), inputs, 3)

    assert_same_story(story, backend)


def test_fifth_derivative_is_the_known_one():
    x = data(5)
    y = tgrad.jit(lambda x: (2 * x).sin(), backend="interpreter", strict=True)(x)
    for _ in range(5):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(y, 32 * (2 * x).cos())


def several(x, w):
    u, s, _ = torch.linalg.svd(x @ w, full_matrices=False)
    return s.log(), u.square() * x[:, :3].exp(), (w - w.mean()).tanh()


def test_every_subset_of_cotangents_at_each_order():
    def subsets(tensors):
        tensors = [x for x in tensors if x is not None]
        return [chosen for count in (1, 2, 3) for chosen in itertools.combinations(tensors, count)]

    def story(jit):
        inputs, found = (data(3, 4), data(4, 4)), []
        for outputs in subsets(jit(several)(*inputs))[:4]:
            for first in subsets(grad(outputs, inputs, create_graph=True)):
                second = grad(first, inputs, create_graph=True)
                found += [first, second, grad(second[-1], inputs, retain_graph=True)]
        return found

    assert_same_story(story)


def test_graphs_of_all_orders_can_be_retained_and_mixed():
    def story(jit):
        inputs = data(3, 4), data(4, 4)
        y = jit(FUNCTIONS["attention"])(*inputs)
        first = grad(y, inputs, create_graph=True)
        second = grad(first, inputs, create_graph=True)
        again = [grad(part, inputs, retain_graph=True) for part in (second, y, first, second)]
        return again, grad([y, *first, *second], inputs)

    assert_same_story(story)


def test_gradient_requires_grad_when_eager_does():
    def story(jit):
        inputs = [data(3) for _ in range(4)]
        y = jit(lambda a, b, c, d: 2 * a + b.sin() + c.relu() + torch.where(b > 0, d, 0))(*inputs)
        seeds = (data(3, requires_grad=False), data(3))
        return [torch.autograd.grad(y, inputs, seed, create_graph=True) for seed in seeds]

    assert_same_story(story)


def test_derivative_by_the_cotangent():
    def story(jit):
        x, w, seed = data(3, 4), data(4, 4), data(3, 4)
        return orders(torch.autograd.grad(jit(FUNCTIONS["mlp"])(x, w), (x, w), seed, create_graph=True), (seed, x), 2)

    assert_same_story(story)


def test_lazy_zero_and_negated_cotangents():
    def story(jit):
        x = data(4)
        y = jit(lambda x: x.exp() * x)(x)
        (slope,) = torch.autograd.grad(y.abs().sum(), x, create_graph=True)
        negated = torch.complex(x, x).conj().imag
        return orders([slope, *torch.autograd.grad(y, x, negated, create_graph=True)], x, 2)

    assert_same_story(story)


def test_dropout_mask_is_the_same_at_every_order():
    x = data(64)
    y = tgrad.jit(lambda x: F.dropout(x.exp(), 0.5), backend="interpreter", strict=True)(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close((first, *torch.autograd.grad(first.sum(), x)), (y, y))


def test_gradient_penalty_on_a_module():
    def story(jit):
        critic = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Softplus(), torch.nn.Linear(8, 1)).double()
        x = data(5, 4)
        (slope,) = torch.autograd.grad(jit(critic)(x).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        return [p.grad for p in critic.parameters()]

    assert_same_story(story)


def shrunk(name, args):
    if name == "force_matching":
        positions, depth, width, forces = args
        args = positions[:, :6], depth[:6, :6], width, forces[:, :6]
    else:
        args = args[0][:24], *args[1:]
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in args]


@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group == "higher_order"])
def test_workload_compiles_whole_and_matches_float64(name, backend, device):
    fn, args = WORKLOADS[name](64)
    args = moved(shrunk(name, args), device)
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
    runs = []
    for function, inputs in ((tgrad.jit(fn, backend=backend, strict=True), args), (fn, wide)):
        loss = function(*inputs)
        runs.append((loss, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])))
    for got, expected in zip(*runs, strict=True):
        assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_a_cotangent_for_an_empty_slice_alone_finds_its_saved_values(backend, device):
    def fn(x, w):
        return torch.linalg.solve_triangular(w, x[:0], upper=True, left=False), x[1:] * 2

    x, w = torch.randn(4, 3, device=device, requires_grad=True), torch.eye(3, device=device)
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    for used in ([0], [0, 1]):
        got, expected = (torch.autograd.grad(sum(ys[at].sum() for at in used), x) for ys in (jitted(x, w), fn(x, w)))
        torch.testing.assert_close(got, expected)
    assert tgrad.stats(jitted).compiled_calls == 2


@pytest.mark.parametrize("op", [torch.mul, torch.add, lambda a, b: (a + b).sin()], ids=["mul", "add", "sin"])
def test_a_gradient_through_empty_tensors_alone_requires_grad_as_in_eager(op, backend, device):
    def fn(x, w):
        return op(x[:0], w.sum()).sum()

    def second_order(fn):
        (slope,) = torch.autograd.grad(fn(x, w), x, create_graph=True)
        return slope, slope.requires_grad and torch.autograd.grad(slope.sum(), w)

    x, w = (torch.randn(4, 3, device=device, requires_grad=True) for _ in "xw")
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    torch.testing.assert_close(second_order(jitted), second_order(fn))
    assert tgrad.stats(jitted).compiled_calls == 1


def test_work_on_empty_tensors_makes_no_calls():
    report = tgrad.explain(lambda x: (x[:0].exp() * x[0]).sum() + x.sum(), (torch.randn(4, 3, requires_grad=True),))
    assert report.steps == report.kernels


def test_a_call_on_empty_tensors_that_also_writes_one_compiles():
    assert_like_eager(lambda x: torch.rrelu(x[:0], training=True).sum() + x.sum(), [leaf(4, 3)], "interpreter")


def test_a_second_derivative_through_a_saturated_log_softmax_is_as_exact_as_eagers():
    def fn(gain, scores):
        return torch.log_softmax(gain * scores.softmax(-1), -1).mean(-1).sum()

    def curvature(fn, dtype):
        gain, scores = (x.to(dtype).requires_grad_() for x in given)
        (slope,) = torch.autograd.grad(fn(gain, scores), gain, create_graph=True)
        return torch.autograd.grad(slope, scores, direction.to(dtype))[0].double()

    given = 20 + torch.randn(64, 16), torch.randn(64, 16) + 10 * torch.eye(16).repeat(4, 1)
    direction, jitted = torch.randn(64, 16), tgrad.jit(fn, backend="interpreter", strict=True)
    own, eagers = ((curvature(f, torch.float32) - curvature(fn, torch.float64)).norm() for f in (jitted, fn))
    assert own < 4 * eagers
    assert tgrad.stats(jitted).compiled_calls == 1
