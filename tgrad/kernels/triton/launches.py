"""Turns a kernel into its launches, each with its source, grid and options. This needs no Triton."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tgrad.ir.size import concrete
from tgrad.kernels.arguments import Number, filled, symbolic
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.renderer import description
from tgrad.kernels.transforms import split
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.blocks import BlockWriter
from tgrad.kernels.triton.helpers import HELPERS, PTX_IMPORT, helpers_for
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.loops import LoopWriter
from tgrad.kernels.triton.roundings import with_direct_roundings
from tgrad.kernels.triton.rows import RowWriter
from tgrad.kernels.triton.scalars import literal
from tgrad.kernels.triton.sweep_tiling import SweepTiling, choose_sweep_tiling
from tgrad.kernels.triton.sweeps import SweepWriter
from tgrad.kernels.triton.tiles import TileWriter
from tgrad.kernels.triton.tiling import Device, Tiling, choose_tiling


@dataclass(eq=False)
class TritonLaunch:
    name: str
    tiling: Tiling
    for_nvidia: bool = True

    @property
    def kernel(self) -> Kernel:
        return self.tiling.kernel

    @property
    def grid(self) -> int:
        return self.tiling.grid

    def _tiles(self, buffer_names: Sequence[str]) -> TileWriter:
        if isinstance(self.tiling, SweepTiling):
            blocks = BlockWriter(self.tiling, buffer_names)
            SweepWriter(blocks).write()
            return blocks
        tiles = RowWriter(self.tiling, buffer_names)
        LoopWriter(tiles).write()
        return tiles

    def template(self) -> tuple[str, list[Number]]:
        """The body without the user's names, so that identical blocks of a model share a kernel."""
        return self._template

    @functools.cached_property
    def _template(self) -> tuple[str, list[Number]]:
        tiles = self._tiles([f"b{position}_" for position in range(len(self.kernel.buffers))])
        return "\n".join(tiles.scopes[0].lines), tiles.scalars.numbers

    def function(self, arguments: Sequence[int] | None = None) -> str:
        """The kernel's definition. After the tensors it takes the numbers at these positions, or the symbolic ones."""
        tiles = self._tiles([buffer.name for buffer in self.kernel.buffers])
        numbers = tiles.scalars.numbers
        names = tiles.scalars.parameter_names(symbolic(numbers) if arguments is None else arguments, tiles.names)
        # Triton passes a Python float as a float32, unless its parameter is annotated.
        scalars = [f"{name}: tl.float64" if numbers[at].dtype == torch.float64 else name for at, name in names.items()]
        general = [name for at, name in names.items() if tiles.scalars.needs_one_binary(at)]
        decorator = f"@triton.jit(do_not_specialize={general})" if general else "@triton.jit"
        lines = [*(f"# {line}" for line in description(self.kernel)), *tiles.scopes[0].lines]
        body = filled("".join(f"    {line}\n" for line in lines), lambda at: names.get(at) or literal(numbers[at]))
        return f"{decorator}\ndef {self.name}({', '.join([*tiles.pointers.values(), *scalars])}):\n{body}"

    @property
    def source(self) -> str:
        return module_source([self.function()])

    @property
    def scalars(self) -> list[int | float]:
        """What the kernel in `source` takes after its tensors."""
        _, numbers = self.template()
        return [numbers[at].value for at in symbolic(numbers)]

    def bound(self, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """An ordinary launch of `source` at the present sizes, for the tools that time or inspect it."""
        grid, *scalars = concrete([self.grid, *self.scalars])
        return functools.partial(load(self.source)[self.name][(grid,)], *tensors, *scalars, **self.options)

    @property
    def issued_bytes(self) -> int:
        return self._tiles([buffer.name for buffer in self.kernel.buffers]).issued_bytes

    @property
    def options(self) -> dict[str, Any]:
        options = {
            "num_warps": self.tiling.warps,
            "enable_fp_fusion": False,  # a value must get the same bits in every kernel that computes it
            "sanitize_overflow": False,  # integers wrap, as in eager, under TRITON_DEBUG too
        }
        if any(value.op == "require" for value in self.kernel.values):
            options["debug"] = True
        if self.for_nvidia:
            options["enable_reflect_ftz"] = False  # or libdevice flushes denormals to zero
        if self.kernel.matrix:
            options["num_stages"] = self.tiling.stages
        if self.tiling.registers:
            options["maxnreg"] = self.tiling.registers
        return options


def module_source(functions: Sequence[str]) -> str:
    helpers = helpers_for("".join(functions))
    header = expressions.HEADER + (PTX_IMPORT if HELPERS["ptx_f32"] in helpers else "")
    return "\n\n".join([header, *helpers, *functions])


def launches_of(kernel: Kernel, model: Device, name: str = "kernel", *, may_split: bool = True) -> list[TritonLaunch]:
    tiling: Tiling
    if kernel.matrix:
        tiling, finishers = choose_sweep_tiling(kernel, model)
    else:
        tiling = choose_tiling(kernel, model, may_split=may_split)
        main, finishers = split(tiling.kernel, tiling.programs)
        tiling = tiling.after_split(with_direct_roundings(main))
    launches = [TritonLaunch(name, tiling, model.is_nvidia)] if tiling.kernel.stores else []
    for position, finisher in enumerate(finishers):
        suffix = f"_finish{position + 1}" if position else "_finish"
        launches += launches_of(finisher, model, name + suffix, may_split=kernel.matrix is not None)
    return launches
