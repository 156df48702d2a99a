"""Gradients, and what is saved for them, share memory with nothing that they would not share it with in eager."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tgrad
from tests.scenarios import assert_same_story, data, grad, orders

TWINS = {
    "summed_alike": lambda a, b, x: (x[:, None] + a + b).sin(),
    "scaled_alike": lambda a, b, x: (x.add(a, alpha=2).add(b, alpha=2)).sin(),
    "times_one": lambda a, b, x: (a * 1 + b).sin(),
    "cotangent_times_one": lambda a, b, x: a / 1 + b * 1,
    "negated_alike": lambda a, b, x: (x - a - b).sin(),
    "slice_of_the_other": lambda a, b, x: (torch.cat((a[:2], x[2:])) + b).sin() @ x.diag(),
    "slices_of_the_cotangent": lambda a, b, x: F.pad(a, (1, 1)) + F.pad(b, (2, 0)),
    "repeated_cotangent": lambda a, b, x: (a * 1).sum() + b.mean(),
    "cast_alike": lambda a, b, x: x.float() + a.float() + b.float(),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", TWINS)
def test_each_gradient_can_be_changed_in_place(name, create_graph, backend, device):
    def story(jit):
        a, b, x = data(4, device=device), data(4, device=device), data(4, requires_grad=False, device=device)
        y = jit(TWINS[name])(a, b, x)
        cotangent = torch.randn_like(y)
        found = torch.autograd.grad(y, (a, b), cotangent, create_graph=create_graph)
        return [g.detach().mul_(scale) for g, scale in zip(found, (2, 3), strict=True)], cotangent

    assert_same_story(story, backend)


def test_second_order_gradients_share_no_memory(backend, device):
    x, a, b = inputs = [data(4, device=device) for _ in range(3)]
    y = tgrad.jit(lambda x, a, b: x * (a * 1 + b), backend=backend, strict=True)(*inputs)
    found = grad(grad(y, x, create_graph=True), (a, b))
    assert found[0].data_ptr() != found[1].data_ptr()


def test_gradients_that_are_one_tensor_in_eager_cost_no_copy(backend, device):
    inputs = [data(3, 4, device=device) for _ in range(3)]
    y = tgrad.jit(lambda a, b, c: (a + b).sin() + c, backend=backend, strict=True)(*inputs)
    cotangent = torch.randn_like(y)
    by_a, by_b, by_c = torch.autograd.grad(y, inputs, cotangent)
    assert by_a is by_b and by_c is cotangent


def test_batched_gradients_share_no_memory():
    a, b, seeds = data(3), data(3), data(2, 3, requires_grad=False)
    y = tgrad.jit(lambda a, b: a * 1 + b * 1, backend="interpreter", strict=True)(a, b)
    found = torch.autograd.grad(y, (a, b), seeds, is_grads_batched=True)
    assert all(x.data_ptr() != y.data_ptr() for x, y in itertools.combinations((*found, seeds), 2))


def test_parameters_changed_through_data_before_the_backward_pass(backend, device):
    def story(jit):
        table, bias = nn.Parameter(data(5, 3, device=device)), nn.Parameter(data(3, device=device))
        shift, x = data(3, device=device), data(2, 3, device=device)
        y = jit(lambda x, bias: (table[:2] - x).square() + (x + bias).sin() + (x + shift).cos())(x, bias)
        for each in (table, bias, shift):
            each.data.mul_(0.5)
        return orders(y, (x, table, bias, shift), 2)

    assert_same_story(story, backend)


def test_running_mean_that_is_passed_as_an_argument():
    def story(jit):
        norm, x = nn.BatchNorm1d(3).double(), data(4, 3)
        y = jit(lambda x, mean: (x - mean).square())(x, norm.running_mean)
        norm(x + 5)
        return grad(y, x)

    assert_same_story(story)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_large_numpy_buffer_after_a_trace_with_an_ordinary_tensor(requires_grad):
    def story(jit):
        buffer, w = np.ones(20_000), data(1)
        fn = jit(lambda x, w: (x / 255 + w).sin())
        outputs = [fn(data(20_000, requires_grad=requires_grad), w)]
        for step in range(3):
            buffer[:] = 100 * step
            outputs.append(fn(torch.from_numpy(buffer).requires_grad_(requires_grad), w))
        return grad(outputs, w)

    assert_same_story(story)


class Counted(torch.autograd.Function):
    """Autograd gives it zeros whenever a backward pass reaches it without a gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g + 1)


def two_heads(x, a, b):
    trunk = x.tanh()
    return (trunk * a).sin(), (trunk * b).exp()


def test_history_that_only_an_unused_output_reaches_is_left_alone(backend, device):
    def story(jit):
        x, a, b = (data(3, device=device) for _ in range(3))
        derived = Counted.apply(b).exp()
        jit(two_heads)(x, a, derived)[0].sum().backward()
        untouched = b.grad is None
        derived.sum().backward()
        return untouched, x.grad, a.grad, b.grad

    assert_same_story(story, backend)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_hooks_of_each_head_at_higher_orders(used):
    def story(jit):
        _, a, b = inputs = [data(3) for _ in range(3)]
        calls = []
        for position, head in enumerate((a, b)):
            head.register_hook(lambda g, position=position: calls.append(position) or g * 2)
        outputs = jit(two_heads)(*inputs)
        return orders([outputs[at] for at in used], inputs, 3), sorted(calls)

    assert_same_story(story)


def test_hook_after_accumulation_is_not_called_for_an_unused_head():
    def story(jit):
        x, a, b, calls = data(3), data(3), data(3), []
        for head in (a, b):
            head.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.clone()))
        jit(two_heads)(x, a, b)[0].sum().backward()
        return calls

    assert_same_story(story)


def test_heads_that_share_a_linear_library_backward_compile():
    class Convolved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: F.conv1d(g, torch.ones(1, 1, 3, dtype=g.dtype), padding=1))

    def story(jit):
        x, a, b = inputs = [data(1, 1, 9) for _ in range(3)]
        return grad(jit(lambda x, a, b: two_heads(Convolved.apply(x), a, b))(x, a, b * 2), inputs)

    assert_same_story(story)


def test_heads_that_share_a_clipping_backward_give_it_their_whole_gradient():
    class Clipped(Counted):
        backward = staticmethod(lambda ctx, g: g.clamp(-0.1, 0.1))

    def story(jit):
        x, a, b = inputs = [data(9) for _ in range(3)]
        return grad(jit(lambda x, a, b: two_heads(Clipped.apply(x), a, b))(x, a, b * 2), inputs)

    assert_same_story(story)


def test_backward_pass_follows_deterministic_mode_as_it_is_then(backend, device):
    fn = tgrad.jit(lambda table, ids: table[ids].sin(), backend=backend, strict=True)
    table, ids = data(5, 4, device=device), torch.randint(5, (300,), device=device)
    compiler, modes = tgrad._jit.jit_function_of(fn).compiler, []
    build, y = compiler.build, fn(table, ids)
    compiler.build = lambda job: modes.append(torch.are_deterministic_algorithms_enabled()) or build(job)
    first = grad(y, table, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(grad(y, table), first)
    finally:
        torch.use_deterministic_algorithms(False)
    assert modes == [False, True]
