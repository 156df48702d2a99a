"""Ops without a lowering run as library calls. Their derivative is torch's own formula, recorded as a graph."""

from __future__ import annotations

import contextlib
import enum
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import cudnn_rnn, schemas, values
from tgrad.frontend.schemas import Op, tensors_in
from tgrad.frontend.undo import Generator, generators_of
from tgrad.frontend.values import as_real, library_type, plain
from tgrad.ir import Node, TensorType
from tgrad.ir.calls import copied_as, result
from tgrad.ir.conditions import Condition
from tgrad.ir.size import Symbol, concrete, symbols_in
from tgrad.ir.strides import dense_strides, span

Function = Callable[..., Sequence[torch.Tensor]]
FLAG = TensorType((), (), torch.bool, torch.device("cpu"))
_ALIGNMENT = 16  # bytes; the widest access that a library's kernel makes
_KEPT_SAMPLE_SIZE = 1 << 16
_READ_GRAD_MODE = {"mkldnn_rnn_layer"}  # without it, they leave out the workspace that their backward op needs


class Formula(NamedTuple):
    """Gradients of one library call, in terms of placeholders for its operands, results and cotangents."""

    operands: Sequence[Node]
    results: Sequence[Node]
    cotangents: Sequence[Node | None]
    gradients: Sequence[Node | None]
    conditions: Sequence[Condition] = ()  # on symbols, under which it holds


Derivative = Callable[[Node, Sequence[Node | None], Sequence[bool]], list[Node | None]]
RecordFormula = Callable[["LibraryRoutine", tuple[bool, ...], tuple[bool, ...]], Formula | None]


class OpCall(NamedTuple):
    """The one op that most routines call, as data, so that a program can call it without the routine."""

    op: Op
    args: Sequence[Any]  # with a Slot for each operand
    kwargs: Mapping[str, Any]
    alignments: Mapping[int, int]  # what an operand's storage offset must be a multiple of
    result_paths: Sequence[str]  # the subscripts that pick each result from what the op returns


