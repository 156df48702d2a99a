"""What a call changes in Python's state happens once on each call, with that call's values."""

import collections
import dataclasses
import gc
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad
from tests.stepping import cases, check, interrupted, randn
from tgrad.errors import Unsupported
from tgrad.frontend.new_objects import NewObjects

CASES, case = cases()
Box = types.SimpleNamespace
CALLS = 0


def jit(fn):
    return tgrad.jit(fn, backend="interpreter", strict=True)


def stepping(fn, *state):
    return lambda step: (fn(randn(3)), state)


# Attributes, globals and cells


@case(traces=2)
def counters(jit):
    global CALLS
    CALLS, cell = 0, 0

    class Layer:
        made = 0

    box = Box(calls=0, total=0.0)

    @jit
    def fn(x):
        global CALLS
        nonlocal cell
        CALLS, cell, Layer.made, box.calls = CALLS + 1, cell + 2, Layer.made + 3, box.calls + 4
        box.total += x.sum().item()
        return x * box.calls + cell

    return lambda step: (fn(randn(3)), CALLS, cell, Layer.made, box)


@case(traces=6, steps=10)
def writes_of_a_value_that_is_sometimes_there_already(jit):
    box, table = Box(mode=1, last=None), {"mode": 1}

    @jit
    def fn(x):
        box.mode = table["mode"] = 1
        box.last = x
        return x * 2

    def step(number):
        box.mode, table["mode"] = (1, 1) if number % 3 else (True, 1.0)
        return fn(box.last if number == 2 else randn(3)), box, table

    return step


@case(steps=12, traces=6)
def a_number_that_is_sometimes_stored_over_its_equal(jit):
    box = Box(rows=3, rate=0.5)

    @jit
    def fn(x, rate):
        box.rows, box.rate = len(x), rate
        return x * rate

    sizes = [3, 4, 5, 5, 6, 6, 6, 7, 3, 3, 9, 8]
    return lambda step: (fn(randn(sizes[step]), sizes[step] / 6), box)


@case
def a_tuple_that_is_stored_over_one_with_the_same_tensor(jit):
    first = randn(3)
    box, cell = Box(pair=(first, 1)), (first, 2)

    @jit
    def fn(x):
        nonlocal cell
        box.pair, cell = (x, 1), (x, 2)
        return x * 2

    return lambda step: (fn(first if step < 3 else randn(3)), box, cell)


@case
def write_then_restore(jit):
    box = Box(gain=2.0)

    @jit
    def fn(x):
        old, box.gain, box.scratch = box.gain, 5.0, x + 1
        y = box.scratch * box.gain
        box.gain = old
        del box.scratch
        return y * box.gain

    def step(number):
        box.gain = 2.0 + number
        if number == 5:
            box.scratch = 1
        return fn(randn(3)), box

    return step


@case
def deletions(jit):
    class Layer:
        pass

    box, table, cell = Box(), {}, None

    @jit
    def fn(x):
        nonlocal cell
        y = x + box.pending + table.pop("pending") + Layer.pending + cell
        del box.pending, Layer.pending, cell
        return y

    def step(number):
        nonlocal cell
        box.pending, table["pending"], Layer.pending, cell = randn(3), randn(3), randn(3), randn(3)
        return fn(randn(3)), box, table, hasattr(Layer, "pending"), "cell" in locals()

    return step


@case
def properties_and_setattr(jit):
    class Meter:
        def __init__(self):
            vars(self).update(writes=0, _value=0)

        def __setattr__(self, name, value):
            object.__setattr__(self, "writes", self.writes + 1)
            super().__setattr__(name, value)

        @property
        def value(self):
            return self._value

        @value.setter
        def value(self, value):
            self._value = value * 2

    meter, box = Meter(), Box()

    @jit
    def fn(x):
        meter.value = x
        setattr(box, f"layer_{1}", x + 1)
        vars(box).update(other=x + 2)
        return meter.value + 1

    return stepping(fn, meter, box)


