"""The jobs that worker processes run: build each contender's step, check it, and time it."""

import contextlib
import ctypes
import functools
import importlib.metadata
import platform
import random
import re
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import tgrad
from benchmarks import attention, liger
from benchmarks.catalog import CATALOG
from benchmarks.problem import Problem, converted, step
from benchmarks.timing import CpuClock, GpuClock
from benchmarks.workers import announce, summary
from tgrad.version import __version__

CONTENDERS = ("eager", "compile", "liger", "fused", "flex", "tgrad")
Step = Callable[[], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    scale: int = 1
    rounds: int = 25
    backend: str = "auto"
    default_malloc: bool = False


@dataclass
class Result:
    """One contender on one workload. Times are in seconds."""

    failed: str | None = None
    error: float | None = None
    first: float | None = None
    step: float | None = None
    device: float | None = None
    device_by: str | None = None  # "graph" or "profiler"
    capture_failed: str | None = None


@dataclass
class Row:
    """One workload in one dtype."""

    workload: str
    dtype: str
    least_bytes: int | None = None
    results: dict[str, Result] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return str(CATALOG[self.workload].group)

    def standing(self) -> list[str]:
        return [who for who, result in self.results.items() if not result.failed]


def race(settings: Settings, row: Row) -> Row:
    """Fill in the row. Contenders take turns in random order, and the best round counts: noise only adds time."""
    clock, problem = _clock(settings), _problem(settings, row)
    row.least_bytes = problem.least_bytes()
    steps: dict[str, Step] = {}
    calls: dict[str, int] = {}
    for who in row.standing():
        with _turn(who, row, clock) as result:
            steps[who], restore_inputs = _first_step(who, row, problem, settings)
            restore_inputs()
            result.error = problem.check(steps[who]())
            calls[who] = clock.calls_per_round(steps[who])
    times: dict[str, list[float]] = {who: [] for who in calls}
    for _ in range(settings.rounds):
        for who in random.sample(row.standing(), len(row.standing())):
            with _turn(who, row, clock) as result:
                times[who].append(clock.seconds(steps[who], calls[who]))
                result.step = min(times[who])
    if isinstance(clock, GpuClock):
        for who in row.standing():
            with _turn(who, row, clock) as result:
                _time_graph(steps[who], result, clock)
    return row


def prepare(settings: Settings, row: Row, who: str) -> float | None:
    """Take one contender's first step, which fills the caches on disk, and return its time."""
    problem = _problem(settings, row)
    with _turn(who, row, _clock(settings)):
        _first_step(who, row, problem, settings)
    return row.results[who].first


def profile(settings: Settings, row: Row, who: str) -> float:
    """Device time by the profiler, for a step that could not be captured."""
    clock = _clock(settings)
    assert isinstance(clock, GpuClock)
    run, _ = _first_step(who, row, _problem(settings, row), settings)
    return clock.profiled_seconds(run)


@functools.cache
def warm_up(settings: Settings, who: str) -> None:
    """Pay for a compiler's imports and other set-up, which belong to no workload's first step."""
    if who in ("compile", "tgrad"):
        x = torch.ones(64, device=_clock(settings).device, requires_grad=True)
        step(_wrapped(who, lambda x: x.cos() + 1, settings), [x], [x.detach()])


def describe_machine(settings: Settings) -> dict[str, Any]:
    return {**hardware_and_versions(settings.device), "copy_bandwidth": _clock(settings).copy_bandwidth()}


def hardware_and_versions(device: str) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    cpu = next(iter(re.findall(r"model name\s*: (.*)", cpu_info)), platform.machine())
    hardware = f"{cpu}, {torch.get_num_threads()} threads"
    if device != "cpu":
        hardware = f"{torch.cuda.get_device_name(device)}; host {hardware}"
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "tgrad": __version__}
    for package in ("triton", "liger-kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"hardware": hardware, "versions": versions}


def keep_freed_memory() -> None:
    """For all contenders alike: otherwise page faults decide the race."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)


@functools.cache
def _clock(settings: Settings) -> CpuClock:
    if not settings.default_malloc:
        keep_freed_memory()
    return CpuClock() if settings.device == "cpu" else GpuClock(settings.device)


def _problem(settings: Settings, row: Row) -> Problem:
    return Problem.of(row.workload, settings.scale, _clock(settings).device, getattr(torch, row.dtype))


@contextlib.contextmanager
def _turn(who: str, row: Row, clock: CpuClock) -> Iterator[Result]:
    announce(who)
    try:
        yield row.results[who]
    except Exception as error:
        print(f"{who} failed on {row.workload} in {row.dtype}:\n{traceback.format_exc()}", flush=True)
        row.results[who] = Result(failed=summary(error))
    clock.synchronize()  # raises if the contender broke the device, which ends this process
    announce(None)


def _wrapped(who: str, fn: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    if who == "compile":
        return torch.compile(fn, dynamic=False)
    if who == "tgrad":
        return tgrad.jit(fn, strict=True, backend=settings.backend)
    return fn


def _first_step(who: str, row: Row, problem: Problem, settings: Settings) -> tuple[Step, Callable[[], None]]:
    """Build a contender's step and run it once. It works on copies of the inputs, since it may overwrite them."""
    warm_up(settings, who)
    fn = liger.version_of(row.workload) if who == "liger" else problem.fn
    fn = attention.VERSIONS.get(who, {}).get(row.workload, fn)
    args, seeds = converted(problem.args, torch.clone), converted(problem.seeds, torch.clone)
    clock = _clock(settings)
    clock.synchronize()
    start = time.perf_counter()
    if who == "compile" and CATALOG[row.workload].inner_derivative:
        # torch.compile cannot differentiate a derivative; its users trace the whole step and compile that.
        whole_step = make_fx(lambda *tensors: step(fn, tensors, seeds))(*args)
        run = functools.partial(_wrapped(who, whole_step, settings), *(arg.detach() for arg in args))
    else:
        run = functools.partial(step, _wrapped(who, fn, settings), args, seeds)
    run()
    clock.synchronize()
    if row.results[who].first is None:
        row.results[who].first = time.perf_counter() - start

    def restore_inputs() -> None:
        for copy, original in zip(args + seeds, problem.args + problem.seeds, strict=True):
            copy.detach().copy_(original.detach())

    return run, restore_inputs


def _time_graph(run: Step, result: Result, clock: GpuClock) -> None:
    if clock.waits_for_device(run):
        return
    try:
        result.device, result.device_by = clock.graph_seconds(run), "graph"
    except Exception as error:
        traceback.print_exc()
        result.capture_failed = summary(error)
