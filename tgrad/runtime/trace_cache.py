"""The traces of one function, in the order in which a call should try their guards."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tgrad.errors import Unsupported
from tgrad.frontend.guards import Guard
from tgrad.ir.calls import LIBRARY
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.symbolic_call import SymbolicCall

KEPT_TRACES = 256
KEPT_BYTES = 256 << 20  # the newest trace stays, whatever it holds
_BYTES_PER_NODE = 1 << 10
_BYTES_PER_PLANNED_NODE = 7 << 10  # for its derivative, its plans and their programs
_LONGEST_CONTAINER = 16  # of arguments, that a signature looks into
_VALUES = (int, float, bool, str, type(None), torch.dtype)


@dataclass(eq=False, slots=True)
class Entry:
    guard: Guard
    call: CompiledCall | SymbolicCall | Unsupported
    is_last_resort: bool = False  # its guard is loose, so every other entry is tried first
    last_use: int = 0
    serial: int = 0  # the time of its first use
    callers: Hashable = ()  # see `callers_of`
    is_reused: bool = False
    nbytes: int = 0


class TraceCache:
    """Calls take no lock. Two threads may lose each other's change, which costs a retrace and no more."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # replaced, never changed; the newest first
        self.latest: Entry | None = None  # the one that served the last call, unless that is a last resort
        self._by_signature: dict[Hashable, Entry] = {}
        self._clock = itertools.count(1)

    def candidates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Entry]:
        """The entry that last served such arguments, then the rest. Only a guard can tell whether one fits."""
        entries = self.entries
        likely = self._by_signature.get(_signature(args, kwargs)) if len(entries) > 1 else None
        if likely is not None:
            yield likely
        for entry in sorted(entries, key=lambda entry: (entry.is_last_resort, -entry.last_use)):
            if entry is not likely:
                yield entry

    def use(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Notes that an entry, new or not, serves these arguments."""
        if entry is self.latest and len(self.entries) == 1:
            return
        is_new, entry.last_use = not entry.last_use, next(self._clock)
        if is_new:
            entry.serial, entry.callers, entry.nbytes = entry.last_use, callers_of(args), _footprint(entry)
            kept = sorted([entry, *self.entries], key=lambda each: -each.last_use)[:KEPT_TRACES]
            totals = itertools.accumulate(each.nbytes for each in kept)
            kept = kept[: max(sum(total <= KEPT_BYTES for total in totals), 1)]
            self.entries, staying = kept, set(kept)
            self._by_signature = {key: each for key, each in list(self._by_signature.items()) if each in staying}
        if not entry.is_last_resort:
            self.latest = entry
            if len(self._by_signature) >= 4 * KEPT_TRACES:  # one trace may serve any number of signatures
                self._by_signature = {}
            self._by_signature[_signature(args, kwargs)] = entry


def callers_of(args: Sequence[Any]) -> Hashable:
    return tuple(id(x) for x in args if isinstance(x, torch.nn.Module))


def _footprint(entry: Entry) -> int:
    """An estimate of the memory that an entry keeps alive: its graph, and the tensors that only it holds."""
    if isinstance(entry.call, Unsupported):
        return 0
    trace = entry.call.trace
    routines = {node.attrs.routine for node in trace.graph.nodes if node.op is LIBRARY}
    samples = (x for routine in routines for x in getattr(routine, "known_operands", {}).values())
    graphs = _BYTES_PER_NODE * len(trace.graph.nodes) + _BYTES_PER_PLANNED_NODE * entry.call.planned_nodes
    return graphs + sum(x.nbytes for x in (*trace.constants, *samples))


def _signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    return torch.is_grad_enabled(), *map(_summary, args), *map(_summary, kwargs.values())


def _summary(value: Any, depth: int = 2) -> Hashable:
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return None if value.is_nested else (value.shape, value.dtype, value.requires_grad)
    if kind in _VALUES:
        return value  # type: ignore[no-any-return]
    if (kind is tuple or kind is list or kind is dict) and depth and len(value) <= _LONGEST_CONTAINER:
        return tuple(_summary(item, depth - 1) for item in (value.values() if kind is dict else value))
    return id(value) if issubclass(kind, torch.nn.Module) else id(kind)
