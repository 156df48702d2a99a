"""Direct launches against ordinary ones, both through Triton's real C launcher, as the driver sees them.

The stand-in driver takes over its process, so test_direct_launch.py runs this file in one of its own.
"""

import contextlib
import functools
import inspect
import logging
import textwrap
import threading
from unittest import mock

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

import tgrad
from benchmarks.stand_in_driver import DriverAlreadyLoaded, StandInDriver
from tgrad.kernels.triton.backend import TritonRenderer
from tgrad.kernels.triton.expressions import HEADER
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.private import direct_launch
from tgrad.runtime import comparison

# The sum across warps needs shared memory.
SOURCE = f"""{HEADER}
@triton.jit
def scaled_sum(x_ptr, out_ptr, single, double: tl.float64, count, wide):
    x = tl.load(x_ptr + tl.arange(0, 1024))
    tl.store(out_ptr + tl.program_id(0), tl.sum(x, 0) * single * double + count + wide)
"""
GRID, SCALARS, OPTIONS = 7, (0.1, 0.1, 48, 2**40 + 1), {"num_warps": 8, "enable_fp_fusion": False}
SCRATCH = "PP"  # Triton adds two pointers to every kernel
LAYOUT = "PPfdiq" + SCRATCH


@pytest.fixture(scope="module", params=["cuda", "hip"])
def installed(request):
    try:
        return StandInDriver(request.param)
    except DriverAlreadyLoaded as error:
        pytest.skip(str(error))


@pytest.fixture
def driver(installed):
    with mock.patch.multiple(installed, device=installed.device, stream=0):
        yield installed


class Subject:
    """A kernel, and tgrad's launch of it."""

    def __init__(self, driver, scalars=SCALARS, layout=LAYOUT):
        self.driver, self.grid, self.scalars, self.layout = driver, GRID, scalars, layout
        self.function = load(SOURCE)["scaled_sum"]
        self._launch = direct_launch.bound_launch(self.function, 2, list(map(type, scalars)), OPTIONS)

    def launch(self, *tensors):
        self._launch(*tensors, self.grid, *self.scalars)

    def check(self, *tensors, direct):
        """Asserts that the driver gets one launch, the same as an ordinary one, and that it came the expected way."""
        with self.driver.recording(self.layout) as records:
            with ordinary_launches() as grids:
                self.launch(*tensors)
            self.function[(self.grid,)](*tensors, *self.scalars, **OPTIONS)
        ours, ordinary = records
        assert ours == ordinary
        assert grids.count((self.grid,)) == (0 if direct else 1)
        return ours


@contextlib.contextmanager
def ordinary_launches():
    grids, run = [], JITFunction.run

    def counted(*args, grid, **keywords):
        grids.append(grid)
        return run(*args, grid=grid, **keywords)

    with mock.patch.object(JITFunction, "run", counted):
        yield grids


def tensors(*offsets):
    return [torch.empty(1040)[offset:] for offset in offsets or (0, 0)]


@pytest.fixture
def warm(driver):
    subject = Subject(driver)
    subject.check(*tensors(), direct=False)
    return subject


def test_the_driver_gets_every_argument(warm):
    x, out = tensors()
    record = warm.check(x, out, direct=True)
    assert (record.grid, record.block) == ((GRID, 1, 1), (8 * warm.driver.renderer.device.warp_size, 1, 1))
    assert record.shared_bytes > 0
    assert record.parameters == (x.data_ptr(), out.data_ptr(), torch.tensor(0.1).item(), 0.1, 48, 2**40 + 1, 0, 0)


@pytest.mark.parametrize(
    ("scalars", "layout"), [((-2.5, 1e300, 1, -(2**31) - 1), "PPfdq"), ((1.0, -0.0, -7, 1), "PPfdi")]
)
def test_scalars_that_triton_compiles_in_or_widens(driver, scalars, layout):
    subject = Subject(driver, scalars, layout + SCRATCH)
    subject.check(*tensors(), direct=False)
    record = subject.check(*tensors(), direct=True)
    assert record.parameters[2:-2] == tuple(x for x in scalars if x != 1 or isinstance(x, float))


def test_the_grid_and_the_scalars_may_change_from_call_to_call(warm):
    warm.grid, warm.scalars = 9, (0.25, -3.0, 64, 2**41 + 3)
    record = warm.check(*tensors(), direct=True)
    assert (record.grid, record.parameters[2:-2]) == ((9, 1, 1), warm.scalars)


def test_each_class_of_integer_keeps_a_binary_of_its_own(warm):
    functions = {warm.check(*tensors(), direct=True).function}
    for direct, counts in [(False, (49, 1, 2**31)), (True, (7, 1, 2**33))]:
        for count, layout in zip(counts, ("PPfdiq", "PPfdq", "PPfdqq"), strict=True):
            warm.scalars, warm.layout = (0.1, 0.1, count, SCALARS[-1]), layout + SCRATCH
            functions.add(warm.check(*tensors(), direct=direct).function)
    assert len(functions) == 4


