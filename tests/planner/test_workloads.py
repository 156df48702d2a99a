"""The benchmark's workloads: right at a small size, and well planned at full size."""

import pytest
import torch

import tgrad
from benchmarks.problem import Problem, full_size, step
from benchmarks.workloads import WORKLOADS

FUSED = [name for name, make in WORKLOADS.items() if make.group == "fused"]
IDEAL_MIB = {
    "bias_gelu": 240,
    "swiglu": 352,
    "rms_norm": 320,
    "add_layer_norm": 336,
    "masked_softmax": 320,
    "cross_entropy": 188,
    "rope": 260,
    "lstm_gates": 304,
    "group_norm_silu": 160,
    "focal_loss": 200,
    "giou_loss": 80,
    "total_variation": 144,
    "gaussian_kernel_sum": 0.3,
}


def full_size_report(name):
    return tgrad.explain(*full_size(name), target="sm_90")


# The general workloads take long to emulate. They are held against eager in end_to_end/test_changing_sizes.py.
@pytest.mark.parametrize("name", [name for name, make in WORKLOADS.items() if make.group != "general"])
def test_matches_float64_eager(name, backend, device, launches):
    problem = Problem.of(name, 64, device, torch.float32)
    jitted = tgrad.jit(problem.fn, backend=backend, strict=True)
    assert problem.check(step(jitted, problem.args, problem.seeds)) < 1e-4
    assert tgrad.stats(jitted).compiled_calls == 1
    if launches and name in FUSED:  # what `explain` says is moved, against what Triton's interpreter counted
        kernels = tgrad.explain(jitted, problem.args).kernels
        counted = [launch.distinct_read + launch.distinct_written for launch in launches]
        assert [kernel.bytes for kernel in kernels] == pytest.approx(counted, rel=0.01, abs=64)
        issued = [launch.issued_read + launch.issued_written for launch in launches]
        assert [kernel.issued_bytes for kernel in kernels] == pytest.approx(issued, rel=0.01, abs=64)


@pytest.mark.parametrize("name", FUSED)
def test_full_size_plan_is_near_the_ideal_and_does_not_spill(name):
    report = full_size_report(name)
    assert not report.library_calls
    assert len(report.kernels) <= 5
    assert sum(kernel.bytes for kernel in report.kernels) <= (1.1 * IDEAL_MIB[name] + 8) * 2**20
    assert [kernel.resources.spill_bytes for kernel in report.kernels] == [0] * len(report.kernels)


@pytest.mark.parametrize(("name", "ideal"), [("interleaved_rope", 160), ("depthwise_gate", 96), ("stick_breaking", 60)])
def test_general_plans_are_near_the_ideal_and_do_not_spill(name, ideal):
    report = full_size_report(name)
    assert not report.library_calls
    assert sum(kernel.bytes for kernel in report.kernels) <= 1.05 * ideal * 2**20
    assert [kernel.resources.spill_bytes for kernel in report.kernels] == [0] * len(report.kernels)


def test_a_chain_of_stencils_takes_a_launch_for_each_step_of_each_pass():
    assert len(full_size_report("reaction_diffusion").kernels) <= 24


def test_a_kernel_sum_stores_nothing_for_each_pair():
    _, (x, y, _) = full_size("kernel_sum_in_12_dimensions")
    buffers = [b for stage in full_size_report("kernel_sum_in_12_dimensions").stages for b in _written(stage)]
    assert max(buffer.elements for buffer in buffers) * 4 <= len(x) * len(y)


def _written(stage):
    return [store.target.buffer for launch in stage.schedule.launches for store in launch.kernel.stores]


@pytest.mark.parametrize(("name", "backward"), [("swiglu", 1), ("rms_norm", 2), ("masked_softmax", 1)])
def test_kernel_counts(name, backward):
    assert [kernel.phase for kernel in full_size_report(name).kernels] == ["forward"] + ["backward"] * backward


@pytest.mark.parametrize("name", ["complex_rope", "phase_retrieval", "force_matching"])
def test_no_library_calls(name):
    assert not full_size_report(name).library_calls


def test_a_phase_factor_takes_no_real_exponential():
    assert not any(
        "exp(" in kernel.source.split("\n    #")[-1] for kernel in full_size_report("phase_retrieval").kernels
    )
