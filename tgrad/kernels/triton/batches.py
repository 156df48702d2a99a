"""Runs launches of one code and one shape as a single launch. Each program first picks its member's arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from tgrad.ir.size import is_symbolic
from tgrad.kernels.arguments import Number, filled
from tgrad.kernels.kernel import Buffer, Kernel, side_by_side
from tgrad.kernels.triton.launches import TritonLaunch
from tgrad.kernels.triton.scalars import type_name
from tgrad.kernels.triton.tiles import TileWriter

_MOST_ARGUMENTS = 448  # of 8 bytes each; a kernel's parameters must fit in 4 KB


@dataclass(eq=False)
class TritonBatch(TritonLaunch):
    """`tiling` is that of the first member."""

    members: Sequence[TritonLaunch] = ()

    @cached_property
    def kernel(self) -> Kernel:
        return side_by_side([member.kernel for member in self.members])

    @property
    def grid(self) -> int:
        return len(self.members) * self.tiling.grid

    @property
    def issued_bytes(self) -> int:
        return sum(member.issued_bytes for member in self.members)

    def _tiles(self, buffer_names: Sequence[str]) -> TileWriter:
        """The first member's code, after the lines that choose its pointers and numbers."""
        tiles = self.members[0]._tiles([f"own{k}" for k in range(len(self.tiling.kernel.buffers))])
        own_pointers, own_numbers = list(tiles.pointers.values()), tiles.scalars.restart()
        names = zip(self.kernel.buffers, buffer_names, strict=True)
        tiles.pointers = {buffer: tiles.names.new(f"{name}_ptr") for buffer, name in names}
        member, lines = tiles.names.new("member"), []
        lines.append(f"{member} = tl.program_id(0) // {self.tiling.grid}")

        def choose(name: str, options: Sequence[str]) -> None:
            lines.append(f"{name} = {options[0]}")
            others = [(at, text) for at, text in enumerate(options) if text != options[0]]
            lines.extend(f"{name} = tl.where({member} == {at}, {text}, {name})" for at, text in others)

        for name, *buffers in zip(own_pointers, *(x.kernel.buffers for x in self.members), strict=True):
            choose(name, [tiles.pointers[buffer] for buffer in buffers])
        texts, offset_type = [], torch.int64 if tiles.has_wide_offsets else torch.int32
        for first, *column in zip(own_numbers, *(x.template()[1] for x in self.members), strict=True):
            if all(number.key == first.key for number in column):
                texts.append(tiles.scalars.mark(first))
            else:
                texts.append(tiles.names.new("number"))
                dtype = type_name(first.dtype or offset_type)
                choose(texts[-1], [f"tl.full((), {tiles.scalars.mark(x)}, {dtype})" for x in column])
        program = f"(tl.program_id(0) % {self.tiling.grid})"
        body = [filled(line, texts.__getitem__).replace("tl.program_id(0)", program) for line in tiles.scopes[0].lines]
        tiles.scopes[0].lines = lines + body
        return tiles


def in_batches(launches: Sequence[TritonLaunch], new_name: Callable[[], str]) -> list[TritonLaunch]:
    alike: dict[Hashable, list[TritonLaunch]] = {}
    for launch in launches:
        text, numbers = launch.template()
        sizes = tuple(x.key if x.is_size else x.dtype for x in numbers)
        is_fixed = not (is_symbolic(launch.grid) or any(x.is_size and is_symbolic(x.value) for x in numbers))
        dtypes = tuple(buffer.dtype for buffer in launch.kernel.buffers)
        key = (text, sizes, dtypes, launch.grid, *launch.options.items()) if is_fixed else launch
        alike.setdefault(key, []).append(launch)
    return [
        TritonBatch(new_name(), part[0].tiling, part[0].for_nvidia, part) if len(part) > 1 else part[0]
        for group in alike.values()
        for part in _within_limit(group)
    ]


def _within_limit(launches: Sequence[TritonLaunch]) -> list[list[TritonLaunch]]:
    parts: list[list[TritonLaunch]] = []
    taken: set[Buffer | Hashable] = set()
    for launch in launches:
        numbers: Sequence[Number] = launch.template()[1]
        own = {*launch.kernel.buffers, *(x.key for x in numbers if not x.is_size)}
        if not parts or len(taken | own) > _MOST_ARGUMENTS:
            parts.append([])
            taken = set()
        parts[-1].append(launch)
        taken |= own
    return parts
