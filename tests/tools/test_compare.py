"""`tgrad.compare` passes what is right, catches what is wrong, and leaves no mark."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad
from benchmarks.workloads import WORKLOADS
from tests.support import leaf, moved
from tgrad.runtime import interpreter


def compare(fn, inputs, **options):
    return tgrad.compare(fn, inputs, backend="interpreter", **options)


@pytest.fixture
def spoil(monkeypatch):
    """Makes the compiled program, and it alone, get one primitive wrong."""

    def spoil(name, change):
        def evaluate(node, *operands):
            value = interpreter.evaluate(node, *operands)
            return change(value.clone()) if node.op.name == name else value

        monkeypatch.setattr(interpreter.Interpreted.__init__, "__defaults__", (evaluate,))

    return spoil


def test_every_output_gradient_and_changed_input_has_a_row(backend, device):
    def fn(x, count, *, scale):
        count += 1
        return {"y": x.softmax(-1) * scale, "at": x.argmax(-1)}

    x, count, scale = moved((leaf(3, 5), torch.zeros(2), leaf(5)), device)
    result = tgrad.compare(tgrad.jit(fn, backend=backend), (x, count), kwargs={"scale": scale})
    names = {"output['y']", "output['at']", "gradient of x", "gradient of scale", "count afterwards"}
    assert result.ok and result and {row.name for row in result.rows} == names
    assert all(row.eager_error < 1e-6 and row.compiled_error < 1e-6 for row in result.rows)
    assert result.rows[0].eager_error > 0
    assert all(name in str(result) for name in names) and "matches eager" in str(result)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name):
    result = compare(*WORKLOADS[name](64))
    assert result.ok and not result.notes, result


def test_a_module_and_its_inputs_are_left_as_they_were(backend, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).to(device)
    source = leaf(6, 4)
    x = source.to(device).exp()
    model[0].weight.grad = torch.ones(4, 4, device=device)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = tgrad.compare(model, x, backend=backend)
    assert result.ok and any("running_var afterwards" in row.name for row in result.rows), result
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert model[0].weight.grad.eq(1).all() and model[0].bias.grad is None and source.grad is None
    x.sum().backward()  # its history is whole
    torch.testing.assert_close(source.grad, source.exp())


def test_a_captured_tensor_is_compared_and_given_back():
    weight = leaf(3)
    address = weight.data_ptr()
    result = compare(lambda x: (x * weight).sin(), torch.randn(3))
    assert [row.name for row in result.rows] == ["output", "gradient of weight"] and result.ok
    assert weight.dtype == torch.float32 and weight.data_ptr() == address


RANDOM = {
    "several": lambda x: F.dropout(x.sin(), 0.3) * torch.randn_like(x) + torch.rand(8),
    "fused dropout": lambda x: torch.native_dropout(x.sin(), 0.4, True)[0],
    "checkpoint": lambda x: checkpoint(lambda x: F.dropout(x.sin(), 0.5).cos(), x, use_reentrant=False),
    "library call": lambda x: F.dropout(x.sin(), 0.5)[torch.randperm(16)] * torch.rand(8),
    "rrelu": lambda x: F.rrelu(x.sin(), training=True),
}


@pytest.mark.parametrize("case", RANDOM)
def test_random_ops(case, spoil):
    x = leaf(16, 8)
    result = compare(RANDOM[case], x)
    assert result.ok and max(row.eager_error for row in result.rows) < 1e-6, result
    spoil("sin", lambda y: y * 1.01)
    assert not compare(RANDOM[case], x).ok


@pytest.mark.parametrize("wrong", [0.001, math.nan, math.inf])
def test_one_wrong_element_of_a_gradient_fails(wrong, spoil):
    spoil("cos", lambda y: y.index_put_((torch.tensor(7), torch.tensor(2)), torch.tensor(wrong), accumulate=True))
    result = compare(lambda x: x.sin().sum(), leaf(100, 50))
    assert not result.ok and not result and [row.ok for row in result.rows] == [True, False]
    assert "gradient of x: 1 of 5000 values differ; at [7, 2]" in str(result) and "FAIL" in result._repr_html_()


def test_integers_must_be_equal(spoil):
    assert compare(lambda x: x + x, torch.tensor([2**60])).ok
    spoil("add", lambda y: y + 1)
    assert not compare(lambda x: x + x, torch.tensor([2**60])).ok


def test_it_says_which_is_closer():
    result = compare(lambda x: ((x + 1) * (x - 1)).tanh() * x.exp(), leaf(1000, dtype=torch.bfloat16))
    assert result.ok and result.rows[1].closer == "compiled"


def test_nans_unused_inputs_and_vanishing_gradients_pass():
    result = compare(lambda x, unused: x.log() + unused.detach(), (leaf(20), leaf(20)))
    assert result.ok and result.rows[-1].type == "None"
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double()  # the first bias has no effect
    assert compare(model, leaf(50, 4, dtype=torch.float64)).ok


def test_without_a_float64_reference():
    def fn(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return x.sin()

    result = compare(fn, leaf(3))
    assert result.ok and result.rows[0].eager_error is None and "no float64 reference: float32 only" in str(result)


def test_bad_input():
    with pytest.raises(tgrad.NotCompilable, match="numpy"):
        compare(lambda x: x * x.numpy().sum(), torch.ones(2))
    with pytest.raises(ValueError, match="meta tensors"):
        compare(torch.sin, torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match="unknown backend"):
        tgrad.compare(torch.sin, torch.ones(2), backend="gpu")
    with pytest.raises(TypeError, match="module instance"):
        compare(nn.ReLU, torch.ones(2))
