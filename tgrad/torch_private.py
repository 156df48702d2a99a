"""Every use of a private torch API, so that a new release breaks things in one place."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.nn.modules import _functions
from torch.utils import _python_dispatch, _pytree
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])


# Dispatch modes and function modes

without_torch_function = _C.DisableTorchFunction
no_torch_function: Any = _C._disabled_torch_function_impl
push_function_mode = _C._push_on_torch_function_stack
_dispatch_modes, _function_modes = _C._len_torch_dispatch_stack, _C._len_torch_function_stack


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
    depth = _function_modes()
    return bool(depth and _C._get_function_stack_at(depth - 1) is mode and _C._pop_torch_function_stack())


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    with without_torch_function(), _python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def restoring_modes() -> Iterator[None]:
    """An interrupt can land between a mode's push and its `with` block. This pops whatever that leaves behind."""
    dispatch_modes, function_modes = _dispatch_modes(), _function_modes()
    try:
        yield
    finally:
        while _dispatch_modes() > dispatch_modes:
            _python_dispatch._pop_mode()
        while _function_modes() > function_modes:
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


@contextlib.contextmanager
def resolving_lazy_views(enabled: bool) -> Iterator[None]:
    """Torch resolves conj and neg views and lazy zeros by copies made below autograd, which hide gradient flow."""
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Conjugate, not enabled),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Negative, not enabled),
        _C._SetExcludeDispatchKeyGuard(_C._parse_dispatch_key("ZeroTensor"), not enabled),
    ):
        yield


def resolve_lazy_views_again() -> None:
    """Ends the effect of an enclosing `resolving_lazy_views(False)`."""
    for key in ("Conjugate", "Negative", "ZeroTensor"):
        _C._dispatch_tls_set_dispatch_key_excluded(_C._parse_dispatch_key(key), False)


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


# Autograd's graph

next_autograd_sequence_number = _C._autograd._get_sequence_nr


def sequence_number(autograd_node: Any) -> int:
    """Grows with creation, except that a leaf's accumulator has the largest possible."""
    return int(autograd_node._sequence_nr())


class EngineCall(NamedTuple):
    roots: Sequence[Any]
    gradients: Sequence[Any]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]


RUNS_ENGINE = torch.autograd.graph._engine_run_backward.__code__


def accumulating_backward(frame: FrameType) -> EngineCall | None:
    """The arguments of a frame that is about to run autograd's engine for `backward()`."""
    if frame.f_code is not RUNS_ENGINE or not frame.f_locals["kwargs"].get("accumulate_grad"):
        return None
    return EngineCall(frame.f_locals["t_outputs"], *frame.f_locals["args"][:4])


is_whole_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # unless the pass has been given `inputs`
graph_task = _C._current_graph_task_id


def named_input_count() -> int:
    """Quickly, for a `backward` that the engine has called: how many inputs its pass names."""
    frame = sys._getframe(1).f_back
    if frame is not None and frame.f_code is RUNS_ENGINE:
        return len(args[3]) if len(args := frame.f_locals["args"]) > 3 else 0
    return len(named_inputs() or ())


def will_use_gradient(autograd_node: Any) -> bool:
    """Whether the running pass has any use for a gradient that is sent to this node."""
    try:
        return bool(_C._will_engine_execute_node(autograd_node))
    except RuntimeError:  # it refuses to say so of a leaf that `grad()` has named
        return True


def named_inputs() -> list[Any] | None:
    """The `inputs` of every `grad()` and `backward()` that is running, on any thread. None if none can be seen."""
    found, is_seen = [], False
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame is not None:
            if frame.f_code is RUNS_ENGINE:
                local = frame.f_locals
                found += local["kwargs"].get("inputs", ()) if len(local["args"]) < 4 else local["args"][3]
                is_seen = True
            frame = frame.f_back
    return found if is_seen else None


def will_run(autograd_node: Any) -> bool:
    return bool(_C._will_engine_execute_node(autograd_node))


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _call_hooks(hooks: dict[int, Any], gradient: torch.Tensor | None) -> torch.Tensor | None:
    for hook in list(hooks.values()) if gradient is not None else ():
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


