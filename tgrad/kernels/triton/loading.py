"""Turns generated source text into live Triton kernels."""

import hashlib
import linecache
import threading
from typing import Any

# Emulation and offline compilation both patch Triton for the whole process; whoever does so holds this.
TRITON_LOCK = threading.RLock()


def load(source: str) -> dict[str, Any]:
    """Execute the source of a whole module and return its namespace."""
    name = "tgrad_kernels_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<{name}>"
    # `triton.jit` reads a function's text through linecache, once, and keeps its own copy.
    # An entry without a modification time is never checked against the disk.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace
