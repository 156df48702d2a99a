"""`gradcheck` and `gradgradcheck`: compiled gradients against central differences of the eager function."""

from tgrad.tools.gradcheck.checks import GradcheckError, gradcheck, gradgradcheck

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]
