"""The usual backward call as straight-line code: first order, on ordinary tensors laid out as they were last time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.autodiff.differentiable import Delivery, Layouts
from tgrad.ir import Kind, Node

Gradients = tuple[torch.Tensor | None, ...]
Shortcut = Callable[[Any, list[Any]], Gradients | None]
"""Takes `ctx` and a list of the saved tensors, then the cotangents. Empties the list, or else gives None."""


def write_shortcut(
    backward: Any, saved: Sequence[Node], layouts: Layouts, deliveries: Sequence[Delivery | None]
) -> Shortcut:
    """Runs `backward.program`, and returns what each of `deliveries` names."""
    names = [f"x{at}" for at in range(len(layouts))]
    tests = ["not is_grad_enabled()", "not in_transform_or_dual_level()"]
    tests.append(f"is_deterministic() is {torch.are_deterministic_algorithms_enabled()}")
    for at, (x, strides) in enumerate(zip(names, layouts, strict=True)):
        if strides is None:
            tests.append(f"{x} is None")
        elif at >= len(saved):
            tests.append(f"is_in_memory({x}) and {x}.stride() == {strides}")
        else:
            tests.append(f"type({x}) in plain_types and {x}.stride() == {strides}")
            if (node := saved[at]).op.kind is Kind.INPUT:  # its owner may have assigned to its `.data`
                on_cpu = node.device.type == "cpu"
                tests.append(f"{x}.shape == {node.shape} and {x}.dtype is {node.dtype} and {x}.is_cpu is {on_cpu}")

    def spelled(delivery: Delivery | None) -> str:
        if delivery is None:
            return "None"
        return names[len(saved) + delivery.position] if delivery.is_cotangent else f"found[{delivery.position}]"

    present = [x for x, strides in zip(names, layouts, strict=True) if strides is not None]
    lines = [
        "def shortcut(ctx, given):",
        f"[{', '.join(names)}] = given",
        f"if not ({' and '.join(tests)}): return None",
        f"given[:] = [{', '.join(present)}]" if present != names else "",
        f"del [{', '.join(names[: len(saved)])}]",
        "release_saved_tensors(ctx)",
        "found = backward.program(given)",
        f"return ({', '.join(map(spelled, deliveries))},)",
    ]
    namespace = {
        "torch": torch,
        "backward": backward,
        "plain_types": (torch.Tensor, torch.nn.Parameter),
        "is_grad_enabled": torch.is_grad_enabled,
        "is_deterministic": torch.are_deterministic_algorithms_enabled,
        "is_in_memory": torch_private.is_in_memory,
        "in_transform_or_dual_level": torch_private.in_transform_or_dual_level,
        "release_saved_tensors": torch_private.release_saved_tensors,
    }
    exec(compile("\n    ".join(lines), "<tgrad backward>", "exec"), namespace)
    shortcut: Shortcut = namespace["shortcut"]
    return shortcut
