"""Decides which values calls and outputs need in memory, with what strides, and which are mere views of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tgrad.ir import DTYPES, Graph, Kind, Node, Shape, TensorType
from tgrad.ir.calls import LIBRARY, MATMUL, RESULT
from tgrad.ir.conditions import known
from tgrad.ir.contractions import CONTRACT
from tgrad.ir.loop import is_row_loop_result, loop_of
from tgrad.ir.markers import COPY, copy
from tgrad.ir.movement import BROADCAST, NARROW, PERMUTE, VIEWS, inverse_order, strides_of_view
from tgrad.ir.size import symbols_in
from tgrad.ir.strides import dense_strides, may_overlap, reshaped_strides, same_layout
from tgrad.rewrites.ownership import Request, is_written_input


class Placement(NamedTuple):
    """A strided view of a stored node."""

    base: Node
    shape: Shape
    strides: Shape
    offset: int = 0


class Layout:
    """`stored` gives the strides of each node that must be in memory; `copies` are nodes added for that."""

    def __init__(
        self, graph: Graph, input_strides: Sequence[Shape], requests: Sequence[Request], device: torch.device
    ) -> None:
        self._device = device
        self.stored: dict[Node, Shape] = dict(zip(graph.inputs, input_strides, strict=True))
        self.copies: dict[Node, list[Node]] = {}
        self.operands: dict[Node, list[Placement]] = {}
        self._natural: dict[Node, Shape] = dict(self.stored)
        for node in graph.nodes:
            if node not in self._natural:
                self._natural[node] = self._inherited_strides(node)
                if self.is_call(node) and not is_row_loop_result(node):  # a kernel stores at any strides
                    self.stored[node] = self._natural[node] if node.op is RESULT else self.natural(node)
        pairs = list(enumerate(zip(graph.outputs, requests, strict=True)))
        exact = {
            position: self._exactly(node, request.strides)
            for position, (node, request) in pairs
            if request.is_exact and request.strides is not None and not is_written_input(node)
        }
        for node in graph.nodes:
            if self.is_call(node):
                self.operands[node] = self._place_operands(node)
            elif node.op is CONTRACT:  # the implicit matrix that it may consume is no operand in memory
                self.operands[node] = [self._for_product(x) for x in node.inputs[not node.attrs.is_implicit :]]
        self.outputs = [exact.get(at) or self._with_any_strides(x, r.strides) for at, (x, r) in pairs]
        for node in graph.nodes:
            if node.op is COPY or is_row_loop_result(node):
                self.stored.setdefault(node, self.natural(node))

    def is_call(self, node: Node) -> bool:
        """Whether torch computes it. That goes for small work on another device, or in a dtype without kernels, too."""
        beyond_kernels = node.device != self._device or node.dtype not in DTYPES
        return node.op.kind is Kind.OPAQUE or (beyond_kernels and node.op.kind is not Kind.INPUT)

    def natural(self, node: Node) -> Shape:
        """Dense strides in the order in which the node's operands lie, so that one loop runs through all of them."""
        return dense_strides(node.shape, self._natural[node])

    def _inherited_strides(self, node: Node) -> Shape:
        if node.op is RESULT:
            strides: Shape = node.inputs[0].attrs.routine.results[node.attrs.position].strides
            return strides
        if node.op.kind is Kind.SOURCE:
            return (0,) * node.ndim
        if node.op in VIEWS:
            return strides_of_view(node, self._natural[node.inputs[0]]) or dense_strides(node.shape)
        if self.is_call(node) or node.op is CONTRACT:
            return dense_strides(node.shape)
        least_broadcast = max(node.inputs, key=self._varying_axes)
        return dense_strides(node.shape, self._natural[least_broadcast])

    def _varying_axes(self, node: Node) -> int:
        return sum(size > 1 and stride != 0 for size, stride in zip(node.shape, self._natural[node], strict=True))

    def _place_operands(self, call: Node) -> list[Placement]:
        if call.op is RESULT:
            return []
        if call.op is LIBRARY and loop_of(call) is None:
            types = call.attrs.routine.operands
            predecessors = call.inputs[len(types) :]  # of a write in place, which does not read them
            return [*map(self._with_eager_strides, call.inputs, types), *map(self._with_any_strides, predecessors)]
        if call.op is MATMUL:
            return [self._for_product(x) for x in call.inputs]
        return [self._with_any_strides(x) for x in call.inputs]

    def _with_any_strides(self, node: Node, preferred: Shape | None = None) -> Placement:
        return self._place(node, preferred, lambda _: True)

    def _exactly(self, node: Node, strides: Shape) -> Placement:
        def fits(view: Placement) -> bool:
            return known(view.base.numel, "==", node.numel) and same_layout(node.shape, view.strides, strides)

        return self._place(node, strides, fits, exact=True)._replace(strides=strides)

    def _with_eager_strides(self, node: Node, like: TensorType) -> Placement:
        """A library's kernel may need eager's strides: attention wants a mask's rows padded, for one."""
        is_expanded = like.unexpanded_shape != like.shape

        def has_them(view: Placement) -> bool:
            return same_layout(like.unexpanded_shape, view.strides, like.strides)

        def fits(view: Placement) -> bool:
            # No kernel can store an expanded tensor, so the program lays one out just before the call if it must.
            return is_expanded or has_them(view) or same_layout(node.shape, view.strides, like.strides_for_copy)

        strides = like.strides_for_copy
        view = self._place(node, strides, fits)
        # Kernels of the library pick a memory format by the strides of axes of size 1 too.
        return view._replace(strides=like.strides) if has_them(view) else view

    def _for_product(self, node: Node) -> Placement:
        def has_unit_stride(view: Placement) -> bool:
            return 1 in view.strides[-2:] or 1 in view.shape[-2:] or view.base.op.kind is Kind.INPUT

        natural = self.natural(node)
        return self._place(node, natural if 1 in natural[-2:] else dense_strides(node.shape), has_unit_stride)

    def _place(
        self, node: Node, preferred: Shape | None, fits: Callable[[Placement], bool], *, exact: bool = False
    ) -> Placement:
        chain, base = [], node
        while base.op in VIEWS and base not in self.stored:
            chain.append(base)
            base = base.inputs[0]
        strides = self.stored.get(base)
        if strides is None and (chain or not exact):
            strides = _strides_for_base(chain, preferred or self.natural(node))
        if strides is None and chain and is_row_loop_result(base):
            strides = self.natural(base)
        if strides is not None and base not in self.stored:
            strides = _storable(base.shape, strides)
        if strides is not None and (view := _viewed(base, strides, chain[::-1])) is not None and fits(view):
            self.stored[base] = strides
            return view
        strides = _storable(node.shape, preferred) if preferred is not None else self.natural(node)
        if node in self.stored:
            original, node = node, copy(node, strides)
            if node not in self.stored:
                self.copies.setdefault(original, []).append(node)
                self._natural[node], self.stored[node] = strides, strides
                if self.is_call(node):
                    self.operands[node] = [self._with_any_strides(original)]
        self.stored[node] = strides
        return Placement(node, node.shape, strides)


