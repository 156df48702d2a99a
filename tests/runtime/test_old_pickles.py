"""What an earlier tgrad pickled still loads, and runs compiled."""

import pickle

import pytest
import torch
from torch import nn

import tgrad
from tests.pickles.models import OPTIONS, everything
from tests.support import ROOT
from tgrad._jit import jit_function_of
from tgrad.tools.calling import eagerly

LOADERS = {".pkl": pickle.load, ".pt": lambda file: torch.load(file, weights_only=False)}


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize("name", everything(lambda fn: fn))
def test_loads_whole(name, suffix):
    with (ROOT / "tests" / "pickles" / f"7c11bca{suffix}").open("rb") as file:
        loaded = LOADERS[suffix](file)[name]
    plain, x = everything(lambda fn: fn)[name], torch.randn(4, 3, requires_grad=True)
    with eagerly():
        expected = plain(x)
    before = tgrad.stats(loaded).compiled_calls
    got = loaded(x)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
    assert tgrad.stats(loaded).compiled_calls == before + 1
    options = jit_function_of(loaded[0] if name == "child" else loaded).options
    assert options._asdict() == {**OPTIONS, "dynamic": True, "memory_budget": None}
    if isinstance(plain, nn.Module):
        torch.testing.assert_close(loaded.state_dict(), plain.state_dict())
        assert len(list(loaded.parameters())) == len(list(plain.parameters()))  # tied weights stay tied
