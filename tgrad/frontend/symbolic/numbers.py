"""The numbers that Python code and torch's C++ compute with in a symbolic run. Each holds a Size or a Real."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tgrad.frontend.schemas import map_instances
from tgrad.frontend.symbolic.batch_sizes import batch_sizes
from tgrad.ir import size
from tgrad.ir.conditions import current_facts, decide, known
from tgrad.ir.size import Real, Size, concrete, is_symbolic, map_numbers

_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def fixed(number: Any) -> Any:
    """Another thread may meet a stand-in in shared state. To it, that is the plain number."""
    return concrete(number) if current_facts() is None else size.fixed(number)


class _Node:
    """What torch asks of the node of a SymInt, a SymFloat or a SymBool."""

    def wrap_int(self, value: Any) -> NumberNode:
        batches = batch_sizes.get()
        return NumberNode(value if batches is None else batches.lifted(value))

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> TruthNode:
        return TruthNode(lambda: value, value)

    def is_int(self) -> bool:
        return False

    is_float = is_bool = is_nested_int = is_int

    def has_hint(self) -> bool:
        return True

    def is_constant(self) -> bool:
        raise NotImplementedError

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def clone(self) -> _Node:
        return self

    def str(self) -> Any:
        return repr(self)

    _graph_repr = str


class TruthNode(_Node):
    """A comparison, which is decided only if torch goes on to branch on it. `proved` is its outcome, if known."""

    def __init__(self, decided: Callable[[], bool], proved: bool | None) -> None:
        self._decided, self._proved = decided, proved

    def is_bool(self) -> bool:
        return True

    def is_constant(self) -> bool:
        return self._proved is not None

    def constant_bool(self) -> bool | None:
        return self._proved

    def bool_(self, *place: object) -> bool:
        return self._decided() if self._proved is None else self._proved

    guard_bool = guard_or_false = guard_or_true = guard_size_oblivious = expect_true = bool_

    def statically_known_true(self, *place: object) -> bool:
        return self._proved is True

    def sym_not(self) -> TruthNode:
        return TruthNode(lambda: not self.bool_(), None if self._proved is None else not self._proved)

    def sym_and(self, other: TruthNode) -> TruthNode:
        outcomes = {self._proved, other._proved}
        proved = False if False in outcomes else None if None in outcomes else True
        return TruthNode(lambda: self.bool_() and other.bool_(), proved)

    def sym_or(self, other: TruthNode) -> TruthNode:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    and_, or_ = sym_and, sym_or


class NumberNode(_Node):
    def __init__(self, number: Any) -> None:
        self.number = number

    def is_int(self) -> bool:
        return type(self.number) in (int, Size)

    def is_float(self) -> bool:
        return type(self.number) in (float, Real)

    def is_constant(self) -> bool:
        return not is_symbolic(self.number)

    def maybe_as_int(self) -> int | None:
        return self.number if type(self.number) is int else None

    constant_int = maybe_as_int

    def guard_int(self, *place: object) -> Any:
        batches = batch_sizes.get()
        return fixed(self.number) if batches is None else batches.take(self.number)

    int_ = guard_float = guard_int

    def bool_(self) -> bool:
        return bool(self.number)

    def __repr__(self) -> str:
        return repr(concrete(self.number))  # only ever part of an error's message

    def compared(self, relation: str, other: NumberNode) -> TruthNode:
        if relation == "!=":
            return self.compared("==", other).sym_not()
        a, b = self.number, other.number
        if current_facts() is None:
            a, b = concrete((a, b))
        if not (type(a) in (int, Size) and type(b) in (int, Size)):
            return TruthNode(lambda: decide(a, relation, b), None)
        is_false = known(a, _OPPOSITES[relation], b) if relation != "==" else known(a, "<", b) or known(a, ">", b)
        proved = False if is_false else True if known(a, relation, b) else None
        return TruthNode(lambda: size.deciding().compare(a, relation, b), proved)

    def _is_dense(self, sizes: list[NumberNode], strides: list[NumberNode], order: Any) -> TruthNode:
        step = 1
        for axis in order:
            if sizes[axis].number != 1 and not decide(strides[axis].number, "==", step):
                return self.wrap_bool(any(x.number == 0 for x in sizes))
            step *= sizes[axis].number
        return self.wrap_bool(True)

    def is_contiguous(self, sizes: list[NumberNode], strides: list[NumberNode]) -> TruthNode:
        return self._is_dense(sizes, strides, reversed(range(len(sizes))))

    def is_non_overlapping_and_dense(self, sizes: list[NumberNode], strides: list[NumberNode]) -> TruthNode:
        return self._is_dense(sizes, strides, sorted(range(len(sizes)), key=lambda at: concrete(strides[at].number)))

    def is_channels_last_contiguous_2d(self, sizes: list[NumberNode], strides: list[NumberNode]) -> TruthNode:
        return self._is_dense(sizes, strides, [1, *reversed(range(2, len(sizes))), 0])

    def is_channels_last_strides_2d(self, sizes: list[NumberNode], strides: list[NumberNode]) -> TruthNode:
        """Only the order of the strides matters to it."""
        shape, steps = concrete(([x.number for x in sizes], [x.number for x in strides]))
        reach = 0
        for axis in (1, *reversed(range(2, len(shape))), 0):
            if not (steps[1] and shape[axis]) or steps[axis] < reach or (axis == 0 and reach == steps[1]):
                return self.wrap_bool(False)
            reach = steps[axis] * shape[axis]
        return self.wrap_bool(True)

    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_3d = is_channels_last_strides_2d


def _as_float(x: Any) -> Any:
    return x if type(x) is Real else size.real("float", x)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "abs", "floordiv", "truediv")},
    **{"pow": operator.pow, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round},
}
_NODE_ARITHMETIC: dict[str, Any] = _ARITHMETIC | {
    **dict.fromkeys(["float_truediv", "int_truediv"], operator.truediv),
    **dict.fromkeys(["float_pow", "pow_by_natural"], operator.pow),
    **{"int_floordiv": operator.floordiv, "sym_max": max, "sym_min": min, "sym_float": _as_float},
    **{"sym_int": math.trunc, "pos": lambda x: x, "sym_sqrt": lambda x: size.real("sqrt", x)},
}


def _on_nodes(function: Callable[..., Any]) -> Callable[..., NumberNode]:
    return lambda *nodes: NumberNode(function(*(x.number if type(x) is NumberNode else x for x in nodes)))


for _name, _function in _NODE_ARITHMETIC.items():
    setattr(NumberNode, _name, _on_nodes(_function))
for _name, _relation in _RELATIONS.items():
    setattr(NumberNode, _name, lambda a, b, relation=_relation: a.compared(relation, b))


class _OutsideTheRun:
    """A `__torch_function__` that only other threads see. Torch's kernels would read a symbolic operand as NaN."""

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if current_facts() is not None:
            raise AttributeError("__torch_function__")
        return lambda func, types, args=(), kwargs=None: func(*at_present(args), **at_present(kwargs or {}))


