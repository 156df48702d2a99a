"""Times the C back end's inline math against glibc's libmvec and the SLEEF inside torch, and its call and build costs.

    python benchmarks/vector_math.py [function ...]

Each figure in the table is the time for one element: the best of many short runs, in one thread's CPU time,
on data that stays in the first-level cache.
"""

import ctypes
import functools
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import torch

from tgrad.kernels.c import toolchain
from tgrad.kernels.c.prelude import prelude

# For each function: the range of its inputs, and SLEEF's variant (its bound in tenths of an ULP).
FUNCTIONS = {
    "exp": (-10, 10, "u10"),
    "expm1": (-10, 10, "u10"),
    "log": (0.01, 100, "u10"),
    "log1p": (-0.9, 10, "u10"),
    "sin": (-10, 10, "u35"),
    "cos": (-10, 10, "u35"),
    "tanh": (-5, 5, "u10"),
    "sigmoid": (-10, 10, "u10"),
    "erf": (-4, 4, "u10"),
    "pow": (0.1, 4, "u10"),
    "atan2": (-4, 4, "u10"),
}
COUNT, REPEATS, RUNS = 1024, 50, 1500

LOOP = """
i64 {name}(const argument *args) {{
    {t} *out = args[0].p, *a = args[1].p, *b = args[2].p;
    {v} (*library)({parameters}) = args[3].p;
    for (int repeat = 0; repeat < {repeats}; repeat++)
        for (i64 i = 0; i < {count}; i += {lanes}) {{
            {v} x = load_{v}(a + i), y = load_{v}(b + i);
            store_{v}(out + i, {expression});
        }}
    return 0;
}}"""


def best_ns(contenders):
    """They take turns, so that a busy spell of the machine cannot fall on one alone."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(RUNS):
        for name, function in contenders.items():
            start = time.thread_time_ns()
            function()
            best[name] = min(best[name], time.thread_time_ns() - start)
    return best


def address(library, symbol):
    try:
        return ctypes.cast(ctypes.CDLL(library)[symbol], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def versions(name, t):
    """A loop over the function from each of tgrad, libmvec and SLEEF that has it."""
    low, high, accuracy = FUNCTIONS[name]
    dtype, single = (torch.float32, "f") if t == "f32" else (torch.float64, "")
    lanes = toolchain.vector_bytes() // dtype.itemsize
    v, operands = f"{t}x{lanes}", ["x", "y"] if name in ("pow", "atan2") else ["x"]
    called, by_library = name, f"library({', '.join(operands)})"
    if name == "sigmoid":
        called, by_library = "exp", "1 / (1 + library(-x))"
    fields = {"t": t, "v": v, "lanes": lanes, "count": COUNT, "repeats": REPEATS}
    fields["parameters"] = ", ".join([v] * len(operands))
    source = LOOP.format(name="by_tgrad", expression=f"{name}_{v}({', '.join(operands)})", **fields)
    source += LOOP.format(name="by_library", expression=by_library, **fields)
    library = toolchain.build(prelude([lanes], source) + source)

    isa = "n" if platform.machine() == "aarch64" else {16: "b", 32: "d", 64: "e"}[toolchain.vector_bytes()]
    libmvec = address("libmvec.so.1", f"_ZGV{isa}N{lanes}{'v' * len(operands)}_{called}{single}")
    libtorch = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    sleef = address(libtorch, f"Sleef_{called}{single or 'd'}{lanes}_{accuracy}")
    out, a, b = torch.empty(3, COUNT, dtype=dtype).uniform_(low, high)

    def run(entry, target):
        entry(out.data_ptr(), a.data_ptr(), b.data_ptr(), target)

    loops = {"tgrad": functools.partial(run, library.function("by_tgrad"), 0)}
    for who, target in (("libmvec", libmvec), ("SLEEF", sleef)):
        if target:
            loops[who] = functools.partial(run, library.function("by_library"), target)
    return loops


def print_table(names):
    rows = [(name, t) for t in ("f32", "f64") for name in names]
    best = best_ns({(row, who): loop for row in rows for who, loop in versions(*row).items()})
    print("| function | type | tgrad, ns | libmvec, ns | SLEEF, ns | SLEEF / tgrad |\n" + "| --- " * 6 + "|")
    for row in rows:
        ours, libmvec, sleef = (best.get((row, who)) for who in ("tgrad", "libmvec", "SLEEF"))
        cells = [f"{ns / (COUNT * REPEATS):.2f}" if ns else "-" for ns in (ours, libmvec, sleef)]
        print("|", " | ".join([*row, *cells, f"{sleef / ours:.1f}x" if sleef else "-"]), "|")


def print_call_costs():
    source = "i64 packed(const argument *args) { return 0; }\n"
    source += "void plain(void *a, void *b, void *c, void *d, void *e, void *f) {}"
    library = toolchain.build(prelude([], source) + source)
    library.dll.plain.argtypes, library.dll.plain.restype = [ctypes.c_void_p] * 6, None
    p = torch.empty(1).data_ptr()

    def calls(function):
        for _ in range(1000):
            function(p, p, p, p, p, p)

    ways = {"Library.function": library.function("packed"), "ctypes": library.dll.plain}
    for label, ns in best_ns({label: functools.partial(calls, way) for label, way in ways.items()}).items():
        print(f"A call with six pointers through {label}: {ns / 1000:.0f} ns")


def print_build_times():
    lanes = toolchain.vector_bytes() // 4
    v = f"f32x{lanes}"
    fields = {"t": "f32", "v": v, "lanes": lanes, "count": COUNT, "repeats": 1, "parameters": v}
    expressions = [f"y * sigmoid_{v}(x)", f"y * erf_{v}(x) + exp_{v}(-x * x)", f"log_{v}(x) + tanh_{v}(y)"]
    source = "".join(LOOP.format(name=f"kernel{k}", expression=code, **fields) for k, code in enumerate(expressions))
    with tempfile.TemporaryDirectory() as os.environ["TGRAD_CACHE_DIR"]:
        for label, used_by in (("pruned", source), ("whole", None)):
            times = []
            for run in range(7):
                start = time.perf_counter()
                toolchain.build(f"{prelude([lanes], used_by)}{source}\n// {run}")
                times.append(time.perf_counter() - start)
            print(f"Building three kernels with the {label} prelude: {min(times):.2f} s")


def main():
    print_table(sys.argv[1:] or FUNCTIONS)
    print_call_costs()
    print_build_times()


if __name__ == "__main__":
    main()
