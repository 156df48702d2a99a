"""The race. Its GPU path runs here against stand-ins for CUDA's events, graphs and profiler."""

import contextlib
import copy
import json
import math
import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tgrad
from benchmarks import attention, liger, measure, race, report, timing
from benchmarks.measure import Result, Row, Settings
from benchmarks.problem import Problem, WrongResult, step
from benchmarks.workers import Crash, Worker
from benchmarks.workloads import WORKLOADS

SETTINGS = Settings(scale=64, rounds=2, default_malloc=True)


def row_of(workload, *contenders, dtype="float32"):
    return Row(workload, dtype, results={who: Result() for who in contenders})


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    for clock in (timing.CpuClock, timing.GpuClock):
        monkeypatch.setattr(clock, "round_seconds", 0)
        monkeypatch.setattr(clock, "copy_bytes", 1024)
    monkeypatch.setattr(measure, "warm_up", lambda settings, who: None)


def replace_jit(monkeypatch, wrap):
    monkeypatch.setattr(tgrad, "jit", lambda fn, *, strict, backend: wrap(fn), raising=False)


# Checking


@pytest.mark.parametrize("workload", WORKLOADS)
def test_eager_passes_its_own_check(workload):
    problem = Problem.of(workload, 64, "cpu", torch.float32)
    assert problem.check(step(problem.fn, problem.args, problem.seeds)) < 1e-4


@pytest.mark.parametrize(("dtype", "small", "large"), [(torch.float32, 1e-4, 2e-3), (torch.bfloat16, 4e-3, 5e-2)])
def test_one_wrong_gradient_fails_the_check(dtype, small, large):
    problem = Problem.of("rms_norm", 64, "cpu", dtype)
    out, dx, dw = step(problem.fn, problem.args, problem.seeds)
    assert problem.check((out, dx, dw * (1 + small))) < large
    for wrong in (dw * (1 + large), dw * math.nan, dw[None]):
        with pytest.raises(WrongResult):
            problem.check((out, dx, wrong))


@pytest.mark.parametrize(
    ("workload", "large_tensors", "small_bytes"),
    [
        ("swiglu", 8, 0),
        ("rms_norm", 5, 3 * 4096 * 4),
        ("add_layer_norm", 7, 5 * 768 * 4),  # both summands have one gradient, and none depends on the bias
        ("rope", 4, 4 * 2048 * 128 * 4),  # linear, so backward does not read its input
        ("cross_entropy", 3, 2 * 8 * 8 + 2 * 4),
    ],
)
def test_least_bytes(workload, large_tensors, small_bytes):
    problem = Problem.of(workload, 64, "cpu", torch.float32)
    assert problem.least_bytes() == large_tensors * problem.args[0].nbytes + small_bytes


# Racing


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [(lambda fn: 1 / 0, "ZeroDivisionError"), (lambda fn: lambda *args: fn(*args) * 1.01, "relative error 1.0e-02")],
)
def test_a_failing_contender_is_not_timed_and_the_rest_are(monkeypatch, wrap, reason):
    replace_jit(monkeypatch, wrap)
    results = measure.race(SETTINGS, row_of("small_chain", "tgrad", "eager")).results
    assert reason in results["tgrad"].failed and results["tgrad"].step is None
    assert results["eager"].step > 0 and results["eager"].first > 0


def test_a_contender_may_overwrite_its_inputs(monkeypatch):
    def overwriting(fn):
        def call(x, b):
            out = fn(x.clone(), b)
            x.detach().zero_()
            return out

        return call

    replace_jit(monkeypatch, overwriting)
    assert measure.race(SETTINGS, row_of("small_chain", "tgrad", "eager")).standing() == ["tgrad", "eager"]


def test_torch_compile_is_given_the_whole_step_of_a_higher_order_workload(monkeypatch):
    given = []
    monkeypatch.setattr(torch, "compile", lambda fn, dynamic: given.append(fn) or fn)
    assert measure.race(SETTINGS, row_of("burgers_pinn", "compile")).results["compile"].error < 1e-4
    assert isinstance(given[0], torch.fx.GraphModule)


