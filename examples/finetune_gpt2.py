"""Fine-tunes DistilGPT2 for a few steps, eagerly and under tgrad.jit, and shows that the losses agree.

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
TOLERANCE = 1e-3


def finetune(model: torch.nn.Module, batch: dict[str, torch.Tensor], steps: int) -> list[float]:
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for _ in range(steps):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(device))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    # Dropout stays off: kernels draw other masks than eager does, and the two runs could not be compared.
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device).eval()
    eager = finetune(copy.deepcopy(model), batch, options.steps)
    jitted = tgrad.jit(model, strict=True)
    compiled = finetune(jitted, batch, options.steps)

    print("step     eager     tgrad")
    for step, (a, b) in enumerate(zip(eager, compiled, strict=True)):
        print(f"{step:4}  {a:8.5f}  {b:8.5f}")
    print(tgrad.stats(jitted))
    torch.testing.assert_close(compiled, eager, rtol=TOLERANCE, atol=0)


if __name__ == "__main__":
    main()
