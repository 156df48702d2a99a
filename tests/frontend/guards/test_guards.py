"""Guards hit when a call is like the traced one, and miss, with a reason, whenever the answer could differ."""

import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import importlib
import io
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tgrad import torch_private
from tgrad.frontend.guards import Watcher, calls, user_line

X = torch.ones(4, 8)
SCALE = 2.0
COUNT = 0


def watch(fn, *args, **kwargs):
    watcher = Watcher(fn, args, kwargs)
    with watcher.watching():
        fn(*args, **kwargs)
    return watcher


def guard_of(fn, *args, **kwargs):
    """The guard of a call that must be clean and must hit again."""
    watcher = watch(fn, *args, **kwargs)
    assert watcher.problem is None, watcher.problem
    assert watcher.side_effect() is None, watcher.side_effect()
    guard = watcher.guard([])
    assert guard.check(fn, args, kwargs) == (), guard.why_not(fn, args, kwargs)
    return guard


def hits(guard, fn, *args, **kwargs):
    return guard.check(fn, args, kwargs) is not None


def miss(guard, fn, *args, **kwargs):
    assert not hits(guard, fn, *args, **kwargs)
    return guard.why_not(fn, args, kwargs)


def identity(x):
    return x


class Box:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Mode(enum.Enum):
    A = 1
    B = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float


Pair = collections.namedtuple("Pair", "left right")
Z = torch.ones(4, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("make", "other", "reason"),
    [
        (lambda: torch.rand(4, 8), torch.ones(5, 8), "x.shape changed from (4, 8) to (5, 8)"),
        (lambda: torch.rand(4, 8), X.double(), "x.dtype changed from torch.float32 to torch.float64"),
        (lambda: torch.rand(4, 8), torch.ones(8, 4).t(), "x.stride() changed from (8, 1) to (1, 4)"),
        (lambda: torch.rand(4, 8), X.to("meta"), "x.device changed"),
        (lambda: torch.rand(4, 8), X.clone().requires_grad_(), "x.requires_grad changed from False to True"),
        (lambda: torch.rand(4, 8), X.to_sparse(), "x.layout changed"),
        (lambda: torch.rand(()).expand(4, 8), X.to_sparse(), "x.layout changed"),
        (lambda: torch.rand(4, 8), X.to_mkldnn(), "x.layout changed"),
        (lambda: torch.rand(8), X[0].to_mkldnn(), "x.layout changed"),
        (lambda: nn.Parameter(torch.rand(4, 8)), nn.Parameter(X.to_mkldnn()), "x.layout changed"),
        (lambda: nn.Parameter(torch.rand(8)), nn.Parameter(X[0].to_mkldnn()), "x.layout changed"),
        (lambda: nn.Parameter(torch.rand(4, 8)), nn.Parameter(X.to_sparse()), "x.layout changed"),
        (lambda: nn.Parameter(torch.rand(8)), nn.Parameter(X[0].to_sparse()), "x.layout changed"),
        (lambda: torch.rand(4, 8), nn.Parameter(X), "type(x) changed from Tensor to Parameter"),
        (lambda: torch.rand(4, 8).to(torch.cfloat), X.to(torch.cfloat).to_sparse(), "x.layout changed"),
        (lambda: X.to("meta"), X.to_sparse().to("meta"), "x.stride() changed"),
        (lambda: Z.clone(), Z.conj(), "x.is_conj() changed"),
        (lambda: Z.imag, Z.conj().imag, "x.is_neg() changed"),
        (lambda: 1, True, "x changed from 1 to True"),
        (lambda: 1, 1.0, "x changed from 1 to 1.0"),
        (lambda: float("0"), -0.0, "x changed from 0.0 to -0.0"),
        (lambda: float("nan"), 0.0, "x changed from nan to 0.0"),
        (lambda: np.float32(2), np.float64(2), "x changed"),
        (lambda: (1, (2, int("3"))), (1, (2, 3.0)), "x changed"),
        (lambda: slice(1, 4), slice(1, 5), "x.stop changed from 4 to 5"),
        (lambda: Mode.A, Mode.B, "x changed from Mode.A to Mode.B"),
        (lambda: [X.clone(), 1], [X, 1, 2], "len(x) changed from 2 to 3"),
        (lambda: list(range(20)), [*range(19), 19.0], "x was replaced"),
        (lambda: {"a": 1, "b": 2}, {"b": 2, "a": 1}, "the keys of x changed"),
        (lambda: {"ids": X.clone()}, {"ids": X[0]}, "x['ids'].shape changed"),
        (lambda: {1, 2}, {1, 3}, "x[1] changed from 2 to 3"),
        (lambda: collections.deque([1], 2), collections.deque([1], 3), "x.maxlen changed"),
        (lambda: Pair(X.clone(), 1), Pair(X, 2), "x[1] changed from 1 to 2"),
        (lambda: np.arange(3), np.arange(1, 4), "x.tobytes() changed"),
        (lambda: functools.partial(torch.add, alpha=2), functools.partial(torch.add, alpha=3), "['alpha'] changed"),
    ],
)
def test_arguments_hit_by_structure_and_miss_with_a_reason(make, other, reason):
    guard = guard_of(identity, make())
    assert hits(guard, identity, make())
    assert reason in miss(guard, identity, other)


