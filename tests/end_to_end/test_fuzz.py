"""A short, seeded run of the fuzzer, and evidence that it would notice a bug. `make fuzz` is the long run."""

import itertools
import os
import random
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given, strategies

import tgrad
from tests.fuzz import Input, Mismatch, Program, campaign, check
from tests.fuzz.__main__ import parse
from tests.fuzz.backends import SETTINGS, owner_of
from tests.fuzz.generator import generate, programs, seeded
from tests.fuzz.shrinking import shrink
from tests.support import ROOT, index_at
from tgrad.frontend.lowerings import views
from tgrad.ir.size import Size, concrete
from tgrad.kernels.c.loops import LoopNest
from tgrad.kernels.index import Axis, Index, digits, weighted
from tgrad.kernels.triton import backend as triton_backend
from tgrad.kernels.triton.tiles import TileWriter
from tgrad.planner import scalarise
from tgrad.runtime import comparison

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
_EMULATE = triton_backend.emulate


def fuzz(backend, device, examples, **limits):
    @seeded(examples)
    @given(programs(**limits))
    def run(program):
        check(program, backend, device)

    run()


def resized_programs(count):
    """Each is called at five sizes, of which at least four differ."""
    drawn = (generate(random.Random(seed), most_steps=4, calls=5) for seed in itertools.count())
    return itertools.islice((program for program in drawn if len(set(map(repr, program.calls()))) >= 4), count)


def assert_traces_are_shared(all_stats):
    """Two traces come first, and the last call often has a size of 0 or 1."""
    assert sum(stats.traces for stats in all_stats) <= 3.5 * len(all_stats)


def test_random_programs_match_eager(backend, device):
    fuzz(backend, device, {"interpreter": 25, "c": 5, "triton": 3}[backend], most_steps=6)


def test_random_programs_match_eager_at_several_sizes(backend, device, monkeypatch):
    monkeypatch.setattr(triton_backend, "emulate", _EMULATE)  # without compiling each kernel too
    count = {"interpreter": 15, "c": 2, "triton": 1}[backend]
    assert_traces_are_shared([check(program, backend, device) for program in resized_programs(count)])


def test_random_programs_are_planned_right():
    fuzz("planner", "cpu", 40)


def test_random_programs_are_planned_right_at_several_sizes():
    assert_traces_are_shared([check(program, "planner") for program in resized_programs(10)])


def test_every_shrunk_threshold_exists():
    assert [name for name in SETTINGS if "." in name and not hasattr(*owner_of(name))] == []


def first_failure(backend, tries):
    for seed in range(tries):
        program = generate(random.Random(seed), most_steps=4)
        try:
            check(program, backend)
        except Mismatch:
            return program
    pytest.fail(f"{tries} programs did not find the planted bug")


@pytest.fixture
def unchecked(monkeypatch):
    """Or tgrad's own check of the first call would find the planted bugs before the fuzzer could."""
    monkeypatch.setattr(comparison, "_wrong_elements", lambda *_: 0)


def test_a_bug_in_the_planner_is_found_shrunk_and_printed(monkeypatch, unchecked):
    monkeypatch.setattr(scalarise, "inverse_order", list)  # right for every permutation that only swaps axes
    options = parse([])
    found = next(
        program
        for program in (generate(random.Random(seed)) for seed in range(1000))
        if any(re.search(r"permute\(\[(1, 2, 0|2, 0, 1)", line) for line in program.lines)
        and not any(line.startswith("for ") for line in program.lines)  # which shrinks to several lines
        and campaign.attempt(program, options).kind
    )
    small = shrink(found, lambda program: bool(campaign.attempt(program, options).kind), seconds=600)
    assert len(small.lines) <= min(len(found.lines), 3)
    with pytest.raises((AssertionError, tgrad.NotCompilable)):
        exec(small.script("planner", "cpu"), {})
    monkeypatch.undo()
    exec(small.script("planner", "cpu"), {})


def test_a_missing_condition_is_found(monkeypatch):
    monkeypatch.setattr(views, "_slice_bound", lambda index, size: size if concrete(index) > concrete(size) else index)
    inputs = [{"x0": Input((size,))} for size in (3, 4, 9)]
    with pytest.raises(Mismatch, match="type of output 0"):
        check(Program(inputs[0], ["v0 = x0[:6] * 2"], ["v0"], later=inputs[1:]), "interpreter")


