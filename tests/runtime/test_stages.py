"""Outputs that feed each other and hooks inside a call give eager's gradients, and cost nothing while nobody looks."""

import functools
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.fuzz import observers
from tests.scenarios import assert_same_story, assert_same_story_eagerly, data, grad, orders


def two_stages(x, w):
    h = x.tanh()
    return h, (h * h * w).sum(1)


def add_norm(x, r, w):
    h = x + r
    return h, F.layer_norm(h, w.shape, w)


def backward_jobs(fn):
    """A list that gets each backward program that is built from now on."""
    compiler, jobs = tgrad._jit.jit_function_of(fn).compiler, []
    build = compiler.build
    compiler.build = lambda job: (job.of.order and jobs.append(job)) or build(job)
    return jobs


LOOKS = {
    "grad": lambda h, y, x: torch.autograd.grad(y.sum() + h.sum(), [h, x]),
    "gradient_edge": lambda h, y, x: torch.autograd.grad(y.sum(), [torch.autograd.graph.get_gradient_edge(h), x]),
    "backward_inputs": lambda h, y, x: (y.sum().backward(inputs=[h, x]), h.grad, x.grad),
    "retain_grad": lambda h, y, x: (h.retain_grad(), y.sum().backward(), h.grad, x.grad),
    "hook": lambda h, y, x: (h.register_hook(torch.sin) and None, grad([h, y], x)),
    "node_prehook": lambda h, y, x: (h.grad_fn.register_prehook(lambda g: (g[0].sin(),)) and None, grad(y, x)),
    "nobody": lambda h, y, x: grad([h, y], x),
    "three_orders": lambda h, y, x: orders([h, y], [x, h], 3),
    "batched": lambda h, y, x: torch.autograd.grad(y, [h, x], torch.eye(len(y)).double(), is_grads_batched=True),
}


@pytest.mark.parametrize("look", LOOKS)
def test_an_output_that_feeds_another(look):
    def story(jit):
        fn = jit(two_stages)
        return [LOOKS[look](*fn(x, data(3)), x) for x in (data(2, 3), data(2, 3), data(5, 3), data(7, 3))]

    assert_same_story(story)


def test_kernels_take_stages_apart_and_together(backend, device):
    def story(jit):
        fn, inputs = jit(add_norm), [data(3, 5, device=device), data(3, 5, device=device), data(5, device=device)]
        h, y = fn(*inputs)
        return grad([h, y], inputs, retain_graph=True), grad([h, y], [h, *inputs])

    assert_same_story(story, backend)


def test_one_backward_program_serves_while_nobody_looks():
    fn, inputs = tgrad.jit(add_norm, backend="interpreter", strict=True), [data(3, 5), data(3, 5), data(5)]
    jobs = backward_jobs(fn)
    grad(fn(*inputs), inputs)
    sum(y.sin().sum() for y in fn(*inputs)).backward()
    assert len(jobs) == 1
    h, y = fn(*inputs)
    grad([h, y], [h, *inputs])
    assert len(jobs) == 3


FEEDING = {
    "views_of_one_tensor": lambda x: (h := x.exp(), a := h[0], b := a[1:], b.sin(), (a * h).sum()),
    "view_of_an_input": lambda x: (v := x.t(), v.sin() @ x),
    "only_views_of_an_input": lambda x: (v := x.t(), v[0]),
    "complex": lambda x: (z := torch.fft.fft(x), (z * z).abs()),
    "equal_values": lambda x: (a := x.sin(), b := x.sin(), a * b.exp()),
    "copies": lambda x: (h := x.exp(), c := h.clone(), d := c * 1, d * h),
    "a_derivative_of_another": lambda x: (h := x.cos(), h * x.sin()),
    "results_of_one_op": lambda x: (*(pair := torch.var_mean(x, 0)), pair[0] * pair[1].sin()),
}


@pytest.mark.parametrize("name", FEEDING)
def test_each_output_gets_its_own_gradient(name):
    def story(jit):
        outputs = jit(FEEDING[name])(x := data(2, 3))
        return grad(outputs, [x, *outputs], retain_graph=True), orders(outputs, x, 2)

    assert_same_story(story)


def test_a_result_that_is_changed_without_grad_keeps_its_place():
    def fn(x):
        h = x + 1
        y = (h + x).sin()
        with torch.no_grad():
            h.clamp_(max=1)
        return h, y, h.sin()

    assert_same_story(lambda jit: grad(outputs := jit(fn)(data(5)), outputs[0]))


def test_a_pass_frees_only_what_eager_frees():
    def story(jit):
        x, w = data(2, 3), data(3)
        a, b = jit(lambda x, w: (x.exp(), (x * w).sin()))(x, w)
        found = [grad(a, x), grad(b, [x, w])]
        h, y = jit(two_stages)(x, w)
        h.register_hook(found.append)
        found += [grad(y, w), grad(h, x)]
        h, y = jit(add_norm)(x, x * 2, w)
        return [*found, grad(h, x, retain_graph=True), grad(y, w), grad(h, x)]

    assert_same_story(story)
    h, y = tgrad.jit(two_stages, backend="interpreter", strict=True)(x := data(2, 3), data(3))
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        grad(h, x)


