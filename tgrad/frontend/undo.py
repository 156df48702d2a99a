"""Takes back what the tracing run did to tensors and generators, so that the compiled program can do it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tgrad import torch_private
from tgrad.frontend import schemas


class Undo:
    def __init__(self) -> None:
        self._actions: dict[object, Callable[[], object]] = {}
        self.generators: list[torch.Generator] = []  # those that the run may have drawn from

    def before_write(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._actions:
            self._actions[id(tensor)] = partial(_restore, tensor, tensor.clone(), torch_private.version(tensor))

    def before_draw(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        generators = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        devices = [*(tensor.device for tensor in schemas.tensors_in(args)), kwargs.get("device")]
        generators += [torch.default_generator]
        if any(device is not None and device.type == "cuda" for device in devices):
            torch.cuda.init()
            generators += torch.cuda.default_generators
        for generator in generators:
            key = torch_private.generator_id(generator)
            if key not in self._actions:
                self.generators.append(generator)
                self._actions[key] = partial(generator.set_state, generator.get_state())

    def __call__(self) -> None:
        while self._actions:
            self._actions.popitem()[1]()


def bookmark(generators: Sequence[torch.Generator]) -> Callable[[], None]:
    """A function that takes the generators back to where they are now."""
    states = [generator.get_state() for generator in generators]

    def restore() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return restore


def _restore(tensor: torch.Tensor, value: torch.Tensor, version: int | None) -> None:
    with torch.no_grad():
        tensor.copy_(value)
    if version is not None:
        torch_private.set_version(tensor, version)
