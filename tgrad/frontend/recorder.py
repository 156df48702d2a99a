"""Records ATen calls as IR while they run for real."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported, as_unsupported
from tgrad.frontend import lowerings, schemas
from tgrad.frontend.aliasing import Cell, Memory, Step
from tgrad.frontend.guards import user_line
from tgrad.frontend.hollow import is_out_of_memory, run_hollow
from tgrad.frontend.library import (
    Formula,
    LibraryRoutine,
    plain_autograd,
    random_keys,
    routine_for,
    sample,
    transferred,
)
from tgrad.frontend.lowerings.registry import ON_EMPTY, Site
from tgrad.frontend.lowerings.slopes import constant_in, overwriting
from tgrad.frontend.schemas import Op, aten, map_instances, tensors_in
from tgrad.frontend.transcript import Transcript
from tgrad.frontend.values import Complex, Value, convert, pack, packed_type, unpack
from tgrad.ir import Node, TensorType
from tgrad.ir.strides import may_overlap

_METADATA_QUERIES = {
    "is_same_size",
    "_fused_sdp_choice",
    "_has_compatible_shallow_copy_type",
    "_use_cudnn_ctc_loss",
    "_has_same_storage_numel",
}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These never read their first argument, and yet eager gives it a gradient of zeros.
_OVERWRITING = {"copy", "fill", "zero", "uniform", "bernoulli", "exponential", "random"}
_KEPT_FORMULAS = 512
_LONGEST_FORMULA = 64  # more ops are a loop in torch, as over a matrix's columns, with little to fuse
MAX_OPS = 20_000  # in one call, not counting views


class Recorder(torch_private.DispatchMode):
    """Never disturbs the run: after the first thing that it cannot follow, it keeps the cause and only passes calls on.

    `on_unknown` binds a tensor that no recorded op made. `before_effect(op, args, kwargs)` runs ahead of each op.
    """

    def __init__(
        self,
        on_unknown: Callable[[torch.Tensor], None],
        before_effect: Callable[[Op, Sequence[Any], Mapping[str, Any]], None] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory(on_unknown)
        self.failure: Unsupported | None = None
        self.checks: list[Node] = []
        self.constants: dict[Node, torch.Tensor] = {}
        self.library_results: list[list[Node]] = []
        self.random = False
        self.op_count = 0
        self.is_full = False
        self.data_dependent = False  # some shape came from values
        self.accepts_literals = True
        self.out_of_memory: Exception | None = None  # if set, the run's results are hollow
        self.new_views: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # (source, view), while someone asks
        self.transcript = Transcript()
        self._before_effect = before_effect
        self._blank: set[Cell] = set()  # from `empty`, and not used since
        self._keys: dict[torch.device, Iterator[Node]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self, torch_private.resolving_lazy_views(False):
            yield

    def detach(self) -> None:
        """Drops the callbacks, once the run is over."""
        self._before_effect = self.memory.on_unknown = None

    def fail(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = as_unsupported(error).with_traceback(None)  # whose frames hold tensors
            self.failure.where = self.failure.where or user_line()

    def attempt(self, action: Callable[..., None], *args: Any) -> None:
        if self.failure is None:
            try:
                action(*args)
            except Exception as error:
                self.fail(error)

    def __torch_dispatch__(self, op: Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_full:
            return op(*args, **kwargs)
        hook = sys.getprofile()
        if callable(hook):  # before Python 3.12 cProfile's is not, and could not be put back
            sys.setprofile(None)
        try:
            with torch_private.without_torch_function(), torch_private.resolving_lazy_views(True):
                if self.failure is None and torch_private.is_composite(op):  # autograd expands these, when it runs
                    with self.recording():
                        return torch_private.expand_composite(op, *args, **kwargs)
                if any(self.memory.is_protected(tensor) for tensor, _ in schemas.written(op, args, kwargs)):
                    raise RuntimeError("it writes to a tensor that it did not create")
                self.attempt(self._prepare, op, args, kwargs)
                output = self._run(op, args, kwargs)
                if self.failure is None:
                    self.attempt(self.transcript.add_call, op, args, kwargs, output)
                    with ir.coming_from(ir.Origin(schemas.name_of(op), user_line())):
                        self.attempt(self._record, op, args, kwargs, output)
                return output
        finally:
            if callable(hook):
                sys.setprofile(hook)

    def _run(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if self.failure is not None or not is_out_of_memory(error):
                raise
            self.out_of_memory = error.with_traceback(None)
        return run_hollow(op, args, kwargs, self.out_of_memory)

    def _prepare(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.namespace in ("c10d", "_c10d_functional"):
            raise Unsupported(f"it communicates with other processes through {op}")
        self.op_count += not schemas.is_view(op)
        if self.op_count > MAX_OPS:
            self.is_full = True
            raise Unsupported(f"it runs more than {MAX_OPS:,} ops, which is the limit for one graph")
        if op is not aten.lift_fresh.default:
            for tensor in tensors_in((args, kwargs)):
                if (cell := self.memory.alias(tensor).cell) in self._blank:
                    self._blank.remove(cell)
                    if tensor.count_nonzero():
                        raise Unsupported("one of its ops fills a tensor in C++, where tgrad cannot see it")
        if self._before_effect:
            self._before_effect(op, args, kwargs)

    def _record(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        name = schemas.name_of(op)
        if op.namespace == "profiler" or name in _METADATA_QUERIES:
            return
        if op is aten.lift_fresh.default:
            self._record_literal(output)
        elif op is aten.detach.default:
            self.memory.bind_detached(output, args[0])
        elif op is aten._local_scalar_dense.default and not args[0].is_complex():
            self._check(self.memory.read(args[0], differentiable=False), output)
        elif torch.Tag.inplace_view in op.tags:
            self._record_reshaping_in_place(op, args, kwargs)
        elif schemas.is_view(op):
            for position, view in enumerate(tensors_in(output)):
                self.memory.bind_view(view, args[0], self._step(op, args, kwargs, output, position))
                if self.new_views is not None:
                    self.new_views.append((args[0], view))
        elif name in _UNINITIALISED:
            shape, strides, dtype, device = packed_type(output)
            if may_overlap(shape, strides):
                raise Unsupported("it makes a tensor whose elements share memory")
            output.zero_()  # so that the two runs can be compared
            self._store(output, ir.full(0, shape, dtype, device), schemas.written(op, args, kwargs))
            if output.is_cpu and not self.out_of_memory and self.memory.alias(output).cell.source is None:
                self._blank.add(self.memory.alias(output).cell)
        else:
            self.random |= schemas.is_random(op, args, kwargs)
            if not self._record_lowered(op, args, kwargs, output):
                self._record_library(op, args, kwargs, output)

    def _check(self, value: Node, seen: ir.Scalar) -> None:
        if ir.constant_of(value) is None:
            self.checks.append(ir.expect(value, seen))

    def _record_literal(self, tensor: torch.Tensor) -> None:
        if not self.accepts_literals:
            raise Unsupported(
                "it builds a tensor from an array, or from a list of tensors, which tgrad cannot see into"
            )
        shape, _, dtype, device = packed_type(tensor)
        if tensor.numel() == 1 and not tensor.is_complex() and not tensor.is_meta:
            value = ir.full(tensor.item(), shape, dtype, device)
        else:
            value = ir.placeholder("constant", shape, dtype, device, tracked=False)
            self.constants[value] = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).clone()
        self.memory.bind(tensor, value)

    def _record_reshaping_in_place(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        tensor, twin = args[0], schemas.functional_twin(op)
        if op is aten.as_strided_.default and self.memory.restride(tensor):
            return
        if twin is None or twin not in lowerings.REAL or self.memory.alias(tensor).cell.source is tensor:
            raise Unsupported(f"it changes a tensor's shape or storage in place with {schemas.name_of(op)}")
        self.memory.bind_view(tensor, tensor, self._step(twin, args, kwargs, tensor, 0))

    def _step(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any, position: int) -> Step:
        source, *rest = args
        dtype, several = source.dtype, not isinstance(output, torch.Tensor)
        view = output[position] if several else output
        site = Site([TensorType.of(view)], _no_key, position=position)

        def replay(tensor: torch.Tensor) -> torch.Tensor:
            replayed: torch.Tensor = op(tensor, *rest, **kwargs)[position] if several else op(tensor, *rest, **kwargs)
            return replayed

        if schemas.name_of(op) == "as_strided":
            return lowerings.strided_step(self.memory.alias(source), source, view, replay)
        lowering = (lowerings.COMPLEX if dtype.is_complex or view.is_complex() else lowerings.REAL).get(op)
        if lowering is not None:
            return Step(lambda node: pack(lowering(site, unpack(node, dtype), *rest, **kwargs)), replay)
        routine, _, _ = routine_for(op, args, kwargs, output, record_formula)
        return Step(lambda node: ir.library(routine, [node])[position], replay, writable=False)

    def _record_lowered(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> bool:
        results, touched = list(tensors_in(output)), list(tensors_in((args, kwargs, output)))
        table = lowerings.COMPLEX if any(tensor.is_complex() for tensor in touched) else lowerings.REAL
        writes = schemas.written(op, args, kwargs)
        outs = schemas.out_parameters(op)
        lowered_op = schemas.functional_twin(op) if outs or (writes and op not in table) else op
        inputs = {name: value for name, value in kwargs.items() if name not in outs}
        if (
            lowered_op not in table
            or not results
            or any(isinstance(x, torch.Generator) for x in (*args, *inputs.values()))
        ):
            return False
        site = Site([TensorType.of(tensor) for tensor in results], self._random_key)
        operands = list(tensors_in((args, inputs)))

        def value_of(tensor: torch.Tensor) -> Value:
            return unpack(transferred(self.memory.read(tensor), site.device), tensor.dtype)

        if not any(tensor.numel() for tensor in (*results, *(tensor for tensor, _ in writes))):
            nothing = [ir.full(0, shape, dtype, device) for shape, _, dtype, device in map(packed_type, results)]
            values = constant_in(nothing, [self.memory.read(tensor) for tensor in operands])
        elif lowered_op not in ON_EMPTY and not all(tensor.numel() for tensor in (results[0], *operands)):
            return False
        else:
            call_args, call_kwargs = map_instances(torch.Tensor, value_of, (args, inputs))
            lowered = table[lowered_op](site, *call_args, **call_kwargs)
            if lowered is NotImplemented:
                return False
            pairs = [(lowered, output)] if isinstance(output, torch.Tensor) else zip(lowered, output, strict=True)
            values = [_fitted(value, tensor) for value, tensor in pairs if tensor is not None]
            if schemas.name_of(op).removesuffix("_") in _OVERWRITING and self.memory.is_whole(args[0]):
                values = [overwriting(self.memory.read(args[0]), values[0])]
        for position, value in site.writes.items():
            self._store(args[position], _fitted(value, args[position]), writes)
        for tensor, value in zip(results, values, strict=True):
            self._store(tensor, value, writes)
        return True

    def _record_library(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if op.namespace != "aten" and output is None and not schemas.written(op, args, kwargs):
            raise Unsupported(f"it calls {op}, which returns nothing and so must have an effect")
        routine, operands, results = routine_for(op, args, kwargs, output, record_formula)
        writes = schemas.written(op, args, kwargs)
        memories = {torch_private.storage_id(tensor) for tensor in operands}
        for tensor in results:
            if torch_private.storage_id(tensor) in memories and not any(tensor is x for x, _ in writes):
                raise Unsupported(f"{op} returned one of its arguments without saying so in its schema")
        nodes = [self.memory.read(tensor) for tensor in operands]
        # An `out=` tensor may just have been resized, and its old value is never read.
        nodes = [
            node if node.shape == like.shape else ir.full_like(node, 0, like.shape)
            for node, like in zip(nodes, routine.operands, strict=True)
        ]
        values = ir.library(routine, nodes)
        self.library_results.append(values)
        self.data_dependent |= schemas.shape_depends_on_values(op, args)
        if not results:
            self._check(values[0], True)
        for tensor, value in zip(results, values, strict=False):
            self._store(tensor, value, writes)

    def _store(self, tensor: torch.Tensor, value: Node, writes: Sequence[tuple[torch.Tensor, bool]]) -> None:
        openly = next((openly for written, openly in writes if written is tensor), None)
        if openly is None:
            self.memory.bind(tensor, value)
        elif self.memory.read(tensor, differentiable=False).shape == value.shape:
            self.memory.write(tensor, value, openly=openly)
        elif (cell := self.memory.alias(tensor).cell).source is None and cell.value.numel == 0:
            self.memory.bind(tensor, value)
        else:
            raise Unsupported("it resizes an `out=` tensor")

    def _random_key(self, device: torch.device) -> Node:
        return next(self._keys.setdefault(device, random_keys(device)))


def _no_key(device: torch.device) -> NoReturn:
    raise ValueError("a view draws no random numbers")


def _fitted(value: Value, tensor: torch.Tensor) -> Node:
    """A lowering's result in eager's dtype and shape. It may have kept reduced axes, or not yet be broadcast."""

    def fit(node: Node) -> Node:
        return (ir.reshape if node.numel == tensor.numel() else ir.broadcast)(node, tuple(tensor.shape))

    shape, _, dtype, device = packed_type(tensor)
    if not tensor.numel():
        return ir.full(0, shape, dtype, device)
    value = convert(value, tensor.dtype)
    return pack(Complex(fit(value.re), fit(value.im))) if isinstance(value, Complex) else fit(value)


_formulas: dict[Any, Formula | None] = {}


def record_formula(routine: LibraryRoutine, present: tuple[bool, ...], needed: tuple[bool, ...]) -> Formula | None:
    """Torch's derivative of a library call, or None if it is long or depends on the operands' values."""
    key = (routine.signature, present, needed, torch.are_deterministic_algorithms_enabled())
    if key not in _formulas:
        if len(_formulas) >= _KEPT_FORMULAS:
            _formulas.clear()
        devices = {x.device for x in routine.results if x.device.type == "cuda"} if routine.random else ()
        try:
            with plain_autograd(), torch.random.fork_rng(devices), torch.autograd.set_multithreading_enabled(False):
                _formulas[key] = _recorded_formula(routine, present, needed)
        except (RuntimeError, IndexError, Unsupported):  # no formula, or one that rejects the made-up operands
            _formulas[key] = None
    return _formulas.get(key)


def _recorded_formula(routine: LibraryRoutine, present: Sequence[bool], needed: Sequence[bool]) -> Formula | None:
    def refuse(tensor: torch.Tensor) -> None:
        raise Unsupported("the formula uses a tensor of unknown origin")

    recorder = Recorder(refuse)

    def stand_in(tensor: torch.Tensor, tracked: bool) -> Node:
        node = ir.placeholder("operand", tensor.shape, tensor.dtype, tensor.device, tracked=tracked)
        recorder.memory.bind(tensor.requires_grad_(node.tracked), node, external=True)
        return node

    tensors = routine.samples()
    operands = [stand_in(tensor, True) for tensor in tensors]
    seeds = {at: sample(like) for at, like in enumerate(routine.results) if present[at]}
    cotangents = [stand_in(seeds[at], True) if at in seeds else None for at in range(len(present))]
    wanted = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
    with recorder.recording():
        outputs = routine(*tensors)
        recorder.random = False
        found = torch.autograd.grad(
            [outputs[at] for at in seeds], wanted, list(seeds.values()), create_graph=True, allow_unused=True
        )
    if recorder.failure or recorder.checks or recorder.constants or recorder.random or recorder.data_dependent:
        return None
    if recorder.op_count > _LONGEST_FORMULA:
        return None
    gradients = iter([None if g is None else recorder.memory.read(g) for g in found])
    return Formula(operands, recorder.library_results[0], cotangents, [next(gradients) if n else None for n in needed])
