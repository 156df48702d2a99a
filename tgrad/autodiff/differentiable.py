"""Splits a graph into a forward pass that saves values and backward passes that read them, to any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tgrad import ir
from tgrad.autodiff.budget import Trade
from tgrad.autodiff.custom_rules import in_grad_mode
from tgrad.autodiff.partition import choose_saved
from tgrad.autodiff.reach import ends_reached
from tgrad.autodiff.reverse import backpropagate, vjp
from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.loop import Refusal
from tgrad.ir.markers import STOP, unnamed
from tgrad.ir.strides import dense_strides
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import dimensions, implicit_matrices
from tgrad.rewrites.ownership import Request, Sharing
from tgrad.rewrites.row_regions import loss_regions
from tgrad.rewrites.simplify import simplify

COTANGENT = -1
"""The source of a gradient that in eager is the very tensor which the caller gave for an output."""

Layouts = tuple[Shape | None, ...]
"""The strides of the saved tensors, then those of the cotangents, with None for each that is absent."""


class Result(NamedTuple):
    """One output of a graph, as autograd and the caller see it."""

    node: Node
    strides: Shape
    is_complex: bool = False
    requires_grad: bool = False
    may_be_saved: bool = False  # eager's backward keeps it too, so the caller cannot be changing it in place
    written_input: int | None = None  # the position of the input whose new value it is
    name: str = ""  # for a gradient, what it is the gradient of

    def request(self, sharing: Sharing) -> Request:
        if self.written_input is not None:
            return Request(self.strides, Sharing.WRITE_BACK, written_input=self.written_input)
        return Request(self.strides, sharing, self.name and f"grad_{self.name}")


@dataclass(frozen=True, eq=False)
class Derivation:
    """Makes cuts from other tensors under torch's own autograd, as views are made."""

    operands: Sequence[int]  # among the inputs and then the cuts
    make: Callable[..., Sequence[Any]]


class Cut(NamedTuple):
    """A tensor in the middle of a call whose gradient somebody may look at, so that autograd has to know it."""

    node: Node
    result: int | None = None  # the position of the result that it is
    is_saved: bool = False  # by the op that made it, in eager
    derivation: Derivation | None = None
    output: int = 0  # of the derivation


@dataclass(frozen=True, eq=False)
class Differentiable:
    """A traced function, or one of its derivatives, for inputs of given strides."""

    graph: Graph
    input_strides: Sequence[Shape]
    results: Sequence[Result]
    volatile_inputs: Collection[int] = ()  # may change before the backward pass, which must therefore not read them
    gradient_sources: Mapping[int, int] = field(default_factory=dict)  # equal for inputs that share one in eager
    order: int = 0
    chunked_products: frozenset[Shape] = frozenset()  # the dimensions of those that lower orders compute in chunks
    blockwise_products: frozenset[Shape] = frozenset()  # and of those that they compute in kernels
    cuts: Sequence[Cut] = ()
    has_hooks: bool = False
    activations: Collection[int] = ()  # the inputs that count against a memory budget if they are saved
    saved_count: int = 0  # for a derivative, how many of its first inputs are saved values
    refusals: Sequence[Refusal] = ()  # the loops that are not rolled

    @property
    def needs_grad(self) -> bool:
        return bool(self.cuts) or any(result.requires_grad for result in self.results)

    @property
    def requests(self) -> list[Request]:
        return [result.request(Sharing.GRADIENT if self.order else Sharing.NONE) for result in self.results]

    def repeated_products(self, policy: Policy) -> frozenset[Shape]:
        """The dimensions of the products that several orders compute, and must therefore cut alike."""
        own = (dimensions(x) for region in loss_regions(self.graph, policy) for x in region.products)
        return self.chunked_products.union(own)


@dataclass(frozen=True, eq=False)
class Forward:
    """The pass that also computes what is saved.

    Saved intermediates that have a derivative are extra, hidden outputs of the autograd node. A gradient of the next
    order flows into those, so each order is one more Differentiable.
    """

    source: Differentiable
    graph: Graph  # its outputs are the results, the hidden outputs, and then the other saved values
    requests: Sequence[Request]
    output_count: int  # of the autograd node
    saved: Sequence[Node]
    places: Sequence[int]  # of each saved value among the inputs and then the graph's outputs
    groups: Mapping[frozenset[int], Sequence[int]]  # the results that require grad, by the inputs that they reach
    trade: Trade | None

    @functools.cached_property
    def whole(self) -> Part:
        return Part(self.source, self.graph.inputs, self.graph.outputs[: self.output_count], self.saved)


