"""Takes out the fix of one kind of silent fault at a time, to show that the histories would have found it."""

import contextlib
import sys
from unittest import mock

from tests.fuzz.histories import machine

FIXES = {
    "gradients that share memory": ("compile.separate", lambda graph, *_: graph),
    "a replay that saves other tensors": ("runtime.checkpoints._replayed", lambda key: None),
    "a caught error that is baked in": ("frontend.recorder.Recorder._record_error", lambda *_: None),
    "objects told apart by identity": ("frontend.guards.identity.test_addresses", lambda *_: None),
    "a backward that reads the grad mode": ("frontend.custom_functions.backward._asks_for_grad_mode", lambda *_: False),
    "a buffer that moves before the backward pass": ("frontend.history.is_trusted", lambda *_: True),
}


@contextlib.contextmanager
def without(fix):
    """The check of first gradients is taken out too, or it might get there first."""
    name, replacement = FIXES[fix]
    with mock.patch(f"tgrad.{name}", replacement), mock.patch("tgrad.runtime.function.eager_gradients", lambda _: None):
        yield


def search(fix, most=1000):
    """How many histories it took, and the shrunk Mismatch."""
    count = 0
    for seed in range(most // machine.BATCH):
        with without(fix):
            totals, mismatch = machine.run(seed, machine.BATCH)
            mismatch = mismatch and machine.shrunk(mismatch)
        count += totals["histories"]
        if mismatch is not None:
            machine.replay(mismatch.history)  # with the fix, there must be none
            return count, mismatch
    return count, None


if __name__ == "__main__":
    missed = 0
    for fix in sys.argv[1:] or FIXES:
        count, mismatch = search(fix)
        missed += mismatch is None
        print(f"{fix}: {'found in' if mismatch else 'missed by'} {count} histories", mismatch and mismatch.history)
    sys.exit(missed)
