"""Finds the symbolic trace to explain, and says in the user's terms what its symbols are and what it assumes."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tgrad._jit import JitFunction
from tgrad.errors import Unsupported
from tgrad.frontend.symbolic import trace_with_free_axes
from tgrad.frontend.trace import Trace
from tgrad.frontend.undo import bookmark
from tgrad.frontend.values import as_real
from tgrad.ir import Graph, size
from tgrad.ir.calls import ValueChanged
from tgrad.ir.conditions import Condition, Facts, described
from tgrad.ir.size import Symbol, Values
from tgrad.runtime.interpreter import Interpreted
from tgrad.tools.calling import Invocation, positional
from tgrad.tools.free_axes import Free, choices
from tgrad.tools.snapshot import Snapshot


class ReportSymbol(NamedTuple):
    name: str  # in graphs, types and kernels
    source: str
    traced: int | float
    value: int | float  # for the inputs that were explained


class Sizes:
    """A trace's symbols with their values, and what all its passes assume of them. Empty for a plain trace."""

    def __init__(self, trace: Trace, values: Values) -> None:
        self._trace, self._values = trace, values
        self.facts = Facts(trace.facts, values) if trace.facts else None
        self.symbols = [ReportSymbol(x.name, x.source, x.traced, x.evaluate(values)) for x in trace.symbols]

    @contextlib.contextmanager
    def present(self, *, keeps_conditions: bool = False) -> Iterator[None]:
        """Meanwhile the symbols have those values."""
        facts = self.facts if keeps_conditions or not self.facts else Facts(self.facts)
        with size.bound(dict(self._values)), facts.open() if facts else contextlib.nullcontext():
            yield

    def conditions(self, of_plans: Mapping[str, Sequence[Condition]]) -> dict[str, list[str]]:
        """By what assumes them."""
        if not (self.facts and self._trace.facts):
            return {}
        of_trace, bounded = Facts(), [(x, x.least) for x in self._trace.symbols if x.least is not None]
        of_trace.conditions = [Condition(f"{x} >= {least}", x.symbols, x.number - least) for x, least in bounded]
        of_trace.conditions += self._trace.facts.conditions
        found = {"trace": of_trace.needed(), "all plans": self.facts.needed(), **of_plans}
        return {owner: [_in_words(x, self._trace.symbols) for x in own] for owner, own in found.items()}


def _in_words(condition: Condition, symbols: Iterable[Symbol]) -> str:
    """A late symbol keeps its name, since its source is a phrase, which several may share."""
    text = described(condition.text, (x for x in symbols if not x.is_late))
    return f"{text[1:-2]} raises no error" if text.endswith(",)") else text


def cached_trace(fn: Callable[..., Any], inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[Trace, Values] | None:
    """A symbolic trace of a jitted function that fits these inputs, and its symbols' values for them."""
    function, args = fn.forward if isinstance(fn, torch.nn.Module) else fn, positional(inputs)
    if isinstance(function, types.MethodType):
        args = (function.__self__, *args)
        function = function.__func__
    if not isinstance(function, JitFunction):
        return None
    for trace, externals in function.traces_for(args, dict(kwargs or {})):
        if trace.facts is not None and (values := _values_in(trace, externals)) is not None:
            return trace, values
    return None


def _values_in(trace: Trace, externals: Sequence[Any]) -> Values | None:
    """Computes what the trace reads from tensors. None if it does not hold for that."""
    values, graph = dict(externals[-1]), trace.graph
    if not graph.effects:
        return values
    inputs = [*externals[: len(graph.inputs) - len(trace.constants)], *trace.constants]
    inputs = [as_real(x.detach()) for x in inputs]
    rewind = bookmark(trace.generators)
    try:
        with size.bound(values), Facts(trace.facts).open():
            Interpreted(Graph(graph.inputs, [], graph.effects), [])(inputs)
    except ValueChanged:
        return None
    finally:
        rewind()
    return values


def trace_with(call: Invocation, free: Free) -> Trace:
    """With a symbol for each size that `free` names."""
    axes = next(choices(call, free))
    for name, length in axes.example.items():
        if length < 2:
            raise ValueError(f"a free axis needs a size of at least 2, and {axes.places[name][0]} is {length}")
    tensors = {name: [(axes.tensors[text], axis) for text, axis in places] for name, places in axes.places.items()}
    with call.trace_with_effects() as trace:  # which also does any set-up
        if not axes.places:
            return trace
        before = Snapshot(call.tensors)
        try:
            return trace_with_free_axes(call.fn, call.args, call.kwargs, tensors, least=2, with_effects=True).trace
        except Unsupported as cause:
            raise call.refusal(cause, "traced with free axes") from cause.__cause__
        finally:
            before.restore()
