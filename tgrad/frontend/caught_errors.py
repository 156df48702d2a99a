"""An op's error that the function catches is a branch on values, so the trace checks that it goes the same way."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Collection, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from tgrad import ir
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.aliasing import Memory
from tgrad.frontend.guards import Author, file_author
from tgrad.frontend.library import FLAG, LibraryRoutine, as_flag, bound_to_slots, raised_by_op
from tgrad.frontend.out_of_memory import on_meta
from tgrad.frontend.schemas import Op
from tgrad.frontend.values import library_type
from tgrad.ir import Node, TensorType
from tgrad.ir.calls import LIBRARY
from tgrad.ir.elementwise import REQUIRE, RequirementFailed
from tgrad.ir.sources import INPUT
from tgrad.ir.strides import dense_strides


def is_about_values(error: Exception) -> bool:
    """Whether a program stopped where eager's op would raise too, so that the function may have a handler for it."""
    return isinstance(error, RequirementFailed) or raised_by_op(error)


def follows_from_types(error: Exception, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether shapes, strides and dtypes alone cause the error. The guards test those."""
    if op.namespace != "aten":
        return False
    if schemas.is_view(op):
        return True
    try:
        op(*schemas.map_instances(torch.Tensor, on_meta, args), **schemas.map_instances(torch.Tensor, on_meta, kwargs))
    except Exception as without_values:
        return _spelled(without_values) == _spelled(error)
    return False


def raises_again(error: Exception, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], memory: Memory) -> Node:
    """A flag: whether the call raises this error, with the same message."""
    if schemas.written(op, args, kwargs):
        raise Unsupported(f"it catches an error from {schemas.name_of(op)}, which may have written part of a tensor")
    call, operands, _ = bound_to_slots(op, args, kwargs)
    expected = _spelled(error)

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        try:
            call(list(tensors))
        except Exception as again:
            return [as_flag(_spelled(again) == expected)]
        return [as_flag(False)]

    types = [library_type(tensor) for tensor in operands]
    routine = LibraryRoutine(f"{schemas.name_of(op)}_raises", function, types, [FLAG])
    return ir.library(routine, [memory.read(tensor, differentiable=False) for tensor in operands])[0]


def _spelled(error: Exception) -> tuple[type, str]:
    return type(error), str(error)


def is_in_handler() -> bool:
    """Whether the traced function is at a place where it may catch an error."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        author = file_author(frame.f_code.co_filename)
        if author is Author.TGRAD and frame.f_code.co_name == "run":  # the tracer, with the function's caller above it
            return False
        if author is Author.USER and frame.f_lasti in _handled_offsets(frame.f_code):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _handled_offsets(code: CodeType) -> frozenset[int]:
    """Those within a `try` or a `with`, in code that has an `except` clause or names `contextlib.suppress`."""
    bytecode = dis.Bytecode(code)
    names = [instruction.opname for instruction in bytecode]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    if not (has_bare_except or {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"} & set(names) or "suppress" in code.co_names):
        return frozenset()
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    return frozenset(offset for entry in entries for offset in range(entry.start, entry.end, 2))


def unused_that_may_raise(values: Sequence[Node], used: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """Flags that are always true, and make the program compute those of `values` that can raise and are not used."""
    live = set(ir.ancestors(used))
    flags = []
    for value in values:
        skipped = [node for node in ir.ancestors([value], stop_at=live) if node not in live]
        if any(node.op is INPUT and node not in inputs for node in skipped):
            continue  # it belongs to a custom backward, which was run only to be recorded
        # On a GPU a failed requirement is a device assertion, which nothing can catch.
        if any(node.op is LIBRARY or (node.op is REQUIRE and node.device.type == "cpu") for node in skipped):
            live.update(skipped)
            operand = TensorType(value.shape, dense_strides(value.shape), value.dtype, value.device)
            routine = LibraryRoutine("no_error", lambda _: [as_flag(True)], [operand], [FLAG])
            with ir.coming_from(value.origin):
                flags += ir.library(routine, [ir.stop_gradient(value)])
    return flags
