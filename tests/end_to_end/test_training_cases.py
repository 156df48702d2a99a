"""Every case from training loops gives eager's results on every back end, compiled unless it is listed here."""

import dataclasses
import functools

import pytest
import torch

import tgrad
from tests import job_cases, silent_cases
from tgrad import policy

CASES = silent_cases.CASES | job_cases.CASES

WARN = {
    "reentrant_checkpoint_of_a_block_that_is_eager_only_with_grad": "in place, and with it its history",
    "tensor_from_a_deque_of_tensors": "builds a tensor from",
    "shared_value_without_a_lock": "cannot look inside",
    "fresh_generator_on_each_call": "Generator that it makes itself",
    "inputs_that_share_a_numpy_array": "shares memory with another",
    "cond_inside": "torch.cond",
}
NEVER_CALLED = {
    "torch_export_of_a_jitted_module",
    "shallow_copy_of_a_jitted_module",
    "deep_copy_keeps_an_assigned_forward",
}
SEEN_AT_BACKWARD_TIME = "reversal_strength_set_after_the_forward_pass"
HUGE = "clipped_logit_gradients_of_a_scaled_loss"


@pytest.mark.parametrize("name", [name for name in CASES if name != SEEN_AT_BACKWARD_TIME])
def test_like_eager(name, backend, monkeypatch):
    run = CASES[name]
    if name == HUGE and backend == "triton":  # its emulator would take minutes: shrink the logits and the chunks alike
        run = functools.partial(run, rows=64, classes=520)
        monkeypatch.setattr(policy, "DEFAULT", dataclasses.replace(policy.DEFAULT, chunk_bytes=64 << 10))
    expected, made = run(lambda fn: fn), []

    def jit(fn):
        made.append(tgrad.jit(fn, backend=backend, strict=name not in WARN))
        return made[-1]

    torch.manual_seed(0)
    if name in WARN:
        with pytest.warns(tgrad.EagerFallbackWarning) as warned:
            got = run(jit)
        assert any(WARN[name] in str(warning.message) for warning in warned), [str(w.message) for w in warned]
    else:
        got = run(jit)
        assert name in NEVER_CALLED or all(tgrad.stats(fn).compiled_calls for fn in made)
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_a_change_that_only_the_backward_pass_can_see_is_named(backend):
    with pytest.raises(RuntimeError, match=r"Reversed\.backward .* schedule\.strength changed from 1\.0 to 0\.25"):
        CASES[SEEN_AT_BACKWARD_TIME](functools.partial(tgrad.jit, backend=backend, strict=True))
