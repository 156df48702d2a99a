"""tgrad: a JIT autograd compiler for PyTorch."""

from tgrad._jit import Stats, jit, stats
from tgrad.errors import EagerFallbackWarning, NotCompilable
from tgrad.tools.explain import explain
from tgrad.tools.gradcheck import GradcheckError, gradcheck, gradgradcheck
from tgrad.transforms import grad, grad_and_value, jvp, vjp
from tgrad.version import __version__

__all__ = [
    "EagerFallbackWarning",
    "GradcheckError",
    "NotCompilable",
    "Stats",
    "__version__",
    "explain",
    "grad",
    "grad_and_value",
    "gradcheck",
    "gradgradcheck",
    "jit",
    "jvp",
    "stats",
    "vjp",
]
