"""Exported files: right at every free size, alone in a process, and clear about what they cannot do."""

import contextlib
import inspect
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tgrad
from tests.attention_cases import causal
from tests.support import gradients, leaf, moved
from tgrad import policy
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.without_gpu import audit, emulation, offline

pytestmark = pytest.mark.filterwarnings("error:The exported")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def swiglu(a, b):
    return F.silu(a) * b


def cross_entropy(logits, target):
    return F.cross_entropy(30 * torch.tanh(logits / 30), target, label_smoothing=0.1)


CLASSICS = {
    rms_norm: lambda n: (leaf(n, 48), leaf(48)),
    swiglu: lambda n: (leaf(n, 64), leaf(n, 64)),
    cross_entropy: lambda n: (leaf(n, 10), torch.randint(10, (n,))),
}


@pytest.fixture
def exported(tmp_path):
    """Exports a function and loads the file. Without a GPU, the test runs its kernels in the audited emulation."""
    with contextlib.ExitStack() as stack:

        def export(fn, inputs, **options):
            path = tgrad.export(fn, moved(inputs, DEVICE), tmp_path / "exported.py", **options)
            namespace = load(path.read_text())
            if DEVICE == "cpu":
                namespace["INTERPRETED"] = True
                stack.enter_context(audit.auditing())
                stack.enter_context(emulation.interpreting())
            return namespace[getattr(fn, "__name__", type(fn).__name__).replace("<lambda>", "fn")]

        yield export


def assert_like(function, fn, args):
    runs = []
    for run in (function, fn):
        inputs = moved(args, DEVICE)
        outputs = run(*inputs)
        runs.append((outputs, gradients(outputs, inputs)))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


ALONE = """
import sys
sys.modules["tgrad"] = None  # importing it now fails
import torch
for name, args, expected, seed, gradients in torch.load("cases.pt"):
    function = getattr(__import__(name), name)
    output = function(*args)
    found = torch.autograd.grad(output, [x for x in args if x.requires_grad], seed)
    torch.testing.assert_close((output, found), (expected, gradients), rtol=1e-4, atol=1e-5)
    print(name, len(args[0]))
"""


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", DEVICE]))
def test_files_run_in_a_process_without_tgrad(device, tmp_path):
    cases = []
    for fn, make in CLASSICS.items():
        tgrad.export(fn, make(8), tmp_path / f"{fn.__name__}.py")
        for n in (1, 37):
            output = fn(*(args := moved(make(n), device)))
            seed = torch.randn_like(output)
            found = torch.autograd.grad(output, [x for x in args if x.requires_grad], seed)
            cases.append((fn.__name__, args, output.detach(), seed, found))
    torch.save(cases, tmp_path / "cases.pt")
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    done = subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"{name} {len(args[0])}" for name, args, *_ in cases]


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them for real")
def test_kernels_compile_for_a_gpu_at_one_row_and_at_many(tmp_path):
    namespace = load(tgrad.export(rms_norm, CLASSICS[rms_norm](8), tmp_path / "f.py").read_text())
    namespace["INTERPRETED"] = True
    with offline.compiling("sm_90") as compiled:
        for n in (1, 4096):
            args = CLASSICS[rms_norm](n)
            gradients(namespace["rms_norm"](*args), args)
    assert [x.name for x in compiled] == ["rms_norm_forward", "rms_norm_backward", "rms_norm_backward_finish"] * 2
    assert not any(x.spill_bytes for x in compiled)


