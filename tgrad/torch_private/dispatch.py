"""Modes, autocast, ops, tensors and modules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn.modules import _functions
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C


# Dispatch modes and function modes

without_torch_function = _C.DisableTorchFunction
no_torch_function: Any = _C._disabled_torch_function_impl
push_function_mode = _C._push_on_torch_function_stack
count_dispatch_modes, count_function_modes = _C._len_torch_dispatch_stack, _C._len_torch_function_stack


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports Dynamo, which takes seconds

    # Torch's own versions also keep flags that are shared by all threads, and that overlapping traces would leave set.
    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        remove_dispatch_mode(self)


def remove_dispatch_mode(mode: object) -> bool:
    """Takes `mode` out of the stack, from under any others. False if it is not there."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    if mode not in stack:
        return False
    *above, _ = [_python_dispatch._pop_mode() for _ in stack[stack.index(mode) :]]
    for other in reversed(above):
        _python_dispatch._push_mode(other)
    return True


def pop_function_mode(mode: object) -> bool:
    """Pops `mode` if it is the innermost one."""
    depth = count_function_modes()
    return bool(depth and _C._get_function_stack_at(depth - 1) is mode and _C._pop_torch_function_stack())


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    with without_torch_function(), _python_dispatch._disable_current_modes():
        yield


def python_kernels() -> contextlib.AbstractContextManager[Any]:
    """In it, the composite ops that torch has also written in Python run that version."""
    return torch._C._EnablePythonDispatcher()


@contextlib.contextmanager
def restoring_modes() -> Iterator[None]:
    """An interrupt can cut short a mode's `__enter__` or `__exit__`. This pops whatever that leaves behind."""
    dispatch_modes, function_modes = count_dispatch_modes(), count_function_modes()
    try:
        yield
    finally:
        while count_dispatch_modes() > dispatch_modes:
            _python_dispatch._pop_mode()
        while count_function_modes() > function_modes:
            _C._pop_torch_function_stack()


# Autocast

# One quick call for all device types: guards make it on every call.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
NOT_IN_ANY_AUTOCAST = frozenset({"mps", "maia", "mtia"})  # the device types that some release of it overlooks
without_autocast = _C._DisableAutocast


def autocast_devices() -> frozenset[str]:
    return frozenset(_C._autocast_supported_devices())


@contextlib.contextmanager
def without_autocast_cache() -> Iterator[None]:
    """No recorded op would have made a cached cast of a weight, and the tracing run must not leave any in the cache."""
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


# Ops


def calls_an_op(code: CodeType) -> bool:
    return code is torch._ops.OpOverload.__call__.__code__


def schema(op: Any) -> Any:
    return op._schema


def may_write(op: Any, position: int) -> bool:
    """Also true for the running statistics of BatchNorm, whose schema hides the write."""
    return bool(_C._SchemaInfo(op._schema).is_mutable(_C._SchemaArgument(_C._SchemaArgType.input, position)))


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether an op is only ever defined in terms of others."""
    name = op.name()
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(_C._dispatch_has_kernel(name) and has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA")))


def expand_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


# Tensors and generators

is_view = torch.Tensor._is_view
copy_all = torch._foreach_copy_
increment_versions = _C._increment_version
real_storage_id: Callable[[torch.Tensor], int] = _C._storage_id  # for a tensor that is not being traced
_has_storage = _C._has_storage


def storage_id(tensor: torch.Tensor) -> int:
    return int(_C._storage_id(getattr(tensor, "real_tensor", tensor)))  # one with symbolic sizes has none of its own


def has_bytes(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a storage with bytes behind it."""
    return bool(_has_storage(tensor) and not tensor._is_zerotensor())


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read a tensor's values at its address: it is not batched, lazy or of a subclass."""
    is_base_class = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    return is_base_class and _has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, value: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (value,))


def tensor_without_storage(subclass: Any, like: torch.Tensor, device: torch.device) -> Any:
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    return subclass._make_wrapper_subclass(subclass, like.shape, dtype=like.dtype, device=device, **layout)


