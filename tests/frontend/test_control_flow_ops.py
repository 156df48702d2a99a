"""Higher-order ops and torch.compile inside a jitted function: it runs eagerly, and Dynamo is left working."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import tgrad
from tests.support import gradients, leaf

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True, scope="module")
def _autograd_first():
    """If its first run comes after Dynamo's, autograd starts device threads, and later tests cannot fork."""
    leaf().backward()


def cond(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def while_loop(x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x.detach()))[1] * x


def flex(x):
    return flex_attention(*[x.detach()[None, None]] * 3, score_mod=lambda score, b, h, i, j: score + i - j) * x


def conjugates_afterwards(x):
    z = torch.complex(cond(x), x)
    return (z.conj() * z).real


@pytest.mark.parametrize("fn", [cond, while_loop, flex, conjugates_afterwards], ids=lambda fn: fn.__name__)
def test_a_higher_order_op_runs_eagerly(fn):
    jitted = tgrad.jit(fn, backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning, match="higher-order op"):
        for offset in (3, -3, 3):
            x = leaf(4, 16) + offset
            got, expected = jitted(x), fn(x)
            torch.testing.assert_close((got, gradients(got, x)), (expected, gradients(expected, x)))
    after = tgrad.jit(torch.sin, backend="interpreter", strict=True)
    assert torch.equal(after(x), x.sin()) and tgrad.stats(after).compiled_calls == 1


def test_a_function_under_torch_compile_is_still_compiled_by_it():
    runs = []
    inner = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: lambda x: runs.append(x) or graph(x))
    jitted, x = tgrad.jit(lambda x: inner(x) * 2, backend="interpreter"), torch.randn(3)
    with pytest.warns(tgrad.EagerFallbackWarning, match="calls torch.compile"):
        for _ in range(3):
            torch.testing.assert_close(jitted(x), (x.sin() + 1) * 2)
    assert len(runs) == 3


def test_cond_on_a_python_bool_compiles():
    jitted = tgrad.jit(lambda x: torch.cond(x.ndim == 1, torch.sin, torch.cos, (x,)), strict=True)
    x = torch.randn(3)
    torch.testing.assert_close(jitted(x), x.sin())
    assert tgrad.stats(jitted).compiled_calls == 1
