"""Turns the command line's `file.py:function` and input shapes into a function and its arguments."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

import torch

from tgrad.ir.printer import DTYPE_NAMES

DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"c64": torch.complex64, "c128": torch.complex128}
INPUTS_HELP = f"""\
inputs, one for each positional argument:
  32x512           a normal random tensor of --dtype that requires grad; `scalar` has no dimensions
  32x512:bf16      of another dtype: {" ".join(DTYPES)}
  32x512:nograd    one that does not require grad; also 32x512:f16:nograd
  32:i64:1000      integers from 0 to 999
  =1e-6            a Python literal, passed as it is
  eps=1e-6         a keyword argument; a tensor is written mask=8x8:bool or bias=8:f32
"""
_TENSOR = re.compile(
    r"(?P<shape>scalar|\d+(?:x\d+)*)(?::(?P<dtype>[a-z]+\d+|bool)(?::(?P<end>\d+))?)?(?P<fixed>:nograd)?"
)


def load_function(reference: str) -> Any:
    """A function, a module instance, or a module class that takes no arguments."""
    file, _, name = reference.rpartition(":")
    if not (file and name):
        raise ValueError(f"{reference!r} is not of the form file.py:function")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"tgrad_subject_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"there is no Python file {file}")
    sys.path.insert(0, str(path.resolve().parent))  # as for `python file.py`, so that it can import its neighbours
    found: Any = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(found)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ValueError(f"{file} defines no `{name}`")
        found = getattr(found, part)
    return found() if isinstance(found, type) and issubclass(found, torch.nn.Module) else found


def make_inputs(words: list[str], dtype: torch.dtype, device: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = [], {}
    for word in words:
        name, equals, value = word.partition("=")
        is_tensor = not equals or (_TENSOR.fullmatch(value) and not value.isdigit())
        made = _tensor(value if equals else word, dtype, device) if is_tensor else _literal(value)
        if equals and name:
            kwargs[name] = made
        else:
            args.append(made)
    return tuple(args), kwargs


def free_axes(words: list[str]) -> dict[str, list[int] | dict[int, str]]:
    """Export's `free`, from words such as `x:0,1` and `mask:0=batch,1=time`. A bare `x` is `x:0`."""
    free: dict[str, list[int] | dict[int, str]] = {}
    for word in words:
        match = re.fullmatch(r"([^:]+)(?::(-?\d+(?:,-?\d+)*)|:(-?\d+=\w+(?:,-?\d+=\w+)*))?", word)
        if match is None or match[1] in free:
            raise ValueError(f"cannot read --free {word!r}; give each argument once, as x:0,1 or x:0=batch,1=time")
        argument, axes, named = match.groups()
        if named:
            free[argument] = {int(axis): name for axis, name in (item.split("=") for item in named.split(","))}
        else:
            free[argument] = [int(axis) for axis in (axes or "0").split(",")]
    return free


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text  # the shell has taken the quotes off reduction="sum"


def _tensor(word: str, dtype: torch.dtype, device: str) -> torch.Tensor:
    match = _TENSOR.fullmatch(word)
    if match is None or (match["dtype"] and match["dtype"] not in DTYPES):
        raise ValueError(f"cannot read the input {word!r}\n{INPUTS_HELP}")
    shape = [] if match["shape"] == "scalar" else [int(size) for size in match["shape"].split("x")]
    dtype = DTYPES.get(match["dtype"], dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=not match["fixed"])
    return torch.randint(int(match["end"] or 2), shape, device=device).to(dtype)
