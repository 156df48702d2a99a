"""A jitted module is an ordinary module: to introspection, copies, class swaps and libraries that replace `forward`."""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import weakref
from types import MethodType
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tgrad

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
same = torch.testing.assert_close
X = torch.linspace(-1, 1, 6).view(2, 3)


def calls(module):
    stats = tgrad.stats(module)
    assert stats.eager_calls == 0
    return stats.compiled_calls


class Net(nn.Module):
    """A layer and a gain."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
        return self.linear(x).tanh() * gain

    def add_one(self, module, args, y):
        return y + 1 + 0 * self.linear.bias

    def negated(self, x):
        return -self.saved_forward(x)


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


each_deep_copy = pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])


# Introspection


def test_class_and_signatures_read_as_the_originals():
    module = Net()
    jitted = jit(module)
    assert jitted.__class__ is Net
    assert type(jitted).forward is Net.forward
    assert inspect.signature(jitted.forward) == inspect.signature(module.forward)
    assert jitted.forward.__code__ is Net.forward.__code__
    assert jitted.forward == jitted.forward
    assert (repr(jitted), repr(type(jitted)), jitted.__doc__) == (repr(module), repr(Net), Net.__doc__)
    assert type(type(jitted)()) is Net
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'missing'"):
        _ = jitted.missing


def test_a_dropped_module_is_freed_without_the_collector():
    jitted = jit(Net())
    weight = weakref.ref(jitted.linear.weight)
    gc.disable()
    try:
        del jitted
        assert weight() is None
    finally:
        gc.enable()


def test_registries_of_subclasses_do_not_hear_of_it():
    seen = []

    class Meta(type):
        def __new__(cls, name, bases, namespace, *, key):
            seen.append(key)
            return super().__new__(cls, name, bases, namespace)

    class ByMetaclass(Net, metaclass=Meta, key="meta"):
        pass

    class Registered(Net):
        def __init_subclass__(cls, *, key):
            seen.append(key)

    class ByHook(Registered, key="hook"):
        pass

    for module in (ByMetaclass(), ByHook()):
        same((jitted := jit(module))(X), module(X))
        assert calls(jitted) == 1
    assert seen == ["meta", "hook"]


def test_abstract_bases_keep_their_subclasses():
    class Base(Net, abc.ABC):
        pass

    class Sibling(Base):
        pass

    jitted = jit(Base())
    assert not isinstance(Sibling(), type(jitted))
    assert isinstance(Sibling(), Base)
    assert isinstance(jitted, Base)


class Slotted(nn.Module):
    __slots__ = ("gain",)

    def __init__(self):
        super().__init__()
        self.gain = 2.0

    def forward(self, x):
        return x * self.gain


def test_slots_are_shared():
    module = Slotted()
    jitted = jit(module)
    same(jitted(X), X * jitted.gain)
    jitted.gain = 3.0
    same([jitted(X), module(X)], [X * 3] * 2)
    assert calls(jitted) == 2
    del jitted.gain
    assert not hasattr(module, "gain")


# Replacing `forward`


def test_forward_can_be_assigned_and_deleted():
    jitted = jit(nn.Tanh())
    jitted.forward = torch.sin
    same(jitted(X), X.sin())
    del jitted.forward
    with mock.patch.object(jitted, "forward", torch.cos):
        same(jitted(X), X.cos())
    same(jitted(X), X.tanh())
    assert calls(jitted) == 1
    with pytest.raises(AttributeError, match="forward"):
        del jitted.forward


def test_a_forward_assigned_to_the_original_is_compiled():
    module = nn.Tanh()
    jitted = jit(module)
    before = jitted.forward
    module.forward = torch.sin
    same([jitted(X), before(X)], [X.sin(), X.tanh()])
    module.forward = lambda x: before(x) + 1
    same(jitted(X), X.tanh() + 1)
    del jitted.forward
    same(jitted(X), X.tanh())
    assert calls(jitted) == 4


def test_a_forward_that_is_made_on_each_lookup_traces_once():
    class Doubling(Net):
        forward = functools.partialmethod(Net.forward, gain=4.0)

    module = Doubling()
    jitted = jit(module)
    same([jitted(X), jitted(X)], [module(X)] * 2)
    assert (tgrad.stats(jitted).traces, calls(jitted)) == (1, 2)


def wrap_the_function(module):
    """As Accelerate does for mixed precision."""
    function = module.forward.__func__
    module.forward = MethodType(functools.wraps(function)(lambda *args: -function(*args)), module)


def call_saved_forward(module, x):
    return -module.saved_forward(x)


def wrap_with_a_partial(module):
    """As Accelerate does for its hooks."""
    module.saved_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(call_saved_forward, module), module.forward)


def wrap_with_a_method(module):
    module.saved_forward = module.forward
    module.forward = module.negated


@pytest.mark.parametrize(
    ("wrap", "duplicate"),
    [
        (wrap_the_function, copy.deepcopy),
        *((w, d) for w in (wrap_with_a_partial, wrap_with_a_method) for d in (copy.deepcopy, through_torch_save)),
    ],
)
def test_a_copy_runs_the_wrapped_forward_on_its_own_weights(wrap, duplicate):
    module = Net()
    jitted, expected = jit(module), -module(X)
    wrap(jitted)
    twin = duplicate(jitted)
    same(jitted(X), expected)
    nn.init.zeros_(module.linear.weight)
    same(twin(X), expected)
    assert calls(jitted) + calls(twin) == 2


def test_unwrapping_forward_to_the_end_leaves_it_compiled():
    module = Net()
    jitted = jit(module)
    wrap_the_function(jitted)
    jitted.forward = MethodType(inspect.unwrap(jitted.forward), jitted)
    same(jitted(X), module(X))
    assert calls(jitted) == 1


@pytest.mark.parametrize("wrap", [lambda module: None, wrap_the_function, wrap_with_a_partial])
def test_jit_of_a_jitted_module(wrap):
    first = jit(Net())
    wrap(first)
    second = jit(first, save_inputs=False)
    same([second(X), copy.deepcopy(second)(X)], [first(X)] * 2)
    assert tgrad.stats(second.forward).compiled_calls == 1
    assert not second.forward.options.save_inputs


def test_a_jitted_caller_follows_a_jitted_childs_forward():
    module = nn.Tanh()
    child = jit(module)
    parent = jit(nn.Sequential(child))
    same(parent(X), X.tanh())
    child.forward = torch.sin
    same(parent(X), X.sin())
    del child.forward
    module.forward = torch.cos
    same([parent(X), parent(X)], [X.cos()] * 2)
    assert tgrad.stats(parent).compiled_calls >= 3  # switching to the new `forward` may count as set-up


def test_transforms_use_an_assigned_forward():
    jitted = jit(nn.Tanh())
    jitted.forward = torch.sin
    same(tgrad.jvp(jitted, (X,), (X,), backend="interpreter", strict=True), (X.sin(), X.cos() * X))


# Copies


def test_a_shallow_copy_shares_weights_but_not_attributes():
    jitted = jit(Net())
    twin = copy.copy(jitted)
    twin.training = False
    assert jitted.training
    assert twin.linear is jitted.linear
    same(twin(X), jitted(X))
    assert calls(twin) == 1
    jitted.forward = torch.sin
    same(copy.copy(jitted)(X), X.sin())


class Restoring(Net):
    def __setstate__(self, state):
        self.__dict__ = state


@each_deep_copy
@pytest.mark.parametrize("kind", [Net, Restoring])
def test_copies_keep_hooks_and_cycles(kind, duplicate):
    module = kind()
    jitted = jit(module)
    jitted.register_forward_hook(jitted.add_one)
    jitted.linear.owners = [jitted]
    twin, plain = duplicate([jitted, module])
    assert twin.linear.owners[0] is twin
    assert not plain.eval().training and not twin.training
    assert list(twin.state_dict()) == list(module.state_dict())
    same(twin(X), module(X))
    assert calls(twin) == 1


def test_data_parallel_replicas_use_their_own_weights_and_share_traces():
    jitted = jit(nn.Linear(3, 2))
    for gain in (2, 3):
        replica = jitted._replicate_for_data_parallel()  # as nn.parallel.replicate does, which needs a GPU
        replica.weight, replica.bias = jitted.weight * gain, jitted.bias * gain
        same(replica(X), nn.Linear.forward(jitted, X) * gain)
    assert (tgrad.stats(jitted).traces, calls(jitted)) == (1, 2)
    assert isinstance(jitted.weight, nn.Parameter)


# Class swaps


@pytest.mark.parametrize("on_original", [False, True])
def test_parametrizations_come_and_go_after_jit(on_original):
    module = nn.Linear(3, 2)
    jitted, weight = jit(module), module.weight
    jitted(X)
    parametrize.register_parametrization(module if on_original else jitted, "weight", nn.Tanh())
    expected = X @ weight.tanh().T + module.bias
    same([jitted(X), module(X), copy.deepcopy(jitted)(X)], [expected] * 3)
    same(jitted.weight, weight.tanh())
    same(*(torch.autograd.grad(y.sum(), weight) for y in (jitted(X), expected)))
    assert parametrize.type_before_parametrizations(jitted) is nn.Linear
    parametrize.remove_parametrizations(jitted, "weight")
    same(jitted(X), expected)
    assert type(module) is nn.Linear
    assert calls(jitted) == 4


def test_a_lazy_module_becomes_its_final_class():
    jitted = jit(nn.LazyLinear(2))
    y = jitted(X)
    assert type(jitted).__name__ == "Linear"
    assert not isinstance(jitted, nn.modules.lazy.LazyModuleMixin)
    same(through_pickle(jitted)(X), y)
    assert calls(jitted) == 1


@pytest.mark.parametrize("class_of", [type, lambda module: module.__class__])
def test_a_library_may_swap_in_a_subclass(class_of):
    module = Net()
    jitted, expected = jit(module), -module(X)

    class Negated(class_of(jitted)):
        def forward(self, x):
            return -super().forward(x)

    jitted.__class__ = Negated
    assert isinstance(jitted, Negated)
    same(jitted(X), expected)
    assert calls(jitted) == 1


# Modules that torch generates


def test_a_graph_module_follows_edits_of_its_graph():
    module = Net()
    jitted = jit(torch.fx.symbolic_trace(module))
    same(jitted(X), module(X))
    next(node for node in jitted.graph.nodes if node.target == "tanh").target = "sin"
    jitted.recompile()
    expected = module.linear(X).sin() * 2
    same(jitted(X), expected)
    assert calls(jitted) == 2
    for duplicate in (copy.copy, copy.deepcopy, through_pickle):
        same((twin := duplicate(jitted))(X), expected)
        assert calls(twin) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*is deprecated")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.jit.trace(module, X)])
def test_a_script_module_runs_eagerly_and_says_so(convert):
    module = Net()
    jitted = tgrad.jit(convert(module), backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning, match="ScriptMethod"):
        for _ in range(3):
            nn.init.normal_(module.linear.weight)
            same(jitted(X), module(X))
    same(jitted.state_dict(), module.state_dict())


# Stats


def test_stats_sum_over_a_module_and_count_each_function_once():
    class Block(Net):
        forward = jit(Net.forward)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            shared = jit(Net())
            self.layers = nn.Sequential(shared, shared, Block(), Block())
            self.activation = jit(torch.sin)

        @jit
        def loss(self, y):
            return y.square().sum()

    model = Model()
    for x in (X, X[:1]):
        model.loss(model.activation(model.layers(x.clone().requires_grad_())))
    total = tgrad.stats(nn.DataParallel(model))
    assert (total.traces, total.compiled_calls, total.eager_calls, len(total.retrace_reasons)) == (8, 12, 0, 4)


def test_stats_sum_eager_reasons():
    class Reading(nn.Module):
        def forward(self, x):
            return x * len(x.tolist())

    model = nn.Sequential(*(tgrad.jit(Reading(), backend="interpreter") for _ in range(2)))
    with pytest.warns(tgrad.EagerFallbackWarning, match="tolist"):
        model(X)
    assert list(tgrad.stats(model).eager_reasons.values()) == [2]


def test_stats_of_a_module_with_nothing_jitted():
    with pytest.raises(TypeError, match="or a module that contains it"):
        tgrad.stats(Net())
