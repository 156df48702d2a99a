"""The C back end: renders kernels, builds the new ones of a program together, and calls them."""

from __future__ import annotations

import array
import functools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn

import torch

from tgrad.errors import BackendUnavailable
from tgrad.ir import Node
from tgrad.ir.elementwise import RequirementFailed
from tgrad.ir.loop import BlockLimits
from tgrad.ir.printer import DTYPE_NAMES, UniqueNames
from tgrad.ir.size import Real, same
from tgrad.kernels.arguments import Number, choose_arguments, filled, symbolic
from tgrad.kernels.c import toolchain
from tgrad.kernels.c.loops import LoopNest
from tgrad.kernels.c.prelude import prelude
from tgrad.kernels.c.products import product_for
from tgrad.kernels.c.rounds import CLoop, built_loop
from tgrad.kernels.c.scatters import own_copies, privatised
from tgrad.kernels.c.short_axes import without_short_axis
from tgrad.kernels.c.sweeps import SweepNest, prepared
from tgrad.kernels.c.tiling import choose_tiling
from tgrad.kernels.c.toolchain import vector_bytes
from tgrad.kernels.kernel import Expr, Kernel, expr, side_by_side
from tgrad.kernels.loop import LoopKernel
from tgrad.kernels.renderer import BuiltKernel, Limits, Product, Renderer, description
from tgrad.kernels.transforms import coalesced, split

_HUGE_PAGE_BYTES = 4 << 20
_SHARED_BATCH_BYTES = 1 << 18  # less work does not repay waking the threads
_LINES_IN_A_UNIT = 800  # which take several times as long to build as the prelude
_BATCH_SOURCE = "i64 batch(const argument *args) { return run_batch(args); }\n"
_ELEMENT_TYPES = DTYPE_NAMES | {torch.float16: "u16", torch.bfloat16: "u16", torch.bool: "u8"}


@dataclass(frozen=True)
class CLaunch:
    name: str
    kernel: Kernel
    lanes: int
    tiles: int
    template: str  # with `@name@` for its name, `@k@` for buffer k, `@numbers@` where variables go, and marks
    numbers: Sequence[Number]
    messages: Sequence[str]
    can_fail: bool

    @property
    def source(self) -> str:
        """What is built differs only in its names and comments, so that equal kernels share a build."""
        names = UniqueNames()
        pointers = [f"{names.new(buffer.name)}_ptr" for buffer in self.kernel.buffers]
        comments = "".join(f"// {line}\n" for line in description(self.kernel))
        return comments + self.instance(UniqueNames().new(self.name), pointers, symbolic(self.numbers))

    def key(self, variable: Sequence[int]) -> Hashable:
        """Equal for launches whose instances are equal."""
        return self.template, *(_field(x) if at in variable else repr(x.value) for at, x in enumerate(self.numbers))

    def instance(self, name: str, pointers: Sequence[str], variable: Sequence[int]) -> str:
        """Source that takes the `variable` numbers as arguments, after the number of threads and the buffers."""
        arguments = {
            at: f"args[{position}].{_field(self.numbers[at])}"
            for position, at in enumerate(variable, start=1 + len(pointers))
        }
        declarations = "".join(
            f"    const {argument[-1]}64 number{at} = {argument};\n" for at, argument in arguments.items()
        )
        words = {"name": name, "numbers": declarations, **{str(k): pointer for k, pointer in enumerate(pointers)}}
        text = filled(self.template, lambda at: f"number{at}" if at in arguments else _literal(self.numbers[at]))
        return re.sub(r"@(\w+)@", lambda match: words[match[1]], text)


@dataclass(frozen=True)
class CBatch:
    """One call, in which the threads share out the members. They keep their own code, so its size costs no build."""

    name: str
    kernel: Kernel
    members: Sequence[CLaunch]

    @property
    def source(self) -> str:
        distinct = {member.key(symbolic(member.numbers)): member for member in reversed(self.members)}
        head = f"// {self.name} runs {len(self.members)} kernels like these, each on tensors of its own\n"
        return head + "\n".join(member.source for member in reversed(distinct.values()))


def _field(number: Number) -> str:
    """The member of the union `argument` that holds it."""
    return "f" if isinstance(number.value, float | Real) else "i"


def _literal(number: Number) -> str:
    return "-__INT64_MAX__ - 1" if number.value == -(2**63) else repr(number.value)


