"""Traces one call: runs the function eagerly under the recorder and the guards' watcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

import torch

from tgrad import ir, torch_private
from tgrad.autodiff.differentiable import Result
from tgrad.autodiff.recomputation import checkpoint_of, unaliased
from tgrad.errors import Unsupported
from tgrad.frontend import history, schemas
from tgrad.frontend.aliasing import Cell
from tgrad.frontend.backward_state import BackwardState
from tgrad.frontend.blind_spots import BlindSpots
from tgrad.frontend.checkpoints import CheckpointTracer
from tgrad.frontend.custom_functions.forward import CustomFunctionTracer
from tgrad.frontend.cuts import CutFinder
from tgrad.frontend.effects import Effects, to_completion
from tgrad.frontend.formulas import record_formula
from tgrad.frontend.fused_attention import make_twice_differentiable
from tgrad.frontend.gradient_hooks import GradientHooks
from tgrad.frontend.guards import Unwatched, Watcher
from tgrad.frontend.guards.changes import Change
from tgrad.frontend.inner_backward import InnerBackward
from tgrad.frontend.new_objects import NewObjects
from tgrad.frontend.outputs import plan_outputs
from tgrad.frontend.partial_writes import Part, written_part
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.structure import Origins, Structure
from tgrad.frontend.trace import Trace, Write
from tgrad.frontend.undo import Undo
from tgrad.frontend.values import as_real, is_resolved, packed_type, plain, real_strides
from tgrad.ir import Node, Shape
from tgrad.ir.calls import LIBRARY, MATMUL
from tgrad.ir.contractions import float32_precision
from tgrad.ir.markers import unnamed
from tgrad.ir.size import concrete
from tgrad.ir.strides import dense_strides

active_tracer: ContextVar[Tracer | None] = ContextVar("active_tracer", default=None)
_GRAD = torch.autograd.grad.__code__
_GRADIENT_EDGE = torch.autograd.graph.get_gradient_edge.__code__
_ENTERS_HOOKS = torch.autograd.graph.saved_tensors_hooks.__enter__.__code__


class WrittenParts(NamedTuple):
    """Eager's value of an input, where it wrote to it."""

    parts: Sequence[Part]
    strides: Shape
    values: torch.Tensor

    @staticmethod
    def read(parts: Sequence[Part], base: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.read(base).flatten() for part in parts])


Expected = torch.Tensor | WrittenParts | None


def _only_moves_tensors(hooks: Any) -> bool:
    """Torch's own hooks, those of `checkpoint` and `save_on_cpu`, give back the values that they were given."""
    return str(getattr(hooks.pack_hook, "__module__", "")).startswith("torch.")


def _may_take_tf32(node: Node) -> bool:
    """Whether a Triton kernel might compute it, or its derivative. Torch's own products read the setting themselves."""
    is_attention = node.op is LIBRARY and "scaled_dot_product" in node.attrs.routine.name
    return (node.op is MATMUL or is_attention) and node.inputs[0].dtype == torch.float32


