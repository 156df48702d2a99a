"""Whole jobs, from the first step to the last, under eager PyTorch, torch.compile and tgrad.

Each contender gets its own model from one seed, and they take each batch in turns. `total` is the first pass over the
batches, on empty caches. `steady` is the mean step in the second half, where sizes that vary are still new. To filter
noise each of those steps counts at the better of two passes; the second has a new model and a new jit. Every step's
result in the first pass must match eager's.
"""

import argparse
import dataclasses
import json
import random
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tgrad
from benchmarks import measure, report
from benchmarks.problem import WrongResult
from benchmarks.race import environment, positive
from benchmarks.workers import summary

Jit = Callable[[Any], Any]
Step = Callable[..., Tensor]
Job = Callable[[Jit, str], tuple[Step, Sequence[tuple[Any, ...]]]]
"""From a contender's decorator and a device to a step, which returns one number, and the batches to call it on."""

JOBS: dict[str, Job] = {}
VOCABULARY = 4096
TOLERANCE = 2e-3  # rounding grows over the steps of a training run


def job(make: Job) -> Job:
    JOBS[make.__name__] = make
    return make


def sgd_step(loss_of: Step, model: nn.Module) -> Step:
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)

    def step(*batch):
        loss = loss_of(*batch)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def small_llama(device: str) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4
    )
    return LlamaForCausalLM(config).to(device)


@job
def llama_variable_length(jit, device):
    """Fine-tuning on four texts a batch, padded to the longest. No length comes twice."""
    model = small_llama(device)

    def loss_of(ids, mask):
        return model(ids, mask, labels=ids.masked_fill(~mask, -100), use_cache=False).loss

    def batch(longest):
        lengths = torch.tensor([longest, longest - 9, longest - 3, longest // 2])
        return torch.randint(VOCABULARY, (4, longest)), torch.arange(longest) < lengths[:, None]

    return sgd_step(jit(loss_of), model), [batch(longest) for longest in random.sample(range(40, 220), 40)]


@job
def llama_whole_step(jit, device):
    """One function holds the backward pass, clipping and AdamW, whose rate follows a schedule."""
    model = small_llama(device)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 100)

    @jit
    def update(ids):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    def step(ids):
        loss = update(ids)
        schedule.step()
        return loss

    return step, [(torch.randint(VOCABULARY, (2, 128)),) for _ in range(30)]


@job
def llama_decoding(jit, device):
    """A prompt and then single tokens, with Transformers' default KV cache, which grows at each step."""
    model, cache = jit(small_llama(device).eval()), None

    @torch.no_grad()
    def step(ids):
        nonlocal cache
        output = model(input_ids=ids, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        return output.logits[:, -1].logsumexp(-1).sum()

    return step, [(torch.randint(VOCABULARY, (1, length)),) for length in [16, *[1] * 159]]


def mlp(inputs: int, hidden: int, outputs: int, activation: type[nn.Module]) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))


class Energy(nn.Module):
    """Three rounds of messages between atoms, each filtered by a function of their distance."""

    def __init__(self, width=64, basis=16):
        super().__init__()
        self.embed, self.readout = nn.Embedding(10, width), nn.Linear(width, 1)
        self.filters = nn.ModuleList(mlp(basis, width, width, nn.SiLU) for _ in range(3))
        self.updates = nn.ModuleList(mlp(width, width, width, nn.SiLU) for _ in range(3))
        self.register_buffer("centres", torch.linspace(0, 4, basis))

    def forward(self, elements, positions, receivers, senders):
        distances = (positions[receivers] - positions[senders] + 1e-3).norm(dim=-1, keepdim=True)
        expanded, h = torch.exp(-4 * (distances - self.centres) ** 2), self.embed(elements)
        for filter_of, update in zip(self.filters, self.updates, strict=True):
            h = h + update(torch.zeros_like(h).index_add(0, receivers, h[senders] * filter_of(expanded)))
        return self.readout(h).sum()


@job
def force_field(jit, device):
    """Training on forces, which are the gradient of an energy. The numbers of atoms and of pairs vary independently."""
    model = Energy().to(device)

    def loss_of(elements, positions, receivers, senders, forces):
        positions = positions.detach().requires_grad_()
        energy = model(elements, positions, receivers, senders)
        (gradient,) = torch.autograd.grad(energy, positions, create_graph=True)
        return (gradient + forces).square().sum() / len(positions)

    def batch():
        atoms, pairs = random.randint(400, 600), random.randint(6000, 10000)
        ends = [torch.randint(atoms, (pairs,)) for _ in range(2)]
        return torch.randint(10, (atoms,)), torch.randn(atoms, 3), *ends, torch.randn(atoms, 3)

    return sgd_step(jit(loss_of), model), [batch() for _ in range(40)]


@job
def small_policy(jit, device):
    """A whole PPO update of a network so small that Python dominates. It logs a metric, and a coefficient decays."""
    net = nn.Sequential(*mlp(16, 64, 64, nn.Tanh), nn.Tanh(), nn.Linear(64, 7)).to(device)
    optimiser, gains = torch.optim.Adam(net.parameters(), 3e-4), []

    @jit
    def step(states, actions, old_log_probs, advantages, returns, entropy_weight):
        output = net(states)
        policy = torch.distributions.Categorical(logits=output[:, :6])
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        loss = F.mse_loss(output[:, 6], returns) - gain - entropy_weight * policy.entropy().mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimiser.step()
        gains.append(gain.detach())
        return loss.detach()

    def batch(entropy_weight):
        old_log_probs = torch.randn(64) * 0.1 - 1.8
        states, actions = torch.randn(64, 16), torch.randint(6, (64,))
        return states, actions, old_log_probs, torch.randn(64), torch.randn(64), entropy_weight

    return step, [batch(0.02 * 0.99**at) for at in range(300)]


