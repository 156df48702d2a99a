"""Variances and standard deviations."""

from __future__ import annotations

import math

from tgrad import ir
from tgrad.frontend.lowerings.reductions import Dims, count, mean_over
from tgrad.frontend.lowerings.registry import axes_of, lowers, precise_dtype
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar


def _corrected_moments(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """The mean and the sum of squares about it. What the deviations add up to is the first mean's rounding error.

    Taking that out gives a constant row its own value and a variance of exactly zero, as in eager.
    """
    rough = mean_over(x, axes)
    squares, drift = ir.reduce_sum((x - rough) * (x - rough), axes), ir.reduce_sum(x - rough, axes)
    is_finite, error = squares < math.inf, drift / count(x, axes)
    corrected = ir.maximum(squares - drift * error, 0)
    return ir.where(is_finite, rough + error, rough), ir.where(is_finite, corrected, squares)


@ir.differentiated_by(lambda g, y, x, axes: ir.broadcast(g / count(x, axes), x.shape))
def centre(x: Node, axes: tuple[int, ...]) -> Node:
    """The mean, for taking deviations from."""
    return _corrected_moments(x, axes)[0]


def _spread_vjp(g: Node, y: Node, x: Node, mean: Node, axes: tuple[int, ...]) -> tuple[Node, None]:
    """Deviations sum to zero, so the mean gets no gradient, and a backward pass needs one round of sums, not two."""
    return 2 * g * (x - mean), None


@ir.differentiated_by(_spread_vjp)
def squared_deviations(x: Node, mean: Node, axes: tuple[int, ...]) -> Node:
    """The sum of squares about `mean`, which must be the mean of `x` over `axes`."""
    return _corrected_moments(x, axes)[1]


@lowers(aten.var_mean.correction, on_empty=True)
def var_mean(x: Node, dims: Dims = None, correction: Scalar | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    x, axes = ir.widen(x), axes_of(x, dims)
    freedom, mean = count(x, axes) - (1 if correction is None else correction), centre(x, tuple(axes))
    if freedom <= 0:
        return _undefined_variance(x, mean, tuple(axes)), mean
    return squared_deviations(x, mean, tuple(axes)) / freedom, mean


@ir.differentiated_by(lambda g, y, x, mean, axes: (g * (ir.absolute(x - mean) * math.inf), None))
def _undefined_variance(x: Node, mean: Node, axes: tuple[int, ...]) -> Node:
    return squared_deviations(x, mean, axes) / 0


@ir.differentiated_by(lambda g, y, x: ir.where(ir.eq(y, 0), 0, g / (2 * y)))
def root_flat_at_zero(x: Node) -> Node:
    return ir.sqrt(x)


@lowers(aten.std_mean.correction, on_empty=True)
def std_mean(x: Node, dims: Dims = None, correction: Scalar | None = None, keepdim: bool = False) -> tuple[Node, Node]:
    # The variance of a float32 tensor may be beyond float32's range when its root is not.
    variance, mean = var_mean(ir.cast(x, precise_dtype(x.dtype, x.device)), dims, correction)
    return root_flat_at_zero(variance), mean


lowers(aten.var.correction, on_empty=True)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers(aten.std.correction, on_empty=True)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])
