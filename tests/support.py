"""Compares a jitted function with eager."""

from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tgrad
from tgrad.kernels.index import Axis, Quotient

ROOT = Path(__file__).parents[1]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def moved(args, device):
    """Fresh copies on a device, with the same strides and `requires_grad`."""

    def copy(x):
        span = 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
        memory = x.detach().as_strided((span,), (1,)).to(device, copy=True)
        return memory.as_strided(x.shape, x.stride()).detach().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, args)


def index_at(index, point):
    def atom_value(atom):
        if isinstance(atom, Axis):
            return point[atom]
        operand = index_at(atom.operand, point)
        assert operand >= 0
        return operand // atom.divisor if isinstance(atom, Quotient) else operand % atom.divisor

    return index.constant + sum(factor * atom_value(atom) for atom, factor in index.terms.items())


def tensors_of(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def gradients(outputs, inputs, **options):
    """Gradients under fixed, uneven cotangents."""
    generator = torch.Generator().manual_seed(1)
    outputs = [y for y in tensors_of(outputs) if y is not None and y.requires_grad]
    inputs = [x for x in tensors_of(inputs) if x.requires_grad]
    seeds = [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(y.device) for y in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, **options) if outputs and inputs else ()


def assert_like_eager(fn, args, backend, device="cpu", *, order=1, autotune=False, **tolerances):
    """Compares outputs, flags, strides, the arguments afterwards and gradients to `order`. Returns the jitted fn."""
    jitted = tgrad.jit(fn, backend=backend, strict=True, autotune=autotune)
    runs = []
    for function in (jitted, fn):
        inputs = moved(args, device)
        results = [function(*inputs)]
        for remaining in reversed(range(order)):
            results.append(gradients(results[-1], inputs, create_graph=remaining > 0))
        facts = [
            (y.requires_grad, [s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1])
            for y in tensors_of(results[0])
        ]
        runs.append((results, tensors_of(inputs), facts))
    (got, got_inputs, got_facts), (expected, expected_inputs, expected_facts) = runs
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)
    torch.testing.assert_close(got_inputs, expected_inputs, equal_nan=True, **tolerances)
    assert got_facts == expected_facts
    assert tgrad.stats(jitted).eager_calls == 0
    return jitted
