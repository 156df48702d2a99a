"""Analytical derivatives against central differences: whole Jacobians, or random projections of them."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tgrad.tools.gradcheck.numerics import Tolerance, flat, one_hot, one_hots, random_direction, shaped, size
from tgrad.tools.gradcheck.progress import Advance, progress
from tgrad.tools.gradcheck.subject import Subject

_LARGEST_JACOBIAN = 1 << 28
_BATCH_ELEMENTS = 1 << 16
_WORTH_BATCHING = 8
_PROJECTIONS = 2
_SCREEN = 1 / 30  # a projection only raises a suspicion, so it can be much stricter than the verdict on an element
_ROUNDING = 4 * torch.finfo(torch.float64).eps
_SHARE_OF_SMALL = 0.05
_TIMES_NOISE = 30
_MOST_ROUNDING = 0.05  # of the largest derivative. Differences that are coarser than this prove nothing


class Mismatch(NamedTuple):
    """The derivative of coordinate `row` of an output by coordinate `column` of the value `at`."""

    output: int
    row: int
    at: int
    column: int
    analytical: float
    numerical: float
    excess: float
    small: bool  # enough for rounding to be a possible cause
    extent: str = ""  # how many elements are wrong, if that is known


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
        pairs = zip(self.outputs, subject.eager(subject.values), strict=True)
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

    def tangents(self, at: int, tangent: Tensor, point: Sequence[Tensor] = (), *, zeros: bool = True) -> list[Tensor]:
        """Forward mode. The other variables get tangents of zero, or none."""
        values = list(point or self.subject.values)
        with forward_ad.dual_level():
            for place in self.subject.replaceable if zeros else [at]:
                given = tangent if place == at else torch.zeros_like(values[place])
                values[place] = forward_ad.make_dual(values[place].clone(), given)
            duals = [forward_ad.unpack_dual(y) for y in self.subject.eager(values)]
            return [torch.zeros_like(y) if t is None else t for y, t in duals]

    def push(self, at: int, direction: Tensor) -> list[Tensor]:
        """A combination of the Jacobian's columns, for each output."""
        return [flat(t) for t in self.tangents(at, shaped(direction, self.subject.values[at]))]

    def differences(self, at: int, direction: Tensor, step: float) -> list[Tensor]:
        """The same combination by central differences. A matrix of directions gives a row for each."""
        shift, batched = shaped(direction * step, self.subject.wide[at]), direction.ndim > 1
        after, before = (self.subject.exact(at, signed, batched=batched) for signed in (shift, -shift))
        pairs = zip(after, before, strict=True)
        return [flat(a - b).view(*direction.shape[:-1], -1 if a.numel() else 0) / (2 * step) for a, b in pairs]


def atol_for_small_derivatives(d: Derivatives) -> float:
    """Under the usual `atol` no derivative of a mean of a million terms could fail.

    So it is lowered to a share of an input's largest derivative, as far as the noise in the differences allows.
    """
    atol, generator = d.tolerance.atol, torch.Generator().manual_seed(2)
    pulled = [d.pull(k, random_direction(d.outputs[k], generator)) for k in d.checked]
    largest = {at: _largest(row[at] for row in pulled) for at in d.variables}
    if all(_SHARE_OF_SMALL * value >= atol for value in largest.values()):
        return atol
    noise, slopes = _ROUNDING * _largest(flat(d.outputs[k]) for k in d.checked) / d.eps, {}
    for at in d.variables:
        u = torch.nn.functional.normalize(random_direction(d.subject.values[at], generator), dim=0)
        short, long = (d.differences(at, u, step) for step in (d.eps, 10 * d.eps))
        slopes[at] = _largest(long[k] for k in d.checked)
        noise = max(noise, _largest(short[k] - long[k] for k in d.checked))
    floor = _TIMES_NOISE * noise
    wanted = [_SHARE_OF_SMALL * max(largest[at], slope) for at, slope in slopes.items() if slope > floor]
    return min(atol, max(floor, min(wanted, default=atol)))


def _largest(tensors: Iterable[Tensor]) -> float:
    return max((float(x.abs().nan_to_num(math.inf).max()) for x in tensors), default=0.0)


