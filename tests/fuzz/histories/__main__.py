"""Compares random histories of a training loop with eager. Prints a script for each mismatch."""

import argparse
import collections
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.fuzz.histories import machine


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.histories", description=__doc__)
    parser.add_argument("--histories", type=int, default=200)
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=1e9, help="start no batch after this long")
    parser.add_argument("--backend", default="interpreter", choices=["interpreter", "c", "triton"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args(argv)
    seeds, totals = range(options.seed, options.seed - (-options.histories // machine.BATCH)), collections.Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        deadline = time.time() + options.seconds
        for batch in [pool.submit(machine.batch, seed, options, deadline) for seed in seeds]:
            counts, script = batch.result()
            totals.update(counts, mismatches=script is not None)
            if script:
                print(script, flush=True)
    counts = ", ".join(f"{n} {name}" for name, n in totals.items())
    print(f"# {options.backend} on {options.device} from seed {options.seed}: {counts}")
    return int(totals["mismatches"] > 0)


if __name__ == "__main__":
    sys.exit(main())
