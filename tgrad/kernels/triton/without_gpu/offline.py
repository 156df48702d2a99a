"""Compiles Triton launches to machine code for a GPU that need not be present, and reports what they use."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from tgrad.kernels.triton.expressions import NVIDIA_OPTIONS
from tgrad.kernels.triton.private import interpret_mode


@dataclass(frozen=True)
class Architecture:
    """A GPU architecture and its limits."""

    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int


ARCHITECTURES = {
    "sm_80": Architecture("cuda", 80, 32, 163 * 1024),
    "sm_90": Architecture("cuda", 90, 32, 227 * 1024),
    "sm_100": Architecture("cuda", 100, 32, 227 * 1024),
    "gfx942": Architecture("hip", "gfx942", 64, 64 * 1024),
}
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_THREADS = 1024


@dataclass(frozen=True)
class Resources:
    """What one launch needs. Registers, stack and spills are per thread, shared memory is per program.

    Spills live on the stack, but so do the local arrays of some libdevice functions (sin, cos, tan).
    """

    name: str
    grid: tuple[int, int, int]
    num_warps: int
    registers: int
    stack_bytes: int
    spill_bytes: int
    shared_bytes: int
    load_bits: frozenset[int]  # the widths of its loads from global memory
    store_bits: frozenset[int]
    assembly: str = field(repr=False)  # PTX or AMDGCN


@dataclass(frozen=True)
class _OfflineDriver:
    """As much of a driver as Triton consults before it loads a kernel."""

    target: Architecture

    def get_current_target(self) -> Any:
        return GPUTarget(self.target.backend, self.target.arch, self.target.warp_size)

    def get_current_device(self) -> Architecture:
        return self.target  # keys each kernel's cache, so it must differ from other targets and from real devices

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextlib.contextmanager
def compiling(target: str) -> Iterator[list[Resources]]:
    """Inside, `kernel[grid](...)` is specialised and compiled for `target`, checked against its limits, and not run.

    Tensors may be on any device, meta included. Options that only NVIDIA's compiler takes are dropped for other
    targets. The list gains one entry per launch.
    """
    if target not in ARCHITECTURES:
        raise ValueError(f"unknown target {target!r}: choose from {', '.join(ARCHITECTURES)}")
    launches: list[Resources] = []

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        if ARCHITECTURES[target].backend != "cuda":
            keywords = {name: value for name, value in keywords.items() if name not in NVIDIA_OPTIONS}
        compiled = run(kernel, *args, grid=grid, warmup=True, **keywords)
        if compiled is None:
            raise RuntimeError("kernels cannot be compiled inside `interpreting()`")
        if not warmup:
            sizes = grid(dict(zip(kernel.arg_names, args, strict=False)) | keywords) if callable(grid) else grid
            x, y, z = (*sizes, 1, 1)[:3]
            resources = _resources(compiled, (x, y, z))
            _check_limits(resources, ARCHITECTURES[target])
            launches.append(resources)
        return compiled

    drivers = triton.runtime.driver
    with interpret_mode.switched_off():
        run, driver = JITFunction.run, drivers._active  # `drivers.active` raises where there is no GPU
        try:
            drivers.set_active(_OfflineDriver(ARCHITECTURES[target]))
            JITFunction.run = launch
            yield launches
        finally:
            JITFunction.run = run
            drivers.set_active(driver)


def _check_limits(launch: Resources, target: Architecture) -> None:
    threads = launch.num_warps * target.warp_size
    needs = [(launch.shared_bytes, target.shared_bytes, "shared memory"), (threads, _MAX_THREADS, "threads")]
    needs += [(size, most, f"grid axis {axis}") for axis, size, most in zip("xyz", launch.grid, _MAX_GRID, strict=True)]
    if target.backend == "hip":
        needs.append((launch.grid[0] * threads, 2**32 - 1, "threads along grid axis x"))
    for needed, limit, what in needs:
        if needed > limit:
            raise OutOfResources(needed, limit, f"{what} of {launch.name}")


def _resources(compiled: Any, grid: tuple[int, int, int]) -> Resources:
    if "amdgcn" in compiled.asm:
        assembly, widths = compiled.asm["amdgcn"], _amdgcn_widths
        registers, stack, spills = _amdgcn_usage(assembly)
    else:
        assembly, widths = compiled.asm["ptx"], _ptx_widths
        registers, stack, spills = _cubin_usage(compiled.asm["cubin"], assembly, compiled.metadata.target.arch)
    return Resources(
        name=compiled.name,
        grid=grid,
        num_warps=compiled.metadata.num_warps,
        registers=registers,
        stack_bytes=stack,
        spill_bytes=spills,
        shared_bytes=compiled.metadata.shared,
        load_bits=widths(assembly, "load"),
        store_bits=widths(assembly, "store"),
        assembly=assembly,
    )


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


@functools.lru_cache(maxsize=256)
def _cubin_usage(cubin: bytes, ptx: str, arch: int) -> tuple[int, int, int]:
    """Registers, stack bytes and spilled bytes."""
    report = _run_tool([triton.knobs.nvidia.cuobjdump.path, "-res-usage"], "kernel.cubin", cubin)
    registers, stack = _number(r"REG:(\d+)", report), _number(r"STACK:(\d+)", report)
    if not stack:
        return registers, 0, 0
    # Only the assembler knows how much of the stack is spills, and Triton discards its report.
    report = _run_tool([*_assembler(arch), "-v"], "kernel.ptx", ptx.encode())
    return registers, stack, _number(r"(\d+) bytes spill stores", report)


def sass(ptx: str, target: str) -> str:
    """NVIDIA's machine code, with the source line of each instruction. Loops stay rolled, so trips can be counted."""
    rolled = re.sub(r"\.address_size \d+", r'\g<0>\n.pragma "nounroll";', ptx, count=1)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        command = [*_assembler(int(ARCHITECTURES[target].arch)), "-lineinfo", "--fmad=false", "-o", str(cubin)]
        _run_tool(command, "kernel.ptx", rolled.encode())
        return _run_tool([triton.knobs.nvidia.nvdisasm.path, "-c", "-g"], cubin.name, cubin.read_bytes())


def _assembler(arch: int) -> list[str]:
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    return [get_ptxas(arch).path, f"--gpu-name={sm_arch_from_capability(arch)}"]


def _run_tool(command: list[str], filename: str, content: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, filename).write_bytes(content)
        return subprocess.check_output([*command, filename], cwd=folder, stderr=subprocess.STDOUT, text=True)


def _amdgcn_usage(assembly: str) -> tuple[int, int, int]:
    registers, stack, spilled_registers = (
        _number(rf"\.{key}:\s+(\d+)", assembly)
        for key in ("vgpr_count", "private_segment_fixed_size", "vgpr_spill_count")
    )
    return registers, stack, 4 * spilled_registers


def _ptx_widths(assembly: str, direction: str) -> frozenset[int]:
    opcode = {"load": "ld", "store": "st"}[direction]
    # `.nc` loads are libdevice reading its own tables.
    found = re.findall(rf"\b{opcode}\.global(?!\.nc)(?:\.[\w:]+)*?(?:\.v(\d))?\.[bfsu](\d+)\s", assembly)
    return frozenset(int(lanes or 1) * int(bits) for lanes, bits in found)


def _amdgcn_widths(assembly: str, direction: str) -> frozenset[int]:
    found = re.findall(rf"\b(?:global|buffer)_{direction}_[us]?(byte|short|dword)(?:x(\d))?", assembly)
    return frozenset({"byte": 8, "short": 16, "dword": 32}[unit] * int(lanes or 1) for unit, lanes in found)
