"""A small model with many of the habits that have misled tgrad. Its attributes turn them on and off."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, LONGEST = 4, 9


def random_signs(like, is_noisy):
    """tgrad draws other values than eager. Signs that are applied twice cancel, unless a replay draws others."""
    return F.dropout(torch.ones_like(like), 0.5, is_noisy) - 1 if is_noisy else torch.ones_like(like)


def checkpointed(reentrant, fn, *args):
    return fn(*args) if reentrant is None else checkpoint(fn, *args, use_reentrant=reentrant)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, and looks at the grad mode."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g.tanh() * (0.5 if torch.is_grad_enabled() else 1)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.linear, self.number = nn.Linear(WIDTH, WIDTH), number
        self.activation, self.has_dropout, self.has_table, self.table = torch.tanh, False, False, None

    @functools.lru_cache  # noqa: B019 (users do it)
    def gain(self):
        return 1 + self.number / 4

    def forward(self, x):
        if self.has_table and self.table is None:
            self.table = torch.linspace(1, 2, WIDTH, device=x.device)
        h = x + self.activation(self.linear(x * self.table if self.has_table else x)) * self.gain()
        signs = random_signs(h, self.has_dropout and self.training)
        return h * signs, signs


def call_block(block, x):
    return block(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.positions = (nn.Parameter(torch.randn(n, WIDTH)) for n in (1, LONGEST + 1))
        self.first_bias, self.second_bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.blocks = nn.ModuleList(map(Block, range(2)))
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2)
        self.register_buffer("average", torch.zeros(WIDTH))
        self.call_block, self.calls, self.log, self.last = call_block, 0, [], None
        self.scale, self.reentrant, self.extra, self.has_dropout = 1.0, None, None, False

    def forward(self, x, number, *, records=False):
        """With `records` it changes its own state, which the replay of a checkpoint would do again."""
        h = torch.cat([self.token, x]) + self.positions[: len(x) + 1] + self.first_bias + self.second_bias
        for block in self.blocks:
            signed, signs = checkpointed(self.reentrant, self.call_block, block, h)
            h = signed * signs
        h = self.with_extra(h, number) * self.scale + (h - self.average).sin()
        if records:
            h = self.norm(h) + h
            self.average.lerp_(h.detach().mean(0), 0.25)
            self.calls += 1
            self.log.append(h.detach().sum())
            self.last = {"rows": len(x), "number": number}
        signs = random_signs(h, self.has_dropout and self.training)
        return {"signed": h * signs, "signs": signs, "hidden": h, "logits": self.head(h.tanh())}

    def with_extra(self, h, number):
        if self.extra == "NumPy":  # which makes the call eager, with its blocks compiled
            return h * float(np.tanh(h.detach().double().cpu().numpy()).mean())
        if self.extra == "branch":
            return h.cos() if h.sum() > 0 else h * number
        if self.extra == "item":
            return h * h.mean().item()
        if self.extra == "mask":
            return h + h[h[:, 0] > 0].sum(0) / 4
        if self.extra == "custom":
            return Clipped.apply(h * number)
        if self.extra == "hook" and h.requires_grad:
            (h := h * number).register_hook(torch.sin)
        if self.extra == "loop":
            for _ in range(16):
                h = h + 0.05 * number * (h * self.first_bias).sin()
        if self.extra == "caught error":
            try:
                return h * torch.linalg.cholesky((h[1, 0].detach().sign() * 2 + h[:1, :1].sin()).double()).to(h.dtype)
            except torch.linalg.LinAlgError:
                return h / 2
        return h * number


def call_net(net, x, number, records):
    return net(x, number, records=records)


def loss_of(outputs, names):
    values = {"signed": outputs["signed"] * outputs["signs"], "hidden": outputs["hidden"], "logits": outputs["logits"]}
    return sum(values[name].sin().mean() for name in names)


def train_step(net, optimizer, x, number, updates):
    loss = loss_of(net(x, number, records=True), ("signed", "logits"))
    loss.backward()
    if updates:
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()
