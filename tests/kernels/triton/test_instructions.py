"""The rules that save instructions on a GPU: they keep eager's results, and the machine code is short."""

import math

import pytest
import torch
import torch.nn.functional as F

import tgrad
from benchmarks.instructions import executed
from tests.conftest import HAS_GPU
from tests.support import assert_like_eager, leaf
from tgrad.kernels.triton import stencils

DEVICE = "cuda" if HAS_GPU else "cpu"


def per_element(fn, *shape, dtype=torch.float32):
    x = torch.empty(shape, dtype=dtype, device="meta")
    kernel = tgrad.explain(fn, x, target="sm_90").kernels[0]
    assert kernel.resources.spill_bytes == 0
    return {opcode: count / x.numel() for opcode, count in executed(kernel).items()}


def test_the_count_follows_loops_and_leaves_out_slow_paths():
    counts = per_element(lambda x: (x.sin() / x).sum(), 2**24)
    assert counts["LDG"] == pytest.approx(1 / 4)  # not the table of sin's slow path
    assert counts["FCHK"] == 1
    assert "CALL" not in counts


@pytest.mark.parametrize(("name", "most"), [("sigmoid", 8), ("tanh", 17), ("log1p", 19)])
def test_functions_have_no_branches(name, most):
    counts = per_element(getattr(torch, name), 2**20)
    assert "BRA" not in counts
    assert sum(counts.values()) <= most


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "log1p"])
def test_functions_are_accurate_at_every_magnitude_and_keep_special_values(name):
    edges = [0.0, 1e-45, 0.5, 0.55, 1.0, 87.5, 88.7, 89.0, 3.4e38, math.inf, math.nan]
    x = torch.cat([torch.tensor(edges), torch.logspace(-44, 38, 2000), torch.linspace(0, 10, 6000)])
    x = torch.cat([x, x.nextafter(x * 0), x.nextafter(x * 2)])
    x, function = torch.cat([x, -x]), getattr(torch, name)
    got, eager = tgrad.jit(function, backend="triton", strict=True)(x.to(DEVICE)).cpu(), function(x)
    exact = function(x.double())
    is_special = ~eager.isfinite() | (eager == 0)
    torch.testing.assert_close(got[is_special], eager[is_special], rtol=0, atol=2e-45, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), exact.signbit() & ~exact.isnan())
    roundings = 4 + x.clamp(max=0).abs() if name == "sigmoid" else 4  # its argument is rounded in base 2
    assert ((got - exact).abs() <= roundings * 2**-23 * exact.abs() + 3e-45)[~is_special].all()


def test_a_rounding_to_bfloat16_is_one_instruction_and_packed_arithmetic_stays():
    def fn(x):
        return (x * x + x).exp() * 0.3 * 0.7

    counts = per_element(fn, 2**20, dtype=torch.bfloat16)
    assert "F2F" not in counts
    assert sum(counts.get(opcode, 0) for opcode in ("HMUL2", "HADD2", "HFMA2")) >= 1
    x = torch.arange(-(2**15), 2**15, 3, dtype=torch.int16).view(torch.bfloat16)
    assert_like_eager(lambda x: (x * 0.3 * 0.7 * x + x) * 1.1, (x,), "triton", DEVICE, rtol=0, atol=0)


STENCILS = {
    "differences": lambda x: ((x[1:, :-1] - x[:-1, :-1]) * (x[:-1, 1:] - x[:-1, :-1])).sum(),
    "padded": lambda x: F.pad(x, (2, 3))[..., :-5] * x + F.pad(x, (0, 5))[..., 5:],
}


@pytest.mark.parametrize(("name", "dtype"), [("differences", torch.bfloat16), ("padded", torch.float32)])
def test_unrolled_stencils_give_the_same_bits(name, dtype, monkeypatch):
    x, results, sources = leaf(260, 64, dtype=dtype).to(DEVICE), [], []
    for fewest in (1, math.inf):
        monkeypatch.setattr(stencils, "_FEWEST_POINTS", fewest)
        jitted = tgrad.jit(STENCILS[name], backend="triton", strict=True)
        y = jitted(x)
        results.append([y, *torch.autograd.grad(y, x, y.detach().sin())])
        sources.append([kernel.source for kernel in tgrad.explain(jitted, x).kernels])
        assert tgrad.stats(jitted).eager_calls == 0
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert sources[0] != sources[1]


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 4), (torch.bfloat16, 8)])
def test_a_stencil_loads_one_vector_and_the_neighbours_at_its_ends(dtype, width):
    def fn(x):
        padded = F.pad(x, (1, 1))
        return padded[:, 2:] + padded[:, :-2] - 2 * x

    counts = per_element(fn, 1024, 1024, dtype=dtype)
    assert counts["LDG"] == pytest.approx(3 / width)
    assert "BAR" not in counts  # nothing goes through shared memory


def test_a_long_prologue_is_spread_over_more_elements():
    x, target = torch.empty(512, 32000, device="meta", requires_grad=True), torch.empty(512, device="meta").long()
    report = tgrad.explain(lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1), (x, target), target="sm_90")
    backward = report.kernels[-1].resources
    assert x.numel() / (backward.grid[0] * backward.num_warps * 32) > 15
    assert backward.spill_bytes == 0
