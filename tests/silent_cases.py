"""Programs on which a compiler can differ from eager without a sign, in the form of hard_cases.py."""

import collections
import contextlib
import copy
import dataclasses
import functools
import multiprocessing
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from tests.hard_cases import data, grads

CASES = {}  # name -> function


def case(fn):
    CASES[fn.__name__] = fn
    return fn


@case
def class_token_and_positions_accumulate(jit):
    """two backward passes give twice the gradient, also where one gradient is a slice of another"""
    f = jit(lambda x, token, positions, w: ((torch.cat([token, x]) + positions) @ w).sin().sum())
    token, positions = data(1, 4, grad=True), data(4, 4, seed=2, grad=True)
    for _ in range(2):
        f(data(3, 4, seed=3), token, positions, data(4, 4, seed=4)).backward()
    return [token.grad, positions.grad]


@case
def equal_gradients_from_autograd_grad_are_two_tensors(jit):
    """scaling each result of autograd.grad in place scales it once"""
    a, b = data(4, grad=True), data(4, seed=2, grad=True)
    found = torch.autograd.grad(jit(lambda x, a, b: (x + a + b).sin().sum())(data(8, 4, seed=3), a, b), (a, b))
    return [g.mul_(0.5) for g in found]


@case
def callers_cotangent_is_left_alone(jit):
    """accumulating into .grad does not write to the tensor given to backward()"""
    f, x, g = jit(lambda x: F.pad(x, (1, 1))), data(3, grad=True), data(5, seed=2)
    for _ in range(3):
        f(x).backward(g)
    return [x.grad, g]


@case
def packed_loss_follows_the_lengths(jit):
    """the gradient of pack_padded_sequence goes by the lengths of this call"""
    f = jit(lambda s, t, n: F.cross_entropy(*(pack_padded_sequence(x, n, batch_first=True).data for x in (s, t))))
    got = []
    for lengths in ([4, 2, 1], [4, 3, 3], [4, 4, 2]):
        scores = data(3, 4, 5, grad=True)
        loss = f(scores, torch.arange(12).view(3, 4) % 5, torch.tensor(lengths))
        got += [loss, *grads(loss, scores)]
    return got


@case
def lazy_table_inside_a_checkpointed_block(jit):
    """set-up on the first call does not change which tensors a checkpoint recomputes"""
    state = types.SimpleNamespace(table=None)

    @jit
    def scaled(x):
        if state.table is None:
            state.table = torch.linspace(1, 2, 6)
        return (x * state.table).sin() + 3

    x = data(6, grad=True)
    return grads(checkpoint(lambda x: scaled(x).square(), x, use_reentrant=False), x)


@case
def reentrant_checkpoint_of_a_block_that_is_eager_only_with_grad(jit):
    """the recomputed mask is the forward one, though only the no-grad pass compiles"""
    block, got = jit(nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(0.5))), []
    for _ in range(3):
        x = torch.ones(100, requires_grad=True)
        y = checkpoint(lambda x: block(x * 1), x, use_reentrant=True)
        y.sum().backward()
        got.append(torch.equal(y, x.grad))
    return got


@case
def inner_gradient_through_checkpointed_dropout(jit):
    """autograd.grad inside the function recomputes a checkpoint with the forward mask"""
    net = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))

    def f(x):
        y = checkpoint(net, x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    y, g = jit(f)(torch.ones(100, requires_grad=True))
    return [torch.equal(y == 0, g == 0)]


@case
def cholesky_with_jitter_on_failure(jit):
    """an except branch is taken only by the calls that raise"""

    def f(a):
        for jitter in (0.0, 1e-3, 1.0):
            with contextlib.suppress(torch.linalg.LinAlgError):
                return torch.linalg.cholesky(a + jitter * torch.eye(2))

    f = jit(f)
    return [f(-0.5 * torch.eye(2)), f(torch.eye(2))]


@case
def cached_method_of_two_layers(jit):
    """each layer gets its own entry of an lru_cache on a method"""

    class Biased(nn.Module):
        def __init__(self, slope):
            super().__init__()
            self.slope = slope

        @functools.lru_cache  # noqa: B019
        def bias(self, size):
            return -self.slope * torch.arange(size)

        @jit
        def forward(self, x):
            return (x + self.bias(len(x))).softmax(0)

    net = nn.Sequential(Biased(0.5), Biased(2.0))
    return [net(data(4)) for _ in range(3)]


@case
def table_keyed_by_id(jit):
    """id() of an argument is that of this call's argument"""
    a, b = data(3), data(3, seed=2)
    decay = {id(a): 0.0, id(b): 0.1}
    f = jit(lambda p: decay[id(p)] * p.square().sum())
    return [f(a), f(b)]


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.01, 0.01)