class _Traced:
    """Behaves as the plain number does, where torch's own classes do not: a comparison gives a bool, for one."""

    node: Any
    __torch_function__ = _OutsideTheRun()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(fixed(self.node.number), name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = _UFUNCS.get(ufunc) if method == "__call__" and not options and _are_followed(operands) else None
        if name is None or (len(operands) > 1 and not any(isinstance(x, float) for x in operands)):
            return getattr(ufunc, method)(*_plain(operands), **options)
        return as_numpy(size.real(name, *_numbers(operands)))

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __hash__(self) -> int:
        return hash(fixed(self.node.number))


class TracedInt(_Traced, torch.SymInt):
    __class__ = property(lambda self: int)


class TracedFloat(_Traced, torch.SymFloat):
    __class__ = property(lambda self: float)


class _TracedNumpyFloat(TracedFloat):
    __class__ = property(lambda self: np.float64)


_UFUNCS: dict[np.ufunc, str] = {
    **{getattr(np, name): name for name in ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tanh")},
    **{np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.power: "pow"},
}
_TRACED: dict[type, Any] = {Size: TracedInt, Real: TracedFloat}
_NUMPY_FLOATS = (np.float64, _TracedNumpyFloat)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, TracedInt, TracedFloat, _TracedNumpyFloat)
_NUMBERS = (int, float, bool, np.float64, *_SYMBOLIC)


def is_traced(x: object) -> bool:
    return type(x) in _SYMBOLIC


def as_numpy(number: Any) -> Any:
    """As `traced`, for what would be a `numpy.float64`."""
    node: Any = NumberNode(number)
    return _TracedNumpyFloat(node) if is_symbolic(number) else np.float64(number)


def at_present(x: Any) -> Any:
    """With the plain number for each symbolic one. It adds no condition."""
    return map_instances(torch.SymInt | torch.SymFloat, lambda n: _like(n, concrete(n.node.number)), x)


def _like(stand_in: Any, value: Any) -> Any:
    return np.float64(value) if type(stand_in) is _TracedNumpyFloat else value


def _are_followed(operands: tuple[Any, ...]) -> bool:
    return current_facts() is not None and all(type(x) in _NUMBERS for x in operands)


def _numbers(operands: tuple[Any, ...]) -> list[Any]:
    return [float(x) if type(x) is np.float64 else untraced(x) for x in operands]


def applied(function: Callable[..., Any], plainly: Callable[..., Any], *operands: Any) -> Any:
    """`function` of the Sizes and Reals in the operands, or `plainly` of the operands if some are no numbers."""
    return traced(function(*_numbers(operands))) if _are_followed(operands) else plainly(*operands)


def traced(x: Any) -> Any:
    """With each Size and Real as a number for Python and torch."""
    return map_numbers(lambda number: _TRACED[type(number)](NumberNode(number)), x)


def untraced(x: Any) -> Any:
    """With a Size or a Real for each of torch's symbolic numbers. A torch.Size becomes a tuple."""
    return map_instances(torch.SymInt | torch.SymFloat | torch.SymBool, _number_of, x)


def _number_of(x: Any) -> Any:
    return x.node.bool_() if type(x) is torch.SymBool else x.node.number


def _operation(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in operands):
            return NotImplemented
        operands = operands[::-1] if reflected else operands
        if not _are_followed(operands):
            return function(*_plain(operands))
        number = function(*_numbers(operands))
        is_numpy = type(number) is Real and any(type(x) in _NUMPY_FLOATS for x in operands)
        return as_numpy(number) if is_numpy else traced(number)

    return method


def _plain(operands: tuple[Any, ...]) -> list[Any]:
    return [_like(x, fixed(x.node.number)) if is_traced(x) else x for x in operands]


def _comparison(name: str, relation: str) -> Callable[[Any, Any], Any]:
    def method(a: Any, b: Any) -> Any:
        if _are_followed((a, b)):
            left, right = _numbers((a, b))
            return decide(left, relation.replace("!", "="), right) is (relation != "!=")
        is_number = hasattr(type(b), "__float__") and not isinstance(b, torch.Tensor)
        return getattr(operator, name)(*_plain((a, b))) if is_number else NotImplemented

    return method


def _masked(a: Any, b: Any) -> Any:
    is_low_bits = type(a) is Size and type(b) is int and b >= 0 and not b & (b + 1)
    return a % (b + 1) if is_low_bits else fixed(a) & fixed(b)


_BITWISE: dict[str, Callable[[Any, Any], Any]] = {
    "and": _masked,
    "lshift": lambda a, b: a * (1 << fixed(b)),
    "rshift": lambda a, b: a // (1 << fixed(b)),
    "or": lambda a, b: fixed(a) | fixed(b),
    "xor": lambda a, b: fixed(a) ^ fixed(b),
}
for _name, _function in _BITWISE.items():
    setattr(TracedInt, f"__{_name}__", _operation(_function))
    setattr(TracedInt, f"__r{_name}__", _operation(_function, reflected=True))
for _name, _function in (_ARITHMETIC | {"divmod": divmod, "pos": _NODE_ARITHMETIC["pos"]}).items():
    setattr(_Traced, f"__{_name}__", _operation(_function))
for _name in ("add", "sub", "mul", "mod", "floordiv", "truediv", "pow", "divmod"):
    setattr(_Traced, f"__r{_name}__", _operation(getattr(operator, _name, divmod), reflected=True))
for _name, _relation in _RELATIONS.items():
    setattr(_Traced, f"__{_name}__", _comparison(_name, _relation))
for _name in ("int", "float", "repr", "str", "format", "invert"):
    setattr(_Traced, f"__{_name}__", lambda *x, name=f"__{_name}__": getattr(_plain(x)[0], name)(*_plain(x)[1:]))
setattr(TracedInt, "__index__", TracedInt.__int__)  # noqa: B010


class SizeWithProduct(tuple[Any, ...]):
    """Stands for a torch.Size, whose own `numel` would fix every symbol in it."""

    __slots__ = ()
    __class__ = property(lambda self: torch.Size)

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return SizeWithProduct(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return torch.Size(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + torch.Size(self)

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"
