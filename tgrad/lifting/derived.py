"""The graphs that the transforms make of a graph. Each is a Differentiable again, so they nest in any order."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tgrad import ir
from tgrad.autodiff import forward
from tgrad.autodiff.custom_rules import has_nonlinear_rule, in_grad_mode
from tgrad.autodiff.differentiable import Differentiable, Result
from tgrad.autodiff.partition import choose_saved
from tgrad.autodiff.reverse import backpropagate, vjp
from tgrad.errors import Unsupported
from tgrad.ir import Graph, Node, Shape
from tgrad.ir.markers import STOP
from tgrad.ir.strides import dense_strides
from tgrad.lifting.batching import Batch, stacked_strides
from tgrad.policy import Policy
from tgrad.rewrites.ownership import Request, Sharing, memory_of

Flags = tuple[bool, ...]


def varying_results(source: Differentiable, inputs: Flags) -> Flags:
    """Which results require grad if these inputs do."""
    varying = set(itertools.compress(source.graph.inputs, inputs))
    for node in source.graph.nodes:
        if node.op is not STOP and not varying.isdisjoint(node.inputs):
            varying.add(node)
    return tuple(result.requires_grad and result.node in varying for result in source.results)


def _with_results(
    source: Differentiable, inputs: Sequence[Node], results: Sequence[Result], effects: Sequence[Node]
) -> Differentiable:
    """The inputs' strides only stand for the order of their axes, until a program is built."""
    known = zip(inputs, source.input_strides, strict=False)
    strides = [*(stacked_strides(x.shape[1:], old) if x.ndim > len(old) else old for x, old in known)]
    strides += [dense_strides(x.shape) for x in inputs[len(strides) :]]
    graph = Graph(inputs, [result.node for result in results], effects)
    return replace(source, graph=graph, input_strides=strides, results=results)


def for_tensors(source: Differentiable, strides: Sequence[Shape], requires_grad: Flags) -> Differentiable:
    """For plain tensors, under ordinary autograd."""
    flagged = zip(source.graph.inputs, requires_grad, strict=True)
    inputs = [ir.placeholder_like(x.attrs.name, x, tracked=flag) for x, flag in flagged]
    graph = source.graph.rebuilt(dict(zip(source.graph.inputs, inputs, strict=True)))
    results = [
        result._replace(node=node, requires_grad=flag)
        for result, node, flag in zip(
            source.results, graph.outputs, varying_results(source, requires_grad), strict=True
        )
    ]
    return replace(_with_results(source, inputs, results, graph.effects), input_strides=strides)


def batched(source: Differentiable, is_batched: Flags, size: int, randomness: str) -> tuple[Differentiable, Flags]:
    """With a first axis of `size` on these inputs. Also tells which results have one."""
    graph, batch, inputs = source.graph, Batch(size, randomness), []
    for x, is_own in zip(graph.inputs, is_batched, strict=True):
        shape = (size, *x.shape) if is_own else x.shape
        inputs.append(ir.placeholder(x.attrs.name, shape, x.dtype, x.device, tracked=x.tracked))
        batch.bind(x, inputs[-1], is_own)
    # A call that has a batch axis is built as the list of its results.
    effects = [x[0].inputs[0] if isinstance(x, list) else x for x in batch.build(graph.effects)]
    results = [
        old._replace(
            node=new, strides=stacked_strides(old.node.shape, old.strides) if batch.is_batched(y) else old.strides
        )
        for old, y, new in zip(source.results, graph.outputs, batch.build(graph.outputs), strict=True)
    ]
    return _with_results(source, inputs, results, effects), tuple(map(batch.is_batched, graph.outputs))


def with_tangents(source: Differentiable, is_dual: Flags) -> tuple[Differentiable, Flags]:
    """With these inputs' tangents after the inputs, and the results' after the results. Also tells which have one."""
    graph, has_tangent = source.graph, varying_results(source, is_dual)
    primals = list(itertools.compress(graph.inputs, is_dual))
    results = list(itertools.compress(source.results, has_tangent))
    outputs = [result.node for result in results]
    if any(map(has_nonlinear_rule, ir.ancestors(outputs))):
        raise Unsupported("it applies a custom Function whose backward is not linear, in forward mode")
    # A backward pass has no eager run to fall back on, and its ops' own gradients have passed this test.
    if not source.order and (name := forward.first_not_transposable(outputs, primals)) is not None:
        raise Unsupported(f"tgrad cannot derive forward mode from the gradient of `{name}`")
    tangents = [ir.placeholder_like(f"tangent_{x.attrs.name}", x, tracked=True) for x in primals]
    pushed = [
        ir.full_like(y, 0) if t is None else t
        for y, t in zip(outputs, forward.jvp(outputs, tangents, primals), strict=True)
    ]
    added = [
        Result(t, result.strides, requires_grad=True, name=result.name)
        for result, t in zip(results, in_grad_mode(pushed, True), strict=True)
    ]
    return _with_results(source, [*graph.inputs, *tangents], [*source.results, *added], graph.effects), has_tangent


