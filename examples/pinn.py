"""Trains a physics-informed network for the heat equation, and compares it with the known solution.

    u_t = u_xx / pi^2 on [0, 1] x [0, 1],    u(x, 0) = sin(pi x),    u(0, t) = u(1, t) = 0

The loss holds second derivatives of the network by its inputs, and training differentiates it once more by the
weights. All three orders are compiled.
"""

import argparse
import math

import torch
from torch import nn

import tgrad


class Temperature(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x, t):
        """The initial and boundary conditions hold by construction, so only the equation is left to learn."""
        correction = self.layers(torch.stack((x, t), -1)).squeeze(-1)
        return torch.sin(math.pi * x) + t * x * (1 - x) * correction


def solution(x, t):
    return torch.exp(-t) * torch.sin(math.pi * x)


def residual_loss(model, x, t):
    x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
    u_x, u_t = torch.autograd.grad(model(x, t).sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    return (u_t - u_xx / math.pi**2).square().mean()


def train(steps=150, backend="auto", device="cpu"):
    """The largest error on a grid that training has not seen, and the compiled loss."""
    torch.manual_seed(0)
    model = Temperature().to(device)
    x, t = torch.rand(2, 256, device=device)
    loss_of = tgrad.jit(residual_loss, backend=backend, strict=True)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def evaluate():
        optimizer.zero_grad()
        loss = loss_of(model, x, t)
        loss.backward()
        return loss

    optimizer.step(evaluate)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 41, device=device)] * 2).unbind(1)
    with torch.no_grad():
        return (model(*grid) - solution(*grid)).abs().max().item(), loss_of


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    error, loss_of = train(**vars(parser.parse_args()))
    print(f"largest error against exp(-t) sin(pi x): {error:.1e}")
    print(tgrad.stats(loss_of))
