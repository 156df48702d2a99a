"""torch.func, forward-mode AD and the vmap of batched gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

from tgrad.torch_private.autograd import has_saved_tensor_hooks
from tgrad.torch_private.dispatch import count_dispatch_modes, count_function_modes

_C: Any = torch._C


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
    return in_transform_or_dual_level() and not (
        count_dispatch_modes() or count_function_modes() or has_saved_tensor_hooks()
    )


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
