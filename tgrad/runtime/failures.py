"""What a function's failed traces say about its later calls: they were set-up, or such calls are to run eagerly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from tgrad.errors import Unsupported
from tgrad.frontend.symbolic import Profile, guard_at_any_size, observe
from tgrad.frontend.tracer import Tracer
from tgrad.runtime.trace_cache import Entry, callers_of
from tgrad.torch_private import has_saved_tensor_hooks

_FAILURES_IN_A_ROW = 32  # after which one failed trace stands for all calls with such arguments
SET_UP_CALLS = 2  # a cause that stops more traces in a row than this has nothing to do with their sizes
_NEW_CHANGES = 4  # calls in a row that each change something else
_KEPT_NAMES = 1 << 16


class Failures:
    def __init__(self, profile: Profile, *, strict: bool) -> None:
        self._profile, self._strict = profile, strict
        self._changed: set[str] = set()  # the names of all that the function's calls have changed
        self.forget()

    def forget(self) -> None:
        """A trace has succeeded."""
        self._calls: list[Hashable] = []  # those whose traces have failed since
        self._causes: Counter[Hashable] = Counter()
        self._new_changes: Counter[Hashable] = Counter()  # by callers

    def replays(self, changed: set[str], *, under_checkpoint: bool) -> bool:
        """A change that is seen for the first time is likely set-up, whose trace would serve no other call.

        A checkpoint's second pass may stop at any point, and would then have made only some of the changes.
        """
        is_usual = changed <= self._changed
        if len(self._changed) < _KEPT_NAMES:
            self._changed |= changed
        return is_usual and not under_checkpoint

    def judge(self, tracer: Tracer, cause: Unsupported) -> tuple[bool, Entry | None]:
        """Whether the call is taken for set-up, and if not, any entry that sends the like of it to eager.

        What Python code does may be lazy set-up, so it takes two such calls to give up on a function.
        """
        callers, had_effect = callers_of(tracer.args), tracer.had_side_effect
        if tracer.may_replay and had_effect and not has_saved_tensor_hooks():
            self._new_changes[callers] += 1
            if self._new_changes[callers] <= _NEW_CHANGES:
                observe(tracer, self._profile)
                return True, None
        summary, like = _summary(tracer.args, tracer.kwargs), (cause.cause, cause.where, callers)
        is_repeated, is_hopeless = summary in self._calls, len(self._calls) >= _FAILURES_IN_A_ROW
        if not is_hopeless:
            self._calls.append(summary)
        self._causes[like] += 1
        at_any_size = self._causes[like] > SET_UP_CALLS and not self._strict
        if is_hopeless or (had_effect and (is_repeated or at_any_size)):
            guard = tracer.watcher.argument_guard(at_any_size=at_any_size)
            return False, Entry(guard, without_frames(cause), is_last_resort=True)
        if had_effect or not (is_repeated or at_any_size or tracer.watcher.problem is None):
            return had_effect, None
        loose = guard_at_any_size(tracer, self._profile)
        if loose is not None and at_any_size:
            return False, Entry(loose, without_frames(cause), is_last_resort=True)
        return False, Entry(tracer.watcher.guard([]), without_frames(cause))


def _summary(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Tells apart the calls that may each need set-up of their own: those of other layers, or for other shapes."""
    values = (*args, *kwargs.values())
    tensors = [(x.shape, x.dtype, x.device) for x in values if isinstance(x, torch.Tensor) and not x.is_nested]
    return *tensors, *(id(x) for x in values if isinstance(x, torch.nn.Module))


def without_frames(cause: Unsupported) -> Unsupported:
    """A copy that is safe to keep: a traceback would hold on to the tensors of its call."""
    kept = type(cause)(cause.cause, cause.where)
    kept.script, kept.own_line = cause.script, cause.own_line
    return kept
