"""A function that cannot compile whole runs its Python, and the largest modules that it calls are compiled."""

import copy
import gc
import importlib.util
import pickle
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as fwad
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad

CALLS = 8


def block(*extra):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *extra, nn.Linear(4, 4))


def stay_in_python():
    np.random.rand()


def compiled(y):
    return y.grad_fn.name().startswith("Jitted")


class Calling(nn.Module):
    """A module whose `forward` is `body(self, ...)`."""

    def __init__(self, body, **children):
        super().__init__()
        self.body = body
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.body(self, *args)


def run(step, make=block, calls=CALLS, rows=lambda call: 8, outside=lambda fn, *args: fn(*args), **options):
    """Holds the results, gradients and state of `step(model, x)` against eager's. Gives the stats and the warnings."""

    def python_step(model, x):
        stay_in_python()
        return step(model, x)

    def story(fn):
        torch.manual_seed(0)
        model, seen = make(), []
        for call in range(calls):
            x = torch.randn(rows(call), 4, requires_grad=True)
            y = outside(fn, model, x)
            if y.requires_grad:
                y.square().sum().backward()
            seen.append((y.detach(), x.grad, [p.grad for p in model.parameters()], copy.deepcopy(model.state_dict())))
            model.zero_grad()
        return seen, torch.get_rng_state()

    jitted = tgrad.jit(python_step, **{"backend": "interpreter", **options})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = story(jitted)
    torch.testing.assert_close(got, story(python_step))
    assert vars(nn.Module)["_compiled_call_impl"] is None
    return tgrad.stats(jitted), [str(each.message) for each in caught if each.category is tgrad.EagerFallbackWarning]


def call(model, x):
    return model(x)


def quietly(fn, **options):
    jitted = tgrad.jit(fn, backend="interpreter", **options)

    def quiet(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tgrad.EagerFallbackWarning)
            return jitted(*args)

    return quiet, jitted


def test_the_module_is_compiled_and_one_warning_says_so():
    stats, (message,) = run(call, backend="c")
    assert (stats.compiled_calls, stats.partial_calls, stats.eager_calls, stats.traces) == (0, CALLS - 2, 2, 3)
    assert "6 partial calls, 2 eager calls" in str(stats)
    assert sum(stats.eager_reasons.values()) == CALLS
    assert "`python_step` runs eagerly because it uses numpy.random" in message
    assert "`model` (Sequential)" in message


