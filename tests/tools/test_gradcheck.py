"""gradcheck passes right gradients, and catches, names and locates wrong ones."""

import contextlib
import inspect
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.gradcheck import GradcheckError as TorchGradcheckError

import tgrad
from tgrad import ir
from tgrad.ir.node import PRIMITIVES
from tgrad.runtime.backends import Compiler
from tgrad.tools.gradcheck import progress

pytestmark = pytest.mark.filterwarnings("error::tgrad.EagerFallbackWarning")
both_modes = pytest.mark.parametrize("fast_mode", [False, True], ids=["full", "fast"])
LOW_PRECISION = [torch.float32, torch.float16, torch.bfloat16]


def leaf(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def passes(fn, inputs, *rest, check=tgrad.gradcheck, **options):
    return check(fn, inputs, *rest, **{"backend": "interpreter", **options}) is True


def failure(fn, inputs, *rest, **options):
    with pytest.raises(tgrad.GradcheckError) as caught:
        passes(fn, inputs, *rest, **options)
    return str(caught.value)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}\n"


@contextlib.contextmanager
def planted(name, rule):
    """Gives a primitive the derivative `rule(g, x)`."""
    primitive = PRIMITIVES[name]
    right = primitive.derivative
    object.__setattr__(primitive, "derivative", lambda node, g, _: [rule(g, *node.inputs)])
    try:
        yield
    finally:
        object.__setattr__(primitive, "derivative", right)


def sine_with(rule, **methods):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return rule(g, *ctx.saved_tensors)

    for name, method in methods.items():
        setattr(Sine, name, staticmethod(method))
    return Sine


def around(sine):
    def model(x, w):
        hidden = x.tanh() * 2
        wave = sine(hidden)
        return w * 3, wave.exp() * w

    return model


# Right gradients


def test_compiled_gradients_pass_to_second_order(backend, device):
    inputs = leaf(2, 3, device=device), leaf(3, device=device)
    assert passes(lambda x, w: (x * w).softmax(-1), inputs, backend=backend)
    assert passes(lambda x: x.sin(), leaf(2, device=device), backend=backend, order=2, fast_mode=True)


def test_complex_inputs_and_outputs_pass(backend, device):
    z = leaf(2, dtype=torch.complex128, device=device)
    assert passes(lambda z: z * z.conj() * z, z, backend=backend, fast_mode=True)


@pytest.mark.parametrize(("dtype", "fast_mode"), [(torch.complex128, False), (torch.complex64, True)])
def test_real_and_complex_values_mix(dtype, fast_mode):
    inputs = leaf(2, dtype=dtype).detach().conj().requires_grad_(), leaf(2, dtype=dtype.to_real())
    assert passes(lambda z, x: (z.abs() * x, z.exp() * x), inputs, order=2, fast_mode=fast_mode, check_forward_ad=True)


@both_modes
def test_arguments_and_outputs_of_any_structure(fast_mode):
    def fn(xs, power, table, index, *, scale):
        total = xs[0] ** power * xs[1][0] * table["w"][index] * scale
        return {"total": total, "rest": [total.detach(), index + 1, None, "text", xs[0][:0], xs[0]]}

    inputs = [[leaf(2), [leaf(2)]], 3, {"w": leaf(3), "unused": leaf(1), "empty": leaf(0)}, torch.tensor([2, 0])]
    assert passes(fn, inputs, kwargs={"scale": leaf()}, order=2, fast_mode=fast_mode)


def test_repeated_expanded_and_derived_inputs():
    x = leaf(3)
    assert passes(lambda a, b, c, d: a * b * c * d, (x, x, x.exp(), leaf(1).expand(3)))


