"""Real coordinates for any tensor, and tolerances for each dtype."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from tgrad.frontend.values import as_real


def size(x: Tensor) -> int:
    """The number of real coordinates. In these, torch's complex gradient is the ordinary real one."""
    return x.numel() * (2 if x.is_complex() else 1)


def flat(x: Tensor) -> Tensor:
    return as_real(x.detach()).reshape(-1).double()


def shaped(coordinates: Tensor, like: Tensor) -> Tensor:
    """The inverse of `flat`, along the last axis."""
    shape = (*coordinates.shape[:-1], *like.shape)
    if like.is_complex():
        coordinates = torch.view_as_complex(coordinates.view(-1, 2))
    return coordinates.view(shape).to(like.dtype)


def one_hots(like: Tensor, indices: range) -> Tensor:
    """One row of coordinates for each index."""
    rows = torch.zeros(len(indices), size(like), dtype=torch.float64, device=like.device)
    rows.diagonal(indices.start).fill_(1)
    return rows


def one_hot(like: Tensor, index: int) -> Tensor:
    return one_hots(like, range(index, index + 1))[0]


def random_direction(like: Tensor, generator: torch.Generator) -> Tensor:
    """Of either sign and near 1 in size, so that no element is left out, and exact in every dtype."""
    steps = torch.randint(-64, 64, (size(like),), generator=generator, dtype=torch.int8, device="cpu").to(like.device)
    return torch.where(steps < 0, steps - 31, steps + 32).double() / 64


class Tolerance(NamedTuple):
    atol: float
    rtol: float
    noise: float  # times the largest derivative of this output by this input: a sum rounds as its largest term does
    slack: float  # the most that is put down to cancellation, once the same rules prove right in float64

    @property
    def loose(self) -> Tolerance:
        return Tolerance(self.atol + self.slack, self.rtol, self.noise + self.slack, 0)

    def excess(self, got: Tensor, expected: Tensor, scale: Tensor | None = None) -> Tensor:
        """Each error as a multiple of what is allowed; infinite where a value is not finite."""
        sizes, error = expected.abs(), (got - expected).abs()
        floor = self.atol + torch.finfo(torch.float64).tiny
        if self.noise:
            floor += self.noise * float((sizes if scale is None else scale.abs()).nan_to_num(0, 0).max())
        return error.div_(sizes.mul_(self.rtol).add_(floor)).nan_to_num_(torch.inf, torch.inf)

    def accepts(self, got: float, expected: float) -> bool:
        return abs(got - expected) <= self.atol + self.rtol * abs(expected) < torch.inf


TOLERANCES = {
    torch.bfloat16: Tolerance(1e-5, 5e-2, 3e-2, 1e-1),
    torch.float16: Tolerance(1e-5, 1e-2, 4e-3, 2e-2),
    torch.float32: Tolerance(1e-5, 1e-3, 1e-5, 1e-4),
    torch.float64: Tolerance(1e-5, 1e-3, 0, 0),
}


def check_tolerances(eps: float, **tolerances: float | None) -> None:
    """No error exceeds a tolerance that is NaN or infinite, and a negative one can turn a comparison round."""
    for name, value in {"eps": eps, **tolerances}.items():
        if value is None and name in ("atol", "rtol"):
            continue
        if not isinstance(value, SupportsFloat):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if not 0 <= float(value) < math.inf or (name == "eps" and not value):
            raise ValueError(f"{name} must be finite and {'positive' if name == 'eps' else 'at least 0'}, not {value}")


def tolerance_for(tensors: Iterable[Tensor], atol: float | None, rtol: float | None) -> Tolerance:
    """That of the coarsest dtype. With an `atol` of the caller's, nothing is added to it."""
    dtypes = {x.dtype.to_real() for x in tensors}
    usual = TOLERANCES[next((dtype for dtype in TOLERANCES if dtype in dtypes), torch.bfloat16)]
    rtol = usual.rtol if rtol is None else rtol
    return usual._replace(rtol=rtol) if atol is None else Tolerance(atol, rtol, 0, 0)
