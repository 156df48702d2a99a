"""The vector layer of the C back end, against libm at a higher precision, NumPy and torch."""

import ctypes
import functools
import itertools
import mmap
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from tests.support import ROOT
from tgrad.kernels.c import toolchain
from tgrad.kernels.c.prelude import STORED_TYPES, prelude

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
FLOATS, INTEGERS = ("f32", "f64"), ("i32", "i64")
WIDE, NARROW = toolchain.vector_bytes() // 4, toolchain.vector_bytes() // 8
NATIVE_LANES = {"f32": WIDE, "f64": NARROW}

# The bounds under test are the ones that the documentation promises.
PAGE = (ROOT / "docs" / "cpu-math.md").read_text()
ULPS = {
    name: {"f32": float(single), "f64": float(double)}
    for names, single, double in re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}
BINARY = ("pow", "atan2", "hypot", "fmod", "copysign")
REFERENCES = {"sigmoid": "1 / (1 + exp{l}(-x))", "rsqrt": "1 / sqrt{l}(x)", "round": "rint{l}(x)"}


def loop(name, lanes, body):
    """An entry point that runs `body` for i = 0, lanes, ... below n, on the buffers out, a and b."""
    return f"""
i64 {name}(const argument *args) {{
    void *out = args[1].p, *a = args[2].p, *b = args[3].p;
    for (i64 i = 0, n = args[0].i; i < n; i += {lanes}) {{ {body}; }}
    return 0;
}}"""


def elementwise(name, lanes, result, expression, operand):
    loads = f"__auto_type x = load_{operand}x{lanes}(a + i * {DTYPES[operand].itemsize})"
    loads += f"; __auto_type y = load_{operand}x{lanes}(b + i * {DTYPES[operand].itemsize})"
    return loop(name, lanes, f"{loads}; store_{result}x{lanes}(out + i * {DTYPES[result].itemsize}, {expression})")


def run(library, name, dtype, a, b=None):
    assert len(a) % 16 == 0
    out = torch.empty(len(a), dtype=dtype)
    library.function(name)(len(a), out.data_ptr(), a.data_ptr(), (a if b is None else b).data_ptr())
    return out


