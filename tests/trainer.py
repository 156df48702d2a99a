"""Hugging Face's stock Trainer, on the CPU and with nothing to report to."""

import tempfile

import torch
import transformers
from torch import nn

WORDS = 101


def tiny_gpt2(layers=2):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": 32, "n_embd": 32, "n_layer": layers, "n_head": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens, **no_dropout))


def random_rows(shortest=4, longest=29):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(shortest, longest + 1, (24,), generator=generator).tolist()
    return [{"input_ids": torch.randint(2, WORDS, (n,), generator=generator)} for n in lengths]


def pad_to_longest(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def make_trainer(model, folder, rows, **arguments):
    job = {"max_steps": 6, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "seed": 0, "save_strategy": "no"}
    setting = {"use_cpu": True, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **(job | setting | arguments))
    trainer = transformers.Trainer(model, arguments, pad_to_longest, train_dataset=rows, eval_dataset=rows[:4])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def losses_of(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def trainer_losses(model, **arguments):
    """Of six steps, each batch padded to its longest row."""
    with tempfile.TemporaryDirectory() as folder:
        return losses_of(make_trainer(model, folder, random_rows(), **arguments))
