"""A custom backward runs during tracing only to be recorded. This undoes or stops its effects."""

from __future__ import annotations

import contextlib
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tgrad import torch_private
from tgrad.frontend import schemas

_DEPTH = 3  # as in `stats.gradients["layer"].append(g)`
_ACCUMULATORS = 2**63  # and above, as sequence numbers


class ForbidSideEffects(torch_private.DispatchMode):
    """Stops a draw from a generator, and a backward pass through older history or into a `.grad`, before it happens."""

    def __init__(self, storages: set[int]) -> None:
        """`storages` gains those that ops are given."""
        super().__init__()
        self._storages = storages
        self._outer = torch_private.running_autograd_sequence_number()
        self._first = torch_private.next_autograd_sequence_number()

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        running = torch_private.running_autograd_sequence_number()
        if running is not None and running != self._outer and not self._first <= running < _ACCUMULATORS:
            raise RuntimeError("it runs a backward pass of its own")
        if schemas.is_random(op, args, kwargs or {}):
            raise RuntimeError("it draws random numbers")
        tensors = filter(torch_private.has_bytes, schemas.tensors_in((args, kwargs)))
        self._storages.update(map(torch_private.storage_id, tensors))
        return op(*args, **(kwargs or {}))


class StateSnapshot:
    """Shallow copies of the state that a backward names: its `ctx`, its cells and globals, and what they hold."""

    def __init__(self, backward: Callable[..., Any], context: Any) -> None:
        function = inspect.unwrap(backward)
        self._names = getattr(getattr(function, "__code__", None), "co_names", ())
        self._context, self._state = context, dict(vars(context))
        self._saved: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}
        self._versions: list[tuple[torch.Tensor, int | None]] = []
        scope = getattr(function, "__globals__", {})
        named = [scope[name] for name in self._names if name in scope]
        self._saved[id(scope)] = (scope, _items(scope))
        for root in (*named, *(getattr(function, "__closure__", None) or ())):
            self._copy(root, _DEPTH + 1)
        for root in self._state.values():
            self._copy(root, _DEPTH)

    def _copy(self, holder: Any, depth: int) -> None:
        if isinstance(holder, torch.Tensor):
            self._versions.append((holder, torch_private.version(holder)))
        elif depth and id(holder) not in self._saved:
            items = _items(holder)
            self._saved[id(holder)] = (holder, items)
            for key, value in items:
                if isinstance(holder, dict | list | tuple) or key == "cell_contents" or key in self._names:
                    self._copy(value, depth - 1)

    def has_changed(self) -> bool:
        is_written = any(torch_private.version(x) != version for x, version in self._versions)
        return is_written or _ids(_items(self._context)) != _ids(_items(self._state)) or bool(self._changed())

    def _changed(self) -> list[tuple[Any, list[tuple[Any, Any]]]]:
        return [(holder, items) for holder, items in self._saved.values() if _ids(_items(holder)) != _ids(items)]

    def restore(self) -> bool:
        """Puts everything back. True if anything but `ctx` itself had changed."""
        vars(self._context).clear()
        vars(self._context).update(self._state)
        changed = self._changed()
        for holder, items in changed:
            _put_back(holder, items)
        return bool(changed)


def _ids(items: Sequence[tuple[Any, Any]]) -> list[int]:
    return [id(value) for key, value in items if key != "__warningregistry__"]


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, list | tuple):
        return list(enumerate(holder))
    return list(holder.items() if isinstance(holder, dict) else _attributes(holder))


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield "cell_contents", holder.cell_contents
    elif not isinstance(holder, types.ModuleType):
        yield from getattr(holder, "__dict__", {}).items()


def _put_back(holder: Any, items: Sequence[tuple[Any, Any]]) -> None:
    if isinstance(holder, list):
        holder[:] = [value for _, value in items]
        return
    old, now = dict(items), dict(_items(holder))
    assign, remove = (operator.setitem, operator.delitem) if isinstance(holder, dict) else (setattr, delattr)
    for key in now.keys() - old.keys():
        remove(holder, key)
    for key, value in items:
        if key not in now or now[key] is not value:
            assign(holder, key, value)