@dataclass(eq=False)
class LibraryRoutine:
    name: str
    function: Function
    operands: Sequence[TensorType]
    results: Sequence[TensorType]
    random: bool = False
    record_formula: RecordFormula | None = None
    signature: Hashable = None  # equal for routines that share their formulas
    known_operands: Mapping[int, torch.Tensor] = field(default_factory=dict)
    generators: Sequence[Generator] = ()  # those that it may draw from
    op_call: OpCall | None = None
    linear_in: Sequence[int] = ()  # operands in each of which it is known to be linear
    constant_operands: Sequence[int] = ()  # those that the op refuses if they require grad, such as a mask
    is_symbolic: bool = False
    may_resize: bool = False  # its results may come out at other sizes than these, which are then a guess
    has_sparse_gradient: bool = False
    is_sparse: bool = False  # it computes such a gradient
    binds: Mapping[Symbol, tuple[int, int]] = field(default_factory=dict)  # see `ir.calls.bindings`
    own_derivative: Derivative | None = None  # for an op that torch cannot differentiate

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.function(*tensors)

    @property
    def is_repeatable(self) -> bool:
        """Whether a backward pass may run it again: one of torch's own, which neither draws nor finds a size."""
        return self.record_formula is not None and not (self.random or self.binds)

    def samples(self) -> list[torch.Tensor]:
        """Operands to run on while the formula is recorded. Small index tensors are the ones seen in tracing."""
        known = self.known_operands
        return [copied_as(known[at], like) if at in known else sample(like) for at, like in enumerate(self.operands)]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        if self.own_derivative is not None:
            return self.own_derivative(node, cotangents, needed)
        present = tuple(g is not None for g in cotangents)
        formula = self.record_formula(self, present, tuple(needed)) if self.record_formula else None
        if formula is None:
            return self._run_again_under_autograd(node, cotangents, needed)
        replaced = dict(zip(formula.operands, node.inputs, strict=True))
        replaced |= {placeholder: result(node, at) for at, placeholder in enumerate(formula.results)}
        replaced |= {
            a: b for a, b in zip(formula.cotangents, cotangents, strict=True) if a is not None and b is not None
        }
        built = iter(ir.rebuild([g for g in formula.gradients if g is not None], replaced))
        return [None if g is None else next(built) for g in formula.gradients]

    def _run_again_under_autograd(
        self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]
    ) -> list[Node | None]:
        """For formulas that read values or are not ours to record: slower, and right for any op."""
        if self.random:
            raise Unsupported(f"tgrad cannot record the derivative of the random op {self.name}")
        given = {at: g for at, g in enumerate(cotangents) if g is not None}
        wanted = [at for at, need in enumerate(needed) if need]
        count = len(self.operands)

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            nested = torch.is_grad_enabled()
            with default_autograd():
                xs = [x.view_as(x) if nested and x.requires_grad else x.detach() for x in tensors[:count]]
                leaves = [xs[at].requires_grad_() for at in wanted]
                ys = self.function(*xs)
                pairs = [(ys[at], g) for at, g in zip(given, tensors[count:], strict=True) if ys[at].requires_grad]
                # An empty tensor counts as contiguous at any strides, and then cannot be viewed as complex.
                pairs = [(y, g if g.numel() else g.clone(memory_format=torch.contiguous_format)) for y, g in pairs]
                if not pairs:
                    return [torch.zeros_like(x) for x in leaves]
                outputs, seeds = zip(*pairs, strict=True)
                found = torch.autograd.grad(outputs, leaves, seeds, create_graph=nested, materialize_grads=True)
            return [g.resolve_neg().clone() for g in found]

        operands = [*self.operands, *(_dense(self.results[at]) for at in given)]
        routine = LibraryRoutine(f"{self.name}_vjp", function, operands, [_dense(self.operands[at]) for at in wanted])
        routine.is_sparse = self.has_sparse_gradient
        gradients = dict(zip(wanted, ir.library(routine, [*node.inputs, *given.values()]), strict=True))
        return [gradients.get(at) for at in range(count)]


def _dense(tensor: TensorType) -> TensorType:
    return tensor._replace(strides=dense_strides(tensor.shape, tensor.strides))


def sample(like: TensorType) -> torch.Tensor:
    like = concrete(like)
    fill = 0.5 if like.dtype.is_floating_point else 0
    memory = torch.full((span(like.shape, like.strides),), fill, dtype=like.dtype, device=like.device)
    return memory.as_strided(like.shape, like.strides).detach()