def test_a_hook_is_not_called_for_a_pass_from_another_output():
    def story(jit):
        a, b = jit(lambda x: ((h := x.exp()).sin(), h.cos()))(x := data(3))
        a.register_hook(torch.tanh)
        return grad(b, x, retain_graph=True), grad([a, b], x)

    assert_same_story(story)


def test_a_gradient_that_comes_after_the_fused_pass():
    """Another thread numbers its nodes from zero, so the engine takes them last."""

    def story(jit):
        for _ in range(20):
            data(1) * 2
        h, y = jit(two_stages)(x := data(2, 3), data(3))
        late = []
        thread = threading.Thread(target=lambda: late.append(h.sin()))
        thread.start()
        thread.join()
        return grad([y, *late], x)

    assert_same_story(story)


def test_nothing_outlives_the_outputs():
    fn, x = tgrad.jit(two_stages, backend="interpreter", strict=True), data(2, 3)
    fn(x, data(3))
    gc.collect()
    gc.disable()
    try:
        h, y = fn(before := x * 2, data(3))
        alive = [weakref.ref(t) for t in (before, h, y, h.grad_fn)]
        y.sum().backward(retain_graph=True)
        h.register_hook(torch.sin)
        grad(y, x, create_graph=True)
        del before, h, y
        assert [ref() for ref in alive] == [None] * 4
    finally:
        gc.enable()


def test_a_second_derivative_passes_through_a_result_that_eager_saves():
    def story(jit):
        y = jit(lambda x, w: (x * w).sigmoid())(x := data(3), data(3))
        y.register_hook(torch.tanh)
        return orders(y, [x, y], 3)

    assert_same_story(story)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    def fn(x, w):
        h, y = two_stages(x, w)
        if h.requires_grad:
            h.register_hook(torch.sin)
        return h, y, y.exp()

    def story(jit):
        x, w = data(2, 3), data(3)
        for function in map(jit, (fn, two_stages)):
            for _ in range(2):
                sum(y.sin().sum() for y in checkpoint(function, x, w, use_reentrant=reentrant)).backward()
        return x.grad, w.grad

    assert_same_story(story)


def test_paths_around_cuts_repeat_no_work():
    def fn(x, weights):
        keys = []
        for w in weights:
            keys.append((x @ w).tanh())
            x = x + keys[-1]
        return keys, x.sin()

    jitted, x, weights = tgrad.jit(fn, backend="interpreter", strict=True), data(2, 3), [data(3, 3) for _ in range(4)]
    jobs, runs = backward_jobs(jitted), []
    for keys, y in (jitted(x, weights), fn(x, weights)):
        runs.append(grad(y, [*keys, x, *weights]))
    torch.testing.assert_close(*runs)
    assert sum(node.op.name == "matmul" for job in jobs for node in job.graph.nodes) == 2 * len(weights)


class Store:
    def __init__(self):
        self.seen, self.named, self.handles = [], {}, []

    def keep(self, g, name="last"):
        self.named[name] = g


def once(h, store):
    def hook(g):
        handle.remove()
        return g * 3

    handle = h.register_hook(hook)


def counting(h, store):
    count = 0

    def hook(g):
        nonlocal count
        count += 1
        return g * count

    h.register_hook(hook)


