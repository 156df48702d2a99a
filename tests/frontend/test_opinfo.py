"""A seeded slice of the OpInfo sweep. `make opinfo` runs all of it."""

import random

import pytest
import torch

from tgrad import ir
from tgrad.errors import Unsupported
from tgrad.frontend.lowerings import REAL

pytest.importorskip("expecttest", reason="PyTorch's OpInfo database imports it")
from tests import opinfo_sizes, opinfo_sweep
from tests.opinfo_sweep import DIFFERS, EAGER, FUSED, LIBRARY_CALLS, entries, listed_as_eager, sweep

SLICE = random.Random(0).sample(entries(), 16)
FOR_KERNELS = ["max.reduction_with_dim", "index_add"]


@pytest.mark.parametrize("op", SLICE, ids=lambda op: op.full_name)
def test_samples_agree_with_eager(op):
    verdict = sweep(op, samples=2, others=1, dtypes=("float32", "int64", "bfloat16", "complex64", "bool"))
    assert verdict.samples and verdict.outcome != DIFFERS, str(verdict)
    assert not verdict.fallbacks or op.full_name in listed_as_eager()


@pytest.mark.parametrize("name", ["narrow", "index_put", "var", "nn.functional.max_pool2d", "addmm", "sort"])
def test_samples_agree_with_eager_at_other_sizes(name):
    verdict = opinfo_sizes.sweep(*entries([name]), samples=2)
    assert verdict.calls >= 5 and verdict.differences == []


def test_every_entry_compiles_unless_the_page_says_otherwise():
    """Traces one sample of each. The slice above, and `make opinfo`, also run and compare."""
    causes = {op.full_name: opinfo_sweep.fallback_of(op) for op in entries() if op.full_name not in listed_as_eager()}
    assert len(causes) > 600
    assert {name: cause for name, cause in causes.items() if cause} == {}


def test_an_entry_that_starts_to_fall_back_is_caught(monkeypatch):
    def refuse(site, x):
        raise Unsupported("it is refused")

    monkeypatch.setitem(REAL, torch.ops.aten.sin.default, refuse)
    (op,) = entries(["sin"])
    assert opinfo_sweep.fallback_of(op) == "it is refused"
    with pytest.raises(AssertionError):
        test_samples_agree_with_eager(op)


@pytest.mark.parametrize("name", FOR_KERNELS)
def test_samples_fuse_on_each_back_end(name, backend, device):
    (op,) = entries([name])
    verdict = sweep(op, backend=backend, device=device.type, dtypes=["float32"], samples=1, variants=False)
    assert verdict.outcome == FUSED, str(verdict)


@pytest.mark.parametrize(
    ("name", "outcome"), [("sin", FUSED), ("mm", LIBRARY_CALLS), ("linalg.eig", LIBRARY_CALLS), ("to_sparse", EAGER)]
)
def test_outcomes_are_told_apart(name, outcome):
    assert sweep(*entries([name]), dtypes=["float32"], samples=3).outcome == outcome


@pytest.mark.parametrize(
    "wrong",
    [lambda site, x: x * 1.001, lambda site, x: ir.stop_gradient(x * 0.5) + x * 0.5],
    ids=["value", "gradient"],
)
def test_a_wrong_lowering_is_caught(wrong, monkeypatch):
    monkeypatch.setitem(REAL, torch.ops.aten.clone.default, wrong)
    assert sweep(*entries(["clone"]), dtypes=["float32"], samples=3).outcome == DIFFERS


def test_the_page_lists_each_entry_under_its_outcome(tmp_path):
    path = tmp_path / "operators.md"
    options = ["--names", "sin", "mm", "--dtypes", "float32", "--samples", "2", "--page", str(path)]
    assert opinfo_sweep.main(options) == 0
    _, fused, with_calls = path.read_text().split("\n## ")
    assert "\nsin\n" in fused and "\nmm\n" in with_calls
