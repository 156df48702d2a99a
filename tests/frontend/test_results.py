"""What a compiled call returns has eager's types, items, attributes and sharing, or the call runs eagerly."""

import collections
import dataclasses
import enum
import functools
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree
from transformers.modeling_outputs import CausalLMOutput

import tgrad

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)


class Pair(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Named(typing.NamedTuple):
    first: object
    second: object = None


class Items(list):
    def __init__(self, *items):
        super().__init__(items)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Label(str):
    pass


class Count(int):
    pass


class Mode(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Both:
    __slots__ = ("__dict__", "value")
    value: object


@dataclasses.dataclass
class Doubling:
    value: object

    def __post_init__(self):
        self.value = self.value * 2


class Weighted:
    """A pytree node with a tensor in its context, and a constructor that must not run twice."""

    def __init__(self, value, weight):
        self.value, self.weight = value * 2, weight


_pytree.register_pytree_node(Weighted, lambda w: ([w.value], w.weight), lambda items, weight: Weighted(*items, weight))


def tagged(obj, tag):
    obj.tag = tag
    return obj


def cycle(x):
    items = [x + 1]
    items.append((items, x))
    return items[1]


def tensor_that_holds_itself(x):
    y = x + 1
    return tagged(y, [y])


def class_of_its_own(x):
    @dataclasses.dataclass
    class Local:
        value: object
        extra: list = dataclasses.field(default_factory=list)

    return Local(x + 1)


RESULTS = {
    "one list twice": lambda x: ([x + 1],) * 2,
    "one dict twice": lambda x: [{"y": x + 1}] * 2,
    "cycle": cycle,
    "tuple with a constructor": lambda x: Pair(x + 1, x * 2),
    "tuple with an attribute": lambda x: tagged(Pair(x), x + 1),
    "named tuple": lambda x: Named(x + 1),
    "torch's named tuple": lambda x: x.max(0),
    "list with a constructor": lambda x: tagged(Items(x + 1, 2), x * 2),
    "keys": lambda x: {x: 1, x + 1: 2, (x, "a"): 3},
    "sets": lambda x: ({x + 1}, frozenset([x])),
    "dict that is its own __dict__": lambda x: Attributes(y=x + 1),
    "defaultdict": lambda x: collections.defaultdict(list, y=x + 1),
    "defaultdict with a function": lambda x: collections.defaultdict(lambda: 0, y=x + 1),
    "OrderedDict": lambda x: tagged(collections.OrderedDict(b=x + 1, a=1), x * 2),
    "Counter": lambda x: collections.Counter(y=x + 1),
    "deque": lambda x: collections.deque([x + 1], maxlen=2),
    "str with an attribute": lambda x: tagged(Label("loss"), x + 1),
    "int with an attribute": lambda x: tagged(Count(3), x + 1),
    "constants": lambda x: (x + 1, Mode.TRAIN, Mode, x.shape, x.dtype, np.float32(1), range(2), torch.tanh, ...),
    "slots": lambda x: Frozen(x + 1),
    "slots and a dict": lambda x: tagged(Both(x + 1), x * 2),
    "__post_init__": lambda x: Doubling(x),
    "pytree node": lambda x: Weighted(x, x + 1),
    "ModelOutput": lambda x: tagged(CausalLMOutput(logits=x + 1), x * 2),
    "attribute on a tensor": lambda x: tagged(x + 1, x * 2),
    "attribute on a view": lambda x: (tagged(x[:1], 1), tagged(x.detach(), 2)),
    "attribute on one of two equal tensors": lambda x: (tagged(x + 1, 1), x + 1),
    "tensor that holds itself": tensor_that_holds_itself,
    "dataclass defined inside": class_of_its_own,
    "named tuple defined inside": lambda x: collections.namedtuple("Local", "value")(x + 1),
}


def picture(value, seen):
    """Plain data that shows all of `value`. An object met again shows as its number."""
    if id(value) in seen:
        return seen[id(value)][0]
    if isinstance(value, type | enum.Enum | types.FunctionType | types.BuiltinFunctionType):
        return value.name if isinstance(value, enum.Enum) else value.__qualname__
    if type(value) in (int, str, type(None)):
        return repr(value)
    seen[id(value)] = (len(seen), value)
    if isinstance(value, torch.Tensor):
        parts = [str(value.tolist()), str(value.requires_grad)]
    elif isinstance(value, dict):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, tuple | list | set | frozenset | collections.deque):
        parts = list(value)
    else:
        parts = [repr(value)] if isinstance(value, str | int | np.generic | range | torch.dtype) else []
    parts += [getattr(value, name, None) for name in ("__dict__", "value", "maxlen", "default_factory")]
    return type(value).__qualname__, [picture(part, seen) for part in parts]


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_rebuilt_exactly(name):
    fn, jitted = RESULTS[name], jit(RESULTS[name])
    inputs = [torch.full((2,), float(n), requires_grad=True) for n in range(3)]
    results = [jitted(x) for x in inputs]
    for x, got in zip(inputs, results, strict=True):
        assert picture((x, got), {}) == picture((x, fn(x)), {})
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 3)


