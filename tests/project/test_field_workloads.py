"""The workloads that the race runs only when they are named."""

import pytest
import torch

import tgrad
from benchmarks import race
from benchmarks.catalog import CATALOG
from benchmarks.field_workloads import FIELD
from benchmarks.held_out_workloads import HELD_OUT
from benchmarks.problem import Problem, step
from benchmarks.workloads import WORKLOADS

# Numbered, so that a test run does not reveal them.
UNNAMED = [pytest.param(name, id=f"held_out_{number}") for number, name in enumerate(HELD_OUT)]


@pytest.mark.parametrize("name", [*FIELD, *UNNAMED])
def test_compiled_steps_match_eager(name):
    problem = Problem.of(name, 64, "cpu", torch.float32)
    jitted = tgrad.jit(problem.fn, strict=True, backend="interpreter")
    for _ in range(2):
        assert problem.check(step(jitted, problem.args, problem.seeds)) < 1e-4
    stats = tgrad.stats(jitted)
    assert (stats.compiled_calls, stats.eager_calls) == (2, 0)


@pytest.mark.parametrize(("names", "expected"), [([], WORKLOADS), (["field"], FIELD), (["held_out"], HELD_OUT)])
def test_the_race_runs_a_group_only_when_it_is_named(names, expected):
    assert [row.workload for row in race.empty_rows(race.parse(names))] == list(expected)


def test_no_two_workloads_share_a_name():
    assert len(CATALOG) == len(WORKLOADS) + len(FIELD) + len(HELD_OUT)
