"""Traces a call at other sizes of its leading dimension, on meta tensors, which cost no memory."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tgrad import torch_private
from tgrad.errors import NotCompilable, Unsupported
from tgrad.frontend.trace import Trace
from tgrad.ir import Graph, Node
from tgrad.ir.markers import CUSTOM
from tgrad.ir.sources import CONST
from tgrad.tools.calling import Invocation, batch_guesses
from tgrad.tools.export.interface import expressions_of, returned
from tgrad.tools.export.size_formulas import polynomial, primes_from
from tgrad.tools.trees import map_leaves

_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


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
def on_meta(call: Invocation, free: Collection[str], size: int) -> Iterator[Invocation]:
    expressions = expressions_of(call)

    def meta_like(x: Any, is_free: bool) -> Tensor:
        shape = (size, *x.shape[1:]) if is_free else x.shape
        return torch.empty(shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)

    new = {id(x): meta_like(x, text in free) for text, x in expressions.items() if isinstance(x, Tensor)}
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


def probe(call: Invocation, free: Collection[str], size: int) -> tuple[Trace, list[Any]]:
    """The trace, and the call's own tensor for each of its inputs."""
    originals = expressions_of(call)
    with on_meta(call, free, size) as meta:
        try:
            trace, externals = meta.trace()
        except NotCompilable as error:
            raise Unsupported(f"it cannot be traced without values ({error})") from error
        except Exception as error:
            raise Unsupported(f"it fails on meta tensors with {size} rows ({str(error).splitlines()[0]})") from error
        by_id = {id(x): originals[text] for text, x in expressions_of(meta).items()}
    return trace, [by_id.get(id(x), x) for x in externals]


def guess_free(call: Invocation, candidates: Sequence[str], size: int) -> Sequence[str]:
    failures = []
    for guess in batch_guesses(candidates, len(expressions_of(call)[candidates[0]])):
        try:
            probe(call, guess, size)
        except Unsupported as failure:
            failures.append(failure)
        else:
            return guess
    raise failures[0]


def sizes_near(base: int) -> list[int]:
    """Primes, which no block divides and no other size equals. Close together, so that they are planned alike."""
    starts = (int(base * step) + at * 14 for at, step in enumerate((1, 1.01, 1.05, 1.08, 1.14)))
    return [next(primes_from(start)) for start in starts]


def _outline(graph: Graph) -> str:
    """The nodes in an order that their structure alone decides."""
    places: dict[Node, int] = dict.fromkeys(graph.outputs, 0)
    queue, lines = list(places), []
    for node in queue:
        for operand in node.inputs:
            if operand not in places or operand.op is CONST:  # constants that rounding made equal are one node
                places[operand] = len(queue)
                queue.append(operand)
        attrs = [x for x in node.attrs if isinstance(x, int | float | tuple) and node.op is not CUSTOM]
        lines.append(f"{node.op.name} {node.dtype} {node.shape} {attrs} {[f'v{places[x]}' for x in node.inputs]}")
    return "\n".join(lines)


def check_regular(traces: Sequence[Trace], sizes: Sequence[int]) -> None:
    """The last trace is of an even size, far from the others. It shows a branch or a slice that they all miss."""
    texts = [_outline(x.graph) for x in traces]
    parts = [_NUMBER.split(text) for text in texts]
    if len({returned(x, ["out"] * len(x.results)) for x in traces}) > 1:
        raise Unsupported("it returns a Python value that depends on the leading dimension")
    if len({repr([constant.tolist() for constant in x.constants]) for x in traces}) > 1:
        raise Unsupported("it builds a tensor from Python values that depend on the leading dimension")
    regular = all(part[::2] == parts[0][::2] for part in parts)
    for column in zip(*(part[1::2] for part in parts), strict=True) if regular else ():
        if len(set(column[:-1])) == 1:
            regular &= column[-1] == column[0]
        elif all(number.isdigit() for number in column):
            regular &= polynomial(sizes, list(map(int, column))) is not None
    if not regular:
        raise Unsupported(
            f"it does not run the same ops for every leading dimension, such as {sizes[0]} and {sizes[-1]}"
        )
