"""What the race adds to the package's clocks: bandwidth and device time. All times are in seconds."""

import statistics
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from tgrad.tools.benchmark.clocks import DeviceClock, HostClock, Run


def least_seconds(timers: list[Callable[[int], float]], rounds: int, calls: int = 40) -> list[float]:
    """The best time of one call for each timer. They take turns, so that a busy moment slows them alike."""
    for timer in timers:
        timer(1)  # compiles
    times = [[timer(calls) / calls for timer in timers] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


class CpuClock(HostClock):
    copy_bytes = 2**28
    device = "cpu"

    def copy_bandwidth(self) -> float:
        """Bytes read plus bytes written per second, by a copy far larger than any cache."""
        source, target = (torch.ones(self.copy_bytes // 4, device=self.device) for _ in range(2))
        copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
        return 2 * self.copy_bytes / min(self.seconds(copy, 3) for copy in copies * 3)


class GpuClock(DeviceClock, CpuClock):
    copy_bytes = 2**30
    repeats = 20

    def __init__(self, device: str) -> None:
        self.device = device
        torch.cuda.set_device(torch.device(device).index or 0)
        # The default stream cannot be captured, and backward runs on the stream that saw the leaves first.
        # So everything happens on one other stream.
        self.stream = torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self.ballast = torch.empty(4 * l2_bytes, dtype=torch.int16, device=device)

    def waits_for_device(self, run: Run) -> bool:
        """Whether a step reads results on the host, which rules out capturing it."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except Exception:  # the step has run before, so only the debug mode can have stopped it
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def graph_seconds(self, run: Run) -> float:
        """Device time alone: the median replay of a CUDA graph of the step, starting from a cold L2."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            run()
        graph.replay()
        times = []
        for _ in range(self.repeats):
            self._evict_l2()  # also keeps the device busy while the host submits the graph
            times.append(self.between_events(graph.replay, 1))
        return statistics.median(times)

    def profiled_seconds(self, run: Run) -> float:
        """Device time of a step that cannot be captured: the sum over its kernels and copies, from a cold L2."""
        evictions = {name for name, _ in self._profile(lambda: None)}
        total = sum(seconds for name, seconds in self._profile(run) if name not in evictions)
        if not total:
            raise RuntimeError("the profiler saw no kernels")
        return total / self.repeats

    def _evict_l2(self) -> None:
        self.ballast.fill_(1)  # no workload fills an int16 tensor, so the kernel's name tells it apart

    def _profile(self, run: Run) -> list[tuple[str, float]]:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(self.repeats):
                self._evict_l2()
                run()
            self.synchronize()
        return [
            (event.name, event.time_range.elapsed_us() / 1e6)
            for event in profiler.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        ]