def test_a_gradient_flows_through_an_attribute():
    x = torch.ones(2, requires_grad=True)
    jit(lambda x: tagged(x + 1, (x * 3).sum()))(x).tag.backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("make", [lambda: Pair(1, []), lambda: tagged(Label("a"), []), lambda: Doubling([]), nn.Tanh])
def test_an_object_from_before_the_call_comes_back_itself(make):
    jitted = jit(lambda x, obj: (x + 1, obj))
    for obj in (make(), make()):
        assert jitted(torch.ones(2), obj)[1] is obj


def class_around_a_tensor(x):
    y = x + 1

    class Local(tuple):
        def value(self):
            return y

    return Local()


def with_a_counter(x):
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return x + 1, count


def test_each_call_returns_a_closure_of_its_own():
    counting, defaulting = jit(with_a_counter), jit(lambda x: collections.defaultdict(lambda: x))
    (_, first), (_, second) = (counting(torch.ones(2)) for _ in range(2))
    _, expected = with_a_counter(torch.ones(2))
    once, twice = expected(), expected()
    assert [first(), first(), second()] == [once, twice, once]
    for x in torch.ones(2), torch.zeros(2):
        assert defaulting(x)["key"] is x
    assert tgrad.stats(counting).compiled_calls == tgrad.stats(defaulting).compiled_calls == 2


def with_a_gradient(x):
    y = x + 1
    y.grad = x * 2
    return y


def weakly_referenced(x):
    items = Items(x + 1)
    weakref.finalize(items, int)
    return items


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (class_around_a_tensor, "`Local`, which it defines"),
        (lambda x: type("Local", (), {"value": x + 1}), "`Local`, which it defines"),
        (lambda x: type("Local", (), {"log": []}), "`Local`, which it defines"),
        (lambda x: enum.Enum("Local", {"A": Frozen(x)}).A, "`Local`, which it defines"),
        (lambda x: nn.Parameter(x + 1, requires_grad=False), "a new Parameter"),
        (lambda x: (x + 1).as_subclass(Subclass), "a new Subclass"),
        (with_a_gradient, r"\.grad"),
        (lambda x: tagged(x + 1, bytearray(2)), "a new bytearray"),
        (weakly_referenced, "weak reference|it changes"),
    ],
)
def test_what_cannot_be_rebuilt_is_named(fn, cause):
    jitted = jit(fn)
    with pytest.raises(tgrad.NotCompilable, match=cause):
        for _ in range(2):  # the first may pass for set-up
            jitted(torch.ones(2))


def test_an_object_on_a_result_is_new_on_each_call():
    jitted = jit(lambda x: tagged(x + 1, types.SimpleNamespace(doubled=x * 2)))
    tags = [next(iter(vars(jitted(torch.full((2,), n))).values())) for n in (1.0, 2.0, 3.0)]
    assert [tag.doubled[0].item() for tag in tags] == [2, 4, 6] and tgrad.stats(jitted).compiled_calls >= 2
