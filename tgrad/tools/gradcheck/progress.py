"""A line of progress on a terminal, for checks that take long."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_UPDATES = 0.2


@contextlib.contextmanager
def progress(name: str, total: int) -> Iterator[Callable[[int], Iterator[int]]]:
    """Gives a `range` whose steps count towards `total`. The line is erased at the end."""
    stream, done, line = sys.stderr, 0, ""
    due = time.monotonic() + QUIET_SECONDS if stream is not None and stream.isatty() else float("inf")

    def advance(count: int) -> Iterator[int]:
        nonlocal done, due, line
        for step in range(count):
            yield step
            done += 1
            if (now := time.monotonic()) >= due:
                due, line = now + _SECONDS_BETWEEN_UPDATES, f"gradcheck of {name}: {done}/{total} ({done / total:.0%})"
                print(f"\r{line}", end="", file=stream, flush=True)

    try:
        yield advance
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)
