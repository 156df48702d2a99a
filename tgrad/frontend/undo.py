"""Takes back what the tracing run did to tensors and generators, so that the compiled program can do it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from tgrad import torch_private
from tgrad.frontend import schemas


class Generator(Protocol):
    def get_state(self) -> torch.Tensor: ...

    def set_state(self, state: torch.Tensor, /) -> object: ...


@dataclass(frozen=True)
class _DefaultGenerator:
    """That of one device of any accelerator."""

    device: torch.device

    def get_state(self) -> torch.Tensor:
        state: torch.Tensor = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_state(self, state: torch.Tensor, /) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


def generators_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Generator]:
    """Those that a random op with these arguments may draw from."""
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
    devices = dict.fromkeys([*(tensor.device for tensor in schemas.tensors_in((args, kwargs))), kwargs.get("device")])
    accelerators = [device for device in devices if device is not None and device.type not in ("cpu", "meta")]
    return [*given, torch.default_generator, *map(_DefaultGenerator, accelerators)]


class Undo:
    def __init__(self) -> None:
        self._actions: dict[object, Callable[[], object]] = {}
        self.generators: list[Generator] = []  # those that the run may have drawn from

    def before_write(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._actions:
            self._actions[id(tensor)] = partial(_restore, tensor, tensor.clone(), torch_private.version(tensor))

    def before_draw(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for generator in generators_of(args, kwargs):
            key = torch_private.generator_id(generator) if isinstance(generator, torch.Generator) else generator
            if key not in self._actions:
                self.generators.append(generator)
                self._actions[key] = partial(generator.set_state, generator.get_state())

    def __call__(self) -> None:
        while self._actions:
            self._actions.popitem()[1]()


def fingerprint(generators: Sequence[Generator]) -> int:
    """Equal for equal states."""
    with torch_private.outside_modes():
        return hash(tuple(generator.get_state().numpy().tobytes() for generator in generators))


def bookmark(generators: Sequence[Generator]) -> Callable[[], None]:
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
