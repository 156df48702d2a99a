"""`tgrad.jit` as a user meets it: its forms, modules, messages, counters and caches."""

import copy
import functools
import inspect
import io
import logging
import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import tgrad
from tests.support import assert_like_eager, leaf
from tgrad.runtime import function, trace_cache

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
lenient = functools.partial(tgrad.jit, backend="interpreter")
same = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::tgrad.EagerFallbackWarning")


def counts(jitted):
    stats = tgrad.stats(jitted)
    return stats.traces, stats.compiled_calls, stats.eager_calls


def wave(x, gain=2.0):
    """A sine."""
    return x.sin() * gain


@jit
def decorated(x):
    return x.cos() + 1


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    @jit
    def forward(self, x):
        return self.linear(x).tanh()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)))


IDS = torch.tensor([1, 5, 2, 5])


# Forms


@pytest.mark.parametrize("wrap", [tgrad.jit, tgrad.jit(), jit(), lambda fn: jit(jit(fn))])
def test_decorator_forms(wrap):
    jitted, x = wrap(wave), leaf(5)
    same([jitted(x), jitted(x)], [wave(x)] * 2)
    assert counts(jitted) == (1, 2, 0)
    assert (jitted.__name__, jitted.__doc__, inspect.signature(jitted)) == ("wave", "A sine.", inspect.signature(wave))


def test_keyword_arguments_partials_and_builtins():
    x = leaf(5)
    same(jit(wave)(gain=3.0, x=x), wave(x, 3.0))
    same(jit(functools.partial(wave, gain=4.0))(x), wave(x, 4.0))
    same(jit(torch.tanh)(x), x.tanh())
    same(jit(lambda self, fn: self * fn)(self=x, fn=2), x * 2)


def test_instances_share_the_trace_of_a_method():
    first, second, x = Layer(), Layer(), leaf(2, 3)
    traces = tgrad.stats(first).traces
    for layer in (first, second, copy.deepcopy(first)):
        same(layer(x), layer.linear(x).tanh())
    assert tgrad.stats(second.forward).traces == traces + 1


def test_static_and_class_methods():
    class Maths:
        gain = 3.0
        inside, outside = staticmethod(jit(wave)), jit(staticmethod(wave))
        scaled = classmethod(jit(lambda cls, x: x * cls.gain))

    x = leaf(4)
    same([Maths().inside(x), Maths().outside(x), Maths().scaled(x)], [wave(x), wave(x), x * 3])


def test_a_jitted_function_becomes_part_of_its_jitted_caller():
    inner, x = jit(wave), leaf(4)
    outer = jit(lambda x: inner(x) + 1)
    same(outer(x), wave(x) + 1)
    assert (counts(outer), counts(inner)) == ((1, 1, 0), (0, 0, 0))


def test_functions_pickle_by_name_or_by_what_they_wrap():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    jitted, x = jit(wave), leaf(3)
    jitted(x)
    restored = pickle.loads(pickle.dumps(jitted))
    same(restored(x), wave(x))
    assert restored.options == jitted.options


# Modules


def test_a_module_shares_its_state_and_keeps_its_keys():
    module = Tied()
    jitted = jit(module)
    assert isinstance(jitted, Tied)
    assert list(jitted.state_dict()) == list(module.state_dict())
    assert list(nn.Sequential(jitted).state_dict()) == list(nn.Sequential(module).state_dict())
    assert all(a is b for a, b in zip(jitted.parameters(), module.parameters(), strict=True))
    jitted(IDS)
    jitted.load_state_dict(Tied().state_dict())
    same(jitted(IDS), module(IDS))
    module.double()
    same(jitted(IDS), module(IDS))
    assert counts(jitted) == (2, 3, 0)


def test_tied_weights_and_buffers_in_training_and_eval(backend, device):
    eager = Tied().to(device)
    jitted = tgrad.jit(copy.deepcopy(eager), backend=backend, strict=True)
    for training in (True, False, True):
        losses = [model.train(training)(IDS.to(device)).square().mean() for model in (jitted, eager)]
        sum(losses).backward()
        same(*losses)
        same([p.grad for p in jitted.parameters()], [p.grad for p in eager.parameters()])
        same(jitted.state_dict(), eager.state_dict())
    assert counts(jitted) == (2, 3, 0)


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_of_a_module_is_jitted_and_independent(duplicate):
    jitted = jit(Tied().eval())
    expected = jitted(IDS)
    twin = duplicate(jitted)
    nn.init.zeros_(jitted.head.weight)
    same(twin(IDS), expected)
    assert twin.head.weight is twin.embed.weight
    assert counts(twin) == (1, 1, 0)


