"""The lines and the time of some guards: `python -m benchmarks.guards [--against CHECKOUT]`.

With `--against`, the tgrad in another checkout is measured too. Each runs in a process of its own, and they take turns.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

Case = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
ROUNDS = 40


def two_tensors() -> Case:
    return (lambda x, y: x * y + 1), (torch.randn(8, 8), torch.randn(8, 8)), {}


def lookup_table() -> Case:
    table = {f"w{i}": i for i in range(500_000)}
    return (lambda x: x * table["w7"]), (torch.randn(64),), {}


def tensor_list() -> Case:
    samples = [torch.randn(8) for _ in range(9_000)]
    return (lambda x: x * samples[0]), (torch.randn(8),), {}


def llama() -> Case:
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=12, use_cache=False, **sizes))
    tokens = torch.randint(50, (2, 8))
    return model.forward, (), {"input_ids": tokens, "labels": tokens}


CASES = {make.__name__: make for make in (two_tensors, lookup_table, tensor_list, llama)}


def guard_timer(name: str) -> tuple[dict[str, float], timeit.Timer]:
    """The guard's lines and the seconds that it took to trace the call and build it, and a timer for one check."""
    from tgrad.runtime.function import Tracer  # where every release has it

    fn, args, kwargs = CASES[name]()
    fn(*args, **kwargs)
    Tracer(fn, args, kwargs).run()  # torch's imports and tables
    gc.collect()  # or a full collection lands in the trace of one checkout and not the other
    start = time.process_time()
    tracer = Tracer(fn, args, kwargs)
    tracer.run()
    if tracer.failure is not None:
        raise tracer.failure
    guard = tracer.watcher.guard(tracer.inputs)
    facts = {"lines": guard.source.count("\n"), "trace": time.process_time() - start}
    if guard.check(fn, args, kwargs) is None:
        raise RuntimeError(f"the guard of {name} misses its own call: {guard.why_not(fn, args, kwargs)}")
    scope = {"check": guard.check, "fn": fn, "args": args, "kwargs": kwargs}
    return facts, timeit.Timer("check(fn, args, kwargs)", globals=scope)


def serve() -> None:
    """Answers each name of a case on the standard input with one round of its measurement."""
    torch.set_num_threads(1)
    timers: dict[str, tuple[dict[str, float], timeit.Timer]] = {}
    for line in sys.stdin:
        name = line.strip()
        if name not in timers:
            timers[name] = guard_timer(name)
        facts, timer = timers[name]
        calls = max(1, int(2e-4 / timer.timeit(1)))
        seconds = min(timer.repeat(repeat=10 if calls > 1 else 3, number=calls)) / calls
        print(json.dumps({**facts, "check": seconds}), flush=True)


def measure(checkouts: list[Path], names: list[str]) -> dict[str, list[dict[str, float]]]:
    """For each case, the results of each checkout, with the quickest and the median round."""
    with contextlib.ExitStack() as stack:
        workers = []
        for checkout in checkouts:
            environment = {**os.environ, "PYTHONPATH": str(checkout)}
            command = [sys.executable, "-P", __file__, "--serve"]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
            workers.append(stack.enter_context(worker))
        results = {}
        for name in names:
            rounds = [[_ask(worker, name) for worker in workers] for _ in range(ROUNDS)]
            results[name] = [_summary(column) for column in zip(*rounds, strict=True)]
        return results


def _summary(rounds: Sequence[dict[str, float]]) -> dict[str, float]:
    times = [each["check"] for each in rounds]
    return {**rounds[0], "best": min(times), "median": statistics.median(times)}


def _ask(worker: subprocess.Popen[str], name: str) -> dict[str, float]:
    assert worker.stdin is not None and worker.stdout is not None
    print(name, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise SystemExit(f"the measurement of {name} failed")
    return dict(json.loads(answer))


def _columns(result: dict[str, float]) -> str:
    return f"{result['lines']:8,} {result['best'] * 1e6:10,.2f} {result['median'] * 1e6:10,.2f} {result['trace']:9.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="a folder that holds another tgrad")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    checkouts = [Path(__file__).parents[1]]
    if options.against is not None:
        if not (options.against / "tgrad").is_dir():
            parser.error(f"{options.against} has no folder named tgrad")
        checkouts.append(options.against.resolve())
    results = measure(checkouts, options.cases or list(CASES))
    heading = f"{'lines':>8} {'best, us':>10} {'median, us':>10} {'trace, s':>9}"
    print(f"{'':24}{heading}")
    for name, (own, *others) in results.items():
        print(f"{name:24}{_columns(own)}")
        for other in others:
            ratios = " ".join(f"{own[key] / other[key]:10.3g}" for key in ("best", "median"))
            print(f"{'  the other checkout':24}{_columns(other)}\n{'  ratio':33}{ratios}")


if __name__ == "__main__":
    main()
