"""A workload at one size and dtype: its step, how wrong a result may be, and the bytes it must move."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks.catalog import CATALOG


class WrongResult(Exception):
    """A contender's outputs or gradients are too far from those of float64 eager."""


def step(fn: Callable[..., Any], args: Sequence[Tensor], seeds: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Forward and backward: the outputs, then the gradients."""
    outputs = _as_tuple(fn(*args))
    return outputs + torch.autograd.grad(outputs, [arg for arg in args if arg.requires_grad], seeds)


def converted(tensors: Iterable[Tensor], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    return [change(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in tensors]


def full_size(workload: str, dtype: torch.dtype = torch.float32) -> tuple[Callable[..., object], list[Tensor]]:
    """The function and its arguments on the meta device, for planning without memory."""
    with torch.device("meta"):
        fn, args = CATALOG[workload](1)
    return fn, converted(args, lambda arg: arg.to(dtype) if arg.is_floating_point() else arg)


@dataclass
class Problem:
    fn: Callable[..., Any]
    args: list[Tensor]
    seeds: list[Tensor]  # the cotangents
    dtype: torch.dtype

    @classmethod
    def of(cls, workload: str, scale: int, device: str, dtype: torch.dtype) -> "Problem":
        torch.manual_seed(0)
        fn, args = CATALOG[workload](scale)
        args = converted(args, lambda arg: arg.to(device, dtype if arg.is_floating_point() else arg.dtype))
        # A loss is seeded with 1, as by `.backward()`. Draws are made on the CPU, to be the same on every device.
        outputs = _as_tuple(fn(*args))
        seeds = [torch.randn(out.shape).to(out) if out.ndim else torch.ones_like(out) for out in outputs]
        return cls(fn, args, seeds, dtype)

    def check(self, results: Sequence[Tensor]) -> float:
        """The worst relative error among a step's results. Raises if any is beyond its limit."""
        errors = self._errors(results)
        for position, (error, limit) in enumerate(zip(errors, self._limits, strict=True)):
            if not error <= limit:
                raise WrongResult(f"result {position} has relative error {error:.1e}, above {limit:.1e}")
        return max(errors)

    def least_bytes(self) -> int:
        """Forward reads the inputs and writes the outputs. Backward reads the cotangents, reads the inputs that
        the gradients depend on, and writes the gradients, equal ones only once.
        """
        gradients = self._gradients(self.args)

        def read_by_backward(arg: Tensor) -> bool:
            if not arg.is_floating_point():
                return True
            spoiled = torch.full_like(arg, math.nan, requires_grad=arg.requires_grad)
            try:
                others = self._gradients([spoiled if other is arg else other for other in self.args])
            except (IndexError, RuntimeError):  # an index is computed from it
                return True
            return not all(map(torch.equal, gradients, others))

        distinct = [new for i, new in enumerate(gradients) if not any(_equal(new, old) for old in gradients[:i])]
        forward = self.args + self.seeds
        backward = [*self.seeds, *filter(read_by_backward, self.args), *distinct]
        return sum(tensor.nbytes for tensor in forward + backward)

    def _gradients(self, args: list[Tensor]) -> tuple[Tensor, ...]:
        return step(self.fn, args, self.seeds)[len(self.seeds) :]

    @cached_property
    def _exact(self) -> list[Tensor]:
        results = step(self.fn, converted(self.args, _widened), converted(self.seeds, _widened))
        return [result.detach() for result in results]

    @cached_property
    def _limits(self) -> list[float]:
        if self.dtype == torch.float32:
            return [1e-3] * len(self._exact)
        # What 16 bits can reach depends on the function, so eager's own error sets the standard.
        return [3 * error + torch.finfo(self.dtype).eps for error in self._errors(step(self.fn, self.args, self.seeds))]

    def _errors(self, results: Sequence[Tensor]) -> list[float]:
        if [result.shape for result in results] != [exact.shape for exact in self._exact]:
            raise WrongResult("the results have the wrong shapes")
        return [
            ((_widened(result.detach()) - exact).norm() / exact.norm()).item()
            for result, exact in zip(results, self._exact, strict=True)
        ]


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def _widened(tensor: Tensor) -> Tensor:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if inexact else tensor