def test_lazy_and_parametrized_modules():
    lazy, x = jit(nn.LazyLinear(2)), leaf(4, 3)
    same(lazy(x), x @ lazy.weight.T + lazy.bias)
    assert counts(lazy) == (1, 1, 0)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    same(copy.deepcopy(jit(normed))(x), normed(x))


def test_a_slice_of_a_jitted_sequential():
    jitted, x = jit(nn.Sequential(nn.Linear(3, 2), nn.Tanh())), leaf(3)
    same(jitted[:1](x), jitted[0](x))


def test_a_library_may_wrap_forward():
    module, x = nn.Linear(3, 2), leaf(3)
    jitted = jit(module)
    jitted.forward = torch.autocast("cpu")(jitted.forward)
    assert (jitted(x).dtype, module(x).dtype) == (torch.bfloat16, torch.float32)
    assert counts(jitted) == (1, 1, 0)


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_finds_a_nan_in_a_compiled_backward():
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="returned nan"):
        jit(torch.sqrt)(-leaf(3).abs()).sum().backward()


def test_hooks_on_the_jitted_module_itself_run_on_every_call():
    jitted, seen = jit(nn.Linear(3, 2)), []
    jitted.register_forward_hook(lambda module, args, y: seen.append(y))
    assert [jitted(leaf(3)), jitted(leaf(3))] == seen
    assert counts(jitted) == (1, 2, 0)


# Messages and counters


def through_numpy(x):
    return x * float(x.detach().numpy().sum())


NUMPY_LINE = f"{__file__}:{through_numpy.__code__.co_firstlineno + 1}"


def test_one_warning_names_the_line_and_the_cause():
    jitted = lenient(through_numpy)
    with pytest.warns(tgrad.EagerFallbackWarning) as caught:
        for x in (leaf(3), leaf(3), leaf(3), leaf(3), leaf(4)):
            same(jitted(x), through_numpy(x))
    (warning,) = caught
    assert str(warning.message).startswith(
        f"{NUMPY_LINE}: `through_numpy` runs eagerly because it calls Tensor.numpy()"
    )
    assert warning.filename == __file__
    ((reason, count),) = tgrad.stats(jitted).eager_reasons.items()
    assert NUMPY_LINE in reason
    assert (count, *counts(jitted)) == (5, 3, 0, 5)


def test_strict_raises_on_every_call():
    jitted = jit(through_numpy)
    for _ in range(3):
        with pytest.raises(tgrad.NotCompilable, match=rf"{NUMPY_LINE}: .* Tensor\.numpy"):
            jitted(leaf(3))


def test_stats_say_why_each_retrace_happened():
    jitted = jit(wave)
    for args in ((leaf(3), 2.0), (leaf(4), 2.0), (leaf(4), 0.5), (leaf(3), 2.0)):
        same(jitted(*args), wave(*args))
    stats = tgrad.stats(jitted)
    assert stats.retrace_reasons == ["x.shape changed from (3,) to (4,)", "gain changed from 2.0 to 0.5"]
    assert str(stats).startswith("3 traces, 0 kernels built, 4 compiled calls, 0 eager calls\n  retraced: x.shape")


# Side effects and set-up


def test_side_effects_happen_once_on_every_call():
    seen = []

    def noting(x):
        seen.append(len(seen))
        return x * len(seen)

    jitted, x = lenient(noting), leaf(2)
    with pytest.warns(tgrad.EagerFallbackWarning, match="not being used again: .*seen"):
        same([jitted(x) for _ in range(16)], [x * n for n in range(1, 17)])
    assert seen == list(range(16)) and counts(jitted) == (11, 10, 6)


def test_output_happens_on_every_call(capsys):
    calls = []

    def talking(x):
        calls.append(print("step"))
        return x + 1

    jitted = lenient(talking)
    with pytest.warns(tgrad.EagerFallbackWarning, match="print"):
        for _ in range(5):
            jitted(leaf(2))
    assert capsys.readouterr().out == "step\n" * 5
    assert counts(jitted) == (2, 0, 5)


@functools.cache
def warn_once(message):
    logging.getLogger("user").warning(message)


def test_a_message_that_is_logged_once_costs_nothing(caplog):
    jitted, x = jit(lambda x: warn_once("careful") or x + 1), leaf(2)
    same([jitted(x), jitted(x)], [x + 1] * 2)
    assert caplog.messages == ["careful"]
    assert counts(jitted) == (1, 2, 0)


