"""Small CPU programs of the kinds that tensor compilers have got wrong.

Each case takes a `jit` decorator and returns a flat list of tensors, numbers
and bools. The list must be the same with the identity decorator (eager).
"""

import math
import random

import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = {}  # name -> function
INF, NAN = math.inf, math.nan


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def data(*shape, seed=1, dtype=torch.float32, grad=False):
    """Fixed values in [-1, 1) that leave the global generator alone."""
    gen = torch.Generator().manual_seed(seed)
    return (torch.rand(shape, generator=gen) * 2 - 1).to(dtype).requires_grad_(grad)


def grads(out, *inputs, **kw):
    """Gradients of `out` under a fixed, uneven cotangent."""
    cotangent = data(*out.shape, seed=99, dtype=out.dtype)
    return list(torch.autograd.grad(out, inputs, cotangent, **kw))


@case
def smooth_activations_at_zero_and_far_out(jit):
    """the slope is right at exactly 0 and stays finite where exp would overflow"""
    f = jit(lambda x: torch.stack([F.softplus(x), torch.logaddexp(x, torch.zeros_like(x)), F.elu(x), F.logsigmoid(x)]))
    x = torch.tensor([-300.0, -1.0, 0.0, 1.0, 300.0], requires_grad=True)
    y = f(x)
    return [y, *grads(y, x)]


@case
def softmax_row_of_minus_inf(jit):
    """-inf in part or all of a row gives eager's values and NaNs, in that row only"""
    f = jit(lambda x: (x.softmax(1), x.logsumexp(1), x.logcumsumexp(1)))
    x = data(3, 19)
    x[0] = -INF
    x[1, :17] = -INF
    x.requires_grad_()
    probs, total, running = f(x)
    return [probs, total, running, *grads(probs + total[:, None], x)]


@case
def extreme_of_computed_values_with_ties(jit):
    """amin finds its winners again in backward and splits the gradient among ties"""
    f = jit(lambda a, b: torch.atan2(a, b).amin(1))
    a, b = data(24, 5), data(24, 5, seed=2)
    a[0], b[0] = 0.0, 1.0
    a.requires_grad_(), b.requires_grad_()
    y = f(a, b)
    return [y, *grads(y, a, b)]


@case
def complex_gradient_is_conjugated(jit):
    """complex gradients follow eager's conjugate convention, on every call"""
    f = jit(lambda z, w: (z.log() * w + 2j * z).imag)
    got = []
    for seed in (1, 2, 3):
        z = torch.complex(data(4, seed=seed) + 2, data(4, seed=7)).requires_grad_()
        w = torch.complex(data(4, seed=8), data(4, seed=9)).requires_grad_()
        y = f(z, w)
        got += [y, *grads(y, z, w)]
    return got


@case
def second_and_third_derivative(jit):
    """a gradient taken with create_graph can itself be differentiated"""
    f = jit(lambda x: (x.tanh() * x.exp()).sum())
    x = data(6, dtype=torch.float64, grad=True)
    (d1,) = grads(f(x), x, create_graph=True)
    (d2,) = grads(d1, x, create_graph=True)
    return [d1, d2, *grads(d2, x)]


@case
def unused_output_sends_nothing_back(jit):
    """an output left out of the loss adds neither a zero gradient nor a NaN"""
    f = jit(lambda x, scale: (x * 3, x.sqrt() * scale))
    x = torch.tensor([0.0, 1.0, 4.0], requires_grad=True)
    scale = torch.ones(3, requires_grad=True)
    f(x, scale)[0].sum().backward()
    return [x.grad, scale.grad is None]


@case
def gradient_of_one_output_by_another(jit):
    """a returned intermediate stays on the path to the later output"""

    def two_stage(x):
        hidden = x.tanh()
        return hidden, (hidden * hidden).sum()

    hidden, score = jit(two_stage)(data(4, grad=True))
    return grads(score, hidden)


@case
def forward_mode_tangent_survives(jit):
    """a dual input gives a dual output, also after a plain call"""
    f = jit(lambda x: x.sin() * x)
    x = data(5)
    plain = f(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, data(5, seed=2)))).tangent
    return [plain, tangent is None, torch.zeros(5) if tangent is None else tangent]


