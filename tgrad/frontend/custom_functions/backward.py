"""Runs a Function's `backward` on placeholder cotangents, and records it as a derivative rule."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.custom_rules import UserRule, by_grad_mode, is_linear
from tgrad.errors import Unsupported
from tgrad.frontend.backward_state import contents, earlier_objects
from tgrad.frontend.custom_functions.application import Application
from tgrad.frontend.custom_functions.side_effects import ForbidSideEffects, StateSnapshot
from tgrad.frontend.guards import Author, Watcher, file_author
from tgrad.frontend.library import LibraryRoutine, transferred
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.values import convert, pack, unpack
from tgrad.ir import Node, TensorType
from tgrad.ir.loop import structure
from tgrad.ir.markers import STOP
from tgrad.ir.size import concrete
from tgrad.ir.strides import dense_strides

Gradients = Sequence[Node | None]

MAX_ORDER = 4  # of Functions whose backwards apply each other without end
_MAX_OPTIONAL_COTANGENTS = 4  # each subset of them is recorded
_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__
_DIFFER_UNDER_CREATE_GRAPH = frozenset({"requires_grad", "grad_fn", "is_leaf"})


def raising(
    cotangents: Gradients, results: object, operands: Sequence[Node], needed: object, message: str
) -> list[Node]:
    """A rule that fails when its gradient is computed, as eager would, and not when it is merely derived."""

    def fail(*_: torch.Tensor) -> NoReturn:
        raise RuntimeError(message)

    def types(nodes: Sequence[Node]) -> list[TensorType]:
        return [TensorType(x.shape, dense_strides(x.shape), x.dtype, x.device) for x in nodes]

    given = [g for g in cotangents if g is not None]
    return ir.library(LibraryRoutine("no_derivative", fail, types(given), types(operands)), given)


def _pass_first(cotangents: Gradients, results: object, operands: Sequence[Node], needed: object) -> Gradients:
    return [cotangents[0], *[None] * (len(operands) - 1)]


@dataclass(frozen=True, eq=False)
class _RecordedBackward(UserRule):
    """A rule whose operands are the Function's differentiable arguments, then the values that `backward` captured.

    `variants` holds the gradients for each set of cotangents that `backward` can tell apart, or why there are none.
    """

    cotangents: Sequence[Node]
    results: Sequence[Node]
    captured: Sequence[Node]
    variants: Mapping[tuple[bool, ...], Gradients | str]

    @functools.cached_property
    def is_linear(self) -> bool:
        if len(self.variants) > 1:  # it can tell None from zeros
            return False
        (gradients,) = self.variants.values()
        return isinstance(gradients, str) or is_linear([g for g in gradients if g is not None], self.cotangents)

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for the applications of one Function in the rounds of a loop."""
        leaves = [*self.cotangents, *self.results, *self.captured]

        def key(gradients: Gradients) -> Hashable:
            return *(g is None for g in gradients), structure([g for g in gradients if g is not None], leaves)

        return tuple((present, x if isinstance(x, str) else key(x)) for present, x in self.variants.items())

    def __call__(
        self, cotangents: Gradients, results: Sequence[Node], operands: Sequence[Node], _: object
    ) -> Gradients:
        count = len(operands) - len(self.captured)
        sees_zeros_for_none = len(self.variants) == 1
        gradients = self.variants[tuple(sees_zeros_for_none or g is not None for g in cotangents)]
        if isinstance(gradients, str):
            return [*raising(cotangents, results, operands[:count], _, gradients), *[None] * len(self.captured)]
        given = [ir.full_like(y, 0) if g is None else g for g, y in zip(cotangents, results, strict=True)]
        old, new = [*self.cotangents, *self.results, *self.captured], [*given, *results, *operands[count:]]
        built = ir.rebuild([g for g in gradients if g is not None], dict(zip(old, new, strict=True)))
        if len(self.variants) > 1:  # what is saved is chosen for one variant, and must serve them all
            built = [ir.with_rule([g], [g, *results, *operands[count:]], _pass_first)[0] for g in built]
        found = iter(built)
        return [*(None if g is None else next(found) for g in gradients), *[None] * len(self.captured)]


def _watched(watcher: Watcher, function: Callable[..., Any], *args: Any) -> Any:
    with watcher.watching():
        return function(*args)


