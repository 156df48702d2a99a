"""The ops that autograd dispatches when a jitted function takes gradients itself.

Most are the derivative of the forward op's lowering, so the two cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tgrad import ir
from tgrad.frontend.lowerings import activations, indexing, losses, views
from tgrad.frontend.lowerings.derivatives import gradient_of
from tgrad.frontend.lowerings.moments import squared_deviations
from tgrad.frontend.lowerings.norms import batch_axes, per_channel
from tgrad.frontend.lowerings.reductions import count, mean_over
from tgrad.frontend.lowerings.registry import Scalars, Site, lowers, pointwise
from tgrad.frontend.schemas import aten
from tgrad.ir import Node, Scalar


def _backward_of(forward: Callable[..., Node]) -> Callable[..., Node]:
    """For an op that takes the cotangent and then the arguments of the forward op."""
    return lambda g, *args, **options: gradient_of(g, forward, *args, *options.values())


for _name in (
    "gelu",
    "silu",
    "mish",
    "softplus",
    "hardtanh",
    "hardsigmoid",
    "hardswish",
    "glu",
):
    pointwise(getattr(aten, f"{_name}_backward").default)(_backward_of(getattr(activations, _name)))
pointwise(aten.hardshrink_backward.default, rounded=Scalars.ALL)(_backward_of(activations.hardshrink))
pointwise(aten.softshrink_backward.default, rounded=Scalars.ALL)(_backward_of(activations.shrunk))
for _name in ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"):
    pointwise(getattr(aten, f"{_name}_backward").default)(_backward_of(getattr(losses, _name)))
lowers(aten.multi_margin_loss_backward.default)(_backward_of(losses.multi_margin_loss))


@pointwise(aten.tanh_backward.default)
def tanh_backward(g: Node, y: Node) -> Node:
    return g * (1 - y * y)


@pointwise(aten.sigmoid_backward.default)
def sigmoid_backward(g: Node, y: Node) -> Node:
    return g * (1 - y) * y


@lowers(aten.log_sigmoid_backward.default, on_empty=True)
def log_sigmoid_backward(g: Node, x: Node, buffer: Node) -> Node:
    return ir.widen(g) * ir.sigmoid(-ir.widen(x))


@pointwise(aten.threshold_backward.default, widen=False)
def threshold_backward(g: Node, x: Node, limit: Scalar) -> Node:
    return ir.where(activations.is_at_most(x, limit), 0, g)


@pointwise(aten.leaky_relu_backward.default)
def leaky_relu_backward(g: Node, x: Node, slope: Scalar, is_result: bool) -> Node:
    return ir.where(x > 0, g, g * slope)


@pointwise(aten._prelu_kernel_backward.default)
def prelu_backward(g: Node, x: Node, slope: Node) -> tuple[Node, Node]:
    return ir.where(x > 0, g, g * slope), ir.where(x > 0, 0, g * x)


@pointwise(aten.elu_backward.default)
def elu_backward(g: Node, alpha: float, scale: float, input_scale: float, is_result: bool, x: Node) -> Node:
    if is_result:
        return g * ir.where(x <= 0, (x + alpha * scale) * input_scale, scale)
    return gradient_of(g, activations.elu, x, alpha, scale, input_scale)


@lowers(aten.native_dropout_backward.default)
def dropout_backward(site: Site, g: Node, mask: Node, scale: float) -> Node:
    g = ir.widen(ir.cast(g, site.dtype))
    return g * ir.cast(mask, g.dtype) * scale


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(g: Node, x: Node, *args: Any) -> Node:
    return gradient_of(g, lambda *all_args: losses.nll_loss(*all_args)[0], ir.stop_gradient(x), *args[:-1])


def _transpose_of(linear: Callable[..., Node]) -> Callable[..., Node]:
    """For an op that takes the cotangent, the shape of the forward op's input, and then its other arguments."""

    def lower(g: Node, shape: Sequence[int], *args: Any) -> Node:
        return gradient_of(g, linear, ir.full_like(g, 0, shape), *args) if g.dtype.is_floating_point else NotImplemented

    return lower


lowers(aten.select_backward.default, linear=True)(_transpose_of(views.select))
lowers(aten.slice_backward.default, linear=True)(_transpose_of(views.slice_))
lowers(aten.diagonal_backward.default, linear=True)(_transpose_of(views.diagonal))
lowers(aten.unfold_backward.default, linear=True)(_transpose_of(views.unfold))


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(g: Node, index: Node, rows: int, padding: int, by_frequency: bool) -> Node:
    return gradient_of(g, indexing.embedding, ir.full_like(g, 0, (rows, g.shape[-1])), index, padding, by_frequency)


