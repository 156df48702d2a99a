"""Every hard case gives eager's results on every back end."""

import functools
import warnings

import pytest
import torch

import tgrad
from tests.hard_cases import CASES

PARTLY_EAGER = {
    "inputs_overlap_only_on_the_second_call",
    "in_place_on_a_view_of_a_tracked_input",
    "python_random_advances",
}


@pytest.mark.parametrize("name", CASES)
def test_like_eager(name, backend):
    expected = CASES[name](lambda fn: fn)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=tgrad.EagerFallbackWarning):
        got = CASES[name](functools.partial(tgrad.jit, backend=backend, strict=name not in PARTLY_EAGER))
    torch.testing.assert_close(got, expected, equal_nan=True)
