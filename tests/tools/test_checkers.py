"""The checkers pass nothing that is wrong, whatever holds the tensors, and no tool leaves a mark."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tgrad
from tests.support import leaf
from tests.tools import test_compare
from tgrad.tools.benchmark.clocks import HostClock

gradcheck = functools.partial(tgrad.gradcheck, backend="interpreter")
gradgradcheck = functools.partial(tgrad.gradgradcheck, backend="interpreter")
compare = functools.partial(tgrad.compare, backend="interpreter")
both_modes = pytest.mark.parametrize("fast_mode", [False, True], ids=["full", "fast"])


class Doubled(torch.autograd.Function):
    """The identity, with a gradient that is twice too large."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g


doubled = Doubled.apply


spoil = test_compare.spoil


def falling_back():
    return pytest.warns(tgrad.EagerFallbackWarning, match="eager gradient")


# Results and arguments of any kind


@dataclasses.dataclass
class Box:
    value: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class SlottedBox:
    value: torch.Tensor


class Linked:
    def __init__(self, value):
        self.itself, self.value = self, value


Pair = collections.namedtuple("Pair", "value other")
RESULTS = {
    "a dataclass in a list": lambda y: [Box(y)],
    "a dataclass in a dataclass": lambda y: Box(Box(y)),
    "slots": lambda y: {"box": SlottedBox(y)},
    "a named tuple": lambda y: Pair(y, None),
    "a distribution": lambda y: torch.distributions.Normal(y, 1.0),
    "a distribution in another": lambda y: torch.distributions.Independent(torch.distributions.Normal(y, 1.0), 1),
    "an object with a cycle": Linked,
    "a mapping of another class": lambda y: collections.UserDict(y=y),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_gradcheck_finds_the_tensors_of_any_result(kind):
    wrap, x = RESULTS[kind], leaf(2)
    assert gradcheck(lambda x: (x * 3, wrap(x.sin())), x, order=2)
    with pytest.raises(tgrad.GradcheckError, match=r"(?s)mismatch for output\[1\].*`Doubled.apply`"):
        gradcheck(lambda x: (x * 3, wrap(doubled(x))), x)
    assert not gradgradcheck(lambda x: wrap(doubled(x).sin()), x, raise_exception=False)


@pytest.mark.parametrize("kind", RESULTS)
def test_compare_finds_the_tensors_of_any_result(kind, spoil):
    wrap, x = RESULTS[kind], leaf(2)
    *outputs, gradient = [row.ok for row in compare(lambda x: wrap(x.sin()), x).rows]
    assert outputs and all(outputs) and gradient
    spoil("cos", lambda y: y * 2)
    assert [row.ok for row in compare(lambda x: wrap(x.sin()), x).rows] == [*outputs, False]


def test_grad_outputs_may_be_an_object_like_the_result():
    assert not gradgradcheck(lambda x: Box(doubled(x).sin()), leaf(2), Box(torch.ones(2)), raise_exception=False)
    with pytest.raises(ValueError, match="leaves every output out"):
        gradgradcheck(torch.sin, leaf(2), [None])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: (x * 3, {doubled(x)}), "inside a set"),
        (lambda x: (x * 3, lambda: doubled(x)), "inside a function"),
        (lambda x: (x * 3, (doubled(x) for _ in range(2))), "inside a generator"),
        (lambda x: Box(functools.partial(torch.mul, doubled(x))), "inside a partial"),
        (lambda x: doubled(x).sum().item(), "returns a float with no tensor"),
        (lambda x: None, "returns a NoneType with no tensor"),
    ],
)
def test_gradcheck_refuses_a_result_that_it_cannot_check(fn, message):
    with pytest.raises(ValueError, match=message):
        gradcheck(fn, leaf(2), raise_exception=False)


def test_compare_says_what_it_has_not_compared():
    with pytest.raises(ValueError, match="nothing to compare"):
        compare(lambda x: None, leaf(2))
    with torch.no_grad():
        assert "No gradient was compared" in str(compare(torch.sin, leaf(2)))


