"""A checkpoint's replay lines up with its forward pass, whichever way each of the two has to run."""

import contextlib
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tgrad
from tests.scenarios import assert_same_story, assert_same_story_eagerly, data, grad


def by_hooks(fn, *args):
    """A non-reentrant checkpoint as other libraries write it."""
    count, found, state = 0, [], torch.get_rng_state()

    def pack(_):
        nonlocal count
        count += 1
        return count - 1

    def unpack(position):
        if not found:
            keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: found.append(t.detach()), lambda _: None)
            with torch.random.fork_rng([]), torch.enable_grad(), keeping:
                torch.set_rng_state(state)
                fn(*args)
        return found[position]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return fn(*args)


def non_reentrant(fn, *args):
    return checkpoint(fn, *args, use_reentrant=False)


def reentrant(fn, *args):
    return checkpoint(fn, *args, use_reentrant=True)


def nested(fn, *args):
    return non_reentrant(lambda *args: non_reentrant(fn, *args).sinh().asinh(), *args)


def nested_in_reentrant(fn, *args):
    return reentrant(lambda *args: non_reentrant(fn, *args), *args)


every_checkpoint = pytest.mark.parametrize("wrap", [non_reentrant, reentrant, by_hooks, nested, nested_in_reentrant])


def strictly(fn):
    return tgrad.jit(fn, backend="interpreter", strict=True)


def with_lazy_table(jit, body):
    state = types.SimpleNamespace(table=None)

    def fn(x):
        if state.table is None:
            state.table = torch.ones(len(x), dtype=x.dtype)
        return body(x * state.table)

    return jit(fn)


def assert_masks_line_up(run):
    """`run` is linear and draws a mask, so at 1 it equals its own gradient."""
    x = torch.ones(200, dtype=torch.float64, requires_grad=True)
    y = run(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)
    assert 0 < y.count_nonzero() < len(y)


@every_checkpoint
def test_set_up_call_beside_compiled_calls_in_one_checkpoint(wrap):
    def story(jit):
        fn, x = with_lazy_table(jit, lambda x: x.sin().exp() + 3), data(6)
        for _ in range(2):
            wrap(lambda x: fn(fn(x).square()).cos(), x).sum().backward()
        return fn, x.grad

    jitted, got = story(strictly)
    torch.manual_seed(0)
    torch.testing.assert_close(got, story(lambda fn: fn)[1])
    assert tgrad.stats(jitted).compiled_calls >= 6


@every_checkpoint
def test_set_up_call_keeps_its_mask_and_those_of_the_jitted_functions_that_it_calls(wrap):
    inner = strictly(lambda x: F.dropout(x, 0.2))
    fn = with_lazy_table(strictly, lambda x: F.dropout(inner(x), 0.2))
    for _ in range(3):
        assert_masks_line_up(lambda x: wrap(fn, x))
    assert tgrad.stats(fn).compiled_calls >= 4


@contextlib.contextmanager
def logging_hook(module):
    seen = []
    with module.register_forward_hook(lambda _, args, output: seen.append(output.shape)):
        yield seen


def noisy_block():
    return nn.Sequential(nn.Dropout(0.1), nn.Identity(), nn.Dropout(0.1), nn.Dropout(0.1))


@every_checkpoint
@pytest.mark.parametrize("hooked", ["forward", "replay"])
@pytest.mark.filterwarnings("ignore:.*it changes `seen`")  # a nested checkpoint calls the hook a second time
def test_hook_that_only_one_pass_has(wrap, hooked):
    block = tgrad.jit(noisy_block(), backend="interpreter")
    assert_masks_line_up(lambda x: wrap(block, x))
    with contextlib.ExitStack() as stack:

        def run(x):
            with logging_hook(block[1]) if hooked == "forward" else contextlib.nullcontext():
                y = wrap(block, x)
            if hooked == "replay":
                seen.append(stack.enter_context(logging_hook(block[1])))
            return y

        seen = []
        assert_masks_line_up(run)
    assert all(seen) and tgrad.stats(block).compiled_calls >= 2 and tgrad.stats(block).eager_calls


