"""Jitted functions under torch.func and forward-mode AD, against the plain ones."""

import functools
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import tgrad
from tgrad.runtime import bridge
from tgrad.runtime.backends import Compiler


def data(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def jit(fn, backend="interpreter", **options):
    return tgrad.jit(fn, backend=backend, **{"strict": True, **options})


def flat(tree):
    return [y for x in tree for y in flat(x)] if isinstance(tree, tuple | list) else [tree]


def assert_compiled_like_plain(use, fn, *, backend="interpreter"):
    """On the call that traces, and on the next."""
    expected, jitted = use(fn), jit(fn, backend)
    torch.testing.assert_close(use(jitted), expected)
    traces = tgrad.stats(jitted).traces
    torch.testing.assert_close(use(jitted), expected)
    stats = tgrad.stats(jitted)
    assert stats.compiled_calls >= 2 and stats.eager_calls == 0 and stats.traces == traces


def assert_eager_like_plain(use, fn, reason, calls=2):
    expected, jitted = use(fn), jit(fn, strict=False)
    with pytest.warns(tgrad.EagerFallbackWarning, match=reason):
        for _ in range(calls):
            torch.testing.assert_close(use(jitted), expected)
    assert tgrad.stats(jitted).compiled_calls == 0


def layer(x, w):
    return F.normalize(torch.tanh(x @ w), dim=-1) * x.cumsum(0)


def total(f):
    return lambda *args: f(*args).square().sum()


def dual(f, x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w)))


def then_backward(use):
    def both(f, x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        found = flat(use(f, x, w))
        return found, torch.autograd.grad(sum(y.square().sum() for y in found), (x, w))

    return both


def stack(x):
    return torch.stack([x, x.sin()])


USES = {
    "vmap": lambda f, x, w: func.vmap(f, (0, None))(stack(x), w),
    "vmap_of_weights": lambda f, x, w: func.vmap(f, (None, 2), 1)(x, stack(w).permute(1, 2, 0).contiguous()),
    "vmap_of_vmap": lambda f, x, w: func.vmap(func.vmap(f, (0, None)), (None, 0))(stack(x), stack(w)),
    "grad": lambda f, x, w: func.grad(total(f), (0, 1))(x, w),
    "grad_of_grad": lambda f, x, w: func.grad(total(func.grad(total(f))), 1)(x, w),
    "grad_of_vmap": lambda f, x, w: func.grad(total(func.vmap(f, (0, None))), (0, 1))(stack(x), w),
    "per_sample": lambda f, x, w: func.vmap(func.grad(total(f), 1), (0, None))(stack(x), w),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.sin())),
    "jvp_without_grad": lambda f, x, w: torch.no_grad()(func.jvp)(f, (x, w), (x.cos(), w.sin())),
    "jacrev": lambda f, x, w: func.jacrev(f, 1)(x, w),
    "jacfwd_of_jacfwd": lambda f, x, w: func.jacfwd(func.jacfwd(total(f)), 1)(x, w),
    "jacrev_of_jacfwd": lambda f, x, w: func.jacrev(func.jacfwd(total(f)))(x, w),
    "batched_hessian": lambda f, x, w: func.vmap(func.hessian(total(f)), (0, None))(stack(x), w),
    "dual": dual,
    "vmap_on_duals": lambda f, x, w: dual(func.vmap(f, (0, None)), stack(x), w),
    "duals_in_grad": lambda f, x, w: func.grad(lambda w: dual(f, x, w)[1].square().sum())(w),
    "vectorised_forward_jacobian": lambda f, x, w: torch.autograd.functional.jacobian(
        lambda x: f(x, w), x, vectorize=True, strategy="forward-mode"
    ),
}
USES |= {f"{name}_then_backward": then_backward(USES[name]) for name in ("vmap", "per_sample", "dual")}


@pytest.mark.parametrize("name", USES)
def test_like_torch_func(name):
    assert_compiled_like_plain(lambda f: USES[name](f, data(3, 5), data(5, 5, seed=1)), layer)


def test_kernels(backend):
    use = functools.partial(USES["batched_hessian"], x=data(5), w=data(5, seed=1))
    assert_compiled_like_plain(use, lambda x, w: (x * w).sin() * x.sum(), backend=backend)


