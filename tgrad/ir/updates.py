"""Writes into part of a tensor. They are pure values, which a program may compute by changing the old one in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch

from tgrad.ir.calls import TensorType, copied_as
from tgrad.ir.markers import stop_gradient
from tgrad.ir.node import Kind, Node, Primitive, make


class PartialWrite(Protocol):
    """A torch op that writes to some elements of a base, with its other operands still to be given."""

    @property
    def name(self) -> str: ...

    @property
    def operands(self) -> Sequence[TensorType]:
        """The base comes first, and must have exactly these strides."""

    @property
    def elements(self) -> int:
        """How many it writes."""

    def apply(self, base: torch.Tensor, *operands: torch.Tensor) -> None: ...

    def backup(self, base: torch.Tensor, *operands: torch.Tensor) -> Callable[[], object]:
        """Copies the elements that `apply` will write. The result puts them back."""


def update(value: Node, base: Node, operands: Sequence[Node], write: PartialWrite) -> Node:
    """`value`, which is what `write` makes of `base`. It is in ordinary primitives, so it fuses and differentiates."""
    return make(UPDATE, (value, *map(stop_gradient, (base, *operands))), (write,), value.shape)


def _build_update(value: Node, base: Node, *rest: Any) -> Node:
    return update(value, base, rest[:-1], rest[-1])


UPDATE = Primitive(
    "update",
    Kind.MARKER,
    _build_update,
    lambda node, value, *_: value,
    lambda node, g, _: [g, *[None] * (len(node.inputs) - 1)],
    attributes="write",
)

_journal: ContextVar[list[Callable[[], object]] | None] = ContextVar("journal", default=None)


@contextlib.contextmanager
def transaction(*, commit: bool = True) -> Iterator[None]:
    """Lets programs write into their inputs. The writes are undone if the block raises, or without `commit`."""
    backups: list[Callable[[], object]] = []
    token = _journal.set(backups)
    try:
        yield
        if commit:
            backups.clear()
    finally:
        _journal.reset(token)
        while backups:
            backups.pop()()


@dataclass(frozen=True, eq=False)
class InPlace:
    """The library routine for an update that is not fused. Operands after those of `write` only have to come first."""

    write: PartialWrite
    into_input: bool  # the base is an input that the function writes to, and nothing reads its old value afterwards

    @property
    def name(self) -> str:
        return self.write.name

    @property
    def operands(self) -> Sequence[TensorType]:
        return self.write.operands

    @property
    def results(self) -> Sequence[TensorType]:
        return self.write.operands[:1]

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        base, *operands = tensors
        backups = _journal.get() if self.into_input else None
        if backups is None:
            return self.overwriting(copied_as(base, self.results[0]), *operands)
        base = base.data  # the caller moves its version, if eager does
        backups.append(self.write.backup(base, *operands))
        return self.overwriting(base, *operands)

    def overwriting(self, base: torch.Tensor, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        self.write.apply(base, *operands)
        return [base]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> NoReturn:
        raise ValueError("updates are differentiated before they are made in place")
