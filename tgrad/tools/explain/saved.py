"""What the backward pass reads from memory, and what it computes again."""

from __future__ import annotations

from typing import NamedTuple

from tgrad import ir
from tgrad.autodiff.budget import Trade
from tgrad.autodiff.differentiable import Forward
from tgrad.autodiff.reverse import vjp
from tgrad.ir import Kind, Node
from tgrad.ir.printer import DTYPE_NAMES, short_line
from tgrad.ir.size import concrete
from tgrad.tools.display import size_text

_WORK = (Kind.ELEMENTWISE, Kind.REDUCE, Kind.SCAN, Kind.SCATTER, Kind.OPAQUE)


class SavedValue(NamedTuple):
    name: str
    type: str
    bytes: int
    is_input: bool


def _saved_value(node: Node, is_input: bool) -> SavedValue:
    made_by = f"{node.origin.op} at {short_line(node.origin.line)}" if node.origin else node.op.name
    kind = f"{DTYPE_NAMES.get(node.dtype, node.dtype)}{list(node.shape)}"
    return SavedValue(node.attrs.name if is_input else made_by, kind, concrete(node.nbytes), is_input)


def saved_values(forward: Forward) -> list[SavedValue]:
    """In the order in which the function makes them, or first reads them."""
    inputs = set(forward.graph.inputs)
    first_reads = {x: node.serial for node in reversed(forward.graph.nodes) for x in node.inputs if x in inputs}
    return [_saved_value(x, x in inputs) for x in sorted(forward.saved, key=lambda x: first_reads.get(x, x.serial))]


def recomputed_lines(forward: Forward) -> list[str]:
    outputs = [result.node for result in forward.source.results if result.requires_grad]
    gradients = vjp(outputs, [ir.placeholder_like("g", y, tracked=True) for y in outputs], forward.graph.inputs)
    again = set(ir.ancestors((g for g in gradients if g is not None), set(forward.saved))) - set(forward.saved)
    ops: dict[str, dict[str, None]] = {}
    for node in forward.source.graph.nodes:
        if node in again and node.origin and node.op.kind in _WORK:
            ops.setdefault(short_line(node.origin.line), {})[node.origin.op] = None
    return [f"{line}: {', '.join(names)}" for line, names in ops.items()]


def trade_text(trade: Trade) -> str:
    cause = "checkpoints keep" if trade.budget is None else f"memory_budget={trade.budget} keeps"
    kept = f"{cause} {size_text(trade.held)} of {size_text(trade.usual)} ({trade.held / trade.usual:.0%})"
    if not trade.repeated_operations:
        return f"{kept}, parameters aside; no product is repeated"
    repeated = trade.repeated_operations / trade.operations
    return f"{kept}, parameters aside; {repeated:.0%} of the forward pass's products are repeated, by operations"
