"""A function that catches an op's error takes the `except` branch on exactly the calls on which eager does."""

import contextlib

import pytest
import torch

import tgrad
from tests.spying import spy_on_calls

GOOD, BAD = torch.tensor([[2.0, 1.0], [1.0, 2.0]]), torch.tensor([[1.0, 2.0], [2.0, 1.0]])
AT, BEYOND = torch.tensor([0, 1]), torch.tensor([0, 7])


def cholesky_with_jitter(a):
    for jitter in (0.0, 10.0):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return torch.linalg.cholesky(a + jitter * torch.eye(2))


def inverse_or_zeros(a):
    try:
        return torch.linalg.inv(a)
    except RuntimeError:
        return a * 0


def rows_or_zeros(at):
    try:
        return GOOD[at]
    except IndexError:
        return GOOD * 0


def quotient_or_divisor(n):
    try:
        return 12 // n
    except RuntimeError:
        return n + 100


def only_tries_the_rows(at):
    try:
        GOOD[at]
    except IndexError:
        return at * 0
    return at + 1


def only_tries_a_library_call(counts):
    try:
        torch.bincount(counts)
    except RuntimeError:
        return counts * 0
    return counts + 1


def reads_the_message(a):
    try:
        return torch.linalg.cholesky(a)
    except RuntimeError as error:
        return a * (1 if "order 1" in str(error) else 2)


PROGRAMS = [
    (cholesky_with_jitter, GOOD, BAD),
    (inverse_or_zeros, GOOD, torch.ones(2, 2)),
    (rows_or_zeros, AT, BEYOND),
    (quotient_or_divisor, AT + 2, AT),
    (only_tries_the_rows, AT, BEYOND),
    (only_tries_a_library_call, AT, -AT),
    (reads_the_message, -GOOD, BAD),
]


@pytest.mark.parametrize("order", [1, -1], ids=["good first", "bad first"])
@pytest.mark.parametrize(("fn", "good", "bad"), PROGRAMS, ids=[fn.__name__ for fn, _, _ in PROGRAMS])
def test_each_call_takes_eagers_branch(fn, good, bad, order, backend):
    jitted = tgrad.jit(fn, backend=backend, strict=True)
    for x in [good, bad][::order] * 2:
        torch.testing.assert_close(jitted(x), fn(x))
    stats = tgrad.stats(jitted)
    assert (stats.traces, stats.compiled_calls, stats.eager_calls) == (2, 4, 0)


def test_an_error_that_is_not_caught_is_eagers_and_later_calls_stay_compiled():
    jitted = tgrad.jit(torch.linalg.cholesky, backend="interpreter", strict=True)
    jitted(GOOD)
    with pytest.raises(torch.linalg.LinAlgError, match="order 2"):
        jitted(BAD)
    torch.testing.assert_close(jitted(GOOD), torch.linalg.cholesky(GOOD))
    assert tgrad.stats(jitted).compiled_calls == 2


def test_an_error_that_shapes_cause_costs_later_calls_nothing():
    def flat(x):
        try:
            return x.t().view(-1) * 2
        except RuntimeError:
            return x.t().reshape(-1) * 2

    jitted = tgrad.jit(flat, backend="interpreter", strict=True)
    calls = spy_on_calls(jitted)
    assert torch.equal(jitted(BAD), flat(BAD))
    assert not calls and tgrad.stats(jitted).compiled_calls == 1


def test_an_error_from_an_op_that_writes_runs_eagerly():
    def marked(at):
        marks = torch.zeros(2)
        with contextlib.suppress(IndexError):
            marks[at] = 1
        return marks

    jitted = tgrad.jit(marked, backend="interpreter")
    with pytest.warns(tgrad.EagerFallbackWarning, match="catches an error from index_put_"):
        assert torch.equal(jitted(BEYOND), marked(BEYOND))
    assert jitted(AT).tolist() == [1, 1]
