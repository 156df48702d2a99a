"""A script as one generated function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tgrad.frontend.guards.codegen import function_body
from tgrad.frontend.guards.script import Line, Script
from tgrad.frontend.guards.values import describe


class Guard:
    """Tells whether a call is like the traced one.

    `check(fn, args, kwargs)` gives that call's own wanted objects, or None if anything differs. It never raises.
    """

    def __init__(self, script: Script, results: Sequence[str], last_lines: Sequence[Line] = ()) -> None:
        self._lines = [*script.lines, *last_lines]
        self._constants = script.constants
        body = "".join(f"        {statement}\n" for statement in function_body(script.lines, results, last_lines))
        self.source = f"def check(fn, args, kwargs):\n    try:\n{body}    except Exception:\n        return None\n"
        # Under this file's name, a watcher takes the function for tgrad's own.
        exec(compile(self.source, f"{__file__}:check", "exec"), self._constants)
        self.check: Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
        self.check = self._constants.pop("check")

    def why_not(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The first difference from the traced call."""
        scope = {**self._constants, "fn": fn, "args": args, "kwargs": kwargs}
        for line in (each for whole in self._lines for each in (*whole.parts, whole)):
            try:
                if not line.is_test:
                    exec(line.code, scope)
                elif not eval(line.code, scope):
                    if not line.now:
                        return f"{line.name} {line.was}"
                    was, now = describe(line.was), describe(eval(line.now, scope))
                    return f"{line.name} was replaced" if was == now else f"{line.name} changed from {was} to {now}"
            except Exception:
                return f"{line.name} is gone"
        return "nothing changed"
