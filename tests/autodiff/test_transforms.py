"""tgrad.grad, grad_and_value, vjp and jvp against torch.func's."""

import functools
import types

import numpy as np
import pytest
import torch
from torch.autograd.function import once_differentiable

import tgrad
from tests.scenarios import data, orders
from tests.support import tensors_of
from tgrad.autodiff import forward, reverse


def ours(backend="interpreter"):
    names = ("grad", "grad_and_value", "vjp", "jvp", "jit")
    return types.SimpleNamespace(
        **{n: functools.partial(getattr(tgrad, n), backend=backend, strict=True) for n in names}
    )


def energy(x, w):
    return (torch.tanh(x @ w).softmax(-1) * x).square().sum()


def field(x, w):
    return torch.tanh(x @ w) * x.sum()


def laplacian(t, x, w):
    slope = t.grad(energy)
    return sum(t.grad(lambda x, at=at: slope(x, w)[:, at].sum())(x)[:, at] for at in range(3))


def pulled_back_twice(t, x, w):
    y, pull_back, aux = t.vjp(lambda x, w: ({"y": field(x, w)}, [x.cos()]), x, w, has_aux=True)
    return y, pull_back({"y": x.sin()}), pull_back({"y": torch.ones_like(x)}), aux[0]


def changes_its_own_copy(x):
    y = x * 2
    y[0].sin_()
    return y.square().sum()


def through_regions(x):
    with torch.no_grad():
        scale = x.cos()
    return (x * scale * x.detach().sin()).square().sum()


USES = {
    "grad": lambda t, x, w: t.grad(energy)(x, w),
    "argnums": lambda t, x, w: (t.grad(energy, (1, 0))(x, w), t.grad(energy, -1)(x, w)),
    "keywords": lambda t, x, w: t.grad(lambda x, fn, scale: energy(x, fn) * scale)(x, fn=w, scale=2),
    "pytree": lambda t, x, w: t.grad(lambda p: energy(p["x"], p["w"][0]))({"x": x, "w": [w, w.cos()]}),
    "aux": lambda t, x, w: t.grad(lambda x: (energy(x, w), {"a": x.sin(), "b": w * 2}), has_aux=True)(x),
    "value": lambda t, x, w: t.grad_and_value(lambda x: (energy(x, w), x), has_aux=True)(x),
    "same_tensor_twice": lambda t, x, w: t.grad(lambda a, b: (a * b.sin() * x).sum(), (0, 1))(x, x),
    "constant": lambda t, x, w: t.grad(lambda x: w.sum())(x),
    "linear": lambda t, x, w: t.grad(lambda a, b: (a + b).sum(), (0, 1))(x, x.cos()),
    "in_place": lambda t, x, w: t.grad(changes_its_own_copy)(x),
    "regions": lambda t, x, w: t.grad(through_regions)(x),
    "library": lambda t, x, w: t.grad(lambda w: torch.linalg.slogdet(w)[1] * torch.special.i0(x).sum())(w),
    "complex": lambda t, x, w: t.grad(lambda z: (z * z.exp()).abs().sum())(torch.complex(x, x @ w)),
    "nested": lambda t, x, w: t.grad(lambda x: t.grad(lambda y: (x * y * y).sin().sum())(x).square().sum())(x),
    "third": lambda t, x, w: t.grad(t.grad(t.grad(lambda s: energy(x * s, w))))(w[0, 0]),
    "laplacian": laplacian,
    "vjp": pulled_back_twice,
    "jvp": lambda t, x, w: t.jvp(field, (x, w), (x.cos(), w.sin())),
    "jvp_pytree": lambda t, x, w: t.jvp(lambda p: ([p[0].exp(), w * 2], p[1]), ([x, w],), ([x, w],), has_aux=True),
    "jvp_complex": lambda t, x, w: t.jvp(lambda z: (z.sqrt(), z.abs()), (z := torch.complex(x, x @ w),), (z * 1j,)),
    "jvp_of_grad": lambda t, x, w: t.jvp(lambda x: t.grad(energy)(x, w), (x,), (x.cos(),)),
    "grad_of_jvp": lambda t, x, w: t.grad(lambda w: t.jvp(field, (x, w), (x, w))[1].sin().sum())(w),
    "jvp_of_jvp": lambda t, x, w: t.jvp(lambda y: t.jvp(lambda z: field(z * y, w), (y,), (x,))[1], (x,), (x.cos(),)),
    "grad_of_vjp": lambda t, x, w: t.grad(lambda w: t.vjp(field, x, w)[1](x)[0].square().sum())(w),
    "torch_func_inside": lambda t, x, w: t.grad(lambda w: torch.vmap(field, (0, None))(x, w).square().sum())(w),
}


