"""Finding the C compiler, building, calling, and running on torch's threads."""

import ctypes
import os
import shutil
import signal
import subprocess
import threading

import pytest
import torch

from tgrad.kernels import cache
from tgrad.kernels.c import toolchain
from tgrad.kernels.c.prelude import prelude
from tgrad.kernels.c.toolchain import ToolchainError, build

KERNELS = """
i64 echo(const argument *args) { *(f64 *)args[0].p = args[1].f; return args[2].i; }
i64 contracted(const argument *args) { return args[0].f * args[0].f + args[1].f != 0; }

int PyGILState_Check(void);
i64 holds_gil(const argument *args) { return PyGILState_Check(); }

unsigned long pthread_self(void);
static void note(void *rows, int thread, int threads) {
    i64 *row = (i64 *)rows + 3 * thread;
    row[0] += 1, row[1] = threads, row[2] = pthread_self();
}
i64 note_threads(const argument *args) { parallel(args[0].i, note, args[1].p); return 0; }
"""
SOURCE = prelude([], KERNELS) + KERNELS
ANSWER = "int answer(void) { return 42; }"


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Empty caches. Gives the list of the commands that are run."""
    monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "_libraries", {})
    commands, real = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **kw: commands.append(command) or real(command, **kw))
    return commands


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def shares(library, threads):
    """Checks that each share ran once, and returns the threads that ran them."""
    rows = (ctypes.c_uint64 * (3 * threads))()
    library.function("note_threads")(threads, ctypes.addressof(rows))
    assert (rows[0::3], rows[1::3]) == ([1] * threads, [threads] * threads)
    return set(rows[2::3])


def test_one_compiler_run_then_none(fresh):
    library = build(ANSWER)
    assert library.dll.answer() == 42
    assert build(ANSWER) is library
    toolchain._libraries.clear()
    toolchain.cpu.cache_clear()
    assert build(ANSWER).dll.answer() == 42
    assert len(fresh) == 1


def test_the_key_covers_all_that_changes_the_code(fresh, tmp_path, monkeypatch):
    real = " ".join(toolchain.compiler())
    source = "int answer(void) { return N; }"
    assert build(source, ["-DN=1"]).dll.answer() == 1
    assert build(source, ["-DN=2"]).dll.answer() == 2
    for n in (3, 40):  # An upgrade in place.
        monkeypatch.setenv("CC", script(tmp_path / "cc", f'{real} -DN={n} "$@"'))
        assert build(source).dll.answer() == n
    monkeypatch.setattr(toolchain, "cpu", lambda: "another CPU")
    build(source)
    monkeypatch.setattr(toolchain, "__version__", "another version")
    build(source)
    assert len(fresh) == cache.summary().entries == 6


def test_a_truncated_library_is_rebuilt_not_loaded(fresh, tmp_path, monkeypatch):
    build(ANSWER)
    # Damages a copy, since the original is mapped into this process.
    shutil.copytree(cache.folder(), tmp_path / "copy" / cache.folder().name)
    monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path / "copy"))
    os.truncate(next(cache.folder().glob("*.so")), 5000)
    toolchain._libraries.clear()
    assert build(ANSWER).dll.answer() == 42
    assert len(fresh) == 2


def test_builds_without_a_cache(fresh, tmp_path):
    tmp_path.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert build(ANSWER).dll.answer() == 42


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("CC", "no-such-cc", "CC=no-such-cc names no program"), ("CC", "'cc", "not a command"), ("PATH", "", "no C comp")],
)
def test_a_missing_compiler(fresh, monkeypatch, name, value, message):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(ToolchainError, match=message):
        build(ANSWER)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo out of cheese >&2; exit 3", "exit status 3:\nout of cheese"),
        ("true", "wrote no library"),
        ('while [ "$1" != -o ]; do shift; done; echo junk > "$2"', "could not be built and loaded"),
    ],
)
def test_a_failing_compiler(fresh, tmp_path, monkeypatch, text, message):
    monkeypatch.setenv("CC", script(tmp_path / "cc", text))
    with pytest.raises(ToolchainError, match=message):
        build(ANSWER)


def test_a_misspelt_name_is_reported(fresh):
    with pytest.raises(ToolchainError, match="exp_f33x8"):
        build("int f(void) { return exp_f33x8(); }")
    with pytest.raises(ToolchainError, match="does not export ecko"):
        build(SOURCE).function("ecko")


def test_arguments_and_results():
    echo, out = build(SOURCE).function("echo"), torch.zeros(1, dtype=torch.float64)
    for value in (0, -1, 2**63 - 1, -(2**63), True):
        assert echo(out.data_ptr(), 0.1, value) == value
    assert out.item() == 0.1
    assert echo(out.data_ptr(), 0.0, 2**64 - 2) == -2
    with pytest.raises(TypeError):
        echo(out.data_ptr(), 1.0, None)
    assert out.item() == 0


def test_products_are_not_fused_into_sums():
    assert build(SOURCE).function("contracted")(1 + 2.0**-52, -1 - 2.0**-51) == 0


def test_kernels_release_the_gil():
    assert build(SOURCE).function("holds_gil")() == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_kernels_run_on_the_threads_of_torch(two_threads, monkeypatch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CC", compiler)
    library = build(SOURCE)
    torch.ones(1 << 20).sum()
    before = set(os.listdir("/proc/self/task"))
    assert shares(library, 1) == {threading.get_ident()}
    assert len(shares(library, 2)) == len(shares(library, 5)) == 2
    assert set(os.listdir("/proc/self/task")) <= before


def test_without_openmp_the_shares_run_in_turn(two_threads, monkeypatch):
    monkeypatch.setattr(toolchain._HOST, "GOMP_parallel", None)
    assert shares(build(SOURCE), 3) == {threading.get_ident()}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_lost_threads(two_threads):
    library = build(SOURCE)
    shares(library, 2)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            status = len(shares(library, 2)) - 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