@job
def routed_experts(jit, device):
    """A mixture of four experts. The router's values decide how many tokens each one gets."""
    router, experts = nn.Linear(128, 4), nn.ModuleList(mlp(128, 256, 128, nn.GELU) for _ in range(4))
    model = nn.ModuleList([router, experts]).to(device)

    def loss_of(x):
        weights, chosen = router(x).softmax(-1).topk(2, -1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            tokens, ranks = torch.where(chosen == number)
            mixed = mixed.index_add(0, tokens, expert(x[tokens]) * weights[tokens, ranks, None])
        return F.mse_loss(mixed, x.roll(1, -1))

    return sgd_step(jit(loss_of), model), [(torch.randn(1024, 128),) for _ in range(60)]


@dataclasses.dataclass
class Result:
    """One contender on one job. Times are in seconds. The counts are tgrad's, in the first pass."""

    failed: str | None = None
    total: float | None = None
    steady: float | None = None
    traces: int | None = None
    eager_calls: int | None = None


class Pass:
    """One contender's way through a job."""

    def __init__(self, make: Job, jit: Jit, device: str, steps: int | None) -> None:
        def remembering(fn: Any) -> Any:
            self.jitted = jit(fn)
            return self.jitted

        random.seed(0)
        torch.manual_seed(0)
        self._step, batches = make(remembering, device)
        self.batches = [[x.to(device) if isinstance(x, Tensor) else x for x in batch] for batch in batches[:steps]]
        self.seconds: list[float] = []
        self.values: list[float] = []

    def take_step(self, at: int) -> None:
        start = time.perf_counter()
        self.values.append(self._step(*self.batches[at]).item())  # which waits for the device
        self.seconds.append(time.perf_counter() - start)

    def check_against(self, eager: "Pass") -> None:
        got, expected = torch.tensor(self.values), torch.tensor(eager.values)
        if not torch.allclose(got, expected, rtol=TOLERANCE, atol=TOLERANCE):
            raise WrongResult(f"its results differ from eager's by up to {(got - expected).abs().max():.1e}")


def race(make: Job, jits: Mapping[str, Jit], device: str = "cpu", steps: int | None = None) -> dict[str, Result]:
    """A contender that fails drops out. Eager, which is the reference, must not."""
    results = {who: Result() for who in jits}

    def attempt(who: str, action: Callable[[Any], None], argument: Any) -> None:
        try:
            if not results[who].failed:
                action(argument)
        except Exception as error:
            if who == "eager":
                raise
            results[who].failed = summary(error)

    def in_turns() -> dict[str, Pass]:
        passes = {who: Pass(make, jit, device, steps) for who, jit in jits.items() if not results[who].failed}
        for at in range(len(passes["eager"].batches)):
            for who, own in passes.items():
                attempt(who, own.take_step, at)
        return passes

    first = in_turns()
    for who, own in first.items():
        attempt(who, own.check_against, first["eager"])
    for who, second in in_turns().items():
        if not (result := results[who]).failed:
            best = list(map(min, first[who].seconds, second.seconds))
            result.total, result.steady = sum(first[who].seconds), statistics.fmean(best[len(best) // 2 :])
            if who == "tgrad":
                stats = tgrad.stats(first[who].jitted)
                result.traces, result.eager_calls = stats.traces, stats.eager_calls
    return results


def markdown(rows: Mapping[str, Mapping[str, Result]]) -> str:
    def line(name: str, who: str, result: Result, eager: Result) -> list[str]:
        if not (result.steady and eager.steady):
            return [name, who, f"fails: {result.failed}".replace("|", "/"), *[""] * 4]
        counts = ["" if count is None else str(count) for count in (result.traces, result.eager_calls)]
        times = [f"{result.steady * 1e3:.2f}", f"{eager.steady / result.steady:.2f}x", f"{result.total:.1f}"]
        return [name, who, *times, *counts]

    lines = [line(name, who, result, row["eager"]) for name, row in rows.items() for who, result in row.items()]
    return report.table(["job", "contender", "steady, ms", "over eager", "total, s", "traces", "eager calls"], lines)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="JOB", help=f"default: all of {', '.join(JOBS)}")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--steps", type=positive, help="take only this many batches of each job")
    add("--without", action="append", default=[], choices=["compile", "tgrad"], help="leave one out; repeatable")
    add("--backend", default="auto", choices=["auto", "triton", "c", "interpreter"], help="tgrad's back end")
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")
    add("--default-malloc", action="store_true", help="do not tell the allocator to keep freed memory")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in JOBS]:
        parser.error(f"unknown job {unknown[0]!r}: choose from {', '.join(JOBS)}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if tgrad failed on any job. Falling back to eager is no failure, and shows in the counts."""
    options = parse(argv)
    jits = {"eager": lambda fn: fn, "compile": torch.compile, "tgrad": tgrad.jit(backend=options.backend)}
    jits = {who: jit for who, jit in jits.items() if who not in options.without}
    if not options.default_malloc:
        measure.keep_freed_memory()
    machine, rows = measure.hardware_and_versions(options.device), {}
    with environment(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in options.names or JOBS:
            rows[name] = race(JOBS[name], jits, options.device, options.steps)
            print(*markdown({name: rows[name]}).splitlines()[2:], sep="\n", flush=True)
            if options.json:
                options.json.write_text(json.dumps({**machine, "jobs": rows}, indent=1, default=dataclasses.asdict))
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    print(f"\n{markdown(rows)}\n\n{machine['hardware']}. {versions}.")
    return int(any("tgrad" in row and row["tgrad"].failed for row in rows.values()))


if __name__ == "__main__":
    raise SystemExit(main())
