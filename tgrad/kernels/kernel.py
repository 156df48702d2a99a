"""What a kernel computes, free of tiling: stores of scalar expressions over a set of loop axes.

Arithmetic happens only in float32, float64, int32, int64 and (for logic) bool. Narrower dtypes appear only in loads,
constants, casts and `where`.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tgrad.ir import NodeOrigin, Scalar, Shape
from tgrad.ir.size import hint, is_symbolic
from tgrad.ir.strides import span
from tgrad.kernels.index import Axis, Index, Lookup, Quotient, Remainder, fit_32_bits


@dataclass(eq=False)
class Buffer:
    """A tensor in memory. Offsets count elements from its first one."""

    name: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def span(self) -> int:
        return span(self.shape, self.strides)

    @cached_property
    def elements(self) -> int:
        """A hint for the number of distinct elements. A broadcast buffer has fewer than its shape says."""
        elements = min(math.prod(map(hint, self.shape)), hint(self.span))
        return max(elements, 1) if is_symbolic(self.span) else elements


class Access(NamedTuple):
    buffer: Buffer
    offset: Index

    @property
    def elements(self) -> int:
        """At most this many distinct elements are touched, at the sizes that the code is tuned for."""
        return min(extent_hint(self.offset.axes), self.buffer.elements)

    @property
    def nbytes(self) -> int:
        return self.elements * self.buffer.dtype.itemsize


class Reduction(NamedTuple):
    kind: str  # a key of ir.reductions.COMBINERS
    axes: frozenset[Axis]


class Factors(NamedTuple):
    axes: frozenset[Axis]  # all that the matrix product spans, even if an operand is expanded along some
    is_exact: bool  # see ir/contractions.py


class Scan(NamedTuple):
    kind: str  # a key of ir.reductions.COMBINERS, or "linear"
    axis: Axis
    reverse: bool


class Row(NamedTuple):
    """Numbers the points of the inner axes from 0, in the order of the kernel's axes."""

    position: Index

    @property
    def axes(self) -> frozenset[Axis]:
        return self.position.axes


class Expr:
    """An interned scalar expression. `axes` are those that its value varies along.

    op        args            attr
    "const"   none            the value
    "number"  none            a Size in an integer dtype or a Real in a float one, which a launch takes as an argument
    "index"   none            an Index
    "load"    none or a mask  an Access. With a mask it may point outside its buffer, but only where the mask is
                              false, and there the value is never used.
    "reduce"  the operand     a Reduction. The operand need not vary along all the reduced axes.
    "product" two factors     Factors. Their product, in a dtype that may be wider. It is only ever summed, and that sum
                              is a matrix product.
    "scan"    the operand     a Scan, whose axis is the kernel's only inner one. A linear one has two operands, a and b,
                              and gives h = a * (the h before) + b.
    "row"     the operand     a Row. All the operand's values along the inner axes, which only a shuffle can use.
    "shuffle" a row           an Index: a position in that row. Where it lies outside, the value is never used.
    "require" value, holds    a message. The value, and an error wherever `holds` is false.
    others    the operands    None: the elementwise primitives of the IR, by name
    """

    __slots__ = ("__weakref__", "args", "attr", "axes", "children", "dtype", "op")

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: torch.dtype, attr: Any) -> None:
        self.op, self.args, self.dtype, self.attr = op, args, dtype, attr
        index = self.index
        self.children: tuple[Expr, ...] = args if index is None else (*args, *looked_up(index))
        own_axes = frozenset[Axis]() if index is None else index.axes
        self.axes: frozenset[Axis] = own_axes.union(*(x.axes for x in args))
        if op in ("reduce", "row"):
            self.axes -= attr.axes
        elif op == "scan":
            self.axes |= {attr.axis}
        elif op == "product":
            self.axes |= attr.axes

    @property
    def index(self) -> Index | None:
        """The offset of a load, the value of an index, or the position that a shuffle reads."""
        if self.op not in ("load", "index", "shuffle"):
            return None
        found: Index = self.attr.offset if self.op == "load" else self.attr
        return found


ALONG_ROWS = ("reduce", "scan", "row")
"""The ops that need their operand at other points than their own."""

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def expr(op: str, args: Sequence[Expr], dtype: torch.dtype, attr: Any = None) -> Expr:
    key = (op, tuple(map(id, args)), dtype, repr(attr) if op == "const" else attr)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr(op, tuple(args), dtype, attr)
    return found


def constant(value: Scalar, dtype: torch.dtype) -> Expr:
    if is_symbolic(value):
        return expr("number", (), dtype, value)
    return expr("const", (), dtype, float(value) if dtype.is_floating_point else value)


def looked_up(index: Index) -> list[Expr]:
    """The computed values that an indirect index, such as a gather's, depends on."""
    return [atom.value for atom in index.atoms() if isinstance(atom, Lookup)]


def extent(axes: Iterable[Axis]) -> int:
    """The number of points that the axes span."""
    return math.prod(axis.size for axis in axes)


def extent_hint(axes: Iterable[Axis]) -> int:
    return math.prod(axis.hint for axis in axes)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each expression once, after its children. The children of one for which `enter` is false are skipped."""
    done: dict[Expr, None] = {}
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for value in pending[-1]:
            if value in done:
                continue
            if (enter is None or enter(value)) and value.children:
                path.append(value)
                pending.append(iter(value.children))
                break
            done[value] = None
        else:
            pending.pop()
            if path:
                done[path.pop()] = None
    return list(done)


@dataclass(frozen=True)
class Store:
    """Writes `value` once for each point of `axes`. With `combine` it is a scatter: points may share an element."""

    target: Access
    value: Expr
    axes: frozenset[Axis]
    combine: str | None = None  # "sum" or "max"

    @property
    def roots(self) -> list[Expr]:
        return [self.value, *looked_up(self.target.offset)]

    def rewritten(self, axes: Mapping[Axis, Index], change: Callable[[Expr], Expr] | None = None) -> Store:
        """With axes replaced, and `change` applied to each expression from the leaves up."""
        new: dict[Expr, Expr] = {}

        def moved(group: frozenset[Axis]) -> frozenset[Axis]:
            return frozenset[Axis]().union(*(axes[axis].axes if axis in axes else {axis} for axis in group))

        def relocated(access: Access) -> Access:
            if access.offset.is_affine and access.offset.axes.isdisjoint(axes):
                return access
            return Access(access.buffer, access.offset.substitute(axes, new.__getitem__))

        for value in walk(self.roots):
            attr = value.attr
            if value.op == "load":
                attr = relocated(attr)
            elif value.op in ("index", "shuffle"):
                attr = attr.substitute(axes, new.__getitem__)
            elif value.op == "row":
                attr = Row(attr.position.substitute(axes))
            elif value.op in ("reduce", "product"):
                attr = attr._replace(axes=moved(attr.axes))
            elif value.op == "scan":
                (axis,) = moved(frozenset([attr.axis]))
                attr = attr._replace(axis=axis)
            built = expr(value.op, [new[x] for x in value.args], value.dtype, attr)
            new[value] = change(built) if change else built
        return Store(relocated(self.target), new[self.value], moved(self.axes), self.combine)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stores that run in one launch. None of them reads what another writes.

    A pointwise kernel may store into a buffer that it loads from, at the same offset. It loads first.

    `axes` go from the largest stride to the smallest. A store covers all of them, or all but those of a reduction.

    `inner` are the axes that one program or thread must see whole: those of a scan or a shuffle, or of a reduction
    whose result is used again along the same axes, as in softmax. They make up a row.

    Any other reduction can be split among programs or threads, each of which reduces only its own part. `parts` then
    maps each split axis to a new axis that numbers the parts.

    A blockwise kernel computes an implicit matrix, whose rows and columns are the axes in `matrix`. Its products each
    have a private axis, which is not among `axes`: the depth of one that makes the matrix, or the width of one that
    consumes it. See blockwise.py.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    inner: frozenset[Axis] = frozenset()
    origins: tuple[NodeOrigin, ...] = ()
    parts: Mapping[Axis, Axis] = field(default_factory=dict)
    matrix: tuple[Axis, Axis] | None = None

    @cached_property
    def values(self) -> list[Expr]:
        return walk(root for store in self.stores for root in store.roots)

    @cached_property
    def loads(self) -> list[Access]:
        return list(dict.fromkeys(value.attr for value in self.values if value.op == "load"))

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads, *(store.target for store in self.stores)]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those read, then those written."""
        return list(dict.fromkeys(access.buffer for access in self.accesses))

    @cached_property
    def private_axes(self) -> list[Axis]:
        found = (axis for value in self.values if value.op == "reduce" for axis in value.attr.axes | value.axes)
        return sorted({*found}.difference(self.axes), key=lambda axis: axis.size)

    @cached_property
    def reduced(self) -> list[frozenset[Axis]]:
        """The distinct sets of axes that are reduced over, or that a store leaves out."""
        left_out = [frozenset(self.axes) - store.axes for store in self.stores]
        over = [value.attr.axes for value in self.values if value.op == "reduce"]
        return [axes for axes in dict.fromkeys([*over, *left_out]) if axes]

    @cached_property
    def holds_rows(self) -> bool:
        """Whether a row is needed all at once, so that it cannot be taken a block at a time. Its size is fixed."""
        directions = {value.attr.reverse for value in self.values if value.op == "scan"}
        return len(directions) > 1 or any(value.op == "row" for value in self.values)

    def role(self, axis: Axis) -> tuple[bool, ...]:
        """Whether an axis is inner, and which reductions it is in. Axes of one role can be run as a single loop."""
        return tuple(axis in axes for axes in (self.inner, *self.reduced))

    def indices(self) -> Iterator[Index]:
        yield from (value.index for value in self.values if value.index is not None)
        yield from (value.attr.position for value in self.values if value.op == "row")
        yield from (store.target.offset for store in self.stores)

    @cached_property
    def _index_bounds(self) -> list[int]:
        """Every coordinate, offset and dividend at a point of the axes lies strictly between some of these."""
        divided = [a.operand for index in self.indices() for a in index.atoms() if isinstance(a, Quotient | Remainder)]
        bounds = (index.bounds for index in dict.fromkeys([*self.indices(), *divided]))
        return [extent(self.axes), *(bound for low, high in bounds for bound in (low - 1, high + 1))]

    def overflows(self, overrun: int) -> bool:
        """Whether offsets need 64 bits, in code that may count this far past the last one."""
        return not fit_32_bits(bound + sign * overrun for bound in self._index_bounds for sign in (1, -1))

    @property
    def needs_wide_offsets(self) -> bool:
        return self.overflows(0)

    @property
    def nbytes(self) -> int:
        """A hint for the bytes read plus the bytes written, counting each element once."""
        total = 0
        for accesses in (self.loads, [store.target for store in self.stores]):
            touched: dict[Buffer, int] = {}
            for access in accesses:
                touched[access.buffer] = touched.get(access.buffer, 0) + access.elements
            total += sum(min(count, buffer.elements) * buffer.dtype.itemsize for buffer, count in touched.items())
        return total

    def with_stores(self, stores: Iterable[Store], **changes: Any) -> Kernel:
        return replace(self, stores=tuple(stores), **changes)


def side_by_side(kernels: Sequence[Kernel]) -> Kernel:
    """What a batch of independent kernels reads and writes. Each keeps its own axes, so this is never tiled."""
    origins = dict.fromkeys(origin for kernel in kernels for origin in kernel.origins)
    return Kernel((), tuple(store for kernel in kernels for store in kernel.stores), origins=tuple(origins))