def may_be_unbound(layout: object, shape: Shape) -> bool:
    """Whether a layout for a value of this shape has a late symbol that the value could be computed before."""
    return any(symbol.is_late and symbol not in symbols_in(shape) for symbol in symbols_in(layout))


def _storable(shape: Shape, strides: Shape) -> Shape:
    return dense_strides(shape, strides) if may_overlap(shape, strides) or may_be_unbound(strides, shape) else strides


def _viewed(base: Node, strides: Shape, chain: Sequence[Node]) -> Placement | None:
    offset = 0
    for view in chain:
        if view.op is NARROW:
            offset += view.attrs.start * strides[view.attrs.axis]
        if (found := strides_of_view(view, strides)) is None:
            return None
        strides = found
    return Placement(base, (chain[-1] if chain else base).shape, strides, offset)


def _strides_for_base(chain: Sequence[Node], strides: Shape) -> Shape | None:
    """The strides that the base of some views needs for them to have `strides`. None if only a part is wanted."""
    for view in chain:
        source = view.inputs[0]
        if view.op is PERMUTE:
            strides = tuple(strides[axis] for axis in inverse_order(view.attrs.order))
        elif view.op is BROADCAST:
            # Strides that already repeat each new element say how the source itself is wanted, gaps included.
            is_expanded = strides_of_view(view, strides) == strides
            strides = strides if is_expanded else dense_strides(source.shape, strides)
        elif view.op is NARROW or (found := reshaped_strides(view.shape, strides, source.shape)) is None:
            return None
        else:
            strides = found
    return strides