@pytest.mark.parametrize("wrap", [lambda m: m, tgrad.jit, lambda m: m.forward], ids=["plain", "jitted", "method"])
def test_a_modules_parameters_are_checked(wrap):
    model = wrap(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    assert passes(model, torch.randn(1, 2), order=2)
    with planted("tanh", lambda g, x: g):
        message = failure(model, torch.randn(1, 2))
    assert "parameter `0." in message
    assert "`tanh`" in message


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_inputs_that_the_function_reaches_through_a_closure(dtype):
    model, x = nn.Linear(2, 2, dtype=dtype), torch.randn(3, 2, dtype=dtype)
    before = [(p.data_ptr(), p.dtype) for p in model.parameters()]
    assert passes(lambda *_: model(x).sin(), tuple(model.parameters()), order=2)
    with planted("sin", lambda g, x: g):
        assert "`sin`" in failure(lambda *_: model(x).sin(), tuple(model.parameters()))
    assert [(p.data_ptr(), p.dtype) for p in model.parameters()] == before


def test_functions_that_differentiate_or_call_jitted_ones():
    inner = tgrad.jit(torch.sin, backend="interpreter", strict=True)
    assert passes(lambda x: torch.autograd.grad(inner(x).sum(), x, create_graph=True)[0], leaf(2, dtype=torch.float32))
    assert tgrad.stats(inner).eager_calls == 0


def test_a_jitted_functions_back_end_is_the_default():
    jitted = tgrad.jit(lambda x: x.sin(), backend="interpreter")
    with planted("sin", lambda g, x: g):
        assert "backend='interpreter'" in failure(jitted, leaf(2), backend=None)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_masked_ignores_the_unspecified_elements_of_sparse_inputs(layout):
    x = torch.tensor([[0.0, 2.0], [3.0, 0.0]], dtype=torch.float64).to_sparse(layout=layout).requires_grad_()
    stored = x.detach().to_dense() != 0

    def fn(x):
        dense = x.to_dense()
        return torch.where(stored, dense, dense.detach())

    with pytest.warns(tgrad.EagerFallbackWarning):
        assert passes(fn, x, masked=True)
        assert not passes(fn, x, masked=False, raise_exception=False)


# Low precision


def test_low_precision_on_each_back_end(backend, device):
    assert passes(lambda x: x.tanh() * x, leaf(5, dtype=torch.bfloat16, device=device), backend=backend)


@both_modes
@pytest.mark.parametrize("dtype", LOW_PRECISION)
def test_low_precision_models_pass(dtype, fast_mode):
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 2), nn.LogSoftmax(-1)).to(dtype)
    assert passes(model, leaf(2, 3, dtype=dtype), fast_mode=fast_mode)


@pytest.mark.parametrize("dtype", LOW_PRECISION)
def test_captured_and_created_tensors_and_casts_are_widened_too(dtype):
    weight = torch.randn(3, 3, dtype=dtype)

    def fn(x):
        out = torch.zeros(2, 3)
        out[0] = (x @ weight).float().sin()
        return out.to(dtype)

    assert passes(fn, leaf(3, dtype=dtype), order=2)


@both_modes
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.02), (torch.float16, 1.05), (torch.bfloat16, 1.2)])
def test_a_small_error_is_caught_in_low_precision(dtype, factor, fast_mode):
    sine = sine_with(lambda g, x: g * x.cos() * factor)
    assert "derivative of `Sine.apply`" in failure(sine.apply, leaf(8, dtype=dtype), fast_mode=fast_mode)


@both_modes
@pytest.mark.parametrize("dtype", LOW_PRECISION)
def test_cancellation_is_forgiven_but_a_small_wrong_gradient_is_not(dtype, fast_mode):
    x = leaf(6, dtype=dtype)
    assert passes(lambda x: x.softmax(0).sum() * 10 + (x * 3).tanh().sum() * 1e-3, x, fast_mode=fast_mode)
    with planted("sin", lambda g, x: -g * ir.cos(x)):
        assert "derivative of `sin`" in failure(lambda x: x.sin() * 1e-3, x, fast_mode=fast_mode)


def test_differences_do_not_trust_a_wrong_vmap_rule():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda ctx, g: g * 3)
        vmap = staticmethod(lambda info, axes, x: (x * 3, axes[0]))

    assert "numerical   2 " in failure(Double.apply, leaf(20))


# Planted rules

WRONG_PRIMITIVES = {
    "scaled": lambda g, x: g * ir.cos(x) * 1.02,
    "permuted": lambda g, x: ir.flip(g * ir.cos(x), 0),
    "ignores the cotangent": lambda g, x: ir.cos(x),
    "missing": lambda g, x: None,
}
WRONG_FUNCTIONS = {
    "scaled": lambda g, x: g * x.cos() * 1.02,
    "permuted": lambda g, x: (g * x.cos()).flip(0),
    "ignores the cotangent": lambda g, x: x.cos(),
    "missing": lambda g, x: None,
}


