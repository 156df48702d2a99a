"""The tiles of a blockwise Triton kernel: blocks of its matrix, the operands of its products, and `tl.dot`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tgrad.ir.size import exact_quotient
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Expr
from tgrad.kernels.triton.scalars import type_name
from tgrad.kernels.triton.sweep_tiling import SweepTiling, padded
from tgrad.kernels.triton.tiles import TileWriter


class BlockWriter(TileWriter):
    """A tile's first dimension is the rows. Its second is the columns, or a private axis.

    An operand that has a line for each column has the columns first instead.
    """

    def __init__(self, tiling: SweepTiling, buffer_names: Sequence[str]) -> None:
        super().__init__(tiling, buffer_names)
        self.sweep, self._tiling, self._load_groups = tiling.sweep, tiling, {}
        self.axis_names = dict(zip(self.kernel.axes[::-1], self.axis_names.values(), strict=True))
        self.axis_names |= {self.sweep.rows: "i", self.sweep.columns: "j"}
        self.is_coarse = tiling.is_coarse
        self._widths = {axis: padded(axis.size) for axis in self.kernel.private_axes}
        for axis, width in self._widths.items():
            self.axis_names[axis] = name = self.assign(f"{self.as_offset(f'tl.arange(0, {width})')}[None, :]", "d")
            if width != axis.size:
                self.masks[axis] = self.assign(f"{name} < {axis.size}", f"{name}_ok")
        self._as_lines: dict[Expr, str] = {}  # the operands of the present block's columns
        self._down = ""

    def open_columns(self, start: str) -> None:
        columns, self._as_lines = self.sweep.columns, {}
        self.open_axis(columns, start)
        lanes = self.as_offset(f"tl.arange(0, {self.tiling.blocks[columns]})")
        self._down = self.assign(f"{start} + {lanes}[:, None]", f"{self.axis_names[columns]}_down")

    @contextlib.contextmanager
    def in_blocks_of(self, axis: Axis, block: int) -> Iterator[None]:
        tiling, masks = self.tiling, dict(self.masks)
        self.tiling = replace(tiling, blocks=tiling.blocks | {axis: block})
        self.masks.pop(axis, None)
        yield
        self.tiling, self.masks = tiling, masks

    def shape(self, axes: Collection[Axis]) -> list[int]:
        widths = [width for axis, width in self._widths.items() if axis in axes]
        return (
            [self.tiling.blocks[self.sweep.rows] if self.sweep.rows in axes else 1, *widths]
            if widths
            else super().shape(axes)
        )

    def mask(self, axes: Collection[Axis], *more: str) -> str:
        return super().mask(axes, *(self.masks[x] for x in self._widths if x in axes and x in self.masks), *more)

    def _compute(self, value: Expr, level: int) -> str:
        is_weight = value.op == "exp" and self.sweep.varies_both_ways(value) and self.is_coarse
        if is_weight and value.dtype.itemsize == 4:
            return self.assign(f"quick_exp_f32({self.text(value.args[0])})", level=level)
        return super()._compute(value, level)

    def _operand(self, load: Expr, side: Axis, axis: Axis, chunk: tuple[str, str] | None = None) -> str:
        """With a line for each row or column, and zeros outside. `chunk` is a part of the axis, and its mask."""
        is_for_rows = side is self.sweep.rows
        varies = (level for level, scope in enumerate(self.scopes) if scope.axis in load.axes)
        level = max([0, *varies]) if is_for_rows and chunk is None and not load.args else len(self.scopes) - 1
        cache = {} if chunk else self.scopes[level].known if is_for_rows else self._as_lines
        if load in cache and side in load.axes:
            return cache[load]
        names, masks = dict(self.axis_names), dict(self.masks)
        if chunk:
            self.axis_names[axis], self.masks[axis] = chunk
        tests = [self.text(x) if is_for_rows else self._turned(x) for x in load.args]
        if not is_for_rows:
            self.axis_names[side], self.masks[side] = self._down, f"({self._down} < {self.size(side)})"
        if exact_quotient(side.size, self.tiling.blocks[side]) is None:
            tests.append(self.masks[side])
        address, mask = self.address(load.attr), " & ".join(filter(None, [*tests, self.masks.get(axis)]))
        self.axis_names, self.masks = names, masks
        width = self._tiling.depth_block if chunk else self._widths[axis]
        if not {side, axis} <= load.attr.offset.axes:
            address += f" + tl.zeros({[self.tiling.blocks[side], width]}, tl.int32)"
        self.count_issued(load.attr, load.axes, axis.size, level)
        masking = f", mask={mask}, other=0.0" if mask else ""
        name = self.assign(f"tl.load({address}{masking})", self._buffer_names[load.attr.buffer], level)
        cache.update({load: name} if side in load.axes else {})
        return name

    def _turned(self, value: Expr) -> str:
        return f"tl.trans({self.text(value)})" if self.shape(value.axes) else self.text(value)

    def _is_split(self, product: Expr) -> bool:
        return self._tiling.splits_float32 and product.args[0].dtype.itemsize == 4

    def _dot(self, product: Expr, a: str, b: str, total: str | None = None) -> str:
        options = [f"input_precision={self._tiling.precision!r}"] if product.args[0].dtype.itemsize > 2 else []
        options += ["out_dtype=tl.float64"] if product.dtype.itemsize == 8 else []
        return f"tl.dot({', '.join([a, b, *([total] if total else []), *options])})"

    def make_block(self, source: Expr) -> None:
        """An exact product keeps the order of its factors, so that all kernels run the very same instructions.

        A split product keeps three sums apart, so that it does not depend on that order, or on the steps of its depth.
        """
        (axis,), product = source.attr.axes, source.args[0]
        sides = dict(zip((self.sweep.rows, self.sweep.columns), self.sweep.factors(source), strict=True))
        is_split = self._is_split(product)
        is_turned = product.attr.is_exact and not is_split and sides[self.sweep.rows] is not product.args[0]
        order = [*sides][:: -1 if is_turned else 1]
        zeros = f"tl.zeros({[self.tiling.blocks[side] for side in order]}, {type_name(source.dtype)})"
        sums = ", ".join([self.assign(zeros, "block") for _ in range(3 if is_split else 1)])
        with self._along_depth(product, axis) as chunk:
            a, b = (self._operand(sides[side], side, axis, chunk) for side in order)
            b = f"tl.trans({b})"
            self.emit(f"{sums} = {f'dot_parts({a}, {b}, {sums})' if is_split else self._dot(product, a, b, sums)}")
        block = self.assign(f"sum_of_parts({sums})", "block") if is_split else sums
        self.scopes[-1].known[source] = self.assign(f"tl.trans({block})", "block") if is_turned else block

    @contextlib.contextmanager
    def _along_depth(self, product: Expr, axis: Axis) -> Iterator[tuple[str, str] | None]:
        """Opens a loop if the product is too deep for one step. Gives that step's part of the axis, and its mask."""
        if (step := self._tiling.depth_block) >= self._widths[axis]:
            yield None
            return
        for test in (x for load in product.args for x in load.args):
            self.text(test)
        start = self.names.new("d_start")
        # The factor of 1 hides the bound, or the compiler would unroll the loop and hold all that it loads.
        with self.loop(axis, f"for {start} in range(0, {axis.size} * tl.num_programs(1), {step}):"):
            part = self.assign(f"{start} + {self.as_offset(f'tl.arange(0, {step})')}[None, :]", "d_part")
            yield part, f"({part} < {axis.size})" if axis.size % step else ""

    def consumed(self, result: Expr, total: str) -> str:
        """`total` plus this block's share of a product."""
        (term, load), columns = result.args[0].args, self.sweep.columns
        block = self.broadcast(term, (self.sweep.rows, columns))
        if mask := self.mask([columns]):
            block = f"tl.where({mask}, {block}, {self.scalars.typed(0.0, term.dtype)})"
        (axis,) = result.axes.intersection(self._widths)
        product, operand = result.args[0], self._operand(load, columns, axis)
        if self._is_split(product):  # tensor cores round toward zero, so the long sum stays out of them
            return f"{total} + dot_in_parts({block}, {operand})"
        return self._dot(product, block, operand, total)