def compare_jacobians(d: Derivatives, *, forward: bool) -> Iterator[Mismatch]:
    """The worst element of each block that has a wrong one."""
    values = d.subject.values
    height, width = sum(size(d.outputs[k]) for k in d.checked), sum(size(values[at]) for at in d.variables)
    if height * width > _LARGEST_JACOBIAN:
        raise ValueError(f"the Jacobian of `{d.subject.name}` has {height} x {width} elements; pass fast_mode=True")
    with progress(d.subject.name, width + (width if forward else height)) as advance:
        by_rows = {} if forward else {k: _rows(d, k, advance) for k in d.checked}
        for at in d.subject.replaceable if forward else d.variables:
            numerical = _differences(d, at, advance)
            by_columns = _columns(values[at], functools.partial(d.push, at), advance) if forward else []
            for k in d.checked:
                expected = numerical[k]
                got = (by_columns[k] if forward else by_rows[k].pop(at)).to(expected.device)
                excess = d.tolerance.excess(got, expected)
                if excess.max() > 1:
                    i, j = divmod(int(excess.argmax()), excess.shape[1])
                    small = bool(d.tolerance.loose.excess(got, expected).max() <= 1)
                    count = f"{int((excess > 1).sum())} of {excess.numel()}"
                    yield Mismatch(
                        k, i, at, j, got[i, j].item(), expected[i, j].item(), excess[i, j].item(), small, count
                    )


def _basis(x: Tensor, others: Iterable[Tensor]) -> Iterator[Tensor]:
    """The unit vectors of `x`, in batches small enough to stay in cache along with `others`."""
    count, step = size(x), max(1, _BATCH_ELEMENTS // (size(x) + sum(map(size, others))))
    return (one_hots(x, range(start, min(start + step, count))) for start in range(0, count, step))


def _rows(d: Derivatives, output: int, advance: Advance) -> dict[int, Tensor]:
    """One call of the compiled backward for each."""
    y, zeros = d.outputs[output], [torch.zeros_like(d.subject.values[at]) for at in d.variables]
    blocks: dict[int, list[Tensor]] = {at: [] for at in d.variables}
    for batch in _basis(y, zeros):
        rows = [d.backward(output, cotangent) for cotangent in advance(shaped(batch, y))]
        for at, zero, found in zip(d.variables, zeros, zip(*rows, strict=True), strict=True):
            blocks[at].append(flat(torch.stack([zero if g is None else g.to_dense() for g in found])))
    return {at: torch.cat(parts).view(size(y), -1) for at, parts in blocks.items()}


def _columns(x: Tensor, column: Callable[[Tensor], list[Tensor]], advance: Advance) -> list[Tensor]:
    columns = [column(direction) for batch in _basis(x, ()) for direction in advance(batch)]
    return [torch.stack(parts, 1) for parts in zip(*columns, strict=True)]


def _differences(d: Derivatives, at: int, advance: Advance) -> list[Tensor]:
    """Many points at once under vmap, if that works for this function and agrees with a plain call."""
    x = d.subject.values[at]
    if d.subject.may_batch(at) and size(x) >= _WORTH_BATCHING:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            batches = []
            for batch in _basis(x, [*d.outputs, *(d.subject.values if d.subject.lifts else ())]):
                batches.append(d.differences(at, batch, d.eps))
                list(advance(range(len(batch))))
            blocks = [torch.cat(parts).T for parts in zip(*batches, strict=True)]
            u = torch.nn.functional.normalize(random_direction(x, d.generator), dim=0)
            pairs = zip(blocks, d.differences(at, u, d.eps), strict=True)
            if all(torch.allclose(block @ u.to(block.device), plain, 1e-5, 1e-7) for block, plain in pairs):
                return blocks
    return _columns(x, lambda direction: d.differences(at, direction, d.eps), advance)


def compare_projections(d: Derivatives, *, forward: bool) -> Iterator[Mismatch]:
    """Compares v'Ju for random v and u, and follows a difference down to the one element that is then judged."""
    with progress(d.subject.name, _PROJECTIONS * len(d.variables)) as advance:
        for _ in range(_PROJECTIONS):
            weights = {k: random_direction(d.outputs[k], d.generator) for k in d.checked}
            gradients = {} if forward else {k: d.pull(k, v) for k, v in weights.items()}
            for at in advance(d.subject.replaceable if forward else d.variables):
                u = random_direction(d.subject.values[at], d.generator)
                slopes = _slopes(d, at, u)
                for k, v in weights.items():
                    probe = _Projection(d, k, v, at, u, None if forward else gradients[k][at])
                    if probe.is_suspect(slopes[k]) and (mismatch := probe.worst_element()).excess > 1:
                        yield mismatch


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
        allowed = _SCREEN * (tolerance.atol + (tolerance.rtol + 10 * tolerance.noise) * float(terms.norm()))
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
        scale = torch.cat([line.to(numerical.device), numerical])
        rounding = min(rounding, _MOST_ROUNDING * float(scale.nan_to_num(0, 0, 0).abs().max()))
        tolerance = d.tolerance._replace(atol=d.tolerance.atol + rounding)
        got, expected = analytical.to(numerical.device), numerical[row]
        excess, beyond_rounding = (float(t.excess(got, expected, scale)) for t in (tolerance, tolerance.loose))
        return Mismatch(k, row, at, column, float(got), float(expected), excess, beyond_rounding <= 1)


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
