import runpy

import tgrad
from tests.support import ROOT


def test_network_reaches_the_known_solution():
    train = runpy.run_path(str(ROOT / "examples" / "pinn.py"))["train"]
    error, loss_of = train()
    assert error < 2e-3  # the untrained network is off by 0.6
    stats = tgrad.stats(loss_of)
    assert (stats.traces, stats.eager_calls) == (1, 0)