def _launch(nest: LoopNest | SweepNest, name: str) -> CLaunch:
    kernel, tiling = nest.kernel, nest.tiling
    written = {store.target.buffer for store in kernel.stores}
    head = [
        f"{'const ' * (buffer not in written)}{_ELEMENT_TYPES[buffer.dtype]} *restrict @{k}@ = args[{k + 1}].p;"
        for k, buffer in enumerate(kernel.buffers)
    ]
    counts, tiles, mark = tiling.counts, tiling.private_copies or math.prod(tiling.counts.values()), nest.marks.size
    for position, (axis, length) in enumerate(tiling.tile.items()):
        i, inside = nest.variables[axis], list(counts.values())[position + 1 :]
        number = f"tile / {mark(math.prod(inside), (axis, 'inside'))}" if inside else "tile"
        number += f" % {mark(counts[axis], (axis, 'count'))}" if position else ""
        step, size = mark(length, (axis, "tile")), mark(axis.size, axis)
        head.append(f"const i64 {i}_tile = {number}, {i}_start = {i}_tile * {step};")
        head.append(f"const i64 {i}_end = smaller({i}_start + {step}, {size});")
        if tiling.private_copies:  # the last tiles may be empty
            head += [*own_copies(nest), f"if ({i}_start >= {i}_end) return 0;"]
    run = f"run_tiles(@name@_tile, args, {mark(tiles, 'tiles')}, {mark(nest.scratch_bytes, 'scratch')})"
    fresh = written.difference(load.buffer for load in kernel.loads)
    advice = "".join(
        f"    use_huge_pages(args[{k + 1}].p, {mark(buffer.span * buffer.dtype.itemsize, (buffer, 'bytes'))});\n"
        for k, buffer in enumerate(kernel.buffers)
        if buffer in fresh and buffer.elements * buffer.dtype.itemsize >= _HUGE_PAGE_BYTES
    )
    lines = [
        *nest.functions.values(),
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
    can_fail = bool(nest.messages) or not same(nest.scratch_bytes, 0)
    return CLaunch(name, kernel, tiling.lanes, tiles, "\n".join(lines), nest.marks.numbers, nest.messages, can_fail)


def _without_masks(kernel: Kernel) -> Kernel:
    """C loads never leave their buffers, so masks can go, unless an assertion could see a masked lane's value."""

    def unmasked(value: Expr) -> Expr:
        return expr("load", (), value.dtype, value.attr) if value.op == "load" else value

    if any(value.op == "require" for value in kernel.values):
        return kernel
    return kernel.with_stores(store.rewritten({}, unmasked) for store in kernel.stores)


def _as_loops(kernel: Kernel, is_finisher: bool) -> tuple[LoopNest | None, list[Kernel]]:
    kernel, last_folds = without_short_axis(coalesced(kernel))
    tiling = choose_tiling(kernel, vector_bytes())
    first, finishers = split(kernel, tiling.counts)
    if tiling.private_copies:
        first, folds = privatised(first, tiling.private_copies)
        finishers += folds
    return LoopNest(first, tiling, is_finisher) if first.stores else None, finishers + last_folds


def _as_sweep(kernel: Kernel) -> tuple[SweepNest, list[Kernel]]:
    sweep, blocks, finishers = prepared(kernel, vector_bytes())
    return SweepNest(sweep, blocks), finishers


_Unbuilt = Mapping[Hashable, tuple[CLaunch, Sequence[int]]]  # with the positions of the numbers that are arguments
_functions: dict[Hashable, Callable[..., int]] = {}  # all that were built, by `CLaunch.key`


_Launch = CLaunch | CBatch | CLoop


class CRenderer(Renderer[_Launch]):
    limits = Limits(
        enough_rows=16,
        longest_lone_row=1 << 17,
        longest_held_row=1 << 14,
        longest_column=256,
        small_kernel_ops=400,
        owns_whole_matrices=True,
        loop_blocks=BlockLimits(wanted=2048, least=256, enough=16, most=1 << 13, multiplications=1 << 20),
    )

    def render(self, kernel: Kernel, name: str, is_finisher: bool = False) -> list[_Launch]:
        kernel = _without_masks(kernel)
        nest, finishers = _as_sweep(kernel) if kernel.matrix else _as_loops(kernel, is_finisher)
        launches: list[_Launch] = [_launch(nest, name)] if nest else []
        for count, finisher in enumerate(finishers, start=1):
            suffix = f"_finish{count}" if len(finishers) > 1 else "_finish"
            launches += self.render(finisher, name + suffix, is_finisher=True)
        return launches

    def batch(self, launches: Sequence[_Launch], new_name: Callable[[], str]) -> list[_Launch]:
        members = [x for x in launches if isinstance(x, CLaunch) and not x.can_fail]
        if len(members) < 2:
            return list(launches)
        others = [x for x in launches if not isinstance(x, CLaunch) or x.can_fail]
        return [*others, CBatch(new_name(), side_by_side([x.kernel for x in members]), members)]

    def loop(self, loop: LoopKernel, name: str) -> CLoop:
        return CLoop(name, loop)

    def build(self, launches: Sequence[_Launch]) -> tuple[list[BuiltKernel], int]:
        built, new = self._build(
            [single for x in launches for single in ([x] if isinstance(x, CLaunch) else x.members)]
        )
        each = iter(built)

        def whole(launch: _Launch) -> BuiltKernel:
            if isinstance(launch, CLaunch):
                return next(each)
            members = [next(each) for _ in launch.members]
            if isinstance(launch, CBatch):
                return _batch(launch, members)
            on_failure = functools.partial(_fail, launch.messages) if any(x.on_failure for x in members) else None
            return built_loop(launch, members)._replace(on_failure=on_failure)

        return list(map(whole, launches)), new

    def _build(self, launches: Sequence[CLaunch]) -> tuple[list[BuiltKernel], int]:
        variables = choose_arguments([(launch.template, launch.numbers) for launch in launches])
        keys = list(map(CLaunch.key, launches, variables))
        new = {
            key: (x, variable)
            for key, x, variable in zip(keys, launches, variables, strict=True)
            if key not in _functions
        }
        if len(units := _in_units(new)) > 1:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(_compile, units))
        elif new:
            _compile(new)
        return list(map(_built, launches, variables, keys)), len(new)

    def product(self, node: Node) -> Product | None:
        try:
            return product_for(node)
        except toolchain.ToolchainError as error:
            raise BackendUnavailable(str(error)) from error


