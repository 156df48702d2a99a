"""One symbolic trace of a workload serves all its sizes. `make test-sizes` runs this on generated C."""

import pytest
import torch

import tgrad
from benchmarks.problem import Problem, full_size, step
from benchmarks.workloads import WORKLOADS
from tests.conftest import HAS_GPU
from tgrad.frontend.tracer import Tracer

GROUPS = ("fused", "complex", "higher_order", "general")
SMALL_BATCHES = (5, 3, 9, 2, 7, 4, 8, 6)
LARGE_BATCHES = (37, 21, 64, 3, 90, 17, 2, 128)  # for workloads whose rows are small


@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group in GROUPS])
def test_eight_sizes_match_eager_and_python_runs_at_most_three_times(name, request, monkeypatch):
    backend = request.config.getoption("--sizes-backend")
    device = "cuda" if backend == "triton" and HAS_GPU else "cpu"
    runs, run = [], Tracer.run  # a counter inside the function would be a side effect
    monkeypatch.setattr(Tracer, "run", lambda tracer: runs.append(type(tracer)) or run(tracer))
    fn, (first, *_) = full_size(name)
    jitted, shapes = tgrad.jit(fn, backend=backend, strict=True), set()
    for batch in LARGE_BATCHES if len(first) >= 2048 else SMALL_BATCHES:
        problem = Problem.of(name, len(first) // batch, device, torch.float32)
        assert problem.check(step(jitted, problem.args, problem.seeds)) < 1e-4
        shapes.add(problem.args[0].shape)
    stats = tgrad.stats(jitted)
    assert (len(shapes), stats.compiled_calls, stats.eager_calls) == (8, 8, 0)
    assert 0 < len(runs) <= 3, stats