@pytest.mark.parametrize("workload", liger.VERSIONS)
def test_liger_versions_compute_their_workloads(workload):
    def capped_cross_entropy(x, target, *, label_smoothing, softcap):
        return F.cross_entropy(softcap * torch.tanh(x / softcap), target, label_smoothing=label_smoothing)

    stand_in = SimpleNamespace(
        liger_swiglu=lambda a, b: F.silu(a) * b,
        liger_rms_norm=lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        liger_layer_norm=lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
        liger_softmax=lambda x: x.softmax(-1),
        liger_group_norm=lambda x, w, b, channels, groups, eps: F.group_norm(x, groups, w, b, eps),
        liger_cross_entropy=capped_cross_entropy,
        liger_fused_linear_cross_entropy=lambda x, w, target: F.cross_entropy(x @ w.T, target),
    )
    fn, args = WORKLOADS[workload](64)
    torch.testing.assert_close(liger.VERSIONS[workload](stand_in, *args), fn(*args), rtol=1e-4, atol=1e-4)


# Worker processes


@pytest.mark.parametrize(
    ("accident", "reason"),
    [("import os; os._exit(3)", "exit code 3"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_worker_names_the_culprit_and_starts_again(accident, reason):
    worker = Worker(patience=300)
    try:
        first = worker.call(os.getpid)
        with pytest.raises(Crash, match=reason) as crash:
            worker.call(exec, f"from benchmarks.workers import announce; announce('liger'); {accident}")
        assert crash.value.culprit == "liger"
        assert worker.call(os.getpid) not in (first, os.getpid())
    finally:
        worker.stop()


def test_a_worker_that_hangs_is_stopped():
    with pytest.raises(Crash, match="no progress"):
        Worker(patience=0.1).call(exec, "import threading; threading.Event().wait()")


def test_a_row_is_raced_again_without_the_contender_that_crashed():
    def call(job, settings, row):
        if "liger" in row.standing():
            raise Crash("illegal memory access", "liger")
        return job(settings, row)

    row = race.race(row_of("small_chain", "eager", "liger"), SETTINGS, SimpleNamespace(call=call))
    assert row.results["liger"].failed == "illegal memory access"
    assert row.results["eager"].step > 0


# The command


def test_the_command_from_end_to_end(tmp_path, capsys):
    path = tmp_path / "race.json"
    assert race.main(["small", "--without=compile", "--without=tgrad", "--rounds=1", f"--json={path}"]) == 0
    saved = json.loads(path.read_text())
    (row,) = saved["rows"]
    assert (row["workload"], row["dtype"], list(row["results"])) == ("small_chain", "float32", ["eager"])
    assert row["results"]["eager"]["step"] > 0 and saved["copy_bandwidth"] > 0
    printed = capsys.readouterr().out
    assert "| small | float32 | step | 1.00x (1/1) |" in printed and f"torch {torch.__version__}" in printed


@pytest.mark.parametrize(
    ("argument", "message"),
    [("softmax", "choose from fused"), ("--device=tpu", "choose from cpu"), ("--rounds=0", "at least 1")],
)
def test_bad_arguments(argument, message, capsys):
    with pytest.raises(SystemExit):
        race.parse([argument])
    assert message in capsys.readouterr().err


def test_means_are_taken_against_the_faster_baseline():
    def row(workload, **times):
        return Row(workload, "float32", 10**6, {who: Result(step=seconds) for who, seconds in times.items()})

    rows = [
        row("swiglu", eager=4e-3, compile=2e-3, tgrad=1e-3),
        row("rope", eager=8e-3, compile=9e-3, tgrad=1e-3),
        row("rms_norm", eager=1e-3, compile=1e-3),
    ]
    rows[2].results["tgrad"] = Result(failed="no lowering")
    text = report.markdown(rows, {"hardware": "abacus", "versions": {}, "copy_bandwidth": 2e9})
    assert "| swiglu | float32 | 4.000 (12%) | 2.000 (25%) | 1.000 (50%) | 2.00x |" in text
    assert "| fused | float32 | step | 0.79x (3/3) | 0.96x (3/3) | 4.00x (2/3) |" in text
    assert "- tgrad failed on rms_norm in float32: no lowering" in text


# The GPU path


class FakeGpu:
    """Stands in for `torch.cuda`. An eviction takes 100 ms, a replay 2 ms, and a profiled step 3 ms."""

    def __init__(self):
        self.now = self.evictions = self.steps = 0
        self.cold = self.capturing = False
        self.sync_mode = "default"

    def evict(self, value):
        self.now, self.cold, self.evictions = self.now + 100, True, self.evictions + 1

    def replay(self):
        self.now, self.cold = self.now + (2 if self.cold else 1), False

    def Event(self, *, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: max(end.at - event.at, 1e-3))
        event.record = lambda: setattr(event, "at", self.now)
        return event

    @contextlib.contextmanager
    def graph(self, graph, *, stream):
        self.capturing = True
        try:
            yield
        finally:
            self.capturing = False

    @contextlib.contextmanager
    def profile(self, *, activities):
        def event(name, microseconds, device_type=torch.autograd.DeviceType.CUDA):
            span = SimpleNamespace(elapsed_us=lambda: microseconds)
            return SimpleNamespace(name=name, time_range=span, device_type=device_type, is_user_annotation=False)

        self.evictions = self.steps = 0
        launch = event("cudaLaunchKernel", 7, torch.autograd.DeviceType.CPU)
        yield SimpleNamespace(
            events=lambda: [event("fill", 1e5)] * self.evictions + [event("kernel", 3e3), launch] * self.steps
        )


@pytest.fixture
def gpu(monkeypatch):
    """Runs the whole command in this process, with a GPU clock whose tensors stay on the CPU."""
    gpu = FakeGpu()
    cuda = {
        "Event": gpu.Event,
        "graph": gpu.graph,
        "CUDAGraph": lambda: SimpleNamespace(replay=gpu.replay),
        "Stream": object,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_mode", mode),
        "device_count": lambda: 1,
        "get_device_name": lambda device: "Fake GPU",
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=64),
        **dict.fromkeys(("set_device", "set_stream", "synchronize"), lambda *args: None),
    }
    for name, fake in cuda.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(timing, "profile", gpu.profile)
    clock = timing.GpuClock("cpu")
    clock.ballast = SimpleNamespace(fill_=gpu.evict)
    monkeypatch.setattr(measure, "_clock", lambda settings: clock)
    monkeypatch.setattr(Worker, "call", lambda worker, job, *args: job(*copy.deepcopy(args)))
    return gpu


@pytest.mark.parametrize("obstacle", [None, "host sync", "capture error"])
def test_the_gpu_path(gpu, obstacle, monkeypatch, tmp_path, capsys):
    def wrap(fn):
        def call(*args):
            if obstacle == "host sync" and gpu.sync_mode == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            if obstacle and gpu.capturing:
                raise RuntimeError("operation not permitted when stream is capturing")
            gpu.now, gpu.steps = gpu.now + 5, gpu.steps + 1
            return fn(*args)

        return call

    replace_jit(monkeypatch, wrap)
    path = tmp_path / "race.json"
    assert race.main(["small", "--device=cuda", "--without=compile", "--prepare=1", f"--json={path}"]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["dtype"] for row in rows] == ["float32", "bfloat16"]
    for row in rows:
        eager, ours = row["results"]["eager"], row["results"]["tgrad"]
        assert (eager["device"], eager["device_by"], ours["step"]) == (2e-3, "graph", 5e-3)
        assert ours["device"] == pytest.approx(3e-3 if obstacle else 2e-3)
        assert bool(ours["capture_failed"]) == (obstacle == "capture error")
    assert gpu.sync_mode == "default"
    printed = capsys.readouterr().out
    assert "Fake GPU" in printed and ("3.000†" in printed) == bool(obstacle)


def test_attention_also_races_torchs_own_kernels(gpu):
    on_cpu, on_gpu = (race.empty_rows(race.parse([f"--device={x}", "causal_attention"]))[0] for x in ("cpu", "cuda"))
    assert [*on_cpu.results] == ["eager", "compile", "fused", "tgrad"]
    assert [*on_gpu.results] == ["eager", "compile", "fused", "flex", "tgrad"]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("who", "workload"), [(who, x) for who, own in attention.VERSIONS.items() for x in own])
def test_attention_versions_compute_their_workloads(who, workload, monkeypatch):
    monkeypatch.setattr(attention, "_flex", lambda: attention.flex_attention)
    fn, args = WORKLOADS[workload](16)
    args = [x.detach() for x in args]
    torch.testing.assert_close(attention.VERSIONS[who][workload](*args), fn(*args))


def test_who_races_what_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(liger, "installed", lambda: True)
    rows = race.empty_rows(race.parse(["--device=cuda", "swiglu", "complex_rope"]))
    assert [(row.workload, row.dtype, "liger" in row.results) for row in rows] == [
        ("swiglu", "float32", True),
        ("swiglu", "bfloat16", True),
        ("complex_rope", "float32", False),
    ]
