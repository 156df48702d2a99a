"""The C source that precedes every kernel: vector types, memory access, math functions and threads.

Most of the .h files beside this one are templates, repeated for each lane count and type. Their placeholders:

    $L  the lane count (8)                      $T  a stored type (bf16)
    $S  a compute type (f32)                    $E  the integer type that holds its bits (u16)
    $V  its vector (f32x8)                      $W  the bytes of that
    $B  the bytes of that vector                $F  1 if formats.h converts it
    $I  the integer vector as wide (i32x8)      $H  1 if it is f16
    $U  the unsigned one (u32x8)                $Q  the lanes that records.h shuffles among
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path

LANE_COUNTS = (2, 4, 8, 16)

# For each stored type, the type that computes on it and the integer type that holds its bits.
STORED_TYPES = {
    "f16": ("f32", "u16"),
    "bf16": ("f32", "u16"),
    "f32": ("f32", "i32"),
    "f64": ("f64", "i64"),
    "i8": ("i32", "i8"),
    "u8": ("i32", "u8"),
    "i16": ("i32", "i16"),
    "i32": ("i32", "i32"),
    "i64": ("i64", "i64"),
    "bool": ("i32", "u8"),
}

_NAME = re.compile(r"[A-Za-z_]\w*")
# A function, on one line or up to a closing brace in the first column, or a macro.
_DEFINITION = re.compile(
    r"^(?:INLINE|OUTLINE) [^(\n]*?(\w+)\((?:.*[;}]\n|(?:.*\n)+?}\n)|^#define (\w+)(?:.*\\\n)*.*\n", re.MULTILINE
)


def prelude(lane_counts: Iterable[int], used_by: str | None = None) -> str:
    """Self-contained source for these lane counts.

    Given the kernels' source as `used_by`, leaves out the functions that they do not reach, which builds sooner.
    """
    counts = sorted(set(lane_counts))
    if not set(counts) <= set(LANE_COUNTS):
        raise ValueError(f"lane counts must be among {LANE_COUNTS}, not {counts}")
    source = _shared_source() + "".join(map(_lane_source, counts))
    return source if used_by is None else _prune(source, used_by)


@functools.cache
def _read(name: str) -> str:
    text = (Path(__file__).parent / name).read_text(encoding="utf-8")
    return re.sub(r"^\s*//.*\n| +//.*", "", text, flags=re.MULTILINE)


def _shared_source() -> str:
    return _read("base.h") + _read("runtime.h") + _read("polynomials.h")


@functools.cache
def _lane_source(lanes: int) -> str:
    integers, floats = ("i32", "i64"), ("f32", "f64")
    # In order of use: floats need the integers' masks, and memory access needs both.
    templates = [
        ("lanes.h", ("i32",)),
        ("vector.h", integers + floats),
        ("integers.h", integers),
        ("floats.h", floats),
        ("functions.h", floats),
        ("batches.h", floats),
        ("transposes.h", integers + floats),
        ("register_tiles.h", floats),
        ("formats.h", ("f32",)),
        ("access.h", tuple(STORED_TYPES)),
        ("records.h", tuple(STORED_TYPES)),
    ]
    each = f"#define EACH_{lanes}(F, x) " + ", ".join(f"F({lane}, x)" for lane in range(lanes)) + "\n"
    return each + "".join(instantiated(name, stored, lanes) for name, types in templates for stored in types)


def instantiated(name: str, stored: str, lanes: int) -> str:
    """The template of that name, for one stored type."""
    template = _read(name)
    compute, element = STORED_TYPES[stored]
    bits = int(compute[1:])
    values = {
        "$L": lanes,
        "$S": compute,
        "$V": f"{compute}x{lanes}",
        "$B": bits // 8 * lanes,
        "$I": f"i{bits}x{lanes}",
        "$U": f"u{bits}x{lanes}",
        "$T": stored,
        "$E": element,
        "$W": int(element[1:]) // 8,
        "$Q": lanes // 2 if stored == compute and bits * lanes == 256 else lanes,
        "$F": int(stored in ("f16", "bf16", "bool")),
        "$H": int(stored == "f16"),
    }
    for placeholder, value in values.items():
        template = template.replace(placeholder, str(value))
    return template


@functools.lru_cache(maxsize=8)
def _split(source: str) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """The source as (name, text) pieces, and all the text for each name. What is no definition has the name ""."""
    pieces, end = [], 0
    for match in _DEFINITION.finditer(source):
        pieces += [("", source[end : match.start()]), (match[1] or match[2], match[0])]
        end = match.end()
    pieces.append(("", source[end:]))
    texts: dict[str, str] = {}
    for name, text in pieces:
        texts[name] = texts.get(name, "") + text
    return pieces, texts


def _prune(source: str, kernels: str) -> str:
    pieces, texts = _split(source)
    reached, pending = {""}, [kernels, texts[""]]
    while pending:
        new = (texts.keys() & _NAME.findall(pending.pop())) - reached
        reached |= new
        pending += [texts[name] for name in new]
    return "".join(text for name, text in pieces if name in reached)
