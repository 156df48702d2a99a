"""Cases in the form of hard_cases.py, for sizes that change, optimizers, Python state, attention and checkpoints."""

import collections
import functools
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.hard_cases import data, grads

CASES = {}  # name -> function
F64, INF = torch.float64, math.inf


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def real(*shape, seed=1, grad=True):
    return data(*shape, seed=seed, dtype=F64, grad=grad)


def twice(*settings):
    """(seed, setting): each setting comes back once with other data, so that a kept trace is used too."""
    return enumerate(settings * 2, start=10)


def copies(tensors):
    return [t.detach().clone() for t in tensors]


def small_net():
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    with torch.no_grad():
        for seed, p in enumerate(net.parameters()):
            p.copy_(real(*p.shape, seed=seed))
    return net


@case
def lengths_rounded_and_padded(jit):
    """round, floor division and remainder of a length follow Python, for negative operands too"""

    @jit
    def f(x):
        n = len(x)
        blocks = F.pad(x, (0, 0, 0, -n % 8), value=0.5).unflatten(0, (-1, 8))
        return blocks.tanh().mean(1) * round(3 * n, -1) + (3 - n) // 4, round(n, -1)

    got = []
    for seed, n in twice(8, 15, 25, 1, 35):
        x = real(n, 3, seed=seed)
        y, bucket = f(x)
        got += [y, bucket, *grads(y, x)]
    return got


@case
def equal_sizes_later_differ_or_broadcast(jit):
    """sizes that matched at first may differ later, or be 1 or 0; gradients are summed to each input's shape"""
    f = jit(lambda a, b: (a * b).sin().softmax(-1) * a.shape[0] + (a + b).sum(0) / max(b.shape[1], 1))
    got = []
    for seed, (left, right) in twice(
        ((5, 5), (5, 5)),
        ((6, 6), (6, 6)),
        ((6, 9), (6, 9)),
        ((1, 9), (6, 9)),
        ((6, 1), (1, 9)),
        ((1, 1), (1, 1)),
        ((0, 9), (1, 9)),
    ):
        a, b = real(*left, seed=seed), real(*right, seed=seed + 50)
        y = f(a, b)
        got += [y, *grads(y, a, b)]
    return got


@case
def tokens_routed_to_experts(jit):
    """each expert gets the rows that the data picks for it, be they all, one or none"""

    @jit
    def f(x, weights, choice):
        out = torch.zeros_like(x)
        for e in range(3):
            rows = (choice == e).nonzero()[:, 0]
            out = out.index_add(0, rows, (x[rows] @ weights[e]).tanh())
        return out + x[choice == 0][:-1].sum(0)

    got = []
    for seed, choice in twice((0, 1, 2, 0, 1, 2), (2, 2, 1, 0, 1, 0), (1, 1, 1, 1, 1, 1), (2, 0, 2, 2, 2, 2)):
        x, weights = real(6, 4, seed=seed), real(3, 4, 4)
        y = f(x, weights, torch.tensor(choice))
        got += [y, *grads(y, x, weights)]
    return got


@case
def scheduler_changes_rate_and_momentum(jit):
    """a jitted SGD step uses the rate and momentum that the scheduler last set, as floats or as a tensor"""
    got = []
    for as_tensor in (False, True):
        net = small_net()
        opt = torch.optim.SGD(net.parameters(), torch.tensor(0.1, dtype=F64) if as_tensor else 0.1, momentum=0.8)
        schedulers = torch.optim.lr_scheduler
        schedule = schedulers.ExponentialLR(opt, 0.8) if as_tensor else schedulers.OneCycleLR(opt, 0.1, total_steps=13)
        step = jit(lambda opt=opt: opt.step())
        for i in range(12):
            opt.zero_grad()
            net(real(4, 3, seed=i, grad=False)).square().sum().backward()
            step()
            schedule.step()
            got += copies(net.parameters())
    return got


@case
def loss_scaler_skips_an_overflow(jit):
    """the step with an infinite gradient is skipped, and the scale backs off and grows as in eager"""
    net = small_net()
    opt, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 256.0, growth_interval=2)
    loss = jit(lambda x, boost: scaler.scale(net(x).square().mean() * boost))

    @jit
    def update():
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()

    got = []
    for i in range(8):
        opt.zero_grad()
        loss(real(4, 3, seed=i, grad=False), torch.tensor(INF if i == 3 else 1.0, dtype=F64)).backward()
        update()
        got += [*copies(net.parameters()), scaler.get_scale()]
    return got


@case
def gradients_accumulate_over_micro_batches(jit):
    """.grad adds up over calls, and two parameters with equal gradients do not share one buffer"""
    a, b, c = real(4, 3), real(4, 3, seed=2), real(3, seed=3)
    f = jit(lambda x: ((a + b + c) * x).sigmoid() + a + b)
    clip = jit(lambda: nn.utils.clip_grad_norm_([a, c], 0.7))
    got, cotangent = [], real(4, 3, seed=4, grad=False)
    for i in range(9):
        f(real(4, 3, seed=20 + i, grad=False)).backward(cotangent)
        if i % 3 == 2:
            got.append(clip())
        got += copies([a.grad, b.grad, c.grad, cotangent])
        if i == 2:
            a.grad = b.grad = c.grad = None
        if i == 5:
            a.grad.zero_()
    return got