def _asks_for_grad_mode(frame: FrameType, event: str, argument: Any) -> bool:
    if event == "call":
        asks = not _DIFFER_UNDER_CREATE_GRAPH.isdisjoint(frame.f_code.co_names)
    else:
        asks = argument is torch.is_grad_enabled
    return asks and file_author(frame.f_code.co_filename) is Author.USER


def _is_once_differentiable(backward: Any) -> bool:
    def is_marker(function: Any) -> bool:
        return getattr(function, "__code__", None) is _ONCE_DIFFERENTIABLE

    return is_marker(inspect.unwrap(backward, stop=is_marker))


class Reader(NamedTuple):
    """What one recorded backward read."""

    function: type
    roots: list[Any]  # the objects from before the call that its `ctx` leads to
    watcher: Watcher
    storages: set[int]


class BackwardRecorder:
    def __init__(self, recorder: Recorder, watcher: Watcher) -> None:
        self._recorder, self._watcher = recorder, watcher
        self._depth = 0  # how many backwards are being recorded, one inside another
        self._asked_for_grad_mode = 0  # how many times they have
        self._snapshots: list[tuple[str, StateSnapshot]] = []
        self.readers: list[Reader] = []

    @property
    def is_recording(self) -> bool:
        return self._depth > 0

    def check_unchanged(self) -> None:
        """At the end of the call, each backward must still find what it found when it was recorded."""
        for name, snapshot in self._snapshots:
            if snapshot.has_changed():
                raise Unsupported(f"it changes something that {name} reads, after applying that Function")

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._depth and _asks_for_grad_mode(frame, event, argument):
            self._asked_for_grad_mode += 1

    def with_derivative(
        self, application: Application, outputs: Mapping[int, torch.Tensor], values: Sequence[Node]
    ) -> list[Node]:
        """`values`, those of the differentiable `outputs`, with the Function's backward as their derivative."""
        operands = [node for node, _ in application.operands.values()]
        if self._depth >= MAX_ORDER:
            name = application.function.__name__
            message = f"tgrad follows {name} and the Functions that its backward applies to order {MAX_ORDER} only"
            return ir.with_rule(values, operands, raising, message)
        rule = self._rule(application, outputs, values)
        return ir.with_rule(values, [*operands, *rule.captured], rule)

    def _rule(
        self, application: Application, outputs: Mapping[int, torch.Tensor], values: Sequence[Node]
    ) -> _RecordedBackward:
        placeholders = [ir.placeholder_like("result", value, tracked=True) for value in values]
        cotangents = [ir.placeholder_like("cotangent", value, tracked=True) for value in values]
        for y, placeholder in zip(outputs.values(), placeholders, strict=True):
            application.rebind(self._recorder.memory, y, placeholder)
        if not application.materializes and len(outputs) > _MAX_OPTIONAL_COTANGENTS:
            raise Unsupported(f"{application.function.__name__} has too many outputs whose gradients may be None")
        subsets = itertools.product([True] if application.materializes else [True, False], repeat=len(outputs))
        variants: dict[tuple[bool, ...], Gradients | str] = {}
        for present in filter(any, subsets):
            given = dict(itertools.compress(zip(outputs, cotangents, strict=True), present))
            try:
                variants[present] = self._in_either_mode(application, given, placeholders)
            except (TypeError, AttributeError) as error:
                if all(present):
                    raise
                variants[present] = f"{application.function.__name__}.backward failed on a gradient of None: {error}"
        recorded = [variant for variant in variants.values() if not isinstance(variant, str)]
        found = [g for gradients in recorded for g in gradients if g is not None]
        return _RecordedBackward(cotangents, placeholders, _captured(found, {*cotangents, *placeholders}), variants)

    def _in_either_mode(
        self, application: Application, cotangents: Mapping[int, Node], results: Sequence[Node]
    ) -> Gradients:
        """Records it as under `create_graph`, and again without that if it looks at the grad mode."""
        asked = self._asked_for_grad_mode
        gradients = self._gradients(application, cotangents, create_graph=True)
        if asked == self._asked_for_grad_mode:
            return gradients
        either: list[Node | None] = []
        for off, on in zip(self._gradients(application, cotangents, create_graph=False), gradients, strict=True):
            if off is None or on is None:
                if off is not on:
                    raise Unsupported(f"which gradients {application.function.__name__} gives depends on the grad mode")
                either.append(None)
            else:
                is_same = _unmarked(off) is _unmarked(on)
                either.append(on if is_same else by_grad_mode(off, on, [*cotangents.values(), *results]))
        return either

    def _gradients(self, application: Application, cotangents: Mapping[int, Node], create_graph: bool) -> Gradients:
        once = _is_once_differentiable(application.function.backward)
        seeds = self._seeds(application, cotangents, create_graph)
        found = self._run_backward(application, seeds, differentiable=create_graph and not once)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) <= max(application.operands):
            raise Unsupported(f"{application.function.__name__}.backward returns too few gradients")
        gradients: list[Node | None] = []
        for at, (operand, dtype) in application.operands.items():
            gradient = None if found[at] is None else self._fitted(found[at], operand, dtype)
            if once and gradient is not None:
                message = "trying to differentiate twice a function that was marked with @once_differentiable"
                (gradient,) = ir.with_rule([gradient], list(cotangents.values()), raising, message)
            gradients.append(gradient)
        return gradients

    def _seeds(
        self, application: Application, cotangents: Mapping[int, Node], create_graph: bool
    ) -> tuple[torch.Tensor | None, ...]:
        seeds = []
        for at, y in enumerate(application.returned):
            passed = at in cotangents or (application.materializes and isinstance(y, torch.Tensor))
            seed = torch.zeros_like(y) if passed else None
            seeds.append(seed)
            if seed is not None and at in cotangents:
                self._recorder.memory.bind(seed.fill_(1).requires_grad_(create_graph), cotangents[at], external=True)
        return tuple(seeds)

    def _run_backward(self, application: Application, seeds: tuple[Any, ...], *, differentiable: bool) -> Any:
        recorder, name = self._recorder, f"{application.function.__name__}.backward"
        snapshot = StateSnapshot(application.function.backward, application.context)
        reader = self._reader(application)
        checks, data_dependent = len(recorder.checks), recorder.data_dependent
        recorder.data_dependent = False
        self._depth += 1
        try:
            with (
                torch.set_grad_enabled(differentiable),
                torch_private.without_autocast(),
                recorder.memory.read_only(),
                ForbidSideEffects(reader.storages),
            ):
                found = sys.call_tracing(_watched, (reader.watcher, application.context.apply, *seeds))
        except Exception as error:
            if isinstance(error, TypeError | AttributeError) and any(seed is None for seed in seeds):
                raise
            raise Unsupported(f"tgrad cannot record {name} ({error})") from error
        finally:
            self._depth -= 1
            had_effect = snapshot.restore()
        if had_effect:
            raise Unsupported(f"{name} changes Python state")
        if recorder.data_dependent or len(recorder.checks) > checks:
            raise Unsupported(f"{name} reads values from tensors, or makes a tensor whose size depends on them")
        recorder.data_dependent = data_dependent
        self._snapshots.append((name, snapshot))
        return found

    def _reader(self, application: Application) -> Reader:
        """A watcher for the backward alone, since the forward's state may well change between the two passes."""
        function = application.function
        roots = earlier_objects([*contents(application.context), *contents(function.backward)], self._watcher.knows)
        outer_hook: Any = sys.getprofile()
        self.readers.append(Reader(function, roots, Watcher(function, tuple(roots), {}, on_frame=outer_hook), set()))
        return self.readers[-1]

    def _fitted(self, gradient: torch.Tensor, operand: Node, dtype: torch.dtype) -> Node:
        """Autograd converts a gradient to its argument's dtype, and sums it to that argument's shape."""
        value = pack(convert(unpack(self._recorder.memory.read(gradient, differentiable=True), gradient.dtype), dtype))
        shape = (1,) * (value.ndim - operand.ndim) + operand.shape
        if value.ndim >= operand.ndim:
            value = ir.reduce_sum(value, [axis for axis, size in enumerate(shape) if size == 1])
        if concrete(value.shape) != concrete(shape):
            raise Unsupported("a custom Function returns a gradient of the wrong shape")
        return transferred(ir.reshape(ir.with_sizes(value, shape), operand.shape), operand.device)


def _unmarked(node: Node) -> Node:
    return ir.rebuild([node], rewrite=lambda x: x.inputs[0] if x.op is STOP else x)[0]


def _captured(gradients: Sequence[Node], own: set[Node]) -> list[Node]:
    """The values from outside `backward` that the gradients read."""
    earlier = _Before(min(node.serial for node in own))
    nodes = ir.ancestors(gradients, earlier)
    return [x for x in nodes if x in earlier or (x.op.kind is ir.Kind.INPUT and x not in own)]


@dataclass(frozen=True)
class _Before:
    serial: int

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.serial < self.serial
