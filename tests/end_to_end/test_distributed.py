"""Jitted modules train under DDP and FSDP2, in two real processes on gloo over loopback."""

import datetime
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

import tgrad

RANKS = 2


def make_model(wrap_block):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(2)]
    return nn.Sequential(*map(wrap_block, blocks), nn.Linear(8, 2))


def train(model, ranks):
    """The parameters after some steps on the mean loss over these ranks' data."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        optimiser.zero_grad()
        for rank in ranks:
            x = torch.randn(4, 8, generator=torch.Generator().manual_seed(RANKS * step + rank))
            (model(x).square().mean() / len(ranks)).backward()
        optimiser.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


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

    def plain(module):
        return module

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

    # What has communication inside it runs eagerly, and still trains as it should.
    warnings.simplefilter("ignore", tgrad.EagerFallbackWarning)
    for model in (nn.parallel.DistributedDataParallel(make_model(plain)), shard(make_model(shard))):
        torch.testing.assert_close(train(tgrad.jit(model), [rank]), expected)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes_train_like_one(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path / "store",), RANKS)  # raises if an assertion fails in either
