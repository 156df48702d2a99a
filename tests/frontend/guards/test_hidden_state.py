"""Whatever a function reads is guarded, or else the call runs eagerly and names it."""

import array
import collections
import concurrent.futures
import ctypes
import datetime
import decimal
import fractions
import functools
import inspect
import logging
import mmap
import multiprocessing
import operator
import os
import pathlib
import queue
import random
import re
import sys
import threading
import types
import zlib

import numpy as np
import pytest
import torch

import tgrad

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
same = torch.testing.assert_close
X = torch.arange(3.0)
W = torch.ones(3, requires_grad=True)


def assigning(name, value):
    return lambda state: setattr(state, name, value)


def set_first(state):
    state[0] = 7


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_double),)


class Rewards:
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def records():
    return np.ones(2, [("gain", "f4")])


def compared_under_another_name(state):
    settings = state
    return settings == types.SimpleNamespace(**{"GAIN".lower(): 1})


def closure(gain=1):
    return lambda shift=1: gain + shift


def namespace():
    return types.SimpleNamespace(gain=1)


# How to make the state, read it and change it.
GUARDED = {
    "event": (threading.Event, lambda event: event.is_set(), lambda event: event.set()),
    "queue": (queue.Queue, lambda items: items.qsize(), lambda items: items.put(1)),
    "attribute of a C object": (zlib.decompressobj, lambda z: z.eof, lambda z: z.decompress(zlib.compress(b""))),
    "property of a pybind11 object": (torch.distributed.ReduceOptions, lambda o: o.rootRank, assigning("rootRank", 7)),
    "structured array": (records, lambda rows: float(rows["gain"][0]), set_first),
    "masked array": (lambda: np.ma.ones(2), lambda a: float(a.sum()), lambda a: a.__setitem__(0, np.ma.masked)),
    "0-dim array": (lambda: np.array(1.0), float, lambda a: a.fill(7)),
    "namespace in ==": (namespace, compared_under_another_name, assigning("gain", 77)),
    "namespace in repr": (namespace, lambda state: len(repr(state)), assigning("gain", 77)),
    "namespace in an f-string": (namespace, lambda state: len(f"{state}"), assigning("gain", 77)),
    "logger's level": (lambda: logging.Logger("a"), lambda log: log.level, assigning("level", 7)),
    "logger's effective level": (
        lambda: logging.Logger("a"),
        lambda log: log.getEffectiveLevel(),
        assigning("level", 7),
    ),
    "empty list in a cache": (lambda: functools.cache(list), lambda get: len(get()), lambda get: get().append(1)),
    "set in a cache": (lambda: functools.lru_cache(set), lambda get: len(get()), lambda get: get().add(1)),
    "array in a cache": (
        lambda: functools.lru_cache(lambda: (np.ones(1), 1)),
        lambda get: float(get()[0][0]),
        lambda get: get()[0].fill(7),
    ),
    "special method": (
        lambda: type("Table", (dict,), {})(a=1),
        lambda table: table["a"],
        lambda table: setattr(type(table), "__getitem__", lambda *_: 7),
    ),
    "attribute of a jitted function": (lambda: jit(abs), lambda f: getattr(f, "gain", 1), assigning("gain", 7)),
    "attribute of a transform": (lambda: tgrad.grad(torch.sum), lambda f: getattr(f, "gain", 1), assigning("gain", 7)),
    "namespace in a list": (
        lambda: [namespace()],
        lambda state: len(str(state)),
        lambda state: setattr(state[0], "gain", 77),
    ),
    "base of an array": (lambda: np.ones(2)[1:], lambda view: float(view.base[0]), lambda view: set_first(view.base)),
    "default": (closure, lambda f: f.__defaults__[0], assigning("__defaults__", (7,))),
    "signature": (closure, lambda f: inspect.signature(f).parameters["shift"].default, assigning("__defaults__", (7,))),
    "cell": (
        closure,
        lambda f: f.__closure__[0].cell_contents,
        lambda f: setattr(f.__closure__[0], "cell_contents", 7),
    ),
    "kind of grad_fn": (lambda: [W.sin()], lambda y: len(y[0].grad_fn.name()), lambda y: y.__setitem__(0, W.tanh())),
    "base of a view": (lambda: [X[:1]], lambda y: len(y[0]._base), lambda y: y.__setitem__(0, torch.ones(7)[:1])),
    "hooks": (W.clone, lambda y: bool(y._backward_hooks), lambda y: y.register_hook(abs)),
    "deque of numbers": (lambda: collections.deque([1.0]), torch.tensor, set_first),
}


def assert_follows(read, change):
    jitted, before = jit(lambda x: x + read()), X + read()
    same(jitted(X), before)
    change()
    assert not torch.equal(X + read(), before)
    same(jitted(X), X + read())
    assert tgrad.stats(jitted).compiled_calls == 2


