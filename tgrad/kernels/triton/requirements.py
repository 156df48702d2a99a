"""What Triton needs before it can launch a kernel. Each check raises BackendUnavailable with what is missing."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig

import torch

from tgrad.errors import BackendUnavailable
from tgrad.kernels.triton.private import driver

_OLDEST_TRITON = (3, 6)
_OLDEST_GPU = (7, 0)  # the assembler refuses our eviction policies and relaxed atomics before that


def check_installed() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendUnavailable("Triton is not installed")
    try:
        import triton
    except ImportError as error:
        raise BackendUnavailable(f"Triton cannot be imported ({error})") from error
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise BackendUnavailable(f"Triton {triton.__version__} is installed, and tgrad needs {oldest} or later")


def check_gpu(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if not torch.version.hip and (major, minor) < _OLDEST_GPU:
        raise BackendUnavailable(f"{device} is an sm_{major}{minor} GPU, and tgrad's kernels need sm_70 or later")


def check_toolchain() -> None:
    """Triton builds its launcher as a Python extension, with the system's C compiler."""
    if driver.has_custom_builder():
        return
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    # Debian's default scheme points into /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    problem = _why_no_extensions(compiler, sysconfig.get_paths(scheme=scheme)["include"])
    if problem and not _has_launcher():
        raise BackendUnavailable(f"Triton cannot build its launcher: {problem}")


def check_driver() -> None:
    try:
        driver.load()
    except (RuntimeError, AssertionError, ImportError, OSError, subprocess.CalledProcessError) as error:
        raise BackendUnavailable(f"Triton cannot load its GPU driver ({type(error).__name__}: {error})") from error


@functools.cache
def _why_no_extensions(compiler: str | None, headers: str) -> str | None:
    if compiler is None:
        return "there is no C compiler. Install gcc or clang, or set CC"
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        done = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, errors="replace")
    except OSError as error:
        return f"the C compiler {compiler!r} cannot be run ({error.strerror})"
    if done.returncode == 0:
        return None
    if not os.path.exists(os.path.join(headers, "Python.h")):
        return f"Python.h is not in {headers}. Install Python's development headers (python3-dev on Debian)"
    return f"the C compiler {compiler!r} cannot read Python.h:\n{done.stderr.strip()[:2000]}"


def _has_launcher() -> bool:
    """Newer Tritons have one launcher for all kernels, which may be in their cache already."""
    with contextlib.suppress(BackendUnavailable):
        check_driver()
        return driver.has_shared_launcher()
    return False
