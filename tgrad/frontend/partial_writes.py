"""The ops that write to some elements of a tensor, and which elements those are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tgrad import ir
from tgrad.frontend import schemas
from tgrad.frontend.out_of_memory import is_out_of_memory
from tgrad.frontend.schemas import Op, aten
from tgrad.frontend.values import storage_offset
from tgrad.ir import Shape, TensorType
from tgrad.ir.elementwise import RequirementFailed
from tgrad.ir.size import concrete, hint
from tgrad.ir.strides import may_overlap
from tgrad.ir.updates import Journal


class Window(NamedTuple):
    """Where a view lies in its base."""

    shape: Shape
    strides: Shape
    offset: int

    def of(self, base: torch.Tensor) -> torch.Tensor:
        shape, strides, offset = concrete(self)
        if shape == base.shape and strides == base.stride():
            return base
        return base.as_strided(shape, strides, base.storage_offset() + offset)


def window_of(view: torch.Tensor, base: TensorType, base_offset: int) -> Window | None:
    """None unless the view's elements are plain, distinct elements of the base."""
    reads_same_values = view.dtype == base.dtype and view.dtype in ir.DTYPES and not view.is_neg()
    (shape, strides, _, _), offset = TensorType.of(view), storage_offset(view)
    if not reads_same_values or offset is None or may_overlap(shape, strides) or may_overlap(base.shape, base.strides):
        return None
    return Window(shape, strides, offset - base_offset)


class Indexing(NamedTuple):
    """How a family of ops picks elements. Each function takes the op's own arguments, the written view first."""

    count: Callable[[Sequence[Any]], int]
    read: Callable[[Sequence[Any]], torch.Tensor]
    write: Callable[[Sequence[Any], torch.Tensor], object]


def _count_by_subscript(view: torch.Tensor, subscript: Sequence[torch.Tensor | None]) -> int:
    indexed = {axis: tuple(index.shape) for axis, index in enumerate(subscript) if index is not None}
    picks = math.prod(ir.common_shape(list(indexed.values())))
    return picks * math.prod(size for axis, size in enumerate(view.shape) if axis not in indexed)


def _as_subscript(args: Sequence[Any]) -> list[Any]:
    view, axis, index = args[:3]
    return [view, [*[None] * (axis % view.ndim), index]]


_WHOLE = Indexing(lambda args: args[0].numel(), lambda args: args[0].clone(), lambda args, y: args[0].copy_(y))
_BY_SUBSCRIPT = Indexing(
    lambda args: _count_by_subscript(*args[:2]),
    lambda args: aten.index.Tensor(*args[:2]),
    lambda args, y: aten.index_put_.default(*args[:2], y),
)
_BY_SLICES = Indexing(
    lambda args: _BY_SUBSCRIPT.count(_as_subscript(args)),
    lambda args: args[0].index_select(*args[1:3]),
    lambda args, y: args[0].index_copy_(args[1], args[2].long(), y),
)
_BY_SIGNED_SLICES = Indexing(
    _BY_SLICES.count,
    lambda args: _BY_SUBSCRIPT.read(_as_subscript(args)),
    lambda args, y: _BY_SUBSCRIPT.write(_as_subscript(args), y),
)
_BY_ELEMENTS = Indexing(
    lambda args: args[2].numel(),
    lambda args: args[0].gather(*args[1:3]),
    lambda args, y: args[0].scatter_(*args[1:3], y),
)
_BY_FLAT_INDEX = Indexing(
    lambda args: args[1].numel(), lambda args: args[0].take(args[1]), lambda args, y: args[0].put_(args[1], y)
)
_INDEXINGS = {
    **dict.fromkeys(["index_put_", "_index_put_impl_"], _BY_SUBSCRIPT),
    **dict.fromkeys(["index_copy_", "index_add_", "index_reduce_"], _BY_SLICES),
    **dict.fromkeys(["scatter_", "scatter_add_", "scatter_reduce_"], _BY_ELEMENTS),
    "index_fill_": _BY_SIGNED_SLICES,
    "put_": _BY_FLAT_INDEX,
}


def indexing_of(op: Op, args: Sequence[Any]) -> Indexing | None:
    """None unless the op writes to its first argument at indices."""
    indexing = _INDEXINGS.get(schemas.name_of(op)) if op.namespace == "aten" else None
    if indexing is _BY_SUBSCRIPT and schemas.shape_depends_on_values(aten.index.Tensor, args):
        return None  # a mask is about as large as the tensor
    return indexing if indexing is not None and args[0].ndim else None


class Part(NamedTuple):
    """The elements of a base that one op writes."""

    window: Window
    indexing: Indexing
    args: Sequence[Any]  # the op's, after the view
    elements: int

    def read(self, base: torch.Tensor) -> torch.Tensor:
        return self.indexing.read([self.window.of(base), *self.args])

    def write(self, base: torch.Tensor, values: torch.Tensor) -> None:
        self.indexing.write([self.window.of(base), *self.args], values)


def written_part(window: Window, op: Op, args: Sequence[Any]) -> Part:
    """With indices of its own, since the op's may change afterwards."""
    if (indexing := indexing_of(op, args)) is None:
        return Part(window, _WHOLE, (), _WHOLE.count(args))
    copies = schemas.map_instances(torch.Tensor, lambda x: None if x.is_floating_point() else x.clone(), args[1:])
    return Part(window, indexing, copies, indexing.count(args))


@dataclass(frozen=True, eq=False)
class SliceWrite:
    """Copies its one operand into a view."""

    window: Window
    operands: Sequence[TensorType]
    name: str = "copy_"

    @property
    def signature(self) -> Hashable:
        return self.window, *self.operands

    @property
    def elements(self) -> int:
        return math.prod(hint(self.window.shape))

    def apply(self, base: torch.Tensor, operands: Sequence[torch.Tensor], journal: Journal | None) -> None:
        view = self.window.of(base)
        if journal is not None:
            journal.append(functools.partial(view.copy_, view.clone()))
        view.copy_(operands[0])


@dataclass(frozen=True, eq=False)
class IndexedWrite:
    """Runs the function's own op on a view."""

    window: Window
    operands: Sequence[TensorType]
    elements: int
    indexing: Indexing
    op: Op
    args: Sequence[Any]  # after the first, with a Slot in place of each tensor
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return schemas.name_of(self.op)

    def apply(self, base: torch.Tensor, operands: Sequence[torch.Tensor], journal: Journal | None) -> None:
        args = [self.window.of(base), *schemas.filled(concrete(self.args), operands)]
        if journal is not None:
            try:
                journal.append(functools.partial(self.indexing.write, args, self.indexing.read(args)))
            except (IndexError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise RequirementFailed("index out of range") from error
        self.op(*args, **concrete(self.kwargs))
