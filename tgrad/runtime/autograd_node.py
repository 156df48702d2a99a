"""Writes the `autograd.Function` of one graph. On a small call, general code here would cost more than the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tgrad import torch_private
from tgrad.autodiff.differentiable import Delivery, Forward, Layouts
from tgrad.ir import Kind, Node, size

Gradients = tuple[torch.Tensor | None, ...]
GeneralBackward = Callable[[Any, list[Any]], Gradients]
"""Takes `ctx`, and a list of the saved tensors and then the cotangents, which it may empty."""


def _defined(lines: Sequence[str], **names: Any) -> Callable[..., Any]:
    exec(compile("\n    ".join(lines), "<tgrad autograd node>", "exec"), names)
    function: Callable[..., Any] = names.pop("function")
    torch_private.skip_frames_in_dynamo(function)  # torch.compile may be active around `loss.backward()`
    return function


def _listed(names: Sequence[str]) -> str:
    return "".join(f"{name}, " for name in names)


def make_function(graph: Any, places: Sequence[int], passes: Any, general: GeneralBackward) -> Callable[..., Any]:
    """The `apply` of a Function that runs `graph.program`, and whose `ctx.passes` is `passes`.

    It takes the inputs and then anything else. It saves what is at `places` among the inputs and the program's outputs.
    """
    forward: Forward = graph.forward
    inputs = [f"x{position}" for position in range(len(forward.graph.inputs))]
    outputs = [f"y{position}" for position in range(len(forward.graph.outputs))]
    constants = [y for y, result in zip(outputs, forward.source.results, strict=False) if not result.requires_grad]
    lines = [
        f"def function(ctx, {_listed(inputs)}*rest):",
        f"[{_listed(outputs)}] = graph.program([{_listed(inputs)}])",
        f"ctx.save_for_backward({_listed([(inputs + outputs)[place] for place in places])})",
        "ctx.set_materialize_grads(False)",
        "" if graph.facts is None else "ctx.sizes = values.get()",
        f"ctx.mark_non_differentiable({_listed(constants)})" if constants else "",
        f"return {_listed(outputs[: forward.output_count])}",
    ]
    backward = _defined(
        [
            "def function(ctx, *cotangents):",
            *_UNPACKING.format(target="given", value=f"[*{_saved(places)}, *cotangents]").splitlines(),
            "return general(ctx, given)",
        ],
        general=general,
        explain=explain_error,
    )
    methods = {
        "forward": staticmethod(_defined(lines, graph=graph, values=size.values)),
        "backward": staticmethod(backward),
    }
    function = type("Jitted", (torch.autograd.Function,), methods)
    torch_private.context_class(function).passes = passes  # type: ignore[attr-defined]
    torch_private.noticing_hooks(torch_private.context_class(function))
    return torch_private.direct_apply(function)


_UNPACKING = """try: {target} = {value}
except RuntimeError as error: explain(ctx, error); raise"""


def _saved(saved: Sequence[object]) -> str:
    """A node that saves nothing can be run again, as eager's can."""
    return "ctx.saved_tensors" if saved else "()"


def explain_error(ctx: Any, error: RuntimeError) -> None:
    if "modified by an inplace operation" in str(error):
        raise RuntimeError(
            f"{error}\nThe backward pass of `{ctx.passes.compiler.name}` reads the function's inputs, where eager "
            "may not. To change an input in place before backward(), jit the function with save_inputs=False."
        ) from None


def usual_backward(
    backward: Any,
    saved: Sequence[Node],
    layouts: Layouts,
    deliveries: Sequence[Delivery | None],
    general: GeneralBackward,
) -> Callable[..., Gradients]:
    """A `backward` for the first order, on ordinary tensors with these layouts. It leaves all else to `general`.

    It runs `backward.program`, and returns what each of `deliveries` names.
    """
    names = [f"x{position}" for position in range(len(layouts))]
    cotangents = names[len(saved) :]
    tests = [
        "not (is_grad_enabled() or in_transform())",
        torch_private.NO_DUAL_LEVEL,
        f"is_deterministic() is {torch.are_deterministic_algorithms_enabled()}",
    ]
    if (targets := sum(delivery is not None for delivery in deliveries)) > 1:
        tests.append(f"(is_whole_backward() or named_input_count() >= {targets})")
    for position, (x, strides) in enumerate(zip(names, layouts, strict=True)):
        if strides is None:
            tests.append(f"{x} is None")
        elif x in cotangents:
            tests.append(f"is_in_memory({x}) and {x}.stride() == {strides}")
        else:
            tests.append(f"type({x}) in ordinary_types and {x}.stride() == {strides}")
            if (node := saved[position]).op.kind is Kind.INPUT:  # its owner may have assigned to its `.data`
                on_cpu = node.device.type == "cpu"
                tests.append(f"{x}.shape == {node.shape} and {x}.dtype is {node.dtype} and {x}.is_cpu is {on_cpu}")

    def spelled(delivery: Delivery | None) -> str:
        if delivery is None:
            return "None"
        return cotangents[delivery.position] if delivery.is_cotangent else f"found[{delivery.position}]"

    present = [x for x, strides in zip(names, layouts, strict=True) if strides is not None]
    own = f"[{_listed(names[: len(saved)])}]"  # dropped here, so that the program can free each at its last use
    symbols = {x.name: x for x in size.symbols_in((layouts, [node.shape for node in saved]))}
    reading, running = [], ["found = backward.program(given)"]
    if backward.facts is not None:
        reading = ["sizes = {**ctx.sizes}"]
        for (position, axis), symbol in backward.stride_symbols.items():
            if symbol.name in symbols:
                x = names[position]
                reading.append(f"sizes[symbols[{symbol.name!r}]] = {x}.stride({axis}) if is_in_memory({x}) else 0")
                tests.append(f"{symbol} >= {symbol.least}")
        reading += [f"{name} = sizes[symbols[{name!r}]]" for name in symbols]
        tests.append("backward.holds(sizes)")
        running = ["token = values.set(sizes)", f"try: {running[0]}", "finally: values.reset(token)"]
    lines = [
        f"def function(ctx, {_listed(cotangents)}):",
        *_UNPACKING.format(target=own, value=_saved(saved)).splitlines(),
        *reading,
        f"if not ({' and '.join(tests)}):",
        f"    given = [{_listed(names)}]; del {own}",
        "    return general(ctx, given)",
        f"given = [{_listed(present)}]; del {own}",
        "release_saved_tensors(ctx)",
        *running,
        f"return {_listed(list(map(spelled, deliveries)))}",
    ]
    return _defined(
        lines,
        torch=torch,
        math=math,
        symbols=symbols,
        values=size.values,
        forward_ad=forward_ad,
        backward=backward,
        general=general,
        explain=explain_error,
        ordinary_types=(torch.Tensor, torch.nn.Parameter),
        is_grad_enabled=torch.is_grad_enabled,
        is_deterministic=torch_private.is_deterministic,
        is_whole_backward=torch_private.is_whole_backward,
        named_input_count=torch_private.named_input_count,
        is_in_memory=torch_private.is_in_memory,
        in_transform=torch_private.in_transform,
        release_saved_tensors=torch_private.release_saved_tensors,
    )
