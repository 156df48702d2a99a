"""vmap on the IR. A value that differs between the members of a batch gets a new first axis, and no other does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tgrad import ir, policy
from tgrad.autodiff.custom_rules import UserRule, by_grad_mode, is_grad_mode_choice
from tgrad.autodiff.reverse import tuple_length
from tgrad.errors import Unsupported
from tgrad.frontend.library import LibraryRoutine
from tgrad.ir import Graph, Kind, Node, TensorType
from tgrad.ir.calls import EXPECT, LIBRARY, MATMUL, RESULT, expect, result
from tgrad.ir.indexing import GATHER, SCATTER
from tgrad.ir.loop import Loop, loop_of
from tgrad.ir.markers import CUSTOM, CUSTOM_RESULT, Rule
from tgrad.ir.movement import BROADCAST, CONCAT, PERMUTE, RESHAPE
from tgrad.ir.size import concrete, hint
from tgrad.ir.strides import dense_strides
from tgrad.ir.updates import UPDATE

Gradients = Sequence[Node | None]


class Batch:
    """Builds, for nodes that describe one member, those that describe all. `randomness` is that of torch.vmap."""

    def __init__(self, size: int, randomness: str = "same") -> None:
        self.size, self._randomness = size, randomness
        self._new: dict[Node, Any] = {}  # for a tuple with a batch axis, a list of its values
        self._batched: set[Node] = set()

    def bind(self, member: Node, whole: Node, is_batched: bool) -> Node:
        self._new[member] = whole
        if is_batched:
            self._batched.add(member)
        return member

    def member_of(self, whole: Node, is_batched: bool = True) -> Node:
        """A new input that stands for one member of `whole`."""
        shape = whole.shape[1:] if is_batched else whole.shape
        member = ir.placeholder("member", shape, whole.dtype, whole.device, tracked=whole.tracked)
        return self.bind(member, whole, is_batched)

    def is_batched(self, node: Node) -> bool:
        return node in self._batched

    def build(self, roots: Sequence[Node]) -> list[Node]:
        for node in ir.ancestors(roots, self._new):
            if node in self._new:
                continue
            with ir.coming_from(node.origin):
                if self._is_drawn_apart(node) or not self._batched.isdisjoint(node.inputs):
                    self.bind(node, self._with_batch_axis(node), True)
                else:
                    self.bind(node, node.with_inputs([self._new[x] for x in node.inputs]), False)
        return [self._new[root] for root in roots]

    def gradients(self, found: Gradients, is_batched: Sequence[bool]) -> list[Node | None]:
        """From one member's. An operand that all members share gets the sum of theirs."""
        self.build([g for g in found if g is not None])

        def whole(g: Node, is_own: bool) -> Node:
            return self._whole(g) if is_own else ir.squeeze(ir.reduce_sum(self._whole(g), [0]), [0])

        return [None if g is None else whole(g, is_own) for g, is_own in zip(found, is_batched, strict=True)]

    def _whole(self, node: Node) -> Node:
        """With a batch axis, whether it needs one or not."""
        return ir.broadcast(self._new[node], (self.size, *node.shape))

    def _is_drawn_apart(self, node: Node) -> bool:
        if node.op is not LIBRARY or not getattr(node.attrs.routine, "random", False):
            return False
        if self._randomness == "error":
            raise Unsupported('it draws random numbers under a vmap with randomness="error"')
        return self._randomness == "different"

    def _with_batch_axis(self, node: Node) -> Any:
        op, shape = node.op, (self.size, *node.shape)
        operands = [self._new[x] for x in node.inputs]
        if op in (RESULT, CUSTOM_RESULT):
            return operands[0][node.attrs.position]
        if op is LIBRARY:
            return self._loop(node, loop) if (loop := loop_of(node)) else self._library_call(node)
        if op is CUSTOM:
            return self._custom(node)
        if op is MATMUL:
            return self._product(*node.inputs)
        if op is UPDATE:
            return self._whole(node.inputs[0])
        if op.kind is Kind.ELEMENTWISE or (op.kind is Kind.MARKER and len(operands) == 1):
            return ir.broadcast(op.build(*operands, *node.attrs), shape)
        if op is RESHAPE:
            return ir.reshape(operands[0], shape)
        if op is BROADCAST:
            return ir.broadcast(operands[0], shape)
        if op is PERMUTE:
            return ir.permute(operands[0], [0, *(axis + 1 for axis in node.attrs.order)])
        if op.kind is Kind.REDUCE:
            product = self._matrix_times_vector(node) if op.name == "sum" else None
            return op.build(operands[0], [axis + 1 for axis in node.attrs.axes]) if product is None else product
        if op is GATHER and not self.is_batched(node.inputs[0]):
            return _gather_from_shared(operands[0], operands[1], node.attrs.axis)
        if op in (GATHER, SCATTER, CONCAT) or op.kind in (Kind.MOVEMENT, Kind.SCAN):
            axis, *rest = node.attrs
            return op.build(*map(self._whole, node.inputs), axis + 1, *rest)
        if op is EXPECT:  # torch's own code checks for errors so. A user's would have raised in eager
            text = node.attrs.text
            differs = ir.ne(operands[0], text == "True" if text in ("True", "False") else _number(text))
            return expect(ir.reduce_sum(ir.cast(differs, torch.int64), range(differs.ndim)), 0)
        raise Unsupported(f"tgrad cannot batch its `{op.name}`")

    def _product(self, a: Node, b: Node, *bias: Node) -> Node:
        """With a shared operand it is one larger product, whose derivative needs no gradient for each member."""
        left, right, added = self._new[a], self._new[b], [self._new[x] for x in bias]
        if self.is_batched(a) and self.is_batched(b):
            count = math.prod(left.shape[:-2])
            stacked = (ir.reshape(x, (count, *x.shape[-2:])) for x in (left, right))
            product = ir.reshape(ir.matmul(*stacked), (*left.shape[:-1], right.shape[-1]))
        elif self.is_batched(a):
            if bias and not self.is_batched(bias[0]) and bias[0].shape[-2] == 1:
                return _times_shared(left, right, *added)
            product = _times_shared(left, right)
        elif self.is_batched(b):
            product = _transposed(_times_shared(_transposed(right), _transposed(left)))
        else:
            product = ir.matmul(left, right)
        return product + added[0] if added else product

    def _matrix_times_vector(self, total: Node) -> Node | None:
        """That is lowered as a sum, so that it fuses. For a batch of vectors the library is far quicker."""
        (terms,), axes = total.inputs, total.attrs.axes
        if terms.op.name != "mul" or terms.ndim != 2 or len(axes) != 1 or not terms.dtype.is_floating_point:
            return None
        matrix, repeated = sorted(terms.inputs, key=self.is_batched)
        if self.is_batched(matrix) or matrix.op is BROADCAST or repeated.op is not BROADCAST:
            return None
        (vector,), (axis,) = repeated.inputs, axes
        if vector.shape[axis] != terms.shape[axis] or min(map(hint, terms.shape)) <= policy.DEFAULT.unrolled_extent:
            return None
        rows, shared = ir.reshape(self._new[vector], (self.size, vector.numel)), self._new[matrix]
        return ir.reshape(ir.matmul(rows, _transposed(shared) if axis else shared), (self.size, *total.shape))

    def _custom(self, node: Node) -> list[Node]:
        count, rule, static = node.attrs
        values, operands = [self._whole(x) for x in node.inputs[:count]], node.inputs[count:]
        if is_grad_mode_choice(node):
            off, on, *anchors = operands
            return [by_grad_mode(self._whole(off), self._whole(on), [self._new[x] for x in anchors])]
        batched = _BatchedRule(rule, tuple(map(self.is_batched, operands)))
        return ir.with_rule(values, [self._new[x] for x in operands], batched, *static)

    def _loop(self, call: Node, loop: Loop) -> list[Node]:
        """Each round takes the whole batch."""
        inputs, inner = loop.body.inputs, Batch(self.size, self._randomness)
        flags = [at < loop.carries or self.is_batched(x) for at, x in enumerate(call.inputs)]
        replayed_from = {*inputs[loop.carries : loop.states], *loop.replay.nodes}
        replays_batch = any(flag and x in replayed_from for x, flag in zip(inputs, flags, strict=True))
        flags[loop.carries : loop.states] = [replays_batch] * loop.replayed
        operands, given = [], []
        for at, (x, operand, is_batched) in enumerate(zip(inputs, call.inputs, flags, strict=True)):
            whole = self._whole(operand) if is_batched else self._new[operand]
            operands.append(ir.swap_axes(whole, 0, 1) if is_batched and at in loop.sliced else whole)
            shape = (self.size, *x.shape) if is_batched else x.shape
            given.append(ir.placeholder(x.attrs.name, shape, x.dtype, x.device, tracked=x.tracked))
            inner.bind(x, given[-1], is_batched)
        outputs = inner.build(loop.body.outputs)
        outputs = [
            y if at < loop.states and not flags[at] else inner._whole(old)
            for at, (y, old) in enumerate(zip(outputs, loop.body.outputs, strict=True))
        ]
        results = ir.library(replace(loop, body=Graph(given, outputs)), operands)
        return [y if at < loop.carries else ir.swap_axes(y, 0, 1) for at, y in enumerate(results)]

    def _library_call(self, node: Node) -> list[Node]:
        member, is_batched = node.attrs.routine, tuple(map(self.is_batched, node.inputs))
        is_random, operands = getattr(member, "random", False), [self._new[x] for x in node.inputs]
        if self._is_drawn_apart(node):  # torch draws in place only into a batch
            is_batched, operands = (True,) * len(operands), list(map(self._whole, node.inputs))
        types = zip(member.operands, is_batched, strict=True)
        routine = _BatchedRoutine(
            member.name,
            functools.partial(_call_on_batch, member, is_batched, self.size, self._randomness if is_random else None),
            [self._stacked(like) if is_own else like for like, is_own in types],
            list(map(self._stacked, member.results)),
            random=is_random,
            generators=getattr(member, "generators", ()),
            linear_in=getattr(member, "linear_in", ()),
            member=member,
            is_batched=is_batched,
        )
        return ir.library(routine, operands)

    def _stacked(self, like: TensorType) -> TensorType:
        strides = stacked_strides(like.shape, like.strides)
        return like._replace(shape=(self.size, *like.shape), strides=strides)


