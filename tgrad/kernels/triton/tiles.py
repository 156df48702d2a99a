"""The statements of a Triton kernel: each value is computed once, in the outermost loop that it varies in."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from tgrad.ir.printer import INFIX, Names
from tgrad.ir.reductions import identity
from tgrad.kernels.index import Axis, Index, Lookup
from tgrad.kernels.kernel import Access, Buffer, Expr, Store, walk
from tgrad.kernels.templates import Holes
from tgrad.kernels.transforms import interleaved
from tgrad.kernels.triton import spelling
from tgrad.kernels.triton.tiling import Tiling, batch_axis

_RESERVED = ["tl", "triton", "libdevice", "range", "float", *spelling.HELPERS]
_INTERLEAVED_WIDTHS = (2, 4)


@dataclass
class Scope:
    axis: Axis | None
    lines: list[str] = field(default_factory=list)
    known: dict[Expr, str] = field(default_factory=dict)


class Tiles:
    """Axes with a block above 1 are a tile's dimensions. A value has all of them, some of size 1, or is a scalar."""

    def __init__(self, tiling: Tiling, buffer_names: Sequence[str], free: Collection[Axis] = ()) -> None:
        self.tiling, self.kernel, self._free = tiling, tiling.kernel, free
        self.holes, self.names, self.scopes = Holes(), Names(), [Scope(None)]
        for name in _RESERVED:
            self.names.new(name)
        self.dims = [axis for axis in self.kernel.axes if tiling.blocks[axis] > 1]
        self.axis_names = {
            axis: self.names.new(name) for axis, name in zip(self.kernel.axes, "ijklmnopqrstu", strict=False)
        }
        self.stems = dict(zip(self.kernel.buffers, buffer_names, strict=True))
        self.pointers: dict[Buffer, str] = {
            buffer: self.names.new(f"{stem}_ptr") for buffer, stem in self.stems.items()
        }
        self.masks: dict[Axis, str] = {}
        self.wide = tiling.needs_wide_offsets
        self.load_hint = ""
        self.issued_bytes = 0  # by all programs, counting an element each time that it is loaded or stored
        self._count = 0
        # Triton's own reverse scans have been reported wrong on short rows, so such an axis is counted down instead.
        self._descending = {x.attr.axis for x in self.kernel.values if x.op == "scan" and x.attr.reverse}
        unmasked = {value.attr: value for value in self.kernel.values if value.op == "load" and not value.args}
        self._siblings = {
            unmasked[access]: [unmasked[other] for other in group]
            for group in self.groups(unmasked)
            for access in group
        }

    def groups(self, accesses: Collection[Access]) -> list[list[Access]]:
        """Components that are moved together as one wider tile, which keeps the accesses wide."""
        fastest = self.kernel.axes[-1:]
        return interleaved(accesses, fastest[0], _INTERLEAVED_WIDTHS) if fastest and fastest[0] in self.dims else []

    def emit(self, line: str, level: int = -1) -> None:
        self.scopes[level].lines.append(line)

    def assign(self, text: str, stem: str | None = None, level: int = -1) -> str:
        self._count += stem is None
        name = self.names.new(stem or f"v{self._count}")
        self.emit(f"{name} = {text}", level)
        return name

    @contextlib.contextmanager
    def loop(self, axis: Axis, header: str) -> Iterator[None]:
        self.scopes.append(Scope(axis))
        yield
        body = self.scopes.pop()
        self.scopes[-1].lines += [header, *(f"    {line}" for line in body.lines)]

    def open_axis(self, axis: Axis, start: str | None) -> None:
        """Defines the coordinates of the block at `start`, and their mask if the last block is partial."""
        block, name = self.tiling.blocks[axis], self.axis_names[axis]
        lanes = f"tl.arange(0, {block}){'.to(tl.int64)' * self.wide}"
        if len(self.dims) > 1:
            lanes += f"[{', '.join(':' if dim is axis else 'None' for dim in self.dims)}]"
        if block == 1:
            self.emit(f"{name} = {start}.to(tl.int64)" if self.wide else f"{name} = {start}")
        else:
            self.emit(f"{name} = {start} + {lanes}" if start else f"{name} = {lanes}")
        if axis in self._descending:
            self.emit(f"{name} = {self.size(axis)} - 1 - {name}")
        if axis.size % block or (block > 1 and (axis in self._free or axis is batch_axis(self.kernel))):
            self.masks[axis] = self.masks.get(axis) or self.names.new(f"{name}_ok")
            self.emit(f"{self.masks[axis]} = {name} {'>= 0' if axis in self._descending else f'< {self.size(axis)}'}")

    def size(self, axis: Axis) -> str:
        return self.holes(axis.size, apart=axis is batch_axis(self.kernel))

    def shape(self, axes: Collection[Axis]) -> list[int]:
        return (
            [self.tiling.blocks[dim] if dim in axes else 1 for dim in self.dims]
            if any(d in axes for d in self.dims)
            else []
        )

    def mask(self, axes: Collection[Axis], *more: str) -> str:
        return " & ".join(
            [*(self.masks[axis] for axis in self.kernel.axes if axis in axes and axis in self.masks), *more]
        )

    def index(self, index: Index) -> str:
        def name_of(atom: Axis | Lookup) -> str:
            if isinstance(atom, Axis):
                return self.axis_names[atom]
            return self.text(atom.value) + ".to(tl.int64)" * self.wide

        return spelling.index_text(index, name_of, self.holes)

    def address(self, access: Access) -> str:
        offset = self.index(access.offset)
        if offset == "0":
            return self.pointers[access.buffer]
        return f"{self.pointers[access.buffer]} + {f'({offset})' if ' + ' in offset or '- ' in offset else offset}"

    def _level_known(self, value: Expr) -> int | None:
        return next((level for level, scope in enumerate(self.scopes) if value in scope.known), None)

    def text(self, root: Expr) -> str:
        """The name of a value, computing it first if need be."""
        for value in walk([root], enter=lambda value: self._level_known(value) is None):
            if self._level_known(value) is None:
                varies = [level for level, scope in enumerate(self.scopes) if scope.axis in value.axes]
                level = max([0, *varies, *(self._level_known(child) or 0 for child in value.children)])
                self.scopes[level].known[value] = self._compute(value, level)
        return self.scopes[self._level_known(root) or 0].known[root]

    def load_early(self, roots: Iterable[Expr]) -> None:
        """The compiler cannot move a load above a store, so all that can be issued together come first."""
        for value in walk(roots, enter=lambda value: self._level_known(value) is None):
            if value.op == "load" and len(value.children) == len(value.args):
                self.text(value)

    def _operands(self, value: Expr) -> list[str]:
        """A constant may be a bare literal, as long as another operand gives the operation its type."""
        is_call = value.op not in INFIX and value.op != "where"
        typed = all(x.op == "const" for x in value.args) or (is_call and value.op != "div")
        return [
            spelling.number(x.attr, x.dtype, self.holes) if spelling.is_plain_number(x) and not typed else self.text(x)
            for x in value.args
        ]

    def _compute(self, value: Expr, level: int) -> str:
        if value.op == "const":
            return spelling.typed_number(value.attr, value.dtype, self.holes)
        if value.op == "load":
            return self._load(value, level)
        if value.op == "index":
            text = self.index(value.attr)
            if not value.attr.terms or self.wide != (value.dtype == torch.int64):
                text = f"tl.cast({text}, {spelling.type_name(value.dtype)})"
        elif value.op == "reduce":
            text = self.reduced(value, self.masked_operand(value))
        elif value.op == "scan":
            return self._scan(value, level)
        elif value.op == "require":
            holds, mask = self.text(value.args[1]), self.mask(value.axes)
            self.emit(f"tl.device_assert({f'{holds} | ~({mask})' if mask else holds}, {value.attr!r})", level)
            return self.spread(value.args[0], value.axes)
        else:
            text = spelling.operation(value, self._operands(value))
        return text if text.isidentifier() else self.assign(text, level=level)

    def _scan(self, value: Expr, level: int) -> str:
        """In a row that is looped over, each block starts from the total of those before it."""
        (kind, axis, _), dtype = value.attr, value.dtype
        terms = self.spread(value.args[0], [axis])
        if mask := self.mask([axis]):
            terms = self.assign(f"tl.where({mask}, {terms}, {self.neutral(value)})", "terms", level)
        scanned = total = terms
        if axis in self.dims:
            scanned = spelling.scan(kind, dtype, terms, self.dims.index(axis))
            total = spelling.reduction(kind, dtype, terms, self.dims.index(axis))
        if axis is not self.tiling.passes:
            return self.assign(scanned, level=level)
        shape = [1 if dim is axis else size for dim, size in zip(self.dims, self.shape(value.axes), strict=False)]
        start = f"tl.full({shape}, {self.neutral(value)}, {spelling.type_name(dtype)})"
        so_far = self.assign(start, f"running_{kind}", level - 1)
        result = self.assign(spelling.combination(kind, dtype, so_far, scanned), level=level)
        self.emit(f"{so_far} = {spelling.combination(kind, dtype, so_far, total)}", level)
        return result

    def _load(self, value: Expr, level: int) -> str:
        self.count_issued(value.attr, value.axes, len(self._siblings.get(value, [value])), level)
        stem, mask = self.stems[value.attr.buffer], self.mask(value.axes, *map(self.text, value.args))
        hint = self.load_hint if self.scopes[level].axis is self.tiling.passes else ""
        if value not in self._siblings:
            masking = f", mask={mask}, other=0" if mask else ""
            return self.assign(f"tl.load({self.address(value.attr)}{masking}{hint})", stem, level)
        siblings = self._siblings[value]
        address, masking = self._widened(siblings[0].attr, len(siblings), mask)
        whole = self.assign(f"tl.load({address}{masking and masking + ', other=0'}{hint})", stem, level)
        names = [self.names.new(f"{stem}{position}") for position in range(len(siblings))]
        if len(names) == 2:
            self.emit(f"{', '.join(names)} = tl.split({whole})", level)
        else:
            even, odd = self.names.new("even"), self.names.new("odd")
            self.emit(f"{even}, {odd} = tl.split(tl.reshape({whole}, {[*self.shape(value.axes), 2, 2]}))", level)
            self.emit(f"{names[0]}, {names[2]} = tl.split({even})", level)
            self.emit(f"{names[1]}, {names[3]} = tl.split({odd})", level)
        self.scopes[level].known.update(zip(siblings, names, strict=True))
        return names[siblings.index(value)]

    def count_issued(self, access: Access, axes: Collection[Axis], times: int, level: int | None = None) -> None:
        """Along the axes that an access does not vary in, each program and each step of a loop repeats it."""
        looped = [scope.axis for scope in self.scopes[: None if level is None else level + 1]]
        count = times * access.buffer.dtype.itemsize
        for axis in self.kernel.axes:
            blocks = -(-axis.size // self.tiling.blocks[axis])
            count *= axis.size if axis in axes else blocks if axis in looped else self.tiling.programs[axis]
        self.issued_bytes += count

    def _widened(self, first: Access, width: int, mask: str) -> tuple[str, str]:
        address = (
            f"{self.pointers[first.buffer]} + (tl.expand_dims({self.index(first.offset)}, -1) + tl.arange(0, {width}))"
        )
        return address, f", mask=tl.expand_dims({mask}, -1)" if mask else ""

    def spread(self, value: Expr, axes: Collection[Axis]) -> str:
        """The value, repeated along those of the axes that it does not vary in."""
        shape = self.shape({*value.axes, *axes})
        return self.text(value) if shape == self.shape(value.axes) else f"tl.broadcast_to({self.text(value)}, {shape})"

    def neutral(self, reduction: Expr) -> str:
        return spelling.number(identity(reduction.attr.kind, reduction.dtype), reduction.dtype, self.holes)

    def masked_operand(self, reduction: Expr) -> str:
        text, mask = self.spread(reduction.args[0], reduction.attr.axes), self.mask(reduction.attr.axes)
        return f"tl.where({mask}, {text}, {self.neutral(reduction)})" if mask else text

    def reduced(self, reduction: Expr, text: str) -> str:
        """Folds a tile along the reduced axes. Nothing but a scalar is left if it varies along no other dimension."""
        kind, axes = reduction.attr
        dims = [position for position, dim in enumerate(self.dims) if dim in axes]
        if dims and not self.shape(reduction.axes):
            return spelling.reduction(kind, reduction.dtype, text, None)
        for position in reversed(dims):
            text = spelling.reduction(kind, reduction.dtype, text, position)
        return text

    def store(self, stores: Sequence[Store]) -> None:
        """One store, or the components of an interleaved group."""
        first, mask = stores[0], self.mask(stores[0].axes)
        self.count_issued(first.target, first.axes, len(stores))
        if len(stores) > 1:
            parts = [self.spread(store.value, first.axes) for store in stores]
            tile = f"tl.join({parts[0]}, {parts[1]})"
            if len(parts) == 4:
                pairs = f"tl.join(tl.join({parts[0]}, {parts[2]}), tl.join({parts[1]}, {parts[3]}))"
                tile = f"tl.reshape({pairs}, {[*self.shape(first.axes), 4]})"
            address, masking = self._widened(first.target, len(parts), mask)
            self.emit(f"tl.store({address}, {tile}{masking})")
            return
        value, address, masking = self.text(first.value), self.address(first.target), mask and f", mask={mask}"
        if first.combine is None:
            self.emit(f"tl.store({address}, {value}{masking})")
            return
        if self.shape(first.target.offset.axes) != self.shape(first.axes):
            address += f" + tl.zeros({self.shape(first.axes)}, tl.int32)"
        self.emit(f"tl.atomic_{'add' if first.combine == 'sum' else 'max'}({address}, {value}{masking}, sem='relaxed')")
