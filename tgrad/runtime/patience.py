"""When to stop tracing. A trace costs as much as hundreds of eager calls, so it has to be used again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tgrad.runtime.trace_cache import Entry

UNUSED_TRACES = 10  # for the same modules, after which a call that no trace fits runs eagerly
NOT_REUSED = "its traces are not being used again"
_FIRST_WAIT = 8  # such calls, before one more trace is tried


class Patience:
    """Once it has run out, a trace is still tried now and then, since the calls may settle down.

    The wait doubles after each try that is not used again, so those cost ever less.
    """

    def __init__(self) -> None:
        self.has_warned = False
        self._waits: dict[Hashable, tuple[int, int]] = {}  # by callers: the calls so far, and how many to let pass

    def allows_trace(self, entries: Sequence[Entry], callers: Hashable) -> bool:
        """`callers` tells the layers of a model apart, each of which is traced before any is called again."""
        own = [entry for entry in entries if entry.callers == callers]
        if callers not in self._waits:
            if sum(not entry.is_reused for entry in own) < UNUSED_TRACES:
                return True
            self._waits[callers] = (0, _FIRST_WAIT)
        passed, wait = self._waits[callers]
        if passed < wait:
            self._waits[callers] = (passed + 1, wait)
            return False
        has_paid = bool(own) and max(own, key=lambda entry: entry.serial).is_reused
        self._waits[callers] = (0, max(wait // 2, _FIRST_WAIT) if has_paid else 2 * wait)
        return True
