"""A loop is a call whose routine has a graph for its body. Like any call, it has several operands and results."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

import torch

from tgrad.ir.calls import LIBRARY, RESULT, TensorType, library
from tgrad.ir.graph import Graph, ancestors
from tgrad.ir.node import Node, Shape
from tgrad.ir.strides import dense_strides

SEGMENT = 16
"""A replayed carry is kept at every so many rounds, and computed again in between."""


def dense_type(like: Node, *leading: int) -> TensorType:
    shape = (*leading, *like.shape)
    return TensorType(shape, dense_strides(shape), like.dtype, like.device)


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` for each t in range(length), or with `reverse` from the last down.

    inputs of the body    its operand                 output of the body   result
    carries               the value in round one      the next value       the value after the last round
    replayed carries      the same                    the next value
    slices                a sequence, read at t
    invariants            itself
                                                      any others           each stacked along t

    A replayed carry runs in the other direction, and follows only from its own kind, slices and invariants. That is
    how a backward pass has the forward states without their having been saved.
    """

    body: Graph
    length: int
    carries: int
    slices: int
    reverse: bool = False
    replayed: int = 0
    rule: Callable[[Node, Sequence[Node | None], Sequence[bool]], list[Node | None]] | None = None

    name, is_repeatable = "loop", True

    @property
    def states(self) -> int:
        return self.carries + self.replayed

    @property
    def sliced(self) -> range:
        """The positions of the sequences among the operands."""
        return range(self.states, self.states + self.slices)

    @property
    def stacked(self) -> Sequence[Node]:
        return self.body.outputs[self.states :]

    @property
    def main(self) -> Graph:
        """The body, without the next values of the replayed carries."""
        return Graph(self.body.inputs, [*self.body.outputs[: self.carries], *self.body.outputs[self.states :]])

    @property
    def replay(self) -> Graph:
        return Graph(self.body.inputs[self.carries :], self.body.outputs[self.carries : self.states])

    @cached_property
    def operands(self) -> Sequence[TensorType]:
        return [dense_type(x, *[self.length] * (at in self.sliced)) for at, x in enumerate(self.body.inputs)]

    @cached_property
    def results(self) -> Sequence[TensorType]:
        return [*map(dense_type, self.body.inputs[: self.carries]), *(dense_type(x, self.length) for x in self.stacked)]

    def with_outputs(self, outputs: Sequence[Node]) -> Self:
        return replace(self, body=Graph(self.body.inputs, outputs))

    def __call__(self, *tensors: torch.Tensor) -> NoReturn:
        raise ValueError("a loop needs an executor for its body")

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        assert self.rule is not None, "this loop was made after differentiation"
        return self.rule(node, cotangents, needed)


@dataclass(frozen=True, eq=False)
class RowLoop(Loop):
    """A loop that runs apart for each point of `grid`, as one kernel. Every operand and result has those axes first.

    Its carries have no operands or results. Its body takes two more inputs, last: how many rounds are done, and how
    many remain. With those it picks the first values itself. Its last `finals` outputs are kept from the last round.
    """

    grid: Shape = ()
    finals: int = 0
    starts: range = range(0)  # the inputs that are first values

    @property
    def stacked(self) -> Sequence[Node]:
        return self.body.outputs[self.states : len(self.body.outputs) - self.finals]

    @cached_property
    def operands(self) -> Sequence[TensorType]:
        given = list(enumerate(self.body.inputs))[self.states : -2]
        return [dense_type(x, *self.grid, *[self.length] * (at in self.sliced)) for at, x in given]

    @cached_property
    def results(self) -> Sequence[TensorType]:
        finals = self.body.outputs[len(self.body.outputs) - self.finals :]
        return [
            *(dense_type(x, *self.grid, self.length) for x in self.stacked),
            *(dense_type(x, *self.grid) for x in finals),
        ]


class ChunkLoop(Loop):
    """Over the chunks of a huge product. Its body has been rewritten already, and its products stay the library's."""


class BlockLimits(NamedTuple):
    """How a back end wants the blocks of a RowLoop, in elements of a body's largest value."""

    wanted: int  # in a block
    least: int  # to which a block may shrink so that there are `enough` of them
    enough: int
    most: float  # with more, a loop runs on the host
    multiplications: float  # in one round, for all rows; more are left to the library


class Refusal(NamedTuple):
    """A stretch that repeats, and stays written out."""

    line: str
    rounds: int
    reason: str

    @property
    def text(self) -> str:
        return f"The {self.rounds:,} rounds at {os.path.basename(self.line)} are not rolled, because {self.reason}"


def loop_of(node: Node) -> Loop | None:
    routine = node.attrs.routine if node.op is LIBRARY else None
    return routine if isinstance(routine, Loop) else None


def node_count(graph: Graph) -> int:
    """With each loop's body counted once."""
    return sum(node_count(loop.body) if (loop := loop_of(x)) else 1 for x in graph.nodes)


def is_row_loop_result(node: Node) -> bool:
    return node.op is RESULT and isinstance(node.inputs[0].attrs.routine, RowLoop)


def with_loops_replaced(graph: Graph, replacement: Callable[[Node, Loop], Sequence[Node | None] | None]) -> Graph:
    """`replacement` gives the values for a loop's results, or None to leave the loop. It sees the new operands."""
    if not any(map(loop_of, graph.nodes)):
        return graph
    found: dict[Node, Sequence[Node | None] | None] = {}

    def rewrite(node: Node) -> Node:
        if (loop := loop_of(node)) is not None:
            found[node] = replacement(node, loop)
        results = found.get(node.inputs[0]) if node.op is RESULT else None
        value = node if results is None else results[node.attrs.position]
        assert value is not None
        return value

    return graph.rebuilt(rewrite=rewrite)


def without_replay(call: Node, loop: Loop) -> tuple[Loop, list[Node]]:
    """An equal loop and its operands. The replayed carries come from a loop of their own, as sequences."""
    body = Graph(loop.replay.inputs, [*loop.replay.outputs, *loop.replay.inputs[: loop.replayed]])
    first = replace(loop, body=body, carries=loop.replayed, replayed=0, reverse=not loop.reverse)
    histories = library(first, call.inputs[loop.carries :])[loop.replayed :]
    second = replace(loop, body=loop.main, slices=loop.replayed + loop.slices, replayed=0)
    return second, [*call.inputs[: loop.carries], *histories, *call.inputs[loop.states :]]


def attributes_key(node: Node) -> Hashable:
    """Equal where two nodes do the same to their operands. Each library call or user's rule is an object of its own."""
    if node.op.name == "const":
        return repr(node.attrs.value)
    return tuple(getattr(value, "signature", None) or value for value in node.attrs)


def structure(roots: Sequence[Node], leaves: Sequence[Node]) -> Hashable:
    """Equal for graphs that compute the same from their leaves."""
    numbers: dict[Node, int] = {x: at for at, x in enumerate(leaves)}
    found: dict[Any, int] = {}
    for node in ancestors(roots, numbers):
        if node not in numbers:
            key = node if node.op.name == "input" else (node.op, attributes_key(node), node.shape, node.dtype)
            numbers[node] = found.setdefault((key, *(numbers[x] for x in node.inputs)), len(leaves) + len(found))
    return *found, *(numbers[x] for x in roots)
