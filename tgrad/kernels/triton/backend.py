"""The Triton back end. Rendering needs no Triton; on CPU tensors the same kernels run in Triton's interpreter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tgrad.ir.elementwise import RequirementFailed
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.renderer import BuiltKernel, Limits, Renderer
from tgrad.kernels.templates import Specialiser
from tgrad.kernels.triton import requirements
from tgrad.kernels.triton.autotune import tuned
from tgrad.kernels.triton.launches import TritonLaunch, launches_of, module_source
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.tiling import Device

__all__ = ["TARGETS", "TritonLaunch", "TritonRenderer"]

TARGETS = {
    "sm_80": Device(processors=108),
    "sm_90": Device(),
    "sm_100": Device(processors=148),
    "gfx942": Device(processors=304, warp_size=64, threads=256, is_nvidia=False),
}
_kernels: Specialiser[Any] = Specialiser()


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
                model = tuned(kernel, model, torch.cuda.get_device_name())
        return launches_of(kernel, model, name)

    def build(self, launches: Sequence[TritonLaunch]) -> tuple[list[BuiltKernel], int]:
        if not self.emulated:
            requirements.check_driver()
        built = []

        def define(launch: TritonLaunch, variable: list[int]) -> Any:
            built.append(launch)
            return load(module_source([launch.function(variable)]))[launch.name]

        bound = []
        for launch in launches:
            template, numbers = launch.template()
            dtypes = tuple(buffer.dtype for buffer in launch.kernel.buffers)
            key = (launch.name.rstrip("_0123456789"), template, dtypes)
            function, variable = _kernels.get(key, numbers, functools.partial(define, launch))
            bound.append(self._bound_launch(launch, function, [numbers[at].value for at in variable]))
        return list(map(BuiltKernel, bound)), len(built)

    def _bound_launch(self, launch: TritonLaunch, function: Any, scalars: Sequence[float]) -> Callable[..., None]:
        grid, options = launch.tiling.grid, launch.options
        if self.emulated:
            emulated = functools.partial(emulate, function[(grid,)], **options)
            return lambda *tensors: emulated(*tensors, *scalars)
        from tgrad.kernels.triton.private.direct_launch import bound_launch  # imports Triton

        return bound_launch(function, grid, len(launch.kernel.buffers), scalars, options)


def emulate(run: Any, *args: Any, **options: Any) -> None:
    from tgrad.kernels.triton.without_gpu.emulation import DeviceAssertion, interpreting

    try:
        with interpreting():
            run(*args, **options)
    except DeviceAssertion as error:
        raise RequirementFailed(str(error)) from error
