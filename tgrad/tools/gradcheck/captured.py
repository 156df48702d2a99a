"""The tensors that a function differentiates by without being given them: a global module's parameters, say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from tgrad import torch_private
from tgrad.frontend.history import is_derived, nodes_behind
from tgrad.frontend.tracer import Tracer
from tgrad.tools.snapshot import Snapshot

ADVICE = "Pass it as an argument of its own, or leave captured tensors out with check_captured=False."


def sources_of(outputs: Iterable[Tensor], since: int, watched: Snapshot) -> list[Tensor]:
    """The existing tensors that gradients of a watched run reach. Its first autograd node had the number `since`."""
    outputs = list(outputs)
    nodes = list(nodes_behind(outputs, since))
    older = {node for node in nodes if torch_private.sequence_number(node) < since}
    # A custom Function may hand a leaf to a kernel of its own, where no op is seen to read it.
    found = {id(x): x for x in (*(getattr(node, "variable", None) for node in nodes), *outputs) if x is not None}
    leaves = {key: x for key, x in found.items() if x.is_leaf and x.requires_grad and not watched.is_new(x)}
    used = {key: x for key, x in watched.read.items() if key in leaves or x.grad_fn in older}
    return list((used | leaves).values())


@contextlib.contextmanager
def called_modules() -> Iterator[list[torch.nn.Module]]:
    found: list[torch.nn.Module] = []
    with register_module_forward_pre_hook(lambda module, _: found.append(module)):
        yield found


def naming(tensors: Sequence[Tensor], fn: Callable[..., Any]) -> Callable[..., list[str]]:
    """A function that runs `fn`, and returns what its code calls these tensors."""

    def run(*args: Any, **kwargs: Any) -> list[str]:
        tracer = Tracer(fn, args, kwargs)
        tracer.run()
        watcher = tracer.watcher
        return [
            f"captured `{watcher.name_of(x)}`" if watcher.knows(x) else f"captured tensor {at} {list(x.shape)}"
            for at, x in enumerate(tensors)
        ]

    return run


def check_movable(named: Sequence[tuple[str, Tensor]]) -> None:
    """Differences move one of these tensors at a time, where it is."""
    for name, x in named:
        if x.layout != torch.strided:
            raise ValueError(f"gradcheck cannot move {name}, which is sparse. {ADVICE}")
        for other, source in () if x.is_leaf else named:
            if is_derived(x, [source]):
                raise ValueError(f"gradcheck cannot move {other} without {name}, which was computed from it. {ADVICE}")
