"""Shrunk cases of the bugs that fuzzing and review have found, and programs that once did not scale."""

import contextlib
import inspect
import sys

import pytest
import torch

import tgrad
from benchmarks import scaling
from tests.fuzz import Input, Program, check
from tests.support import assert_like_eager, leaf
from tgrad import ir, policy
from tgrad.ir.size import Symbol
from tgrad.kernels.index import Axis, Index
from tgrad.kernels.kernel import Access, Buffer, Kernel, Store, expr
from tgrad.planner import fuse


def tracked(*shape):
    return Input(shape, grad=True)


def indices(*shape, below):
    return Input(shape, torch.int64, values=below)


def test_a_chunked_loss_with_early_gradients_may_be_broadcast():
    inputs = {"x": tracked(32, 32), "w": tracked(48, 32), "t": indices(32, below=48), "y": tracked(3)}
    lines = ["losses = F.cross_entropy(F.linear(x, w), t, reduction='none')", "out = losses[13].unsqueeze(0) - y"]
    assert check(Program(inputs, lines, ["out"], settings={"chunk_bytes": 64}), "planner").kernels_built > 0


@pytest.mark.parametrize(
    "source", [lambda x: torch.ones(3), lambda x: x[:1].expand(3), lambda x: x], ids=["constant", "repeated", "plain"]
)
def test_a_bad_index_raises_even_if_every_element_is_the_same(backend, source):
    jitted = tgrad.jit(lambda x, at: source(x)[at], backend=backend, strict=True)
    jitted(torch.randn(3), torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        jitted(torch.randn(3), torch.tensor([1, -4]))


@pytest.mark.parametrize("length", [3, 130, 70_001])
def test_a_constant_row_has_no_spread_at_all(length, backend, device):
    def fn(x):
        return *torch.var_mean(x, 1), x.std(1), torch.nn.functional.layer_norm(x, x.shape[1:], eps=1e-12)

    values = torch.randn(3 if length > 1000 else 40, device=device)
    var, mean, std, normalised = tgrad.jit(fn, backend=backend, strict=True)(values[:, None].repeat(1, length))
    assert torch.equal(mean, values)
    assert not var.any() and not std.any() and not normalised.any()


def test_a_tensor_that_torch_fills_behind_the_dispatcher_is_noticed():
    def fn(x):
        return torch.nn.functional.ctc_loss(x, torch.tensor([[1, 2], [2, 1]]), (6, 6), (2, 2))

    x = torch.randn(6, 2, 4).log_softmax(-1)
    with pytest.warns(tgrad.EagerFallbackWarning, match="fills a tensor in C"):
        assert tgrad.jit(fn)(x) == fn(x)


def test_a_value_gathered_from_one_element_counts_once_for_each_index(backend, device):
    def fn(x, at):
        return x.gather(0, at).logsumexp(0), x.gather(0, at).sum()

    assert_like_eager(fn, (leaf(1), torch.zeros(8, dtype=torch.int64)), backend, device)


def test_a_large_number_that_is_divided_needs_wide_offsets():
    axis, small = Axis(8), Buffer("x", (8,), (1,), torch.float32, torch.device("cpu"))
    load = expr("load", (), torch.float32, Access(small, divmod(Index.of(axis) * (2**30 + 1), 7)[1]))
    assert Kernel((axis,), (Store(Access(small, Index.of(axis)), load, frozenset([axis])),)).needs_wide_offsets


@contextlib.contextmanager
def shallow_stack(frames=120):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def outer_chain(x, y):
    """Too large to store, so it is computed in one long expression."""
    z = x[:, None] * y
    for _ in range(100):
        z = (z + 1).sin()
    return z.sum()


def shrinking_corner(x, y):
    x = x[:, None] * y
    for _ in range(80):
        x = x[1:, 1:]
    return x


@pytest.mark.parametrize("function", [outer_chain, shrinking_corner])
def test_a_deep_graph_takes_no_deep_stack(function):
    arguments = (leaf(90), leaf(90))
    tgrad.explain(torch.mul, arguments, target="sm_90")  # imports are deep
    with shallow_stack():
        assert tgrad.explain(function, arguments, target="sm_90").kernels


def test_a_slice_of_a_growing_concatenation_takes_no_deep_stack():
    first = cache = ir.placeholder("x", (1,), torch.float32, torch.device("cpu"), tracked=False)
    for _ in range(2000):
        cache = ir.concat([cache, -first], 0)
    assert ir.narrow(cache, 0, 0, 1) is first


def test_repeated_reshapes_do_not_make_addresses_explode():
    report = scaling.compile_only(scaling.shuffles, 40)
    assert max(len(kernel.source) for kernel in report.kernels) < 5000
    assert_like_eager(scaling.shuffles(24), (leaf(8, 8), leaf(8, 8)), "c")


def test_a_long_stack_is_not_one_kernel_that_reads_everything():
    def stacked(*rows):
        return torch.stack([row * 2 for row in rows], 1).sum(0)

    rows = tuple(leaf(6) for _ in range(70))
    report = tgrad.explain(stacked, rows, target="sm_90")
    assert max(kernel.source.count("tl.load") for kernel in report.kernels if kernel.phase == "forward") <= 32
    assert_like_eager(stacked, rows[:34], "c")


def test_the_fuser_tries_as_many_partners_for_each_step_of_a_longer_loop(monkeypatch):
    monkeypatch.setattr(policy, "DEFAULT", policy.Policy(fewest_rounds=1000))  # so that it is not rolled
    tries, has_detour = [], fuse.Fuser._has_detour
    monkeypatch.setattr(fuse.Fuser, "_has_detour", lambda *args: tries.append(None) or has_detour(*args))
    scaling.compile_only(scaling.recurrence, 105)
    short = len(tries)
    scaling.compile_only(scaling.recurrence, 210)
    assert len(tries) - short < 2.4 * short


def test_a_short_sum_of_negative_zeros_is_positive(backend, device):
    assert_like_eager(lambda x: 1 / x.sum(1), (torch.full((5, 3), -0.0),), backend, device)


def test_one_column_of_an_implicit_matrix_is_stored(device, backend):
    inputs = {"a": Input((8, 3), torch.float64), "b": Input((8, 3), torch.float64)}
    check(Program(inputs, ["v0 = (a.mT @ b)[1:, 1]"], ["v0"], settings={"implicit_side": 2}), backend, device)


def test_two_columns_of_an_implicit_matrix_are_stored(device, backend):
    inputs = {"a": Input((2, 12, 4), torch.float64), "b": Input((2, 12, 4), torch.float64)}
    lines = ["v0 = a.mT @ b", "v1 = v0[..., 1] * 2", "v2 = v0[..., 2] * 3"]
    check(Program(inputs, lines, ["v1", "v2"], settings={"implicit_side": 2}), backend, device)


def test_any_of_a_few_numbers(backend, device):
    assert_like_eager(lambda x: x.any(0), (torch.tensor([1.0, 2.0, 0.0, 4.0]),), backend, device)


def test_an_early_gradient_that_follows_from_an_implicit_matrix_is_saved():
    inputs = {"a": Input((32, 32), grad=True), "b": Input((32, 32))}
    lines = ["v0 = a * 0.5 + a.flip(0)", "v1 = ((v0 @ b.mT / 33) @ v0).sum()"]
    check(Program(inputs, lines, ["v1"], settings={"implicit_side": 2, "chunk_bytes": 64}), "planner")


def test_the_depth_of_an_implicit_matrix_may_be_a_loops_length(device, backend):
    shapes = {"s": (8,), "x": (13, 8), "w": (8, 13)}
    inputs = {name: Input(shape, torch.float64, grad=True) for name, shape in shapes.items()}
    lines = ["h = torch.zeros_like(s[0])", "for t in range(7):", "    h = (h - s[t + 1]).tanh()"]
    lines += ["v0 = F.linear(s, x)", "v1 = F.cross_entropy(x @ w, torch.arange(13, device=x.device))"]
    settings = {"implicit_side": 4, "fewest_rounds": 4, "launch_elements": 1, "chunk_bytes": 64}
    check(Program(inputs, lines, ["h", "v0", "v1"], settings=settings), backend, device)


def test_a_bias_that_a_product_overwrites_is_not_used_again(backend, device):
    def fn(x, w):
        y = torch.addmm(x.sin(), x, w)
        return y.flip(0).cos() @ w, y

    assert_like_eager(fn, (torch.randn(12, 12), torch.randn(12, 12)), backend, device)


def test_indices_whose_hashes_collide_are_told_apart_without_a_condition(monkeypatch):
    n, axis = Symbol("n", 7, "n", least=1).number, Axis(4)
    parts = [({axis: n}, 0), ({axis: 1}, 0), ({axis: 1}, n), ({}, 0), ({Axis(4): 1}, 0)]
    monkeypatch.setattr("tgrad.kernels.index.hash", lambda _: 0, raising=False)
    for at, own in enumerate(parts):
        assert [Index(*own) == Index(*other) for other in parts] == [place == at for place in range(len(parts))]