def assert_like_torch_func(got, expected, inputs):
    torch.testing.assert_close(got, expected)
    got, expected = tensors_of(got), tensors_of(expected)
    assert [y.requires_grad for y in got] == [y.requires_grad for y in expected]
    if any(y.requires_grad for y in expected):
        tracked = [x for x in inputs if x.requires_grad]
        torch.testing.assert_close(orders(got, tracked, 1), orders(expected, tracked, 1))


@pytest.mark.parametrize(("inside_jit", "tracked"), [(False, False), (True, True)], ids=["alone", "inside_jit"])
@pytest.mark.parametrize("name", USES)
def test_like_torch_func(name, inside_jit, tracked):
    t, use = ours(), USES[name]
    inputs = data(2, 3, requires_grad=tracked), data(3, 3, requires_grad=tracked)
    fn = functools.partial(use, t)
    assert_like_torch_func((t.jit(fn) if inside_jit else fn)(*inputs), use(torch.func, *inputs), inputs)


@pytest.mark.parametrize("name", ["value", "vjp", "jvp", "nested"])
def test_under_autograd(name):
    inputs = data(2, 3, requires_grad=name == "vjp"), data(3, 3)  # all outputs of a plain `vjp` share one node
    assert_like_torch_func(USES[name](ours(), *inputs), USES[name](torch.func, *inputs), inputs)


def test_in_kernels(backend, device):
    use = USES["jvp_of_grad"]
    inputs = data(2, 3, requires_grad=False, device=device), data(3, 3, requires_grad=False, device=device)
    assert_like_torch_func(use(ours(backend), *inputs), use(torch.func, *inputs), inputs)


@pytest.mark.parametrize("name", ["grad", "value", "vjp", "jvp"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_where_autograd_is_off(name, mode):
    inputs = data(2, 3), data(3, 3)
    expected = USES[name](torch.func, *inputs)
    with mode():
        got = USES[name](ours(), *inputs)
    torch.testing.assert_close(got, expected)
    assert not any(y.requires_grad for y in tensors_of(got))


def test_is_one_program_that_is_traced_once(monkeypatch):
    derivations = []
    for module, name in ((reverse, "vjp"), (forward, "jvp")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=original, n=name: (derivations.append(n), f(*args))[1])
    jitted = tgrad.jit(lambda x, w: energy(x, w) * 2, strict=True)
    for traces in (1, 0, 0):
        x, w = data(2, 3, requires_grad=False), data(3, 3, requires_grad=False)
        slope = ours().grad(jitted)
        torch.testing.assert_close(slope(x, w), 2 * torch.func.grad(energy)(x, w))
        ours().jvp(lambda x: x.exp(), (x,), (x,))
        assert (tgrad.stats(slope).traces, tgrad.stats(slope).compiled_calls) == (traces, 1)
    assert derivations == ["vjp", "jvp"]


def test_functions_with_the_same_code_are_told_apart():
    x = data(3, requires_grad=False)
    for scale, argnums in [(2, 0), (3, 0), (3, 1), (x.cos(), 1), (x.sin(), 1)]:
        fn = lambda a, b, scale=scale: (a * a * b * scale).sum()  # noqa: E731
        torch.testing.assert_close(ours().grad(fn, argnums)(x, x + 1), torch.func.grad(fn, argnums)(x, x + 1))


def test_parameters_of_a_module_get_gradients_through_it():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).double()
    x, parameters = data(5, 3, requires_grad=False), dict(model.named_parameters())

    def use(t):
        by_parameters = t.grad(lambda p: torch.func.functional_call(model, p, (x,)).square().sum())(parameters)
        return t.grad(lambda x: model(x).sum())(x), by_parameters

    assert_like_torch_func(use(ours()), use(torch.func), parameters.values())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: 2 * g)


