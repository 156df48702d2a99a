"""Time and peak memory of a 12-layer transformer's training step, under checkpoints and memory budgets.

python -m benchmarks.memory
"""

import argparse
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad
from benchmarks.measure import keep_freed_memory
from benchmarks.timing import least_seconds
from tgrad.tools.benchmark.clocks import DeviceClock, HostClock

BUDGETS = (0.6, 0.3, 0.085)
BASELINE = "eager, a checkpoint for each block"


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, layers, width, heads, vocabulary):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(vocabulary, width), nn.ModuleList()
        self.blocks.extend(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens, checkpoints=False):
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def contenders(model, budgets, backend):
    checkpointed = functools.partial(model, checkpoints=True)
    jit = functools.partial(tgrad.jit, strict=True, backend=backend)
    return {
        "eager": model,
        BASELINE: checkpointed,
        "tgrad": jit(model),
        "tgrad, the same checkpoints": jit(checkpointed),
        **{f"tgrad, `memory_budget={share}`": jit(model, memory_budget=share) for share in budgets},
    }


def table(model, tokens, budgets=BUDGETS, rounds=7, backend="auto"):
    clock, parameters = DeviceClock() if tokens.is_cuda else HostClock(), list(model.parameters())

    def step(fn):
        return torch.autograd.grad(fn(tokens), parameters)

    steps = {name: functools.partial(step, fn) for name, fn in contenders(model, budgets, backend).items()}
    expected = steps["eager"]()
    for run in steps.values():
        torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-5)
    timers = [lambda calls, run=run: calls * clock.seconds(run, calls) for run in steps.values()]
    seconds = dict(zip(steps, least_seconds(timers, rounds, calls=1), strict=True))
    peaks = {name: clock.peak_bytes(run) for name, run in steps.items()}
    yield "| | step, ms | peak, MiB | time over eager's checkpoints | peak over eager's checkpoints |"
    yield "| --- | ---: | ---: | ---: | ---: |"
    for name in steps:
        ratios = f"{seconds[name] / seconds[BASELINE]:.2f} | {peaks[name] / peaks[BASELINE]:.2f}"
        yield f"| {name} | {seconds[name] * 1e3:.0f} | {peaks[name] / 2**20:.0f} | {ratios} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--budgets", type=float, nargs="+", default=BUDGETS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    with torch.device(options.device):
        model, tokens = Transformer(layers=12, width=128, heads=4, vocabulary=256), torch.randint(256, (4, 257))
    print("\n".join(table(model, tokens, options.budgets, options.rounds)))
