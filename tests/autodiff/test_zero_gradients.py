"""A gradient of zeros is not `None`: an optimizer still decays that parameter, and DDP waits for it."""

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, leaf


def first_of_two_states(a, b):
    h, k, states = a, b, []
    for _ in range(12):
        h, k = (h * a).sin(), (k * b).cos()
        states.append(torch.stack([h, k]))
    return states[-1][0] * 2


def rows_written_twice(a, b):
    rows, h = torch.zeros(40, 3, 3), a
    for t in range(40):
        rows[t] = b
        rows[t] = h = (h * a).sin()
    return rows


def all_rows_overwritten(a, b):
    rows, h = b.repeat(40, 1, 1), a
    for t in range(40):
        rows[t] = h = (h * a).sin()
    return rows


def inner_gradient(a, b):
    first, second = torch.autograd.grad(torch.stack([a, b])[0].sin().sum(), (a, b), create_graph=True)
    return first + second


ONLY_ZEROS_FOR_B = {
    "stack": lambda a, b: torch.stack([a, b])[0].sin(),
    "view": lambda a, b: torch.stack([a, b])[0],
    "cat": lambda a, b: torch.cat([a.exp(), b.exp()], 1)[:, :2] * 2,
    "empty piece": lambda a, b: torch.cat([a, b[:0]]).diff(dim=0),
    "nested": lambda a, b: torch.cat([torch.cat([a, b]), a])[:6][:2].sin(),
    "views between": lambda a, b: torch.cat([a, b]).t().t().flatten().view(-1, 3)[:2].sin(),
    "roll": lambda a, b: torch.cat([b, a]).roll(3, 0)[:3] * 2,
    "real part": lambda a, b: torch.complex(a, b).real.sin(),
    "padding alone": lambda a, b: a + F.pad(b, (3, -3), value=1),
    "loop": first_of_two_states,
    "rows written twice": rows_written_twice,
    "all rows overwritten": all_rows_overwritten,
    "inner gradient": inner_gradient,
}


@pytest.mark.parametrize("name", ONLY_ZEROS_FOR_B)
def test_an_input_that_is_sliced_away_or_overwritten_gets_zeros(name):
    jitted = assert_like_eager(ONLY_ZEROS_FOR_B[name], (leaf(3, 3), leaf(3, 3)), "interpreter")
    a, b = leaf(3, 3), leaf(3, 3)
    jitted(a, b).sum().backward()
    assert torch.equal(b.grad, torch.zeros(3, 3)) and tgrad.stats(jitted).compiled_calls == 2


def test_on_each_back_end(backend, device):
    assert_like_eager(ONLY_ZEROS_FOR_B["cat"], (leaf(3, 3), leaf(3, 3)), backend, device, order=2)


def test_each_result_sends_zeros_to_the_other_piece_at_any_size():
    jitted = tgrad.jit(lambda a, b: [x.sin() for x in torch.stack([a, b])], backend="interpreter", strict=True)
    for size in (3, 4, 7):
        a, b = leaf(size), leaf(size)
        found = torch.autograd.grad(jitted(a, b)[0].sum(), (a, b))
        torch.testing.assert_close(found, (a.cos(), torch.zeros(size)))
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (2, 3)


def test_a_hook_on_a_piece_that_is_sliced_away_gets_zeros():
    seen = []

    def fn(a):
        unused = a.exp()
        unused.register_hook(lambda g: seen.append(g) or g + 1)
        return torch.stack([a, unused])[0] * 2

    jitted = tgrad.jit(fn, backend="interpreter", strict=True)
    for _ in range(2):
        a = leaf(3)
        jitted(a).sum().backward()
        torch.testing.assert_close((seen.pop(), a.grad), (torch.zeros(3), 2 + a.exp()))
    assert tgrad.stats(jitted).compiled_calls == 2


def test_zeros_cost_nothing_where_each_piece_has_a_gradient_anyway():
    def kernels(fn):
        return [kernel.bytes for kernel in tgrad.explain(fn, (leaf(64, 8), leaf(64, 8))).kernels]

    assert kernels(lambda a, b: torch.mul(*torch.cat([a, b]).chunk(2))) == kernels(torch.mul)