FOLLOWING_THE_BATCH = {
    "column sums of a norm": (rms_norm, lambda n: (leaf(n, 5), leaf(5)), 20_000),
    "a mean": (lambda x: x.sin().mean(), lambda n: (leaf(n, 3),), 9000),
    "a variance": (lambda x: x.var() * 100, lambda n: (leaf(n, 2048),), 20),
    "a softmax down the batch": (lambda x: x.softmax(0), lambda n: (leaf(n, 3),), 5000),
    "pairs of rows": (lambda x: torch.exp(-((x[:, None] - x) ** 2)).mean(1), lambda n: (leaf(n),), 70),
    "a shifted slice": (lambda x: torch.cat([x[1:] - x[:-1], x[:1]]), lambda n: (leaf(n, 3),), 1025),
    "products": (lambda x, w, b: F.linear(x, w, b).tanh(), lambda n: (leaf(n, 8), leaf(8, 8), leaf(8)), 100),
    "a lookup": (lambda i, table: table[i] * len(i) ** -0.5, lambda n: (torch.randint(7, (n,)), leaf(7, 3)), 300),
    "complex values": (lambda z: (z * z.conj().exp(), z.abs()), lambda n: (leaf(n, 3, dtype=torch.cfloat),), 300),
    "a transposed result": (lambda x: {"y": x.T * 2, "at": x.argmax(1), "k": 3}, lambda n: (leaf(n, 3),), 300),
    "half of the rows": (lambda x: x[: (len(x) + 1) // 2] * 2, lambda n: (leaf(n, 3),), 301),
    "constants": (lambda x: x * x.new_tensor([1, 2.5]) + torch.arange(2, device=x.device), lambda n: (leaf(n, 2),), 9),
}


@pytest.mark.parametrize("case", FOLLOWING_THE_BATCH)
def test_any_leading_dimension(case, exported):
    fn, make, large = FOLLOWING_THE_BATCH[case]
    function = exported(fn, make(8))
    for n in (1, 2, 16, large):
        assert_like(function, fn, make(n))


def test_a_module_takes_its_state_and_updates_its_buffers(exported):
    model, twin = (nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU()).to(DEVICE) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    with pytest.warns(
        UserWarning, match=r"needs n >= 2, where n is input.shape\[0\], because with n=1.*more than 1 value"
    ):
        function = exported(model, leaf(5, 4))
    x, state = leaf(9, 4).to(DEVICE), model.state_dict(keep_vars=True)
    ours, theirs = function(x, state=state), twin(x)
    torch.testing.assert_close((ours, model.state_dict()), (theirs, twin.state_dict()))
    expected = gradients(theirs, list(twin.parameters()))
    torch.testing.assert_close(gradients(ours, list(model.parameters())), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="needs n >= 2"):
        function(x[:1], state=state)


def test_dropout_uses_one_mask_in_both_passes(exported):
    function = exported(lambda x: F.dropout(x, 0.25), leaf(4, 100))
    x = torch.ones(40, 100, device=DEVICE, requires_grad=True)
    y = function(x)
    assert float((y == 0).float().mean()) == pytest.approx(0.25, abs=0.04)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(function(x), y)


def test_equal_gradients_do_not_share_memory(exported):
    function = exported(lambda a, b: a + b, (leaf(3, 4), leaf(3, 4)))
    a, b = moved((leaf(5, 4), leaf(5, 4)), DEVICE)
    (function(a, b) * 2).sum().backward()
    assert a.grad.data_ptr() != b.grad.data_ptr()


def test_the_file_keeps_the_signature_and_checks_its_inputs(exported):
    function = exported(rms_norm, (leaf(6, 6), torch.randn(6)))  # the weight has the batch's size by chance
    assert str(inspect.signature(function)) == str(inspect.signature(rms_norm))
    x, weight = moved((leaf(6, 3).T, torch.randn(6)), DEVICE)
    torch.testing.assert_close(function(x, weight=weight), rms_norm(x, weight))
    for args, message in [
        ((x[:, :5], weight), r"`x` must be torch.float32 of shape \(3, 6\), not torch.float32 of shape \(3, 5\)"),
        ((x, weight.double()), "`weight` must be torch.float32 .* not torch.float64"),
        ((x, None), "`weight` must be .* not NoneType"),
        ((x[:0], weight), r"needs n >= 1, where n is x.shape\[0\], but was given n=0"),
        ((x[:1].expand(2**30, 6), weight), r"needs n <= \d{9},"),
        ((x[0], weight), "`x` must be a 2-d tensor"),
        ((x, weight, 1e-3), "exported for eps=1e-06"),
        ((x, weight.clone().requires_grad_()), "`weight` requires grad"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*args)


def test_cpu_tensors_are_refused_outside_the_interpreter(tmp_path):
    namespace = load(tgrad.export(swiglu, CLASSICS[swiglu](2), tmp_path / "f.py").read_text())
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        namespace["swiglu"](*CLASSICS[swiglu](2))


def test_fixed_shapes(exported):
    function = exported(lambda x: x[3] * x[:2], leaf(5, 4), free=())
    assert_like(function, lambda x: x[3] * x[:2], (leaf(5, 4),))
    with pytest.raises(ValueError, match=r"of shape \(5, 4\)"):
        function(leaf(6, 4).to(DEVICE))


CAPTURED, TABLE = torch.ones(4), {32: 3.0}


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: torch.linalg.svdvals(x), "test_export.py:.*needs `_linalg_svd`"),
        (lambda x: x * CAPTURED, "reads the tensor `CAPTURED`"),
        (lambda x: x * 2 if x.sum() > 0 else x * 3, "reads the value of a tensor"),
        (lambda x: x[:, ::2], "returns one of its inputs, or a view"),
        (lambda x: x * x.detach().numpy().sum(), "cannot be compiled because"),
        (lambda x: (x * 2, len(x)), "returns a Python value that depends"),
        (lambda x: x * sum(range(len(x))), "depends on n == 5"),
        (lambda x: x * TABLE.get(len(x), 2.0), "depends on n == 5"),
        (lambda x: x.view(20) * 2, r"depends on n == 5, where n is x.shape\[0\]; free=\(\)"),
    ],
)
def test_refusals(fn, reason, tmp_path):
    with pytest.raises(tgrad.NotCompilable, match=reason):
        tgrad.export(fn, leaf(5, 4), tmp_path / "f.py")
    assert not list(tmp_path.iterdir())


