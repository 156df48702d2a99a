"""Calls with a `backward()` and an optimizer inside equal eager while compiled."""

import contextlib
import copy
import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.stepping import assert_compiles, assert_same, cases, check, interrupted, picture, randn
from tgrad.frontend import formulas

CASES, case = cases()


def jit(fn):
    return tgrad.jit(fn, backend="interpreter", strict=True)


def weight(*shape):
    return randn(*shape).requires_grad_()


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2)).double()


def shown(*holders):
    """The tensors of modules, and plain tensors, each with its gradient."""
    tensors = [x for h in holders for x in ([*h.parameters(), *h.buffers()] if isinstance(h, nn.Module) else [h])]
    return [(x, x.grad) for x in tensors]


def stepping(fn, *holders):
    return lambda step: (fn(randn(5, 3)), shown(*holders))


# Gradients


@case
def accumulation_over_calls_and_within_one(jit):
    w = weight(3)

    @jit
    def fn(x):
        (x * w).sin().sum().backward()
        (x * w).cos().mean().backward()

    def step(number):
        if number == 4:
            w.grad = None
        held = w.grad
        return fn(randn(5, 3)), w.grad, held

    return step


@case
def tied_unused_and_frozen_weights(jit):
    first, second, unused, frozen = (nn.Linear(3, 3).double() for _ in range(4))
    second.weight = first.weight
    frozen.requires_grad_(False)
    fn = jit(lambda x: (unused(x), second(frozen(first(x).tanh())).square().sum().backward())[1])
    return stepping(fn, first, second, unused, frozen)


@case
def equal_gradients_get_memory_and_layouts_of_their_own(jit):
    a, b, c, d = weight(5, 3), weight(5, 3), randn(3, 5).t().requires_grad_(), weight(5, 3)

    @jit
    def fn(x):
        a.grad = b.grad = c.grad = d.grad = None
        (a + b + c).backward(x)
        torch.cat([a, d]).sum().backward()

    def step(number):
        fn(x := randn(5, 3))
        a.grad.add_(1), b.grad.mul_(2), d.grad.add_(3)
        return shown(a, b, c, d), x

    return step


@case
def one_grad_for_two_weights(jit):
    a, b = weight(3), weight(3)
    a.grad = b.grad = randn(3)
    return stepping(jit(lambda x: (x * a).sin().mul(b).sum().backward()), a, b)


@case
def several_roots_with_gradients(jit):
    net = network()

    @jit
    def fn(x):
        y = net(x)
        torch.autograd.backward([y, y.sin().sum(), net[0].bias], [x[:, :2], None, x[0, :1].expand(4)])

    return stepping(fn, net)


@case
def only_some_inputs(jit):
    net = network()
    return stepping(jit(lambda x: net(x).sum().backward(inputs=[net[0].weight])), net)


@case
def retained_for_a_second_pass_inside_and_a_third_outside(jit):
    net = network()

    @jit
    def fn(x):
        y = net(x)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward(retain_graph=True)
        return y

    return lambda step: (fn(randn(5, 3)).sin().sum().backward(), shown(net))