@both_modes
@pytest.mark.parametrize("kind", WRONG_PRIMITIVES)
def test_a_wrong_primitive_is_located(kind, fast_mode):
    model = around(torch.sin)
    with planted("sin", WRONG_PRIMITIVES[kind]):
        message = failure(model, (leaf(4), leaf(4)), fast_mode=fast_mode)
    assert "output[1] with respect to input 0 (`x`)" in message
    assert f"goes wrong in the derivative of `sin`:\n  {line_of(model, 'wave =')}" in message


@both_modes
@pytest.mark.parametrize("kind", WRONG_FUNCTIONS)
def test_a_wrong_function_is_located(kind, fast_mode):
    model = around(sine_with(WRONG_FUNCTIONS[kind]).apply)
    message = failure(model, (leaf(4), leaf(4)), fast_mode=fast_mode)
    assert f"goes wrong in the derivative of `Sine.apply`:\n  {line_of(model, 'wave =')}" in message


def test_a_wrong_rule_is_located_on_each_back_end(backend, device):
    with planted("sin", WRONG_PRIMITIVES["scaled"]):
        assert "derivative of `sin`" in failure(lambda x: x.sin(), leaf(2, device=device), backend=backend)


@both_modes
def test_a_missing_conjugate_is_located(fast_mode):
    z = leaf(3, dtype=torch.complex128)
    assert passes(sine_with(lambda g, z: g * z.cos().conj()).apply, z, fast_mode=fast_mode)
    message = failure(sine_with(lambda g, z: g * z.cos()).apply, z, fast_mode=fast_mode)
    assert "imaginary part" in message
    assert "derivative of `Sine.apply`" in message


def test_the_wrong_rule_nearest_the_output_is_named():
    with planted("tanh", lambda g, x: g), planted("exp", lambda g, x: g * 5):
        assert "derivative of `exp`" in failure(around(torch.sin), (leaf(2), leaf(2)))


def test_a_wrong_library_derivative_is_located():
    @torch.library.custom_op("gradcheck_test::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(lambda ctx, g: 2 * g)
    assert "cube" in failure(lambda x: cube(x.sin()).exp(), leaf(3))


@both_modes
def test_a_primitive_that_is_right_only_to_first_order(fast_mode):
    model, inputs = around(torch.sin), (leaf(2), leaf(2))
    with planted("sin", lambda g, x: g * ir.stop_gradient(ir.cos(x))):
        assert passes(model, inputs, fast_mode=fast_mode)
        message = failure(model, inputs, check=tgrad.gradgradcheck, fast_mode=fast_mode)
    assert "at order 2" in message
    assert "goes wrong at `sin`" in message
    assert line_of(model, "wave =") in message


@both_modes
def test_a_function_that_is_right_only_to_first_order(fast_mode):
    def backward(g, x):
        slope = x.detach().cos()
        return g * slope

    sine, x = sine_with(backward), leaf(3)
    assert passes(sine.apply, x, fast_mode=fast_mode)
    message = failure(sine.apply, x, order=2, fast_mode=fast_mode)
    assert "autograd does not follow" in message
    assert line_of(backward, "slope =") in message


def test_order_reaches_an_error_in_the_third_derivative():
    x = leaf(2)
    with planted("cos", lambda g, x: g * -ir.stop_gradient(ir.sin(x))):
        assert passes(torch.sin, x, order=2)
        assert "at order 3" in failure(torch.sin, x, order=3)
        assert "at order 3" in failure(torch.sin, x, order=3, check=tgrad.gradgradcheck)
    assert passes(torch.sin, x, order=4, fast_mode=True)


def test_once_differentiable_fails_at_second_order():
    sine = sine_with(None, backward=torch.autograd.function.once_differentiable(lambda ctx, g: g * 0))
    assert "once_differentiable" in failure(lambda x: sine.apply(x) * x, leaf(2), check=tgrad.gradgradcheck)


def test_a_harmless_detach_is_not_blamed_for_a_harmful_one():
    def fn(x):
        top = x.max().detach()
        total = (x - top).exp().sum().log() + top
        return total + 0.5 * x[0].sin().detach()

    assert line_of(fn, "return") in failure(fn, leaf(3))
    assert "autograd does not follow" in failure(lambda x: x.detach() * 2, leaf(2))


def test_wrong_kernels_are_told_from_wrong_rules(monkeypatch):
    build = Compiler.build

    def miscompile(self, job):
        program = build(self, job)
        return (lambda inputs: [g * 1.5 for g in program(inputs)]) if job.phase == "backward" else program

    monkeypatch.setattr(Compiler, "build", miscompile)
    assert "Every derivative rule is right here; only the kernels differ" in failure(torch.sin, leaf(3))


# What a failure says


@both_modes
def test_the_worst_element_is_named_with_both_values_and_no_dump(fast_mode):
    x = torch.zeros(6, 7, dtype=torch.float64)
    x[4, 5], x[1, 1] = 2 * torch.pi, 0.1
    message = failure(sine_with(lambda g, x: g * (1 + x / torch.pi)).apply, x.requires_grad_(), fast_mode=fast_mode)
    assert "element [4, 5] of the output by element [4, 5] of input 0" in message
    assert "analytical  3 " in message
    assert "numerical   1 " in message
    assert len(message.splitlines()) <= 8


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: x.relu().exp(), "relu"),
        (lambda x: x.relu() - (-x).relu(), "relu"),
        (lambda x: x.floor().sin(), "floor"),
        (lambda x: x.max(0).values, "max"),
    ],
)
@both_modes
def test_a_kink_is_not_called_a_bug(fn, op, fast_mode):
    message = failure(fn, torch.tensor([0.0, -0.5, 0.0], dtype=torch.float64, requires_grad=True), fast_mode=fast_mode)
    assert f"`{op}` has a kink" in message
    assert "not a bug" in message


