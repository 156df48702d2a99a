"""Scans and shuffles, which move values along the row of a tile."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tgrad.ir.reductions import identity
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Expr
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.scalars import type_name

if TYPE_CHECKING:
    from tgrad.kernels.triton.tiles import TileWriter


def shuffle(tiles: TileWriter, value: Expr, level: int) -> str:
    (row,), position = value.args, value.attr
    (axis,), (low, high) = row.attr.axes, position.bounds
    at = tiles.index(position) if position.terms else f"tl.full([], {tiles.index(position)}, tl.int32)"
    if low < 0 or high >= axis.size or axis in tiles.masks:
        at = f"({at}) & {tiles.tiling.blocks[axis] - 1}"
    return _gathered(tiles, tiles.text(row), at, row, axis, level)


def _gathered(tiles: TileWriter, source: str, at: str, like: Expr, axis: Axis, level: int) -> str:
    positions = f"tl.zeros({tiles.shape(like.axes | {axis})}, tl.int32) + ({at})"
    return tiles.assign(f"tl.gather({source}, {positions}, {tiles.dims.index(axis)})", "moved", level)


def scan(tiles: TileWriter, value: Expr, level: int) -> str:
    """In a row that is looped over, each block starts from the total of those before it."""
    (kind, axis, reverse), dtype = value.attr, value.dtype
    folds = ("prod", "sum") if kind == "linear" else (kind,)
    neutrals = [tiles.scalars.untyped(identity(fold, dtype), dtype) for fold in folds]

    def turned(text: str) -> str:
        if not reverse or axis in tiles.descending or axis not in tiles.dims:
            return text
        return _gathered(tiles, text, f"{tiles.tiling.blocks[axis] - 1} - {tiles.axis_names[axis]}", value, axis, level)

    terms = [tiles.broadcast(x, value.axes) for x in value.args]
    if mask := tiles.mask([axis]):
        pairs = zip(terms, neutrals, strict=True)
        terms = [tiles.assign(f"tl.where({mask}, {term}, {neutral})", "terms", level) for term, neutral in pairs]
    scanned = list(map(turned, terms))
    if axis in tiles.dims:
        text = expressions.scan(kind, dtype, ", ".join(scanned), tiles.dims.index(axis))
        scanned = [tiles.names.new("scanned") for _ in terms]
        tiles.emit(f"{', '.join(scanned)} = {text}", level)
    if axis is not tiles.tiling.row_loop:
        return turned(scanned[-1])
    shape = [1 if dim is axis else size for dim, size in zip(tiles.dims, tiles.shape(value.axes), strict=False)]
    so_far = tiles.assign(f"tl.full({shape}, {neutrals[-1]}, {type_name(dtype)})", f"running_{kind}", level - 1)
    if kind == "linear":
        result = tiles.assign(f"{scanned[0]} * {so_far} + {scanned[1]}", level=level)
        tiles.emit(f"{so_far} = {_last(tiles, result, value)}", level)
        return result
    total = expressions.reduction(kind, dtype, terms[0], tiles.dims.index(axis)) if axis in tiles.dims else terms[0]
    result = tiles.assign(expressions.combination(kind, dtype, so_far, scanned[0]), level=level)
    tiles.emit(f"{so_far} = {expressions.combination(kind, dtype, so_far, total)}", level)
    return result


def _last(tiles: TileWriter, text: str, scan: Expr) -> str:
    """The last lane of a block."""
    axis = scan.attr.axis
    if axis not in tiles.dims:
        return text
    block, lanes = tiles.tiling.blocks[axis], ", ".join(":" if dim is axis else "None" for dim in tiles.dims)
    picked = f"tl.where(tl.arange(0, {block})[{lanes}] == {block - 1}, {text}, 0.0)"
    return expressions.reduction("sum", scan.dtype, picked, tiles.dims.index(axis))
