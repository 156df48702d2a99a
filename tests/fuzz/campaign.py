"""Checks many programs in worker processes, so that a crash or a hang costs one program and not the run."""

import contextlib
import faulthandler
import multiprocessing
import os
import random
import re
import shlex
import subprocess
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch

from tests.fuzz.backends import audited
from tests.fuzz.comparison import check
from tests.fuzz.generator import generate
from tests.fuzz.shrinking import shrink
from tgrad.kernels.c import toolchain

_HUNG_AFTER_SECONDS = 900  # emulating and compiling one program's Triton kernels can take 8 minutes


class Outcome(NamedTuple):
    counts: dict[str, int]
    kind: str = ""  # of failure, without the particulars
    details: str = ""


def sanitizer_environment():
    """For a new process, whose C kernels are then built with AddressSanitizer and whose tensors it watches."""
    compiler = toolchain.compiler()
    libraries = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "CC": shlex.join([*compiler, "-fsanitize=address"]),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:quarantine_size_mb=16:malloc_context_size=0",
    }


def program_for(seed, options):
    source = random.Random(seed)
    is_large = source.random() < options.large
    return generate(source, options.steps, 400_000 if is_large else 3000, options.calls)


def attempt(program, options):
    emulated = options.backend == "triton" and options.device == "cpu"
    try:
        with audited(options.target) if emulated else contextlib.nullcontext():
            stats = check(program, options.backend, options.device)
        return Outcome({"calls": len(program.calls()), "traces": stats.traces, "kernels": stats.kernels_built})
    except Exception as error:
        cause = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        summary = re.sub(r"\d+", "N", str(cause).partition(": ")[0].partition("\n")[0])[:120]
        details = traceback.format_exception(cause, limit=0 if type(cause).__name__ == "Mismatch" else -2)
        return Outcome({}, f"{type(cause).__name__}: {summary}", "".join(details)[-1500:])


def _work(seed, options):
    torch.set_num_threads(options.threads)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.mkldnn.enabled = False  # its gelu(inf) is NaN, unlike the rest of torch's
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HUNG_AFTER_SECONDS + options.shrink_seconds, exit=True)
    program = program_for(seed, options)
    outcome = attempt(program, options)
    if outcome.kind and "CUDA" not in outcome.details:
        small = shrink(program, lambda other: attempt(other, options).kind == outcome.kind, options.shrink_seconds)
        if small is not program and (again := attempt(small, options)).kind == outcome.kind:
            program, outcome = small, again
    faulthandler.cancel_dump_traceback_later()
    return outcome, program.script(options.backend, options.device)


def run(options):
    """Prints each failure as it is found. Returns the totals, and the count of each kind of failure."""
    seeds = iter(range(options.seed, options.seed + options.programs))
    deadline, lock = time.monotonic() + options.seconds, threading.Lock()
    totals, failures = Counter(), Counter()
    if options.asan:
        os.environ.update(sanitizer_environment())

    def serve(_):
        worker = None
        while time.monotonic() < deadline and (seed := next(seeds, None)) is not None:
            worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                outcome, script = worker.submit(_work, seed, options).result()
            except BrokenProcessPool:
                outcome = Outcome({}, "the process died", "the process died")
                script = program_for(seed, options).script(options.backend, options.device)
            if outcome.kind == "the process died" or "CUDA" in outcome.details:
                worker = worker.shutdown()
            with lock:
                totals.update(outcome.counts, programs=1)
                if outcome.kind:
                    failures[outcome.kind] += 1
                    comments = "".join(f"# {line}\n" for line in outcome.details.splitlines())
                    print(f"# ---- seed {seed}\n{comments}{script}\n", flush=True)
        if worker:
            worker.shutdown()

    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(serve, range(options.jobs)))
    return totals, failures
