"""Torch's other tracers and its profiler. Nothing here imports Dynamo unless it is running."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace

from tgrad.torch_private.dispatch import count_dispatch_modes, count_function_modes
from tgrad.torch_private.transforms import in_transform

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])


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
    if count_dispatch_modes() or count_function_modes():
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


def looks_up_for_dynamo(frame: FrameType | None) -> bool:
    """In torch 2.13, Dynamo finds an object's attributes through its `__class__`, where Python uses its type."""
    return frame is not None and frame.f_globals.get("__name__") == "torch._dynamo.variables.user_defined"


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
