"""One run of a function, with its derivative at that point: what the transforms are made of.

Real values come from torch's autograd, so that they stand if the trace fails. During a trace that work is not
recorded: each result is bound instead to a node derived from the function's own nodes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from tgrad import ir, torch_private
from tgrad.autodiff import forward, reverse
from tgrad.autodiff.custom_rules import in_grad_mode
from tgrad.autodiff.variables import variable
from tgrad.errors import Unsupported
from tgrad.frontend.fused_attention import make_twice_differentiable
from tgrad.frontend.history import nodes_behind
from tgrad.frontend.tracer import active_tracer
from tgrad.frontend.values import packed_type
from tgrad.ir import Node
from tgrad.ir.markers import CUSTOM

Tensors = Sequence[torch.Tensor]

_spent_leaves: Any = WeakIdKeyDictionary()
"""Leaves that only served a transform which has returned. A tensor need not require grad for them."""


_open_linearizations = ContextVar("open_linearizations", default=False)


class NotTransposable(Unsupported):
    """Forward mode cannot be had from this function's backward."""


class Linearization:
    def __init__(self, fn: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool) -> None:
        self._tracer = active_tracer.get()
        self._since = torch_private.next_autograd_sequence_number()
        self._leaves: list[torch.Tensor] = []
        self._variables: list[Node] = []
        self._nodes: list[Node] = []
        recorded = torch.is_grad_enabled()
        with self._unrecorded():
            self._primals, self._primal_tree = _tensors("primals", primals)
            self._primals = [self._fresh(x, recorded) for x in self._primals]
            self._edges = [get_gradient_edge(x) for x in self._primals]
            arguments = torch_private.tree_unflatten(self._primals, self._primal_tree)
        hook_count = self._tracer and self._tracer.hooks.count
        token = _open_linearizations.set(True)
        try:
            with _autograd_here():
                output, aux = _split(fn(*arguments), has_aux)
        finally:
            _open_linearizations.reset(token)
        if self._tracer and self._tracer.hooks.count != hook_count:
            self._tracer.recorder.fail(Unsupported("it registers a hook inside one of tgrad's transforms"))
        with self._unrecorded():
            self._outputs, self._output_tree = _tensors("outputs", output)
            self._attempt(lambda: self._nodes.extend(map(self._read, self._outputs)))
            _spent_leaves.update(dict.fromkeys(self._leaves))
            self._is_constant = not (recorded and any(map(self._requires_grad, self._outputs)))
        self.output, self.aux = self._released((output, aux), recorded)

    def pull_back(self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        create_graph = torch.is_grad_enabled() if create_graph is None else create_graph
        if self._tracer is not (tracer := active_tracer.get()):
            self._tracer = None  # its trace has ended
            if tracer is not None:
                tracer.recorder.fail(Unsupported("it calls a pull-back that was made outside it"))
        with self._unrecorded():
            seeds = _matching("cotangents", cotangents, self._outputs, self._output_tree)
            create_graph = create_graph and (not self._is_constant or any(g.requires_grad for g in seeds))
            if create_graph and _open_linearizations.get():  # an outer one will differentiate these gradients
                make_twice_differentiable(self._outputs, self._since)
            found = _autograd(self._outputs, self._edges, seeds, retain_graph or self._tracer is not None, create_graph)
            gradients = self._results(found, self._primals, create_graph)
            self._attempt(self._bind, gradients, reverse.vjp, seeds, create_graph)
            return torch_private.tree_unflatten(gradients, self._primal_tree)

    def push_forward(self, tangents: Any) -> Any:
        create_graph = torch.is_grad_enabled()
        with self._unrecorded():
            seeds = _matching("tangents", tangents, self._primals, self._primal_tree)
            slots = [torch.zeros_like(y, requires_grad=y.requires_grad) for y in self._outputs]
            _spent_leaves.update(dict.fromkeys(slots))
            pushed = self._results(self._transposed(slots, seeds), self._outputs, create_graph)
            self._check_transposed(pushed, seeds)
            self._attempt(self._bind, pushed, forward.jvp, seeds, True)
            return torch_private.tree_unflatten(pushed, self._output_tree)

    def _check_transposed(self, pushed: Tensors, tangents: Tensors) -> None:
        """A transposed gradient is the tangent only if it is linear, and is the true derivative."""
        nodes = ir.ancestors(self._nodes, self._variables)
        if any(x.op is CUSTOM and x.origin is not None and x.origin.op == "embedding" for x in nodes):
            raise NotTransposable("it uses an embedding whose gradient is not its derivative, in forward mode")
        are_finite = all(x.isfinite().all() for x in (*self._primals, *self._outputs, *tangents) if not x.is_meta)
        if are_finite and any(x.isnan().any() for x in pushed if not x.is_meta):
            raise NotTransposable("transposing torch's own backward gives NaN here")

    def _transposed(self, slots: Tensors, tangents: Tensors) -> Sequence[torch.Tensor | None]:
        tracer = self._tracer
        followed = tracer is not None and tracer.recorder.failure is None and tracer.watcher.problem is None
        if not followed and any(isinstance(node, FunctionCtx) for node in nodes_behind(self._outputs, self._since)):
            raise NotTransposable("it applies a custom Function that tgrad cannot follow")
        make_twice_differentiable(self._outputs, self._since)
        try:
            pulled = _autograd(self._outputs, self._edges, slots, True, True)
            gradients = [torch.zeros_like(t) if g is None else g for g, t in zip(pulled, tangents, strict=True)]
            if any(node.name() == "torch::autograd::Error" for node in nodes_behind(gradients, self._since)):
                raise RuntimeError("a custom Function is marked once_differentiable")
            found = iter(_autograd(gradients, [u for u in slots if u.requires_grad], tangents, True, True))
        except RuntimeError as error:
            raise NotTransposable(f"its backward cannot be transposed into forward mode ({error})") from error
        return [next(found) if u.requires_grad else None for u in slots]

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        paused = self._tracer.paused() if self._tracer else contextlib.nullcontext()
        with paused, _autograd_here():
            yield

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        if self._tracer is not None:
            self._tracer.recorder.attempt(action, *args)

    def _read(self, tensor: torch.Tensor, differentiable: bool = True) -> Node:
        assert self._tracer is not None
        return self._tracer.recorder.memory.read(tensor, differentiable=differentiable)

    def _fresh(self, x: torch.Tensor, recorded: bool) -> torch.Tensor:
        """A copy with a history of its own, so that the derivative by it sees no other use of `x`."""
        source = x
        if not (recorded and x.requires_grad):
            source = (x.clone() if x.is_inference() else x.detach()).requires_grad_()
            self._leaves.append(source)
        fresh = source.clone() if self._tracer is None else self._tracer.copy_like(source, x)

        def bind() -> None:
            assert self._tracer is not None
            self._variables.append(variable(self._read(x, recorded)))
            self._tracer.recorder.memory.bind(fresh, self._variables[-1])

        self._attempt(bind)
        return fresh

    def _bind(
        self, results: Tensors, derive: Callable[..., Sequence[Node | None]], seeds: Tensors, create_graph: bool
    ) -> None:
        assert self._tracer is not None
        likes = self._nodes if derive is reverse.vjp else self._variables
        given = [
            ir.with_sizes(ir.cast(self._read(seed), like.dtype), like.shape)
            for seed, like in zip(seeds, likes, strict=True)
        ]
        nodes = derive(self._nodes, given, self._variables)
        types = map(packed_type, results)
        filled = [ir.full(0, t.shape, t.dtype, t.device) if x is None else x for x, t in zip(nodes, types, strict=True)]
        for tensor, node in zip(results, in_grad_mode(filled, create_graph), strict=True):
            self._tracer.recorder.memory.bind(tensor, node)

    def _requires_grad(self, tensor: torch.Tensor) -> bool:
        """Whether it does so for any reason but the leaves that transforms made."""
        if tensor.grad_fn is None:
            return tensor.requires_grad and tensor not in _spent_leaves
        return any(map(self._is_outer_source, nodes_behind([tensor], self._since)))

    def _is_outer_source(self, node: Any) -> bool:
        """Whether an autograd node is older than the transform, or accumulates into a leaf of the caller's."""
        is_accumulator = hasattr(node, "variable") and not node.next_functions
        if is_accumulator:
            return node.variable not in _spent_leaves
        return bool(torch_private.sequence_number(node) < self._since)

    def _results(self, found: Sequence[torch.Tensor | None], likes: Tensors, create_graph: bool) -> list[torch.Tensor]:
        """Zeros for None. In a trace each is a copy, since a gradient may be a view or another one."""
        results = [torch.zeros_like(like) if g is None else g for g, like in zip(found, likes, strict=True)]
        results = [g if create_graph and self._requires_grad(g) else g.detach() for g in results]
        if self._tracer is None:
            return results
        return list(map(self._tracer.copy_like, map(torch_private.materialized, results), likes))

    def _released(self, tree: Any, recorded: bool) -> Any:
        with self._unrecorded():
            items, structure = torch_private.tree_flatten(tree)
            cut = [isinstance(x, torch.Tensor) and not (recorded and self._requires_grad(x)) for x in items]
        items = [x.detach() if is_cut else x for x, is_cut in zip(items, cut, strict=True)]
        with self._unrecorded():
            return torch_private.tree_unflatten(items, structure)


@contextlib.contextmanager
def _autograd_here() -> Iterator[None]:
    """Leaving inference mode also lets a backward pass move to a GPU's thread, which numbers its nodes separately."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


def _autograd(
    outputs: Tensors, inputs: Sequence[Any], seeds: Tensors, retain_graph: bool, create_graph: bool
) -> Sequence[torch.Tensor | None]:
    pairs = [(y, g) for y, g in zip(outputs, seeds, strict=True) if y.requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    outputs, seeds = [y for y, _ in pairs], [g.clone() if g.is_inference() else g for _, g in pairs]
    return torch.autograd.grad(outputs, inputs, seeds, retain_graph, create_graph, allow_unused=True)


def _split(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return returned, None
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise RuntimeError("with has_aux=True, the function must return a tuple (output, aux)")
    return returned[0], returned[1]


def _tensors(role: str, tree: Any) -> tuple[list[torch.Tensor], Any]:
    items, structure = torch_private.tree_flatten(tree)
    for item in items:
        if not isinstance(item, torch.Tensor) or not (item.is_floating_point() or item.is_complex()):
            found = f"a tensor of {item.dtype}" if isinstance(item, torch.Tensor) else f"a {type(item).__name__}"
            raise RuntimeError(f"{role} to differentiate must be floating-point or complex Tensors, not {found}")
    return items, structure


def _matching(role: str, tree: Any, likes: Tensors, expected: Any) -> list[torch.Tensor]:
    items, structure = _tensors(role, tree)
    if structure != expected:
        raise RuntimeError(f"the {role} must have the structure {expected}, not {structure}")
    for item, like in zip(items, likes, strict=True):
        if item.shape != like.shape or item.is_complex() != like.is_complex():
            raise RuntimeError(
                f"one of the {role} is {item.dtype} of shape {tuple(item.shape)}, "
                f"where {like.dtype} of shape {tuple(like.shape)} is needed"
            )
    return items
