"""A size that comes from values is checked on every call, even if it was 0, or if nothing reads the elements."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.fuzz.backends import prepared
from tests.support import gradients


@torch.library.custom_op("tgrad_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.count = len(x[x > 0])
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * ctx.count


USES = {
    "sum": lambda x: x[x > 0].sum(),
    "elementwise": lambda x: x.masked_select(x > 0).exp(),
    "length": lambda x: x * len(x[x > 0]),
    "indices": lambda x: x[torch.where(x > 0)] * 2,
    "rows": lambda x: x.view(4, 2)[x[:4] > 0].sum(0),
    "concatenation": lambda x: torch.cat([x, x[x > 0]]),
    "repeats": lambda x: x.repeat_interleave((x > 0).long()).sin(),
    "second result": lambda x: x * len(x.detach().relu().unique(return_counts=True)[1]),
    "range": lambda x: x.sum() + torch.arange(int((x > 0).sum())).sum(),
    "length from a custom op": lambda x: x * len(positives(x.detach())),
    "elements from a custom op": lambda x: (x * 1, positives(x.detach()) * 2),
    "custom Function": Counting.apply,
    "checkpoint": lambda x: checkpoint(lambda x: x[x > 0].sin().sum(), x, use_reentrant=False),
}


@pytest.mark.parametrize("runner", ["interpreter", "planner"])
@pytest.mark.parametrize("counts", [(0, 0, 8, 3, 0, 1), (3, 5, 0, 6, 1, 2)], ids=["empty first", "empty later"])
@pytest.mark.parametrize("name", USES)
def test_each_call_gets_its_own_size(name, counts, runner):
    fn = USES[name]
    with prepared(runner, {}) as backend:
        jitted = tgrad.jit(fn, backend=backend, strict=True)
        for count in counts:
            x = torch.where(torch.arange(8) < count, 1, -1) * (torch.rand(8, dtype=torch.float64) + 0.1)
            got, expected = jitted(x.requires_grad_()), fn(x)
            torch.testing.assert_close(*((y, gradients(y, (x,))) for y in (got, expected)))
    assert tgrad.stats(jitted).compiled_calls == len(counts)
