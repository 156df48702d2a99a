"""Finds where a huge matrix product flows through row-wise work into something small, as logits do into a loss."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass, field

from tgrad.ir import Graph, Kind, Node, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.indexing import SCATTER
from tgrad.ir.markers import CUSTOM_RESULT
from tgrad.ir.movement import BROADCAST, CONCAT, PAD, PERMUTE, RESHAPE
from tgrad.ir.size import hint
from tgrad.ir.updates import UPDATE
from tgrad.policy import Policy
from tgrad.rewrites.implicit_matrices import implicit_matrices

_IDLE_ALLOWANCE = 1.1  # times the waves of the best chunk, which may take twice the memory


@dataclass
class RowRegion:
    """`rows` gives, for each value that can be computed a few rows at a time, the axes that count its rows."""

    products: list[Node]
    policy: Policy
    rows: dict[Node, range] = field(default_factory=dict)
    folds: list[Node] = field(default_factory=list)  # reductions and products over all the rows
    escaping: dict[Node, None] = field(default_factory=dict)  # row-wise values that are needed whole

    @property
    def row_count(self) -> int:
        return self.products[0].shape[0]

    def is_large(self, node: Node) -> bool:
        is_narrow_product = node.op is MATMUL and node not in self.products
        return not is_narrow_product and self.policy.small_share * hint(node.numel) > hint(self.products[0].numel)


def rows_per_chunk(product: Node, policy: Policy) -> int:
    """Each chunk reads the whole weight again, so it has to be nearly as large."""
    (count, width), depth = hint((product.shape, product.inputs[0].shape[1]))
    row_bytes = width * product.dtype.itemsize
    fitting = policy.chunk_bytes // row_bytes // 16 * 16  # rounded down to a multiple of 16
    rows = max(fitting, depth // 2, math.ceil(count / policy.most_chunks), 1)
    is_gpu = policy.is_gpu(product.device)
    return _rows_that_fill_a_gpu(max(rows, policy.gpu_chunk_rows), count, width, depth, policy) if is_gpu else rows


def _rows_that_fill_a_gpu(least: int, count: int, width: int, depth: int, policy: Policy) -> int:
    """Up to twice the least, in whole tiles: the fewest that fill the waves of the product and its input's gradient."""
    tile = policy.gpu_tile

    def waves(rows: int, columns: int) -> int:
        return math.ceil(math.ceil(rows / tile) * math.ceil(columns / tile) / policy.gpu_processors)

    def cost(rows: int) -> int:
        chunks = [min(rows, count - start) for start in range(0, count, rows)]
        return sum(waves(chunk, width) * depth + waves(chunk, depth) * width for chunk in chunks)

    least = math.ceil(least / tile) * tile
    most = max(min(count // policy.fewest_chunks, 2 * least), least)
    costs = {rows: cost(rows) for rows in range(least, most + 1, tile)}
    affordable = _IDLE_ALLOWANCE * min(costs.values())
    return next(rows for rows in costs if costs[rows] <= affordable)


def _is_huge_product(node: Node, policy: Policy) -> bool:
    if node.op is not MATMUL or node.ndim != 2 or node.nbytes < policy.fewest_chunks * policy.chunk_bytes:
        return False
    (count, width), depth = hint((node.shape, node.inputs[0].shape[1]))
    return width >= policy.chunked_widening * depth and count >= policy.fewest_chunks * rows_per_chunk(node, policy)


def find_regions(graph: Graph, policy: Policy) -> list[RowRegion]:
    """The regions that nothing large escapes from. Products that meet, as in distillation, share one."""
    regions: list[RowRegion] = []
    huge = [node for node in graph.nodes if _is_huge_product(node, policy)]
    implicit = implicit_matrices(graph, policy) if huge else {}
    for product in [node for node in huge if node not in implicit]:
        region = _grown([product], graph, policy)
        for other in [other for other in regions if other.rows.keys() & region.rows.keys()]:
            regions.remove(other)
            region = _grown([*other.products, *region.products], graph, policy)
        regions.append(region)
    return [region for region in regions if not any(map(region.is_large, region.escaping))]


def loss_regions(graph: Graph, policy: Policy) -> list[RowRegion]:
    """The regions that a backward pass recomputes. One without a reduction is a layer, whose values are saved."""
    regions = find_regions(graph, policy)
    return [r for r in regions if any(x.op.kind is Kind.REDUCE for x in (*r.rows, *r.folds))]


def _grown(products: list[Node], graph: Graph, policy: Policy) -> RowRegion:
    region = RowRegion(products, policy)
    late: set[Node] = set()  # known only after the last chunk
    for node in graph.nodes:
        inside = [x for x in node.inputs if x in region.rows]
        waits = any(x in late or (x.op is MATMUL and x in region.rows and x not in products) for x in node.inputs)
        if node in products and not waits and node.shape[0] == region.row_count:
            region.rows[node] = range(1)
        elif inside and not waits and (axes := _row_axes(node, region)) is not None:
            region.rows[node] = axes
        elif inside and not waits and _is_fold(node, region):
            region.folds.append(node)
            late.add(node)
        elif inside or waits:
            region.escaping.update(dict.fromkeys(inside))
            late.add(node)
    region.escaping.update(dict.fromkeys(x for x in (*graph.effects, *graph.outputs) if x in region.rows))
    return region


def _row_axes(node: Node, region: RowRegion) -> range | None:
    if node.op is UPDATE:
        return region.rows.get(node.inputs[0])
    found = {region.rows[x] for x in node.inputs if x in region.rows}
    if len(found) != 1:
        return None
    (axes,), source = found, node.inputs[0]
    if node.op is CUSTOM_RESULT:  # the operands of its rule may have their rows anywhere
        return region.rows.get(source.inputs[node.attrs.position])
    if node.op.kind in (Kind.ELEMENTWISE, Kind.MARKER):
        return axes
    if node.op is RESHAPE:
        return _reshaped_axes(axes, source.shape, node.shape)
    if node.op is PERMUTE:
        start = node.attrs.order.index(axes.start)
        stay_together = node.attrs.order[start : start + len(axes)] == tuple(axes)
        return range(start, start + len(axes)) if stay_together else None
    if node.op is MATMUL:
        return axes if node.ndim == 2 and axes == range(1) and node.inputs[1] not in region.rows else None
    if node.op is BROADCAST:
        return axes if all(node.shape[axis] == source.shape[axis] for axis in axes) else None
    if node.op.kind in (Kind.OPAQUE, Kind.CONTRACT):
        return None
    touched = node.attrs.axes if node.op.kind is Kind.REDUCE else [node.attrs.axis]
    return None if any(axis in axes for axis in touched) else axes


def operand_rows(node: Node, axes: range) -> range | None:
    """For a node that is cheap to compute a few rows at a time, the axes that count those rows in its operands."""
    if node.op.kind is Kind.ELEMENTWISE:
        return axes
    if node.op is RESHAPE:
        return _reshaped_axes(axes, node.shape, node.inputs[0].shape)
    if node.op is PERMUTE:
        start = node.attrs.order[axes.start]
        return range(start, start + len(axes)) if len(axes) == 1 else None
    return axes if node.op in (SCATTER, PAD, CONCAT) and node.attrs.axis not in axes else None


def _reshaped_axes(axes: range, old: Shape, new: Shape) -> range | None:
    """The axes of `new` that count the same rows, or None if the reshape mixes rows with other axes."""
    before, through = math.prod(old[: axes.start]), math.prod(old[: axes.stop])
    leading = list(itertools.accumulate(new, operator.mul, initial=1))  # the product of the sizes before each axis
    if before not in leading or through not in leading:
        return None
    start = max(axis for axis, product in enumerate(leading) if product == before)
    return range(start, leading.index(through))


def _is_fold(node: Node, region: RowRegion) -> bool:
    if node.op.kind is Kind.REDUCE:
        source = node.inputs[0]
        return all(axis in node.attrs.axes or source.shape[axis] == 1 for axis in region.rows[source])
    if node.op is not MATMUL or node.ndim != 2 or any(bias in region.rows for bias in node.inputs[2:]):
        return False
    left, right = node.inputs[:2]
    columns, rows = range(1, 2), range(1)
    return region.rows.get(left, columns) == columns and region.rows.get(right, rows) == rows
