"""Turns generated source text into live Triton kernels."""

import hashlib
import linecache
from typing import Any


def load(source: str) -> dict[str, Any]:
    """Execute the source of a whole module and return its namespace."""
    from tgrad.kernels.triton.private import interpret_mode  # imports Triton, which rendering must not need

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
