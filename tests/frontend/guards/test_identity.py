"""Code that tells equal objects apart gets each object's own result, and other code shares one trace."""

import collections
import copy
import dataclasses
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

import tgrad

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
same = torch.testing.assert_close
X = torch.arange(3.0)


class Thing:
    pass


@dataclasses.dataclass(frozen=True)
class Key:
    owner: object


def keyed_by(key, table=dict):
    def make(a, b):
        gains = table({key(a): 2.0, key(b): 3.0})
        return lambda p: gains.get(key(p), 5.0)

    return make


def cached(maxsize, wrap=lambda p: p):
    def make(a, b):
        gains = iter([2.0, 3.0, 5.0])
        state = {}
        gain = functools.lru_cache(maxsize)(lambda p, size=1: state["next"])
        for each in (a, b, None):
            state["next"] = next(gains)
            gain(wrap(each), size=3)
        return lambda p: gain(wrap(p), size=3)

    return make


def by_id(a, b):
    gains = {id(a): 2.0, id(b): 3.0}
    return lambda p: gains.get(id(p), 5.0)


def by_mapped_id(a, b):
    gains = {id(a): 2.0, id(b): 3.0}
    return lambda p: sum(gains.get(each, 5.0) for each in map(id, [p]))


def among_ids(a, b):
    chosen = set(map(id, [b, *(Thing,) * 9]))
    return lambda p: 2.0 if id(p) in chosen else 3.0


def equal_to_an_id(a, b):
    chosen = id(b)
    return lambda p: 2.0 if id(p) == chosen else 3.0


def through_a_variable(a, b):
    def gain(p):
        address = id(p)
        return address % 1009

    return gain


GAINS = {
    "id": by_id,
    "id from a helper": keyed_by(lambda p: id(p)),
    "id in a tuple": keyed_by(lambda p: (id(p), "gain")),
    "id in a string": keyed_by(lambda p: f"layer{id(p)}"),
    "map(id)": by_mapped_id,
    "set of ids": among_ids,
    "one id": equal_to_an_id,
    "arithmetic on id": lambda a, b: lambda p: id(p) % 1009,
    "id through a variable": through_a_variable,
    "id of an item": lambda a, b: lambda p: id((p, 1)[0]) % 1009,
    "order of ids": lambda a, b: lambda p: 2.0 if id(p) > min(id(a), id(b)) else 3.0,
    "hash": keyed_by(hash),
    "arithmetic on hash": lambda a, b: lambda p: hash(p) % 1009,
    "default repr": keyed_by(object.__repr__),
    "dict": keyed_by(lambda p: p),
    "dict of tuples": keyed_by(lambda p: (p, 1)),
    "dict of dataclasses": keyed_by(Key),
    "set": lambda a, b: (lambda chosen: lambda p: 2.0 if p in chosen else 3.0)({b}),
    "WeakIdKeyDictionary": keyed_by(lambda p: p, WeakIdKeyDictionary),
    "weak reference": lambda a, b: (lambda ref: lambda p: 2.0 if p is ref() else 3.0)(weakref.ref(b)),
    "cache": cached(None),
    "lru_cache": cached(8),
    "lru_cache of a dataclass": cached(8, Key),
}


def assert_follows(gain, objects):
    """The third object, which no table lists, comes first."""
    jitted = jit(lambda x, p: x * gain(p))
    for p in objects[::-1] * 2:
        expected = X * gain(p)
        same(jitted(X, p), expected)
    assert tgrad.stats(jitted).compiled_calls == 2 * len(objects)


@pytest.mark.parametrize("make", [Thing, nn.Tanh, X.sum], ids=["object", "module", "tensor"])
@pytest.mark.parametrize("name", GAINS)
def test_equal_objects_get_their_own_results(name, make):
    objects = [make() for _ in range(3)]
    assert_follows(GAINS[name](*objects[:2]), objects)