OPS = {
    "movement": lambda x, w: torch.cat([x.flip(1)[:, ::2], F.pad(x.T[:3], (0, 1)), w[:3, :1]], 1)[:, :5].T,
    "products": lambda x, w: F.linear(x, w, w[0]) + torch.addmm(x, x, w) + torch.bmm(stack(x), stack(w))[1] + w @ x[0],
    "indexing": lambda x, w: w[x.argmax(1)] * x.index_add(0, torch.tensor([0, 0]), w[:2]).cummax(1).values,
    "library": lambda x, w: F.conv1d(x[None], w[:3, :3, None]).sort().values[0] * torch.linalg.inv(w)[0],
    "writes": lambda x, w: (x * 2).index_put_((torch.tensor([1]),), w[0]).relu_(),
    "complex": lambda x, w: torch.view_as_real(torch.fft.fft(torch.complex(x, w[:3])).exp())[..., 0],
}


@pytest.mark.parametrize("use", ["vmap_of_vmap", "per_sample", "grad_of_vmap", "jvp"])
@pytest.mark.parametrize("name", OPS)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_each_kind_of_op(name, use):
    if (name, use) == ("writes", "vmap_of_vmap"):  # torch cannot write a batch into a tensor that is none
        use = "vmap"
    assert_compiled_like_plain(lambda f: USES[use](f, data(3, 5), data(5, 5, seed=1)), OPS[name])


def test_structured_complex_and_constant_results():
    def fn(z, w):
        return {"product": z * w, "same": z, "view": z[1:], "shared": w.exp(), "place": z.abs().argmax()}

    z = torch.view_as_complex(data(4, 3, 2))
    assert_compiled_like_plain(lambda f: func.vmap(f, (0, None))(z, data(3)), fn)
    assert_compiled_like_plain(lambda f: func.jvp(lambda z: f(z, data(3))["product"], (z,), (z.exp(),)), fn)


def test_functional_call_of_a_jitted_module():
    model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 7)).double()
    weights, tokens = {name: p.detach() for name, p in model.named_parameters()}, torch.randint(7, (4, 3))

    def use(module):
        def loss(weights, tokens):
            return F.cross_entropy(func.functional_call(module, weights, (tokens,)), tokens)

        ensemble = {name: stack(p) for name, p in weights.items()}
        return func.vmap(func.grad(loss), (None, 0))(weights, tokens), func.vmap(loss, (0, None))(ensemble, tokens[0])

    assert_compiled_like_plain(use, model)


def test_tensors_in_a_closure():
    def use(jit):
        def outer(w):
            inner = jit(lambda x: (x * w).sin())
            made.append(inner)
            return inner(x).sum()

        return func.vmap(func.grad(outer))(data(2, 3))

    made, x = [], data(3)
    torch.testing.assert_close(use(jit), use(lambda fn: fn))
    assert tgrad.stats(made[0]).compiled_calls == 1


def test_a_trace_without_a_derivative_does_not_serve_a_transform_that_needs_one():
    def use(f):
        x, w = data(2, 3, 5), data(5, 5)
        return func.vmap(f, (0, None))(x, w), func.grad(total(func.vmap(f, (0, None))))(x, w), dual(f, x[0], w)

    assert_compiled_like_plain(use, layer)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_random_numbers_are_eagers(randomness):
    def use(f):
        x, w = data(2, 3, 5), data(5, 5)
        torch.manual_seed(0)
        return func.vmap(func.grad_and_value(total(f), 1), (0, None), randomness=randomness)(x, w), torch.rand(2)

    assert_compiled_like_plain(use, lambda x, w: F.dropout(x @ w, 0.5) + torch.randn(5))


def written_into_zeros(x, w):
    y = torch.zeros(5, dtype=x.dtype)
    y[:3] = x[:, 0]
    return y @ w


@pytest.mark.parametrize(
    ("fn", "error"), [(lambda x, w: F.dropout(x @ w, 0.5), "randomness"), (written_into_zeros, "inplace")]
)
def test_a_trace_for_other_tensors_does_not_hide_an_error_of_vmap(fn, error):
    f, x, w = jit(fn), data(3, 5), data(5, 5)
    func.vmap(f, (None, 0), randomness="same")(x, stack(w))
    with pytest.raises(RuntimeError, match=error):
        func.vmap(f, (0, None), randomness="error" if error == "randomness" else "same")(stack(x), w)


