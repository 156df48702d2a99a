"""Ops without a lowering run as library calls. Their derivative is torch's own formula, recorded as a graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.schemas import Op, map_instances, tensors_in
from tgrad.frontend.values import as_real, packed_type
from tgrad.ir import Node, TensorType
from tgrad.ir.calls import result
from tgrad.ir.strides import dense_strides, span

Function = Callable[..., Sequence[torch.Tensor]]
_KEPT_SAMPLE_SIZE = 1 << 16
_KEY_WORDS = 4  # two are used; four keep every key aligned alike
_KEYS_PER_CALL = 16
_READ_GRAD_MODE = {"mkldnn_rnn_layer"}  # without it, they leave out the workspace that their backward op needs


class Formula(NamedTuple):
    """Gradients of one library call, in terms of stand-ins for its operands, results and cotangents."""

    operands: Sequence[Node]
    results: Sequence[Node]
    cotangents: Sequence[Node | None]
    gradients: Sequence[Node | None]


RecordFormula = Callable[["LibraryRoutine", tuple[bool, ...], tuple[bool, ...]], Formula | None]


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

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.function(*tensors)

    def samples(self) -> list[torch.Tensor]:
        """Operands to run on while the formula is recorded. Small index tensors are the ones seen in tracing."""
        return [self.known_operands.get(at, sample(operand)) for at, operand in enumerate(self.operands)]

    def derivative(self, node: Node, cotangents: Sequence[Node | None], needed: Sequence[bool]) -> list[Node | None]:
        present = tuple(g is not None for g in cotangents)
        formula = self.record_formula(self, present, tuple(needed)) if self.record_formula else None
        if formula is None:
            return self._run_again_under_autograd(node, cotangents, needed)
        replaced = dict(zip(formula.operands, node.inputs, strict=True))
        replaced |= {stand_in: result(node, at) for at, stand_in in enumerate(formula.results)}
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
            with plain_autograd():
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
        gradients = dict(zip(wanted, ir.library(routine, [*node.inputs, *given.values()]), strict=True))
        return [gradients.get(at) for at in range(count)]


def _dense(tensor: TensorType) -> TensorType:
    return tensor._replace(strides=dense_strides(tensor.shape, tensor.strides))


def sample(like: TensorType) -> torch.Tensor:
    fill = 0.5 if like.dtype.is_floating_point else 0
    memory = torch.full((span(like.shape, like.strides),), fill, dtype=like.dtype, device=like.device)
    return memory.as_strided(like.shape, like.strides).detach()


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Autograd on, and none of the caller's autocast or saved-tensor hooks."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_private.without_autocast(),
        torch_private.without_saved_tensor_hooks(),
    ):
        yield


class _Slot(NamedTuple):
    position: int


Call = Callable[[Sequence[torch.Tensor]], Any]


def _bound(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """`op`, with tensors put into the slots among its arguments. This runs on every call, so it searches no further."""
    holes = [at for at, value in enumerate(args) if _has_slot(value)]
    named_holes = [name for name, value in kwargs.items() if _has_slot(value)]

    def call(tensors: Sequence[torch.Tensor]) -> Any:
        call_args, call_kwargs = list(args), dict(kwargs)
        for at in holes:
            call_args[at] = _filled(args[at], tensors)
        for name in named_holes:
            call_kwargs[name] = _filled(kwargs[name], tensors)
        return op(*call_args, **call_kwargs)

    return call


def _has_slot(value: Any) -> bool:
    return isinstance(value, _Slot) or (isinstance(value, list | tuple) and any(map(_has_slot, value)))


def _filled(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, _Slot):
        return tensors[value.position]
    return map_instances(_Slot, lambda slot: tensors[slot.position], value)


def _in_grad_mode(call: Call) -> Call:
    def call_in_grad_mode(tensors: Sequence[torch.Tensor]) -> Any:
        tensors = tensors if torch.is_grad_enabled() else [tensor.detach() for tensor in tensors]
        with torch.enable_grad():
            return call(tensors)

    return call_in_grad_mode


def routine_for(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any, record_formula: RecordFormula
) -> tuple[LibraryRoutine, list[torch.Tensor], list[torch.Tensor]]:
    """A pure routine for one call, with its operand tensors and the tensors that its results stand for.

    Arguments that the op writes are copied first and returned after its fresh results. A call that returns no tensor
    gives one flag: whether it returned what it did in tracing.
    """
    operands = list({id(tensor): tensor for tensor in tensors_in((args, kwargs))}.values())
    places = {id(tensor): at for at, tensor in enumerate(operands)}
    template = map_instances(torch.Tensor, lambda tensor: _Slot(places[id(tensor)]), (tuple(args), dict(kwargs)))
    writes = list(dict.fromkeys(places[id(tensor)] for tensor, _ in schemas.written(op, args, kwargs)))
    fresh = [at for at, tensor in enumerate(tensors_in(output)) if places.get(id(tensor)) not in writes]
    results = [tensor for at, tensor in enumerate(tensors_in(output)) if at in fresh] + [operands[at] for at in writes]
    complexes = [at for at, tensor in enumerate(operands) if tensor.is_complex()]
    must_copy = schemas.is_view(op)
    expected = None if results else output
    call = _bound(op, *template)
    if schemas.name_of(op) in _READ_GRAD_MODE and torch.is_grad_enabled():
        call = _in_grad_mode(call)

    def function(*packed: torch.Tensor) -> list[torch.Tensor]:
        tensors = list(packed)
        for at in complexes:
            tensors[at] = _as_complex(tensors[at])
        for at in writes:
            tensors[at] = tensors[at].clone()
        returned = call(tensors)
        if not fresh and not writes:
            return [torch.tensor(returned == expected, device="cpu")]
        found = list(tensors_in(returned))
        found = [found[at].clone() if must_copy else found[at] for at in fresh] + [tensors[at] for at in writes]
        return [as_real(tensor) for tensor in found]

    types = [packed_type(tensor) for tensor in operands]
    flag = TensorType((), (), torch.bool, torch.device("cpu"))
    known = {
        at: tensor.clone()
        for at, tensor in enumerate(operands)
        if not types[at].dtype.is_floating_point and tensor.numel() <= _KEPT_SAMPLE_SIZE
    }
    routine = LibraryRoutine(
        schemas.name_of(op),
        function,
        types,
        [_dense(packed_type(tensor)) for tensor in results] or [flag],
        schemas.is_random(op, args, kwargs),
        # Another library's op may have effects, so it is never run on made-up operands.
        record_formula if op.namespace == "aten" and not schemas.shape_depends_on_values(op, args) else None,
        (op, repr(template), tuple(types), tuple(complexes)),
        known,
    )
    return routine, operands, results


def _as_complex(packed: torch.Tensor) -> torch.Tensor:
    if packed.stride(-1) != 1 or any(n % 2 for n in (packed.storage_offset(), *packed.stride()[:-1])):
        packed = packed.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(packed)


def transferred(x: Node, device: torch.device) -> Node:
    """`x` on another device."""
    if x.device == device:
        return x
    if (value := ir.constant_of(x)) is not None:
        return ir.full(value, x.shape, x.dtype, device)
    return _transfer(x, device)


@ir.differentiated_by(lambda g, y, x, device: transferred(g, x.device))
def _transfer(x: Node, device: torch.device) -> Node:
    source = TensorType(x.shape, dense_strides(x.shape), x.dtype, x.device)
    routine = LibraryRoutine(
        "to_device", lambda tensor: [tensor.to(device)], [source], [source._replace(device=device)]
    )
    return ir.library(routine, [x])[0]


def random_keys(device: torch.device) -> Iterator[Node]:
    """Keys of int32 words from the device's default generator, drawn on each call and safe under CUDA graph capture.

    Each is a tensor of its own, so that layers which differ only in their key share a kernel. One call draws several.
    """
    key = TensorType((_KEY_WORDS,), (1,), torch.int32, device)
    for batch in itertools.count():
        count = min(4**batch, _KEYS_PER_CALL)
        draw = functools.partial(_drawn_keys, count, device)
        yield from ir.library(LibraryRoutine("random_seed", draw, [], [key] * count, random=True), [])


def _drawn_keys(count: int, device: torch.device) -> Sequence[torch.Tensor]:
    return torch.randint(-(2**31), 2**31, (count, _KEY_WORDS), dtype=torch.int32, device=device).unbind()
