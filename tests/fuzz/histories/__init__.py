"""Random histories of a training loop, lived once by an eager model and once by a jitted one."""

from tests.fuzz.histories.machine import replay

__all__ = ["replay"]
