"""What autograd expects of a derivative besides its values. Each check yields what it finds wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad.tools.gradcheck.jacobians import Derivatives
from tgrad.tools.gradcheck.numerics import flat, one_hot, random_direction, shaped, size

_REPEATED_ROWS = 16


def _random_like(d: Derivatives, x: Tensor) -> Tensor:
    return shaped(random_direction(x, d.generator), x)


def repeatable(d: Derivatives, nondet_tol: float, *, fast: bool) -> Iterator[str]:
    for k in d.checked:
        y = d.outputs[k]
        rows = (one_hot(y, row) for row in range(0, size(y), -(-size(y) // _REPEATED_ROWS)))
        for weights in [random_direction(y, d.generator)] if fast else rows:
            first, second = d.pull(k, weights), d.pull(k, weights)
            for at in d.variables:
                if (change := float((first[at] - second[at]).nan_to_num(0).abs().max())) > nondet_tol:
                    yield (
                        f"backward is not reentrant: two runs from {d.names[k]} gave gradients for "
                        f"{d.subject.names[at]} that differ by {change:.3g}, more than nondet_tol={nondet_tol}"
                    )


def zero_cotangents(d: Derivatives, *, check_dtypes: bool) -> Iterator[str]:
    for k in d.checked:
        for at, g in zip(d.variables, d.backward(k, torch.zeros_like(d.outputs[k])), strict=True):
            name, dtype = d.subject.names[at], d.subject.values[at].dtype
            if g is not None and check_dtypes and g.dtype != dtype:
                yield f"the gradient for {name} has dtype {g.dtype}, not {dtype}"
            if g is not None and g.to_dense().any():
                yield f"backward is not multiplied by grad_output: zeros for {d.names[k]} gave {name} a gradient"


class _Undefined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        return None


def undefined_cotangents(d: Derivatives) -> Iterator[str]:
    """Eager is asked too, since only there does a custom Function ever see None."""
    subject = d.subject
    compiled, eager = (
        [y for y in outputs if y.requires_grad] for outputs in (d.outputs, subject.eager(subject.values))
    )
    cases = [(compiled, compiled), (eager, eager), *((eager, [y]) for y in eager if len(eager) > 1)]
    for outputs, undefined in cases:
        roots = [_Undefined.apply(y) if any(y is z for z in undefined) else y for y in outputs]
        zeros, edges = [torch.zeros_like(y) for y in roots], d.edges if outputs is compiled else d.fresh_edges()
        try:
            found = torch.autograd.grad(roots, edges, zeros, retain_graph=True, allow_unused=True)
        except (RuntimeError, TypeError, AttributeError) as error:
            yield f"backward must take an undefined cotangent for zeros, but raised {error!r} (check_undefined_grad)"
        else:
            if any(g is not None and g.to_dense().any() for g in found):
                yield "undefined cotangents gave a gradient that is neither undefined nor zero (check_undefined_grad)"


def undefined_tangents(d: Derivatives) -> Iterator[str]:
    for at in d.subject.replaceable:
        tangent = _random_like(d, d.subject.values[at])
        if not _agree(d, d.tangents(at, tangent, zeros=False), d.tangents(at, tangent)):
            yield f"forward mode from {d.subject.names[at]} tells undefined tangents from zeros (check_undefined_grad)"


def batched_cotangents(d: Derivatives) -> Iterator[str]:
    def gradients(k: int, cotangent: Tensor) -> list[Tensor]:
        return [g for g in d.backward(k, cotangent) if g is not None]

    for k in d.checked:
        yield from _batched(d, functools.partial(gradients, k), d.outputs[k], f"gradients of {d.names[k]}")


def batched_tangents(d: Derivatives) -> Iterator[str]:
    for at in d.subject.replaceable:
        what = f"forward-mode gradients from {d.subject.names[at]}"
        yield from _batched(d, functools.partial(d.tangents, at), d.subject.values[at], what)


def _batched(d: Derivatives, derive: Callable[[Tensor], list[Tensor]], like: Tensor, what: str) -> Iterator[str]:
    seeds = [_random_like(d, like) for _ in range(2)]
    expected = [torch.stack(pair) for pair in zip(*map(derive, seeds), strict=True)]
    try:
        if expected and not _agree(
            d, torch_private.autograd_vmap(lambda x: (*derive(x),))(torch.stack(seeds)), expected
        ):
            yield f"batched {what} differ from those taken one at a time"
    except RuntimeError as error:
        yield f"batched {what} cannot be computed: {error}"


def _agree(d: Derivatives, got: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    pairs = zip(got, expected, strict=True)
    return all(d.tolerance.loose.excess(flat(a), flat(b)).max() <= 1 for a, b in pairs if a.numel())