def stacked_strides(shape: Sequence[int], strides: Sequence[int]) -> ir.Shape:
    """Those of a batch whose members lie one after another, each without gaps."""
    return math.prod(max(n, 1) for n in shape), *dense_strides(shape, strides)


def _number(text: str) -> ir.Scalar:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _transposed(x: Node) -> Node:
    return ir.swap_axes(x, -1, -2)


def _batch_moved(x: Node, axis: int) -> Node:
    """With its first axis at `axis` instead."""
    return ir.permute(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])


def _along(axis: int, batch: Node, function: Callable[[Node], Node]) -> Node:
    """Applies a function that treats each place along `axis` alike to all the members, joined along that axis."""
    size, *shape = batch.shape
    joined = function(ir.reshape(_batch_moved(batch, axis), ir.resized(shape, axis, size * shape[axis])))
    apart = ir.reshape(joined, (*joined.shape[:axis], size, shape[axis], *joined.shape[axis + 1 :]))
    return ir.permute(apart, [axis, *range(axis), *range(axis + 1, apart.ndim)])


def _times_shared(batch: Node, shared: Node, *bias: Node) -> Node:
    return _along(shared.ndim - 2, batch, lambda rows: ir.matmul(rows, shared, *bias))


def _gather_from_shared(table: Node, indices: Node, axis: int) -> Node:
    return _along(axis, indices, lambda index: ir.gather(table, index, axis))


