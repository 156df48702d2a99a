"""Ops and derivative formulas that read or write tensors without the dispatcher, or without saying so."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import tgrad
from tests.spying import library_calls
from tests.support import gradients, leaf
from tgrad.frontend.formulas import record_formula
from tgrad.frontend.library import routine_for


def packed_squares(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True).data.square()


def test_a_formula_that_reads_its_operands_serves_no_other_call_or_function(backend):
    first, second = (tgrad.jit(packed_squares, backend=backend, strict=True) for _ in range(2))
    for jitted, lengths in ((first, [5, 4, 1]), (first, [5, 3, 2]), (second, [5, 3, 2])):
        x, lengths = leaf(3, 5, 2), torch.tensor(lengths)
        torch.testing.assert_close(gradients(jitted(x, lengths), x), gradients(packed_squares(x, lengths), x))
    assert (tgrad.stats(first).traces, tgrad.stats(first).compiled_calls) == (1, 2)


def test_a_formula_that_only_passes_indices_on_is_still_recorded():
    calls = library_calls(lambda x: x.sort().values + F.max_pool3d(x[None, None], 1)[0, 0], (leaf(3, 5),))
    assert "sort" in calls and not any(name.endswith("_vjp") for name in calls)


def test_an_inner_gradient_by_such_a_formula_runs_eagerly():
    def fn(x, lengths):
        return torch.autograd.grad(packed_squares(x, lengths).sum(), x)[0]

    jitted, x = tgrad.jit(fn, backend="interpreter"), leaf(3, 5, 2)
    with pytest.warns(tgrad.EagerFallbackWarning, match="reads a tensor in C"):
        for lengths in map(torch.tensor, ([5, 4, 1], [5, 3, 2])):
            torch.testing.assert_close(jitted(x, lengths), fn(x, lengths))


def test_recording_a_formula_draws_nothing_from_a_given_generator():
    op, generator = torch.ops.aten._standard_gamma.default, torch.Generator()
    args = (torch.ones(7), generator)
    routine, _, _ = routine_for(op, args, {}, op(*args), None)
    before = generator.get_state()
    assert record_formula(routine, (True,), (True,)) is not None
    assert torch.equal(generator.get_state(), before)


COMPOSITES = {
    "tensor_split": lambda x, sizes: torch.ops.aten.tensor_split.tensor_indices_or_sections(x, sizes),
    "_pad_packed_sequence": lambda x, sizes: torch.ops.aten._pad_packed_sequence.default(x, sizes, False, 0.0, 3),
    "_pack_padded_sequence_backward": lambda x, sizes: torch.ops.aten._pack_padded_sequence_backward(
        x, [3, 3, 2], sizes, False
    ),
    "choose_qparams_optimized": lambda x, _: torch.choose_qparams_optimized(x.flatten(), 12, 20, 0.1, 4),
    "_saturate_weight_to_fp16": lambda x, _: torch._saturate_weight_to_fp16(x * 1e6),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_op_that_reads_memory_itself_runs_eagerly(name):
    fn = COMPOSITES[name]
    jitted = tgrad.jit(fn, backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning, match=f"it calls {name}"):
        for sizes in map(torch.tensor, ([3, 2, 1], [3, 2, 1], [2, 2, 2])):
            x = torch.randn(6, 2)
            torch.testing.assert_close(jitted(x, sizes), fn(x, sizes))


class UpdatesStatistics(nn.BatchNorm1d):
    def forward(self, x):
        return torch.batch_norm_update_stats(x, self.running_mean, self.running_var, 0.1)[0]


class Renormalises(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(1))


class ObservesRange(nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in {"low": torch.inf, "high": -torch.inf, "scale": 1.0}.items():
            self.register_buffer(name, torch.tensor([value]))
        self.register_buffer("zero", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("on", torch.ones(1, dtype=torch.int64))

    def forward(self, x):
        state = (self.low, self.high, self.scale, self.zero)
        return torch.fused_moving_avg_obs_fake_quant(x, self.on, self.on, *state, 0.1, 0, 255, -1)


class ClampsThroughData(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


WRITERS = {
    "batch_norm_update_stats": lambda: UpdatesStatistics(3),
    "instance norm": lambda: nn.Sequential(nn.Unflatten(0, (1, 4)), nn.InstanceNorm1d(4, track_running_stats=True)),
    "embedding with max_norm": lambda: Renormalises(3, 5, max_norm=0.5),
    "fused observer": ObservesRange,
    ".data": lambda: ClampsThroughData(3, 3),
}


@pytest.mark.parametrize("name", WRITERS)
def test_state_is_written_once_a_call_and_versions_move_only_where_eagers_do(name):
    theirs = WRITERS[name]()
    ours = tgrad.jit(copy.deepcopy(theirs), backend="interpreter", strict=True)
    states = [[*module.parameters(), *module.buffers()] for module in (ours, theirs)]
    before = [[x._version for x in state] for state in states]
    for _ in range(3):
        x = torch.randn(4, 3)
        torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(*states)
    moved = [[x._version > old for x, old in zip(*pair, strict=True)] for pair in zip(states, before, strict=True)]
    assert moved[0] == moved[1] and tgrad.stats(ours).compiled_calls == 3


@pytest.fixture
def library():
    with torch.library._scoped_library("unseen", "DEF") as library:
        yield library


def test_a_custom_op_that_writes_without_saying_so_runs_eagerly(library):
    library.define("counted(Tensor x, Tensor count) -> Tensor")
    library.impl("counted", lambda x, count: x * count.add_(1), "CPU")
    jitted, count = tgrad.jit(lambda x, count: torch.ops.unseen.counted(x, count) + count), torch.zeros(())
    with pytest.warns(tgrad.EagerFallbackWarning, match="writes to one of its arguments without saying so"):
        assert [jitted(torch.ones(()), count).item() for _ in range(3)] == [2, 4, 6]


def test_a_custom_op_that_declares_its_write_bumps_the_version():
    @torch.library.custom_op("unseen_declared::bump", mutates_args=["count"])
    def bump(count: torch.Tensor) -> None:
        count.add_(1)

    op, count = torch.ops.unseen_declared.bump, torch.zeros(2)
    jitted = tgrad.jit(lambda count: op(count), backend="interpreter", strict=True)
    jitted(count)
    version = count._version
    jitted(count)
    assert count.tolist() == [2, 2] and count._version > version


def test_a_number_that_a_custom_op_returns_beside_a_tensor_is_checked(library):
    library.define("positive(Tensor x) -> (Tensor, int)")
    library.impl("positive", lambda x: (x.relu(), int((x > 0).sum())), "CPU")

    positive = torch.ops.unseen.positive

    def fn(x):
        y, count = positive(x)
        return y / count

    jitted = tgrad.jit(fn, backend="interpreter", strict=True)
    for x in (torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])):
        assert torch.equal(jitted(x), fn(x))
    assert tgrad.stats(jitted).compiled_calls == 2


@pytest.mark.parametrize(("written", "read"), [(0, 0), (0, 2), (2, 0)])
def test_inputs_over_the_same_addresses_run_eagerly(written, read):
    def fn(a, b):
        a.add_(1)
        return b * 2

    def arguments(written, read):
        memory = np.zeros(6, np.float32)
        return [torch.from_numpy(memory[start : start + 3]) for start in (written, read)]

    jitted = tgrad.jit(fn, backend="interpreter")
    assert jitted(*arguments(0, 3)).tolist() == [0, 0, 0] and tgrad.stats(jitted).compiled_calls == 1
    with pytest.warns(tgrad.EagerFallbackWarning, match="shares memory"):
        assert torch.equal(jitted(*arguments(written, read)), fn(*arguments(written, read)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int16, torch.bool], ids=str)
def test_empty_tensors_are_filled_as_in_eager_in_deterministic_mode(dtype, backend):
    def fn(x):
        partly = x.new_empty(2, 3)
        partly[0] = x
        return torch.empty_like(x), partly

    jitted, x = tgrad.jit(fn, backend=backend, strict=True), torch.zeros(3, dtype=dtype)
    jitted(x)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close([jitted(x), jitted(x)], [fn(x)] * 2, equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert tgrad.stats(jitted).compiled_calls == 3
