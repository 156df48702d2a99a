"""Rebuilds the tensors that a function returned, views included, from the results of its program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.differentiable import Result
from tgrad.errors import Unsupported
from tgrad.frontend.aliasing import Cell, Memory
from tgrad.frontend.values import packed_type, plain, storage_offset
from tgrad.ir import Node
from tgrad.ir.strides import is_dense


class OutputSpec(NamedTuple):
    """Where one returned object comes from: an external or a result of the program, then views of it."""

    is_external: bool
    position: int
    view_ops: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()
    detach: bool = False
    cut: int | None = None  # a view that later results are computed from is made with them, and follows them

    def make(self, externals: Sequence[Any], results: Sequence[torch.Tensor]) -> Any:
        if self.cut is not None:
            return results[self.cut]
        value = (externals if self.is_external else results)[self.position]
        if self.detach:
            value = value.detach()
        if self.view_ops:
            with torch.enable_grad():
                for view_op in self.view_ops:
                    value = view_op(value)
        return value


def plan_outputs(
    leaves: Sequence[Any], memory: Memory, external_position: Callable[[Any], int]
) -> tuple[list[Result], list[OutputSpec]]:
    sharing: dict[Cell, list[torch.Tensor]] = {}
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            sharing.setdefault(memory.alias(leaf).cell, []).append(leaf)
    results: list[Result] = []
    output_specs: dict[int, OutputSpec] = {}
    for cell, tensors in sharing.items():
        owners = {id(x): _owner(x, cell, memory) for x in tensors}
        flowing = {owner for owner in owners.values() if owner is not None}
        if len(flowing) > 1:
            raise Unsupported("it returns tensors that share memory but not their gradient history")
        first = tensors[0]
        if cell.source is None and len(tensors) == 1 and _stands_alone(first, cell):
            node, strides = memory.read(first, differentiable=True), packed_type(first).strides
            output_specs[id(first)] = OutputSpec(False, len(results))
            saved = torch_private.saves_its_result(first)
            results.append(Result(node, strides, first.is_complex(), first.requires_grad, saved))
            continue
        position = len(results) if cell.source is None else external_position(cell.source)
        if cell.source is None:
            node = ir.redirect(cell.value, *flowing) if flowing else ir.stop_gradient(cell.value)
            requires_grad = any(x.requires_grad for x in tensors)
            results.append(Result(node, cell.type.strides, cell.is_complex, requires_grad))
        for x in tensors:
            stops_gradient = not x.requires_grad or (bool(flowing) and owners[id(x)] is None)
            detach = stops_gradient and x is not cell.source
            views = tuple(view_op.replay for view_op in memory.alias(x).view_ops)
            output_specs[id(x)] = OutputSpec(cell.source is not None, position, views, detach)
    return results, [output_specs.get(id(leaf)) or OutputSpec(True, external_position(leaf)) for leaf in leaves]


def _owner(tensor: torch.Tensor, cell: Cell, memory: Memory) -> Node | None:
    if tensor is not cell.source and tensor.requires_grad and tensor.grad_fn is None:
        raise Unsupported("it returns a new leaf tensor that requires grad")
    return memory.owner(tensor)


def _stands_alone(tensor: torch.Tensor, cell: Cell) -> bool:
    """Whether a new tensor with these strides is as good as the view that eager returned."""
    shape, strides, _, _ = packed_type(tensor)
    is_resolved = not (tensor.is_conj() or tensor.is_neg())
    offset = storage_offset(tensor)
    if offset is None:  # a view with symbolic sizes, whose offset has no known expression
        offset = plain(tensor).storage_offset()
    return is_resolved and is_dense(shape, strides) and offset == 0
