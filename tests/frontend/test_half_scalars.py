"""Eager rounds some scalars to a tensor's half dtype before it computes, and keeps others in float32."""

import operator

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager
from tgrad.frontend.tracer import Tracer
from tgrad.ir import constant_of

WITH_ANY_SCALAR = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, s: s - x,
    "mul": operator.mul,
    "scalar first in mul": lambda x, s: torch.mul(s, x),
    "div": operator.truediv,
    "scalar first in div": lambda x, s: torch.div(s, x.detach()),
    "remainder": operator.mod,
    "scalar first in remainder": lambda x, s: torch.remainder(s, x.detach()),
    "fmod": torch.fmod,
    "floor division": lambda x, s: x.detach() // s,
    "pow": lambda x, s: x.detach().abs() ** s,
    "clamp": lambda x, s: x.clamp(min=s),
    "clamp_max": torch.clamp_max,
}
WITH_A_NUMBER = {
    "alpha": lambda x, s: torch.add(x, x.detach().flip(0), alpha=s),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "threshold": lambda x, s: F.threshold(x, s, -7.0),
    "hardtanh": lambda x, s: F.hardtanh(x, -s, s),
}
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def around(number, dtype):
    return torch.cat([torch.randn(96) * 30, torch.arange(-16, 16) * number]).to(dtype).requires_grad_()


@HALVES
@pytest.mark.parametrize("name", WITH_ANY_SCALAR | WITH_A_NUMBER)
def test_a_scalar_is_rounded_where_eager_rounds_it(name, dtype):
    fn = (WITH_ANY_SCALAR | WITH_A_NUMBER)[name]
    for number in (0.1, 2.3):
        x = around(number, dtype)
        for scalar in (number, torch.tensor(number)) if name in WITH_ANY_SCALAR else (number,):
            jitted = assert_like_eager(fn, (x, scalar), "interpreter")
            torch.testing.assert_close(jitted(x, scalar), fn(x, scalar), rtol=0, atol=0, equal_nan=True)


def test_kernels_round_it_too(backend, device):
    x = around(0.1, torch.bfloat16)
    assert_like_eager(lambda x, y, z: (x % 0.1, y - 0.1, z.clamp(min=0.1)), (x, x, x), backend, device)


@HALVES
def test_logit_clamps_to_rounded_bounds(dtype):
    assert_like_eager(lambda x: torch.logit(x, 1e-3), (torch.tensor([0.0, 0.3, 1.0], dtype=dtype),), "interpreter")


@pytest.mark.parametrize(
    ("name", "is_rounded"),
    [("add", False), ("mul", False), ("alpha", False), ("remainder", True), ("pow", True), ("threshold", True)],
)
def test_on_a_gpu_sums_and_products_keep_the_number_exact(name, is_rounded):
    tracer = Tracer((WITH_ANY_SCALAR | WITH_A_NUMBER)[name], (torch.empty(4, device="meta").bfloat16(), 0.1), {})
    tracer.run()
    constants = set(map(constant_of, tracer.trace.graph.nodes))
    assert torch.tensor(0.1).to(torch.bfloat16 if is_rounded else torch.float32).item() in constants


@pytest.mark.parametrize(("device", "casts"), [("cpu", 0), ("meta", 1)])
def test_on_a_gpu_only_a_cpu_tensor_counts_as_a_number(device, casts):
    x, scale = torch.empty(4, dtype=torch.bfloat16, device="meta"), torch.ones((), device=device)
    tracer = Tracer(operator.mul, (x, scale), {})
    tracer.run()
    assert sum(node.dtype == torch.bfloat16 and not node.shape for node in tracer.trace.graph.nodes) == casts
    assert tgrad.jit(operator.mul, strict=True)(x, scale).dtype == torch.bfloat16
