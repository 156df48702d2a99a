"""The Triton back end. Rendering needs no Triton; on CPU tensors the same kernels run in Triton's interpreter."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tgrad.ir.elementwise import RequirementFailed
from tgrad.kernels.index import Axis
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.renderer import Bind, Limits, Renderer, Statement, description
from tgrad.kernels.templates import Number, Specialiser, filled
from tgrad.kernels.transforms import split
from tgrad.kernels.triton import requirements, spelling
from tgrad.kernels.triton.autotune import tuned
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.loops import Loops
from tgrad.kernels.triton.tiles import Tiles
from tgrad.kernels.triton.tiling import Device, Tiling, choose_tiling

TARGETS = {
    "sm_80": Device(processors=108),
    "sm_90": Device(),
    "sm_100": Device(processors=148),
    "gfx942": Device(processors=304, warp_size=64, threads=256, is_nvidia=False),
}
_kernels: Specialiser[Any] = Specialiser()


@dataclass(eq=False)
class TritonLaunch:
    name: str
    tiling: Tiling
    free: Collection[Axis] = ()  # axes that the source must serve at any size
    for_nvidia: bool = True

    @property
    def kernel(self) -> Kernel:
        return self.tiling.kernel

    def _tiles(self, buffer_names: Sequence[str]) -> Tiles:
        tiles = Tiles(self.tiling, buffer_names, self.free)
        Loops(tiles).write()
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
        scalars = [name + ": tl.float64" * (numbers[at].dtype == torch.float64) for at, name in names.items()]
        lines = [*(f"# {line}" for line in description(self.kernel)), *tiles.scopes[0].lines]
        body = filled(
            "".join(f"    {line}\n" for line in lines), lambda at: names.get(at) or spelling.literal(numbers[at])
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
    used = [name for name in spelling.HELPERS if any(name in function for function in functions)]
    helpers = [f"@triton.jit\ndef {name}(a, b):\n    {spelling.HELPERS[name]}\n" for name in used]
    return "\n\n".join([spelling.HEADER, *helpers, *functions])


def launches_of(kernel: Kernel, model: Device, name: str = "kernel", *, may_split: bool = True) -> list[TritonLaunch]:
    tiling = choose_tiling(kernel, model, may_split=may_split)
    main, finishers = split(tiling.kernel, tiling.programs)
    launches = [TritonLaunch(name, replace(tiling, kernel=main), for_nvidia=model.is_nvidia)] if main.stores else []
    for position, finisher in enumerate(finishers):
        launches += launches_of(finisher, model, f"{name}_finish{position + 1 if position else ''}", may_split=False)
    return launches


@dataclass
class TritonRenderer(Renderer[TritonLaunch]):
    device: Device
    emulated: bool = False
    tuned_on: torch.device | None = None
    limits = Limits(enough_rows=48, longest_lone_row=1 << 17)

    @staticmethod
    def for_device(device: torch.device, autotune: bool = False) -> TritonRenderer:
        if device.type == "cpu":
            return TritonRenderer(TARGETS["sm_90"], emulated=True)
        requirements.check_gpu(device)
        requirements.check_toolchain()
        properties = torch.cuda.get_device_properties(device)
        model = TARGETS["gfx942" if torch.version.hip else "sm_90"]
        model = replace(model, processors=properties.multi_processor_count, warp_size=properties.warp_size)
        return TritonRenderer(model, tuned_on=device if autotune else None)

    def render(self, kernel: Kernel, name: str) -> list[TritonLaunch]:
        model = self.device
        if self.tuned_on is not None and not torch.cuda.is_current_stream_capturing():
            with torch.cuda.device(self.tuned_on):
                model = tuned(kernel, model, torch.cuda.get_device_name(), launches_of)
        return launches_of(kernel, model, name)

    def build(self, launches: Sequence[TritonLaunch]) -> tuple[list[Statement], int]:
        if not self.emulated:
            requirements.check_driver()
        built = []

        def define(launch: TritonLaunch, variable: list[int]) -> Any:
            built.append(launch)
            return load(module_source([launch.function(variable)]))[launch.name]

        statements: list[Statement] = []
        for launch in launches:
            template, numbers = launch.template()
            key = (launch.name.rstrip("_0123456789"), template, tuple(buffer.dtype for buffer in launch.kernel.buffers))
            function, variable = _kernels.get(key, numbers, functools.partial(define, launch))
            statements.append(
                functools.partial(self._statement, launch, function, [numbers[at].value for at in variable])
            )
        return statements, len(built)

    def _statement(
        self, launch: TritonLaunch, function: Any, scalars: Sequence[float], tensors: Sequence[str], bind: Bind
    ) -> str:
        arguments = [*tensors, *map(repr, scalars), *(f"{name}={value}" for name, value in launch.options.items())]
        run = function[(launch.tiling.grid,)]
        return f"{bind(functools.partial(emulate, run) if self.emulated else run)}({', '.join(arguments)})"


def emulate(run: Any, *args: Any, **options: Any) -> None:
    from tgrad.kernels.triton.emulation import DeviceAssertion, interpreting

    try:
        with interpreting():
            run(*args, **options)
    except DeviceAssertion as error:
        raise RequirementFailed(str(error)) from error
