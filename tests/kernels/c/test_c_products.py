"""The C back end's own matrix product."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, leaf
from tgrad.kernels.c import products, toolchain

SIZES = [(1, 1, 1), (7, 5, 33), (16, 32, 16), (97, 259, 65), (200, 17, 700), (18, 2500, 40)]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "repeated": lambda x: x[..., :1, :].expand(x.shape),
}


def whole_numbers(*shape, dtype):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.parametrize("register_bytes", sorted({32, toolchain.vector_bytes()}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_size_layout_and_bias(dtype, register_bytes, threads):
    multiply = products.compiled_product(dtype, register_bytes)
    for at, ((m, k, n), left, right) in enumerate(itertools.product(SIZES, LAYOUTS.values(), LAYOUTS.values())):
        threads(1 + at % 2)
        batch = [(), (), (3,)][at % 3]
        a, b = left(whole_numbers(*batch, m, k, dtype=dtype)), right(whole_numbers(*batch, k, n, dtype=dtype))
        assert torch.equal(multiply(a, b), a @ b)
        for shape in ((1, n), (m, 1), (*batch, m, n)):
            bias = whole_numbers(*shape, dtype=dtype)
            assert torch.equal(multiply(a, b, bias), a @ b + bias)
        assert torch.equal(multiply(a, b, bias.clone(), in_place=True), a @ b + bias)


@pytest.mark.parametrize("size", [(300, 600, 300), (32, 9000, 32)])
def test_the_bits_do_not_depend_on_the_threads(size, threads):
    multiply = products.compiled_product(torch.float32, toolchain.vector_bytes())
    a, b = torch.randn(size[:2]), torch.randn(size[1:])
    alone = multiply(a, b)
    threads(3)
    assert torch.equal(multiply(a, b), alone)


@pytest.mark.parametrize(
    ("processor", "slow_from"),
    [
        ("Intel(R) Architecture processors", 32),
        ("Intel(R) Streaming SIMD Extensions 4.2 (Intel(R) SSE4.2) enabled processors", 32),
        ("Intel(R) Advanced Vector Extensions 2 (Intel(R) AVX2) enabled processors", 64),
        ("Intel(R) Advanced Vector Extensions 512 (Intel(R) AVX-512) enabled processors", 128),
        ("an instruction set of the future", 128),
        (None, 128),
    ],
)
def test_the_library_is_slow_where_its_vectors_are_narrower_than_the_cpus(processor, slow_from, monkeypatch):
    monkeypatch.setattr(products, "mkl_processor", lambda: processor)
    for nbytes in (16, 32, 64):
        monkeypatch.setattr(toolchain, "vector_bytes", lambda nbytes=nbytes: nbytes)
        assert products.library_is_slow.__wrapped__() == (nbytes >= slow_from)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this build of torch has no MKL")
def test_mkl_says_which_kernels_it_runs():
    assert "Intel(R)" in products.mkl_processor()


@pytest.mark.parametrize("is_slow", [False, True])
def test_only_large_products_leave_a_slow_library(is_slow, monkeypatch):
    taken, multiply = [], products._multiply
    monkeypatch.setattr(products, "library_is_slow", lambda: is_slow)
    monkeypatch.setattr(products, "_multiply", lambda *args, **kwargs: taken.append(1) or multiply(*args, **kwargs))
    args = [leaf(*shape, dtype=torch.float64) for shape in ((256, 256), (256, 256), (256,), (256, 20))]
    assert_like_eager(lambda x, w, b, small: F.linear(x, w, b) @ small, args, "c")
    assert len(taken) == 3 * is_slow


def test_a_symbolic_product_chooses_on_each_call(monkeypatch):
    taken, multiply = [], products._multiply
    monkeypatch.setattr(products, "library_is_slow", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 50 * 32 * 32)
    monkeypatch.setattr(products, "_multiply", lambda *args, **kwargs: taken.append(1) or multiply(*args, **kwargs))
    fn, w = (
        tgrad.jit(lambda x, w: torch.addmm(x.abs(), x, w), backend="c", strict=True),
        whole_numbers(32, 32, dtype=torch.float32),
    )
    for rows in (30, 40, 49, 50, 20, 90):
        x = whole_numbers(rows, 32, dtype=torch.float32)
        taken.clear()
        assert torch.equal(fn(x, w), x.abs() + x @ w) and bool(taken) == (rows >= 50)
    assert (tgrad.stats(fn).traces, tgrad.stats(fn).eager_calls) == (2, 0)
