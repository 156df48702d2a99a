"""Makes a checkpoint's replay of a call save the tensors that its forward pass saved.

A non-reentrant checkpoint drops what autograd saves, runs the code again inside its unpack hook, and pairs the two
lists by position. An eager run and each trace save different lists. So every call under saved-tensor hooks leaves a
record with the unpack hook, and a call made while that hook runs follows its record.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from tgrad import torch_private
from tgrad.frontend.guards import Guard
from tgrad.frontend.schemas import tensors_in
from tgrad.frontend.undo import bookmark
from tgrad.ir import size
from tgrad.ir.calls import TensorType, ValueChanged, copied_as
from tgrad.ir.updates import Transaction
from tgrad.runtime.call import CompiledCall
from tgrad.runtime.symbolic_call import SymbolicCall
from tgrad.runtime.writes import pending

_KEPT_RECORDS = 1 << 16  # of one function under one hook, since an offloading hook may stay installed for ever
_PROGRESS = "<tgrad replay>"  # a key among the unpack hook's locals, which last exactly as long as one replay


class Saved(enum.Enum):
    """What a call gave to the pack hook."""

    BY_EAGER = enum.auto()
    NOTHING = enum.auto()  # its result came from a tracing run, which no hook sees
    BY_PROGRAM = enum.auto()


class Record:
    """How one call ran. It keeps no tensor alive."""

    def __init__(self) -> None:
        self.saved = Saved.BY_EAGER

    def run(self, guard: Guard, call: CompiledCall | SymbolicCall, externals: Sequence[Any], arguments: Any) -> Any:
        """Runs a compiled call, and notes all that is needed to run its program again."""
        self._sizes = dict(externals[-1]) if call.trace.facts else {}
        with call.specialised(externals) as specialised:
            return self._run(guard, specialised, externals, arguments)

    def _run(self, guard: Guard, call: CompiledCall, externals: Sequence[Any], arguments: Any) -> Any:
        staging = call.forward.staging_for(call.inputs(externals))
        inputs = list(externals[: call.input_count])
        for write in call.trace.writes if call.trace.depends_on_values else ():
            inputs[write.target] = _copy_of(inputs[write.target])  # the call may change a value that it checks
        with contextlib.closing(transaction := Transaction()), transaction:
            results = call.results(externals, staging)
            output = call.finish(externals, results)
        self.saved, self.guard, self._call, self._staging = Saved.BY_PROGRAM, guard, call, staging
        positions = {id(x): position for position, x in enumerate(tensors_in(arguments))}
        self._sources = [positions[id(x)] if id(x) in positions else weakref.ref(x) for x in inputs]
        # A table may be replaced before the replay. It lives as long as the graph, as it would without a checkpoint.
        state = [x for x in inputs if id(x) not in positions and x.grad_fn is None]
        nodes: set[Any] = {y.grad_fn for y in results} - {None}
        for node in nodes:
            node.metadata[_PROGRESS] = state
        return output

    def run_again(self, externals: Sequence[Any]) -> Any:
        if self._call.trace.facts and repr(externals[-1]) != repr(self._sizes):
            raise ValueChanged("a size or a number has changed")
        with size.bound(dict(self._sizes)):
            return self._run_again(externals)

    def _run_again(self, externals: Sequence[Any]) -> Any:
        """A checkpoint stops its replay at the last tensor that it needs. Eager has made only some writes by then."""
        call = self._call
        late = [write for write in call.trace.writes if write.follows_last_save]
        if len(late) == len(call.trace.writes):
            return call(externals, self._staging)
        with packing_afterwards(), contextlib.closing(transaction := Transaction()), transaction:
            results = call.results(externals, self._staging)
            call.write_back(externals, results, [write for write in call.trace.writes if write not in late])
        return call.finish(externals, results, late)

    def save_again(self, arguments: Any) -> bool:
        """Runs the program only for what it saves, on what the forward pass read. False if some of that has changed."""
        with size.bound(dict(self._sizes)):
            return self._save_again(arguments)

    def _save_again(self, arguments: Any) -> bool:
        call, tensors = self._call, dict(enumerate(tensors_in(arguments)))
        inputs = [tensors.get(source) if isinstance(source, int) else source() for source in self._sources]
        if not all(x is not None and torch_private.is_in_memory(x) for x in inputs) or not call.accepts(inputs):
            return False
        rewind, token = bookmark(call.trace.generators), pending.set(None)
        try:
            with torch_private.outside_modes():
                call.forward(call.inputs(inputs), self._staging)
        except ValueChanged:
            return False
        finally:
            pending.reset(token)
            rewind()
        return True


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return copied_as(tensor.detach(), TensorType.of(tensor)).requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def packing_afterwards() -> Iterator[None]:
    """Gives what is saved to the pack hook only at the end, since that hook may stop the replay."""
    saved: list[torch.Tensor] = []

    def hold(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor.detach()

    pack, _ = torch_private.saved_tensor_hooks()[0]
    try:
        with torch.autograd.graph.saved_tensors_hooks(hold, _unchanged):
            yield
        with torch.no_grad():
            for tensor in saved:
                pack(tensor)
    finally:
        saved.clear()  # an output would hold its own node


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class _CheckpointRegion:
    """The calls made under one unpack hook, in order, by their key."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        key, regions = id(hook), _regions
        self.hook = weakref.ref(hook, lambda _: regions.pop(key, None))
        self.records: dict[Hashable, list[Record]] = defaultdict(list)

    def is_running_in(self, frame: FrameType) -> bool:
        hook: Any = self.hook()
        if getattr(hook, "__code__", None) is not frame.f_code:
            return False
        cells = (cell.cell_contents for cell in hook.__closure__ or ())
        bound = dict(zip(frame.f_code.co_freevars, cells, strict=True))
        if hasattr(hook, "__self__"):
            bound[frame.f_code.co_varnames[0]] = hook.__self__
        variables = frame.f_locals
        return all(variables.get(name) is value for name, value in bound.items())