def noticing_hooks(context_class: Any) -> None:
    """Nodes of this class get `has_hooks` once a hook is put on them or on one of their results.

    A result's hooks are not called with None, as they would be whenever only another result gets a gradient.
    """
    base = _C._FunctionBase

    def noticing(register: Callable[..., Any], context: Any, hook: Any) -> Any:
        context.has_hooks = True
        return register(context, hook)

    def register_table(context: Any, tensor: Any) -> None:
        hooks, context.has_hooks = tensor._backward_hooks, True
        tensor._backward_hooks = {0: functools.partial(_call_hooks, hooks)}
        try:
            base._register_hook_dict(context, tensor)
        finally:
            tensor._backward_hooks = hooks

    context_class.has_hooks, context_class._register_hook_dict = False, register_table
    context_class.register_hook = lambda context, hook: noticing(base.register_hook, context, hook)
    context_class.register_prehook = lambda context, hook: noticing(base.register_prehook, context, hook)


def ddp_bucket_sizes() -> tuple[int, ...]:
    """In bytes, inside the `forward` of a DistributedDataParallel. The last is that of all further buckets."""
    return _bucket_sizes(torch.nn.parallel.DistributedDataParallel._active_ddp_module)


def _bucket_sizes(ddp: Any) -> tuple[int, ...]:
    if ddp is None:
        return ()
    first = (_C._distributed_c10d._DEFAULT_FIRST_BUCKET_BYTES,) if ddp.bucket_bytes_cap_default else ()
    return tuple(getattr(ddp, "bucket_bytes_cap_list", None) or (*first, ddp.bucket_bytes_cap))


def history_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose gradient goes to `tensor`, and that holds neither its memory nor its version."""
    edge: torch.Tensor = _unsafe_view(tensor, tensor.shape)
    edge.data = torch.empty_strided(edge.shape, (0,) * edge.ndim, dtype=edge.dtype, device=edge.device)
    return edge


_unsafe_view = torch.ops.aten._unsafe_view.default


def inside_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def running_autograd_sequence_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def running_autograd_node_name() -> str | None:
    node = _C._current_autograd_node()
    return None if node is None else str(node.name())


def passes_gradient_on(autograd_node: Any, to: torch.Tensor) -> bool:
    """Whether a node hands the very tensor that it is given to an operand like `to`."""
    if autograd_node.name() not in ("AddBackward0", "AddBackward1", "CloneBackward0"):
        return False
    (result,) = autograd_node._input_metadata
    is_scaled = getattr(autograd_node, "_saved_alpha", 1) != 1
    return not is_scaled and tuple(result.shape) == to.shape and result.dtype == to.dtype


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
        return ()
    return *(tensor._backward_hooks or {}).values(), None, *(tensor._post_accumulate_grad_hooks or {}).values()


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


_UNHOOKED: dict[
    int, int
] = {}  # by a leaf's id: how many hooks the process had registered when it was seen to have none
_MOST_UNHOOKED = 1 << 16
_probes = 0


def has_accumulator_hooks(leaf: torch.Tensor) -> bool:
    """Whether its AccumulateGrad node has Python hooks. Only the handle of a new hook shows the others."""
    global _probes
    registered = RemovableHandle.next_id - _probes
    if _UNHOOKED.get(id(leaf)) == registered or not (leaf.requires_grad and leaf.is_leaf):
        return False
    with outside_modes():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    counts = []
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            _probes += 1
            counts.append(len(handle.hooks_dict_ref() or ()))
    if len(_UNHOOKED) >= _MOST_UNHOOKED:
        _UNHOOKED.clear()
    if max(counts) == 1:
        _UNHOOKED[id(leaf)] = registered
    return max(counts) > 1


# Saved tensors and checkpoints


def saves_its_result(tensor: torch.Tensor) -> bool:
    return any(hasattr(type(tensor.grad_fn), name) for name in ("_raw_saved_result", "_raw_saved_output"))


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(autograd_node: Any) -> Iterator[torch.Tensor]:
    """The tensors that a node holds for its backward pass, less those that it has freed or given to a hook."""
    for name in _saved_attributes(type(autograd_node)):  # type: ignore[arg-type]
        try:
            held = getattr(autograd_node, name)
        except RuntimeError:
            continue
        for saved in held if isinstance(held, tuple) else (held,):
            if saved is not None and isinstance(saved.data, torch.Tensor):
                yield saved.data


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[list[tuple[Any, Any]]]:
    popped = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        popped.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield popped
    finally:
        for hooks in reversed(popped):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def saved_tensor_hooks() -> list[tuple[Any, Any]]:
    """Each pair of pack and unpack hooks that is installed, the innermost first."""
    with without_saved_tensor_hooks() as hooks:
        return hooks


def running_backward() -> int:
    """A number for the backward pass that this thread is in, or 0."""
    return int(_C._current_graph_task_id()) + 1


DYNAMO = "torch._dynamo"


def detach_in_place(tensor: torch.Tensor) -> None:
    """Unlike `detach_`, it works on a view too."""
    if is_view(tensor):
        _C._swap_tensor_impl(tensor, tensor.detach())
    else:
        tensor.detach_()


def starts_checkpoint(hooks: Any) -> bool:
    """Whether these saved-tensor hooks are those of a non-reentrant checkpoint's first pass."""
    return isinstance(hooks, torch.utils.checkpoint._checkpoint_hook)


