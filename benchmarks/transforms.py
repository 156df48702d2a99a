"""Times torch.func's transforms of a jitted function, and tgrad's own, against torch.func's of the plain one.

python -m benchmarks.transforms
"""

import argparse
import itertools
import time
import timeit

import torch
import torch.nn.functional as F
from torch import func, nn

import tgrad
from benchmarks.measure import keep_freed_memory
from benchmarks.timing import least_seconds


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for width, following in itertools.pairwise(widths[1:]):
        layers += [nn.LayerNorm(width), nn.GELU(), nn.Linear(width, following)]
    return nn.Sequential(*layers)


def per_sample_gradients_of_module(model, inputs, labels):
    """The module is what gets jitted, and the loss stays outside it."""
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def transformed(t, module):
        def loss(weights, x, y):
            return F.cross_entropy(func.functional_call(module, weights, (x,)), y)

        return t.vmap(t.grad(loss), (None, 0, 0))

    return model, transformed, (weights, inputs, labels)


def per_sample_tagger(batch):
    """A label for each of 128 tokens."""
    model = mlp(32, 64, 64, 16)
    return per_sample_gradients_of_module(model, torch.randn(batch, 128, 32), torch.randint(16, (batch, 128)))


def per_sample_classifier(batch):
    """One row a sample, so most of the work is to write out the gradients."""
    model = mlp(64, 128, 128, 10)
    return per_sample_gradients_of_module(model, torch.randn(batch, 64), torch.randint(10, (batch,)))


def per_sample_mixture(batch):
    """The likelihood of 32 points a sample, under a mixture of 16 Gaussians in 32 dimensions."""

    def loss(weights, points):
        logits, means, log_scales = weights
        z = (points[:, None] - means) * torch.exp(-log_scales)
        return -torch.logsumexp(logits.log_softmax(0) - (z.square() / 2 + log_scales).sum(-1), -1).mean()

    weights = torch.randn(16), torch.randn(16, 32), torch.randn(16, 32) / 8
    return loss, lambda t, f: t.vmap(t.grad(f), (None, 0)), (weights, torch.randn(batch, 32, 32))


def hessian_of_network(batch):
    """By its 3 inputs, as in a physics-informed loss."""
    model = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    return model.requires_grad_(False), lambda t, f: t.vmap(t.hessian(f)), (torch.randn(16 * batch, 3),)


def hessian_of_energy(batch):
    """Of 12 particles in a Morse potential, by their positions."""

    def energy(positions):
        distances = ((positions[:, None] - positions).square().sum(-1) + torch.eye(len(positions))).sqrt()
        return (1 - torch.exp(1 - distances)).square().sum()

    return energy, lambda t, f: t.vmap(t.hessian(f)), (torch.randn(batch, 12, 3),)


class Strict:
    """tgrad's transforms, which must compile."""

    def __getattr__(self, name):
        return lambda *args: getattr(tgrad, name)(*args, strict=True)


WORKLOADS = (per_sample_tagger, per_sample_classifier, per_sample_mixture, hessian_of_network, hessian_of_energy)


def row(make, batch: int, rounds: int) -> str:
    torch.manual_seed(0)
    fn, transformed, args = make(batch)
    contenders = transformed(func, fn), transformed(func, tgrad.jit(fn, strict=True)), transformed(Strict(), fn)
    for ours in contenders[1:]:
        for _ in range(2):
            torch.testing.assert_close(ours(*args), contenders[0](*args), rtol=1e-3, atol=1e-3)
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter  # other jobs do not add to it
    plain, *others = least_seconds(
        [timeit.Timer(lambda f=f: f(*args), timer=clock).timeit for f in contenders], rounds, 3
    )
    cells = " | ".join(f"{seconds * 1e3:.3g} | {plain / seconds:.1f}x" for seconds in others)
    return f"| {make.__name__} | {plain * 1e3:.3g} | {cells} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    print("| workload | torch.func | torch.func of `jit(f)` | speed-up | tgrad's transforms | speed-up |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for make in WORKLOADS:
        print(row(make, options.batch, options.rounds), flush=True)
