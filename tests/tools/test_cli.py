"""The `tgrad` command, and what `import tgrad` loads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tgrad
from tgrad.kernels import cache
from tgrad.kernels.triton import backend as triton_backend
from tgrad.tools.cli import main
from tgrad.tools.cli.subjects import make_inputs

EMULATE = triton_backend.emulate
SUBJECTS = """\
import torch

def scaled(x, weight, power=1):
    return x.pow(power) * weight

def broken(x):
    return x.no_such_method()

def impure(x):
    return x * x.detach().numpy().sum()

class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, g: g * 3)

def wrong(x):
    return Wrong.apply(x)

class Layer(torch.nn.LayerNorm):
    def __init__(self):
        super().__init__(8)

layer = Layer()

def captures(x):
    return x * Wrong.apply(layer.weight)

def detached(x):
    return x.detach() * 2
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives a command's exit status, its output and its errors."""
    (tmp_path / "model.py").write_text(SUBJECTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(triton_backend, "emulate", EMULATE)  # as a user runs it, without compiling each launch too
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_demo(run):
    status, out, err = run("demo")
    assert (status, err) == (0, "")
    assert all(part in out for part in ("def rms_norm_backward(", "0 eager calls", "matches eager", "gradients pass"))


def test_doctor(run, monkeypatch):
    status, out, _ = run("doctor")
    assert status == 0 and torch.__version__ in out and out.count("  ok ") == 3
    monkeypatch.setenv("CC", "there-is-none")
    status, out, _ = run("doctor")
    assert status == 0 and "skipped: no C compiler" in out
    monkeypatch.setattr(triton_backend.TritonRenderer, "build", lambda *_: 1 / 0)
    status, out, _ = run("doctor")
    assert status == 1 and "FAILED: ZeroDivisionError" in out


def test_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path / "cache"))
    cache.fetch("entry", lambda path: path.write_text("code"), Path.read_text)
    assert [("1 entries" in run(line)[1]) for line in ("cache", "cache show", "cache clear", "cache")] == [1, 1, 1, 0]


def test_explain(run, tmp_path):
    status, out, _ = run(
        "explain model.py:scaled 4x8 8 power=3 --order 2 --graphs --sources --html p.html --target cpu"
    )
    assert status == 0 and all(part in out for part in ("model.py:4: pow, mul", "order 2", "x: f32[4, 8]", "restrict"))
    assert "<svg" in (tmp_path / "p.html").read_text()


def test_check_a_module(run):
    status, out, _ = run("check model.py:Layer 4x8 --dtype f64 --backend interpreter --order 2")
    assert status == 0 and "gradient of self.weight" in out and "order 2 match finite differences" in out


def test_check_takes_tolerances(run):
    line = "check model.py:wrong 4 --backend interpreter"
    assert [run(f"{line} {flags}")[0] for flags in ("--atol 2", "--rtol 0.6 --full", "--nondet-tol 1")] == [0, 0, 1]
    assert "eps=0.001" in run(f"{line} --eps 1e-3")[2]
    assert "in 4 of 16 elements" in run(f"{line} --full")[2]


def test_check_says_when_it_has_checked_no_gradient(run):
    status, out, _ = run("check model.py:wrong 4:nograd --backend interpreter")
    assert status == 0 and "No gradient was checked" in out


def test_bench(run, tmp_path):
    status, out, _ = run("bench model.py:scaled 4x8 8 --backend interpreter --no-compile --rounds 2 --json t.json")
    assert status == 0 and "peak memory" in out
    assert [row["contender"] for row in json.loads((tmp_path / "t.json").read_text())["rows"]] == ["eager", "tgrad"]


def test_export(run, tmp_path):
    assert run("export model.py:scaled 4x6x8 8 --free x:0=batch,1=time") == (0, "wrote scaled_kernels.py\n", "")
    assert "def _check_sizes(batch, time):" in (tmp_path / "scaled_kernels.py").read_text()
    assert run("export model.py:scaled 4x8 8 --fixed -o fixed.py --target sm_80")[0] == 0
    assert "_check_sizes" not in (tmp_path / "fixed.py").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export model.py:scaled 4x8 8 --free x:first", "cannot read --free 'x:first'"),
        ("export model.py:scaled 4x8 8 --free x:0,1", "free=() exports it"),
        ("explain model.py 4", "not of the form file.py:function"),
        ("explain absent.py:f 4", "there is no Python file absent.py"),
        ("explain model.py:absent 4", "model.py defines no `absent`"),
        ("explain model.py:scaled 4y8", "cannot read the input '4y8'"),
        ("explain model.py:scaled 4", "missing a required argument: 'weight'"),
        ("explain model.py:scaled 4 5", "model.py:4: RuntimeError: The size of tensor a"),
        ("explain model.py:broken 4", "model.py:7: AttributeError"),
        ("explain model.py:scaled 4 4 --target cpu --html absent/p.html", "No such file"),
        ("check model.py:impure 4 --device cpu", "cannot be compiled because"),
        ("check model.py:wrong 4 --backend interpreter", "Wrong"),
        ("check model.py:captures 8 --backend interpreter --device cpu", "captured `layer.weight`"),
        ("check model.py:captures 8:nograd --backend interpreter --device cpu", "captured `layer.weight`"),
        ("check model.py:detached 4 --backend interpreter", "autograd does not follow"),
        ("check model.py:wrong 4 --atol -1", "atol must be finite and at least 0"),
        ("check model.py:wrong 4 --rtol nan", "rtol must be finite"),
        ("check model.py:wrong 4 --nondet-tol inf", "nondet_tol must be finite"),
        ("check model.py:wrong 4 --eps 0", "eps must be finite and positive"),
        ("check model.py:wrong 4:nograd --order -1", "--order must be an integer of at least 0"),
    ],
)
def test_failures_give_a_message(line, message, run):
    status, _, err = run(line)
    assert status == 1 and err.startswith("tgrad: ") and message in err and "Traceback" not in err


def test_inputs():
    words = ["2x3", "scalar:f64:nograd", "50:i64:7", "=4", "eps=1e-3", "dim=1", "how=sum", "mask=2x2:bool"]
    (x, scalar, index, four), named = make_inputs(words, torch.bfloat16, "cpu")
    assert (x.shape, x.dtype, x.requires_grad) == ((2, 3), torch.bfloat16, True)
    assert (scalar.shape, scalar.dtype, scalar.requires_grad) == ((), torch.float64, False)
    assert (index.dtype, int(index.min()), int(index.max()), four) == (torch.int64, 0, 6, 4)
    assert named.pop("mask").dtype == torch.bool and named == {"eps": 1e-3, "dim": 1, "how": "sum"}


WITHOUT_TRITON = """
import runpy, sys
import torch
sys.modules["triton"] = None  # as if it were not installed
before = set(sys.modules)
import tgrad
heavy = ("tgrad.tools", "rich", "jinja2", "networkx", "matplotlib", "sympy", "torch._dynamo", "torch._inductor")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
sys.argv = ["tgrad", "demo"]
runpy.run_module("tgrad", run_name="__main__")
"""


def test_import_is_light_and_the_demo_needs_neither_triton_nor_a_compiler():
    environment = os.environ | {"CC": "there-is-none", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(tgrad.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "@triton.jit" in done.stdout and "Triton is not installed" in done.stdout


def test_every_public_name_exists():
    assert all(getattr(tgrad, name) and name in dir(tgrad) for name in tgrad.__all__)
    with pytest.raises(AttributeError, match="no attribute 'explian'"):
        _ = tgrad.explian
