"""The functions of torch and of the standard library that the watcher refuses, or does not look into."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import warnings
from types import CodeType, FrameType

import torch
import torch.utils.checkpoint
import torch.utils.weak

from tgrad.frontend.guards.bytecode import Author, file_author

# Python functions whose effects a trace would lose.
REFUSED = {
    id(inspect.unwrap(function).__code__): cause
    for function, cause in (
        (torch.Tensor.register_hook, "it calls Tensor.register_hook()"),
        (torch.Tensor.register_post_accumulate_grad_hook, "it calls Tensor.register_post_accumulate_grad_hook()"),
        (torch.manual_seed, "it calls torch.manual_seed()"),
        (logging.Logger.findCaller, "it writes to a log"),
        (type(os.environ).__iter__, "it reads all of os.environ"),
        (type(os.environ).__len__, "it reads all of os.environ"),
        (type(os.environ).__repr__, "it reads all of os.environ"),
    )
}
READS_SIGNATURE = inspect.signature.__code__
WRITES_LOG = logging.Logger.findCaller.__code__
_ENTERS_CONTEXT = contextlib._GeneratorContextManager.__enter__.__code__
# Torch fills in tables of its own when these first run.
_LAZY_LOOKUPS = {
    *(id(type(x).__getattr__.__code__) for x in (torch.ops, torch.ops.aten, torch.ops.aten.add)),
    id(torch.utils.checkpoint.DefaultDeviceType.get_device_type.__code__),
}
_UNWATCHED_FILES = (
    warnings.WarningMessage.__init__.__code__.co_filename,  # since Python 3.14, not that of `warnings` itself
    "<frozen importlib",
)
_FRONTEND = os.path.dirname(os.path.dirname(__file__))
ON_EVERY_OP = {
    os.path.join(torch.__path__[0], "_library", "simple_registry.py"),
    os.path.join(_FRONTEND, "guards", "hooks.py"),
    os.path.join(_FRONTEND, "recorder.py"),
    os.path.join(_FRONTEND, "unseen.py"),
}
"""Files that pass each op on to the recorder and read no state. Their events would be most of all events."""
# Caches for `copy` and for vmap, and the stacks that anomaly detection keeps.
_UNWATCHED_FUNCTIONS = ("__del__", "_slotnames", "lazy_load_decompositions", "format_stack")
# These read a tensor's .grad or .grad_fn only to keep autograd's own books.
AUTOGRAD_FILES = tuple(os.path.join(torch.__path__[0], part) for part in ("autograd", "_", "utils", "overrides"))


def is_machinery(code: CodeType) -> bool:
    if id(code) in _LAZY_LOOKUPS or (code.co_name == "remove" and code.co_filename == torch.utils.weak.__file__):
        return True
    return code.co_name in _UNWATCHED_FUNCTIONS or code.co_filename.startswith(_UNWATCHED_FILES)


def enters_own_context(frame: FrameType) -> bool:
    """One of tgrad's context managers may pause the watch, and its frame could then not be followed to the end."""
    caller = frame.f_back if frame.f_code is _ENTERS_CONTEXT else None
    return caller is not None and file_author(caller.f_code.co_filename) is Author.TGRAD


def is_checkpointing(frame: FrameType | None) -> bool:
    """Checkpointing saves and restores the generators, and draws unique ids, to no effect outside itself."""
    while frame is not None and file_author(frame.f_code.co_filename) is not Author.USER:
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            return True
        if frame.f_code.co_filename.startswith(os.path.join(torch.__path__[0], "nn")):
            break
        frame = frame.f_back
    return False
