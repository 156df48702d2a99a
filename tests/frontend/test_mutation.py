"""In-place ops, views, `out=`, and what results share with arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tgrad
from tests.support import assert_like_eager, gradients, leaf, moved


def through_a_slice(x, y):
    z = x * 2
    z[1:, ::2] += y[1:, ::2]
    return z


def through_chained_views(x, y):
    z = x.sin()
    z.t()[1].unsqueeze(0).mul_(y[:, 0])
    z.view(-1)[3:9].sigmoid_()
    return z


def seen_by_an_earlier_view(x, y):
    z = x + y
    row = z[2]
    z.mul_(3)
    return row * 1, z


def on_the_diagonal(x, y):
    z = x.clone()
    z.diagonal().copy_(y[0])
    z.diagonal(1).zero_()
    return z


def through_chunks(x, y):
    z = x * y
    z.narrow(1, 0, 2).copy_(z.narrow(1, 2, 2) * 2)
    return z


def by_index_and_mask(x, y):
    z = x.clone()
    z[torch.tensor([3, 0])] = y[:2]
    z[z > 0.5] = 2.0
    z[:, torch.tensor([1, 2])] += 1
    return z


def into_a_fresh_buffer(x, y):
    z = torch.zeros(4, 4, device=x.device)
    for row in range(3):
        z[row] = x[row] * y[row + 1]
    return z


def overwritten_whole(x, y):
    return (x * 2).copy_(y), (x * 3).fill_(1.5)


def without_grad(x, y):
    z = x + y
    with torch.no_grad():
        z[0].clamp_(min=0)
    z.detach()[1].neg_()
    return z * z


def reshaped_in_place(x, y):
    return (x * y).unsqueeze_(0).transpose_(1, 2).squeeze_(0).add_(1)


def in_another_dtype(x, y):
    z = x.double()
    z[0] = y[1]
    return z, x.to(torch.int32).add_(3)


def through_as_strided(x, y):
    z = x + 0
    z.as_strided((2, 2), (8, 2), 1).add_(y[:2, :2])
    return z


ON_INTERMEDIATES = [
    through_a_slice, through_chained_views, seen_by_an_earlier_view, on_the_diagonal, through_chunks,
    by_index_and_mask, into_a_fresh_buffer, overwritten_whole, without_grad, reshaped_in_place, in_another_dtype,
    through_as_strided,
]  # fmt: skip


@pytest.mark.parametrize("fn", ON_INTERMEDIATES, ids=lambda fn: fn.__name__)
def test_writes_to_intermediates(fn):
    assert_like_eager(fn, (leaf(4, 4), leaf(4, 4)), "interpreter")


@pytest.mark.parametrize("fn", [through_a_slice], ids=lambda fn: fn.__name__)
def test_writes_to_intermediates_in_kernels(fn, backend, device):
    assert_like_eager(fn, (leaf(4, 4), leaf(4, 4)), backend, device)


def test_writes_to_inputs(backend, device):
    def step(state, counter, x):
        before = state * x
        state[1:].mul_(0.5).add_(x.detach()[1:])
        counter += 1
        return before.detach() + state * x

    assert_like_eager(step, (torch.randn(3, 5).t(), torch.tensor(7), leaf(5, 3)), backend, device)


def test_a_write_happens_once_on_each_call_and_is_seen_by_autograd():
    bump, x = tgrad.jit(lambda t: t[::2].add_(1), backend="interpreter", strict=True), torch.zeros(4)
    product = (x * leaf(4)).sum()
    for _ in range(3):
        bump(x)
    assert x.tolist() == [3, 0, 3, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_global_pooling_of_a_channels_last_tensor_changes_strides_in_place(backend, device):
    x = leaf(2, 5, 3, 4).contiguous(memory_format=torch.channels_last)
    jitted = assert_like_eager(lambda x: F.adaptive_avg_pool2d(x.sin(), 1), (x,), backend, device)
    assert jitted(x.to(device)).stride() == F.adaptive_avg_pool2d(x.to(device), 1).stride()


def test_out_arguments():
    def fn(x, whole, index):
        torch.add(x, 1, out=whole[1])
        grown = torch.mul(x, x, out=torch.empty(0))
        torch.max(whole, 0, out=(whole.new_empty(3), index))
        torch.cumsum(x, 0, out=whole[0])
        return grown

    assert_like_eager(fn, (torch.randn(3), torch.randn(2, 3), torch.zeros(3, dtype=torch.int64)), "interpreter")


def test_results_share_memory_as_in_eager():
    def fn(x):
        y = x * 2
        return x, x[1:].t(), y, y[0], x * 1, x.clone(), x.contiguous()

    x = leaf(3, 4)
    got = assert_like_eager(fn, (x,), "interpreter")(x)

    def sharing(results):
        addresses = [y.untyped_storage().data_ptr() for y in (x, *results)]
        return [addresses.index(address) for address in addresses]

    assert got[0] is x and sharing(got) == sharing(fn(x))


def test_equal_results_can_be_changed_apart(backend, device):
    x = torch.ones(4, device=device)
    first, second, same = tgrad.jit(lambda x: (x + 1, x + 1, x * 1), backend=backend, strict=True)(x)
    first.zero_(), same.zero_()
    assert second.tolist() == [2] * 4 and x.tolist() == [1] * 4


def test_arguments_that_overlap_only_on_a_later_call():
    def fn(target, watcher):
        target.sub_(5)
        return watcher * 2

    jitted, pool = tgrad.jit(fn, backend="interpreter"), torch.zeros(9)
    jitted(torch.zeros(6), torch.zeros(6))
    with pytest.warns(match="shares memory"):
        assert jitted(pool[:6], pool[3:]).tolist() == [-10] * 3 + [0] * 3


def test_a_write_that_changes_an_inputs_history_runs_eagerly():
    x = leaf(3)
    inner = x * 1
    with pytest.warns(match="in place, and with it its history"):
        tgrad.jit(lambda t: t[1:].mul_(3), backend="interpreter")(inner)
    assert torch.autograd.grad(inner.sum(), x)[0].tolist() == [1, 3, 3]


LAYOUTS = {
    "channels last": lambda: torch.randn(2, 4, 4, 6).contiguous(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(6, 4, 4, 2).permute(3, 1, 2, 0),
    "expanded": lambda: torch.randn(1, 4, 1, 6).expand(2, 4, 4, 6),
    "with gaps": lambda: torch.randn(2, 4, 8, 7)[:, :, ::2, 1:],
    "empty": lambda: torch.randn(0, 4, 4, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_eagers_strides(layout):
    def fn(x):
        return x * 2, F.pad(x, (1, 1, 1, 1), "reflect"), F.max_pool2d(x, 2), torch.cat([x, x], 1), x.sum(2), x.flip(0)

    assert_like_eager(fn, (LAYOUTS[layout]().requires_grad_(),), "interpreter")


def test_zero_dimensional_and_empty_tensors(backend, device):
    def fn(scale, history, rows):
        joined = torch.cat([history, rows]) * scale
        return joined, joined.sum(0), scale.softmax(0) + scale.amax()

    assert_like_eager(fn, (leaf(), torch.empty(0), leaf(0, 3)), backend, device)


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm2d(3), lambda: nn.InstanceNorm2d(3, track_running_stats=True)])
def test_running_statistics_move_once_in_training_and_not_in_eval(make, backend, device):
    ours, theirs = make().to(device), make().to(device)
    jitted = tgrad.jit(ours, backend=backend, strict=True)
    for training in (True, True, False):
        runs, x = [], leaf(4, 3, 2, 5)
        for module in (jitted, theirs):
            inputs = [moved(x, device), *module.train(training).parameters()]
            y = module(inputs[0])
            runs.append((y, gradients(y, inputs), list(module.buffers())))
        torch.testing.assert_close(*runs)