@case
def slots_and_thread_locals(jit):
    @dataclasses.dataclass(slots=True)
    class State:
        calls: int
        last: object

    state, local = State(0, None), threading.local()
    local.calls = 0

    @jit
    def fn(x):
        state.calls += 1
        state.last = x.sin()
        local.calls += 1
        return x * state.calls

    return lambda step: (fn(randn(3)), state, local.calls)


@case
def attributes_of_modules_tensors_and_functions(jit):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3, dtype=torch.float64))
            self.calls = 0

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x
            self.calls += 1
            x.tag = self.calls
            helper.calls += 1
            return x - self.mean

    def helper():
        pass

    helper.calls, module = 0, jit(Average())

    def step(number):
        x = randn(3)
        return module(x), module.mean, module.calls, dict(module.state_dict()), x.tag, helper.calls

    return step


@case
def state_that_is_an_argument(jit):
    states = [Box(calls=0, log=[], last=randn(3)) for _ in range(3)]

    @jit
    def fn(state, x):
        state.calls += 1
        state.log.append(x.sum())
        state.last = state.last + x
        return x * 2

    return lambda step: (fn(states[step % 3], randn(3)), fn(states[0], randn(3)), states)


@case(cause="it changes")
def a_change_of_class(jit):
    class Cold:
        pass

    class Warm:
        pass

    state = Cold()

    @jit
    def fn(x):
        state.__class__ = Warm
        return x + 1

    def step(number):
        state.__class__ = Cold
        return fn(randn(3)), state

    return step


@case(cause="it changes")
def a_new_dict_for_an_object(jit):
    class State:
        pass

    state = State()

    @jit
    def fn(x):
        state.__dict__ = {"last": x + 1}
        return x + 2

    return stepping(fn, state)


# Containers


@case(traces=2)
def appends(jit):
    log, window, queue, nothing = [], collections.deque(maxlen=3), collections.deque(), collections.deque(maxlen=0)
    metrics = collections.defaultdict(list, loss=[])

    @jit
    def fn(x):
        for each in (1, 2):
            window.append(x * each)
        log.append({"loss": x.sum().item(), "x": x})
        log.extend(x * each for each in (2, 3))
        queue.append("step")
        nothing.append(x + 1)
        metrics["loss"].append(x.mean())
        return x + 1

    return stepping(fn, log, window, queue, nothing, metrics)


@case(traces=7)  # unlike `append`, this counts as reading the list
def a_list_that_grows_by_plus_equals(jit):
    box = Box(log=[])

    @jit
    def fn(x):
        box.log += [x.sum()]
        return x + 1

    return stepping(fn, box)


@case(traces=6, steps=9)
def append_then_read(jit):
    window, recent = collections.deque(maxlen=2), []

    @jit
    def fn(x):
        window.append(x * 2)
        recent.append(x * 3)
        if len(recent) > 2:
            recent.pop(0)
        return sum(window) + recent[0] + window[-1]

    return stepping(fn, window, recent)


@case
def reordering(jit):
    ring, stack, table = collections.deque([randn(3), randn(3)]), [randn(3), randn(3)], {"a": 1.0, "b": randn(3)}

    @jit
    def fn(x):
        ring.rotate()
        stack.insert(0, stack.pop() + x)
        stack.reverse()
        table["a"] = table.pop("a") * 2
        return ring[0] * stack[0]

    return stepping(fn, ring, stack, table)


@case(traces=5, steps=10)
def an_ordered_dict_of_counts(jit):
    counts = collections.OrderedDict(a=0, b=10)

    @jit
    def fn(x, key):
        counts[key] += 1
        counts.move_to_end(key)
        return x * counts[key]

    return lambda step: (fn(randn(3), "ab"[step % 2]), counts)


@case
def sets_counters_and_defaultdicts(jit):
    seen, counts, sums = set(), collections.Counter(), collections.defaultdict(float)

    @jit
    def fn(x):
        seen.add(3)
        seen.discard(1)
        counts["calls"] += 1
        sums["x"] += x.sum().item()
        return x + sums["unused"]

    def step(number):
        seen.clear()
        seen.update({1, 2})
        return fn(randn(3)), seen, counts, sums

    return step


