"""Turns a kernel into its launches, each with its source, grid and options. This needs no Triton."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.renderer import description
from tgrad.kernels.templates import Number, filled
from tgrad.kernels.transforms import split
from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.loops import LoopWriter
from tgrad.kernels.triton.tiles import TileWriter
from tgrad.kernels.triton.tiling import Device, Tiling, choose_tiling


@dataclass(eq=False)
class TritonLaunch:
    name: str
    tiling: Tiling
    free: Collection[Axis] = ()  # axes that the source must serve at any size
    for_nvidia: bool = True

    @property
    def kernel(self) -> Kernel:
        return self.tiling.kernel

    def _tiles(self, buffer_names: Sequence[str]) -> TileWriter:
        tiles = TileWriter(self.tiling, buffer_names, self.free)
        LoopWriter(tiles).write()
        return tiles

    def template(self) -> tuple[str, list[Number]]:
        """The body without the user's names, so that identical blocks of a model share a kernel."""
        tiles = self._tiles([f"b{position}_" for position in range(len(self.kernel.buffers))])
        return "\n".join(tiles.scopes[0].lines), tiles.holes.numbers

    def function(self, variable: Collection[int] = ()) -> str:
        """The kernel's definition. The holes in `variable` are arguments after the tensors."""
        tiles = self._tiles([buffer.name for buffer in self.kernel.buffers])
        numbers = tiles.holes.numbers
        names = {at: tiles.names.new("c" if isinstance(numbers[at].value, float) else "n") for at in variable}
        # Triton passes a Python float as a float32, unless its parameter is annotated.
        scalars = [f"{name}: tl.float64" if numbers[at].dtype == torch.float64 else name for at, name in names.items()]
        lines = [*(f"# {line}" for line in description(self.kernel)), *tiles.scopes[0].lines]
        body = filled(
            "".join(f"    {line}\n" for line in lines), lambda at: names.get(at) or expressions.literal(numbers[at])
        )
        return f"@triton.jit\ndef {self.name}({', '.join([*tiles.pointers.values(), *scalars])}):\n{body}"

    @property
    def source(self) -> str:
        return module_source([self.function()])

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
        if self.tiling.registers:
            options["maxnreg"] = self.tiling.registers
        return options


def module_source(functions: Sequence[str]) -> str:
    used = [name for name in expressions.HELPERS if any(name in function for function in functions)]
    helpers = [f"@triton.jit\ndef {name}(a, b):\n    {expressions.HELPERS[name]}\n" for name in used]
    return "\n\n".join([expressions.HEADER, *helpers, *functions])


def launches_of(kernel: Kernel, model: Device, name: str = "kernel", *, may_split: bool = True) -> list[TritonLaunch]:
    tiling = choose_tiling(kernel, model, may_split=may_split)
    main, finishers = split(tiling.kernel, tiling.programs)
    launches = [TritonLaunch(name, replace(tiling, kernel=main), for_nvidia=model.is_nvidia)] if main.stores else []
    for position, finisher in enumerate(finishers):
        suffix = f"_finish{position + 1}" if position else "_finish"
        launches += launches_of(finisher, model, name + suffix, may_split=False)
    return launches
