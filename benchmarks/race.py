"""Race tgrad against eager PyTorch, torch.compile and torch's fused attention.

On a GPU, FlexAttention races too, and so does Liger-Kernel where it is installed.

A step is a forward and a backward pass. Each contender's results are checked against float64 eager before it is
timed. Its first step is timed on empty caches. On a GPU every workload gets two figures: the whole step as a user
runs it, and the device's time alone.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import queue
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import attention, liger, measure, report
from benchmarks.catalog import CATALOG, CHOICES
from benchmarks.measure import CONTENDERS, Result, Row, Settings
from benchmarks.workers import Crash, Worker
from benchmarks.workloads import WORKLOADS

DTYPES = ("float32", "bfloat16")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD_OR_GROUP", help="default: all but the groups field and held_out")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--dtype", action="append", choices=DTYPES, help="repeatable; default: float32, and bfloat16 too on a GPU")
    add("--scale", type=int, default=1, choices=[2**n for n in range(7)], help="divide the batch sizes by this")
    add("--rounds", type=positive, help="turns per contender; default: 25, or 10 on a GPU")
    add("--without", action="append", default=[], choices=CONTENDERS[1:], help="leave a contender out; repeatable")
    add("--compile-loops", action="store_true", help="enter torch.compile for `recurrence`, which takes it minutes")
    add("--backend", default="auto", choices=["auto", "triton", "c", "interpreter"], help="tgrad's back end")
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")
    add("--prepare", type=positive, metavar="N", help="first compile everything in N processes, one thread each")
    add("--patience", type=positive, default=300, metavar="SECONDS", help="give up on a turn after this long")
    add("--warm", action="store_true", help="use the usual on-disk caches instead of empty ones")
    add("--default-malloc", action="store_true", help="do not tell the allocator to keep freed memory")
    options = parser.parse_args(argv)

    if unknown := [name for name in options.names if name not in CHOICES and name not in CATALOG]:
        parser.error(f"unknown workload or group {unknown[0]!r}: choose from {', '.join(CHOICES)}")
    on_gpu = options.device != "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if on_gpu else []
    devices = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if options.device not in devices:
        parser.error(f"no device {options.device!r} on this machine: choose from {', '.join(devices)}")
    options.dtype = options.dtype or (DTYPES if on_gpu else DTYPES[:1])
    options.rounds = options.rounds or (10 if on_gpu else 25)
    if not (on_gpu and liger.installed()):
        options.without = [*options.without, "liger"]
    if not on_gpu:
        options.without = [*options.without, "flex"]
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def empty_rows(options: argparse.Namespace) -> list[Row]:
    rows = []
    for name, make in (CATALOG if options.names else WORKLOADS).items():
        if options.names and not {name, make.group} & set(options.names):
            continue
        versions = {"liger": liger.VERSIONS, **attention.VERSIONS}
        absent = [*options.without, *(who for who, own in versions.items() if name not in own)]
        absent += ["compile"] * (make.group == "recurrence" and not options.compile_loops)
        for dtype in options.dtype:
            if dtype == "float32" or make.group != "complex":  # there is no complex bfloat16
                rows.append(Row(name, dtype, results={who: Result() for who in CONTENDERS if who not in absent}))
    return rows


@contextlib.contextmanager
def environment(*, warm: bool = False, side_by_side: bool = False) -> Iterator[Path]:
    """Set the variables that workers inherit. Yields the folder that holds the fresh caches."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if not warm:
            for tool in ("TORCHINDUCTOR", "TRITON", "TGRAD"):
                os.environ[f"{tool}_CACHE_DIR"] = os.path.join(caches, tool.lower())
        if side_by_side:
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker starts a pool as wide as the machine
        try:
            yield Path(caches)
        finally:
            os.environ.clear()
            os.environ.update(before)


def prepare(rows: list[Row], settings: Settings, workers: list[Worker], timer: Worker) -> None:
    """Take every compiled contender's first step, side by side. A failure is left for the race to meet and report."""
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)
    # Later workloads are slower to compile, so they go first.
    jobs = [(row, who) for who in CONTENDERS[1:] for row in reversed(rows) if who in row.results]

    def first_step(row: Row, who: str) -> None:
        worker = idle.get()
        with contextlib.suppress(Crash):
            row.results[who].first = worker.call(measure.prepare, settings, row, who)
        idle.put(worker)

    def warm_up_timer() -> None:
        for who in dict.fromkeys(who for _, who in jobs):
            with contextlib.suppress(Crash):
                timer.call(measure.warm_up, settings, who)

    with ThreadPoolExecutor(1) as aside, ThreadPoolExecutor(len(workers)) as pool:
        futures = [aside.submit(warm_up_timer), *(pool.submit(first_step, *job) for job in jobs)]
        for future in futures:
            future.result()
        list(pool.map(Worker.stop, workers))


def race(row: Row, settings: Settings, timer: Worker) -> Row:
    """Race one row. When a contender takes the process down, start again without it."""
    while row.standing():
        try:
            row = timer.call(measure.race, settings, row)
            break
        except Crash as crash:
            for who in [crash.culprit] if crash.culprit else row.standing():
                row.results[who] = Result(failed=str(crash))
    if any(result.capture_failed for result in row.results.values()):
        timer.stop()  # an abandoned capture can leave the allocator and the generators in capture mode
    return row


def profile_uncaptured(row: Row, settings: Settings, timer: Worker) -> None:
    for who in row.standing():
        result = row.results[who]
        if result.device is None:
            try:
                result.device, result.device_by = timer.call(measure.profile, settings, row, who), "profiler"
            except Crash as crash:
                print(f"no device time for {who} on {row.workload} in {row.dtype}: {crash}", flush=True)


def save(options: argparse.Namespace, machine: dict[str, Any], rows: list[Row]) -> None:
    if options.json:
        records = [{"group": row.group, **dataclasses.asdict(row)} for row in rows]
        draft = options.json.with_name(options.json.name + ".part")
        draft.write_text(json.dumps({"options": vars(options), **machine, "rows": records}, indent=1, default=str))
        draft.replace(options.json)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if tgrad failed on any workload. A rival's failure is a result like any other."""
    options = parse(argv)
    settings = Settings(options.device, options.scale, options.rounds, options.backend, options.default_malloc)
    rows = empty_rows(options)
    save(options, {}, rows)
    timer, *helpers = workers = [Worker(options.patience) for _ in range(1 + (options.prepare or 0))]
    with environment(warm=options.warm, side_by_side=bool(helpers)) as caches, contextlib.ExitStack() as cleanup:
        for worker in workers:
            cleanup.callback(worker.stop)
        if helpers:
            start = time.perf_counter()
            prepare(rows, settings, helpers, timer)
            for choice in list(caches.rglob("*.best_config")):
                choice.unlink()  # Inductor tuned these on a busy GPU; let it tune again in peace
            print(f"prepared in {time.perf_counter() - start:.0f} s", flush=True)
        machine = timer.call(measure.describe_machine, settings)
        for index, row in enumerate(rows):
            rows[index] = race(row, settings, timer)
            print(report.progress(rows[index]), flush=True)
            save(options, machine, rows)
        if settings.device != "cpu":
            for row in rows:  # last of all, because launches stay slower in a process that has been profiled
                profile_uncaptured(row, settings, timer)
                save(options, machine, rows)
    print(f"\n{report.markdown(rows, machine)}")
    print(f"Scale {options.scale}. First steps ran on {'warm' if options.warm else 'empty'} caches", end="")
    print(f", {options.prepare} at a time." if options.prepare else ".")
    return int(any("tgrad" in row.results and row.results["tgrad"].failed for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
