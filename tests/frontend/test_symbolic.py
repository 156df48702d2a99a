"""Functions whose sizes and numbers change from call to call: eager's results and errors, from a few traces."""

import collections
import dataclasses
import functools
import math
import operator
import re
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.support import gradients, leaf, moved, tensors_of
from tgrad import policy
from tgrad.frontend.guards.hooks import Hooks

pytestmark = pytest.mark.filterwarnings("error::tgrad.EagerFallbackWarning")
double = functools.partial(leaf, dtype=torch.float64)
SIZES = (5, 7, 12, 9, 33)


def observed(fn, args, order):
    results = [fn(*args)]
    for remaining in reversed(range(order)):
        results.append(gradients(results[-1], args, create_graph=remaining > 0))
    layouts = [[s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1] for y in tensors_of(results[0])]
    return results, tensors_of(args), layouts


def traces_for(fn, make, sizes=SIZES, *, order=2, backend="interpreter", **tolerances):
    """Holds each call against eager, errors included, and gives the number of traces that all of them took."""
    jitted, calls = tgrad.jit(fn, backend=backend, strict=True), 0
    for n in sizes:
        torch.manual_seed(calls)
        args = make(n)
        try:
            expected = observed(fn, moved(args, "cpu"), order)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                jitted(*moved(args, "cpu"))
        else:
            torch.testing.assert_close(
                observed(jitted, moved(args, "cpu"), order), expected, equal_nan=True, **tolerances
            )
            calls += 1
    assert tgrad.stats(jitted).compiled_calls == calls
    return tgrad.stats(jitted).traces


def rows(n):
    return (double(n, 4),)


def two_sizes(n):
    return double(n, 4), double(n * n % 11 + 3, 4)


def sequences(n):
    return (double(2, n, 4),)


def image(n):
    return (double(2, 2, n + 3, 2 * n % 13 + 6),)


def rate(n):
    return double(6), n * 0.03


def position(n):
    return double(3, 40, 2), n


def labelled(n):
    return double(2 * n, 4), torch.arange(2 * n) % n


def assigned(x, n):
    y = x.clone()
    y[:, n], y[0, ..., n - 1, 1], y[1] = x[:, 0] * 2, 3.0, n
    return y


def masked_write(x):
    y, mask = x.clone(), x > -1
    y[mask] = y[mask].exp()
    return y


def forces(x):
    return torch.autograd.grad((x[:, None] - x + 0.1).norm(dim=-1).mean(), x, create_graph=True)[0]


def without_autograd(x):
    with torch.inference_mode():
        y = (x @ x.T).reshape(-1)[1:] * len(x)
    with torch.no_grad():
        return y.clone(), x.mean(0)


def changed_base(x):
    y = (x / 4).reshape(len(x), 1, 4)
    view = y.reshape(y.shape)
    y.mul_(2)
    return view


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.x, ctx.gain, ctx.shape = x, gain, x.shape
        return (x * x * gain).flatten() / len(x)

    @staticmethod
    def backward(ctx, g):
        return 2 * g.view(ctx.shape) * ctx.x * ctx.gain / ctx.shape[0], None


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    gain: float
    count: int


Batch = collections.namedtuple("Batch", "x gain")
KERNEL = torch.randn(2, 2, 3, 3, dtype=torch.float64)
MATRIX = torch.randn(4, 4, dtype=torch.float64)
HEADS = torch.nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)

