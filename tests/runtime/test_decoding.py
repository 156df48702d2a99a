"""Decoding with a cache equals eager while compiled."""

import pytest
import torch
import transformers

from tests.stepping import assert_compiles


def llama():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).double().eval()


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate(cache):
    def job(jit):
        model = jit(llama())
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}

        def step(number):
            found = model.generate(torch.randint(50, (1, 4 + number)), cache_implementation=cache, **options)
            return found.sequences, found.logits

        return step

    assert_compiles(job, steps=4, traces=4, tolerance=1e-6)  # the logits come back in float32


def test_gradients_flow_through_a_cache_from_call_to_call():
    def job(jit):
        model = llama()
        forward = jit(lambda ids, cache: model(ids, past_key_values=cache))

        def step(number):
            cache = forward(torch.randint(50, (1, 4)), None).past_key_values
            logits = model(torch.randint(50, (1, 1)), past_key_values=cache).logits
            return torch.autograd.grad(logits.square().sum(), list(model.parameters()))

        return step

    assert_compiles(job, steps=4, tolerance=1e-6)  # its norms work in float32
