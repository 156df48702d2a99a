"""Points a message about a fallback at the user's code."""

from __future__ import annotations

import sys
import warnings

from tgrad.errors import EagerFallbackWarning, Unsupported
from tgrad.frontend.guards import Author, file_author, is_installed, own_line


def with_own_line(cause: Unsupported, where: str) -> str:
    """The cause, and if `where` is in a library, the user's line that led there."""
    line = (cause.own_line or own_line()) if is_installed(where) else None
    return f"{cause.cause} (reached from {line})" if line else cause.cause


def warn_caller(message: str) -> None:
    frame, depth = sys._getframe(), 1
    while frame.f_back and file_author(frame.f_code.co_filename) is not Author.USER:
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, EagerFallbackWarning, stacklevel=depth)
