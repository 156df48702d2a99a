"""Gathers and scatters: chains in one buffer, private copies for the threads, scalar indices and prefetched rows."""

import pytest
import torch

import tgrad
from tests.support import assert_like_eager, gradients, leaf
from tgrad.kernels.c import lookahead, tiling


def indices(size, *shape):
    return torch.randint(size, shape)


def message_passing(h, weight, source, target):
    messages = torch.tanh(h[source] - h[target]) * weight.sigmoid()[:, None]
    return torch.zeros_like(h).index_add(0, target, messages)


def graph(nodes=7, edges=203, width=19):
    return leaf(nodes, width), leaf(edges), indices(nodes, edges), indices(nodes, edges)


def segment_softmax(scores, source, target):
    weights = (scores[source] * scores[target]).exp()
    return weights / torch.zeros_like(scores).index_add(0, target, weights)[target]


def splat(values, y, x):
    image = values.new_zeros(5, 6)
    for dy, dx in ((0, 0), (0, 1), (1, 0), (1, 1)):
        image = image.index_put((y + dy, x + dx), values * (1 + dy - 3 * dx), accumulate=True)
    return image


def along_both_axes(base, values, rows, columns):
    return base.scatter_add(0, rows, values).scatter_add(1, columns, values)


def reads_between_scatters(base, values, i, j):
    first = base.index_add(0, i, values)
    return first.index_add(0, j, first[i] * values)


CASES = {
    "message_passing": (message_passing, graph),
    "segment_softmax": (segment_softmax, lambda: (leaf(9), indices(9, 1100), indices(9, 1100))),
    "splat": (splat, lambda: (leaf(1100), indices(4, 1100), indices(5, 1100))),
    "along_both_axes": (
        along_both_axes,
        lambda: (leaf(24, 24), leaf(24, 24), indices(24, 24, 24), indices(24, 24, 24)),
    ),
    "reads_between_scatters": (reads_between_scatters, lambda: (leaf(4), leaf(30), indices(4, 30), indices(4, 30))),
    "last_writer": (lambda x, i, v: x.index_copy(0, i, v * 0 + 1), lambda: (leaf(40), indices(40, 1100), leaf(1100))),
    "neighbours": (lambda t, i, w: (t[i] * w[..., None]).sum(1), lambda: (leaf(9, 16), indices(9, 40, 5), leaf(40, 5))),
}


@pytest.fixture
def small_thresholds(monkeypatch):
    monkeypatch.setattr(tiling, "_TILE_WORK", 16)
    monkeypatch.setattr(lookahead, "_SMALLEST_TABLE", 0)


def scatters_by_kernel(report):
    launches = [launch for stage in report.stages for launch in stage.schedule.launches]
    return [sum(store.combine is not None for store in launch.kernel.stores) for launch in launches]


@pytest.mark.parametrize("name", CASES)
def test_scatters_on_many_tiles_match_eager(name, small_thresholds):
    fn, make = CASES[name]
    args = [x.detach().double().requires_grad_() if x.requires_grad else x for x in make()]
    assert_like_eager(fn, args, "c")


def test_scatters_share_a_triton_kernel():
    assert_like_eager(message_passing, graph(5, 12, 4), "triton")


@pytest.mark.parametrize(
    ("fn", "args", "expected"),
    [
        (message_passing, graph(), [0, 1, 0, 2]),
        (splat, CASES["splat"][1](), [0, 4, 0]),
        (lambda t, y, x: t[y, x] * t[y + 1, x], (leaf(5, 6, 8), indices(4, 50), indices(6, 50)), [0, 0, 2]),
    ],
)
def test_a_chain_of_scatters_takes_one_fill_and_one_kernel(fn, args, expected):
    assert scatters_by_kernel(tgrad.explain(fn, args, target="sm_90")) == expected


def test_only_a_destination_with_many_updates_gets_private_copies():
    def source(nodes):
        return "".join(kernel.source for kernel in tgrad.explain(message_passing, graph(nodes, 20000, 48)).kernels)

    assert "private" in source(100) and "rows ahead" not in source(100)
    assert "private" not in source(20000) and "rows ahead" in source(20000)


def test_private_copies_give_the_same_bits_on_any_number_of_threads(small_thresholds):
    fn, args, before = tgrad.jit(message_passing, backend="c", strict=True), graph(), torch.get_num_threads()
    fn(*args)
    runs = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append([y := fn(*args), *gradients(y, args)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *runs)) and tgrad.stats(fn).eager_calls == 0


def test_private_copies_keep_the_sign_of_an_untouched_zero(small_thresholds):
    args = (torch.full((3,), -0.0), indices(2, 1100), torch.ones(1100))
    fn = assert_like_eager(lambda base, i, values: base.index_add(0, i, values), args, "c")
    assert fn(*args).signbit().tolist() == [False, False, True]


def test_private_copies_at_changing_sizes(small_thresholds):
    def fn(x, i, j):
        return torch.zeros_like(x).index_add(0, i, x[j])

    jitted = tgrad.jit(fn, backend="c", strict=True)
    for nodes, edges in ((7, 2000), (9, 2100), (11, 2507), (5, 301), (30, 4099)):
        args = (torch.randn(nodes, dtype=torch.float64), indices(nodes, edges), indices(nodes, edges))
        torch.testing.assert_close(jitted(*args), fn(*args))
    assert tgrad.stats(jitted).eager_calls == 0 and tgrad.stats(jitted).traces == 2


@pytest.mark.parametrize(("operand", "value"), [(2, 7), (2, -8), (2, 2**32), (3, -1)])
def test_a_bad_index_raises_as_in_eager(operand, value, small_thresholds):
    fn, args = tgrad.jit(message_passing, backend="c", strict=True), graph()
    fn(*args)
    args[operand][-1] = value
    with pytest.raises((IndexError, RuntimeError)) as expected:
        message_passing(*args)
    with pytest.raises(expected.type):
        fn(*args)
