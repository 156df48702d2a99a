"""Loading, emulating, auditing and compiling Triton kernels without a GPU.

These lean on Triton's private APIs, so they are the first to fail when a release changes one.
"""

import linecache
import math
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import OutOfResources

from tgrad.kernels.triton import loading
from tgrad.kernels.triton.without_gpu import audit, emulation, offline

HEADER = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def nan_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

@triton.jit
def merge_softmax(top_a, sum_a, top_b, sum_b):
    top = nan_max(top_a, top_b)
    return top, sum_a * tl.exp(top_a - top) + sum_b * tl.exp(top_b - top)

@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b
"""
NAN, INF = math.nan, math.inf


def kernel(parameters, body):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return loading.load(f"{HEADER}\n@triton.jit\ndef kernel({parameters}):\n{body}\n")["kernel"]


def run(kernel, *args, grid=(1,), **options):
    with audit.auditing() as launches, emulation.interpreting():
        kernel[grid](*args, **options)
    return launches[0]


def evaluate(expression, x, y=None, *, like=None):
    """The value of an expression of the blocks `x` and `y`, which have one or two axes."""
    out = torch.empty_like(x if like is None else like)

    def offsets(tensor):
        return f"tl.reshape(tl.arange(0, {tensor.numel()}), {tuple(tensor.shape)})" if tensor.ndim else "0"

    body = f"""
        x = tl.load(X + {offsets(x)})
        y = tl.load(Y + {offsets(x)})
        tl.store(OUT + {offsets(out)}, {expression})
    """
    run(kernel("X, Y, OUT", body), x, x if y is None else y, out)
    return out


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def doubling(mask="i < n"):
    body = f"""
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(OUT + i, tl.load(X + i, {mask}) * 2, i < n)
    """
    return kernel("X, OUT, n, BLOCK: tl.constexpr", body)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


# Loading


def test_loading_leaves_the_interpreter_unimported():
    script = f"""
import sys
from tgrad.kernels.triton import loading
assert "triton" not in sys.modules
assert loading.load({HEADER!r})["nan_max"].arg_names == ["a", "b"]
assert "triton.runtime.interpreter" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kernels_survive_a_cleared_line_cache():
    tenth = kernel("OUT", "c = 0.1\ntl.store(OUT, tl.full((), 1, tl.float64) * c)")
    linecache.clearcache()
    run(tenth, out := torch.zeros((), dtype=torch.float64))
    assert out.item() == torch.tensor(0.1).item()  # an assigned constant is a float32, as in the compiler
    with offline.compiling("sm_90") as launches:
        tenth[(1,)](out)
    assert launches[0].store_bits == {64}


# Emulation

UNARY = (
    "exp exp2 expm1 log log2 log1p sin cos tan tanh sinh cosh asin acos atan asinh acosh atanh "
    "erf erfc erfinv lgamma rint trunc floor ceil sqrt rsqrt isnan isinf"
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*UNARY.split(), "atan2", "pow", "fmod", "copysign"])
def test_libdevice(name, dtype):
    x = torch.tensor([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 1e-9, -0.3, 0.9, 7, 30], dtype=dtype)
    args = (x,) if name in UNARY.split() else (x, x.roll(5))
    expected = getattr(torch, {"rint": "round"}.get(name, name))(*args)
    actual = evaluate(f"libdevice.{name}({', '.join('xy'[: len(args)])})", *args, like=expected)
    torch.testing.assert_close(actual, expected, rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


def test_libdevice_rejects_what_the_compiler_rejects():
    with pytest.raises(KeyError, match="16"):
        evaluate("libdevice.tanh(x)", torch.ones(4, dtype=torch.float16))
    with pytest.raises(NotImplementedError, match="j0"):
        evaluate("libdevice.j0(x)", torch.ones(4))


@pytest.mark.parametrize("expression", ["x + y", "x * y", "x * 2.0", "-x", "x < y", "x != y"])
def test_bfloat16_arithmetic(expression):
    x, y = torch.randn(2, 64).bfloat16()
    expected = eval(expression, {"x": x, "y": y})
    assert_same(evaluate(expression, x, y, like=expected), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool])
def test_bfloat16_conversions_round_to_nearest(dtype):
    x = torch.randn(64) * 1000
    x[:2] = torch.tensor([257, 259])  # ties
    if dtype.is_floating_point:
        x[2:6] = torch.tensor([NAN, INF, 3.4e38, 1e-40])
    x = x.to(dtype)
    assert_same(evaluate("x.to(tl.bfloat16)", x, like=x.bfloat16()), x.bfloat16())
    assert_same(evaluate("x.to(OUT.dtype.element_ty)", x.bfloat16(), like=x), x.bfloat16().to(dtype))