def stops_recomputation(error: Exception) -> bool:
    """Checkpointing raises this from a saved-tensor hook, once it has recomputed all that it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def only_holds_inputs(function: Any) -> bool:
    """Torch 2.11's checkpoint keeps its arguments in a Function through which no gradient ever flows."""
    return (function.__module__, function.__name__) == ("torch.utils.checkpoint", "_NoopSaveInputs")


# Custom Functions


def context_class(function: Any) -> type:
    """The type of a custom Function's `ctx`, which is also its outputs' `grad_fn`."""
    kind: type = function._backward_cls
    return kind


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python wrapper, whose work for torch.func costs as much as a small kernel."""
    set_backward(context_class(function), function.backward)
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def set_backward(context_class: Any, backward: Callable[..., Any]) -> None:
    """Has the engine call `backward(ctx, *cotangents)` for nodes of this class, with no wrapper between."""
    context_class.apply = backward


def release_saved_tensors(context: Any) -> None:
    """Lets a backward free each saved tensor at its last use, unless the graph is retained."""
    context.maybe_clear_saved_tensors()


# torch.func and vmap

in_transform = _C._are_functorch_transforms_active
_MAX_VMAP_LEVELS = 64


NO_DUAL_LEVEL = "forward_ad._current_level < 0"  # as an expression, for generated code
is_deterministic = _C._get_deterministic_algorithms  # without the public function's frame


def in_transform_or_dual_level() -> bool:
    return bool(in_transform() or forward_ad._current_level >= 0)


def upsampling_functions() -> dict[str, Callable[..., Any]]:
    """What `interpolate` calls, by the name of its op."""
    names = [name for name in dir(_C._nn) if name.lstrip("_").startswith("upsample_")]
    return {name: getattr(_C._nn, name) for name in names}


def vmap_sizes() -> list[Any]:
    """The batch size of each vmap that is running."""
    functorch = _C._functorch
    levels = [each for each in functorch.get_interpreter_stack() or () if each.key() == functorch.TransformType.Vmap]
    return [functorch.CVmapInterpreterPtr(level).batchSize() for level in levels]


def autograd_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """The vmap behind `is_grads_batched`, which unlike torch.vmap accepts any custom Function."""
    return torch._vmap_internals._vmap(function)


def map_over_batch(run: Run, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Calls `run` on each member of the innermost batch, of either of torch's vmaps. None if there is no batch."""
    level = innermost_transform() or autograd_vmap_over(tensors)
    if level is None or level.kind != "Vmap":
        return None
    is_batched, size = list(map(level.wraps, tensors)), level.batch_size

    def on_each(stacked: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        columns = (x.unbind() if own else [x] * size for x, own in zip(stacked, is_batched, strict=True))
        rows = [run(row) for row in zip(*columns, strict=True)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return level.below(on_each, tensors, itertools.repeat(True))


_functorch = _C._functorch
without_ended_transforms = _functorch.unwrap_if_dead
outside_transforms = pyfunctorch.temporarily_clear_interpreter_stack
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_only_transformed() -> bool:
    """Whether nothing but torch.func's transforms and forward-mode AD intercepts ops."""
    return in_transform_or_dual_level() and not (_dispatch_modes() or _function_modes() or has_saved_tensor_hooks())


def is_in_torch_func(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__package__") == "torch._functorch"


def unpack_dual(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Also for a batch of `autograd_vmap`, which has no tangent and no rule for the question."""
    return (tensor, None) if _functorch.is_legacy_batchedtensor(tensor) else forward_ad.unpack_dual(tensor)


def _is_dual(plain: torch.Tensor) -> bool:
    with _C._DisableFuncTorch():
        return unpack_dual(plain)[1] is not None


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor, and what each transform's wrapper holds, down to a plain tensor."""
    layers = [tensor]
    while _functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


class Layer(NamedTuple):
    """How one transform sees a tensor. Level 0 is plain autograd."""

    level: int
    is_batch: bool
    requires_grad: bool
    may_be_dual: bool


def wrapping_of(tensor: torch.Tensor) -> list[Layer]:
    """From the outermost wrapper to the plain tensor. Only a wrapper's own transform can ask whether it is dual."""
    layers, has_duals = [], in_dual_level()
    while (level := _functorch.maybe_get_level(tensor)) != -1:
        if level > 0:  # or its transform has ended
            is_batch = _functorch.is_batchedtensor(tensor)
            layers.append(Layer(level, is_batch, tensor.requires_grad, has_duals and not is_batch))
        tensor = _functorch.get_unwrapped(tensor)
    return [*layers, Layer(0, False, tensor.requires_grad, has_duals and _is_dual(tensor))]


def all_samples(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Outside transforms: a plain tensor with an axis for each vmap first, and the number of those."""
    *wrappers, plain = layers_of(tensor)
    whole, batches = plain.detach(), list(filter(_functorch.is_batchedtensor, reversed(wrappers)))
    for done, batch in enumerate(batches):
        whole = whole.movedim(done + _functorch.maybe_get_bdim(batch), done)
    return whole, len(batches)


def running_transforms() -> tuple[Any, ...]:
    """What kind each is, as far as that decides which ops are errors."""
    levels: Any = map(pyfunctorch.coerce_cinterpreter, _functorch.get_interpreter_stack() or ())
    return in_dual_level(), *(x.randomness() if x.key().name == "Vmap" else x.key() for x in levels)


def apply_at_one_level(function: Any, *args: Any) -> Any:
    """Records a SingleLevelFunction in the innermost transform's graph alone. Its `forward` has fwd-grad mode off."""
    with torch._functorch.utils.enable_single_level_autograd_function():
        return function.apply(*args)


class Transform:
    """A running transform. `kind` is "Vmap", "Grad", "Jvp" or "Functionalize"."""

    def __init__(self, interpreter: Any) -> None:
        self.interpreter, self.kind, self.level = interpreter, interpreter.key().name, interpreter.level()
        self.passes_tangents = _C._is_fwd_grad_enabled()
        if self.kind == "Vmap":
            self.batch_size, self.randomness = interpreter.batch_size(), interpreter.randomness()

    def wraps(self, tensor: torch.Tensor) -> bool:
        return bool(_functorch.maybe_get_level(tensor) == self.level)

    def below(self, run: Run, tensors: Sequence[torch.Tensor], is_batched: Iterable[bool] = ()) -> list[torch.Tensor]:
        """Calls `run` without this transform. For a vmap, batches come first, and `is_batched` is about the results."""
        level = self.level
        with forward_ad._set_fwd_grad_enabled(self.passes_tangents), self.interpreter.lower():
            if self.kind != "Vmap":
                found = run([_functorch._unwrap_for_grad(x, level) for x in tensors])
            else:
                pairs = [_functorch._unwrap_batched(x, level) for x in tensors]
                found = run([x.movedim(axis, 0) if axis else x for x, axis in pairs])
        if self.kind != "Vmap":
            return [_functorch._wrap_for_grad(y, level) for y in found]
        return [_functorch._add_batch_dim(y, 0, level) if own else y for y, own in zip(found, is_batched, strict=False)]


class _AutogradVmap(Transform):
    def __init__(self, level: int, size: int) -> None:
        self.kind, self.level, self.batch_size, self.randomness = "Vmap", level, size, "error"

    def wraps(self, tensor: torch.Tensor) -> bool:
        return bool(_older_batch_size(tensor, self.level))

    def below(self, run: Run, tensors: Sequence[torch.Tensor], is_batched: Iterable[bool] = ()) -> list[torch.Tensor]:
        level = self.level
        stacked = [torch._remove_batch_dim(x, level, self.batch_size, 0) if self.wraps(x) else x for x in tensors]
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))):
            found = run(stacked)
        return [torch._add_batch_dim(y, 0, level) if own else y for y, own in zip(found, is_batched, strict=False)]


def _older_batch_size(tensor: torch.Tensor, level: int) -> int:
    """That vmap does not tell its level or size, but removing a level that is not there gives the size asked for."""
    return len(torch._remove_batch_dim(tensor, level, 0, 0)) if _functorch.is_legacy_batchedtensor(tensor) else 0


def innermost_transform() -> Transform | None:
    return Transform(pyfunctorch.retrieve_current_functorch_interpreter()) if in_transform() else None


def autograd_vmap_over(tensors: Sequence[torch.Tensor]) -> Transform | None:
    """An `autograd_vmap` that some of these tensors are batches of."""
    batches = list(filter(_functorch.is_legacy_batchedtensor, tensors))
    for level in range(1, _MAX_VMAP_LEVELS if batches else 0):
        if size := max(_older_batch_size(x, level) for x in batches):
            return _AutogradVmap(level, size)
    return None


# Torch's other tracers. Nothing here imports Dynamo unless it is running.

TORCHSCRIPT_MODIFIER = "_torchscript_modifier"  # what `torch.jit.export` and `torch.jit.ignore` set on a function
_ENTER_DYNAMO = {"compile", "compile_wrapper", "is_dynamo_supported", "setup_compilation_env", "_set_compilation_env"}
_CALLS_HIGHER_ORDER_OP = torch._ops.HigherOrderOperator.__call__.__code__
_Module, _module_call = torch.nn.Module, _symbolic_trace._orig_module_call


def foreign_context() -> str | None:
    """What is intercepting torch's ops right now, if anything. Kernels would bypass it."""
    if in_transform():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if _dispatch_modes() or _function_modes():
        return "a torch dispatch mode, function mode or default device"
    # torch.fx replaces `Module.__call__` while it traces, which is quicker to test than its flag.
    if _Module.__call__ is not _module_call and _symbolic_trace.is_fx_symbolic_tracing():
        return "torch.fx"
    return "torch.jit.trace" if _C._is_tracing() else None


def is_capturing_program() -> bool:
    """Whether torch.fx, make_fx, torch.export or torch.jit.trace is recording."""
    return bool(_symbolic_trace.is_fx_symbolic_tracing() or torch.compiler.is_compiling() or _C._is_tracing())


def starts_another_tracer(code: CodeType) -> bool:
    """Whether this is the code of a higher-order op's call, or of what prepares or runs a function under Dynamo."""
    enters_dynamo = code.co_name in _ENTER_DYNAMO and code.co_filename.startswith(torch.__path__[0])
    return enters_dynamo or code is _CALLS_HIGHER_ORDER_OP


def skip_frames_in_dynamo(*members: object) -> None:
    """Dynamo compiles no frame of these functions and properties, nor of what they call. It may still inline them."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in members:
        for function in (member.fget, member.fset) if type(member) is property else (member,):
            if type(function) is FunctionType:
                frames.set_code_exec_strategy(function.__code__, skip)


def outside_dynamo(function: F) -> F:
    """Like `torch.compiler.disable`, without its import of Dynamo or its wrapper."""
    skip_frames_in_dynamo(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def dynamo_needs_one_graph() -> bool:
    """Whether a graph break would be an error, as in torch.export. Dynamo runs this while it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    translator = InstructionTranslator.current_tx()
    return bool(translator.one_graph or translator.export)


dynamo_needs_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


# The profiler


def profiler_flag() -> tuple[object, str]:
    """An object, and its attribute that is true while torch.profiler records. Reading that costs less than a call."""
    return torch.autograd.profiler, "_is_profiler_enabled"
