"""Finds the op at which one element of the Jacobian goes wrong.

Moving the input gives every value a numerical tangent, and seeding the output gives every value a cotangent. A right
rule keeps their inner product: <cotangent, tangent of the result> is the sum of <gradient, tangent> over the operands.
What a rule fails to keep is its defect, and the defects add up to exactly the error in that element.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgrad import ir
from tgrad.autodiff.reverse import backpropagate, tuple_length, vjp
from tgrad.errors import Unsupported
from tgrad.frontend.tracer import Tracer
from tgrad.frontend.values import as_real
from tgrad.ir import Node, NodeOrigin
from tgrad.ir.calls import RESULT
from tgrad.ir.elementwise import CAST
from tgrad.ir.markers import CUSTOM, CUSTOM_RESULT, STOP
from tgrad.runtime.interpreter import evaluate
from tgrad.tools.gradcheck.jacobians import Derivatives, Mismatch
from tgrad.tools.gradcheck.numerics import flat, one_hot
from tgrad.tools.gradcheck.subject import Subject, named_outputs
from tgrad.tools.widening import wide_dtype


class Defect(NamedTuple):
    """By how much a rule overstates the derivative, going by differences to the left and to the right."""

    origin: NodeOrigin | None
    rule: str
    left: float
    right: float
    cut: Node | None = None  # where an operand that moves with the input left autograd; `origin` is then its reader

    @property
    def mean(self) -> float:
        return (self.left + self.right) / 2


def _change(weights: Tensor, after: Tensor, before: Tensor) -> float:
    """<weights, after - before>, to which a value that does not move or does not matter adds nothing, even if NaN."""
    weights, after, before = flat(weights), flat(after), flat(before)
    still = (after == before) | (after.isnan() & before.isnan())
    return float((weights * (after - before)).masked_fill(still | (weights == 0), 0).sum())


def one_sided(terms: Sequence[tuple[Tensor, Sequence[Tensor]]], eps: float) -> tuple[float, float]:
    """For pairs of weights and a value at the three points, the sum of inner products with each one-sided tangent."""
    left, right = (sum(_change(g, x[side + 1], x[side]) for g, x in terms) / eps for side in (0, 1))
    return left, right


class Point:
    """The values of a graph's nodes for given inputs, computed on demand."""

    def __init__(self, inputs: Mapping[Node, Tensor], *, wide: bool = True) -> None:
        self._wide = wide
        self._values: dict[Node, Any] = {node: self._widened(x) for node, x in inputs.items()}

    def _widened(self, x: Any) -> Any:
        return x.to(wide_dtype(x.dtype)) if self._wide and isinstance(x, Tensor) else x

    def __getitem__(self, root: Node) -> Any:
        for node in ir.ancestors([root], self._values):
            if node not in self._values:
                operands = [self._values[x] for x in node.inputs]
                skipped = self._wide and node.op is CAST and node.dtype.is_floating_point
                self._values[node] = self._widened(operands[0].double() if skipped else evaluate(node, *operands))
        return self._values[root]


def _traced(subject: Subject) -> tuple[list[Node | None], dict[int, Node], dict[Node, Tensor]]:
    """The nodes of the subject's outputs and of its values, and the tensor for each input of that graph."""
    subject.before.restore_tensors()
    with subject.arguments(subject.values) as (args, kwargs):
        tracer = Tracer(subject.fn, args, kwargs)
        returned = named_outputs(tracer.run()).values()
        if tracer.failure is not None:
            raise tracer.failure
        if tracer.trace.has_hooks:
            tracer.rewind()
            raise Unsupported("it registers a hook, which is no part of its graph")
        outputs: list[Node | None] = [*tracer.nodes_of(returned)]
        tracer.rewind()
    trace = tracer.trace
    tensors = [*tracer.externals[: len(trace.graph.inputs) - len(trace.constants)], *trace.constants]
    inputs = {node: as_real(x.detach()) for node, x in zip(trace.graph.inputs, tensors, strict=True)}
    traced = dict(zip(map(id, tensors), trace.graph.inputs, strict=True))
    nodes = {}
    for at, x in enumerate(subject.values):
        real = as_real(x.detach())
        unused = ir.placeholder(subject.names[at], real.shape, real.dtype, real.device, tracked=x.requires_grad)
        nodes[at] = traced.get(id(x), unused)
        inputs[nodes[at]] = real
    for variables, cotangents in subject.lifts:
        seeded = [(y, nodes[at]) for y, at in zip(outputs, cotangents, strict=True) if y is not None and at is not None]
        outputs = vjp([y for y, _ in seeded], [g for _, g in seeded], [nodes[at] for at in variables])
    return outputs, nodes, inputs


