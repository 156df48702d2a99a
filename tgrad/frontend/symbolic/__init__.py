"""One trace for many sizes and numbers.

generalise    the way in: from a plain trace to a symbolic one
profile       what has changed between traces, and so gets a symbol
inputs        the sizes and numbers that a call is given, and the guard that reads them
substitution  puts the stand-ins where the call will find them
numbers       ints and floats that hold a Size or a Real
tensors       tensors that report symbolic sizes
stand_ins     `len`, `int` and the like, which would lose a symbol
detours       other routes for torch functions that would lose one
batch_sizes   keeps the size of a vmap symbolic through torch's batching rules
recorder      records ops on those; with `result_sizes` for library calls
formulas      records a library call's derivative on them
tracer        the symbolic run, and its check against the plain one
"""

from tgrad.frontend.symbolic.generalise import generalised, guard_at_any_size, observe, trace_with_free_axes
from tgrad.frontend.symbolic.profile import Profile

__all__ = ["Profile", "generalised", "guard_at_any_size", "observe", "trace_with_free_axes"]