_regions: dict[int, _CheckpointRegion] = {}  # by the id of their hook
_unpack_codes: weakref.WeakSet[CodeType] = weakref.WeakSet()


def record_for(fn: Any, arguments: Any) -> tuple[Record, bool]:
    """The record for a call under saved-tensor hooks, and whether it is an earlier call's, which this one replays."""
    # A call that saves nothing may be in one pass only, so calls are paired only with their like.
    types = (None if x.is_nested else (x.shape, x.dtype) for x in tensors_in(arguments))
    key = (id(getattr(fn, "__code__", type(fn))), torch.is_grad_enabled(), *types)
    earlier = _replayed(key)
    record = earlier or Record()
    # An enclosing checkpoint replays this call too. Inside a replay, only a checkpoint that is nested there is new.
    for _, hook in torch_private.saved_tensor_hooks()[: 1 if earlier else None]:
        if hasattr(hook, "__code__"):
            if id(hook) not in _regions:
                _regions[id(hook)] = _CheckpointRegion(hook)
                _unpack_codes.add(hook.__code__)
            if len(records := _regions[id(hook)].records[key]) < _KEPT_RECORDS:
                records.append(record)
    return record, earlier is not None


def _replayed(key: Hashable) -> Record | None:
    frame: FrameType | None = sys._getframe(1)
    codes = set(map(id, _unpack_codes))
    while frame is not None:
        if id(frame.f_code) in codes:
            if _PROGRESS not in frame.f_locals:
                region = next((each for each in list(_regions.values()) if each.is_running_in(frame)), None)
                frame.f_locals[_PROGRESS] = (region.records if region else {}, Counter())
            records, replayed = frame.f_locals[_PROGRESS]
            if replayed[key] < len(records.get(key, ())):
                replayed[key] += 1
                found: Record = records[key][replayed[key] - 1]
                return found
            return None
        frame = frame.f_back
    return None
