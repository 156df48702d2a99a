"""Folds a sum into the matrix product before it, where the sum would otherwise be a kernel of its own."""

from __future__ import annotations

from collections import defaultdict

from tgrad import ir
from tgrad.ir import Graph, Kind, Node
from tgrad.ir.calls import MATMUL
from tgrad.ir.movement import BROADCAST, PERMUTE, RESHAPE
from tgrad.rewrites.ownership import viewed_base


def fold_products(graph: Graph) -> Graph:
    """For a simplified graph. Sums that feed more elementwise work are left to fuse with that."""
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
    for output in graph.outputs:
        readers[output].append(None)
    in_memory = {
        viewed_base(x) for x, found in readers.items() if any(r is None or r.op.kind is Kind.OPAQUE for r in found)
    }
    if not any(node.op.name == "add" for node in in_memory):
        return graph

    new: dict[Node, Node] = {}
    sums = set(in_memory)
    for node in reversed(graph.nodes):  # a chain of sums of products, as a shared weight's gradient is
        if node in sums and node.op.name == "add" and any(_lone_product(x, readers) is not None for x in node.inputs):
            sums.update(x for x in node.inputs if len(readers[x]) == 1)
    for node in graph.nodes:
        new[node] = node.with_inputs([new[x] for x in node.inputs])
        if node in sums and node.op.name == "add":
            for old, other in (node.inputs[::-1], node.inputs):
                addend = viewed_base(new[other])
                if _lone_product(old, readers) is not None and addend.op.kind in (Kind.INPUT, Kind.OPAQUE):
                    with ir.coming_from(node.origin):
                        if (folded := _with_bias(new[old], new[other])) is not None:
                            new[node] = folded
                            break
    return Graph(graph.inputs, [new[x] for x in graph.outputs], [new[x] for x in graph.effects])


def _lone_product(x: Node, readers: dict[Node, list[Node | None]]) -> Node | None:
    product = x.inputs[0] if x.op in (PERMUTE, RESHAPE) else x
    is_lone = len(readers[x]) == len(readers[product]) == 1
    return product if is_lone and product.op is MATMUL and len(product.inputs) == 2 else None


def _with_bias(x: Node, bias: Node) -> Node | None:
    if x.op is MATMUL:
        return ir.matmul(*x.inputs, bias.inputs[0] if bias.op is BROADCAST else bias)
    product = x.inputs[0]
    if bias.op is x.op and bias.attrs == x.attrs and bias.inputs[0].shape == product.shape:
        return x.with_inputs([ir.matmul(*product.inputs, bias.inputs[0])])
    if (
        x.op is RESHAPE
        and bias.op is BROADCAST
        and bias.inputs[0].numel == bias.inputs[0].shape[-1] == product.shape[-1]
    ):
        row = ir.reshape(bias.inputs[0], (*[1] * (product.ndim - 1), product.shape[-1]))
        return x.with_inputs([ir.matmul(*product.inputs, row)])
    return None
