"""Models that were not written for tgrad compile whole, trace once and train in step with eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import tgrad

same = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::tgrad.EagerFallbackWarning")

WORDS = 50
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_attention_heads": 2, "use_cache": False}


def gpt2(dropout=0.0, layers=1):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**SIZES, **drops, n_layer=layers, n_positions=8, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def llama(dropout=0.0):
    options = {"intermediate_size": 24, "num_hidden_layers": 1, "num_key_value_heads": 1, "attention_dropout": dropout}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **options))


def bert(dropout=0.0):
    drops = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    config = transformers.BertConfig(**SIZES, **drops, intermediate_size=24, num_hidden_layers=1)
    return transformers.BertForMaskedLM(config)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))
        self.second = nn.Sequential(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        out = self.second(F.relu(self.first(x), inplace=True))
        out += self.skip(x)
        return F.relu(out, inplace=True)


def resnet():
    stem = nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, Residual(4, 4, 1), Residual(4, 8, 2), *head)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True), 2)


def padding(device):
    return torch.arange(8, device=device) >= torch.tensor([[8], [int(torch.randint(3, 8, ()))]], device=device)


def text_loss(model, device):
    ids, padded = torch.randint(WORDS, (2, 8), device=device), padding(device)
    return model(ids, attention_mask=(~padded).long(), labels=ids.masked_fill(padded, -100)).loss


def unmasked_text_loss(model, device):
    ids = torch.randint(WORDS, (2, 8), device=device)
    return F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten())


def image_loss(model, device):
    return F.cross_entropy(model(torch.randn(4, 3, 8, 8, device=device)), torch.randint(5, (4,), device=device))


def encoder_loss(model, device):
    x = torch.randn(2, 8, 16, device=device)
    return F.mse_loss(model(x, src_key_padding_mask=padding(device)).float(), x.flip(-1))


MODELS = {
    "gpt2": (gpt2, text_loss),
    "llama": (llama, text_loss),
    "bert": (bert, text_loss),
    "resnet": (resnet, image_loss),
    "encoder": (encoder, encoder_loss),
}


def train(model, loss_of, device="cpu", *, dtype=None, steps=3):
    """The losses, and the state afterwards. With `dtype`, under autocast and a GradScaler."""
    kind, losses = torch.device(device).type, []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(kind, init_scale=256, enabled=dtype is not None)
    for step in range(steps):
        torch.manual_seed(step)
        with torch.autocast(kind, dtype, enabled=dtype is not None):
            losses.append(loss_of(model, device))
        optimiser.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimiser)
        scaler.update()
    return losses, model.state_dict()


def assert_trains_like_eager(eager, loss_of, backend="interpreter", device="cpu", dtype=None, tolerance=1e-4):
    jitted = tgrad.jit(copy.deepcopy(eager.to(device)), backend=backend, strict=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got, expected = (train(model, loss_of, device, dtype=dtype) for model in (jitted, eager))
    same(got, expected, rtol=tolerance, atol=tolerance)
    stats = tgrad.stats(jitted)
    assert (stats.traces, stats.compiled_calls, stats.eager_calls) == (1, 3, 0)


ON_TRITON = list(MODELS) if torch.cuda.is_available() else ["llama"]  # emulating a whole model is slow


@pytest.mark.parametrize(("name", "backend"), [*((x, "c") for x in MODELS), *((x, "triton") for x in ON_TRITON)])
def test_trains_in_step_with_eager(name, backend, device):
    make, loss_of = MODELS[name]
    assert_trains_like_eager(make(), loss_of, backend, device)


@pytest.mark.parametrize("make", [gpt2, llama, bert])
def test_without_masks_or_labels(make):
    assert_trains_like_eager(make(), unmasked_text_loss)


@pytest.mark.parametrize("make", [gpt2, llama, bert])
def test_dropout_is_fresh_repeats_under_a_seed_and_stops_in_eval(make):
    model, ids = make(dropout=0.3), torch.randint(WORDS, (2, 8))
    jitted, runs = tgrad.jit(model, backend="interpreter", strict=True), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        loss = jitted(ids, labels=ids).loss
        runs.append((loss, *torch.autograd.grad(loss, model.get_input_embeddings().weight)))
    same(runs[0], runs[2])
    assert runs[0][0] != runs[1][0]
    with torch.inference_mode():
        same(jitted.eval()(ids).logits, model(ids).logits)
    assert tgrad.stats(jitted).traces == 2


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("encoder", torch.float16)])
def test_autocast_and_grad_scaler(name, dtype):
    make, loss_of = MODELS[name]
    assert_trains_like_eager(make(), loss_of, dtype=dtype, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_encoders_inference_path(mode):
    model, x = encoder().eval(), torch.randn(2, 8, 16)
    with mode():
        same(tgrad.jit(model, backend="interpreter", strict=True)(x), model(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside(reentrant):
    model = gpt2(layers=2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()
    assert_trains_like_eager(model, text_loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_outside(reentrant):
    def loss_of(model, device):
        x = torch.randn(2, 8, 16, requires_grad=True)
        return F.mse_loss(checkpoint(model, x, use_reentrant=reentrant), x.flip(-1))

    eager = encoder()
    jitted = tgrad.jit(copy.deepcopy(eager), backend="interpreter", strict=True)
    same(train(jitted, loss_of), train(eager, loss_of))
    assert tgrad.stats(jitted).traces == 1 + reentrant


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_hugging_faces_blocks(checkpointed):
    eager = llama()
    model = copy.deepcopy(eager)
    model.model.layers[0] = tgrad.jit(model.model.layers[0], backend="interpreter", strict=True)
    if checkpointed:
        model.gradient_checkpointing_enable()
    same(train(model, text_loss), train(eager, text_loss), rtol=1e-4, atol=1e-4)
    stats = tgrad.stats(model)
    assert (stats.traces, stats.compiled_calls, stats.eager_calls) == (1, 3, 0)


def test_identical_blocks_share_their_kernels():
    def block():
        return nn.Sequential(nn.Linear(12, 12), nn.Softsign(), nn.LayerNorm(12), nn.Mish())

    def kernels_built_for(model):
        jitted = tgrad.jit(model, backend="c", strict=True)
        jitted(torch.randn(5, 12, requires_grad=True)).square().sum().backward()
        return tgrad.stats(jitted).kernels_built

    assert kernels_built_for(block()) > 0
    assert kernels_built_for(block()) == 0
    kernels_built_for(nn.Sequential(*(block() for _ in range(3))))
    assert kernels_built_for(nn.Sequential(*(block() for _ in range(9)))) == 0
