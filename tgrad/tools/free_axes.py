"""The `free=` of export and explain: which axes of the arguments may change, and which of them share a size."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tgrad.ir.printer import UniqueNames
from tgrad.tools.calling import Invocation, arguments_of, batch_guesses, state_of
from tgrad.tools.trees import map_leaves

Free: TypeAlias = str | Sequence[str] | Mapping[str, int | Sequence[int] | Mapping[int, str]]

RESERVED = ("device", "ctx", "torch", "triton", "tl", "math", "float", "abs", "round", "min")
"""Names that an exported file's `autograd.Function` uses, which no size or tensor there may take."""


class Place(NamedTuple):
    argument: str  # the expression for a tensor in the exported function
    axis: int

    def __str__(self) -> str:
        return f"{self.argument}.shape[{self.axis}]"


class FreeAxes(NamedTuple):
    tensors: Mapping[str, Tensor]  # the example's, by expression
    places: Mapping[str, Sequence[Place]]  # by the name of the size that they share

    @property
    def example(self) -> dict[str, int]:
        return {name: self.tensors[text].shape[axis] for name, ((text, axis), *_) in self.places.items()}

    def names_in(self, argument: str) -> dict[int, str]:
        return {axis: name for name, places in self.places.items() for text, axis in places if text == argument}

    def shape(self, argument: str, x: Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
        names = self.names_in(argument)
        return tuple(sizes[names[axis]] if axis in names else size for axis, size in enumerate(x.shape))

    def resized(self, call: Invocation, sizes: Mapping[str, int]) -> Invocation:
        """The example, repeated or cut along its free axes, so that its values stay valid."""

        def resized(text: str, x: Tensor) -> Tensor:
            values = x.detach()
            for axis, name in self.names_in(text).items():
                values = values.index_select(axis, torch.arange(sizes[name], device=x.device) % x.shape[axis])
            return values.requires_grad_(x.requires_grad)

        new = {id(x): resized(text, x) for text, x in self.tensors.items() if self.names_in(text)}
        return Invocation(call.fn, *map_leaves(lambda _, x: new.get(id(x), x), (call.args, call.kwargs)))


def choices(call: Invocation, free: Free | None) -> Iterator[FreeAxes]:
    """What `free` asks for. For None, each guess at the tensors whose leading dimension follows the first one's."""
    state = [id(x) for x in state_of(call.fn).values()]
    given = arguments_of(call).items()
    tensors = {text: x for text, x in given if isinstance(x, Tensor) and x.ndim and id(x) not in state}
    if isinstance(free, Mapping):
        yield _checked(FreeAxes(tensors, _places(tensors, free)))
        return
    free = [free] if isinstance(free, str) else free
    lengths = {text: len(x) for text, x in tensors.items() if free is None or text in free}
    if free is not None and (len(lengths) != len(set(free)) or len(set(lengths.values())) > 1):
        raise ValueError(f"`free` must name tensors of one length among {', '.join(tensors)}, not {free!r}")
    if not lengths:
        yield FreeAxes(tensors, {})
        return
    first = next(iter(lengths.values()))
    alike = [text for text, length in lengths.items() if length == first]
    for group in batch_guesses(alike, first) if free is None else [alike]:
        yield _checked(FreeAxes(tensors, {"n": [Place(text, 0) for text in group]}))


def _places(
    tensors: Mapping[str, Tensor], free: Mapping[str, int | Sequence[int] | Mapping[int, str]]
) -> dict[str, list[Place]]:
    """Axes without names share a size if they are equally long. Those of one tensor pair off in order instead."""
    groups: dict[str | tuple[int, int], list[Place]] = {}
    for text, axes in free.items():
        if text not in tensors:
            raise ValueError(f"`free` must name tensors among {', '.join(tensors)}, not {text!r}")
        x, seen, taken = tensors[text], collections.Counter[int](), set()
        if not isinstance(axes, int | Sequence | Mapping):
            raise ValueError(f"`free` must give axes for `{text}`, not {axes!r}")
        for given in [axes] if isinstance(axes, int) else axes:
            if type(given) is not int or not -x.ndim <= given < x.ndim or (axis := given % x.ndim) in taken:
                raise ValueError(f"`free` must give distinct axes of `{text}`, which has {x.ndim}, not {axes!r}")
            taken.add(axis)
            if isinstance(axes, Mapping) and not (isinstance(axes[given], str) and axes[given].isidentifier()):
                raise ValueError(f"the name of a free axis must be an identifier, not {axes[given]!r}")
            key = axes[given] if isinstance(axes, Mapping) else (x.shape[axis], seen[x.shape[axis]])
            seen[x.shape[axis]] += 1
            groups.setdefault(key, []).append(Place(text, axis))
    names, wishes = UniqueNames(), itertools.cycle("nmk")
    for name in RESERVED:
        names.new(name)
    given_names = {key: names.new(key) for key in groups if isinstance(key, str)}
    return {given_names[key] if isinstance(key, str) else names.new(next(wishes)): groups[key] for key in groups}


def _checked(axes: FreeAxes) -> FreeAxes:
    for name, places in axes.places.items():
        sizes = {place: axes.tensors[place.argument].shape[place.axis] for place in places}
        if len(set(sizes.values())) > 1:
            found = " and ".join(f"{place} is {size}" for place, size in sizes.items())
            raise ValueError(f"the axes named {name!r} must have one size, but {found}")
        if not sizes[places[0]]:
            raise ValueError(f"the example needs at least one row along a free axis, and {places[0]} is 0")
    return axes