def test_bfloat16_dot():
    x, y = torch.randn(2, 16, 16).bfloat16()
    torch.testing.assert_close(evaluate("tl.dot(x, y)", x, y, like=x.float()), x.float() @ y.float())


def test_nan_in_maximum_and_minimum():
    x, y = torch.tensor([[NAN, 1, NAN, 4], [2, NAN, NAN, 3]])
    assert_same(evaluate("tl.maximum(x, y)", x, y), torch.fmax(x, y))
    assert_same(evaluate("tl.minimum(x, y)", x, y), torch.fmin(x, y))
    assert_same(evaluate("nan_max(x, y)", x, y), torch.maximum(x, y))
    assert_same(evaluate("tl.clamp(x, 2.0, 3.0)", x), torch.tensor([2.0, 2, 2, 3]))
    assert evaluate("tl.max(x)", x, like=x[0]) == 4
    assert evaluate("tl.reduce(x, 0, nan_max)", x, like=x[0]).isnan()


def test_scalar_arguments_have_the_types_of_a_real_launch():
    body = """
        tl.store(OUT, single.to(tl.float64))
        tl.store(OUT + 1, double)
        tl.store(OUT + 2, large * 4)
        tl.store(OUT + 3, wide << 40)
        tl.store(OUT + 4, tl.where(flag, 1, 2))
    """
    out = torch.zeros(5, dtype=torch.float64)
    run(kernel("OUT, single, double: tl.float64, large, wide: tl.int64, flag", body), out, 0.1, 0.1, 2**31, 3, True)
    assert out.tolist() == [torch.tensor(0.1).item(), 0.1, 2**33, 3 << 40, 1]


@pytest.mark.parametrize("loop", ["range(-3, n, 2)", "tl.range(-3, n, step=2, num_stages=2)"])
def test_loop_counters_are_tensors(loop):
    out = torch.zeros(4, dtype=torch.int64)
    run(kernel("OUT, n", f"for i in {loop}:\n    tl.store(OUT + (i + 3) // 2, i.to(tl.int64) // 2)"), out, 4)
    assert out.tolist() == [-1, 0, 0, 1]


def test_logic_on_blocks():
    x, y = torch.randn(2, 16)
    assert_same(evaluate("(x > 0 and not y > 0) or x < -1", x, y, like=x > 0), ((x > 0) & ~(y > 0)) | (x < -1))
    assert_same(evaluate("(tl.sum(x * x) > 0) & (y > 0)", x, y, like=x > 0), y > 0)
    with pytest.raises(TypeError, match=r"tl\.where"):
        evaluate("x if x > 0 else y", x, y)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
@pytest.mark.parametrize("keep", [False, True])
def test_reductions(axis, keep):
    x = torch.randn(4, 64)
    dims = (0, 1) if axis is None else axis
    total = x.sum(dims, keep)
    torch.testing.assert_close(evaluate(f"x.sum({axis}, keep_dims={keep})", x, like=total), total)
    expression = f"tl.reduce((x, y), {axis}, merge_softmax, keep_dims={keep})[1]"
    expected = (x - x.amax(dims, True)).exp().sum(dims, keep)
    torch.testing.assert_close(evaluate(expression, x, torch.ones_like(x), like=total), expected)


def test_argmax_takes_the_first_of_equals():
    x = torch.randint(3, (4, 16)).float()
    assert_same(evaluate("tl.argmax(x, 1)", x, like=x.argmax(1)), x.argmax(1))


@pytest.mark.parametrize("reverse", [False, True])
def test_scans_keep_their_operands_in_order(reverse):
    x, y = torch.rand(2, 32, 4)
    expected, state = torch.empty_like(x), 0
    for row in reversed(range(32)) if reverse else range(32):
        expected[row] = state = state * x[row] + y[row]
    torch.testing.assert_close(evaluate(f"tl.associative_scan((x, y), 0, compose, {reverse})[1]", x, y), expected)
    sums = x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1)
    torch.testing.assert_close(evaluate(f"tl.cumsum(x, 1, {reverse})", x), sums)


def test_split_join_and_reshape():
    x, y = torch.randn(2, 4, 8)
    swapped = "tl.reshape(tl.join(tl.split(tl.reshape(x, (4, 4, 2)))[1], tl.split(y.reshape(4, 4, 2))[0]), (4, 8))"
    assert_same(evaluate(swapped, x, y), torch.stack((x[:, 1::2], y[:, ::2]), -1).flatten(1))
    assert evaluate("tl.split(x)[1]", x[0, :2], like=x[0, 0]) == x[0, 1]


