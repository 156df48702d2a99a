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
    return "None" if x is None else f"{DTYPE_NAMES.get(x.dtype, str(x.dtype).removeprefix('torch.'))}{list(x.shape)}"


def _gaps(a: Tensor, b: Tensor) -> Tensor:
    """Zero between two NaNs or equal infinities, and infinite if only one side is not finite."""
    a, b = (as_real(x).to(wide_dtype(as_real(x).dtype)) for x in (a, b))
    same = (a == b) | (a.isnan() & b.isnan())
    gaps = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    return (gaps if is_inexact(a) else gaps.clamp(min=1)).masked_fill(same, 0)


def _largest_finite(x: Tensor) -> float:
    return float(as_real(x).double().abs().nan_to_num(0, 0).max()) if x.numel() else 0.0


def _row(name: str, eager: Tensor | None, compiled: Tensor | None, exact: Tensor | None, neighbours: float) -> Row:
    if _type(eager) != _type(compiled):
        return Row(name, _type(eager), torch.inf, problem=f"compiled gives {_type(compiled)}")
    if eager is None or compiled is None or not eager.numel():
        return Row(name, _type(eager))
    exact = exact if exact is not None and exact.shape == eager.shape else None
    scale, gaps = _largest_finite(eager) or 1.0, _gaps(compiled, eager)
    row, allowed = Row(name, _type(eager), float(gaps.max()) / scale), 0.0
    if is_inexact(eager):
        # A gradient that should be zero is left with the rounding of the terms that cancel in it.
        noise = 8 * min(torch.finfo(eager.dtype).eps, torch.finfo(torch.float32).eps) * neighbours
        allowed = _TOLERANCES.get(eager.dtype.to_real(), 0) * _largest_finite(eager) + noise
    if exact is not None:
        eager_gaps, compiled_gaps = _gaps(eager, exact), _gaps(compiled, exact)
        row.eager_error, row.compiled_error = float(eager_gaps.max()) / scale, float(compiled_gaps.max()) / scale
        allowed += _TIMES_EAGERS_ERROR * _largest_finite(eager_gaps) * is_inexact(eager)
        gaps = torch.minimum(gaps, compiled_gaps)
    if wrong := int((gaps > allowed).sum()):
        worst = [int(at) for at in torch.unravel_index(gaps.argmax(), gaps.shape)][: eager.ndim]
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
