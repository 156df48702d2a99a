"""Runs a call a second time, on symbolic sizes and numbers, and holds that run against the plain one.

The plain run has found what the call depends on and what it changes. So this one needs no guard of its own, and if it
goes wrong in any way the plain trace stands.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend.blind_spots import BlindSpots
from tgrad.frontend.guards import Author, Watcher, file_author
from tgrad.frontend.guards.changes import Change, write_contents
from tgrad.frontend.guards.hooks import Hook, Hooks, Installed
from tgrad.frontend.guards.values import same
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.schemas import tensors_in
from tgrad.frontend.symbolic.batch_sizes import BatchSizes, batch_sizes
from tgrad.frontend.symbolic.detours import detoured
from tgrad.frontend.symbolic.formulas import record_formula
from tgrad.frontend.symbolic.list_ops import held_numbers
from tgrad.frontend.symbolic.numbers import SizeWithProduct, traced, untraced
from tgrad.frontend.symbolic.profile import Symbols
from tgrad.frontend.symbolic.recorder import SymbolicRecorder
from tgrad.frontend.symbolic.stand_ins import StandIns
from tgrad.frontend.symbolic.substitution import Substitution
from tgrad.frontend.symbolic.tensors import SizedTensor, Unrecorded, sized_copy
from tgrad.frontend.trace import Trace
from tgrad.frontend.tracer import Expected, Tracer
from tgrad.frontend.values import plain
from tgrad.ir.conditions import Facts
from tgrad.ir.size import concrete
from tgrad.ir.strides import same_layout


class _Follower(Watcher):
    """Passes on the events of the run, and answers from what the plain run's watcher found."""

    def __init__(self, watcher: Watcher, substitution: Substitution, on_frame: Hook) -> None:
        self.problem, self.on_frame = None, on_frame
        self._watcher, self._original = watcher, substitution.original
        self._hooks, self._stand_ins = Hooks(), StandIns(watcher.changes)
        self._substituted = {change.place: change for change in watcher.changes()}

    def watching(self) -> Installed:
        return Installed(self._hooks, self._hook, self._refuse)

    def stop(self) -> None:
        self._stand_ins.restore()

    def reach(self, obj: object) -> None:
        pass

    def guard_gradient_hooks(self, tensor: torch.Tensor) -> None:
        if torch_private.gradient_hooks(self._original(tensor)) and type(tensor) is SizedTensor:
            self._refuse("it differentiates by a tensor that has hooks")

    def pin_addresses_in(self, values: Iterable[object]) -> None:
        pass

    def knows(self, obj: object) -> bool:
        return self._watcher.knows(self._original(obj))

    def holder_of(self, cell: object) -> tuple[Any, int] | None:
        return self._watcher.holder_of(cell)

    def name_of(self, obj: object) -> str:
        return self._watcher.name_of(self._original(obj))

    def guard_accumulation(self, leaves: Iterable[torch.Tensor]) -> None:
        pass

    def skip(self, frame: FrameType | None) -> None:
        pass

    def is_constant(self, obj: object) -> bool:
        return self._watcher.is_constant(obj)

    def changes(self) -> list[Change]:
        """Those since the stand-ins were put in. One may have been replaced by the very value that it stood for."""
        found, substituted = {change.place: change for change in self._watcher.changes()}, self._substituted
        own = [x for place, x in found.items() if place not in substituted or not same(x.new, substituted[place].new)]
        refilled = {id(x.owner) for x in own if x.write is write_contents}
        restored = [x for place, x in substituted.items() if place not in found and id(x.owner) not in refilled]
        return own + [x._replace(new=x.old) for x in restored]

    def undo(self, changes: Sequence[Change]) -> None:
        self._watcher.undo(self._watcher.changes())

    def side_effect(self, changes: Sequence[Change] | None = None) -> Unsupported | None:
        return self._watcher.side_effect(changes)

    def _refuse(self, cause: str, where: str | None = None) -> None:
        self.problem = self.problem or Unsupported(cause, where)

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        try:
            if self.on_frame is not None:
                self.on_frame(frame, event, arg)
            is_followed = event == "call" and file_author(frame.f_code.co_filename) in (Author.USER, Author.TORCH)
            if is_followed and self._hooks.show_instructions():
                self._stand_ins.follow(frame)
            elif event.startswith("c_"):
                self._watcher.on_c_event(event, arg)
        except Exception as error:
            self._refuse(f"tgrad could not follow it ({type(error).__name__}: {error})")


class _SizesForPython(BlindSpots):
    """C++ returns torch's own symbolic numbers, which Python code could tell from plain ones."""

    _recorder: SymbolicRecorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (batches := batch_sizes.get()) is not None:
            if torch_private.in_transform():
                given = (args, kwargs or {})
                batches.on_call(untraced([given, [x.shape for x in tensors_in(given) if not x.is_nested]]))
            elif batches.in_transform:
                batches.leave()
        args = tuple(torch.Size(x) if type(x) is SizeWithProduct else x for x in args)
        if (held := held_numbers(func, args, kwargs or {})) is not None:
            self._recorder.held, (args, kwargs) = held, held.removed_from(args, kwargs or {})
        result: Any = super().__torch_function__(detoured(func), types, args, kwargs)
        if held is not None and self._recorder.held is held:
            self._recorder.fail(Unsupported(f"its numbers did not stay symbolic in {held.name}"))
        kind = type(result)
        if kind in (torch.Size, tuple) and torch.SymInt in map(type, result):
            if kind is torch.Size and "numel" in sys._getframe(1).f_code.co_names:
                kind = SizeWithProduct
            return kind([traced(untraced(n)) if type(n) is torch.SymInt else n for n in result])
        return traced(untraced(result)) if kind in (torch.SymInt, torch.SymFloat) else result


