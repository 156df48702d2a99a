"""A guard tests what the code read, and nothing else that it could reach."""

import collections
import copy
import functools
import operator
import random
import sys
import threading
import types

import pytest
import torch
from torch import nn

import tgrad
from tgrad.frontend.guards import Watcher, shadow
from tgrad.frontend.guards.hooks import Hooks
from tgrad.frontend.guards.values import MAX_ITEMS

jit = functools.partial(tgrad.jit, backend="interpreter", strict=True)
X = torch.arange(3.0)
TABLE = {}

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="under a debugger or coverage, guards are wider")


@pytest.fixture(autouse=True)
def instructions_are_shown(monkeypatch):
    monkeypatch.setattr(Hooks, "is_unreliable", False)


def assert_precise(read, change_unread, change_read):
    jitted = jit(lambda x: x + read())
    for change, traces in [(lambda: None, 1), (change_unread, 1), (change_read, 2)]:
        before = read()
        change()
        assert (read() != before) == (change is change_read)
        torch.testing.assert_close(jitted(X), X + read())
        assert tgrad.stats(jitted).traces == traces
    assert tgrad.stats(jitted).compiled_calls == 3


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def alias(self):
        return self.table

    def look_up(self, key):
        return self.table[key]


def item(table, key):
    return table[key]


def in_a_loop(table):
    total = 0
    for word in ["w1", "w2"]:
        total += table[word]
    return total


def or_default(table):
    try:
        return table["absent"]
    except KeyError:
        return table["w1"]


DICT_READS = {
    "constant": lambda table: table["w1"],
    "get": lambda table: table.get("w1", 0),
    "variable": lambda table, word="w1": table[word],
    "f-string": lambda table, i=1: table[f"w{i}"],
    "arithmetic": lambda table, i=0: table["w" + str(i + 1)],
    "method of the key": lambda table, word="W1": table[word.lower()],
    "branch": lambda table, flag=False: table["w2" if flag else "w1"],
    "membership": lambda table: table["w1"] if table and "w1" in table and "absent" not in table else 0,
    "type test": lambda table: table["w1"] if isinstance(table, dict) and table is not None else 0,
    "helper": lambda table: item(table, key="w1"),
    "loop": in_a_loop,
    "comprehension": lambda table: sum([table[word] for word in ("w1", "w2")]),
    "generator": lambda table: sum(table.get(word) for word in ("w1", "w2")),
    "after an error": or_default,
}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("name", DICT_READS)
def test_only_the_entries_read_from_a_dict_matter(name, kind):
    table = kind(w1=1, w2=2, w3=3, hidden=iter([]))
    assert_precise(lambda: DICT_READS[name](table), lambda: table.update(w3=4, new=5), lambda: table.update(w1=7))


def through_a_global(table):
    TABLE["inner"] = table
    return lambda: TABLE["inner"]["w1"]


def through_a_module(table):
    module = nn.Module()
    module.table = table
    return lambda: module.table["w1"]


@pytest.mark.parametrize(
    "route",
    [
        through_a_global,
        through_a_module,
        lambda table: (lambda box: lambda: box.table["w1"])(Box(table=table)),
        lambda table: (lambda box: lambda: box.alias["w1"])(Box(table=table)),
        lambda table: (lambda box: lambda: box.look_up("w1"))(Box(table=table)),
        lambda table: (lambda box: lambda: box.__dict__["table"]["w1"])(Box(table=table)),
        lambda table: (lambda box: lambda: box.config["a"][-1]["w1"])(Box(config={"a": [0, table]})),
        lambda table: (lambda kind: lambda: kind.table["w1"])(type("Kind", (), {"table": table})),
    ],
)
def test_every_route_to_a_dict(route):
    table = {"w1": 1, "w2": 2}
    assert_precise(route(table), lambda: table.update(w2=3, new=4), lambda: table.update(w1=7))


def test_a_container_as_an_argument():
    jitted = jit(lambda x, table, word, *, rows: x * table[word] + rows[0])
    for table, rows in [({"a": 2}, [X + 2]), ({"b": 5, "a": 2}, [X + 1, None]), ({"a": 3}, [X + 2])]:
        torch.testing.assert_close(jitted(X, table, "a", rows=rows), X * table["a"] + rows[0])
    assert tgrad.stats(jitted).retrace_reasons == ["table['a'] changed from 2 to 3"]