def _in_units(new: _Unbuilt) -> list[_Unbuilt]:
    """Many lines are built by several compilers at once."""
    units: dict[int, dict[Hashable, tuple[CLaunch, Sequence[int]]]] = {}
    lines = 0
    for key, (launch, variable) in new.items():
        units.setdefault(lines // _LINES_IN_A_UNIT, {})[key] = launch, variable
        lines += launch.template.count("\n")
    return list(units.values())


def _compile(new: _Unbuilt) -> None:
    kernels = "\n".join(
        launch.instance(f"kernel{k}", [f"buffer{b}" for b in range(len(launch.kernel.buffers))], variable)
        for k, (launch, variable) in enumerate(new.values())
    )
    try:
        library = toolchain.build(prelude({launch.lanes for launch, _ in new.values()}, used_by=kernels) + kernels)
        _functions.update({key: library.function(f"kernel{k}") for k, key in enumerate(new)})
    except toolchain.ToolchainError as error:
        raise BackendUnavailable(str(error)) from error


def _built(launch: CLaunch, variable: Sequence[int], key: Hashable) -> BuiltKernel:
    scalars = [launch.numbers[at].value for at in variable]
    on_failure = functools.partial(_fail, launch.messages) if launch.can_fail else None
    is_parallel = not same(launch.tiles, 1)
    return BuiltKernel(_functions[key], scalars, is_native=True, is_parallel=is_parallel, on_failure=on_failure)


@functools.cache
def _batch_runner() -> Callable[..., int]:
    try:
        return toolchain.build(prelude(set(), used_by=_BATCH_SOURCE) + _BATCH_SOURCE).function("batch")
    except toolchain.ToolchainError as error:
        raise BackendUnavailable(str(error)) from error


def _batch(batch: CBatch, members: Sequence[BuiltKernel]) -> BuiltKernel:
    """The table is as `run_batch` in runtime.h reads it. After it come the threads, the buffers and the scalars."""
    places = {buffer: at for at, buffer in enumerate(batch.kernel.buffers, start=2)}
    scalars: dict[Hashable, tuple[int, int | float]] = {}
    starts, rows = [], list[int]()
    for launch, built in zip(batch.members, members, strict=True):
        own = [places[buffer] for buffer in launch.kernel.buffers]
        own += [scalars.setdefault(Number(x, None).key, (2 + len(places) + len(scalars), x))[0] for x in built.scalars]
        starts.append(1 + len(members) + len(rows))
        rows += [toolchain.entry_point(built.function), len(own), *own]
    table = array.array("q", [len(members), *starts, *rows])
    function = functools.partial(_batch_runner(), table.buffer_info()[0])
    vars(function)["table"] = table  # which has to live as long as its address
    is_parallel = batch.kernel.nbytes >= _SHARED_BATCH_BYTES
    return BuiltKernel(function, [x for _, x in scalars.values()], is_native=True, is_parallel=is_parallel)


def _fail(messages: Sequence[str], status: int) -> NoReturn:
    if status < 0:
        raise MemoryError("a tgrad kernel could not allocate its scratch memory")
    raise RequirementFailed(messages[status - 1])
