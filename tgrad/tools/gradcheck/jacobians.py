"""Analytical derivatives against central differences: whole Jacobians, or random projections of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tgrad.tools.gradcheck.numerics import Tolerance, flat, one_hot, random_direction, shaped, size
from tgrad.tools.gradcheck.progress import progress
from tgrad.tools.gradcheck.subject import Subject

_LARGEST_JACOBIAN = 1 << 28
_PROJECTIONS = 2
_SCREEN = 1 / 30  # a projection only raises a suspicion, so it can be much stricter than the verdict on an element
_ROUNDING = 4 * torch.finfo(torch.float64).eps


class Mismatch(NamedTuple):
    """The derivative of coordinate `row` of an output by coordinate `column` of the value `at`."""

    output: int
    row: int
    at: int
    column: int
    analytical: float
    numerical: float
    excess: float
    count: str = ""


class Derivatives:
    """A subject's derivatives at its point: by backward mode, by forward mode and by differences."""

    def __init__(self, subject: Subject, fn: Callable[..., Any], eps: float, tolerance: Tolerance) -> None:
        self.subject, self.eps, self.tolerance = subject, eps, tolerance
        named = subject.run(fn, subject.values)
        self.names, self.outputs = list(named), list(named.values())
        self.variables = subject.variables
        self.edges = self.fresh_edges()
        self.generator = torch.Generator().manual_seed(0)
        # As in torch, a function may return detached values, but not only those.
        pairs = zip(self.outputs, subject.eager(subject.values).values(), strict=True)
        flowing = [at for at, (a, b) in enumerate(pairs) if a.requires_grad or b.requires_grad or subject.lifts]
        self.checked = [at for at in flowing or range(len(named)) if self.outputs[at].numel()]

    def fresh_edges(self) -> list[GradientEdge]:
        """Where gradients arrive. A captured tensor gets a new edge whenever it is widened."""
        return [get_gradient_edge(self.subject.values[at]) for at in self.variables]

    def backward(self, output: int, cotangent: Tensor) -> Sequence[Tensor | None]:
        if not self.outputs[output].requires_grad:
            return [None] * len(self.edges)
        return torch.autograd.grad(self.outputs[output], self.edges, cotangent, retain_graph=True, allow_unused=True)

    def pull(self, output: int, weights: Tensor) -> dict[int, Tensor]:
        """A combination of the Jacobian's rows, for each variable."""
        found = zip(self.variables, self.backward(output, shaped(weights, self.outputs[output])), strict=True)
        return {at: flat(torch.zeros_like(self.subject.values[at]) if g is None else g.to_dense()) for at, g in found}

    def tangents(self, at: int, tangent: Tensor | None, *, zeros: bool = True) -> list[Tensor]:
        """Forward mode. The other variables get tangents of zero, or none."""
        values = list(self.subject.values)
        with forward_ad.dual_level():
            for place in self.variables:
                if (
                    given := tangent if place == at else torch.zeros_like(values[place]) if zeros else None
                ) is not None:
                    values[place] = forward_ad.make_dual(values[place].clone(), given)
            duals = [forward_ad.unpack_dual(y) for y in self.subject.eager(values).values()]
            return [torch.zeros_like(y) if t is None else t for y, t in duals]

    def push(self, at: int, direction: Tensor) -> list[Tensor]:
        """A combination of the Jacobian's columns, for each output."""
        return [flat(t) for t in self.tangents(at, shaped(direction, self.subject.values[at]))]

    def differences(self, at: int, direction: Tensor, step: float) -> list[Tensor]:
        shift = shaped(direction * step, self.subject.wide[at])
        pairs = zip(self.subject.exact(at, shift), self.subject.exact(at, -shift), strict=True)
        return [flat(after - before) / (2 * step) for after, before in pairs]


def compare_jacobians(d: Derivatives, *, forward: bool) -> Iterator[Mismatch]:
    """The worst element of each block that has a wrong one."""
    values = d.subject.values
    height, width = sum(size(d.outputs[k]) for k in d.checked), sum(size(values[at]) for at in d.variables)
    if height * width > _LARGEST_JACOBIAN:
        raise ValueError(f"the Jacobian of `{d.subject.name}` has {height} x {width} elements; pass fast_mode=True")
    with progress(d.subject.name, width if forward else height + width) as advance:
        rows: dict[int, list[dict[int, Tensor]]] = {}
        for k in () if forward else d.checked:
            rows[k] = [d.pull(k, one_hot(d.outputs[k], row)) for row in advance(size(d.outputs[k]))]
        for at in d.variables:
            differences, tangents = [], []
            for column in advance(size(values[at])):
                direction = one_hot(values[at], column)
                differences.append(d.differences(at, direction, d.eps))
                tangents.append(d.push(at, direction) if forward else [])
            for k in d.checked:
                numerical = torch.stack([column[k] for column in differences], 1)
                if forward:
                    analytical = torch.stack([column[k] for column in tangents], 1)
                else:
                    analytical = torch.stack([row.pop(at) for row in rows[k]]).to(numerical.device)
                excess = d.tolerance.excess(analytical, numerical)
                if wrong := int((excess > 1).sum()):
                    i, j = divmod(int(excess.argmax()), excess.shape[1])
                    got, expected, ratio = (float(x[i, j]) for x in (analytical, numerical, excess))
                    yield Mismatch(k, i, at, j, got, expected, ratio, f"{wrong} of {excess.numel()}")