@case
def custom_function_given_one_tensor_twice(jit):
    """a hand-written backward is used, and both of its results reach the shared input"""

    class RoundedGap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            return (4 * left - right).round()

        @staticmethod
        def backward(ctx, g):
            return 4 * g, -g

    x = data(6, grad=True)
    y = jit(lambda t: RoundedGap.apply(t, t) * 2)(x)
    return [y, *grads(y, x)]


@case
def grad_mode_regions_and_detach(jit):
    """each output's requires_grad follows the grad mode and detach that made it"""

    def mixed(x):
        with torch.no_grad():
            frozen = x.cos()
        with torch.enable_grad():
            live = x * frozen
        cut = x.exp()
        cut.detach_()
        return frozen, live, live.detach(), cut, x + 1

    f, x = jit(mixed), data(4, grad=True)
    outer_on = f(x)
    with torch.no_grad():
        outer_off = f(x)
    flags = [t.requires_grad for t in (*outer_on, *outer_off)]
    return flags + grads(outer_on[1], x) + grads(outer_off[1], x)


@case
def hook_and_retain_grad_on_intermediate(jit):
    """a tensor hook changes the gradient and retain_grad fills .grad"""

    def tapped(x):
        mid = x.sin()
        mid.register_hook(lambda g: g.clamp(max=0.25))
        mid.retain_grad()
        return mid, (mid * mid).sum()

    x = data(6, grad=True)
    mid, loss = jit(tapped)(x)
    loss.backward()
    return [x.grad, mid.grad is None, torch.zeros(6) if mid.grad is None else mid.grad]


