"""Turns generated source text into live Triton kernels."""

import contextlib
import hashlib
import linecache
import threading
from collections.abc import Iterator, Mapping
from typing import Any

# Emulation and offline compilation both patch Triton for the whole process; whoever does so holds this.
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


def load(source: str) -> dict[str, Any]:
    """Execute the source of a whole module and return its namespace."""
    from tgrad.kernels.triton import interpret_mode

    name = "tgrad_kernels_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<{name}>"
    # `triton.jit` reads a function's text through linecache, once, and keeps its own copy.
    # An entry without a modification time is never checked against the disk.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": name}
    code = compile(source, filename, "exec", dont_inherit=True)
    if interpret_mode.is_in_use():
        with interpret_mode.switched_off():
            exec(code, namespace)
        interpret_mode.switch_off_for_launches(namespace)
    else:
        exec(code, namespace)
    return namespace
