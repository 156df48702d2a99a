"""Finds the tensors in the middle of a call whose gradients somebody may look at, and drops the names of the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.autodiff.differentiable import Cut, Derivation, Result
from tgrad.autodiff.reach import on_lost_paths
from tgrad.autodiff.variables import without_variables
from tgrad.errors import Unsupported
from tgrad.frontend.aliasing import Memory
from tgrad.frontend.outputs import OutputSpec
from tgrad.ir import Graph, Kind, Node, TensorType
from tgrad.ir.markers import NAMED, named, owner_of, unnamed
from tgrad.ir.movement import CONCAT, NARROW, VIEWS
from tgrad.ir.size import concrete

Replay = Callable[[torch.Tensor], torch.Tensor]


def blank(like: Node | TensorType) -> torch.Tensor:
    """Stands for a tensor that nobody reads: autograd needs only its type."""
    return torch.empty_strided(concrete(like.shape), (0,) * len(like.shape), dtype=like.dtype, device=like.device)


def _behind(roots: Iterable[Node]) -> set[Node]:
    """What a gradient of one of the roots flows on to."""
    seen: set[Node] = set()
    stack = [root for root in roots if root.tracked]
    while stack:
        for x in stack.pop().inputs:
            if x.tracked and x not in seen:
                seen.add(x)
                stack.append(x)
    return seen


def _sliced_concatenations(nodes: Iterable[Node]) -> Iterator[Node]:
    """The name nearest to each concatenation that one of the nodes takes a slice of."""
    for node in nodes:
        if node.op is NARROW:
            value, name = node, None
            while value.op in VIEWS or value.op is NAMED:
                value, name = value.inputs[0], value if value.op is NAMED else name
            if value.op is CONCAT and name is not None:
                yield name


def _viewed(replays: Sequence[Replay], is_packed: bool, base: torch.Tensor) -> tuple[torch.Tensor]:
    view = torch.view_as_complex(base) if is_packed else base
    for replay in replays:
        view = replay(view)
    return (view,)


def _is_prefix(view: OutputSpec, other: OutputSpec) -> bool:
    same_base = (view.is_external, view.position) == (other.is_external, other.position)
    return same_base and other.view_ops[: len(view.view_ops)] == view.view_ops


def _parts_of(complex_value: Node) -> Node:
    """The program's result for a complex tensor, which is a view of that."""
    return named(complex_value.inputs[0], (complex_value.attrs.tag, "parts"))


class CutFinder:
    """A call gives the tensors of the cuts after its results. Each comes after those that it is derived from."""

    def __init__(self, memory: Memory, inputs: Sequence[Node], results: Sequence[Result]) -> None:
        self._memory, self._inputs, self._results = memory, inputs, results
        self._owners = [owner_of(result.node) for result in results]
        self._feeding = _behind(self._owners)
        self._cuts: list[Cut] = []
        self._positions: dict[Node, int] = {}
        self._complex: set[Any] = set()  # the tags of the complex results that are cuts

    def is_reached(self, node: Node) -> bool:
        """Whether a backward pass from the results can get there."""
        return node.tracked and (node in self._feeding or node in self._owners)

    def add(self, cut: Cut) -> int:
        """Gives its position among the cuts."""
        if cut.node not in self._positions:
            self._positions[cut.node] = len(self._cuts)
            if cut.derivation is None and cut.node in self._owners:
                cut = cut._replace(result=self._owners.index(cut.node))
            self._cuts.append(cut)
        return self._positions[cut.node]

    def as_operand(self, cut: int) -> int:
        return len(self._inputs) + cut

    def as_result(self, cut: int) -> int:
        return len(self._results) + cut

    def add_outputs(self, leaves: Sequence[Any], specs: Sequence[OutputSpec]) -> list[OutputSpec]:
        """Adds the outputs that feed another. Those that are views have to be made before that other."""
        views = {
            at: owner_of(self._memory.read(leaf, differentiable=True))
            for at, (leaf, spec) in enumerate(zip(leaves, specs, strict=True))
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad and not spec.detach
            if spec.view_ops or (leaf.is_complex() and not spec.is_external)
        }
        specs, made = list(specs), list[tuple[OutputSpec, int]]()
        feeding = self._feeding | _behind(views.values())
        for at in sorted(views, key=lambda at: len(specs[at].view_ops)):
            parents = [each for each in made if _is_prefix(each[0], specs[at])]
            if views[at].op is NAMED and (views[at] in feeding or parents):
                derivation = self._derivation(leaves[at], specs[at], views[at], parents)
                made.append((specs[at], self.add(Cut(views[at], derivation=derivation))))
                specs[at] = specs[at]._replace(cut=self.as_result(made[-1][1]))
        for position, owner in enumerate(self._owners):
            if owner in self._feeding and owner.op.kind is not Kind.INPUT:
                self.add(Cut(owner, is_saved=self._results[position].may_be_saved))
        return specs

    def _derivation(
        self, view: torch.Tensor, spec: OutputSpec, node: Node, parents: Sequence[tuple[OutputSpec, int]]
    ) -> Derivation:
        cell, replays = self._memory.alias(view).cell, spec.view_ops
        if parents:
            parent, cut = parents[-1]
            operand, replays, is_packed = self.as_operand(cut), replays[len(parent.view_ops) :], False
        elif cell.source is not None:
            if cell.source.is_conj() or cell.source.is_neg():
                raise Unsupported("it returns a view of a lazily conjugated input, and goes on computing with it")
            operand, is_packed = spec.position, cell.is_complex
        else:
            result, base = self._results[spec.position], self._owners[spec.position]
            if not replays:
                self._complex.add(node.attrs.tag)
                base = _parts_of(node)
            cut = self.add(Cut(base, spec.position, result.may_be_saved and bool(replays)))
            operand, is_packed = self.as_operand(cut), result.is_complex
        return Derivation([operand], functools.partial(_viewed, replays, is_packed))

    def finish(self, effects: Sequence[Node]) -> tuple[Graph, list[Cut]]:
        """The graph, without the names that nothing needs."""
        tags = {cut.node.attrs.tag for cut in self._cuts if cut.node.op is NAMED}
        roots = [*(result.node for result in self._results), *(cut.node for cut in self._cuts), *effects]
        count, end = len(self._results), len(self._results) + len(self._cuts)
        inputs, new = self._with_names(tags, roots)
        # Without a name between them, a slice of a concatenation is that of one piece. In eager the other pieces get
        # gradients of zeros, so the name stays where an input or a cut would otherwise get none.
        if nodes := on_lost_paths(Graph(self._inputs, roots[:end]), Graph(inputs, new[:end])):
            tags |= {x.attrs.tag for x in _sliced_concatenations(nodes)}
            inputs, new = self._with_names(tags, roots)
        new = without_variables(new)
        cuts = [cut._replace(node=node) for cut, node in zip(self._cuts, new[count:end], strict=True)]
        return Graph(inputs, new[:count], list(dict.fromkeys(new[end:]))), cuts

    def _with_names(self, tags: Collection[Any], roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """New inputs, and the roots with only these names. Each node is made anew, in the order of the run."""

        def rewrite(node: Node) -> Node:
            if node.op is not NAMED or node.attrs.tag not in tags:
                return unnamed(node)
            return named(_parts_of(node), node.attrs.tag) if node.attrs.tag in self._complex else node

        inputs = [ir.placeholder_like(x.attrs.name, x, tracked=x.tracked) for x in self._inputs]
        return inputs, ir.rebuild(roots, dict(zip(self._inputs, inputs, strict=True)), rewrite)
