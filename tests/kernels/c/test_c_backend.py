"""The C back end: every kind of loop nest against eager, and what it promises about memory, threads and builds."""

import ctypes
import math
import mmap
import warnings

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.support import assert_like_eager, gradients, leaf
from tgrad.errors import EagerFallbackWarning
from tgrad.ir.elementwise import DTYPES
from tgrad.kernels.c import backend, tiling, toolchain
from tgrad.kernels.c.prelude import prelude
from tgrad.runtime import backends

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def jit(fn):
    return tgrad.jit(fn, backend="c", strict=True)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small tensors get the tiles, unrolling, prefetching and streaming of large ones."""
    for name in ("_TILE_WORK", "_STREAMED_BYTES", "_PREFETCHED_BYTES"):
        monkeypatch.setattr(tiling, name, 256)
    monkeypatch.setattr(tiling, "_ELEMENTS_PER_PARTIAL", 4)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.fixture
def launches(monkeypatch):
    """Those of each program, starting from no builds."""
    seen, build = [], backend.CRenderer.build
    monkeypatch.setattr(backend, "_functions", {})
    monkeypatch.setattr(backend.CRenderer, "build", lambda self, new: seen.append(new) or build(self, new))
    return seen


def layer_norm(x, w):
    return F.layer_norm(x, w.shape, w)


def pair_sum(x, y):
    return torch.exp(-((x[:, None] - y) ** 2).sum(-1)).sum(1)


def stencil(x):
    return (x[1:, :-1] - x[:-1, 1:]).square() + F.pad(x, (0, -2, 1, -2))[:, :1]


NESTS = {
    "rows and columns": (layer_norm, (37, 531), (531,)),
    "aligned rows": (layer_norm, (20, 256), (256,)),
    "softmax down columns": (lambda x: x.softmax(0), (21, 150)),
    "short rows": (lambda x: x.softmax(1), (203, 5)),
    "group norm": (lambda x, w: F.group_norm(x, 3, w), (18, 6, 43), (6,)),
    "batch statistics": (lambda x: x - x.mean((0, 2), keepdim=True), (18, 5, 27)),
    "alternate axes": (lambda x: (x.sum((0, 2)), x.amax((1, 3))), (17, 3, 18, 11)),
    "pairs": (pair_sum, (70, 3), (301, 3)),
    "transpose": (lambda x, y: x.t() * y, (70, 90), (90, 70)),
    "stencil": (stencil, (19, 45)),
    "uneven reshape": (lambda x, y: x.t().reshape(y.shape) * y.flip(1), (15, 14), (6, 35)),
    "lookups": (lambda x: (x[torch.arange(40) % 7], x[:, torch.arange(50) * 3 % 11]), (7, 19)),
    "no axes": (lambda x: x.exp() * 2, ()),
}


@pytest.mark.parametrize("name", NESTS)
def test_loop_nests(name, as_if_large, threads):
    fn, *shapes = NESTS[name]
    threads(2)
    assert_like_eager(fn, [leaf(*shape) for shape in shapes], "c", **CLOSE)


@pytest.mark.parametrize("register_bytes", [16, 64])
def test_other_vector_widths(register_bytes, as_if_large, monkeypatch):
    monkeypatch.setattr(backend, "vector_bytes", lambda: register_bytes)
    args = (leaf(37, 3, dtype=torch.float64), leaf(41, 3, dtype=torch.float64), leaf(9, 83))
    assert_like_eager(lambda x, y, z: (pair_sum(x, y), z.softmax(1)), [x.detach() for x in args], "c")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
def test_records(dtype, as_if_large):
    def fn(*tensors):
        return [torch.stack([x[:, k - 1] * (k + 1) for k in range(x.shape[1])], 1) for x in tensors]

    sizes = [(64, 2), (64, 3), (64, 4), (19, 3)]
    assert_like_eager(fn, [torch.randint(-9, 9, size).to(dtype) for size in sizes], "c", rtol=0, atol=0)


def test_casts_round_and_wrap_before_they_are_used_again():
    def fn(wide, real):
        casts = [*(wide.to(dtype) for dtype in DTYPES), *(real.to(dtype) for dtype in DTYPES if dtype != torch.uint8)]
        return casts, [x.double() + 1 for x in casts]

    assert_like_eager(fn, (torch.randint(-40000, 40000, (21,)), torch.randn(21) * 30), "c", rtol=0, atol=0)


def test_sums_are_as_accurate_as_eager():
    x = torch.rand(2048, 1024) + 0.1
    sums = lambda x: (x.sum(0), x.sum(1), x.view(32, -1).sum(1), x.view(-1, 16).sum(0))  # noqa: E731
    for got, eager, exact in zip(jit(sums)(x), sums(x), sums(x.double()), strict=True):
        assert (got - exact).norm() <= (eager - exact).norm()


def test_long_sums_keep_infinities_and_nan():
    x = torch.ones(4, 1000)
    x[0, 3], x[1, 3], x[2, 3], x[2, 900] = math.inf, math.nan, math.inf, -math.inf
    assert_like_eager(lambda x: x.sum(1), (x,), "c")


def test_results_do_not_depend_on_the_threads(as_if_large, threads):
    args, fn, runs = (leaf(37, 531), leaf(531)), jit(layer_norm), []
    for count in (1, 2, 3):
        threads(count)
        runs.append((out := fn(*args), gradients(out, args)))
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


def test_symbolic_results_do_not_depend_on_the_threads_and_scratch_grows(as_if_large, threads):
    fn = jit(layer_norm)
    for rows, columns in [(11, 50), (20, 60), (150, 401), (9, 33)]:
        args, runs = (leaf(rows, columns), leaf(columns)), []
        for count, function in ((1, fn), (3, fn), (1, layer_norm)):
            threads(count)
            runs.append((out := function(*args), gradients(out, args)))
        torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
        torch.testing.assert_close(runs[0], runs[2], **CLOSE)
    assert (tgrad.stats(fn).traces, tgrad.stats(fn).eager_calls) == (2, 0)


def test_a_symbolic_program_is_profiled_by_its_kernels_names():
    fn = jit(lambda x: torch.sort(x[1:] * 2).values.sin())
    for rows in (5, 6):
        fn(torch.randn(rows, 7))
    x = torch.randn(9, 7)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(fn(x), torch.sort(x[1:] * 2).values.sin())
    assert any("forward" in event.name for event in profile.events())
    assert (tgrad.stats(fn).traces, tgrad.stats(fn).eager_calls) == (2, 0)


def fenced(shape, at_end):
    """A tensor that touches a page which cannot be read."""
    nbytes, page = 4 * math.prod(shape), mmap.PAGESIZE
    memory = mmap.mmap(-1, 3 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for start in (address, address + 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(page), 0) == 0
    x = torch.frombuffer(memory, dtype=torch.float32, count=nbytes // 4, offset=2 * page - nbytes if at_end else page)
    return x.view(shape).normal_()


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_a_tensor_is_read(at_end):
    def fn(x):
        return F.pad(x, (9, 9, 2, 2)) * 2, F.pad(x.t(), (3, 3)) * 2, x.flip(1).softmax(1), x.view(-1, 3).prod(1)

    x = fenced((9, 13), at_end)
    torch.testing.assert_close(jit(fn)(x), fn(x))


def test_offsets_past_two_to_the_31():
    memory = torch.frombuffer(mmap.mmap(-1, 2**32), dtype=torch.int8)  # untouched pages cost nothing
    x = memory.as_strided((9, 11), (2**28 + 2**27, 1)).copy_(torch.randint(-9, 9, (9, 11)))
    fn = lambda x, rows: (x + 1, x.gather(0, rows))  # noqa: E731
    rows = torch.randint(9, (5, 11))
    torch.testing.assert_close(jit(fn)(x, rows), fn(x, rows))


def test_only_real_lanes_fail_a_requirement():
    fn, a, b = jit(lambda a, b: a // b), torch.arange(11), torch.full((11,), 2)
    assert torch.equal(fn(a, b), a // b)
    assert tgrad.stats(fn).eager_calls == 0
    b[-1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fn(a, b)


def test_the_steps_of_an_unrolled_loop_share_a_build(launches):
    def steps(x, w):
        state = x[0]
        for t in range(1, 9):
            state = (state @ w + x[t] * (t + 0.5)).tanh()
        return state

    args = (torch.randn(9, 5, 24), torch.randn(24, 24) / 5)
    torch.testing.assert_close((fn := jit(steps))(*args), steps(*args), **CLOSE)
    assert len(launches[0]) >= 8 and tgrad.stats(fn).kernels_built <= 2


def test_many_sizes_and_coefficients_share_a_few_builds(launches):
    fn, w = jit(lambda x, w, scale: layer_norm(x, w) * scale), torch.randn(48)
    for rows in range(20, 26):
        x = torch.randn(rows, 48)
        torch.testing.assert_close(fn(x, w, rows / 7), layer_norm(x, w) * (rows / 7), **CLOSE)
    assert tgrad.stats(fn).kernels_built == 2


def test_a_program_runs_the_compiler_once(launches, monkeypatch):
    runs, build = [], toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda source: runs.append(source) or build(source))
    x = torch.randn(8, 8)
    jit(lambda x: (x.sin() @ x).cos() @ x)(x)
    assert (len(launches[0]), len(runs)) == (2, 1)
    renamed = jit(lambda other: (other.sin() @ other).cos() @ other)
    renamed(x)
    assert (tgrad.stats(renamed).kernels_built, len(runs)) == (0, 1)


def test_names_are_harmless_and_the_source_shown_builds(launches):
    def fn(**tensors):
        return sum(tensors.values()).exp()

    fn.__name__ = "*/ int @0@ <<0>>"
    tensors = {name: torch.randn(5) for name in ("int", "i", "args", "a\n#error", "é")}
    torch.testing.assert_close(jit(fn)(**tensors), fn(**tensors))
    ((launch,),) = launches
    toolchain.build(prelude([launch.lanes], used_by=launch.source) + launch.source)


@pytest.mark.parametrize(("compiler", "why"), [("no-such-compiler", "names no program"), ("false", "exit status 1")])
def test_without_a_compiler_it_warns_once_and_interprets(compiler, why, launches, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(backends, "_warned", set())
    x = torch.randn(5)
    with pytest.warns(EagerFallbackWarning, match=why):
        torch.testing.assert_close(tgrad.jit(lambda x: x.sin() + 1)(x), x.sin() + 1)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(tgrad.jit(lambda x: x.cos() + 1)(x), x.cos() + 1)
    with pytest.raises(tgrad.NotCompilable, match=why):
        jit(lambda x: x.sin() + 1)(x)
    monkeypatch.delenv("CC")
    torch.testing.assert_close(jit(lambda x: x.sin() + 1)(x), x.sin() + 1)
