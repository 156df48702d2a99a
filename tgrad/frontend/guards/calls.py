"""Which calls into C a trace can stand in for, and torch's global state."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from tgrad import torch_private

Getters = dict[str, Callable[[], object]]

# In every guard.
MODES: Getters = {
    "grad mode": torch.is_grad_enabled,
    "inference mode": torch.is_inference_mode_enabled,
    "the default dtype": torch.get_default_dtype,
    "deterministic mode": torch.are_deterministic_algorithms_enabled,
}
AUTOCAST_DEVICES = torch_private.autocast_devices()
_ACCELERATOR = torch.accelerator.current_accelerator()
# Autocast for a device that this build of torch lacks changes no op, so it matters only to code that asks about it.
USUAL_DEVICES = frozenset({"cpu", "cuda", _ACCELERATOR.type if _ACCELERATOR else "cpu"})
# In the guards of calls that use attention.
ATTENTION: Getters = {
    f"torch.backends.cuda.{name}()": getattr(torch.backends.cuda, name)
    for name in (
        "flash_sdp_enabled",
        "mem_efficient_sdp_enabled",
        "math_sdp_enabled",
        "cudnn_sdp_enabled",
        "fp16_bf16_reduction_math_sdp_allowed",
    )
}


def autocast_getters(devices: Iterable[str]) -> Getters:
    getters = (("autocast", torch.is_autocast_enabled), ("the autocast dtype", torch.get_autocast_dtype))
    devices = sorted(AUTOCAST_DEVICES.intersection(devices))
    return {f"{what} on {device}": functools.partial(get, device) for device in devices for what, get in getters}


SETTINGS = MODES | autocast_getters(AUTOCAST_DEVICES) | ATTENTION


class Effect(enum.Enum):
    PURE = enum.auto()
    IMPURE = enum.auto()
    LOOKUP = enum.auto()  # reads attributes that the code need not name
    ADDRESS = enum.auto()  # gives an object's address, or a number made from it
    GETTER = enum.auto()  # may read torch's global state
    AUTOCAST = enum.auto()
    ATTENTION = enum.auto()


# Packages whose C functions touch nothing but their arguments, bar those in _IMPURE.
_PURE_PACKAGES = re.compile(
    r"_?(builtins|math|cmath|operator|itertools|functools|collections|bisect|heapq|struct|string|re|sre|json|abc"
    r"|typing|types|weakref|warnings|contextvars|decimal|statistics|unicodedata|codecs|numpy|torch)"
)
_HARMLESS = re.compile(
    r"sys\.(_getframe\w*|exc_info|exception|intern)|posix\.fspath"
    r"|_thread\.(RLock\.\w+|\w+\.__(enter|exit)__)|torch\._C\._(functorch|dynamo)\..*"
)
_IMPURE = re.compile(
    r"builtins\.(print|input|open|breakpoint|__import__)|numpy\.(random\..*|.*\.(tofile|fromfile|dump))"
    r"|_?decimal\.(get|set)context|.*\.(cache_info|__subclasses__)"
    # Tensors' values, addresses and hooks: all out of the dispatcher's sight.
    r"|.*\.(tolist|numpy|(const_)?data_ptr|untyped_storage|_?to_dlpack|apply_|map2?_|share_memory_)#tensor"
    r"|.*\.(retain_grad|register_hook|register_prehook)(#tensor)?"
    r"|torch\..*\b(Generator|\w*Event\w*|\w*Stream\w*)\.\w+|torch\._C\._distributed\w+\.(?!rank|size).*"
    r"|torch\.(_C\.)?(_cuda_(?!get|is|has)|_accelerator_(?!get|is)|_to_dlpack|_swap_tensor_impl).*"
)
# Setters that are fine if the call puts the old value back. For those that outlive a `with`, the watcher checks.
_SCOPED_SETTERS = re.compile(r"_set_(\w*grad_enabled|default_dtype|multithreading_enabled|view_replay_enabled)")
_LOOKUPS = ("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "globals")


def is_pure_package(module: object) -> bool:
    return _PURE_PACKAGES.fullmatch(str(module).partition(".")[0]) is not None


def classify(function: Any) -> tuple[Effect, str]:
    """What calling a builtin function or method means for a trace, and the function's name for messages."""
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None)
    if module is not None or isinstance(owner, ModuleType):
        return _classify(module or getattr(owner, "__name__", ""), None, function.__name__)
    kind = owner if isinstance(owner, type) else getattr(function, "__objclass__", type(owner))
    return _classify(None, kind, function.__name__)


def impure_label(function: Any) -> str | None:
    """Its name for messages, if it is written in C and no trace can stand in for a call of it."""
    if type(function) not in (BuiltinFunctionType, MethodDescriptorType):
        return None
    effect, label = classify(function)
    return label if effect is Effect.IMPURE else None


@functools.lru_cache(maxsize=4096)
def _classify(module: str | None, kind: type | None, name: str) -> tuple[Effect, str]:
    if kind is not None:
        # A method belongs to the class that defines it in C, whichever subclass it is called on.
        bases = (*reversed(kind.__mro__), *reversed(type(kind).__mro__))
        kind = next((base for base in bases if name in vars(base)), kind)
        on_tensor = issubclass(torch.Tensor, kind) and kind is not object
        module = kind.__module__
        path = f"{module}.{kind.__name__}.{name}" + "#tensor" * on_tensor
        label = f"{'Tensor' if on_tensor else kind.__name__}.{name}"
    else:
        path = f"{module}.{name}"
        label = path.removeprefix("builtins.")

    if path in ("_thread.get_ident", "sys.getrecursionlimit"):
        return Effect.GETTER, label
    if _HARMLESS.fullmatch(path):
        return Effect.PURE, label
    if _IMPURE.fullmatch(path) or not is_pure_package(module):
        return Effect.IMPURE, label
    if label in ("id", "hash"):
        return Effect.ADDRESS, label
    if label in _LOOKUPS or name in ("__reduce_ex__", "__getstate__"):
        return Effect.LOOKUP, label
    if kind is not None or not path.startswith("torch."):
        return Effect.PURE, label
    if "autocast" in name:
        return Effect.AUTOCAST, label
    if "sdp" in name or "attention" in name or "transformer" in name:
        return Effect.ATTENTION, label
    if re.match(r"_?set_", name):
        return Effect.PURE if _SCOPED_SETTERS.fullmatch(name) else Effect.IMPURE, label
    return Effect.GETTER if re.match(r"_?(cuda_|accelerator_)?(get|is)", name) else Effect.PURE, label