@both_modes
@pytest.mark.parametrize("derived", [False, True])
@pytest.mark.parametrize("wrap", [Box, SlottedBox, lambda w: Pair(w, 1), lambda w: types.SimpleNamespace(value=w)])
def test_gradcheck_finds_the_tensors_of_any_argument(wrap, derived, fast_mode):
    source = leaf(2, dtype=torch.float64)
    w = source.exp() if derived else source
    options = {"fast_mode": fast_mode, "check_captured": False}
    assert gradcheck(lambda x, box: x * box.value.sin(), (leaf(2), wrap(w)), order=2, **options)
    for wrong in (doubled, torch.detach):
        with pytest.raises(tgrad.GradcheckError, match=r"with respect to input 1 \(`box"):
            gradcheck(lambda x, box, wrong=wrong: x * wrong(box.value), (leaf(2), wrap(w)), **options)
    assert compare(lambda x, box: x * box.value, (leaf(2), wrap(w))).ok
    assert torch.equal(torch.autograd.grad(w.sum(), source)[0], w if derived else torch.ones_like(w))


# Captured tensors


class Scale(nn.Module):
    def __init__(self, through):
        super().__init__()
        self.weight, self.through = nn.Parameter(torch.randn(2)), through

    def forward(self, x):
        return x * self.through(self.weight)


GLOBAL_MODEL = Scale(doubled)


@both_modes
def test_gradcheck_covers_the_parameters_of_a_captured_module(fast_mode):
    right, wrong = Scale(torch.sin), Scale(doubled)
    for x in (leaf(2), torch.randn(2)):
        assert gradcheck(lambda x: right(x), x, order=2, fast_mode=fast_mode)
        with pytest.raises(tgrad.GradcheckError, match=r"(?s)captured `wrong.weight`.*`Doubled.apply`"):
            gradcheck(lambda x: wrong(x), x, fast_mode=fast_mode)
    with pytest.raises(tgrad.GradcheckError, match=r"captured `GLOBAL_MODEL.weight`"):
        gradcheck(lambda x: GLOBAL_MODEL(x), leaf(2), fast_mode=fast_mode)
    with pytest.raises(tgrad.GradcheckError, match=r"input 0 \(`model"):
        gradcheck(lambda model, x: model(x), (wrong, leaf(2)), fast_mode=fast_mode)
    assert gradcheck(lambda x: wrong(x), leaf(2), fast_mode=fast_mode, check_captured=False)


def test_a_captured_module_under_no_grad_is_a_constant():
    teacher, fixed = Scale(torch.sin), torch.randn(2)
    assert gradcheck(lambda x: x * torch.no_grad()(teacher)(fixed), leaf(2))


def test_a_captured_tensor_with_a_history():
    source = leaf(2)
    derived = source.exp()
    assert gradcheck(lambda x: x * derived.sin(), leaf(2))
    with pytest.raises(ValueError, match="cannot take higher derivatives by captured `derived`"):
        gradgradcheck(lambda x: x * derived.sin(), leaf(2))
    assert not gradcheck(lambda x: x * doubled(derived), leaf(2), raise_exception=False)
    with pytest.raises(ValueError, match="cannot move captured `source` without captured `derived`"):
        gradcheck(lambda x: x * source * derived, leaf(2))
    assert compare(lambda x: x * source * derived, leaf(2)).ok
    derived.sum().backward()
    assert torch.equal(source.grad, derived)


def test_a_pending_graph_of_a_captured_module_stays_whole():
    model, x = Scale(torch.sin), leaf(2)
    pending = model(x).sum()
    assert gradcheck(lambda x: model(x), x, order=2, check_forward_ad=True)
    assert torch.equal(torch.autograd.grad(pending, model.weight)[0], x * model.weight.cos())


def test_a_parameter_that_is_captured_twice():
    model = Scale(torch.sin)
    weight = model.weight
    assert gradcheck(lambda x: model(x) * weight, leaf(2), order=2, check_forward_ad=True)
    assert not gradcheck(lambda x: model(x) * doubled(weight), leaf(2), raise_exception=False)


def test_an_argument_that_receives_a_result_is_an_output():
    def fn(x, out, through):
        out.copy_(through(x))
        return x * 3

    with falling_back():
        assert gradcheck(fn, (leaf(2), torch.zeros(2), torch.sin), order=2)
        assert gradgradcheck(fn, (leaf(2), torch.zeros(2), torch.sin), torch.ones(2))
        with pytest.raises(tgrad.GradcheckError, match=r"input 1 \(`out`\) afterwards"):
            gradcheck(fn, (leaf(2), torch.zeros(2), doubled))


