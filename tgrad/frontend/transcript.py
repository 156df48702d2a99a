"""A traced call as a plain Python function of ATen ops, for scripts that reproduce a bug without the user's code."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tgrad.frontend.schemas import Op, aten, is_random, tensors_in
from tgrad.ir import TensorType
from tgrad.ir.strides import span

_SPELLED_OUT = 1024  # elements; a larger tensor is made up anew


class Transcript:
    """Holds text and types, and no tensor."""

    def __init__(self) -> None:
        self._inputs: list[tuple[TensorType, bool]] = []
        self._lines: list[str] = []
        self._names: dict[int, str] = {}  # by id; a reused id is given its new name before anything reads it
        self._returned = ""
        self.is_random = False

    def add_input(self, tensor: torch.Tensor) -> None:
        self._names[id(tensor)] = f"x{len(self._inputs)}"
        self._inputs.append((TensorType.of(tensor), tensor.requires_grad))

    def add_call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if op is aten.lift_fresh.default:
            call = _made(TensorType.of(output), output)
        else:
            arguments = [*map(self._spelled, args), *(f"{name}={self._spelled(x)}" for name, x in kwargs.items())]
            call = f"{_path_of(op)}({', '.join(arguments)})"
        self.is_random |= is_random(op, args, kwargs)
        name = f"t{len(self._lines)}"
        grad_mode = "" if torch.is_grad_enabled() else "with torch.no_grad(): "
        self._lines.append(f"{grad_mode}{name} = {call}")
        if isinstance(output, list | tuple):
            self._names.update((id(x), f"{name}[{at}]") for at, x in enumerate(output))
        else:
            self._names[id(output)] = name

    def finish(self, returned: Sequence[Any]) -> None:
        self._returned = ", ".join(map(self._spelled, tensors_in(returned)))
        self._names.clear()

    def source(self, inputs: Sequence[torch.Tensor] = ()) -> str:
        """Defines `fn` and `make_inputs`. Without the call's own `inputs`, all values are made up."""
        made = []
        for at, (like, requires_grad) in enumerate(self._inputs):
            tensor = _made(like, inputs[at] if at < len(inputs) else None)
            made.append(f"{tensor}.requires_grad_()," if requires_grad else f"{tensor},")
        head = f"def fn({', '.join(f'x{at}' for at in range(len(made)))}):"
        function = "\n    ".join([head, *self._lines, f"return [{self._returned}]"])
        make_inputs = "\n        ".join(["def make_inputs():\n    return [", *made, "]"])
        return "\n\n\n".join([_PRELUDE, function, make_inputs])

    def _spelled(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._names.get(id(value), "None")
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._spelled, value))}]"
        if isinstance(value, torch.device):
            return repr(str(value))
        return "None" if isinstance(value, torch.Generator) else repr(value)


@functools.cache
def _path_of(op: Op) -> str:
    return f"torch.ops.{op}"


_PRELUDE = """from cmath import inf, infj, nan, nanj

import torch


def tensor(values, shape, strides, dtype, device):
    return torch.as_tensor(values, dtype=dtype).to(device).as_strided(shape, strides).detach()"""


def _made(like: TensorType, tensor: torch.Tensor | None) -> str:
    size = span(like.shape, like.strides)
    if tensor is not None and size <= _SPELLED_OUT and not tensor.is_meta:
        values = repr(tensor.detach().as_strided((size,), (1,)).resolve_conj().resolve_neg().tolist())
    elif like.dtype.is_floating_point or like.dtype.is_complex:
        values = f"torch.randn({size})"
    elif tensor is not None and size and not tensor.is_meta:
        values = f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, [{size}])"
    else:
        values = f"torch.zeros({size})"
    return f"tensor({values}, {like.shape}, {like.strides}, {like.dtype}, {str(like.device)!r})"