@pytest.mark.parametrize("kind", [list, collections.deque])
@pytest.mark.parametrize(
    ("read", "change_unread", "change_read"),
    [
        (lambda xs: xs[0], lambda xs: xs.append(9), lambda xs: xs.insert(0, 9)),
        (lambda xs, i=1: xs[-i], lambda xs: xs.insert(0, 9), lambda xs: xs.append(9)),
        (lambda xs: xs[len(xs) - 2], lambda xs: operator.setitem(xs, 0, 9), lambda xs: xs.append(9)),
        (lambda xs: len(xs), lambda xs: xs.reverse(), lambda xs: xs.pop()),
        (lambda xs: 1 if xs else 0, lambda xs: xs.pop(), lambda xs: xs.clear()),
    ],
)
def test_only_the_items_read_from_a_sequence_matter(kind, read, change_unread, change_read):
    xs = kind([1, 2, 3])
    assert_precise(lambda: read(xs), lambda: change_unread(xs), lambda: change_read(xs))


def test_slices_sets_and_absent_keys():
    xs, chosen, table = [1, 2, 3], {"a"}, collections.defaultdict(int)
    assert_precise(lambda: sum(xs[:2]), lambda: xs.append(4), lambda: xs.insert(0, 9))
    assert_precise(lambda: int("b" in chosen), lambda: chosen.add("c"), lambda: chosen.add("b"))
    assert_precise(lambda: table.get("b", 0), lambda: table.update(c=1), lambda: table.update(b=1))


@pytest.mark.parametrize(
    ("make", "key"), [(nn.ModuleList, 1), (lambda xs: nn.ModuleDict(zip("abc", xs, strict=True)), "b")]
)
def test_only_the_modules_called_matter(make, key):
    layers = [nn.LeakyReLU(0.5) for _ in range(3)]
    container = make(layers)
    assert_precise(
        lambda: container[key](-X.sum()),
        lambda: layers[0].register_forward_hook(print),
        lambda: setattr(layers[1], "negative_slope", 0.25),
    )


def test_a_container_over_the_limit_compiles_if_little_of_it_is_read():
    boxes = [Box(gain=1.0)] * MAX_ITEMS + [Box(gain=2.0)]
    assert_precise(lambda: boxes[-1].gain, lambda: boxes.insert(0, None), lambda: boxes.append(Box(gain=3.0)))
    with pytest.raises(tgrad.NotCompilable, match="it uses all of `boxes`"):
        jit(lambda x: x * len(list(boxes)))(X)


@pytest.mark.parametrize("use", [lambda x: x.log(), lambda x: (x + 1).log(), lambda x: max([x]).log()])
def test_an_attribute_named_like_a_method_is_not_read(use):
    class Logged(nn.Module):
        def forward(self, x):
            return use(x) * self.gain

    module = Logged()
    module.log, module.gain = [], 2.0
    jitted = jit(module)
    for step in range(3):
        module.log.append(step)
        torch.testing.assert_close(jitted(X), use(X) * 2)
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 3)


def test_other_objects_and_branches_not_taken_do_not_matter():
    a, b = Box(gain=1, on=True, other=0), Box(gain=2, on=True)

    def change_unread():
        b.gain, a.other = 5, 6

    assert_precise(lambda: a.gain if b.on else a.other, change_unread, lambda: setattr(b, "on", False))


def test_similar_objects_are_tested_in_a_loop_and_must_stay_distinct():
    def guard_of(net):
        watcher = Watcher(net, (X,), {})
        with watcher.watching():
            net(X)
        return watcher.guard(list(net.parameters()))

    def make(depth):
        return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(i / 64)) for i in range(depth)))

    guard, net = guard_of(make(20)), make(20)
    assert guard.source.count("\n") < guard_of(make(3)).source.count("\n") + 5
    assert all(a is b for a, b in zip(guard.check(net, (X,), {}), net.parameters(), strict=True))
    for change in [
        lambda net: setattr(net[11][1], "negative_slope", 0.0),
        lambda net: setattr(net[11][0], "weight", net[10][0].weight),
        lambda net: operator.setitem(net[11], 0, net[10][0]),
        lambda net: setattr(net[19][0].weight, "data", torch.ones(3, 3).t()),
        lambda net: vars(net[7][0]).update(bias=X),
        lambda net: net[7].register_forward_pre_hook(print),
    ]:
        change(other := copy.deepcopy(net))
        assert guard.check(other, (X,), {}) is None


