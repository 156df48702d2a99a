"""What the compiled Triton kernels look like: spills, access widths, offsets and grids. Some tests need a GPU."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.conftest import HAS_GPU
from tests.kernels.test_kernels import CASES
from tests.support import assert_like_eager
from tgrad.kernels.kernel import Kernel

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

ROW_WISE = {
    "rms_norm": lambda x, w: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype) * w,
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "softmax": lambda x, w: x.softmax(-1),
    "cross_entropy": lambda x, w: F.cross_entropy(x, torch.zeros(len(x), dtype=torch.long, device=x.device)),
}
LENGTHS = [64, 128, 256, 768, 1000, 2048, 4096, 5120, 8192, 16384, 32000, 32768, 50257, 65536, 131072]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def pytest_generate_tests(metafunc):
    """The whole sweep runs when several targets are asked for, and a slice of it otherwise."""
    if "row_case" in metafunc.fixturenames:
        targets = [t for t in metafunc.config.getoption("--targets").split(",") if t in ("sm_80", "sm_90")]
        dtypes = (torch.float32, torch.bfloat16)
        cases = [(name, n, dtype, t) for t in targets for n in LENGTHS for name in ROW_WISE for dtype in dtypes]
        cases = cases if len(targets) > 1 else cases[::11]
        metafunc.parametrize("row_case", cases, ids=lambda case: "-".join(map(str, case)))


def test_a_row_of_pairs_is_spread_over_many_threads():
    def rotated(x):
        pairs = x.unflatten(-1, (-1, 2))
        return F.normalize(x + torch.stack((-pairs[..., 1], pairs[..., 0]), -1).flatten(-2), dim=-1)

    kernels = tgrad.explain(rotated, (meta(1 << 16, 64),), target="sm_90").kernels
    assert [kernel.launch.grid for kernel in kernels] == [4096, 4096]
    assert all(kernel.resources.registers <= 64 for kernel in kernels)


def test_rows_neither_spill_nor_move_in_narrow_accesses(row_case):
    name, length, dtype, target = row_case
    x = meta(max(2**25 // length, 512), length, dtype=dtype)
    kernels = tgrad.explain(ROW_WISE[name], (x, meta(length, dtype=dtype)), target=target).kernels
    assert [kernel.resources.spill_bytes for kernel in kernels] == [0] * len(kernels)
    large = [kernel for kernel in kernels if kernel.bytes >= x.nbytes]
    assert [kernel.phase for kernel in large] == ["forward", "backward"]
    if length * dtype.itemsize % 16 == 0:
        assert all(128 in kernel.resources.load_bits for kernel in large)
        assert 128 in large[1].resources.store_bits


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x.sin(), (2**31 + 5,)),
        (lambda x: x.softmax(-1), (2**22 + 1, 600)),
        (lambda x: x.square().sum(0), (2**22 + 1, 600)),
        (lambda x: x.t().contiguous(), (2**16 + 1, 2**16)),
    ],
)
def test_offsets_are_64_bit_only_past_two_to_the_31(fn, shape):
    huge = tgrad.explain(fn, meta(*shape), target="sm_90").kernels
    for kernel in (kernel for kernel in huge if kernel.bytes > 2**33):
        assert "tl.program_id(0).to(tl.int64)" in kernel.source
        assert kernel.resources.grid[1:] == (1, 1)  # compiling also checks the grid against the hardware's limits
    assert any(kernel.bytes > 2**33 for kernel in huge)
    assert all(
        "int64" not in k.source for k in tgrad.explain(fn, meta(*(min(n, 999) for n in shape)), target="sm_90").kernels
    )


def loops_of(kernel):
    """The end and the step of each loop, and whether its counter has 64 bits."""
    headers = re.findall(r"range\([^,]+, (tl.cast\()?(\d+)\b.*, (\d+)\):", kernel.source)
    assert len(headers) == kernel.source.count("for ")
    return [(int(end), int(step), bool(cast)) for cast, end, step in headers]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("size", [2**31 - 2**24, 2**31 - 2**20 - 8, 2**31 - 8, 2**31 + 8])
def test_no_loop_counter_wraps_round(size, target):
    x = torch.empty(size, dtype=torch.bfloat16, device="meta")
    kernel = tgrad.explain(torch.sum, x, target=target).kernels[0]
    ((end, step, is_wide),) = loops_of(kernel)
    assert end == size
    assert is_wide == (end + step >= 2**31) == ("tl.program_id(0).to(tl.int64)" in kernel.source)
    assert kernel.resources.grid[0] > 1


@pytest.mark.parametrize("length", [2**31 - 8, 2**31 + 8])
def test_the_passes_over_a_huge_row_count_in_64_bits(length):
    (kernel,) = tgrad.explain(lambda x: x.softmax(1), torch.empty(48, length, device="meta"), target="sm_90").kernels
    assert [is_wide for _, _, is_wide in loops_of(kernel)] == [True, True]
    assert kernel.resources.grid[0] == 48


def test_an_exported_sum_refuses_the_sizes_at_which_its_counter_would_wrap(tmp_path):
    def total(x):
        return x.sum()

    text = tgrad.export(
        total, torch.randn(8, 4096, dtype=torch.bfloat16), tmp_path / "f.py", target="gfx942"
    ).read_text()
    rows, programs = (
        int(re.search(r"n <= (\d+)", text)[1]),
        int(re.search(r"total_forward\[\(min\(.*?, (\d+)\),\)\]", text)[1]),
    )
    block = int(re.search(r"tl.arange\(0, (\d+)\)", text)[1])
    assert 2**31 - 2**23 < rows * 4096 + programs * block < 2**31


def test_a_padded_corner_of_a_huge_tensor_on_c():
    def corner(x):
        return F.pad(x[:100].view(5, 20)[:, :7].reshape(-1), (2, 3)).view(5, 8).t().sum(1)

    x = torch.empty(2**32 + 8, dtype=torch.int8)  # only the pages that are touched take memory
    x[:100] = torch.arange(100)
    assert torch.equal(tgrad.jit(corner, backend="c", strict=True)(x), corner(x))


def test_wide_offsets_give_the_same_values(backend, device, monkeypatch):
    monkeypatch.setattr(Kernel, "needs_wide_offsets", True)
    for name in ("stencil", "gather_and_scatter", "norm_with_column_sums", "split_sum", "looped_softmax"):
        assert_like_eager(*CASES[name](), backend, device)


@needs_gpu
def test_more_than_two_to_the_31_elements():
    def fn(x):
        return x.flip(0) + 1, x.amax(1)

    x = torch.randint(100, (2**21 + 3, 1025), dtype=torch.int8, device="cuda")
    assert all(map(torch.equal, tgrad.jit(fn, strict=True)(x), fn(x)))


@needs_gpu
def test_kernels_run_in_the_current_stream():
    jitted, x = tgrad.jit(lambda x: x * 2, strict=True), torch.zeros(1000, device="cuda")
    jitted(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.fill_(3)
        assert jitted(x).tolist() == [6] * 1000


@needs_gpu
def test_a_step_can_be_captured_in_a_cuda_graph_and_draws_anew_on_each_replay():
    jitted = tgrad.jit(lambda x, t: F.cross_entropy(F.dropout(x, 0.5), t), strict=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x, t = torch.randn(64, 99, device="cuda", requires_grad=True), torch.randint(99, (64,), device="cuda")
        torch.autograd.grad(jitted(x, t), x)
        with torch.cuda.graph(graph, stream=stream):
            (gradient,) = torch.autograd.grad(jitted(x, t), x)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(gradient != 0)
    assert all(0.4 < mask.float().mean() < 0.6 for mask in masks)
    assert not torch.equal(*masks)


@needs_gpu
def test_a_cpu_scalar_joins_gpu_tensors_and_a_cpu_vector_gets_eagers_error():
    jitted = tgrad.jit(lambda x, s: (x * s.exp()).sum(), strict=True)
    x, s = torch.randn(9, device="cuda"), torch.tensor(0.5, requires_grad=True)
    jitted(x, s).backward()
    torch.testing.assert_close(s.grad, (x * s.exp()).sum().detach().cpu())
    with pytest.raises(RuntimeError, match="same device"):
        jitted(x, torch.randn(9))


@needs_gpu
def test_a_bad_index_is_a_device_assertion():
    script = """
import torch, tgrad
lookup = tgrad.jit(lambda x, i: x.index_select(0, i) * 2, strict=True)
for index in (4, 5):
    print(lookup(torch.ones(5, device="cuda"), torch.tensor([index], device="cuda")).item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0
    assert "2.0" in done.stdout
    assert "index out of range" in done.stdout + done.stderr