@case
def a_gradient_penalty(jit):
    net = network()

    @jit
    def fn(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    return stepping(fn, net)


@case
def with_create_graph(jit):
    w = weight(3)

    @jit
    def fn(x):
        w.grad = None
        (x * w).sin().sum().backward(create_graph=True)

    return lambda step: (fn(randn(5, 3)), w.grad, torch.autograd.grad(w.grad.square().sum(), w))


@case
def a_leaf_made_inside(jit):
    w = weight(3)

    @jit
    def fn(x):
        x = x.detach().requires_grad_()
        (x * w).sin().sum().backward()
        return x.grad

    return stepping(fn, w)


@case(traces=7)  # one for each size
def an_argument_that_requires_grad_at_changing_sizes(jit):
    w, fn = weight(3), jit(lambda x, w: (x * w).sin().sum().backward())

    def step(number):
        x = weight(4 + number, 3)
        return fn(x, w), shown(x, w)

    return step


@case(cause="history that was recorded before the call")
def an_argument_that_turns_out_to_have_a_history(jit):
    w, fn = weight(3), jit(lambda x: x.sin().sum().backward())
    return lambda step: (fn(weight(3) if step < 4 else w * 2), shown(w))


@case
def a_result_whose_graph_is_freed(jit):
    net, box = network(), types.SimpleNamespace()

    @jit
    def fn(x):
        box.logits = net(x)
        loss = box.logits.square().sum()
        loss.backward()
        return loss

    def step(number):
        loss = fn(randn(5, 3))
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return loss, box, shown(net)

    return step


@case(cause="catches an error from its backward()")
def a_caught_error_from_backward(jit):
    w = weight(3)

    @jit
    def fn(x):
        loss = (x * w).sin().sum()
        loss.backward()
        with contextlib.suppress(RuntimeError):
            loss.backward()

    return stepping(fn, w)


@case
def complex_weights(jit):
    w = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    return stepping(jit(lambda x: (x * w).exp().abs().sum().backward()), w)


@case(cause="sparse")
def sparse_gradients(jit):
    table = nn.Embedding(6, 3, sparse=True).double()

    @jit
    def fn(ids):
        table.zero_grad()
        table(ids).sin().sum().backward()

    return lambda step: (fn(torch.randint(6, (4,))), shown(table))


@case
def sparse_gradients_added_to_dense_ones(jit):
    formulas._formulas.clear()  # so that the derivative is recorded inside this trace, whatever ran before
    table = nn.Embedding(6, 3, sparse=True).double()
    table.weight.grad = randn(6, 3)
    fn = jit(lambda ids: table(ids).sin().sum().backward())
    return lambda step: (fn(torch.randint(6, (4,))), shown(table))


# Hooks


def hooked_later(register):
    def job(jit):
        w, log, kept = weight(3), [], []
        fn = jit(lambda x: (x * w).sin().sum().backward())

        def step(number):
            if number == 3:
                kept.append(register(w, log))
            return fn(randn(5, 3)), shown(w), log

        return step

    job.__name__ = register.__name__
    return job


@case(traces=5, steps=9)
@hooked_later
def a_tensor_hook(w, log):
    return w.register_hook(lambda grad: (log.append(grad.sum()), grad * 2)[1])


@case(traces=5, steps=9)
@hooked_later
def a_hook_after_accumulation(w, log):
    def update(w):
        w.data.sub_(w.grad, alpha=0.1)
        w.grad = None

    return w.register_post_accumulate_grad_hook(update)


@case(cause="hook on the node")
@hooked_later
def a_hook_on_the_accumulator(w, log):
    node = torch.autograd.graph.get_gradient_edge(w).node
    return node, node.register_hook(lambda *_: log.append("ran"))


@case(cause="hook on the node")
@hooked_later
def a_hook_before_the_accumulator(w, log):
    node = torch.autograd.graph.get_gradient_edge(w).node
    return node, node.register_prehook(lambda grads: (grads[0] * 2,))


@case(traces=4, steps=9)
def a_backward_hook_on_a_module(jit):
    net, log = network(), []
    fn = jit(lambda x: net(x).sum().backward())

    def step(number):
        if number == 3:
            net[2].register_full_backward_hook(lambda _, grads, __: (log.append(1), (grads[0] * 2,))[1])
        return fn(randn(5, 3)), shown(net), log

    return step


@case
def a_retained_gradient(jit):
    w = weight(3)

    @jit
    def fn(x):
        hidden = x * w
        hidden.retain_grad()
        hidden.sin().sum().backward()
        return hidden.grad

    return stepping(fn, w)


# What the forward pass holds


@case(traces=7)
def a_custom_function_whose_strength_the_step_raises(jit):
    w, schedule = weight(3), types.SimpleNamespace(strength=1.0)

    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -schedule.strength * grad

    @jit
    def fn(x):
        schedule.strength += 0.5
        Reversed.apply(x * w).sin().sum().backward()

    return stepping(fn, w)


@case
def a_checkpoint(jit):
    net = network()
    return stepping(jit(lambda x: checkpoint(net, x, use_reentrant=False).square().sum().backward()), net)


@case
def a_reentrant_checkpoint(jit):
    net, w = network(), weight(3)
    return stepping(jit(lambda x: checkpoint(net, x * w, use_reentrant=True).square().sum().backward()), net, w)


@case(cause="its backward() changes `box.total`")
def a_checkpoint_that_changes_state_again(jit):
    w, box = weight(3), types.SimpleNamespace(total=0.0)

    def block(x):
        box.total += x.sum().item()
        return (x * w).sin()

    fn = jit(lambda x: checkpoint(block, x, use_reentrant=False).sum().backward())
    return lambda step: (fn(randn(3)), shown(w), box)


@case(cause="a checkpoint in it writes to a tensor")
def a_checkpoint_that_updates_statistics_again(jit):
    net = network(nn.BatchNorm1d(4))
    return stepping(jit(lambda x: checkpoint(net, x, use_reentrant=False).square().sum().backward()), net)


def test_dropout_has_one_mask_in_both_passes():
    w = weight(200)

    @jit
    def fn():
        w.grad = None
        y = checkpoint(nn.functional.dropout, nn.functional.dropout(w), use_reentrant=False)
        y.sum().backward()
        return y.detach()

    fn.__wrapped__()  # torch's first checkpoint imports much, which is slow to watch
    results = [(fn(), w.grad) for _ in range(4)]
    for y, grad in results:
        torch.testing.assert_close(y, w.detach() * grad)
    assert not torch.equal(results[-1][1], results[-2][1]) and tgrad.stats(fn).compiled_calls >= 2


@case(tolerance=0.02)
def autocast(jit):
    net = network().float()

    @jit
    def fn(x):
        net.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = net(x.float()).square().mean()
        loss.backward()

    return stepping(fn, net)


# Optimizers


def training(make_optimizer, *middle, set_to_none=True):
    def job(jit):
        net, losses = network(*copy.deepcopy(middle)), []
        optimizer = make_optimizer(net.parameters())
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)

        @jit
        def fn(x):
            optimizer.zero_grad(set_to_none=set_to_none)
            loss = net(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())

        def step(number):
            fn(randn(4 + number % 5, 3))
            scheduler.step()
            return shown(net), optimizer.state_dict()["state"], losses[-1], len(losses)

        return step

    return job


