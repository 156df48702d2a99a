"""The sizes of a library call's results. No table says what they are: they are guessed, and the program checks them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.observed import Source
from tgrad.frontend.symbolic.profile import Symbols
from tgrad.ir import Shape, TensorType
from tgrad.ir.size import Size, Symbol, concrete


class Candidates:
    """The shapes and sizes among one call's arguments."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        self.shapes = [TensorType.of(x).shape for x in schemas.tensors_in(given)]
        lists = [tuple(x) for x in given if isinstance(x, list | tuple) and all(type(n) in (int, Size) for n in x)]
        self.numbers = [*(x for x in given if type(x) in (int, Size)), *(n for each in lists for n in each)]
        self.symbolic = [n for shape in self.shapes for n in shape if type(n) is Size]
        self._whole = [*self.shapes, *lists]

    def equal_to(self, value: int) -> list[int]:
        sizes = [*(n for shape in self.shapes for n in shape), *self.numbers]
        return list(dict.fromkeys(n for n in sizes if concrete(n) == value))

    def at_axis(self, rank: int, axis: int) -> int | None:
        """The size that the first operand has there, if it has this rank."""
        return self.shapes[0][axis] if self.shapes and len(self.shapes[0]) == rank else None

    def only(self, value: int) -> int:
        found = self.equal_to(value) if value > 1 else [value]
        if len(found) != 1:
            raise Unsupported("tgrad cannot tell which size one of its library calls returns")
        return found[0]

    def sure_shape(self, real: torch.Tensor) -> Shape:
        """For a backward pass, where a wrong guess would have no way out."""
        whole = list(dict.fromkeys(shape for shape in self._whole if concrete(shape) == real.shape))
        return whole[0] if len(whole) == 1 else tuple(map(self.only, real.shape))


def convolved_shape(op: schemas.Op, args: Sequence[Any]) -> Shape | None:
    """A guess would often be wrong here, since a strided window gives one size for several sizes of its input."""
    if op is not schemas.aten.convolution.default:
        return None
    x, weight, _, *window, is_transposed, output_padding, groups = args
    (batch, _, *sizes), (rows, columns, *kernel) = TensorType.of(x).shape, TensorType.of(weight).shape
    per_axis = (list(each) * (len(sizes) // len(each)) for each in (*window, output_padding))
    found = []
    for n, k, stride, padding, dilation, extra in zip(sizes, kernel, *per_axis, strict=True):
        reach = dilation * (k - 1) + 1 - 2 * padding
        found.append((n - 1) * stride + reach + extra if is_transposed else (n - reach) // stride + 1)
    return batch, columns * groups if is_transposed else rows, *found


def guessed_size(value: int, source: Source, candidates: Candidates, own: int | None, symbols: Symbols) -> int | Symbol:
    """An expression for one size of a result, or a new symbol for the call to bind. `own` is from `at_axis`."""
    is_changing = source in symbols.profile.changing and source not in symbols.profile.fixed
    if value < 2:
        return value
    if source.kind == "result":
        found = sorted(candidates.equal_to(value), key=lambda n: n is not own)
        if is_changing:  # as under vmap, which folds its batch into another axis
            found += [n * (value // concrete(n)) for n in candidates.symbolic if value % concrete(n) == 0]
        if symbolic := [n for n in found if type(n) is Size and symbols.agrees(n, source)]:
            return symbolic[0]
        # A strided window may give one size for two sizes of its input.
        is_changing |= type(own) is Size and not candidates.equal_to(value)
    if not is_changing:
        return value
    shared = symbols.shared(source)
    is_safe = shared is not None and (shared.is_late or source.kind == "result")
    return shared.number if shared and is_safe else symbols.new(source, value, least=2)
