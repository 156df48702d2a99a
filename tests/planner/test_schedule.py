"""A schedule is data: each buffer is made before its first use, and freed or used again after its last."""

import pytest
import torch

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.support import assert_like_eager, leaf
from tgrad import compile, ir, policy
from tgrad.ir.verifier import InvalidGraph
from tgrad.planner.plan import LibraryCall
from tgrad.planner.schedule import Allocate, Free


def schedules(fn, args):
    return [stage.schedule for stage in tgrad.explain(fn, args, target="sm_90").stages]


@pytest.mark.parametrize("name", ["add_layer_norm", "burgers_pinn", "transformer_block"])
def test_only_live_buffers_are_used_and_none_outlives_its_last_use(name):
    for schedule in schedules(*WORKLOADS[name](64)):
        live, used = set(schedule.inputs), set()
        for step in schedule.steps:
            if isinstance(step, Allocate):
                assert step.view.buffer not in live and step.reused in {None, *live}
                live = live - {step.reused} | {step.view.buffer}
            elif isinstance(step, Free):
                assert live.issuperset(step.buffers) and used.issuperset(step.buffers)
                live.difference_update(step.buffers)
            else:
                is_call = isinstance(step, LibraryCall)
                used = {view.buffer for view in step.operands} if is_call else set(step.kernel.buffers)
                assert used <= live
                made = set(step.results.values()) if is_call else set()
                live, used = live | made, used | made
        assert {view.buffer for view in schedule.outputs} <= live
        assert live <= {*schedule.inputs, *used, *(view.buffer for view in schedule.outputs)}


def test_a_dead_buffer_is_used_again(backend, device):
    def layers(x, w):
        for _ in range(4):
            x = (x - x.sum(0)).sin().cumsum(1).flip(0) * w
        return x

    args = [leaf(40, 30, dtype=torch.float64).detach() / 9, leaf(30, dtype=torch.float64).detach()]
    assert_like_eager(layers, args, backend, device)
    (schedule,) = schedules(layers, tuple(args))
    assert any(step.reused for step in schedule.steps if isinstance(step, Allocate))


@pytest.mark.parametrize("stage", ["write_in_place", "simplify", "fold_products", "in_chunks", "separate"])
def test_the_verifier_runs_after_each_pass(stage, monkeypatch):
    def broken(graph, *_):
        stray = ir.placeholder_like("stray", graph.outputs[0], tracked=False)
        return ir.Graph(graph.inputs, [stray])

    assert policy.DEFAULT.verify
    monkeypatch.setattr(compile, stage, broken)
    with pytest.raises(InvalidGraph, match="not among the graph's inputs"):
        tgrad.explain(torch.sin, torch.ones(3))


@pytest.mark.parametrize(("count", "expected"), [(12, ["random_seed"]), (40, ["random_seed", "stack"])])
def test_one_launch_draws_the_keys_of_many_random_ops(count, expected):
    """A rolled loop takes them as one sequence."""

    def noisy(x):
        for _ in range(count):
            x = torch.nn.functional.dropout(x)
        return x

    assert [call.name for call in tgrad.explain(noisy, torch.ones(8)).library_calls] == expected
