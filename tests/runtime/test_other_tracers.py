"""torch.fx, torch.export and TorchScript see the plain code. torch.compile leaves a jitted call to tgrad."""

import contextlib
import functools
import inspect
import io
import math
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tgrad

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
same = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
X, OTHER = torch.linspace(-1, 1, 6).view(2, 3), torch.linspace(3, 1, 6).view(2, 3)


def counts(jitted):
    stats = tgrad.stats(jitted)
    return stats.compiled_calls, stats.eager_calls


def wave(x: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
    return F.gelu(x).sin() * gain


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift = nn.Linear(3, 3), nn.Parameter(torch.randn(3))
        self.register_buffer("scale", torch.rand(3))

    def forward(self, x):
        return F.gelu(self.linear(x) + self.shift) * self.scale / math.sqrt(x.size(-1))


class Table(nn.Module):
    """It takes no argument, so no proxy reaches it."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(3))

    def forward(self):
        return self.rows.cos()


class Parent(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.block, self.head, self.table = wrap(Block()), wrap(nn.Linear(3, 3)), wrap(Table())

    def forward(self, x):
        return self.head(self.block(x)) + self.table()


def with_method(wrap):
    class Decorated(Block):
        @wrap
        def forward(self, x):
            return F.gelu(self.inner(x)) + self.shift

        @wrap
        def inner(self, x):
            return self.linear(x) * math.sqrt(x.size(-1))

    return Decorated()


def with_function(wrap):
    in_closure = wrap(wave)

    class Calling(Block):
        def __init__(self):
            super().__init__()
            self.held = in_closure

        def forward(self, x):
            return in_closure(self.linear(x), 3.0)

    return Calling()


class Holding(Block):
    def __init__(self, wrap):
        super().__init__()
        self.activation = wrap(wave)

    def forward(self, x):
        return self.activation(self.linear(x))


class Binding:
    """The least that a decorator of methods needs, and nothing of tgrad's."""

    def __init__(self, fn):
        self.fn = fn

    def __call__(self, *args):
        return self.fn(*args)

    def __get__(self, instance, owner):
        return functools.partial(self, instance)


def as_far_as_dynamo_can(form):
    """In one graph, torch 2.11 refuses any instance attribute that has `__get__`. A jitted one gets the same error."""
    try:
        if form == "attribute":
            torch.export.export(Holding(Binding), (X,), strict=True)
    except torch._dynamo.exc.Unsupported as error:
        return pytest.raises(type(error), match=str(error).splitlines()[0])
    return contextlib.nullcontext()


FORMS = {
    "module": lambda wrap: wrap(Block()),
    "sequential": lambda wrap: wrap(nn.Sequential(Block(), nn.Tanh())),
    "children": Parent,
    "nested": lambda wrap: wrap(Parent(wrap)),
    "method": with_method,
    "function": with_function,
    "attribute": Holding,
}


def saved_and_loaded(scripted):
    """Saving fails if any Python call is left in it."""
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "fx": torch.fx.symbolic_trace,
    "export": lambda module: torch.export.export(module, (X,), strict=False).module(),
    "strict export": lambda module: torch.export.export(module, (X,), strict=True).module(),
    "script": lambda module: saved_and_loaded(torch.jit.script(module)),
    "trace": lambda module: saved_and_loaded(torch.jit.trace(module, X, check_trace=False)),
}


def both(form):
    for wrap in (jit, lambda fn: fn):
        torch.manual_seed(0)
        yield FORMS[form](wrap)


def operations(traced):
    if isinstance(traced, torch.fx.GraphModule):
        return [(node.op, str(node.target)) for node in traced.graph.nodes]
    return [node.kind() for node in traced.inlined_graph.nodes()]


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("form", FORMS)
def test_a_tracer_sees_the_plain_module(form, tracer):
    jitted, plain = both(form)
    jitted(X)  # a trace that is at hand must not be used
    before = counts(jitted)
    with as_far_as_dynamo_can(form) if tracer == "strict export" else contextlib.nullcontext():
        got, expected = TRACERS[tracer](jitted), TRACERS[tracer](plain)
        assert counts(jitted) == before
        assert operations(got) == operations(expected)
        same(got.state_dict(), expected.state_dict())
        same(jitted(OTHER), plain(OTHER))
        assert counts(jitted) == (2 * before[0], 0)
        same(got(OTHER), plain(OTHER))


def scaled_sum(*xs, gain=2.0):
    return (xs[0] + xs[1]) * gain


def test_tracers_take_a_jitted_function():
    jitted = jit(wave)
    for traced in (torch.fx.symbolic_trace(jitted), torch.jit.script(jitted), make_fx(lambda x: jitted(x))(X)):
        same(traced(OTHER), wave(OTHER))
    same(torch.jit.trace(jitted, X, check_trace=False)(OTHER), wave(OTHER))
    assert torch.fx.symbolic_trace(jit(scaled_sum)).code == torch.fx.symbolic_trace(scaled_sum).code
    assert counts(jitted) == (0, 0)


def test_only_readers_of_source_take_it_for_a_function():
    jitted = jit(wave)
    assert inspect.getsourcefile(jitted) == __file__
    assert not isinstance(jitted, FunctionType)  # cloudpickle's test
    assert not inspect.isfunction(jit(torch.sin))


