"""tgrad: a JIT autograd compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from tgrad._jit import Stats, jit, stats
from tgrad.errors import EagerFallbackWarning, MemoryBudgetError, NotCompilable
from tgrad.transforms import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap
from tgrad.version import __version__

# The tools load on first use, which keeps `import tgrad` quick.
_TOOLS = {name: name for name in ("benchmark", "compare", "explain", "export", "gradcheck")}
_TOOLS |= {"GradcheckError": "gradcheck", "gradgradcheck": "gradcheck"}

if TYPE_CHECKING:
    from tgrad.tools.benchmark import benchmark
    from tgrad.tools.compare import compare
    from tgrad.tools.explain import explain
    from tgrad.tools.export import export
    from tgrad.tools.gradcheck import GradcheckError, gradcheck, gradgradcheck
else:

    def __getattr__(name: str) -> object:
        if name not in _TOOLS:
            raise AttributeError(f"module 'tgrad' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tgrad.tools.{_TOOLS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_TOOLS})


__all__ = [
    "EagerFallbackWarning",
    "GradcheckError",
    "MemoryBudgetError",
    "NotCompilable",
    "Stats",
    "__version__",
    "benchmark",
    "compare",
    "explain",
    "export",
    "grad",
    "grad_and_value",
    "gradcheck",
    "gradgradcheck",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "stats",
    "vjp",
    "vmap",
]