def test_a_bug_at_a_kink_is_still_a_bug():
    with planted("abs", lambda g, x: g * 3):
        message = failure(torch.abs, torch.zeros(1, dtype=torch.float64, requires_grad=True))
    assert "goes wrong in the derivative of `abs`" in message
    assert "kink" not in message


def test_other_causes_are_explained():
    x = torch.tensor([-1.0, 2.0], dtype=torch.float64, requires_grad=True)
    assert "`sqrt`, which is not finite" in failure(lambda x: torch.where(x > 0, x.sqrt(), x), x)
    assert "function is not finite" in failure(torch.log, x)
    assert "Raise eps" in failure(lambda x: x.sin() + 1e8, x)
    assert "different results for the same inputs" in failure(F.dropout, leaf(30))


def test_a_function_that_cannot_be_compiled_is_checked_eagerly():
    def with_numpy(factor):
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.sin(x.detach().numpy()))

        return around(sine_with(lambda g, x: g * x.cos() * factor, forward=forward).apply)

    with pytest.warns(tgrad.EagerFallbackWarning, match="(?s)cannot be compiled.*eager gradient"):
        assert passes(with_numpy(1), (leaf(2, dtype=torch.float32), leaf(2)), order=2)
        message = failure(with_numpy(2), (leaf(2), leaf(2)))
    assert "(eager)" in message
    assert f"`Sine.apply`:\n  {line_of(around, 'wave =')}" in message


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with contextlib.redirect_stderr(stream):
        assert passes(torch.sin, leaf(2))
    assert ("gradcheck of sin: 1/4 (25%)" in stream.getvalue()) if terminal else not stream.getvalue()


# Torch's keywords


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck"])
def test_every_keyword_has_torchs_default(name):
    ours, theirs = (inspect.signature(getattr(owner, name)).parameters for owner in (tgrad, torch.autograd))
    by_dtype = {"atol": None, "rtol": None}
    assert {key: ours[key].default for key in theirs} == {key: p.default for key, p in theirs.items()} | by_dtype


