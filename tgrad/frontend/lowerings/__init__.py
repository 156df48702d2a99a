"""ATen ops in terms of the IR, by family. Importing a family registers it."""

from tgrad.frontend.lowerings import (  # noqa: F401
    activations,
    arithmetic,
    complex_ops,
    convolutions,
    creation,
    distances,
    gradients,
    indexing,
    logic,
    losses,
    moments,
    norms,
    optimizers,
    pooling,
    products,
    randomness,
    rearranging,
    reductions,
    rounding,
    scans,
    scatters,
    special,
    upsampling,
)
from tgrad.frontend.lowerings.registry import COMPLEX, REAL
from tgrad.frontend.lowerings.views import strided_view_op

__all__ = ["COMPLEX", "REAL", "strided_view_op"]
