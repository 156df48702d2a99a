"""Checkpoints inside a jitted call, and `memory_budget`: eager's gradients, from less memory."""

import copy
import functools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import tgrad
from benchmarks import memory
from tests.support import assert_like_eager, gradients, leaf
from tgrad.tools.benchmark.clocks import HostClock

both_kinds = pytest.mark.parametrize("reentrant", [False, True])
peak_of = HostClock().peak_bytes


def strictly(fn, backend="interpreter", **options):
    return tgrad.jit(fn, backend=backend, strict=True, **options)


def assert_compiled(jitted):
    assert tgrad.stats(jitted).compiled_calls and not tgrad.stats(jitted).eager_calls


def least_budget(fn, *args):
    with pytest.raises(tgrad.MemoryBudgetError, match="memory_budget=0 cannot be met") as error:
        strictly(fn, memory_budget=0)(*args)
    return float(re.search(r"the least possible is ([\d.]+)\.", str(error.value))[1])


def saved_bytes(fn, *args):
    """What autograd is given to keep, without parameters."""
    sizes, state = {}, {p.data_ptr() for p in (fn.parameters() if isinstance(fn, nn.Module) else ())}

    def pack(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        output = fn(*args)  # noqa: F841, keeps the addresses distinct
    return sum(size for address, size in sizes.items() if address not in state)


class Stack(nn.Module):
    """Residual blocks, each in a checkpoint unless `reentrant` is None."""

    def __init__(self, reentrant=None, count=3, width=6, middle=nn.GELU, dtype=torch.float64):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), middle(), nn.Linear(4 * width, width))
            for _ in range(count)
        ).to(dtype)

    def forward(self, x):
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return x.square().mean()


def rows(count=16, width=6):
    return leaf(count, width, dtype=torch.float64)


def grads_of(fn, model, *args):
    """By `backward()`, which is all that a reentrant checkpoint allows."""
    leaves = [*(x for x in args if x.requires_grad), *model.parameters()]
    for x in leaves:
        x.grad = None
    fn(*args).backward()
    return [x.grad for x in leaves]


def assert_same_gradients(jitted, model, *args, fn=None):
    torch.testing.assert_close(grads_of(jitted, model, *args), grads_of(fn or model, model, *args))
    assert_compiled(jitted)


@both_kinds
def test_checkpoints_save_what_eager_saves(reentrant):
    model, x = Stack(reentrant), rows()
    jitted = strictly(model)
    assert_same_gradients(jitted, model, x)
    assert saved_bytes(jitted, x) <= saved_bytes(model, x) == 4 * x.nbytes


@pytest.mark.parametrize("share", [0.7, 0.2])
def test_a_budget_is_met_and_mostly_used(share):
    model, x = Stack(), rows(64)
    jitted = strictly(model, memory_budget=share)
    assert_same_gradients(jitted, model, x)
    assert share - 0.2 < saved_bytes(jitted, x) / saved_bytes(strictly(model), x) <= share


def test_a_budget_recomputes_the_cheapest_first():
    report = tgrad.explain(strictly(Stack(width=64), memory_budget=0.6), (rows(64, 64),))
    (trade,) = report.trades
    assert trade.held <= 0.6 * trade.usual and trade.repeated_operations == 0
    assert re.search(r"memory_budget=0.6 keeps .* of .* no product is repeated", " ".join(str(report).split()))
    assert "memory_budget=0.6 keeps" in report._repr_html_()
    text = " ".join(str(tgrad.explain(Stack(False), (rows(),))).split())
    assert re.search(r"checkpoints keep .* 50% of the forward pass's products are repeated", text)


def test_the_least_budget_can_be_met_and_no_less():
    model, x = Stack(), rows()
    least = least_budget(model, x)
    jitted = strictly(model, memory_budget=least)
    assert_same_gradients(jitted, model, x)
    with pytest.raises(tgrad.MemoryBudgetError, match=f"least possible is {least}"):
        tgrad.jit(model, memory_budget=least - 0.002)(x)
    with torch.no_grad():
        torch.testing.assert_close(strictly(model, memory_budget=0)(x), model(x))


@pytest.mark.parametrize(
    ("share", "error"), [(1.5, ValueError), (-0.1, ValueError), (float("nan"), ValueError), ("0.3", TypeError)]
)
def test_a_bad_budget(share, error):
    with pytest.raises(error, match="memory_budget is a share from 0 to 1"):
        tgrad.jit(torch.sin, memory_budget=share)


def test_copies_keep_the_budget():
    jitted, x = strictly(Stack(), memory_budget=0), rows()
    for other in (copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))):
        with pytest.raises(tgrad.MemoryBudgetError):
            other(x)