@pytest.mark.parametrize("options", [{}, {"atol": 0.1}, {"rtol": 0.1}, {"atol": 0, "rtol": 1e-5}, {"eps": 0.5}])
@pytest.mark.parametrize("factor", [1.0005, 1.002])
def test_tolerances_give_torchs_verdict(factor, options):
    sine, x = sine_with(lambda g, x: g * x.cos() * factor), leaf(3)
    expected = torch.autograd.gradcheck(sine.apply, x, raise_exception=False, **options)
    assert tgrad.gradcheck(sine.apply, x, raise_exception=False, backend="interpreter", **options) is expected
    assert issubclass(tgrad.GradcheckError, TorchGradcheckError)


@both_modes
def test_nondet_tol(fast_mode):
    sine = sine_with(lambda g, x: g * x.cos() * (1 + 1e-7 * torch.rand(())))
    with pytest.warns(tgrad.EagerFallbackWarning):
        assert "nondet_tol" in failure(sine.apply, leaf(2), fast_mode=fast_mode)
        assert passes(sine.apply, leaf(2), fast_mode=fast_mode, nondet_tol=1e-6)


def test_a_gradient_for_a_zero_cotangent_must_be_zero():
    assert "not multiplied by grad_output" in failure(sine_with(lambda g, x: g * x.cos() + 1e-9).apply, leaf(2))


def test_check_undefined_grad():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.sin()

    sine = sine_with(lambda g, x: g * x.cos(), forward=forward)
    assert "undefined cotangent" in failure(sine.apply, leaf(2))
    assert passes(sine.apply, leaf(2), check_undefined_grad=False)


def test_check_grad_dtypes():
    x = leaf(2)
    assert passes(torch.sin, x, check_grad_dtypes=True)
    x.grad_dtype = torch.float32
    assert "dtype torch.float32" in failure(torch.sin, x, check_grad_dtypes=True)


def test_check_batched_grad():
    sine = sine_with(lambda g, x: g.item() * x.cos())
    with pytest.warns(tgrad.EagerFallbackWarning):
        assert passes(sine.apply, leaf())
        assert "batched gradients" in failure(sine.apply, leaf(), check_batched_grad=True)


def test_batched_and_forward_checks_pass_on_right_gradients():
    model, inputs = around(torch.sin), (leaf(2), leaf(2))
    assert passes(model, inputs, check_batched_grad=True, check_forward_ad=True, check_batched_forward_grad=True)
    assert passes(model, inputs, check=tgrad.gradgradcheck, check_batched_grad=True, check_fwd_over_rev=True)
    assert passes(nn.Linear(2, 1), torch.randn(2), check_forward_ad=True, check_batched_forward_grad=True)


@both_modes
def test_forward_and_backward_mode_are_checked_apart(fast_mode):
    def right(g, x):
        return g * x.cos()

    bad_forward = sine_with(right, jvp=lambda ctx, t: t).apply
    bad_backward = sine_with(lambda g, x: g, jvp=lambda ctx, t: right(t, *ctx.saved_tensors)).apply
    assert passes(bad_forward, leaf(3), fast_mode=fast_mode)
    assert "forward mode" in failure(bad_forward, leaf(3), fast_mode=fast_mode, check_forward_ad=True)
    assert passes(bad_backward, leaf(3), fast_mode=fast_mode, check_forward_ad=True, check_backward_ad=False)


def test_a_small_wrong_tangent_is_not_taken_for_rounding():
    sine = sine_with(lambda g, x: g * x.cos(), jvp=lambda ctx, t: -t * ctx.saved_tensors[0].cos())
    x = leaf(3, dtype=torch.bfloat16)
    assert "forward mode" in failure(lambda x: sine.apply(x) / 1000, x, check_forward_ad=True)
    assert passes(lambda x: x.softmax(0).sum() + (x * 3).tanh() / 1000, x, check_forward_ad=True)


def test_check_batched_forward_grad():
    sine = sine_with(lambda g, x: g * x.cos(), jvp=lambda ctx, t: t.item() * ctx.saved_tensors[0].cos())
    assert passes(sine.apply, leaf(), check_forward_ad=True)
    assert "batched forward" in failure(sine.apply, leaf(), check_forward_ad=True, check_batched_forward_grad=True)


