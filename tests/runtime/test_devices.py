"""Devices without kernels, and machines on which Triton cannot run. The devices are stand-ins."""

import os
import subprocess
import sys
import sysconfig
import warnings
from types import SimpleNamespace

import pytest
import torch
import triton

import tgrad
from tests.support import gradients, leaf
from tgrad.compile import Job
from tgrad.kernels.triton.backend import TritonRenderer
from tgrad.runtime import backends


def wave(x):
    return x.sin() * x


def pretend_gpu(monkeypatch, major=9, minor=0):
    properties = SimpleNamespace(name="card", major=major, minor=minor, multi_processor_count=132, warp_size=32)
    properties.shared_memory_per_block_optin = 227 << 10
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)


def pretend_tensors_are_on(monkeypatch, device):
    monkeypatch.setattr(Job, "device", torch.device(device))
    monkeypatch.setattr(backends, "_warned", set())


def assert_eagers(jitted, x):
    torch.testing.assert_close([y := jitted(x), gradients(y, x)], [y := wave(x), gradients(y, x)])


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_a_device_without_kernels_runs_eagerly_and_says_so_once(device, monkeypatch):
    pretend_tensors_are_on(monkeypatch, device)
    jitted = tgrad.jit(wave)
    with pytest.warns(tgrad.EagerFallbackWarning, match=f"runs eagerly because .* {device} tensors") as caught:
        for size in (3, 3, 4):
            assert_eagers(jitted, leaf(size))
    (warning,) = caught
    assert "bug" not in str(warning.message)
    assert "Move that out" not in str(warning.message)
    assert (tgrad.stats(jitted).eager_calls, tgrad.stats(jitted).compiled_calls) == (3, 0)


def test_a_first_call_on_such_a_device_draws_and_writes_once(monkeypatch):
    def step(x, count):
        count += 1
        return x + torch.rand_like(x)

    def run(function):
        torch.manual_seed(0)
        count = torch.zeros(())
        return function(torch.ones(4), count), count, torch.rand(1)

    pretend_tensors_are_on(monkeypatch, "mps")
    with pytest.warns(tgrad.EagerFallbackWarning, match="mps"):
        torch.testing.assert_close(run(tgrad.jit(step)), run(step))


@pytest.mark.parametrize("options", [{"strict": True}, {"backend": "interpreter"}])
def test_the_interpreter_runs_there_when_asked_for(options, monkeypatch):
    pretend_tensors_are_on(monkeypatch, "mps")
    jitted = tgrad.jit(wave, **options)
    with warnings.catch_warnings(action="error"):
        assert_eagers(jitted, leaf(3))
    assert (tgrad.stats(jitted).eager_calls, tgrad.stats(jitted).compiled_calls) == (0, 1)


def without_compiler(patch, folder):
    patch.delenv("CC", raising=False)
    patch.setenv("PATH", str(folder))


def without_headers(patch, folder):
    paths = sysconfig.get_paths() | {"include": str(folder)}
    patch.setattr(sysconfig, "get_paths", lambda *args, **keywords: paths)


def failing_driver():
    raise AssertionError("libcuda.so cannot found!")


MISSING = {
    "there is no C compiler": without_compiler,
    "cannot be run": lambda patch, folder: patch.setenv("CC", str(folder / "gcc")),
    "cannot read Python.h": lambda patch, _: patch.setenv("CC", "false"),
    "Python.h is not in": without_headers,
    "sm_61 GPU": lambda patch, _: pretend_gpu(patch, 6, 1),
    "cannot load its GPU driver .*libcuda": lambda patch, _: None,
    "Triton 3.2.0 is installed": lambda patch, _: patch.setattr(triton, "__version__", "3.2.0"),
}


@pytest.mark.parametrize("cause", MISSING)
def test_what_triton_lacks_is_named_and_is_no_bug(cause, monkeypatch, tmp_path):
    pretend_tensors_are_on(monkeypatch, "cuda:0")
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=failing_driver))
    MISSING[cause](monkeypatch, tmp_path)
    with pytest.warns(tgrad.EagerFallbackWarning, match=f"on tgrad's interpreter.*{cause}") as caught:
        assert_eagers(tgrad.jit(wave), leaf(3))
    (warning,) = caught
    with pytest.raises(tgrad.NotCompilable, match=cause) as raised:
        tgrad.jit(wave, strict=True)(leaf(3))
    assert "bug" not in f"{warning.message} {raised.value}"


def test_a_launcher_in_tritons_cache_needs_no_compiler(monkeypatch, tmp_path):
    pretend_gpu(monkeypatch, 7, 0)
    without_compiler(monkeypatch, tmp_path)
    driver = SimpleNamespace(get_current_target=lambda: None, utils=SimpleNamespace(launch=print))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    assert not TritonRenderer.for_device(torch.device("cuda")).emulated


WITHOUT_UNIX = """
import os, sys, warnings
import torch
for name in ("geteuid", "getuid", "getegid", "getgid", "fork", "register_at_fork", "uname", "sysconf", "fchmod"):
    delattr(os, name)
sys.modules.update(dict.fromkeys(["pwd", "grp", "fcntl", "resource", "termios", "triton"]))
import tgrad
from tgrad.kernels import cache
from tgrad.kernels.c import toolchain

warnings.simplefilter("error")
jitted, x = tgrad.jit(torch.sin, backend="interpreter", strict=True), torch.ones(3, requires_grad=True)
jitted(x).sum().backward()
torch.testing.assert_close(x.grad, x.cos())
for content in ("first", "second"):
    assert cache.fetch("entry", lambda path: path.write_text(content), lambda path: path.read_text()) == "first"
    (cache.folder() / "entry").chmod(0o666)
assert cache.clear().entries == 1
"""


def test_the_interpreter_and_the_cache_need_nothing_of_unix(tmp_path):
    tmp_path.chmod(0o777)  # as Windows reports every folder
    environment = os.environ | {"TGRAD_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_UNIX], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
