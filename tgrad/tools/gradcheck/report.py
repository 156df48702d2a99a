"""Words for a mismatch: the element, both values, and then the likeliest cause."""

from __future__ import annotations

import contextlib
import linecache
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tgrad.errors import Unsupported
from tgrad.ir import Node, NodeOrigin
from tgrad.tools.gradcheck.jacobians import Derivatives, Mismatch
from tgrad.tools.gradcheck.locate import Defect, GraphAudit
from tgrad.tools.gradcheck.locate_eager import function_defects
from tgrad.tools.gradcheck.numerics import TOLERANCES, flat, one_hot, shaped

_SHARE = 0.05  # of the error, that an op must account for to be named
_MOVE_AWAY = "This is not a bug in the gradient: move the input away from this point."


def is_rounding(d: Derivatives, m: Mismatch, *, forward: bool) -> bool:
    """Whether an error is a small one in low precision, from rules that are right in float64."""
    if not m.small:
        return False
    strict = TOLERANCES[torch.float64]._replace(atol=d.tolerance.atol)
    if not forward:
        with contextlib.suppress(Unsupported, RuntimeError):  # no graph, or a library call that has no float64 form
            return strict.accepts(GraphAudit(d, m).derivative(wide=True), m.numerical)
    with d.subject.in_float64(d.subject.wide) as values:
        x = values[m.at]
        if forward:
            exact = flat(d.tangents(m.at, shaped(one_hot(x, m.column), x), values)[m.output])[m.row]
        elif (y := d.subject.eager(values)[m.output]).requires_grad:
            (g,) = torch.autograd.grad(y, x, shaped(one_hot(y, m.row), y), materialize_grads=True)
            exact = flat(g.to_dense())[m.column]
        else:
            return False
    return strict.accepts(float(exact), m.numerical)


def describe(d: Derivatives, m: Mismatch, backend: str | None, *, forward: bool) -> str:
    """`backend` is None for a function that could not be compiled."""
    source = "forward mode, eager" if forward else f"compiled, backend={backend!r}" if backend else "eager"
    x, y, name = d.subject.values[m.at], d.outputs[m.output], d.subject.names[m.at]
    count = f" in {m.extent} elements" if m.extent else ""
    lines = [
        f"Jacobian mismatch for {d.names[m.output]} with respect to {name}{count}.",
        f"Worst: {_element(y, m.row)} of {d.names[m.output]} by {_element(x, m.column)} of {name}, "
        f"which is {float(flat(x)[m.column]):.8g}",
        f"  analytical {m.analytical:< 15.8g} ({source})",
        f"  numerical  {m.numerical:< 15.8g} (central differences of eager in float64, eps={d.eps:g})",
        f"  allowed    atol={d.tolerance.atol:g}, rtol={d.tolerance.rtol:g}",
    ]
    return "\n".join([*lines, _cause(d, m, backend, forward=forward)]).rstrip()


