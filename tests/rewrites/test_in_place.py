"""A small write into a large tensor costs what it touches, and is otherwise eager's write."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.scenarios import assert_same_story, data, orders
from tests.support import assert_like_eager
from tgrad import policy
from tgrad.runtime import first_call


@pytest.fixture
def always_in_place(monkeypatch):
    changes = {"in_place_bytes": 1, "in_place_share": 0, "in_place_chain": 0}
    monkeypatch.setattr(policy, "DEFAULT", dataclasses.replace(policy.DEFAULT, **changes))


def assign(x, where, value):
    x[where] = value


def reads_before_and_after(x, v, i):
    before, row = x[1:3] * 2, x[2].clone()
    x[2] = v[0]
    return before + x[1:3], row, row * x[2]


def keeps_all_of_the_old_value(x, v, i):
    old = x.clone()
    x[i] = v
    return old, old @ x.t()


def multiplies_before_and_after(x, v, i):
    before = (x @ v.t()).sort().values
    x[:2] += v
    return before, x @ v.t()


def writes_its_own_index(x, v, i):
    x.index_add_(0, i, v)
    i[:1] += 1
    x.index_copy_(0, i, v)


def fills_an_earlier_copy(x, v, i):
    copy = x.clone()
    x[2] = v[0]
    for row in range(3):
        copy[row + 3] = v[1]
    return copy


def writes_one_input_from_another(x, v, i):
    x[0] = v[1]
    x[1] = 5
    v[1] = 7


WRITES = {
    "fills_an_earlier_copy": fills_an_earlier_copy,
    "writes_one_input_from_another": writes_one_input_from_another,
    "slice": lambda x, v, i: assign(x, slice(2, 4), v),
    "number": lambda x, v, i: assign(x, (slice(None), 1), 7),
    "step": lambda x, v, i: assign(x, slice(None, None, 5), v),
    "diagonal": lambda x, v, i: x.diagonal().mul_(v[0]),
    "transposed": lambda x, v, i: x.t()[1:3, :4].sub_(v).sum(),
    "overlapping_source": lambda x, v, i: assign(x, slice(0, 3), x[1:4].clone()),
    "subscript": lambda x, v, i: assign(x, i - 6, v),
    "two_subscripts": lambda x, v, i: x.index_put_((i * 0, i % 4), v[:, 0], accumulate=True),
    "index_copy_of_a_view": lambda x, v, i: x[1:].index_copy_(0, i, v)[0] * 2,
    "index_copy_of_itself": lambda x, v, i: x.index_copy_(0, i, x[:2].clone()),
    "index_fill": lambda x, v, i: x.index_fill_(-1, -i % 4 - 4, v[0, 0]),
    "scatter": lambda x, v, i: x.scatter_(0, i[:, None].expand(2, 4), v),
    "scatter_max": lambda x, v, i: x.scatter_reduce_(0, i[:, None].expand(2, 4), v, "amax"),
    "put": lambda x, v, i: x.put_(i, v[0, :2]),
    "then_whole": lambda x, v, i: (assign(x, 0, v[0]), x.mul_(2)),
    "after_whole": lambda x, v, i: (x.mul_(2), assign(x, 0, v[0])),
    "into_a_copy": lambda x, v, i: (x.clone().index_copy_(0, i, v), x.clone().index_add_(0, i, v), x + 1),
    "through_data": lambda x, v, i: assign(x.data, 3, v[1]),
    "reads_before_and_after": reads_before_and_after,
    "keeps_all_of_the_old_value": keeps_all_of_the_old_value,
    "multiplies_before_and_after": multiplies_before_and_after,
    "writes_its_own_index": writes_its_own_index,
}
LAYOUTS = {
    "dense": lambda x: x[:6, :4].clone(),
    "with_gaps_and_offset": lambda x: x[1:7, 2:6],
    "transposed": lambda x: x.t()[:6, :4],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITES)
def test_like_eager(name, layout, backend, device, always_in_place):
    def story(jit):
        memory, fn, found = data(8, 8, requires_grad=False, device=device), jit(WRITES[name]), []
        x = LAYOUTS[layout](memory)
        for _ in range(2):
            version, i = x._version, torch.tensor([3, 1], device=device)
            output = fn(x, data(2, 4, requires_grad=False, device=device), i)
            found += [output, x.clone(), memory.clone(), i, x._version > version]
        return found

    assert_same_story(story, backend)


def test_gradients_see_the_values_of_their_own_call(backend, device, always_in_place):
    def step(bank, rows, v):
        loss = (bank[rows] * v).sin() + (bank[0].clone() * v).cos()
        with torch.no_grad():
            bank.index_copy_(0, rows, v)
        return loss, (bank[:3].clone() @ v.t()).tanh()

    def story(jit):
        bank, v, fn = data(6, 4, requires_grad=False, device=device), data(2, 4, device=device), jit(step)
        outputs = [y for rows in ([0, 2], [2, 1]) for y in fn(bank, torch.tensor(rows, device=device), v * len(rows))]
        return orders(outputs, v, 2), bank

    assert_same_story(story, backend)


def fills_rows(x):
    out = torch.zeros_like(x)
    for t in range(1, len(x)):
        out[t] = 0.9 * out[t - 1].clone().sin() + x[t]
    return out


def test_a_chain_of_writes_into_an_intermediate_differentiates(backend, device, always_in_place):
    assert_like_eager(fills_rows, [data(5, 3)], backend, device, order=2)


def test_under_a_checkpoint(always_in_place):
    def step(x, cache):
        y = (x * x.exp()).sin()
        cache[1] += 1
        return y.square()

    def story(jit):
        x, cache, fn = data(4), data(3, 4, requires_grad=False), jit(step)
        for _ in range(2):
            checkpoint(lambda x: fn(x, cache), x, use_reentrant=False).sum().backward()
        return x.grad, cache

    assert_same_story(story)


def writes_then_indexes(cache, v, i):
    cache[0] += v
    picked = cache[i]
    cache[1] += v
    return picked


@pytest.mark.parametrize("backend", ["interpreter", "c"])
def test_a_call_that_raises_leaves_what_eager_would(backend, always_in_place):
    def story(jit):
        cache, v, fn = data(4, 3, requires_grad=False), data(3, requires_grad=False), jit(writes_then_indexes)
        fn(cache, v, torch.tensor([2]))
        with pytest.raises(IndexError):
            fn(cache, v, torch.tensor([9]))
        return cache.clone(), fn(cache, v, torch.tensor([0])), cache

    got = story(lambda fn: tgrad.jit(fn, backend=backend, strict=True))
    torch.manual_seed(0)
    torch.testing.assert_close(got, story(lambda fn: fn))


def test_a_check_that_fails_after_a_write_undoes_it(backend, device, always_in_place):
    def counts(table, i):
        table.index_add_(0, i, torch.ones(1, dtype=table.dtype, device=table.device))
        return table[:2] * 2 if table[0] > 1 else table[2:] + 1

    def story(jit):
        table, fn = torch.zeros(5, device=device), jit(counts)
        return [fn(table, torch.tensor([at], device=device)) for at in (0, 1, 0, 0, 3)], table

    assert_same_story(story, backend)


def kv_cache(cache, k, q):
    cache[:, :, 5:6] = k
    return (cache[:, :, :6] * q).sum(-1)


def static_cache(cache, k, q):
    cache.index_copy_(2, torch.arange(5, 6, device=k.device), k)
    return F.scaled_dot_product_attention(q.expand(2, 2, 1, 64), cache, cache)


def memory_bank(cache, k, q):
    rows, bank = torch.arange(4, device=k.device), cache.view(-1, 64)
    loss = (bank[rows] * q).sum()
    bank[rows] = k.view(4, 64)
    return loss


@pytest.mark.parametrize("fn", [kv_cache, static_cache, memory_bank])
def test_nothing_as_large_as_the_cache_is_made_on_any_call(fn):
    args = torch.randn(2, 2, 2048, 64), torch.randn(2, 2, 1, 64), torch.randn(64)
    jitted = assert_like_eager(fn, args, "c")
    fresh = tgrad.jit(fn, backend="c", strict=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        fresh(*args), fresh(*args)
    assert max(event.cpu_memory_usage for event in profile.events()) < args[0].nbytes / 8
    assert tgrad.stats(fresh).compiled_calls == 2
    steps = tgrad.explain(jitted, args, target="sm_90").steps
    assert sum(step.bytes for step in steps if "attention" not in step.name) < args[0].nbytes / 8


def test_filling_rows_moves_bytes_in_proportion_to_the_rows():
    def moved(rows):
        return sum(step.bytes for step in tgrad.explain(fills_rows, torch.empty(rows, 1 << 14, device="meta")).steps)

    assert moved(40) < 2.2 * moved(20)


def test_the_first_call_checks_what_was_written(monkeypatch):
    read = first_call.WrittenParts.read
    calls = []
    monkeypatch.setattr(
        first_call.WrittenParts, "read", staticmethod(lambda *args: calls.append(0) or read(*args) * len(calls))
    )
    args = torch.randn(2, 2, 2048, 64), torch.randn(2, 2, 1, 64), torch.randn(64)
    before = args[0].clone()
    with pytest.raises(tgrad.NotCompilable, match="differed from eager's"):
        tgrad.jit(kv_cache, backend="c", strict=True)(*args)
    assert torch.equal(args[0], before)
