"""Runs Triton's real C launcher without a GPU, on a driver library that only records what it is asked to launch.

Nothing is computed, so this shows a launch's arguments and its host time, less the time of a real driver. The library
cannot be unloaded, so use it in a process of its own.
"""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from tgrad.kernels.triton.backend import TARGETS, TritonRenderer

_TARGETS = {"cuda": "sm_90", "hip": "gfx942"}


class DriverAlreadyLoaded(RuntimeError):
    """The process has a real libcuda, which Triton would find first."""


class Record(NamedTuple):
    """What the driver was given for one launch."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    function: int
    parameters: tuple[float, ...]


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))


class StandInDriver:
    """Becomes Triton's active driver. `backend` is "cuda" or "hip"."""

    def __init__(self, backend: str) -> None:
        self.device = torch.empty(0).get_device()  # the current device. With the CPU's index, CPU tensors are on it.
        self.stream = 0
        self.renderer = TritonRenderer(TARGETS[_TARGETS[backend]])

        self._folder = tempfile.TemporaryDirectory()
        os.environ["TRITON_CACHE_DIR"] = f"{self._folder.name}/cache"  # nothing built for it may reach a real run
        driver = self._cuda_driver() if backend == "cuda" else self._hip_driver()
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.stream
        triton.runtime.driver.set_active(driver)

    def _load(self, name: str) -> str:
        path, source = f"{self._folder.name}/{name}", Path(__file__).with_suffix(".c")
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-shared", "-fPIC", "-O2", f"-Wl,-soname,{name}", source, "-o", path], check=True)
        self._library = ctypes.CDLL(path)
        return path

    def _cuda_driver(self) -> Any:
        from triton.backends.nvidia.driver import CudaDriver

        self._load("libcuda.so.1")
        if not hasattr(ctypes.CDLL("libcuda.so.1"), "on_launch"):
            raise DriverAlreadyLoaded("the stand-in driver cannot be used, because a real libcuda is already loaded")
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        driver = CudaDriver()
        driver.get_device_capability = lambda device: (9, 0)
        return driver

    def _hip_driver(self) -> Any:
        from triton.backends.amd.driver import HIPDriver

        os.environ["TRITON_LIBHIP_PATH"] = self._load("libamdhip64.so")
        driver = HIPDriver()
        driver.utils.get_device_properties = lambda device: {"arch": "gfx942", "warpSize": 64, "max_shared_mem": 65536}
        return driver

    @contextlib.contextmanager
    def recording(self, layout: str) -> Iterator[list[Record]]:
        """The list gains a record for each launch. `layout` has a `struct` letter for each parameter of the kernel."""
        records = []

        def parameter(letter: str, address: int) -> Any:
            return struct.unpack(letter, ctypes.string_at(address, struct.calcsize(letter)))[0]

        @_OnLaunch
        def record(pointer: Any, function: int, addresses: Any) -> None:
            config = pointer.contents
            parameters = tuple(parameter(letter, addresses[position]) for position, letter in enumerate(layout))
            grid, block = tuple(config.grid), tuple(config.block)
            records.append(Record(grid, block, config.shared_bytes, config.stream, function, parameters))

        on_launch = ctypes.c_void_p.in_dll(self._library, "on_launch")
        on_launch.value = ctypes.cast(record, ctypes.c_void_p).value
        try:
            yield records
        finally:
            on_launch.value = None

    @contextlib.contextmanager
    def refusing_pointers(self) -> Iterator[None]:
        """Inside, the driver says of every address that the GPU cannot reach it."""
        refuses = ctypes.c_int.in_dll(self._library, "refuses_pointers")
        refuses.value = 1
        try:
            yield
        finally:
            refuses.value = 0
