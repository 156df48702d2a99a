"""TRITON_INTERPRET=1 is for the user's kernels. tgrad's are compiled and emulated as ever, whenever it is set."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
import os, sys
import torch
{setting}
import triton
import triton.language as tl
import tgrad
from tests.support import assert_like_eager, leaf
from tgrad.kernels.triton import loading


def fn(x, w):
    return (x * w).sigmoid().cumsum(1).softmax(1).tanh()


@triton.jit
def users_sum(x_ptr, out_ptr):
    tl.store(out_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 4))))


def run_users_kernel():
    if {library_is_interpreted} and os.environ.get("TRITON_INTERPRET"):
        users_sum[(1,)](torch.ones(4), out := torch.zeros(1))
        assert out.item() == 4


def launch_as_on_a_gpu(kernel):
    from tgrad.kernels.triton.without_gpu.offline import ARCHITECTURES, _OfflineDriver

    triton.runtime.driver.set_active(_OfflineDriver(ARCHITECTURES["sm_80"]))
    function = loading.load(kernel.source)[kernel.name]
    tensors = [torch.empty(x.span, dtype=x.dtype) for x in kernel.launch.kernel.buffers]
    assert function.run(*tensors, grid=(1,), warmup=True, **kernel.launch.options).asm["cubin"]


environment, args = os.environ.get("TRITON_INTERPRET"), (leaf(3, 20), leaf(20))
run_users_kernel()
assert_like_eager(fn, args, "triton")
forward, backward = tgrad.explain(fn, args, target="sm_90").kernels[:2]
assert forward.resources.registers > 0
launch_as_on_a_gpu(backward)
assert "def fn(" in tgrad.export(fn, args, sys.argv[1]).read_text()
run_users_kernel()
assert os.environ.get("TRITON_INTERPRET") == environment
"""
SET = "os.environ['TRITON_INTERPRET'] = '1'"
SETTINGS = {
    "before Triton is imported": SET,
    "only while it is imported": f"{SET}; import triton; del os.environ['TRITON_INTERPRET']",
    "after it is imported": f"import triton; {SET}",
}


@pytest.mark.parametrize("when", SETTINGS)
def test_kernels_run_compile_and_export(when, tmp_path):
    script, root = tmp_path / "script.py", ROOT
    script.write_text(SCRIPT.format(setting=SETTINGS[when], library_is_interpreted="after" not in when))
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root), *sys.path])
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "cache")  # or nothing would be compiled a second time
    done = subprocess.run([sys.executable, script, tmp_path / "f.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