def test_a_constant_result_is_a_batch_where_it_is_in_eager():
    def use(f):
        return func.vmap(lambda x: f(x)[0].add_(x) * f(x)[1].item())(data(2, 3))

    assert_compiled_like_plain(use, lambda x: (torch.zeros_like(x), torch.ones(()).exp()))


def test_tangents_where_a_gradient_is_masked():
    def fn(x):
        return x.norm(), x.norm(3), x ** (x + 2), x.abs(), torch.xlogy(x.detach(), x + 1), (x + 2).logit(1e-3)

    assert_compiled_like_plain(lambda f: func.jvp(f, (data(3) * 0,), (data(3),)), fn)


def hidden_and_output(x, w):
    gate = x.sigmoid()
    hidden = F.dropout(x @ w, 0.2).tanh()
    return hidden, hidden.sin() * gate


@pytest.mark.parametrize("use", ["per_sample", "jvp", "vmap_then_backward"])
def test_an_output_that_feeds_another(use):
    def by_hidden(f, x, w):
        hidden, y = f(x, w)
        if hidden.requires_grad:
            hidden.register_hook(lambda g: g * 3)
        return y + hidden

    def seeded(f):
        x, w = data(3, 5), data(5, 5)
        torch.manual_seed(0)
        return USES[use](functools.partial(by_hidden, f), x, w)

    with mock.patch.object(func, "vmap", functools.partial(func.vmap, randomness="different")):
        assert_compiled_like_plain(seeded, hidden_and_output)


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_of_a_few_inputs_leave_out_the_rest(create_graph, monkeypatch):
    products, evaluate = [], torch.mm
    f, x, w = jit(lambda x, w: (x @ w).sin().sum()), data(3, 5).requires_grad_(), data(5, 5).requires_grad_()
    for inputs in ((x, w), (x, w), (x,), (w,), (x, w)):
        torch.autograd.grad(f(x, w), inputs, create_graph=create_graph)  # a first run is checked, which takes more
        y, expected = f(x, w), torch.autograd.grad((x @ w).sin().sum(), inputs)
        with monkeypatch.context() as patched:
            patched.setattr(torch, "mm", lambda a, b: products.append(a) or evaluate(a, b))
            torch.testing.assert_close(torch.autograd.grad(y, inputs, create_graph=create_graph), expected)
        assert len(products) == len(inputs)
        products.clear()


def test_grad_mode_turned_on_inside():
    def use(f):
        w = data(5, 5).requires_grad_()
        with torch.no_grad():
            return torch.autograd.grad(func.vmap(f, (0, None))(data(2, 3, 5), w), w, data(2, 3, 5))

    assert_compiled_like_plain(use, torch.enable_grad()(layer))


def test_batched_cotangents_at_symbolic_sizes(monkeypatch):
    monkeypatch.delattr(bridge._Backward, "interpret")
    f = jit(layer)
    for rows in (2, 3, 4):
        x, w = data(rows, 5), data(5, 5)
        jacobian = functools.partial(torch.autograd.functional.jacobian, inputs=(x, w), vectorize=True)
        torch.testing.assert_close(jacobian(f), jacobian(layer))
    assert tgrad.stats(f).traces == 2


def test_value_checks():
    def fn(x, w):
        return x * w if w.sum() > 0 else x - w

    assert_compiled_like_plain(lambda f: [func.vmap(f, (0, None))(data(2, 3), w * torch.ones(3)) for w in (1, -1)], fn)
    f = jit(fn)
    func.vmap(f, (0, None))(data(2, 3), data(3))
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        func.vmap(f)(data(2, 3), data(2, 3))


