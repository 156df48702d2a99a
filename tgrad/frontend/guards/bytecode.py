"""Whose code a frame runs, and which names that code can read."""

from __future__ import annotations

import dis
import enum
import functools
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

# A variable followed by attributes: `self.config.size` is ("self", "config", "size").
Chain = tuple[str, ...]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_STDLIB = os.path.dirname(functools.__file__) + os.sep
_TGRAD = str(Path(__file__).parents[2]) + os.sep

_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOAD_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_ASSIGNMENTS = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "NAME", "DEREF")}
LOAD_VARIABLE = (*_LOAD_GLOBAL, "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")


class Author(enum.Enum):
    USER = enum.auto()  # third-party packages too
    TORCH = enum.auto()
    STDLIB = enum.auto()  # numpy too
    TGRAD = enum.auto()


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def file_author(file: str) -> Author:
    if file.startswith(_TGRAD):
        return Author.TGRAD
    if file.startswith(_TORCH):
        return Author.USER if file.startswith(_TORCH + "testing") else Author.TORCH
    if file.startswith(("<frozen ", _NUMPY)) or (file.startswith(_STDLIB) and not is_installed(file)):
        return Author.STDLIB
    return Author.USER


def module_author(name: object) -> Author:
    package = str(name).partition(".")[0]
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return file_author(file)
    return Author.STDLIB if package in sys.stdlib_module_names else Author.USER


def user_line(frame: FrameType | None = None) -> str:
    """The "file:line" of the innermost frame of user code, or failing that of torch.nn."""
    frame = frame or sys._getframe(1)
    layer = None
    while frame is not None:
        file = frame.f_code.co_filename
        author = file_author(file)
        if author is Author.USER:
            return f"{file}:{frame.f_lineno}"
        if author is Author.TGRAD and layer is not None:
            break  # a torch.nn module was jitted as it is: its line says more than the caller's
        if layer is None and file.startswith(_TORCH + "nn"):
            layer = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return layer or "<unknown>:0"


def own_line(frame: FrameType | None = None) -> str | None:
    """The "file:line" of the innermost frame of user code that is in no installed package."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        is_generated = file.startswith("<") and frame.f_globals.get("__name__") != "__main__"
        if file_author(file) is Author.USER and not is_installed(file) and not is_generated:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return None


@dataclass
class Mentions:
    """What one code object mentions, on any of its branches."""

    attributes: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # attributes, globals and cells; also those that it deletes
    strings: set[str] = field(default_factory=set)  # constants that could be the names of attributes
    read_by_c: set[str] = field(default_factory=set)  # the attributes in patterns, and in strings like "{0.name}"
    globals: list[Chain] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)  # relative ones keep their dots
    opened: list[Chain | None] = field(default_factory=list)  # objects read as a whole; None for "any object"
    reads_any_attribute: bool = False  # through C code that takes the name as data
    assigns_data: int | None = None  # the line of a `tensor.data = ...`


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[dis.Instruction]:
    """The code's instructions, less prefixes, with the fused pairs of Python 3.13 taken apart."""
    found = []
    jumped_to = False
    for op in dis.get_instructions(code):
        if op.opname == "EXTENDED_ARG":
            jumped_to |= op.is_jump_target
            continue
        if jumped_to or op.is_jump_target:
            found.append(op._replace(opname="JOIN"))
            jumped_to = False
        if op.opname.count("_FAST") == 2:
            kinds = [word + "_FAST" for word in op.opname.split("_") if word in ("LOAD", "STORE")]
            found += [op._replace(opname=kind, argval=name) for kind, name in zip(kinds, op.argval, strict=True)]
        else:
            found.append(op)
    return found


def _strings(constant: Any) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [text for item in constant for text in _strings(item)]
    return [constant] if isinstance(constant, str) else []


@functools.lru_cache(maxsize=4096)
def mentions_in(code: CodeType) -> Mentions:
    strings = _strings(code.co_consts)
    names = Mentions(strings=set(filter(str.isidentifier, strings)))
    for path in re.findall(r"{\w*\.([\w.]+)", " ".join(strings)):
        names.read_by_c.update(path.split("."))
    ops = instructions(code)
    assigned = {op.argval for op in ops if op.opname in ("STORE_FAST", "STORE_DEREF")}
    names.assigned = {op.argval for op in ops if op.opname in _ASSIGNMENTS}
    chain: Chain = ()
    is_global = False
    for index, op in enumerate(ops):
        name = op.argval
        if op.opname in _LOAD_ATTRIBUTE:
            # The function `torch.autograd.grad` is no reason to guard every tensor's `.grad`.
            if name != "grad" or not chain or chain[-1] not in ("autograd", "func", "tgrad"):
                names.attributes.add(name)
            if name == "__dict__":
                names.opened.append(chain if chain and chain[0] not in assigned else None)
            chain = (*chain, name) if chain else ()
            if is_global:
                names.globals[-1] = chain
            continue
        if op.opname in ("STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM", "LOAD_SUPER_ATTR"):
            names.attributes.add(name)
            if op.opname == "STORE_ATTR" and name == "data" and chain != ("self",):
                names.assigns_data = (op.positions and op.positions.lineno) or code.co_firstlineno
        elif op.opname in (*_LOAD_GLOBAL, "STORE_GLOBAL", "DELETE_GLOBAL"):
            names.globals.append((name,))
            if name in ("getattr", "hasattr", "vars") and "NULL" not in op.argrepr:
                names.reads_any_attribute = True  # handed to `map` or `reduce`, whose calls no hook sees
        elif op.opname == "IMPORT_NAME":
            names.imports.append("." * ops[index - 2].argval + name)
        elif op.opname == "MATCH_CLASS" and op.arg:
            names.reads_any_attribute = True
        elif op.opname == "MATCH_CLASS":
            names.read_by_c.update(ops[index - 1].argval)  # `case Box(gain=1)`
        chain = (name,) if op.opname in LOAD_VARIABLE else ()
        is_global = op.opname in _LOAD_GLOBAL
    if "__getattribute__" in names.attributes:
        names.opened.append(code.co_varnames[:1] if code.co_name.startswith("__getattr") else None)
    if not {"attrgetter", "methodcaller"}.isdisjoint(code.co_names):
        names.reads_any_attribute = True
    return names