def test_random_numbers_depend_on_seed_and_index_alone():
    first, again, other = (
        evaluate(f"tl.rand({seed}, x)", torch.arange(1024), like=torch.empty(1024)) for seed in "112"
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.mean().item() == pytest.approx(0.5, abs=0.05)


def test_masked_lanes_without_a_default_are_poisoned():
    assert evaluate("tl.load(X + tl.arange(0, 2), tl.arange(0, 2) < 1)", torch.ones(2)).isnan().tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize("other", [0.0, -INF])
def test_masked_lanes_take_their_default(other):
    x = torch.ones(2)
    block = f"tl.load(X + tl.arange(0, 2), tl.arange(0, 2) < 1, other=float('{other}'))"
    assert evaluate(block, x).tolist() == [1, other]
    assert evaluate(f"tl.load(X, tl.program_id(0) > 0, other=float('{other}'))", x, like=x[0]) == other


def test_control_flow_on_scalars():
    body = """
        steps = 0
        while n > 1:
            if n % 2:
                n = 3 * n + 1
            else:
                n = n // 2
            steps += 1
        tl.store(OUT, steps if n == 1 else -1)
        tl.store(OUT + 1, min(steps, 5) + max(2, n, 0) * max(10, 1))
    """
    run(kernel("OUT, n", body), out := torch.zeros(2, dtype=torch.int32), 6)
    assert out.tolist() == [8, 25]


def test_device_assertions_need_debug():
    checked = kernel("X", "tl.device_assert(tl.load(X + tl.arange(0, 2)) < 3, 'index out of range')")
    run(checked, torch.tensor([1, 2]), debug=True, num_warps=8, waves_per_eu=2)
    run(checked, torch.tensor([1, 3]))
    with pytest.raises(emulation.DeviceAssertion, match="index out of range") as failure:
        run(checked, torch.tensor([1, 3]), debug=True)
    assert any("tl.device_assert" in linecache.getline(str(e.path), e.lineno + 1) for e in failure.traceback)


def test_debug_also_checks_integer_overflow_unless_told_not_to():
    square = kernel("OUT, n", "tl.store(OUT, n * n)")
    run(square, out := torch.ones((), dtype=torch.int32), 2**16, debug=True, sanitize_overflow=False)
    assert out == 0
    with pytest.raises(emulation.DeviceAssertion, match="overflow"):
        run(square, out, 2**16, debug=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_arguments_may_be_any_views(dtype):
    body = """
        i, j = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
        tl.store(OUT + 8 * i + 2 * j, tl.load(X + i * row + j * column))
    """
    copy = kernel("X, OUT, row, column", body)
    storage = torch.randn(64).relu().to(dtype).requires_grad_(dtype.is_floating_point)
    out = storage[32:].view(4, 8)[:, 1::2]
    for x in (storage[3:7].expand(4, 4), storage[:7].unfold(0, 4, 1), storage[32:].view(4, 8)[:, ::2]):
        run(copy, x, out, *x.stride())
        assert torch.equal(out, x)


def test_emulation_needs_cpu_tensors():
    with pytest.raises(ValueError, match="`X` is on meta"):
        run(doubling(), torch.empty(4, device="meta"), torch.empty(4), 4, 4)


def test_triton_is_left_as_it_was_found():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, libdevice, triton.JITFunction, triton.runtime.driver)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(audit.OutOfBounds), emulation.interpreting():
        run(doubling(), torch.ones(2), torch.ones(4), 4, 4)
    smaller = kernel("X, n", "tl.store(X, tl.sum(libdevice.tanh(tl.load(X + tl.arange(0, 4)))) + min(n, 3))")
    run(smaller, torch.ones(4), 5)
    with offline.compiling("sm_90"):
        smaller[(1,)](torch.ones(4), 5)
    for owner, old in zip(owners, before, strict=True):
        assert vars(owner).keys() == old.keys()
        assert all(vars(owner)[name] is value for name, value in old.items())


def test_threads_take_turns():
    double = doubling()

    def work(value):
        with emulation.interpreting():
            double[lambda meta: (256 // meta["BLOCK"],)](
                torch.full((256,), value), out := torch.empty(256), 256, BLOCK=4
            )
        return out.unique().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, map(float, range(8)))) == list(range(0, 16, 2))


# Auditing


def test_audit_counts_issued_and_distinct_bytes():
    body = """
        i = tl.arange(0, 8)
        row = tl.program_id(0) * 6 + i
        tl.store(OUT + row, tl.load(X + row, i < 6) * tl.load(W + i, i < 6), i < 6)
    """
    x = torch.randn(5, 6)
    traffic = run(kernel("X, W, OUT", body), x, torch.randn(6).half(), x, grid=(5,))
    assert traffic == audit.Traffic("kernel", (5, 1, 1), 120 + 60, 120, 120 + 12, 120)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tl.load(X + tl.arange(0, 16) * 2)", "read out of bounds, nearest to `X`: offset 16 of 15"),
        ("tl.store(X - 1, 1.0)", "write out of bounds, nearest to `X`: offset -1"),
        ("tl.atomic_add(X + 15, 1.0)", "atomic out of bounds"),
        ("tl.store(X + 1, 1.0)", "write between the elements of `X`"),
    ],
)
def test_audit_stops_stray_accesses_before_they_happen(statement, message):
    storage = torch.zeros(64)
    with pytest.raises(audit.OutOfBounds, match=message):
        run(kernel("X", statement), storage[8:24:2])
    assert not storage.any()


