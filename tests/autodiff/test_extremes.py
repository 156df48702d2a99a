"""The gradient of a maximum finds its element, even if the backward pass rounds differently from the forward pass."""

import pytest
import torch

import tgrad
from tgrad import compile
from tgrad.runtime.backends import Compiler
from tgrad.runtime.interpreter import Interpreted

GROUPS = torch.arange(300).remainder(7).expand(16, 300)


class Peak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        peak = x.amax(1, keepdim=True)
        ctx.save_for_backward(x, peak)
        return peak

    @staticmethod
    def backward(ctx, g):
        x, peak = ctx.saved_tensors
        return g.tanh() * (x == peak)


SELECTIONS = {
    "amax": lambda x: x.amax(1),
    "amin of columns": lambda x: x.amin(0),
    "max": lambda x: x.max(),
    "aminmax": lambda x: torch.sub(x.amax(1), x.amin(1)),
    "infinity norm": lambda x: torch.linalg.vector_norm(x, torch.inf, dim=1),
    "median": lambda x: x.median(),
    "scatter": lambda x: x.new_zeros(16, 7).scatter_reduce(1, GROUPS, x, "amax", include_self=False),
    "chebyshev distance": lambda x: torch.cdist(x[:8], x[8:], torch.inf),
    "mask": lambda x: torch.where(x >= x.amax(1, keepdim=True), x, 0),
    "clamp at the peak": lambda x: (x / x.abs().amax(1, keepdim=True)).clamp(-1, 1),
    "custom": Peak.apply,
}


def derivatives(fn, x, w, order):
    first = torch.autograd.grad(fn(x, w).square().sum(), (x, w))
    if order == 1:
        return first
    (slope,) = torch.autograd.grad(fn(x, w).square().sum(), x, create_graph=True)
    return first, torch.autograd.grad(slope.square().sum(), (x, w))


@pytest.mark.parametrize("name", SELECTIONS)
def test_kernels_forward_and_the_interpreter_backward(name, monkeypatch):
    def fn(x, w):
        return SELECTIONS[name](x.exp().sin() * w)

    def mixed(self, job):
        return Interpreted(compile.rewrite(job, self.policy), job.requests) if job.of.order % 2 else build(self, job)

    build = Compiler.build
    monkeypatch.setattr(Compiler, "build", mixed)
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(16, 300), (300,)])
    jitted = tgrad.jit(fn, backend="c", strict=True)
    order = 1 if name == "chebyshev distance" else 2  # torch 2.11 has no second derivative of cdist
    torch.testing.assert_close(derivatives(jitted, x, w, order), derivatives(fn, x, w, order))
    assert tgrad.stats(jitted).compiled_calls == order
