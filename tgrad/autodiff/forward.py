"""Forward mode, as the transpose of reverse mode: no primitive needs a second rule."""

from __future__ import annotations

from collections.abc import Sequence

from tgrad.autodiff.reverse import vjp
from tgrad.ir.graph import rebuild
from tgrad.ir.node import Node
from tgrad.ir.sources import full_like, placeholder_like


def jvp(outputs: Sequence[Node], tangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node | None]:
    """The tangent of each output, or None where it depends on no input."""
    slots = [placeholder_like("cotangent", y, tracked=True) for y in outputs]
    pulled = [(g, tangent) for g, tangent in zip(vjp(outputs, slots, inputs), tangents, strict=True) if g is not None]
    pushed = vjp([g for g, _ in pulled], [tangent for _, tangent in pulled], slots)
    # The gradients are linear in the slots, so their derivative is the same wherever it is taken.
    built = iter(rebuild([t for t in pushed if t is not None], {slot: full_like(slot, 0) for slot in slots}))
    return [None if t is None else next(built) for t in pushed]