@case
def clipped_logit_gradients_of_a_scaled_loss(jit, rows=1024, classes=8200):
    """a clipping backward sees the real cotangent, also when the logits are over 64 MiB"""
    h, w = data(rows, 8, dtype=torch.float64, grad=True), data(classes, 8, seed=2, dtype=torch.float64, grad=True)
    f = jit(lambda h, w, t: F.cross_entropy(Clipped.apply(h @ w.t()), t, reduction="sum"))
    return list(torch.autograd.grad(f(h, w, torch.arange(rows) * 7) / 16, (h, w)))


@case
def observation_buffer_reused_through_numpy(jit):
    """the gradient is of the values that the call saw, since eager saves only x / 255"""
    buffer, w = np.zeros(4, np.float32), data(4, grad=True)
    f, loss = jit(lambda x: (x / 255 * w).tanh().sum()), 0
    for step in range(3):
        buffer[:] = 100 * step + np.arange(4)
        loss = loss + f(torch.from_numpy(buffer))
    return grads(loss, w)


@case
def running_mean_moves_before_the_backward_pass(jit):
    """batch norm's silent update of a buffer does not reach the gradient of an earlier call that read it"""
    norm, x = nn.BatchNorm1d(4, momentum=0.5), data(8, 4, grad=True)
    y = jit(lambda x: (x - norm.running_mean).square())(x)
    norm(x + 5)
    return grads(y, x)


@case
def attribute_of_a_jitted_function(jit):
    """an attribute kept on the function itself is read on every call"""

    @jit
    def f(x):
        return x * f.scale

    f.scale = 2.0
    first = f(data(3))
    f.scale = 3.0
    return [first, f(data(3))]


@case
def tensor_from_a_deque_of_tensors(jit):
    """torch.tensor reads the present values of any sequence of tensors"""
    rewards = collections.deque([torch.tensor(1.0), torch.tensor(2.0)], maxlen=2)
    f = jit(lambda x: x - torch.tensor(rewards).mean())
    first = f(data(3))
    rewards.append(torch.tensor(9.0))
    return [first, f(data(3))]


@case
def shared_value_without_a_lock(jit):
    """a multiprocessing.Value is read on every call"""
    epsilon = multiprocessing.Value("d", 1.0, lock=False)
    f = jit(lambda x: x * epsilon.value)
    first = f(data(3))
    epsilon.value = 0.1
    return [first, f(data(3))]


@case
def hook_added_to_a_tensor_that_is_differentiated_inside(jit):
    """a hook on a parameter applies to an inner autograd.grad from when it is added"""
    w = data(4, grad=True)
    f = jit(lambda x: torch.autograd.grad((x * w).sin().sum(), w)[0])
    first = f(data(4, seed=2))
    w.register_hook(lambda g: g * 2)
    return [first, f(data(4, seed=2))]


@case
def function_told_apart_by_its_name(jit):
    """two closures of one code differ in __name__"""

    def named(name):
        def act(x):
            return x

        act.__name__ = name
        return act

    f = jit(lambda x, act: act(x) * {"relu": 2**0.5, "tanh": 5 / 3}[act.__name__])
    return [f(data(3), named("relu")), f(data(3), named("tanh"))]


@case
def fresh_generator_on_each_call(jit):
    """a new torch.Generator starts from its default seed on every call"""
    f = jit(lambda x: x + torch.randn(3, generator=torch.Generator()))
    return [f(data(3)) for _ in range(2)]


@case
def reversal_strength_set_after_the_forward_pass(jit):
    """a custom backward reads Python state when it runs"""
    schedule = types.SimpleNamespace(strength=1.0)

    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return -schedule.strength * g

    x = data(4, grad=True)
    y = jit(lambda x: Reversed.apply(x).sin())(x)
    schedule.strength = 0.25
    return grads(y, x)


