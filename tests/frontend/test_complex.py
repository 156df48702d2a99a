"""Complex tensors lower to pairs of real nodes, with eager's values and gradients."""

import itertools
import math

import pytest
import torch

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.support import assert_like_eager, gradients, leaf, moved
from tgrad.frontend.tracer import Tracer
from tgrad.ir.calls import LIBRARY

UNARY = ["abs", "angle", "sgn", "neg", "reciprocal", "square", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p",
         "sqrt", "rsqrt", "sigmoid", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh",
         "acosh", "atanh", "conj_physical"]  # fmt: skip


def complex_leaf(*shape):
    return leaf(*shape, dtype=torch.complex128)


def library_calls(fn, args):
    tracer = Tracer(fn, tuple(args), {})
    tracer.run()
    return [node.attrs.routine.name for node in tracer.trace.graph.nodes if node.op is LIBRARY]


def grid(values):
    return torch.tensor([complex(*parts) for parts in itertools.product(values, values)])


def assert_same_parts(got, expected):
    """Finite values are compared as complex numbers, and the others part by part."""
    finite = expected.isfinite()
    torch.testing.assert_close(got[finite], expected[finite], rtol=1e-4, atol=1e-35)
    parts = [torch.view_as_real(z[~finite]) if z.is_complex() else z[~finite] for z in (got, expected)]
    torch.testing.assert_close(*parts, rtol=1e-4, atol=1e-35, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_function_to_second_order(name):
    function = getattr(torch, name)
    args = [complex_leaf(3, 4)]
    assert_like_eager(lambda z: function(z), args, "interpreter", order=2)
    assert library_calls(lambda z: function(z), args) == []


@pytest.mark.parametrize("name", UNARY)
def test_function_on_axes_and_cuts_and_at_extremes(name):
    function = getattr(torch, name)
    z = grid([0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 1e-30, 1e30, -1e30, 89.0]).requires_grad_()
    got, expected = tgrad.jit(lambda z: function(z), backend="interpreter", strict=True)(z), function(z)
    assert_same_parts(got, expected)
    (slope,), (expected_slope,) = gradients(got, z), gradients(expected, z)
    finite = expected_slope.isfinite()
    assert_same_parts(slope[finite], expected_slope[finite])


AT_INFINITY = {
    "abs": lambda z: z.abs(),
    "angle": lambda z: z.angle(),
    "sqrt": lambda z: z.sqrt(),
    "log": lambda z: z.log(),
    "exp": lambda z: z.exp(),
    "add": lambda z: z + z.roll(11),
    "rsub": lambda z: 1 - z,
    "times_real": lambda z: z * z.real.roll(9),
    "times_i": lambda z: 1j * z.real,
    "turn": lambda z: torch.exp(1j * z.real),
    "divide": lambda z: z / z.roll(11),
    "by_real": lambda z: z / z.real.roll(9),
}


def test_infinities_and_nans_fall_where_eager_puts_them(backend, device):
    z = grid([0.0, -0.0, 1.0, -2.5, math.inf, -math.inf, math.nan]).to(device)
    functions = list(AT_INFINITY.values())
    results = tgrad.jit(lambda z: [f(z) for f in functions], backend=backend, strict=True)(z)
    for got, function in zip(results, functions, strict=True):
        assert_same_parts(got, function(z))


def test_abs_neither_overflows_nor_underflows_and_is_flat_at_zero(backend, device):
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 0], device=device, requires_grad=True)
    size = tgrad.jit(lambda z: z.abs(), backend=backend, strict=True)(z)
    size.sum().backward()
    torch.testing.assert_close(size.cpu(), torch.tensor([5e30, 5e-30, 0]), rtol=1e-6, atol=0)
    torch.testing.assert_close(z.grad.cpu(), torch.tensor([0.6 + 0.8j, 0.6 - 0.8j, 0]))


def write_through_real_view(z, w, x):
    y = z * w
    torch.view_as_real(y)[..., 1] *= x
    y.real.add_(1)
    return y


def write_through_complex_view(z, w, x):
    pairs = torch.stack((x, x.cos()), -1)
    torch.view_as_complex(pairs).mul_(w)
    return pairs


def write_through_conj(z, w, x):
    y = z * x
    y.conj()[0].add_(w)
    y.conj().imag.mul_(2)
    return y


