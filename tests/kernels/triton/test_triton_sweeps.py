"""What the compiler makes of blockwise kernels."""

import re

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.attention_cases import capped_with_slopes, causal, plain, scores, softmax_by_hand
from tests.support import leaf


def with_dropout(q, k, v):
    return F.dropout(scores(q, k).softmax(-1), 0.1) @ v


def kernels(fn, depth, dtype, target="sm_90", length=2048, **options):
    args = tuple(torch.empty(2, 8, length, depth, dtype=dtype, device="meta", requires_grad=True) for _ in range(3))
    return [step for step in tgrad.explain(fn, args, target=target, **options).kernels if step.launch.kernel.matrix]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        targets = metafunc.config.getoption("--targets").split(",")
        some = [(causal, 16, torch.float16, {}), (causal, 256, torch.bfloat16, {}), (causal, 128, torch.float32, {})]
        some += [(with_dropout, 80, torch.bfloat16, {"length": 1000}), (plain, 64, torch.bfloat16, {"order": 2})]
        some += [(causal, 64, torch.bfloat16, {"free": {name: {2: "n"} for name in "qkv"}})]
        functions, dtypes = (causal, capped_with_slopes, softmax_by_hand), (torch.bfloat16, torch.float32)
        more = [(fn, depth, dtype, {}) for fn in functions for depth in (16, 64, 128, 256) for dtype in dtypes]
        metafunc.parametrize("target", targets)
        metafunc.parametrize(("fn", "depth", "dtype", "options"), some + more * (len(targets) > 1))


def test_nothing_spills_and_halves_take_the_tensor_cores(fn, depth, dtype, options, target):
    """Compiling raises if a kernel needs more shared memory than the target has."""
    found = [step.resources for step in kernels(fn, depth, dtype, target, **options)]
    assert len(found) >= 3 and not any(x.spill_bytes for x in found)
    if dtype != torch.float32:
        assert all(re.search(r"mma|mfma", x.assembly) for x in found)
    elif target == "sm_90":  # one instruction, so that all round alike
        assert all("wgmma" in x.assembly and "mma.sync" not in x.assembly for x in found)


def test_operands_are_loaded_in_whole_vectors_ahead_of_their_use():
    for step in kernels(causal, 64, torch.bfloat16):
        assert step.resources.load_bits <= {32, 64, 128} and "cp.async.cg" in step.resources.assembly


@pytest.fixture
def tf32():
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = "none"


def test_float32_products_follow_torchs_precision(tf32):
    jitted, args = tgrad.jit(plain, backend="interpreter", strict=True), [leaf(1, 4, 4) for _ in range(3)]
    jitted(*args)
    assert "tf32_parts" in kernels(plain, 32, torch.float32)[0].source
    assert "tf32" not in kernels(plain, 32, torch.float32, "sm_80")[0].source
    tf32()
    forward = kernels(plain, 32, torch.float32)[0]
    assert "tf32" in forward.resources.assembly and "tf32_parts" not in forward.source
    jitted(*args)
    stats = tgrad.stats(jitted)
    assert (stats.traces, stats.compiled_calls, stats.eager_calls) == (2, 2, 0)


def test_kernels_that_compare_a_product_with_its_maximum_compute_it_alike():
    backward = kernels(lambda q, k, v: (q @ k.mT).amax(-1) * v[..., 0], 64, torch.bfloat16)[1:]
    assert len(backward) == 2
    for step in backward:
        assert [*step.launch.tiling.blocks.values()][-2:] == [32, 32]
        assert re.search(r"tl\.dot\(q\w*, tl\.trans\(k\w*\), ", step.source) and "atomic" not in step.source