def is_special(n):
    return n == 32


DECIDING = {  # each with a size that takes the example's path, and one that does not
    "a bound": (lambda x: x.sin() if len(x) > 100 else x.cos(), 100, 101),
    "equal": (lambda x: x.sin() if len(x) == 32 else x.cos(), 33, 32),
    "in a helper": (lambda x: x.sin() if is_special(len(x)) else x.cos(), 31, 32),
    "one row": (lambda x: x.sin() if len(x) == 1 else x.cos(), 2, 1),
    "a multiple": (lambda x: x.sin() if x.size(0) % 77 == 0 else x.cos(), 78, 154),
    "a whole shape": (lambda x: x.sin() if x.shape == (32, 4) else x.cos(), 64, 32),
    "a derived size": (lambda x: x.sin() if x[1:].flatten().numel() / 4 == 31 else x.cos(), 31, 32),
    "converted": (lambda x: x.sin() if int(x.shape[0]) in (16, 32) else x.cos(), 17, 16),
    "truth": (lambda x: x.sin() if len(x) - 32 else x.cos(), 40, 32),
    "a float": (lambda x: x.sin() if 0.5 * len(x) == 16 else x.cos(), 40, 32),
    "a slice": (lambda x: x[:100] * 2, 99, 101),
    "an index": (lambda x: x[3] * 2, 4, 3),
}


@pytest.mark.parametrize("case", DECIDING)
def test_a_decision_by_a_free_size_is_a_condition_of_the_file(case, exported):
    fn, served, refused = DECIDING[case]
    with pytest.warns(UserWarning, match=r"needs .*, where n is x.shape\[0\], because"):
        function = exported(fn, torch.randn(5, 4))
    assert_like(function, fn, (torch.randn(served, 4),))
    with pytest.raises(ValueError, match=f"this file needs .*, but was given n={refused}$"):
        function(torch.randn(refused, 4, device=DEVICE))


def masked_attention(x, mask):
    scores = x @ x.transpose(1, 2) / math.sqrt(x.shape[-1])
    return (scores.masked_fill(mask[:, None], -1e4).softmax(-1) @ x).mean(1)


@pytest.mark.parametrize(
    ("free", "example"),
    [
        ({"x": (0, 1), "mask": (0, -1)}, (6, 6)),
        ({"x": {0: "batch", 1: "time"}, "mask": {0: "batch", 1: "time"}}, (1, 9)),
    ],
)
def test_batch_and_sequence_are_free_together(free, example, exported):
    def make(batch, time):
        return leaf(batch, time, 8), torch.rand(batch, time) < 0.3

    function = exported(masked_attention, make(*example), free=free)
    for sizes in [(1, 1), (1, 40), (7, 1), (2, 70)]:
        assert_like(function, masked_attention, make(*sizes))
    x, mask = moved(make(3, 5), DEVICE)
    with pytest.raises(ValueError, match=r"`mask` must be torch.bool of shape \(3, 5\)"):
        function(x, mask[:, :4])


def test_a_free_width_serves_column_sums(exported):
    function = exported(rms_norm, (leaf(6, 8), leaf(8)), free={"x": (0, 1), "weight": 0})
    for rows, width in [(1, 1), (3, 700)]:
        assert_like(function, rms_norm, (leaf(rows, width), leaf(width)))


def test_a_branch_that_the_example_takes(exported):
    fn, x = DECIDING["equal"][0], leaf(32, 4)
    with pytest.raises(tgrad.NotCompilable, match="depends on n == 32"):
        exported(fn, x)
    assert_like(exported(fn, x, free=()), fn, (x,))


