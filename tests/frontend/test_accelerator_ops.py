"""Library ops that exist only on accelerators. CPU kernels with the same contracts, and meta tensors, stand in."""

import pytest
import torch
import torch.nn.functional as F

import tgrad
from tests.spying import library_calls
from tests.support import assert_like_eager, gradients, leaf
from tgrad.frontend.guards.builtin_calls import BuiltinCalls
from tgrad.frontend.undo import Undo

aten = torch.ops.aten


@pytest.fixture
def on_cpu():
    """Registers a function as the CPU kernel of the ATen op that it is named after."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda kernel: library.impl(kernel.__name__, kernel, "CPU")


@pytest.fixture
def library():
    with torch.library._scoped_library("accelerator", "DEF") as library:
        yield library


def attention(q, k, v, bias=0):
    return (q @ k.mT + bias).softmax(-1) @ v


def attention_gradients(g, q, k, v, bias=0):
    weights = (q @ k.mT + bias).softmax(-1)
    scores = aten._softmax_backward_data(g @ v.mT, weights, -1, q.dtype)
    return scores @ k, scores.mT @ q, weights.mT @ g, scores


def test_flash_attentions_uint64_state_reaches_its_backward_op(on_cpu, backend):
    @on_cpu
    def _scaled_dot_product_flash_attention(q, k, v, *_, **__):
        state, unused = torch.tensor([5, 2**63], dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
        return attention(q, k, v), q.sum(-1), None, None, 4, 4, state, unused, q.new_empty(0)

    @on_cpu
    def _scaled_dot_product_flash_attention_backward(g, q, k, v, *rest, **_):
        assert rest[-2].tolist() == [5, 2**63]
        return attention_gradients(g, q, k, v)[:3]

    def fn(q, k, v):
        return aten._scaled_dot_product_flash_attention(q * 2, k, v)[0].sin()

    inputs = [leaf(1, 2, 4, 8) for _ in range(3)]
    assert_like_eager(fn, inputs, backend)
    assert "_scaled_dot_product_flash_attention_backward" in library_calls(fn, inputs)


@pytest.mark.parametrize("kind", ["flash", "efficient"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_in_half_precision_is_planned_for_a_gpu(kind, dropout):
    op, options = getattr(aten, f"_scaled_dot_product_{kind}_attention"), (None, True) * (kind == "efficient")

    def fn(q):
        return op(q * 2, q, q, *options, dropout)[0].sin()

    q = torch.empty(2, 4, 77, 64, dtype=torch.float16, device="meta", requires_grad=True)
    assert {kernel.phase for kernel in tgrad.explain(fn, (q,), target="sm_80").kernels} == {"forward", "backward"}
    assert f"_scaled_dot_product_{kind}_attention_backward" in library_calls(fn, (q,), "meta")


@pytest.mark.parametrize("dtype", [torch.uint64, torch.uint16, torch.float8_e4m3fn], ids=str)
def test_values_of_any_dtype_pass_between_library_calls(dtype, backend):
    assert_like_eager(lambda x: x.abs().to(dtype).t()[1:].float() + 1, (torch.randn(3, 4) * 9,), backend)


def test_a_gradient_through_such_a_dtype_runs_eagerly():
    with pytest.warns(tgrad.EagerFallbackWarning, match="float8_e4m3fn"):
        tgrad.jit(lambda x: x.to(torch.float8_e4m3fn).float())(leaf(3))


@pytest.mark.parametrize("mask", ["bool", "float", "learned", "constant"])
def test_an_attention_mask_keeps_its_padded_rows_and_is_not_copied_for_each_head(mask, on_cpu, backend):
    length, padded, seen = 13, 16, set()

    def note(bias):
        seen.add((bias.stride(), bias.data_ptr() % 16))

    @on_cpu
    def _scaled_dot_product_efficient_attention(q, k, v, bias, *_, **__):
        note(bias)
        return attention(q, k, v, bias), q.sum(-1), torch.tensor(0), torch.tensor(0)

    @on_cpu
    def _scaled_dot_product_efficient_attention_backward(g, q, k, v, bias, *_, **__):
        note(bias)
        return attention_gradients(g, q, k, v, bias)

    def fn(q, bias):
        if mask == "bool":
            bias = torch.where(bias > -1, 0.0, -torch.inf)
        elif mask == "constant":
            bias = torch.zeros_like(bias)
        bias = F.pad(bias, (0, padded - length))[..., :length].expand(2, 3, length, length)  # as eager's SDPA does
        return aten._scaled_dot_product_efficient_attention(q * 0.5, q, q, bias, True)[0]

    bias = torch.randn(2, 1, length, length, requires_grad=mask == "learned")
    assert_like_eager(fn, (leaf(2, 3, length, 4), bias), backend, rtol=1e-4, atol=1e-4)
    assert seen == {((length * padded, 0, padded, 1), 0)}


OPERANDS = {
    "gaps": lambda x: x.sin()[:, :5],
    "padded input": lambda x: F.pad(x, (0, 1))[:, :7],
    "expanded": lambda x: x.sum(0).expand(3, 7),
    "expanded with gaps": lambda x: F.pad(x, (0, 1))[:, None, :7].expand(4, 2, 7),
    "copy of a slice": lambda x: x[1:].clone(),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_a_library_op_gets_eagers_strides_and_alignment(name, library, backend):
    seen = set()
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: seen.add((x.stride(), x.data_ptr() % 16)) or x * 2, "CPU")
    operand, twice = OPERANDS[name], torch.ops.accelerator.twice
    assert_like_eager(lambda x: twice(operand(x)), (torch.randn(4, 7),), backend)
    assert len(seen) == 1


def transfers(fn, *args):
    """The `non_blocking` of each copy between devices in a steady call."""
    jitted = tgrad.jit(fn, strict=True)
    jitted(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        assert jitted(*args).is_meta
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 2)
    return [event.concrete_inputs[5] for event in profile.events() if event.name == "aten::_to_copy"]


def test_a_zero_dimensional_cpu_tensor_is_passed_as_a_number():
    assert transfers(lambda x, rate: x * (rate + 1), torch.empty(3, device="meta"), torch.tensor(0.5)) == []


@pytest.mark.parametrize("non_blocking", [True, False])
def test_non_blocking_is_kept(non_blocking):
    x, batch = torch.empty(3, device="meta"), torch.ones(3)
    assert transfers(lambda x, batch: x + batch.to(x.device, non_blocking=non_blocking), x, batch) == [non_blocking]
    assert transfers(lambda x, batch: (x * 2).copy_(batch, non_blocking), x, batch) == [non_blocking]


def test_nothing_is_traced_during_graph_capture(monkeypatch):
    jitted = tgrad.jit(torch.sin, backend="interpreter")
    jitted(torch.ones(2))
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        jitted(torch.ones(2))
        with pytest.warns(tgrad.EagerFallbackWarning, match="call it once before the capture"):
            assert torch.equal(jitted(torch.ones(3)), torch.ones(3).sin())
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 2)
    jitted(torch.ones(3))
    assert tgrad.stats(jitted).compiled_calls == 3


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_any_accelerators_generator_is_taken_back(kind, monkeypatch):
    device, module = torch.device(kind, 0), getattr(torch, kind)
    states = {device: "before"}
    monkeypatch.setattr(module, "get_rng_state", states.get)
    monkeypatch.setattr(module, "set_rng_state", lambda state, device: states.update({device: state}))
    undo = Undo()
    for state in ("after one draw", "after two"):
        undo.before_draw([[3]], {"device": device})
        states[device] = state
    undo()
    assert states == {device: "before"}


class FakeCudnn:
    """One tanh layer that, like cuDNN, reads its weights from the flat buffer alone and uses up its reserve."""

    SIZE, SPARE = 3, 2

    def __init__(self, on_cpu):
        self.buffers, self.dropout_state = [], torch.zeros(8, dtype=torch.uint8)
        on_cpu(self._cudnn_rnn)
        on_cpu(self._cudnn_rnn_backward)

    def weights(self):
        flat = torch.randn(2 * self.SIZE**2 + self.SPARE)
        return [w.data.requires_grad_() for w in flat[: -self.SPARE].view(2, self.SIZE, self.SIZE)]

    def _cudnn_rnn(self, x, weights, count, flat, h, *_):
        self.buffers.append(flat.data_ptr())
        of_input, of_state = flat.view(2, self.SIZE, self.SIZE)
        y = (x @ of_input + h @ of_state).tanh()
        return y, y.clone(), x.new_empty(0), torch.ones(4, dtype=torch.uint8), flat

    def _cudnn_rnn_backward(self, x, weights, count, flat, h, c, y, g, g_h, *rest):
        reserve = rest[-2]
        assert reserve.all()
        reserve.zero_()
        of_input, of_state = flat.view(2, self.SIZE, self.SIZE)
        g = sum(each for each in (g, g_h) if each is not None) * (1 - y * y)
        return g @ of_input.T, g @ of_state.T, None, [x.T @ g, h.T @ g]

    def function(self, dropout):
        """What torch's C++ code does for `nn.RNN` on a GPU."""
        state, size = lambda: self.dropout_state, self.SIZE

        def rnn(x, *weights):
            flat = torch.empty(0).set_(weights[0].untyped_storage()).narrow(0, 0, 2 * size**2)
            options = (1, size, 0, 1, False, dropout, True, False, [], state())
            return aten._cudnn_rnn(x.sin(), weights, 2, flat, torch.ones_like(x), None, *options)[0] * 2

        return rnn


