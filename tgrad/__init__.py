"""tgrad: a JIT autograd compiler for PyTorch."""

from tgrad._jit import Stats, jit, stats
from tgrad.errors import EagerFallbackWarning, NotCompilable
from tgrad.tools.gradcheck import GradcheckError, gradcheck, gradgradcheck
from tgrad.version import __version__

__all__ = [
    "EagerFallbackWarning",
    "GradcheckError",
    "NotCompilable",
    "Stats",
    "__version__",
    "gradcheck",
    "gradgradcheck",
    "jit",
    "stats",
]
