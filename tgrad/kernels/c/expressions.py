"""Writes values and memory accesses as C.

Every value is a vector, whose lanes are equal if it does not vary along the vector axis. Such an integer is computed
as a scalar, and splat where a vector is needed. An unrolled loop has several copies of each vector. A record is 2 to 4
interleaved elements, like the x, y and z of a point.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch

from tgrad.ir import HALVES, Scalar
from tgrad.ir.conditions import known
from tgrad.ir.printer import DTYPE_NAMES, INFIX
from tgrad.ir.size import is_symbolic, same
from tgrad.kernels.arguments import Marks
from tgrad.kernels.c.prelude import STORED_TYPES
from tgrad.kernels.c.scalars import has_scalar_form, scalar_form, scalar_operation
from tgrad.kernels.c.tiling import RECORD_WIDTHS, Tiling
from tgrad.kernels.index import Atom, Axis, Index, Lookup, Quotient, Remainder
from tgrad.kernels.kernel import Access, Buffer, Expr, Kernel, Store, walk
from tgrad.kernels.transforms import interleaved

_BATCHED = ("exp", "sigmoid", "tanh", "log", "log1p")  # see batches.h
_COMPARISONS = ("eq", "ne", "lt", "le")
_CONSTANTS = ("const", "number")
_PREFIX = {"neg": "-", "not": "~"}
_WRAPS = {torch.uint8: "{} & 255", torch.int8: "{} << 24 >> 24", torch.int16: "{} << 16 >> 16"}


class ScratchArray(NamedTuple):
    """Vectors in scratch memory, one for each step of some loops of a tile. With no axes, a plain variable."""

    name: str
    axes: tuple[Axis, ...]


class InRow(NamedTuple):
    """A value that can be read back from the row that was kept for shuffles."""

    name: str
    position: Index


def compute_type(dtype: torch.dtype) -> str:
    return STORED_TYPES[DTYPE_NAMES[dtype]][0]


class ExpressionWriter:
    """The lines of one kernel so far, and the values that are in scope after them.

    The text names no buffer and no number: it has `@k@` for the kernel's buffer k, and marks for numbers.
    """

    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self.kernel, self.tiling, self.vector, self.lanes = kernel, tiling, tiling.vector, tiling.lanes
        self.lines: list[str] = []
        self.functions: dict[str, str] = {}  # that the lines call, by name
        self.marks = Marks()
        self.messages: list[str] = []  # of the requirements
        self.known: dict[Expr, Sequence[str] | ScratchArray | InRow] = {}
        self.variables = {axis: "ijklmpqr"[k % 8] * (k // 8 + 1) for k, axis in enumerate(tiling.loops)}
        self.variables |= {part: f"{self.variables[axis]}_tile" for axis, part in kernel.parts.items()}
        self.copies = 1  # the unroll factor of the loop being written
        self.in_tail = False  # in a loop's remainder, only the first `n` lanes are active
        self.indent = "    "
        self._serial = itertools.count()
        whole = [load for load in kernel.loads if not _leaves_its_buffer(load)]
        self._records = {load: group for group in interleaved(whole, self.vector, RECORD_WIDTHS) for load in group}

    @cached_property
    def _offset_type(self) -> torch.dtype:
        """That of vectors of offsets. Most kernels have none, and so need no condition on their sizes."""
        return torch.int64 if self.kernel.needs_wide_offsets else torch.int32

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        outside = dict(self.known), self.indent
        self.indent += "    "
        yield
        self.known, self.indent = outside
        self.line("}")

    def new_name(self, stem: str) -> str:
        return f"{stem}{next(self._serial)}"

    def type(self, dtype: torch.dtype) -> str:
        return f"{compute_type(dtype)}x{self.lanes}"

    def literal(self, value: Scalar, dtype: torch.dtype) -> str:
        if is_symbolic(value):
            text = self.marks.constant(value, dtype)
        elif dtype == torch.bool:
            text = "-1" if value else "0"
        elif not math.isfinite(value):
            text = repr(value).upper()
        else:
            text = self.marks.constant(value, dtype) if value not in (0, 1) else repr(value)
        return f"splat_{self.type(dtype)}({text})"

    def active_lanes(self) -> str:
        return f"(iota_i32x{self.lanes}() < (i32)n)" if self.in_tail else self.literal(True, torch.bool)

    def checked_lanes(self, copy: int) -> str | None:
        """Those in which a requirement must hold, unless they are all."""
        return self.active_lanes() if self.in_tail else None

    def may_overrun(self, access: Access) -> bool:
        return _leaves_its_buffer(access)

    def place(self, array: ScratchArray, copy: int = 0, open_axes: int | None = None) -> str:
        """The index into an array at the present step of the loops over its first `open_axes` axes, or over all."""
        terms = []
        for position, axis in enumerate(array.axes[:open_axes]):
            step = self.variables[axis]
            step = f"({step} - {step}_start)" if axis in self.tiling.tile else step
            if axis is self.vector:
                step = f"({step} >> {self.lanes.bit_length() - 1})"
                step = f"{step} + {copy}" if copy else step
            inside = array.axes[position + 1 :]
            terms.append(f"{step} * {self.steps(inside)}" if inside else step)
        return " + ".join(terms) or "0"

    def steps(self, axes: Sequence[Axis]) -> str:
        return self.marks.size(math.prod(map(self.tiling.steps, axes)), ("steps", *axes))

    def element(self, array: ScratchArray, copy: int = 0) -> str:
        return f"{array.name}[{self.place(array, copy)}]" if array.axes else array.name

    def text(self, value: Expr, copy: int = 0) -> str:
        if value.op in _CONSTANTS:
            return self.literal(value.attr, value.dtype)
        found = self.known[value]
        if isinstance(found, InRow):
            return f"load_{self.type(value.dtype)}(&{found.name}[{self.scalar(found.position, copy)}])"
        return self.element(found, copy) if isinstance(found, ScratchArray) else found[copy % len(found)]

    def first_lane(self, value: Expr) -> str:
        text, splat = self.text(value), f"splat_{self.type(value.dtype)}("
        if not text.startswith(splat):
            return f"{text}[0]"
        scalar = text[len(splat) : -1]
        return scalar if scalar.isidentifier() else f"({compute_type(value.dtype)})({scalar})"

    def missing(self, roots: Sequence[Expr]) -> list[Expr]:
        """What has to be computed for the roots, operands first."""
        return [value for value in walk(roots, lambda value: value not in self.known) if value not in self.known]

    def define(self, value: Expr) -> None:
        """Its operands must be known."""
        if value in self.known or value.op in _CONSTANTS:
            return
        copies = range(self.copies if self.vector in value.axes else 1)
        if value.op == "require":
            self._check(value, copies)
            self.known[value] = [self.text(value.args[0], copy) for copy in copies]
        elif self.vector not in value.axes and has_scalar_form(value):
            name = self.new_name("s")
            self.line(f"const {compute_type(value.dtype)} {name} = {self._scalar_expression(value)};")
            self.known[value] = [f"splat_{self.type(value.dtype)}({name})"]
        elif value.op == "load" and not value.args and value.attr in self._records and not self.in_tail:
            self._load_records(self._records[value.attr], copies)
        elif value.op in _BATCHED and len(copies) > 1:
            name, operands = self.new_name("v"), ", ".join(self.text(value.args[0], copy) for copy in copies)
            self.line(f"{self.type(value.dtype)} {name}[] = {{{operands}}};")
            self.line(f"{value.op}s_{self.type(value.dtype)}({len(copies)}, {name});")
            self.known[value] = [f"{name}[{copy}]" for copy in copies]
        else:
            names = self._names(copies)
            for copy, name in zip(copies, names, strict=True):
                self.line(f"{self.type(value.dtype)} {name} = {self._expression(value, copy)};")
            self.known[value] = names

    def _names(self, copies: range) -> list[str]:
        name = self.new_name("v")
        return [name + "abcdefgh"[copy] for copy in copies] if len(copies) > 1 else [name]

    def _check(self, value: Expr, copies: range) -> None:
        self.messages.append(value.attr)
        if self.vector not in value.args[1].axes:
            self.line(f"if (RARELY(!{self.first_lane(value.args[1])})) return {len(self.messages)};")
            return
        for copy in copies:
            fails = "~" + self.text(value.args[1], copy)
            fails += f" & {active}" if (active := self.checked_lanes(copy)) else ""
            self.line(f"if (RARELY(any_i32x{self.lanes}({fails}))) return {len(self.messages)};")

    def _scalar_expression(self, value: Expr) -> str:
        operands = [self.first_lane(x) for x in value.args]
        if value.op == "index":
            return self.scalar(value.attr)
        if value.op != "load":
            return scalar_operation(value, *operands)
        buffer, offset = value.attr.buffer, self.scalar(value.attr.offset)
        tests = operands + (
            [f"(u64)({offset}) < {self.marks.size(buffer.span, buffer)}"] if self.may_overrun(value.attr) else []
        )
        loaded = scalar_operation(value, f"{self.pointer(buffer)}[{offset}]")
        return f"{' && '.join(tests)} ? {loaded} : 0" if tests else loaded

    def _expression(self, value: Expr, copy: int) -> str:
        operands = [self.text(x, copy) for x in value.args]
        if value.op == "load":
            loaded = self._load(value.attr, copy)
            zero = self.literal(0, value.dtype)
            return f"select_{self.type(value.dtype)}({operands[0]}, {loaded}, {zero})" if operands else loaded
        if value.op == "shuffle":
            address = f"&{operands[0]}[{self.scalar(value.attr, copy)}]"
            return self._strided_load(address, self.type(value.dtype), value.attr.stride(self.vector))
        if value.op == "index":
            return self._cast(self._lanes_of(value.attr, copy), self._offset_type, value.dtype)
        if value.op == "cast":
            return self._cast(operands[0], value.args[0].dtype, value.dtype)
        return self.operation(value.op, value.args[-1].dtype, *operands)

    def operation(self, op: str, dtype: torch.dtype, *operands: str) -> str:
        if op in INFIX and op not in _COMPARISONS:
            return f" {INFIX[op]} ".join(operands)
        if op in _PREFIX:
            return _PREFIX[op] + operands[0]
        return f"{'select' if op == 'where' else op}_{self.type(dtype)}({', '.join(operands)})"

    def _cast(self, text: str, old: torch.dtype, new: torch.dtype) -> str:
        if new == torch.bool:
            return self.operation("ne", old, text, self.literal(0, old))
        if old == torch.bool:
            return self.operation("where", new, text, self.literal(1, new), self.literal(0, new))
        if compute_type(old) != compute_type(new):
            text = f"to_{compute_type(new)}_{self.type(old)}({text})"
        if new in HALVES:
            return f"round_{DTYPE_NAMES[new]}_{self.type(new)}({text})"
        return _WRAPS[new].format(f"({text})") if new in _WRAPS else text

    # Addresses

    def scalar(self, index: Index, copy: int = 0) -> str:
        """The value of an index in the first lane."""
        terms = [self._scaled(self._scalar_atom(atom, copy), atom, factor) for atom, factor in index.terms.items()]
        if not same(index.constant, 0):
            terms.append(self.marks.constant(index.constant))
        return " + ".join(terms) or "0"

    def _scaled(self, text: str, atom: Atom, factor: int, cast: str = "") -> str:
        if same(factor, 1):
            return text
        is_record = atom is self.vector and factor in RECORD_WIDTHS
        return f"{text} * {factor if is_record else cast + self.marks.size(factor, atom)}"

    def _scalar_atom(self, atom: Atom, copy: int) -> str:
        if isinstance(atom, Axis):
            name = self.variables[atom]
            return f"({name} + {copy * self.lanes})" if atom is self.vector and copy else name
        if isinstance(atom, Lookup):
            return f"(i64){self.first_lane(atom.value)}"
        sign = "/" if isinstance(atom, Quotient) else "%"
        return f"(({self.scalar(atom.operand, copy)}) {sign} {self.marks.size(atom.divisor, 'divisor')})"

    def _lanes_of(self, index: Index, copy: int) -> str:
        """The value of an index in every lane."""
        vectors, cast = self.type(self._offset_type), f"({compute_type(self._offset_type)})"
        varying = {atom: factor for atom, factor in index.terms.items() if self.vector in Index.of(atom).axes}
        rest = Index({atom: factor for atom, factor in index.terms.items() if atom not in varying}, index.constant)
        terms = [f"splat_{vectors}({self.scalar(rest, copy)})"] if rest != Index() or not varying else []
        for atom, factor in varying.items():
            if isinstance(atom, Axis):
                text = f"(iota_{vectors}() + {cast}{self._scalar_atom(atom, copy)})"
            elif isinstance(atom, Lookup):
                text = self._cast(self.text(atom.value, copy), atom.value.dtype, self._offset_type)
            else:
                text = self._divided_lanes(atom, f"({self._lanes_of(atom.operand, copy)})", cast)
            terms.append(self._scaled(text, atom, factor, cast))
        return " + ".join(terms)

    def _divided_lanes(self, atom: Quotient | Remainder, dividend: str, cast: str) -> str:
        divisor = self.marks.size(atom.divisor, "divisor")
        if is_symbolic(atom.divisor) and self._offset_type == torch.int32:
            # C would divide lane by lane, unless the divisor is a literal.
            op = "idiv" if isinstance(atom, Quotient) else "fmod"
            return self.operation(op, torch.int32, dividend, f"splat_{self.type(torch.int32)}({divisor})")
        return f"({dividend} {'/' if isinstance(atom, Quotient) else '%'} {cast}{divisor})"

    def pointer(self, buffer: Buffer) -> str:
        return f"@{self.kernel.buffers.index(buffer)}@"

    def address(self, access: Access, copy: int = 0) -> str:
        return f"&{self.pointer(access.buffer)}[{self.scalar(access.offset, copy)}]"

    def _stored_type(self, buffer: Buffer) -> str:
        return f"{DTYPE_NAMES[buffer.dtype]}x{self.lanes}"

    # Loads and stores

    def _load(self, access: Access, copy: int) -> str:
        buffer, offset = access
        suffix, stride = self._stored_type(buffer), offset.stride(self.vector)
        if self.may_overrun(access):
            # A lane that points outside the buffer is never used, so it may read any element in its place.
            if stride is not None:
                place = f"{self.scalar(offset, copy)}, {self._stride(stride)}, {self.marks.size(buffer.span, buffer)}"
                return f"load_within_{suffix}({self.pointer(buffer)}, {place})"
            offsets = self._lanes_of(offset, copy)
            most = torch.iinfo(self._offset_type).max
            if is_symbolic(buffer.span):
                end = f"smaller({self.marks.size(buffer.span)}, {most})"
            else:
                end = self.marks.size(min(buffer.span, most), buffer)
            inside = f"within_{self.type(self._offset_type)}({offsets}, {end})"
            return f"gather_{suffix}({self.pointer(buffer)}, {offsets}, {inside})"
        if stride is None:
            return f"gather_{suffix}({self.pointer(buffer)}, {self._lanes_of(offset, copy)}, {self.active_lanes()})"
        return self._strided_load(self.address(access, copy), suffix, stride)

    def _strided_load(self, address: str, suffix: str, stride: int) -> str:
        count = "n" if self.in_tail else self.lanes
        if same(stride, 0):
            return f"load_one_{suffix}({address})"
        if same(stride, 1):
            return f"load_part_{suffix}({address}, n)" if self.in_tail else f"load_{suffix}({address})"
        return f"load_strided_{suffix}({address}, {self._stride(stride)}, {count})"

    def _stride(self, stride: int) -> str:
        return str(stride) if type(stride) is int and abs(stride) <= 1 else self.marks.size(stride, self.vector)

    def _load_records(self, group: Sequence[Access], copies: range) -> None:
        buffer, names = group[0].buffer, [self._names(copies) for _ in group]
        self.line(f"{self.type(buffer.dtype)} {', '.join(itertools.chain(*names))};")
        for copy in copies:
            results = ", ".join(f"&{name[copy]}" for name in names)
            self.line(f"load{len(group)}_{self._stored_type(buffer)}({self.address(group[0], copy)}, {results});")
        for value in self.kernel.values:
            if value.op == "load" and not value.args and value.attr in group:
                self.known[value] = names[group.index(value.attr)]

    def store(self, group: Sequence[Store], streamed: bool) -> None:
        """One store, or one for each component of a record."""
        verb = "stream" if streamed else "store"
        for copy in range(self.copies):
            if len(group) > 1 and not self.in_tail:
                first, values = group[0].target, ", ".join(self.text(store.value, copy) for store in group)
                self.line(
                    f"{verb}{len(group)}_{self._stored_type(first.buffer)}({self.address(first, copy)}, {values});"
                )
            else:
                for store in group:
                    self._store(store, copy, verb)

    def _store(self, store: Store, copy: int, verb: str) -> None:
        buffer, offset = store.target
        suffix, stride = self._stored_type(buffer), offset.stride(self.vector)
        count = "n" if self.in_tail else self.lanes
        value = self.text(store.value, copy)
        combine = "add" if store.combine == "sum" else "maximum"
        if self.vector in store.axes and (
            stride is None or same(stride, 0)
        ):  # lanes may collide, so they go one by one
            offsets = self.new_name("offsets")
            self.line(f"{self.type(self._offset_type)} {offsets} = {self._lanes_of(offset, copy)};")
            address = f"{self.pointer(buffer)} + {offsets}[lane]"
            if store.combine:
                update = f"*({address}) = {scalar_form(combine, f'*({address})', f'{value}[lane]')}"
            else:
                update = f"store_one_{suffix}({address}, splat_{self.type(buffer.dtype)}({value}[lane]))"
            self.line(f"for (int lane = 0; lane < {count}; lane++) {update};")
            return
        address = self.address(store.target, copy)
        if store.combine:
            value = self.operation(combine, buffer.dtype, self._load(store.target, copy), value)
        if stride is None or same(stride, 0):
            self.line(f"store_one_{suffix}({address}, {value});")
        elif not same(stride, 1):
            self.line(f"store_strided_{suffix}({address}, {self._stride(stride)}, {value}, {count});")
        elif self.in_tail:
            self.line(f"store_part_{suffix}({address}, {value}, n);")
        else:
            self.line(f"{verb}_{suffix}({address}, {value});")


def _leaves_its_buffer(access: Access) -> bool:
    low, high = access.offset.bounds
    return not (known(low, ">=", 0) and known(high, "<", access.buffer.span))
