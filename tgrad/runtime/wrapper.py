"""Writes the straight-line Python that allocates a plan's buffers, launches its kernels and frees what is dead."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.ir import Node, TensorType
from tgrad.ir.calls import EXPECT, LIBRARY, MATMUL, matmul_function
from tgrad.kernels.kernel import Buffer, Kernel
from tgrad.kernels.renderer import Bind, Product, Statement
from tgrad.passes.plan import Call, Plan, View
from tgrad.runtime.interpreter import as_operand, conformed

logger = logging.getLogger("tgrad")

Program = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
"""Empties the list of inputs that it is given, so that each can be freed at its last use."""


def _buffers(step: Kernel | Call) -> list[Buffer]:
    if isinstance(step, Kernel):
        return step.buffers
    return [*(operand.buffer for operand in step.operands), *step.results.values()]


class Writer:
    def __init__(self, plan: Plan, products: Mapping[Node, Product] | None = None) -> None:
        self._products = products or {}
        self._plan, self.kept = plan, {view.buffer for view in plan.outputs}
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._bound: dict[int, str] = {}
        self._names: dict[Buffer, str] = {}
        self._layouts: dict[Buffer, View] = {}
        # A kernel sees only an address, so a buffer that is returned whole is allocated as it will be returned.
        self._returned = {view.buffer: view for view in plan.outputs[::-1] if _is_whole(view)}

    def bind(self, value: object) -> str:
        if id(value) not in self._bound:
            self._bound[id(value)] = name = f"_{len(self._bound)}"
            self.namespace[name] = value
        return self._bound[id(value)]

    def name_for(self, buffer: Buffer) -> str:
        return f"t{len(self._names)}"

    def define(self, buffer: Buffer, layout: View | None = None) -> str:
        self._names[buffer] = self.name_for(buffer)
        self._layouts[buffer] = layout or View(buffer, buffer.shape, buffer.strides, 0)
        return self._names[buffer]

    def tensor(self, buffer: Buffer) -> str:
        """Allocates the buffer if this is its first mention."""
        if buffer not in self._names:
            name = self.define(buffer, self._returned.get(buffer))
            _, shape, strides, _ = self._layouts[buffer]
            options = f"dtype={self.bind(buffer.dtype)}, device={self.bind(buffer.device)}"
            self.lines.append(f"{name} = {self.bind(torch.empty_strided)}({shape}, {strides}, {options})")
        return self._names[buffer]

    def view(self, view: View, *, returned: bool = False) -> str:
        name = self.tensor(view.buffer)
        if view == self._layouts[view.buffer]:
            return name
        offset = f", {name}.storage_offset() + {view.offset}" if view.offset else ""
        # Autograd forbids in-place changes to a view that a Function returns.
        return f"{name}.as_strided({view.shape}, {view.strides}{offset}){'.detach()' * returned}"

    def write(self, statements: Mapping[Kernel, Statement]) -> list[str]:
        """Adds the lines of every step, once the inputs are defined. Returns an expression for each output."""
        plan = self._plan
        last_use = {buffer: position for position, step in enumerate(plan.steps) for buffer in _buffers(step)}
        # A library's result may be memory that the library keeps.
        borrowed = {
            *plan.inputs,
            *(b for s in plan.steps if isinstance(s, Call) and s.node.op is LIBRARY for b in s.results.values()),
        }
        for position, step in enumerate(plan.steps):
            dead = [b for b in dict.fromkeys(_buffers(step)) if last_use[b] == position and b not in self.kept]
            if isinstance(step, Call):
                self.call(step, set(dead) - borrowed)
            else:
                self.lines.append(statements[step]([self.tensor(buffer) for buffer in step.buffers], self.bind))
            if dead and position + 1 < len(plan.steps):
                self.lines.append(f"del {', '.join(map(self.tensor, dead))}")
        # Autograd gives each output a history of its own, so no tensor object may be returned twice or be an input.
        outputs, taken = [], set(map(self.tensor, plan.inputs))
        for view in plan.outputs:
            text = self.view(view, returned=True)
            outputs.append(f"{text}.detach()" if text in taken else text)
            taken.add(text)
        return outputs

    def call(self, call: Call, spare: Collection[Buffer]) -> None:
        """`spare` are the program's own buffers that nothing reads after this call."""
        node, operands = call.node, [self.view(operand) for operand in call.operands]
        if node.op is MATMUL:
            product = self._product(node, operands, in_place=_can_accumulate(call, spare))
            self.lines.append(f"{self.define(call.results[0])} = {product}")
            return
        if node.op is LIBRARY:
            for at, (view, like) in enumerate(zip(call.operands, node.attrs[0].operands, strict=True)):
                if view.strides not in (like.strides, like.strides_for_copy):
                    operands[at] = f"{self.bind(as_operand)}({operands[at]}, {self.bind(like)})"
            value = f"{self.bind(node.attrs[0].function)}({', '.join(operands)})"
        else:
            value = f"[{self.bind(node.op.evaluate)}({', '.join([self.bind(node), *operands])})]"
        self.lines.append(value if node.op is EXPECT else f"results = {value}")
        for position, buffer in call.results.items():
            expected = self.bind(TensorType(buffer.shape, buffer.strides, buffer.dtype, buffer.device))
            self.lines.append(f"{self.define(buffer)} = {self.bind(conformed)}(results[{position}], {expected})")
        if node.op is not EXPECT:
            self.lines.append("del results")

    def _product(self, node: Node, operands: Sequence[str], *, in_place: bool) -> str:
        a, b, *bias = operands
        if node in self._products:
            return f"{self.bind(self._products[node])}({', '.join(operands)}, in_place={in_place})"
        if in_place:
            return f"{bias[0]}.{matmul_function(node).__name__}_({a}, {b})"
        return f"{self.bind(matmul_function(node))}({', '.join([*bias, a, b])})"