def test_compare_tells_apart_captured_tensors_of_one_name():
    def scaling():
        weight = leaf(2)
        return lambda x: x * weight

    first, second = scaling(), scaling()
    assert len(compare(lambda x: first(x) + second(x).sin(), torch.ones(2)).rows) == 3


# Tolerances


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("name", ["eps", "atol", "rtol", "nondet_tol"])
def test_tolerances_must_be_finite_and_not_negative(check, name):
    for value in (-1.0, math.nan, math.inf):
        with pytest.raises(ValueError, match=f"{name} must be finite and"):
            check(doubled, leaf(2), raise_exception=False, **{name: value})
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        check(doubled, leaf(2), **{name: "1e-3"})


def test_a_step_that_moves_nothing_is_refused():
    with pytest.raises(ValueError, match="too small to change input 0"):
        gradcheck(lambda x: x.detach() * 2, leaf(2), eps=1e-30)


@both_modes
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_derivatives_below_the_usual_atol_are_checked(dtype, fast_mode):
    x, w = leaf(5, dtype=dtype), leaf(5, dtype=dtype)
    assert gradcheck(lambda x, w: x.softmax(0).sum() + w.sin().sum() * 1e-6, (x, w), fast_mode=fast_mode)
    with pytest.raises(tgrad.GradcheckError, match=r"(?s)input 1 \(`w`\).*`Doubled.apply`"):
        gradcheck(lambda x, w: x.sin().sum() + doubled(w).sum() * 1e-6, (x, w), fast_mode=fast_mode)


def test_the_mean_of_many_terms_is_checked():
    x = leaf(300_000)
    assert gradcheck(lambda x: x.sin().mean(), x, fast_mode=True)
    assert not gradcheck(lambda x: doubled(x).sin().mean(), x, fast_mode=True, raise_exception=False)


def test_fast_mode_does_not_excuse_everything_beside_a_huge_output():
    assert not gradcheck(
        lambda x: doubled(x) + 1e11, leaf(3, dtype=torch.float64), fast_mode=True, raise_exception=False
    )


def test_an_output_without_a_gradient_does_not_loosen_the_tolerance():
    def fn(x):
        return 0.97 * x + 0.03 * doubled(x), x.detach().bfloat16()

    assert not gradcheck(fn, leaf(2, dtype=torch.float64), raise_exception=False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sin().masked_fill(x > 0, -1e9),
        lambda x: x.sin() + (x > 0) * -1e4,
        lambda x: x.sin().masked_fill(x > 0, torch.finfo(x.dtype).min),
        lambda x: x.sin() + (x[:1] * 0 + 1 + 1e-10 > 1) * (x == x.max()),
        lambda x: x.sin() if x.dtype == torch.float32 else x.cos(),
    ],
    ids=["a mask", "an added mask", "a mask by dtype", "a step that float64 takes", "another function in float64"],
)
def test_a_few_odd_elements_do_not_excuse_the_others(fn, spoil):
    x = torch.randn(50)
    assert compare(fn, x).ok
    spoil("sin", lambda y: y * 1.01)
    assert not compare(fn, x).ok


def test_a_gradient_that_only_eager_rounds_to_zero_passes():
    result = compare(lambda x: (x + 15).sigmoid(), leaf(12, dtype=torch.bfloat16))
    assert result.ok and result.rows[1].closer == "compiled"


def test_compare_sees_a_backward_pass_that_ignores_the_cotangent_of_a_loss(spoil):
    spoil("mul", lambda y: y.sign())  # right for a cotangent of 1, since the slope is 1
    assert [row.ok for row in compare(lambda x: x.sin(), torch.zeros((), requires_grad=True)).rows] == [True, False]


def test_compare_sees_a_write_to_an_input_that_eager_only_reads(spoil):
    x = torch.ones(3)
    spoil("sin", lambda y: y + x.zero_())
    assert [row.name for row in compare(lambda x: x.sin(), x).rows if not row.ok] == ["x afterwards"]
    assert x.eq(1).all()


# Sparse gradients

IDS = torch.tensor([[1, 2], [1, 0]])
SPARSE = {
    "embedding": lambda w: F.embedding(IDS, w, sparse=True).sin(),
    "embedding bag": lambda w: F.embedding_bag(IDS, w, sparse=True).sin(),
    "gather": lambda w: w.gather(0, IDS, sparse_grad=True).sin(),
}


