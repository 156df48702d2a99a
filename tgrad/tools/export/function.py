"""Writes the kernels and the `autograd.Function` of an exported file, from plans made at several sizes."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tgrad import policy
from tgrad.errors import Unsupported
from tgrad.frontend.trace import Trace
from tgrad.ir.calls import LIBRARY
from tgrad.ir.printer import UniqueNames
from tgrad.ir.strides import dense_strides
from tgrad.kernels.kernel import Buffer, Kernel, extent
from tgrad.kernels.renderer import BuiltKernel, Launch, Renderer
from tgrad.kernels.triton.backend import TritonRenderer
from tgrad.planner.plan import LibraryCall
from tgrad.planner.schedule import Schedule, make_schedule
from tgrad.runtime.executor import ScheduleWriter
from tgrad.tools.explain.planning import Stage, plan_stages
from tgrad.tools.export.kernels import FreeRenderer
from tgrad.tools.export.size_formulas import SizeFormulas, polynomial, same

_RESERVED = ("n", "device", "ctx", "torch", "triton", "tl", "min")


class _FileLaunch(NamedTuple):
    name: str
    kernel: Kernel
    source: str  # the line that launches it, with `{tensors}` still to fill in


class _KernelsOnly(Renderer[_FileLaunch]):
    """A renderer that leaves the kernels as they were planned."""

    def __init__(self, real: TritonRenderer) -> None:
        self.limits = real.limits

    def render(self, kernel: Kernel, name: str) -> list[_FileLaunch]:
        return [_FileLaunch(name, kernel, "")]

    def build(self, launches: Sequence[_FileLaunch]) -> tuple[list[BuiltKernel], int]:
        return [], 0


class _ReadableWriter(ScheduleWriter):
    def __init__(self, schedule: Schedule, taken: Collection[str]) -> None:
        super().__init__(schedule)
        self.names = UniqueNames()
        for name in taken:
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
        self.lines.append(launch.source.format(tensors=", ".join(tensors)))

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
    lines = [f"def forward({', '.join(['ctx', 'n', 'device', *inputs])}):", *writer.lines]
    if forward is not None:
        saved = [[*inputs, *outputs][place] for place in forward.places]
        lines += ["ctx.n, ctx.device = n, device", f"ctx.save_for_backward({', '.join(saved)})"]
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
    lines = [f"def backward({', '.join(['ctx', *cotangents])}):", "n, device = ctx.n, ctx.device"]
    if count:
        lines.append(f"{listed(inputs[:count])} = ctx.saved_tensors")
    for name, buffer in list(zip(inputs, stages[1].schedule.inputs, strict=True))[count:]:
        laid_out = f"new_empty_strided({name}.shape, {buffer.strides}).copy_({name})"
        lines.append(f"{name} = {name}.{'contiguous()' if buffer.strides == dense_strides(buffer.shape) else laid_out}")
    gradients = dict(zip(stages[1].gradient_of, outputs, strict=True))
    returned = [gradients.get(at, "None") for at in range(len(forward.graph.inputs))]
    return [*lines, *writer.lines, f"return {', '.join(['None', 'None', *returned])}"]


class FunctionWriter:
    """`kernels` and `source` are for the file. Past `largest`, 32-bit offsets would overflow."""

    def __init__(self, name: str, traces: Sequence[Trace], sizes: Sequence[int], real: TritonRenderer) -> None:
        for_any_size = replace(policy.DEFAULT, by_size=False)
        plans = [plan_stages(trace, name, _KernelsOnly(real), 1, for_any_size) for trace in traces]
        # Sizeless values are shared between plans, and so come in another order in the first one that is made.
        self._plans, self._sizes, self._device = plans[-len(sizes) :], sizes, real.device
        self.kernels: list[str] = []
        self.largest: int | None = None
        self.class_name = "".join(part[:1].upper() + part[1:] for part in name.split("_")) + "Function"
        self.has_products = any(stage.schedule.calls for stage in plans[0])
        methods = [self._method(order) for order in range(same(list(map(len, plans)), "what requires grad"))]
        self.source = f"class {self.class_name}(torch.autograd.Function):\n" + "\n".join(methods)

    def _method(self, order: int) -> str:
        formulas, names, stages = SizeFormulas(self._sizes), UniqueNames(), [plan[order] for plan in self._plans]
        renderer = FreeRenderer(self._device, formulas, names)
        same([[type(step) for step in stage.schedule.work] for stage in stages], "its plan")
        steps: list[Sequence[Launch | LibraryCall]] = []  # each at every size
        for versions in zip(*(stage.schedule.work for stage in stages), strict=True):
            if isinstance(versions[0], LibraryCall):
                steps.append(versions)
                continue
            for launch in renderer.render([version.kernel for version in versions], versions[0].name):
                steps.append([_FileLaunch(versions[0].name, kernel, launch.call) for kernel in launch.versions])
                self.kernels.append(launch.function)
                self._limit(launch.versions, launch.overrun)
        variants = []
        for at, stage in enumerate(stages):
            planned, work = stage.schedule, [versions[at] for versions in steps]
            schedule = make_schedule(planned.inputs, work, planned.outputs, planned.stops, reuse=False)
            writer = _ReadableWriter(schedule, [*_RESERVED, *formulas.definitions])
            inputs = [writer.define(buffer) for buffer in schedule.inputs]
            lines = (_backward if order else _forward)(self._plans[at], writer, inputs, writer.write())
            variants.append("\n".join(lines))
        lines = formulas.text(variants).splitlines()
        after_n = 2 if order else 1  # `forward` takes `n`, and `backward` reads it from `ctx` in its first statement
        lines[after_n:after_n] = [f"{name} = {formula}" for name, formula in formulas.definitions.items()]
        decorators = ["@staticmethod"]
        if order:
            decorators.append("@torch.autograd.function.once_differentiable")
        return "".join(f"    {line}\n" for line in [*decorators, lines[0], *(f"    {line}" for line in lines[1:])])

    def _limit(self, versions: Sequence[Kernel], overrun: int) -> None:
        if len(versions) == 1 or versions[0].needs_wide_offsets:
            return
        for reach in zip(*([extent(k.axes), *(buffer.span for buffer in k.buffers)] for k in versions), strict=True):
            a, b, c = polynomial(self._sizes, reach) or (0, 0, 0)
            if a > 0 or b > 0:
                room = 2**31 - 1 - overrun - max(c, 0)
                most = int((room / (a + max(b, 0))) ** 0.5) if a > 0 else room // b
                self.largest = min(self.largest or most, most)
