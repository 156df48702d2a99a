"""Writes the part of an exported file that users call: the original's name and signature, and checks on its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tgrad.errors import Unsupported
from tgrad.frontend.trace import Trace
from tgrad.ir import size
from tgrad.ir.printer import UniqueNames
from tgrad.tools.calling import Invocation, arguments_of, is_literal, parameters_of, state_of
from tgrad.tools.export.function import FunctionWriter, listed
from tgrad.tools.free_axes import FreeAxes
from tgrad.tools.trees import tensor_leaves

CHECK = """\
def _checked(name, x, shape, dtype, device, has_gradient):
    if not isinstance(x, torch.Tensor) or x.shape != shape or x.dtype != dtype:
        given = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
        raise ValueError(f"`{name}` must be {dtype} of shape {shape}, not {given}")
    if x.device != device:
        raise ValueError(f"`{name}` is on {x.device}, and the other tensors are on {device}")
    if not (x.is_cuda or INTERPRETED):
        raise ValueError(f"`{name}` is on {x.device}. Move it to a GPU, or set TRITON_INTERPRET=1 before importing")
    if x.requires_grad and torch.is_grad_enabled() and not has_gradient:
        raise ValueError(f"`{name}` requires grad, but this file was exported without a gradient for it")
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()).contiguous()
"""


def state_name(call: Invocation) -> str:
    return "module_state" if "state" in parameters_of(call) else "state"


def expressions_of(call: Invocation) -> dict[str, Any]:
    """Every tensor and constant that the call is given, by the expression for it in the exported function."""
    found = arguments_of(call)
    for name, value in found.items():
        if not isinstance(value, Tensor) and not is_literal(value):
            raise Unsupported(f"its argument `{name}` is a {type(value).__name__}, which a file cannot spell")
    return found | {f"{state_name(call)}[{name!r}]": x for name, x in state_of(call.fn).items()}


class _Named(str):
    """A tensor in the returned structure."""


def _spelled(value: Any) -> str:
    if isinstance(value, _Named):
        return value
    if isinstance(value, tuple | list):
        items = ", ".join(map(_spelled, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_spelled(key)}: {_spelled(item)}" for key, item in value.items()) + "}"
    if not is_literal(value):
        raise Unsupported(f"it returns a {type(value).__name__}, which a file cannot spell")
    return repr(value)


class _NoValues(dict[size.Symbol, Any]):
    def get(self, *_: Any) -> NoReturn:
        raise Unsupported("it returns a Python value that depends on a free size")


def returned(trace: Trace, results: Sequence[str]) -> str:
    if any(spec.is_external or spec.view_ops or spec.detach for spec in trace.output_specs):
        raise Unsupported("it returns one of its inputs, or a view that is not contiguous; return a copy instead")
    with size.bound(_NoValues()):
        return _spelled(trace.build([_Named(results[spec.position]) for spec in trace.output_specs]))


def _signature(call: Invocation) -> str:
    texts: list[str] = []
    for name, value in reversed(parameters_of(call).items()):
        has_default = not isinstance(value, Tensor) and is_literal(value) and all("=" in text for text in texts)
        texts.insert(0, f"{name}={value!r}" if has_default else name)
    if state_of(call.fn):
        texts += ["*", state_name(call)]
    return ", ".join(texts)


def _refusal(condition: str, message: str) -> list[str]:
    return [f"if {condition}:", f"    raise ValueError({message!r})"]


def _argument_checks(text: str, value: Any) -> list[str]:
    """That containers have the example's lengths and keys, and that constants have its types and values."""
    if isinstance(value, Tensor):
        return []
    if isinstance(value, Mapping):
        keys = list(value)
        lines = _refusal(f"list({text}) != {_spelled(keys)}", f"this file was exported for `{text}` with keys {keys}")
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
        keys, kind = list(range(len(value))), "tuple" if isinstance(value, tuple) else "list"
        wrong = f"len({text}) != {len(keys)}"
        if not tensor_leaves(value):  # as an index, a list means something else than a tuple
            wrong = f"not isinstance({text}, {kind}) or {wrong}"
        lines = _refusal(wrong, f"this file was exported for `{text}` as a {kind} of length {len(keys)}")
    elif value is None or value is ... or isinstance(value, bool | torch.dtype):
        return _refusal(f"{text} is not {value!r}", f"this file was exported for {text}={value!r}")
    elif type(value).__module__ == "builtins":
        wrong = f"not isinstance({text}, {type(value).__name__}) or {text} != {value!r}"
        return _refusal(wrong, f"this file was exported for {text}={value!r}")
    else:
        raise Unsupported(f"its argument `{text}` is a {type(value).__name__}, which a file cannot spell")
    return [*lines, *(line for key in keys for line in _argument_checks(f"{text}[{key!r}]", value[key]))]