def test_wanted_tensors_are_fetched_from_the_new_call():
    def step(batch, *, net):
        return net(batch["ids"])

    def make():
        return {"ids": torch.rand(2, 3)}, nn.Sequential(collections.OrderedDict(fc=nn.Linear(3, 3)))

    batch, net = make()
    watcher = watch(step, batch, net=net)
    wanted = [net.fc.weight, batch["ids"]]
    assert [watcher.name_of(each) for each in wanted] == ["net.fc.weight", "batch['ids']"]
    assert {id(each) for each in watcher.tensors()} == {id(each) for each in (*wanted, net.fc.bias)}
    assert not watcher.knows(X)
    guard, refs = watcher.guard(wanted), [weakref.ref(each) for each in (net, *wanted)]

    batch, net = make()
    weight, ids = guard.check(step, (batch,), {"net": net})
    assert weight is net.fc.weight and ids is batch["ids"]
    del watcher, wanted
    assert [ref() for ref in refs] == [None] * 3


def test_sharing_between_arguments_is_guarded_both_ways():
    def f(q, k):
        return q if q is k else k

    assert "no longer the same object as q" in miss(guard_of(f, X, X), f, X, X.clone())
    assert "no longer distinct" in miss(guard_of(f, X, X.clone()), f, X, X)
    assert "no longer distinct" in miss(guard_of(f, [], []), f, shared := [], shared)


def imports_a_name():
    from tgrad_test_settings import gain

    return gain


@pytest.mark.parametrize(
    "fn",
    [
        imports_a_name,
        lambda: importlib.import_module("tgrad_test_settings").gain,
        lambda: sys.modules["tgrad_test_settings"].gain,
    ],
)
def test_modules_fetched_during_the_call_are_guarded(fn, monkeypatch):
    module = types.ModuleType("tgrad_test_settings")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.gain = 1
    guard = guard_of(fn)
    module.gain = 2
    assert miss(guard, fn) == "gain changed from 1 to 2"


def test_special_methods_are_guarded():
    class Base:
        def __init__(self):
            pass

        def __getitem__(self, index):
            return index

    class Table(Base):
        pass

    def f():
        return Table()[0]

    for kind, name in [(Table, "__init__"), (Base, "__getitem__")]:
        guard = guard_of(f)
        setattr(kind, name, lambda *_: None)
        assert name in miss(guard, f)


