"""Lowerings at symbolic sizes and numbers: one trace serves many calls, and stops where eager would raise."""

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import gradients, leaf

aten = torch.ops.aten


def image(x):
    return x[None, None]


def indices(x):
    return torch.arange(x.shape[0]) * 3 % x.shape[1]


OF_SIZES = {
    "view": lambda x: x.repeat(1, 2).view(-1, 2).unsqueeze(-1).squeeze() * 2,
    "expand": lambda x: x[:, :1].expand(2, -1, x.shape[0]) * 2,
    "slices": lambda x: x[1:, -3:][:, ::2].sum() + x[::3, 1:-1] + x[-1].select(0, x.shape[1] // 2),
    "chunk": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "split": lambda x: torch.cat(x.split([2, x.shape[0] - 2])[::-1]),
    "diagonal": lambda x: x.diagonal(1) * 2 + x.trace(),
    "diag_embed": lambda x: torch.diag_embed(x, 1),
    "unfold": lambda x: x.unfold(1, 3, 2) * 2,
    "as_strided": lambda x: (x * 2).as_strided((x.shape[0] - 1, 2), (x.shape[1], 1), x.shape[1]) * 2,
    "factories": lambda x: x.new_ones(x.shape[1]) * torch.eye(*x.shape) + torch.full(x.shape, x.shape[0]) * x,
    "arange": lambda x: x[:, :1] * torch.arange(x.shape[0], -x.shape[1], -3) + torch.arange(0.5, x.shape[0])[:, None],
    "copy": lambda x: torch.empty_like(x).copy_(x[0]) + x.clone().fill_(x[1, 1]),
    "roll": lambda x: x.roll(2) + x.roll((-1, x.shape[0]), (0, 1)),
    "tril": lambda x: x.tril(x.shape[1] - x.shape[0] - 5),
    "pixel_shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x.expand(4, -1, -1), 2) * 2, 2),
    "pad": lambda x: F.pad(F.pad(x[None], (2, x.shape[0]), "reflect"), (-1, 2, x.shape[1], 0), value=1.5),
    "indexing": lambda x: x[:, indices(x)][indices(x) % 3] + x.take(indices(x)) + F.embedding(indices(x), x.t()),
    "scatter": lambda x: x.index_add(1, indices(x), x[:, : x.shape[0]]).put(indices(x), x[:, 0], accumulate=True),
    "statistics": lambda x: x.var(1, keepdim=True) + x.mean() + x.argmax(0) + x.cumsum(1) + x.logsumexp(0),
    "norms": lambda x: F.layer_norm(x, x.shape[1:], x[0]) + F.group_norm(x[None], 1, x[:, 0]),
    "cross_entropy": lambda x: F.cross_entropy(x, indices(x), reduction="none"),
    "max_pool": lambda x: F.max_pool2d(image(x), 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "im2col": lambda x: F.unfold(image(x), 2, stride=2, padding=1),
    "nearest": lambda x: aten.upsample_nearest2d(image(x), [x.shape[1], x.shape[1] * 2]),
    "bilinear": lambda x: aten.upsample_bilinear2d(image(x), [x.shape[1], 5], False),
    "complex": lambda x: torch.view_as_real(torch.complex(x, x[0]) * x.shape[0]),
}

OF_NUMBERS = {
    "arithmetic": lambda x, c: x.add(x * c, alpha=c) / (c + 2) - torch.addcmul(x, x, x, value=c) * (x > c),
    "power": lambda x, c: (x.abs() + 1) ** c,
    "clamp": lambda x, c: x.clamp(c - 1, c) + x.clamp_max(c),
    "choices": lambda x, c: x.masked_fill(x > 0, c) + F.threshold(x, c, c) + torch.full_like(x, c),
    "activations": lambda x, c: F.leaky_relu(x, c) + F.elu(x, c) + F.hardshrink(x, c) + F.softshrink(x, c * c),
    "remainder": lambda x, c: x % (c + 2) + x.lerp(x * x, c),
}

# Each with sizes or numbers at which it works, and then one at which eager raises.
CHECKED = {
    "select": (lambda x, n: x.select(0, n), [2, 3, 4, 6]),
    "select from the end": (lambda x, n: x.select(0, n), [-2, -3, -4, -7]),
    "view": (lambda x, n: x.view(n, -1) * 2, [2, 3, 4, 5]),
    "negative size": (lambda x, n: x.sum() + torch.ones(n - 4), [7, 8, 9, 3]),
    "constant that does not broadcast": (lambda x, n: x[: n // 2 * 2] + torch.ones(n, 8), [2, 4, 6, 5]),
    "repeat that does not broadcast": (lambda x, n: x[: n // 2 * 2] + x[0].expand(n, 8), [2, 4, 6, 5]),
    "split": (lambda x, n: x.split([n // 2 * 2, 8 - n], 1)[0] * 2, [2, 4, 6, 5]),
    "reflection": (lambda x, n: F.pad(x, (n, 0), "reflect"), [2, 3, 7, 8]),
    "cropping": (lambda x, n: F.pad(x, (-n, 9)), [2, 3, 4, 9]),
    "unfold": (lambda x, n: x[:n].unfold(0, 3, 2) * 2, [4, 5, 6, 2]),
    "pooling": (lambda x, n: F.avg_pool2d(image(x.repeat(2, 1)[:n]), 3, 1), [5, 6, 7, 2]),
    "glu": (lambda x, n: F.glu(x[:, :n]), [4, 6, 8, 7]),
    "gather": (lambda x, n: x.gather(1, torch.zeros(n, 2, dtype=torch.long)), [2, 3, 6, 7]),
    "layer_norm": (lambda x, n: F.layer_norm(x[:n], (n // 2 * 2, 8)), [2, 4, 6, 5]),
    "arange": (lambda x, n: x.sum() + torch.arange(3, n), [6, 7, 8, 2]),
    "overflow": (lambda x, n: x.char().masked_fill(x > 0, n), [2, 3, 127, 300]),
    "softshrink": (lambda x, c: F.softshrink(x, c), [0.5, 0.25, 0.75, -0.5]),
    "randint": (lambda x, n: x * (torch.randint(3, n, x.shape) < n), [5, 6, 100, 3]),
}


def compare(jitted, fn, *args, **tolerances):
    got, expected = jitted(*args), fn(*args)
    torch.testing.assert_close([got, gradients(got, args)], [expected, gradients(expected, args)], **tolerances)


def assert_traced_twice(jitted, calls):
    stats = tgrad.stats(jitted)
    assert (stats.traces, stats.compiled_calls, stats.eager_calls) == (2, calls, 0), str(stats)


@pytest.mark.parametrize("name", OF_SIZES)
def test_one_trace_serves_other_sizes(name):
    jitted = tgrad.jit(OF_SIZES[name], backend="interpreter", strict=True)
    for shape in [(6, 9), (8, 12), (7, 16), (11, 13)]:
        compare(jitted, OF_SIZES[name], leaf(*shape, dtype=torch.float64))
    assert_traced_twice(jitted, 4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OF_NUMBERS)
def test_one_trace_serves_other_numbers(name, dtype):
    jitted = tgrad.jit(OF_NUMBERS[name], backend="interpreter", strict=True)
    fixed = tgrad.jit(OF_NUMBERS[name], backend="interpreter", strict=True, dynamic=False)
    for number in (0.3, 1.0, 0.0, 2.0, -0.5, 1.37):
        # A fused sum of halves rounds less often than eager's, so those are held against a trace for that number.
        compare(jitted, OF_NUMBERS[name] if dtype == torch.float64 else fixed, leaf(50, dtype=dtype), number)
    assert_traced_twice(jitted, 6)


@pytest.mark.parametrize("name", CHECKED)
def test_a_later_call_raises_what_eager_does(name):
    (fn, (*good, bad)), x = CHECKED[name], leaf(6, 8)
    jitted = tgrad.jit(fn, backend="interpreter", strict=True)
    for number in good:
        compare(jitted, fn, x, number)
    assert_traced_twice(jitted, len(good))
    with pytest.raises((RuntimeError, IndexError)) as expected:
        fn(x, bad)
    with pytest.raises(expected.type) as got:
        jitted(x, bad)
    assert str(got.value) == str(expected.value)


def test_the_number_of_pieces_is_a_condition():
    jitted = tgrad.jit(lambda x: [piece * 2 for piece in x.split(8)], backend="interpreter", strict=True)
    for length, traces in [(18, 1), (19, 2), (24, 2), (21, 2), (26, 3), (32, 3)]:
        compare(jitted, jitted.__wrapped__, leaf(length))
        assert tgrad.stats(jitted).traces == traces


def test_random_tensors_take_the_sizes_of_each_call():
    def draws(x):
        return torch.rand(x.shape), F.dropout(x, 0.5), torch.randn_like(x), torch.randint(x.shape[0], (x.shape[0], 200))

    jitted = tgrad.jit(draws, backend="interpreter", strict=True)
    for size in (5, 6, 9, 3):
        *floats, integers = jitted(torch.ones(size, 40))
        assert all(y.shape == (size, 40) and y.std() > 0.1 for y in floats)
        assert integers.unique().tolist() == list(range(size))
    assert_traced_twice(jitted, 4)


def test_a_changing_exponent_of_zero_passes_no_nan_to_the_second_derivative():
    def fn(x, exponent):
        return (x.abs() + 1) ** exponent

    def second(function, exponent):
        x = torch.tensor([0.5, torch.nan], requires_grad=True)
        (slope,) = torch.autograd.grad(function(x, exponent).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x, materialize_grads=True)

    jitted = tgrad.jit(fn, backend="interpreter", strict=True)
    for exponent in (0.3, 0.4, 0.0, 1.0):
        torch.testing.assert_close(second(jitted, exponent), second(fn, exponent), equal_nan=True)
    assert tgrad.stats(jitted).compiled_calls == 4