@dataclass(frozen=True, eq=False)
class Part:
    """What one backward pass goes through: a whole graph, or what lies between some of its cuts."""

    source: Differentiable
    inputs: Sequence[Node]  # of the graph, or cuts
    outputs: Sequence[Node]
    saved: Sequence[Node]
    edge_count: int = 0  # the last of `saved` are cuts, given for their history alone


def forward_pass(source: Differentiable, policy: Policy) -> Forward:
    graph, results = source.graph, source.results
    saved, trade = _saved_values(source, policy)
    inputs = [None if position in source.volatile_inputs else x for position, x in enumerate(graph.inputs)]
    at_hand = [*inputs, *(unnamed(result.node) if result.may_be_saved else None for result in results)]
    places = {node: position for position, node in enumerate(at_hand) if node is not None}
    hidden = [node for node in saved if node not in places and node.tracked]
    extras = [*hidden, *(node for node in saved if node not in places and not node.tracked)]
    places |= {node: len(at_hand) + position for position, node in enumerate(extras)}
    requests = [result.request(Sharing.WITH_SAVED if result.may_be_saved else Sharing.NONE) for result in results]
    return Forward(
        source,
        Graph(graph.inputs, [*graph.outputs, *extras], graph.effects),
        requests + [Request(None, Sharing.ANY, "saved")] * len(extras),
        len(results) + len(hidden),
        saved,
        [places[node] for node in saved],
        _groups(graph, results),
        trade,
    )


def _saved_values(source: Differentiable, policy: Policy) -> tuple[list[Node], Trade | None]:
    graph = source.graph
    outputs = [result.node for result in source.results if result.requires_grad]
    outputs += [cut.node for cut in source.cuts if cut.result is None]  # a hook may give any gradient
    cotangents = [ir.placeholder_like("cotangent", output, tracked=True) for output in outputs]
    flows = backpropagate(outputs, cotangents, graph.inputs)
    gradients = [flows[x] for x in (*graph.inputs, *(cut.node for cut in source.cuts)) if x in flows]
    changeable = [result.node for result in source.results if not result.may_be_saved]
    changeable += [graph.inputs[position] for position in source.volatile_inputs]
    state = [x for position, x in enumerate(graph.inputs) if position not in source.activations]
    return choose_saved(graph, gradients, cotangents, flows, changeable, policy, state)


def _groups(graph: Graph, results: Sequence[Result]) -> dict[frozenset[int], list[int]]:
    masks = ends_reached(graph, graph.inputs)
    by_mask: dict[int, list[int]] = {}
    for position, result in enumerate(results):
        if result.requires_grad:
            by_mask.setdefault(masks[result.node], []).append(position)
    positions = range(len(graph.inputs))
    return {frozenset(at for at in positions if mask >> at & 1): group for mask, group in by_mask.items()}


class Delivery(NamedTuple):
    """Which tensor an input gets as its gradient, when no graph is created: a result of the pass, or a cotangent."""

    is_cotangent: bool
    position: int


@dataclass(frozen=True, eq=False)
class Backward:
    """The pass for one set of cotangents. Absent ones are left out, since zero times an infinity would be NaN."""

    gradients: Differentiable  # from the saved values and then the cotangents
    targets: Sequence[int]  # for each of its results, the forward input that it is the gradient of
    deliveries: Sequence[Delivery]
    requests: Sequence[Request]  # that go with the deliveries
    # The same in terms of the forward graph, which still tells what each gradient depends on.
    derived: Graph
    constants: Collection[Node]


