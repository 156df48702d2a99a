"""Turns views and in-place writes into pure values.

A `Cell` is a piece of memory and its present value. An `Alias` reaches a cell through view ops. A `History` says
where autograd would send a gradient; it is separate because `detach` and `no_grad` change it and not the memory.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tgrad import ir, torch_private
from tgrad.autodiff.reverse import vjp
from tgrad.errors import Unsupported
from tgrad.frontend.partial_writes import SliceWrite, Window, window_of
from tgrad.frontend.values import library_type, packed_type, storage_offset
from tgrad.ir import Node, TensorType
from tgrad.ir.markers import named
from tgrad.ir.size import hint
from tgrad.ir.sources import CONST
from tgrad.ir.strides import dense_strides, same_layout
from tgrad.ir.updates import PartialWrite, update

BoundWrite = tuple[PartialWrite, list[Node]]  # with its operands after the base


@dataclass(eq=False)
class Cell:
    value: Node
    type: TensorType
    is_complex: bool
    offset: int  # of its first element in the storage
    source: torch.Tensor | None = None  # the tensor from outside the call that owns this memory
    written: bool = False
    version: int | None = None  # of `source` before any write, if that is known
    frozen: bool = False  # another cell stands for the same memory, so neither may be written
    detached: list[History] = field(default_factory=list)
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def bumped_version(self) -> bool:
        """Whether eager's writes bumped the version of `source`. BatchNorm's do not, nor do those through `.data`."""
        return self.source is None or self.version is None or torch_private.version(self.source) != self.version


@dataclass(eq=False)
class History:
    owner: Node | None  # a value of the whole cell; None where gradients stop
    # Autograd saves a result by detaching it, and gives the detached tensor its history back when it is needed.
    detached_from: Node | None = None
    detached_by_autograd: bool = False


@dataclass(frozen=True)
class ViewOp:
    """One view op. `lower` does it to a node and `replay` to a tensor."""

    lower: Callable[[Node], Node]
    replay: Callable[[torch.Tensor], torch.Tensor]
    writable: bool = True


@dataclass(eq=False)
class Alias:
    cell: Cell
    history: History
    view_ops: tuple[ViewOp, ...] = ()
    views: dict[Node, Node] = field(default_factory=dict)

    def view_of(self, whole: Node) -> Node:
        if whole not in self.views:
            self.views[whole] = _through(self.view_ops, whole)
        return self.views[whole]


def _through(view_ops: tuple[ViewOp, ...], node: Node) -> Node:
    for view_op in view_ops:
        node = view_op.lower(node)
    return node


def written_through(view_of: Callable[[Node], Node], whole: Node, new: Node) -> Node:
    """`whole` with a view of it replaced. A view is a linear map, and its transpose puts elements back in place."""
    dtype = whole.dtype if whole.dtype.is_floating_point else torch.float32
    probe = ir.placeholder("whole", whole.shape, dtype, whole.device, tracked=True)
    view = view_of(probe)
    slot = ir.placeholder_like("view", view, tracked=False)
    (transposed,) = vjp([view], [slot], [probe])
    assert transposed is not None

    def retype(node: Node) -> Node:
        return ir.cast(node, whole.dtype) if node.op is CONST and node.dtype == dtype else node

    (placed,) = ir.rebuild([transposed], {slot: new}, retype)
    covered = ir.ne(ir.rebuild([transposed], {slot: ir.full_like(slot, 1)})[0], 0)
    return placed if ir.constant_of(covered) else ir.where(covered, placed, whole)


class Memory:
    """Every tensor that the traced code has touched. `on_unknown` must bind a tensor that it has not."""

    def __init__(self, on_unknown: Callable[[torch.Tensor], None]) -> None:
        self._aliases: Any = WeakIdKeyDictionary()
        self.on_unknown: Callable[[torch.Tensor], None] | None = on_unknown
        self._newest = self._newest_protected = -1
        self.names_tensors = False
        self._tags = itertools.count()

    def named(self, value: Node) -> Node:
        """Any tensor may turn out to be one whose gradient somebody looks at, so each gets a node of its own."""
        return named(value, next(self._tags)) if self._is_naming else value

    @property
    def _is_naming(self) -> bool:
        return self.names_tensors and self._newest_protected < 0

    def alias(self, tensor: torch.Tensor) -> Alias:
        if tensor not in self._aliases and self.on_unknown:
            self.on_unknown(tensor)
        alias: Alias = self._aliases[tensor]
        return alias

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor in self._aliases

    @property
    def newest(self) -> int:
        """The serial of the last cell."""
        return self._newest

    def aliases(self) -> list[tuple[torch.Tensor, Alias]]:
        """Of the tensors that are alive."""
        return list(self._aliases.items())

    def forget(self, tensor: torch.Tensor) -> None:
        del self._aliases[tensor]

    def is_whole(self, tensor: torch.Tensor) -> bool:
        return math.prod(packed_type(tensor).shape) == self.alias(tensor).cell.value.numel

    def bind(self, tensor: torch.Tensor, value: Node, *, external: bool = False) -> Cell:
        """Makes `tensor` the owner of new memory that holds `value`."""
        value = value if external else self.named(value)
        cell = Cell(value, library_type(tensor), tensor.is_complex(), storage_offset(tensor))
        if external:
            cell.source, cell.version = tensor, torch_private.version(tensor)
        self._aliases[tensor] = Alias(cell, History(value if external or torch.is_grad_enabled() else None))
        self._newest = cell.serial
        return cell

    def bind_view(self, view: torch.Tensor, source: torch.Tensor, view_op: ViewOp) -> None:
        parent = self.alias(source)
        self.owner(source)
        history = parent.history if torch.is_grad_enabled() or view is source else History(None)
        if self._is_naming:
            lower, tag = view_op.lower, next(self._tags)
            view_op = replace(view_op, lower=lambda node: named(lower(node), tag))
        self._aliases[view] = Alias(parent.cell, history, (*parent.view_ops, view_op))

    def restride(self, tensor: torch.Tensor) -> bool:
        """Follows a change that moved no element, like the one by which global pooling marks a channels-last result."""
        alias, new = self.alias(tensor), packed_type(tensor)
        old = alias.cell.type
        is_own = not (alias.view_ops or storage_offset(tensor)) and alias.cell.source is None
        stays = is_own and new.shape == old.shape and same_layout(old.shape, old.strides, new.strides)
        if stays:
            alias.cell.type = new
        return stays

    def bind_detached(self, detached: torch.Tensor, source: torch.Tensor) -> None:
        parent = self.alias(source)
        # Autograd may be halfway through attaching `source` to its graph, so its flags cannot be trusted yet.
        origin = parent.history.detached_from if parent.history.owner is None else parent.history.owner
        history = History(None, origin, torch_private.inside_backward())
        parent.cell.detached.append(history)
        self._aliases[detached] = Alias(parent.cell, history, parent.view_ops, parent.views)

    def owner(self, tensor: torch.Tensor) -> Node | None:
        """The value of the whole cell that gradients of `tensor` flow to."""
        alias = self.alias(tensor)
        history = alias.history
        if tensor is alias.cell.source or torch_private.is_view(tensor):
            # Asking a view for its grad_fn can rebuild it, which must not happen below autograd.
            return history.owner if tensor.requires_grad else None
        if tensor.grad_fn is None:
            if tensor.requires_grad and history.detached_by_autograd:
                raise Unsupported("it differentiates through a leaf that a saved-tensor hook restored")
            if history.owner is not None and history.owner.tracked:  # not differentiable, or cut off by detach_()
                alias.history = History(None)
            return None
        if history.owner is None:
            if history.detached_from is None:
                raise Unsupported("a tensor got its gradient history in a way that tgrad cannot follow")
            history.owner = history.detached_from
        return history.owner

    def _whole(self, alias: Alias, owner: Node | None) -> Node:
        return ir.stop_gradient(alias.cell.value) if owner is None else ir.redirect(alias.cell.value, owner)

    def read(self, tensor: torch.Tensor, *, differentiable: bool | None = None) -> Node:
        """The value of a tensor, packed if complex, with the gradient flow that autograd gives it right now."""
        alias = self.alias(tensor)
        if differentiable is None:
            differentiable = torch.is_grad_enabled()
        return alias.view_of(self._whole(alias, self.owner(tensor) if differentiable else None))

    def window(self, tensor: torch.Tensor) -> Window | None:
        """Where a tensor lies in its cell, if strides alone can say."""
        cell = self.alias(tensor).cell
        is_resolved = not (cell.is_complex or (cell.source is not None and cell.source.is_neg()))
        return window_of(tensor, cell.type, cell.offset) if is_resolved else None

    def write(
        self, tensor: torch.Tensor, value: Node, *, bumps_version: bool = True, by: BoundWrite | None = None
    ) -> None:
        """`by` is the op that makes `value`, if it writes at indices."""
        alias = self.alias(tensor)
        cell = alias.cell
        if cell.frozen:
            raise Unsupported("it writes to memory that a custom autograd.Function returned as a view")
        recorded = torch.is_grad_enabled() and bumps_version
        if by is None and hint(value.numel) < hint(cell.value.numel) and (window := self.window(tensor)) is not None:
            like = TensorType(value.shape, dense_strides(value.shape, window.strides), value.dtype, value.device)
            by = SliceWrite(window, [cell.type, like]), [value]
        if alias.view_ops:
            if not all(view_op.writable for view_op in alias.view_ops):
                raise Unsupported("it writes through a view that tgrad can only read")
            whole = self._whole(alias, self.owner(tensor) if recorded else None)
            value = written_through(functools.partial(_through, alias.view_ops), whole, value)
        if by is not None:
            write, operands = by
            value = update(value, cell.value, operands, write)
        value = self.named(value)
        cell.value, cell.written = value, True
        if recorded:
            alias.history.owner = value

    @contextlib.contextmanager
    def read_only(self) -> Iterator[None]:
        """While a custom backward is run only to be recorded, it must leave existing tensors alone."""
        previous, self._newest_protected = self._newest_protected, self._newest
        try:
            yield
        finally:
            self._newest_protected = previous

    def is_protected(self, tensor: torch.Tensor) -> bool:
        if self._newest_protected < 0:
            return False
        cell = self.alias(tensor).cell if self.knows(tensor) else None
        return cell is None or cell.source is not None or cell.serial <= self._newest_protected
