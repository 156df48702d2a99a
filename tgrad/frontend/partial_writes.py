"""The ops that write to some elements of a tensor, and which elements those are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tgrad import ir
from tgrad.frontend import schemas
from tgrad.frontend.schemas import Op, aten
from tgrad.ir import Shape, TensorType
from tgrad.ir.strides import may_overlap

_BY_SLICES = {"index_copy_", "index_add_", "index_fill_", "index_reduce_"}
_BY_ELEMENTS = {"scatter_", "scatter_add_", "scatter_reduce_"}
_BY_SUBSCRIPT = {"index_put_", "_index_put_impl_"}
_INDEXED = {"put_", *_BY_SLICES, *_BY_ELEMENTS, *_BY_SUBSCRIPT}


class Window(NamedTuple):
    """Where a view lies in its base."""

    shape: Shape
    strides: Shape
    offset: int

    def of(self, base: torch.Tensor) -> torch.Tensor:
        if self.shape == base.shape and self.strides == base.stride():
            return base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def window_of(view: torch.Tensor, base: TensorType, base_offset: int) -> Window | None:
    """None unless the view's elements are plain, distinct elements of the base."""
    reads_same_values = view.dtype == base.dtype and view.dtype in ir.DTYPES and not view.is_neg()
    if not reads_same_values or may_overlap(view.shape, view.stride()) or may_overlap(base.shape, base.strides):
        return None
    return Window(tuple(view.shape), view.stride(), int(view.storage_offset()) - base_offset)


class Selection(NamedTuple):
    """Some elements of a view: how many, and how to read and write them."""

    elements: int
    read: Callable[[torch.Tensor], torch.Tensor]
    write: Callable[[torch.Tensor, torch.Tensor], object]


class Part(NamedTuple):
    """The elements of a base that one op writes."""

    window: Window
    selection: Selection

    def read(self, base: torch.Tensor) -> torch.Tensor:
        return self.selection.read(self.window.of(base))

    def write(self, base: torch.Tensor, values: torch.Tensor) -> None:
        self.selection.write(self.window.of(base), values)


def written_part(window: Window, op: Op, args: Sequence[Any]) -> Part:
    """With indices of its own, since the op's may change afterwards."""
    if selected_by(op, args) is None:
        return Part(window, Selection(math.prod(window.shape), torch.Tensor.clone, torch.Tensor.copy_))
    copies = schemas.map_instances(torch.Tensor, lambda x: x if x.is_floating_point() else x.clone(), args[1:])
    selection = selected_by(op, [args[0], *copies])
    assert selection is not None
    return Part(window, selection)


def selected_by(op: Op, args: Sequence[Any]) -> Selection | None:
    """The elements of its first argument that an op writes at indices. None for any other op."""
    name = schemas.name_of(op)
    if op.namespace != "aten" or name not in _INDEXED or not (shape := args[0].shape):
        return None
    if name in _BY_ELEMENTS:
        axis, index = args[1:3]
        return Selection(
            index.numel(), lambda x: aten.gather.default(x, axis, index), lambda x, y: x.scatter_(axis, index, y)
        )
    if name == "put_":
        index = args[1]
        return Selection(index.numel(), lambda x: aten.take.default(x, index), lambda x, y: x.put_(index, y))
    if name in _BY_SLICES:
        subscript = [*[None] * (args[1] % len(shape)), args[2]]
    elif schemas.shape_depends_on_values(aten.index.Tensor, args):  # a mask is as large as the tensor
        return None
    else:
        subscript = args[1]
    indexed = {axis: index.shape for axis, index in enumerate(subscript) if index is not None}
    picks = math.prod(ir.common_shape(list(indexed.values())))
    each = math.prod(size for axis, size in enumerate(shape) if axis not in indexed)
    return Selection(
        picks * each, lambda x: aten.index.Tensor(x, subscript), lambda x, y: aten.index_put_.default(x, subscript, y)
    )


@dataclass(frozen=True, eq=False)
class SliceWrite:
    """Copies its one operand into a view."""

    window: Window
    operands: Sequence[TensorType]
    name: str = "copy_"

    @property
    def elements(self) -> int:
        return math.prod(self.window.shape)

    def apply(self, base: torch.Tensor, *operands: torch.Tensor) -> None:
        self.window.of(base).copy_(operands[0])

    def backup(self, base: torch.Tensor, *operands: torch.Tensor) -> Callable[[], object]:
        view = self.window.of(base)
        return functools.partial(view.copy_, view.clone())


@dataclass(frozen=True, eq=False)
class IndexedWrite:
    """Runs the function's own op on a view."""

    window: Window
    operands: Sequence[TensorType]
    elements: int
    op: Op
    args: Sequence[Any]  # after the first, with a Slot in place of each tensor
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return schemas.name_of(self.op)

    def _arguments(self, base: torch.Tensor, operands: Sequence[torch.Tensor]) -> list[Any]:
        return [self.window.of(base), *(schemas.filled(value, operands) for value in self.args)]

    def apply(self, base: torch.Tensor, *operands: torch.Tensor) -> None:
        self.op(*self._arguments(base, operands), **self.kwargs)

    def backup(self, base: torch.Tensor, *operands: torch.Tensor) -> Callable[[], object]:
        part = written_part(self.window, self.op, self._arguments(base, operands))
        return functools.partial(part.write, base, part.read(base))