MIXED = {
    "arithmetic": lambda z, w, x: (z + w, z - x, 2j - z, z * w, x * z, z / w, z / x, x / z, z / 3, 1j * x),
    "alpha": lambda z, w, x: (z.add(w, alpha=2j), z.sub(x, alpha=0.5), torch.rsub(z, w, alpha=3)),
    "powers": lambda z, w, x: [z**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5, 1j)],
    "exponents": lambda z, w, x: (z**w, z**x, 2**z, 1**z, (1 + 1j) ** x, x ** (0.5j)),
    "ternary": lambda z, w, x: (z.addcmul(w, z, value=2j), z.addcdiv(z, w), z.lerp(w, 0.2), z.lerp(w, z)),
    "polar": lambda z, w, x: (torch.polar(x, x[0].sin()), torch.polar(torch.ones_like(x), x), torch.complex(x, x[0])),
    "turn": lambda z, w, x: torch.exp(1j * x) * z,
    "comparisons": lambda z, w, x: (z == z[0], z != w, z == 1, z.isnan(), z.isfinite(), z.logical_and(x > 0)),
    "choices": lambda z, w, x: (torch.where(x > 0, z, w), torch.where(x > 0, 1j, w), z.masked_fill(x > 0, 2 - 1j)),
    "factories": lambda z, w, x: (z * torch.ones_like(z), z + z.new_full((), 1j), z.new_zeros(2), (z * 2).fill_(2j)),
    "casts": lambda z, w, x: (x.to(z.dtype) * z, (x > 0) * z, (z * 2).bool(), x.float() * z),
    "lazy_views": lambda z, w, x: (z.conj() * w, z.conj().imag * x, z.mH.exp(), (z * x).conj(), z.conj()),
    "parts": lambda z, w, x: (z.real * z.imag, torch.view_as_real(z * w).sin()),
    "reductions": lambda z, w, x: (z.sum(0), z.mean(), torch.vdot(z[0], w), torch.dot(z[1], w)),
    "norms": lambda z, w, x: (torch.linalg.vector_norm(z, dim=1), torch.linalg.vector_norm(z, 1), z.var(0)),
    "joins": lambda z, w, x: (torch.cat((z, x)), torch.stack((z[0], w), 1)),
    "write_through_real_view": write_through_real_view,
    "write_through_complex_view": write_through_complex_view,
    "write_through_conj": write_through_conj,
}  # fmt: skip


def mixed_arguments():
    return complex_leaf(3, 4), complex_leaf(4), leaf(3, 4, dtype=torch.float64)


@pytest.mark.parametrize("name", MIXED)
def test_mixed_operands_to_second_order(name):
    tolerances = {"rtol": 1e-5, "atol": 1e-5} if name == "casts" else {}  # one of them goes through float32
    assert_like_eager(MIXED[name], mixed_arguments(), "interpreter", order=2, **tolerances)
    assert library_calls(MIXED[name], mixed_arguments()) == []


def test_library_calls_take_and_give_complex_tensors():
    def fn(z, w, x):
        return torch.fft.ifft(torch.fft.fft(x) * w.conj()) @ z.mH, torch.fft.rfft(z.abs()).angle().cos()

    assert_like_eager(fn, mixed_arguments(), "interpreter", order=2)


def test_lazy_views_as_arguments():
    z = complex_leaf(5)

    def fn(a, b):
        return a * b.exp()

    got, expected = (f(z.conj(), z.conj().imag) for f in (tgrad.jit(fn, backend="interpreter", strict=True), fn))
    torch.testing.assert_close((got, gradients(got, z)), (expected, gradients(expected, z)))


def test_inner_gradient_of_a_complex_function():
    def fn(z, w):
        z = z.detach().requires_grad_()
        return torch.autograd.grad((z * w.conj()).tanh().abs().sum(), z, create_graph=True)[0]

    assert_like_eager(fn, (complex_leaf(5), complex_leaf(5)), "interpreter", order=2)


@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group == "complex"])
def test_workload_compiles_whole_and_matches_float64(name, backend, device):
    fn, args = WORKLOADS[name](64)
    args = moved([x.detach()[..., :8, :].clone().requires_grad_(x.requires_grad) for x in args], device)
    wide = [x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_(x.requires_grad) for x in args]
    runs = []
    for function, inputs in ((tgrad.jit(fn, backend=backend, strict=True), args), (fn, wide)):
        y = function(*inputs)
        runs.append((y, *torch.autograd.grad(y.exp().sum(), [x for x in inputs if x.requires_grad])))
    for got, expected in zip(*runs, strict=True):
        assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()
    assert library_calls(fn, args) == []


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_scalar_has_no_implicit_gradient(dtype):
    z = leaf(4, dtype=dtype)
    total = tgrad.jit(lambda z: (z * z).sum(), backend="interpreter", strict=True)
    with pytest.raises(RuntimeError, match=f"real scalar outputs.*{dtype}"):
        total(z).backward()
    total(z).abs().backward()
    torch.testing.assert_close(z.grad, torch.autograd.grad((z * z).sum().abs(), z)[0])