class Doubled(torch.autograd.Function):
    """Its tangent is not the transpose of its gradient."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g.clamp(-1, 1))
    jvp = staticmethod(lambda ctx, t: t * 3)


def without_grad(x, w):
    with torch.no_grad():
        scale = x.exp()
    return scale * x


@pytest.mark.parametrize(
    ("use", "fn", "reason"),
    [
        ("dual", without_grad, "turns grad mode off"),
        ("jvp", lambda x, w: Doubled.apply(x) @ w, "custom Function"),
        ("per_sample", lambda x, w: Doubled.apply(x @ w), "custom Function"),
        ("dual", lambda x, w: forward_ad.unpack_dual(x).tangent * x, "unpacks a dual"),
        ("vmap", lambda x, w: x.mul_(2) @ w, "writes to `x`"),
        ("jvp", lambda x, w: x * (2 if x.requires_grad else 3), "requires_grad"),
        ("grad_of_grad", lambda x, w: (x.data * x) @ w, "reads `.data`"),
        ("jvp", lambda x, w: (x @ w).flatten().repeat(9000).logcumsumexp(0), "logcumsumexp"),
        ("jvp", lambda x, w: F.embedding(torch.arange(3), w, padding_idx=1) * x, "embedding"),
    ],
)
def test_what_stays_eager(use, fn, reason):
    assert_eager_like_plain(lambda f: USES[use](f, data(3, 5), data(5, 5)), fn, reason)


def test_side_effects_happen_once():
    seen = []
    f = jit(lambda x: seen.append(x.shape) or x.sin(), strict=False)
    with pytest.warns(tgrad.EagerFallbackWarning, match="changes"):
        for _ in range(4):
            torch.testing.assert_close(func.vmap(f)(data(2, 3)), data(2, 3).sin())
    assert seen == [(3,)] * 4


@pytest.mark.parametrize("use", ["per_sample", "grad_of_vmap", "jvp"])
def test_changing_sizes_take_two_traces_and_two_sets_of_programs(use, monkeypatch):
    f, built, build = jit(layer), [], Compiler.build
    monkeypatch.setattr(Compiler, "build", lambda *args: built.append(args) or build(*args))
    for count in (2, 3, 4, 5, 8, 12, 16):
        monkeypatch.setitem(globals(), "stack", lambda x, count=count: torch.stack([x + at for at in range(count)]))
        x, w, programs = data(count + 4, 5), data(5, 5), len(built)
        torch.testing.assert_close(USES[use](f, x, w), USES[use](layer, x, w))
        assert count <= 4 or len(built) == programs
    assert (tgrad.stats(f).traces, tgrad.stats(f).compiled_calls) == (2, 7)


@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_cotangents_run_one_program(create_graph, monkeypatch):
    def use(f):
        x, w, seeds = data(3, 5).requires_grad_(), data(5, 5).requires_grad_(), data(4, 3, 5)
        pull = functools.partial(torch.autograd.grad, f(x, w), (x, w), retain_graph=True, create_graph=create_graph)
        found = *pull(seeds, is_grads_batched=True), *func.vmap(pull)(seeds)
        return found, torch.autograd.grad(sum(g.square().sum() for g in found), (x, w)) if create_graph else ()

    monkeypatch.delattr(bridge._Backward, "interpret")
    monkeypatch.delattr(bridge.torch_private, "map_over_batch")
    assert_compiled_like_plain(use, layer)


OWN = {
    "vmap": lambda t, x, w: t.vmap(layer, (1, None), out_dims=2, chunk_size=2)(stack(x), w),
    "per_sample": lambda t, x, w: t.vmap(t.grad(total(layer), 1), (0, None))(x, w),
    "jacrev": lambda t, x, w: t.jacrev(lambda x, w: (layer(x, w), x), (0, 1), has_aux=True)(x, w),
    "jacfwd": lambda t, x, w: t.jacfwd(layer, 1)(x, w),
    "batched_hessian": lambda t, x, w: t.vmap(t.hessian(total(layer)), (0, None))(x, w),
    "inside_torch_vmap": lambda t, x, w: torch.vmap(t.jacrev(layer), (0, None))(x, w),
    "grad_inside_torch_vmap": lambda t, x, w: torch.vmap(t.grad(total(layer), 1), (0, None))(x, w),
}


class Strict:
    def __getattr__(self, name):
        return functools.partial(getattr(tgrad, name), backend="interpreter", strict=True)


@pytest.mark.parametrize("name", OWN)
def test_own_transforms(name):
    for seed in (0, 1):
        x, w = data(3, 5, seed=seed), data(5, 5)
        torch.testing.assert_close(OWN[name](Strict(), x, w), OWN[name](func, x, w))


@pytest.mark.parametrize("name", ["vmap", "jacrev", "jacfwd", "hessian"])
def test_own_transforms_take_the_arguments_of_torch_func(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name not in ("backend", "strict") and p.name[0] != "_"]

    assert parameters(tgrad) == parameters(func)
    fn = getattr(Strict(), name)(lambda x: x.sin().sum())
    for _ in range(2):
        fn(data(3))
    assert (tgrad.stats(fn).traces, tgrad.stats(fn).compiled_calls) == (1, 2)
