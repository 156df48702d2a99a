"""Times a kernel under changes to the device model, on made-up data, and keeps the winner on disk."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tgrad.ir.size import concrete
from tgrad.kernels import cache
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.triton import requirements
from tgrad.kernels.triton.launches import TritonLaunch, launches_of
from tgrad.kernels.triton.tiling import Device
from tgrad.version import __version__

CHANGES: list[dict[str, Any]] = [
    *({"threads": n} for n in (64, 256, 512)),
    *({"vectors": n, "heavy_vectors": n} for n in (1, 2, 4)),
    *({"row_elements": n} for n in (4, 8, 32)),
    *({"resident_threads": n, "resident_row_threads": n} for n in (512, 1024, 2048)),
    *({"looped_threads": n} for n in (256, 1024)),
    *({"column_bytes": n} for n in (256, 512)),
    *({"stages": n} for n in (2, 3)),
]
_FEWEST_BYTES = 4 << 20  # a smaller kernel takes about as long as its launch
_CLEAR_WIN = 0.97  # a candidate must take less than this share of the best time so far, or it may be noise


def tuned(kernel: Kernel, model: Device, card: str) -> Device:
    """Sizes within a factor of two share a result. `card` names the hardware."""
    import triton

    if kernel.nbytes < _FEWEST_BYTES:
        return model
    sizes = [axis.hint.bit_length() for axis in kernel.axes]
    dtypes = [buffer.dtype for buffer in kernel.buffers]
    templates = [launch.template()[0] for launch in launches_of(kernel, model)]
    key = cache.key(__version__, triton.__version__, card, str((model, sizes, dtypes)), *templates)

    def search(path: Path) -> None:
        path.write_text(json.dumps(_best_change(kernel, model)))

    try:
        return replace(model, **cache.fetch(f"{key}.json", search, lambda path: json.loads(path.read_text())))
    except (OSError, torch.OutOfMemoryError):  # tuning must never cost the user a call
        return model


def _best_change(kernel: Kernel, model: Device) -> dict[str, int]:
    # Made-up data need not pass the kernel's assertions, and its indices are clamped in any case.
    stores = (store.rewritten({}, lambda x: x.args[0] if x.op == "require" else x) for store in kernel.stores)
    kernel = kernel.with_stores(stores)
    best, least, seen = dict[str, int](), math.inf, set()
    for change in ({}, *CHANGES):
        launches = launches_of(kernel, replace(model, **change))
        if (code := fingerprint(launches)) not in seen:
            seen.add(code)
            if (time := seconds(launches)) < _CLEAR_WIN * least:
                best, least = change, time
    return best


def fingerprint(launches: Sequence[TritonLaunch]) -> tuple[object, ...]:
    """Equal for launches with the same source, grid and warps."""
    return tuple((launch.source, concrete(launch.tiling.grid), launch.tiling.warps) for launch in launches)


def runner(launches: Sequence[TritonLaunch]) -> Callable[[], object]:
    """Runs the launches on tensors of its own. It draws no random numbers, which would move the user's generator."""

    @functools.cache
    def tensor(buffer: Buffer) -> torch.Tensor:
        return torch.ones(concrete(buffer.span), dtype=buffer.dtype, device=buffer.device)

    runs = [launch.bound([*map(tensor, launch.kernel.buffers)]) for launch in launches]
    return lambda: [run() for run in runs]


def seconds(launches: Sequence[TritonLaunch]) -> float:
    """On the current GPU, from a cold L2."""
    from triton import OutOfResources
    from triton.testing import do_bench

    requirements.check_driver()
    try:
        return float(do_bench(runner(launches), warmup=2, rep=10, return_mode="median")) / 1e3
    except OutOfResources:
        return math.inf