@dataclass(frozen=True)
class _BatchedRule(UserRule):
    """A rule is written for one member, so what it builds is batched in its turn."""

    rule: Rule
    is_batched: tuple[bool, ...]  # for each operand

    @property
    def is_linear(self) -> bool:
        return not isinstance(self.rule, UserRule) or self.rule.is_linear

    def __call__(
        self, cotangents: Gradients, results: Sequence[Node], operands: Sequence[Node], needed: Any, *static: Hashable
    ) -> Gradients:
        batch = Batch(results[0].shape[0])
        given = [None if g is None else batch.member_of(g) for g in cotangents]
        members = list(map(batch.member_of, operands, self.is_batched))
        found = self.rule(given, list(map(batch.member_of, results)), members, needed, *static)
        return batch.gradients([g if need else None for g, need in zip(found, needed, strict=True)], self.is_batched)


@dataclass(eq=False, kw_only=True)
class _BatchedRoutine(LibraryRoutine):
    member: Any
    is_batched: tuple[bool, ...]  # for each operand

    def derivative(self, node: Node, cotangents: Gradients, needed: Sequence[bool]) -> list[Node | None]:
        reaches_shared = any(need and not is_own for need, is_own in zip(needed, self.is_batched, strict=True))
        if reaches_shared and not self.random:  # torch's own way needs no gradient of a weight for each member
            return super().derivative(node, cotangents, needed)
        batch = Batch(self.results[0].shape[0])
        results = ir.library(self.member, list(map(batch.member_of, node.inputs, self.is_batched)))
        for position in range(tuple_length(node)):
            batch.bind(results[position], result(node, position), True)
        given = [None if g is None else batch.member_of(g) for g in cotangents]
        return batch.gradients(self.member.derivative(results[0].inputs[0], given, needed), self.is_batched)


def _call_on_batch(
    routine: Any, is_batched: Sequence[bool], size: int, randomness: str | None, *tensors: torch.Tensor
) -> Sequence[torch.Tensor]:
    """`randomness` is None for a routine that draws nothing."""
    size, axes = concrete(size), (0, *(0 if is_own else None for is_own in is_batched))
    mapped = torch.vmap(lambda _, *xs: tuple(routine(*xs)), axes, randomness=randomness or "error")
    try:
        found = mapped(torch.empty(size, 0, device="cpu"), *tensors)  # the first tells the size, if no operand does
    except RuntimeError:  # it reads values or runs autograd. An error of its own comes again
        if randomness is not None:
            raise
        members = (
            routine(*(x[at] if own else x for x, own in zip(tensors, is_batched, strict=True))) for at in range(size)
        )
        return [torch.stack(column) for column in zip(*members, strict=True)]
    return found