CASES = {
    "two sizes": (lambda x, y: (x @ y.T).softmax(-1).view(len(x) * len(y)) / (len(x) + len(y)), two_sizes),
    "slices": (lambda x: x[1:] * x[:-1] + x[: len(x) // 2].sum() + x[::2].sum() + x[len(x) - 1], rows),
    "padding and arange": (lambda x: F.pad(x, (0, 0, len(x), 1)) * torch.arange(2 * len(x) + 1)[:, None], rows),
    "rounding and bits": (lambda x: x[: round(len(x) * 0.7)].sum() * (len(x) >> 1) * (len(x) & 3), rows),
    "shape.numel": (lambda x: (x.view(x.shape[:-1].numel(), 2, 2) / x.shape.numel(), x.shape[:1]), rows),
    "torch.tensor": (lambda x: x[:, :2] / torch.tensor(len(x)) + x.new_tensor([len(x), 0.5]), rows),
    "numpy": (lambda x: (x / np.sqrt(len(x)) * torch.tensor(np.log(len(x)) * 0.1), np.prod(x.shape)), rows),
    "linspace": (lambda x: x.T * torch.linspace(-1, 2, len(x), dtype=x.dtype), rows),
    "pairs": (lambda x: x[torch.triu_indices(len(x), len(x), 1)].sin(), rows),
    "types": (lambda x: x * isinstance(len(x), int) * (type(x.size(0)) is int) * (type(x) is torch.Tensor), rows),
    "float": (lambda x, a: x.clamp(-a, a) * math.cos(a) + a**x * min(1.0, 4 * a) * math.isfinite(a), rate),
    "numpy float": (lambda x, a: x * (1 - a) * torch.tensor(a), lambda n: (double(3), np.float64(n / 7))),
    "position": (lambda x, n: x[:, n] + x[..., -n, :] + x[None, 0, :n].sum() + x[torch.arange(3), n], position),
    "assignment": (assigned, position),
    "containers": (
        lambda batch, s, d: batch.x * batch.gain + s.gain * s.count + d["a"][0] * d["a"][1][0],
        lambda n: (Batch(double(n), n / 3), Settings(n / 7, n + 1), {"a": [n * n, (n / 9, 1)]}),
    ),
    "item": (lambda x: (x / float(x.detach().abs().max()), x.sum().item(), len(x)), rows),
    "int of max": (lambda x, i: x.new_zeros(int(i.max()) + 1, 4).index_add(0, i, x).sin(), labelled),
    "tensor as index": (lambda x, i: x[: i.max()] * x[i.max()] + torch.arange(i.max())[:, None], labelled),
    "mask": (lambda x: x[x > -1].exp().mean() + x[torch.where(x[:, 0] > -2)[0]], rows),
    "masked write": (masked_write, rows),
    "unique and bincount": (lambda x, i: x[i.unique()] / i.bincount()[:, None], labelled),
    "repeat_interleave": (lambda x, i: x.repeat_interleave(i, 0).sin(), labelled),
    "conv and pool": (lambda x: F.max_pool2d(F.conv2d(x, KERNEL, stride=2, padding=2).tanh(), 2), image),
    "transposed conv": (lambda x: F.conv_transpose2d(x, KERNEL, stride=2, output_padding=1).tanh(), image),
    "global pools": (lambda x: F.avg_pool2d(x, x.shape[2:]) * F.max_pool2d(x, x.shape[2:]), image),
    "interpolate": (lambda x: F.interpolate(F.interpolate(x, scale_factor=2), size=(5, x.shape[2])).sin(), image),
    "sort and topk": (lambda x: x.sort(0).values * x.topk(len(x) // 2, 0).values.sum(0), rows),
    "linear": (lambda x: (F.linear(x, MATRIX), F.linear(x.transpose(0, 1), MATRIX, MATRIX[0])), sequences),
    "folded products": (
        lambda x: (x @ MATRIX, MATRIX @ x.mT, x @ MATRIX[0], torch.linalg.matmul(x, MATRIX)),
        sequences,
    ),
    "batched products": (lambda x: (x @ x.mT, x[:, None] @ x.mT, torch.vmap(torch.matmul)(x, x.mT)), sequences),
    "unfused attention": (lambda x: F.scaled_dot_product_attention(x, x, x[..., :3], is_causal=True), sequences),
    "MultiheadAttention": (lambda x: HEADS(x, x, x), sequences),
    "linalg": (lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(len(x))), rows),
    "fft": (lambda x: torch.view_as_real(torch.fft.rfft(x, dim=0)).sin(), rows),
    "inner grad": (forces, rows),
    "vmap of jacrev": (lambda x: torch.func.vmap(torch.func.jacrev(lambda y: y.sin() * y.sum()))(x), rows),
    "tgrad.grad": (lambda x: tgrad.grad(lambda y: (y.sin() * y).mean())(x), rows),
    "custom Function": (lambda x, a: Keeping.apply(x, a), lambda n: (double(n, 3), n / 7)),
    "checkpoint": (lambda x: checkpoint(lambda y: (y @ y.T).softmax(-1) / len(y), x, use_reentrant=False), rows),
    "without autograd": (without_autograd, rows),
    "writes and views": (
        lambda x, y: (x[1:], y.mul_(2)[:, len(x) // 3], y[:, -1].add_(1), (x * 2).view(-1)[len(x) :]),
        lambda n: (double(n, 4), torch.randn(3, n)),
    ),
    "view of a changed base": (changed_base, rows),
    "gaps": (torch.exp, lambda n: (double(n, n * n % 7 + 3, 4)[:, :2].permute(0, 2, 1),)),
    "gaps between all axes": (torch.exp, lambda n: (double(7, 2 * n - 3, n + 2)[:, 1::2, :n].permute(2, 0, 1),)),
    "expanded": (torch.mul, lambda n: (double(n, 4), double(4).expand(n, 4))),
    "channels last": (
        lambda x: F.conv2d(x, KERNEL).sin(),
        lambda n: (image(n)[0].contiguous(memory_format=torch.channels_last),),
    ),
}
FIRST_ORDER = {
    "attention": (lambda q: F.scaled_dot_product_attention(q, q.cos(), q.sin(), is_causal=True), image),
    "embedding_bag": (lambda x, i: F.embedding_bag(i, x, torch.arange(0, len(i), 2)), labelled),
    "ctc": (
        lambda x, lengths: F.ctc_loss(x.log_softmax(-1), torch.tensor([[1, 2], [3, 1]]), lengths, lengths * 0 + 2),
        lambda n: (double(n, 2, 4), torch.tensor([n, n - 1])),
    ),
}


@pytest.mark.parametrize("name", CASES | FIRST_ORDER)
def test_the_second_trace_serves_all_later_calls(name):
    assert traces_for(*(CASES | FIRST_ORDER)[name], order=1 + (name in CASES)) == 2


@pytest.mark.parametrize("name", ["two sizes", "mask"])
def test_in_c(name):
    assert traces_for(*CASES[name], order=1, backend="c") == 2


def test_under_autocast():
    def fn(x):
        with torch.autocast("cpu"):
            return F.linear(x, x).float().softmax(-1)

    assert traces_for(fn, lambda n: (leaf(n, 4) / 4,), order=1, atol=1e-2, rtol=1e-2) == 2


GAIN = 1.0


def test_numbers_in_globals_attributes_and_cells(monkeypatch):
    state, count = types.SimpleNamespace(shift=0.0), 0

    def make(n):
        nonlocal count
        monkeypatch.setitem(globals(), "GAIN", n / 3)
        state.shift, count = n / 7, n
        return (double(3),)

    assert traces_for(lambda x: (x * GAIN + state.shift) * count, make) == 2
    assert (type(GAIN), type(state.shift), type(count)) == (float, float, int)


def test_a_number_that_a_custom_backward_reads():
    state = types.SimpleNamespace(gain=1.0)

    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: -g * state.gain)

    jitted, x = tgrad.jit(lambda x: Reversal.apply(x).sum(), backend="interpreter", strict=True), double(2)
    for state.gain in (0.1, 0.2, 0.3):
        assert torch.autograd.grad(jitted(x), x)[0].tolist() == [-state.gain] * 2
    loss, state.gain = jitted(x), 0.4
    with pytest.raises(RuntimeError, match="a number that it reads has changed"):
        loss.backward()
    assert tgrad.stats(jitted).traces == 2


def test_a_branch_takes_a_trace_for_each_side():
    assert traces_for(lambda x: x.sin() if len(x) > 10 else x.cos(), rows, (5, 7, 12, 9, 33, 10, 11)) == 3


def test_sizes_that_were_equal_may_differ():
    def fn(x, y):
        return x + y if x.shape == y.shape else x.sum() * y

    sizes = [(3, 3), (4, 4), (5, 5), (5, 6), (8, 2), (7, 7), (2, 9)]
    assert traces_for(fn, lambda n: (double(n[0]), double(n[1])), sizes) == 3


EDGES = {
    "squeeze": lambda x, n: x.squeeze() * 2,
    "broadcast": lambda x, n: x + torch.ones(n, 1),
    "amax": lambda x, n: x.amax(0),
    "mean and var": lambda x, n: x.mean(0) / len(x),
    "slice past the end": lambda x, n: (x[2:6] * 2, x[n:] * 2, x[-n:] * 2),
    "position past the end": lambda x, n: x[n] * x[3],
    "view": lambda x, n: x.view(2, n, -1) * 2,
    "division": lambda x, n: x * (1 / n) * (7 // len(x)),
    "topk": lambda x, n: x.topk(n, 0).values,
}


@pytest.mark.parametrize("name", EDGES)
def test_edges_give_eagers_results_and_errors(name):
    sizes = [(8, 2), (12, 3), (9, 9), (10, 5), (12, 12), (1, 4), (4, 1), (0, 2), (5, 0), (3, 7), (6, -2), (16, 4)]
    assert traces_for(EDGES[name], lambda n: (double(n[0], 3), n[1]), sizes, order=1) <= 10


def test_a_size_that_python_needs_is_remembered_and_the_others_stay_free():
    def fn(x, y):
        return sum(x[at] for at in range(len(x))) * y.sum(0) * len(f"{len(x)}")

    assert traces_for(fn, lambda n: (double(2 + n % 2, 4), double(n, 4)), range(3, 12), order=1) == 3


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_selection_that_was_empty_is_made_again(dynamic):
    def fn(x):
        (chosen,) = torch.where(x > 0)
        return torch.zeros_like(x).index_add(0, chosen, x[chosen] * 2)

    jitted = tgrad.jit(fn, backend="interpreter", strict=True, dynamic=dynamic)
    for x in torch.tensor([[-1.0, -2.0, -3.0], [1.0, 2.0, -3.0], [-1.0, -2.0, -3.0], [1.0, -2.0, -3.0]]):
        assert torch.equal(jitted(x), fn(x))


def test_the_number_of_a_library_calls_results_may_follow_a_size():
    jitted = tgrad.jit(lambda x: torch.unbind_copy(x), backend="interpreter", strict=True)
    assert [len(jitted(torch.ones(n, 0))) for n in SIZES] == list(SIZES)


def test_strides_that_a_function_asks_for():
    traces_for(lambda x: x.new_empty_strided((10,), (len(x),)).zero_(), rows, order=0)


@pytest.mark.parametrize("backend", ["interpreter", "c"])
def test_chunked_products_with_early_gradients(backend, monkeypatch):
    monkeypatch.setattr(policy, "DEFAULT", dataclasses.replace(policy.DEFAULT, chunk_bytes=8 * 96 * 8))

    def make(n):
        return double(n, 4), double(96, 4), torch.randint(96, (n,))

    sizes = (40, 57, 64, 33, 150, 3)
    assert traces_for(lambda x, w, t: F.cross_entropy(x @ w.T, t), make, sizes, order=1, backend=backend) == 2


@functools.lru_cache(maxsize=64)
def split_heads(shape, heads):
    return [shape[0], heads, shape[1] // heads], {"dims": (1, 0, 2)}


@functools.cache
def ramp(n):
    return torch.arange(float(n))


NOTED = []


@functools.cache
def noting(n):
    NOTED.append(n)
    return n + 1


def test_shapes_that_are_computed_under_an_lru_cache_stay_symbolic():
    def fn(x):
        shape, order = split_heads(x.shape, 2)
        return x.reshape(shape).permute(**order).softmax(1)

    assert traces_for(fn, lambda n: (double(n, 6),)) == 2
    assert all(type(n) is int for size in SIZES[:2] for n in split_heads((size, 6), 2)[0])


def test_a_cached_tensor_or_effect_is_for_one_size():
    jitted = tgrad.jit(lambda x: x * ramp(len(x)) + noting(len(x)))
    with warnings.catch_warnings(action="ignore"):
        for n in (*SIZES, *SIZES):
            torch.testing.assert_close(jitted(torch.ones(n)), torch.arange(float(n)) + n + 1)
    assert list(SIZES) == NOTED


@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (lambda x: x.unfold(1, 9, 1) * 2, lambda n: (double(3, n + 8),)),
        (lambda x: x.sin(), lambda n: (double(3, n + 8).detach().unfold(1, 9, 1),)),
        (lambda x: x.sin(), lambda n: (double(3000).detach().as_strided((n, n + 1), (2, 71) if n > 9 else (73, 3)),)),
    ],
    ids=["windows", "given windows", "given strides"],
)
def test_a_result_is_laid_out_as_in_eager_when_sizes_change_the_order_of_axes(fn, make):
    assert traces_for(fn, make, (5, 7, 12, 9, 33, 6, 14), order=0) <= 4


NO_LIMIT = 9
SLOT = types.SimpleNamespace(device=9)


def identity_in_an_unfollowed_frame(x, n):
    return x * (locals()["n"] is NO_LIMIT)


def identity_with_a_named_number_in_an_unfollowed_frame(x, n):
    return x * (locals()["n"] is SLOT.device)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x * (n is NO_LIMIT),
        lambda x, n: x * (x.shape[0] is not NO_LIMIT),
        lambda x, n: x * (x.size(0) is NO_LIMIT),
        lambda x, n: x * (NO_LIMIT is x.size(0)),
        lambda x, n: x * (x.size(0) is x.new_zeros(9).numel()),
        lambda x, n: x * operator.is_(n, NO_LIMIT),
        identity_in_an_unfollowed_frame,
        lambda x, n: x * x.is_same_size(x.new_zeros(9, 4)),
        lambda x, n: x * (n is SLOT.device),
        identity_with_a_named_number_in_an_unfollowed_frame,
    ],
    ids=[
        *("number", "size", "torch's result", "reversed", "both unknown", "operator", "unfollowed", "is_same_size"),
        *("named like a tensor's attribute", "named and unfollowed"),
    ],
)
def test_questions_that_reach_no_symbol_get_each_calls_answer(fn):
    assert traces_for(fn, lambda n: (*rows(n), n), order=1) > 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x * (x.dtype is y.dtype) * (x.sin().dtype is torch.float64) * (x.contiguous() is x),
        lambda x, y: x * (type(x.sin()) is type(y.cos())) * ((x.size(0) > 1) is True),
        lambda x, y: x * (locals()["y"] is x) * (locals().get("z") is None),
    ],
    ids=["dtypes and tensors", "types and truths", "unfollowed"],
)
def test_the_identity_of_other_things_leaves_sizes_symbolic(fn):
    assert traces_for(fn, lambda n: (*rows(n), *rows(n)), order=1) == 2


