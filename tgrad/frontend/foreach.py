"""Takes a `_foreach_` op that has just run apart into one ordinary op for each tensor, as torch defines it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import torch_private
from tgrad.frontend import schemas
from tgrad.frontend.schemas import Op, aten

PREFIX = "_foreach_"

# The overload for a last operand that is a tensor, and for one that is a number. Other ops have only a default one.
_OVERLOADS = {
    **dict.fromkeys(["add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_"], ("Tensor", "Tensor")),
    **dict.fromkeys(["clamp_min", "clamp_min_", "clamp_max", "clamp_max_"], ("Tensor", "default")),
    **dict.fromkeys(["lerp", "lerp_", "pow_"], ("Tensor", "Scalar")),
    "pow": ("Tensor_Tensor", "Tensor_Scalar"),
}
_RENAMED = {"norm": "linalg_vector_norm", "powsum": "linalg__powsum"}
_RENAMED |= {"maximum": "clamp_min", "maximum_": "clamp_min_", "minimum": "clamp_max", "minimum_": "clamp_max_"}
_OTHER_DERIVATIVES = ("maximum", "minimum", "max")  # than those of the ops that compute them


class SingleCall(NamedTuple):
    op: Op
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    output: torch.Tensor


@functools.cache
def is_foreach(op: Op) -> bool:
    return op.namespace == "aten" and schemas.name_of(op).startswith(PREFIX) and not schemas.out_parameters(op)


def single_calls(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> list[SingleCall] | None:
    """None if the op has to stay whole."""
    name = schemas.name_of(op).removeprefix(PREFIX)
    if name.removesuffix("_") in _OTHER_DERIVATIVES and schemas.is_differentiated(args, kwargs):
        return None
    name, calls = _RENAMED.get(name, name), []
    for at, result in enumerate(args[0] if output is None else output):
        own = [x[at] if isinstance(x, list | tuple) else x for x in args]
        options = dict(kwargs)
        if name.startswith("addc") and len(own) == 4:
            options["value"] = own.pop()
        elif name.startswith("linalg") and len(own) == 3:
            options["dtype"] = own.pop()
        single = getattr(getattr(aten, name, None), _overload(name, own), None)
        if single is None or isinstance(options.get("value"), torch.Tensor):
            return None
        calls.append(SingleCall(single, own, options, result))
    return calls


def _overload(name: str, args: Sequence[Any]) -> str:
    if not isinstance(args[0], torch.Tensor):  # the base of a power
        return "Scalar"
    with_tensor, with_number = _OVERLOADS.get(name, ("default", "default"))
    return with_tensor if isinstance(args[-1], torch.Tensor) else with_number


def moving_versions(op: Op, args: Sequence[Any], run: Callable[[], Any]) -> Any:
    """A foreach op may move version counters through its inner ops, which under a dispatch mode move none."""
    if not (is_foreach(op) and schemas.name_of(op).endswith("_")):
        return run()
    targets = args[0]
    before = list(map(torch_private.version, targets))
    output = run()
    unmoved = [x for x, old in zip(targets, before, strict=True) if old is not None and torch_private.version(x) == old]
    torch.autograd.graph.increment_version(unmoved)
    return output