def assert_same(actual, expected):
    """Equal to the sign of zero, with any NaN as good as another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = (actual == expected) & (actual.double().signbit() == expected.double().signbit())
    wrong = ~(same | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), f"{actual[wrong]} should be {expected[wrong]}"


def padded(values):
    return torch.cat([values, values[:16]])[: (len(values) + 15) // 16 * 16]


def edges(t):
    info = torch.finfo(DTYPES[t])
    sizes = [0, info.tiny * info.eps, info.tiny / 2, info.tiny, info.eps, 0.5, 1 - info.eps / 2, 1, 1 + info.eps]
    sizes += [1.5, 2, 2.5, 3, 1 / info.eps - 0.5, 1 / info.eps + 1, 2 / info.eps, info.max, torch.inf, torch.nan]
    values = torch.tensor(sizes, dtype=DTYPES[t])
    return torch.cat([values, -values])


def random_bits(t, count, seed=0):
    octets = np.random.default_rng(seed).integers(0, 256, count * DTYPES[t].itemsize, dtype=np.uint8)
    return torch.from_numpy(octets % 2 if t == "bool" else octets).view(DTYPES[t])


@functools.cache
def sample(t, count=8192):
    """Every exponent, and dense runs where functions change method, overflow or cross zero."""
    info, rng = torch.finfo(DTYPES[t]), np.random.default_rng(0)
    signs = rng.choice([-1, 1], count)
    landmarks = np.log([info.max, info.tiny, info.tiny * info.eps])
    parts = [rng.uniform(-top, top, count) for top in (0.5, 1, 2, 6, 25, 1.2 * landmarks[0], 3e5, 2e12)]
    parts += [signs * (mark + rng.uniform(-1.5, 1.5, count)) for mark in landmarks]
    parts += [signs * (1 + rng.normal(size=count) * 2 ** rng.uniform(-54, 0, count))]
    parts += [signs * 2 ** rng.uniform(-60, 70, count), rng.uniform(-2, 2, count) * info.tiny]
    parts += [np.rint(2 ** rng.uniform(0, 42, count)) * (np.pi / 2)]
    dense = torch.from_numpy(np.concatenate(parts)).to(DTYPES[t])
    # Multiplying quiets signalling NaNs, which libm's pow and hypot treat differently.
    return padded(torch.cat([edges(t), dense, random_bits(t, 2 * count) * 1.0]))


def operands(name, t, count=8192):
    x = sample(t, count)
    if name not in BINARY:
        return x, x
    generator = torch.Generator().manual_seed(0)
    y = x[torch.randperm(len(x), generator=generator)]
    pairs = [torch.cartesian_prod(edges(t), edges(t)).T, (x, y), (x, x.roll(1)), (x, y.round())]
    if name == "pow":  # Results of every size, which magnify the error of the logarithm the most.
        reach = 1.2 * np.log(torch.finfo(x.dtype).max)
        pairs.append((x.abs(), (torch.rand(len(x), generator=generator) * 2 - 1) * reach / x.abs().log()))
    return padded(torch.cat([a for a, _ in pairs])), padded(torch.cat([b for _, b in pairs]))


def math_source(t, lanes):
    calls = {name: f"{name}_{t}x{lanes}({'x, y' if name in BINARY else 'x'})" for name in ULPS}
    return "".join(elementwise(f"{name}_{t}", lanes, t, call, t) for name, call in calls.items())


@functools.cache
def math_library(t):
    kernels = math_source(t, NATIVE_LANES[t])
    return toolchain.build(prelude([NATIVE_LANES[t]], kernels) + kernels)


@functools.cache
def reference_library(t):
    wide, suffix = ("double", "") if t == "f32" else ("long double", "l")
    source = prelude([], "")
    for name in ULPS:
        call = f"{'fabs' if name == 'abs' else name}{{l}}({'x, y' if name in BINARY else 'x'})"
        call = re.sub(r"\w+\{l}", r"__builtin_\g<0>", REFERENCES.get(name, call)).format(l=suffix)
        source += loop(f"exact_{name}", 1, f"{wide} x = (({t} *)a)[i], y = (({t} *)b)[i]; (({wide} *)out)[i] = {call}")
    return toolchain.build(source)


def ulp_errors(name, t, x, y, actual):
    """The distance from the true value in units of its last place. A wrong NaN or sign is infinitely far."""
    exact = np.empty(len(x), np.float64 if t == "f32" else np.longdouble)
    reference_library(t).function(f"exact_{name}")(len(x), exact.ctypes.data, x.data_ptr(), y.data_ptr())
    actual = actual.numpy()
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        unit = np.spacing(np.minimum(abs(rounded), np.nextafter(info.max, 0, dtype=actual.dtype)))
        errors = np.where(actual == rounded, 0, abs(actual - exact) / unit).astype(np.float64)
    if name == "sigmoid":  # Like eager's, it is 0 once exp(-x) overflows.
        errors[(actual == 0) & (exact < 1 / float(info.max))] = 0
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


def test_the_page_covers_the_functions():
    assert {"exp", "log", "sin", "tanh", "erf", "pow", "fmod", "floor", "lgamma"} <= ULPS.keys()


@pytest.mark.parametrize("name", ULPS)
@pytest.mark.parametrize("t", FLOATS)
def test_accuracy(name, t):
    x, y = operands(name, t)
    actual = run(math_library(t), f"{name}_{t}", x.dtype, x, y)
    errors = ulp_errors(name, t, x, y, actual)
    worst = errors.argmax()
    assert errors[worst] <= ULPS[name][t], f"{name}({x[worst].item()}, {y[worst].item()}) = {actual[worst].item()}"

    # A rare neighbour, which sends the vector down a slow branch, changes nothing.
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    assert_same(run(math_library(t), f"{name}_{t}", x.dtype, x[order], y[order]), actual[order])


@pytest.mark.parametrize("t", FLOATS)
def test_ranges_and_exact_values(t):
    def at(name, *values):
        x = torch.tensor(values, dtype=DTYPES[t]).repeat(16)
        return run(math_library(t), f"{name}_{t}", x.dtype, x)[: len(values)].tolist()

    assert at("exp", 0) == at("cosh", 0) == at("cos", 0) == [1]
    assert at("sigmoid", -1000, 0, 50) == [0, 0.5, 1]
    assert at("tanh", -30, 30) == at("erf", -10, 10) == [-1, 1]
    assert at("log", 1) == at("acos", 1) == [0]
    # This takes in every f32 near pi / 2.
    peaks = torch.linspace(-2e-3, 2e-3, 2**16, dtype=DTYPES[t]) + torch.arange(4)[:, None] * (torch.pi / 2)
    x = torch.cat([sample(t), peaks.flatten()])
    for name in ("sin", "cos", "tanh", "erf", "sigmoid"):
        assert not (run(math_library(t), f"{name}_{t}", x.dtype, x).abs() > 1).any()


COMPARISONS = {"eq": torch.eq, "ne": torch.ne, "lt": torch.lt, "le": torch.le}
FOLDS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def operations_source(lanes):
    source = ""
    for t in FLOATS + INTEGERS:
        v, size = f"{t}x{lanes}", DTYPES[t].itemsize
        same_type = {name: f"{name}_{v}(x, y)" for name in ("maximum", "minimum")}
        same_type |= {name: f"splat_{v}({name}_{v}(x))" for name in FOLDS}
        same_type |= {"select": f"select_{v}(lt_{v}(x, y), x + iota_{v}(), y)", "fma": f"fma_{v}(x, x, y)"}
        if t in INTEGERS:
            same_type |= {"idiv": f"idiv_{v}(x, y)", "fmod": f"fmod_{v}(x, y)", "abs": f"abs_{v}(x)"}
        masks = {name: f"{name}_{v}(x, y)" for name in COMPARISONS}
        masks["any"] = f"splat_i32x{lanes}(-any_i32x{lanes}(lt_{v}(x, y)))"
        source += "".join(elementwise(f"{name}_{t}", lanes, t, code, t) for name, code in same_type.items())
        source += "".join(elementwise(f"{name}_{t}", lanes, "bool", code, t) for name, code in masks.items())
        source += "".join(elementwise(f"{t}_to_{u}", lanes, u, f"to_{u}_{v}(x)", t) for u in FLOATS + INTEGERS)
        for k in (2, 3, 4):
            record = f"i * {k * size}"
            loads = ", ".join(f"load_{v}(a + ({c} * n + i) * {size})" for c in range(k))
            source += loop(f"store{k}_{t}", lanes, f"store{k}_{v}(out + {record}, {loads})")
            body = f"{v} c[4]; load{k}_{v}(a + {record}, {', '.join(f'c + {c}' for c in range(k))})"
            body += "".join(f"; store_{v}(out + ({c} * n + i) * {size}, c[{c}])" for c in range(k))
            source += loop(f"load{k}_{t}", lanes, body)
    for t in ("f16", "bf16"):
        source += elementwise(f"round_{t}", lanes, "f32", f"round_{t}_f32x{lanes}(x)", "f32")
    for t, (compute, _) in STORED_TYPES.items():
        s, v, size = f"{t}x{lanes}", f"{compute}x{lanes}", DTYPES[t].itemsize
        at, wide_at = f"i * {size}", f"i * {DTYPES[compute].itemsize}"
        source += elementwise(f"load_{t}", lanes, compute, "x", t) + elementwise(f"store_{t}", lanes, t, "x", compute)
        bodies = {
            "stream": f"stream_{s}(out + {at}, load_{v}(a + {wide_at})); fence()",
            "load_strided": f"store_{v}(out + {wide_at}, load_strided_{s}(a + (n - 1 - i) * {size}, -1, {lanes}))",
            "store_strided": f"store_strided_{s}(out + (n - 1 - i) * {size}, -1, load_{v}(a + {wide_at}), {lanes})",
            # These take the number of lanes in place of b.
            "load_part": f"store_{v}(out, load_part_{s}(a, (i64)b))",
            "store_part": f"store_part_{s}(out, load_{v}(a), (i64)b)",
            "load_strided_part": f"store_{v}(out, load_strided_{s}(a, 1, (i64)b))",
            "store_strided_part": f"store_strided_{s}(out, 1, load_{v}(a), (i64)b)",
        }
        for index in INTEGERS:
            body = f"{index}x{lanes} at = load_{index}x{lanes}(b + i * sizeof({index}))"
            mask = f"lt_{index}x{lanes}(at, splat_{index}x{lanes}(n))"
            bodies[f"gather_{index}"] = f"{body}; store_{v}(out + {wide_at}, gather_{s}(a, at, {mask}))"
        source += "".join(loop(f"{name}_{t}", lanes, body) for name, body in bodies.items())
    return source


@pytest.fixture(scope="module", params=[WIDE, NARROW])
def lanes(request):
    return request.param


@pytest.fixture(scope="module")
def operations(lanes):
    kernels = operations_source(lanes)
    return toolchain.build(prelude([lanes], kernels) + kernels, ["-O1"])


def edge_pairs(t):
    if t in FLOATS:
        values = edges(t)
    else:
        info = torch.iinfo(DTYPES[t])
        values = torch.tensor([0, 1, -1, 2, -2, 7, -7, info.max, info.min, info.min + 1], dtype=DTYPES[t])
        values = torch.cat([values, random_bits(t, 20), random_bits(t, 20, seed=1) >> 20])
    x, y = torch.cartesian_prod(values, values).T
    return padded(x), padded(y)


def widened(stored, t):
    wide = stored.to(DTYPES[STORED_TYPES[t][0]])
    return -wide if t == "bool" else wide


@pytest.mark.parametrize("t", FLOATS + INTEGERS)
def test_comparisons_and_selection(operations, lanes, t):
    x, y = edge_pairs(t)
    for name, reference in COMPARISONS.items():
        assert_same(run(operations, f"{name}_{t}", torch.bool, x, y).view(torch.uint8), reference(x, y).byte())
    assert_same(run(operations, f"any_{t}", torch.bool, x, y)[::lanes], (x < y).view(-1, lanes).any(1))
    iota = (torch.arange(len(x)) % lanes).to(x.dtype)
    assert_same(run(operations, f"select_{t}", x.dtype, x, y), torch.where(x < y, x + iota, y))
    assert_same(run(operations, f"maximum_{t}", x.dtype, x, y), torch.where(x == y, x, torch.maximum(x, y)))
    assert_same(run(operations, f"minimum_{t}", x.dtype, x, y), torch.where(x == y, x, torch.minimum(x, y)))


@pytest.mark.parametrize("t", FLOATS + INTEGERS)
def test_horizontal_reductions(operations, lanes, t):
    x = torch.from_numpy(np.random.default_rng(0).choice([-2, -1, 1, 2, 3], (16 * lanes, lanes))).to(DTYPES[t])
    if t in FLOATS:
        x.fill_diagonal_(torch.nan)
    for name, reference in FOLDS.items():
        assert_same(run(operations, f"{name}_{t}", x.dtype, x.flatten())[::lanes], reference(x, 1).to(x.dtype))


@pytest.mark.parametrize("t", FLOATS)
def test_fma_rounds_once(operations, t):
    eps = torch.finfo(DTYPES[t]).eps
    x, y = torch.full((16,), 1 + eps, dtype=DTYPES[t]), torch.full((16,), -1 - 2 * eps, dtype=DTYPES[t])
    assert (run(operations, f"fma_{t}", x.dtype, x, y) == eps * eps).all()


@pytest.mark.parametrize("t", INTEGERS)
def test_integer_division_never_traps(operations, t):
    x, y = edge_pairs(t)
    safe = torch.where((y == 0) | (y == -1), 1, y)
    quotient = torch.where(y == -1, -x, torch.div(x, safe, rounding_mode="trunc")) * (y != 0)
    assert_same(run(operations, f"idiv_{t}", x.dtype, x, y), quotient)
    assert_same(run(operations, f"fmod_{t}", x.dtype, x, y), torch.where(y == 0, x, torch.fmod(x, safe)))
    assert_same(run(operations, f"abs_{t}", x.dtype, x), x.abs())


def test_casts(operations):
    for t, u in itertools.product(FLOATS + INTEGERS, repeat=2):
        x = sample(t) if t in FLOATS else edge_pairs(t)[1]
        if t in FLOATS and u in INTEGERS:
            x = torch.where(x.abs() < torch.iinfo(DTYPES[u]).max, x, 0)
        assert_same(run(operations, f"{t}_to_{u}", DTYPES[u], x), x.to(DTYPES[u]))


@pytest.mark.parametrize("t", FLOATS + INTEGERS)
def test_interleaving(operations, t):
    for k in (2, 3, 4):
        records = torch.arange(32 * k).to(DTYPES[t]).view(32, k)
        components, back = torch.empty(k, 32, dtype=DTYPES[t]), torch.empty_like(records)
        operations.function(f"load{k}_{t}")(32, components.data_ptr(), records.data_ptr(), 0)
        operations.function(f"store{k}_{t}")(32, back.data_ptr(), components.data_ptr(), 0)
        assert_same(components, records.T)
        assert_same(back, records)


@pytest.mark.parametrize("t", STORED_TYPES)
def test_loads_and_stores_convert_like_torch(operations, t):
    compute = STORED_TYPES[t][0]
    stored, wide = random_bits(t, 1025)[1:], random_bits(compute, 1024)
    if t == "bool":
        wide = widened(stored, t)
    elif t in ("f16", "bf16"):
        stored = torch.arange(2**16).to(torch.int16).view(DTYPES[t])
        ties = (stored.float() / 2 + stored.roll(1).float() / 2).view(torch.int32)
        nudged = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
        wide = padded(torch.cat([nudged, wide, edges("f32"), torch.tensor([65519.996, 65520])]))
        assert_same(run(operations, f"round_{t}", wide.dtype, wide), wide.to(stored.dtype).float())
    assert_same(run(operations, f"load_{t}", wide.dtype, stored), widened(stored, t))
    assert_same(run(operations, f"load_strided_{t}", wide.dtype, stored), widened(stored, t).flip(0))
    assert_same(run(operations, f"store_{t}", stored.dtype, wide), wide.to(stored.dtype))
    assert_same(run(operations, f"stream_{t}", stored.dtype, wide), wide.to(stored.dtype))
    assert_same(run(operations, f"store_strided_{t}", stored.dtype, wide), wide.to(stored.dtype).flip(0))


@pytest.mark.parametrize("t", STORED_TYPES)
def test_gather_skips_masked_lanes(operations, t):
    stored = random_bits(t, 256)
    wide = widened(stored, t)
    for index in INTEGERS:
        offsets = torch.randperm(256).to(DTYPES[index])
        offsets[128::3] = torch.iinfo(DTYPES[index]).max
        expected = torch.where(offsets < 256, wide[offsets.clamp(max=255)], 0)
        assert_same(run(operations, f"gather_{index}_{t}", wide.dtype, stored, offsets), expected)


@pytest.mark.parametrize("t", STORED_TYPES)
@pytest.mark.parametrize("kind", ["part", "strided_part"])
def test_parts_touch_nothing_beyond(operations, lanes, t, kind):
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    end = pages.data_ptr() + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    stored = torch.arange(1, lanes + 1).to(DTYPES[t])
    wide = widened(stored, t)
    for n in range(lanes + 1):
        page, loaded = pages[: mmap.PAGESIZE].zero_().view(stored.dtype), torch.ones_like(wide)
        operations.function(f"store_{kind}_{t}")(1, end - n * stored.itemsize, wide.data_ptr(), n)
        operations.function(f"load_{kind}_{t}")(1, loaded.data_ptr(), end - n * stored.itemsize, n)
        assert_same(page[len(page) - n - 1 :], torch.cat([stored.new_zeros(1), stored[:n]]))
        assert_same(loaded, torch.where(torch.arange(lanes) < n, wide, 0))


def test_pruning_keeps_only_what_is_reached():
    pruned = prelude([4, 8], "tanh_f32x8(x)")
    assert "expm1_core_f32x8" in pruned
    assert "log_f32x8" not in pruned and "tanh_f32x4" not in pruned
    with pytest.raises(ValueError, match="lane counts"):
        prelude([3])


def portability_source(wide):
    """Reaches every piece of assembly and every builtin, in both lane counts."""
    source = ""
    for t, lanes in (("f32", wide), ("f64", wide // 2)):
        v = f"{t}x{lanes}"
        calls = " + ".join(f"{name}_{v}(x)" for name in ("exp", "sin", "floor", "ceil", "round", "trunc", "erf"))
        source += elementwise(f"math_{t}", lanes, t, f"maximum_{v}({calls}, log_{v}(sqrt_{v}(y)))", t)
    f16, f32 = f"f16x{wide}", f"f32x{wide}"
    source += loop("halves", wide, f"stream_{f16}(out + 2 * i, round_f16_{f32}(load_{f16}(a + 2 * i) * 3.3f)); fence()")
    records = f"{f32} v[3]; load3_{f32}(a, v, v + 1, v + 2); exps_{f32}(3, v); stream2_{f32}(out, v[0], v[1] + v[2])"
    source += loop("records", wide, records)
    return source + loop("parts", wide, f"store_part_{f32}(out + 4 * i, load_part_{f32}(a + 4 * i, n % 5), n % 5)")


X86 = platform.machine() == "x86_64"
TARGETS = {
    "gcc-avx2": (X86, 8, ["gcc", "-march=haswell"]),
    "gcc-avx512": (X86, 16, ["gcc", "-march=skylake-avx512"]),
    "gcc-neon": (True, 4, ["aarch64-linux-gnu-gcc"]),
    "clang-avx2": (X86, 8, ["clang", "-march=haswell"]),
    "clang-avx512": (X86, 16, ["clang", "-march=skylake-avx512"]),
    "clang-neon": (True, 4, ["clang", "--target=aarch64-linux-gnu"]),
}


@pytest.mark.parametrize("target", TARGETS)
def test_builds_for(target, tmp_path):
    applies, wide, command = TARGETS[target]
    if not applies or not shutil.which(command[0]):
        pytest.skip(f"needs {' '.join(command)}")
    source = prelude([wide, wide // 2]) + portability_source(wide)
    command = [*command, *toolchain.FLAGS, "-Werror", "-xc", "-c", "-", "-o", tmp_path / "out.o"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


DRIVER = """
long read(int, void *, unsigned long), write(int, const void *, unsigned long);
_Alignas(64) char input[SIZE], output[4][SIZE];
int main(void) {
    read(0, input, SIZE);
    entry_point entries[] = {math_f32, math_f64, halves, parts};
    for (int k = 0, sizes[] = {4, 8, 2, 4}; k < 4; k++)
        entries[k]((argument[]){{.i = SIZE / sizes[k]}, {output[k]}, {input}, {input}});
    return write(1, output, sizeof output) != sizeof output;
}
"""


@pytest.mark.skipif(
    not (X86 and all(map(shutil.which, ["aarch64-linux-gnu-gcc", "qemu-aarch64"]))), reason="needs qemu"
)
def test_neon_gives_the_bits_of_portable_code(tmp_path):
    values = torch.cat([edges("f32"), torch.randn(4096 - len(edges("f32")), generator=torch.Generator()) * 40])
    (tmp_path / "input").write_bytes(values.numpy().tobytes() + values.double().numpy().tobytes())
    kernels = portability_source(4) + DRIVER.replace("SIZE", str(12 * len(values)))
    outputs = []
    for compiler, emulator in (("gcc", []), ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])):
        command = [compiler, *toolchain.FLAGS, "-static", "-xc", "-", "-lm", "-o", tmp_path / "main"]
        subprocess.run(command, input=prelude([2, 4], kernels) + kernels, text=True, check=True)
        with open(tmp_path / "input", "rb") as file:
            written = subprocess.check_output([*emulator, tmp_path / "main"], stdin=file)
        single, double, halves, parts = torch.frombuffer(bytearray(written), dtype=torch.uint8).chunk(4)
        single, double = single.view(torch.float32)[: len(values)], double.view(torch.float64)[len(values) // 2 :]
        outputs.append([single, double, halves.view(torch.float16), parts])
    for portable, neon in zip(*outputs, strict=True):
        assert_same(neon, portable)


@pytest.mark.parametrize("t", FLOATS)
def test_batches_give_the_bits_of_single_vectors(t):
    lanes, names = NATIVE_LANES[t], ("exp", "sigmoid", "tanh", "log", "log1p")
    v = f"{t}x{lanes}"
    source = "".join(
        elementwise(name, lanes, t, f"({{ {v} all[] = {{y, x, y}}; {name}s_{v}(3, all); all[1]; }})", t)
        for name in names
    )
    library = toolchain.build(prelude([lanes], source) + source)
    for name in names:
        x = operands(name, t)[0]
        for neighbours in (x.flip(0), torch.ones_like(x)):
            single = run(math_library(t), f"{name}_{t}", x.dtype, x, neighbours)
            assert_same(run(library, name, x.dtype, x, neighbours), single)
