"""`tgrad.benchmark`: time and memory against eager and torch.compile."""

from __future__ import annotations

import contextlib
import random
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tgrad._jit import Options, jit, jit_function_of
from tgrad.errors import NotCompilable
from tgrad.tools.benchmark.clocks import DeviceClock, HostClock
from tgrad.tools.benchmark.results import Benchmark, Measurement, Timing
from tgrad.tools.calling import Invocation, batch_guesses, cotangents_for, eagerly, options_of
from tgrad.tools.snapshot import Snapshot
from tgrad.tools.trees import tensor_leaves, tensors_of

__all__ = ["Benchmark", "benchmark"]

RIVALS = ("eager", "torch.compile")


def benchmark(
    fn: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    against: Sequence[str] = RIVALS,
    sizes: Sequence[int] | None = None,
    rounds: int = 15,
) -> Benchmark:
    """Times the forward and backward passes, with the contenders taking turns. Inputs and modules are left alone.

    Args:
        inputs: one tensor, or a tuple of positional arguments. With `sizes`, it may be a function from a size to those.
        against: any of "eager" and "torch.compile".
        sizes: to sweep. Unless `inputs` is a function, they are sizes of the leading dimension.
    """
    against = [against] if isinstance(against, str) else against
    if not set(against) <= set(RIVALS):
        raise ValueError(f"`against` takes any of {RIVALS}, not {against!r}")
    if not isinstance(rounds, Integral) or rounds < 2:
        raise ValueError(f"a spread needs at least 2 rounds, not {rounds}")
    if sizes is not None and not (len(sizes) and all(isinstance(size, Integral) and size > 0 for size in sizes)):
        raise ValueError(f"`sizes` must be one or more whole, positive numbers, not {sizes!r}")
    options, rows = options_of(fn, backend)._replace(strict=True), []
    for size, call in _calls(fn, inputs, kwargs, sizes):
        trace, externals = call.trace()
        tensors = [x for x in externals if isinstance(x, Tensor)]
        device = next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"benchmark times tensors on the CPU or on a GPU, not on {device}")
        call.make_leaves()
        changing = [externals[at] for at in (*(w.target for w in trace.writes), *trace.made_to_require_grad)]
        before = Snapshot([*changing, *trace.generators])
        found = [Measurement(contender, size) for contender in (*dict.fromkeys(against), "tgrad")]
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                clock = DeviceClock() if device.type == "cuda" else HostClock()
                _measure(found, call, [x for x in tensors if x.requires_grad], options, clock, rounds)
        finally:
            before.restore()
        rows += found
    place = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"the CPU, {torch.get_num_threads()} threads"
    )
    return Benchmark(call.name, place, rows)


def _calls(
    fn: Any, inputs: Any, kwargs: Mapping[str, Any] | None, sizes: Sequence[int] | None
) -> Iterator[tuple[int | None, Invocation]]:
    if sizes is None:
        yield None, Invocation.of(fn, inputs, kwargs)
    elif callable(inputs):
        for size in sizes:
            generators = Snapshot()  # from which the inputs are likely drawn
            made = inputs(size)
            generators.restore()
            yield size, Invocation.of(fn, made, kwargs)
    else:
        call = Invocation.of(fn, inputs, kwargs)
        batched = _batched(call)
        yield from ((size, call.resized(batched, size)) for size in sizes)


def _batched(call: Invocation) -> Sequence[Tensor]:
    tensors = [x for x in tensor_leaves((call.args, call.kwargs)) if x.ndim and len(x)]
    length = len(tensors[0]) if tensors else 0
    for guess in batch_guesses([x for x in tensors if len(x) == length], length):
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            call.resized(guess, 5 if length == 3 else 3).trace()
            return guess
    call.trace()  # its own error, if it has one at any size
    raise ValueError(f"`{call.name}` has no leading dimension to sweep; pass a function from a size to its inputs")


def _wrapped(contender: str, fn: Callable[..., Any], options: Options) -> Callable[..., Any]:
    if contender == "tgrad":
        jitted = jit(fn, **options._asdict())
        if jit_function_of(jitted) is None:
            raise NotCompilable("there is nothing to time, because TGRAD_DISABLE has turned tgrad.jit off.")
        return jitted
    if contender == "eager":
        return fn

    def entry(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # torch.compile gives up on a code object after a few shapes, so each size gets one of its own.
    fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, dynamic=False)


class _Contender:
    def __init__(self, row: Measurement, call: Invocation, sources: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        self.row, self._call, self._sources, self._seeds = row, call, sources, seeds

    def forward(self) -> Any:
        return self._call.fn(*self._call.args, **self._call.kwargs)

    def step(self) -> None:
        output = self.forward()
        if self._seeds:
            torch.autograd.grad(_differentiable(output), self._sources, self._seeds, allow_unused=True)

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Only tgrad's own contender may use the jitted functions that the function calls."""
        return contextlib.nullcontext() if self.row.contender == "tgrad" else eagerly()


def _differentiable(output: Any) -> list[Tensor]:
    found = [output] if isinstance(output, Tensor) else tensors_of(output).values()
    return [y for y in found if y.requires_grad]


def _measure(
    rows: Sequence[Measurement],
    call: Invocation,
    sources: list[Tensor],
    options: Options,
    clock: HostClock,
    rounds: int,
) -> None:
    with eagerly():  # also pays for whatever torch sets up on a first backward pass
        seeds = cotangents_for(_differentiable(call.run()), unit_loss=True) if sources else []
        _Contender(rows[0], call, sources, seeds).step()
    races: list[tuple[_Contender, Callable[[], Any], int, list[float]]] = []
    for row in rows:
        contender = _Contender(row, call._replace(fn=_wrapped(row.contender, call.fn, options)), sources, seeds)
        with contender.turn():
            clock.synchronize()
            start = time.perf_counter()
            try:
                contender.step()
            except Exception as error:
                if row.contender != "torch.compile":
                    raise
                row.failure = f"{type(error).__name__}: {error}".splitlines()[0]
                continue
            clock.synchronize()
            row.first_step, row.peak_bytes = time.perf_counter() - start, clock.peak_bytes(contender.step)
            races += [(contender, run, clock.calls_per_round(run), []) for run in (contender.forward, contender.step)]
    order = random.Random(0)
    for _ in range(rounds):
        for contender, run, calls, samples in order.sample(races, len(races)):
            with contender.turn():
                samples.append(clock.seconds(run, calls))
    for (contender, _, _, forwards), (_, _, _, steps) in zip(races[::2], races[1::2], strict=True):
        row = contender.row
        row.forward, row.step = Timing.of(forwards), Timing.of(steps)
        row.backward = max(row.step.median - row.forward.median, 0) if seeds else None
    eager = next((row.step for row in rows if row.contender == "eager"), None)
    for row in rows:
        row.speedup = eager.median / row.step.median if eager and row.step else None