def compare_projections(d: Derivatives, *, forward: bool) -> Iterator[Mismatch]:
    """Compares v'Ju for random v and u, and follows a difference down to the one element that is then judged."""
    with progress(d.subject.name, _PROJECTIONS * len(d.variables)) as advance:
        for _ in range(_PROJECTIONS):
            weights = {k: random_direction(d.outputs[k], d.generator) for k in d.checked}
            gradients = {} if forward else {k: d.pull(k, v) for k, v in weights.items()}
            for at in (d.variables[place] for place in advance(len(d.variables))):
                u = random_direction(d.subject.values[at], d.generator)
                slopes = _slopes(d, at, u)
                for k, v in weights.items():
                    probe = _Projection(d, k, v, at, u, None if forward else gradients[k][at])
                    if probe.is_suspect(slopes[k]) and (mismatch := probe.worst_element()).excess > 1:
                        yield mismatch
                        return


def _slopes(d: Derivatives, at: int, direction: Tensor) -> list[Tensor]:
    """The whole step is `eps` long, which makes it unlikely that any of a million elements crosses a kink."""
    return d.differences(at, direction, d.eps / float(direction.norm()))


class _Projection(NamedTuple):
    d: Derivatives
    output: int
    v: Tensor
    at: int
    u: Tensor
    gradient: Tensor | None  # v'J by backward mode; None to use forward mode

    def terms(self, u: Tensor, start: int, stop: int) -> Tensor:
        """Those of v'Ju, for a `u` that is zero outside the range."""
        if self.gradient is None:
            return self.v * self.d.push(self.at, u)[self.output]
        return self.gradient[start:stop] * u[start:stop]

    def is_suspect(self, slopes: Tensor) -> bool:
        terms, tolerance = self.terms(self.u, 0, len(self.u)), self.d.tolerance
        allowed = _SCREEN * (tolerance.atol + tolerance.rtol * float(terms.norm()))
        return not abs(float(terms.sum()) - float(self.v @ slopes)) <= allowed < math.inf

    def worst_element(self) -> Mismatch:
        d, k, at = self.d, self.output, self.at

        def error_in_columns(start: int, stop: int) -> float:
            u = _only(self.u, start, stop)
            return float(self.terms(u, start, stop).sum()) - float(self.v @ _slopes(d, at, u)[k])

        def error_in_rows(start: int, stop: int) -> float:
            analytical = d.pull(k, _only(self.v, start, stop))[at][column]
            return float(analytical) - float(self.v[start:stop] @ numerical[start:stop])

        column = _bisect(len(self.u), error_in_columns)
        direction = one_hot(d.subject.values[at], column)
        numerical = d.differences(at, direction, d.eps)[k]
        if self.gradient is None:
            line = d.push(at, direction)[k]
            row = int(d.tolerance.excess(line, numerical).argmax())
            analytical = line[row]
        else:
            row = _bisect(len(self.v), error_in_rows)
            line = d.pull(k, one_hot(d.outputs[k], row))[at]
            analytical = line[column]
        # A sum of a million terms is large, and its differences are no finer than its last bit.
        rounding = _ROUNDING * float(flat(d.outputs[k])[row].nan_to_num(0, 0, 0).abs()) / d.eps
        tolerance = d.tolerance._replace(atol=d.tolerance.atol + rounding)
        scale = torch.cat([line.to(numerical.device), numerical])
        excess = tolerance.excess(analytical.to(numerical.device), numerical[row], scale)
        return Mismatch(k, row, at, column, float(analytical), float(numerical[row]), float(excess))


def _only(x: Tensor, start: int, stop: int) -> Tensor:
    return torch.nn.functional.pad(x[start:stop], (start, len(x) - stop))


def _bisect(count: int, error: Callable[[int, int], float]) -> int:
    """The index reached by always keeping the half with the larger error."""
    start, stop = 0, count
    while stop - start > 1:
        middle = (start + stop) // 2
        left, right = abs(error(start, middle)), abs(error(middle, stop))
        start, stop = (start, middle) if math.isnan(left) or left >= right else (middle, stop)
    return start
