"""The C back end: renders kernels, builds the new ones of a program in one compiler run, and calls them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from tgrad.errors import BackendUnavailable
from tgrad.ir import Node
from tgrad.ir.elementwise import RequirementFailed
from tgrad.ir.printer import DTYPE_NAMES, UniqueNames
from tgrad.kernels.c import toolchain
from tgrad.kernels.c.loops import LoopNest
from tgrad.kernels.c.prelude import prelude
from tgrad.kernels.c.products import product_for
from tgrad.kernels.c.tiling import Tiling, choose_tiling
from tgrad.kernels.c.toolchain import vector_bytes
from tgrad.kernels.kernel import Expr, Kernel, expr
from tgrad.kernels.renderer import BuiltKernel, Limits, Product, Renderer, description
from tgrad.kernels.templates import Number, Specialiser, filled
from tgrad.kernels.transforms import coalesced, split

_HUGE_PAGE_BYTES = 4 << 20
_ELEMENT_TYPES = DTYPE_NAMES | {torch.float16: "u16", torch.bfloat16: "u16", torch.bool: "u8"}


@dataclass(frozen=True)
class CLaunch:
    name: str
    kernel: Kernel
    lanes: int
    tiles: int
    template: str  # with `@name@` for its name, `@k@` for buffer k, `@numbers@` where variables go, and holes
    numbers: Sequence[Number]
    messages: Sequence[str]
    can_fail: bool

    @property
    def source(self) -> str:
        """What is built differs only in its names and comments, so that equal kernels share a build."""
        names = UniqueNames()
        pointers = [f"{names.new(buffer.name)}_ptr" for buffer in self.kernel.buffers]
        comments = "".join(f"// {line}\n" for line in description(self.kernel))
        return comments + self.instance(UniqueNames().new(self.name), pointers, [])

    def instance(self, name: str, pointers: Sequence[str], variable: Sequence[int]) -> str:
        """Source that takes the `variable` holes as arguments, after the number of threads and the buffers."""
        arguments = {
            hole: f"args[{position}].{'f' if isinstance(self.numbers[hole].value, float) else 'i'}"
            for position, hole in enumerate(variable, start=1 + len(pointers))
        }
        declarations = "".join(
            f"    const {argument[-1]}64 number{hole} = {argument};\n" for hole, argument in arguments.items()
        )
        words = {"name": name, "numbers": declarations, **{str(k): pointer for k, pointer in enumerate(pointers)}}
        text = filled(
            self.template, lambda hole: f"number{hole}" if hole in arguments else _literal(self.numbers[hole])
        )
        return re.sub(r"@(\w+)@", lambda match: words[match[1]], text)


def _literal(number: Number) -> str:
    return "-__INT64_MAX__ - 1" if number.value == -(2**63) else repr(number.value)


def _launch(kernel: Kernel, tiling: Tiling, name: str, is_finisher: bool) -> CLaunch:
    nest, written = LoopNest(kernel, tiling, is_finisher), {store.target.buffer for store in kernel.stores}
    head = [
        f"{'const ' * (buffer not in written)}{_ELEMENT_TYPES[buffer.dtype]} *restrict @{k}@ = args[{k + 1}].p;"
        for k, buffer in enumerate(kernel.buffers)
    ]
    counts, tiles = tiling.counts, math.prod(tiling.counts.values())
    for position, (axis, length) in enumerate(tiling.tile.items()):
        i, inside = nest.variables[axis], list(counts.values())[position + 1 :]
        number = f"tile / {nest.hole((axis, 'inside'), math.prod(inside))}" if inside else "tile"
        number += f" % {nest.hole((axis, 'count'), counts[axis])}" if position else ""
        step, size = nest.hole((axis, "tile"), length), nest.hole(axis, axis.size)
        head.append(f"const i64 {i}_tile = {number}, {i}_start = {i}_tile * {step};")
        head.append(f"const i64 {i}_end = smaller({i}_start + {step}, {size});")
    run = f"run_tiles(@name@_tile, args, {nest.hole('tiles', tiles)}, {nest.hole('scratch', nest.scratch_bytes)})"
    advice = "".join(
        f"    use_huge_pages(args[{k + 1}].p, {nest.hole((buffer, 'bytes'), nbytes)});\n"
        for k, buffer in enumerate(kernel.buffers)
        if buffer in written and (nbytes := buffer.span * buffer.dtype.itemsize) >= _HUGE_PAGE_BYTES
    )
    lines = [
        "static i64 @name@_tile(const argument *args, i64 tile, void *scratch) {",
        "@numbers@" + "\n".join(f"    {line}" for line in head),
        *nest.lines,
        "    return 0;",
        "}",
        "",
        "i64 @name@(const argument *args) {",
        f"@numbers@{advice}    return {run};",
        "}\n",
    ]
    can_fail = bool(nest.messages or nest.scratch_bytes)
    return CLaunch(name, kernel, tiling.lanes, tiles, "\n".join(lines), nest.numbers, nest.messages, can_fail)


def _without_masks(kernel: Kernel) -> Kernel:
    """C loads never leave their buffers, so masks can go, unless an assertion could see a masked lane's value."""

    def unmasked(value: Expr) -> Expr:
        return expr("load", (), value.dtype, value.attr) if value.op == "load" else value

    if any(value.op == "require" for value in kernel.values):
        return kernel
    return kernel.with_stores(store.rewritten({}, unmasked) for store in kernel.stores)


