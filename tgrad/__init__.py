"""tgrad: a JIT autograd compiler for PyTorch."""

from tgrad._jit import Stats, jit, stats
from tgrad.errors import EagerFallbackWarning, NotCompilable
from tgrad.version import __version__

__all__ = ["EagerFallbackWarning", "NotCompilable", "Stats", "__version__", "jit", "stats"]