def test_a_missing_error_is_found(monkeypatch):
    monkeypatch.setattr(Size, "__mod__", lambda *_: 0)  # so `glu` does not ask whether the size is even
    inputs = [{"x0": Input((size,))} for size in (4, 6, 9)]
    with pytest.raises(Mismatch, match="eager raises"):
        check(Program(inputs[0], ["v0 = F.glu(x0)"], ["v0"], later=inputs[1:]), "interpreter")


def test_a_bug_in_the_c_renderer_is_found(monkeypatch, unchecked):
    monkeypatch.setattr(LoopNest, "_identity", lambda self, reduction: self.literal(1, reduction.dtype))
    first_failure("c", 40)


def test_a_bug_in_the_triton_renderer_is_found(monkeypatch, unchecked):
    monkeypatch.setattr(TileWriter, "identity", lambda *_: "1")
    monkeypatch.setattr(triton_backend, "emulate", _EMULATE)  # without compiling each kernel too
    first_failure("triton", 40)


_SANITIZED = """
import random
from tests.fuzz import Input, Program, check
from tests.fuzz.generator import generate
from tgrad.kernels.c.expressions import ExpressionWriter

for seed in range(2):
    check(generate(random.Random(seed), most_steps=5), "c")
print("clean", flush=True)
address = ExpressionWriter.address
ExpressionWriter.address = lambda *args: f"({address(*args)} + 1)"
check(Program({"x0": Input((64,))}, ["v0 = x0 * 2"], ["v0"]), "c")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer")
def test_c_kernels_pass_address_sanitizer_and_an_overrun_does_not():
    environment = os.environ | campaign.sanitizer_environment()
    if not all(map(os.path.isabs, environment["LD_PRELOAD"].split())):
        pytest.skip("the C compiler has no AddressSanitizer")
    root = ROOT
    result = subprocess.run(
        [sys.executable, "-c", _SANITIZED], env=environment, cwd=root, capture_output=True, text=True
    )
    assert result.stdout == "clean\n", result.stderr
    assert "ERROR: AddressSanitizer" in result.stderr


def test_a_campaign_counts_its_programs():
    totals, failures = campaign.run(parse(["--programs", "3", "--steps", "3", "--calls", "2"]))
    assert (totals["programs"], totals["calls"], failures) == (3, 6, {})


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_the_comparison_is_tight(monkeypatch, dtype, error):
    exact = scalarise.constant
    monkeypatch.setattr(scalarise, "constant", lambda value, dtype: exact(value * (1 + error), dtype))
    with pytest.raises(Mismatch, match="output 0"):
        check(Program({"x0": Input((50,), dtype)}, ["v0 = x0.sin() * 3"], ["v0"]), "planner")


def test_rounding_does_not_trip_the_comparison(unchecked):
    lines = ["v0 = (x0 + 1000).softmax(0).sum(0) - 1", "v1 = v0 * 1e9", "v2 = v0 > 0"]
    program = Program({"x0": Input((130, 40), grad=True)}, lines, ["v1", "v2"])
    arguments = program.arguments()
    assert not torch.equal(tgrad.jit(program.function(), backend="c")(*arguments)[1], program.function()(*arguments)[1])
    check(program, "c")


_WEIGHTS = strategies.lists(strategies.sampled_from([-6, -1, 0, 1, 2, 3, 4, 6, 12]), min_size=3, max_size=3)
_RADICES = strategies.lists(strategies.integers(1, 6), min_size=3, max_size=3)


@seeded(150)
@given(_RADICES, strategies.lists(strategies.tuples(_WEIGHTS, strategies.integers(-9, 9), _RADICES), max_size=3))
def test_index_arithmetic_agrees_with_integers(sizes, rounds):
    axes = [Axis(size) for size in sizes]
    indices, points = [Index.of(axis) for axis in axes], list(itertools.product(*map(range, sizes)))
    numbers = points
    for weights, shift, (_, b, c) in rounds:
        indices = digits(weighted(indices, weights) + shift, [1, b, c])
        flats = [shift + sum(n * w for n, w in zip(number, weights, strict=True)) for number in numbers]
        numbers = [(flat // c // b, flat // c % b, flat % c) for flat in flats]
    for point, number in zip(points, numbers, strict=True):
        for index, expected in zip(indices, number, strict=True):
            assert (
                index.bounds[0] <= index_at(index, dict(zip(axes, point, strict=True))) == expected <= index.bounds[1]
            )