def test_200_adamw_steps_stay_with_eager():
    assert_compiles(training(optim.AdamW), steps=200, tolerance=1e-9, backend="c")


def test_momentum_batch_norm_and_gradients_that_are_zeroed():
    sgd = functools.partial(optim.SGD, lr=0.1, momentum=0.9)
    assert_compiles(training(sgd, nn.BatchNorm1d(4), set_to_none=False))


@case(steps=9)
def a_scheduler_inside(jit):
    w = weight(3)
    optimizer = optim.SGD([w], lr=0.1)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    @jit
    def fn(x):
        (x * w).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return lambda step: (fn(randn(5, 3)), shown(w), scheduler.state_dict(), optimizer.state_dict())


@case(steps=8)
def a_run_resumes_with_and_without_tgrad(jit):
    nets = [nn.Linear(3, 1).double() for _ in range(2)]
    optimizers = [optim.Adam(net.parameters(), lr=0.1) for net in nets]

    def train(net, optimizer, x):
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    functions = [train, jit(train)]

    def step(number):
        for own, other in ((0, 1), (1, 0)):
            functions[own](nets[own], optimizers[own], randn(5, 3))
            nets[other].load_state_dict(nets[own].state_dict())
            optimizers[other].load_state_dict(copy.deepcopy(optimizers[own].state_dict()))
        return shown(*nets), optimizers[0].state_dict()

    return step


@case
def a_gan(jit):
    generator, critic = nn.Linear(3, 3).double(), network()
    for_generator, for_critic = (optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic))

    @jit
    def fn(x):
        fake = generator(x.flip(0))
        for_critic.zero_grad()
        (critic(fake.detach()) - critic(x)).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        critic.requires_grad_(False)
        (-critic(fake)).mean().backward()
        critic.requires_grad_(True)
        for_generator.step()

    return stepping(fn, generator, critic)


