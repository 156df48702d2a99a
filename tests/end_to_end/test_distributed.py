"""Jitted modules train under DDP and FSDP2, in two real processes on gloo over loopback."""

import datetime
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tgrad

RANKS = 2
STEPS = 8


def make_model(wrap_block):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(2)]
    return nn.Sequential(*map(wrap_block, blocks), nn.Linear(8, 2))


def train(model, ranks, steps=3, wrap_step=lambda step: step):
    """The parameters after some steps on the mean loss over these ranks' data."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)

    @wrap_step
    def step(batches):
        optimiser.zero_grad()
        for x in batches:
            (model(x).square().mean() / len(batches)).backward()
        optimiser.step()

    for seed in range(0, RANKS * steps, RANKS):
        step([torch.randn(4, 8, generator=torch.Generator().manual_seed(seed + rank)) for rank in ranks])
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def check_overlap(rank):
    """Buckets leave between the backward programs of one jitted call."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def gradients(wrap):
        model, events = wrap(make_model(plain)), []
        if wrap is not plain:
            compiler = tgrad._jit.jit_function_of(model).compiler
            build = compiler.build

            def reporting(job):
                program = build(job)
                return lambda inputs: (job.of.order and events.append("program")) or program(inputs)

            compiler.build = reporting
        ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=256 / 2**20)
        ddp.register_comm_hook(None, lambda state, bucket: events.append("bucket") or allreduce_hook(state, bucket))
        for step, rows in enumerate((4, 4, 5, 6)):  # DDP orders its buckets after the first
            events.clear()
            ddp(torch.randn(rows, 8, generator=torch.Generator().manual_seed(step + 9 * rank))).sin().sum().backward()
        return model, events, [p.grad for p in model.parameters()]

    model, events, found = gradients(lambda model: tgrad.jit(model, backend="interpreter", strict=True))
    torch.testing.assert_close(found, gradients(plain)[2])
    assert "program" in events[events.index("bucket") :], events
    assert (tgrad.stats(model).compiled_calls, tgrad.stats(model).eager_calls) == (4, 0)


def plain(module):
    return module


def work(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    torch.set_num_threads(1)
    warnings.simplefilter("error", tgrad.EagerFallbackWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=200), RANKS, rank)
    mesh, jitted = init_device_mesh("cpu", (RANKS,)), []

    def jit(module):
        jitted.append(tgrad.jit(module, strict=True))
        return jitted[-1]

    def shard(module):
        return fully_shard(module, mesh=mesh)

    ways = {
        "DDP around the jitted model": lambda: nn.parallel.DistributedDataParallel(jit(make_model(plain))),
        "DDP around jitted blocks": lambda: nn.parallel.DistributedDataParallel(make_model(jit)),
        "FSDP2 of the jitted model": lambda: shard(jit(make_model(plain))),
        "FSDP2 of jitted blocks": lambda: shard(make_model(lambda block: shard(jit(block)))),
    }
    expected = train(make_model(plain), range(RANKS))
    for name, make in ways.items():
        model, before = make(), sum(tgrad.stats(each).compiled_calls for each in jitted)
        torch.testing.assert_close(train(model, [rank]), expected, msg=f"{name}: {{}}".format)
        assert tgrad.stats(model).compiled_calls == sum(tgrad.stats(each).compiled_calls for each in jitted) - before
        assert isinstance(model, FSDPModule) == name.startswith("FSDP2")
    assert [(s.traces, s.compiled_calls, s.eager_calls) for s in map(tgrad.stats, jitted)] == [(1, 3, 0)] * 6

    # What has communication inside it runs in Python, and the modules below that are compiled.
    def jit_in_part(fn):
        jitted.append(tgrad.jit(fn))
        return jitted[-1]

    expected = train(make_model(plain), range(RANKS), STEPS)
    for make in (lambda: nn.parallel.DistributedDataParallel(make_model(plain)), lambda: shard(make_model(shard))):
        for wrap_model, wrap_step in ((jit_in_part, plain), (plain, jit_in_part)):
            with pytest.warns(tgrad.EagerFallbackWarning, match="compiles the modules that it calls") as caught:
                torch.testing.assert_close(train(wrap_model(make()), [rank], STEPS, wrap_step), expected)
            assert sum(each.category is tgrad.EagerFallbackWarning for each in caught) == 1
            stats = tgrad.stats(jitted[-1])
            assert (stats.compiled_calls, stats.partial_calls + stats.eager_calls) == (0, STEPS)
            assert stats.partial_calls >= STEPS - 5
    check_overlap(rank)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes_train_like_one(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path / "store",), RANKS)  # raises if an assertion fails in either
