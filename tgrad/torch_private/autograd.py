"""Autograd's graph and engine, saved tensors, checkpoints and custom Functions."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.utils.hooks import RemovableHandle

from tgrad.torch_private.dispatch import is_view, outside_modes

_C: Any = torch._C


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


def roots_of_created_graph(frame: FrameType) -> list[torch.Tensor]:
    """The tensors that a frame is about to differentiate with `create_graph`, if it runs autograd's engine."""
    if frame.f_code is not RUNS_ENGINE or not frame.f_locals["args"][2]:
        return []
    return [x for x in frame.f_locals["t_outputs"] if isinstance(x, torch.Tensor)]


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


def can_repeat_attention(autograd_node: Any) -> bool:
    """Whether a node of fused attention drew nothing, and still holds its arguments itself."""
    return not autograd_node._saved_dropout_p and any(True for _ in saved_by(autograd_node))


def arguments_of_running_attention() -> tuple[Any, ...]:
    """The query, key, value, bias and scale of the running node, and the last diagonal that a causal one sees."""
    node = _C._current_autograd_node()
    q, k, v = node._saved_query, node._saved_key, node._saved_value
    bias = getattr(node, "_saved_attn_mask", getattr(node, "_saved_attn_bias", None))
    offset = k.shape[2] - q.shape[2] if node.name() == "ScaledDotProductFlashAttentionBackward0" else 0
    return q, k, v, bias, node._saved_scale, offset if node._saved_is_causal else None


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