@dataclass(eq=False)
class _Build:
    """A template with its choice of variables. It has no function until a compiler run has succeeded."""

    launch: CLaunch
    variable: Sequence[int]
    function: Callable[..., int] | None = None


_builds: Specialiser[_Build] = Specialiser()


class CRenderer(Renderer[CLaunch]):
    limits = Limits(enough_rows=16, longest_lone_row=1 << 17)

    def render(self, kernel: Kernel, name: str, is_finisher: bool = False) -> list[CLaunch]:
        kernel = coalesced(_without_masks(kernel))
        tiling = choose_tiling(kernel, vector_bytes())
        first, finishers = split(kernel, tiling.counts)
        launches = [_launch(first, tiling, name, is_finisher)] if first.stores else []
        for count, finisher in enumerate(finishers, start=1):
            suffix = f"_finish{count}" if len(finishers) > 1 else "_finish"
            launches += self.render(finisher, name + suffix, is_finisher=True)
        return launches

    def build(self, launches: Sequence[CLaunch]) -> tuple[list[BuiltKernel], int]:
        builds = [_builds.get(x.template, x.numbers, functools.partial(_Build, x))[0] for x in launches]
        new = [build for build in dict.fromkeys(builds) if build.function is None]
        if new:
            _compile(new)
        return list(map(_built, launches, builds)), len(new)

    def product(self, node: Node) -> Product | None:
        try:
            return product_for(node)
        except toolchain.ToolchainError as error:
            raise BackendUnavailable(str(error)) from error


def _compile(builds: Sequence[_Build]) -> None:
    kernels = "\n".join(
        build.launch.instance(
            f"kernel{k}", [f"buffer{b}" for b in range(len(build.launch.kernel.buffers))], build.variable
        )
        for k, build in enumerate(builds)
    )
    try:
        library = toolchain.build(prelude({build.launch.lanes for build in builds}, used_by=kernels) + kernels)
        for k, build in enumerate(builds):
            build.function = library.function(f"kernel{k}")
    except toolchain.ToolchainError as error:
        raise BackendUnavailable(str(error)) from error


def _built(launch: CLaunch, build: _Build) -> BuiltKernel:
    assert build.function is not None
    scalars = [launch.numbers[hole].value for hole in build.variable]
    on_failure = functools.partial(_fail, launch.messages) if launch.can_fail else None
    return BuiltKernel(build.function, scalars, is_native=True, is_parallel=launch.tiles > 1, on_failure=on_failure)


def _fail(messages: Sequence[str], status: int) -> NoReturn:
    if status < 0:
        raise MemoryError("a tgrad kernel could not allocate its scratch memory")
    raise RequirementFailed(messages[status - 1])