@case
def python_containers_change_once_a_call(jit):
    """a class's list, a closure's dict and an OrderedDict's order each change exactly once a call"""

    class Log:
        norms = []  # noqa: RUF012

    seen, recent = {"calls": 0}, collections.OrderedDict.fromkeys((0, 1, 2))

    def counted(x):
        class Meter:
            def tick(self):
                seen["calls"] += 1

        Meter().tick()
        return x.cos()

    logged = jit(lambda x: (Log.norms.append(x.norm()), x.sin())[1])
    touched = jit(lambda x, key: (recent.move_to_end(key), x * next(iter(recent)))[1])
    counted, got = jit(counted), []
    for seed, key in enumerate((2, 2, 0, 2, 1, 1, 0, 2)):  # the first two moves change nothing
        x = real(3, seed=seed, grad=False)
        got += [logged(x), counted(x), touched(x, key), len(Log.norms), seen["calls"], *recent]
    return got + Log.norms


class _Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.past, self.at = torch.zeros(2, 6, 4, dtype=F64), torch.zeros(1, dtype=torch.long)

    def forward(self, x):
        self.past.index_copy_(1, self.at, x)
        scores = (x @ self.past.mT).masked_fill(torch.arange(6) > self.at, -INF)
        self.at += 1
        return scores.softmax(-1) @ self.past


@case
def fixed_cache_is_replaced_between_sequences(jit):
    """a decoder writes at its tensor position, and into the new cache once the old one is swapped out"""
    model = _Decoder()
    step, got = jit(model), []
    for i in range(9):
        if i == 4:
            old = model.past
            model.reset()
        got += [step(real(2, 1, 4, seed=i, grad=False)), *copies([model.past, model.at])]
    return [*got, old]


@case
def growing_cache_with_a_sliding_window(jit):
    """a cache that grows from empty and is trimmed to a window gives each step its own positions"""

    def attend(x, past, seen):
        where = torch.arange(seen, seen + x.shape[0], dtype=F64)[:, None]
        keys = torch.cat([past, x * where.cos()])
        return (x @ keys.t()).softmax(-1) @ keys, keys[-4:]

    class Cache:
        past, seen = torch.zeros(0, 4, dtype=F64), 0

    def stateful(x, cache):
        y, cache.past = attend(x, cache.past, cache.seen)
        cache.seen += len(x)
        return y

    pure, stateful, cache, got = jit(attend), jit(stateful), Cache(), []
    for seed, n in enumerate((2, 1, 1, 1, 1, 1, 1)):
        x = real(n, 4, seed=seed, grad=False)
        got += [*pure(x, cache.past, cache.seen), stateful(x, cache), cache.past, cache.seen]
    return got


@case
def attention_rows_with_nothing_to_attend(jit):
    """a fully masked row gives what eager gives for a bool, a -inf and a lowest-float mask, and harms no other"""
    library = jit(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask))
    by_hand = jit(lambda q, k, v, mask: (q @ k.mT / 2 + mask).softmax(-1).nan_to_num() @ v)
    got = []
    for seed, lengths in twice((5, 5), (3, 0)):
        q, k, v = (real(2, 2, 5, 4, seed=seed + 20 * i) for i in range(3))
        valid = torch.arange(5) < torch.tensor(lengths)[:, None]
        allowed = (valid[:, :, None] & valid[:, None])[:, None]
        added = [torch.zeros(2, 1, 5, 5, dtype=F64).masked_fill(~allowed, low) for low in (-INF, torch.finfo(F64).min)]
        for f, mask in [(library, allowed), *((f, mask) for f in (library, by_hand) for mask in added)]:
            y = f(q, k, v, mask)
            got += [y, *(g.nan_to_num(77.0) for g in grads(y, q, k, v))]
    return got


@case
def attention_dropout_keeps_its_mask(jit):
    """backward and a checkpoint's replay use the forward's dropout mask, and each call draws a new one"""
    library = jit(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.4))
    by_hand = jit(lambda q, v: F.dropout((q @ q.mT / math.sqrt(8)).softmax(-1), 0.4) @ v)
    got, masks = [], set()
    for f in (library, by_hand):
        for seed in range(4):
            q, v = real(1, 2, 8, 8, seed=seed), torch.eye(8, dtype=F64).repeat(1, 2, 1, 1).requires_grad_()
            y = checkpoint(f, q, v, use_reentrant=False) if seed % 2 else f(q, v)  # v is the identity: y shows the mask
            want = ((q @ q.mT / math.sqrt(8)).softmax(-1) * (y != 0) / 0.6) @ v
            got += [torch.allclose(a, b) for a, b in zip([y, *grads(y, q, v)], [want, *grads(want, q, v)], strict=True)]
            masks.add(tuple((y != 0).flatten().tolist()))
    return [*got, len(masks)]


