"""Puts back the tensors, buffers and generators that running a function changes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_buffer_registration_hook as on_new_buffer
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

from tgrad import torch_private
from tgrad.frontend import schemas


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


class _Kept:
    """One tensor: its memory, values and version, and what autograd keeps on it."""

    def __init__(self, x: Tensor) -> None:
        self.tensor, self._memory, self._version = x, x.data, torch_private.version(x)
        self.value = self._memory.clone()
        self._requires_grad, self._grad = x.requires_grad, x.grad if x.is_leaf else None
        self._grad_value = None if self._grad is None else self._grad.detach().clone()

    def _has_new_values(self) -> bool:
        if self._memory.is_meta or torch.equal(self._memory, self.value):
            return False
        return not ((self._memory == self.value) | (self._memory.isnan() & self.value.isnan())).all()

    def _was_moved(self) -> bool:
        """As by `x.data = ...` or `x.unsqueeze_(0)`."""
        x, memory = self.tensor, self._memory
        if not torch_private.is_in_memory(x):
            return False
        return (x.data_ptr(), x.shape, x.stride()) != (memory.data_ptr(), memory.shape, memory.stride())

    def has_changed(self) -> bool:
        return torch_private.version(self.tensor) != self._version or self._was_moved() or self._has_new_values()

    @torch.no_grad()
    def restore(self) -> None:
        x, memory = self.tensor, self._memory
        if self._was_moved():
            x.data = memory
        is_expanded = any(size > 1 and not stride for size, stride in zip(memory.shape, memory.stride(), strict=True))
        if not is_expanded and self._has_new_values():
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(self.value)
        if self._version is not None:
            torch_private.set_version(x, self._version)
        if x.is_leaf:
            if x.requires_grad != self._requires_grad:
                x.requires_grad_(self._requires_grad)
            x.grad = self._grad
        if self._grad is not None and self._grad_value is not None:
            self._grad.copy_(self._grad_value)


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {torch_private.storage_id(x) for x in tensors if torch_private.is_in_memory(x)}


class _Observer(torch_private.DispatchMode):
    """Reports each operand that no earlier op has made, before the op runs."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[Any], None]) -> None:
        super().__init__()
        self._report = report
        self._made: set[int] = set()  # by id, which no object from before the run can share with a new one
        self._new_storages: set[int] = set()

    def has_made(self, x: Tensor) -> bool:
        return id(x) in self._made or (
            torch_private.is_in_memory(x) and torch_private.storage_id(x) in self._new_storages
        )

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(schemas.tensors_in((args, kwargs)))
        if op is schemas.aten.lift_fresh.default:  # a literal, which is as new as a result
            operands = []
        generators = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        for x in (*generators, *(x for x in operands if not self.has_made(x))):
            self._report(x)
        output = op(*args, **kwargs)
        results = [y for y in schemas.tensors_in(output) if not any(y is x for x in operands)]
        self._made.update(map(id, results))
        self._new_storages |= _storages(results) - _storages(operands)
        return output


class Snapshot:
    """Some tensors and generators, and the default generators, as they are now. `watching` adds the captured ones."""

    def __init__(self, things: Iterable[Any] = ()) -> None:
        self.read: dict[int, Tensor] = {}  # the existing tensors that watched code has used
        self._tensors: dict[int, _Kept] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._assigned: dict[tuple[torch.nn.Module, str], Tensor] = {}
        self._observer = _Observer(self._note_use)
        self._thread = threading.get_ident()
        for thing in (*things, *default_generators()):
            self._keep(thing)

    def _keep(self, x: Any) -> None:
        if isinstance(x, torch.Generator):
            self._generators.setdefault(torch_private.generator_id(x), (x, x.get_state()))
        elif isinstance(x, Tensor) and id(x) not in self._tensors:
            is_dense = x.layout == torch.strided and not x.is_nested
            if is_dense and not torch.nn.parameter.is_lazy(x):
                self._tensors[id(x)] = _Kept(x)

    def _note_use(self, x: Tensor | torch.Generator) -> None:
        if isinstance(x, Tensor):
            self.read[id(x)] = x
        if not isinstance(x, Tensor) or torch_private.is_in_memory(x):
            self._keep(x)

    def _note_assignment(self, module: torch.nn.Module, name: str, new: Tensor | None) -> None:
        """A buffer of another shape is a cache that has grown. It stays, like the Python state that goes with it."""
        old = getattr(module, name, None) if threading.get_ident() == self._thread else None
        if not isinstance(old, Tensor) or new is None or any(map(torch.nn.parameter.is_lazy, (old, new))):
            return
        if old.shape == new.shape and not self.is_new(old):
            self._assigned.setdefault((module, name), old)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile each existing tensor or generator is kept at its first use, however the code has reached it."""
        with (
            on_new_buffer(self._note_assignment),
            on_new_parameter(self._note_assignment),
            torch_private.restoring_modes(),
            self._observer,
        ):
            yield

    def is_new(self, x: Tensor) -> bool:
        """Whether watched code has made it."""
        return self._observer.has_made(x)

    def changed(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that has been written to, with its former value."""
        return [(kept.tensor, kept.value) for kept in self._tensors.values() if kept.has_changed()]

    def restore_modules(self) -> None:
        """Undoes assignments such as `self.average = 0.9 * self.average + ...`."""
        for (module, name), old in self._assigned.items():
            setattr(module, name, old)

    def restore_tensors(self) -> None:
        # Backwards, since a tensor may have been kept only after a write to memory that it shares with an earlier one.
        for kept in reversed(self._tensors.values()):
            kept.restore()

    def restore(self) -> None:
        self.restore_modules()
        self.restore_tensors()
        for generator, state in self._generators.values():
            generator.set_state(state)
