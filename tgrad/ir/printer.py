"""Prints a graph as Python."""

from __future__ import annotations

import keyword
import os
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from tgrad.ir.calls import LIBRARY
from tgrad.ir.graph import Graph
from tgrad.ir.loop import Loop, loop_of
from tgrad.ir.markers import CUSTOM
from tgrad.ir.node import Node
from tgrad.ir.sources import CONST

DTYPE_NAMES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
INFIX = _INFIX | {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
"""The operators that Python, Triton and C spell alike."""


class UniqueNames:
    """Hands out distinct ASCII identifiers that resemble the user's names."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def new(self, wish: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[-40:].strip("_") or "value"
        if stem[0].isdigit() or keyword.iskeyword(stem):
            stem = f"v_{stem}"
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def as_comment(text: str) -> str:
    """Text from the user's program, made safe to put on one comment line of Python or C, or of a template."""
    return re.sub(r"[^\w .,:;()\[\]<>=+-]|<(?=<)", "_", text, flags=re.ASCII)


def short_line(line: str) -> str:
    return as_comment(os.path.basename(line))


def type_of(node: Node) -> str:
    return f"{DTYPE_NAMES.get(node.dtype, node.dtype)}[{', '.join(map(str, node.shape)) or '()'}]"


def _attribute(value: Any) -> str:
    if isinstance(value, torch.device):
        return repr(str(value))
    return value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)


def _expression(node: Node, operands: list[str]) -> str:
    if node.op.name in INFIX:
        return f" {INFIX[node.op.name]} ".join(operands)
    if node.op.name == "not":
        return f"~{operands[0]}"
    if node.op is LIBRARY:
        return f"{node.attrs.routine.name}({', '.join(operands)})"
    attrs = () if node.op is CUSTOM else node.attrs
    return f"{node.op.name}({', '.join([*operands, *map(_attribute, attrs)])})"


def _loop_lines(loop: Loop, name: str, operands: Sequence[str]) -> tuple[list[str], str]:
    """The definition of its body, and its expression."""
    roles = {
        "carried": operands[: loop.carries],
        "replayed": operands[loop.carries : loop.states],
        "sliced": operands[loop.states : loop.sliced.stop],
        "fixed": operands[loop.sliced.stop :],
    }
    given = [f"{role}=[{', '.join(own)}]" for role, own in roles.items() if own] + ["reverse=True"] * loop.reverse
    return textwrap.indent(
        format_graph(loop.body, name), "    "
    ).splitlines(), f"loop({name}, {loop.length}, {', '.join(given)})"


def format_graph(graph: Graph, name: str = "graph") -> str:
    names = UniqueNames()
    text = {node: names.new(node.attrs.name) for node in graph.inputs}
    lines = [f"def {UniqueNames().new(name)}({', '.join(f'{text[x]}: {type_of(x)}' for x in graph.inputs)}):"]
    last_line = None
    for node in graph.nodes:
        if node.op is CONST:
            text[node] = repr(node.attrs.value)
        elif node not in text:
            text[node] = names.new(f"t{len(text)}")
            if node.origin and node.origin.line != last_line:
                last_line = node.origin.line
                lines.append(f"    # {short_line(last_line)}")
            annotation = "" if node.op in (LIBRARY, CUSTOM) else f": {type_of(node)}"
            operands, loop = [text[x] for x in node.inputs], loop_of(node)
            body, value = _loop_lines(loop, names.new("body"), operands) if loop else ([], _expression(node, operands))
            lines += [*body, f"    {text[node]}{annotation} = {value}"]
    lines.append(f"    return {', '.join(text[x] for x in graph.outputs) or '()'}")
    return "\n".join(lines)
