"""Compares random programs with eager. Prints each failing one as a script, and the counts at the end."""

import argparse
import math
import os
import sys
import tempfile

from tests.fuzz import campaign
from tests.fuzz.backends import BACKENDS


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--backend", choices=BACKENDS, default="planner", help="planner evaluates kernels without compiling them")
    add("--device", default="cpu")
    add("--programs", type=int, help="default: 1000, or as many as fit in --seconds")
    add("--seed", type=int, default=0, help="of the first program; the others follow on")
    add("--jobs", type=int, default=1)
    add("--seconds", type=float, default=math.inf, help="start no program after this long")
    add("--shrink-seconds", type=float, default=15, help="for each failure")
    add("--steps", type=int, default=10, help="the most operations in a program")
    add("--calls", type=int, default=5, help="of each program, at different sizes")
    add("--large", type=float, help="the share of programs with large tensors (default: 0.25 on a GPU, else 0)")
    add("--threads", type=int, default=1, help="of each job")
    add("--target", help="also compile emulated Triton kernels for this GPU, such as sm_90")
    add("--asan", action="store_true", help="run C kernels under AddressSanitizer")
    options = parser.parse_args(arguments)
    if options.device != "cpu" and options.backend in ("planner", "c"):
        parser.error(
            f"--backend {options.backend} runs on the CPU; use --backend triton with --device {options.device}"
        )
    if options.programs is None:
        options.programs = 1000 if math.isinf(options.seconds) else 10**9
    if options.large is None:
        options.large = 0.0 if options.device == "cpu" else 0.25
    return options


def main():
    options = parse()
    with tempfile.TemporaryDirectory(prefix="tgrad-fuzz-") as folder:  # these kernels will never be wanted again
        os.environ.update(TGRAD_CACHE_DIR=f"{folder}/tgrad", TRITON_CACHE_DIR=f"{folder}/triton")
        totals, failures = campaign.run(options)
    counts = ", ".join(f"{totals[name]} {name}" for name in ("programs", "calls", "traces", "kernels"))
    print(f"# {options.backend} on {options.device} from seed {options.seed}: {counts}, {failures.total()} failures")
    for kind, count in failures.most_common():
        print(f"# {count:5} {kind}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
