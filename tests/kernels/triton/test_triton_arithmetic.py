"""Arithmetic that Triton's interpreter gets right and its compiler need not, so the compiled code is read too."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton

import tgrad
from tests.support import assert_like_eager, gradients, leaf
from tgrad.kernels.triton import backend as triton_backend
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.without_gpu import emulation, offline

DIVISIONS = {
    "remainder": lambda a, b: a % b,
    "fmod": torch.fmod,
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
}


def compiled(fn, x, target="sm_90"):
    """The stages of the function's one kernel, from Triton's IR to assembly."""
    (kernel,) = tgrad.explain(fn, x, target=target).kernels
    tensors = [torch.empty(b.span, dtype=b.dtype, device="meta") for b in kernel.launch.kernel.buffers]
    with offline.compiling(target):
        return load(kernel.source)[kernel.name][(1,)](*tensors, **kernel.launch.options).asm


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", DIVISIONS)
def test_consecutive_negative_numbers_meet_no_signed_division(name, dtype):
    """Triton takes such quotients to be equal in aligned groups, and such remainders to count upwards."""

    def fn(x):
        return x + DIVISIONS[name](torch.arange(1024, dtype=dtype, device=x.device) - 512, 8)

    x = torch.zeros(1024, dtype=dtype)
    assert_like_eager(fn, (x,), "triton")
    operations = set(re.findall(r"arith\.((?:div|rem)[su]i)", compiled(fn, x.to("meta"))["ttir"]))
    assert operations
    assert operations <= {"divui", "remui"}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_division_at_every_sign_and_at_the_limits(dtype, backend, device):
    limits = torch.iinfo(dtype)
    numbers = torch.tensor([limits.min, limits.min + 1, -9, -8, -2, -1, 0, 1, 2, 7, 8, limits.max]).to(dtype)
    a, b = torch.cartesian_prod(numbers, numbers).unbind(1)
    is_defined = (b != 0) & ~((a == limits.min) & (b.long() == -1))

    def fn(a, b):
        return [divide(a, divisor) for divide in DIVISIONS.values() for divisor in (b, 8)]

    assert_like_eager(fn, (a[is_defined], b[is_defined]), backend, device)


REARRANGEMENTS = {
    "padded": lambda x: F.pad(x.t().reshape(-1), (512, 128)),
    "joined": lambda x: torch.cat([x.flatten(), x.t().reshape(-1)]).softmax(0),
    "rolled": lambda x: x.t().reshape(-1).roll(128),
    "flipped": lambda x: F.pad(x.t().reshape(-1).flip(0), (512, 128)).cumsum(0),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_indices_divide_no_negative_numbers_that_count_upwards(name, monkeypatch):
    dividends = []

    def spy_on(instruction):
        original = getattr(emulation._builder, instruction)
        monkeypatch.setattr(emulation._builder, instruction, lambda a, b: dividends.append(a.data) or original(a, b))

    spy_on("create_sdiv")
    spy_on("create_srem")
    assert_like_eager(lambda x: REARRANGEMENTS[name](x).sin().softmax(0), (leaf(16, 24),), "triton")
    assert dividends
    assert not any(((x[..., :-1] < 0) & (x[..., 1:] == x[..., :-1] + 1)).any() for x in dividends)


@pytest.mark.parametrize("name", ["rsqrt", "sqrt", "floor", "ceil", "round", "log"])
def test_denormals_are_not_flushed(name):
    assert ".ftz" not in compiled(getattr(torch, name), torch.empty(1024, device="meta"))["ptx"]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_integers_may_wrap_under_triton_debug(target, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    x = torch.empty(1024, dtype=torch.int32, device="meta")
    assert "tt.assert" not in compiled(lambda x: x * x + 7, x, target)["ttir"]


@pytest.mark.parametrize("target", triton_backend.TARGETS)
def test_each_target_gets_only_options_that_its_compiler_knows(target):
    x = torch.empty(512, 65536, dtype=torch.bfloat16, device="meta")
    (kernel,) = tgrad.explain(lambda x: x.softmax(1), x, target=target).kernels
    compiler = triton.compiler.make_backend(offline._OfflineDriver(offline.ARCHITECTURES[target]).get_current_target())
    options = vars(compiler.parse_options(kernel.launch.options))
    assert options.items() >= kernel.launch.options.items()
    assert not options["sanitize_overflow"]
    assert not options.get("enable_reflect_ftz")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_an_exported_file_passes_the_options_of_the_gpu_that_it_runs_on(target, tmp_path, monkeypatch):
    def scaled(x):
        return x.rsqrt()

    x, seen = torch.rand(4, 8).requires_grad_(), []
    namespace = load(tgrad.export(scaled, x, tmp_path / "f.py", target=target).read_text())
    namespace["INTERPRETED"] = True
    monkeypatch.setattr(triton.runtime.JITFunction, "run", lambda *args, **options: seen.append(options))
    for hip in (None, "7.0"):
        monkeypatch.setattr(torch.version, "hip", hip)
        gradients(namespace["scaled"](x), x)
    assert [options["sanitize_overflow"] for options in seen] == [False] * 4
    assert [options.get("enable_reflect_ftz") for options in seen] == [False, False, None, None]
