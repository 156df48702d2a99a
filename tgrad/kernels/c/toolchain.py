"""Builds C source with the system's compiler, and loads it."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tgrad.kernels import cache
from tgrad.version import __version__

# Contraction is off so that two kernels which compute the same value get the same bits.
# The vectors are explicit: GCC 12's vectoriser adds nothing to them, and gets the maximum of some flags wrong.
FLAGS = (
    *("-std=gnu11", "-O2", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-tree-vectorize"),
)
# A misspelt function would otherwise be found only on loading.
_LIBRARY_FLAGS = ("-Werror=implicit-function-declaration", "-fPIC", "-shared", "-pipe")
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "cpu", "isa")
_METH_FASTCALL = 0x80


class ToolchainError(RuntimeError):
    """There is no C compiler, or it failed. The message says why."""


class _Host(ctypes.Structure):
    """Field for field the same as `struct host` in runtime.h."""

    OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    PYTHON = (
        "PyLong_AsUnsignedLongLongMask",
        "PyLong_FromLongLong",
        "PyFloat_AsDouble",
        "PyErr_Occurred",
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
    )
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*OPENMP, *PYTHON, "float_type")),
        ("type_offset", ctypes.c_int64),
    )


class _MethodDef(ctypes.Structure):
    """CPython's PyMethodDef, which is part of its stable ABI."""

    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Library:
    """Loaded code. It is never unloaded. `dll` reaches its symbols through ctypes."""

    def __init__(self, path: Path) -> None:
        self.dll = ctypes.CDLL(str(path))
        self._methods: dict[str, _MethodDef] = {}
        if hasattr(self.dll, "tgrad_host"):
            ctypes.c_void_p.in_dll(self.dll, "tgrad_host").value = ctypes.addressof(_HOST)

    def function(self, name: str) -> Callable[..., int]:
        """`i64 name(const argument *args)` as a Python builtin, which releases the GIL. Needs the prelude.

        An int (a size, or a `data_ptr()`) arrives as `args[k].i` and `args[k].p`, and a float as `args[k].f`.
        """
        try:
            call, entry = _address(self.dll, "tgrad_call"), _address(self.dll, name)
        except AttributeError as error:
            raise ToolchainError(f"the library does not export {name} with the prelude: {error}") from None
        method = self._methods.setdefault(name, _MethodDef(name.encode(), call, _METH_FASTCALL))
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        function: Callable[..., int] = new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(method), entry, None)
        return function


def entry_point(function: Any) -> int:
    """The address of the C function behind what `Library.function` returned."""
    return int(function.__self__)


_libraries: dict[str, Library] = {}


def build(source: str, extra_flags: Sequence[str] = ()) -> Library:
    """Compiles and loads `source`. Runs the compiler once, or not at all if the result is in memory or on disk."""
    program = compiler()
    command = [*program, *FLAGS, *_target_flags(), *_LIBRARY_FLAGS, *extra_flags]
    key = cache.key(__version__, source, *command, *_identity(program), cpu())
    if key not in _libraries:
        try:
            library = cache.fetch(f"{key}.so", functools.partial(_compile, command, source), Library)
        except OSError as error:
            raise ToolchainError(f"the kernels could not be built and loaded: {error}") from error
        # If two threads race, the first library stays: the functions made from it point into it.
        _libraries.setdefault(key, library)
    return _libraries[key]


def compiler() -> tuple[str, ...]:
    """The command that CC names, or else the first of cc, gcc and clang on the PATH."""
    if os.name != "posix":
        raise ToolchainError("tgrad builds C kernels only on Linux and other Unix systems")
    chosen = os.environ.get("CC", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise ToolchainError(f"CC={chosen} is not a command: {error}") from None
    for name, *arguments in candidates:
        if path := shutil.which(name):
            return (os.path.abspath(path), *arguments)
    if chosen:
        raise ToolchainError(f"CC={chosen} names no program that can be run")
    raise ToolchainError("there is no C compiler: none of cc, gcc and clang is on the PATH, and CC is not set")


@functools.cache
def vector_bytes() -> int:
    """The size of this CPU's widest vector register, as torch's own kernels see it."""
    return {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)


def _target_flags() -> tuple[str, ...]:
    if platform.machine() in ("x86_64", "amd64"):
        # Tuned for some CPUs, compilers split the vectors that we ask for in two, which is slower.
        return ("-march=native", "-mtune=generic", f"-mprefer-vector-width={8 * vector_bytes()}")
    # Every 64-bit Arm CPU has all that the prelude uses, and Apple's older compilers refuse the flag.
    return ("-mcpu=native",) if (platform.system(), platform.machine()) == ("Linux", "aarch64") else ()


def _identity(program: Sequence[str]) -> list[str]:
    """Changes when the compiler is upgraded, without running it. CC may name two programs, as in "ccache gcc"."""
    paths = [os.path.realpath(path) for path in map(shutil.which, program) if path]
    return [f"{path} {os.stat(path).st_size} {os.stat(path).st_mtime_ns}" for path in paths]


@functools.cache
def cpu() -> str:
    """What -march=native depends on, for a cache that several machines share."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        first = ""
    fields = [line for line in first.splitlines() if line.partition(":")[0].strip() in _CPU_FIELDS]
    return " ".join([platform.machine(), *platform.libc_ver(), *(fields or [platform.node()])])


def _compile(command: Sequence[str], source: str, output: Path) -> None:
    # Names inside the workspace are relative, so that racing processes build the same bytes.
    (output.parent / "kernels.c").write_text(source, encoding="utf-8", errors="backslashreplace")
    result = subprocess.run(
        [*command, "kernels.c", "-o", output.name, "-lm"],
        cwd=output.parent,
        env={**os.environ, "TMPDIR": str(output.parent)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if result.returncode != 0:
        said = (result.stderr or result.stdout).strip()[:2000]
        raise ToolchainError(f"{command[0]} failed with exit status {result.returncode}:\n{said}")
    if not output.exists():
        raise ToolchainError(f"{command[0]} reported success but wrote no library")


def _address(dll: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(dll[name], ctypes.c_void_p).value


def _torch_openmp() -> dict[str, int | None]:
    """The OpenMP entry points that torch itself is bound to: global symbols first, as for the dynamic linker."""
    if os.name == "posix" and torch.backends.openmp.is_available():
        for path in (None, *map(str, Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))):
            try:
                return {name: _address(ctypes.CDLL(path), name) for name in _Host.OPENMP}
            except (AttributeError, OSError):
                continue
    return {}


_HOST = _Host(
    **_torch_openmp(),
    **{name: _address(ctypes.pythonapi, name) for name in _Host.PYTHON},
    float_type=id(float),
    type_offset=object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
)

if hasattr(os, "register_at_fork"):
    # A forked child inherits libgomp's pool without its threads, and would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: setattr(_HOST, "GOMP_parallel", None))