def test_globals_cells_classes_and_defaults(monkeypatch):
    class Base:
        slope = 2.0

    class Settings(Base):
        pass

    def helper(t, power=2):
        return t**power

    def f(t):
        return squash(helper(t)) * Settings.slope * SCALE * abs(-1)

    squash = torch.tanh
    guard = guard_of(f, X)
    for target, name, value, reason in [
        (Base, "slope", -3.0, "Base.slope changed from 2.0 to -3.0"),
        (Settings, "slope", 1.0, "added to Settings changed from () to ('slope',)"),
        (sys.modules[__name__], "SCALE", 3.0, "SCALE changed from 2.0 to 3.0"),
        (sys.modules[__name__], "abs", identity, "abs is now defined"),
        (helper, "__defaults__", (3,), "helper.__defaults__ changed"),
        (helper, "__code__", identity.__code__, "helper changed"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value, raising=False)
            assert reason in miss(guard, f, X)
        assert hits(guard, f, X)
    squash = torch.sigmoid
    assert miss(guard, f, X) == "squash changed from tanh to sigmoid"


def test_fresh_closures_and_slots_hit():
    def make(gain):
        box = Slotted(gain)
        return lambda x: x * box.gain

    guard = guard_of(make(2.0), X)
    assert hits(guard, make(2.0), X)
    assert miss(guard, make(3.0), X) == "box.gain changed from 2.0 to 3.0"


class Forwarding(Box):
    def __getattr__(self, name):
        return object.__getattribute__(self, "gain" + name[-1])


class WithProperty(Box):
    @property
    def doubled(self):
        return self.gain1 * 2


def by_match(box):
    match box:
        case Box(gain1=gain):
            return gain


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (Box, lambda box: box.gain1),
        (types.SimpleNamespace, lambda box: box.gain1),
        (WithProperty, lambda box: box.doubled),
        (Forwarding, lambda box: box.alias1),
        (Box, lambda box: getattr(box, f"gain{len('a')}")),
        (Box, lambda box: [getattr(box, name) for name in ["GAIN1".lower()]]),
        (Box, lambda box: getattr(identity(box), "GAIN1".lower() if box else "", None)),
        (Box, lambda box: sum(vars(box).values())),
        (Box, lambda box: sum(box.__dict__.values())),
        (Box, lambda box: operator.attrgetter("GAIN1".lower())(box)),
        (Box, lambda box: functools.reduce(getattr, ["GAIN1".lower()], box)),
        (Box, lambda box: "{0.gain1}".format(box)),  # noqa: UP030, UP032
        (Box, lambda box: copy.copy(box).gain1),
        (Box, by_match),
    ],
)
def test_every_way_to_read_an_attribute_is_guarded(kind, read):
    guard = guard_of(read, kind(gain1=1))
    assert hits(guard, read, kind(gain1=1))
    assert miss(guard, read, kind(gain1=2)) == "box.gain1 changed from 1 to 2"


def test_only_named_attributes_matter_and_absent_ones_too():
    def f(box, name):
        return getattr(box, name) * getattr(box, "extra", 1)

    box = Box(gain=2, steps_done=0)
    guard = guard_of(f, box, "gain")
    box.steps_done, box.note = 1, iter([])
    assert hits(guard, f, box, "gain")
    box.extra = 3
    assert "extra" in miss(guard, f, box, "gain")


def test_grad_is_guarded_only_where_it_is_read():
    def reads(x):
        return x if x.grad is None else x.grad

    def differentiates(x):
        return torch.autograd.grad(x.sin().sum(), x)

    x = torch.ones(3, requires_grad=True)
    reading, differentiating = guard_of(reads, x), guard_of(differentiates, x)
    x.grad = torch.ones(3)
    assert "x.grad changed" in miss(reading, reads, x)
    assert hits(differentiating, differentiates, x)


