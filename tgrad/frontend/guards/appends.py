"""A list or a deque that a call only appends to, such as a log of metrics. The guard does not test its items."""

from __future__ import annotations

from typing import Any

from tgrad.frontend.guards.values import MISSING


class Appends:
    """Knows the call's own items from its events, so those of other threads are neither repeated nor taken off."""

    def __init__(self, sequence: Any, name: str) -> None:
        self.sequence, self.name = sequence, name
        self._steps: list[tuple[Any, Any]] = []  # each item, and the one that it pushed out of a full deque
        self._length, self._oldest = 0, MISSING

    @property
    def items(self) -> tuple[Any, ...]:
        return tuple(item for item, _ in self._steps)

    def before(self) -> None:
        """`append` or `extend` is about to run."""
        self._length = len(self.sequence)
        is_full = 0 < self._length == getattr(self.sequence, "maxlen", None)
        self._oldest = self.sequence[0] if is_full else MISSING

    def after(self, method: str) -> None:
        if method == "extend":
            self._steps += [(item, MISSING) for item in self.sequence[self._length :]]
        elif self.sequence:
            self._steps.append((self.sequence[-1], self._oldest))
        self._oldest = MISSING

    def undo(self) -> None:
        sequence = self.sequence
        while self._steps:
            item, pushed_out = self._steps.pop()
            at = next((at for at in reversed(range(len(sequence))) if sequence[at] is item), None)
            if at is not None:
                del sequence[at]
                if pushed_out is not MISSING:
                    sequence.appendleft(pushed_out)
