"""Scans and shuffles, which move values along the row of a tile."""

from __future__ import annotations

from tgrad.ir.reductions import identity
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Expr
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.scalars import type_name
from tgrad.kernels.triton.tiles import TileWriter


class RowWriter(TileWriter):
    def _compute(self, value: Expr, level: int) -> str:
        if value.op == "row":
            return self.assign(self.broadcast(value.args[0], value.attr.axes), "row", level)
        if value.op == "shuffle":
            return self._shuffle(value, level)
        return self._scan(value, level) if value.op == "scan" else super()._compute(value, level)

    def _shuffle(self, value: Expr, level: int) -> str:
        (row,), position = value.args, value.attr
        (axis,), (low, high) = row.attr.axes, position.bounds
        at = self.index(position) if position.terms else f"tl.full([], {self.index(position)}, tl.int32)"
        if low < 0 or high >= axis.size or axis in self.masks:
            at = f"({at}) & {self.tiling.blocks[axis] - 1}"
        return self._gathered(self.text(row), at, row, axis, level)

    def _gathered(self, source: str, at: str, like: Expr, axis: Axis, level: int) -> str:
        positions = f"tl.zeros({self.shape(like.axes | {axis})}, tl.int32) + ({at})"
        return self.assign(f"tl.gather({source}, {positions}, {self.dims.index(axis)})", "moved", level)

    def _scan(self, value: Expr, level: int) -> str:
        """In a row that is looped over, each block starts from the total of those before it."""
        (kind, axis, reverse), dtype = value.attr, value.dtype
        folds = ("prod", "sum") if kind == "linear" else (kind,)
        neutrals = [self.scalars.untyped(identity(fold, dtype), dtype) for fold in folds]

        def turned(text: str) -> str:
            if not reverse or axis in self._descending or axis not in self.dims:
                return text
            return self._gathered(text, f"{self.tiling.blocks[axis] - 1} - {self.axis_names[axis]}", value, axis, level)

        terms = [self.broadcast(x, value.axes) for x in value.args]
        if mask := self.mask([axis]):
            pairs = zip(terms, neutrals, strict=True)
            terms = [self.assign(f"tl.where({mask}, {term}, {neutral})", "terms", level) for term, neutral in pairs]
        scanned = list(map(turned, terms))
        if axis in self.dims:
            text = expressions.scan(kind, dtype, ", ".join(scanned), self.dims.index(axis))
            scanned = [self.names.new("scanned") for _ in terms]
            self.emit(f"{', '.join(scanned)} = {text}", level)
        if axis is not self.tiling.row_loop:
            return turned(scanned[-1])
        shape = [1 if dim is axis else size for dim, size in zip(self.dims, self.shape(value.axes), strict=False)]
        so_far = self.assign(f"tl.full({shape}, {neutrals[-1]}, {type_name(dtype)})", f"running_{kind}", level - 1)
        if kind == "linear":
            result = self.assign(f"{scanned[0]} * {so_far} + {scanned[1]}", level=level)
            self.emit(f"{so_far} = {self._last(result, value)}", level)
            return result
        total = expressions.reduction(kind, dtype, terms[0], self.dims.index(axis)) if axis in self.dims else terms[0]
        result = self.assign(expressions.combination(kind, dtype, so_far, scanned[0]), level=level)
        self.emit(f"{so_far} = {expressions.combination(kind, dtype, so_far, total)}", level)
        return result

    def _last(self, text: str, scan: Expr) -> str:
        """The last lane of a block."""
        axis = scan.attr.axis
        if axis not in self.dims:
            return text
        block, lanes = self.tiling.blocks[axis], ", ".join(":" if dim is axis else "None" for dim in self.dims)
        picked = f"tl.where(tl.arange(0, {block})[{lanes}] == {block - 1}, {text}, 0.0)"
        return expressions.reduction("sum", scan.dtype, picked, self.dims.index(axis))
