"""Shifted reads, depthwise convolutions, rows of pairs and sums over all pairs: right, and in few kernels."""

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, leaf


def wide(*shape):
    return leaf(*shape, dtype=torch.float64)


def diffusion(u):
    for _ in range(3):
        u = torch.tanh(u.roll(1, -1) + u.roll(-1, -1) + u.roll(1, -2) + u.roll(-1, -2) - 4 * u)
    return u


def gated(x, taps, bias):
    gate, value = F.conv2d(x, taps, bias, padding=1, groups=x.shape[1]).chunk(2, 1)
    return gate.sigmoid() * value


def across_rows(x):
    """The element before a row's first is the last of the row before, and is no padding."""
    y = x.softmax(-1)
    return y + F.pad(y.flatten(), (1, -1)).view_as(y)


def normed_rotation(x, scale, cos, sin):
    even, odd = F.rms_norm(x, x.shape[-1:], scale).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def nearest(x, y):
    return (x[:, None] - y).square().sum(-1).amin(-1)


def shuffles(kernel):
    return "tl.gather" in kernel.source


CASES = {
    "diffusion": lambda: (diffusion, (wide(3, 9, 11),)),
    "gated": lambda: (gated, (wide(2, 4, 5, 9), wide(4, 1, 3, 3), wide(4))),
    "across_rows": lambda: (across_rows, (wide(5, 12),)),
    "reflected": lambda: (lambda x: F.pad(x.sin(), (2, 1, 1, 2), "reflect").square(), (wide(2, 17, 19),)),
    "mirrored": lambda: (lambda x: (y := x.softmax(-1)) * y.flip(-1).cumsum(-1), (wide(5, 21),)),
    "shifted_flags": lambda: (
        lambda x: x * (x.cumsum(1).sin() > 0).roll(1, 1) * (x.cumsum(1).sin() > 0),
        (wide(3, 20),),
    ),
    "exclusive_sum": lambda: (lambda x: x * F.pad(x[:, :-1].exp().cumsum(1), (1, 0)), (wide(3, 20),)),
    "sums_at_shifts": lambda: (lambda x: (x.diff(dim=0).square().sum(), x.diff().abs().amax(0)), (wide(17, 20),)),
    "windows": lambda: (lambda x: F.unfold(x, (2, 3), (2, 1), 1, (1, 2)).sin(), (wide(1, 2, 6, 9),)),
    "normed_rotation": lambda: (normed_rotation, (wide(3, 5, 24), wide(24), wide(5, 12), wide(5, 12))),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, backend, device):
    fn, args = CASES[name]()
    assert_like_eager(fn, args, backend, device)
    assert not tgrad.explain(fn, args).library_calls


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 3, 20), (6, 1, 4), {"padding": 3}),
        ((2, 3, 7, 8), (3, 1, 2, 3), {"padding": (0, 2), "dilation": (2, 1)}),
        ((1, 1, 4, 5, 6), (1, 1, 3, 3, 3), {"padding": "same"}),
    ],
)
def test_depthwise_convolutions_to_second_order(shape, window, options):
    def fn(x, taps):
        return getattr(F, f"conv{len(shape) - 2}d")(x, taps, groups=shape[1], **options).sin()

    args = wide(*shape), wide(*window)
    assert_like_eager(fn, args, "interpreter", order=2)
    assert not tgrad.explain(fn, args).library_calls


def test_a_chain_of_stencils_stays_on_chip_if_its_planes_fit():
    small, large = (tgrad.explain(diffusion, leaf(256, n, n), target="sm_90").kernels for n in (32, 64))
    assert [shuffles(kernel) for kernel in small] == [True, True]
    assert len(large) <= 9 and not any(map(shuffles, large))


def test_a_norm_fuses_with_a_rotation_of_pairs():
    args = leaf(64, 256, 64), leaf(64), torch.rand(256, 32), torch.rand(256, 32)
    kernels = tgrad.explain(normed_rotation, args, target="sm_90").kernels
    assert sum(kernel.bytes for kernel in kernels) < 5.3 * args[0].nbytes


def test_distances_between_all_pairs_are_not_saved_and_keep_their_winners():
    args = leaf(300, 9), leaf(256, 9)
    assert tgrad.explain(nearest, args).saved_bytes < 300 * 256
    assert_like_eager(nearest, args, "c")


def test_explain_names_the_values_between_which_fusion_stops():
    kernels = tgrad.explain(lambda x: x.softmax(0).softmax(1), torch.randn(300, 400)).kernels
    (why,) = kernels[-1].stops
    assert why.startswith("between _softmax: f32[") and "test_stencils.py:" in why and "a loop over 300 x 400" in why


def test_small_matrices_at_many_points_fuse():
    def fn(a, b):
        rows = (a @ b).unbind(-1)
        return (torch.linalg.cross(rows[0], rows[1]) * rows[2]).sum(-1) + a.square().sum((1, 2))

    args = leaf(70_000, 3, 3), leaf(70_000, 3, 3)
    assert [kernel.phase for kernel in tgrad.explain(fn, args).kernels].count("forward") == 1
    assert_like_eager(fn, args, "c", rtol=1e-4, atol=1e-3)