@pytest.mark.parametrize("limit", range(0, 30, 3))
def test_a_long_frame_is_guarded_from_its_code(limit, monkeypatch):
    monkeypatch.setattr(shadow, "MAX_INSTRUCTIONS", limit)
    box = Box(table={"w1": 1, "w2": 2})
    jitted = jit(lambda x: x + in_a_loop(box.alias) * box.table["w1"])
    for box.table["w2"] in (2, 5):
        torch.testing.assert_close(jitted(X), X + 1 + box.table["w2"])
    assert tgrad.stats(jitted).compiled_calls == 2


def test_a_dict_that_is_also_the_attributes_of_an_object():
    box = Box(a=1, b=2)
    state = {"table": vars(box)}
    assert_precise(lambda: box.b + state["table"]["a"], lambda: None, lambda: state.update(table={"a": 5}))


def test_a_trace_function_keeps_its_events_and_the_guard_is_right():
    lines, table = [], {"w1": 1}

    def read(x):
        return x + table["w1"]

    def tracer(frame, event, arg):
        if frame.f_code is read.__code__:
            lines.append(event)
            return tracer

    jitted = jit(read)
    sys.settrace(tracer)
    try:
        jitted(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert lines == ["call", "line", "return"]
    table["w1"] = 2
    torch.testing.assert_close(jitted(X), X + 2)
    assert sys.gettrace() is None


def test_another_thread_may_run_the_same_code_during_a_trace():
    table, done = {"w1": 1}, threading.Event()

    def total():
        return sum([table["w1"] for _ in range(2000)])

    def disturb():
        while not done.is_set():
            total()

    jitted = jit(lambda x: x + total())
    (thread := threading.Thread(target=disturb)).start()
    try:
        for table["w1"] in (1, 1, 2):
            torch.testing.assert_close(jitted(X), X + total())
    finally:
        done.set()
        thread.join()
    assert tgrad.stats(jitted).compiled_calls >= 2


# A fuzzer: random programs read random state, which then changes at random. A guard that hits must be right.

PRELUDE = """
import copy, functools, operator
def same(value): return value
def spread(*args, **kwargs): return [*args, *kwargs.values()][0]
def yields(value): yield value
def item(container, key): return container[key]
def with_locals(value): return locals()["value"]
def boxed(value):
    box = Box()
    box.held = value
    return box.held
def attempt(read):
    try: return read()
    except (LookupError, AttributeError, TypeError, ValueError): return -1
def matched(value):
    match value:
        case {"a": found} | [found, *_] | Box(a=found): return found
def freeze(value):
    if isinstance(value, dict): return [(key, freeze(each)) for key, each in value.items()]
    if isinstance(value, list | tuple | deque): return [freeze(each) for each in value]
    return sorted(value) if isinstance(value, set) else value if isinstance(value, int | str) else type(value).__name__
"""
DETOURS = (
    *("same(@)", "same(value=@)", "spread(@)", "spread(k=@)", "spread(*[@])", "next(yields(@))", "with_locals(@)"),
    *("boxed(@)", "[@][0]", "(0, @)[1]", "{'k': @}['k']", "(@ or 0)", "(0 or @)", "(@ if ONE else 0)", "copy.copy(@)"),
    *(
        "(lambda v: lambda: v)(@)()",
        "(lambda v=@: v)()",
        "(lambda vs: [v for v in vs])([@])[0]",
        "functools.partial(same, @)()",
    ),
    *("{}.get(0, @)", "max([@])", "Box(held=@).held", "(lambda v: (w := v) and w)(@)", "matched(@)"),
    "(lambda v: (lambda: v).__closure__[0].cell_contents)(@)",
)
ITEM_READS = (
    *("@[#]", "@[#]", "@[same(#)]", "@[[#][0]]", "item(@, #)", "@.__getitem__(#)", "operator.getitem(@, #)"),
    *("@.get(#)", "same(@.get)(#, 0)", "dict(@)[#]", "[*@][0]", "@[1:][0]", "@[-ONE]", "dict.get(@, #)"),
)
ATTRIBUTE_READS = (
    *("@.$", "@.$", "@.$", "getattr(@, #)", "getattr(@, #, 0)", "getattr(@, [#][0])", "vars(@)[#]", "@.__dict__[#]"),
    *("@.__dict__.get(#)", "object.__getattribute__(@, #)", "operator.attrgetter(#)(@)", "type(@).$", "@.alias"),
)
ENDINGS = (
    "@",
    "@",
    "freeze(@)",
    "len(@)",
    "not @",
    "'a' in @",
    "1 in @",
    "hasattr(@, 'a')",
    "@ == [1, 2]",
    "@ is None",
)
KEYS = ("a", "b", "table")


class Proxy(Box):
    def __getattribute__(self, name):
        return super().__getattribute__("a" if name == "b" else name)


class Defaulting(Box):
    def __getattr__(self, name):
        if name not in KEYS:
            raise AttributeError(name)
        return 7


def random_state(rng, depth, mutable):
    if depth == 0:
        return rng.choice([rng.randrange(3), {"a"}, 1])
    children = [random_state(rng, depth - 1, mutable) for _ in KEYS]
    named = {key: child for key, child in zip(KEYS, children, strict=True) if rng.random() < 0.8}
    module = nn.Module()
    vars(module).update(named)
    inheriting = type("Inheriting", (Box,), named)()
    choices = [children, tuple(children), collections.deque(children), named, collections.OrderedDict(named), module]
    choices += [inheriting, *(kind(**named) for kind in (Box, Proxy, Defaulting, types.SimpleNamespace))]
    state = rng.choice([*choices, *mutable[-1:]])
    mutable += [state, type(state)] if state is inheriting else [state]
    return state


def random_read(rng, source, state):
    for _ in range(rng.randrange(1, 4)):
        if rng.random() < 0.35:
            source = rng.choice(DETOURS).replace("@", source)
        if isinstance(state, list | tuple | collections.deque):
            key, template = rng.randrange(3), rng.choice(ITEM_READS)
            state = state[key]
        else:
            key, is_dict = rng.choice(KEYS), isinstance(state, dict)
            template = rng.choice(ITEM_READS if is_dict else ATTRIBUTE_READS)
            state = state.get(key) if is_dict else getattr(state, key, None)
        source = template.replace("#", repr(key)).replace("$", str(key)).replace("@", source)
    return f"attempt(lambda: freeze({rng.choice(ENDINGS).replace('@', source)}))"


def random_change(rng, target):
    """Changes the target, and returns a function that undoes that."""
    key, value = rng.choice(KEYS), rng.choice([5, [], {"a": 6}])
    if isinstance(target, list | collections.deque):
        target.insert(at := rng.randrange(len(target) + 1), value)
        return lambda: operator.delitem(target, at)
    if isinstance(target, tuple):
        return lambda: None
    if isinstance(target, type):
        old = vars(target).get(key)
        setattr(target, key, value)
        return lambda: delattr(target, key) if old is None else setattr(target, key, old)
    table = target if isinstance(target, dict) else vars(target)
    before = dict(table)
    table[key] = value
    if rng.random() < 0.3:
        del table[key]
    return lambda: (table.clear(), table.update(before))


def stale_read(seed):
    """A program whose guard hits after its result has changed, if the seed gives one."""
    rng, mutable = random.Random(seed), []
    state = random_state(rng, 3, mutable)
    root = rng.choice(["GLOBAL", "cell", "argument"])
    source = ", ".join(random_read(rng, root, state) for _ in range(2))
    scope = {"Box": Box, "deque": collections.deque, "ONE": 1, "GLOBAL": state}
    exec(compile(f"{PRELUDE}\nmake = lambda cell: lambda argument: [{source}]", "fuzzed.py", "exec"), scope)
    fn, args = scope["make"](state), (state if root == "argument" else None,)
    expected = fn(*args)
    watcher = Watcher(fn, args, {})
    with watcher.watching():
        fn(*args)
    assert watcher.problem is None and watcher.side_effect() is None, source
    guard = watcher.guard([])
    assert guard.check(fn, args, {}) == (), source
    for target in mutable * 4:
        undo = random_change(rng, target)
        if guard.check(fn, args, {}) is not None and fn(*args) != expected:
            return source
        undo()
    return None


@pytest.mark.parametrize("shows_instructions", [True, False])
def test_random_reads_never_leave_a_guard_stale(shows_instructions):
    Hooks.is_unreliable = not shows_instructions
    assert not {seed: source for seed in range(150) if (source := stale_read(seed))}


@pytest.mark.parametrize("detour", [each for each in DETOURS if each not in ("copy.copy(@)", "matched(@)")])
def test_a_change_to_a_container_is_noticed_by_any_route(detour):
    scope = {"Box": Box, "ONE": 1, "box": Box(log=[1, 2])}
    exec(
        compile(f"{PRELUDE}\nfn = lambda: (box.log[0], {detour.replace('@', 'box.log')}.append(3))", "f", "exec"), scope
    )
    watcher = Watcher(scope["fn"], (), {})
    with watcher.watching():
        scope["fn"]()
    assert watcher.side_effect().cause == "it changes `box.log`"
