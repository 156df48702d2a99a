"""A loop as one call. rounds.h runs its body's kernels from a table, so its length and its layouts cost no build."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tgrad.ir.loop import SEGMENT
from tgrad.kernels.arguments import Number
from tgrad.kernels.c import toolchain
from tgrad.kernels.c.prelude import instantiated, prelude
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.loop import LoopKernel, Role
from tgrad.kernels.renderer import BuiltKernel

_PREFETCHED_BYTES = 2048  # of a slice. The CPU finds its own way through a longer one


@dataclass(frozen=True)
class CLoop:
    name: str
    loop: LoopKernel

    @property
    def kernel(self) -> Kernel:
        return self.loop.summary

    @property
    def members(self) -> Sequence[Any]:
        return [*self.loop.replay, *self.loop.main]

    @property
    def messages(self) -> list[str]:
        return [message for member in self.members for message in member.messages]

    @property
    def source(self) -> str:
        blocks = " x ".join(map(str, self.loop.grid)) or "1"
        head = f"// {self.name} takes each of {blocks} blocks through {self.loop.length} rounds of these kernels\n"
        return head + "\n".join(member.source for member in self.members)


@functools.cache
def _runner() -> Callable[..., int]:
    source = instantiated("rounds.h", "i32", 2)
    return toolchain.build(prelude(set(), used_by=source) + source).function("run_loop")


def built_loop(launch: CLoop, members: Sequence[BuiltKernel]) -> BuiltKernel:
    """The table is laid out as the structs of rounds.h are. After it come the threads, the buffers and the scalars."""
    loop, places = launch.loop, {buffer: at for at, buffer in enumerate(launch.kernel.buffers, start=2)}
    scalars: dict[Hashable, tuple[int, int | float]] = {}

    def at(number: int | float) -> int:
        return scalars.setdefault(Number(number, None).key, (2 + len(places) + len(scalars), number))[0]

    table = [SEGMENT, loop.reverse, at(loop.length), len(loop.bindings), len(loop.replay), len(loop.main)]
    table += [len(loop.grid), *map(at, loop.grid)]
    for own, (role, tensor, offset, strides, step) in loop.bindings.items():
        size = own.dtype.itemsize
        table += [role, places[tensor] if tensor else 0, at(offset * size), at(step * size), _prefetched(own, role)]
        table += [at(stride * size) for stride in strides or (0,) * len(loop.grid)]
    numbers, messages = {buffer: ~number for number, buffer in enumerate(loop.bindings)}, 0
    for member, built in zip(launch.members, members, strict=True):
        sources = [*(numbers[buffer] for buffer in member.kernel.buffers), *map(at, built.scalars)]
        table += [toolchain.entry_point(built.function), messages, len(sources), *sources]
        messages += len(member.messages)
    memory = array.array("q", table)
    function = functools.partial(_runner(), memory.buffer_info()[0])
    vars(function)["table"] = memory  # which has to live as long as its address
    return BuiltKernel(function, [x for _, x in scalars.values()], is_native=True, is_parallel=True)


def _prefetched(buffer: Buffer, role: Role) -> int:
    nbytes = buffer.span * buffer.dtype.itemsize
    return nbytes if role is Role.ROUND and type(nbytes) is int and nbytes <= _PREFETCHED_BYTES else 0