@case(steps=12, traces=6)
def steps_that_update_only_every_other_call(jit):
    w, box = weight(3), types.SimpleNamespace(calls=0)
    optimizer = optim.SGD([w], lr=0.1)

    @jit
    def fn(x):
        (x * w).sin().sum().backward()
        box.calls += 1
        if box.calls % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return stepping(fn, w)


@pytest.mark.filterwarnings("ignore::tgrad.EagerFallbackWarning")
def test_lbfgs_with_its_closure_inside():
    def run(wrap):
        torch.manual_seed(0)
        w, x = weight(3), randn(5, 3)
        optimizer = optim.LBFGS([w], lr=0.1, max_iter=2, history_size=2)

        def closure():
            optimizer.zero_grad()
            loss = (x @ w - 1).square().sum()
            loss.backward()
            return loss

        step = wrap(lambda: optimizer.step(closure))
        return [picture((step().detach(), shown(w))) for _ in range(5)]

    assert_same(run(lambda fn: tgrad.jit(fn, backend="interpreter")), run(lambda fn: fn), 1e-10)


@case
def a_jitted_closure_for_lbfgs(jit):
    w, x = weight(3), randn(5, 3)
    optimizer = optim.LBFGS([w], lr=0.1, max_iter=2)

    @jit
    def closure():
        optimizer.zero_grad()
        loss = (x @ w - 1).square().sum()
        loss.backward()
        return loss

    return lambda step: (optimizer.step(closure), shown(w))


@case(steps=10, tolerance=1e-5, traces=5)
def a_loss_scaler_with_an_overflow(jit):
    w = torch.randn(3, requires_grad=True)
    optimizer, scaler = optim.SGD([w], lr=0.1), torch.amp.GradScaler("cpu", growth_interval=2)

    @jit
    def fn(x):
        scaler.scale((x * w).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return lambda step: (fn(torch.randn(5, 3) * (1e30 if step in (4, 7) else 1)), shown(w), scaler.state_dict())


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("job, options", CASES)
def test_like_eager(job, options):
    check(job, options)


@pytest.mark.parametrize("free", [None, {"x": {0: "rows"}}])
def test_explain_shows_a_later_step_and_leaves_no_trace_of_it(free, tmp_path):
    net, losses = network(), []
    optimizer = optim.SGD(net.parameters(), lr=0.1, momentum=0.9)

    def train(x):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    before = picture((shown(net), optimizer.state_dict(), losses))
    report = tgrad.explain(train, randn(5, 3), free=free, target="cpu")
    assert "losses" in report.effects and "changes in Python" in str(report) and "momentum_buffer" in report.graphs[0]
    assert_same(picture((shown(net), optimizer.state_dict(), losses)), before, 0)
    for tool in (tgrad.compare, functools.partial(tgrad.export, path=tmp_path / "train.py")):
        with pytest.raises(tgrad.NotCompilable, match="cannot be used by this tool because it changes"):
            tool(train, randn(5, 3))


def test_an_interrupt_at_any_instruction_of_a_step_leaves_it_whole_or_undone():
    w, box = torch.zeros(3, requires_grad=True), types.SimpleNamespace(steps=0, log=[])
    optimizer = optim.SGD([w], lr=1.0)

    @tgrad.jit(backend="c", strict=True)
    def fn():
        optimizer.zero_grad()
        (w.sum() * -1).backward()
        optimizer.step()
        box.steps += 1
        box.log.append(None)

    for _ in range(4):
        fn()
    countdown = 1
    while interrupted(fn, countdown):
        assert w.tolist() == [box.steps] * 3 == [len(box.log)] * 3, countdown
        countdown += 1
    assert box.steps > 10 and tgrad.stats(fn).traces == 2


def test_a_step_keeps_no_tensor_alive():
    w = weight(3)

    @jit
    def fn(x):
        w.grad = None
        (x * w).sin().sum().backward()

    gc.disable()
    try:
        for rows in range(2, 7):
            fn(x := randn(rows, 3))
            held = [weakref.ref(x), weakref.ref(w.grad)]
            x = w.grad = None
            assert [each() for each in held] == [None, None]
    finally:
        gc.enable()
    assert tgrad.stats(fn).compiled_calls == 4