def _element(x: Tensor, index: int) -> str:
    index, part = divmod(index, 2) if x.is_complex() else (index, None)
    place = [index // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)]
    element = f"element {place}" if place else "the value"
    return element if part is None else f"the {('real', 'imaginary')[part]} part of {element}"


def _cause(d: Derivatives, m: Mismatch, backend: str | None, *, forward: bool) -> str:
    direction = shaped(one_hot(d.subject.values[m.at], m.column), d.subject.wide[m.at])
    first, second = (flat(d.subject.exact(m.at, 0.0)[m.output]) for _ in range(2))
    if not torch.allclose(first, second, rtol=1e-12, atol=0, equal_nan=True):
        return "The function gives different results for the same inputs. Turn its randomness off, as .eval() does."

    def value(step: float) -> float:
        return float(flat(d.subject.exact(m.at, step * direction)[m.output])[m.row])

    def agrees_at(step: float) -> bool:
        return d.tolerance.accepts(m.analytical, (value(step) - value(-step)) / (2 * step))

    before, here, after = value(-d.eps), value(0), value(d.eps)
    if not math.isfinite(before + here + after):
        return f"The function is not finite within eps of this point ({before}, {here}, {after}). {_MOVE_AWAY}"
    if agrees_at(100 * d.eps) and agrees_at(300 * d.eps):
        return "A longer step agrees with the gradient, so the differences are lost in rounding. Raise eps."
    slopes = (here - before) / d.eps, (after - here) / d.eps
    kink = f"The slope is {slopes[0]:.6g} to the left and {slopes[1]:.6g} to the right. {_MOVE_AWAY}"
    fallback = f"The function has a kink here. {kink}" if _is_between(d, m.analytical, slopes) else ""
    try:
        return fallback if forward else _locate(d, m, backend, kink) or fallback
    except Exception as error:  # a failed search must not hide the mismatch
        return fallback or f"tgrad could not search for the op at fault ({type(error).__name__}: {error})."


def _is_between(d: Derivatives, value: float, slopes: Sequence[float]) -> bool:
    return min(slopes) <= value <= max(slopes) or any(d.tolerance.accepts(value, slope) for slope in slopes)


def _locate(d: Derivatives, m: Mismatch, backend: str | None, kink: str) -> str:
    try:
        audit = GraphAudit(d, m)
    except Unsupported:
        return _blame(d, m, function_defects(d, m), kink)
    exact = audit.derivative(wide=True)
    if not d.tolerance.accepts(exact, m.numerical):
        return _blame(d, m, list(audit.defects()), kink) or (
            "Every derivative rule is right for the function as it was traced, but eager in float64 computes another."
        )
    if backend is None or not d.tolerance.accepts(m.analytical, plain := audit.derivative(wide=False)):
        where = "eager's own backward differs" if backend is None else f"only the kernels differ (backend={backend!r})"
        bug = "" if backend is None else f" Run op by op, they give {plain:.8g}. This points to a bug in tgrad."
        return f"Every derivative rule is right here; {where}.{bug}"
    return (
        f"Every derivative rule is right here, and in float64 they give {exact:.8g}. The rest is rounding: raise atol."
    )


def _blame(d: Derivatives, m: Mismatch, defects: Sequence[Defect], kink: str) -> str:
    error = abs(m.analytical - m.numerical)
    least = _SHARE * error if math.isfinite(error) else math.inf
    kinks: list[Defect] = []
    cuts: dict[Node, float] = {}
    for defect in defects:
        rule = f"the derivative of {_op(defect.origin)}"
        rule += f" (the rule of its `{defect.rule}`)" if defect.rule and f"`{defect.rule}`" not in rule else ""
        if not math.isfinite(defect.mean):
            return f"The gradient first goes wrong in {rule}, which is not finite here{_at(defect.origin)}"
        sides = sorted((defect.left, defect.right))
        if sides[1] - sides[0] > least and sides[0] < least and sides[1] > -least:
            kinks.append(defect)
        elif defect.cut is not None:  # often harmless, as a detached maximum in softmax is; then its defects cancel
            cuts[defect.cut] = cuts.get(defect.cut, 0.0) + defect.mean
        elif abs(defect.mean) > least:
            return f"The gradient first goes wrong in {rule}{_at(defect.origin)}"
    if cuts and abs(cuts[cut := max(cuts, key=lambda node: abs(cuts[node]))]) > least:
        origin = next(defect.origin for defect in defects if defect.cut is cut)
        return (
            f"The gradient first goes wrong at {_op(origin)}, which reads a value that autograd does not follow: "
            f"one that was detached, computed under no_grad or saved by a Function's forward{_at(origin)}"
        )
    return f"{_op(kinks[-1].origin)} has a kink here{_at(kinks[-1].origin)}\n{kink}" if kinks else ""


def _op(origin: NodeOrigin | None) -> str:
    return f"`{origin.op}`" if origin else "an op of unknown origin"


def _at(origin: NodeOrigin | None) -> str:
    if origin is None:
        return "."
    file, _, line = origin.line.rpartition(":")
    return f":\n  {origin.line}\n    {linecache.getline(file, int(line)).strip()}"
