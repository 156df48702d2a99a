"""A few random histories of a training loop, and those that have found a fault."""

import pytest

from tests.fuzz.histories import machine, replay
from tests.fuzz.histories.fixes import FIXES, without


def history(style, *steps, settings=(), optimizer="SGD"):
    return [{"style": style, "optimizer": optimizer, "settings": settings}, *steps]


def call(name="forward_and_backward", **changes):
    return name, {"rows": 3, "number": 0.5, "outputs": ("signed",), "records": False, "reentrant": None} | changes


def whole_steps(times):
    return "whole_steps", {"rows": 3, "number": 0.5, "times": times, "updates": True}


FOUND_WITHOUT = {
    "gradients that share memory": history("module", call(), call()),
    "a replay that saves other tensors": history(
        "blocks", call(reentrant=False), settings=[("blocks.1.has_table", True)]
    ),
    "a caught error that is baked in": history("module", *[call()] * 6, settings=[("extra", "caught error")]),
    "objects told apart by identity": history("blocks", call("forward"), call("forward")),
    "a backward that reads the grad mode": history("function", call(), settings=[("extra", "custom")]),
    "a buffer that moves before the backward pass": history("module", call("forward"), call(records=True)),
}


@pytest.mark.parametrize("seed", range(2))
def test_random_histories_match_eager(seed):
    totals, mismatch = machine.run(seed, 8, steps=10)
    assert mismatch is None, (str(mismatch), mismatch.history)
    assert totals["histories"] >= 8 and totals["compiled"] > totals["eager"]


@pytest.mark.parametrize("fix", FIXES)
def test_a_history_finds_the_fault_when_its_fix_is_taken_out(fix):
    replay(FOUND_WITHOUT[fix])
    with without(fix), pytest.raises(machine.Mismatch):
        replay(FOUND_WITHOUT[fix])


def test_a_checkpoint_replays_a_jitted_block_that_was_part_of_a_failed_trace():
    hook = ("add_hook", {"kind": "backward", "place": "blocks.1.linear.bias"})
    assert len(replay(history("blocks", hook, whole_steps(3), settings=[("reentrant", False)])).history) == 3


def test_an_error_that_is_caught_for_some_samples_is_no_bug():
    samples = [("per_sample_gradients", {"rows": rows, "number": 0.5, "samples": 5}) for rows in (1, 5, 3, 2, 9)]
    assert len(replay(history("module", *samples, settings=[("extra", "caught error")])).history) == 6


def test_a_table_that_is_first_made_under_a_transform_serves_later_steps():
    samples = ("per_sample_gradients", {"rows": 3, "number": 0.5, "samples": 2})
    assert len(replay(history("blocks", samples, whole_steps(3), settings=[("blocks.1.has_table", True)])).history) == 3
