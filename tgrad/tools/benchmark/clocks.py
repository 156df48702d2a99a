"""Clocks, in seconds, and peak memory, in bytes, for the CPU and for a GPU."""

from __future__ import annotations

import gc
import os
import time
from collections import Counter
from collections.abc import Callable

import torch

Run = Callable[[], object]


class HostClock:
    round_seconds = 0.03

    def synchronize(self) -> None:
        pass

    def seconds(self, run: Run, calls: int = 1) -> float:
        """The time of one call, as a user who makes `calls` in a row sees it."""
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    def calls_per_round(self, run: Run) -> int:
        return max(1, int(self.round_seconds / self.seconds(run)))

    def peak_bytes(self, run: Run) -> int:
        """The most that torch's allocator holds during a call, beyond what it held before."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profiler:
            run()
        assert profiler.kineto_results is not None
        events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
        live, held, peak = Counter[int](), 0, 0
        for change in (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())):
            # The profiler reports the release of an older block only if an earlier profile saw its address.
            if change > 0 or live[-change]:
                live[abs(change)] += 1 if change > 0 else -1
                held += change
                peak = max(peak, held)
        return peak


class DeviceClock(HostClock):
    """For the current device and stream."""

    round_seconds = 0.01

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def seconds(self, run: Run, calls: int = 1) -> float:
        self.synchronize()
        return self.between_events(run, calls)

    def between_events(self, run: Run, calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    def peak_bytes(self, run: Run) -> int:
        gc.collect()  # what an earlier call left would be freed during this one, and hide as much of its peak
        self.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