@ir.differentiated_by(lambda g, y, rstd, spread: (None, -0.5 * g * (y * y * y)))
def _following(rstd: Node, spread: Node) -> Node:
    """A saved `rsqrt(spread + eps)` comes as a constant. The next derivative needs to know what it depends on."""
    return rstd


def _standardised_again(x: Node, mean: Node | None, rstd: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    own_mean = mean_over(x, axes)
    rstd = ir.reshape(ir.cast(rstd, x.dtype), own_mean.shape)
    if mean is None:
        rstd = _following(rstd, mean_over(x * x, axes))
        return x * rstd, rstd
    rstd = _following(rstd, squared_deviations(x, own_mean, axes) / count(x, axes))
    return (x - ir.redirect(ir.reshape(ir.cast(mean, x.dtype), own_mean.shape), own_mean)) * rstd, rstd


def _norm_backward(
    g: Node, x: Node, mean: Node | None, rstd: Node, weight: Node | None, shape: Sequence[int], axes: Sequence[int]
) -> tuple[Node, Node, Node]:
    """Gradients for `x`, and for a weight and a bias of `shape`. Without `mean`, the norm does not centre."""
    g, x, axes = ir.reshape(ir.widen(g), x.shape), ir.widen(x), tuple(axes)
    y, rstd = _standardised_again(x, mean, rstd, axes)
    inner = g if weight is None else g * ir.reshape(ir.cast(weight, g.dtype), shape)
    across = inner - y * mean_over(inner * y, axes)
    repeats = [axis for axis, size in enumerate((1,) * (x.ndim - len(shape)) + tuple(shape)) if size == 1]
    gradient = (across if mean is None else across - mean_over(inner, axes)) * rstd
    return gradient, ir.reduce_sum(g * y, repeats), ir.reduce_sum(g, repeats)


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    g: Node, x: Node, shape: Sequence[int], mean: Node | None, rstd: Node, weight: Node | None, *_: object
) -> Sequence[Node]:
    return _norm_backward(g, x, mean, rstd, weight, shape, range(x.ndim - len(shape), x.ndim))


@lowers(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    g: Node, x: Node, shape: Sequence[int], rstd: Node, weight: Node | None, _: object
) -> Sequence[Node]:
    return layer_norm_backward(g, x, shape, None, rstd, weight)[:2]


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(g: Node, x: Node, mean: Node, rstd: Node, weight: Node | None, *sizes: Any) -> Sequence[Node]:
    batch, channels, pixels, groups, _ = sizes
    grouped = ir.reshape(x, (batch, groups, channels // groups, pixels))
    gradient, *others = _norm_backward(g, grouped, mean, rstd, weight, (groups, channels // groups, 1), (2, 3))
    return ir.reshape(gradient, x.shape), *(ir.reshape(each, (channels,)) for each in others)


def _batch_norm_backward(g: Node, x: Node, weight: Node | None, mean: Node, rstd: Node) -> Sequence[Node]:
    return _norm_backward(g, x, mean, rstd, weight, ir.resized((1,) * x.ndim, 1, x.shape[1]), batch_axes(x))


@lowers(aten.native_batch_norm_backward.default, aten.batch_norm_backward.default, on_empty=True)
def batch_norm_backward(g: Node, x: Node, weight: Node | None, *rest: Any) -> Any:
    running_mean, running_var, mean, rstd, training, eps, *_ = rest
    if not x.numel:
        return NotImplemented
    if training:
        return _batch_norm_backward(g, x, weight, mean, rstd)
    g, x = ir.widen(g), ir.widen(x)
    rstd = ir.rsqrt(per_channel(running_var, x) + eps)
    y = (x - per_channel(running_mean, x)) * rstd
    scale = rstd if weight is None else rstd * per_channel(weight, x)
    return g * scale, ir.reduce_sum(g * y, batch_axes(x)), ir.reduce_sum(g, batch_axes(x))


@lowers(aten.cudnn_batch_norm_backward.default, on_empty=True)
def cudnn_batch_norm_backward(x: Node, g: Node, weight: Node, *rest: Any) -> Sequence[Node]:
    _, _, mean, rstd, *_ = rest
    return _batch_norm_backward(g, x, weight, mean, rstd)
