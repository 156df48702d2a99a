"""The call under test, as a function from one flat list of tensors to another."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad._jit import name_of
from tgrad.tools.calling import eagerly
from tgrad.tools.gradcheck.captured import ADVICE, called_modules, check_movable, naming, sources_of
from tgrad.tools.snapshot import Snapshot
from tgrad.tools.trees import hiding_place, leaves, map_leaves, tensor_leaves, tensors_of
from tgrad.tools.widening import InFloat64, is_inexact, lent, wide_dtype

AFTERWARDS = " afterwards"


def named_outputs(output: Any) -> dict[str, Tensor]:
    found = {f"output{path}" if path else "the output": y for path, y in tensors_of(output).items()}
    found = {name: y for name, y in found.items() if is_inexact(y)}
    if any(y.layout != torch.strided for y in found.values()):
        raise ValueError("gradcheck needs dense outputs; call .to_dense() on the result")
    return found


class Lift(NamedTuple):
    """One more order: the outputs become gradients. Both fields hold positions in the list of values."""

    variables: Sequence[int]
    cotangents: Sequence[int | None]


class Subject:
    """`values` holds the call's tensors, then the cotangents of each lift. `before` undoes what the runs change."""

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, masked: bool) -> None:
        self.fn, self.name, self._arguments, self._masked = fn, name_of(fn), (tuple(args), dict(kwargs)), masked
        module = getattr(fn, "__self__", fn)
        if isinstance(module, type):  # such as `MyFunction.apply`
            self.name = f"{module.__name__}.{self.name}"
        slots = list(torch_private.tensor_slots(module)) if isinstance(module, torch.nn.Module) else []
        self._slots = [(table, key, table[key]) for _, table, key in slots]
        self.names: list[str] = []
        self.values: list[Tensor] = []
        self.wide: list[Tensor] = []
        self.lifts: list[Lift] = []
        self._originals: list[Tensor] = []
        self._places: dict[int, int] = {}
        self._written: list[int] = []  # values that each run gets a copy of
        self._updated: list[int] = []  # arguments that it gives a new history in place, which makes them outputs
        self._captured: list[int] = []  # values that the function finds by itself, so that they cannot be replaced
        self._moving: list[tuple[Tensor, Tensor]] = []  # captured tensors that it writes to, with their first values
        self._needs_widening, self._is_lent = True, False
        replaceable = {id(x) for x in tensor_leaves(self._arguments)}
        self._held: dict[int, tuple[str, Tensor]] = {}  # by arguments that are objects, such as dataclasses
        for name, x in _named_arguments(fn, args, kwargs):
            if id(x) in replaceable:
                self._add(name, x)
            elif x.requires_grad:
                self._held.setdefault(id(x), (name, x))
        for name, table, key in slots:
            self._add(f"parameter `{name}`", table[key])
        self.before = Snapshot([*leaves(self._arguments).values(), *self._originals])

    def _add(self, name: str, x: Tensor) -> None:
        if id(x) not in self._places:
            self._places[id(x)] = len(self._originals)
            self._originals.append(x)
            self.names.append(name)
            self.values.append(x if x.is_leaf and x.layout == torch.strided else _as_leaf(x, x.dtype))
            self.wide.append(_as_leaf(x, wide_dtype(x.dtype)))

    @property
    def variables(self) -> list[int]:
        return [at for at, x in enumerate(self.values) if x.requires_grad and x.numel()]

    @property
    def replaceable(self) -> list[int]:
        """The variables for which a dual tensor can stand in."""
        return [at for at in self.variables if at not in self._captured or self._is_argument(at)]

    def observe(self, *, check_captured: bool) -> None:
        """Runs the function, to find the tensors that it captures and those that it writes to."""
        self._find_captured(check_captured)
        if not any(x.requires_grad for x in self._originals):
            raise ValueError(
                f"gradcheck has nothing to check: no input or parameter of `{self.name}` requires grad. "
                "Call .requires_grad_() on at least one input tensor."
            )
        with self._lending(self.wide) as values:
            copies, mode = [x.clone() for x in values], InFloat64()
            with torch_private.restoring_modes(), mode:
                self.eager(copies)
        self._written = [at for at, x in enumerate(copies) if torch_private.storage_id(x) in mode.written]
        self._needs_widening = mode.was_needed

    def _find_captured(self, check_captured: bool) -> None:
        copies, before = [x.clone() for x in self.values], self.before
        histories, since = [x.grad_fn for x in copies], torch_private.next_autograd_sequence_number()
        with called_modules() as modules:
            output = self._watch(self.fn, copies)
        returned = list(tensors_of(output).values())
        self._updated = [
            at
            for at, x in enumerate(copies)
            if x.grad_fn is not histories[at] and not any(x is y for y in returned) and self._is_argument(at)
        ]
        self._check_output(output)
        self._moving = before.changed()
        reached = sources_of([*returned, *(copies[at] for at in self._updated)], since, before)
        sources = {id(x): x for x in reached if not any(x is copy for copy in copies)}
        used = before.read | sources
        before.restore()
        for name, x in self._held.values():
            if id(x) in used:
                self._add(name, x)
        others = [x for key, x in sources.items() if key not in self._places] if check_captured else []
        if others:
            for name, x in zip(self._watch(naming(others, self.fn), copies), others, strict=True):
                self._add(name, x)
            before.restore()
        if self._replace_in(modules):  # and see which of their tensors it reaches in another way too
            copies, since = [x.clone() for x in self.values], torch_private.next_autograd_sequence_number()
            before.read.clear()
            reached = sources_of(tensors_of(self._watch(self.fn, copies)).values(), since, before)
            used = before.read | {id(x): x for x in reached}
            before.restore()
        self._captured = [at for at in self.variables if id(self._originals[at]) in used]
        check_movable([(self.names[at], self._originals[at]) for at in self._captured])
        for at in self._captured:
            self.values[at] = self._originals[at]

    def _watch(self, fn: Callable[..., Any], copies: Sequence[Tensor]) -> Any:
        """The run is given copies, so any use of an original has come through a closure, a global or an object."""
        with eagerly(), self.arguments(copies) as (args, kwargs):
            try:
                with self.before.watching():
                    return fn(*args, **kwargs)
            finally:
                self.before.restore_modules()

    def _replace_in(self, modules: Iterable[torch.nn.Module]) -> bool:
        """From now on the values replace these modules' tensors too. Returns whether any of those is new."""
        known = {(id(table), key) for table, key, _ in self._slots}
        slots = {(id(t), key): (t, key, t[key]) for m in modules for _, t, key in torch_private.tensor_slots(m)}
        new = [slot for place, slot in slots.items() if place not in known and id(slot[2]) in self._places]
        self._slots += new
        return bool(new)

    def _is_argument(self, at: int) -> bool:
        return any(x is self._originals[at] for x in tensor_leaves(self._arguments))

    def _check_output(self, output: Any) -> None:
        if place := hiding_place(output):
            raise ValueError(
                f"gradcheck cannot reach a tensor that `{self.name}` returns inside a {place}. "
                "Return it in a tuple, a list, a dict or an attribute."
            )
        if not (tensors_of(output) or self._updated):
            raise ValueError(
                f"gradcheck has nothing to check: `{self.name}` returns a {type(output).__name__} with no tensor in it"
            )

    def lift(self, cotangents: Mapping[str, Tensor | None]) -> None:
        """From now on the outputs are the gradients for these cotangents, which are given by output name."""
        for at in self._captured:
            # Autograd rounds a gradient to the dtype that the tensor's history has, whatever data it is lent.
            if not (x := self._originals[at]).is_leaf and x.dtype != wide_dtype(x.dtype):
                raise ValueError(
                    f"gradcheck cannot take higher derivatives by {self.names[at]}, which is {x.dtype} and no leaf. "
                    + ADVICE
                )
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
        self.before.restore_modules()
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
                updated = self._updated_among((args, kwargs)) if self._updated else {}
                return named_outputs(fn(*args, **kwargs)) | updated

        if not self._is_lent:  # not after the run, since its backward pass may read what it has written
            self.before.restore_tensors()
        axes = tuple(0 if at in batched else None for at in range(len(values)))
        outputs: dict[str, Tensor] = (torch.vmap(call, axes) if batched else call)(*values)
        for variables, cotangents in self.lifts:
            pairs = zip(outputs.values(), cotangents, strict=True)
            seeded = [(y, values[at]) for y, at in pairs if at is not None and y.requires_grad]
            ys, seeds = [y for y, _ in seeded], [g for _, g in seeded]
            inputs = [values[at] for at in variables]
            with self.arguments(values):  # a checkpoint runs the module again
                found = torch.autograd.grad(ys, inputs, seeds, create_graph=True, allow_unused=True)
            outputs = {
                f"the gradient for {self.names[at]}": torch.zeros_like(x) if g is None else g.to_dense()
                for at, x, g in zip(variables, inputs, found, strict=True)
            }
        return outputs

    def _updated_among(self, arguments: Any) -> dict[str, Tensor]:
        pairs = zip(tensor_leaves(self._arguments), tensor_leaves(arguments), strict=True)
        given = {self._places[id(old)]: x for old, x in pairs}
        return {self.names[at] + AFTERWARDS: given[at] for at in self._updated}

    def eager(self, values: Sequence[Tensor], batched: Collection[int] = ()) -> list[Tensor]:
        with eagerly():
            return list(self.run(self.fn, values, batched).values())

    @contextlib.contextmanager
    def _lending(self, wide: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The values to run on. A closure sees only the caller's own tensor, so that is lent the wide data."""
        data = [*self._moving, *((self._originals[at], wide[at]) for at in self._captured)]
        loans = {id(x): (x, value.detach().to(wide_dtype(value.dtype), copy=True)) for x, value in data}
        self._is_lent = True
        try:
            with lent(list(loans.values())):
                yield [self._originals[at] if at in self._captured else x for at, x in enumerate(wide)]
        finally:
            self._is_lent = False

    @contextlib.contextmanager
    def in_float64(self, wide: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        mode = InFloat64() if self._needs_widening else contextlib.nullcontext()
        with self._lending(wide) as values, torch_private.restoring_modes(), mode:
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

    def may_batch(self, at: int) -> bool:
        """Whether one run under vmap can stand for several at which this value differs."""
        needs_loans = bool(self._captured) if self.lifts else at in self._captured
        return not (needs_loans or self._written or self._moving)


def _named_arguments(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except ValueError:  # a builtin
        names = []
    for at, argument in enumerate(args):
        for path, x in tensors_of(argument).items():
            yield f"input {at} (`{names[at]}{path}`)" if at < len(names) else f"input {at}{path}", x
    for name, argument in kwargs.items():
        yield from ((f"input `{name}{path}`", x) for path, x in tensors_of(argument).items())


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
