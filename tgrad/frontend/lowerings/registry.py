"""How a lowering is declared.

A lowering takes an ATen op's arguments, with nodes for tensors, and returns a node or a tuple of them. Each must have
eager's shape apart from axes of size 1, and is cast to eager's dtype. It returns NotImplemented to leave a call to the
library. The in-place and `out=` forms of an op use its lowering too. A first parameter named `site` gets the `Site`.

Sizes and numbers may be symbolic. A lowering computes shapes from its arguments, and states with `assume` whatever
eager checks of them and the IR's builders do not.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch

from tgrad import ir
from tgrad.frontend.schemas import Op, map_instances
from tgrad.frontend.values import Complex, Value, convert
from tgrad.ir import Node, Operand, Scalar, TensorType
from tgrad.ir.size import Real, Size, fixed, is_symbolic, real

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass
class Site:
    """One call of an op: the types of eager's results, and what a lowering may ask of the recorder."""

    results: Sequence[TensorType]  # at the sizes of this call alone
    random_key: Callable[[torch.device], Node]  # new int32 words, drawn afresh on each call of the program
    position: int = 0  # which view is wanted, of an op that returns several
    writes: dict[int, Node] = field(default_factory=dict)  # new values of arguments, by position
    from_cpu: Collection[Node] = ()  # arguments that eager had on the CPU, when the results are not

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    @property
    def device(self) -> torch.device:
        return self.results[0].device


Lowered: TypeAlias = "Node | Any"  # or NotImplemented, whose type is Any
Lowering = Callable[..., Any]
REAL: dict[Op, Lowering] = {}
COMPLEX: dict[Op, Lowering] = {}
"""Used when any argument or result is complex."""
ON_EMPTY: set[Op] = set()
"""The ops whose lowerings also make results with elements from arguments without any."""


def overloads(ops: Sequence[Op]) -> list[Op]:
    found = []
    for op in ops:
        is_packet = hasattr(op, "overloads")
        found += [getattr(op, name) for name in op.overloads()] if is_packet else [op]
    return found


def _with_site(function: Lowering) -> Lowering:
    if next(iter(inspect.signature(function).parameters), None) == "site":
        return function
    return lambda site, *args, **kwargs: function(*args, **kwargs)


def _register(table: dict[Op, Lowering], ops: Sequence[Op], lowering: Lowering) -> None:
    for op in overloads(ops):
        table[op] = lowering


def _on_each_part(lowering: Lowering) -> Lowering:
    def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
        if not site.dtype.is_complex:
            return NotImplemented
        args = map_instances(Node, lambda x: convert(x, site.dtype) if x.dtype.is_floating_point else x, args)
        types = [result._replace(dtype=result.dtype.to_real()) for result in site.results]
        re, im = (
            lowering(Site(types, site.random_key, site.position), *map_instances(Complex, part, args), **kwargs)
            for part in (lambda z: z.re, lambda z: z.im)
        )
        if re is NotImplemented:
            return re
        return Complex(re, im) if isinstance(re, Node) else [Complex(*parts) for parts in zip(re, im, strict=True)]

    return lower


def lowers(*ops: Op, linear: bool = False, on_empty: bool = False) -> Callable[[F], F]:
    """Arguments come as they are. A `linear` op lowers for complex tensors too, one part at a time."""

    def register(function: F) -> F:
        _register(REAL, ops, _with_site(function))
        ON_EMPTY.update(overloads(ops) if on_empty else ())
        if linear:
            _register(COMPLEX, ops, _on_each_part(_with_site(function)))
        return function

    return register


def lowers_complex(*ops: Op) -> Callable[[F], F]:
    def register(function: F) -> F:
        _register(COMPLEX, ops, _with_site(function))
        return function

    return register


def promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Eager's type promotion: a zero-dimensional tensor or a number counts only if it is of a higher category."""

    def category(dtype: torch.dtype) -> int:
        return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)

    numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    numbers[complex] = torch.promote_types(numbers[float], torch.complex64)
    numbers |= {Size: numbers[int], Real: numbers[float]}
    values = [x for x in operands if isinstance(x, Value)]
    tiers = (
        [x.dtype for x in values if x.ndim],
        [x.dtype for x in values if not x.ndim],
        [numbers[type(x)] for x in operands if type(x) in numbers],
    )
    dtype, *lesser = (functools.reduce(torch.promote_types, tier) for tier in tiers if tier)
    for other in lesser:
        if category(other) > category(dtype):
            keeps_width = other.is_complex and dtype.is_floating_point
            dtype = torch.promote_types(dtype, torch.complex64) if keeps_width else other
    return dtype