@pytest.mark.parametrize("gains", [keyed_by(str), keyed_by(lambda p: p, weakref.WeakKeyDictionary)])
def test_keys_that_tensors_cannot_be(gains):
    objects = [Thing() for _ in range(3)]
    assert_follows(gains(*objects[:2]), objects)


@pytest.mark.parametrize(
    "read",
    [
        lambda act: act.__name__,
        lambda act: act.__qualname__,
        lambda act: [act][0].__name__,
        lambda act: "".join(each.__name__ for each in [act]),
        lambda act: act.__doc__,
        lambda act: act.__module__,
        lambda act: getattr(act, "__name__", ""),
        lambda act: repr(act).split()[1],
        lambda act: f"{act}".split()[1],
    ],
)
def test_closures_of_one_code_differ_in_their_names(read):
    def named(name):
        def act():
            pass

        act.__name__ = act.__qualname__ = act.__doc__ = act.__module__ = name
        return act

    assert_follows(lambda act: len(read(act)), [named("relu"), named("sigmoid")])


@pytest.mark.parametrize("make", [collections.deque, lambda: collections.defaultdict(int), lambda: X.numpy().copy()])
def test_two_containers_may_become_one(make):
    jitted, one = jit(lambda x, a, b: x + (a is b)), make()
    same([jitted(X, one, make()), jitted(X, one, one)], [X, X + 1])


@pytest.mark.parametrize("report", [lambda p: id(p), lambda p: repr(p), lambda p: {id(each): 1 for each in [p]}])
def test_a_returned_address_is_this_calls(report):
    jitted, things = jit(lambda x, p: (x + 1, report(p))), [Thing(), Thing()]
    assert [jitted(X, p)[1] for p in things] == [report(p) for p in things]


@pytest.mark.parametrize(
    ("gain", "cause"),
    [
        (lambda things: sorted(things, key=id).index(things[0]), r"id\(\) to sorted\(\)"),
        (lambda things: id(next(iter(things))) % 1009, r"computes with the id\(\)"),
    ],
)
def test_an_address_that_cannot_be_followed_is_refused(gain, cause):
    with pytest.raises(tgrad.NotCompilable, match=cause):
        jit(lambda x, things: x * gain(things))(X, [Thing(), Thing()])


def test_cached_properties_and_single_dispatch():
    class Scaled(nn.Module):
        @functools.cached_property
        def gain(self):
            return torch.rand(3)

        @jit
        def forward(self, x):
            return shifted(x * self.gain)

    shifted = functools.singledispatch(lambda x: x + 1)
    layers = [Scaled(), Scaled()]
    for layer in layers * 2:
        same(layer(X), X * layer.gain + 1)
    shifted.register(torch.Tensor, lambda x: x + 2)
    for layer in layers * 2:
        same(layer(X), X * layer.gain + 2)
    assert tgrad.stats(layers[0]).compiled_calls >= 5


def distinct(tensors):
    seen, found = set(), []
    for tensor in tensors:
        key = id(tensor)
        if key not in seen:
            seen.add(key)
            found.append(tensor)
    return found


@pytest.mark.parametrize(
    "collect",
    [
        lambda layer, x: list(layer.parameters()),
        lambda layer, x: list({x: 1, layer.weight: 2}),
        lambda layer, x: distinct([x, layer.weight, x]),
        lambda layer, x: list({id(t): t for t in (x, layer.weight, x)}.values()),
        lambda layer, x: [t for t in (x, layer.weight) if id(t) not in set(map(id, [x]))],
    ],
)
def test_layers_and_inputs_share_a_trace_if_they_are_only_told_from_each_other(collect):
    def total(layer, x):
        return sum(tensor.sum() for tensor in collect(layer, x))

    jitted, calls = jit(total), [(nn.Linear(3, 3), torch.rand(3)) for _ in range(3)]
    for layer, x in [*calls, copy.deepcopy(calls[0])]:
        same(jitted(layer, x), total(layer, x))
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 4)
