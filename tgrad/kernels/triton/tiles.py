"""The statements of a Triton kernel: each value is computed once, in the outermost loop that it varies in."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from tgrad.ir.printer import INFIX, UniqueNames
from tgrad.ir.reductions import identity
from tgrad.ir.size import exact_quotient, hint, same
from tgrad.kernels.index import Axis, Index, Lookup
from tgrad.kernels.kernel import Access, Buffer, Expr, Store, looked_up, walk
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.helpers import HELPERS
from tgrad.kernels.triton.scalars import Scalars, type_name
from tgrad.kernels.triton.tiling import Tiling, immediate, vector_groups

_RESERVED = ["tl", "triton", "libdevice", "range", "float", "cuda_capability_geq", *HELPERS]


@dataclass
class Scope:
    """The kernel's body or one loop's, with the name of each value that it has computed."""

    axis: Axis | None
    lines: list[str] = field(default_factory=list)
    known: dict[Expr, str] = field(default_factory=dict)


class TileWriter:
    """Writes loads, arithmetic and stores on tiles.

    A tile has a dimension for each axis whose block is above 1. A value is either a scalar or has all those
    dimensions, with size 1 along the axes that it does not vary in. A `level` is a position in `scopes`.
    """

    def __init__(self, tiling: Tiling, buffer_names: Sequence[str]) -> None:
        self.tiling, self.kernel, self.has_wide_offsets = tiling, tiling.kernel, tiling.has_wide_offsets
        self.scalars, self.names, self.scopes = Scalars(self.has_wide_offsets), UniqueNames(), [Scope(None)]
        for name in _RESERVED:
            self.names.new(name)
        self.dims = [axis for axis in self.kernel.axes if tiling.blocks[axis] > 1]
        self.axis_names = {
            axis: self.names.new(name) for axis, name in zip(self.kernel.axes, "ijklmnopqrstu", strict=False)
        }
        self._buffer_names = dict(zip(self.kernel.buffers, buffer_names, strict=True))
        self.pointers: dict[Buffer, str] = {
            buffer: self.names.new(f"{stem}_ptr") for buffer, stem in self._buffer_names.items()
        }
        self.masks: dict[Axis, str] = {}
        self.load_hint, self.program = "", "tl.program_id(0)"
        self.issued_bytes = 0  # by all programs, counting an element each time that it is loaded or stored
        self._temporaries = 0
        self._contiguous = {
            axis
            for axis in self.dims
            if axis is self.kernel.axes[-1] or any(x.offset.moves_by(axis, 1, -1) for x in self.kernel.accesses)
        }
        # Triton's own reverse scans have been reported wrong on short rows, so such an axis is counted down instead.
        # A row that is needed whole is turned round for the scan.
        reversed_scans = [x for x in self.kernel.values if x.op == "scan" and x.attr.reverse]
        self._descending = set() if self.kernel.holds_rows else {x.attr.axis for x in reversed_scans}
        by_mask: dict[tuple[Expr, ...], dict[Access, Expr]] = {}
        for value in (value for value in self.kernel.values if value.op == "load"):
            by_mask.setdefault(value.args, {})[value.attr] = value
        self._load_groups = {
            loads[access]: [loads[other] for other in group]
            for loads in by_mask.values()
            for group in self.interleaved_groups(loads)
            for access in group
        }

    def interleaved_groups(self, accesses: Collection[Access]) -> list[list[Access]]:
        """Accesses that are made together as one tile with an extra dimension, so that they are vectorised."""
        if not self.kernel.axes or self.kernel.axes[-1] not in self.dims:
            return []
        return vector_groups(accesses, self.kernel.axes[-1])

    def as_offset(self, text: str) -> str:
        """An integer, widened to the type of this kernel's offsets."""
        return f"{text}.to(tl.int64)" if self.has_wide_offsets else text

    def emit(self, line: str, level: int = -1) -> None:
        self.scopes[level].lines.append(line)

    def assign(self, text: str, stem: str | None = None, level: int = -1) -> str:
        if stem is None:
            self._temporaries += 1
        name = self.names.new(stem or f"v{self._temporaries}")
        self.emit(f"{name} = {text}", level)
        return name

    @contextlib.contextmanager
    def loop(self, axis: Axis | None, header: str) -> Iterator[None]:
        self.scopes.append(Scope(axis))
        yield
        body = self.scopes.pop()
        self.scopes[-1].lines += [header, *(f"    {line}" for line in body.lines)]

    def program_starts(self) -> dict[Axis, str]:
        """Where this program's block starts, for each axis that has several programs.

        The grid is one-dimensional, because its other dimensions end at 65,535. The fastest axis varies fastest.
        """
        starts = {}
        on_grid = [axis for axis in self.kernel.axes if not same(self.tiling.programs[axis], 1)]
        rest = self.assign(self.as_offset(self.program), "program") if on_grid else ""
        for axis in reversed(on_grid):
            number = rest
            if axis is not on_grid[0]:
                count = self.scalars.size(self.tiling.programs[axis], aligns=False)
                number = self.assign(f"{rest} % {count}", f"{self.axis_names[axis]}_block")
                rest = f"{rest} // {count}"
            if axis in self.kernel.parts:
                number = self.assign(number, f"{self.axis_names[axis]}_part")
                self.axis_names[self.kernel.parts[axis]] = number
            block = self.tiling.blocks[axis]
            if block > 1:
                starts[axis] = f"{number} * {block}"
            else:
                starts[axis] = number if number.isidentifier() else f"({number})"
        return starts

    def open_axis(self, axis: Axis, start: str | None) -> None:
        """Defines the coordinates of the block at `start`, and their mask if the last block may be partial."""
        block, name = self.tiling.blocks[axis], self.axis_names[axis]
        lanes = self.as_offset(f"tl.arange(0, {block})")
        if len(self.dims) > 1:
            lanes += f"[{', '.join(':' if dim is axis else 'None' for dim in self.dims)}]"
        if block == 1:
            self.emit(f"{name} = {self.as_offset(str(start))}")
        else:
            self.emit(f"{name} = {start} + {lanes}" if start else f"{name} = {lanes}")
        if axis in self._descending:
            self.emit(f"{name} = {self.size(axis)} - 1 - {name}")
        if exact_quotient(axis.size, block) is None:
            self.masks[axis] = self.masks.get(axis) or self.names.new(f"{name}_ok")
            bound = ">= 0" if axis in self._descending else f"< {self.size(axis)}"
            self.emit(f"{self.masks[axis]} = {name} {bound}")

    def size(self, axis: Axis) -> str:
        return self.scalars.size(axis.size, aligns=axis in self._contiguous)

    def shape(self, axes: Collection[Axis]) -> list[int]:
        """The shape of a value that varies along these axes. Empty for a scalar."""
        if not any(dim in axes for dim in self.dims):
            return []
        return [self.tiling.blocks[dim] if dim in axes else 1 for dim in self.dims]

    def mask(self, axes: Collection[Axis], *more: str) -> str:
        """True where these axes are in bounds and `more` hold. Empty if nothing needs masking."""
        in_bounds = [self.masks[axis] for axis in self.kernel.axes if axis in axes and axis in self.masks]
        return " & ".join([*in_bounds, *more])

    def index(self, index: Index) -> str:
        def name_of(atom: Axis | Lookup) -> str:
            if isinstance(atom, Axis):
                return self.axis_names[atom]
            return self.as_offset(self.text(atom.value))

        return expressions.index_text(index, name_of, self.scalars)

    def address(self, access: Access) -> str:
        """A small constant is added last, so that neighbours share one address and differ in an immediate."""
        shift = immediate(access.offset)
        address, offset = self.pointers[access.buffer], self.index(access.offset + -shift)
        if offset != "0":
            address += f" + ({offset})" if " + " in offset or "- " in offset else f" + {offset}"
        return f"{address} + {'-' if shift < 0 else ''}{self.scalars.offset(abs(shift))}" if shift else address

    def _level_of(self, value: Expr) -> int | None:
        return next((level for level, scope in enumerate(self.scopes) if value in scope.known), None)

    def text(self, root: Expr) -> str:
        """The name of a value, computing it first if need be."""
        for value in walk([root], enter=lambda value: self._level_of(value) is None):
            if self._level_of(value) is None:
                varies = [level for level, scope in enumerate(self.scopes) if scope.axis in value.axes]
                level = max([0, *varies, *(self._level_of(child) or 0 for child in value.children)])
                self.scopes[level].known[value] = self._compute(value, level)
        return self.scopes[self._level_of(root) or 0].known[root]

    def load_early(self, roots: Iterable[Expr]) -> None:
        """Writes now each load whose address needs no other value. Triton cannot move a load above a store."""
        for value in walk(roots, enter=lambda value: self._level_of(value) is None):
            if value.op == "load" and not looked_up(value.attr.offset):
                self.text(value)

    def _operands(self, value: Expr) -> list[str]:
        """A constant may be a bare literal, as long as another operand gives the operation its type."""
        is_call = value.op not in INFIX and value.op != "where"
        typed = all(x.op == "const" for x in value.args) or (is_call and value.op != "div")
        return [
            self.scalars.untyped(x.attr, x.dtype) if expressions.is_plain_number(x) and not typed else self.text(x)
            for x in value.args
        ]

    def _compute(self, value: Expr, level: int) -> str:
        if value.op in ("const", "number"):
            return self.scalars.typed(value.attr, value.dtype)
        if value.op == "load":
            return self._load(value, level)
        if value.op == "index":
            text = self.index(value.attr)
            if not value.attr.terms or self.has_wide_offsets != (value.dtype == torch.int64):
                text = f"tl.cast({text}, {type_name(value.dtype)})"
        elif value.op == "reduce":
            text = self.reduced(value, self.masked_operand(value))
        elif value.op == "require":
            holds, mask = self.text(value.args[1]), self.mask(value.axes)
            condition = f"{holds} | ~({mask})" if mask else holds
            self.emit(f"tl.device_assert({condition}, {value.attr!r})", level)
            return self.broadcast(value.args[0], value.axes)
        else:
            text = expressions.operation(value, self._operands(value))
        return text if text.isidentifier() else self.assign(text, level=level)

    def _load(self, value: Expr, level: int) -> str:
        self.count_issued(value.attr, value.axes, len(self._load_groups.get(value, [value])), level)
        stem, mask = self._buffer_names[value.attr.buffer], self.mask(value.axes, *map(self.text, value.args))
        hint = self.load_hint if self.scopes[level].axis is self.tiling.row_loop else ""
        if value not in self._load_groups:
            masking = f", mask={mask}, other=0" if mask else ""
            return self.assign(f"tl.load({self.address(value.attr)}{masking}{hint})", stem, level)
        group = self._load_groups[value]
        address, masking = self._group_address(group[0].attr, len(group), mask)
        other = ", other=0" if mask else ""
        whole = self.assign(f"tl.load({address}{masking}{other}{hint})", stem, level)
        names = [self.names.new(f"{stem}{position}") for position in range(len(group))]
        for line in expressions.splitting(whole, names, self.shape(value.axes), self.names.new):
            self.emit(line, level)
        self.scopes[level].known.update(zip(group, names, strict=True))
        return names[group.index(value)]

    def count_issued(self, access: Access, axes: Collection[Axis], times: int, level: int | None = None) -> None:
        """Along an axis that an access does not vary in, each program or each iteration repeats it."""
        enclosing = self.scopes if level is None else self.scopes[: level + 1]
        looped = [scope.axis for scope in enclosing]
        count = times * access.buffer.dtype.itemsize
        for axis in self.kernel.axes:
            if axis in axes:
                count *= axis.hint
            elif axis in looped:
                count *= -(-axis.hint // self.tiling.blocks[axis])
            else:
                count *= hint(self.tiling.programs[axis])
        self.issued_bytes += count

    def _group_address(self, first: Access, width: int, mask: str) -> tuple[str, str]:
        """The address and the mask argument for a whole interleaved group."""
        offsets = f"tl.expand_dims({self.index(first.offset)}, -1) + tl.arange(0, {width})"
        masking = f", mask=tl.expand_dims({mask}, -1)" if mask else ""
        return f"{self.pointers[first.buffer]} + ({offsets})", masking

    def broadcast(self, value: Expr, axes: Collection[Axis]) -> str:
        """The value, repeated along those of the axes that it does not vary in."""
        shape = self.shape({*value.axes, *axes})
        return self.text(value) if shape == self.shape(value.axes) else f"tl.broadcast_to({self.text(value)}, {shape})"

    def identity(self, reduction: Expr) -> str:
        return self.scalars.untyped(identity(reduction.attr.kind, reduction.dtype), reduction.dtype)

    def masked_operand(self, reduction: Expr) -> str:
        text, mask = self.broadcast(reduction.args[0], reduction.attr.axes), self.mask(reduction.attr.axes)
        return f"tl.where({mask}, {text}, {self.identity(reduction)})" if mask else text

    def reduced(self, reduction: Expr, text: str) -> str:
        """Reduces the tile `text` along the reduction's axes, to a scalar if it has no other dimension."""
        kind, axes = reduction.attr
        dims = [position for position, dim in enumerate(self.dims) if dim in axes]
        if dims and not self.shape(reduction.axes):
            return expressions.reduction(kind, reduction.dtype, text, None)
        for position in reversed(dims):
            text = expressions.reduction(kind, reduction.dtype, text, position)
        return text

    def store(self, stores: Sequence[Store]) -> None:
        """One store, or the components of an interleaved group."""
        first, mask = stores[0], self.mask(stores[0].axes)
        self.count_issued(first.target, first.axes, len(stores))
        if len(stores) > 1:
            parts = [self.broadcast(store.value, first.axes) for store in stores]
            tile = expressions.joined(parts, self.shape(first.axes))
            address, masking = self._group_address(first.target, len(parts), mask)
            self.emit(f"tl.store({address}, {tile}{masking})")
            return
        value, address = self.text(first.value), self.address(first.target)
        masking = f", mask={mask}" if mask else ""
        if self.shape(first.target.offset.axes) != self.shape(first.axes):  # each lane needs an address of its own
            address += f" + tl.zeros({self.shape(first.axes)}, tl.int32)"
        if first.combine is None:
            self.emit(f"tl.store({address}, {value}{masking})")
            return
        atomic = "tl.atomic_add" if first.combine == "sum" else "tl.atomic_max"
        self.emit(f"{atomic}({address}, {value}{masking}, sem='relaxed')")