@pytest.mark.parametrize("name", GUARDED)
def test_a_change_is_seen(name):
    make, read, change = GUARDED[name]
    state = make()
    assert_follows(lambda: read(state), lambda: change(state))


def test_a_memory_mapped_array(tmp_path):
    mapped = np.memmap(tmp_path / "gains", "f4", "w+", shape=2)
    elsewhere = np.memmap(tmp_path / "gains", "f4", "r+", shape=2)
    assert_follows(lambda: float(mapped[0]), lambda: elsewhere.fill(3))


@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_cache_that_is_cleared_and_partly_filled_again(maxsize):
    settings = {"gain": 1}
    scaled = functools.lru_cache(maxsize)(lambda n: n * settings["gain"])
    assert (scaled(1), scaled(0)) == (1, 0)

    def refill():
        settings["gain"] = 7
        scaled.cache_clear()
        for n in (0,) if maxsize is None else (2, 3, 4):
            scaled(n)

    assert_follows(lambda: scaled(1), refill)


def test_the_name_of_the_thread():
    jitted = jit(lambda x: x + len(threading.current_thread().name))
    jitted(X)
    with concurrent.futures.ThreadPoolExecutor(1, "a") as pool:
        same(pool.submit(jitted, X).result(), X + len("a_0"))


def test_a_torchscript_function_compiles():
    unit = torch.jit.CompilationUnit("def shifted(x):\n    return x.sin() + 1\n")
    scripted = unit.shifted
    jitted = jit(lambda x: scripted(x))
    same(jitted(X), X.sin() + 1)
    assert tgrad.stats(jitted).compiled_calls == 1