HOOKS = {
    "clamp": lambda h, store: h.register_hook(lambda g: g.clamp(max=0.1)),
    "two_in_order": lambda h, store: [h.register_hook(torch.sin), h.register_hook(lambda g: g + 1)],
    "reads_its_tensor": lambda h, store: h.register_hook(lambda g: g * h.detach()),
    "default_argument": lambda h, store: h.register_hook(lambda g, mask=h > 0, n=len(h): g * mask / n),  # noqa: B008
    "appends": lambda h, store: h.register_hook(store.seen.append),
    "appends_in_a_closure": lambda h, store: h.register_hook(lambda g: store.seen.append(g)),
    "method": lambda h, store: h.register_hook(store.keep),
    "partial": lambda h, store: h.register_hook(functools.partial(store.keep, name="h")),
    "removed": lambda h, store: h.register_hook(torch.sin).remove(),
    "removes_itself": once,
    "counts": counting,
    "then_changed_in_place": lambda h, store: (h.register_hook(torch.sin), h.relu_()),
    "on_an_unused_tensor": lambda h, store: h.cos().register_hook(store.keep),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_inside(name):
    def fn(x, store):
        h = x.sin()
        HOOKS[name](h, store)
        return (h * h.exp()).sum()

    def story(jit):
        jitted, store, found = jit(fn), Store(), []
        for size in (3, 3, 4, 5, 6):
            y = jitted(x := data(size), store)
            found += [grad(y, x, retain_graph=True), orders(y, x, 2)]
            found += store.named.values()
        assert jitted is fn or tgrad.stats(jitted).traces <= 4
        return found, store.seen

    assert_same_story(story)


def test_a_hook_shares_the_variables_around_the_function():
    def story(jit):
        scale, total = 2.0, 0

        def fn(x):
            def hook(g):
                nonlocal total
                total = total + g.sum()
                return g * scale

            (v := x.exp()[1:]).register_hook(hook)
            return v.sin()

        jitted, found = jit(fn), []
        for _ in range(3):
            y = jitted(x := data(4))
            scale += 1
            found.append(grad(y, x))
        return found, total

    assert_same_story(story)


def test_a_returned_handle_removes_that_calls_hook():
    def story(jit):
        fn, x = jit(lambda x: ((h := x.sin()).register_hook(torch.tanh), h.exp())), data(3)
        (_, first), (handle, second) = fn(x), fn(x)
        handle.remove()
        return grad(first, x), grad(second, x)

    assert_same_story(story)


def test_a_hook_on_an_input_is_added_once_by_each_call():
    def fn(x, w):
        w.register_hook(lambda g: g * 2)
        x.retain_grad()
        return (x * w).sin().sum()

    def story(jit):
        jitted, w, found = jit(fn), data(1), []
        for size in (3, 3, 4, 5):
            jitted(x := data(size) * 2, w).backward()
            found += [x.grad, w.grad.clone()]
        return found

    assert_same_story(story)


def test_a_backward_inside_runs_the_hooks():
    def step(x, w):
        h = x * w
        h.register_hook(torch.tanh)
        h.retain_grad()
        h.exp().sum().backward()
        return h.grad

    w, x = data(3), data(3, requires_grad=False)
    jitted = tgrad.jit(step, backend="interpreter", strict=True)
    for _ in range(3):
        runs = []
        for fn in (step, jitted):
            w.grad = None
            runs.append((fn(x, w), w.grad))
        torch.testing.assert_close(*runs)
    assert tgrad.stats(jitted).compiled_calls >= 2


class Gate(nn.Module):
    def forward(self, a, mask, b, scale):
        return a * b * mask * scale, b.sin(), mask


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.act, self.last = nn.Linear(3, 3), Gate(), nn.ReLU(), nn.Linear(3, 2)

    def forward(self, x):
        h, _, _ = self.gate(self.first(x), (x > 0).double(), x.cos(), 2)
        return self.last(self.act(h) + x)


def test_backward_hooks_on_inner_modules():
    def story(jit):
        net, seen = Net().double(), []
        net.gate.register_full_backward_hook(lambda module, *gradients: seen.append((module is net.gate, gradients)))
        net.act.register_full_backward_hook(lambda _, given, __: (given[0].clamp(min=0),))
        net.last.register_full_backward_pre_hook(lambda _, given: (given[0].sin(),))
        jitted = jit(net)
        inputs = [data(rows, 3) for rows in (2, 2, 4, 5)]
        return [orders(jitted(x), [x, net.first.weight], 2) for x in inputs], seen

    assert_same_story(story)


def test_grad_cam():
    def maps(jit):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(inplace=True), nn.Conv2d(2, 2, 2), nn.Flatten()).double()
        store, found = {}, []

        def keep(module, inputs, output):
            store["activation"] = output
            output.register_hook(lambda g: store.update(gradient=g))

        net[0].register_forward_hook(keep)
        model = jit(net)
        for _ in range(6):
            y = model(data(1, 1, 4, 4, requires_grad=False))[0, 1]
            found.append((*torch.autograd.grad(y, store["activation"], retain_graph=True), y.backward()))
            found.append((store["gradient"].mean((2, 3), keepdim=True) * store["activation"]).detach())
        return model, found

    model, found = maps(functools.partial(tgrad.jit, backend="interpreter", strict=True))
    torch.testing.assert_close(found, maps(lambda net: net)[1])
    assert tgrad.stats(model).compiled_calls >= 4 >= tgrad.stats(model).traces


def hooked(x):
    (h := x.sin()).register_hook(torch.tanh)
    return h.exp().sum()


def hooked_view_then_changed(x):
    (v := x.sin()[1:]).register_hook(torch.tanh)
    return v.mul_(2).exp()


@pytest.mark.parametrize(
    ("fn", "because"),
    [
        (lambda x: torch.func.grad(hooked)(x), "under torch.func"),
        (lambda x: ((h := x.sin()).register_hook([].append), grad(h, x, create_graph=True))[1][0], "a builtin"),
        (hooked_view_then_changed, "changes that in place"),
        (lambda x: (h := x.sin(), h.grad_fn.register_hook(lambda g, _: (g[0] * 2,)))[0], "register_hook"),
    ],
)
def test_hooks_that_run_eagerly(fn, because):
    def story(jit):
        jitted, x = jit(fn), data(3)
        return [grad(jitted(x), x) for _ in range(3)]

    assert_same_story_eagerly(story, because)


def test_a_hook_inside_a_transform_runs_eagerly():
    with pytest.warns(tgrad.EagerFallbackWarning, match="inside one of tgrad's transforms"):
        found = tgrad.grad(hooked)(x := data(3))
    torch.testing.assert_close(found, *torch.autograd.grad(hooked(x), x))


def test_random_programs():
    assert sum(bool(observers.check(seed)) for seed in range(12)) >= 9
