"""Worker processes. A crash, a hang or a poisoned CUDA context costs one process and not the race."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

_parent: Connection | None = None


class Crash(Exception):
    """A job did not finish. `culprit` is the contender whose turn it was, if any."""

    def __init__(self, reason: str, culprit: str | None) -> None:
        super().__init__(reason)
        self.culprit = culprit


def announce(contender: str | None) -> None:
    """Tell the parent whose turn it is, so that it knows whom to blame."""
    if _parent is not None:
        _parent.send(("turn", contender))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


class Worker:
    """A process that runs jobs one at a time. It starts on first use, and again after a crash."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, job: Callable[..., Any], *args: Any) -> Any:
        process, pipe = self._running or self._start()
        culprit, reason = None, f"no progress in {self.patience:g} s"
        try:
            pipe.send((job, args))
            while pipe.poll(self.patience):
                kind, content = pipe.recv()
                if kind == "result":
                    return content
                if kind == "error":
                    reason = content
                    break
                culprit = content
        except (EOFError, ConnectionError):
            process.join(5)
            reason = f"the process died with exit code {process.exitcode}"
        process.kill()
        self.stop()
        raise Crash(reason, culprit)

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()  # an idle worker takes this as its cue to leave
            process.join(10)
            process.kill()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running


def _serve(parent: Connection) -> None:
    global _parent
    _parent = parent
    while True:
        try:
            job, args = parent.recv()
        except EOFError:
            return
        try:
            parent.send(("result", job(*args)))
        except Exception as error:
            traceback.print_exc()
            parent.send(("error", summary(error)))