def test_a_container_on_a_library_module(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    assert_follows(lambda: "--big" in sys.argv, lambda: sys.argv.append("--big"))


def test_a_module_found_by_a_name_in_a_variable(monkeypatch):
    name = "tgrad_test_settings"
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.gain = 1
    assert_follows(lambda: sys.modules[name].gain, lambda: setattr(module, "gain", 7))


@pytest.mark.parametrize("read", [lambda: "TGRAD_FLAG" in os.environ, lambda: len(os.getenvb(b"TGRAD_FLAG", b""))])
def test_the_environment(read, monkeypatch):
    assert_follows(read, lambda: monkeypatch.setenv("TGRAD_FLAG", "1"))


# How to make the state and read it, and what the message names.
REFUSED = {
    "ctypes number": (ctypes.c_double, lambda state: state.value, "c_double"),
    "ctypes truth": (ctypes.c_bool, bool, "c_bool"),
    "ctypes structure": (Point, lambda state: state.x, "Point"),
    "shared value": (lambda: multiprocessing.Value("d"), lambda state: state.value, "c_double|SemLock"),
    "array.array": (lambda: array.array("d", [1]), sum, "array"),
    "memoryview": (lambda: memoryview(bytearray(1)), sum, "memoryview"),
    "mmap": (lambda: mmap.mmap(-1, 8), lambda state: state[0], "mmap"),
    "SimpleQueue": (queue.SimpleQueue, lambda state: state.qsize(), "SimpleQueue"),
    "lock": (threading.Lock, lambda state: state.locked(), "locked"),
    "row of a structured array": (lambda: records()[0], lambda row: float(row["gain"]), "void"),
    "decimal context": (decimal.Context, lambda state: state.prec, "Context"),
    "the decimal context": (tuple, lambda _: decimal.getcontext().prec, "getcontext"),
    "pybind11 object with methods": (torch.Graph, lambda graph: len(list(graph.inputs())), "Graph"),
    "pybind11 method": (torch.distributed.HashStore, lambda store: store.add("calls", 1), "add"),
    "pybind11 method with *args": (torch.distributed.HashStore, lambda store: store.add(*["calls", 1]), "add"),
    "pybind11 method from C": (torch.distributed.HashStore, lambda store: sum(map(store.add, ["calls"], [1])), "add"),
    "bound pybind11 method": (lambda: torch.distributed.HashStore().add, lambda add: add(*["calls", 1]), "add"),
    "storage": (X.untyped_storage, len, "UntypedStorage"),
    "clock": (tuple, lambda _: datetime.datetime.now().year, "now"),
    "NumPy's clock": (tuple, lambda _: int(np.datetime64("now").astype(int)), "clock"),
    "counts of a cache": (lambda: functools.cache(abs), lambda state: state.cache_info().hits, "cache_info"),
    "subclasses": (tuple, lambda _: len(Rewards.__subclasses__()), "__subclasses__"),
    "size of the environment": (tuple, lambda _: len(os.environ), "os.environ"),
    "copy of the environment": (tuple, lambda _: len(os.environ.copy()), "os.environ"),
    "computed module name": (tuple, lambda _: sys.modules["MATH".lower()].pi, "sys.modules"),
    "print as a key": (tuple, lambda _: len(sorted([""], key=print)), "print"),
    "random from C": (tuple, lambda _: next(iter(random.random, None)), "random"),
    "tensors in a deque": (lambda: collections.deque(X), torch.tensor, "list of tensors"),
    "tensors in a UserList": (lambda: collections.UserList(X), torch.tensor, "list of tensors"),
    "tensors in any sequence": (lambda: Rewards(*X), torch.tensor, "list of tensors"),
    "new generator": (tuple, lambda _: torch.rand(3, generator=torch.Generator()), "Generator"),
    "text of a tensor": (X.clone, lambda state: len(str(state)), "Tensor"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_guarded_is_named(name):
    make, read, cause = REFUSED[name]
    state = make()
    jitted = jit(lambda x: x + read(state))
    with pytest.raises(tgrad.NotCompilable, match=f"because .*({cause})"):
        for _ in range(2):  # the first may pass for set-up
            jitted(X)


def under_a_lock(lock):
    with lock:
        return 1


@pytest.mark.parametrize(
    ("state", "read"),
    [
        (threading.Lock(), under_a_lock),
        (threading.RLock(), under_a_lock),
        (datetime.timedelta(3), lambda state: state.days),
        (decimal.Decimal(3), float),
        (fractions.Fraction(1, 2), float),
        (re.compile("a"), lambda state: bool(state.match("a"))),
        (pathlib.Path("a"), lambda state: len(state.name)),
        (torch.finfo(torch.half), lambda state: state.eps),
        (np.finfo(np.half), lambda state: float(state.eps)),
        (np.datetime64("2020"), lambda state: int(state.astype(int))),
        (np.log, lambda state: state(2.0)),
        (np.prod, lambda state: int(state([2, 3]))),
        (operator.itemgetter(0), lambda state: state([1])),
        (torch.nn.attention.SDPBackend.MATH, int),
        (torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1), lambda group: group.size()),
        (torch.per_tensor_affine, lambda state: state == torch.per_tensor_affine),
        (list[int] | None, lambda state: state is None),
        (type("Gain", (float,), {})(2), float),
        (torch.ops.aten.sin.default, lambda state: state(X)),
        (collections.namedtuple("Pair", "a b")(1, 2), lambda state: state.a),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_never_changes_compiles(state, read):
    jitted, expected = jit(lambda x: x + read(state)), X + read(state)
    same([jitted(X), jitted(X)], [expected] * 2)
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 2)


def test_a_counter_on_a_jitted_function_counts_every_call():
    @tgrad.jit(backend="interpreter")
    def counted(x):
        counted.calls += 1
        return x + 1

    counted.calls = 0
    for _ in range(4):
        counted(X)
    assert counted.calls == 4
    assert (tgrad.stats(counted).traces, tgrad.stats(counted).compiled_calls) == (2, 3)


def slope(w):
    return torch.autograd.grad(w.sin().sum(), w)[0]


def slope_by_edge(w):
    return torch.autograd.grad(w.sin().sum(), torch.autograd.graph.get_gradient_edge(w))[0]


@pytest.mark.parametrize("fn", [slope, slope_by_edge])
def test_hooks_on_a_tensor_that_is_differentiated_inside(fn):
    w, gains, jitted = X.clone().requires_grad_(), [2.0], jit(fn)
    same(jitted(w), X.cos())
    with w.register_hook(lambda g: g * gains[0]):
        same(jitted(w), X.cos() * 2)
        gains[0] = 3.0
        same(jitted(w), X.cos() * 3)
    same(jitted(w), X.cos())
    assert tgrad.stats(jitted).compiled_calls == 4


def test_a_hook_on_such_a_tensor_that_is_not_a_leaf():
    jitted, w = tgrad.jit(slope, backend="interpreter"), X.clone().requires_grad_() * 1
    same(jitted(w), X.cos())
    w.register_hook(lambda g: g * 2)
    with pytest.warns(tgrad.EagerFallbackWarning, match="history"):
        same(jitted(w), X.cos() * 2)


def test_a_retained_gradient_is_filled_by_an_inner_gradient_as_in_eager():
    jitted = tgrad.jit(slope, backend="interpreter")
    w, twin = (X.clone().requires_grad_() * 1 for _ in range(2))
    jitted(w)
    w.retain_grad()
    twin.retain_grad()
    with pytest.warns(tgrad.EagerFallbackWarning, match="retains its gradient"):
        for _ in range(2):
            same(jitted(w), slope(twin))
    same(w.grad, twin.grad)


def test_hooks_on_the_node_of_such_a_tensor_do_not_run():
    jitted, w = jit(slope), X.clone().requires_grad_() * 1
    jitted(w)
    w.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    same([jitted(w), slope(w)], [X.cos()] * 2)
