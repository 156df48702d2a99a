"""The convention that the tools share: `(fn, inputs, *, kwargs=None)`, and inputs left as they were found."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad._jit import Options, jit_function_of, name_of, switched_off, unwrap
from tgrad.errors import NotCompilable
from tgrad.frontend.trace import Trace, Tracer

T = TypeVar("T")
_MOST_GUESSES = 64


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The tree with `change(path, leaf)` for each leaf. A container in which nothing changes is kept as it is."""
    level = None if isinstance(tree, Tensor) else torch_private.flatten_one_level(tree)
    if level is None:
        return change(path, tree)
    children, rebuild = level
    keys = tree if isinstance(tree, Mapping) else range(len(children))
    new = [map_leaves(change, child, f"{path}[{key!r}]") for key, child in zip(keys, children, strict=True)]
    return tree if all(a is b for a, b in zip(new, children, strict=True)) else rebuild(new)


def leaves(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, vars(tree) if hasattr(tree, "__dataclass_fields__") else tree)
    return found


def tensors_of(tree: Any) -> dict[str, Tensor]:
    return {path: x for path, x in leaves(tree).items() if isinstance(x, Tensor)}


def state_of(fn: Any) -> dict[str, Tensor]:
    """The parameters and buffers of a module, or of the module that a method is bound to."""
    module = getattr(fn, "__self__", fn)
    slots = torch_private.tensor_slots(module) if isinstance(module, torch.nn.Module) else ()
    return {name: table[key] for name, table, key in slots}


def options_of(fn: Callable[..., Any], backend: str | None = None) -> Options:
    options = jitted.options if (jitted := jit_function_of(fn)) else Options()
    return options._replace(backend=backend or options.backend)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Meanwhile jitted functions run as plain ones."""
    token = switched_off.set(True)
    try:
        yield
    finally:
        switched_off.reset(token)


class Snapshot:
    """Tensors and the default random generators, as they are now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        usable = [x for x in tensors if not torch.nn.parameter.is_lazy(x) and x.layout == torch.strided]
        self._values = [(x, x.detach().clone(), torch_private.version(x)) for x in usable if not x.is_meta]
        self._leaves = [
            (x, x.requires_grad, x.grad, None if x.grad is None else x.grad.clone()) for x in usable if x.is_leaf
        ]
        self._states = [(generator, generator.get_state()) for generator in default_generators()]

    def restore(self) -> None:
        with torch.no_grad():
            for x, value, version in self._values:
                if x.shape == value.shape and not torch.equal(x, value) and 0 not in x.stride():
                    x.copy_(value)
                if version is not None:
                    torch_private.set_version(x, version)
            for x, requires_grad, grad, grad_value in self._leaves:
                if x.is_leaf:
                    x.requires_grad_(requires_grad)
                    x.grad = grad if grad is None or grad_value is None else grad.copy_(grad_value)
        for generator, state in self._states:
            generator.set_state(state)


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


class _Apart(torch.autograd.Function):
    """The same memory with a history of its own, which the function may change without harm to the caller's."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


class Invocation(NamedTuple):
    """A plain function or module and its arguments, none of which shares the history of the caller's tensors."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(fn: Callable[..., Any], inputs: Any, kwargs: Mapping[str, Any] | None) -> Invocation:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"expected a function or a module instance, not {fn!r}")
        given = (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), dict(kwargs or {}))
        with torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            apart = {id(x): _Apart.apply(anchor, [x]) for x in tensors_of(given).values() if not x.is_leaf}
        return Invocation(unwrap(fn), *map_leaves(lambda _, x: apart.get(id(x), x), given))

    @property
    def name(self) -> str:
        return name_of(self.fn)

    @property
    def tensors(self) -> list[Tensor]:
        found = [*tensors_of((self.args, self.kwargs)).values(), *state_of(self.fn).values()]
        return list({id(x): x for x in found}.values())

    def make_leaves(self) -> None:
        """From now on gradients stop at the arguments."""
        for x in tensors_of((self.args, self.kwargs)).values():
            if not x.is_leaf:
                x.detach_().requires_grad_()

    def resized(self, tensors: Sequence[Tensor], size: int) -> Invocation:
        """With `size` rows in each of these arguments: its own, repeated or cut, so that their values stay valid."""
        rows = {id(x): x.detach()[torch.arange(size) % len(x)].requires_grad_(x.requires_grad) for x in tensors}
        return Invocation(self.fn, *map_leaves(lambda _, x: rows.get(id(x), x), (self.args, self.kwargs)))

    def run(self) -> Any:
        return self.fn(*self.args, **self.kwargs)

    def trace(self) -> tuple[Trace, Sequence[Any]]:
        """Runs the function and undoes that. Also gives the existing objects that the trace uses, inputs first."""
        for may_retry in (True, False):  # lazy set-up happens only once
            tracer, before = Tracer(self.fn, self.args, self.kwargs), Snapshot(self.tensors)
            try:
                tracer.run()
                if tracer.failure is None:
                    tracer.rewind()
                    return tracer.trace, tracer.outside
                failure = tracer.failure
            finally:
                tracer.undo()
                before.restore()
            if not (may_retry and tracer.had_side_effect):
                break
        where = f"{failure.where}: " if failure.where else ""
        raise NotCompilable(f"{where}`{self.name}` cannot be compiled because {failure.cause}.")


def traced(fn: Callable[..., Any], inputs: Any, kwargs: Mapping[str, Any] | None) -> Trace:
    return Invocation.of(fn, inputs, kwargs).trace()[0]


def batch_guesses(candidates: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    """Which of some arguments of one length may be the batch, with the first among them.

    The fewest come first, since a weight may have that length by chance. A length of 1 broadcasts, so it tells nothing.
    """
    others = candidates[1:]
    groups = (group for count in range(len(others)) for group in itertools.combinations(others, count))
    guesses = [*([candidates[0], *group] for group in itertools.islice(groups, _MOST_GUESSES)), candidates]
    return filter(None, guesses[::-1] if length == 1 else guesses)


def cotangents_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same on every call and device, and exact in every dtype. A loss gets 1, as from `.backward()`."""
    generator = torch.Generator().manual_seed(1)

    def uneven(like: Tensor) -> Tensor:
        steps = torch.randint(-128, 128, (1 + like.is_complex(), *like.shape), generator=generator, device="cpu")
        parts = (2 * steps.float() + 1) / 128
        return (torch.complex(*parts) if like.is_complex() else parts[0]).to(like)

    return [uneven(y) if y.ndim else torch.ones_like(y) for y in outputs]
