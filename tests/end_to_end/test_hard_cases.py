"""Every hard case gives eager's results on every back end."""

import functools
import warnings

import pytest
import torch

import tgrad
from tests.hard_cases import CASES

PARTLY_EAGER = {
    "forward_mode_tangent_survives",
    "hook_and_retain_grad_on_intermediate",
    "inputs_overlap_only_on_the_second_call",
    "in_place_on_a_view_of_a_tracked_input",
    "python_random_advances",
    "module_hooks_added_after_first_call",
}
STATED_LIMIT = "gradient_of_one_output_by_another"


@pytest.mark.parametrize("name", [name for name in CASES if name != STATED_LIMIT])
def test_like_eager(name, backend):
    expected = CASES[name](lambda fn: fn)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=tgrad.EagerFallbackWarning):
        got = CASES[name](functools.partial(tgrad.jit, backend=backend, strict=name not in PARTLY_EAGER))
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_the_gradient_of_one_output_by_another_is_an_error_and_never_a_wrong_number():
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        CASES[STATED_LIMIT](functools.partial(tgrad.jit, backend="interpreter", strict=True))
