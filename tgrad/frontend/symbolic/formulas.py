"""Records torch's derivative of a library call whose sizes are symbolic."""

from __future__ import annotations

import functools

import torch

from tgrad.frontend import formulas
from tgrad.frontend.library import Formula, LibraryRoutine, as_arguments
from tgrad.frontend.symbolic.numbers import traced
from tgrad.frontend.symbolic.recorder import SymbolicRecorder
from tgrad.frontend.symbolic.tensors import sized
from tgrad.ir import TensorType, size
from tgrad.ir.conditions import Facts, current_facts


def record_formula(routine: LibraryRoutine, present: tuple[bool, ...], needed: tuple[bool, ...]) -> Formula | None:
    """It is recorded at the traced sizes. At sizes where torch would branch otherwise, there is none."""
    if not routine.is_symbolic:
        return formulas.record_formula(routine, present, needed)
    facts = current_facts()
    assert facts is not None
    formula = formulas.cached(routine, present, needed, functools.partial(_recorded, routine, present, needed, facts))
    return formula if formula is not None and facts.assume(formula.conditions) else None


def _typed(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    strides = like.strides if size.concrete(like.strides) == tensor.stride() else like.strides_for_copy
    return sized(tensor, like.shape, strides) if size.symbols_in(like) else tensor


def _recorded(
    routine: LibraryRoutine, present: tuple[bool, ...], needed: tuple[bool, ...], facts: Facts
) -> Formula | None:
    while facts.parent is not None:  # only the trace's conditions hold wherever the formula may be used
        facts = facts.parent
    own, token = Facts(facts, tracing=True), as_arguments.set(traced)
    recorder = SymbolicRecorder(own, None, formulas.refuse, None, record_formula)
    recorder.next_results = routine.results
    try:
        with size.bound({}), own.open():
            formula = formulas.recorded(recorder, routine, present, needed, _typed)
    finally:
        as_arguments.reset(token)
    return None if formula is None or own.fixed else formula._replace(conditions=own.needed())
