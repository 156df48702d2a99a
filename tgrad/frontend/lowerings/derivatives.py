"""Ways to give a lowering its derivative, and to take the derivative of a lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.reverse import vjp
from tgrad.frontend.library import default_autograd
from tgrad.ir import Node, Operand
from tgrad.ir.size import concrete

Elementwise = Callable[..., Node]


def with_derivatives(*rules: Elementwise) -> Callable[[Elementwise], Elementwise]:
    """Gives an elementwise function one rule `(g, result, *operands)` for each of its leading operands.

    The function and its rules see nodes of one shape, where the caller may pass numbers and operands that broadcast.
    """

    def vjp_rule(g: Node, y: Node, *operands: Node) -> list[Node | None]:
        return [rules[at](g, y, *operands) if at < len(rules) and x.tracked else None for at, x in enumerate(operands)]

    def decorate(function: Elementwise) -> Elementwise:
        differentiated = ir.differentiated_by(vjp_rule)(function)

        def apply(*operands: Operand) -> Node:
            like = next(x for x in operands if isinstance(x, Node))
            nodes = [x if isinstance(x, Node) else ir.full_like(like, x, ()) for x in operands]
            shape = ir.common_shape([x.shape for x in nodes])
            return differentiated(*(ir.broadcast(x, shape) for x in nodes))

        return apply

    return decorate


def zero_derivative(g: Node, *_: Node) -> Node:
    """The rule of a step function. Eager gives zeros there, which is not the same as no gradient."""
    return ir.full_like(g, 0)


def _zeros(cotangents: object, results: object, operands: Sequence[Node], needed: object) -> list[Node]:
    return [ir.full_like(x, 0) for x in operands]


def with_zero_gradient(values: Sequence[Node], operands: Sequence[Node]) -> list[Node]:
    """`values`, which send zeros to `operands`."""
    return ir.with_rule(values, operands, _zeros)


def _passed_on(cotangents: Sequence[Node], results: object, operands: Sequence[Node], needed: object) -> list[Node]:
    return [cotangents[0], ir.full_like(operands[1], 0)]


def overwriting(old: Node, new: Node) -> Node:
    """`new`, which also sends zeros to `old`."""
    return ir.with_rule([new], [new, old], _passed_on)[0] if old.tracked else new


def gradient_of(g: Node, function: Callable[..., Node], *args: Any, by: int = 0) -> Node:
    """The gradient of `function(*args)` by one argument, for the cotangent `g`."""
    # Placeholders keep the work independent of how much history the arguments have.
    placeholders = [
        ir.placeholder_like("operand", x, tracked=x.tracked or at == by) if isinstance(x, Node) else x
        for at, x in enumerate(args)
    ]
    y = function(*placeholders)
    slot = ir.placeholder_like("cotangent", y, tracked=True)
    (gradient,) = vjp([y], [slot], [placeholders[by]])
    if gradient is None:
        return ir.full_like(args[by], 0)
    g = ir.reshape(g, y.shape) if concrete(g.numel) == concrete(y.numel) else ir.broadcast(g, y.shape)
    g = ir.cast(g, y.dtype)
    replaced = {old: new for old, new in zip(placeholders, args, strict=True) if isinstance(new, Node)}
    return ir.rebuild([gradient], {slot: g, **replaced})[0]


def eager_derivative(function: Callable[..., torch.Tensor], *point: float) -> float:
    """What the running torch takes for one op's derivative by its first argument, where releases disagree."""
    with torch_private.outside_modes(), default_autograd():
        y = function(*(torch.tensor(x, device="cpu", requires_grad=True) for x in point))
        assert y.grad_fn is not None
        # Calling the node itself does not start autograd's threads, after which a process cannot fork.
        gradients = y.grad_fn(torch.ones_like(y))  # type: ignore[operator]
        return float(gradients[0] if isinstance(gradients, tuple) else gradients)