class Tracer:
    """After `run`, either `failure` says why the eager result must stand, or `trace` and `externals` are set."""

    trace: Trace
    blind_spots_type = BlindSpots

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        replays: Callable[[set[str]], bool] = lambda _: False,
    ) -> None:
        """`replays` is asked, with their names, whether changes to Python's state are to become part of the trace."""
        self.fn, self.args, self.kwargs, self._replays = fn, args, kwargs, replays
        self._changes: list[Change] = []
        self._new_objects = NewObjects()
        self.recorder, self.watcher = self._new_recorder(), self._new_watcher()
        self.recorder.memory.names_tensors = True
        self.transcript = self.recorder.transcript
        self.undo = Undo()
        self.failure: Unsupported | None = None
        self.had_side_effect = False
        self.externals: list[Any] = []  # the pre-existing objects that the program needs
        self.modules: dict[int, torch.nn.Module] = {}  # those that it has called, by their id
        self.calls_jitted = False
        self.backward_readers: dict[int, tuple[Watcher, list[torch.Tensor]]] = {}  # by the id of each BackwardState
        self.leaves: list[Any] = []  # of what it returns or stores, until it is rewound
        self._inputs: dict[Node, Cell] = {}
        self._first_writes: dict[int, int] = {}  # by the input's id, autograd's sequence number at that time
        self._differentiated: list[torch.Tensor] = []
        self._arguments = list(schemas.tensors_in((args, kwargs)))
        self._constant_arguments = [x for x in self._arguments if not x.requires_grad]
        self._checkpoints = CheckpointTracer(self.recorder)
        self._blind_spots = self.blind_spots_type(self.recorder, self._checkpoints.before_getter)
        self.hooks = GradientHooks(self.recorder, self.watcher, self.undo)
        self._functions = CustomFunctionTracer(self.recorder, self.watcher, self.hooks, self._checkpoints)
        self._first_autograd_node = torch_private.next_autograd_sequence_number()
        self._outer_autograd_node = torch_private.running_autograd_sequence_number()
        self._backward = InnerBackward(
            self.recorder, self.watcher, self.undo, self.hooks, self._checkpoints, self._first_autograd_node
        )

    def _new_recorder(self) -> Recorder:
        return Recorder(self._bind_input, self._before_effect, record_formula)

    def _new_watcher(self) -> Watcher:
        return Watcher(self.fn, self.args, self.kwargs, self._on_event)

    def run(self) -> Any:
        token = active_tracer.set(self)
        try:
            self._new_objects.start()
            output = self._watched_call()
            self._conclude(output)
            self._new_objects.stop()  # here too, so that an interrupt can skip only one of the two
        finally:
            active_tracer.reset(token)
            self._new_objects.stop()
            # These make cycles, which would keep the call's tensors alive until the next garbage collection.
            self.recorder.detach()
            self.watcher.on_frame = None
            self.hooks.forget()
            self._functions.backwards.readers.clear()
        if self.failure is not None and self.recorder.out_of_memory is not None:
            self.take_back()  # or tensors without values would stay in Python's state
            raise self.recorder.out_of_memory
        return output

    def _watched_call(self) -> Any:
        with (
            contextlib.closing(watching := self.watcher.watching()),
            torch_private.restoring_modes(),
            torch_private.without_autocast_cache(),
            torch_private.without_saved_tensor_hooks(),
            torch.autograd.set_multithreading_enabled(False),  # an inner backward must stay on the watched thread
            self._blind_spots,
            self.recorder.recording(),
            watching,
        ):
            return self.fn(*self.args, **self.kwargs)

    def _conclude(self, output: Any) -> None:
        self._changes = self._find_changes()
        lasting = [change for change in self._changes if change.write is None]
        effect = self.watcher.side_effect(lasting)
        self.may_replay = effect is None and self.watcher.problem is None and self.recorder.failure is None
        """Whether only the answer of `replays` could keep it from being compiled, so far."""
        names = {change.name for change in self._changes}
        if self.may_replay and names and not self._replays(names):
            effect = self.watcher.side_effect(self._changes)
        if self.watcher.problem is None and effect is None:
            self.recorder.attempt(self._finish, output)
            self.may_replay &= self.recorder.failure is None
        self.failure = self.watcher.problem or effect or self.recorder.failure
        self.had_side_effect = effect is not None or bool(self.failure and self._changes)

    @property
    def inputs(self) -> list[torch.Tensor]:
        """The tensors from before the call that it has read."""
        return [cell.source for cell in self._inputs.values() if cell.source is not None]

    @property
    def _outputs(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def nodes_of(self, tensors: Iterable[torch.Tensor]) -> list[Node]:
        """Their values, in terms of the inputs of the trace's graph."""
        inputs = dict(zip((*self._inputs, *self.recorder.constants), self.trace.graph.inputs, strict=True))
        return ir.rebuild([self.recorder.memory.read(x, differentiable=True) for x in tensors], inputs, unnamed)

    def refuse(self, cause: str) -> None:
        """After a run that could be compiled: its eager result stands."""
        self.failure, self.may_replay, self.had_side_effect = Unsupported(cause), False, bool(self._changes)
        if self.recorder.out_of_memory is not None:
            raise self.recorder.out_of_memory

    def _find_changes(self) -> list[Change]:
        """`x.requires_grad_()` on an argument does not count: the compiled call repeats it."""
        changed = [x for x in self._constant_arguments if x.requires_grad and x.is_leaf]
        for x in changed:
            x.requires_grad_(False)
        changes = self.watcher.changes()
        for x in changed:
            x.requires_grad_()
        return changes

    def rewind(self) -> list[Expected]:
        """Undoes the run and frees its autograd graph. Returns eager's value of each result, where that is at hand."""
        expected = self._values()
        self.take_back()
        return [None] * len(expected) if self.recorder.out_of_memory else expected

    def take_back(self) -> None:
        to_completion(self._take_back)

    def _take_back(self) -> None:
        self.undo()
        self.watcher.undo(self._changes)
        self._changes = []
        for x in self._constant_arguments:
            if x.requires_grad and x.is_leaf:
                x.requires_grad_(False)

    def _values(self) -> list[Expected]:
        expected: list[Expected] = [None] * len(self.trace.results)
        for leaf, spec in zip(self.leaves, self.trace.output_specs, strict=True):
            if not (spec.is_external or spec.view_ops):
                expected[spec.position] = as_real(plain(leaf).detach())
        for write in self.trace.writes:
            target = self.externals[write.target]
            if parts := self.undo.written_parts(target):
                expected[write.result] = WrittenParts(parts, target.stride(), WrittenParts.read(parts, target.detach()))
            else:
                expected[write.result] = as_real(target.detach()).clone()
        self.leaves.clear()
        return expected

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What runs meanwhile is neither recorded nor watched."""
        token = active_tracer.set(None)
        try:
            with Unwatched(), torch_private.outside_modes(), torch_private.resolving_lazy_views(True):
                yield
        finally:
            active_tracer.reset(token)

    def copy_like(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """While paused: a clone, with its sizes spelled as those of `like`."""
        return tensor.clone()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and torch_private.starts_another_tracer(frame.f_code):
            self.recorder.stop(Unsupported("it calls torch.compile, or a higher-order op such as torch.cond"))
        if self.recorder.has_stopped and event == "call":
            return self._step_aside()
        if not self._functions.backwards.is_recording:
            self._backward.on_event(frame, event, self._differentiate_by)
        if self._backward.is_unrecorded:
            return None
        if not self._functions.backwards.is_recording:
            self.hooks.on_event(frame, event, argument)
        if event not in ("call", "return"):
            self._blind_spots.on_event(event, argument)
        elif frame.f_code is torch_private.MODULE_CALL and event == "call":
            self.modules.setdefault(id(module := frame.f_locals["self"]), module)
        elif frame.f_code is _GRAD and event == "call":
            self._differentiate_by(frame.f_locals["inputs"])
        elif event == "call" and (roots := torch_private.roots_of_created_graph(frame)):
            make_twice_differentiable(roots, self._first_autograd_node)
        elif frame.f_code is _GRADIENT_EDGE and event == "call":
            self._differentiate_by(frame.f_locals["tensor"])
        elif frame.f_code is _ENTERS_HOOKS and event == "call" and not _only_moves_tensors(frame.f_locals["self"]):
            self.recorder.fail(Unsupported("it installs saved-tensor hooks, which may change what the backward sees"))
        self._checkpoints.on_event(frame, event, argument)
        self._functions.on_event(frame, event, argument)

    def _differentiate_by(self, inputs: Any) -> None:
        for tensor in filter(self.watcher.knows, schemas.tensors_in(inputs)):
            self._differentiated.append(tensor)
            self.watcher.guard_gradient_hooks(tensor)

    def _step_aside(self) -> None:
        """Lets the rest of the call run untraced. Inside an op the modes are off the stack, and this does nothing."""
        if self._blind_spots.step_aside() and torch_private.remove_dispatch_mode(self.recorder):
            torch_private.resolve_lazy_views_again()
            self.watcher.stop()

    def _bind_input(self, tensor: torch.Tensor) -> None:
        if not self.watcher.knows(tensor):
            raise Unsupported("it uses a tensor that tgrad cannot trace back to an argument or to Python state")
        if type(plain(tensor)) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported(f"it uses a tensor of the subclass {type(tensor).__name__}")
        shape, _, dtype, device = packed_type(tensor)
        node = ir.placeholder(self.watcher.name_of(tensor), shape, dtype, device, tracked=tensor.requires_grad)
        self.transcript.add_input(plain(tensor))
        self._inputs[node] = self.recorder.memory.bind(tensor, node, external=True)

    def _before_effect(self, op: schemas.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        running = torch_private.running_autograd_sequence_number()
        if running is not None and running != self._outer_autograd_node and running < self._first_autograd_node:
            raise Unsupported("it differentiates through history that was recorded before the call")
        if op is schemas.aten.detach.default:
            self._functions.before_detach(args[0])
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in schemas.tensors_in((args, kwargs)))
        for tensor, is_declared in schemas.written(op, args, kwargs):
            self._checkpoints.check_write(cell := self.recorder.memory.alias(tensor).cell)
            if (source := cell.source) is not None:
                if recorded and is_declared and (tensor.is_floating_point() or tensor.is_complex()):
                    raise Unsupported(f"it changes `{self.watcher.name_of(source)}` in place, and with it its history")
                now = torch_private.next_autograd_sequence_number()
                self._first_writes.setdefault(id(source), now - 1 if recorded else now)  # its own node exists already
                window = self.recorder.memory.window(tensor) if args and tensor is args[0] else None
                real_args = schemas.map_instances(torch.Tensor, plain, concrete(args))
                self.undo.before_write(plain(source), window and written_part(concrete(window), op, real_args))
        if schemas.is_random(op, args, kwargs):
            self.undo.before_draw(args, kwargs)
            if self._functions.is_in_checkpoint_without_grad:  # if its replay ran eagerly, it would draw other numbers
                raise Unsupported("it draws random numbers inside a reentrant checkpoint")
            self._check_generators(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))

    def _check_generators(self, generators: Iterable[torch.Generator]) -> None:
        """A program would go on drawing from the traced call's generator, where eager starts a new one."""
        lasting = [torch.default_generator, *torch.cuda.default_generators]
        if not set(map(torch_private.generator_id, generators)) <= set(map(torch_private.generator_id, lasting)):
            raise Unsupported("it draws from a torch.Generator that it makes itself")

    def _finish(self, output: Any) -> None:
        computed = self._computed(output)
        if any(map(_may_take_tf32, computed["graph"].nodes)):
            self.watcher.guard_setting("the precision of float32 products", float32_precision)
        self.transcript.finish(self._outputs)
        states, read_in_backward = self._backward_states()
        sources, outputs, since = self.inputs, self._outputs, self._first_autograd_node
        safe_to_save = history.saved_inputs(outputs, sources, since)
        safe_to_save |= {position for position, x in enumerate(sources) if id(x) in read_in_backward}
        read_again = {unaliased(x) for node in computed["graph"].nodes if checkpoint_of(node) for x in node.inputs}
        safe_to_save |= {position for position, node in enumerate(computed["graph"].inputs) if node in read_again}
        arguments = {id(x) for x in self._arguments if not isinstance(x, torch.nn.Parameter)}
        trusted = {position for position, x in enumerate(sources) if history.is_trusted(x, self._arguments)}
        self.trace = Trace(
            **computed,
            unresolved_inputs=[position for position, tensor in enumerate(sources) if not is_resolved(tensor)],
            generators=self.undo.generators,
            transcript=self.transcript,
            differentiated_inputs=sorted({self._external_position(x) for x in self._differentiated}),
            made_to_require_grad=[self._external_position(x) for x in self._constant_arguments if x.requires_grad],
            safe_to_save=safe_to_save,
            trusted=trusted - safe_to_save,
            gradient_sources=history.gradient_sources(outputs, sources, since),
            backward_states=states,
            op_count=self.recorder.ops.total,
            activations={at for at, x in enumerate(sources) if id(x) in arguments or x.grad_fn is not None},
        )

    def _computed(self, output: Any) -> dict[str, Any]:
        """The fields of the trace that say what the call computes and returns."""
        watcher = self.watcher
        origins = Origins(watcher.knows, watcher.is_constant, self._new_objects.__contains__, watcher.holder_of)
        hooked_inputs = [f"the hooks of {watcher.name_of(x)}" for x in self.hooks.changed_inputs]
        if hooked_inputs and self._differentiated:
            raise Unsupported("it registers a hook on one of its inputs, and takes gradients itself")
        effects = Effects(self._changes, hooked_inputs) if self._changes or hooked_inputs else None
        value = (output, Effects.operands(self._changes)) if effects else output
        structure = Structure(value, origins, self.hooks.registrations())
        self.leaves = structure.leaves
        self.watcher.pin_addresses_in(structure.constants)
        recorder, constants = self.recorder, self.recorder.constants
        for tensor in (*self._outputs, *self._differentiated):
            recorder.memory.alias(tensor)
        self.externals = list(self.inputs)
        results, output_specs = plan_outputs(self.leaves, recorder.memory, self._external_position)
        for leaf, spec in zip(self.leaves, output_specs, strict=True):
            if not spec.is_external:
                node = self._backward.with_freed_history(leaf, results[spec.position].node, list(self._inputs))
                results[spec.position] = results[spec.position]._replace(node=node)
        writes = self._add_written_inputs(results)
        inputs = [*self._inputs, *constants]
        finder = CutFinder(recorder.memory, inputs, results)
        output_specs = finder.add_outputs(self.leaves, output_specs)
        differentiable = [y for y in self._outputs if not self._backward.has_freed(y)] if self.hooks.count else []
        hooked = self.hooks.add_cuts(finder, differentiable, self._first_autograd_node)
        recorder.check_unused_ops(self._inputs, [result.node for result in results])
        graph, cuts = finder.finish(sorted({*recorder.checks, *recorder.draws.calls}, key=lambda node: node.serial))
        results = [result._replace(node=node) for result, node in zip(results, graph.outputs, strict=True)]
        return {
            "graph": graph,
            "cuts": cuts,
            "hooked": hooked,
            "has_hooks": bool(self.hooks.count),
            "input_strides": [*map(real_strides, self.inputs), *(tensor.stride() for tensor in constants.values())],
            "constants": list(constants.values()),
            "results": results,
            "writes": writes,
            "output_specs": output_specs,
            "build": structure.build,
            "effects": effects,
            "random": recorder.random,
            "depends_on_values": bool(recorder.checks) or recorder.data_dependent,
        }

    def _add_written_inputs(self, results: list[Result]) -> list[Write]:
        """Appends the new value of each input that the call wrote to."""
        sources = self.inputs
        outputs = self._outputs
        last_save = history.last_save(outputs, self._first_autograd_node) if self._first_writes else -1
        writes = []
        for position, (node, cell) in enumerate(self._inputs.items()):
            if sources[position].requires_grad != node.tracked:
                raise Unsupported(f"it changes whether `{node.attrs.name}` requires grad")
            if cell.written:
                is_late = self._first_writes.get(id(sources[position]), -1) > last_save
                writes.append(Write(position, len(results), cell.bumped_version, is_late))
                strides = dense_strides(node.shape, cell.type.strides)
                results.append(Result(ir.stop_gradient(cell.value), strides, cell.is_complex, written_input=position))
        return writes

    def _backward_states(self) -> tuple[list[BackwardState], set[int]]:
        """What the custom backwards read, and the ids of the tensors among that."""
        self._functions.backwards.check_unchanged()
        states, read = {}, set[int]()
        for function, roots, watcher, storages in self._functions.backwards.readers:
            known = [x for x in watcher.tensors() if self.watcher.knows(x) and self.recorder.memory.knows(x)]
            tensors = [x for x in known if torch_private.storage_id(x) in storages]
            guard, places = watcher.guard(tensors, with_modes=False), tuple(map(self._external_position, roots))
            states[function, guard.source, places] = state = BackwardState(function, guard, places)
            self.backward_readers[id(state)], watcher.on_frame = (watcher, tensors), None
            read.update(map(id, tensors))
        return list(states.values()), read

    def _external_position(self, value: Any) -> int:
        """Where `value` is among the externals, to which it is added if it is new."""
        for position, known in enumerate(self.externals):
            if known is value:
                return position
        self.externals.append(value)
        return len(self.externals) - 1
