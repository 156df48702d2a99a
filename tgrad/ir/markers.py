"""Primitives that pass a value through unchanged and only steer its gradient or its storage."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tgrad.ir.node import Kind, Node, Primitive, make

Rule = Callable[..., Sequence[Node | None]]


def stop_gradient(x: Node) -> Node:
    return make(STOP, (x,), (), x.shape, differentiable=False) if x.tracked else x


STOP = Primitive("stop_gradient", Kind.MARKER, stop_gradient, lambda _, x: x)


def kept(x: Node) -> Node:
    """`x` without its gradient, saved for the backward pass rather than recomputed there."""
    return make(KEPT, (x,), (), x.shape, differentiable=False)


KEPT = Primitive("kept", Kind.MARKER, kept, lambda _, x: x)


def named(x: Node, tag: Hashable) -> Node:
    """`x` as the value of one tensor. Equal values merge and views fold, but autograd keeps each tensor apart."""
    return make(NAMED, (x,), (tag,), x.shape) if x.tracked else x


NAMED = Primitive("named", Kind.MARKER, named, lambda _, x: x, lambda node, g, _: [g], attributes="tag")


def unnamed(node: Node) -> Node:
    """A rewrite that drops the names."""
    return node.inputs[0] if node.op is NAMED else node


def _build_custom(*args: Any) -> Node:
    *inputs, count, rule, static = args
    return make(CUSTOM, inputs, (count, rule, static), (), torch.float32)


def _custom_derivative(node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
    count, rule, static = node.attrs
    results = [custom_result(node, position) for position in range(count)]
    return [*[None] * count, *rule(cotangents, results, node.inputs[count:], needed[count:], *static)]


CUSTOM = Primitive(
    "custom",
    Kind.MARKER,
    _build_custom,
    lambda node, *xs: xs[: node.attrs.results],
    _custom_derivative,
    attributes="results rule static",
)
"""Its value is a tuple, which only `custom_result` reads."""


def custom_result(custom: Node, position: int) -> Node:
    value = custom.inputs[position]
    return make(CUSTOM_RESULT, (custom,), (position,), value.shape, value.dtype, value.device)


CUSTOM_RESULT = Primitive(
    "custom_result", Kind.MARKER, custom_result, lambda node, values: values[node.attrs.position], attributes="position"
)


def with_rule(values: Sequence[Node], operands: Sequence[Node], rule: Rule, *static: Hashable) -> list[Node]:
    """`values`, whose gradient goes to `operands` by `rule(cotangents, results, operands, needed, *static)`.

    A rule may use only its arguments. Written in ordinary primitives, it is differentiable in its turn.
    """
    stopped = [stop_gradient(value) for value in values]
    if not any(x.tracked for x in operands):
        return stopped
    node = _build_custom(*stopped, *operands, len(values), rule, static)
    return [custom_result(node, position) for position in range(len(values))]


def _single(
    cotangents: Sequence[Node],
    results: Sequence[Node],
    operands: Sequence[Node],
    needed: Sequence[bool],
    rule: Callable[..., Any],
    *static: Hashable,
) -> Sequence[Node | None]:
    gradients = rule(cotangents[0], results[0], *operands, *static)
    return [gradients] if isinstance(gradients, Node) else list(gradients)


def differentiated_by(rule: Callable[..., Any]) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Gives a function of nodes, then plain values, the derivative `rule(g, result, *arguments)`.

    The rule returns one gradient, in that operand's shape, or None for each node. For functions whose definition
    differentiates badly at the edges, or wastefully.
    """

    def decorate(function: Callable[..., Node]) -> Callable[..., Node]:
        def apply(*args: Any) -> Node:
            operands = [x for x in args if isinstance(x, Node)]
            static = args[len(operands) :]
            value = function(*map(stop_gradient, operands), *static)
            return with_rule([value], operands, _single, rule, *static)[0]

        return apply

    return decorate


def _pass_on(cotangents: Sequence[Node], *_: Any) -> Sequence[Node]:
    return cotangents


def redirect(value: Node, owner: Node) -> Node:
    """`value`, whose gradient goes to `owner` instead."""
    return value if value is owner else with_rule([value], [owner], _pass_on)[0]


def owner_of(node: Node) -> Node:
    """Where its gradient goes unchanged, if it was made by `redirect`. Otherwise the node itself."""
    is_redirected = node.op is CUSTOM_RESULT and node.inputs[0].attrs.rule is _pass_on
    return node.inputs[0].inputs[1] if is_redirected else node


def copy(x: Node, tag: Hashable) -> Node:
    """`x` in memory of its own. Different tags give different copies."""
    return make(COPY, (x,), (tag,), x.shape)


COPY = Primitive("copy", Kind.ELEMENTWISE, copy, lambda _, x: x.clone(), lambda node, g, _: [g], attributes="tag")
