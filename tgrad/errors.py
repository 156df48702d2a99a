"""What tgrad raises and warns."""

from __future__ import annotations


class NotCompilable(RuntimeError):
    """tgrad cannot compile a call. Raised under `strict=True`; otherwise the call runs eagerly."""


class MemoryBudgetError(ValueError):
    """A `memory_budget` is below what cannot be recomputed. The message gives the least possible share."""


class EagerFallbackWarning(UserWarning):
    """A jitted function ran eagerly, whole or in part, or on a slower back end. The message says where and why."""


class Unsupported(Exception):
    """Internal: something that tgrad cannot follow.

    `cause` completes the sentence "`fn` runs eagerly because ...". `where` is the user's "file:line".
    That may be in an installed package. `own_line` is the nearest line on the stack that is not.
    """

    allows_parts = True  # whether the modules that the function calls may still be compiled

    def __init__(self, cause: str, where: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.where = where
        self.own_line: str | None = None
        self.script: str | None = None  # the path of one that reproduces it

    @property
    def footnote(self) -> str:
        """What a message adds after the cause."""
        return ""


class Bug(Unsupported):
    """Internal: a failure of tgrad's own, and not something that it is known not to follow."""

    allows_parts = False

    @property
    def footnote(self) -> str:
        script = f", with the script that reproduces it: {self.script}" if self.script else "."
        return f"\nThis is a bug in tgrad. Please report it{script}"


def as_unsupported(error: Exception) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    failure = Bug(f"tgrad failed on it ({type(error).__name__}: {error})")
    failure.__cause__ = error
    return failure


class BackendUnavailable(RuntimeError):
    """Internal: a back end cannot be used here. The message completes "... because"."""
