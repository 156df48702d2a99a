"""`tgrad doctor`: what a bug report needs, as plain text."""

from __future__ import annotations

import importlib
import os
import platform
import subprocess
from collections.abc import Iterator

import torch

import tgrad
from tgrad.kernels import cache
from tgrad.kernels.c import toolchain
from tgrad.tools.cli.demo import example

_VARIABLES = ("TGRAD_CACHE_DIR", "TGRAD_DISABLE", "CC", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")


def _version(package: str) -> str | None:
    """Asks the module, because ROCm's and XPU's Triton come in distributions of other names."""
    try:
        return str(importlib.import_module(package).__version__)
    except ImportError:
        return None


def _compiler() -> tuple[str, bool]:
    """Its description, and whether there is one."""
    try:
        command = toolchain.compiler()
        said = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace", timeout=30)
    except (toolchain.ToolchainError, OSError, subprocess.TimeoutExpired) as error:
        return str(error), False
    return " ".join([*command, *(f"({line})" for line in said.stdout.splitlines()[:1])]), True


def _facts(compiler: str) -> Iterator[tuple[str, object]]:
    yield "tgrad", tgrad.__version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", torch.__version__
    yield from ((package, _version(package) or "not installed") for package in ("triton", "numpy"))
    yield "cpu", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    yield "C compiler", compiler
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        yield "gpu", f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if not torch.cuda.device_count():
        yield "gpu", "none"
    yield "cache", cache.summary()
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _failure(backend: str, device: str) -> str | None:
    inputs = tuple(torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 100), (100,)])
    try:
        comparison = tgrad.compare(example(), inputs, backend=backend)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if comparison.ok else f"\n{comparison}"


def doctor() -> bool:
    """A back end that is not installed is no failure. One that is there and does not work is."""
    compiler, has_compiler = _compiler()
    for name, value in _facts(compiler):
        print(f"{name:16}{value}")
    triton_device, healthy = "cuda" if torch.cuda.is_available() else "cpu", True
    print("\nself-test, forward and backward against eager")
    for backend, device, missing in [
        ("interpreter", "cpu", None),
        ("c", "cpu", None if has_compiler else "no C compiler"),
        ("triton", triton_device, None if _version("triton") else "Triton is not installed"),
    ]:
        failure = None if missing else _failure(backend, device)
        place = "in Triton's interpreter" if (backend, device) == ("triton", "cpu") else f"on {device}"
        print(
            f"{backend:16}" + (f"skipped: {missing}" if missing else f"FAILED: {failure}" if failure else f"ok {place}")
        )
        healthy &= failure is None
    return healthy