def test_the_parts_of_an_eager_function_come_as_close_as_they_can():
    model, x = Stack(count=1), rows()

    def noisy(x):
        print(end="")
        return model(x)

    jitted = tgrad.jit(noisy, backend="interpreter", memory_budget=0)
    with pytest.warns(tgrad.EagerFallbackWarning):
        for _ in range(3):
            torch.testing.assert_close(grads_of(jitted, model, x), grads_of(model, model, x))
    assert tgrad.stats(jitted).partial_calls


@pytest.mark.parametrize(("reentrant", "share"), [(False, None), (True, None), (None, 0.4)])
def test_dropout_is_recomputed_from_the_same_draws(reentrant, share):
    weights = [nn.Parameter(torch.eye(8)) for _ in range(2)]

    def block(w, x):
        return F.dropout(F.dropout(x @ w) @ w)

    def fn(x):
        for w in weights:
            own = functools.partial(block, w)
            x = own(x) if reentrant is None else checkpoint(own, x, use_reentrant=reentrant)
        return x

    jitted = strictly(fn, memory_budget=share)
    for _ in range(2):
        x = torch.ones(64, 8, requires_grad=True)
        (y := jitted(x)).sum().backward()
        assert 0 < y.count_nonzero() < y.numel() and torch.equal(x.grad, y)
    assert_compiled(jitted)


def test_kernels_recompute(backend, device):
    def fn(x, w):
        return checkpoint(lambda x: (x @ w).sin() @ w, x, use_reentrant=False) @ w

    assert_like_eager(fn, (rows(24, 20), rows(20, 20)), backend, device)


def test_a_librarys_draw_is_saved():
    def fn(x):
        return checkpoint(
            lambda x: x * torch.poisson(x.detach() * 3) * torch.poisson(x.detach()), x, use_reentrant=False
        )

    x = torch.ones(64, requires_grad=True)
    (y := strictly(fn)(x)).sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize(("reentrant", "share"), [(False, None), (None, 0.4)])
def test_three_orders(reentrant, share):
    model, x = Stack(reentrant, count=2, middle=nn.Tanh), rows(5)
    for block in model.blocks:
        block[0] = nn.Identity()  # eager has no true third derivative for LayerNorm
    jitted, runs = strictly(model, memory_budget=share), []
    for fn in (jitted, model):
        runs.append([fn(x)])
        for remaining in (2, 1, 0):
            runs[-1].append(gradients(runs[-1][-1], [x, model.blocks[0][1].weight], create_graph=remaining > 0))
    torch.testing.assert_close(*runs)
    assert_compiled(jitted)


@pytest.mark.parametrize(("reentrant", "share"), [(True, None), (None, 0.3)])
def test_changing_sizes(reentrant, share):
    model = Stack(reentrant, count=2)
    jitted = strictly(model, memory_budget=share)
    for count in (7, 9, 11, 30):
        assert_same_gradients(jitted, model, rows(count))
    assert tgrad.stats(jitted).traces == 2


def test_a_budget_holds_where_the_share_changes_with_the_size():
    def fn(x):
        for _ in range(3):
            x = torch.softmax(x @ x.T, -1) @ x
        return x.sum()

    jitted, plain = strictly(fn, memory_budget=0.5), strictly(fn)
    for count in (99, 100, 40, 13, 200):
        x = rows(count, 16)
        torch.testing.assert_close(gradients(jitted(x), x), gradients(fn(x), x))
        plain(x)
        assert saved_bytes(jitted, x) <= 0.5 * saved_bytes(plain, x)
    assert tgrad.stats(jitted).traces == 2


@pytest.mark.parametrize(("reentrant", "share"), [(False, None), (True, None), (None, 0.4)])
def test_hooks_and_hidden_states(reentrant, share):
    blocks = Stack(count=2).blocks

    def block(layers, x):
        hidden = layers[:2](x)
        if not reentrant:
            hidden.register_hook(torch.neg)
        return x + layers[2:](hidden)

    def fn(x):
        states = [x]
        for own in (functools.partial(block, layers) for layers in blocks):
            x = states[-1]
            states.append(own(x) if reentrant is None else checkpoint(own, x, use_reentrant=reentrant))
        return states[1], states[2].sin().sum()

    def run(fn):
        hidden, loss = fn(x)
        hidden.retain_grad()
        return grads_of(lambda _: loss + hidden.sum(), blocks, x), hidden.grad

    jitted, x = strictly(fn, memory_budget=share), rows()
    torch.testing.assert_close(run(jitted), run(fn))
    assert_compiled(jitted)
    (trade,) = tgrad.explain(jitted, (x,)).trades
    assert trade.share <= 0.4