def test_each_call_uses_the_current_stream(warm):
    for stream in (0x7F00_0000_1000, 0, 0x7F00_0000_2000):
        warm.driver.stream = stream
        assert warm.check(*tensors(), direct=True).stream == stream


@pytest.mark.parametrize("offsets", [(1, 0), (0, 2)])
def test_a_misaligned_tensor_gets_a_binary_of_its_own(warm, offsets):
    misaligned = warm.check(*tensors(*offsets), direct=False)
    assert warm.check(*tensors(4, 8), direct=True).function != misaligned.function


def test_a_misaligned_comparison_is_not_kept(driver):
    subject = Subject(driver)
    for offset, direct in [(1, False), (0, False), (0, True), (1, False)]:
        subject.check(*tensors(offset, 0), direct=direct)


def test_a_view_of_a_large_storage_gets_a_binary_of_its_own_on_rocm(warm):
    is_nvidia, out = warm.driver.renderer.device.is_nvidia, torch.empty(GRID)
    small = warm.check(torch.empty(2**29 - 1)[:1024], out, direct=True)  # the pages are never touched
    large = warm.check(torch.empty(2**29)[:1024], out, direct=is_nvidia)
    assert (large.function == small.function) == is_nvidia


def on_device(index, tensor):
    tensor.get_device = lambda: index
    return tensor


def test_another_gpu_gets_a_binary_of_its_own(warm):
    first_device, first = warm.driver.device, warm.check(*tensors(), direct=True)
    warm.driver.device = 1
    assert warm.check(*(on_device(1, x) for x in tensors()), direct=False).function != first.function
    warm.driver.device = first_device
    warm.check(*tensors(), direct=True)


@pytest.mark.parametrize("position", [0, 1])
def test_a_tensor_that_is_not_on_the_gpu_is_refused_as_ever(driver, position):
    driver.device = 0
    subject, args = Subject(driver), [on_device(0, x) for x in tensors()]
    subject.check(*args, direct=False)
    subject.check(*args, direct=True)
    args[position] = torch.empty(1024)
    with driver.refusing_pointers(), driver.recording("") as records, pytest.raises(ValueError, match="cpu tensor"):
        subject.launch(*args)
    assert not records


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("chained", [True, False])
def test_a_profilers_hook_sees_every_launch_once(warm, name, chained):
    seen, chain = [], getattr(triton.knobs.runtime, name)
    in_chain = mock.patch.object(chain, "calls", [seen.append])
    in_place_of_chain = mock.patch.object(triton.knobs.runtime, name, seen.append)
    with in_chain if chained else in_place_of_chain:
        warm.launch(*tensors())
        Subject(warm.driver).launch(*tensors())
    assert [x.get()["name"] for x in seen] == ["scaled_sum"] * 2
    warm.check(*tensors(), direct=True)


def test_debug_mode_gets_its_own_binary(warm):
    with mock.patch.object(triton.knobs.runtime, "debug", True):
        debug = warm.check(*tensors(), direct=False)
    assert warm.check(*tensors(), direct=True).function != debug.function


def test_instrumentation_gets_its_own_binary(warm):
    with mock.patch.object(triton.knobs.compilation, "instrumentation_mode", "default"):
        instrumented = warm.check(*tensors(), direct=False)
    assert warm.check(*tensors(), direct=True).function != instrumented.function


def test_a_first_launch_that_fails_decides_nothing(driver):
    subject = Subject(driver)
    with driver.refusing_pointers(), pytest.raises(ValueError, match="cpu tensor"):
        subject.launch(*tensors())
    subject.check(*tensors(), direct=False)
    subject.check(*tensors(), direct=True)


def test_threads_that_race_for_the_first_launch_each_launch_once(driver):
    subject, args, start = Subject(driver), tensors(), threading.Barrier(4)
    subject.function[(GRID,)](*args, *SCALARS, **OPTIONS)

    def launch_many():
        start.wait()
        for _ in range(25):
            subject.launch(*args)

    threads = [threading.Thread(target=launch_many) for _ in range(4)]
    with driver.recording(LAYOUT) as records:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert records == [subject.check(*args, direct=True)] * 100


# Changes that a release of Triton might make. Each is given a monkeypatch.


def change_arguments(monkeypatch, changed, restored):
    """`JITFunction.run` passes `changed(args)`, and the launcher expects that."""
    driver = triton.runtime.driver.active
    old_launcher = driver.launcher_cls

    def launcher(*build):
        launch = old_launcher(*build)
        return lambda *args: launch(*restored(args))

    source = textwrap.dedent(inspect.getsource(JITFunction.run))
    assert source.count("kernel.run(") == 1
    scope = {**JITFunction.run.__globals__, "call": lambda launch, *args: launch(*changed(args))}
    exec(source.replace("kernel.run(", "call(kernel.run, "), scope)
    monkeypatch.setattr(JITFunction, "run", scope["run"])
    monkeypatch.setattr(driver, "launcher_cls", launcher)


