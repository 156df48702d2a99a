"""Writes a schedule as straight-line Python, and makes a function of that."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.frontend.library import LibraryRoutine, OpCall, realigned
from tgrad.frontend.schemas import Slot
from tgrad.ir import Node, TensorType, size
from tgrad.ir.calls import EXPECT, LIBRARY, MATMUL, MEASURE, bindings, matmul_function
from tgrad.ir.conditions import Facts, checker, current_facts, due_at
from tgrad.ir.size import Symbol, Values, exact_quotient, is_symbolic, same, symbols_in
from tgrad.ir.updates import InPlace
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.renderer import BuiltKernel, Launch, Product
from tgrad.planner.plan import LibraryCall, View
from tgrad.planner.schedule import Allocate, Free, Schedule
from tgrad.runtime.interpreter import as_operand, at_present_sizes, conformed, left_conditions, other_size
from tgrad.runtime.loops import run_rounds
from tgrad.runtime.workspace import workspace_of
from tgrad.runtime.writes import LastPhase

logger = logging.getLogger("tgrad")

Program = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
"""Empties the list of inputs that it is given, so that each can be freed at its last use."""

_Checks = Mapping[Symbol, Callable[[Values], bool]]
"""For each late symbol that a program binds, whether its conditions hold."""


class ScheduleWriter:
    """The lines for a schedule's allocations, views and matrix products. A subclass says how the rest is run."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.lines: list[str] = []
        self._names: dict[Buffer, str] = {}
        self._layouts: dict[Buffer, View] = {}
        self._at_offset_zero: set[Buffer] = set()

    def bind(self, value: object) -> str:
        """An expression for an object, in the generated code."""
        raise NotImplementedError

    def spell(self, numbers: Any) -> str:
        """An expression for a number or a tuple of them, in the names of their symbols and the module `math`."""
        return repr(numbers)

    def launch(self, launch: Launch, tensors: Sequence[str]) -> None:
        raise NotImplementedError

    def library_call(self, call: LibraryCall) -> None:
        raise NotImplementedError

    def last_phase(self) -> Sequence[str]:
        """Returns the names of the inputs that it updates."""
        raise NotImplementedError

    def name_for(self, buffer: Buffer) -> str:
        return f"t{len(self._names)}"

    def define(self, buffer: Buffer, layout: View | None = None) -> str:
        self._names[buffer] = self.name_for(buffer)
        self._layouts[buffer] = layout or View.of(buffer)
        return self._names[buffer]

    def view(self, view: View, *, returned: bool = False) -> str:
        name = self._names[view.buffer]
        if same(view, self._layouts[view.buffer]):
            return name
        arguments = [self.spell(view.shape), self.spell(view.strides)]
        if not same(view.offset, 0):
            start = "" if view.buffer in self._at_offset_zero else f"{name}.storage_offset() + "
            arguments.append(start + self.spell(view.offset))
        text = f"{name}.as_strided({', '.join(arguments)})"
        return f"{text}.detach()" if returned else text  # autograd forbids changes to a view that a Function returns

    def free(self, buffers: Sequence[Buffer]) -> None:
        self.lines.append(f"del {', '.join(self._names[buffer] for buffer in buffers)}")

    def write(self) -> list[str]:
        """Adds the lines of every step, once the inputs are defined. Returns an expression for each output."""
        for step in self.schedule.steps:
            if isinstance(step, Allocate):
                self._allocate(step)
            elif isinstance(step, Free):
                self.free(step.buffers)
            elif not isinstance(step, LibraryCall):
                self.launch(step, [self._names[buffer] for buffer in step.kernel.buffers])
            elif step.node.op is MATMUL:
                product = self.product(step.node, list(map(self.view, step.operands)), step.donated is not None)
                self.lines.append(f"{self.define(step.results[0])} = {product}")
                self._at_offset_zero.add(step.results[0])
            else:
                self.library_call(step)
        updated = self.last_phase() if self.schedule.updates else ()
        # Autograd gives each output a history of its own, so no tensor object may be returned twice or be an input.
        # An updated input's new value never reaches the user.
        outputs, taken = [], {self._names[buffer] for buffer in self.schedule.inputs}.difference(updated)
        for view in self.schedule.outputs:
            text = self.view(view, returned=True)
            outputs.append(f"{text}.detach()" if text in taken else text)
            taken.add(text)
        return outputs

    def _allocate(self, step: Allocate) -> None:
        buffer, shape, strides, _ = step.view
        name = self.define(buffer, step.view)
        self._at_offset_zero.add(buffer)
        if step.reused is None:
            options = f"dtype={self.bind(buffer.dtype)}, device={self.bind(buffer.device)}"
            layout = f"{self.spell(shape)}, {self.spell(strides)}"
            self.lines.append(f"{name} = {self.bind(torch.empty_strided)}({layout}, {options})")
        else:
            self.lines.append(f"{name} = {self._names[step.reused]}")
            self.free([step.reused])

    def product(self, node: Node, operands: Sequence[str], in_place: bool) -> str:
        a, b, *bias = operands
        if in_place:
            return f"{bias[0]}.{matmul_function(node).__name__}_({a}, {b})"
        return f"{self.bind(matmul_function(node))}({', '.join([*bias, a, b])})"