@every_checkpoint
@pytest.mark.parametrize("counted", ["forward", "replay"])
def test_dispatch_mode_that_only_one_pass_has(wrap, counted):
    block = tgrad.jit(noisy_block(), backend="interpreter")
    assert_masks_line_up(lambda x: wrap(block, x))
    with pytest.warns(tgrad.EagerFallbackWarning, match="dispatch mode"), contextlib.ExitStack() as stack:

        def run(x):
            with FlopCounterMode(display=False) if counted == "forward" else contextlib.nullcontext():
                y = wrap(block, x)
            if counted == "replay":
                stack.enter_context(FlopCounterMode(display=False))
            return y

        assert_masks_line_up(run)


NOISES = {
    "dropouts": lambda x: F.dropout(F.dropout(F.dropout(x, 0.1), 0.1), 0.1),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "unused_draw": lambda x: (torch.rand(3), torch.randperm(5), F.dropout(x))[2],
    "library_draws": lambda x: F.dropout(x * torch.randperm(len(x)), 0.1) * torch.poisson(x.detach()) * torch.randn(1),
    "rrelu": lambda x: F.dropout(F.rrelu(-x, training=True)),
    "by_probabilities": lambda x: x * torch.bernoulli(x.detach() / 2),
}


@pytest.mark.parametrize("name", NOISES)
def test_replay_that_is_eager_only_with_grad_draws_what_the_kernels_drew(name, backend):
    def fn(x):
        if x.requires_grad:
            x.data_ptr()
        return NOISES[name](x)

    jitted = tgrad.jit(fn, backend=backend)
    with pytest.warns(tgrad.EagerFallbackWarning, match="data_ptr"):
        for _ in range(3):
            assert_masks_line_up(lambda x: reentrant(lambda x: jitted(x * 1), x))
    assert tgrad.stats(jitted).compiled_calls == 3


def test_second_pass_with_grad_from_a_restored_generator():
    fn, x = with_lazy_table(strictly, F.dropout), torch.ones(100, requires_grad=True)
    for _ in range(2):
        with torch.random.fork_rng([]), torch.no_grad():
            first = fn(x)
        assert torch.equal(fn(x), first)
    assert tgrad.stats(fn).compiled_calls == 2


@every_checkpoint
def test_same_seed_gives_the_same_mask_with_and_without_a_checkpoint(wrap):
    fn, x = strictly(F.dropout), torch.ones(100, requires_grad=True)
    plain = fn(x)
    torch.manual_seed(0)
    torch.testing.assert_close(wrap(fn, x), plain)


@pytest.mark.parametrize("wrap", [non_reentrant, by_hooks, nested])
def test_first_fallback_and_those_after_it(wrap):
    def story(jit):
        fn, x = jit(lambda x: x.exp().sin() * x.tolist()[0]), data(4)
        for _ in range(4):
            wrap(lambda x: fn(x).square(), x).sum().backward()
        return x.grad

    assert_same_story_eagerly(story, "tolist")


@pytest.mark.parametrize("wrap", [non_reentrant, by_hooks, nested])
def test_table_that_is_replaced_before_the_replay(wrap):
    def story(jit):
        state, x = types.SimpleNamespace(table=torch.arange(4.0)), data(4)
        fn = jit(lambda x: (x * state.table[: len(x)]).sin())
        y = wrap(lambda x: fn(x).square(), x)
        state.table = torch.arange(9.0)
        return grad(y, x)

    assert_same_story(story)


def test_replay_whose_argument_has_changed_its_strides_names_the_change():
    fn, step = strictly(torch.sin), [1]
    y = non_reentrant(lambda x: fn(x[:: step[0]][:2]), data(4))
    step[0] = 2
    with pytest.raises(RuntimeError, match=r"cannot replay `sin`, because .*stride\(\) changed"):
        y.sum().backward()


