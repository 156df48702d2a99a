"""Other routes to the results of torch functions whose C++ would turn a symbolic number into a plain one.

A detour gives NotImplemented for a call that it does not cover. The plain run has shown that the arguments are valid.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from tgrad import torch_private
from tgrad.frontend.schemas import aten, map_instances, tensors_in
from tgrad.frontend.symbolic.numbers import at_present, is_traced, untraced
from tgrad.ir.size import same, symbols_in

_DETOURS: dict[Any, Callable[..., Any]] = {}


def _instead_of(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(detour: Callable[..., Any]) -> Callable[..., Any]:
        _DETOURS.update(dict.fromkeys(functions, detour))
        return detour

    return register


_signature = functools.cache(inspect.signature)


def detoured(func: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of a torch function."""
    if (route := _DETOURS.get(func)) is None:
        return func

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = route(*args, **kwargs) if _takes(route, args, kwargs) else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    return call


def _takes(route: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        _signature(route).bind(*args, **kwargs)
    except TypeError:  # another overload, or a rare option
        return False
    return True


def _has_symbols(*numbers: Any) -> bool:
    return bool(symbols_in(untraced(numbers)))


def _is_position(x: Any) -> bool:
    is_tensor = isinstance(x, torch.Tensor) and not x.ndim and x.dtype in (torch.int32, torch.int64)
    return is_tensor and not torch_private.in_transform()


def _with_numbers(item: Any) -> Any:
    if type(item) is slice:
        return slice(*map(_with_numbers, (item.start, item.stop, item.step)))
    return item.item() if _is_position(item) else item


def _axes_taken(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return int(not (item is None or item is ... or type(item) is bool))


def _selected(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, tuple[Any, ...]] | None:
    """`x` at the symbolic positions in an index, and the rest of that index."""
    items = list(index) if type(index) is tuple else [index]
    is_known = all(x is None or x is ... or isinstance(x, int | slice | torch.Tensor) for x in items)
    bounds = [n for item in items if type(item) is slice for n in (item.start, item.stop, item.step)]
    if not is_known or not (any(map(is_traced, items)) or any(map(_is_position, (*items, *bounds)))):
        return None
    items = list(map(_with_numbers, items))
    for at in reversed(range(len(items))):
        if is_traced(items[at]):
            is_from_end = any(item is ... for item in items[:at])
            axis = -sum(map(_axes_taken, items[at:])) if is_from_end else sum(map(_axes_taken, items[:at]))
            x = x.select(axis, items.pop(at))
    return x, tuple(items)


@_instead_of(torch.Tensor.__getitem__)
def _get_item(x: torch.Tensor, index: Any) -> Any:
    if (found := _selected(x, index)) is None:
        return NotImplemented
    view, rest = found
    return view[rest] if rest else view


@_instead_of(torch.Tensor.__setitem__)
def _set_item(x: torch.Tensor, index: Any, value: Any) -> Any:
    if (found := _selected(x, index)) is None and not is_traced(value):
        return NotImplemented
    view, rest = found or (x, index)
    view[... if found and not rest else rest] = (
        _tensor(value, dtype=x.dtype, device=x.device) if is_traced(value) else value
    )
    return None


@_instead_of(torch.tensor, torch.as_tensor, torch.asarray)
def _tensor(data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Any:
    leaves: list[Any] = []
    map_instances(int | float, leaves.append, data)
    if not _has_symbols(data):
        return NotImplemented
    with torch_private.outside_modes():
        like = torch.tensor(at_present(data), dtype=dtype, device="cpu")
    if like.numel() != len(leaves):
        return NotImplemented
    exact = [torch.float64 if isinstance(x, float) else torch.int64 for x in leaves]
    parts = [torch.full((), x, dtype=own, device=device).to(like.dtype) for x, own in zip(leaves, exact, strict=True)]
    whole = torch.stack(parts).view(like.shape).clone() if like.ndim else parts[0]
    return whole.requires_grad_(requires_grad)


@_instead_of(torch.Tensor.new_tensor)
def _new_tensor(x: torch.Tensor, data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Any:
    return _tensor(data, dtype or x.dtype, device or x.device, requires_grad)


@_instead_of(torch.linspace)
def _linspace(start: Any, end: Any, steps: int, dtype: Any = None, device: Any = None) -> Any:
    dtype, are_real = (
        dtype or torch.get_default_dtype(),
        isinstance(start, int | float) and isinstance(end, int | float),
    )
    if not (is_traced(steps) and are_real and dtype in (torch.float32, torch.float64) and steps > 1):
        return NotImplemented
    at, step = torch.arange(steps, dtype=torch.float64, device=device), (end - start) / (steps - 1)
    return torch.where(at < steps // 2, start + step * at, end - step * (steps - 1 - at)).to(dtype)


def _with_symbolic_matmul(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.13, matmul's C++ reads plain sizes, also where another op calls it. Its Python twin does not."""
    if not _has_symbols([x.shape for x in tensors_in((args, kwargs)) if not x.is_nested]):
        return NotImplemented
    with torch_private.python_kernels():
        return func(*args, **kwargs)


def _pair_indices(is_upper: bool, row: int, col: int, offset: int = 0, dtype: Any = None, device: Any = None) -> Any:
    if not (is_traced(row) and row == col and 0 <= (offset if is_upper else -offset) < row):
        return NotImplemented
    square, side = torch.ones(row, row, dtype=torch.bool, device=device), row - abs(offset)
    pairs = (square.triu(offset) if is_upper else square.tril(offset)).nonzero_static(size=side * (side + 1) // 2)
    return pairs.T.to(dtype or torch.int64).clone(memory_format=torch.contiguous_format)


def _upsampled(op: Any, x: torch.Tensor, sizes: Any, *rest: Any) -> Any:
    """As `interpolate` calls it: with sizes or with a list of scales, which comes last."""
    if not rest or not isinstance(scales := rest[-1], list | tuple | None) or (sizes is None) == (scales is None):
        return NotImplemented
    if len(rest) != 1 + any(argument.name == "align_corners" for argument in torch_private.schema(op).arguments):
        return NotImplemented
    if scales is not None:
        sizes = [
            n * int(scale) if float(scale).is_integer() else math.trunc(n * scale)
            for n, scale in zip(x.shape[2:], scales, strict=True)
        ]
    return op(x, sizes, *rest[:-1], *(scales or ()))


def _covers(x: torch.Tensor, rank: int, window: Any, padding: Any, dilation: Any = 1) -> bool:
    """Whether a pooling window is the whole of each axis, at any size."""
    windows = tuple(window) if isinstance(window, list | tuple) else (window,) * rank
    is_plain = padding in (0, (0,) * rank) and dilation in (1, (1,) * rank)
    return _has_symbols(windows) and is_plain and same(*untraced((windows, x.shape[-rank:])))


def _average_pool(rank: int, x: torch.Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Any:
    return x.mean(tuple(range(-rank, 0)), keepdim=True) if _covers(x, rank, kernel_size, padding) else NotImplemented


def _max_pool(
    rank: int, x: torch.Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    if _covers(x, rank, kernel_size, padding, dilation):
        return getattr(functional, f"adaptive_max_pool{rank}d")(x, 1)
    if rank == 1 and _has_symbols(x.shape) and not (x.requires_grad and torch.is_grad_enabled()):
        return torch.max_pool1d_with_indices(x, kernel_size, stride or [], padding, dilation, ceil_mode)[0]
    return NotImplemented


_DETOURS[torch.triu_indices] = functools.partial(_pair_indices, True)
_DETOURS[torch.tril_indices] = functools.partial(_pair_indices, False)
for _rank in (1, 2, 3):
    _DETOURS[getattr(functional, f"avg_pool{_rank}d")] = functools.partial(_average_pool, _rank)
    _DETOURS[getattr(torch, f"max_pool{_rank}d")] = functools.partial(_max_pool, _rank)
for _name, _function in torch_private.upsampling_functions().items():
    _DETOURS[_function] = functools.partial(_upsampled, getattr(aten, _name).default)
if torch.__version__ < "2.13":
    for _function in (
        *(torch.matmul, torch.linalg.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.__rmatmul__),
        *(functional.linear, functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    ):
        _DETOURS[_function] = functools.partial(_with_symbolic_matmul, _function)
