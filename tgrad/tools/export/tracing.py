"""Traces a call with a symbol for each free size, on dense meta tensors, so that the trace suits any device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad.errors import NotCompilable, Unsupported
from tgrad.frontend.symbolic import trace_with_free_axes
from tgrad.frontend.trace import Trace
from tgrad.ir import size
from tgrad.ir.conditions import Condition
from tgrad.tools.calling import Invocation
from tgrad.tools.export import conditions
from tgrad.tools.export.interface import expressions_of
from tgrad.tools.free_axes import FreeAxes
from tgrad.tools.snapshot import Snapshot
from tgrad.tools.trees import map_leaves

_LEAST_GENERAL_SIZE = 5  # a smaller one, or one derived from it, is likely to be taken for 0 or 1


class Traced(NamedTuple):
    trace: Trace
    externals: Sequence[Any]  # the call's own tensor for each input
    axes: FreeAxes
    sizes: Mapping[str, int]  # that it was traced at

    @property
    def conditions(self) -> list[Condition]:
        found = self.trace.facts.all_conditions() if self.trace.facts else []
        return conditions.needed(x for x in found if not any(symbol.is_late for symbol in x.symbols))

    def values(self, sizes: Mapping[str, int]) -> size.Values:
        return {symbol: sizes[symbol.name] for symbol in self.trace.symbols if not symbol.is_late}


class _KeepingLiterals(torch.overrides.TorchFunctionMode):
    """Makes a tensor of Python values on the CPU first, where the trace can read them."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype} | kwargs
        if function in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor):
            return function(*args, **kwargs | {"device": "cpu"}).to("meta")
        return function(*args, **kwargs)


@contextlib.contextmanager
def _on_meta(call: Invocation, axes: FreeAxes, sizes: Mapping[str, int]) -> Iterator[Invocation]:
    expressions = expressions_of(call)

    def meta_like(text: str, x: Tensor) -> Tensor:
        return torch.empty(axes.shape(text, x, sizes), dtype=x.dtype, device="meta", requires_grad=x.requires_grad)

    new = {id(x): meta_like(text, x) for text, x in expressions.items() if isinstance(x, Tensor)}
    module = getattr(call.fn, "__self__", call.fn)
    slots = torch_private.tensor_slots(module) if isinstance(module, torch.nn.Module) else ()
    held = [(table, key, table[key]) for _, table, key in slots]
    try:
        for table, key, x in held:
            table[key] = new[id(x)]
        with torch.device("meta"), _KeepingLiterals():
            yield Invocation(call.fn, *map_leaves(lambda _, x: new.get(id(x), x), (call.args, call.kwargs)))
    finally:
        for table, key, x in held:
            table[key] = x


def _traced_at(call: Invocation, axes: FreeAxes, sizes: Mapping[str, int]) -> Traced:
    originals = expressions_of(call)
    with _on_meta(call, axes, sizes) as meta:
        given = expressions_of(meta)
        free = {name: [(given[text], axis) for text, axis in places] for name, places in axes.places.items()}
        before = Snapshot(meta.tensors)
        try:
            if free:
                tracer = trace_with_free_axes(meta.fn, meta.args, meta.kwargs, free)
            trace, externals = (tracer.trace, tracer.externals) if free else meta.trace()
        except (NotCompilable, Unsupported) as error:
            raise Unsupported(f"it cannot be traced without values ({error})") from error
        except Exception as error:
            when = f" with {conditions.described(sizes)}" if sizes else ""
            raise Unsupported(f"it fails on meta tensors{when} ({str(error).splitlines()[0]})") from error
        finally:
            before.restore()
    by_id = {id(x): originals[text] for text, x in given.items()}
    found = Traced(trace, [by_id.get(id(x), x) for x in externals], axes, sizes)
    for condition in found.conditions:
        if conditions.fixes_a_size(condition, sizes):
            raise Unsupported(f"it depends on {condition.text}, where {conditions.meaning(condition, axes)}")
    return found


def _traced(call: Invocation, axes: FreeAxes) -> Traced:
    """At a multiple of a small example, unless the Python code takes another path there."""
    example = axes.example
    larger = {name: length * -(-_LEAST_GENERAL_SIZE // length) for name, length in example.items()}
    if larger != example:
        with contextlib.suppress(Unsupported):
            found = _traced_at(call, axes, larger)
            if conditions.holds((x for x in found.conditions if not conditions.is_about_small_sizes(x)), example):
                return found
    return _traced_at(call, axes, example)


def first_that_traces(call: Invocation, choices: Iterable[FreeAxes]) -> Traced:
    failures = []
    for axes in choices:
        try:
            return _traced(call, axes)
        except Unsupported as failure:
            failures.append(failure)
    raise failures[0]