def public_function(
    name: str, call: Invocation, trace: Trace, externals: Sequence[Any], axes: FreeAxes, function: FunctionWriter
) -> str:
    names, expressions = UniqueNames(), expressions_of(call)
    for taken in (*parameters_of(call), state_name(call)):
        names.new(taken)
    sizes = {symbol: names.new(symbol) for symbol in axes.places}
    device, inputs = names.new("device"), names.new("inputs")
    by_id = {id(x): text for text, x in reversed(expressions.items())}
    used = [by_id[id(x)] for x in externals]
    first = next((text for text in expressions if axes.names_in(text)), used[0])
    lines = [line for text, value in parameters_of(call).items() for line in _argument_checks(text, value)]
    for text in dict.fromkeys(places[0].argument for places in axes.places.values()):
        ndim = axes.tensors[text].ndim
        lines += _refusal(
            f"not torch.is_tensor({text}) or {text}.ndim != {ndim}", f"`{text}` must be a {ndim}-d tensor"
        )
    lines += [f"{sizes[symbol]} = {places[0]}" for symbol, places in axes.places.items()]
    if sizes:
        lines.append(f"_check_sizes({', '.join(sizes.values())})")
    lines.append(f"{device} = {first}.device")

    def shape_of(text: str, x: Tensor) -> str:
        free = axes.names_in(text)
        return _spelled(tuple(_Named(sizes[free[at]]) if at in free else length for at, length in enumerate(x.shape)))

    # The trace may have read the shape of a tensor whose values it does not use.
    arguments = arguments_of(call).items()
    unused = {text: x for text, x in arguments if isinstance(x, Tensor) and text not in used}
    for text, x in unused.items():
        differs = f"{text}.shape != {shape_of(text, x)} or {text}.dtype != {x.dtype}"
        message = f"`{text}` must be {x.dtype} of shape {shape_of(text, x)}"
        lines += _refusal(f"not torch.is_tensor({text}) or {differs}", message)
    lines.append(f"{inputs} = [")
    for text, x in zip(used, externals, strict=True):
        gradient = f"has_gradient={x.requires_grad and torch.is_grad_enabled()}"
        lines.append(f"    _checked({text!r}, {text}, {shape_of(text, x)}, {x.dtype}, {device}, {gradient}),")
    for constant in trace.constants:
        values = repr(constant.tolist()).replace("inf", "torch.inf").replace("nan", "torch.nan")
        lines.append(f"    torch.tensor({values}, dtype={constant.dtype}, device={device}),")
    results = [names.new("out") for _ in trace.results]
    contexts = [f"torch.cuda.device_of({first})"]
    if function.has_products:
        contexts.append(f"torch.autocast({device}.type, enabled=False)")
    lines.append("]")
    if trace.writes:
        memories = names.new("memories")
        lines.append(f"{memories} = [x.untyped_storage().data_ptr() for x in {_spelled([*map(_Named, used)])}]")
        for at, _, _, _ in trace.writes:
            message = f"`{used[at]}` is written to, so it must share no memory with another input"
            lines += _refusal(f"{memories}.count({memories}[{at}]) > 1", message)
    lines.append(f"with {', '.join(contexts)}:")
    lines.append(
        f"    {listed(results)} = {function.class_name}.apply({', '.join([*sizes.values(), device])}, *{inputs})"
    )
    results = [
        f"torch.view_as_complex({y})" if r.is_complex else y for y, r in zip(results, trace.results, strict=True)
    ]
    for write in trace.writes:
        untracked = "detach()" if write.bumps_version else "data"
        lines.append(f"{used[write.target]}.{untracked}.copy_({results[write.result]})")
    lines.append(f"return {returned(trace, results)}")
    return f"def {name}({_signature(call)}):\n" + "".join(f"    {line}\n" for line in lines)
