"""Cumulative sums, products and extremes fuse with their neighbours, along any axis and at any length."""

import math

import pytest
import torch

import tgrad
from tests.support import assert_like_eager, leaf


def wide(*shape):
    return leaf(*shape, dtype=torch.float64)


def volume_rendering(density, colour):
    depth = density.relu()
    return (torch.exp(depth - depth.cumsum(1)) * -torch.expm1(-depth) * colour).sum(1)


def stick_breaking(logit):
    take = logit.sigmoid()
    return take * torch.nn.functional.pad((1 - take).cumprod(-1)[:, :-1], (1, 0), value=1.0)


CASES = {
    "rows": lambda: (lambda x: x.sin().cumsum(1).tanh(), (leaf(9, 77),)),
    "columns": lambda: (lambda x: x.cumsum(0) * x, (wide(37, 50),)),
    "middle_axis_of_points": lambda: (lambda x, w: (x * w).cumsum(1).square().sum(0), (wide(5, 21, 3), wide(3))),
    "of_a_softmax": lambda: (lambda x: x.softmax(-1).cumsum(-1).cumsum(-1), (wide(4, 33),)),
    "two_axes": lambda: (lambda x: x.cumsum(0).cumsum(1), (wide(6, 19),)),
    "of_a_reshape": lambda: (lambda x, y: torch.cat([x.t().reshape(-1), y]).cumsum(0), (wide(6, 7), wide(5))),
    "of_a_broadcast": lambda: (lambda x: x.expand(4, 20).cumsum(1), (wide(4, 1),)),
    "looped": lambda: (lambda x: (x.cumsum(1) / x.square().sum(1, keepdim=True)).sin(), (wide(2, 40_011),)),
    "looped_columns": lambda: (lambda x: x.cumsum(0).sin(), (wide(5003, 5),)),
    "integers_and_bools": lambda: (lambda x: (x.cumsum(1), (x > 3).cumsum(0)), (torch.randint(9, (7, 18)),)),
    "extremes_with_ties": lambda: (
        lambda x: (*x.cummax(1), *x.cummin(0)),
        (torch.randint(6, (9, 40)).double().requires_grad_(),),
    ),
    "products_of_rows": lambda: (lambda x: x.cos().cumprod(1), (leaf(9, 77),)),
    "products_of_columns": lambda: (lambda x: x.cos().cumprod(0), (wide(13, 50),)),
    "looped_products": lambda: (lambda x: (1 + x / 300).cumprod(1), (wide(2, 20_011),)),
    "log_sums": lambda: (lambda x: (x * 30).logcumsumexp(1) + x.logcumsumexp(0), (wide(9, 21),)),
    "stick_breaking": lambda: (stick_breaking, (leaf(20, 45),)),
    "volume_rendering": lambda: (volume_rendering, (leaf(30, 64), leaf(30, 64))),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend, device):
    fn, args = CASES[name]()
    assert_like_eager(fn, args, backend, device)
    assert not tgrad.explain(fn, args).library_calls


def test_second_derivatives(backend, device):
    assert_like_eager(lambda x: x.cumsum(1).sin(), (wide(3, 20),), backend, device, order=2)


def test_products_with_zeros_have_eagers_gradients(backend, device):
    x = torch.rand(4, 11, dtype=torch.float64) + 0.5
    x[0, 0], x[1, 4], x[2, 3], x[2, 7], x[3, 10] = 0, 0, 0, 0, 0
    assert_like_eager(lambda x: x.cumprod(1), (x.requires_grad_(),), backend, device, order=2)


def test_log_sums_of_infinities(backend, device):
    x = torch.randn(3, 12)
    x[0, :3], x[1, 4], x[2, 5:7] = -math.inf, -math.inf, math.inf
    assert_like_eager(lambda x: x.logcumsumexp(1), (x,), backend, device)
    assert_like_eager(lambda x: x.logcumsumexp(1), (x[:2].requires_grad_(),), backend, device)


@pytest.mark.parametrize("length", [19, 40_000])
def test_infinities_and_nans_reach_only_what_follows_them(length, backend, device):
    x = torch.randint(-3, 4, (4, length)).float()
    x[0, 5], x[1, 7], x[2, 3], x[2, 11] = math.nan, math.inf, -math.inf, math.inf
    assert_like_eager(lambda x: (x.cumsum(1), *x.cummax(1)), (x,), backend, device)


def test_a_scan_shares_a_kernel_with_the_work_around_it():
    report = tgrad.explain(volume_rendering, (leaf(4096, 128), leaf(4096, 128)), target="sm_90")
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"]


def test_a_very_long_scan_is_left_to_the_library():
    assert [call.name for call in tgrad.explain(lambda x: x.cumsum(0), torch.ones(2**18)).library_calls] == ["cumsum"]
