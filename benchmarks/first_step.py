"""Time to the end of the first training step of GPT-2, with empty caches, as the model gets deeper.

    python -m benchmarks.first_step [--layers 2 6 12 24] [--rival-layers 12]

Each figure comes from a fresh process. CPU time includes that of child processes, such as the C compiler.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
import transformers

import tgrad

COMPILERS = {"eager": lambda model: model, "tgrad": tgrad.jit(strict=True), "torch.compile": torch.compile}


def clocks() -> tuple[float, float]:
    """Wall-clock and CPU seconds."""
    return time.perf_counter(), sum(os.times()[:4])


def first_step(compiler: str, layers: int, device: str) -> tuple[float, float]:
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=128, n_head=4, vocab_size=1024, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config).to(device)
    ids = torch.randint(config.vocab_size, (2, 64), device=device)
    model(ids, labels=ids).loss.backward()  # so that nobody pays for torch's own lazy set-up
    start = clocks()
    loss = COMPILERS[compiler](model)(ids, labels=ids).loss
    loss.backward()
    loss.item()
    end = clocks()
    return end[0] - start[0], end[1] - start[1]


def in_fresh_process(compiler: str, layers: int, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{tool}_CACHE_DIR": os.path.join(folder, tool) for tool in ("TGRAD", "TRITON", "TORCHINDUCTOR")}
        # A pool of workers that outlives the step would hide their CPU time.
        serial = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} if device == "cpu" else {}
        options = ["--only", compiler, "--layers", str(layers), "--device", device]
        environment = os.environ | caches | serial | {"TMPDIR": folder, "TRANSFORMERS_VERBOSITY": "error"}
        subprocess.run([sys.executable, "-m", "benchmarks.first_step", *options], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, nargs="*", default=[2, 6, 12, 24])
    parser.add_argument("--rival-layers", type=int, nargs="*", default=[12], help="the depths for torch.compile")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", choices=COMPILERS, help="measure this one, in this process")
    options = parser.parse_args()
    if options.only:
        wall, cpu = first_step(options.only, options.layers[0], options.device)
        print(f"| {options.only} | {options.layers[0]} | {wall:.1f} | {cpu:.1f} |")
        return
    print("| compiler | layers | wall-clock s | CPU s |\n| --- | --- | --- | --- |", flush=True)
    for compiler, depths in (("tgrad", options.layers), ("torch.compile", options.rival_layers)):
        for layers in depths:
            in_fresh_process(compiler, layers, options.device)


if __name__ == "__main__":
    main()
