"""What tgrad raises and warns."""

from __future__ import annotations


class NotCompilable(RuntimeError):
    """tgrad cannot compile a call. Raised under `strict=True`; otherwise the call runs eagerly."""


class EagerFallbackWarning(UserWarning):
    """A jitted function ran eagerly, or on a slower back end. The message says where and why."""


class Unsupported(Exception):
    """Internal: something that tgrad cannot follow.

    `cause` completes the sentence "`fn` runs eagerly because ...". `where` is the user's "file:line".
    """

    def __init__(self, cause: str, where: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.where = where


class BackendUnavailable(RuntimeError):
    """Internal: a back end cannot be used here. The message completes "... because"."""
