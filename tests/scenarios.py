"""Runs a small story twice, once with `jit` doing nothing, and compares all that it returns."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tgrad


def data(*shape, requires_grad=True, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_(requires_grad)


def grad(outputs, inputs, **options):
    """Gradients of a function of the outputs whose own derivatives never vanish."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    total = sum(y.sin().real.sum() for y in outputs if y is not None and y.requires_grad)
    return torch.autograd.grad(total, inputs, allow_unused=True, **options)


def orders(outputs, inputs, count):
    """The outputs, and gradients up to an order."""
    found = [outputs]
    for remaining in reversed(range(count)):
        found.append(grad(found[-1], inputs, create_graph=remaining > 0))
    return found


def _told(scenario, jit):
    torch.manual_seed(0)
    return tree_map_only(torch.Tensor, lambda x: (x.detach(), torch.tensor(x.requires_grad)), scenario(jit))


def assert_same_story(scenario, backend="interpreter", **options):
    jitted = []

    def jit(fn):
        jitted.append(tgrad.jit(fn, backend=backend, strict=True, **options))
        return jitted[-1]

    expected = _told(scenario, lambda fn: fn)  # first, so that torch has done its lazy set-up
    torch.testing.assert_close(_told(scenario, jit), expected, equal_nan=True)
    assert all(tgrad.stats(fn).compiled_calls and not tgrad.stats(fn).eager_calls for fn in jitted)


def assert_same_story_eagerly(scenario, because):
    with pytest.warns(tgrad.EagerFallbackWarning, match=because):
        got = _told(scenario, lambda fn: tgrad.jit(fn, backend="interpreter"))
    torch.testing.assert_close(got, _told(scenario, lambda fn: fn), equal_nan=True)
