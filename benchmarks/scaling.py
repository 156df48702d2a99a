"""How the time to trace, plan and render grows with the size of a graph: `python -m benchmarks.scaling`.

No compiler runs: equal kernels share a build, so that time depends on the variety of a program and not on its size.
"""

import argparse
import time

import torch

import tgrad


def chain(count):
    """One long run of elementwise ops."""

    def run(x, w):
        for _ in range(count // 3):
            x = (x * w + 0.5).sin()
        return x

    return run


def layers(count):
    """Products, norms and residuals around one shared weight."""

    def run(x, w):
        for _ in range(count // 5):
            y = (x @ w).tanh()
            x = x + (y - y.mean(1, keepdim=True))
        return x

    return run


def recurrence(count):
    """Every step's state is kept, and all are stacked at the end."""

    def run(x, w):
        states = [x]
        for _ in range(count // 3):
            states.append((states[-1] @ w + x).tanh())
        return torch.stack(states)

    return run


def fan(count):
    """Many independent readers of one value."""

    def run(x, w):
        return sum((x * (1 + step / count)).sin().sum() for step in range(count // 4)) * w

    return run


def rows(count):
    """A long tensor is taken apart, and written back one row at a time."""

    def run(x, w):
        table = x.repeat(count // 4 // len(x) + 1, 1)
        result = torch.zeros_like(table)
        for step in range(count // 4):
            result[step] = table[step] * w[0]
        return result

    return run


def shuffles(count):
    """Reshapes that no strides can express, each of which divides the coordinates again."""

    def run(x, w):
        x = x[:6, :7] * w[:6, :7]
        for _ in range(count // 2):
            x = x.t().reshape(6, 7)
        return x

    return run


PROGRAMS = {program.__name__: program for program in (chain, layers, recurrence, fan, rows, shuffles)}


def compile_only(program, count, target="sm_90"):
    """Traces `program` at about `count` ops, and plans and renders its forward and backward passes."""
    inputs = tuple(torch.randn(8, 8).mul(0.3).requires_grad_() for _ in range(2))
    return tgrad.explain(program(count), inputs, target=target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--ops", nargs="+", type=int, default=[1000, 3000, 10000])
    parser.add_argument("--target", default="sm_90")
    options = parser.parse_args()
    torch.set_num_threads(1)
    compile_only(layers, 10, options.target)  # pays for the imports
    print(f"{'program':12}{'ops':>7}{'kernels':>9}{'CPU seconds':>13}{'ms per op':>11}")
    for name in options.programs:
        for count in options.ops:
            start = time.process_time()
            kernels = len(compile_only(PROGRAMS[name], count, options.target).kernels)
            seconds = time.process_time() - start
            print(f"{name:12}{count:7}{kernels:9}{seconds:13.1f}{1000 * seconds / count:11.2f}", flush=True)


if __name__ == "__main__":
    main()
