"""The convention that the tools share: `(fn, inputs, *, kwargs=None)`, and inputs left as they were found."""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad._jit import Options, jit_function_of, name_of, switched_off, unwrap
from tgrad.errors import NotCompilable, Unsupported
from tgrad.frontend.trace import Trace
from tgrad.frontend.tracer import Tracer
from tgrad.tools.snapshot import Snapshot
from tgrad.tools.trees import leaves, map_leaves, tensor_leaves

T = TypeVar("T")
_MOST_GUESSES = 64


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


def positional(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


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
        given = (positional(inputs), dict(kwargs or {}))
        with torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            apart = {id(x): _Apart.apply(anchor, [x]) for x in tensor_leaves(given) if not x.is_leaf}
        return Invocation(unwrap(fn), *map_leaves(lambda _, x: apart.get(id(x), x), given))

    @property
    def name(self) -> str:
        return name_of(self.fn)

    @property
    def tensors(self) -> list[Tensor]:
        found = [*tensor_leaves((self.args, self.kwargs)), *state_of(self.fn).values()]
        return list({id(x): x for x in found}.values())

    def make_leaves(self) -> None:
        """From now on gradients stop at the arguments."""
        for x in tensor_leaves((self.args, self.kwargs)):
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
        tracer = self._tracers(with_effects=False)[-1]
        return tracer.trace, tracer.externals

    @contextlib.contextmanager
    def trace_with_effects(self) -> Iterator[Trace]:
        """Of a call like a training step's second. What the first has set up lasts until the end of the block."""
        *set_up, tracer = self._tracers(with_effects=True)
        try:
            yield tracer.trace
        finally:
            if set_up and set_up[0].may_replay and tracer.trace.effects:
                set_up[0].take_back()

    def _tracers(self, *, with_effects: bool) -> list[Tracer]:
        """The last has a trace, and is undone. Lazy set-up happens only once, so it may be the second."""
        tracers = [self._traced(with_effects=False)]
        if tracers[0].failure and tracers[0].had_side_effect:
            tracers.append(self._traced(with_effects=with_effects))
        if (failure := tracers[-1].failure) is not None:
            raise self.refusal(
                failure, "compiled" if with_effects or not tracers[-1].may_replay else "used by this tool"
            )
        return tracers

    def _traced(self, *, with_effects: bool) -> Tracer:
        before = Snapshot([*leaves((self.args, self.kwargs)).values(), *self.tensors])
        try:
            with before.watching():
                tracer = Tracer(self.fn, self.args, self.kwargs, lambda _: with_effects)
                tracer.run()
            if tracer.failure is None:
                tracer.rewind()
            return tracer
        finally:
            before.restore()

    def refusal(self, failure: Unsupported, wanted: str) -> NotCompilable:
        where = f"{failure.where}: " if failure.where else ""
        return NotCompilable(f"{where}`{self.name}` cannot be {wanted} because {failure.cause}.")


def traced(fn: Callable[..., Any], inputs: Any, kwargs: Mapping[str, Any] | None) -> Trace:
    return Invocation.of(fn, inputs, kwargs).trace()[0]


def is_literal(value: Any) -> bool:
    try:
        return isinstance(value, torch.dtype) or bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def parameters_of(call: Invocation) -> dict[str, Any]:
    """The call's arguments by name, in order, with the defaults that a file can spell."""
    try:
        signature = inspect.signature(call.fn.forward if isinstance(call.fn, torch.nn.Module) else call.fn)
    except ValueError:  # a builtin
        signature = inspect.signature(lambda *x, **keywords: None)
    given, named = signature.bind(*call.args, **call.kwargs).arguments, dict[str, Any]()
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            named |= {f"{name}{at}": value for at, value in enumerate(given.get(name, ()))}
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= given.get(name, {})
        elif name in given or is_literal(parameter.default):
            named[name] = given.get(name, parameter.default)
    return named


def arguments_of(call: Invocation) -> dict[str, Any]:
    """What the arguments hold, by the expression for each, such as `batch['ids']`."""
    return {name + path: x for name, value in parameters_of(call).items() for path, x in leaves(value).items()}


def batch_guesses(candidates: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    """Which of some arguments of one length may be the batch, with the first among them.

    The fewest come first, since a weight may have that length by chance. A length of 1 broadcasts, so it tells nothing.
    """
    others = candidates[1:]
    groups = (group for count in range(len(others)) for group in itertools.combinations(others, count))
    guesses = [*([candidates[0], *group] for group in itertools.islice(groups, _MOST_GUESSES)), candidates]
    return filter(None, guesses[::-1] if length == 1 else guesses)


def cotangents_for(outputs: Sequence[Tensor], *, unit_loss: bool = False) -> list[Tensor]:
    """The same on every call and device, and exact in every dtype.

    With `unit_loss` a scalar gets 1, as from `.backward()`. That would hide a backward pass that ignores its cotangent.
    """
    generator = torch.Generator().manual_seed(1)

    def uneven(like: Tensor) -> Tensor:
        low, high = (-128, 128) if like.numel() > 1 else (72, 128)  # a lone value is well away from 0 and from 1
        steps = torch.randint(low, high, (1 + like.is_complex(), *like.shape), generator=generator, device="cpu")
        parts = (2 * steps.float() + 1) / 128
        return (torch.complex(*parts) if like.is_complex() else parts[0]).to(like)

    return [torch.ones_like(y) if unit_loss and not y.ndim else uneven(y) for y in outputs]


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
