"""What an ATen op does to its arguments, read from its schema."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tgrad import torch_private

Op: TypeAlias = Any  # an OpOverload, such as aten.add.Tensor
aten: Any = torch.ops.aten

_CONTAINERS = (list, tuple, dict)
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Writes that neither a schema nor torch's own table of exceptions admits.
_UNDECLARED_WRITES = {
    "batch_norm_update_stats": ("running_mean", "running_var"),
    "batch_norm_gather_stats": ("running_mean", "running_var"),
    "batch_norm_gather_stats_with_counts": ("running_mean", "running_var"),
    "_cudnn_rnn_backward": ("reserve",),
    "miopen_rnn_backward": ("reserve",),
}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, _CONTAINERS):
                yield from tensors_in(item) if item else ()
            elif isinstance(item, torch.Tensor):
                yield item


def map_instances(kind: Any, change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each instance of `kind` among an op's arguments or results."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_instances(kind, change, item) for item in value)
    if isinstance(value, dict):
        return {key: map_instances(kind, change, item) for key, item in value.items()}
    return value


class Slot(NamedTuple):
    """Stands for a tensor among an op's arguments."""

    position: int


def with_slots(arguments: Any) -> tuple[Any, list[torch.Tensor]]:
    """The arguments with a Slot in place of each tensor, and the distinct tensors."""
    tensors = list({id(tensor): tensor for tensor in tensors_in(arguments)}.values())
    slots = {id(tensor): Slot(position) for position, tensor in enumerate(tensors)}
    return map_instances(torch.Tensor, lambda tensor: slots[id(tensor)], arguments), tensors


def filled(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """An argument with the tensors put into its slots."""
    if isinstance(value, Slot):
        return tensors[value.position]
    return [filled(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def name_of(op: Op) -> str:
    name: str = op.overloadpacket.__name__
    return name


def argument(op: Op, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The value that a call gives to a named parameter; None if the op has no such parameter."""
    for position, parameter in enumerate(torch_private.schema(op).arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None


def arguments(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's arguments by name, with the defaults."""
    return {x.name: argument(op, x.name, args, kwargs) for x in torch_private.schema(op).arguments}


def is_differentiated(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in((args, kwargs)))


def is_view(op: Op) -> bool:
    return bool(op.is_view) or (op.namespace == "aten" and name_of(op) in _UNDECLARED_VIEWS)


def is_uninitialised(op: Op) -> bool:
    return op.namespace == "aten" and name_of(op) in _UNINITIALISED


@functools.cache
def _writes(op: Op) -> list[tuple[str, bool]]:
    undeclared = _UNDECLARED_WRITES.get(name_of(op), ()) if op.namespace == "aten" else ()
    return [
        (parameter.name, bool(parameter.is_write))
        for at, parameter in enumerate(torch_private.schema(op).arguments)
        if torch_private.may_write(op, at) or parameter.name in undeclared
    ]


def written(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[torch.Tensor, bool]]:
    """The tensors that a call writes, each with whether the schema admits it."""
    return [
        (tensor, is_declared)
        for name, is_declared in _writes(op)
        if is_declared or argument(op, "training", args, kwargs) is not False
        for tensor in tensors_in(argument(op, name, args, kwargs))
    ]


def fresh_results(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> list[torch.Tensor]:
    targets = [x for x, _ in written(op, args, kwargs)]
    return [y for y in tensors_in(output) if not any(y is x for x in targets)]


@functools.cache
def out_parameters(op: Op) -> list[str]:
    return [parameter.name for parameter in torch_private.schema(op).arguments if parameter.is_out]


def _inputs(op: Op) -> list[tuple[str, bool]]:
    return [(str(p.type), p.kwarg_only) for p in torch_private.schema(op).arguments if not p.is_out]


@functools.cache
def functional_twin(op: Op) -> Op | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`."""
    name = name_of(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None) if op.namespace == "aten" else None
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        if not torch_private.schema(twin).is_mutable and _inputs(twin) == _inputs(op):
            return twin
    return None


def is_random(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if argument(op, "philox_seed", args, kwargs) is not None:  # attention's backward repeats the forward's draws
        return False
    rnn_dropout = argument(op, "dropout", args, kwargs)
    if rnn_dropout is not None:
        return bool(rnn_dropout and argument(op, "train", args, kwargs) is not False)
    return bool(argument(op, "dropout_p", args, kwargs) != 0)


def shape_depends_on_values(op: Op, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags
