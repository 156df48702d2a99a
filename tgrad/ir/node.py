"""The one node type of the IR, and the record that declares a primitive."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from tgrad.ir.size import hint

Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = bool | int | float
Operand: TypeAlias = "Node | Scalar"


class Kind(enum.Enum):
    """What the passes need to know about a primitive."""

    INPUT = enum.auto()
    SOURCE = enum.auto()  # made from nothing: constants and iota
    ELEMENTWISE = enum.auto()
    MOVEMENT = enum.auto()  # every element is an element of an operand, or zero
    REDUCE = enum.auto()
    SCAN = enum.auto()
    SCATTER = enum.auto()
    CONTRACT = enum.auto()  # a matrix product inside a kernel
    OPAQUE = enum.auto()  # runs as a call into torch
    MARKER = enum.auto()  # steers differentiation and computes nothing


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation of the IR.

    `build(*inputs, *attrs)` is its type rule and applies local simplifications. `evaluate(node, *tensors)` is its
    reference meaning. `derivative(node, cotangent, needed)` gives one cotangent or None for each input.
    `attributes` names the fields of its nodes' `attrs`.
    """

    name: str
    kind: Kind
    build: Callable[..., Node]
    evaluate: Callable[..., Any]
    derivative: Callable[[Node, Any, Sequence[bool]], Sequence[Node | None]] | None = None
    attributes: str = ""

    @functools.cached_property
    def attrs_type(self) -> Any:
        return collections.namedtuple("attrs", self.attributes)

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name


PRIMITIVES: dict[str, Primitive] = {}


class NodeOrigin(NamedTuple):
    """The ATen op and the line of the user's code that a node came from."""

    op: str
    line: str
    checkpoint: int = 0  # the number of the one that the op ran in, if any
    backward: int = 0  # the same for a backward pass that the traced function runs itself


_origin: ContextVar[NodeOrigin | None] = ContextVar("origin", default=None)
_serials = itertools.count()
_serial_of, _is_tracked = operator.attrgetter("serial"), operator.attrgetter("tracked")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


class coming_from:
    """Nodes that are made within it get this origin. It is a class because that is quicker than a generator."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: NodeOrigin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _origin.set(self._origin)

    def __exit__(self, *exception: object) -> None:
        _origin.reset(self._token)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Node, Operand], Node]:
    if reflected:
        return lambda self, other: PRIMITIVES[name].build(other, self)
    return lambda self, other: PRIMITIVES[name].build(self, other)


class Node:
    """An immutable tensor value. Equal computations are one object, so `==` and hashing go by identity.

    `serial` grows with creation, which makes it a topological order. `tracked` says that a gradient can flow from
    here to an input.
    """

    __slots__ = ("__weakref__", "attrs", "device", "dtype", "inputs", "op", "origin", "serial", "shape", "tracked")

    def __init__(
        self,
        op: Primitive,
        inputs: tuple[Node, ...],
        attrs: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        tracked: bool,
    ) -> None:
        self.op, self.inputs = op, inputs
        self.attrs: Any = op.attrs_type(*attrs)
        self.shape, self.dtype, self.device, self.tracked = shape, dtype, device, tracked
        self.serial = next(_serials)
        self.origin = _origin.get()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """For weighing costs, so a hint where sizes are symbolic."""
        return math.prod(map(hint, self.shape)) * self.dtype.itemsize

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        if tuple(inputs) == self.inputs:
            return self
        with coming_from(self.origin):
            return self.op.build(*inputs, *self.attrs)

    def __repr__(self) -> str:
        return f"<{self.op.name} {str(self.dtype).removeprefix('torch.')}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a Node has no truth value; compare it with `is None`, or use where()")

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __neg__(self) -> Node:
        return PRIMITIVES["neg"].build(self)

    def __invert__(self) -> Node:
        return PRIMITIVES["not"].build(self)


def make(
    op: Primitive,
    inputs: Sequence[Node],
    attrs: tuple[Any, ...],
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    *,
    differentiable: bool = True,
) -> Node:
    """The node for this computation. The dtype and device default to the first input's."""
    dtype, device = dtype or inputs[0].dtype, device or inputs[0].device
    # 0.0 and -0.0 compare equal and NaN does not equal itself, so constants are told apart by their spelling.
    key = (op, tuple(map(_serial_of, inputs)), (repr(attrs[0]), attrs[1:]) if op.name == "const" else attrs)
    node = _interned.get(key)
    if node is None:
        tracked = differentiable and dtype.is_floating_point and any(map(_is_tracked, inputs))
        node = _interned[key] = Node(op, tuple(inputs), attrs, tuple(shape), dtype, device, tracked)
    return node