@case
def custom_backward_asks_for_the_grad_mode(jit):
    """grad mode is off in a custom backward unless create_graph is set"""

    class ClippedAtFirstOrder(Clipped):
        @staticmethod
        def backward(ctx, g):
            return g if torch.is_grad_enabled() else g.clamp(-0.1, 0.1)

    x = data(4, grad=True)
    return grads(jit(lambda x: ClippedAtFirstOrder.apply(x).sin())(x), x)


@case
def dataclass_that_is_also_a_dict(jit):
    """the items of a returned dataclass are this call's"""

    @dataclasses.dataclass
    class Output(collections.OrderedDict):
        logits: object = None

        def __post_init__(self):
            self["logits"] = self.logits

    f = jit(lambda x: Output(x + 1))
    return [f(data(2, seed=seed))["logits"] for seed in (1, 2)]


@case
def dict_keyed_by_an_argument(jit):
    """the keys of a returned dict are this call's objects"""
    f, a, b = jit(lambda p: {p: p.norm()}), data(2), data(2, seed=2)
    return [a in f(a), b in f(b)]


@case
def attribute_set_on_a_returned_tensor(jit):
    """an attribute put on a result is still there"""

    def f(x):
        y = x.tanh()
        y.aux_loss = x.square().mean()
        return y

    return [getattr(jit(f)(data(3)), "aux_loss", torch.zeros(()))]


@case
def tuple_subclass_with_its_own_constructor(jit):
    """a returned tuple keeps its length"""

    class Pair(tuple):
        def __new__(cls, *items):
            return super().__new__(cls, items)

    return [len(jit(lambda x: Pair(x + 1, x * 2))(data(2)))]


@case
def weight_clamped_through_data_in_two_calls(jit):
    """a write through .data bumps no version, so an earlier use can still go backward"""
    layer = nn.Linear(4, 4)

    @jit
    def f(x):
        layer.weight.data.clamp_(-0.3, 0.3)
        return layer(x)

    x = data(4, grad=True)
    return grads(f(x) + layer(x) + f(x), x)


@case
def batch_norm_update_stats_moves_its_buffers(jit):
    """an op that writes without saying so in its schema writes once a call"""
    mean, var = torch.zeros(3), torch.ones(3)
    f = jit(lambda x: torch.batch_norm_update_stats(x, mean, var, 0.1)[0])
    for seed in range(3):
        f(data(4, 3, seed=seed))
    return [mean, var]


@case
def inputs_that_share_a_numpy_array(jit):
    """a write to one input shows in another that was made from the same array"""

    @jit
    def f(a, b):
        a.add_(1)
        return b * 2

    shared = np.zeros(3, np.float32)
    return [f(torch.zeros(3), torch.zeros(3)), f(torch.from_numpy(shared), torch.from_numpy(shared))]


@case
def cond_inside(jit):
    """torch.cond works, if only eagerly"""
    f = jit(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    return [f(data(3) + 2), f(data(3) - 2)]


@case
def gradient_hook_on_an_unused_head(jit):
    """a parameter that the loss does not reach has its hook left uncalled"""
    a, b = data(3, grad=True), data(3, seed=2, grad=True)
    for p in (a, b):
        p.register_hook(lambda g: g.clamp(-0.5, 0.5))
    jit(lambda a, b: (a.sin(), b.sin()))(a, b)[0].sum().backward()
    return [a.grad, b.grad is None]


@case
def torch_export_of_a_jitted_module(jit):
    """torch.export takes a jitted module"""
    exported = torch.export.export(jit(nn.Sequential(nn.Tanh())), (data(3),))
    return [exported.module()(data(3, seed=2))]


@case
def shallow_copy_of_a_jitted_module(jit):
    """a shallow copy has a training flag of its own"""
    module = jit(nn.Dropout(1.0))
    copy.copy(module).eval()
    return [module.training]


@case
def deep_copy_keeps_an_assigned_forward(jit):
    """a copy runs the forward that was assigned to the original"""
    module = jit(nn.Tanh())
    module.forward = torch.sin
    return [copy.deepcopy(module)(data(3))]


@case
def bfloat16_remainder_by_a_number(jit):
    """the divisor is rounded to bfloat16 first, as in eager"""
    f = jit(lambda x: x % 0.1)
    return [f(torch.tensor(x).bfloat16()) for x in ([0.05, 0.05], [50.0, 300.0])]