class SymbolicTracer(Tracer):
    """Runs once `substitution` is in force, and `plain_run` has been undone."""

    blind_spots_type = _SizesForPython

    def __init__(self, plain_run: Tracer, substitution: Substitution, symbols: Symbols, facts: Facts) -> None:
        self._plain, self._substitution, self._symbols, self._facts = plain_run, substitution, symbols, facts
        super().__init__(plain_run.fn, substitution.args, plain_run.kwargs, lambda _: True)
        self.recorder.draws.in_kernels = plain_run.recorder.draws.in_kernels

    def _new_recorder(self) -> Recorder:
        recorder = SymbolicRecorder(self._facts, self._symbols, self._bind_input, self._before_effect, record_formula)
        recorder.is_external = lambda node: node in self._inputs
        return recorder

    @property
    def items(self) -> list[tuple[torch.Tensor, Any]]:
        """The inputs whose single elements the guard reads, each with its number."""
        assert isinstance(self.recorder, SymbolicRecorder)
        return [(self._inputs[node].source, number) for node, number in self.recorder.items.items()]  # type: ignore[misc]

    def _new_watcher(self) -> Watcher:
        return _Follower(self._plain.watcher, self._substitution, self._on_event)

    def run(self) -> Any:
        token = batch_sizes.set(batches := BatchSizes())
        with self._facts.open():
            try:
                output = super().run()
            finally:
                batch_sizes.reset(token)
                self.watcher.stop()
            self.always_fixed = set(self._facts.fixed)
            """The symbols that would be fixed at any other size too."""
            batches.fix_unsure()
        return output

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is not recorded leaves no condition."""
        with super().paused(), Facts(self._facts).open(), Unrecorded():
            yield

    def copy_like(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return sized_copy(tensor, like.symbolic_type.shape) if type(like) is SizedTensor else tensor.clone()

    def _bind_input(self, tensor: torch.Tensor) -> None:
        if self._substitution.stand_in(tensor) is not tensor:
            raise Unsupported(f"it gets at `{self.watcher.name_of(tensor)}` in a way that tgrad cannot make symbolic")
        super()._bind_input(tensor)

    def _finish(self, output: Any) -> None:
        cells = [self.recorder.memory.alias(self._substitution.stand_in(x)).cell for x in self._plain.inputs]
        places = {cell: position for position, cell in enumerate(cells)}  # both graphs take their inputs in one order
        self._inputs = dict(sorted(self._inputs.items(), key=lambda item: places.get(item[1], len(places))))
        with Unrecorded():  # asking a view for its history may rebuild it
            own, earlier = self._computed(output), self._plain.trace
        externals = list(map(self._substitution.original, self.externals))
        is_same = [*map(id, self._plain.externals)][: len(externals)] == [*map(id, externals)]
        is_same &= len(self.inputs) == len(self._plain.inputs)
        self.trace = dataclasses.replace(earlier, **own, facts=self._facts, symbols=list(self._symbols.sources))
        if not (is_same and concrete(_outline(self.trace)) == _outline(earlier)):
            raise Unsupported("it takes another path when its sizes are symbolic")
        for new, old in zip(self.trace.results, earlier.results, strict=True):
            if not same_layout(old.node.shape, concrete(new.strides), old.strides):
                raise Unsupported("it returns a tensor whose strides tgrad cannot tell at other sizes")
        self.trace.writes, self.externals = earlier.writes, self._plain.externals

    def check_values(self, expected: Sequence[Expected]) -> None:
        """Raises Unsupported unless it computed what the plain run did."""
        with Facts(self._facts).open():
            values = self._values()
        for own, earlier in zip(values, expected, strict=True):
            if isinstance(own, torch.Tensor) and isinstance(earlier, torch.Tensor) and not _agree(plain(own), earlier):
                raise Unsupported("it computes other values when its sizes are symbolic")


def _outline(trace: Trace) -> list[Any]:
    """What the caller could tell two traces apart by, besides values."""
    results = [(x.node.shape, x.node.dtype, x.requires_grad, x.node.tracked, x.written_input) for x in trace.results]
    specs = [(spec.is_external, spec.position, spec.detach) for spec in trace.output_specs]
    effects = sorted(trace.effects.names) if trace.effects else []
    return [results, specs, [write.target for write in trace.writes], trace.random, effects, len(trace.hooked)]


def _agree(own: torch.Tensor, earlier: torch.Tensor) -> bool:
    """Torch may take another route for symbolic sizes, and round otherwise."""
    if not own.numel() or own.is_meta or not own.is_floating_point():
        return own.is_meta or torch.equal(own, earlier)
    tolerance = torch.finfo(own.dtype).eps ** 0.5 * float(earlier.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(own, earlier, rtol=0, atol=tolerance, equal_nan=True)