def _can_accumulate(call: Call, spare: Collection[Buffer]) -> bool:
    """Whether a product can be added into its bias, which saves a copy and a buffer."""
    a, b, *bias = call.operands
    result = call.results[0]
    fits = bool(bias) and bias[0][1:] == (result.shape, result.strides, 0) and _is_whole(bias[0])
    return fits and bias[0].buffer in spare and bias[0].buffer not in (a.buffer, b.buffer)


def _is_whole(view: View) -> bool:
    return view.offset == 0 and torch.Size(view.shape).numel() == view.buffer.span and 0 not in view.strides


def write_program(
    plan: Plan,
    statements: Mapping[Kernel, Statement],
    products: Mapping[Node, Product],
    name: str,
    labels: Mapping[Kernel, str],
) -> Program:
    """Under torch.profiler a second version runs, written only then, which shows each kernel by its label."""

    def labelled(kernel: Kernel, tensors: Sequence[str], bind: Bind) -> str:
        scope = f"{bind(torch.profiler.record_function)}({labels[kernel]!r})"
        return f"with {scope}:\n        {statements[kernel](tensors, bind)}"

    @functools.cache
    def profiled() -> Program:
        in_scopes = {kernel: functools.partial(labelled, kernel) for kernel in statements}
        named = {node: torch.profiler.record_function("tgrad_matmul")(own) for node, own in products.items()}
        return _defined(Writer(plan, named), plan, in_scopes, name)

    writer, (owner, flag) = Writer(plan, products), torch_private.profiler_flag()
    writer.lines.append(f"if {writer.bind(owner)}.{flag}: return {writer.bind(profiled)}()(inputs)")
    logger.info("compiled %s: %d kernels, %d library calls", name, len(statements), len(plan.steps) - len(statements))
    return _defined(writer, plan, statements, name)


def _defined(writer: Writer, plan: Plan, statements: Mapping[Kernel, Statement], name: str) -> Program:
    writer.lines += [f"[{', '.join(map(writer.define, plan.inputs))}] = inputs", "inputs.clear()"]
    outputs = writer.write(statements)
    source = "\n    ".join(["def program(inputs):", *writer.lines, f"return [{', '.join(outputs)}]"])
    logger.debug("%s runs as\n%s", name, source)
    exec(compile(source, f"<tgrad {name}>", "exec"), writer.namespace)
    program: Program = writer.namespace["program"]
    return program
