"""Norms whose rows are not contiguous run as passes over whole memory, with short axes joined to their neighbours."""

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, leaf


def channels_last(*shape):
    return torch.randn(shape, dtype=torch.float64).contiguous(memory_format=torch.channels_last).requires_grad_()


def launches(fn, args):
    return [launch.kernel for stage in tgrad.explain(fn, args).stages for launch in stage.schedule.launches]


@pytest.mark.parametrize(("rows", "is_fused"), [(64, True), (4096, False)])
def test_only_short_columns_are_normalised_in_one_kernel(rows, is_fused):
    kernels = launches(lambda x: F.batch_norm(x, None, None, training=True), (leaf(rows, 2048),))
    assert any(kernel.inner for kernel in kernels) == is_fused


def test_a_channels_last_group_norm_runs_along_all_channels():
    def fn(x, weight):
        return F.group_norm(x, 7, weight)

    args = (channels_last(3, 70, 25, 25), leaf(70, dtype=torch.float64))
    large = [kernel for kernel in launches(fn, args) if kernel.nbytes >= args[0].nbytes]
    assert large and all(kernel.axes[-1].size == 70 for kernel in large)
    assert_like_eager(fn, args, "c")


def test_a_reduction_over_either_of_two_joined_axes():
    def fn(x, scale):
        return (x * scale).amax((0, 2)), (x * scale).sum((0, 1))

    args = (torch.randn(2100, 7, 9, dtype=torch.float64), torch.randn(7, 1, dtype=torch.float64))
    assert launches(fn, args)[0].axes[-1].size == 63
    assert_like_eager(fn, args, "c")