def test_module_state():
    net = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    guard = guard_of(net, X)
    assert hits(guard, copy.deepcopy(net), X)
    for register in (
        net[0].register_forward_hook,
        net[0].register_forward_pre_hook,
        net[2].register_full_backward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *_: None):
            assert "hooks" in miss(guard, net, X)
        assert hits(guard, net, X)
    for change, reason in [
        (lambda net: net[1].eval(), "self.1.training changed from True to False"),
        (lambda net: setattr(net[2], "p", 0.1), "self.2.p changed from 0.5 to 0.1"),
        (lambda net: net[0].bias.requires_grad_(False), "self.0.bias.requires_grad"),
        (lambda net: net.append(nn.ReLU()), "the keys of self._modules"),
        (lambda net: setattr(net[0], "forward", identity), "forward"),
    ]:
        change(other := copy.deepcopy(net))
        assert reason in miss(guard, other, X)


def test_a_wrapper_from_tgrad_stands_for_what_it_wraps():
    class Wrapper(Box):
        __module__ = "tgrad"

        def count(self):
            self.calls += 1

    def f(wrapper):
        wrapper.count()
        return wrapper.__wrapped__(X)

    wrapper = Wrapper(__wrapped__=nn.Dropout(0.5), calls=0)
    guard = guard_of(f, wrapper)
    wrapper.__wrapped__.p = 0.1
    assert miss(guard, f, wrapper) == "wrapper.p changed from 0.5 to 0.1"


def test_patched_torch_is_seen(monkeypatch):
    net = nn.Linear(8, 2)
    guard = guard_of(net, X)
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: x)
    assert "torch.nn.functional.linear" in miss(guard, net, X)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * SCALE


VARIABLE = contextvars.ContextVar("VARIABLE", default=1)


def balanced(x):
    token = VARIABLE.set(2)
    with torch.no_grad(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("unheard", stacklevel=1)
        x = F.scaled_dot_product_attention(x, x, x) * VARIABLE.get()
    VARIABLE.reset(token)
    return x


def imports_lazily(x):
    import colorsys

    return x * colorsys.ONE_THIRD


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


@pytest.mark.parametrize(
    "make",
    [
        encoder,
        lambda: encoder().eval(),
        lambda: nn.LSTM(8, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)),
        lambda: lambda x: Doubled.apply(x),
        lambda: lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
        lambda: lambda x: torch.autograd.grad(checkpoint(F.dropout, x, use_reentrant=False).sum(), x),
        lambda: lambda x: torch.distributions.Normal(x, 1.0).log_prob(x),
        lambda: lambda x: torch.einsum("bij,bkj->bik", x, x) * math.sqrt(2) * np.log(2.0) * x.sum().item(),
        lambda: lambda x: torch.ops.aten.add.Tensor(x, torch.finfo(x.dtype).eps),
        lambda: lambda x: logging.getLogger("tgrad.quiet").debug("unheard"),
        lambda: torch.no_grad()(identity),
        lambda: torch.sin,
        lambda: balanced,
        lambda: imports_lazily,
    ],
)
def test_ordinary_code_is_clean_and_hits(make):
    fn = make()
    fn(torch.rand(2, 4, 8, requires_grad=True))  # set-up that happens once
    guard = guard_of(fn, torch.rand(2, 4, 8, requires_grad=True))
    assert hits(guard, fn, torch.rand(2, 4, 8, requires_grad=True))


def test_a_second_look_adds_to_the_same_guard(monkeypatch):
    watcher = watch(identity, X)
    watcher.reach(Doubled)
    with watcher.watching():
        Doubled.backward(None, X)
    guard = watcher.guard([])
    assert hits(guard, identity, X)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert "SCALE" in miss(guard, identity, X)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_are_in_every_guard(mode):
    for guard in (guard_of(identity, X), watch(identity, X).argument_guard()):
        assert hits(guard, identity, X)
        with mode():
            assert "changed" in miss(guard, identity, X)


@contextlib.contextmanager
def autocast_on(device, dtype=torch.float16):
    """`torch.autocast` switches itself off for a device that the machine lacks."""
    previous = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, previous)


