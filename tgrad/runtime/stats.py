"""The counters of a jitted function."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

KEPT_REASONS = 100


@dataclass
class Stats:
    """What a jitted function has done so far. Each call is counted once: as compiled, partial or eager."""

    traces: int = 0
    kernels_built: int = 0
    compiled_calls: int = 0
    eager_calls: int = 0
    retrace_reasons: list[str] = field(default_factory=list)
    eager_reasons: Counter[str] = field(default_factory=Counter)
    partial_calls: int = 0

    def count_eager_call(self, reason: str) -> None:
        self.eager_calls += 1
        is_listed = reason in self.eager_reasons or len(self.eager_reasons) < KEPT_REASONS
        self.eager_reasons[reason if is_listed else "other reasons"] += 1

    def add_retrace_reason(self, reason: str) -> None:
        self.retrace_reasons[:] = [*self.retrace_reasons, reason][-KEPT_REASONS:]

    def __str__(self) -> str:
        counts = f"{self.traces} traces, {self.kernels_built} kernels built, "
        partial = f"{self.partial_calls} partial calls, " if self.partial_calls else ""
        lines = [f"{counts}{self.compiled_calls} compiled calls, {partial}{self.eager_calls} eager calls"]
        lines += [f"  retraced: {reason}" for reason in self.retrace_reasons]
        lines += [f"  eager ({count}x): {reason}" for reason, count in self.eager_reasons.items()]
        return "\n".join(lines)
