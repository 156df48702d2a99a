"""The search for launch settings. Without a GPU, a stand-in for the clock says which candidate is the fastest."""

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.conftest import HAS_GPU
from tests.support import assert_like_eager, leaf
from tgrad.kernels import cache
from tgrad.kernels.triton import autotune
from tgrad.kernels.triton.backend import launches_of
from tgrad.kernels.triton.tiling import Device


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path))


@pytest.fixture
def timed(monkeypatch):
    """Lists the candidates that were timed. More warps are faster."""
    candidates = []
    monkeypatch.setattr(autotune, "seconds", lambda xs: candidates.append(xs) or 1 / xs[0].tiling.warps)
    return candidates


def tuned(rows, card="card", fn=torch.sin):
    report = tgrad.explain(fn, torch.empty(rows, 1024, device="meta"), target="sm_90")
    return autotune.tuned(report.kernels[0].launch.kernel, Device(), card, launches_of)


def test_the_fastest_wins_and_is_kept_for_like_sizes_on_that_card(timed):
    assert tuned(4096).threads == 512
    assert len({autotune.identity(launches) for launches in timed}) == len(timed) > 3
    timed.clear()
    assert tuned(6144).threads == 512
    assert not timed
    tuned(4096, "another card")
    assert timed


def test_a_damaged_result_is_found_again(timed):
    tuned(4096)
    (entry,) = cache.folder().glob("*.json")
    entry.write_text('{"threads": 3')
    assert tuned(4096).threads == 512


def test_small_kernels_are_not_timed(timed):
    assert tuned(8) == Device()
    assert not timed


def test_candidates_run_without_their_assertions(timed):
    assert tuned(4096, fn=lambda x: x.gather(1, x.long())) != Device()
    assert not any("device_assert" in launch.source for launches in timed for launch in launches)


def test_running_out_of_memory_leaves_the_defaults(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(autotune, "seconds", fail)
    assert tuned(4096) == Device()
    assert not list(cache.folder().glob("*.json"))


def test_a_tuned_function_is_still_eagers():
    def fn(x, w, target):
        return F.cross_entropy(x * w, target)

    args = (leaf(2048, 1024), leaf(1024), torch.randint(1024, (2048,)))
    assert_like_eager(fn, args, "auto", "cuda" if HAS_GPU else "cpu", autotune=True)
    assert bool(list(cache.folder().glob("*.json"))) == HAS_GPU
