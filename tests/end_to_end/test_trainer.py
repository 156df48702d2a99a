"""Hugging Face's Trainer takes a jitted model."""

import copy
import json

import pytest
import torch

import tgrad
from tests.trainer import losses_of, make_trainer, pad_to_longest, random_rows, tiny_gpt2

ROWS = random_rows(shortest=8, longest=8)


def jitted_gpt2():
    return tgrad.jit(tiny_gpt2(layers=1), backend="interpreter", strict=True)


def test_trains_evaluates_saves_and_resumes(tmp_path):
    eager = make_trainer(tiny_gpt2(layers=1), tmp_path, ROWS, max_steps=4)
    expected, model = losses_of(eager), jitted_gpt2()
    trainer = make_trainer(model, tmp_path, ROWS, max_steps=4, save_strategy="steps", save_steps=2)
    torch.testing.assert_close(losses_of(trainer), expected, rtol=1e-4, atol=0)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(eager.evaluate()["eval_loss"], rel=1e-4)
    assert tgrad.stats(model).compiled_calls == 5

    checkpoint, resumed = tmp_path / "checkpoint-2", jitted_gpt2()
    assert json.loads((checkpoint / "config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    got = losses_of(make_trainer(resumed, tmp_path, ROWS, max_steps=4), resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=0)
    assert tgrad.stats(resumed).compiled_calls == 2


def test_mixed_precision_wraps_and_unwraps_forward(tmp_path):
    eager, trainer = (make_trainer(m, tmp_path, ROWS, max_steps=2, bf16=True) for m in (tiny_gpt2(1), jitted_gpt2()))
    torch.testing.assert_close(losses_of(trainer), losses_of(eager), rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    assert tgrad.stats(trainer.model).compiled_calls == 2

    batch, twin = pad_to_longest(ROWS[:4]), copy.deepcopy(trainer.model)
    loss = trainer.model(**batch).loss
    torch.nn.init.zeros_(trainer.model.lm_head.weight)
    torch.testing.assert_close(twin(**batch).loss, loss)

    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    before = tgrad.stats(model).compiled_calls
    model(**batch)
    assert tgrad.stats(model).compiled_calls == before + 1