def test_a_budget_under_torch_func():
    model, x = Stack(count=1), torch.randn(3, 4, 6, dtype=torch.float64)
    jitted = strictly(model, memory_budget=0.5)
    torch.testing.assert_close(*(torch.func.vmap(torch.func.grad(fn))(x) for fn in (jitted, model)))
    assert_compiled(jitted)


def whole_step(model):
    def step(x):
        model.zero_grad()
        (loss := model(x)).backward()
        return loss

    return step


@pytest.mark.parametrize("whole", [False, True])
def test_the_peak_falls(whole):
    model, x = Stack(count=8, width=16, middle=nn.Tanh), rows(1024, 16).detach()
    for block in model.blocks:
        block[0] = nn.Identity()
    expected = grads_of(model, model, x)

    def peak(step):
        step(x)
        step(x)  # a whole step is compiled on its second call
        found = peak_of(lambda: step(x))
        torch.testing.assert_close([p.grad for p in model.parameters()], expected)
        return found

    def compiled_peak(**options):
        jitted = strictly(whole_step(model) if whole else model, "c", **options)
        found = peak(jitted if whole else whole_step(jitted))
        assert tgrad.stats(jitted).compiled_calls and tgrad.stats(jitted).eager_calls <= whole
        return found

    usual, within_budget = peak(whole_step(model)), compiled_peak(memory_budget=0.25)
    model.reentrant = False
    assert within_budget < 0.6 * usual and compiled_peak() < 1.25 * peak(whole_step(model))


def test_a_shared_weights_gradient_does_not_hold_every_recomputed_value():
    w, x = leaf(8, 64), leaf(12, 512, 8)

    def fn(x):
        return sum(checkpoint(lambda x: (x @ w).logsumexp(-1).sum(), part, use_reentrant=False) for part in x)

    jitted = strictly(fn, "c")
    torch.testing.assert_close(gradients(jitted(x), w), gradients(fn(x), w), rtol=1e-4, atol=1e-4)
    assert peak_of(lambda: gradients(jitted(x), w)) < 7 * 512 * 64 * 4


@pytest.mark.parametrize(("reentrant", "share"), [(True, None), (None, 0.5)])
def test_a_step_with_two_batches_and_an_optimizer(reentrant, share):
    def train(jit):
        torch.manual_seed(0)
        model = Stack(reentrant, count=1)
        optimizer, scale = torch.optim.SGD(model.parameters(), 0.1), nn.Parameter(torch.ones((), dtype=torch.float64))

        def step(x):
            optimizer.zero_grad()
            scale.grad = None
            for half in (x[::2], x[1::2]):
                model(half * scale).backward()
            optimizer.step()

        step = jit(step)
        for count in (8, 12, 14):
            step(rows(count).detach())
        return step, list(model.parameters())

    jitted, got = train(functools.partial(strictly, memory_budget=share))
    torch.testing.assert_close(got, train(lambda fn: fn)[1])
    assert tgrad.stats(jitted).compiled_calls >= 2
    assert len(tgrad.explain(jitted, (rows(14).detach(),)).trades) == 2


def test_an_inner_grad_keeps_to_the_budget():
    model, x = Stack(), rows()

    def fn(x):
        return torch.autograd.grad(model(x), list(model.parameters()))

    jitted = strictly(fn, memory_budget=0.3)
    torch.testing.assert_close(jitted(x), fn(x))
    (trade,) = tgrad.explain(jitted, (x,)).trades
    assert trade.repeated_operations and trade.held <= 0.3 * trade.usual
    assert least_budget(fn, x) > 0


SELECTIONS = {
    "amax": lambda y: y.amax(-1),
    "mask": lambda y: y * (y == y.detach().amax(-1, keepdim=True)),
    "threshold": lambda y: y * (y >= y.detach().topk(2).values[:, -1:]),
    "median": lambda y: y.median(),
    "largest_distance": lambda y: torch.cdist(y, y[:2] + 1, p=float("inf")),
    "router": lambda y: y.sin().gather(-1, y.argmax(-1, keepdim=True)),
}