def an_extra_argument(monkeypatch):
    change_arguments(monkeypatch, lambda args: (*args[:9], None, *args[9:]), lambda args: (*args[:9], *args[10:]))


def stream_and_function_swapped(monkeypatch):
    def swapped(args):
        return (*args[:3], args[4], args[3], *args[5:])

    change_arguments(monkeypatch, swapped, swapped)


def grid_reversed(monkeypatch):
    def reversed_grid(args):
        return (*args[2::-1], *args[3:])

    change_arguments(monkeypatch, reversed_grid, reversed_grid)


def addresses_refused(monkeypatch):
    change_arguments(monkeypatch, tuple, lambda args: (*args[:9], args[9].detach(), *args[10:]))


def hooks_required(monkeypatch):
    def calling_hooks(args):
        args[7](args[6])
        return args

    change_arguments(monkeypatch, tuple, calling_hooks)


def launcher_kept_elsewhere(monkeypatch):
    kernel_class = triton.compiler.CompiledKernel
    old_run = kernel_class.run.fget

    def run(kernel):
        return vars(kernel).setdefault("launcher", old_run(kernel))

    monkeypatch.setattr(kernel_class, "run", property(run))


def launcher_wrapped(monkeypatch):
    kernel_class = triton.compiler.CompiledKernel
    old_run = kernel_class.run.fget
    monkeypatch.setattr(kernel_class, "run", property(lambda kernel: functools.partial(old_run(kernel))))


def a_new_assumption(monkeypatch):
    backend = type(triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()))
    monkeypatch.setattr(backend, "parse_attr", staticmethod(lambda _: [["tt.divisibility", 32]]))


def nothing_returned(monkeypatch):
    run = JITFunction.run

    def run_only(*args, **keywords):
        run(*args, **keywords)

    monkeypatch.setattr(JITFunction, "run", run_only)


def a_setting_removed(monkeypatch):
    monkeypatch.setattr(direct_launch, "triton", mock.Mock(wraps=triton, knobs=object(), __version__="9.9"))


def an_unknown_backend(monkeypatch):
    monkeypatch.setattr(direct_launch, "_TESTED_ATTRIBUTES", {})


REASONS = {
    an_extra_argument: "takes other arguments",
    stream_and_function_swapped: "takes other arguments",
    grid_reversed: "takes other arguments",
    addresses_refused: "no attribute 'detach'",
    hooks_required: "not callable",
    launcher_kept_elsewhere: "calls the launcher 0 times",
    launcher_wrapped: "not the launcher itself",
    a_new_assumption: "specialised on",
    nothing_returned: "no attribute 'src'",
    a_setting_removed: "no attribute 'runtime'",
    an_unknown_backend: "KeyError",
}


@pytest.mark.parametrize("change", REASONS)
def test_a_changed_triton_is_found_out_once_and_launched_the_ordinary_way(driver, change, monkeypatch, caplog):
    change(monkeypatch)
    driver.stream = 0x7F00_0000_1000
    with caplog.at_level(logging.INFO, "tgrad"):
        subject = Subject(driver)
        for _ in range(3):
            record = subject.check(*tensors(), direct=False)
            assert (record.grid, record.stream) == ((GRID, 1, 1), driver.stream)
    (message,) = caplog.messages
    assert REASONS[change] in message


def test_a_jitted_function_launches_directly_forward_and_backward(driver, monkeypatch):
    monkeypatch.setattr(TritonRenderer, "for_device", lambda *_: driver.renderer)
    monkeypatch.setattr(comparison, "_wrong_elements", lambda *_: 0)  # the stand-in driver computes nothing
    jitted = tgrad.jit(lambda x, w: (x * w).softmax(1), backend="triton", strict=True)
    x, w = torch.randn(64, 256, requires_grad=True), torch.randn(256, requires_grad=True)

    def step():
        with driver.recording("") as records, ordinary_launches() as grids:
            torch.autograd.grad(jitted(x, w), (x, w), torch.ones(64, 256))
        return records, grids

    step()  # traces
    first, _ = step()
    later, grids = step()
    assert later == first
    assert len(later) >= 2
    assert not grids
    assert tgrad.stats(jitted).eager_calls == 0


def test_a_symbolic_plan_launches_directly_at_new_sizes_and_numbers(driver, monkeypatch):
    monkeypatch.setattr(TritonRenderer, "for_device", lambda *_: driver.renderer)
    monkeypatch.setattr(comparison, "_wrong_elements", lambda *_: 0)
    jitted = tgrad.jit(lambda x, scale: (x * scale).sin(), backend="triton", strict=True)

    def call(length):
        with driver.recording("") as records, ordinary_launches() as grids:
            jitted(torch.randn(length), 1 / length)
        return records, grids

    for length in (4096, 4097, 4099, 4112):  # two traces, and a binary each for ragged and aligned lengths
        call(length)
    (((ragged,), ragged_grids), ((aligned,), aligned_grids)) = call(9001), call(16000)
    assert not ragged_grids and not aligned_grids
    assert ragged.function != aligned.function and ragged.grid < aligned.grid
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).eager_calls) == (2, 0)