def test_each_layer_may_set_itself_up_on_its_first_call(capsys):
    class Positions(nn.Module):
        table = None

        @jit
        def forward(self, x):
            if self.table is None:
                print("set-up")
                self.table = torch.rand(3)
            return x + self.table

    layers, x = [Positions() for _ in range(3)], leaf(3)
    for layer in layers * 2:
        same(layer(x), x + layer.table)
    assert capsys.readouterr().out == "set-up\n" * 3
    assert counts(layers[0]) == (4, 3, 3)


def test_a_cached_tensor_is_used_as_it_is_until_the_cache_is_cleared():
    noise = functools.cache(lambda n: torch.randn(n))
    jitted, x = jit(lambda x: x + noise(3)), leaf(3)
    for change in (list, list, lambda: noise(3).add_(1), noise.cache_clear, list):
        change()
        same(jitted(x), x + noise(3))
    assert counts(jitted)[1:] == (3, 2)


def test_a_function_compiles_again_once_its_side_effect_is_switched_off():
    settings, log = {"debug": False}, np.zeros(1)
    jitted, x = lenient(lambda x: (settings["debug"] and log.fill(log[0] + 1)) or x + 1), leaf(2)
    jitted(x)
    settings["debug"] = True
    with pytest.warns(tgrad.EagerFallbackWarning):
        same([jitted(x) for _ in range(3)], [x + 1] * 3)
    assert log == 3
    settings["debug"], log[0] = False, 0
    jitted(x)
    assert counts(jitted)[1:] == (2, 3)


def test_a_special_method_added_later_is_seen():
    class Switch:
        pass

    jitted, x, switch = jit(lambda x, on: x + 1 if on else x - 1), leaf(2), Switch()
    same(jitted(x, switch), x + 1)
    Switch.__bool__ = lambda self: False
    same(jitted(x, switch), x - 1)


def test_print_handed_to_map_is_noticed():
    with pytest.raises(tgrad.NotCompilable, match="print"):
        jit(lambda x: (list(map(print, "ab")), x + 1)[1])(leaf(2))


# Bad input


def error_of(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return caught.type, str(caught.value)


@pytest.mark.parametrize(
    "bad", [torch.ones(4), torch.ones(3, device="meta"), torch.ones(3, dtype=torch.int64), "text", None]
)
def test_bad_arguments_give_eagers_error_on_any_call(bad):
    def fn(x, y):
        return torch.dot(x, y).exp()

    jitted, x = jit(fn), leaf(3)
    for _ in range(2):
        assert error_of(jitted, x, bad) == error_of(fn, x, bad)
        same(jitted(x, x), fn(x, x))
    assert counts(jitted) == (1, 2, 0)


def test_a_bad_value_gives_eagers_error_and_state_on_a_later_call():
    def fn(count, a):
        count += 1
        return torch.linalg.cholesky(a)

    jitted, count = jit(fn), torch.zeros(())
    jitted(count, torch.eye(2))
    assert error_of(jitted, count, -torch.eye(2)) == error_of(fn, torch.zeros(()), -torch.eye(2))
    same(jitted(count, torch.eye(2)), torch.eye(2))
    assert (count, *counts(jitted)) == (3, 1, 2, 1)


def test_a_write_to_a_conjugated_view():
    jitted, z = jit(lambda z: z.mul_(1j).abs()), torch.ones(2, dtype=torch.complex64)
    for expected in (-1j, -1):
        jitted(z.conj())
        same(z, torch.full_like(z, expected))


def test_a_saved_input_whose_data_was_swapped_is_never_read():
    jitted = jit(wave)
    jitted(leaf(64)).sum().backward()
    y = jitted(x := leaf(64))
    x.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="has changed its shape"):
        y.sum().backward()


def test_misuse_of_jit_and_stats_is_explained():
    with pytest.raises(ValueError, match="unknown backend 'cuda'; choose one of 'auto', 'triton', 'c', 'interpreter'"):
        tgrad.jit(backend="cuda")
    for wrong in (3, nn.Linear):
        with pytest.raises(TypeError, match="takes a function, a method or a module instance"):
            tgrad.jit(wrong)
    with pytest.raises(TypeError, match=r"takes what tgrad\.jit returned"):
        tgrad.stats(wave)


def test_tgrad_disable(monkeypatch):
    monkeypatch.setenv("TGRAD_DISABLE", "1")
    module = nn.Tanh()
    assert jit(module) is module
    assert jit()(through_numpy) is through_numpy
    assert counts(module) == (0, 0, 0)


