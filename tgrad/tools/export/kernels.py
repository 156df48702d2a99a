"""Tiles and renders a kernel once for every size, given its versions at several."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tgrad.ir.printer import UniqueNames
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.transforms import split
from tgrad.kernels.triton.backend import TritonLaunch
from tgrad.kernels.triton.standalone import portable_options
from tgrad.kernels.triton.tiling import Device, Tiling, choose_tiling
from tgrad.tools.export.size_formulas import Irregular, SizeFormulas, same

_LOOPED_TILE = 4096


class FreeLaunch(NamedTuple):
    versions: Sequence[Kernel]
    function: str
    call: str  # with `{tensors}` for its buffers
    overrun: int  # see Tiling.overrun


class FreeRenderer:
    """Blocks and warps are those chosen at the first size. Whatever varies becomes an argument or part of the grid."""

    def __init__(self, device: Device, formulas: SizeFormulas, names: UniqueNames) -> None:
        self._device, self._formulas, self._names = device, formulas, names

    def render(self, versions: Sequence[Kernel], name: str, *, may_split: bool = True) -> list[FreeLaunch]:
        tilings = [choose_tiling(kernel, self._device, may_split=may_split) for kernel in versions]
        same([len(tiling.kernel.axes) for tiling in tilings], "the shape of a kernel")
        model = tilings[0]
        twins = {axes[0]: axes for axes in zip(*(tiling.kernel.axes for tiling in tilings), strict=True)}
        counts = {axis: [model.programs[axis]] * len(versions) for axis in twins}
        free = [axis for axis, axes in twins.items() if any(twin.size != axis.size for twin in axes)]
        for axis in free:
            counts[axis] = list(self._programs(model, axis, [twin.size for twin in twins[axis]]))
        launches, finishers = [], []
        for at, tiling in enumerate(tilings):
            here = {axis: axes[at] for axis, axes in twins.items()}
            programs = {here[axis]: values[at] for axis, values in counts.items()}
            main, after = split(tiling.kernel, programs)
            blocks = {here[axis]: block for axis, block in model.blocks.items()}
            reduction_loop, row_loop = (axis and here[axis] for axis in (model.reduction_loop, model.row_loop))
            tiling = replace(
                model, kernel=main, blocks=blocks, programs=programs, reduction_loop=reduction_loop, row_loop=row_loop
            )
            launches.append(TritonLaunch(name, tiling, [here[axis] for axis in free]))
            finishers.append(after)
        same(list(map(len, finishers)), "the number of kernels")
        rendered = [self._merged(launches)] if launches[0].kernel.stores else []
        for position, finisher in enumerate(zip(*finishers, strict=True)):
            rendered += self.render(finisher, f"{name}_finish{position + 1 if position else ''}", may_split=False)
        return rendered

    def _programs(self, tiling: Tiling, axis: Axis, sizes: Sequence[int]) -> Sequence[int]:
        """Sees to it that a loop or the grid covers the axis, however long it is."""
        kernel, size, most = tiling.kernel, self._formulas.integer(sizes), tiling.programs[axis]
        if axis in kernel.inner:
            if tiling.row_loop not in (None, axis):
                raise Irregular("a kernel would have to loop over two long axes at once")
            others = math.prod(block for other, block in tiling.blocks.items() if other is not axis)
            tiling.row_loop, tiling.blocks[axis] = axis, min(tiling.blocks[axis], max(_LOOPED_TILE // others, 1))
            return [1] * len(sizes)
        if tiling.reduction_loop is None and any(kernel.role(axis)):
            tiling.reduction_loop = axis
        if tiling.reduction_loop is axis and most == 1:
            return [1] * len(sizes)
        blocks = f"triton.cdiv({size}, {tiling.blocks[axis]})" if tiling.blocks[axis] > 1 else size
        if tiling.reduction_loop is not axis:
            return self._formulas.count(blocks, most)
        name = self._names.new("programs")
        self._formulas.definitions[name] = f"min({blocks}, {most})"
        return self._formulas.count(name, most)

    def _merged(self, launches: Sequence[TritonLaunch]) -> FreeLaunch:
        first, formulas = launches[0], self._formulas
        templates, numbers = zip(*(launch.template() for launch in launches), strict=True)
        same(templates, "the code of a kernel")
        scalars = {}
        for at, column in enumerate(zip(*numbers, strict=True)):
            values = [number.value for number in column]
            if len(set(values)) > 1:
                is_real = isinstance(values[0], float)
                scalars[at] = formulas.real(values, column[0].dtype) if is_real else formulas.integer(values)
        grid = formulas.integer([launch.tiling.grid for launch in launches])
        arguments = ["{tensors}", *scalars.values(), portable_options(first)]
        call = f"{first.name}[({grid},)]({', '.join(arguments)})"
        overrun = max(launch.tiling.overrun for launch in launches)
        return FreeLaunch([launch.kernel for launch in launches], first.function(list(scalars)), call, overrun)