@case
def floor_division_just_below_a_whole_number(jit):
    """floor division is exact when the true quotient is a hair under an integer"""
    f = jit(lambda a, b: a // b)
    edges = torch.arange(1, 21, dtype=torch.float64)
    return [f(edges, torch.full_like(edges, 0.2)), f(torch.arange(-9, 11), torch.tensor(-4))]


@case
def explicit_half_round_trip(jit):
    """casting down and back up really rounds"""
    f = jit(lambda x: (x - x.bfloat16().float(), x - x.half().float()))
    return list(f(data(40) * 100))


@case
def bfloat16_value_equals_its_own_max(jit):
    """one bfloat16 intermediate has one value for all of its readers"""

    def winners(x):
        y = x * 0.37
        return (y == y.amax(1, keepdim=True)).any(1)

    return [jit(winners)(data(12, 70, dtype=torch.bfloat16))]


@case
def promotion_with_zero_dim_and_python_scalars(jit):
    """python scalars, 0-dim tensors and 1-element tensors each promote as in eager"""
    f = jit(lambda x, s: x * s)
    whole, real = torch.arange(4), data(4)
    wide = torch.tensor(1.5, dtype=torch.float64)
    pairs = (whole, 1.5), (whole, wide), (real, wide), (real, wide[None]), (whole > 1, 2)
    return [f(x, s) for x, s in pairs]


@case
def identities_that_fail_for_floats(jit):
    """times zero keeps NaN, and adding zero turns -0.0 into +0.0"""
    f = jit(lambda x: (x * 0, x - x, 1 / (x + torch.zeros_like(x))))
    return list(f(torch.tensor([NAN, INF, -INF, -0.0, 2.0])))


@case
def spread_far_from_zero_or_very_small(jit):
    """std is within 1% of float64 for a large mean and for tiny or huge scales"""
    f = jit(lambda x: x.std(1))
    unit = data(64)
    x = torch.stack([unit + 3e4, unit * 1e-28, unit * 1e28])
    return [(f(x).double() / x.double().std(1) - 1).abs() < 1e-2]


@case
def zero_size_inputs(jit):
    """an empty history joins any shape, and reductions over no rows work both ways"""

    def extend(history, fresh):
        rows = torch.cat([history, fresh], -2)
        return rows, rows.sum(-2), rows.mean(-2)

    f, got = jit(extend), []
    for n in (0, 3):
        fresh = data(2, n, 4, grad=True)
        rows, total, mean = f(torch.empty(0), fresh)
        got += [rows, total, mean, *grads(total, fresh)]
    return got


@case
def neutral_arithmetic_gives_a_new_tensor(jit):
    """writing to the result of a do-nothing operation leaves the input alone"""
    f = jit(lambda x, gain: x * gain)
    x = data(6)
    f(x, 1.0).fill_(9.0)
    return [x]


@case
def inputs_overlap_only_on_the_second_call(jit):
    """a write through one argument shows in another once they share memory"""

    def bump(target, watcher):
        target.sub_(5)
        return watcher * 2

    f = jit(bump)
    apart = f(data(6), data(6, seed=2))
    pool = data(9)
    return [apart, f(pool[:6], pool[3:]), pool]


@case
def in_place_on_a_view_of_a_tracked_input(jit):
    """the caller's tensor gets the new history, and a leaf is refused untouched"""

    def damp(t):
        t[:, 1].mul_(0.5)
        return t.detach()

    f, x = jit(damp), data(3, 3, grad=True)
    inner = x * x
    alias = f(inner)
    got = [alias, alias.requires_grad, alias.data_ptr() == inner.data_ptr(), *grads(inner, x)]
    try:
        f(x)
        refused = False
    except RuntimeError:
        refused = True
    return [*got, refused, x]


@case
def output_strides_follow_the_input(jit):
    """transposed and channels-last inputs give outputs with eager's strides"""
    f = jit(lambda m, signs, img: (m.copysign(signs), F.pad(img, (1, 1, 1, 1), "reflect"), img * 2))
    img = data(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    outs = f(data(4, 3).t(), data(3, 4, seed=2), img)
    return [*outs, *(torch.tensor(t.stride()) for t in outs)]


@case
def closure_and_class_state_change(jit):
    """a rebound helper, a changed class attribute and a swapped tensor are all seen"""

    class Settings:
        slope = 2.0

    squash, shift = torch.tanh, data(4, seed=2)
    f, x = jit(lambda t: squash(t) * Settings.slope + shift), data(4)
    got = [f(x)]
    Settings.slope = -3.0
    got.append(f(x))
    squash = torch.sigmoid
    got.append(f(x))
    shift = data(4, seed=3)
    return [*got, f(x)]


@case
def branch_and_length_come_from_the_data(jit):
    """a branch or a slice length taken from values is decided anew on each call"""

    def pick(x):
        hits = x > 0
        if not hits.any():
            return -x
        return x[: int(hits.sum())] * 2

    f = jit(pick)
    return [f(torch.tensor(v)) for v in ([1.0, -1.0, -2.0], [-1.0, -2.0, -3.0], [1.0, 2.0, -3.0])]


@case
def python_random_advances(jit):
    """a choice made with the random module is drawn again on each call"""
    f = jit(lambda x: x[random.sample(range(30), 5)])
    saved = random.getstate()
    random.seed(3)
    try:
        picks = {tuple(f(torch.arange(30)).tolist()) for _ in range(4)}
    finally:
        random.setstate(saved)
    return [len(picks)]


@case
def module_hooks_added_after_first_call(jit):
    """forward and backward hooks apply from when they are added until removed"""
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    f, x = jit(net), data(2, 3, grad=True)
    got = [f(x)]
    handles = [
        net[0].register_forward_hook(lambda mod, args, out: -out),
        net[2].register_full_backward_pre_hook(lambda mod, g: (g[0] * 10,)),
    ]
    y = f(x)
    got += [y, *grads(y, x)]
    for handle in handles:
        handle.remove()
    return [*got, f(x)]


@case
def batch_norm_running_statistics(jit):
    """buffers move once per training call, with or without momentum, and not in eval"""
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3, momentum=None)).double()
    f, got = jit(net), []
    for seed in (1, 2, 3):
        x = data(8, 3, seed=seed, dtype=torch.float64, grad=True)
        got += grads(f(x), x)
    net.eval()
    return [*got, f(x), *net.buffers()]


@case
def dropout_mask_under_recompute(jit):
    """backward uses the forward mask, checkpointed or not, and each call draws a new one"""

    def drop(x):
        return F.dropout(x.t().contiguous(), 0.5).t()

    plain = jit(drop)
    inside = jit(lambda x: checkpoint(drop, x, use_reentrant=False))
    got = []
    for f in (plain, inside, lambda x: checkpoint(plain, x, use_reentrant=False)):
        x = torch.ones(16, 32, requires_grad=True)
        first, second = f(x), f(x)
        first.sum().backward()
        got += [torch.equal(x.grad, first), torch.equal(first, second), 0.3 < (first != 0).float().mean().item() < 0.7]
    return got
