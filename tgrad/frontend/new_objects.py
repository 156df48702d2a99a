"""Tells which objects a traced call has made: with the garbage collector off, they are its youngest generation.

It has to be off in any case, or the finalizers and callbacks that it runs would be taken for the function's own code.
"""

from __future__ import annotations

import gc
import itertools
import threading
from typing import Any, ClassVar

from tgrad.errors import Unsupported


def _young_objects() -> list[Any]:
    """Without tuples, and with no bytecode in between: another thread may be filling one that nobody else may hold."""
    young = itertools.chain.from_iterable(map(gc.get_objects, [0]))
    found = list(itertools.filterfalse(tuple.__instancecheck__, young))
    kept, found[:] = found.copy(), []  # that list is young too, and by holding itself would keep them all alive
    return kept


def _collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]


class NewObjects:
    """Those made between `start` and `stop`. Traces on several threads keep the collector off until the last ends."""

    _lock = threading.RLock()
    _running: ClassVar[set[NewObjects]] = set()
    _was_enabled = False

    def __init__(self) -> None:
        self._earlier: list[Any] = []
        self._ids: set[int] | None = None

    def start(self) -> None:
        with self._lock:
            if not self._running:
                NewObjects._was_enabled = gc.isenabled()
            self._running.add(self)
            gc.disable()
        self._collections = _collections()
        self._earlier = _young_objects()  # held, so that no new object takes the address of one

    def stop(self) -> None:
        """Safe to repeat."""
        self._earlier, self._ids = [], None
        with self._lock:
            if self._running == {self} and self._was_enabled:
                gc.enable()
            self._running.discard(self)

    def __contains__(self, obj: object) -> bool:
        if self._ids is None:
            young = _young_objects()
            if _collections() != self._collections:
                raise Unsupported("a garbage collection during its trace hid which objects it made")
            self._ids = set(map(id, young)).difference(map(id, self._earlier))
        return id(obj) in self._ids
