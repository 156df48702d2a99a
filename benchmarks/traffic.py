"""The bytes and instructions of each workload's kernels on a GPU, forward plus backward at full size. It needs no GPU.

    python -m benchmarks.traffic [--target sm_90] [--dtype bfloat16] [WORKLOAD_OR_GROUP ...]

`moved` counts each element once for each launch. `issued` counts every load and store, so that re-reads show, most of
which hit a cache. Instructions are those of all threads (see benchmarks/instructions.py), for each element of the
largest argument and for each byte moved. They are counted only for NVIDIA's GPUs.
"""

import argparse

import torch

import tgrad
from benchmarks.catalog import CATALOG, CHOICES
from benchmarks.instructions import executed
from benchmarks.problem import full_size
from tgrad.kernels.triton.backend import TARGETS


def row(name: str, dtype: torch.dtype, target: str) -> str:
    fn, args = full_size(name, dtype)
    kernels = tgrad.explain(fn, args, target=target).kernels
    moved, issued = sum(x.bytes for x in kernels), sum(x.issued_bytes or 0 for x in kernels)
    cells = [name, f"{moved / 2**20:.1f}", f"{issued / 2**20:.1f}", str(len(kernels)), "", ""]
    if TARGETS[target].is_nvidia:
        instructions = sum(executed(kernel).total() for kernel in kernels)
        cells[-2:] = f"{instructions / max(x.numel() for x in args):.1f}", f"{instructions / moved:.1f}"
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["fused"])
    parser.add_argument("--target", default="sm_90", choices=TARGETS)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    options = parser.parse_args(arguments)
    names = [name for name, make in CATALOG.items() if {name, make.group} & set(options.names)]
    if not names:
        parser.error(f"no such workload; choose from {', '.join(CHOICES)}")
    print("| workload | MiB moved | MiB issued | launches | instructions per element | per byte |")
    print(f"| --- |{' ---: |' * 5}")
    for name in names:
        print(row(name, getattr(torch, options.dtype), options.target))


if __name__ == "__main__":
    main()
