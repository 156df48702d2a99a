"""What `tgrad.compare` returns, and the rule by which a tensor passes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tgrad.frontend.values import as_real
from tgrad.ir.printer import DTYPE_NAMES
from tgrad.tools.display import Displayed, counted, table, text
from tgrad.tools.widening import is_inexact, wide_dtype

if TYPE_CHECKING:
    from rich.console import RenderableType

Observed = Mapping[str, Tensor | None]
"""One run's outputs, gradients and changed inputs, by name. A gradient may be None."""

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TIMES_EAGERS_ERROR = 4
_GROSS = 0.1  # of a tensor's largest magnitude: an error that rounding alone seldom explains
_MANY = 8  # elements: too many for most of them to lie on a step
_LEAST_FILL = 5e3  # masks are made of -1e4, -1e9 or a dtype's lowest value


@dataclass
class Row:
    """One tensor. Each figure is a largest absolute difference, over the largest magnitude in the tensor."""

    name: str
    type: str
    difference: float = 0.0  # compiled from eager
    eager_error: float | None = None  # from float64; None if there is no such reference
    compiled_error: float | None = None
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def closer(self) -> str:
        """Which run is nearer to float64, if by more than a fifth."""
        eager, compiled = self.eager_error or 0, self.compiled_error or 0
        return "compiled" if compiled < 0.8 * eager else "eager" if eager < 0.8 * compiled else ""


def _type(x: Tensor | None) -> str:
    if x is None:
        return "None"
    layout = "" if x.layout == torch.strided else f" {x.layout}"
    return f"{DTYPE_NAMES.get(x.dtype, x.dtype)}{list(x.shape)}{layout}".replace("torch.", "")


def _gaps(a: Tensor, b: Tensor) -> Tensor:
    """Zero between two NaNs or equal infinities, and infinite if only one side is not finite."""
    a, b = (as_real(x).to(wide_dtype(as_real(x).dtype)) for x in (a, b))
    same = (a == b) | (a.isnan() & b.isnan())
    gaps = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    return (gaps if is_inexact(a) else gaps.clamp(min=1)).masked_fill(same, 0)


def _magnitudes(x: Tensor) -> Tensor:
    """Zero for a value that is not finite."""
    return as_real(x.to_dense()).double().abs().nan_to_num(0, 0)


def _largest_finite(x: Tensor) -> float:
    return float(_magnitudes(x).max()) if x.numel() else 0.0


def _scales(magnitudes: Tensor) -> Tensor:
    """The largest magnitude, for each element. A mask's huge fill value sets no scale for the other elements."""
    largest = magnitudes.max()
    is_fill = magnitudes >= 0.98 * largest
    rest = magnitudes.masked_fill(is_fill, 0).max()
    has_fill = largest >= _LEAST_FILL and 100 * rest < largest
    return torch.where(is_fill, largest, rest if has_fill else largest)


def _is_noise(exact: Tensor, scales: Tensor) -> bool:
    """Whether eager's values are only the rounding of a tensor that should be zero."""
    return _largest_finite(exact) < _GROSS * float(scales.max())


def _rounding(errors: Tensor, exact: Tensor, scales: Tensor) -> Tensor:
    """What eager's errors show that rounding can do to each element: as much as it does to any of that scale.

    A gross error, where float64 falls on the other side of a step, excuses that element alone.
    """
    errors = errors.nan_to_num(0, 0)
    shared = errors if _is_noise(exact, scales) else errors.masked_fill(errors > _GROSS * scales, 0)
    is_fill = scales > scales.min()
    return torch.where(is_fill, shared.max(), errors.clamp(min=shared[~is_fill].max()))