@pytest.mark.parametrize("share", [None, 0.5])
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_product_that_rounds_differently_when_it_is_repeated(name, share, monkeypatch):
    w, x, mm = leaf(6, 48, dtype=torch.float64), rows(), torch.mm

    def block(x):
        return SELECTIONS[name](x @ w)

    def fn(x):
        return (block(x) if share else checkpoint(block, x, use_reentrant=False)).sin().sum()

    jitted, expected = strictly(fn, memory_budget=share and max(share, least_budget(fn, x))), gradients(fn(x), [x, w])
    y = jitted(x)
    monkeypatch.setattr(torch, "mm", lambda a, b: mm(a, b) * (1 - 1e-12))
    torch.testing.assert_close(gradients(y, [x, w]), expected)


def convolutions():
    layers = [nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)]
    model = nn.Sequential(*layers, nn.Tanh()).double()
    return model, leaf(2, 2, 8, 8, dtype=torch.float64)


@both_kinds
def test_checkpoint_sequential(reentrant):
    model, x = convolutions()

    def fn(x):
        return checkpoint_sequential(model, 2, x, use_reentrant=reentrant).sum()

    assert_same_gradients(strictly(fn), model, x, fn=fn)


def nested(linear, x, wrap):
    return wrap(lambda x: wrap(linear, x.sin()).tanh(), x).sum()


def several_results(linear, x, wrap):
    y, index, (hidden,), _ = wrap(lambda x: (linear(x).exp(), x.argmax(), [linear(x).sin()], None), x)
    return (y * hidden).sum() * index


def an_unused_result(linear, x, wrap):
    return wrap(lambda x: (x.sin().T, linear(x)), x)[0].sum()


def values_escape(linear, x, wrap):
    kept = []

    def block(x):
        kept.extend([hidden := linear(x), hidden[:, :1]])
        return hidden.sin()

    return (wrap(block, x) * kept[0] * kept[1]).sum()


def no_argument_requires_grad(linear, x, wrap):
    return (wrap(linear, x.detach()) * x).sum()


def a_shared_block(linear, x, wrap):
    return (wrap(linear, wrap(linear, x).sin()) * wrap(linear, x)).sum()


def with_grad_off_inside(linear, x, wrap):
    def block(x):
        with torch.no_grad():
            gate = linear(x).sigmoid()
        return linear(x) * gate

    return wrap(block, x).sum()


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "program",
    [
        nested,
        several_results,
        an_unused_result,
        values_escape,
        no_argument_requires_grad,
        a_shared_block,
        with_grad_off_inside,
    ],
)
def test_is_like_eager(program, reentrant):
    linear = nn.Linear(6, 6).double()

    def fn(x):
        return program(linear, x, functools.partial(checkpoint, use_reentrant=reentrant))

    assert_same_gradients(strictly(fn), linear, rows(), fn=fn)


@both_kinds
def test_a_checkpoint_that_updates_a_buffer_runs_eagerly(reentrant):
    def run(jit):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(6).double()
        jit(lambda x: checkpoint(norm, x, use_reentrant=reentrant))(rows()).sum().backward()
        return norm.state_dict()

    with pytest.warns(tgrad.EagerFallbackWarning, match="a checkpoint in it writes to a tensor"):
        torch.testing.assert_close(run(functools.partial(tgrad.jit, backend="interpreter")), run(lambda fn: fn))


def with_grad_on_inside(y):
    with torch.enable_grad():
        z = y.detach().requires_grad_()
        return y * torch.autograd.grad(z.sin().sum(), z)[0]


TELLING_RUNS_APART = {
    "asks whether grad is enabled": lambda y, _: y * (1 + torch.is_grad_enabled()),
    "reads `requires_grad`": lambda y, _: y * (1 + y.requires_grad),
    "turns grad on": lambda y, _: with_grad_on_inside(y),
    "writes to a tensor from before": lambda y, count: y * count.add_(1).clone(),
}


@pytest.mark.parametrize("cause", TELLING_RUNS_APART)
def test_a_checkpoint_whose_two_runs_may_differ_runs_eagerly(cause):
    def fn(x):
        count = torch.ones(())
        return checkpoint(lambda x: TELLING_RUNS_APART[cause](x.sin(), count), x, use_reentrant=True).sum()

    def run(fn):
        x = torch.linspace(0, 1, 5, requires_grad=True)
        (y := fn(x)).backward()
        return y, x.grad

    with pytest.warns(tgrad.EagerFallbackWarning, match=cause):
        torch.testing.assert_close(run(tgrad.jit(fn, backend="interpreter")), run(fn))


def test_the_benchmark_runs():
    model = memory.Transformer(layers=2, width=8, heads=2, vocabulary=5)
    lines = list(memory.table(model, torch.randint(5, (4, 9)), budgets=[0.3], rounds=1, backend="interpreter"))
    assert len(lines) == 7 and lines[3].endswith("| 1.00 | 1.00 |")
