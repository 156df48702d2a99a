"""One allocation for a program's small temporaries, where making a tensor for each would take longer than the kernels.

It holds those that only C kernels touch, since they take plain addresses.
"""

from __future__ import annotations

from collections.abc import Mapping

from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.renderer import BuiltKernel
from tgrad.planner.schedule import Allocate, Schedule

_LARGEST_BUFFER = 32 << 10  # in bytes
_LARGEST_WORKSPACE = 1 << 20  # none of it is freed before the program ends
_FEWEST_BUFFERS = 3
_ALIGNMENT = 64


def workspace_of(schedule: Schedule, kernels: Mapping[Kernel, BuiltKernel]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer in it, and its size."""
    if not all(kernel.is_native for kernel in kernels.values()):
        return {}, 0
    tensors = {view.buffer for view in schedule.outputs}
    tensors.update(view.buffer for call in schedule.calls for view in call.operands)
    offsets, end = {}, 0
    for buffer in (step.view.buffer for step in schedule.steps if isinstance(step, Allocate)):
        if buffer not in tensors and type(buffer.span) is int and end < _LARGEST_WORKSPACE:
            nbytes = buffer.span * buffer.dtype.itemsize
            if nbytes <= _LARGEST_BUFFER:
                offsets[buffer], end = end, end + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
    return (offsets, end) if len(offsets) >= _FEWEST_BUFFERS else ({}, 0)
