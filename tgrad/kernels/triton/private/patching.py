"""Replaces attributes of Triton for a while."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

# A patch is seen by every thread, so whoever patches Triton holds this lock.
TRITON_LOCK = threading.RLock()


@contextlib.contextmanager
def patched(replacements: Mapping[tuple[Any, str], Any]) -> Iterator[None]:
    """Sets attributes of Triton's modules and classes, each named by its owner and its name, and puts them back."""
    absent = object()
    originals = [(owner, name, vars(owner).get(name, absent)) for owner, name in replacements]
    try:
        for (owner, name), replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for owner, name, original in originals:
            if original is not absent:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