class Scalars(enum.Enum):
    """Which scalars eager rounds to a half dtype before it computes in float32.

    A number is a Python number, or a zero-dimensional CPU tensor among operands on a GPU.
    """

    TENSORS = enum.auto()  # tensors of any rank, and no Python number
    ALL = enum.auto()
    AS_IN_SUMS = enum.auto()  # all on a CPU; on a GPU, all but numbers
    AS_IN_PRODUCTS = enum.auto()  # on a CPU, all but a second operand of one element; on a GPU, all but numbers


def _is_rounded(scalars: Scalars, site: Site, x: Any, position: int) -> bool:
    if scalars is Scalars.TENSORS:
        return isinstance(x, Node)
    if scalars is Scalars.ALL:
        return True
    is_number = not isinstance(x, Node) or (not x.ndim and x in site.from_cpu)
    if site.device.type != "cpu":
        return not is_number
    return scalars is Scalars.AS_IN_SUMS or position != 1 or not (is_number or x.numel == 1)


def pointwise(*ops: Op, widen: bool = True, rounded: Scalars = Scalars.TENSORS) -> Callable[[F], F]:
    """Tensor arguments, and the first argument in any case, come as nodes of the dtype that eager computes in."""

    def register(function: F) -> F:
        lowering = _with_site(function)

        def lower(site: Site, *args: Any, **kwargs: Any) -> Any:
            dtype = promoted_dtype(args)
            if site.dtype.is_floating_point and not dtype.is_floating_point:
                dtype = site.dtype
            arithmetic = torch.float32 if widen and dtype in ir.HALVES else dtype

            def promoted(x: Any, position: int) -> Any:
                is_rounded = dtype in ir.HALVES and _is_rounded(rounded, site, x, position)
                if isinstance(x, Node):
                    return ir.cast(ir.cast(x, dtype) if is_rounded else x, arithmetic)
                is_number = isinstance(x, int | float | Size | Real)
                return rounded_to(x, dtype, arithmetic, site.device) if is_rounded and is_number else x

            first, *rest = (promoted(x, position) for position, x in enumerate(args))
            if not isinstance(first, Node):
                first = ir.full(first, (), arithmetic, site.device)
            options = {name: promoted(convertible(x, dtype), len(args)) for name, x in kwargs.items()}
            return lowering(site, first, *rest, **options)

        _register(REAL, ops, lower)
        return function

    return register


def assume(*checked: bool) -> None:
    """What eager has just checked. Evaluating it makes it a condition, since later calls run no such check."""
    if not all(checked):
        raise ValueError("eager accepted arguments that the lowering does not")


def is_whole(number: object) -> bool:
    return isinstance(number, int | Size)


def convertible(number: T, dtype: torch.dtype) -> T:
    """For a number that eager refuses to convert if it overflows `dtype`."""
    value: Any = number
    if not is_symbolic(value) or dtype in (torch.bool, torch.float64):
        return number
    if dtype.is_floating_point:
        fits = (is_whole(value) and dtype != torch.float16) or real("abs", value) <= torch.finfo(dtype).max
    else:
        fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    return number if fits else fixed(number)


def rounded_to(number: Scalar, dtype: torch.dtype, arithmetic: torch.dtype, device: torch.device) -> Operand:
    """The nearest value of `dtype`, for use in the dtype `arithmetic`. A symbolic number is rounded by the kernel."""
    if is_symbolic(number):
        return ir.cast(ir.full(number, (), dtype, device), arithmetic)
    return ir.representable(number, dtype)


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction names; all of them if it names none."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def at_least_1d(x: Node) -> Node:
    return ir.reshape(x, x.shape or (1,))


def along(line: Node, axis: int, ndim: int) -> Node:
    """The elements of `line` on one axis of `ndim`, ready to broadcast."""
    return ir.reshape(line, ir.resized((1,) * ndim, axis, line.numel))


def precise_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What eager computes in where it takes extra care: float64 on a CPU, and at least float32 elsewhere."""
    return torch.float64 if device.type == "cpu" else torch.promote_types(dtype, torch.float32)