class _Hidden(Result):
    """A saved value. Only a backward pass reads it, so any layout will do."""

    def request(self, sharing: Sharing) -> Request:
        return Request(None, Sharing.ANY, "saved")


class Saving(NamedTuple):
    """A graph that also gives what its backward pass needs."""

    source: Differentiable
    wanted: Flags  # the inputs that are differentiated by
    saved: Sequence[Node]
    places: Sequence[int]  # of each saved value among the inputs and then the results


def saving(source: Differentiable, wanted: Flags, policy: Policy) -> Saving:
    """A gradient's graph saves just its inputs: `torch.func.grad` records it, though few go on to differentiate it."""
    graph = source.graph
    if source.order:
        return Saving(source, wanted, graph.inputs, range(len(graph.inputs)))
    volatile = [graph.inputs[at] for at in source.volatile_inputs]
    saved = _saved_values(source, wanted, volatile, policy)
    places = {x: at for at, x in enumerate(graph.inputs) if x not in volatile}
    results = list(source.results)
    for node in [x for x in saved if x not in places]:
        places[node] = len(graph.inputs) + len(results)
        kind = Result if memory_of(node) in volatile else _Hidden
        results.append(kind(node, dense_strides(node.shape), requires_grad=node.tracked))
    with_hidden = _with_results(source, graph.inputs, results, graph.effects)
    return Saving(with_hidden, wanted, saved, [places[x] for x in saved])


def _saved_values(source: Differentiable, wanted: Flags, volatile: Collection[Node], policy: Policy) -> list[Node]:
    graph = source.graph
    outputs = [result.node for result in source.results if result.requires_grad]
    cotangents = [ir.placeholder_like("cotangent", y, tracked=True) for y in outputs]
    flows = backpropagate(outputs, cotangents, graph.inputs)
    gradients = vjp(outputs, cotangents, list(itertools.compress(graph.inputs, wanted)))
    # The two passes may get different batches, and so could not cut a huge product alike. It is saved whole.
    whole = replace(policy, chunk_bytes=sys.maxsize)
    found = [g for g in gradients if g is not None]
    return choose_saved(graph, found, cotangents, flows, [*graph.outputs, *volatile], whole)[0]


def gradients(after: Saving, present: Flags, create_graph: bool) -> tuple[Differentiable, list[int]]:
    """From the saved values and the cotangents that are present. Also gives the input that each result belongs to."""
    source, inputs = after.source, after.source.graph.inputs
    outputs = list(itertools.compress(source.graph.outputs, present))
    cotangents = [ir.placeholder_like("grad_out", y, tracked=True) for y in outputs]
    wanted = [at for at, flag in enumerate(after.wanted) if flag]
    found = zip(wanted, vjp(outputs, cotangents, [inputs[at] for at in wanted]), strict=True)
    by_input = {at: g for at, g in found if g is not None}
    given = [ir.placeholder_like(x.attrs.name if x in inputs else "saved", x, tracked=x.tracked) for x in after.saved]
    nodes = ir.rebuild(in_grad_mode(list(by_input.values()), create_graph), dict(zip(after.saved, given, strict=True)))
    graph = Graph([*given, *cotangents], nodes)
    if not set(inputs).isdisjoint(graph.nodes):
        raise RuntimeError("tgrad did not save a value that this gradient needs")
    results = [
        Result(g, dense_strides(g.shape, source.input_strides[at]), requires_grad=True, name=inputs[at].attrs.name)
        for at, g in zip(by_input, nodes, strict=True)
    ]
    strides = [dense_strides(x.shape) for x in graph.inputs]
    return Differentiable(graph, strides, results, order=source.order + 1), list(by_input)
