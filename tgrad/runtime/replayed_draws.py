"""Makes a replay of a call draw the random numbers that the call drew.

A checkpoint of any kind puts the generators back and calls the function again. Kernels make other numbers from the same
state than eager's ops do, so the replay has to draw in the way of the first pass. The generators' state identifies it.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tgrad import torch_private
from tgrad.frontend.undo import fingerprint, generators_of
from tgrad.runtime.comparison import is_capturing

_KEPT_CALLS = 1 << 16


class Drawn(enum.Enum):
    EAGERLY = enum.auto()
    IN_A_TRACE = enum.auto()  # eagerly, in the jitted functions that it calls too
    IN_KERNELS = enum.auto()


class _Logged(NamedTuple):
    way: Drawn
    had_grad_mode: bool


class CallDraws:
    """One call, from before it runs. `earlier` is how the call that it replays drew, if it replays one."""

    def __init__(self, log: dict[Hashable, _Logged] | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """A function that draws the same numbers however it runs has no log."""
        self._log, self._grad_mode = log, torch.is_grad_enabled()
        self._may_be_replayed = not self._grad_mode or torch_private.has_saved_tensor_hooks()
        self.earlier: Drawn | None = None
        self._key = None
        if log is not None and (self._may_be_replayed or log) and not is_capturing():
            self._generators = generators_of(args, kwargs)
            modules = (id(x) for x in args if isinstance(x, torch.nn.Module))  # a method may call itself on a child
            self._key = (fingerprint(self._generators), *modules)
            logged = log.get(self._key)
            if logged and (torch_private.inside_backward() or (self._grad_mode and not logged.had_grad_mode)):
                self.earlier = logged.way

    def done(self, way: Drawn) -> None:
        log, key = self._log, self._key
        if log is None or key is None or (self.earlier and torch_private.inside_backward()):
            return
        log.pop(key, None)
        if self._may_be_replayed and key[0] != fingerprint(self._generators):
            log[key] = _Logged(self.earlier or way, self._grad_mode)
            if len(log) > _KEPT_CALLS:
                for oldest in list(log)[: _KEPT_CALLS // 4]:
                    log.pop(oldest, None)
