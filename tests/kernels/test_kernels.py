"""Each shape of kernel, on every back end, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, leaf

WIDE = torch.float64


def wide(*shape):
    return leaf(*shape, dtype=WIDE)


def rms_norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def write_into_slices(x, y):
    out = x * 2
    out[1:4, ::2] = y.exp()
    out[:, 3].mul_(3)
    return out


CASES = {
    "scalar": lambda: (lambda x, y: x.exp() * y, (wide(), wide())),
    "broadcasts": lambda: (lambda a, b, c: a * b + c, (wide(5, 1, 7), wide(3, 1), wide())),
    "transposed_operand": lambda: (lambda a, b: a * b.t().sin(), (wide(40, 70), wide(70, 40))),
    "strided_and_expanded_inputs": lambda: (
        lambda a, b: (a * b).sum(0),
        (torch.randn(9, 20, dtype=WIDE)[1::2, 3::3].requires_grad_(), torch.randn(6, dtype=WIDE).expand(4, 6)),
    ),
    "uneven_reshape": lambda: (lambda x: x.t().reshape(6, 35).cos() * x.reshape(6, 35), (wide(10, 21),)),
    "slices_with_steps": lambda: (lambda x: x[1::3, :-1:2] * x[2::3, 1::2], (wide(9, 11),)),
    "uneven_concatenation": lambda: (lambda a, b: torch.cat([a.sin(), b, a], 1) * 2, (wide(3, 5), wide(3, 18))),
    "softmax_of_concatenation": lambda: (lambda a, b: torch.cat([a, b], 1).softmax(1), (wide(3, 5), wide(3, 18))),
    "stencil": lambda: (lambda x: (x[2:, 1:-1] + x[:-2, 1:-1] - 2 * x[1:-1, 2:]).tanh(), (wide(12, 37),)),
    "writes_into_slices": lambda: (write_into_slices, (wide(5, 8), wide(3, 4))),
    "points": lambda: (lambda p: p * p.square().sum(-1, keepdim=True).rsqrt(), (wide(50, 3),)),
    "pairs_and_boxes": lambda: (lambda p, q: torch.cat([p[:, 2:] * q, p[:, :2] - q], 1), (leaf(37, 4), leaf(37, 2))),
    "middle_axis": lambda: (lambda x: x.sum(1) * x.amax(1), (wide(6, 33, 20),)),
    "outer_and_inner_axes": lambda: (lambda x: x - x.mean((0, 2), keepdim=True), (wide(6, 5, 20),)),
    "softmax_down_columns": lambda: (lambda x: x.softmax(0), (wide(37, 50),)),
    "rows_columns_and_all": lambda: (lambda x: (x.sum(0), x.sin().sum(1), x.exp().mean()), (wide(150, 210),)),
    "split_sum": lambda: (lambda x: (x.square().sum().sqrt(), x.amin()), (wide(40_001),)),
    "split_columns": lambda: (lambda x, b: (x + b).sigmoid(), (wide(3000, 24), wide(24))),
    "global_normalisation": lambda: (lambda x: x / x.abs().sum(), (wide(140_000),)),
    "norm_with_column_sums": lambda: (rms_norm, (wide(70, 1000), wide(1000))),
    "looped_softmax": lambda: (lambda x: (x * 3).log_softmax(-1), (wide(2, 20_011),)),
    "looped_norm_with_column_sums": lambda: (rms_norm, (wide(3, 20_011), wide(20_011))),
    "group_norm": lambda: (lambda x, w, b: F.group_norm(x, 2, w, b), (wide(3, 10, 9, 9), wide(10), wide(10))),
    "sum_of_a_broadcast": lambda: (lambda x: x[:, None].expand(7, 50).sum(1), (wide(7),)),
    "gather_and_scatter": lambda: (lambda x, i: x.gather(1, i).exp(), (wide(6, 9), torch.randint(9, (5, 30)))),
    "row_lookup": lambda: (lambda x, i: x.index_select(0, i) * 2, (wide(6, 40), torch.randint(6, (31,)))),
    "padded_lookup": lambda: (
        lambda x, i: torch.cat([x.index_select(0, i - 1), x]).softmax(0),
        (wide(9), torch.randint(1, 9, (7,))),
    ),
    "ignored_classes": lambda: (
        lambda x, t: F.cross_entropy(x, t, ignore_index=2, label_smoothing=0.1),
        (wide(9, 11), torch.arange(9)),
    ),
    "product_between_kernels": lambda: (
        lambda x, w, b: F.linear(x.sin(), w, b).relu(),
        (wide(2, 5, 8), wide(6, 8), wide(6)),
    ),
    "library_call_between_kernels": lambda: (
        lambda x, w: F.conv2d(x.tanh(), w).square().mean((2, 3)),
        (wide(2, 3, 6, 6).contiguous(memory_format=torch.channels_last), wide(4, 3, 3, 3)),
    ),
    "empty": lambda: (lambda x: (x * 2, x.sum(0), x[:, 1:]), (wide(0, 3),)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend, device):
    assert_like_eager(*CASES[name](), backend, device)


def test_column_sums_of_long_rows_gather_over_several_steps(device, backend, monkeypatch):
    from tgrad.kernels.triton import backend as triton_backend

    small = triton_backend.Device(processors=1, resident_row_threads=1)
    monkeypatch.setattr(
        triton_backend.TritonRenderer,
        "for_device",
        lambda on, _: triton_backend.TritonRenderer(small, on.type == "cpu"),
    )
    assert_like_eager(rms_norm, (wide(5, 20_011), wide(20_011)), backend, device)


def test_the_variance_of_a_long_row_takes_one_pass_and_is_stable(backend, device):
    def fn(x):
        return F.layer_norm(x, x.shape[-1:])

    x = torch.randn(2, 70_001, device=device) + 1000
    torch.testing.assert_close(
        tgrad.jit(fn, backend=backend, strict=True)(x), fn(x.double()).float(), atol=2e-4, rtol=0
    )
    for length in (70_001, 2**16):
        (kernel,) = tgrad.explain(fn, torch.empty(64, length, device="meta"), target="sm_90").kernels
        assert kernel.issued_bytes == 1.5 * kernel.bytes  # two reads and a write


@pytest.mark.parametrize("length", [19, 40_000])
def test_infinities_and_nans_stay_in_their_rows(length, backend, device):
    x = torch.randn(5, length)
    x[0], x[1, :-2], x[2, 7], x[3, 5] = -math.inf, -math.inf, math.inf, math.nan
    assert_like_eager(lambda x: (x.softmax(1), x.amax(1), x.amin(1)), (x,), backend, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_as_close_to_float64_as_eager_is(dtype, backend, device):
    def fn(x, w):
        return F.silu(rms_norm(x, w)).softmax(-1) * w

    def errors(function):
        results = []
        for cast in (dtype, WIDE):
            inputs = [x.to(device, cast).requires_grad_() for x in samples]
            y = (function if cast is dtype else fn)(*inputs)
            results.append([y, *torch.autograd.grad(y.square().sum(), inputs)])
        assert all(x.dtype == dtype for x in results[0])
        return torch.stack([(got - exact).norm() / exact.norm() for got, exact in zip(*results, strict=True)])

    samples = [torch.randn(20, 96).to(dtype), torch.randn(96).to(dtype)]
    assert (errors(tgrad.jit(fn, backend=backend, strict=True)) <= 1.5 * errors(fn)).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_as_in_eager(dtype, backend, device):
    def fn(a, b):
        product = a * b - 7
        return product, product < b, product.sum(0), product.amax(1), product.float() / 3, torch.maximum(-a, b)

    limits = torch.iinfo(dtype)
    assert_like_eager(
        fn, [torch.randint(limits.min, limits.max, (9, 21), dtype=dtype) for _ in range(2)], backend, device
    )


def test_bools(backend, device):
    def fn(a, b, x):
        return a + b, a * b, a < b, a.amax(0), a.sum(1), torch.where(a, x, -x), x.bool()

    x = torch.tensor([0.0, -0.0, math.nan, 0.5, 2.0]).repeat(7, 1)
    assert_like_eager(fn, (torch.rand(7, 5) < 0.5, torch.rand(7, 5) < 0.5, x), backend, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions(dtype, backend, device):
    names = (
        "exp expm1 log log1p sqrt rsqrt sigmoid sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
    )

    def fn(x, y):
        unary = [getattr(torch, name)(x) for name in [*names.split(), "abs", "floor", "ceil", "trunc", "round"]]
        return *unary, 1 / -x, 1 / (x * -0.0), x**y, torch.atan2(x, y), torch.fmod(x, y), torch.copysign(x, y)

    x = torch.tensor(
        [0.0, -0.0, 1e-20, -1e-3, 0.3, 0.5, 1, -1, 2.5, -7, 30, math.inf, -math.inf, math.nan], dtype=dtype
    )
    assert_like_eager(fn, (x, x.roll(3)), backend, device)


def test_float64_constants_keep_every_bit(backend, device):
    def fn(x):
        return x * 0.1, torch.where(x > 0.1, x, 0.1), x.clamp(min=0.1)

    assert_like_eager(fn, (torch.randn(9, dtype=WIDE),), backend, device, rtol=0, atol=0)


def test_division_of_whole_numbers_is_exact(backend, device):
    a = torch.arange(1.0, 200)
    assert_like_eager(lambda a, b: a / b, (a[:, None] * a, a), backend, device, rtol=0, atol=0)


def test_index_out_of_range_raises_as_in_eager(backend):
    lookup = tgrad.jit(lambda x, i: x.index_select(0, i) * 2, backend=backend, strict=True)
    lookup(torch.randn(5), torch.tensor([0, 4]))
    for bad in (5, -1):
        with pytest.raises(IndexError, match="out of range"):
            lookup(torch.randn(5), torch.tensor([0, bad]))


def test_sizes_and_coefficients_share_kernels(backend, device):
    def scaled_softmax(x, scale):
        return (x * scale).softmax(-1)

    jitted = tgrad.jit(scaled_softmax, backend=backend, strict=True)
    for rows in range(33, 45):
        x = torch.randn(rows, 24, device=device)
        torch.testing.assert_close(jitted(x, 1 / rows), scaled_softmax(x, 1 / rows))
    assert tgrad.stats(jitted).kernels_built <= 4