class _ProgramWriter(ScheduleWriter):
    def __init__(
        self,
        schedule: Schedule,
        kernels: Mapping[Kernel, BuiltKernel],
        products: Mapping[Node, Product],
        checks: _Checks,
        last_phase: LastPhase,
        labelled: bool,
    ) -> None:
        super().__init__(schedule)
        self._kernels, self._products, self._checks, self._labelled = kernels, products, checks, labelled
        self._last_phase = last_phase
        self._namespace: dict[str, Any] = {"math": math}
        self._bound: dict[int, str] = {}
        self._numbers: dict[int, str] = {}  # the variable for each symbolic number so far, by its id
        self._symbols: set[Symbol] = set()  # those that are variables so far
        self._has_values = False
        self._offsets, self._workspace_bytes = workspace_of(schedule, kernels)

    def _allocate(self, step: Allocate) -> None:
        reused = None if step.reused in self._offsets else step.reused
        if step.view.buffer not in self._offsets:
            return super()._allocate(step._replace(reused=reused))
        self._names[step.view.buffer] = f"workspace + {self._offsets[step.view.buffer]}"
        return self.free([reused] if reused else [])

    def free(self, buffers: Sequence[Buffer]) -> None:
        if tensors := [buffer for buffer in buffers if buffer not in self._offsets]:
            super().free(tensors)

    def bind(self, value: object) -> str:
        if id(value) not in self._bound:
            self._bound[id(value)] = name = f"_{len(self._bound)}"
            self._namespace[name] = value
        return self._bound[id(value)]

    def spell(self, numbers: Any) -> str:
        """Each symbolic number is computed once, just before its first use."""
        if isinstance(numbers, tuple):
            return f"({', '.join(map(self.spell, numbers))}{',' * (len(numbers) == 1)})"
        if not is_symbolic(numbers):
            return repr(numbers)
        if id(numbers) not in self._numbers:
            for symbol in sorted(numbers.symbols - self._symbols, key=lambda symbol: symbol.serial):
                self._symbols.add(symbol)
                self.lines.append(f"{symbol} = {self._values()}.get({self.bind(symbol)}, {self.bind(symbol.traced)})")
            self.bind(numbers)  # which keeps its id its own
            text = repr(numbers)
            self._numbers[id(numbers)] = name = text if text.isidentifier() else f"number{len(self._numbers)}"
            if name != text:
                self.lines.append(f"{name} = {text}")
        return self._numbers[id(numbers)]

    def _values(self) -> str:
        """The variable for the symbols' values in the running call."""
        if not self._has_values:
            self._has_values = True
            self.lines.append(f"values = {self.bind(size.values.get)}()")
        return "values"

    def _set_late_symbols(self, found: Mapping[Symbol, str]) -> None:
        for symbol, value in found.items():
            self._symbols.add(symbol)
            self.lines.append(f"{symbol} = {self._values()}[{self.bind(symbol)}] = {value}")
        for name in map(self.bind, found):
            self.lines.append(
                f"if not {self.bind(self._checks)}[{name}](values): raise {self.bind(left_conditions)}({name})"
            )

    def _arguments(self, built: BuiltKernel, tensors: Sequence[str]) -> str:
        arguments = [f"{x}.data_ptr()" if built.is_native and x.isidentifier() else x for x in tensors]
        if built.is_native:
            arguments.insert(0, f"{self.bind(torch.get_num_threads)}()" if built.is_parallel else "1")
        return ", ".join([*arguments, *map(self.spell, built.scalars)])

    def last_phase(self) -> Sequence[str]:
        updates, calls = self.schedule.updates, []
        built = [self._kernels[launch.kernel] for launch in updates]
        assert not any(kernel.on_failure for kernel in built), "a kernel that writes to an input can fail"
        phase = self.bind(self._last_phase)
        targets = [self._names[store.target.buffer] for launch in updates for store in launch.kernel.stores]
        self.lines.append(f"[{', '.join(targets)}] = {phase}.targets({', '.join(targets)})")
        operands: dict[str, None] = {}
        for launch, kernel in zip(updates, built, strict=True):
            tensors = [self._names[buffer] for buffer in launch.kernel.buffers]
            run = torch.profiler.record_function(launch.name)(kernel.function) if self._labelled else kernel.function
            calls.append(f"({self.bind(run)}, {self._arguments(kernel, tensors)})")
            operands |= dict.fromkeys(x if x.isidentifier() else "workspace_tensor" for x in tensors)
        self.lines.append(f"{phase}.submit([{', '.join(calls)}], [{', '.join(operands)}], {self._labelled})")
        return targets

    def launch(self, launch: Launch, tensors: Sequence[str]) -> None:
        built = self._kernels[launch.kernel]
        line = f"{self.bind(built.function)}({self._arguments(built, tensors)})"
        if built.on_failure is not None:
            line = f"if status := {line}: {self.bind(built.on_failure)}(status)"
        if self._labelled:
            line = f"with {self.bind(torch.profiler.record_function)}({launch.name!r}):\n        {line}"
        self.lines.append(line)

    def product(self, node: Node, operands: Sequence[str], in_place: bool) -> str:
        if (own := self._products.get(node)) is None:
            return super().product(node, operands, in_place)
        own = torch.profiler.record_function("tgrad_matmul")(own) if self._labelled else own
        return f"{self.bind(own)}({', '.join(operands)}, in_place={in_place})"

    def library_call(self, call: LibraryCall) -> None:
        node, operands = call.node, list(map(self.view, call.operands))
        if node.op is MEASURE:
            return self._set_late_symbols({node.attrs.symbol: f"{operands[0]}.item()"})
        if node.op is not LIBRARY:  # a check, or small work on another device
            plain = self.bind(node)
            if symbols_in((node.shape, node.attrs)):
                plain = f"{self.bind(at_present_sizes)}({plain})"
            value = f"{self.bind(node.op.evaluate)}({', '.join([plain, *operands])})"
            return self.lines.append(value) if node.op is EXPECT else self._take(call, value, [""])
        routine = node.attrs.routine
        if call.bodies:
            programs = [self._body(body) for body in call.bodies]
            run = self.bind(functools.partial(run_rounds, routine, programs))
            return self._take(call, f"{run}({', '.join(operands)})", [f"[{at}]" for at in range(len(routine.results))])
        for at, like in enumerate(routine.operands):
            if not any(same(call.operands[at].strides, strides) for strides in (like.strides, like.strides_for_copy)):
                operands[at] = f"{self.bind(as_operand)}({operands[at]}, {self.bind(like)})"
        if isinstance(routine, LibraryRoutine) and routine.op_call is not None:
            return self._take(call, self._op(routine.op_call, call, operands), routine.op_call.result_paths)
        function = routine.overwriting if isinstance(routine, InPlace) and call.donated is not None else routine
        paths = [f"[{position}]" for position in range(len(routine.results))]
        return self._take(call, f"{self.bind(function)}({', '.join(operands)})", paths)

    def _body(self, body: Schedule) -> Program:
        shared = self._kernels, self._products, self._checks, self._last_phase
        return _ProgramWriter(body, *shared, self._labelled).program("a loop's body")

    def _op(self, op_call: OpCall, call: LibraryCall, operands: list[str]) -> str:
        """The ATen op itself, with none of its routine's work for the general case."""
        for at, elements in op_call.alignments.items():
            view, like = call.operands[at], call.node.attrs.routine.operands[at]
            if view.buffer not in self._at_offset_zero or exact_quotient(view.offset, elements) is None:
                copy = f"{self.bind(realigned)}(x{at}, {self.bind(like)})"
                self.lines += [f"x{at} = {operands[at]}", f"if x{at}.storage_offset() % {elements}: x{at} = {copy}"]
                operands[at] = f"x{at}"

        def spelled(value: Any) -> str:
            if isinstance(value, Slot):
                return operands[value.position]
            if is_symbolic(value):
                return self.spell(value)
            is_list = isinstance(value, list | tuple)
            is_mixed = is_list and (symbols_in(value) or any(isinstance(item, Slot) for item in value))
            return f"[{', '.join(map(spelled, value))}]" if is_mixed else self.bind(value)

        arguments = [*map(spelled, op_call.args)]
        if op_call.kwargs:  # some are named like Python's keywords
            arguments.append("**{" + ", ".join(f"{name!r}: {spelled(x)}" for name, x in op_call.kwargs.items()) + "}")
        self.lines.append(f"results = {self.bind(op_call.op)}({', '.join(arguments)})")
        if temporaries := [text for text in operands if text.startswith("x")]:
            self.lines.append(f"del {', '.join(temporaries)}")
        return "results"

    def _take(self, call: LibraryCall, value: str, paths: Sequence[str]) -> None:
        """Names the results that are read. The rest of the program takes each to be of the type seen in tracing."""
        if value != "results":
            self.lines.append(f"results = {value}")
        places = {symbol: place for symbol, place in bindings(call.node).items() if place is not None}
        self._set_late_symbols({symbol: f"results{paths[at]}.shape[{axis}]" for symbol, (at, axis) in places.items()})
        for position, buffer in call.results.items():
            name = self.define(buffer)
            expected = self.bind(TensorType(buffer.shape, buffer.strides, buffer.dtype, buffer.device))
            tests = f"{name}.shape != {self.spell(buffer.shape)} or {name}.stride() != {self.spell(buffer.strides)}"
            self.lines.append(f"{name} = results{paths[position]}")
            self.lines.append(
                f"if {tests} or {name}.dtype is not {self.bind(buffer.dtype)}: "
                f"{name} = {self.bind(conformed)}({name}, {expected})"
            )
        routine = call.node.attrs.routine if call.node.op is LIBRARY else None
        if isinstance(routine, LibraryRoutine) and routine.may_resize:  # Python may have used the size alone
            for position, like in enumerate(routine.results):
                if position not in call.results:
                    test = f"results{paths[position]}.shape != {self.spell(like.shape)}"
                    self.lines.append(f"if {test}: raise {self.bind(other_size)}()")
        self.lines.append("del results")

    def divert(self, condition: str, to: Callable[[Program, list[torch.Tensor]], Sequence[torch.Tensor]]) -> None:
        """A first line for the rare case, which spares the usual one a wrapper's frame."""
        self.lines.append(f"if {condition}: return {self.bind(to)}(program, inputs)")

    def program(self, name: str) -> Program:
        self.lines += [f"[{', '.join(map(self.define, self.schedule.inputs))}] = inputs", "inputs.clear()"]
        if self._offsets:
            options = f"dtype={self.bind(torch.uint8)}, device={self.bind(torch.device('cpu'))}"
            memory = f"{self.bind(torch.empty_strided)}(({self._workspace_bytes},), (1,), {options})"
            self.lines.append(f"workspace = (workspace_tensor := {memory}).data_ptr()")
        outputs = self.write()
        source = "\n    ".join(["def program(inputs):", *self.lines, f"return [{', '.join(outputs)}]"])
        logger.debug("%s runs as\n%s", name, source)
        exec(compile(source, f"<tgrad {name}>", "exec"), self._namespace)
        program: Program = self._namespace["program"]
        return program