def test_custom_function_keeps_its_backward():
    x = data(3, requires_grad=False)
    torch.testing.assert_close(ours().grad(lambda x: Doubled.apply(x).sin().sum())(x), 2 * x.cos())
    torch.testing.assert_close(ours().jvp(lambda x: Doubled.apply(x).sin(), (x,), (x,))[1], 2 * x * x.cos())


class OnlyOnce(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 3)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(once_differentiable(lambda ctx, g: g * 3))
    jvp = staticmethod(lambda ctx, t: t * 3)


def test_jvp_falls_back_where_the_backward_cannot_be_transposed():
    x = data(3, requires_grad=False)
    for _ in range(2):
        with pytest.warns(tgrad.EagerFallbackWarning, match="transposed"):
            torch.testing.assert_close(tgrad.jvp(lambda x: OnlyOnce.apply(x), (x,), (x.cos(),))[1], 3 * x.cos())


@pytest.mark.parametrize("tracked", [False, True])
def test_function_that_cannot_be_compiled(tracked):
    generator = np.random.default_rng(0)

    def fn(x, w):
        return energy(x, w) * (generator.random() < 2)

    inputs = data(2, 3, requires_grad=tracked), data(3, 3, requires_grad=tracked)
    for use in (lambda t: t.grad(fn)(*inputs), lambda t: t.jvp(fn, inputs, inputs), lambda t: t.vjp(fn, *inputs)[0]):
        for _ in range(2):
            with pytest.warns(tgrad.EagerFallbackWarning, match="random number generator"):
                assert_like_torch_func(use(tgrad), use(torch.func), inputs)
        with pytest.raises(tgrad.NotCompilable):
            use(ours())


def test_under_torch_func():
    x, w = data(2, 3), data(3, 3)
    expected = torch.vmap(torch.func.grad(energy, 1), (0, None))(x, w)
    torch.testing.assert_close(torch.vmap(ours().grad(energy, 1), (0, None))(x, w), expected)
    inside = ours().jit(lambda x, w: torch.vmap(tgrad.grad(energy, 1), (0, None))(x, w))
    torch.testing.assert_close(inside(x, w), expected)


MISUSES = {
    "real scalar outputs.*complex128": lambda x: tgrad.grad(lambda x: (x * 1j).sum())(x),
    r"scalar Tensor, not one of shape \(3,\)": lambda x: tgrad.grad(lambda x: x)(x),
    "not a float": lambda x: tgrad.grad(lambda x: 1.0)(x),
    "not a tensor of torch.int64": lambda x: tgrad.grad(lambda x: x.sum())(x.long()),
    "has 1 positional": lambda x: tgrad.grad(lambda x: x.sum(), 1)(x),
    "twice": lambda x: tgrad.grad(lambda x: x.sum(), (0, -1))(x),
    "argnums must be": lambda x: tgrad.grad(lambda x: x.sum(), ()),
    "has_aux": lambda x: tgrad.grad(lambda x: x.sum(), has_aux=True)(x),
    "tuples of primals": lambda x: tgrad.jvp(torch.sin, x, x),
    r"tangents is .* shape \(2,\)": lambda x: tgrad.jvp(torch.sin, (x,), (x[:2],)),
    "cotangents must have the structure": lambda x: tgrad.vjp(torch.sin, x)[1]([x]),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(message):
    with pytest.raises(RuntimeError, match=message):
        MISUSES[message](data(3))


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.logcumsumexp(1), lambda w: torch.nn.functional.embedding(torch.arange(3), w, padding_idx=1)],
)
def test_jvp_runs_eagerly_where_a_gradient_does_not_transpose(fn):
    x, tangent = torch.randn(2, 3, 4)
    with pytest.warns(tgrad.EagerFallbackWarning, match="transposing|embedding"):
        got = tgrad.jvp(fn, (x,), (tangent,))
    torch.testing.assert_close(got, torch.func.jvp(fn, (x,), (tangent,)))


def test_jvp_of_a_norm_that_later_is_zero():
    def fn(x):
        return x.norm(dim=1)

    x, tangent = torch.randn(2, 3, 4)
    for scale in (1, 0):
        args = (x * torch.tensor([[scale], [1], [1]]),), (tangent,)
        torch.testing.assert_close(tgrad.jvp(fn, *args, backend="interpreter", strict=True), torch.func.jvp(fn, *args))
