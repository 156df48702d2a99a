"""Derivatives that a user wrote. Unlike tgrad's own, they need not be linear, and may depend on the grad mode."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence

import torch

from tgrad.ir.calls import LIBRARY
from tgrad.ir.graph import ancestors, rebuild
from tgrad.ir.loop import loop_of
from tgrad.ir.markers import CUSTOM, CUSTOM_RESULT, with_rule
from tgrad.ir.node import Kind, Node
from tgrad.ir.sources import constant_of

_SUMS = {"add", "sub", "concat", "neg", "sum", "copy", "named", "stop_gradient"}


class UserRule(abc.ABC):
    @property
    @abc.abstractmethod
    def is_linear(self) -> bool:
        """Whether its gradients may be taken for parts of a cotangent and added, or taken for 1 and scaled."""


def has_nonlinear_rule(node: Node) -> bool:
    """Whether the node is a result of a custom Function whose backward must see its whole, true cotangent."""
    rule = node.inputs[0].attrs.rule if node.op is CUSTOM_RESULT else None
    return isinstance(rule, UserRule) and not rule.is_linear


def is_linear(outputs: Sequence[Node], variables: Collection[Node]) -> bool:
    """Whether the structure of the outputs proves each a linear function of the variables."""
    dependent, linear = set(variables), set(variables)
    for node in ancestors(outputs):
        if constant_of(node) == 0:
            linear.add(node)
        elif any(x in dependent for x in node.inputs):
            dependent.add(node)
            if _is_linear_step(node, linear, dependent):
                linear.add(node)
    return linear.issuperset(outputs)


def _is_linear_step(node: Node, linear: Collection[Node], dependent: Collection[Node]) -> bool:
    def is_linear_in(*positions: int) -> bool:
        return all(x in linear if at in positions else x not in dependent for at, x in enumerate(node.inputs))

    name = node.op.name
    if name in _SUMS:
        return is_linear_in(*range(len(node.inputs)))
    if node.op is CUSTOM_RESULT:
        return node.inputs[0].inputs[node.attrs.position] in linear
    if name == "library":
        return any(map(is_linear_in, getattr(node.attrs.routine, "linear_in", ())))
    if name in ("update", "result"):
        return node.inputs[0] in linear
    if name in ("mul", "matmul"):
        return is_linear_in(0, 2) or is_linear_in(1, 2)
    if name == "where":
        return is_linear_in(1, 2)
    if name == "scatter":
        return node.attrs.combine == "sum" and is_linear_in(0, 2)
    if name == "scan":
        return node.attrs.kind in ("sum", "linear") and is_linear_in(len(node.inputs) - 1)
    if name == "cast":  # whether float16 underflows depends on the scale
        return node.dtype.is_floating_point and node.dtype != torch.float16 and is_linear_in(0)
    return (name in ("div", "require") or node.op.kind is Kind.MOVEMENT) and is_linear_in(0)


def _unresolved(
    cotangents: Sequence[Node | None], _: object, operands: Sequence[Node], __: object
) -> list[Node | None]:
    return [None, cotangents[0], *[None] * (len(operands) - 2)]


def by_grad_mode(off: Node, on: Node, anchors: Sequence[Node]) -> Node:
    """A gradient that is `on` under `create_graph` and otherwise `off`. What is saved for it serves both.

    `anchors` are the rule's cotangents and results, which keep the choice open until the backward pass.
    """
    return with_rule([off], [off, on, *anchors], _unresolved)[0]


def is_grad_mode_choice(node: Node) -> bool:
    return node.op is CUSTOM and node.attrs.rule is _unresolved


def in_grad_mode(gradients: Sequence[Node], enabled: bool) -> list[Node]:
    """The gradients with each `by_grad_mode` decided."""

    def chosen(node: Node) -> Node:
        if (loop := loop_of(node)) is not None and _has_choice(loop.body.outputs):
            return LIBRARY.build(*node.inputs, loop.with_outputs(in_grad_mode(loop.body.outputs, enabled)))
        if node.op is not CUSTOM_RESULT or not is_grad_mode_choice(node.inputs[0]):
            return node
        _, off, on, *_ = node.inputs[0].inputs
        return on if enabled else off

    return rebuild(gradients, rewrite=chosen) if _has_choice(gradients) else list(gradients)


def _has_choice(roots: Sequence[Node]) -> bool:
    return any(
        _has_choice(loop.body.outputs) if (loop := loop_of(x)) else is_grad_mode_choice(x) for x in ancestors(roots)
    )