def _is_reference(exact: Tensor, eager: Tensor, scales: Tensor) -> bool:
    """False if float64 has computed another function, as code that tests a dtype or a stride can."""
    if eager.numel() < _MANY or not is_inexact(eager) or torch.finfo(eager.dtype).bits < 32:
        return True
    has_underflowed = float(scales.max()) < _GROSS * _largest_finite(exact) < 1
    is_gross = (_gaps(eager, exact) > _GROSS * scales)[scales == scales.min()]
    return _is_noise(exact, scales) or has_underflowed or 2 * int(is_gross.sum()) <= is_gross.numel()


def _row(name: str, eager: Tensor | None, compiled: Tensor | None, exact: Tensor | None, neighbours: float) -> Row:
    if _type(eager) != _type(compiled):
        return Row(name, _type(eager), torch.inf, problem=f"compiled gives {_type(compiled)}")
    row = Row(name, _type(eager))
    if eager is None or compiled is None or not eager.numel():
        return row
    eager, compiled = eager.to_dense(), compiled.to_dense()
    exact = exact.to_dense() if exact is not None and exact.shape == eager.shape else None
    scales, gaps = _scales(_magnitudes(eager)), _gaps(compiled, eager)
    scale, allowed = float(scales.max()) or 1.0, torch.zeros_like(gaps)
    row.difference = float(gaps.max()) / scale
    if is_inexact(eager):
        # A gradient that should be zero is left with the rounding of the terms that cancel in it.
        noise = 8 * min(torch.finfo(eager.dtype).eps, torch.finfo(torch.float32).eps) * neighbours
        allowed = _TOLERANCES.get(eager.dtype.to_real(), 0) * scales + noise
    if exact is not None and _is_reference(exact, eager, scales):
        eager_gaps, compiled_gaps = _gaps(eager, exact), _gaps(compiled, exact)
        row.eager_error, row.compiled_error = float(eager_gaps.max()) / scale, float(compiled_gaps.max()) / scale
        if is_inexact(eager):
            allowed += _TIMES_EAGERS_ERROR * _rounding(eager_gaps, exact, scales)
        gaps = torch.minimum(gaps, compiled_gaps)
    if wrong := int((gaps > allowed).sum()):
        worst = [int(at) for at in torch.unravel_index((gaps - allowed).argmax(), gaps.shape)][: eager.ndim]
        got, expected = compiled[tuple(worst)].item(), eager[tuple(worst)].item()
        row.problem = f"{wrong} of {gaps.numel()} values differ; at {worst}, {got:.7g} for eager's {expected:.7g}"
    return row


class Comparison(Displayed):
    """`ok` says whether every row passed. Print it for the table."""

    def __init__(self, name: str, eager: Observed, compiled: Observed, exact: Observed, notes: Sequence[str]) -> None:
        gradients = [x for key, x in eager.items() if key.startswith("gradient") and x is not None]
        largest = max(map(_largest_finite, gradients), default=0.0)
        self.name, self.notes = name, notes
        self.rows = [
            _row(key, eager.get(key), compiled.get(key), exact.get(key), largest * key.startswith("gradient"))
            for key in {**eager, **compiled}
        ]
        self.ok = all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def parts(self) -> Iterator[RenderableType]:
        def figures(row: Row) -> list[str]:
            numbers = (row.difference, row.eager_error, row.compiled_error)
            return ["-" if x is None else f"{x:.1e}" if x else "0" for x in numbers]

        failed = [row for row in self.rows if not row.ok]
        verdict = f"differs from eager in {counted(len(failed), 'tensor')}" if failed else "matches eager"
        yield text(f"Compiled `{self.name}` {verdict}", "bold red" if failed else "bold green")
        yield table(
            ["", "type", ">compiled\nvs eager", ">eager vs\nfloat64", ">compiled\nvs float64", "closer", ""],
            (
                [row.name, row.type, *figures(row), row.closer, text("ok", "green") if row.ok else text("FAIL", "red")]
                for row in self.rows
            ),
        )
        yield from (text(f"{row.name}: {row.problem}", "red") for row in failed)
        yield from (text(note, "dim") for note in self.notes)
