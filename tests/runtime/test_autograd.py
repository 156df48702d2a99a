"""A jitted function under torch's autograd behaves as the eager one does."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.scenarios import assert_same_story, assert_same_story_eagerly, data, grad, orders
from tests.support import assert_like_eager, leaf


def layer(x, w):
    return torch.tanh(x @ w).softmax(-1) * x.sum(-1, keepdim=True)


def test_requires_grad_follows_eager_on_every_call():
    def mixed(x, w):
        with torch.no_grad():
            frozen = x.cos()
        with torch.enable_grad():
            live = x * frozen
        cut = w.exp().detach_()
        return frozen, live, live.detach(), cut * x, w + 1, torch.special.gammaln(w * w), torch.special.entr(x * x)

    def story(jit):
        fn, found = jit(mixed), []
        for x_tracked, w_tracked, enabled in [(True, False, True), (False, True, True), (True, True, False)] * 2:
            x, w = data(3, requires_grad=x_tracked), data(3, requires_grad=w_tracked)
            with torch.set_grad_enabled(enabled):
                outputs = fn(x, w)
            found += [outputs, grad(outputs, [t for t in (x, w) if t.requires_grad])]
        return found

    assert_same_story(story)


def test_unused_outputs_contribute_nothing(backend, device):
    def story(jit):
        fn, found = jit(lambda x, w, unused: (x * 2, (x - x).sqrt() * w, w.exp())), []
        for chosen in (0, 2):
            inputs = [data(4, device=device) for _ in range(3)]
            fn(*inputs)[chosen].sum().backward()
            found.append([x.grad for x in inputs])
        return found

    assert_same_story(story, backend)


def test_undefined_cotangents_give_undefined_gradients():
    class Ignore(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: None)

    x = data(3)
    y = tgrad.jit(lambda x: x.log(), backend="interpreter", strict=True)(x)
    assert torch.autograd.grad(Ignore.apply(y).sum(), x, allow_unused=True) == (None,)


def test_lists_and_dicts_in_and_out():
    def fn(tensors, named):
        return {"sum": [tensors[0] + named["b"], None, 3], "product": (tensors[1] * named["a"][0],)}

    def story(jit):
        a, b, c, d = inputs = [data(3) for _ in range(4)]
        found = jit(fn)([a, b], {"a": [c], "b": d})
        return found, grad([found["sum"][0], *found["product"]], inputs)

    assert_same_story(story)


def test_history_of_an_input_that_is_only_read_detached_is_left_alone():
    def story(jit):
        seed, w = data(3), data(3)
        fake = seed.exp()
        jit(lambda fake, w: (fake.detach() * w).sum())(fake, w).backward()
        untouched = seed.grad is None
        fake.sum().backward()
        return untouched, seed.grad, w.grad

    assert_same_story(story)


@pytest.mark.parametrize(
    "fn",
    [lambda a, b: a + b, lambda a, b: (a + b).exp(), lambda a, b: (a.view(3, 2) + b.view(3, 2)).exp().flatten()],
    ids=["cotangent", "same_value", "same_view"],
)
def test_accumulated_gradients_share_no_memory(fn, backend, device):
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    a, b, cotangent = data(6, device=device), data(6, device=device), torch.ones(6, dtype=torch.float64, device=device)
    for _ in range(2):
        jitted(a, b).backward(cotangent)
    expected = [2 * g for g in torch.autograd.grad(fn(a, b).sum(), (a, b))]
    torch.testing.assert_close([a.grad, b.grad, cotangent], [*expected, torch.ones_like(cotangent)])


def test_gradients_that_are_different_views_of_one_value_share_no_memory(backend, device):
    a, b = data(6, device=device), data(1, 6, device=device)
    tgrad.jit(lambda a, b: (a.view(3, 2) + b.view(3, 2)).exp(), backend=backend, strict=True)(a, b).sum().backward()
    assert a.grad.data_ptr() != b.grad.data_ptr()


def test_retain_graph_and_the_error_without_it():
    x, w = data(3, 4), data(4, 4)
    y = tgrad.jit(layer, backend="interpreter", strict=True)(x, w)
    first = grad(y, (x, w), retain_graph=True)
    torch.testing.assert_close(grad(y, (x, w)), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        torch.autograd.grad(y.sum(), x)


def test_nothing_outlives_the_outputs():
    fn, x = tgrad.jit(lambda x: (x.exp(), x.sum().cos()), backend="interpreter", strict=True), data(8)
    fn(x)
    gc.collect()
    gc.disable()
    try:
        hidden = x * 2
        outputs = fn(hidden)
        (gradient,) = grad(outputs, x, create_graph=True)
        alive = [weakref.ref(t) for t in (hidden, outputs[0], gradient)]
        del hidden, outputs, gradient
        assert [ref() for ref in alive] == [None] * 3
    finally:
        gc.enable()


EDGES = {
    "ties_in_max": (lambda x: (x.max(), x.amax(1), x.max(1).values, torch.maximum(x[0], x[1])), [[1, 3, 3], [1, 0, 3]]),
    "ties_in_min": (lambda x: (x.min(), x.amin(0), x.clamp(min=1)), [[1, 3, 3], [1, 0, 0]]),
    "norm_at_zero": (lambda x: (x.norm(dim=1), x.norm(1, dim=1), x[0].norm(), x.std(1)), [[0, 0, 0], [0, 3, -4]]),
    "abs_at_zero": (lambda x: (x.abs(), x.relu()), [[0, -0.0, 2]]),
    "pow_at_zero": (lambda x: (x**0, x**1, x**2, x[0] ** x[1], 0 ** x[1]), [[0, 0, 0, 2], [0, 1, 2, 0]]),
    "root_at_zero": (lambda x: x**0.5, [[0, 4]]),
    "softmax_of_minus_inf": (lambda x: x.softmax(1), [[-math.inf, -math.inf], [-math.inf, 1]]),
    "logsumexp_of_minus_inf": (lambda x: x.logsumexp(1), [[-math.inf, -math.inf], [-math.inf, 1]]),
}


@pytest.mark.parametrize("name", EDGES)
def test_edge_points(name):
    fn, values = EDGES[name]
    assert_like_eager(fn, [torch.tensor(values, dtype=torch.float32, requires_grad=True)], "interpreter")


@pytest.mark.parametrize("fn", [lambda x, w: F.layer_norm(x * w, (4,)), lambda x, w: (x @ w.diag()).sin()[:, 1:]])
def test_output_may_be_changed_in_place(fn):
    def story(jit):
        x, w = data(3, 4), data(4)
        out = jit(fn)(x, w)
        out += x[:, :1]
        return out, grad(out.relu_(), (x, w))

    assert_same_story(story)


def test_changing_an_output_that_eager_saves_is_an_error():
    y = tgrad.jit(lambda x: (x + 1).exp(), backend="interpreter", strict=True)(data(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


def test_changing_a_saved_input_names_the_remedy_which_works():
    def story(jit):
        x = data(3, 4)
        hidden = x * 2
        y = jit(lambda x: (x + 1).sin())(hidden)
        hidden.mul_(3)
        return orders(y, x, 2)

    with pytest.raises(RuntimeError, match="save_inputs=False"):
        assert_same_story(story)
    assert_same_story(story, save_inputs=False)


def test_changing_an_input_of_which_a_slice_is_saved_is_an_error(backend, device):
    hidden, w = data(3, 4, device=device) * 2, data(4, 5, device=device)
    y = tgrad.jit(lambda x, w: x[:1] @ w, backend=backend, strict=True)(hidden, w)
    hidden.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_input_written_by_the_function_keeps_its_old_value_for_backward():
    def fn(x, state):
        y = (x + state).sin()
        state.add_(1)
        return y

    def story(jit):
        x, state, step = data(3), data(3, requires_grad=False), jit(fn)
        return orders([step(x, state), step(x, state)], x, 2), state

    assert_same_story(story)


def test_outer_saved_tensor_hooks_see_all_that_is_saved():
    def story(jit):
        x, w, fn = data(3, 4), data(4, 4), jit(layer)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.clone() if t.dim() > 1 else t, lambda t: t.mT):
            y = fn(x, w)
        with torch.autograd.graph.save_on_cpu():
            z = fn(y, w)
        return orders(z, (x, w), 2)

    assert_same_story(story)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around(reentrant):
    def story(jit):
        x, w, fn = data(3, 4), data(4, 4), jit(lambda x, w: layer(x, w).exp())
        for _ in range(2):
            checkpoint(fn, x, w, use_reentrant=reentrant).square().sum().backward()
        return x.grad, w.grad

    assert_same_story(story)


def test_checkpoint_inside():
    def story(jit):
        x, w = data(3, 4), data(4, 4)
        return orders(jit(lambda x, w: checkpoint(layer, x.sin(), w, use_reentrant=False) * 2)(x, w), (x, w), 2)

    assert_same_story(story)


def test_reentrant_checkpoint_inside_accumulates_once():
    def story(jit):
        x, linear = data(3, 4), torch.nn.Linear(4, 4).double()
        jit(lambda x: checkpoint(linear, x.sin(), use_reentrant=True))(x).square().sum().backward()
        return x.grad, linear.weight.grad, linear.bias.grad

    assert_same_story(story)


def test_hooks_inside_that_change_saved_values_run_eagerly():
    def fn(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.double()):
            return x.sin()

    assert_same_story_eagerly(lambda jit: orders(jit(fn)(x := data(3)), x, 1), "saved-tensor hooks")


def residual(x, t, w):
    x.requires_grad_()
    t.requires_grad = True
    u = torch.tanh(x * w + t)
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    return (u_t + u * u_x).square().mean()


def test_requires_grad_set_on_arguments():
    def story(jit):
        fn, w, found = jit(residual), data(5), []
        for _ in range(3):
            x, t = data(2, 5, requires_grad=False)
            fn(x, t, w).backward()
            found += [x, t, x.grad, t.grad]
        return found, fn(x, t, w), w.grad

    assert_same_story(story)


def test_inner_gradient_by_an_input_beside_other_derived_inputs():
    def story(jit):
        x, t, w = data(5), data(5), data(5)
        return orders(jit(residual)(x * 2, t, w.exp()), (x, t, w), 2)

    assert_same_story(story)


def test_inner_gradient_through_outside_history_runs_eagerly():
    def story(jit):
        fn, x, t = jit(residual), data(5), data(5)
        return fn(x, t, data(5).exp()), orders(fn(x, t, x.exp()), (x, t), 2)

    assert_same_story_eagerly(story, "from which another input is derived")


INNER = {
    "grad": lambda x, w: torch.func.grad(lambda x: layer(x, w).square().sum())(x),
    "per_sample": lambda x, w: torch.func.vmap(torch.func.grad(lambda w, x: layer(x, w)[0]), (None, 0))(w, x),
    "jvp": lambda x, w: torch.func.jvp(lambda x: layer(x, w), (x,), (x.cos(),)),
    "hessian": lambda x, w: torch.func.hessian(lambda x: layer(x, w)[0])(x[0]),
    "jacobian": lambda x, w: torch.autograd.functional.jacobian(lambda x: layer(x, w), x[0], create_graph=True),
    "constant_gradient": lambda x, w: torch.autograd.grad(layer(y := x * 2, w)[0, 0], y)[0] * w[0],
}


@pytest.mark.parametrize("name", INNER)
def test_derivatives_taken_inside(name):
    args = [leaf(3, 4, dtype=torch.float64), leaf(4, 4, dtype=torch.float64)]
    assert_like_eager(INNER[name], args, "interpreter", order=2)


def dual(fn, x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()), w)))


OUTER = {
    "grad": lambda fn, x, w: torch.func.grad(lambda x: fn(x, w).square().sum())(x),
    "vmap": lambda fn, x, w: torch.func.vmap(fn, (0, None))(x[:, None], w),
    "jacfwd": lambda fn, x, w: torch.func.jacfwd(fn)(x, w),
    "jacrev": lambda fn, x, w: torch.func.jacrev(fn, 1)(x, w),
    "dual": dual,
}


@pytest.mark.parametrize("name", OUTER)
def test_transforms_from_outside(name):
    def story(jit):
        fn, x, w = jit(lambda x, w: torch.tanh(x @ w) * x), data(3, 4), data(4, 4)
        return fn(x, w), orders(OUTER[name](fn, x, w), (x, w), 1)

    assert_same_story(story)


def test_dual_cotangent_keeps_its_tangent():
    def story(jit):
        x, w, seed, tangent = data(3, 4), data(4, 4), *data(2, 3, 4, requires_grad=False)
        y = jit(layer)(x, w)
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, forward_ad.make_dual(seed, tangent))[0]))

    assert_same_story(story)


def many_kinds(x, w):
    picked = x[torch.tensor([2, 0, 0], device=x.device)]
    joined = torch.cat((layer(picked, w)[:, ::2], x.flip(1)[:, :1].relu(), x.cumsum(1)[:, 3:] ** 3), 1)
    return joined * torch.polar(x.exp(), x).sqrt().abs()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("way", ["is_grads_batched", "jacobian", "vmap"])
def test_batched_cotangents(way, create_graph):
    def story(jit):
        fn, x, w, seeds = jit(many_kinds), data(3, 4), data(4, 4), data(2, 3, 4)
        if way == "jacobian":
            found = torch.autograd.functional.jacobian(fn, (x, w), create_graph, vectorize=True)
        elif way == "vmap":
            y = fn(x, w)
            found = torch.func.vmap(lambda g: torch.autograd.grad(y, (x, w), g, create_graph=create_graph))(seeds)
        else:
            found = torch.autograd.grad(fn(x, w), (x, w), seeds, create_graph=create_graph, is_grads_batched=True)
        return orders(found, (x, w, seeds), 2 * create_graph)

    assert_same_story(story)


@pytest.mark.parametrize("create_graph", [False, True])
def test_vectorised_hessian(create_graph):
    def story(jit):
        x, fn = data(3), jit(lambda x: (x.sin() * x.sum()).logsumexp(0))
        return orders(torch.autograd.functional.hessian(fn, x, create_graph, vectorize=True), x, create_graph)

    assert_same_story(story)
