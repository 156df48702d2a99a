"""Stops the recording of a call that is too large to compile, as soon as that can be told."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

from tgrad.errors import Unsupported

MAX_OPS = 20_000  # in one graph, where each loop counts for one round. Planning more would take minutes
MAX_RECORDED_OPS = 250_000  # in one call, since each takes time and memory to record
_CONTEXT = 16  # an op repeats an earlier one if this many before it did too


def too_large(detail: str = "") -> Unsupported:
    return Unsupported(
        f"it runs more than {MAX_OPS:,} ops outside loops that can be rolled, which is the limit{detail}"
    )


class OpCounter:
    """Views are not counted."""

    def __init__(self) -> None:
        self.total = 0
        self._latest: deque[Hashable] = deque(maxlen=_CONTEXT)
        self._seen: set[int] = set()

    def add(self, kind: Hashable) -> Unsupported | None:
        """Gives the reason to stop, if there is one."""
        self.total += 1
        self._latest.append(hash(kind))
        self._seen.add(hash(tuple(self._latest)))
        if self.total > MAX_RECORDED_OPS:
            return Unsupported(f"it runs more than {MAX_RECORDED_OPS:,} ops, which is the limit for one call")
        return too_large() if len(self._seen) > MAX_OPS else None
