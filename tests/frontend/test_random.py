"""Random numbers made inside kernels: their distribution, their repeatability, and their masks in backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.spying import library_calls
from tgrad import ir
from tgrad.frontend.lowerings.randomness import hashed
from tgrad.runtime.interpreter import evaluate

N = 1 << 17
CPU = torch.device("cpu")


def interpreted(fn):
    return tgrad.jit(fn, backend="interpreter", strict=True)


def normal_cdf(x):
    return torch.special.ndtr(x.double())


def distance_from_uniform(u):
    """The Kolmogorov-Smirnov statistic, which exceeds 2.3 once in 20,000 fair samples."""
    u = u.double().flatten().sort().values.cpu()
    return float((u - torch.linspace(0, 1, len(u), dtype=torch.float64)).abs().max()) * math.sqrt(len(u))


CONTINUOUS = {
    "rand": (lambda x: torch.rand(x.shape, dtype=x.dtype), lambda y: y),
    "rand_like": (torch.rand_like, lambda y: y),
    "uniform_": (lambda x: x.clone().uniform_(-3, 5), lambda y: (y + 3) / 8),
    "randn_like": (torch.randn_like, normal_cdf),
    "normal_": (lambda x: x.clone().normal_(2, 3), lambda y: normal_cdf((y - 2) / 3)),
    "normal": (lambda x: torch.normal(x + 1, x + 2), lambda y: normal_cdf((y - 1) / 2)),
    "exponential_": (lambda x: x.clone().exponential_(4), lambda y: 1 - torch.exp(-4 * y)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, dtype):
    draw, cdf = CONTINUOUS[name]
    x = torch.zeros(N, dtype=dtype)
    assert distance_from_uniform(cdf(interpreted(draw)(x))) < 2.3
    assert library_calls(draw, (x,)) == {"random_seed"}


@pytest.mark.parametrize(("low", "high"), [(0, 2), (-3, 4), (5, 1005), (0, 2**32), (2**40, 2**40 + 3), (0, 10**12)])
def test_integers_fill_their_range_evenly(low, high):
    drawn = interpreted(lambda: torch.randint(low, high, (N,)))()
    assert low <= drawn.min() and drawn.max() < high
    assert distance_from_uniform((drawn - low + torch.rand(N, dtype=torch.float64)) / (high - low)) < 2.3


@pytest.mark.parametrize("p", [0.0, 0.01, 0.3, 1.0])
def test_bernoulli_has_the_chance_asked_for(p):
    draws = interpreted(lambda x: (torch.bernoulli(x), x.clone().bernoulli_(p), x.bool().bernoulli_(x)))
    for drawn in draws(torch.full((N,), p)):
        assert abs(drawn.double().mean() - p) <= 4 * math.sqrt(p * (1 - p) / N)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_never_round_up_to_one(dtype):
    drawn = interpreted(lambda: torch.rand(N, dtype=dtype))()
    assert drawn.min() >= 0 and 0.99 < drawn.max() < 1


def test_float64_is_random_in_its_low_bits_too():
    assert distance_from_uniform((interpreted(lambda: torch.rand(N, dtype=torch.float64))() * 2**36).frac()) < 2.3


def words(index, key=(11, 23)):
    given = {
        ir.placeholder(name, x.shape, x.dtype, CPU, tracked=False): x
        for name, x in (("index", index), ("key", torch.tensor(key, dtype=torch.int32)))
    }
    root = hashed(*given)
    for node in ir.ancestors([root]):
        if node not in given:
            given[node] = evaluate(node, *(given[x] for x in node.inputs))
    return given[root]


def test_any_change_of_index_or_key_flips_half_of_the_bits():
    index = torch.arange(1 << 13)
    others = [words(index ^ (1 << bit)) for bit in (0, 1, 7, 12, 20, 30, 31, 32, 40)]
    others += [words(index, key=(10, 23)), words(index, key=(11, 22))]
    for other in others:
        flipped = ((words(index) ^ other)[:, None] >> torch.arange(32) & 1).double().mean(0)
        assert (flipped - 0.5).abs().max() < 4.5 * 0.5 / math.sqrt(len(index) / 2)


def test_neighbours_and_separate_draws_are_independent():
    first, second = interpreted(lambda: (torch.rand(N), torch.rand(N)))()
    for a, b in [(first, second), *((first, first.roll(lag)) for lag in (1, 2, 64, 1024))]:
        cells = torch.bincount((a * 16).long() * 16 + (b * 16).long(), minlength=256)
        chi_square = ((cells - N / 256) ** 2 / (N / 256)).sum()
        assert abs(chi_square - 255) < 4.5 * math.sqrt(2 * 255)


def test_draws_are_fresh_on_each_call_and_repeat_under_manual_seed(backend, device):
    draw, x = tgrad.jit(torch.rand_like, backend=backend, strict=True), torch.zeros(300, device=device)
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([draw(x), draw(x)])
    assert torch.equal(runs[0][0], runs[1][0]) and torch.equal(runs[0][1], runs[1][1])
    assert not (runs[0][0] == runs[0][1]).any()


def test_back_ends_and_layouts_draw_the_same_values(backend, device):
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 1000)

    x = torch.zeros(20, 33, device=device)
    torch.manual_seed(1)
    expected = interpreted(draw)(x)
    torch.manual_seed(1)
    got = tgrad.jit(draw, backend=backend, strict=True)(x.t().contiguous().t())
    torch.testing.assert_close(got, expected)


DROPOUTS = {
    "dropout": lambda x: F.dropout(x.t().contiguous(), 0.25).t(),
    "native_dropout": lambda x: torch.native_dropout(x, 0.25, True)[0],
}


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_uses_the_mask_of_its_own_forward(name, checkpointed, backend, device):
    drop = tgrad.jit(DROPOUTS[name], backend=backend, strict=True)
    x = torch.ones(40, 50, device=device, requires_grad=True)
    first, second = (checkpoint(drop, x, use_reentrant=False) if checkpointed else drop(x) for _ in range(2))
    first.sum().backward()
    assert torch.equal(x.grad, first) and not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.045)


def test_equal_calls_get_masks_of_their_own():
    first, second = interpreted(lambda x: (F.dropout(x), F.dropout(x)))(torch.ones(1000))
    assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.07)


def test_layers_with_dropout_share_their_kernels():
    def built(depth):
        def layers(x, weights):
            for weight in weights:
                x = F.dropout(x @ weight)
            return x

        jitted = tgrad.jit(layers, backend="c", strict=True)
        jitted(torch.ones(8, 8), [torch.eye(8) for _ in range(depth)])
        return tgrad.stats(jitted).kernels_built

    built(2)
    assert built(7) == 0


def test_rrelu_sends_its_noise_back():
    x = -torch.ones(1000).requires_grad_()
    y = interpreted(lambda x: F.rrelu(x, 0.2, 0.4, training=True))(x)
    assert distance_from_uniform((-y.detach() - 0.2) / 0.2) < 2.3
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], -y)


def test_a_drawn_normal_is_not_differentiable_by_its_mean():
    mean = torch.zeros(5, requires_grad=True)
    assert not torch.autograd.grad(interpreted(lambda m: torch.normal(m, 1.0))(mean).sum(), mean)[0].any()


def test_an_explicit_generator_makes_the_call_eager_and_advances_once_a_call():
    generator = torch.Generator().manual_seed(3)
    draw = tgrad.jit(lambda generator: torch.randn(4, generator=generator), backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning, match="a random number generator"):
        got = [draw(generator) for _ in range(3)]
    assert (tgrad.stats(draw).compiled_calls, tgrad.stats(draw).eager_calls) == (0, 3)
    generator.manual_seed(3)
    torch.testing.assert_close(got, [torch.randn(4, generator=generator) for _ in range(3)])


def test_ops_that_stay_library_calls_draw_eagers_values_in_eagers_order(backend):
    def draws(x):
        torch.randperm(7)  # unused, and yet it moves the generator
        late = torch.poisson(x.exp())
        return torch.randperm(5) if torch.multinomial(x, 1).item() >= 0 else None, late

    jitted, x = tgrad.jit(draws, backend=backend, strict=True), torch.ones(1)
    got = [jitted(x) for _ in range(3)]
    assert tgrad.stats(jitted).compiled_calls == 3
    torch.manual_seed(0)
    torch.testing.assert_close(got, [draws(x) for _ in range(3)])


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(0.0, x)], ids=["bernoulli", "normal"])
def test_a_bad_parameter_raises_eagers_error(draw):
    jitted = interpreted(draw)
    jitted(torch.full((3,), 0.5))
    with pytest.raises(RuntimeError, match=r"p_in >= 0|std >= 0"):
        jitted(torch.tensor([0.5, -1.0, 0.5]))