def test_torchscript_finds_exported_methods():
    class Exporting(Block):
        @jit
        @torch.jit.export
        def inside(self, x):
            return x + self.shift

        @torch.jit.export
        @jit
        def outside(self, x):
            return x - self.shift

    module = Exporting()
    scripted = saved_and_loaded(torch.jit.script(module))
    same([scripted.inside(X), scripted.outside(X)], [X + module.shift, X - module.shift])


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_paths_of_submodules(strict):
    def paths(module):
        graph = torch.export.export(module, (X,), strict=strict).graph
        return [[path for path, _ in node.meta.get("nn_module_stack", {}).values()] for node in graph.nodes]

    jitted, plain = both("nested")
    assert paths(jitted) == paths(plain)


# torch.compile


class Dynamo:
    """Compiles to nothing, and lists the operations that it is given and the files of the frames that it starts on."""

    def __init__(self):
        self.operations, self.files = [], set()

    def backend(self, graph, inputs):
        self.operations += [getattr(node.target, "__name__", node.target) for node in graph.graph.nodes]
        return graph

    def compile(self, fn, **options):
        return torch.compile(fn, backend=self.backend, **options)

    def own_files(self):
        return {file for file in self.files if "<tgrad" in file or file.startswith(str(Path(tgrad.__file__).parent))}


@pytest.fixture
def dynamo():
    from torch._dynamo.convert_frame import input_codes

    torch.compiler.reset()
    spy = Dynamo()
    yield spy
    spy.files = {code().co_filename for code in input_codes.seen if code() is not None}
    torch.compiler.reset()
    assert spy.own_files() == set()


@pytest.mark.parametrize("form", FORMS)
def test_torch_compile_leaves_a_jitted_call_to_tgrad(form, dynamo):
    def step(module, x):
        loss = module(x.exp()).square().sum()
        loss.backward()
        return loss

    jitted, plain = both(form)
    compiled = dynamo.compile(step)
    same([compiled(jitted, X), compiled(jitted, OTHER)], [step(plain, X), step(plain, OTHER)])
    same(*([p.grad for p in module.parameters()] for module in (jitted, plain)))
    assert "exp" in dynamo.operations
    assert "gelu" not in dynamo.operations
    inside, traces = counts(jitted)[0], tgrad.stats(jitted).traces
    same(jitted(X), plain(X))
    assert inside > 0
    assert (counts(jitted), tgrad.stats(jitted).traces) == ((inside * 3 // 2, 0), traces)


def test_torch_compile_calls_the_forward_that_a_library_assigned(dynamo):
    jitted = jit(plain := Block())
    inner = jitted.forward
    jitted.forward = lambda x: inner(x) * 2
    same(dynamo.compile(lambda x: jitted(x.exp()))(X), plain(X.exp()) * 2)
    assert counts(jitted) == (1, 0)


def test_torch_compile_of_the_jitted_thing_itself(dynamo):
    module = Block()
    for jitted, plain in ((jit(wave), wave), (jit(module), module), (jit(module).forward, module)):
        same([dynamo.compile(jitted)(X), jitted(X)], [plain(X)] * 2)
        assert counts(jitted) == (2, 0)
    assert dynamo.operations == []


@pytest.mark.parametrize("form", ["nested", "method", "function", "attribute"])
def test_fullgraph_takes_the_plain_code(form, dynamo):
    jitted, plain = both(form)
    with as_far_as_dynamo_can(form):
        same(dynamo.compile(lambda x: jitted(x), fullgraph=True)(X), plain(X))
        assert "gelu" in dynamo.operations
    same(jitted(X), plain(X))
    assert counts(jitted)[0] > 0


def test_jit_and_transforms_inside_torch_compile(dynamo):
    def derivatives(x, library, **options):
        _, pull_back = library.vjp(wave, x, **options)
        slope = library.grad(lambda x: wave(x).sum(), **options)(x)
        return slope, pull_back(x), library.jvp(wave, (x,), (x,), **options)

    got = dynamo.compile(lambda x: (derivatives(x, tgrad, backend="interpreter", strict=True), jit(wave)(x)))(X)
    same(got, (derivatives(X, torch.func), wave(X)))
    assert "gelu" not in dynamo.operations


def test_a_jitted_branch_of_cond():
    same(torch.cond(X.sum() > -1, jit(wave), torch.cos, (X,)), wave(X))


WITHOUT_DYNAMO = """
import sys, torch, tgrad
model = tgrad.jit(torch.nn.Linear(3, 2), backend="interpreter", strict=True)
for _ in range(2):
    model(torch.ones(3)).sum().backward()
assert tgrad.stats(model).compiled_calls == 2
assert "torch._dynamo" not in sys.modules
"""


def test_dynamo_is_never_imported():
    subprocess.run([sys.executable, "-c", WITHOUT_DYNAMO], check=True)


@pytest.mark.parametrize("mode", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")])
def test_a_function_that_has_drawn_runs_under_a_mode_and_a_transform(mode):
    def fn(x):
        return F.dropout(x).sin().sum()

    jitted, x = tgrad.jit(fn), torch.randn(8)
    with torch.no_grad():
        jitted(x)
    assert tgrad.stats(jitted).compiled_calls == 1
    torch.manual_seed(0)
    expected = torch.func.grad(fn)(x)
    torch.manual_seed(0)
    with pytest.warns(tgrad.EagerFallbackWarning, match="called under"), mode():
        torch.testing.assert_close(torch.func.grad(jitted)(x), expected)