def backward_pass(
    part: Part, layouts: Layouts, create_graph: bool, policy: Policy, unwanted: Collection[int] = ()
) -> Backward:
    """It leaves out the gradients of the inputs at the positions in `unwanted`."""
    source, saved, inputs = part.source, part.saved, part.inputs
    present = [position for position, strides in enumerate(layouts[len(saved) :]) if strides is not None]
    outputs = [part.outputs[position] for position in present]
    cotangents = [ir.placeholder_like("grad_out", output, tracked=True) for output in outputs]
    wanted = [at for at in range(len(inputs)) if at not in unwanted]
    found = vjp(outputs, cotangents, [inputs[at] for at in wanted])
    if unwanted and not set(inputs).difference(saved).isdisjoint(
        ir.ancestors([g for g in found if g is not None], set(saved))
    ):
        # Torch's formula for some of an op's gradients may read other values than that for all, which were saved.
        found = [g for at, g in enumerate(vjp(outputs, cotangents, inputs)) if at not in unwanted]
    by_input = {at: g for at, g in zip(wanted, found, strict=True) if g is not None}
    targets, derived = list(by_input), in_grad_mode(list(by_input.values()), create_graph)

    places = {x: position for position, x in enumerate(source.graph.inputs)}
    given = [ir.placeholder_like(x.attrs.name if x in places else "saved", x, tracked=x.tracked) for x in saved]
    graph = Graph([*given, *cotangents], ir.rebuild(derived, _replacements(part, given, create_graph)))
    if not places.keys().isdisjoint(graph.nodes):
        raise RuntimeError("tgrad did not save a value that this gradient needs")
    like = {result.node: result.strides for result in source.results}
    like |= zip(source.graph.inputs, source.input_strides, strict=True)

    def result_for(x: Node, gradient: Node) -> Result:
        strides = dense_strides(x.shape, like[x]) if x in like else dense_strides(x.shape)
        return Result(gradient, strides, requires_grad=True, name=x.attrs.name if x in places else "hidden")

    results = [result_for(inputs[at], node) for at, node in zip(targets, graph.outputs, strict=True)]
    strides = [layout for layout in layouts if layout is not None]
    products = source.repeated_products(policy)
    gradients = Differentiable(graph, strides, results, order=source.order + 1, chunked_products=products)
    blockwise = {dimensions(x) for x in implicit_matrices(source.graph, policy) if x.op is MATMUL}
    gradients = replace(gradients, saved_count=len(saved), blockwise_products=source.blockwise_products | blockwise)

    numbers = [places.get(inputs[at], COTANGENT) for at in targets]  # a cut may be handed a cotangent as it is
    sources = [source.gradient_sources.get(number, number) for number in numbers]
    deliveries = _deliveries(simplify(graph, policy), present, sources)
    requests = [
        result.request(Sharing.GRADIENT if Delivery(False, position) in deliveries else Sharing.ANY)
        for position, result in enumerate(results)
    ]
    constants = [x for x in source.graph.nodes if not x.tracked]
    return Backward(gradients, targets, deliveries, requests, Graph(cotangents, derived), constants)


def _replacements(part: Part, given: Sequence[Node], create_graph: bool) -> dict[Node, Node]:
    """What stands for each saved value. The next order passes through a cut's tensor, even where that is recomputed."""
    pairs, count = list(zip(part.saved, given, strict=True)), len(given) - part.edge_count
    replaced = dict(pairs[:count])
    for cut, edge in sorted(pairs[count:], key=lambda pair: pair[0].serial) if create_graph else ():
        replaced[cut] = ir.redirect(ir.rebuild([cut], replaced)[0], edge)
    return replaced


def _deliveries(simplified: Graph, present: Sequence[int], sources: Sequence[int]) -> list[Delivery]:
    """Gradients are the caller's to change in place, so two are one tensor only where they are in eager."""
    cotangents = dict(zip(simplified.inputs[len(simplified.inputs) - len(present) :], present, strict=True))
    firsts: dict[tuple[Node, int], int] = {}
    deliveries = []
    for position, (node, source) in enumerate(zip(simplified.outputs, sources, strict=True)):
        if source != COTANGENT:
            deliveries.append(Delivery(False, firsts.setdefault((node, source), position)))
        elif node in cotangents:
            deliveries.append(Delivery(True, cotangents[node]))
        else:
            deliveries.append(Delivery(False, position))
    return deliveries


def next_order(backward: Backward, requires_grad: Sequence[bool]) -> Differentiable:
    """The gradients, for cotangents with these flags: each requires grad only if it would in eager."""
    gradients, cotangents = backward.gradients, backward.derived.inputs
    constant = [g for g, flag in zip(cotangents, requires_grad, strict=True) if not flag]
    replaced = {g: ir.placeholder_like("grad_out", g, tracked=False) for g in constant}
    graph = Graph([replaced.get(x, x) for x in gradients.graph.inputs], ir.rebuild(gradients.graph.outputs, replaced))
    varying = _varying(backward.derived.outputs, {*constant, *backward.constants})
    results = [
        result._replace(node=node, requires_grad=derived in varying)
        for result, node, derived in zip(gradients.results, graph.outputs, backward.derived.outputs, strict=True)
    ]
    return replace(gradients, graph=graph, results=results)


def _varying(gradients: Sequence[Node], constant: Collection[Node]) -> set[Node]:
    """What depends on a tracked input, if only through a rule's comparison, as eager's gradient of relu or abs does."""
    varying: set[Node] = set()
    for node in ir.ancestors(gradients):
        depends = node.tracked if node.op.kind is Kind.INPUT else any(x in varying for x in node.inputs)
        if depends and node.op is not STOP and node not in constant:
            varying.add(node)
    return varying
