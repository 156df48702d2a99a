"""tgrad.gradcheck against torch.autograd.gradcheck: python -m benchmarks.gradcheck

Times are process CPU time on one thread, the best of several runs. Each of tgrad's runs traces afresh and finds its
kernels in the cache, which an untimed first run fills; the C compiler is another process and is never counted.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tgrad


class Case(NamedTuple):
    name: str
    fn: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]
    check: str = "gradcheck"
    fast_mode: bool = False
    dtype: torch.dtype = torch.float64


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return F.silu(a) * b


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def mlp_loss(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return ((x @ w1).tanh() @ w2).logsumexp(-1).mean()


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def phase(z: Tensor) -> Tensor:
    return z * z.conj().exp()


CASES = [
    Case("swiglu, tiny", swiglu, [(4,), (4,)]),
    Case("swiglu, small", swiglu, [(8, 8), (8, 8)]),
    Case("swiglu", swiglu, [(16, 32), (16, 32)]),
    Case("rms_norm", rms_norm, [(16, 32), (32,)]),
    Case("mlp_loss", mlp_loss, [(8, 16), (16, 32), (32, 8)]),
    Case("attention", attention, [(2, 16, 8)] * 3),
    Case("complex", phase, [(16, 16)], dtype=torch.complex128),
    Case("rms_norm, second order", rms_norm, [(8, 32), (32,)], "gradgradcheck"),
    Case("swiglu, fast_mode", swiglu, [(500, 1000), (500, 1000)], fast_mode=True),
    Case("rms_norm, fast_mode", rms_norm, [(1000, 1000), (1000,)], fast_mode=True),
]


def cpu_seconds(check: Callable[..., bool], case: Case, inputs: list[Tensor], **options: Any) -> float:
    start = time.process_time()
    check(case.fn, inputs, fast_mode=case.fast_mode, **options)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| case | inputs | torch (s) | tgrad (s) | torch / tgrad |\n| --- | ---: | ---: | ---: | ---: |")
    for case in CASES:
        inputs = [torch.randn(shape, dtype=case.dtype, requires_grad=True) for shape in case.shapes]
        runs = [
            (
                cpu_seconds(getattr(torch.autograd, case.check), case, inputs),
                cpu_seconds(getattr(tgrad, case.check), case, inputs, backend=options.backend),
            )
            for _ in range(1 + options.repeats)
        ]
        theirs, ours = map(min, zip(*runs[1:], strict=True))
        count = sum(x.numel() for x in inputs)
        print(f"| {case.name} | {count:,} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
