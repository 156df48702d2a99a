"""The Triton back end. Rendering needs no Triton; on CPU tensors the same kernels run in Triton's interpreter."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tgrad.ir.elementwise import RequirementFailed
from tgrad.ir.loop import BlockLimits
from tgrad.kernels.arguments import Number, choose_arguments
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.loop import LoopKernel
from tgrad.kernels.renderer import BuiltKernel, Limits, Renderer
from tgrad.kernels.triton import requirements
from tgrad.kernels.triton.autotune import tuned
from tgrad.kernels.triton.batches import in_batches
from tgrad.kernels.triton.launches import TritonLaunch, launches_of, module_source
from tgrad.kernels.triton.loading import load
from tgrad.kernels.triton.rounds import TritonLoop
from tgrad.kernels.triton.scalars import is_float
from tgrad.kernels.triton.tiling import Device

__all__ = ["TARGETS", "TritonLaunch", "TritonRenderer"]

TARGETS = {
    "sm_80": Device(processors=108, shared_bytes=163 << 10, multiplies_from_shared=False, splits_float32=False),
    "sm_90": Device(),
    "sm_100": Device(processors=148, splits_float32=False),
    "gfx942": Device(
        processors=304,
        warp_size=64,
        threads=256,
        is_nvidia=False,
        shared_bytes=64 << 10,
        multiplies_from_shared=False,
        splits_float32=False,
    ),
}
_KEPT_KERNELS = 4096
_kernels: dict[Hashable, Any] = {}  # by template and literals, so that programs with the same code share its binaries


@dataclass
class TritonRenderer(Renderer[TritonLaunch]):
    device: Device
    emulated: bool = False
    tuned_on: torch.device | None = None
    limits = Limits(
        enough_rows=48,
        longest_lone_row=1 << 17,
        longest_held_row=1 << 11,
        loop_blocks=BlockLimits(wanted=512, least=128, enough=512, most=1 << 13, multiplications=math.inf),
    )

    @staticmethod
    def for_device(device: torch.device, autotune: bool = False) -> TritonRenderer:
        if device.type == "cpu":
            return TritonRenderer(TARGETS["sm_90"], emulated=True)
        requirements.check_gpu(device)
        requirements.check_toolchain()
        properties = torch.cuda.get_device_properties(device)
        model = TARGETS["gfx942" if torch.version.hip else "sm_90"]
        model = replace(model, processors=properties.multi_processor_count, warp_size=properties.warp_size)
        if model.is_nvidia:
            shared = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
            model = replace(model, shared_bytes=shared, multiplies_from_shared=properties.major in (9, 10))
            model = replace(model, splits_float32=properties.major == 9)
        return TritonRenderer(model, tuned_on=device if autotune else None)

    def render(self, kernel: Kernel, name: str) -> list[TritonLaunch]:
        model = self.device
        if self.tuned_on is not None and not kernel.matrix and not torch.cuda.is_current_stream_capturing():
            with torch.cuda.device(self.tuned_on):
                model = tuned(kernel, model, torch.cuda.get_device_name())
        return launches_of(kernel, model, name)

    def render_in_loop(self, kernel: Kernel, name: str) -> list[TritonLaunch]:
        return launches_of(kernel, replace(self.device, processors=1), name, may_split=False)

    def loop(self, loop: LoopKernel, name: str) -> TritonLaunch:
        return TritonLoop.of(loop, name)

    def batch(self, launches: Sequence[TritonLaunch], new_name: Callable[[], str]) -> list[TritonLaunch]:
        return in_batches(launches, new_name)

    def build(self, launches: Sequence[TritonLaunch]) -> tuple[list[BuiltKernel], int]:
        if not self.emulated:
            requirements.check_driver()
        templates = [_template(launch) for launch in launches]
        built, new = [], 0
        for launch, (template, numbers), positions in zip(
            launches, templates, choose_arguments(templates), strict=True
        ):
            key = template, tuple(x.dtype if at in positions else x.key for at, x in enumerate(numbers))
            if (function := _kernels.get(key)) is None:
                if len(_kernels) >= _KEPT_KERNELS:
                    _kernels.clear()
                function = _kernels[key] = load(module_source([launch.function(positions)]))[launch.name]
                new += 1
            arguments = [numbers[at] for at in positions]
            scalars = [launch.grid, *(number.value for number in arguments)]
            built.append(BuiltKernel(self._launcher(launch, function, arguments), scalars))
        return built, new

    def _launcher(self, launch: TritonLaunch, function: Any, arguments: Sequence[Number]) -> Callable[..., None]:
        """A function of the tensors, the grid and the kernel's numbers."""
        count, options = len(launch.kernel.buffers), launch.options
        if self.emulated:
            return lambda *args: emulate(function[(args[count],)], *args[:count], *args[count + 1 :], **options)
        from tgrad.kernels.triton.private.direct_launch import bound_launch  # imports Triton

        return bound_launch(function, count, [float if is_float(number) else int for number in arguments], options)


def _template(launch: TritonLaunch) -> tuple[Hashable, list[Number]]:
    text, numbers = launch.template()
    dtypes = tuple(buffer.dtype for buffer in launch.kernel.buffers)
    return (launch.name.rstrip("_0123456789"), text, dtypes), numbers


def emulate(run: Any, *args: Any, **options: Any) -> None:
    from tgrad.kernels.triton.without_gpu.emulation import DeviceAssertion, interpreting

    try:
        with interpreting():
            run(*args, **options)
    except DeviceAssertion as error:
        raise RequirementFailed(str(error)) from error
