"""Times small writes into large tensors against eager.

python -m benchmarks.writes
"""

import timeit

import torch

import tgrad
from benchmarks.timing import least_seconds


def kv_cache():
    def step(cache, key, query):
        cache[:, :, 5:6] = key
        return (cache[:, :, :6] * query).sum(-1)

    return step, (torch.zeros(8, 8, 20_480, 64), torch.randn(8, 8, 1, 64), torch.randn(64))


def memory_bank():
    def step(bank, rows, values):
        loss = (bank[rows] * values).sum()
        with torch.no_grad():
            bank.index_copy_(0, rows, values)
        return loss

    return step, (torch.zeros(1_000_000, 128), torch.arange(64), torch.randn(64, 128, requires_grad=True))


def fill_rows():
    def smoothed(x):
        out = torch.zeros_like(x)
        for row in range(1, len(x)):
            out[row] = 0.9 * out[row - 1] + x[row]
        return out

    return smoothed, (torch.randn(500, 32, 64),)


def row(make) -> str:
    fn, args = make()
    jitted = tgrad.jit(fn, strict=True)
    eager, ours = least_seconds([timeit.Timer(lambda f=f: f(*args)).timeit for f in (fn, jitted)], 50, 10)
    mebibytes = args[0].nbytes / 2**20
    return f"| {make.__name__} | {mebibytes:.0f} | {eager * 1e6:.0f} | {ours * 1e6:.0f} | {ours / eager:.2f} |"


if __name__ == "__main__":
    print("| program | tensor, MiB | eager, us | tgrad, us | tgrad over eager |\n| --- | ---: | ---: | ---: | ---: |")
    for make in (kv_cache, memory_bank, fill_rows):
        print(row(make), flush=True)
