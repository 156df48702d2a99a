"""Finds the large matrices that need never be in memory, such as the scores of attention.

An implicit matrix is a product with a short inner dimension, or follows from one by elementwise work and views. A
kernel computes it a block at a time, for its reductions, for the products that consume it, and for its thin slices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tgrad.ir import DTYPES, HALVES, Graph, Kind, Node, Shape
from tgrad.ir.calls import MATMUL
from tgrad.ir.indexing import GATHER, SCATTER
from tgrad.ir.markers import CUSTOM, CUSTOM_RESULT
from tgrad.ir.movement import BROADCAST, CONCAT, FLIP, NARROW, PAD, PERMUTE, RESHAPE
from tgrad.ir.size import hint, same
from tgrad.ir.strides import reshape_groups
from tgrad.policy import Policy


class Side(NamedTuple):
    """An axis that counts the rows or the columns of a matrix. All other axes count the members of a batch."""

    axis: int
    run: int | None = None  # if a reshape has folded the batch into it, the length of one member


Frame = tuple[Side, Side]
Frames = Mapping[Node, Frame]


@dataclass(eq=False)
class Region:
    """Implicit matrices that meet, and what becomes of them."""

    matrices: list[Node] = field(default_factory=list)
    consumers: list[Node] = field(default_factory=list)  # the products that take one as an operand
    picked: set[int] = field(default_factory=set)  # 0 if elements are picked from its columns, and 1 if from its rows
    is_stored: bool = False  # one of them is a result, or is scattered
    is_needed_whole: bool = False  # by a library call, a scan or the like


def _is_narrow(width: int, matrix: Node, is_batched: bool, policy: Policy) -> bool:
    """Whether a matrix is much larger than an operand or a result of this width."""
    has_tensor_cores = matrix.dtype in HALVES and policy.is_gpu(matrix.device)
    widening = policy.tensor_core_widening if has_tensor_cores else policy.implicit_widening
    widening *= 1 if is_batched or hint(math.prod(matrix.shape[:-2])) > 1 else policy.unbatched_widening
    return (
        type(width) is int and 0 < width <= policy.implicit_depth and min(hint(matrix.shape[-2:])) >= widening * width
    )


def is_source(node: Node, policy: Policy) -> bool:
    """Whether it is a product that could be implicit."""
    if node.op is not MATMUL or not (node.dtype.is_floating_point and node.dtype in DTYPES):
        return False
    is_large = min(hint(node.shape[-2:])) >= policy.implicit_side and hint(node.numel) >= policy.implicit_elements
    return is_large and _is_narrow(node.inputs[0].shape[-1], node, False, policy)


def frames_of(nodes: Iterable[Node], starts: Callable[[Node], bool], policy: Policy) -> dict[Node, Frame]:
    """For all that follows from the products that `starts` accepts, and is still a matrix."""
    frames: dict[Node, Frame] = {}
    for node in nodes:
        if starts(node):
            frames[node] = Side(node.ndim - 2), Side(node.ndim - 1)
        elif frames and (found := [frames[x] for x in _values_read(node) if x in frames]):
            frame = _frame_after(node, found[0], policy)
            frames |= {node: frame} if frame and all(_agree(each, found[0]) for each in found) else {}
    return frames


def _agree(first: Frame, second: Frame) -> bool:
    """A matrix and a transposed one do."""
    return same(tuple(sorted(first)), tuple(sorted(second)))


def _values_read(node: Node) -> Sequence[Node]:
    if node.op is CUSTOM_RESULT:
        return [node.inputs[0].inputs[node.attrs.position]]
    return () if node.op is CUSTOM else node.inputs[:1] if node.op.kind is Kind.MARKER else node.inputs


def _frame_after(node: Node, frame: Frame, policy: Policy) -> Frame | None:
    if node.op.kind in (Kind.ELEMENTWISE, Kind.MARKER) or node.op is BROADCAST:
        return frame
    if node.op is PERMUTE:
        first, second = (side._replace(axis=node.attrs.order.index(side.axis)) for side in frame)
        return first, second
    if node.op is RESHAPE:
        rows, columns = (_reshaped(side, node, policy) for side in frame)
        return (rows, columns) if rows and columns and rows.axis != columns.axis else None
    if node.op not in (NARROW, PAD, CONCAT, FLIP) or is_thin_slice(node, frame, policy):
        return None
    return None if any(side.axis == node.attrs.axis and side.run is not None for side in frame) else frame


def _reshaped(side: Side, node: Node, policy: Policy) -> Side | None:
    source = node.inputs[0]
    if 0 in source.shape:
        return None
    old, new = next(group for group in reshape_groups(source.shape, node.shape) if side.axis in group[0])
    run = source.shape[side.axis] if side.run is None else side.run
    if old[-1] != side.axis:
        return None
    if same(node.shape[new[-1]], run):
        return Side(new[-1])
    if len(new) == 1:
        return Side(new[-1], run)
    is_split = len(old) == 1 and side.run is None and hint(node.shape[new[-1]]) >= policy.implicit_side
    return Side(new[-1]) if is_split else None


def is_thin_slice(node: Node, frame: Frame, policy: Policy) -> bool:
    """Whether it takes a few rows or columns, and so is an ordinary small value."""
    if node.op is not NARROW or not any(side.axis == node.attrs.axis and side.run is None for side in frame):
        return False
    axis: int = node.attrs.axis
    size, whole = hint((node.shape[axis], node.inputs[0].shape[axis]))
    return size <= 1 or size * policy.small_share <= whole


def is_pick(node: Node, frames: Frames) -> bool:
    """Whether it takes one element of each row or column, as a cross entropy does."""
    if node.op is not GATHER or node.inputs[0] not in frames or not same(node.shape[node.attrs.axis], 1):
        return False
    return node.dtype.is_floating_point and any(side.axis == node.attrs.axis for side in frames[node.inputs[0]])


def consumed_operand(node: Node, frames: Frames, policy: Policy) -> int | None:
    """For a product of an implicit matrix and a narrow one, the position of the former."""
    found = [at for at, x in enumerate(node.inputs) if x in frames] if node.op is MATMUL else []
    if found not in ([0], [1]) or {side.axis for side in frames[node.inputs[found[0]]]} != {
        node.ndim - 2,
        node.ndim - 1,
    }:
        return None
    matrix = node.inputs[found[0]]
    is_folded = any(side.run is not None for side in frames[matrix])
    return found[0] if _is_narrow(node.shape[-1 - found[0]], matrix, is_folded, policy) else None


def dimensions(product: Node) -> Shape:
    return (*product.shape, product.inputs[0].shape[-1])


def _is_deep_classifier(product: Node, policy: Policy) -> bool:
    """For a product whose rows are picked from. Chunks compute no product twice."""
    depth, (rows, classes) = product.inputs[0].shape[-1], hint(product.shape[-2:])
    if policy.is_gpu(product.device):
        return product.dtype not in HALVES and classes > rows and depth > policy.gpu_classifier_depth
    return depth > policy.classifier_depth


def _is_better_implicit(region: Region, policy: Policy) -> bool:
    """One that is stored anyway gains only if products consume it as well."""
    first = min(region.matrices, key=lambda node: node.serial)
    is_for_chunks = region.picked == {1} and first.ndim == 2 and _is_deep_classifier(first, policy)
    return not (region.is_needed_whole or is_for_chunks) and bool(region.consumers or not region.is_stored)


def find_regions(graph: Graph, policy: Policy, chunked: Collection[Shape] = ()) -> tuple[list[Region], Frames]:
    """`chunked` has the dimensions of the products that must be left to chunking."""
    frames = frames_of(graph.nodes, lambda node: is_source(node, policy) and dimensions(node) not in chunked, policy)
    regions: dict[Node, Region] = {}
    for node in graph.nodes if frames else ():
        read = [x for x in _values_read(node) if x in frames]
        if node in frames:
            biases = [x for x in node.inputs[2:] if x in frames and _agree(frames[x], frames[node])]
            follows, read = (biases, [x for x in read if x not in biases]) if node.op is MATMUL else (read, [])
            _join(node, [regions[x] for x in follows], regions)
        for x in read:
            if node not in frames and consumed_operand(node, frames, policy) is not None:
                regions[x].consumers.append(node)
            elif node.op is SCATTER and x is node.inputs[2]:
                regions[x].is_stored = True
            elif is_pick(node, frames) and x is node.inputs[0]:
                regions[x].picked.add([side.axis for side in frames[x]].index(node.attrs.axis))
            elif not (node.op.kind is Kind.REDUCE or is_thin_slice(node, frames[x], policy)):
                regions[x].is_needed_whole = True
    for x in filter(frames.__contains__, graph.outputs):
        regions[x].is_stored = True
    found = [r for r in dict.fromkeys(regions.values()) if _is_better_implicit(r, policy)]
    return found, {x: frames[x] for region in found for x in region.matrices}


def _join(node: Node, met: Sequence[Region], regions: dict[Node, Region]) -> None:
    region, *others = sorted(dict.fromkeys(met), key=lambda each: -len(each.matrices)) or [Region()]
    for other in others:
        region.matrices += other.matrices
        region.consumers += other.consumers
        region.picked |= other.picked
        region.is_stored |= other.is_stored
        region.is_needed_whole |= other.is_needed_whole
        regions.update(dict.fromkeys(other.matrices, region))
    region.matrices.append(node)
    regions[node] = region


def implicit_matrices(graph: Graph, policy: Policy) -> Frames:
    return find_regions(graph, policy)[1]
