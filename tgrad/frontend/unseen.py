"""Notices reads and writes that an op's schema does not declare, or that C++ code makes between ops."""

from __future__ import annotations

import enum
import math
from collections import UserList, deque
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.guards.values import is_value
from tgrad.frontend.schemas import Op
from tgrad.frontend.values import as_real
from tgrad.ir import Scalar

# A recorded formula is tested for this. An `autograd.grad` inside the function runs on the user's tensors, and is not.
_FORMULAS_THAT_READ_VALUES = {"PackPaddedSequenceBackward0"}

# Composite ops never reach the recorder whole. These read the sizes at one position straight from a tensor's memory.
_TAKE_SIZES = {
    "tensor_split": (1, "tensor_indices_or_sections"),
    "_pack_padded_sequence_backward": (2, "batch_sizes"),
    **dict.fromkeys(["_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"], (1, "batch_sizes")),
}
# And these do all their work there.
_COMPUTE_UNSEEN = ("_sobol_engine_", "fbgemm_", "choose_qparams_optimized", "_saturate_weight_to", "_rowwise_prune")

_HIDE_NOTHING = {torch.Tensor, torch.nn.Parameter, int, float, bool, type(None), torch.dtype}
_HOLD_NO_TENSOR = (int, float, str, slice, enum.Enum, type, FunctionType, BuiltinFunctionType, torch.Generator)


def _hides_data(value: Any, *, in_list: bool = False) -> bool:
    """Whether torch might read numbers out of `value` that are not Python's own. Any unknown object may hold some."""
    if UserList in type(value).__mro__:  # `isinstance` would run code of `abc`, for the watcher to follow
        value = value.data
    if isinstance(value, list | tuple | deque):
        return any(_hides_data(item, in_list=True) for item in value)
    if isinstance(value, torch.Tensor):
        return in_list
    return not (is_value(value) or isinstance(value, _HOLD_NO_TENSOR))


def inspect_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, Unsupported | None, bool]:
    """For a torch function: its name, why it cannot be recorded, and whether all the numbers it gets are Python's."""
    name, data = getattr(function, "__name__", ""), [*args, *kwargs.values()]
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
        data[1:2] = args[1]
    is_open = _HIDE_NOTHING.issuperset(map(type, data)) or not any(map(_hides_data, data))
    return name, _composite_reads_values(name, args, kwargs), is_open


def _composite_reads_values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Unsupported | None:
    """Why a call of a torch function cannot be recorded, if it uses a tensor's memory without the dispatcher."""
    name = name.partition(".")[0]  # an overload
    if name in _TAKE_SIZES:
        position, keyword = _TAKE_SIZES[name]
        sizes = args[position] if len(args) > position else kwargs.get(keyword)
        if isinstance(sizes, torch.Tensor) and not sizes.is_floating_point():
            return Unsupported(f"it calls {name} with sizes taken from a tensor")
    elif name.startswith(_COMPUTE_UNSEEN):
        return Unsupported(f"it calls {name}, which works on tensors in C++, where tgrad cannot see it")
    return None


def formula_reads_values() -> str | None:
    """The name of the autograd node that is running, if it reads a tensor without the dispatcher."""
    name = torch_private.running_autograd_node_name()
    return name if name in _FORMULAS_THAT_READ_VALUES else None


def blank_value(dtype: torch.dtype) -> Scalar:
    """What `torch.empty` holds: zeros, or in deterministic mode what eager fills it with."""
    if not torch.are_deterministic_algorithms_enabled():
        return 0
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def holds_only(tensor: torch.Tensor, value: Scalar) -> bool:
    if value == 0:
        return not tensor.count_nonzero()
    return bool((tensor.isnan() if math.isnan(value) else tensor == value).all())


class ReadOnlyArguments:
    """Copies of the tensors that another library's op claims only to read. Nothing holds such an op to its schema."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._op = op
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        if op.namespace != "aten":
            written = {torch_private.storage_id(tensor) for tensor, _ in schemas.written(op, args, kwargs)}
            tensors = [x for x in schemas.tensors_in((args, kwargs)) if torch_private.is_in_memory(x) and not x.is_meta]
            self._copies = [(x, _bytes_of(x)) for x in tensors if torch_private.storage_id(x) not in written]

    def check(self) -> None:
        if not all(torch.equal(_bytes_of(tensor), before) for tensor, before in self._copies):
            raise Unsupported(f"{self._op} writes to one of its arguments without saying so in its schema")


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return as_real(tensor).clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
