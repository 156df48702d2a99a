"""A call's writes to its inputs. They are gathered while anything can still fail, and then made all at once."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import signal
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

Call = tuple[Any, ...]  # a function, and then its arguments

_INTERRUPTS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


class Writes:
    def __init__(self) -> None:
        self.launches: Sequence[Call] = ()
        self.operands: Sequence[torch.Tensor] = ()  # the launches may hold only their addresses
        self.device: torch.device | None = None  # set if the launches run Python code
        self._left: Iterator[Any] | None = None

    def make(self, more: Sequence[Call] = ()) -> None:
        """The launches, and then `more`. Each is made once, however often this is called.

        Python handles a signal only between bytecodes, and none run while C code calls C functions.
        """
        if self._left is None:
            self._left = itertools.starmap(operator.call, [*self.launches, *more])
        if self.device is None:
            collections.deque(self._left, 0)
        else:
            with _holding_interrupts(), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
                collections.deque(self._left, 0)
        self.operands = ()


pending: ContextVar[Writes | None] = ContextVar("pending", default=None)
"""Where the running program leaves its last phase. Without one, it runs that phase at once, on copies of its inputs."""


class LastPhase:
    """What one program calls for its updates in place."""

    def __init__(self, device: torch.device, *, is_native: bool) -> None:
        self._device, self._is_native = device, is_native
        self._is_proven = is_native  # Triton compiles a kernel at its first launch, which can fail

    def targets(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return inputs if self._is_proven and pending.get() else [x.detach().clone() for x in inputs]

    def submit(self, launches: Sequence[Call], operands: Sequence[torch.Tensor], labelled: bool) -> None:
        if self._is_proven and (writes := pending.get()):
            writes.launches, writes.operands = launches, operands
            writes.device = None if self._is_native and not labelled else self._device
        else:
            for function, *arguments in launches:
                function(*arguments)
            self._is_proven = True


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Python's handlers, which run only on the main thread, get their signals after the block."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {x: own for x in _INTERRUPTS if is_main and callable(own := signal.getsignal(x))}
    held: list[tuple[int, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arrival: held.append(arrival))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in held:
            handlers[number](number, frame)
