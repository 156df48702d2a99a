"""The search of `locate`, for a function that has no graph: it checks each custom Function that eager applies."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from tgrad.frontend.guards import user_line
from tgrad.ir import NodeOrigin
from tgrad.tools.gradcheck.jacobians import Derivatives, Mismatch
from tgrad.tools.gradcheck.locate import Defect, one_sided
from tgrad.tools.gradcheck.numerics import one_hot, shaped
from tgrad.tools.widening import is_inexact


@dataclass
class _FunctionCall:
    context: Any
    line: str
    arguments: Sequence[Any]
    results: Any = ()

    def tensors(self) -> list[Any]:
        """What a backward hook's gradients, and then its cotangents, stand for."""
        results = self.results if isinstance(self.results, tuple) else (self.results,)
        return [*(x for x in self.arguments if isinstance(x, Tensor)), *results]


@contextlib.contextmanager
def _applications() -> Iterator[list[_FunctionCall]]:
    found: list[_FunctionCall] = []
    running: dict[FrameType, _FunctionCall] = {}

    def watch(frame: FrameType, event: str, returned: Any) -> None:
        if event == "return" and frame in running:
            running.pop(frame).results = returned
        elif event == "call" and frame.f_code.co_name in ("forward", "setup_context"):
            names, rest, _, local = inspect.getargvalues(frame)
            context, *given = [*(local[name] for name in names), *(local[rest] if rest else ())] or [None]
            if isinstance(context, FunctionCtx) and frame.f_code.co_name == "forward":
                running[frame] = _FunctionCall(context, user_line(frame.f_back), given)
                found.append(running[frame])
            elif isinstance(context, FunctionCtx):
                found.append(_FunctionCall(context, user_line(frame.f_back), *given))

    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(profiler)


def function_defects(d: Derivatives, mismatch: Mismatch) -> list[Defect]:
    """From the output back."""
    subject, at, runs = d.subject, mismatch.at, []
    step = d.eps * shaped(one_hot(subject.values[at], mismatch.column), subject.wide[at])
    for side in (-1, 0, 1):
        with _applications() as run:
            subject.exact(at, side * step)
        runs.append(run)
    with _applications() as applied:
        y = subject.eager(subject.values)[mismatch.output]
    if not y.requires_grad or any(len(run) != len(applied) for run in runs):
        return []
    defects = []

    def check(place: int, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]) -> None:
        weights = [*gradients, *(None if g is None else -g for g in cotangents)]
        values = zip(*(run[place].tensors() for run in runs), strict=True)
        terms = [(g, x) for g, x in zip(weights, values, strict=True) if g is not None and is_inexact(x[0])]
        name = type(applied[place].context).__name__.removesuffix("Backward")
        defects.append(Defect(NodeOrigin(f"{name}.apply", applied[place].line), "", *one_sided(terms, d.eps)))

    for place, application in enumerate(applied):
        application.context.register_hook(functools.partial(check, place))
    torch.autograd.grad(y, subject.values[at], shaped(one_hot(y, mismatch.row), y), allow_unused=True)
    return defects
