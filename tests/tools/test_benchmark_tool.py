"""`tgrad.benchmark`, on a clock that the tests control."""

import copy
import json

import pytest
import torch
from torch import nn

import tgrad
from tests.support import leaf, moved
from tgrad.tools.benchmark.clocks import DeviceClock, HostClock


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for clock in (HostClock, DeviceClock):
        monkeypatch.setattr(clock, "round_seconds", 0)


def benchmark(fn, inputs, **options):
    return tgrad.benchmark(fn, inputs, **{"against": ["eager"], "backend": "interpreter", "rounds": 2} | options)


def chain(x, weight):
    return (x * weight).sin().cos().exp()


def test_figures_come_from_rounds_taken_in_turns(monkeypatch):
    turns, noise = [], {}

    def seconds(clock, run, calls=1):
        key = (run.__self__.row.contender, run.__name__)
        turns.append(key)
        base = {"eager": 4e-3, "tgrad": 1e-3}[key[0]] * (3 if key[1] == "step" else 1)
        return base * next(noise.setdefault(key, iter([1, 0.9, 1.1, 1, 50, 0.8])))

    monkeypatch.setattr(HostClock, "seconds", seconds)
    result = benchmark(chain, (leaf(4, 4), leaf(4)), rounds=5)
    ours = result["tgrad"]
    assert (ours.forward.median, ours.backward, ours.speedup) == pytest.approx((1e-3, 2e-3, 4))
    assert (ours.step.low, ours.step.median, ours.step.high) == pytest.approx((2.7e-3, 3e-3, 3.3e-3))
    assert all(len(set(turns[start : start + 4])) == 4 for start in range(0, 24, 4))
    assert "3.00 ms ±10%" in str(result) and "4.00x" in result._repr_html_()


@pytest.mark.parametrize("backend", ["c", *["triton"] * torch.cuda.is_available()])
def test_peak_memory(backend, device):
    x, weight = moved((leaf(64, 256), torch.randn(256)), device)
    result = benchmark(chain, (x, weight), backend=backend)
    assert result["tgrad"].peak_bytes == 2 * x.nbytes  # the output and the gradient
    assert result["eager"].peak_bytes >= 4 * x.nbytes


def test_a_sweep_with_its_plot_and_json(tmp_path):
    result = benchmark(chain, (leaf(8, 8), leaf(8)), sizes=[2, 64])  # the weight has the batch's size by chance
    assert result["eager", 64].peak_bytes > 8 * result["eager", 2].peak_bytes
    result.save(tmp_path / "times.json")
    rows = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert [(row["size"], row["contender"]) for row in rows] == [(n, x) for n in (2, 64) for x in ("eager", "tgrad")]
    assert rows[1]["step"]["median"] == result["tgrad", 2].step.median
    figure = result.plot(tmp_path / "times.svg")
    assert [list(line.get_xdata()) for line in figure.axes[1].lines] == [[2, 64]] * 2
    assert "<svg" in (tmp_path / "times.svg").read_text()


def test_a_sweep_of_another_dimension_without_gradients():
    result = benchmark(lambda x: x.sin(), lambda size: torch.ones(2, size), sizes=[4, 8])
    assert [row.peak_bytes for row in result.rows if row.contender == "eager"] == [32, 64]
    assert result["tgrad", 4].backward is None


def test_a_module_is_left_as_it_was():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), leaf(3, 4)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert len(benchmark(model, x).plot().axes[0].patches) == 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and x.grad is None and model[0].weight.grad is None


def test_torch_compile_is_a_rival_whose_failure_is_reported(monkeypatch):
    def compile_small(fn, *, dynamic):
        return lambda x: fn(x) if len(x) < 3 else 1 / 0

    monkeypatch.setattr(torch, "compile", compile_small)
    result = tgrad.benchmark(lambda x: x.sin(), leaf(2), backend="interpreter", sizes=[2, 3], rounds=2)
    assert result["torch.compile", 2].speedup and result["torch.compile", 3].step is None
    assert "torch.compile failed: ZeroDivisionError" in str(result)


def test_it_never_times_an_eager_fallback(monkeypatch):
    with pytest.raises(tgrad.NotCompilable, match="numpy"):
        benchmark(lambda x: x * x.numpy().sum(), torch.ones(2))
    monkeypatch.setenv("TGRAD_DISABLE", "1")
    with pytest.raises(tgrad.NotCompilable, match="TGRAD_DISABLE"):
        benchmark(lambda x: x.sin(), torch.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": ["jax"]}, "`against` takes"),
        ({"rounds": 1}, "at least 2 rounds"),
        ({"rounds": float("nan")}, "at least 2 rounds"),
        ({"sizes": []}, "positive numbers"),
        ({"sizes": [2.5]}, "positive numbers"),
        ({"sizes": [4]}, "no leading dimension to sweep"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        benchmark(lambda x: x.view(2, 3).sin(), torch.ones(6), **options)