@pytest.mark.parametrize("number", [np.float64(0.1), np.float32(0.1), np.int64(3), np.bool_(True)], ids=repr)
def test_a_numpy_scalar_becomes_a_tensor_of_eagers_dtype(number):
    def fn(x):
        made = torch.tensor(number), torch.as_tensor(number, dtype=torch.float16), x.new_tensor(number)
        return x * made[2], *made, torch.tensor(number, device="meta").itemsize

    assert traces_for(fn, rows, order=1) == 2


def test_a_transform_inside_a_trace_leaves_instructions_visible(monkeypatch):
    monkeypatch.setattr(Hooks, "is_unreliable", False)
    assert traces_for(*CASES["tgrad.grad"]) == 2
    assert not Hooks.is_unreliable


def test_a_size_as_a_key_under_a_handler_for_type_errors():
    scales = {9: 10.0}

    def fn(x):
        try:
            return x * scales[len(x)]
        except (KeyError, TypeError):
            return x * 1

    assert traces_for(fn, rows, order=1) == len(SIZES)


def test_a_library_result_with_gaps_keeps_its_strides():
    def solution(a, b):
        return torch.linalg.lstsq(a, b, driver="gels").solution

    def make(n):
        return double(n + 2, n), double(n + 2, 3)

    assert traces_for(solution, make, (4, 5, 7), order=1) == 3
    assert traces_for(lambda a, b: solution(a, b).sum(0), make, (4, 5, 7), order=1) == 2