@pytest.fixture
def cudnn(on_cpu, monkeypatch):
    monkeypatch.setattr(BuiltinCalls, "on_call", lambda *_, **__: None)  # in C++, asking for a storage is no event
    return FakeCudnn(on_cpu)


def test_a_cudnn_rnn_compiles_and_runs_on_the_weights_own_buffer(cudnn, backend):
    rnn = cudnn.function(dropout=0.0)
    jitted = tgrad.jit(rnn, backend=backend, strict=True)
    for _ in range(2):
        inputs = [leaf(4, 3), *cudnn.weights()]
        got = jitted(*inputs)
        assert cudnn.buffers[-1] == inputs[1].data_ptr()
        expected = rnn(*inputs)
        for _ in range(2):
            found = [gradients(y, inputs, retain_graph=True) for y in (got, expected)]
            torch.testing.assert_close((got, found[0]), (expected, found[1]))
    apart = [x.detach().clone().requires_grad_() for x in inputs]
    torch.testing.assert_close(jitted(*apart), expected)
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).compiled_calls) == (1, 3)


def test_a_cudnn_rnn_with_dropout_runs_eagerly(cudnn):
    with pytest.warns(tgrad.EagerFallbackWarning, match="cuDNN RNN with dropout"):
        tgrad.jit(cudnn.function(dropout=0.5))(leaf(4, 3), *cudnn.weights())
