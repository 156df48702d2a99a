"""Fine-tunes DistilGPT2 with the whole step under tgrad.jit, then generates with it, and holds both against eager.

pip install transformers
python examples/finetune_gpt2.py [--model NAME_OR_FOLDER] [--steps N]
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tgrad

TEXTS = [
    "A compiler reads a program and writes another that does the same thing sooner.",
    "Most layers of a network spend their time waiting for memory.",
    "A fused kernel reads each value once and keeps the rest on the chip.",
    "The backward pass can recompute what is cheap and save what is not.",
]
PROMPT = "A fused kernel"
TOLERANCE = 1e-3


def finetune(model, texts, steps, jit):
    """Returns the losses, and the step. Each text has its own length."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.5, steps)
    losses = []

    @jit
    def step(ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())

    model.train()
    for number in range(steps):
        step(texts[number % len(texts)])
        schedule.step()
    return torch.stack(losses), step


def generate(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    ids = model.eval().generate(**prompt, max_new_tokens=14, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(ids[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [tokenizer(text, return_tensors="pt").input_ids.to(device) for text in TEXTS]
    # Dropout is off, because kernels draw other masks than eager does.
    model = AutoModelForCausalLM.from_pretrained(options.model, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).to(device)
    reference = copy.deepcopy(model)

    expected, _ = finetune(reference, texts, options.steps, lambda step: step)
    losses, step = finetune(model, texts, options.steps, tgrad.jit(strict=True))
    print("step     eager     tgrad")
    for number, (eager, compiled) in enumerate(zip(expected, losses, strict=True)):
        print(f"{number:4}  {eager:8.5f}  {compiled:8.5f}")
    print(f"the step: {tgrad.stats(step)}")
    torch.testing.assert_close(losses, expected, rtol=0, atol=TOLERANCE)

    decoder = tgrad.jit(model, strict=True)
    text = generate(decoder, tokenizer)
    print(f"\n{text}\n\ndecoding: {tgrad.stats(decoder)}")
    assert text == generate(reference, tokenizer)


if __name__ == "__main__":
    main()