@pytest.mark.parametrize(
    "body",
    [
        "tl.store(X, 1.0)",
        "tl.store(X + p, tl.load(X + 1 - p))",
        "tl.store(ALIAS + p, tl.load(X))",
        "tl.store(X, 0.0, p == 0)\ntl.atomic_add(X, 1.0)",
        "tl.atomic_add(X, tl.load(X))",
    ],
)
def test_audit_finds_races(body):
    x = torch.zeros(2)
    with pytest.raises(audit.Race, match=r"kernel, program \(0, 1, 0\)"):
        run(kernel("X, ALIAS", "p = tl.program_id(1)\n" + body), x, x.view(torch.int16), grid=(1, 2))


def test_atomics_do_not_race():
    add = kernel("X, OUT", "tl.atomic_add(OUT + tl.arange(0, 8) % 2, tl.broadcast_to(tl.load(X)[None], (8,)))")
    traffic = run(add, torch.ones(1), out := torch.zeros(2), grid=(3,))
    assert out.tolist() == [12, 12]
    assert (traffic.issued_written, traffic.distinct_written) == (96, 8)


def test_one_load_may_span_two_arguments():
    x, y = torch.randn(4), torch.randn(4)
    assert_same(evaluate("tl.load(tl.where(x > 0, X, Y) + tl.arange(0, 4))", x, y), torch.where(x > 0, x, y))


# Offline compilation


@pytest.mark.parametrize("target", offline.ARCHITECTURES)
def test_compiling_specialises_and_runs_nothing(target):
    x, out = torch.ones(4096, dtype=torch.bfloat16), torch.zeros(4096, dtype=torch.bfloat16)
    double = doubling()
    with offline.compiling(target) as launches:
        double[(2,)](x, out, 4096, BLOCK=2048)
        double[lambda meta: (4096 // meta["BLOCK"],)](x.to("meta")[1:], out.to("meta"), 4080, BLOCK=2048)
    aligned, shifted = launches
    assert not out.any()
    assert (aligned.name, aligned.grid, shifted.grid) == ("kernel", (2, 1, 1), (2, 1, 1))
    assert (aligned.load_bits, aligned.store_bits, shifted.load_bits) == ({128}, {128}, {16})
    assert aligned.registers > 0 and aligned.stack_bytes == aligned.spill_bytes == aligned.shared_bytes == 0
    assert target in aligned.assembly


def test_spills_are_told_from_other_uses_of_the_stack():
    body = """
        i = tl.arange(0, 2048)
        x = tl.load(X + i)
        tl.store(X + i, x / tl.sum(x))
    """
    x = torch.empty(2048, device="meta")
    with offline.compiling("sm_90") as launches:
        kernel("X", body)[(1,)](x, num_warps=1, maxnreg=32)
        kernel("X", "tl.store(X, libdevice.sin(tl.load(X)))")[(1,)](x.double())
    crowded, sine = launches
    assert crowded.spill_bytes > 0 and crowded.stack_bytes > 0
    assert sine.spill_bytes == 0 and sine.stack_bytes > 0


@pytest.mark.parametrize(
    ("target", "grid", "limit"),
    [("sm_90", (2**31,), "axis x"), ("sm_90", (1, 65536), "axis y"), ("gfx942", (2**24,), "threads along")],
)
def test_grid_limits(target, grid, limit):
    x = torch.empty(4096, dtype=torch.bfloat16, device="meta")
    with offline.compiling(target), pytest.raises(OutOfResources, match=limit):
        doubling()[grid](x, x, 4096, BLOCK=2048)


def test_compiling_restores_the_active_driver(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", real := object())
    with pytest.raises(triton.CompilationError), offline.compiling("sm_90"):
        kernel("X", "tl.store(X, undefined)")[(1,)](torch.ones(1))
    assert triton.runtime.driver.active is real


def test_misuse_of_compiling():
    with pytest.raises(ValueError, match="sm_80, sm_90, sm_100, gfx942"), offline.compiling("sm_1"):
        pass
    with emulation.interpreting(), offline.compiling("sm_90"), pytest.raises(RuntimeError, match="inside"):
        doubling()[(1,)](torch.ones(4), torch.ones(4), 4, 4)
