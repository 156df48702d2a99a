"""The call under test, as a function from one flat list of tensors to another."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad._jit import name_of
from tgrad.tools.calling import eagerly, leaves, map_leaves
from tgrad.tools.widening import InFloat64, is_inexact, lent, wide_dtype


def named_outputs(output: Any) -> dict[str, Tensor]:
    found = {f"output{path}" if path else "the output": y for path, y in leaves(output).items() if is_inexact(y)}
    if any(y.layout != torch.strided for y in found.values()):
        raise ValueError("gradcheck needs dense outputs; call .to_dense() on the result")
    return found


class Lift(NamedTuple):
    """One more order: the outputs become gradients. Both fields hold positions in the list of values."""

    variables: Sequence[int]
    cotangents: Sequence[int | None]


class Subject:
    """`values` holds the call's tensors, then the cotangents of each lift. The caller's own are never changed."""

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, masked: bool) -> None:
        self.fn, self.name, self._arguments, self._masked = fn, name_of(fn), (tuple(args), dict(kwargs)), masked
        module = getattr(fn, "__self__", fn)
        if isinstance(module, type):  # such as `MyFunction.apply`
            self.name = f"{module.__name__}.{self.name}"
        slots = list(torch_private.tensor_slots(module)) if isinstance(module, torch.nn.Module) else []
        self._slots = [(table, key, table[key]) for _, table, key in slots]
        named = [*_named_arguments(fn, args, kwargs), *((f"parameter `{n}`", table[key]) for n, table, key in slots)]
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, x in named:
            if isinstance(x, Tensor):
                unique.setdefault(id(x), (name, x))
        self.names, self._originals = [name for name, _ in unique.values()], [x for _, x in unique.values()]
        self._places = {key: at for at, key in enumerate(unique)}
        if not any(x.requires_grad for x in self._originals):
            raise ValueError(
                f"gradcheck has nothing to check: no input or parameter of `{self.name}` requires grad. "
                "Call .requires_grad_() on at least one input tensor."
            )
        self.values = [x if x.is_leaf and x.layout == torch.strided else _as_leaf(x, x.dtype) for x in self._originals]
        self.wide = [_as_leaf(x, wide_dtype(x.dtype)) for x in self.values]
        self.lifts: list[Lift] = []
        self._written: list[int] = []
        self._captured: list[int] = []
        self._needs_widening = True
        self._observe()

    @property
    def variables(self) -> list[int]:
        return [at for at, x in enumerate(self.values) if x.requires_grad and x.numel()]

    def _observe(self) -> None:
        """Finds the tensors that the function writes to, and those that it also reaches through a closure."""
        copies, mode = [x.clone() for x in self.wide], InFloat64()
        with mode:
            self.eager(copies)
        self._written = [at for at, x in enumerate(copies) if torch_private.storage_id(x) in mode.written]
        self._captured = [
            at for at in self.variables if id(x := self._originals[at]) in mode.read and x.layout == torch.strided
        ]
        for at in self._captured:
            self.values[at] = self._originals[at]
        self._needs_widening = mode.was_needed

    def lift(self, cotangents: Mapping[str, Tensor | None]) -> None:
        """From now on the outputs are the gradients for these cotangents, which are given by output name."""
        variables, places = self.variables, []
        for name, g in cotangents.items():
            places.append(None if g is None else len(self.values))
            if g is not None:
                self.names.append(f"the cotangent of {name}")
                self.values.append(g.detach().requires_grad_(g.requires_grad))
                self.wide.append(_as_leaf(g, wide_dtype(g.dtype)))
        self.lifts.append(Lift(variables, places))

    @contextlib.contextmanager
    def arguments(self, values: Sequence[Tensor]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The arguments of a call at these values, which meanwhile stand in for a module's tensors too."""
        given = [
            _like_sparse(x, old, self._masked) if old.layout != torch.strided else x
            for x, old in zip(values, self._originals, strict=False)
        ]
        for at in self._written:
            given[at] = given[at].clone()
        try:
            for table, key, old in self._slots:
                table[key] = given[self._places[id(old)]]
            yield map_leaves(lambda _, x: given[self._places[id(x)]] if id(x) in self._places else x, self._arguments)
        finally:
            for table, key, old in self._slots:
                table[key] = old

    def run(self, fn: Callable[..., Any], values: Sequence[Tensor], batched: Collection[int] = ()) -> dict[str, Tensor]:
        """The `batched` values have a leading axis of separate points, and then so does every output."""

        def call(*values: Tensor) -> dict[str, Tensor]:
            with self.arguments(values) as (args, kwargs):
                return named_outputs(fn(*args, **kwargs))

        axes = tuple(0 if at in batched else None for at in range(len(values)))
        outputs: dict[str, Tensor] = (torch.vmap(call, axes) if batched else call)(*values)
        for variables, cotangents in self.lifts:
            pairs = zip(outputs.values(), cotangents, strict=True)
            seeded = [(y, values[at]) for y, at in pairs if at is not None and y.requires_grad]
            ys, seeds, inputs = [y for y, _ in seeded], [g for _, g in seeded], [values[at] for at in variables]
            with self.arguments(values):  # a checkpoint runs the module again
                found = torch.autograd.grad(ys, inputs, seeds, create_graph=True, allow_unused=True)
            outputs = {
                f"the gradient for {self.names[at]}": torch.zeros_like(x) if g is None else g.to_dense()
                for at, x, g in zip(variables, inputs, found, strict=True)
            }
        return outputs

    def eager(self, values: Sequence[Tensor], batched: Collection[int] = ()) -> list[Tensor]:
        with eagerly():
            return list(self.run(self.fn, values, batched).values())

    @contextlib.contextmanager
    def in_float64(self, wide: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The values to run on. A closure sees only the caller's own tensor, so that is lent the wide data."""
        values = [self._originals[at] if at in self._captured else x for at, x in enumerate(wide)]
        loans = [(self._originals[at], wide[at].detach()) for at in self._captured]
        with lent(loans), InFloat64() if self._needs_widening else contextlib.nullcontext():
            yield values

    def exact(self, at: int, shift: Tensor | float, *, batched: bool = False) -> list[Tensor]:
        """Eager's outputs in float64, with `shift`, or each of a batch of shifts, added to one value."""
        wide, mapped = list(self.wide), [at] if batched else []
        wide[at] = (wide[at].detach() + shift).requires_grad_()
        if batched and self.lifts:  # each point needs gradients of its own
            mapped = [place for place, x in enumerate(wide) if x.requires_grad or place >= len(self._originals)]
            wide = [x.expand(len(wide[at]), *x.shape) if i in mapped and i != at else x for i, x in enumerate(wide)]
        with self.in_float64(wide) as values:
            return [y.detach() for y in self.eager(values, mapped)]

    @property
    def may_batch(self) -> bool:
        return not (self._captured or self._written)


def _named_arguments(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except ValueError:  # a builtin
        names = []
    for at, argument in enumerate(args):
        for path, x in leaves(argument).items():
            yield f"input {at} (`{names[at]}{path}`)" if at < len(names) else f"input {at}{path}", x
    for name, argument in kwargs.items():
        yield from ((f"input `{name}{path}`", x) for path, x in leaves(argument).items())


def _as_leaf(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to_dense().to(dtype, copy=True).requires_grad_(x.requires_grad)


def _like_sparse(dense: Tensor, like: Tensor, masked: bool) -> Tensor:
    """A sparse input is checked through a dense one, of which `masked` keeps only the specified elements."""
    pattern = like.detach().to_sparse_coo().coalesce()
    if not masked:
        pattern = torch.ones_like(dense).to_sparse(pattern.sparse_dim())
    indices = pattern.indices()
    coo = torch.sparse_coo_tensor(indices, dense[tuple(indices)], like.shape, is_coalesced=True, check_invariants=False)
    if like.layout == torch.sparse_coo:
        return coo
    blocks = like.values().shape[1:3] if like.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    return coo.to_sparse(layout=like.layout, blocksize=blocks)