def make_program(
    schedule: Schedule,
    kernels: Mapping[Kernel, BuiltKernel],
    products: Mapping[Node, Product],
    device: torch.device,
    name: str,
) -> Program:
    facts, checks = current_facts(), dict[Symbol, Callable[[Values], bool]]()
    last_phase = LastPhase(device, is_native=all(kernel.is_native for kernel in kernels.values()))

    @functools.cache
    def profiled() -> Program:
        """A second version, written only under torch.profiler, which shows each kernel by its name."""
        with Facts(facts).open() if facts else contextlib.nullcontext():
            return _ProgramWriter(schedule, kernels, products, checks, last_phase, labelled=True).program(name)

    writer = _ProgramWriter(schedule, kernels, products, checks, last_phase, labelled=False)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        writer.divert(f"{writer.bind(torch.cuda.current_device)}() != {device.index}", functools.partial(_on, device))
    if schedule.calls:
        modes = (torch.is_grad_enabled, torch_private.is_any_autocast_enabled)
        writer.divert(" or ".join(f"{writer.bind(mode)}()" for mode in modes), _unobserved)
    owner, flag = torch_private.profiler_flag()
    writer.divert(f"{writer.bind(owner)}.{flag}", lambda _, inputs: profiled()(inputs))
    logger.info("compiled %s: %d kernels, %d library calls", name, len(kernels), len(schedule.calls))
    program = writer.program(name)
    late = [symbol for call in schedule.calls for symbol in bindings(call.node)]
    checks |= {symbol: checker(due) for symbol, due in due_at(late).items()}  # last, to have all the conditions
    return program


def _unobserved(program: Program, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Calls into torch must not be recorded by autograd or recast by autocast."""
    with torch.no_grad(), torch_private.without_autocast():
        return program(inputs)


def _on(device: torch.device, program: Program, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Triton launches on the current device, in that device's current stream."""
    with torch.cuda.device(device):
        return program(inputs)
