"""Repeats on each call what the traced call changed in Python's state, with that call's own values.

The guard tests all that the function read, and the old value of all that it assigned. So a call that passes it would
leave the same difference between the state before and after, and that difference is what is replayed.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tgrad.errors import Unsupported
from tgrad.frontend.guards.changes import Change, start_of_tail, write_tail
from tgrad.frontend.history import nodes_behind
from tgrad.ir.updates import keep_writes


class Effects:
    def __init__(self, changes: Sequence[Change]) -> None:
        self.names = [change.name for change in changes]
        self._writes: list[Any] = [(x.write, x.owner if x.is_owner_fixed else None) for x in changes]

    @staticmethod
    def operands(changes: Sequence[Change]) -> tuple[Any, ...]:
        """What has to be rebuilt for each call, beside its result."""
        return tuple(
            (None if x.is_owner_fixed else x.owner, None if x.write is write_tail else x.key, x.new) for x in changes
        )

    def commit(self, operands: Sequence[Any], write_tensors: Callable[[], None]) -> None:
        """Makes the call's writes, to tensors and to Python's state. An interrupt waits until all are made."""
        steps = []
        for (write, fixed), (owner, key, value) in zip(self._writes, operands, strict=True):
            owner = owner if fixed is None else fixed
            steps.append((write, owner, start_of_tail(owner) if write is write_tail else key, value))
        try:
            _make(steps, write_tensors)
        except BaseException as error:
            if not isinstance(error, Exception):
                _make(steps, write_tensors)
            raise


def _make(steps: Sequence[Any], write_tensors: Callable[[], None]) -> None:
    keep_writes()
    write_tensors()
    for write, owner, key, value in steps:
        write(owner, key, value)


def check_stored(stored: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], since: int) -> None:
    """A program has one autograd node, so no gradient would reach a stored intermediate from the call's results."""
    kept = {x.grad_fn for x in stored} - {None}
    earlier = (edge for node in nodes_behind(outputs, since) for edge, _ in node.next_functions) if kept else ()
    if not kept.isdisjoint(earlier):
        raise Unsupported("it stores a tensor that requires grad, and goes on computing with it")


class NewObjects:
    """Tells the objects made since `start`, as long as the collector is off: they are its youngest generation."""

    def __init__(self) -> None:
        self.forget()

    def start(self) -> None:
        self._earlier = gc.get_objects(0)  # held, so that no new object takes the address of one

    def forget(self) -> None:
        self._earlier = []
        self._ids: set[int] | None = None

    def __contains__(self, obj: object) -> bool:
        if self._ids is None:
            self._ids = set(map(id, gc.get_objects(0))).difference(map(id, self._earlier))
        return id(obj) in self._ids
