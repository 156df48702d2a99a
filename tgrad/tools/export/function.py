"""Writes the kernels and the `autograd.Function` of an exported file, from the plans of its symbolic graph."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tgrad import policy
from tgrad.errors import Unsupported
from tgrad.frontend.trace import Trace
from tgrad.ir.calls import LIBRARY
from tgrad.ir.printer import UniqueNames
from tgrad.ir.size import same
from tgrad.ir.strides import dense_strides
from tgrad.kernels.kernel import Buffer
from tgrad.kernels.renderer import Launch
from tgrad.kernels.triton.backend import TritonLaunch, TritonRenderer
from tgrad.kernels.triton.standalone import portable_options
from tgrad.planner.plan import LibraryCall
from tgrad.planner.schedule import Schedule
from tgrad.runtime.executor import ScheduleWriter
from tgrad.tools.explain.planning import Stage, plan_stages
from tgrad.tools.free_axes import RESERVED


class _ReadableWriter(ScheduleWriter):
    def __init__(self, schedule: Schedule, sizes: Sequence[str]) -> None:
        super().__init__(schedule)
        self.names, self.sizes = UniqueNames(), sizes
        self.kernels: list[str] = []
        for name in (*RESERVED, *sizes):
            self.names.new(name)

    def name_for(self, buffer: Buffer) -> str:
        return self.names.new(buffer.name.removeprefix("self."))

    def bind(self, value: Any) -> str:
        if isinstance(value, torch.device):
            return "device"
        return f"torch.{value.__name__}" if callable(value) else str(value)

    def free(self, buffers: Sequence[Buffer]) -> None:
        if own := [buffer for buffer in buffers if buffer not in self.schedule.inputs]:  # inputs may be saved
            super().free(own)

    def launch(self, launch: Launch, tensors: Sequence[str]) -> None:
        assert isinstance(launch, TritonLaunch)
        self.kernels.append(launch.function())
        arguments = [*tensors, *map(self.spell, launch.scalars), portable_options(launch)]
        self.lines.append(f"{launch.name}[{self.spell((launch.grid,))}]({', '.join(arguments)})")

    def library_call(self, call: LibraryCall) -> None:
        name = call.node.attrs.routine.name if call.node.op is LIBRARY else call.node.op.name
        if name == "random_seed":
            results = call.node.attrs.routine.results
            shape, keys = (len(results), *results[0].shape), self.names.new("keys")
            self.lines.append(f"{keys} = torch.randint(-(2**31), 2**31, {shape}, dtype=torch.int32, device=device)")
            self.lines += [f"{self.define(buffer)} = {keys}[{at}]" for at, buffer in call.results.items()]
        elif name == "to_device":
            # Only a constant is on the CPU in these plans. The file makes it on the device, so it need not move.
            self.lines.append(f"{self.define(call.results[0])} = {self.view(call.operands[0])}")
        else:
            cause = f"it needs `{name}`, which is neither a generated kernel nor a matrix product"
            raise Unsupported(cause, call.node.origin and call.node.origin.line)

    def named(self, expressions: Sequence[str]) -> list[str]:
        """Equal expressions get one name: autograd must see that two gradients are the same tensor."""
        names = {text: text if text.isidentifier() else self.names.new("view") for text in dict.fromkeys(expressions)}
        self.lines += [f"{name} = {text}" for text, name in names.items() if name != text]
        return [names[text] for text in expressions]


def listed(names: Sequence[str]) -> str:
    """As the target of an assignment, or as a returned tuple."""
    return f"({names[0]},)" if len(names) == 1 else ", ".join(names) or "()"


def _forward(stages: Sequence[Stage], writer: _ReadableWriter, inputs: list[str], outputs: list[str]) -> list[str]:
    forward, results, outputs = stages[0].forward, stages[0].job.of.results, writer.named(outputs)
    lines = [f"def forward({', '.join(['ctx', *writer.sizes, 'device', *inputs])}):", *writer.lines]
    if forward is not None:
        saved = [[*inputs, *outputs][place] for place in forward.places]
        lines += [f"ctx.context = {listed([*writer.sizes, 'device'])}", f"ctx.save_for_backward({', '.join(saved)})"]
    if constant := [name for name, result in zip(outputs, results, strict=False) if not result.requires_grad]:
        lines.append(f"ctx.mark_non_differentiable({', '.join(constant)})")
    return [*lines, f"return {listed(outputs[: len(results)])}"]


def _backward(stages: Sequence[Stage], writer: _ReadableWriter, inputs: list[str], outputs: list[str]) -> list[str]:
    forward = stages[0].forward
    assert forward is not None
    count = len(forward.saved)
    outputs = writer.named([re.sub(r"^(\w+)\.detach\(\)$", r"\1", x) for x in outputs])
    given = iter(inputs[count:])
    cotangents = [
        next(given) if result.requires_grad else writer.names.new("unused") for result in forward.source.results
    ]
    lines = [f"def backward({', '.join(['ctx', *cotangents])}):"]
    lines.append(f"{listed([*writer.sizes, 'device'])} = ctx.context")
    if count:
        lines.append(f"{listed(inputs[:count])} = ctx.saved_tensors")
    for name, buffer in list(zip(inputs, stages[1].schedule.inputs, strict=True))[count:]:
        laid_out = f"new_empty_strided({name}.shape, {buffer.strides}).copy_({name})"
        is_dense = same(buffer.strides, dense_strides(buffer.shape))
        lines.append(f"{name} = {name}.{'contiguous()' if is_dense else laid_out}")
    gradients = dict(zip(stages[1].gradient_of, outputs, strict=True))
    returned = [gradients.get(at, "None") for at in range(len(forward.graph.inputs))]
    return [*lines, *writer.lines, f"return {', '.join(['None'] * (len(writer.sizes) + 1) + returned)}"]


class FunctionWriter:
    """`kernels` and `source` are for the file. Its `apply` takes the free sizes, the device and the trace's inputs."""

    def __init__(self, name: str, trace: Trace, sizes: Sequence[str], renderer: TritonRenderer) -> None:
        # A file holds only kernels and whole products: no writes in place, and no products in chunks.
        self._stages = plan_stages(trace, name, renderer, 1, replace(policy.DEFAULT, by_size=False))
        self.kernels: list[str] = []
        self.class_name = "".join(part[:1].upper() + part[1:] for part in name.split("_")) + "Function"
        self.has_products = any(stage.schedule.calls for stage in self._stages)
        methods = [self._method(stage, sizes) for stage in self._stages]
        self.source = f"class {self.class_name}(torch.autograd.Function):\n" + "\n".join(methods)

    def _method(self, stage: Stage, sizes: Sequence[str]) -> str:
        writer = _ReadableWriter(stage.schedule, sizes)
        inputs = [writer.define(buffer) for buffer in stage.schedule.inputs]
        header, *body = (_backward if stage.order else _forward)(self._stages, writer, inputs, writer.write())
        self.kernels += writer.kernels
        decorators = ["@staticmethod"]
        if stage.order:
            decorators.append("@torch.autograd.function.once_differentiable")
        return "".join(f"    {line}\n" for line in [*decorators, header, *(f"    {line}" for line in body)])