def test_tests_of_sizes_that_every_leading_dimension_passes(exported):
    def fn(x, y):
        rows, width = x.shape
        if len(x) != len(y) or x.shape != y.shape or width % 2 or not x.numel():
            raise ValueError("bad shapes")
        return (x * y).view(rows, 2, width // 2).sum(1) / max(rows, 1) / math.sqrt(width)

    assert_like(exported(fn, (leaf(5, 4), leaf(5, 4))), fn, (leaf(32, 4), leaf(32, 4)))


@pytest.mark.parametrize("free", [None, ()])
def test_the_file_is_held_against_eager_on_its_example(free, tmp_path):
    with pytest.raises(tgrad.NotCompilable, match="on the example, its output would be wrong"):
        tgrad.export(lambda x: x.sin() if x.is_contiguous() else x.cos(), leaf(5, 8)[:, ::2], tmp_path / "f", free=free)


def test_the_file_refuses_other_containers_constants_and_unused_tensors(exported):
    def fn(xs, like, dims, options, factor):
        return sum(xs).sum(dims) * like.shape[1] * options.get("scale", 1) * factor

    a, b, like = moved([torch.randn(3, 4, 2) for _ in range(3)], DEVICE)
    good = {"xs": [a, b], "like": like, "dims": (1,), "options": {}, "factor": 2}
    function = exported(fn, (), kwargs=good)
    torch.testing.assert_close(function(**good), fn(**good))
    for name, value in [
        ("xs", [a, b, a]),
        ("like", like[:, :2]),
        ("like", None),
        ("dims", (1, 2)),
        ("options", {"scale": 2}),
        ("factor", 2.0),
    ]:
        with pytest.raises(ValueError, match=name):
            function(**good | {name: value})


def test_the_file_refuses_to_write_to_memory_that_it_also_reads(exported):
    function = exported(lambda a, b: a.add_(1) * b, (torch.ones(3), torch.ones(3)))
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(ValueError, match="`a` is written to"):
        function(x, x)
    assert function(x, x * 3).tolist() == [6] * 3


def test_a_file_exported_under_no_grad_refuses_to_drop_a_gradient(exported):
    (x,) = moved([leaf(3, 4)], DEVICE)
    with torch.no_grad():
        function = exported(lambda x: x.sin(), x)
        torch.testing.assert_close(function(x), x.sin())
    with pytest.raises(ValueError, match="`x` requires grad"):
        function(x)


def test_bad_arguments(tmp_path):
    x, path = leaf(2, 3), tmp_path / "f.py"
    with pytest.raises(ValueError, match="`free` must name tensors of one length among a, b"):
        tgrad.export(swiglu, (x, x * 2), path, free=["c"])
    with pytest.raises(tgrad.NotCompilable, match="one tensor, `a`, for two arguments"):
        tgrad.export(swiglu, (x, x), path)
    with pytest.raises(ValueError, match="at least one row"):
        tgrad.export(torch.sin, x[:0], path)
    for free, message in [
        ({"c": (0,)}, "among a, b, not 'c'"),
        ({"a": (2,)}, "distinct axes of `a`, which has 2"),
        ({"a": (1, -1)}, "distinct axes of `a`"),
        ({"a": {0: "not a name"}}, "must be an identifier"),
        ({"a": {0: "n"}, "b": {1: "n"}}, r"a.shape\[0\] is 2 and b.shape\[1\] is 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            tgrad.export(swiglu, (x, x * 2), path, free=free)
    with pytest.raises(ValueError, match="unknown target 'cpu'"):
        tgrad.export(swiglu, (x, x * 2), path, target="cpu")


def test_attention_is_exported_as_blockwise_kernels(exported, tmp_path, monkeypatch):
    thresholds = {"implicit_side": 20, "implicit_elements": 1, "implicit_widening": 1}
    monkeypatch.setattr(policy, "DEFAULT", policy.Policy(**thresholds))
    free = {"q": {1: "rows"}, "k": {1: "columns"}, "v": {1: "columns"}}
    function = exported(causal, (leaf(2, 24, 8), leaf(2, 28, 8), leaf(2, 28, 8)), free=free)
    assert "tl.dot(" in (tmp_path / "exported.py").read_text() and "bmm(" not in (tmp_path / "exported.py").read_text()
    assert_like(function, causal, (leaf(2, 70, 8), leaf(2, 40, 8), leaf(2, 40, 8)))
