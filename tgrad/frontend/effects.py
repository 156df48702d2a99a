"""Repeats on each call what the traced call changed in Python's state, with that call's own values.

The guard tests all that the function read, and the old value of all that it assigned. So a call that passes it would
leave the same difference between the state before and after, and that difference is what is replayed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tgrad.frontend.guards.changes import Change, append_items
from tgrad.ir.updates import keep_writes


class Effects:
    def __init__(self, changes: Sequence[Change], others: Sequence[str] = ()) -> None:
        """`others` name what the rebuilding of the result changes."""
        self.names = [*(change.name for change in changes), *others]
        self._writes: list[Any] = [(x.write, x.owner if x.is_owner_fixed else None) for x in changes]

    @staticmethod
    def operands(changes: Sequence[Change]) -> tuple[Any, ...]:
        """What has to be rebuilt for each call, beside its result."""
        return tuple((None if x.is_owner_fixed else x.owner, x.key, x.new) for x in changes)

    def commit(self, operands: Sequence[Any], write_tensors: Callable[[], None]) -> None:
        """Makes the call's writes, to tensors and to Python's state. An interrupt waits until all are made."""
        steps, appends = [], []
        for (write, fixed), (owner, key, value) in zip(self._writes, operands, strict=True):
            if write is append_items:
                appends.append((owner.extend, value))
            else:
                steps.append((write, owner if fixed is None else fixed, key, value))
        to_completion(_make, write_tensors, steps, itertools.starmap(operator.call, appends))


def _make(write_tensors: Callable[[], None], steps: Sequence[Any], appends: Iterator[None]) -> None:
    keep_writes()
    write_tensors()
    for write, owner, key, value in steps:
        write(owner, key, value)
    list(appends)  # each is made in C as it leaves the iterator, and so only once


def to_completion(action: Callable[..., None], *args: Any) -> None:
    """Runs an action that is safe to repeat. If it is interrupted, it runs again before the interrupt goes on."""
    try:
        action(*args)
    except BaseException as error:
        if not isinstance(error, Exception):
            action(*args)
        raise