@case
def a_dict_with_tensors_as_keys(jit):
    weights = [randn(3), randn(3)]
    uses = dict(zip(weights, (0, 10), strict=True))

    @jit
    def fn(x):
        for w in weights:
            uses[w] += 1
            x = x * w + uses[w]
        return x

    return stepping(fn, weights, uses)


@case(steps=10, traces=6)
def two_names_that_are_sometimes_one_list(jit):
    @jit
    def fn(x, first, second):
        first.append(x * 2)
        second.append(x * 3)
        return x * len(second)

    def step(number):
        first = []
        second = first if number % 2 else []
        return fn(randn(3), first, second), first, second

    return step


@case(cause="it changes")
def a_new_key_on_each_call(jit):
    table = {}

    @jit
    def fn(x):
        table[len(table)] = x * 2
        return x + 1

    return stepping(fn, table)


@case(cause="an iterator")
def a_generator_that_goes_on(jit):
    numbers = (n * n for n in range(100))
    return stepping(jit(lambda x: x * next(numbers)))


# What is stored


@case
def stored_objects_share_with_results_and_inputs(jit):
    box = Box()

    @jit
    def fn(x):
        y = x.sin()
        box.y, box.detached, box.row, box.x, box.tail = y, y.detach(), y[1:], x, x[1:]
        box.zeros, box.more_zeros = torch.zeros(3), torch.zeros(3)
        box.pair = box.same_pair = [y, x]
        return y, box.pair

    def step(number):
        x = randn(3)
        result = fn(x)
        result[0].add_(1), x.add_(2), box.zeros.add_(3)
        return result, box, x

    return step


@case
def stored_tensors_keep_their_gradients(jit):
    box, w = Box(state=randn(3)), randn(3).requires_grad_()

    @jit
    def fn(x):
        hidden = (x * w + box.state).tanh()
        box.penalty, box.state = hidden.square().sum(), hidden * 0.5
        return hidden.sum()

    def step(number):
        loss = fn(randn(3)) + fn(randn(3)) + box.penalty
        box.state = box.state.detach()
        return torch.autograd.grad(loss, w)

    return step


@case
def a_stored_intermediate(jit):
    box, w = Box(), randn(3).requires_grad_()

    @jit
    def fn(x):
        box.hidden = x * w
        return box.hidden.sin().sum()

    return lambda step: torch.autograd.grad(fn(randn(3)), box.hidden)


@dataclasses.dataclass
class Link:
    value: torch.Tensor
    other: object = None

    def doubled(self):
        return self.value * 2


@case
def new_objects(jit):
    box = Box()

    @jit
    def fn(x):
        link = Link(x + 1)
        link.other = Link(x + 2, link)
        box.link, box.method, box.owner = link, link.doubled, Box(box=box)
        return torch.distributions.Normal(x, x.exp()), link

    def step(number):
        normal, link = fn(randn(3))
        return normal.log_prob(randn(3)), normal.sample(), link, box, box.method()

    return step


@case(cause="id() of an object that it makes")
def the_id_of_a_new_object(jit):
    box = Box()

    @jit
    def fn(x):
        y = x + 1
        box.table = {id(y): y}
        return y

    return lambda step: list(box.table) == [id(y)] if (y := fn(randn(3))) is not None else None


@case
def a_stored_closure(jit):
    box = Box()

    @jit
    def fn(x):
        y = x + 1
        box.later = lambda: y * 2
        return y

    return lambda step: (fn(randn(3)), box.later())


# Branches, errors and checkpoints


@case(steps=14, traces=7)
def effects_that_depend_on_values(jit):
    box = Box(positive=0, negative=0, log=[])

    @jit
    def fn(x):
        box.log.append(x[0])
        if x.sum() > 0:
            box.positive += 1
        else:
            box.negative += 1
        return x * 2

    return stepping(fn, box)


@case(steps=9, eager_calls=3)
def a_call_that_raises_leaves_what_eager_leaves(jit):
    box, table = Box(started=0, finished=0, total=randn(3)), randn(4, 3)

    @jit
    def fn(index):
        box.started += 1
        box.total.add_(1)
        row = table[index]
        box.finished += 1
        return row

    def step(number):
        try:
            return fn(torch.tensor([9 if number in (4, 7) else 1])), box
        except IndexError:
            return box

    return step