@every_checkpoint
def test_traces_that_miss_on_a_value_leave_the_generator_alone(wrap):
    fn = strictly(lambda x, gain: F.dropout(x) * gain.item())
    for gain in (1.0, 2.0, 1.0, 3.0, 2.0):
        assert_masks_line_up(lambda x, gain=gain: wrap(lambda x: fn(x, torch.tensor(gain)), x))
    assert tgrad.stats(fn).eager_calls == 0


class SetUpByData(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if not self.is_ready:
            with torch.no_grad():
                self.shift.copy_(-x.mean(0))
                self.is_ready.fill_(True)
        return (x + self.shift).sin()


class CountsAfterItsLastSave(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3).double()
        self.register_buffer("load", torch.zeros(3, dtype=torch.float64))

    def forward(self, x):
        shares = self.norm(x).softmax(-1)
        self.load += shares.detach().sum(0)
        return x + shares


@pytest.mark.parametrize(
    "make", [SetUpByData, CountsAfterItsLastSave, lambda: nn.BatchNorm1d(3, momentum=None).double()]
)
def test_blocks_that_write_to_their_own_state(make):
    def story(jit):
        block = make()
        jitted, found = jit(block), []
        for _ in range(3):
            x = data(5, 3)
            found.append(grad(non_reentrant(jitted, x), (x, *block.parameters())))
        return found, dict(block.named_buffers())

    assert_same_story(story)


def test_call_that_saves_nothing_in_the_forward_pass_alone():
    def story(jit):
        fn, tables = jit(lambda x: x.sin().exp()), []

        def block(x):
            if not tables:
                with torch.no_grad():
                    tables.append(fn(x))
            return fn(x * tables[0])

        x = data(4)
        return grad(non_reentrant(block, x), x)

    assert_same_story(story)


def test_checkpoints_inside_a_reentrant_one_keep_their_masks():
    inner = strictly(lambda x: non_reentrant(F.dropout, x * 1))
    for _ in range(2):
        assert_masks_line_up(lambda x: reentrant(inner, x))
    assert tgrad.stats(inner).compiled_calls == 4
    eager = tgrad.jit(lambda x: reentrant(F.dropout, x * 1), backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        for _ in range(3):
            assert_masks_line_up(lambda x: reentrant(eager, x))


def test_replay_updates_buffers_as_eagers_does():
    def story(jit):
        norm = nn.BatchNorm1d(3).double()
        block, x = jit(nn.Sequential(norm, nn.Tanh())), data(5, 3)
        for _ in range(2):
            non_reentrant(block, x).square().sum().backward()
        return x.grad, norm.running_mean, norm.num_batches_tracked

    assert_same_story(story)


def test_gradient_hook_added_between_the_passes():
    def story(jit):
        a, b = data(3), data(3)
        outputs = non_reentrant(jit(lambda a, b: (a.sin(), (a * b).cos())), a, b)
        b.register_hook(lambda g: g * 2)
        return grad(outputs, (a, b))

    assert_same_story(story)


@pytest.mark.parametrize("name", NOISES)
def test_inner_gradient_through_checkpointed_noise(name, backend):
    def fn(x):
        y = non_reentrant(lambda x: NOISES[name](x.sinh().asinh()), x * 1)
        return y, torch.autograd.grad(y.sum(), x, create_graph=True)[0], torch.rand_like(x), torch.rand_like(x)

    jitted = tgrad.jit(fn, backend=backend, strict=True)
    for _ in range(2):
        y, slope, *later = jitted(torch.ones(200, dtype=torch.float64, requires_grad=True))
        torch.testing.assert_close(slope, y)
        assert not torch.equal(*later)
    assert tgrad.stats(jitted).compiled_calls == 2
