"""Torch's fused attention keeps its own kernels at first order, and gets the derivatives that eager refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tgrad
from tests.support import gradients, leaf

FORMS = {
    "plain": F.scaled_dot_product_attention,
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3),
    "masked": lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, (q[:, :1, :, :1] > -1) & (k[..., 0] < 1)[:, :, None]
    ),
    "shared_heads": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
    "to_itself": lambda q, k, v: F.scaled_dot_product_attention(q, q, q) + k.sum() * v.sum(),
}


def operands():
    return tuple(leaf(2, 4, length, 8, dtype=torch.float64) for length in (10, 12, 12))


def assert_like_unfused(run, fn, backend="c", set_up_calls=0):
    args, jitted = operands(), tgrad.jit(fn, backend=backend, strict=True)
    got = [run(jitted, args) for _ in range(2)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(fn, args)
    torch.testing.assert_close(got, [expected] * 2)
    assert tgrad.stats(jitted).eager_calls == set_up_calls


def three_orders(fn, args):
    results = [fn(*args)]
    for order in range(3):
        results.append(gradients(results[-1], args, create_graph=order < 2))
    return results


@pytest.mark.parametrize("form", FORMS)
def test_higher_derivatives(form):
    args = operands()
    with pytest.raises(RuntimeError, match="not implemented"):
        three_orders(FORMS[form], args)
    assert_like_unfused(three_orders, FORMS[form], "interpreter")


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives_that_the_function_takes_itself(form):
    def curvature(q, k, v):
        (slope,) = torch.autograd.grad(FORMS[form](q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q, create_graph=True)[0]

    assert_like_unfused(lambda fn, args: [y := fn(*args), gradients(y, args)], curvature, "interpreter")


def test_a_whole_step_with_a_gradient_penalty():
    def step(q, k, v):
        (slope,) = torch.autograd.grad(FORMS["causal"](q, k, v).tanh().sum(), q, create_graph=True)
        slope.square().sum().backward()

    def run(fn, args):
        fn(*args)
        return [(x.grad, setattr(x, "grad", None)) for x in args]

    assert_like_unfused(run, step, set_up_calls=1)


@pytest.mark.parametrize("form", FORMS)
def test_tangents(form):
    args = operands()
    tangents = tuple(map(torch.randn_like, args))
    got = [tgrad.jvp(FORMS[form], args, tangents, backend="interpreter", strict=True) for _ in range(2)]
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, [torch.func.jvp(FORMS[form], args, tangents)] * 2)


def test_a_gradient_of_a_gradient():
    q, k, v = operands()

    def twice(grad):
        return grad(lambda q: grad(lambda q: FORMS["causal"](q, k, v).square().sum())(q).square().sum())(q)

    got = twice(lambda fn: tgrad.grad(fn, backend="interpreter", strict=True))
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, twice(torch.func.grad))


def test_only_the_second_order_leaves_the_library_and_it_holds_no_matrix():
    args = tuple(leaf(1, 2, 512, 16) for _ in range(3))
    steps = tgrad.explain(FORMS["causal"], args, order=2).steps
    assert [step.order for step in steps if step.kind == "library"] == [0, 1]
    assert [step.order for step in steps if step.kind == "kernel" and step.launch.kernel.matrix] == [2]
    assert max(buffer.elements for step in steps for buffer in step.writes) < 512 * 512
