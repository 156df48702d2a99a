"""A script as one generated function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tgrad.frontend.guards.script import Script
from tgrad.frontend.guards.values import describe


class Guard:
    """Tells whether a call is like the traced one.

    `check(fn, args, kwargs)` gives that call's own wanted objects, or None if anything differs. It never raises.
    """

    def __init__(self, script: Script, results: Sequence[str]) -> None:
        self._lines = script.lines
        self._constants = script.constants
        lines = [f"if not ({step.code}): return None" if step.is_test else step.code for step in self._lines]
        lines.append(f"return ({''.join(var + ', ' for var in results)})")
        body = "".join(f"        {line}\n" for line in lines)
        self.source = f"def check(fn, args, kwargs):\n    try:\n{body}    except Exception:\n        return None\n"
        # Under this file's name, a watcher takes the function for tgrad's own.
        exec(compile(self.source, f"{__file__}:check", "exec"), self._constants)
        self.check: Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
        self.check = self._constants.pop("check")

    def why_not(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The first difference from the traced call."""
        scope = {**self._constants, "fn": fn, "args": args, "kwargs": kwargs}
        for step in self._lines:
            try:
                if not step.is_test:
                    exec(step.code, scope)
                elif not eval(step.code, scope):
                    if not step.now:
                        return f"{step.name} {step.was}"
                    was, now = describe(step.was), describe(eval(step.now, scope))
                    return f"{step.name} was replaced" if was == now else f"{step.name} changed from {was} to {now}"
            except Exception:
                return f"{step.name} is gone"
        return "nothing changed"
