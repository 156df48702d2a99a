"""Records torch's derivative of a library call as a graph, by differentiating the call on sample operands."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd import set_multithreading_enabled

from tgrad import ir, torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.library import Formula, LibraryRoutine, default_autograd, sample
from tgrad.frontend.recorder import Recorder
from tgrad.frontend.undo import bookmark
from tgrad.frontend.values import plain
from tgrad.ir import Node, TensorType

_KEPT_FORMULAS = 512
_LONGEST_FORMULA = 64  # more ops are a loop in torch, as over a matrix's columns, with little to fuse

_formulas: dict[Any, Formula | None] = {}


class ValuesWithheld(torch_private.DispatchMode):
    """Between ops, the CPU tensors that ops have touched have no memory, so C++ code that reads one itself raises.

    It must be the innermost mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self._contents = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._give_back(_host_storages((args, kwargs)))
        output = op(*args, **(kwargs or {}))
        # C++ code may fill a new tensor itself, which the recorder notices.
        touched = _host_storages((args, kwargs, None if schemas.is_uninitialised(op) else output))
        with torch_private.outside_modes():
            for storage in touched:
                self._contents[storage] = storage.clone()
                storage.resize_(0)
        return output

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._give_back(list(self._contents))

    def _give_back(self, storages: Iterable[torch.UntypedStorage]) -> None:
        with torch_private.outside_modes():
            for storage in storages:
                contents = self._contents.pop(storage, None)
                if contents is not None and not storage.nbytes():
                    storage.resize_(contents.nbytes()).copy_(contents)


def _host_storages(values: Any) -> Iterable[torch.UntypedStorage]:
    tensors = (x for x in map(plain, schemas.tensors_in(values)) if x.is_cpu and torch_private.has_bytes(x))
    return {x.untyped_storage() for x in tensors}


def record_formula(routine: LibraryRoutine, present: tuple[bool, ...], needed: tuple[bool, ...]) -> Formula | None:
    """Torch's derivative of a library call, or None if it is long or depends on the operands' values."""
    return cached(
        routine, present, needed, lambda: recorded(Recorder(refuse, None, record_formula), routine, present, needed)
    )


def cached(
    routine: LibraryRoutine, present: tuple[bool, ...], needed: tuple[bool, ...], record: Callable[[], Formula | None]
) -> Formula | None:
    key = (routine.signature, present, needed, torch.are_deterministic_algorithms_enabled())
    if key not in _formulas:
        if len(_formulas) >= _KEPT_FORMULAS:
            _formulas.clear()
        rewind = bookmark(routine.generators)
        try:
            # A backward() inside a traced function gets here with that trace's modes still on.
            with torch_private.outside_modes(), default_autograd(), set_multithreading_enabled(False):
                _formulas[key] = record()
        except (RuntimeError, IndexError, Unsupported):  # there is none, or it rejects or reads the samples
            _formulas[key] = None
        finally:
            rewind()
    return _formulas.get(key)


def refuse(tensor: torch.Tensor) -> None:
    raise Unsupported("the formula uses a tensor of unknown origin")


def recorded(
    recorder: Recorder,
    routine: LibraryRoutine,
    present: Sequence[bool],
    needed: Sequence[bool],
    typed: Callable[[torch.Tensor, TensorType], torch.Tensor] = lambda tensor, like: tensor,
) -> Formula | None:
    """`typed` gives a sample the sizes of the operand or the result that it stands for."""

    def placeholder(tensor: torch.Tensor, may_require_grad: bool = True) -> Node:
        tracked = tensor.dtype in ir.DTYPES
        node = ir.placeholder("operand", TensorType.of(tensor).shape, tensor.dtype, tensor.device, tracked=tracked)
        recorder.memory.bind(tensor.requires_grad_(node.tracked and may_require_grad), node, external=True)
        return node

    tensors = list(map(typed, routine.samples(), routine.operands))
    operands = [placeholder(tensor, at not in routine.constant_operands) for at, tensor in enumerate(tensors)]
    seeds = {at: typed(sample(like), like) for at, like in enumerate(routine.results) if present[at]}
    cotangents = [placeholder(seeds[at]) if at in seeds else None for at in range(len(present))]
    wanted = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
    recorder.draws.in_kernels = False  # the routine's own op must stay a library call
    with torch_private.restoring_modes(), recorder.recording(), ValuesWithheld():
        outputs = routine(*tensors)
        recorder.random = False
        found = torch.autograd.grad(
            [outputs[at] for at in seeds], wanted, list(seeds.values()), create_graph=True, allow_unused=True
        )
    if recorder.failure or recorder.checks or recorder.constants or recorder.random or recorder.data_dependent:
        return None
    if recorder.ops.total > _LONGEST_FORMULA:
        return None
    gradients = iter([None if g is None else recorder.memory.read(g) for g in found])
    own = [next(gradients) if need else None for need in needed]
    own = [None if g is None else ir.with_sizes(g, x.shape) for g, x in zip(own, operands, strict=True)]
    return Formula(operands, recorder.library_results[0], cotangents, own)
