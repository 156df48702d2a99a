"""The search for launch settings. Without a GPU, a stand-in for the clock says which candidate is the fastest."""

import contextlib
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from triton.runtime.jit import JITFunction

import tgrad
from tests.conftest import HAS_GPU
from tests.runtime.test_devices import pretend_gpu
from tests.support import assert_like_eager, leaf
from tgrad.kernels import cache
from tgrad.kernels.triton import autotune, backend, requirements
from tgrad.kernels.triton.backend import TritonRenderer
from tgrad.kernels.triton.tiling import Device
from tgrad.kernels.triton.without_gpu import emulation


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
    return autotune.tuned(report.kernels[0].launch.kernel, Device(), card)


def test_the_fastest_wins_and_is_kept_for_like_sizes_on_that_card(timed):
    assert tuned(4096).threads == 512
    assert len({autotune.fingerprint(launches) for launches in timed}) == len(timed) > 3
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


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """Tuning as on a GPU, but kernels are emulated, and the clock says that more warps are faster.

    Lists the warps of each launch: those that were timed, and those of the calls.
    """
    seen = SimpleNamespace(timed=[], called=[])
    emulate, for_device, launch = backend.emulate, TritonRenderer.for_device, emulation._launch

    def clock(run, **options):
        before = len(seen.timed)
        with emulation.interpreting(), mock.patch.object(JITFunction, "run", timed_launch):
            run()
        return 1 / seen.timed[before]

    def timed_launch(*args, **options):
        seen.timed.append(options["num_warps"])
        launch(*args, **options)

    def called(run, *args, **options):
        seen.called.append(options["num_warps"])
        emulate(run, *args, **options)

    def renderer(device, autotune):
        return replace(for_device(torch.device("cuda", 0), autotune), emulated=True)

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(requirements, "check_driver", lambda: None)
    monkeypatch.setattr(TritonRenderer, "for_device", renderer)
    monkeypatch.setattr(backend, "emulate", called)
    monkeypatch.setattr("triton.testing.do_bench", clock)
    monkeypatch.setattr(autotune, "_FEWEST_BYTES", 1 << 14)  # so that emulation is quick
    return seen


def loss(x, w, target):
    return F.cross_entropy(x * w, target)


def test_a_function_is_tuned_once_and_runs_the_winners(stand_in_gpu):
    seen, args = stand_in_gpu, (leaf(32, 256), leaf(256), torch.randint(256, (32,)))
    assert_like_eager(loss, args, "triton")
    untuned, seen.called[:] = seen.called[:], []
    assert not seen.timed

    assert_like_eager(loss, args, "triton", autotune=True)
    winners, seen.called[:] = seen.called[:], []
    assert len(list(cache.folder().glob("*.json"))) >= 2  # a kernel of each pass
    assert max(winners) == max(seen.timed) > max(untuned)

    seen.timed.clear()
    assert_like_eager(loss, args, "triton", autotune=True)
    assert (seen.timed, seen.called) == ([], winners)


def test_nothing_is_timed_while_a_graph_is_captured(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # or a real GPU would forbid the tracing too
    assert_like_eager(torch.sin, (torch.randn(32, 256),), "triton", autotune=True)
    assert stand_in_gpu.called
    assert not stand_in_gpu.timed


def test_tuning_needs_no_metadata_under_tritons_own_name(timed, monkeypatch):
    """ROCm's torch brings Triton in a distribution of another name."""
    monkeypatch.setattr("importlib.metadata.version", mock.Mock(side_effect=PackageNotFoundError))
    assert tuned(4096).threads == 512


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_function_is_tuned_by_the_real_clock():
    args = (leaf(2048, 1024), leaf(1024), torch.randint(1024, (2048,)))
    assert_like_eager(loss, args, "auto", "cuda", autotune=True)
    assert list(cache.folder().glob("*.json"))
