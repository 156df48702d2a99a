"""Graphs, and the two traversals that every pass is built on."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from tgrad.ir.calls import bindings
from tgrad.ir.node import Node, coming_from
from tgrad.ir.size import Symbol


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of its inputs. `effects` are checks, measurements of late symbols and draws. All run, in order."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    effects: Sequence[Node] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """In running order. Each effect comes as early as it can, so that a check precedes what it protects."""
        order: dict[Node, None] = {}
        for roots in (*([effect] for effect in self.effects), self.outputs):
            order.update(dict.fromkeys(ancestors(roots, stop_at=order)))
        return list(order)

    @cached_property
    def late_symbols(self) -> list[Symbol]:
        """Those that it binds, in order."""
        return [symbol for effect in self.effects for symbol in bindings(effect)]

    @property
    def device(self) -> torch.device:
        """Where its kernels run: the accelerator, if any value is on one."""
        devices = (node.device for node in self.nodes if node.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def rebuilt(
        self, replaced: Mapping[Node, Node] | None = None, rewrite: Callable[[Node], Node] | None = None
    ) -> Graph:
        """With `rebuild` applied to the effects and the outputs."""
        roots = rebuild([*self.effects, *self.outputs], replaced, rewrite)
        return Graph(self.inputs, roots[len(self.effects) :], roots[: len(self.effects)])


def ancestors(roots: Iterable[Node], stop_at: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, operands first. Nodes in `stop_at` are listed but not entered."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node not in stop_at:
            for operand in node.inputs:
                if operand not in seen:
                    seen.add(operand)
                    stack.append(operand)
    return sorted(seen, key=lambda node: node.serial)


def rebuild(
    roots: Sequence[Node], replaced: Mapping[Node, Node] | None = None, rewrite: Callable[[Node], Node] | None = None
) -> list[Node]:
    """The roots with some nodes replaced, and `rewrite` applied to every other node from the inputs up."""
    new = dict(replaced or {})
    for node in ancestors(roots, new):
        if node not in new:
            built = node.with_inputs([new[x] for x in node.inputs])
            with coming_from(node.origin):
                new[node] = rewrite(built) if rewrite else built
    return [new[root] for root in roots]