class GraphAudit:
    """Checks every rule of tgrad's graph. Raises Unsupported if the function has no graph."""

    def __init__(self, d: Derivatives, mismatch: Mismatch) -> None:
        outputs, nodes, self._inputs = _traced(d.subject)
        if (output := outputs[mismatch.output]) is None:
            raise Unsupported("its graph has no such gradient")
        self._output, self._x, self._column, self._eps = output, nodes[mismatch.at], mismatch.column, d.eps
        seed = ir.placeholder_like("cotangent", output, tracked=False)
        self._inputs[seed] = one_hot(d.outputs[mismatch.output], mismatch.row).view(seed.shape).to(seed.dtype)
        self._cotangents = {output: seed} | backpropagate([output], [seed], list(self._inputs))
        x = self._inputs[self._x]
        step = d.eps * one_hot(x, mismatch.column).view(x.shape)
        self._points = [Point(self._inputs | {self._x: x.double() + side * step}) for side in (-1, 0, 1)]

    def derivative(self, *, wide: bool) -> float:
        """The element according to the graph, with no kernels involved."""
        point = self._points[1] if wide else Point(self._inputs, wide=False)
        return float(flat(point[self._cotangents[self._x]])[self._column]) if self._x in self._cotangents else 0.0

    def defects(self) -> Iterator[Defect]:
        """From the output back."""
        if not self._output.tracked:
            yield self._defect(self._output, {self._output: self._cotangents[self._output]}, [], [self._output])
            return
        parts: dict[Node, dict[int, Node]] = {}
        for node in reversed(ir.ancestors([self._output])):
            if node.op in (RESULT, CUSTOM_RESULT) and node in self._cotangents:
                parts.setdefault(node.inputs[0], {})[node.attrs.position] = node
            elif node.op.derivative is not None and (node in parts or node in self._cotangents):
                results = {y: self._cotangents[y] for y in (parts[node].values() if node in parts else [node])}
                incoming: Any = self._cotangents.get(node)
                if node in parts:
                    count = tuple_length(node)
                    incoming = [results[parts[node][at]] if at in parts[node] else None for at in range(count)]
                found = node.op.derivative(node, incoming, [x.tracked for x in node.inputs])
                gradients = [(x, g) for x, g in zip(node.inputs, found, strict=True) if x.tracked and g is not None]
                yield self._defect(node, results, gradients, () if node.op is CUSTOM else node.inputs)

    def _defect(
        self, node: Node, results: Mapping[Node, Node], gradients: Sequence[tuple[Node, Node]], operands: Sequence[Node]
    ) -> Defect:
        centre = self._points[1]
        terms = [(centre[g], [point[x] for point in self._points]) for x, g in gradients]
        terms += [(-centre[g], [point[y] for point in self._points]) for y, g in results.items()]
        loose = [x for x in operands if not x.tracked and x.dtype.is_floating_point and self._moves(x)]
        above = ir.ancestors(loose)
        cut = next((x for x in reversed(above) if x.op is STOP and self._moves(x)), None)
        reader = next((x for x in above if cut in x.inputs), node)
        rule = node.op.name if node.op.kind not in (ir.Kind.MARKER, ir.Kind.OPAQUE) else ""
        return Defect(reader.origin, rule, *one_sided(terms, self._eps), cut)

    def _moves(self, x: Node) -> bool:
        return not torch.equal(self._points[0][x].nan_to_num(), self._points[2][x].nan_to_num())