@case
def attention_penalty_and_tangent(jit):
    """causal attention has a second derivative, and a jvp that can be trained through"""

    def attend(q, k):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, k.sin(), is_causal=True)

    f, tangent = jit(attend), jit(lambda q, k, t: torch.func.jvp(lambda q: attend(q, k), (q,), (t,))[1])
    got = []
    for seed, n in twice(4, 7):
        q, k = real(1, 2, n, 4, seed=seed), real(1, 2, n, 4, seed=seed + 20)
        (slope,) = grads(f(q, k), q, create_graph=True)
        moved = tangent(q, k, real(1, 2, n, 4, seed=3, grad=False))
        got += [slope, moved, *grads(slope.square(), q, k), *grads(moved, q, k)]
    return got


@case
def checkpoint_replays_after_other_sizes(jit):
    """a checkpointed call is replayed correctly though other sizes, and a lazy table, came in between"""
    tables = {}

    def with_table(x, w):
        if len(x) not in tables:
            tables[len(x)] = torch.linspace(0, 1, len(x), dtype=F64)[:, None]
        return F.gelu(F.rms_norm(x + tables[len(x)], (6,)) @ w).softmax(0)

    got = []
    for block in (jit(lambda x, w: F.gelu(F.rms_norm(x, (6,)) @ w).softmax(0)), jit(with_table)):
        for seed in (1, 2):
            w, xs = real(6, 6, seed=seed), [real(n, 6, seed=seed + n) for n in (6, 9, 1, 6)]
            y = torch.cat([checkpoint(block, x, w, use_reentrant=False) for x in xs])
            got += [y, *grads(y, w, *xs)]
    return got


@case
def batched_jacobians_and_hessians(jit):
    """vmap of jacrev, jacfwd and hessian inside, and vmap over autograd.grad outside, match eager"""

    def field(p):
        out = torch.zeros_like(p)
        out[0] += p[1].abs() * p[2]
        out[0] += p[1].abs()
        return out + 2.0 * p.roll(1).tanh() * p

    func = torch.func
    transforms = (func.jacrev(field), func.jacfwd(field), func.hessian(lambda p: field(p).square().sum()))
    inside, outside, got = [jit(func.vmap(t)) for t in transforms], jit(field), []
    for seed, n in twice(3, 5):
        got += [f(real(n, 3, seed=seed, grad=False)) for f in inside]
        p = real(3, seed=seed)
        y = outside(p)
        got += func.vmap(functools.partial(torch.autograd.grad, y, p))(torch.eye(3, dtype=F64))
    return got


@case
def deterministic_mode_is_obeyed(jit):
    """once the mode is on, scattered sums and scans repeat bit for bit and torch.empty is filled with NaN"""
    sums = jit(lambda table, ids: table[ids].sin().cumsum(0))
    blank = jit(lambda x: torch.empty_like(x))
    table, ids = data(7, 16, grad=True), (data(3000, seed=2).abs() * 7).long()
    sums(table, ids), blank(table)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        runs = [(y := sums(table, ids), *grads(y, table)) for _ in range(4)]
        repeats = [torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True)]
        return repeats + [bool(blank(table).isnan().all()) for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(before)


@case
def torch_gradcheck_has_no_complaint(jit):
    """torch's own checks pass: backward repeats exactly, and takes missing, batched and strided cotangents"""

    @jit
    def f(x, w):
        h = F.rms_norm(x[[0, 2, 0]], (3,), w)
        return F.cross_entropy(h @ x.t(), torch.tensor([1, 0, 1])), (h @ h.t()).softmax(-1), x.argmax()

    args = (real(3, 3), real(3, seed=2))
    return [
        torch.autograd.gradcheck(f, args, check_batched_grad=True, check_grad_dtypes=True),
        torch.autograd.gradgradcheck(f, args, check_batched_grad=True, gen_non_contig_grad_outputs=True),
    ]


@case
def checkpoint_replays_after_many_values(jit):
    """nine checkpointed calls that each read another number all get their own gradient from one backward pass"""
    f = jit(lambda x, n: x.exp() * n.item())
    xs = [real(4, seed=seed) for seed in range(9)]
    y = torch.stack([checkpoint(f, x, torch.tensor(n + 2), use_reentrant=False) for n, x in enumerate(xs)])
    return [y, *grads(y, *xs)]


@case
def reentrant_checkpoint_keeps_its_dropout_mask(jit):
    """the replay draws the forward's mask, also on the call that fills a lazy table"""
    tables = {}

    @jit
    def f(x):
        if len(x) not in tables:
            tables[len(x)] = torch.ones(len(x), dtype=F64)
        return F.dropout(x * tables[len(x)], 0.5)

    got = []
    for n in (64, 64, 80, 80):
        x = torch.ones(n, dtype=F64, requires_grad=True)
        y = checkpoint(f, x, use_reentrant=True)
        y.sum().backward()
        got.append(torch.equal(x.grad, y))
    return got