@pytest.mark.parametrize("case", SPARSE)
def test_sparse_gradients(case, spoil):
    fn, w = SPARSE[case], leaf(4, 3)
    fn(w).sum().backward()
    before = w.grad.to_dense()
    result = compare(fn, w)
    assert result.ok and result.rows[1].type == "f32[4, 3] sparse_coo" and result.rows[1].eager_error < 1e-6
    assert gradcheck(fn, w) and not gradcheck(lambda w: doubled(fn(w)), w, raise_exception=False)
    spoil("cos", lambda y: y * 2)
    assert "gradient of w: " in str(compare(fn, w))
    assert w.grad.is_sparse and torch.equal(w.grad.to_dense(), before)


# What the tools leave behind


class Stateful(nn.Module):
    """Changes a buffer in a way that bumps no version and one that its result depends on, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        return self.norm(x) * self.count.add_(1) + 0 * torch.rand(2)


class Uncompilable(Stateful):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(2))
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        x.detach().numpy()
        self.norm.weight.data = self.norm.weight.data.clone()
        self.average = self.average + 1 + 0 * torch.rand(2, generator=self.generator)
        return super().forward(x) * self.average


@contextlib.contextmanager
def leaving_no_mark(model):
    model.norm.bias.grad = torch.ones(2)
    tensors = model.state_dict(keep_vars=True)
    facts = [(x.data_ptr(), x.dtype, x._version) for x in tensors.values()]
    generators = [torch.default_generator, *(x for x in vars(model).values() if isinstance(x, torch.Generator))]
    values, states = copy.deepcopy(tensors), [generator.get_state() for generator in generators]
    yield
    assert all(x is tensors[name] for name, x in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close(tensors, values, rtol=0, atol=0)
    assert [(x.data_ptr(), x.dtype, x._version) for x in tensors.values()] == facts
    assert all(map(torch.equal, states, [generator.get_state() for generator in generators]))
    assert model.norm.weight.grad is None and model.norm.bias.grad.eq(1).all()


TOOLS = {
    "gradcheck": gradcheck,
    "fast gradcheck": functools.partial(gradcheck, fast_mode=True),
    "gradcheck of inputs": functools.partial(gradcheck, check_captured=False),
    "gradgradcheck": gradgradcheck,
    "compare": compare,
    "explain": tgrad.explain,
    "benchmark": functools.partial(tgrad.benchmark, backend="interpreter", against="eager", rounds=2),
}


@pytest.mark.parametrize("captured", [True, False])
@pytest.mark.parametrize("tool", TOOLS)
def test_no_tool_leaves_a_mark(tool, captured, monkeypatch):
    monkeypatch.setattr(HostClock, "round_seconds", 0)
    model, x = Stateful(), leaf(3, 2)
    with leaving_no_mark(model):
        assert TOOLS[tool]((lambda x: model(x)) if captured else model, x)


@pytest.mark.parametrize("tool", [*TOOLS, "export"])
def test_no_tool_leaves_a_mark_on_a_module_that_it_cannot_compile(tool, tmp_path):
    model, x = Uncompilable(), leaf(3, 2)
    run = TOOLS.get(tool, functools.partial(tgrad.export, path=tmp_path / "f.py"))
    with leaving_no_mark(model), falling_back() if "gradcheck" in tool else pytest.raises(tgrad.NotCompilable):
        assert run(lambda x: model(x), x)


@pytest.mark.parametrize("tool", ["compare", "explain", "benchmark"])
def test_a_whole_training_step_is_undone(tool):
    model, x = Stateful(), leaf(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)

    def step(x):
        model(x).sin().sum().backward()
        optimizer.step()

    with leaving_no_mark(model), contextlib.nullcontext() if tool == "explain" else pytest.raises(tgrad.NotCompilable):
        assert TOOLS[tool](step, x).effects


def test_a_failed_gradcheck_leaves_no_mark():
    model, x = Stateful(), leaf(3, 2)
    with leaving_no_mark(model), pytest.raises(tgrad.GradcheckError, match=r"`Doubled\.apply`"):
        gradcheck(lambda x: doubled(model(x)), x)
