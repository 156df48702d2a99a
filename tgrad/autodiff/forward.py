"""Forward mode, as the transpose of reverse mode: no primitive needs a second rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tgrad.autodiff.custom_rules import is_linear
from tgrad.autodiff.reverse import backpropagate, vjp
from tgrad.ir.calls import LIBRARY, RESULT
from tgrad.ir.elementwise import WHERE, where
from tgrad.ir.graph import rebuild
from tgrad.ir.loop import Loop, loop_of
from tgrad.ir.node import Node
from tgrad.ir.sources import constant_of, full_like, placeholder_like


def jvp(outputs: Sequence[Node], tangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node | None]:
    """The tangent of each output, or None where it depends on no input."""
    slots = [placeholder_like("cotangent", y, tracked=True) for y in outputs]
    pulled = [(g, tangent) for g, tangent in zip(vjp(outputs, slots, inputs), tangents, strict=True) if g is not None]
    gradients = [g for g, _ in pulled]
    pushed = vjp(_with_masked_factors(gradients, slots), [tangent for _, tangent in pulled], slots)
    # The gradients are linear in the slots, so their derivative is the same wherever it is taken.
    built = iter(rebuild([t for t in pushed if t is not None], {slot: full_like(slot, 0) for slot in slots}))
    return [None if t is None else next(built) for t in pushed]


def _with_masked_factors(gradients: Sequence[Node], slots: Sequence[Node]) -> list[Node]:
    """A rule such as `where(y == 0, 0, g / y)` is transposed into 0 / 0, unless its factor is masked too."""
    linear = set(slots)

    def masked(term: Node, mask: Node, mask_factor: Callable[[Node], Node]) -> Node:
        if term not in linear or term.op.name not in ("mul", "div", "neg") or term.origin != mask.origin:
            return term
        new = term.with_inputs([masked(x, mask, mask_factor) if x in linear else mask_factor(x) for x in term.inputs])
        linear.add(new)
        return new

    def rewrite(node: Node) -> Node:
        if linear.isdisjoint(node.inputs):
            return node
        if (loop := loop_of(node)) is not None:
            inputs = loop.body.inputs
            inner = [x for at, x in enumerate(inputs) if at < loop.carries or node.inputs[at] in linear]
            node = LIBRARY.build(*node.inputs, loop.with_outputs(_with_masked_factors(loop.body.outputs, inner)))
        elif node.op is WHERE:
            condition, a, b = node.inputs
            if constant_of(a) == 0:
                node = where(condition, a, masked(b, node, lambda x: where(condition, 1, x)))
            elif constant_of(b) == 0:
                node = where(condition, masked(a, node, lambda x: where(condition, x, 1)), b)
        linear.add(node)
        return node

    return rebuild(gradients, rewrite=rewrite)


def first_not_transposable(outputs: Sequence[Node], inputs: Sequence[Node]) -> str | None:
    """The name of a library call whose gradient is not plainly linear. One may take a logarithm of its cotangent."""
    flows = backpropagate(outputs, [placeholder_like("cotangent", y, tracked=True) for y in outputs], inputs)
    for result in (x for x in flows if x.op is RESULT and x.inputs[0].op is LIBRARY):
        call, slot = result.inputs[0], placeholder_like("cotangent", result, tracked=True)
        routine = call.attrs.routine
        if isinstance(routine, Loop):
            if name := first_not_transposable(routine.body.outputs, routine.body.inputs):
                return name
            continue
        given = [slot if at == result.attrs.position else None for at in range(len(routine.results))]
        found = routine.derivative(call, given, [x in flows for x in call.inputs])
        if not is_linear([g for g in found if g is not None], [slot]):
            return str(routine.name)
    return None
