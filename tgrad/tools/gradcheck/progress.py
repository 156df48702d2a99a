"""A line of progress on a terminal, for checks that take long."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Advance = Callable[[Iterable[Any]], Iterator[Any]]
QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_UPDATES = 0.2


@contextlib.contextmanager
def progress(name: str, total: int) -> Iterator[Advance]:
    """Gives a wrapper for loops, whose steps count towards `total`. The line is erased at the end."""
    stream, done, line = sys.stderr, 0, ""
    due = time.monotonic() + QUIET_SECONDS if stream is not None and stream.isatty() else float("inf")

    def advance(steps: Iterable[Any]) -> Iterator[Any]:
        nonlocal done, due, line
        for step in steps:
            yield step
            done = min(done + 1, total)
            if (now := time.monotonic()) >= due:
                due, line = now + _SECONDS_BETWEEN_UPDATES, f"gradcheck of {name}: {done}/{total} ({done / total:.0%})"
                print(f"\r{line}", end="", file=stream, flush=True)

    try:
        yield advance
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)