@pytest.mark.parametrize("job, options", CASES)
def test_like_eager(job, options):
    check(job, options)


def test_a_checkpoint_repeats_only_the_effects_before_its_last_saved_tensor():
    box, w = Box(before=0, after=0), torch.ones(3, requires_grad=True)

    @tgrad.jit(backend="interpreter")
    def fn(x):
        box.before += 1
        y = (x * w).sin()
        box.after += 1
        return y

    for _ in range(3):
        fn(torch.ones(3))
    with pytest.warns(tgrad.EagerFallbackWarning, match="it changes `box.before`"):
        for _ in range(4):
            before, after, w.grad = box.before, box.after, None
            checkpoint(fn, torch.ones(3), use_reentrant=False).sum().backward()
            torch.testing.assert_close(w.grad, torch.ones(3).cos())
            assert box.after == after + 1
    assert box.before == before + 2


def test_an_interrupt_at_any_instruction_leaves_all_effects_or_none():
    box = Box(calls=0, log=[], window=collections.deque(maxlen=2), total=torch.zeros(()), ring=[0, 1])

    @jit
    def fn(x):
        box.calls += 1
        box.log.append(1)
        box.total += x
        box.window.append(box.calls)
        box.ring[:] = [box.ring[1], box.calls + 1]

    x = torch.ones(())
    for _ in range(4):
        fn(x)
    traces, countdown = tgrad.stats(fn).traces, 1
    while interrupted(lambda: fn(x), countdown):
        assert len(box.log) == box.total == box.calls
        assert [*box.window] == [box.calls - 1, box.calls] and box.ring == [box.calls, box.calls + 1]
        countdown += 1
    assert countdown > 100 and box.calls > 10 and tgrad.stats(fn).traces == traces


def meanwhile(action):
    """A tensor op during which another thread runs `action`, as it may at any time."""

    @torch.library.custom_op(f"tgrad_tests::meanwhile_{id(action)}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()
        return x.clone()

    return op


def test_what_another_thread_appends_during_a_trace_is_neither_repeated_nor_lost():
    log, others = [], []
    op = meanwhile(lambda: (log.append("other"), others.append(1)))

    @jit
    def fn(x):
        log.append("own")
        return op(x)

    for _ in range(5):
        fn(torch.ones(2))
    assert (log.count("own"), log.count("other")) == (5, len(others))
    assert tgrad.stats(fn).compiled_calls == 4


@pytest.mark.filterwarnings("ignore::tgrad.EagerFallbackWarning")
def test_what_another_thread_assigns_during_a_trace_is_not_repeated():
    box, is_busy = Box(stop=False), [True]
    op = meanwhile(lambda: is_busy and setattr(box, "stop", True))
    fn = tgrad.jit(lambda x: x if box.stop else op(x), backend="interpreter")
    for step in range(5):
        box.stop = False
        if step == 3:
            is_busy.clear()
        fn(torch.ones(2))
        assert box.stop is (step < 3)


def test_traces_keep_no_stored_tensor_or_owner_alive():
    class State:
        calls, last = 0, None

    @jit
    def fn(state, x):
        state.calls += 1
        state.last = x * 2
        state.log.append(x + 1)

    gc.disable()
    try:
        for rows in range(2, 8):
            state, x = State(), torch.ones(rows)
            state.log, state.calls, state.last = [], rows, torch.ones(rows)
            held = [weakref.ref(each) for each in (state, x, state.last)]
            fn(state, x)
            held += [weakref.ref(each) for each in (state.last, state.log[0])]
            del state, x
            assert [each() for each in held] == [None] * 5, rows
    finally:
        gc.enable()
    assert tgrad.stats(fn).compiled_calls == 5


def test_new_objects_outlast_another_trace_and_notice_a_collection():
    first, second = NewObjects(), NewObjects()
    first.start()
    second.start()
    first.stop()
    assert not gc.isenabled()
    gc.collect()
    with pytest.raises(Unsupported, match="garbage collection"):
        assert [] in second
    second.stop()
    assert gc.isenabled()
