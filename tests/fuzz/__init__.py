"""A differential fuzzer: random programs, compiled and held against eager. Run it with `python -m tests.fuzz`."""

from tests.fuzz.comparison import Mismatch, check
from tests.fuzz.program import Input, Program

__all__ = ["Input", "Mismatch", "Program", "check"]