def test_numpys_random_numbers_are_seen_when_the_trace_imports_them():
    script = """
import numpy as np, torch, tgrad
fn = tgrad.jit(lambda x: x + np.random.rand(), backend="interpreter")
assert len({fn(torch.zeros(())).item() for _ in range(3)}) == 3
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_strict_still_raises():
    with pytest.raises(tgrad.NotCompilable, match=r"numpy\.random"):
        run(call, strict=True)


def test_a_module_that_cannot_compile_has_its_children_compiled_and_equal_layers_share_a_trace():
    flags = []

    def body(self, x):
        stay_in_python()
        flags.append(compiled(x := self.b(self.a(x))))
        return x

    stats, (_,) = run(call, lambda: Calling(body, a=block(), b=block()))
    assert flags[CALLS - 1]
    assert (stats.traces, stats.partial_calls) == (5, CALLS - 4)


def test_the_warning_names_the_users_line_beside_the_librarys(tmp_path):
    (path := tmp_path / "site-packages").mkdir()
    (path / "library.py").write_text("def log(x):\n    return x.tolist()\n")
    spec = importlib.util.spec_from_file_location("library", path / "library.py")
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))

    def step(x):
        return library.log(x)

    with pytest.warns(tgrad.EagerFallbackWarning) as caught:
        tgrad.jit(step)(torch.ones(2))
    message = str(caught[0].message)
    assert message.startswith(f"{path / 'library.py'}:2: ")
    assert f"reached from {__file__}:{step.__code__.co_firstlineno + 1}" in message
    assert "Move that" not in message


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), nn.Tanh, lambda: Calling(lambda _, x: x * 2)])
def test_a_lone_op_is_not_compiled(make):
    stats, _ = run(call, make)
    assert (stats.partial_calls, stats.eager_calls) == (0, CALLS)
    assert stats.traces <= 3


def test_a_module_made_on_each_call_is_not_traced():
    stats, _ = run(lambda model, x: nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Tanh())(x))
    assert (stats.traces, stats.eager_calls) == (2, CALLS)


def test_traces_that_serve_one_call_stop():
    scales = iter(range(10**6))

    def step(model, x):
        label = str(next(scales))
        return model(model(x, label), label)

    stats, (_,) = run(step, lambda: Calling(lambda _, x, label: (x * (label != "")).sin().cos()), calls=60)
    assert stats.traces <= 2 + 10


def dropout_as_on_a_gpu():
    return Calling(lambda _, x: torch.native_dropout(x, 0.5, True)[0])


def noise():
    return Calling(lambda _, x: x * torch.randn_like(x) + torch.rand(4))


@pytest.mark.parametrize("random", [nn.Dropout, dropout_as_on_a_gpu, noise])
def test_sizes_that_change_become_symbolic_with_eagers_random_numbers(random):
    def step(model, x):
        flags.append(compiled(y := model(x)))
        return y

    flags = []
    stats, _ = run(step, lambda: block(random()), calls=12, rows=lambda call: call + 2)
    assert flags[11]
    assert stats.partial_calls >= 8
    assert stats.traces <= 7


def test_hooks_run_in_python_around_the_compiled_forward():
    seen = []

    def make():
        model = block()
        model.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        model.register_forward_hook(lambda module, args, y: seen.append(module is model and compiled(y)))
        model.register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,))
        return model

    assert run(call, make)[0].partial_calls == CALLS - 2
    assert seen[:CALLS] == [False] * 2 + [True] * (CALLS - 2)


def test_an_old_backward_hook_sees_eagers_last_op():
    def make():
        model = Calling(lambda self, x: self.inner(x), inner=block())
        model.register_backward_hook(lambda module, grads, _: (grads[0] * 2, *grads[1:]))
        return model

    assert run(call, make)[0].partial_calls == 0


def with_state():
    return block(nn.BatchNorm1d(4), nn.Dropout())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints_replay_eagers_dropout(reentrant, inside):
    def checkpointed(fn, *args):
        return checkpoint(fn, *args, use_reentrant=reentrant)

    def make():
        return block(nn.Dropout())

    stats, _ = run(checkpointed, make) if inside else run(call, make, outside=checkpointed)
    assert bool(stats.partial_calls) == reentrant


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_and_its_backward_inside(reentrant):
    def step(model, x):
        checkpoint(model[0], model[1](x), use_reentrant=reentrant).sum().backward()
        return x.detach()

    assert run(step, lambda: nn.ModuleList([with_state(), with_state()]))[0].partial_calls


def test_a_jitted_function_that_draws_is_replayed_as_it_ran():
    """If it were taken into a part, it would draw other numbers there than in the replay."""
    dropped = tgrad.jit(lambda x: nn.functional.dropout(x), backend="interpreter")
    model = Calling(lambda _, x: dropped(x * 2) / 4)
    step, _ = quietly(lambda x: (stay_in_python(), model(x))[1])
    for _ in range(CALLS):
        x = torch.ones(64, requires_grad=True)
        y = checkpoint(step, x, use_reentrant=True)
        y.sum().backward()
        torch.testing.assert_close(x.grad, y)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16
    return y.detach().float() * 0 + model(x)


def penalty(model, x):
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def changes_its_input(model, x):
    h = x * 2
    h += model(h)
    return h


def hooks_between(model, x):
    h = model(x)
    h.retain_grad()
    h.register_hook(lambda g: g * 2)
    return model(h)


def transformed(model, x):
    with fwad.dual_level():
        tangent = fwad.unpack_dual(model(fwad.make_dual(x, torch.ones_like(x)))).tangent
    return model(x) + tangent + torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)


@pytest.mark.parametrize("step", [under_autocast, penalty, changes_its_input, hooks_between, transformed])
def test_autograd_around_a_part(step):
    stats, (_,) = run(step, lambda: nn.Sequential(nn.Sigmoid(), block()))
    assert stats.partial_calls == CALLS - 2


def test_one_output_is_differentiated_by_another():
    def body(self, x):
        return (h := self.a(x)), self.b(h)

    def step(model, x):
        h, y = model(x)
        return torch.autograd.grad(y.sum(), h, create_graph=True)[0]

    assert run(step, lambda: Calling(body, a=block(), b=block()))[0].partial_calls


def test_an_activation_that_a_hook_keeps_is_in_the_graph():
    kept = {}

    def make():
        model = nn.Sequential(block(), block())
        model[0].register_forward_hook(lambda module, args, y: kept.update(h=y))
        return model

    def step(model, x):
        return torch.autograd.grad(model(x).sum(), kept["h"], create_graph=True)[0]

    assert run(step, make)[0].partial_calls


def test_two_heads_each_have_a_backward_pass():
    def step(model, x):
        first, second = model(x)
        first.sum().backward()
        return second

    assert run(step, lambda: Calling(lambda self, x: (self.a(x), self.b(x)), a=block(), b=block()))[0].partial_calls


def test_modules_are_unchanged_during_a_call_and_after_an_error():
    model = block()
    before = set(vars(model))

    def python_step(x, fails):
        stay_in_python()
        y = model(x)
        assert type(model) is nn.Sequential
        assert set(vars(pickle.loads(pickle.dumps(copy.deepcopy(model))))) == before
        return model(x[:, :1]) if fails[0] else y

    step, jitted = quietly(python_step)
    x = torch.ones(2, 4)
    assert [compiled(step(x, np.array([False]))) for _ in range(5)][-1]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        step(x, np.array([True]))
    assert vars(nn.Module)["_compiled_call_impl"] is None
    assert not compiled(model(x))
    assert tgrad.stats(jitted).partial_calls


def test_a_part_does_not_keep_its_module_alive():
    step, jitted = quietly(lambda model, x: (stay_in_python(), model(x))[1])
    model = block()
    for _ in range(4):
        step(model, torch.ones(2, 4))
    alive, model = weakref.ref(model), None
    gc.collect()
    assert tgrad.stats(jitted).partial_calls
    assert alive() is None


def test_other_threads_and_other_jitted_functions_are_unaffected():
    model, x, flags = block(), torch.ones(2, 4), []
    whole = tgrad.jit(model, backend="interpreter", strict=True)
    whole(x)

    def python_step():
        thread = threading.Thread(target=lambda: flags.append((compiled(model(x)), compiled(whole(x)))))
        thread.start()
        thread.join()
        stay_in_python()
        return model(x)

    step, _ = quietly(python_step)
    assert [compiled(step()) for _ in range(5)][-1]
    assert flags == [(False, True)] * 5
    assert tgrad.stats(whole).traces == 1


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_a_table_with_sparse_gradients_stays_eager_and_the_rest_is_compiled(table):
    rest = nn.Sequential(nn.LayerNorm(3), nn.Tanh(), nn.Softmax(-1))
    model, ids = nn.Sequential(table(6, 3, sparse=True), rest), torch.tensor([[1, 2], [1, 4]])
    expected = torch.autograd.grad(model(ids).sin().sum(), [*model.parameters()])
    jitted = tgrad.jit(model, backend="c")
    with pytest.warns(tgrad.EagerFallbackWarning, match="sparse gradient") as caught:
        for _ in range(4):
            torch.testing.assert_close(torch.autograd.grad(jitted(ids).sin().sum(), [*model.parameters()]), expected)
    assert len(caught) == 1 and tgrad.stats(jitted).partial_calls > 0
    output = tgrad.jit(model, backend="c", strict=True)(ids)
    with pytest.raises(tgrad.NotCompilable, match="sparse gradient"):
        output.sin().sum().backward()
