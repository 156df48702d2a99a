"""The host time of tgrad's launch of a Triton kernel, against Triton's ordinary `kernel[grid](...)`. It needs no GPU.

    python -m benchmarks.launch [--backend cuda]

Both run Triton's real C launcher on a stand-in driver, so neither includes the time that a real driver takes, or that
torch takes to name the current device and stream. They take turns, and each time is the least of many rounds.
"""

import argparse
import timeit

import torch
import triton

import tgrad
from benchmarks.stand_in_driver import StandInDriver
from benchmarks.timing import least_seconds
from tgrad.kernels.triton.launches import launches_of
from tgrad.kernels.triton.loading import load

TENSOR_COUNTS = (2, 4, 6, 12)


def row(driver: StandInDriver, tensor_count: int, rounds: int) -> str:
    def total(first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return sum(others, start=first.sin())

    inputs = tuple(torch.empty(4096) for _ in range(tensor_count - 1))
    kernel = tgrad.explain(total, inputs, target="sm_90").kernels[0].launch.kernel
    (launch,) = launches_of(kernel, driver.renderer.device)
    (direct,), _ = driver.renderer.build([launch])

    # Each way is timed as a line of a generated program.
    tensors = {f"t{position}": torch.empty(buffer.span) for position, buffer in enumerate(kernel.buffers)}
    names = {**tensors, "direct": direct.function, "ordinary": load(launch.source)[launch.name][(launch.tiling.grid,)]}
    arguments, options = ", ".join(tensors), ", ".join(f"{name}={value}" for name, value in launch.options.items())
    lines = (f"ordinary({arguments}, {options})", f"direct({arguments}, {launch.tiling.grid})")
    ordinary, ours = least_seconds([timeit.Timer(line, globals=names).timeit for line in lines], rounds)
    return f"| {len(tensors)} | {ordinary * 1e6:.2f} | {ours * 1e6:.2f} | {ours / ordinary:.2f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="cuda", choices=("cuda", "hip"))
    parser.add_argument("--rounds", default=500, type=int)
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    driver = StandInDriver(options.backend)
    print(f"Triton {triton.__version__}, on a stand-in {options.backend} driver\n")
    print("| tensors | ordinary (us) | tgrad (us) | ratio |\n| ---: | ---: | ---: | ---: |")
    for tensor_count in TENSOR_COUNTS:
        print(row(driver, tensor_count, options.rounds))


if __name__ == "__main__":
    main()
