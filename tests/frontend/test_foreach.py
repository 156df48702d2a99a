"""Foreach, fused and loss-scaling ops become ordinary IR."""

import math

import pytest
import torch

import tgrad
from tests.spying import library_calls
from tests.support import assert_like_eager, leaf, moved, tensors_of

UNARY = "abs ceil cos exp floor frac log neg reciprocal round rsqrt sigmoid sign sqrt tanh"
NUMBERS = [0.5, 2.0, 1.5]


def lists(count, dtype=torch.float32):
    return tuple([torch.rand(shape, dtype=dtype) + 0.5 for shape in ((3, 5), (7,), ())] for _ in range(count))


def every_overload(suffix, a, b, c, number):
    def op(name, *args, **kwargs):
        own = [x.clone() for x in a] if suffix else a
        return getattr(torch, f"_foreach_{name}{suffix}")(own, *args, **kwargs) or own

    results = [op(name) for name in UNARY.split()]
    for name in ("add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max"):
        results += [op(name, other) for other in (1.25, NUMBERS, b)]
    results += [op(name, number) for name in ("mul", "div")]
    results += [op("add", number, alpha=3), op("sub", b, alpha=0.25)]
    results += [op(name, b, c, value) for name in ("addcmul", "addcdiv") for value in (1, -0.5, NUMBERS)]
    return results + [op("lerp", b, weight) for weight in (0.75, NUMBERS, c)]


@pytest.mark.parametrize("suffix", ["", "_"])
def test_every_overload_is_lowered(suffix):
    args = (*lists(3), torch.tensor(0.7))
    assert_like_eager(lambda *args: every_overload(suffix, *args), args, "interpreter")
    assert not library_calls(lambda *args: every_overload(suffix, *args), args)


def test_gradients():
    def fn(a, b):
        return torch._foreach_norm(torch._foreach_addcmul(a, torch._foreach_pow(2.0, b), b, NUMBERS), 3)

    args = tuple([x.requires_grad_() for x in each] for each in lists(2, torch.float64))
    assert_like_eager(fn, args, "interpreter", order=2)
    assert not library_calls(fn, args)
    assert_like_eager(
        lambda x: torch._foreach_maximum([x], [x.round()]), (leaf(9).detach().round().requires_grad_(),), "c"
    )


def test_the_other_ops():
    def fn(a, b, c, scalars):
        results = [torch._foreach_norm(a, order, torch.float64) for order in (1, 2, math.inf)]
        results += [torch._foreach_max(a), torch._foreach_minimum(a, b), torch._foreach_addcdiv(a, b, c, scalars)]
        torch._foreach_addcmul_(a, b, c, scalars)
        torch._foreach_maximum_(a, 2.0)
        torch._foreach_copy_(b, a)
        torch._foreach_zero_(c)
        torch._foreach_mul_([a[1], a[1][2:]], 3)  # in order
        return results

    args = (*lists(3), torch.tensor(NUMBERS))
    assert_like_eager(fn, args, "c")
    assert not library_calls(fn, args)


def test_errors_are_those_of_eager():
    with pytest.raises(RuntimeError, match="same number of"):
        tgrad.jit(lambda a, b: torch._foreach_add(a, b[:2]), strict=True)(*lists(2))


def fused(name, params, grads, first, second, third, steps, lr, scale, found_inf):
    shared = {"lr": lr, "weight_decay": 0.1, "maximize": True, "grad_scale": scale, "found_inf": found_inf}
    if name == "sgd":
        options = {"momentum": 0.9, "dampening": 0.1, "nesterov": True, "is_first_step": False}
        torch._fused_sgd_(params, grads, first, **options, **shared)
    elif name == "adagrad":
        torch._fused_adagrad_(params, grads, first, steps, lr_decay=0.1, eps=1e-3, **shared)
    else:
        options = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "amsgrad": True}
        getattr(torch, f"_fused_{name}_")(params, grads, first, second, third, steps, **options, **shared)


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd", "adagrad"])
@pytest.mark.parametrize("found_inf", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_optimizers(name, found_inf, dtype):
    steps = [torch.tensor(float(n)) for n in (1, 2, 30)]
    args = (*lists(5, dtype), steps, torch.tensor(0.125), torch.tensor(4.0), torch.tensor(found_inf))
    assert_like_eager(lambda *args: fused(name, *args), args, "interpreter")
    assert not library_calls(lambda *args: fused(name, *args), args)


def test_loss_scaling(backend, device):
    def fn(grads, scale, tracker):
        found_inf = torch.zeros((), device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, scale.reciprocal())
        torch._amp_update_scale_(scale, tracker, found_inf, 2.0, 0.25, 2)
        return found_inf

    jitted = tgrad.jit(fn, backend=backend, strict=True)
    for value, scale, tracker in ((1, 8.0, 0), (1, 8.0, 1), (math.nan, 8.0, 1), (-math.inf, 8.0, 0), (1, 3e38, 1)):
        args = (*lists(1), torch.tensor(scale), torch.tensor(tracker, dtype=torch.int32))
        args[0][1][4] = value
        own, eager = moved(args, device), moved(args, device)
        torch.testing.assert_close((jitted(*own), own), (fn(*eager), eager), equal_nan=True)
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).eager_calls) == (1, 0)


@pytest.mark.filterwarnings("ignore::tgrad.EagerFallbackWarning")
@pytest.mark.parametrize("compiles", [True, False])
def test_versions_move_where_they_do_in_eager(compiles):
    def fn(a, b, c):
        if not compiles:
            a[0].numpy()
        torch._foreach_add_(a, 1)
        options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "is_first_step": False}
        torch._fused_sgd_(b, c, [], lr=0.1, maximize=False, **options)

    jitted, own, eager = tgrad.jit(fn, strict=compiles), lists(3), lists(3)
    for _ in range(3):
        jitted(*own)
        fn(*eager)
        assert [x._version for x in tensors_of(own)] == [x._version for x in tensors_of(eager)]
    assert tgrad.stats(jitted).compiled_calls == 3 * compiles


def test_numbers_that_change_cause_no_retrace():
    def fn(a, b, c, rate):
        torch._foreach_addcdiv_(a, b, c, [rate, 2.0, rate * rate])
        torch._foreach_add_(a, b, alpha=rate)
        torch._foreach_addcmul_(b, c, c, value=1 - rate)
        return torch._foreach_div(b, [rate] * 3)

    jitted, own = tgrad.jit(fn, strict=True), lists(3)
    eager = moved(own, "cpu")
    for rate in (0.5, 1.0, 0.25, 0.125, 3.0):
        torch.testing.assert_close((jitted(*own, rate), own), (fn(*eager, rate), eager))
    assert (tgrad.stats(jitted).traces, tgrad.stats(jitted).eager_calls) == (2, 0)
