"""Times each generated Triton kernel on this GPU under changes to the tiling model, one setting at a time.

    python -m benchmarks.tune [--dtype bfloat16] [--set threads=256,vectors=4 ...] [WORKLOAD_OR_GROUP ...]

Prints microseconds from a cold L2 for the forward and the backward pass under the defaults, then each setting that
changes a kernel, with its time relative to that. This is how the defaults of `tiling.Device` are chosen.
"""

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.catalog import CATALOG
from benchmarks.problem import Problem
from benchmarks.timing import GpuClock
from tgrad.kernels.triton.autotune import CHANGES, fingerprint, runner
from tgrad.kernels.triton.backend import TritonRenderer
from tgrad.policy import DEFAULT
from tgrad.tools.calling import traced
from tgrad.tools.explain.planning import plan_stages

SETTINGS = [",".join(f"{name}={value}" for name, value in change.items()) for change in CHANGES]


@functools.lru_cache(1)
def problem_on_gpu(workload: str, dtype: str) -> Problem:
    return Problem.of(workload, 1, "cuda", getattr(torch, dtype))


def passes(workload: str, dtype: str, setting: str) -> list[list]:
    """The launches of the forward and of the backward pass."""
    problem = problem_on_gpu(workload, dtype)
    trace = traced(problem.fn, problem.args, None)
    renderer = TritonRenderer.for_device(torch.device("cuda"))
    changes = {name: int(value) for name, _, value in (item.partition("=") for item in setting.split(",") if item)}
    renderer.device = dataclasses.replace(renderer.device, **changes)
    return [stage.schedule.launches for stage in plan_stages(trace, "fn", renderer, 1, DEFAULT)]


def compile_case(case: tuple[str, str, str]) -> None:
    with contextlib.suppress(OutOfResources):
        for launches in passes(*case):
            runner(launches)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["fused"])
    parser.add_argument("--dtype", action="append")
    parser.add_argument("--set", action="append", dest="settings")
    options = parser.parse_args()
    names = [name for name, make in CATALOG.items() if {name, make.group} & set(options.names)]
    problems = [(name, dtype) for dtype in options.dtype or ["float32", "bfloat16"] for name in names]
    problems = [(name, dtype) for name, dtype in problems if dtype == "float32" or CATALOG[name].group != "complex"]
    settings = ["", *(options.settings or SETTINGS)]
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_case, [(*problem, setting) for problem in problems for setting in settings]))
    clock = GpuClock("cuda")
    for problem in problems:
        seen: list[dict] = [{}, {}]
        for setting in settings:
            for times, launches in zip(seen, passes(*problem, setting), strict=True):
                if (key := fingerprint(launches)) not in times:
                    with contextlib.suppress(OutOfResources):
                        (run := runner(launches))()
                        times[key] = (setting, clock.graph_seconds(run), sum(x.kernel.nbytes for x in launches))
        for phase, times in zip(("forward", "backward"), seen, strict=True):
            (_, base, nbytes), *others = times.values()
            ratios = " ".join(f"{setting} {seconds / base:.2f};" for setting, seconds, _ in others)
            print(*problem, phase, f"{base * 1e6:.1f} us {nbytes / base / 1e12:.2f} TB/s |", ratios, flush=True)


if __name__ == "__main__":
    main()