SYM_IS_CONTIGUOUS = torch.ops.aten.sym_is_contiguous.default


def tensor_with_sizes(subclass: Any, like: torch.Tensor, shape: Any, strides: Any, offset: Any) -> Any:
    """Without storage. Its sizes may be symbolic."""
    options = {"strides": strides, "storage_offset": offset, "dtype": like.dtype, "device": like.device}
    tensor = subclass._make_wrapper_subclass(subclass, shape, **options)
    _C._set_conj(tensor, like.is_conj())
    _C._set_neg(tensor, like.is_neg())
    return tensor


def set_sizes(tensor: torch.Tensor, shape: Any, strides: Any, offset: Any) -> None:
    """Of a tensor without storage."""
    meta = _C.DispatchKeySet(_C.DispatchKey.Meta)
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        meta, tensor, tensor.untyped_storage(), offset, shape, strides
    )


def generator_id(generator: Any) -> int:
    return int(generator._cdata)


# Lazy conjugates, negations and zeros


_CONJUGATE, _NEGATIVE, _ZERO = map(_C._parse_dispatch_key, ("Conjugate", "Negative", "ZeroTensor"))


@contextlib.contextmanager
def resolving_lazy_views(enabled: bool) -> Iterator[None]:
    """Torch resolves conj and neg views and lazy zeros by copies made below autograd, which hide gradient flow."""
    with (
        _C._SetExcludeDispatchKeyGuard(_CONJUGATE, not enabled),
        _C._SetExcludeDispatchKeyGuard(_NEGATIVE, not enabled),
        _C._SetExcludeDispatchKeyGuard(_ZERO, not enabled),
    ):
        yield


def resolve_lazy_views_again() -> None:
    """Ends the effect of an enclosing `resolving_lazy_views(False)`."""
    for key in (_CONJUGATE, _NEGATIVE, _ZERO):
        _C._dispatch_tls_set_dispatch_key_excluded(key, False)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """Gives memory to the lazy zeros and negations that some of torch's derivatives produce."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) + tensor
    return tensor.resolve_neg()


# Modules and pytrees

tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def tensor_slots(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each parameter's and buffer's full name, with the table and the key under which it can be replaced."""
    for prefix, owner in module.named_modules():
        for table in (owner._parameters, owner._buffers):
            yield from ((f"{prefix}.{key}".lstrip("."), table, key) for key, x in table.items() if x is not None)


def member_tables(module: Any) -> tuple[dict[str, Any], ...]:
    """Where `Module.__getattr__` looks."""
    return module._parameters, module._buffers, module._modules


def has_submodules(module: torch.nn.Module) -> bool:
    return bool(module._modules)


def has_hooks_on_last_op(module: torch.nn.Module) -> bool:
    """The old `register_backward_hook` gives a hook the gradients of the op that made the module's output."""
    has_any = module._backward_hooks or torch.nn.modules.module._global_backward_hooks
    return bool(has_any and module._get_backward_hooks()[1])


MODULE_JUNCTION: Any = _functions.BackwardHookFunction  # an identity, whose node runs a module's backward hooks
COMPILED_CALL = "_compiled_call_impl"  # unless it is None, a module's call runs this attribute
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_call_impl = torch.nn.Module._call_impl
_call_names = tuple(COMPILED_CALL if name == "forward" else name for name in _call_impl.__code__.co_names)
call_with_hooks = FunctionType(_call_impl.__code__.replace(co_names=_call_names), _call_impl.__globals__)
"""Torch's own code for a module's call, except that it reads `COMPILED_CALL` where that reads `forward`."""


def has_usual_call(module: torch.nn.Module) -> bool:
    return getattr(module._call_impl, "__func__", None) is _call_impl


def is_pytree_node(kind: type) -> bool:
    return kind in _pytree.SUPPORTED_NODES


def flatten_one_level(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a container that is registered with torch's pytrees, and how to rebuild it."""
    entry = _pytree.SUPPORTED_NODES.get(type(value))
    if entry is None:
        return None
    children, context = entry.flatten_fn(value)
    return list(children), lambda items: entry.unflatten_fn(items, context)
