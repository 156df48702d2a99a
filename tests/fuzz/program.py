"""A program under test: lines of Python, the tensors that they take, and how they are to be compiled."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from tgrad.ir.strides import span

NAMESPACE = {"torch": torch, "F": torch.nn.functional}


class Input(NamedTuple):
    """`values` is "normal", "whole" (with ties and zeros), "special" (NaN and infinities), or the bound of an index."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    strides: tuple[int, ...] | None = None
    offset: int = 0
    grad: bool = False
    values: str | int = "normal"

    def __repr__(self):
        changed = (
            f", {name}={getattr(self, name)!r}" for name, x in self._field_defaults.items() if getattr(self, name) != x
        )
        return f"Input({self.shape}{''.join(changed)})"

    def tensor(self, seed, device="cpu"):
        generator = torch.Generator().manual_seed(seed)
        strides = self.strides or torch.empty(self.shape, device="meta").stride()
        size = (self.offset + span(self.shape, strides),)
        if isinstance(self.values, int):
            memory = torch.randint(self.values, size, generator=generator)
        elif self.values == "whole" or not self.dtype.is_floating_point:
            memory = torch.randint(*((2,) if self.dtype == torch.bool else (-3, 5)), size, generator=generator)
        else:
            memory = torch.randn(size, dtype=torch.float64, generator=generator)
        if self.values == "special" and len(memory):
            for value in (math.nan, math.inf, -math.inf, -math.inf, 0.0):
                if torch.rand((), generator=generator) < 0.6:
                    memory[torch.randint(len(memory), (), generator=generator)] = value
        view = memory.to(self.dtype).to(device).as_strided(self.shape, strides, self.offset)
        return view.detach().requires_grad_(self.grad)


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Input | int | float]
    lines: list[str]
    outputs: list[str]
    order: int = 1  # of the highest gradient that is compared
    settings: dict[str, int] = field(default_factory=dict)  # see backends.py
    seed: int = 0
    later: list[dict[str, Input | int | float]] = field(default_factory=list)  # what each further call changes

    def calls(self):
        """A program of one call for each of its calls."""
        return [
            replace(self, inputs={name: changed.get(name, x) for name, x in self.inputs.items()}, later=[])
            for changed in ({}, *self.later)
        ]

    def function(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        namespace = dict(NAMESPACE)
        exec(compile("\n    ".join([f"def f({', '.join(self.inputs)}):", *body]), "fuzzed.py", "exec"), namespace)
        return namespace["f"]

    def arguments(self, device="cpu", draw=0):
        """The same values for the same `draw`, whatever other inputs there are."""
        return [
            x.tensor(self.seed + 1000 * draw + sum(name.encode()) * len(name), device) if isinstance(x, Input) else x
            for name, x in self.inputs.items()
        ]

    def script(self, backend, device):
        """Python that repeats the comparison, when run from the repository's root."""
        return "\n".join(
            [
                "import torch",
                "from tests.fuzz import Input, Program, check",
                "program = Program(",
                f"    {self.inputs},",
                "    [",
                *(f"        {line!r}," for line in self.lines),
                "    ],",
                f"    {self.outputs}, order={self.order}, settings={self.settings}, seed={self.seed},",
                "    later=[",
                *(
                    f"        { {name: x for name, x in changed.items() if name in self.inputs} },"
                    for changed in self.later
                ),
                "    ],",
                ")",
                f"check(program, {backend!r}, {device!r})",
            ]
        )