@pytest.mark.parametrize("device", ["mps", "xpu", "hpu", "xla"])
def test_autocast_on_other_devices(device, monkeypatch):
    def asks(x):
        return torch.is_autocast_enabled(device)

    with autocast_on(device):
        casting = guard_of(identity, X)
    assert f"autocast on {device}" in miss(casting, identity, X)
    with autocast_on(device, torch.bfloat16):
        assert f"autocast dtype on {device}" in miss(casting, identity, X)

    asking = guard_of(asks, X)
    monkeypatch.setattr(calls, "USUAL_DEVICES", {"cpu", "cuda", device}, raising=False)  # as if it were the accelerator
    plain = guard_of(identity, X)
    with torch.autocast("cpu"):
        casting_elsewhere = guard_of(identity, X)
    with autocast_on(device):
        assert "autocast" in miss(asking, asks, X)
        assert "autocast" in miss(plain, identity, X)
        with torch.autocast("cpu"):
            assert "autocast" in miss(casting_elsewhere, identity, X)


def test_the_quick_autocast_test_overlooks_only_the_known_devices():
    for device in torch_private.autocast_devices() - torch_private.NOT_IN_ANY_AUTOCAST:
        with autocast_on(device):
            assert torch_private.is_any_autocast_enabled(), device


def test_a_displayed_warning_is_no_side_effect(capsys):
    def warns(x):
        warnings.warn("heard", stacklevel=1)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: print(message)
        guard_of(warns, X)
    assert capsys.readouterr().out == "heard\n"


def test_other_settings_matter_once_they_are_read(monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def reads(x):
        return os.getenv("TGRAD_TEST_FLAG"), VARIABLE.get(), torch.is_anomaly_enabled(), log.debug("unheard")

    log = logging.getLogger("tgrad.level")
    plain, attending, reading = guard_of(identity, X), guard_of(attend, X), guard_of(reads, X)
    with sdpa_kernel(SDPBackend.MATH):
        assert "sdp" in miss(attending, attend, X)
        assert hits(plain, identity, X)
    with torch.autograd.set_detect_anomaly(True):
        assert "anomaly" in miss(reading, reads, X)
    token = VARIABLE.set(5)
    assert "VARIABLE" in miss(reading, reads, X)
    VARIABLE.reset(token)
    log.setLevel(logging.DEBUG)
    assert "logging" in miss(reading, reads, X)
    log.setLevel(logging.NOTSET)
    monkeypatch.setenv("TGRAD_TEST_FLAG", "1")
    assert "TGRAD_TEST_FLAG" in miss(reading, reads, X)
    with torch.autocast("cpu", torch.bfloat16):
        casting = guard_of(identity, X)
    with torch.autocast("cpu", torch.float16):
        assert "autocast dtype" in miss(casting, identity, X)


@pytest.mark.parametrize("maxsize", [None, 4])
@pytest.mark.parametrize("warm", [False, True])
def test_objects_from_an_lru_cache_are_guarded(maxsize, warm):
    settings = functools.lru_cache(maxsize)(lambda: Slotted(1.0))

    def f(x):
        return x * settings().gain

    if warm:
        settings()
    guard = guard_of(f, X)
    settings().gain = 2.0
    assert "gain changed" in miss(guard, f, X)


def assigns_data(x):
    x.clone().data = x


def runs_a_thread(x):
    (thread := threading.Thread(target=int)).start()
    thread.join()


ITERATOR = iter(range(100))
GENERATOR = np.random.default_rng(0)
FILE = io.StringIO("line")
BUFFER = bytearray(4)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: print(end=""), "print"),
        (lambda x: time.time(), "time.time"),
        (lambda x: random.sample(range(9), 2), "getrandbits"),
        (lambda x: random.random(), "random"),
        (lambda x: np.random.rand(), "random"),
        (lambda x: GENERATOR.normal(), "random number generator"),
        (lambda x: next(ITERATOR), "an iterator"),
        (lambda x: BUFFER[0], "bytearray"),
        (lambda x: torch.default_generator.manual_seed(0), "manual_seed"),
        (lambda x: torch.manual_seed(0), "manual_seed"),
        (lambda x: list(FILE), "a file open for reading"),
        (lambda x: torch.set_num_threads(torch.get_num_threads()), "set_num_threads"),
        (lambda x: logging.getLogger("tgrad.loud").error("heard"), "log"),
        (lambda x: x.tolist(), "Tensor.tolist"),
        (lambda x: list(map(torch.Tensor.tolist, [x])), "Tensor.tolist"),
        (lambda x: np.asarray(x.detach()), "Tensor.numpy"),
        (lambda x: x.data_ptr(), "Tensor.data_ptr"),
        (lambda x: x.untyped_storage(), "Tensor.untyped_storage"),
        (lambda x: x.sin().retain_grad(), "Tensor.retain_grad"),
        (lambda x: x.register_hook(identity), "Tensor.register_hook"),
        (assigns_data, "Tensor.data"),
        (runs_a_thread, "_thread"),
    ],
)
def test_what_forces_eager_is_named_with_its_line(fn, cause):
    problem = watch(fn, torch.ones(2, requires_grad=True)).problem
    assert cause in problem.cause
    file, line = problem.where.rsplit(":", 1)
    assert file == __file__ and int(line) - fn.__code__.co_firstlineno in (0, 1)