def test_grad_outputs_of_any_structure():
    def fn(x):
        return x.sin(), [x.argmax(), x.sum().exp()]

    for cotangents in [(leaf(2), leaf()), [leaf(2), [None, leaf()]], (torch.ones(2).double(), None)]:
        assert passes(fn, [leaf(2)], cotangents, check=tgrad.gradgradcheck)
    sine = sine_with(lambda g, x: g * x.detach().cos())
    assert passes(sine.apply, leaf(2), torch.zeros(2).double(), check=tgrad.gradgradcheck)
    assert "at order 2" in failure(sine.apply, leaf(2), torch.ones(2).double(), check=tgrad.gradgradcheck)
    with pytest.raises(ValueError, match="1 tensors, but 2 outputs"):
        passes(fn, leaf(2), leaf(2), check=tgrad.gradgradcheck)
    with pytest.raises(ValueError, match=r"shape \[3\] for the output"):
        passes(torch.sin, leaf(2), leaf(3), check=tgrad.gradgradcheck)


@pytest.mark.parametrize("strided", [False, True])
def test_gen_non_contig_grad_outputs(strided):
    seen = []
    sine = sine_with(lambda g, x: seen.append(g.is_contiguous()) or g * x.cos() * (x * 0 + 1)[0].item())
    with pytest.warns(tgrad.EagerFallbackWarning):
        assert passes(sine.apply, leaf(2), check=tgrad.gradgradcheck, gen_non_contig_grad_outputs=strided)
    assert all(seen) != strided


def test_bad_calls_get_clear_errors():
    with pytest.raises(ValueError, match="no input or parameter of `sin` requires grad"):
        passes(torch.sin, torch.ones(2))
    with pytest.raises(ValueError, match="order must be"):
        passes(torch.sin, leaf(2), order=0)
    with pytest.raises(ValueError, match="eps must be"):
        passes(torch.sin, leaf(2), eps=0)
    with pytest.raises(ValueError, match="unknown backend"):
        passes(torch.sin, leaf(2), backend="cuda")
    with pytest.raises(ValueError, match="pass fast_mode=True"):
        passes(torch.sin, leaf(20_000))
    with pytest.raises(AssertionError, match="check_forward_ad or check_backward_ad"):
        passes(torch.sin, leaf(2), check_backward_ad=False)


# The caller's state


def test_inputs_buffers_and_generators_are_left_as_they_were():
    class Counting(nn.BatchNorm1d):
        def forward(self, x, count):
            return super().forward(x) * count.add_(1) + 0 * torch.rand(())

    model, x, count = Counting(2), leaf(4, 2, dtype=torch.float32), torch.ones(())
    pending = x.exp().sum()
    tensors = [x, count, *model.parameters(), *model.buffers()]
    before, state = [(t.clone(), t._version) for t in tensors], torch.get_rng_state()
    with torch.no_grad():
        assert passes(model, (x, count), order=2)
    assert all(a is b for a, b in zip(tensors[2:], [*model.parameters(), *model.buffers()], strict=True))
    for tensor, (value, version) in zip(tensors, before, strict=True):
        assert torch.equal(tensor, value) and tensor._version == version and tensor.grad is None
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(torch.autograd.grad(pending, x)[0], x.exp())


def test_inputs_are_left_as_they_were_after_an_exception():
    class Fragile(nn.Linear):
        def forward(self, x):
            if (x != 1).any() or (captured != 1).any():
                raise KeyError("moved")
            return super().forward(x) * captured

    model, captured = Fragile(2, 2), torch.ones(2, requires_grad=True)
    weight = model.weight
    for x in (torch.ones(2, requires_grad=True), captured):
        with pytest.raises(KeyError, match="moved"):
            passes(model, x)
        assert x.tolist() == [1, 1] and x.dtype == torch.float32 and model.weight is weight


# Fast mode at scale


def test_fast_mode_passes_a_million_inputs_with_kinks_nearby():
    assert passes(lambda x: x.relu().square().sum() + x.abs().sum(), leaf(1_000_000), fast_mode=True)


def test_fast_mode_finds_one_wrong_element_among_many():
    x = torch.rand(200, 500)
    x[123, 456] = -0.5
    message = failure(sine_with(lambda g, x: g * x.cos() * (x >= 0)).apply, x.requires_grad_(), fast_mode=True)
    assert "element [123, 456] of the output by element [123, 456] of input 0" in message
    assert "derivative of `Sine.apply`" in message
