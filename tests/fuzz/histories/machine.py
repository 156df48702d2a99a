"""Takes both worlds through one history, and compares them after each step."""

import collections
import contextlib
import pprint
import time
import warnings
from unittest import mock

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import tgrad
from tests.fuzz.generator import seeded
from tests.fuzz.histories.world import ACTIONS, ATTRIBUTES, OPTIMIZERS, World
from tests.stepping import thread_state
from tgrad import policy
from tgrad.ir.strides import span
from tgrad.runtime import trace_cache

BATCH = 20  # histories from one seed


class Mismatch(AssertionError):
    """`history` is what `replay` takes."""

    history = ()


def flattened(value, path=""):
    if isinstance(value, dict | list | tuple):
        yield path, f"{type(value).__name__} of {len(value)}"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(item, f"{path}[{key!r}]")
    else:
        yield path, value


def described(value):
    """Each leaf, and for a tensor its flags and the first other one that it shares memory with."""
    extents, found = {}, {}
    for path, x in flattened(value):
        if isinstance(x, torch.Tensor):
            x = torch._C._functorch.unwrap_if_dead(x)  # a table that was first made under a transform
            start, end = extents[path] = x.data_ptr(), x.data_ptr() + span(x.shape, x.stride()) * x.itemsize
            owner = next((other for other, (low, high) in extents.items() if low < end and start < high), path)
            found[f"{path} is"] = (
                f"{x.dtype} {list(x.shape)}, requires_grad={x.requires_grad}, in the memory of {owner}"
            )
        found[path] = x
    return found


def compare(got, expected, tolerance):
    got, expected = described(got), described(expected)
    for path, y in expected.items():
        x = got.get(path, "missing")
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            scale = 1 + float(y.detach().nan_to_num(0, 0, 0).abs().max())
            is_same = torch.allclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            is_same = type(x) is type(y) and x == y
        if not is_same:
            raise Mismatch(f"{path}: {x}, where eager has {y}")


class Twins:
    def __init__(self, backend="interpreter", kept_traces=256, **start):
        self.history, self.jitted = [{"backend": backend, "kept_traces": kept_traces, **start}], []

        def jit(fn):
            self.jitted.append(tgrad.jit(fn, backend=backend))
            return self.jitted[-1]

        self._worlds, self._tolerance = (World(jit, **start), World(lambda fn: fn, **start)), 1e-7

    def do(self, name, arguments):
        self.history.append((name, arguments))
        self._tolerance = 5e-3 if arguments.get("dtype") == "float32" else self._tolerance
        try:
            with mock.patch.object(trace_cache, "KEPT_TRACES", self.history[0]["kept_traces"]):
                compare(*(self._outcome(world, name, arguments) for world in self._worlds), self._tolerance)
        except Exception as error:  # a state that cannot be compared is a finding too, and must not end a long run
            mismatch = Mismatch(error if isinstance(error, Mismatch) else repr(error))
            mismatch.history = self.history
            raise mismatch from error

    @staticmethod
    def _outcome(world, name, arguments):
        before = thread_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = getattr(world, name)(**arguments)
            except Exception as error:
                result, world.pending = f"raises {type(error).__name__}: {str(error)[:40]}", []
        bugs = [str(warning.message) for warning in caught if "bug in tgrad" in str(warning.message)]
        # Both worlds run on one thread, so each answers for its own changes to it.
        left = {name: value for name, value in thread_state().items() if value != before[name]}
        error = result if isinstance(result, str) else None
        return {"bugs": "".join(bugs), "error": error, "left": repr(left), "result": result, "state": world.state()}


def replay(history):
    twins = Twins(**history[0])
    for name, arguments in history[1:]:
        twins.do(name, arguments)
    return twins


def shrunk(mismatch):
    """Without the steps and settings that it does not need."""
    for at in reversed(range(1, len(mismatch.history) - 1)):
        mismatch = _failure([*mismatch.history[:at], *mismatch.history[at + 1 :]]) or mismatch
    for setting in mismatch.history[0]["settings"]:
        start, *steps = mismatch.history
        mismatch = _failure([start | {"settings": [x for x in start["settings"] if x != setting]}, *steps]) or mismatch
    return mismatch


def _failure(history):
    try:
        replay(history)
    except Mismatch as mismatch:
        return mismatch
    return None


class History(RuleBasedStateMachine):
    def __init__(self, backend, device, totals):
        super().__init__()
        self._backend, self._device, self._totals, self.twins = backend, device, totals, None

    @initialize(
        style=st.sampled_from(["module", "function", "blocks"]),
        optimizer=st.sampled_from(list(OPTIMIZERS)),
        settings=st.lists(st.sampled_from(ATTRIBUTES), max_size=4),
        kept_traces=st.sampled_from([256, 256, 1, 2]),
    )
    def start(self, **start):
        self.twins = Twins(self._backend, device=self._device, **start)

    def teardown(self):
        if self.twins is not None:
            self._totals.update(histories=1, steps=len(self.twins.history) - 1)
            for stats in map(tgrad.stats, self.twins.jitted):
                self._totals.update(traces=stats.traces, compiled=stats.compiled_calls, eager=stats.eager_calls)


def _add_rule(name, copy, strategies):
    def step(self, **arguments):
        self.twins.do(name, arguments)

    step.__name__ = f"{name}_{copy}"
    setattr(History, step.__name__, rule(**strategies)(step))


for _name, (_times, _strategies) in ACTIONS.items():
    for _copy in range(_times):  # Hypothesis draws all rules equally often
        _add_rule(_name, _copy, _strategies)


def run(seed, histories, backend="interpreter", steps=14, device="cpu"):
    """Gives the totals, and the first Mismatch if there is one."""
    totals, found = collections.Counter(), []
    settings = hypothesis.settings(seeded(histories), derandomize=False, stateful_step_count=steps, print_blob=False)
    machine = hypothesis.seed(seed)(lambda: History(backend, device, totals))
    with _keeping(found):
        run_state_machine_as_test(machine, settings=hypothesis.settings(settings, report_multiple_bugs=False))
    return totals, found[0] if found else None


@contextlib.contextmanager
def _keeping(found):
    try:
        yield
    except Mismatch as mismatch:
        found.append(mismatch)
    except hypothesis.errors.Flaky as flaky:  # a process keeps some caches from one history to the next
        found += [error for error in getattr(flaky, "exceptions", ()) if isinstance(error, Mismatch)]
        if not found:
            raise


def batch(seed, options, deadline):
    """In a process of its own. Gives the totals, and a script for the mismatch if there is one."""
    if time.time() > deadline:
        return {}, None
    torch.set_num_threads(1)
    policy.DEFAULT = policy.Policy(verify=True)
    totals, mismatch = run(seed, BATCH, options.backend, options.steps, options.device)
    if mismatch is None:
        return totals, None
    mismatch = shrunk(mismatch)
    comment = "".join(f"# {line}\n" for line in f"seed {seed}: {mismatch}"[:1000].splitlines())
    history = pprint.pformat(mismatch.history, width=160, sort_dicts=False)
    return totals, f"{comment}from tests.fuzz.histories import replay\nreplay({history})\n"