def test_unusual_tensors_force_eager():
    class Tagged(torch.Tensor):
        pass

    for tensor, cause in [(X.as_subclass(Tagged), "Tagged"), (X.to_sparse(), "sparse")]:
        watcher = watch(identity, tensor)
        assert cause in watcher.problem.cause
        assert hits(watcher.argument_guard(), identity, tensor)
        assert not hits(watcher.argument_guard(), identity, X)


def counts(box):
    global COUNT
    COUNT += 1


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (counts, "COUNT"),
        (lambda box: setattr(box, "n", box.n + 1), "box.n"),
        (lambda box: setattr(box, "fresh", 1), "box.fresh"),
        (lambda box: delattr(box, "n"), "box.n"),
        (lambda box: box.log.append(1), "box.log"),
        (lambda box: box.table.update(a=2), "box.table"),
        (lambda box: box.array.fill(1), "box.array"),
        (lambda box: box.net.eval(), "box.net.training"),
        (lambda box: box.net.zero_grad(), "box.net.bias.grad"),
        (lambda box: box.tensor.requires_grad_(), "box.tensor"),
        (lambda box: VARIABLE.set(3), "VARIABLE"),
        (lambda box: torch.set_grad_enabled(False), "grad mode"),
    ],
)
def test_side_effects_are_named(fn, name):
    box = Box(n=0, log=[], table={"a": 1}, array=np.zeros(2), net=nn.Linear(1, 1), tensor=torch.ones(1))
    box.net.bias.grad = torch.ones(1)
    with torch.enable_grad():
        effect = contextvars.copy_context().run(lambda: watch(fn, box).side_effect())
    assert name in effect.cause


def test_the_previous_profiler_comes_back_after_an_exception():
    with cProfile.Profile() as profile:
        with pytest.raises(ZeroDivisionError):
            watch(lambda: 1 / 0)
        identity(1)
    assert identity.__code__ in [entry.code for entry in profile.getstats()]


def test_events_are_forwarded_and_a_failing_hook_stays_out_of_user_code():
    def on_frame(frame, event, arg):
        if frame.f_code is identity.__code__:
            raise KeyError(user_line(frame))

    watcher = Watcher(identity, (1,), {}, on_frame)
    with watcher.watching():
        assert identity(1) == 1
    assert f"{__file__}:{identity.__code__.co_firstlineno}" in watcher.problem.cause