@contextlib.contextmanager
def default_autograd() -> Iterator[None]:
    """Autograd on, and none of the caller's autocast or saved-tensor hooks."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_private.without_autocast(),
        torch_private.without_saved_tensor_hooks(),
    ):
        yield


Caller = Callable[[list[torch.Tensor]], Any]
as_arguments: ContextVar[Callable[[Any], Any]] = ContextVar("as_arguments", default=concrete)
"""How a routine hands its symbolic numbers to its op. They stay symbolic while its derivative is recorded."""


def bound_to_slots(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Caller, list[torch.Tensor], Any]:
    """One call as a function of its distinct tensors, packed if complex; those tensors; and its slotted arguments."""
    (slotted_args, slotted_kwargs), operands = schemas.with_slots((tuple(args), dict(kwargs)))
    complexes = [at for at, tensor in enumerate(operands) if tensor.is_complex()]
    run = cudnn_rnn.run_forward if op is cudnn_rnn.FORWARD else op
    slotted, is_symbolic = (slotted_args, slotted_kwargs), bool(symbols_in((args, kwargs)))

    def call_op(tensors: list[torch.Tensor]) -> Any:
        for at in complexes:
            tensors[at] = _as_complex(tensors[at])
        given, keywords = as_arguments.get()(slotted) if is_symbolic else slotted
        return run(
            *schemas.filled(given, tensors), **{name: schemas.filled(x, tensors) for name, x in keywords.items()}
        )

    return call_op, operands, slotted


def raised_by_op(error: Exception) -> bool:
    """Whether the op of a library call raised it."""
    return any(torch_private.calls_an_op(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__))


def realigned(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    return copied_as(tensor, like) if torch_private.is_in_memory(tensor) else tensor


def as_flag(holds: bool) -> torch.Tensor:
    return torch.tensor(holds, device="cpu")


def _in_grad_mode(call: Caller) -> Caller:
    def call_in_grad_mode(tensors: list[torch.Tensor]) -> Any:
        tensors = tensors if torch.is_grad_enabled() else [tensor.detach() for tensor in tensors]
        with torch.enable_grad():
            return call(tensors)

    return call_in_grad_mode


def routine_for(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any, record_formula: RecordFormula | None
) -> tuple[LibraryRoutine, list[torch.Tensor], list[torch.Tensor]]:
    """A pure routine for one call, with its operand tensors and the tensors that its results stand for.

    Arguments that the op writes are copied first and returned after its fresh results. If Python got anything but
    tensors from it, the last result is a flag: whether that is what it was in tracing.
    """
    call, operands, slotted = bound_to_slots(op, args, kwargs)
    reads_grad_mode = schemas.name_of(op) in _READ_GRAD_MODE and torch.is_grad_enabled()
    if reads_grad_mode:
        call = _in_grad_mode(call)
    types = [library_type(tensor) for tensor in operands]
    places = {id(tensor): at for at, tensor in enumerate(operands)}
    writes = list(dict.fromkeys(places[id(tensor)] for tensor, _ in schemas.written(op, args, kwargs)))
    fresh = [at for at, tensor in enumerate(tensors_in(output)) if places.get(id(tensor)) not in writes]
    results = [tensor for at, tensor in enumerate(tensors_in(output)) if at in fresh] + [operands[at] for at in writes]
    must_copy = schemas.is_view(op)
    # The numbers that torch's own ops return beside tensors are sizes.
    expected = _numbers_in(output)
    has_flag = not results or (op.namespace != "aten" and bool(expected))
    # A program leaves out copies, so an operand that eager had aligned may arrive as a slice that is not.
    alignments = {
        at: _ALIGNMENT // types[at].dtype.itemsize
        for at, tensor in enumerate(operands)
        if plain(tensor).storage_offset() * tensor.element_size() % _ALIGNMENT == 0
    }
    is_resolved = all(map(values.is_resolved, (*operands, *results))) and op is not cudnn_rnn.FORWARD
    is_direct = is_resolved and op.namespace == "aten" and not (writes or must_copy or has_flag or reads_grad_mode)

    def function(*packed: torch.Tensor) -> list[torch.Tensor]:
        tensors = list(packed)
        for at, elements in alignments.items():
            if tensors[at].storage_offset() % elements:
                tensors[at] = realigned(tensors[at], types[at])
        for at in writes:
            tensors[at] = tensors[at].clone()
        returned = call(tensors)
        found = list(tensors_in(returned))
        new = [found[at].clone() if must_copy else found[at] for at in fresh]
        written = [tensors[at] for at in writes]
        found = [as_real(tensor) for tensor in (*new, *written)]
        return [*found, as_flag(_numbers_in(returned) == expected)] if has_flag else found

    known = {
        at: plain(tensor).clone()
        for at, tensor in enumerate(operands)
        if not types[at].dtype.is_floating_point and plain(tensor).numel() <= _KEPT_SAMPLE_SIZE
    }
    is_random = schemas.is_random(op, args, kwargs)
    follows_from_types = op.namespace == "aten" and not schemas.shape_depends_on_values(op, args)
    result_types = [_dense(library_type(tensor)) for tensor in results]
    symbols = symbols_in((slotted, types, result_types))
    routine = LibraryRoutine(
        schemas.name_of(op),
        function,
        types,
        [*result_types, FLAG] if has_flag else result_types,
        random=is_random,
        # Another library's op may have effects, so it is never run on made-up operands.
        record_formula=record_formula if follows_from_types else None,
        signature=(op, repr(slotted), symbols, tuple(types), tuple(tensor.is_complex() for tensor in operands)),
        known_operands=known,
        generators=generators_of(args, kwargs) if is_random else (),
        op_call=OpCall(op, slotted[0], slotted[1], alignments, list(_paths_to_tensors(output))) if is_direct else None,
        linear_in=_linear_operands(op, len(operands)),
        constant_operands=[mask.position] if (mask := schemas.argument(op, "attn_mask", *slotted)) is not None else (),
        is_symbolic=bool(symbols),
        has_sparse_gradient=any(schemas.argument(op, name, args, kwargs) is True for name in ("sparse", "sparse_grad")),
        may_resize=bool(symbols) or not follows_from_types,
    )
    return routine, operands, results


def _linear_operands(op: Op, count: int) -> Sequence[int]:
    name = schemas.name_of(op) if op.namespace == "aten" else ""
    if name in ("convolution", "linalg_cross") and count == 2:
        return 0, 1
    if name in ("linalg_solve_triangular", "cholesky_solve") and count == 2:
        return (0,) if name == "cholesky_solve" else (1,)  # the right-hand side
    return (0,) if name.endswith("_backward") or name.startswith("_fft_") else ()  # a backward op, in its cotangent


def _paths_to_tensors(output: Any) -> Iterator[str]:
    if isinstance(output, torch.Tensor):
        yield ""
    elif isinstance(output, list | tuple):
        yield from (f"[{at}]{path}" for at, item in enumerate(output) for path in _paths_to_tensors(item))


def _numbers_in(output: Any) -> list[Any]:
    """All that an op returned besides tensors."""
    if isinstance(output, list | tuple):
        return [number for item in output for number in _numbers_in(item)]
    return [] if output is None or isinstance(output, torch.Tensor) else [output]


def _as_complex(packed: torch.Tensor) -> torch.Tensor:
    if packed.stride(-1) != 1 or any(n % 2 for n in (packed.storage_offset(), *packed.stride()[:-1])):
        packed = packed.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(packed)


class Transfer(enum.Enum):
    """How a tensor gets to another device."""

    BLOCKING = enum.auto()
    NON_BLOCKING = enum.auto()
    AS_NUMBER = enum.auto()  # as a kernel's argument, which neither waits for the device nor breaks graph capture


def transferred(x: Node, device: torch.device, how: Transfer = Transfer.BLOCKING) -> Node:
    """`x` on another device. A copy to the CPU always waits, since the program may go on to read it."""
    if x.device == device:
        return x
    if (value := ir.constant_of(x)) is not None:
        return ir.full(value, x.shape, x.dtype, device)
    return _transfer(x, device, Transfer.BLOCKING if device.type == "cpu" else how)


def _transferred_back(g: Node, y: Node, x: Node, device: torch.device, how: Transfer) -> Node:
    return transferred(g, x.device)


@ir.differentiated_by(_transferred_back)
def _transfer(x: Node, device: torch.device, how: Transfer) -> Node:
    def function(tensor: torch.Tensor) -> list[torch.Tensor]:
        if how is Transfer.AS_NUMBER:
            return [torch.full((), tensor.item(), dtype=tensor.dtype, device=device)]
        return [tensor.to(device, non_blocking=how is Transfer.NON_BLOCKING)]

    source = TensorType(x.shape, dense_strides(x.shape), x.dtype, x.device)
    return ir.library(LibraryRoutine("to_device", function, [source], [source._replace(device=device)]), [x])[0]
