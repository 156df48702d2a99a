"""`tgrad.explain`, and the other ways to see what tgrad did: the profiler and the log."""

import ast
import html.parser
import inspect
import itertools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.support import leaf, moved
from tgrad.tools.explain.picture import picture


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Scales each row to a mean square of one."""
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


LINE = f"test_explain.py:{rms_norm.__code__.co_firstlineno + 2}"


def report_of(**options):
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for shape in [(4096, 1024), (1024,)]]
    return tgrad.explain(rms_norm, inputs, **options)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_kernels_with_their_lines_bytes_and_reasons():
    report = report_of(target="sm_90")
    forward, backward, finish = report.kernels
    assert (forward.name, forward.phase, backward.phase) == ("rms_norm_forward", "forward", "backward")
    assert forward.lines == [f"{LINE}: pow, mean, add, rsqrt, mul"]
    assert forward.bytes == 4 * (2 * 4096 * 1024 + 1024 + 4096)
    assert "def rms_norm_forward(x_ptr, weight_ptr" in forward.source
    assert finish.stops == ["it needs the partial results of every program of rms_norm_backward"]
    saved = {(value.name, value.is_input) for value in report.saved}
    assert saved == {("x", True), ("weight", True), (f"rsqrt at {LINE}", False)}
    assert report.saved_bytes == 4 * (4096 * 1024 + 1024 + 4096)
    assert report.recomputed == [f"{LINE}: mul"]
    assert all(part in str(report) for part in ("3 kernels, 0 library calls", "32.0 MiB", "recomputed", "fusion stops"))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_graph_for_each_order(order):
    report = report_of(order=order)
    assert len({ast.parse(graph).body[0].name for graph in report.graphs}) == order + 1
    assert {kernel.order for kernel in report.kernels} == set(range(order + 1))
    assert bool(report.saved) == (order > 0)


def test_library_calls_and_modules():
    report = tgrad.explain(nn.Sequential(nn.Conv1d(2, 2, 3), nn.GELU()), leaf(1, 2, 8))
    assert (report.library_calls[0].name, report.library_calls[0].phase) == ("convolution", "forward")
    assert report.kernels[0].stops == ["it reads the result of convolution, a library call"]


def test_show_prints_graphs_sources_and_resources(capsys):
    report = report_of(target="sm_90", order=0)
    report.show(graphs=True, sources=True, resources=True)
    printed = capsys.readouterr().out
    assert "= rsqrt(" in printed and "@triton.jit" in printed
    assert f"{report.kernels[0].resources.registers} registers, 0 B spilled" in printed


def test_the_default_target_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "there-is-none")
    (kernel,) = tgrad.explain(torch.sin, torch.ones(8)).kernels
    assert "restrict" in kernel.source and kernel.resources is None


def test_the_page_is_self_contained_and_escaped(tmp_path):
    attack = '<script src="x">&amp;[bold]'

    def fn(inputs):
        return inputs[attack].sin()

    fn.__name__ = attack
    report = tgrad.explain(fn, {attack: leaf(3)}, target="sm_90")
    report.save(tmp_path / "plan.html", resources=False)
    for page in (Page((tmp_path / "plan.html").read_text()), Page(report._repr_html_())):
        assert attack in page.text and report.kernels[0].source.strip() in page.text
        assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe"}
        assert sum(attributes.get("class") == "kernel" for _, attributes in page.tags) == len(report.kernels)
        ids = {f"#{attributes.get('id')}" for _, attributes in page.tags}
        assert all(attributes["href"] in ids for _, attributes in page.tags if "href" in attributes)
    assert attack in str(report)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_gets_a_picture_without_overlaps(name):
    with torch.device("meta"):
        fn, args = WORKLOADS[name](64)
    report = tgrad.explain(fn, args)
    for stage, steps in zip(report.stages, report.passes.values(), strict=True):
        drawn = picture(stage, steps)
        assert [box.lines[0] for box in drawn.boxes if box.link] and len(drawn.arrows) >= len(steps)
        assert all(box.width / 2 <= box.x <= drawn.width - box.width / 2 for box in drawn.boxes)
        for a, b in itertools.combinations(drawn.boxes, 2):
            assert abs(a.x - b.x) >= (a.width + b.width) / 2 or a.y + a.height <= b.y or b.y + b.height <= a.y


def trimmed(x, weight, scale):
    return rms_norm(x[1:] if len(x) > 3 else x, weight) / scale


def called_at(fn, calls):
    jitted = tgrad.jit(fn, backend="interpreter", strict=True)
    for args in calls:
        jitted(*args)
    return jitted


def test_a_jitted_function_is_explained_by_the_symbolic_trace_that_fits(tmp_path):
    weight = leaf(64)
    jitted = called_at(trimmed, [(leaf(9, 64), weight, 0.5), (leaf(12, 64), weight, 0.25)])
    inputs, before = (leaf(300, 64), weight, 0.75), str(tgrad.stats(jitted))
    report, fixed = (tgrad.explain(jitted, inputs, target="sm_90", free=free) for free in (None, ()))
    rows, scale = report.symbols
    assert (rows[1:], scale[1:]) == (("x.shape[0]", 12, 300), ("scale", 0.25, 0.75))
    assert report.conditions["trace"] == ["x.shape[0] >= 4"]
    assert report.conditions["all plans"] == ["x.shape[0] <= 2400", "x.shape[0] >= 37"]
    assert f"x: f32[{rows.name}, 64]" in report.graphs[0] and f"{scale.name}):" in report.kernels[0].source
    assert f"f32[{rows.name} - 1, 1]" in [value.type for value in report.saved]
    assert (report.saved_bytes, report.kernels[0].bytes) == (fixed.saved_bytes, fixed.kernels[0].bytes)
    assert report.kernels[0].issued_bytes >= report.kernels[0].bytes and report.kernels[0].resources.grid[0] > 1
    assert report.recomputed and str(tgrad.stats(jitted)) == before
    report.save(tmp_path / "plan.html", resources=False)
    for shown in (str(report), Page((tmp_path / "plan.html").read_text()).text):
        assert all(part in shown for part in ("traced at", "0.25", "x.shape[0] >= 4", "x.shape[0] <= 2400"))
    for plain in (fixed, tgrad.explain(jitted, (leaf(3, 64), weight, 0.75))):  # the latter takes the other branch
        assert not plain.symbols and not plain.conditions and "symbol" not in str(plain)


def test_a_jitted_module_is_explained_by_its_symbolic_trace():
    model = called_at(nn.Sequential(nn.Linear(8, 8), nn.GELU()), [[leaf(5, 8)], [leaf(7, 8)]])
    for fn in (model, model.forward):
        report = tgrad.explain(fn, leaf(100, 8))
        assert [(x.source, x.value) for x in report.symbols] == [("input.shape[0]", 100)]
        assert report.saved_bytes == tgrad.explain(fn, leaf(100, 8), free=()).saved_bytes


def test_sizes_that_come_from_values_are_those_of_the_given_inputs():
    def positive_part(x):
        return x[x > 0].sin() * torch.rand(())

    def ramp(count):
        return torch.linspace(-1, 1, count).requires_grad_()

    jitted, state = called_at(positive_part, [[ramp(20)], [ramp(30)]]), torch.get_rng_state()
    report = tgrad.explain(jitted, ramp(100))
    assert [(x.traced, x.value) for x in report.symbols] == [(30, 100), (15, 50)]
    kept = report.symbols[1].name
    assert f"{kept} >= 2" in report.conditions["trace"]
    assert (f"f32[{kept}]", 200) in [(value.type, value.bytes) for value in report.saved]
    assert not tgrad.explain(jitted, (ramp(100) - 0.99).detach().requires_grad_()).symbols  # one element is kept
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_free_axes_and_the_conditions_of_each_plan(target):
    report = report_of(free={"x": {0: "rows", 1: "width"}, "weight": {0: "width"}}, target=target, order=2)
    assert [x[:3] for x in report.symbols] == [("rows", "x.shape[0]", 4096), ("width", "x.shape[1]", 1024)]
    assert "(x: f32[rows, width], weight: f32[width])" in report.graphs[0]
    assert list(report.conditions) == ["trace", "all plans", *report.passes]
    assert report.conditions["trace"] == ["x.shape[0] >= 2", "x.shape[1] >= 2"]
    if target != "cpu":  # offsets have 32 bits
        for title in report.passes:
            assert any(x.startswith("x.shape[0] * x.shape[1] <= 21474") for x in report.conditions[title])
    plain = report_of(target=target, order=2)
    assert (report.saved_bytes, report.kernels[0].bytes) == (plain.saved_bytes, plain.kernels[0].bytes)


def test_free_axes_that_the_code_fixes_or_that_cannot_be_free():
    report = tgrad.explain(lambda x: sum(x[i] for i in range(len(x))), leaf(5, 3), free="x")
    assert "x.shape[0] == 5" in report.conditions["trace"]
    with pytest.raises(ValueError, match=r"at least 2, and x.shape\[0\] is 1"):
        tgrad.explain(rms_norm, (leaf(1, 4), leaf(4)), free="x")
    with pytest.raises(ValueError, match="must name tensors among x, weight"):
        report_of(free={"y": 0})


CAPTURED = torch.zeros(3)


def untraceable(x, count):
    CAPTURED.add_(1)
    count.numpy()
    count.add_(torch.rand(3))
    x.mul_(2).sum().backward()
    return x


def raising(x, count):
    CAPTURED.add_(1)
    count.requires_grad_().detach().add_(torch.rand(3))
    raise KeyError("the user's own")


@pytest.mark.parametrize(("fn", "error"), [(untraceable, tgrad.NotCompilable), (raising, KeyError)])
def test_a_failed_trace_leaves_the_inputs_alone(fn, error):
    source, count = leaf(3), torch.zeros(3)
    x, state = source * 3, torch.get_rng_state()
    with pytest.raises(error):
        tgrad.explain(fn, (x, count))
    assert not (count.any() or count.requires_grad or CAPTURED.any()) and source.grad is None
    assert torch.equal(x, source * 3) and torch.equal(torch.get_rng_state(), state)
    assert torch.autograd.grad(x.sum(), source)[0].eq(3).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown target 'h100'"):
        report_of(target="h100")
    with pytest.raises(ValueError, match="order must be"):
        report_of(order=-1)


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_the_profiler_shows_kernels_by_name(backend, device):
    def swiglu(a, b):
        return F.silu(a) * b

    jitted, args = tgrad.jit(swiglu, backend=backend, strict=True), moved((leaf(8), leaf(8)), device)
    expected = torch.autograd.grad(jitted(*args).sum(), args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        found = torch.autograd.grad(jitted(*args).sum(), args)
    names = [event.name for event in profiler.events() if event.name.startswith("swiglu")]
    assert len(names) == 2 and names == [kernel.name for kernel in tgrad.explain(jitted, args).kernels]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert tgrad.stats(jitted).traces == 1


def test_compiling_and_retracing_are_logged_and_not_printed(caplog, capsys):
    jitted = tgrad.jit(lambda x: x.sin(), backend="c", strict=True)
    with caplog.at_level(logging.INFO, logger="tgrad"):
        jitted(torch.ones(8)), jitted(torch.ones(9))
    assert caplog.messages[0] == "compiled fn forward: 1 kernels, 0 library calls"
    assert caplog.messages[1].startswith("retracing fn") and capsys.readouterr() == ("", "")


def test_a_jitted_function_keeps_its_signature_docstring_and_types():
    jitted = tgrad.jit(rms_norm)
    assert inspect.signature(jitted) == inspect.signature(rms_norm)
    assert (jitted.__name__, jitted.__doc__) == (rms_norm.__name__, rms_norm.__doc__)
    assert inspect.get_annotations(jitted) == inspect.get_annotations(rms_norm)
