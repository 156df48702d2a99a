"""Takes back what the tracing run did to tensors and generators, so that the compiled program can do it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from tgrad import torch_private
from tgrad.frontend import schemas
from tgrad.frontend.partial_writes import Part


class Generator(Protocol):
    def get_state(self) -> torch.Tensor: ...

    def set_state(self, state: torch.Tensor, /) -> object: ...


@dataclass(frozen=True)
class _DefaultGenerator:
    """The default generator of one device, on any accelerator."""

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


_SMALL_ELEMENTS = 1 << 14  # so small a tensor is quicker to copy whole


class _Backup:
    """What one tensor held: the parts that were written, as long as those are small."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor, torch_private.version(tensor)
        self._whole: torch.Tensor | None = None
        self._parts: list[tuple[Part, torch.Tensor]] = []
        self._room = tensor.numel() // 4 if tensor.numel() > _SMALL_ELEMENTS else 0

    @property
    def parts(self) -> list[Part] | None:
        return [part for part, _ in self._parts] if self._whole is None else None

    def before_write(self, part: Part | None) -> None:
        if self._whole is not None:
            return
        if part is not None and part.elements < self._room:
            with contextlib.suppress(IndexError, RuntimeError):  # for a bad index, the op has eager's own error
                self._parts.append((part, part.read(self._tensor)))
                self._room -= part.elements
                return
        self._whole = self._tensor.clone()

    def __call__(self) -> None:
        with torch.no_grad():
            if self._whole is not None:
                self._tensor.copy_(self._whole)
            for part, values in reversed(self._parts):
                part.write(self._tensor.detach(), values)
        if self._version is not None:
            torch_private.set_version(self._tensor, self._version)


class Undo:
    def __init__(self) -> None:
        self._actions: dict[object, Callable[[], object]] = {}
        self.generators: list[Generator] = []  # those that the run may have drawn from

    def before_write(self, tensor: torch.Tensor, part: Part | None = None) -> None:
        backup = self._actions.setdefault(id(tensor), _Backup(tensor))
        assert isinstance(backup, _Backup)
        backup.before_write(part)

    def add(self, key: object, action: Callable[[], object]) -> None:
        self._actions[key] = action

    def written_parts(self, tensor: torch.Tensor) -> list[Part] | None:
        """None if much of the tensor was written."""
        backup = self._actions.get(id(tensor))
        return backup.parts if isinstance(backup, _Backup) else None

    def before_draw(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for generator in generators_of(args, kwargs):
            key = torch_private.generator_id(generator) if isinstance(generator, torch.Generator) else generator
            if key not in self._actions:
                self.generators.append(generator)
                self._actions[key] = partial(generator.set_state, generator.get_state())

    def __call__(self) -> None:
        while self._actions:
            next(reversed(self._actions.values()))()  # dropped only once it is done, in case of an interrupt
            self._actions.popitem()


def fingerprint(generators: Sequence[Generator]) -> int:
    """Equal for equal states."""
    with torch_private.outside_modes(), torch_private.outside_transforms():
        return hash(b"".join([generator.get_state().numpy().tobytes() for generator in generators]))


def bookmark(generators: Sequence[Generator]) -> Callable[[], None]:
    """A function that takes the generators back to where they are now."""
    with torch_private.outside_transforms():  # which would wrap the states
        states = [generator.get_state() for generator in generators]

    def restore() -> None:
        with torch_private.outside_transforms():
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    return restore