WITHOUT_COMPILERS = """
import sys, warnings
sys.modules["triton"] = None
import torch, tgrad
x = torch.randn(5, requires_grad=True)
for backend, count in (("interpreter", 0), ("auto", 1), ("triton", 1)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jitted = tgrad.jit(lambda x: x.sin().sum(), backend=backend)
        torch.testing.assert_close(torch.autograd.grad(jitted(x), x)[0], x.cos())
    assert tgrad.stats(jitted).compiled_calls == 1
    assert ["interpreter" in str(w.message) for w in caught] == [True] * count, [str(w.message) for w in caught]
assert "torch._dynamo" not in sys.modules
"""


def test_the_interpreter_needs_neither_triton_nor_a_c_compiler(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TGRAD_CACHE_DIR": str(tmp_path)}
    root = os.path.dirname(tgrad.__path__[0])
    subprocess.run([sys.executable, "-c", WITHOUT_COMPILERS], env=environment, cwd=root, check=True)


# Values and sizes that change


def test_branches_on_values(backend, device):
    def fn(x):
        return x.exp() if x.sum() > 0 else x.cos()

    jitted = assert_like_eager(fn, (torch.rand(5, requires_grad=True),), backend, device)
    for sign in (-1, 1, -1):
        x = (sign * torch.rand(5, device=device)).requires_grad_()
        same(jitted(x), fn(x))
    assert counts(jitted) == (2, 4, 0)


def test_values_that_keep_changing_end_in_eager_with_a_warning():
    jitted = lenient(lambda x: x * x.sum().item(), dynamic=False)
    with pytest.warns(tgrad.EagerFallbackWarning, match="values that keep changing"):
        for x in torch.arange(30.0).view(-1, 1):
            same(jitted(x), x * x)
    assert tgrad.stats(jitted).traces == function.TRACES_FOR_VALUES + 1


def test_random_values_do_not_depend_on_which_trace_was_tried_first():
    def fn(x):
        noisy = x + torch.rand_like(x)
        return noisy * 2 if noisy.sum() > 0 else noisy

    jitted, high, low = jit(fn), torch.full((8,), 5.0), torch.full((8,), -5.0)
    results = []
    for x in (low, high, low, low):
        torch.manual_seed(1)
        results.append(jitted(x))
    same(results[2:], [results[0]] * 2)


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("changing", ["size", "coefficient"])
def test_a_hundred_variants_build_a_handful_of_kernels(changing, backend, device):
    def fn(x, w, gain):
        return (x * w * gain).softmax(-1)

    jitted, w = tgrad.jit(fn, backend=backend, strict=True), torch.randn(24, device=device, requires_grad=True)
    steps, built = range(1, 101), []
    for step in steps:
        rows, gain = (step, 0.7) if changing == "size" else (6, 0.97**step)
        x, seed = torch.randn(2, rows, 24, device=device).unbind()
        same(*((y := f(x, w, gain), torch.autograd.grad(y, w, seed)) for f in (jitted, fn)))
        built.append(tgrad.stats(jitted).kernels_built)
    assert counts(jitted) == (2, len(steps), 0)
    assert built[-1] == built[-len(steps) // 4] <= (8 if changing == "size" else 4)


def test_the_least_recently_used_traces_are_dropped(monkeypatch):
    monkeypatch.setattr(trace_cache, "KEPT_TRACES", 3)
    jitted, traces = jit(wave, dynamic=False), []
    for size in (1, 2, 3, 1, 4, 1, 2):
        jitted(leaf(size))
        traces.append(tgrad.stats(jitted).traces)
    assert traces == [1, 2, 3, 3, 4, 4, 5]


def test_a_function_that_never_compiles_is_not_traced_without_end():
    jitted, x = lenient(lambda x, gain: through_numpy(x) * gain), leaf(2)
    with warnings.catch_warnings(action="ignore"):
        for step in range(60):
            same(jitted(x, step / 7), through_numpy(x) * (step / 7))
    assert tgrad.stats(jitted).traces == 3


@pytest.mark.parametrize("vary", [lambda n: (leaf(n + 1), 0.5), lambda n: (leaf(3), n / 7)], ids=["shape", "number"])
def test_a_trace_is_found_by_the_signature_of_its_call(vary):
    jitted, checks = jit(lambda x, gain: x * gain, dynamic=False), []
    with pytest.warns(tgrad.EagerFallbackWarning, match="is traced again on most calls"):
        for n in range(40):
            jitted(*vary(n))
    for entry in jitted._traces.entries:
        entry.guard.check = lambda *args, check=entry.guard.check: checks.append(None) or check(*args)
    for n in range(40):
        x, gain = vary(n)
        same(jitted(x, gain), x * gain)
    assert counts(jitted) == (40, 80, 0) and len(checks) <= 2 * 40
