"""Writes into part of a tensor. They are pure values, which a program may compute by changing the old one in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch

from tgrad.ir.calls import TensorType, copied_as
from tgrad.ir.markers import stop_gradient
from tgrad.ir.node import Kind, Node, Primitive, make

Journal = list[Callable[[], object]]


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

    def apply(self, base: torch.Tensor, operands: Sequence[torch.Tensor], journal: Journal | None) -> None:
        """Writes, after adding to the journal a way to put the old elements back."""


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

_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


class Transaction:
    """Lets programs write into their inputs. The writes are undone if the block raises, or without `commit`.

    An interrupt can cut `__exit__` short, and `contextlib.closing` around it then finishes its work.
    """

    def __init__(self, *, commit: bool = True) -> None:
        self._commit, self._outer = commit, _journal.get()
        self._journal: Journal = []

    def __enter__(self) -> None:
        _journal.set(self._journal)

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and self._commit:
            self._journal.clear()
        self.close()

    def close(self) -> None:
        """Safe to repeat."""
        _journal.set(self._outer)
        while self._journal:
            self._journal[-1]()
            self._journal.pop()


def keep_writes() -> None:
    """The writes of the present transaction stand, whatever happens next."""
    present_journal().clear()


def present_journal() -> Journal:
    return _journal.get() or []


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
        journal = _journal.get() if self.into_input else None
        # Through `.data`, because the caller moves the version, and only if eager does.
        target = copied_as(base, self.results[0]) if journal is None else base.data
        self.write.apply(target, operands, journal)
        return [target]

    def overwriting(self, base: torch.Tensor, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        """For a base that is the program's own, and dead."""
        self.write.apply(base, operands, None)
        return [base]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> NoReturn:
        raise ValueError("updates are differentiated before they are made in place")
